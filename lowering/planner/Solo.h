#ifndef ATTNC_LOWERING_PLANNER_SOLO_H
#define ATTNC_LOWERING_PLANNER_SOLO_H

#include "lowering/schedule/statistics/Statistics.h"
#include "lowering/schedule/tangents/Tangents.h"

namespace attnc {

SoloConfig planStatistics(const Program &program);
SoloConfig planTangents(const Program &program);

} // namespace attnc

#endif
