// From a warpgroup's tile of sums to those of its cells, and on to their places in memory.
#ifndef ATTNC_LOWERING_SCHEDULE_STATISTICS_CELLSUMS_H
#define ATTNC_LOWERING_SCHEDULE_STATISTICS_CELLSUMS_H

#include "lowering/schedule/statistics/Pooling.h"

namespace attnc {

/// For one span of keys, and a few bands that follow each other. Each has a *slot* of shared
/// memory, so that all threads have work when the slots are summed together.
struct CellSums {
  static Value allocate(KernelBuilder &b);
  static Host slotsOf(const Pooling &pooling, const SoloConfig &config);

  KernelBuilder &b;
  const SoloConfig &config;
  const Pooling &pooling;
  Value memory;
  /// The first band, its number in the round, how many there are, and the span of keys.
  Pooling::Band band;
  Expr number, bands, span;

  /// `zero` is yet to be added to the sums.
  void put(const Expr &slot, const Expr &sums, const Expr &zero) const;
  /// For a band without a visible pair, where there are several.
  void putNothing(const Expr &slot) const;
  /// After all of those.
  void store() const;
  /// In their place, where no band has a visible pair.
  void storeNothing() const;

private:
  Expr hasGrains() const { return b.arg32(slotsOf(pooling, config)) > 1; }
  /// Within the spans.
  struct Cell {
    Expr slot, row, column;
  };
  void storeCell(const Cell &cell, const Expr &isReal, const Expr &sum, bool isVisited) const;
  /// Those of all rows in so many columns. Spare threads get a cell that is not real.
  void forCells(const Expr &columns,
                function_ref<void(const Cell &, const Expr &isReal)> visit) const;
  void flag(bool isVisited) const;

  Expr read(const Expr &index) const { return b.read(memory, index).bitcast(b.getF32Type()); }
  void write(const Expr &sums, const Expr &index) const {
    b.write(sums.bitcast(b.getI32Type()), memory, index);
  }
  Expr sumOf(const Expr &like, const Expr &count,
             function_ref<Expr(const Expr &step)> indexOf) const;
  void sumDown(const Expr &columns) const;
  void storeByChunks(const Expr &sums) const;
};

} // namespace attnc

#endif
