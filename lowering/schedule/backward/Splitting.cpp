#include "lowering/schedule/backward/Splitting.h"

namespace attnc {

/// Dividing by heads comes first, since a part takes as long to start a head as for a tile or two.
/// To allow that, the count may shrink down to `least`.
static Splits divide(const Host &count, const Host &least, const Host &heads) {
  Host shares = 1;
  for (const Host &tried : {Host(2), Host(4), Host(8), heads}) {
    Host fits = (heads - 1 < heads / tried * tried) * (least - 1 < count / tried * tried);
    shares = select(fits, tried, shares);
  }
  Host runs = count / shares;
  return {runs * shares, runs, heads / shares};
}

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
  Host heads = pass.holdsKeys() ? groupSize(host) : 1;
  Host tiles = heads * ceilDiv(host[lengthAlong(plan.inner.axis)], plan.inner.block);
  Host chosen = select(items < 2 * multiprocessors, min(most / items, tiles / kFewestTiles), 1);
  // Under a mask, short items fill the gaps. Nearly two waves then do, unless parts stay long.
  constexpr int64_t kLongPart = 256;
  if (plan.isNeeded)
    chosen = min(chosen, max(ceilDiv(multiprocessors * 15 / 8, items), tiles / kLongPart));
  Host count = max(select(0 < given, given, chosen), 1);
  splits = divide(count, select(0 < given, given, count - count / 4), heads);
  bytes = select(0 < given, (1 < given) * given * items * tileBytes,
                 min(room, items * tiles / kFewestTiles * tileBytes));
  reservedTiles = bytes / tileBytes;
}

Host Splitting::place(const Host &address) {
  Regions memory{address};
  for (GradientSums &sums : parts) {
    sums.parts = splits.count;
    sums.isUsed = 1 < splits.count;
    sums.address = memory.reserve(reservedTiles * sums.tileBytes());
  }
  return roundUp(bytes, 16);
}

} // namespace attnc
