// From a tile's scores and dP to its P and dS.
#ifndef ATTNC_LOWERING_SCHEDULE_BACKWARD_SCOREGRADIENTS_H
#define ATTNC_LOWERING_SCHEDULE_BACKWARD_SCOREGRADIENTS_H

#include "lowering/schedule/backward/LearnedTerms.h"
#include "lowering/schedule/program/Dropout.h"

namespace attnc {

struct WorkItem;

/// Sums that a pass keeps in registers for learned gradients. See LearnedPasses.h.
class PassSums {
public:
  virtual ~PassSums() = default;

  /// Before a warpgroup's first item.
  virtual void start(const Expr &) const {}
  virtual void open(const Rows &rows) = 0;
  virtual SmallVector<Expr *> state() = 0;
  /// `gradients` are those of the logits. Where P is 0 they may be NaN, from a hidden value, and
  /// may be set to 0.
  virtual void take(const Logits::Tile &tile, const Expr &qk, const Expr &probabilities,
                    Expr &gradients) = 0;
  /// For the same tile, once P and dS are rounded and so take fewer registers.
  virtual void afterRounding(const Logits::Tile &) {}
  /// The rest, while the MMAs of the tile's gradients run.
  virtual void finish() {}
  /// For a loop that does so in its next step: what it must carry, as after a tile of `zeros`.
  virtual SmallVector<Expr *> defer(const Expr &) { return {}; }
  virtual void close(const Rows &rows, const WorkItem &item) = 0;
};

/// What a block's warpgroups need in shared memory to apply the program.
struct ProgramMemory {
  /// Only a pass over queries adds learned terms.
  ProgramMemory(KernelBuilder &b, const Program &program, attn::Axis axis,
                const WarpgroupShape &shape, int64_t tableSlots, const LearnedRoute &route)
      : tables(b, program, tableSlots), diagonals(b, program, shape) {
    if (axis == attn::Axis::Q && !route.inGeneral.empty())
      bins.emplace(b, program, tables, shape);
  }
  ProgramMemory(KernelBuilder &b, const Program &program, attn::Axis axis,
                const WarpgroupShape &shape, int64_t tableSlots)
      : ProgramMemory(b, program, axis, shape, tableSlots, LearnedRoute::general(program)) {}

  ScoreTables tables;
  Diagonals diagonals;
  std::optional<Bins> bins;
};

class ScoreGradients {
public:
  /// Without `needsDs`, it gives only P.
  ScoreGradients(KernelBuilder &b, const Program &program, attn::Axis axis,
                 const ProgramMemory &memory, const LearnedSums &sums, bool needsDs);

  Logits logits;
  /// May be null. Whoever sets it must also close it.
  std::unique_ptr<PassSums> passSums;

  /// Before a warpgroup's first item.
  void start(const Expr &warpgroup) const;
  /// Before an item's first tile. Of several slices, only the first adds learned terms.
  void open(const Rows &rows, const Expr &slice);
  Exprs rowTerms;
  /// What a loop over tiles must carry.
  SmallVector<Expr *> state();
  void close() const { learned.report(magnitudes); }

  struct Inputs {
    Expr qk, isHuge;
    /// These are asked for as late as they can be.
    function_ref<Expr(Expr RowStats::*)> stat;
    /// Is given the Result's weights, or null if they depend on it.
    function_ref<Expr(const Expr &weights)> dP;
    /// May be null. It runs once the score's loads are used up, if that is before dP is needed.
    function_ref<void()> afterScore;
  };
  struct Result {
    /// P after dropout, and dS. Both still lack constant factors.
    Expr weights, dScores;
  };
  Result apply(const Logits::Tile &tile, const Dropout &dropout, const Inputs &inputs);
  /// P, from scores that are not yet hidden. Most tiles pass a single branch.
  static Expr probabilitiesOf(const Logits &logits, const Logits::Tile &tile, Expr scores,
                              const Inputs &inputs);
  struct Shares {
    /// Of its row's sum, and what multiplies the pair's value. They differ by a gate or a sign.
    Expr share, weight;
  };
  /// For any weighing that normalises.
  static Shares sharesOf(const Logits &logits, const Logits::Tile &tile, const Inputs &inputs);
  /// The gradients of a score's first and last result, where its weighing is not the softmax.
  /// `part` is P for a gated one, and otherwise RowStats::reciprocalOf.
  static Exprs cotangentsOf(const Program &program, const Expr &part, const Expr &last,
                            const Expr &dP, const Expr &delta);
  /// dP - delta, with dropout.
  static Expr centred(KernelBuilder &b, const Program &program, const Dropout &dropout,
                      const Expr &dP, const Expr &delta);

private:
  KernelBuilder &b;
  const Program &program;
  const ProgramMemory &memory;
  LearnedTerms learned;
  bool needsDs;
  Exprs magnitudes, units;

  void takeLearned(const Logits::Tile &tile, const Expr &qk, const Expr &gradients);
  Result applyGated(const Logits::Tile &tile, const Expr &dP, const Inputs &inputs);
  Result applyGiven(const Logits::Tile &tile, const Dropout &dropout, const Expr &dP,
                    const Inputs &inputs);
};

} // namespace attnc

#endif
