#include "attnc/simulator.h"
#include "tools/attnc/Accuracy.h"
#include "tools/attnc/Job.h"

#include <iomanip>

namespace attnc::driver {
namespace {

Results reference(Job &job, attnc_reference_kind kind) {
  Results results(job.inputs, true);
  PlacedCall onHost(job.inputs, PlacedCall::inPlace);
  onHost.addResults(results);
  check(attnc_reference(job.program.bundle(), &onHost.call, kind));
  if (job.inputs.settings.wantsGradients())
    check(attnc_reference_backward(job.program.bundle(), &onHost.call, kind));
  return results;
}

void compare(Accuracy &accuracy, const HostTensor &ours, const HostTensor &plain,
             const HostTensor &truth) {
  for (int64_t i = 0; i < ours.size(); ++i)
    accuracy.add(ours.floatAt(i), plain.floatAt(i), truth.floatAt(i));
}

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
  std::vector<std::pair<std::string, Accuracy>> accuracies;
  // A few errors say little about their size, so tiny random problems are drawn again and again.
  // A learned tensor can be tiny in a large problem, which bounds the draws for its sake.
  constexpr int64_t kFewestElements = 4096, kFewestLearned = 64;
  for (bool isEnough = false; !isEnough;) {
    const Results &ours = job.compute();
    Results truth = reference(job, ATTNC_REFERENCE_TRUTH),
            plain = reference(job, ATTNC_REFERENCE_PLAIN);
    isEnough = true;
    for (size_t i = 0; i < ours.all.size(); ++i) {
      if (i == accuracies.size())
        accuracies.emplace_back(ours.all[i].name,
                                Accuracy{i != Results::kLse, i < Results::kDq ? 2.0 : 3.0});
      Accuracy &accuracy = accuracies[i].second;
      compare(accuracy, ours.all[i].unpadded(), plain.all[i].unpadded(), truth.all[i].unpadded());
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
  bool passed = true;
  for (const auto &[name, accuracy] : accuracies) {
    describe(report, name, accuracy);
    passed &= accuracy.passes();
  }
  report.fields["passed"] = passed;
  report.text += concat("verdict  ", passed ? "within" : "OUTSIDE", " the accuracy rule\n");
  report.print(settings.json);
  return passed ? 0 : 1;
}

} // namespace attnc::driver
