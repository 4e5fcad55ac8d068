#include "tools/attnc/Judge.h"

#include <iomanip>

namespace attnc::driver {
namespace {

void describe(Report &report, const std::string &name, const Accuracy &accuracy) {
  report.fields[name] = {{"max_error", accuracy.ours.largest},
                         {"plain_max_error", accuracy.plain.largest},
                         {"max_error_allowed", accuracy.largestAllowed()},
                         {"mean_error", accuracy.mean(accuracy.ours)},
                         {"plain_mean_error", accuracy.mean(accuracy.plain)},
                         {"mean_error_allowed", accuracy.meanAllowed()}};
  auto line = [&](const std::string &label, const char *kind, double ours, double plain,
                  double allowed) {
    report.text +=
        concat(std::left, std::setw(8), label, " ", kind, std::scientific, std::setprecision(2),
               ours, "   plain attention ", plain, "   allowed ", allowed, "\n");
  };
  line(name, "largest error against fp64 ", accuracy.ours.largest, accuracy.plain.largest,
       accuracy.largestAllowed());
  if (accuracy.limitsMean)
    line("", "mean error against fp64    ", accuracy.mean(accuracy.ours),
         accuracy.mean(accuracy.plain), accuracy.meanAllowed());
}

} // namespace

int checkCommand(const Settings &settings) {
  Job job(settings, true);
  Verdict verdict;
  // A few errors say little about their size, so tiny random problems are drawn again and again.
  // A learned tensor can be tiny in a large problem, which bounds the draws for its sake.
  constexpr int64_t kFewestElements = 4096, kFewestLearned = 64;
  for (bool isEnough = false; !isEnough;) {
    verdict.add(job.compute(), References(job));
    isEnough = true;
    for (size_t i = 0; i < verdict.all.size(); ++i) {
      const Accuracy &accuracy = verdict.all[i].second;
      int64_t fewest = i >= Results::kLearned ? kFewestLearned
                       : i == Results::kLse   ? 0
                                              : kFewestElements;
      isEnough &= settings.shape.empty() || accuracy.count == 0 || accuracy.count >= fewest;
    }
    if (!isEnough) {
      job.inputs.redraw();
      job.upload();
    }
  }

  Report report = job.report();
  report.addTiles(job.countTiles());
  for (const auto &[name, accuracy] : verdict.all)
    describe(report, name, accuracy);
  bool passed = verdict.passes();
  report.fields["passed"] = passed;
  report.text += concat("verdict  ", passed ? "within" : "OUTSIDE", " the accuracy rule\n");
  report.print(settings.json);
  return passed ? 0 : 1;
}

} // namespace attnc::driver
