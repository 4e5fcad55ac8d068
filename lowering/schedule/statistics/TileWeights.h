// From tiles of Q and K to the weights of their pairs, for a block of one warpgroup.
#ifndef ATTNC_LOWERING_SCHEDULE_STATISTICS_TILEWEIGHTS_H
#define ATTNC_LOWERING_SCHEDULE_STATISTICS_TILEWEIGHTS_H

#include "lowering/schedule/operands/MmaOperands.h"
#include "lowering/schedule/program/Logits.h"
#include "lowering/schedule/statistics/Statistics.h"

namespace attnc {

/// A row's LSE as the sum of two parts, since one f32 would lose the second beside a huge logit.
/// The workspace holds them as Role::RowBases, where a base of NaN marks a fault.
struct RowBase {
  /// A share of the row is exp2((logit - base) x log2(e) + shift).
  Expr base, shift;

  static void reserve(Formulas &host, Regions &workspace);
  static RowBase load(KernelBuilder &b, const Rows &rows);
  void store(KernelBuilder &b, const Rows &rows) const;
  Expr shareOf(const Expr &logit) const;
};

/// Some of one head's queries, or of its keys. They need not start where the plan's tiles do.
struct Span {
  Expr first, count;
};

struct WeightMemory {
  /// The matrix that is `streamed` has two stages.
  WeightMemory(KernelBuilder &b, const Program &program, const SoloConfig &config, Role streamed);

  MmaHeld q;
  MmaStream k;
  ScoreTables tables;
  Diagonals diagonals;
};

class TileWeights {
public:
  TileWeights(KernelBuilder &b, const StatisticsWork &work, Role streamed);

  /// A tile, or in each lane one.
  struct Place {
    const Sequence &sequence;
    Expr head;
    Span queries, keys;
  };
  Rows rowsOf(const Place &place) const;

  struct Visited {
    Logits::Tile tile;
    Expr qk;
  };
  /// Visits those of `count` places that have a visible pair. They differ only in the matrix that
  /// is streamed, whose next tile arrives meanwhile. `before` runs while the MMA does, and may be
  /// null.
  void forEach(const Expr &count, function_ref<Place(const Expr &number)> placeOf,
               KernelBuilder::Carried carried, function_ref<void(const Rows &)> before,
               function_ref<void(const Visited &)> visit);

  struct Weights {
    /// Of its row's sum, and what multiplies the pair's value. Hidden pairs have them too.
    Expr share, weight;
  };
  Weights weightsOf(const Visited &visited, const RowBase &row) const;

private:
  KernelBuilder &b;
  const StatisticsWork &work;
  const Program &program;
  Role streamed;
  WeightMemory shared;

public:
  Logits logits;

private:
  Expr kvHeadOf(const Place &place) const { return place.head / b.arg32(groupSize(b.host)); }
  /// Whether any of its pairs may be visible, and whether any may be masked.
  Exprs classesOf(const Place &place, const Expr &isReal) const;
  void load(Role matrix, const Place &place, const Expr &use) const;
  Visited multiply(const Place &place, const Expr &isPartial, const Expr &use,
                   function_ref<void(const Rows &)> before);
  void recordBadPages(const Place &place, const Visited &visited) const;
};

} // namespace attnc

#endif
