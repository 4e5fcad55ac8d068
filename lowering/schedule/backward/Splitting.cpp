#include "lowering/schedule/backward/Splitting.h"

namespace attnc {

Splitting::Splitting(const Program &program, const BackwardPass &pass, const Plan &plan,
                     const Host &taken, Formulas &host) {
  if (pass.givesFirst)
    parts.emplace_back(pass.holdsKeys() ? Role::DK : Role::DQ, plan.outer, pass.slices(program, 0));
  if (pass.givesSecond)
    parts.emplace_back(Role::DV, plan.outer, pass.slices(program, 1));
  int64_t tileBytes = 0;
  for (const GradientSums &sums : parts)
    tileBytes += sums.tileBytes();

  // Below two waves of work, aim at four; but a part must be long enough to pay for its sums.
  constexpr int64_t kFewestTiles = 16;
  Host multiprocessors = host[Quantity::Multiprocessors], given = host[Quantity::Splits];
  Host room = min(4 * multiprocessors * tileBytes, max(budgetForSums(host) - taken, 0));
  Host items = HeadTiles{plan.outer}.count(host), most = room / tileBytes;
  Host tiles = (plan.outer.axis == attn::Axis::Q ? 1 : groupSize(host)) *
               ceilDiv(host[lengthAlong(plan.inner.axis)], plan.inner.block);
  Host chosen = select(items < 2 * multiprocessors, min(most / items, tiles / kFewestTiles), 1);
  splits = max(select(0 < given, given, chosen), 1);
  bytes = select(0 < given, (1 < given) * given * items * tileBytes,
                 min(room, items * tiles / kFewestTiles * tileBytes));
  reservedTiles = bytes / tileBytes;
}

Host Splitting::place(const Host &address) {
  Regions memory{address};
  for (GradientSums &sums : parts) {
    sums.parts = splits;
    sums.isUsed = 1 < splits;
    sums.address = memory.reserve(reservedTiles * sums.tileBytes());
  }
  return roundUp(bytes, 16);
}

} // namespace attnc
