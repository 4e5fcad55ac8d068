#include "attnc/simulator.h"
#include "tools/attnc/Accuracy.h"
#include "tools/attnc/Job.h"

#include <iomanip>

namespace attnc::driver {
namespace {

struct Results {
  HostTensor out, lse;
};

Results reference(Job &job, attnc_reference_kind kind) {
  Results results{{ATTNC_F64, job.inputs.outputShape()}, {ATTNC_F64, job.inputs.lseShape()}};
  PlacedCall onHost(job.inputs, PlacedCall::inPlace);
  onHost.addResults(results.out, results.lse);
  check(attnc_reference(job.program.bundle(), &onHost.call, kind));
  results.out = results.out.withWidth(job.inputs.vHeadDim);
  return results;
}

void compare(Accuracy &accuracy, const HostTensor &ours, const HostTensor &plain,
             const HostTensor &truth) {
  for (int64_t i = 0; i < ours.size(); ++i)
    accuracy.add(ours.floatAt(i), plain.floatAt(i), truth.floatAt(i));
}

void describe(Report &report, const char *name, const Accuracy &accuracy) {
  report.fields[name] = {{"max_error", accuracy.ours.largest},
                         {"plain_max_error", accuracy.plain.largest},
                         {"max_error_allowed", accuracy.largestAllowed()},
                         {"mean_error", accuracy.mean(accuracy.ours)},
                         {"plain_mean_error", accuracy.mean(accuracy.plain)},
                         {"mean_error_allowed", accuracy.meanAllowed()}};
  auto line = [&](const char *label, const char *kind, double ours, double plain, double allowed) {
    report.text +=
        concat(std::left, std::setw(9), label, kind, std::scientific, std::setprecision(2), ours,
               "   plain attention ", plain, "   allowed ", allowed, "\n");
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
  Accuracy out, lse{.limitsMean = false};
  // A few errors say little about their size, so tiny random problems are drawn again and again.
  constexpr int64_t kFewestElements = 4096;
  for (;;) {
    check(job.forward());
    job.download();
    Results truth = reference(job, ATTNC_REFERENCE_TRUTH),
            plain = reference(job, ATTNC_REFERENCE_PLAIN);
    compare(out, job.out.withWidth(job.inputs.vHeadDim), plain.out, truth.out);
    compare(lse, job.lse, plain.lse, truth.lse);
    if (settings.shape.empty() || out.count == 0 || out.count >= kFewestElements)
      break;
    job.inputs.redraw();
    job.upload();
  }

  Report report = job.report();
  report.addTiles(job.countTiles());
  describe(report, "output", out);
  describe(report, "lse", lse);
  bool passed = out.passes() && lse.passes();
  report.fields["passed"] = passed;
  report.text += concat("verdict  ", passed ? "within" : "OUTSIDE", " the accuracy rule\n");
  report.print(settings.json);
  return passed ? 0 : 1;
}

} // namespace attnc::driver
