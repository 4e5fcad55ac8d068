#include "lowering/schedule/forward/SlowForward.h"

#include "lowering/schedule/forward/Epilogue.h"
#include "lowering/schedule/program/Logits.h"

#include <numbers>

namespace attnc {

static constexpr std::array kResults = {Role::Out, Role::Lse};

/// The online softmax, a key at a time.
static void attend(KernelBuilder &b, const Program &program, const Plan &plan, const Faults &faults,
                   const RepairedRow &query) {
  const auto &[sequence, head, row, isIncomplete] = query;
  Site site = plan.siteOf(sequence, head);
  RowWalk walk(b, program, faults, site, row);
  RowVector output(b, program, Role::Out);
  Expr largest = b.f32(-HUGE_VAL), total = b.f32(0), isHopeless = b.boolean(false);
  SmallVector<Expr *> carried = output.state();
  carried.append({&largest, &total});

  auto addKey = [&](const Expr &key, ArrayRef<Expr> values) {
    const Expr &logit = values[0], &kept = values[1];
    Expr previous = std::exchange(largest, max(largest, logit));
    auto relative = [&](const Expr &x) {
      return approximate<math::Exp2Op>((x - largest) * std::numbers::log2e);
    };
    Expr weight = relative(logit), correction = relative(previous);
    total = fma(total, correction, weight);
    output.scale(correction);
    output.addScaled(walk.load(Role::V, key), weight * kept);
  };
  walk.forRuns(carried, isHopeless, [&](const RowWalk::Run &run) {
    Exprs both = program.isSoftmax() ? walk.logits(run, false) : walk.logitsAndGates(run);
    Expr counts = unequal(both[0], -HUGE_VAL), kept = walk.dropout(run);
    walk.forColumns(run, counts, {both[0], program.isSoftmax() ? kept : kept * both[1]}, carried,
                    addKey);
    isHopeless = ~isIncomplete & ~output.isFinite();
  });

  auto store = [&] {
    Expr sink = Logits::sink(b, program, site, head, row);
    auto [normaliser, lse] =
        Softmax::ofRowSums(b, program.isUnnormalized() ? b.f32(0) : total, largest, sink);
    RowVector mean = output;
    mean.scale(normaliser * givenScale(b, program, Role::V, sequence.index, walk.kvHead(), true));
    mean.store(rowAddress(b, Role::Out, sequence, head, row));
    storeLse(b, sequence, head, row, b.boolean(true), lse);
    storeMaxScore(b, program, sequence, head, row, b.boolean(true), largest + total * 0);
  };
  Faults::record(b, walk.cause, sequence.index);
  b.when(
      unequal(walk.cause, 0), {}, [&] { faults.poison(b, kResults, sequence, head, row); },
      [&] { b.when(~isHopeless, {}, store); });
}

RepairedResults forwardResults(const Program &program, const Plan &plan, const Faults &faults) {
  return {
      {kResults.begin(), kResults.end()},
      plan.outer.block,
      faults.dependOnScores(),
      [&](KernelBuilder &b, const RepairedRow &query) { attend(b, program, plan, faults, query); }};
}

} // namespace attnc
