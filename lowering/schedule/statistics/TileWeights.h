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
  Expr exponentOf(const Expr &logit) const;
  /// Whether the parts must be kept apart.
  Expr isHuge() const;
};

/// Some of one head's queries, or of its keys. They need not start where the plan's tiles do.
struct Span {
  Expr first, count;
};

struct WeightMemory {
  WeightMemory(KernelBuilder &b, const Program &program, const SoloConfig &config);

  MmaHeld q;
  MmaStream k;
  ScoreTables tables;
  Diagonals diagonals;
};

class TileWeights {
public:
  TileWeights(KernelBuilder &b, const StatisticsWork &work);

  /// A tile, or in each lane one.
  struct Place {
    Sequence sequence;
    Expr head, kvHead;
    Span queries, keys;

    SmallVector<Expr *> fields() {
      return {&head, &kvHead, &queries.first, &queries.count, &keys.first, &keys.count};
    }
  };
  Rows rowsOf(const Place &place) const;

  struct Visited {
    Logits::Tile tile;
    Expr qk;
    /// Null unless the walk loads them.
    RowBase bases;
  };
  /// Those of `count` places that have a visible pair, in order. The tiles in which the next one
  /// differs arrive while one's products are in use.
  class Walk {
  public:
    using PlaceOf = std::function<Place(const Expr &number)>;
    Walk(TileWeights &weights, const Expr &count, PlaceOf placeOf, bool loadsBases = false);

    /// Visits the places that are left before `end`.
    void takeUntil(const Expr &end, KernelBuilder::Carried carried,
                   function_ref<void(const Visited &)> visit);
    SmallVector<Expr *> state();
    /// The next place, or `count`.
    Expr number;

  private:
    TileWeights &weights;
    KernelBuilder &b;
    Expr count;
    PlaceOf placeOf;
    bool loadsBases;
    /// The next one.
    Place place;
    Expr isPartial;
    /// The 32 places from `first` on, and a bit for each that is left, and for each that is
    /// partial.
    Place batch;
    Expr first, left, partial;

    SmallVector<Expr *> ofBatch();
    void loadBatch();
    void findNext();
  };

  struct Weights {
    /// Of its row's sum, and what multiplies the pair's value. Hidden pairs have them too.
    Expr share, weight;
    /// The share's binary logarithm.
    Expr exponent;
  };
  Weights weightsOf(const Visited &visited, const RowBase &row, bool mayBeHuge) const;

private:
  KernelBuilder &b;
  const StatisticsWork &work;
  const Program &program;
  WeightMemory shared;

public:
  Logits logits;

private:
  /// Whether any of its pairs may be visible, and whether any may be masked.
  Exprs classesOf(const Place &place, const Expr &isReal) const;
  void load(Role matrix, const Place &place) const;
  Visited multiply(const Place &place, const Expr &isPartial, bool loadsBases,
                   function_ref<void()> meanwhile);
  void recordBadPages(const Place &place, const Visited &visited) const;
};

} // namespace attnc

#endif
