// Holds a job's results to the accuracy rule.
#ifndef ATTNC_TOOLS_ATTNC_JUDGE_H
#define ATTNC_TOOLS_ATTNC_JUDGE_H

#include "attnc/simulator.h"
#include "tools/attnc/Accuracy.h"
#include "tools/attnc/Job.h"

namespace attnc::driver {

/// For the job's inputs as they are now.
struct References {
  explicit References(Job &job)
      : truth(compute(job, ATTNC_REFERENCE_TRUTH)), plain(compute(job, ATTNC_REFERENCE_PLAIN)) {}

  Results truth, plain;

private:
  static Results compute(Job &job, attnc_reference_kind kind) {
    Results results(job.inputs, true);
    PlacedCall onHost(job.inputs, PlacedCall::inPlace);
    onHost.addResults(results);
    check(attnc_reference(job.program.bundle(), &onHost.call, kind));
    if (job.inputs.settings.wantsGradients())
      check(attnc_reference_backward(job.program.bundle(), &onHost.call, kind));
    return results;
  }
};

/// Over one or several calls.
struct Verdict {
  std::vector<std::pair<std::string, Accuracy>> all;

  void add(const Results &ours, const References &references) {
    bool isF32 = ours.all[Results::kOut].tensor.dtype == ATTNC_F32;
    for (size_t i = 0; i < ours.all.size(); ++i) {
      double factor = isF32 && i != Results::kLse ? 0 : i < Results::kDq ? 2 : 3;
      if (i == all.size())
        all.emplace_back(ours.all[i].name, Accuracy{i != Results::kLse, factor});
      HostTensor value = ours.all[i].unpadded(), plain = references.plain.all[i].unpadded(),
                 truth = references.truth.all[i].unpadded();
      for (int64_t element = 0; element < value.size(); ++element)
        all[i].second.add(value.floatAt(element), plain.floatAt(element), truth.floatAt(element));
    }
  }

  bool passes() const {
    return std::ranges::all_of(all, [](auto &entry) { return entry.second.passes(); });
  }
};

} // namespace attnc::driver

#endif
