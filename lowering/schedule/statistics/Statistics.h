// The kernels of attnc_statistics, in order, and the memory that they share.
#ifndef ATTNC_LOWERING_SCHEDULE_STATISTICS_STATISTICS_H
#define ATTNC_LOWERING_SCHEDULE_STATISTICS_STATISTICS_H

#include "lowering/schedule/guards/Faults.h"
#include "lowering/schedule/operands/SoloConfig.h"
#include "lowering/schedule/statistics/Pooling.h"
#include "lowering/schedule/work/Plan.h"

namespace attnc {

/// Its program always has a score.
struct StatisticsWork {
  const Program &program;
  const SoloConfig &config;
  const Plan &plan;
  const Faults &faults;
  const Pooling &pooling;
};

/// Finds each row's RowBase, and its entropy if that is wanted.
Kernel buildRowKernel(ModuleOp module, const StatisticsWork &work, Formulas &host);
int64_t sharedBytesOfRowKernel(const Program &program, const SoloConfig &config);
/// Sums the weights of a round's bands.
Kernel buildPoolKernel(ModuleOp module, const StatisticsWork &work, Formulas &host);
int64_t sharedBytesOfPoolKernel(const Program &program, const SoloConfig &config);
/// They choose the largest of those sums.
void addTopKernels(ModuleOp module, const StatisticsWork &work, Formulas &host,
                   std::vector<Kernel> &kernels);
/// Marks the results of rows with faults, and fills those of rows outside every sequence.
Kernel buildFaultKernel(ModuleOp module, const StatisticsWork &work, Formulas &host);

inline int64_t sharedBytesOfStatistics(const Program &program, const SoloConfig &config) {
  return std::max(sharedBytesOfRowKernel(program, config),
                  sharedBytesOfPoolKernel(program, config));
}

/// Gives the bytes of workspace. `audit` is as in Faults.
Host addStatisticsKernels(ModuleOp module, const Program &program, const Program *audit,
                          const SoloConfig &config, Formulas &host, Variant &variant);

} // namespace attnc

#endif
