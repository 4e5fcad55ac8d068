// What a warpgroup sums for its rows of a work item, apart from the MMAs and their operands.
#ifndef ATTNC_LOWERING_SCHEDULE_TANGENTS_TANGENTSUMS_H
#define ATTNC_LOWERING_SCHEDULE_TANGENTS_TANGENTSUMS_H

#include "lowering/schedule/program/Dropout.h"
#include "lowering/schedule/tangents/Duals.h"
#include "lowering/schedule/tangents/Tangents.h"

namespace attnc {

class TangentSums {
public:
  struct Memory {
    Memory(KernelBuilder &b, const Program &program, const SoloConfig &config);

    ScoreTables tables;
    Diagonals diagonals;
    Value staging;
  };
  /// The item of the block, whose `part` is a slice of the output.
  static WorkItem itemOf(KernelBuilder &b, const TangentWork &work);

  /// Starts them from nothing.
  TangentSums(KernelBuilder &b, const TangentWork &work, const Memory &memory, const WorkItem &item,
              const Expr &warpgroup);
  SmallVector<Expr *> state();
  Rows rows() const;
  /// Within the sequence.
  Expr row() const { return firstRow + b.rows(tile::kMmaRows); }

  struct Tile {
    Logits::Tile pairs;
    Dropout dropout;
  };
  /// Does all that needs no products.
  Tile prepare(const Expr &firstKey, const Expr &isPartial) const;
  struct Operands {
    Expr weights, dWeights;
  };
  /// From Q x K' and its tangent. The caller then adds weights x V to `output`, and to `dOutput`
  /// both dWeights x V and weights x dV.
  Operands weigh(const Tile &tile, const Expr &products, const Expr &dProducts);
  Expr output, dOutput;
  void store() const;

private:
  KernelBuilder &b;
  const TangentWork &work;
  const Program &program;
  const Memory &memory;
  const WorkItem &item;
  Logits logits;
  Expr warpgroup, firstRow;
  Exprs rowTerms;
  Dropout::Stream stream;

  Softmax softmax;
  /// The tangent of the softmax's sum, and the estimate of dLSE that `dOutput` has subtracted. If
  /// that waited for the end, a part of dW that a row shares would swamp the rest in 16 bits.
  Expr moment, centre;
  /// The tiles so far.
  Expr count;

  struct Step {
    Softmax::Step own;
    /// The tangents of the weights, and of what each pair adds to its row's sum.
    Expr dWeights, dShares;
  };
  Step advance(const Logits::Tile &tile, const Duals &duals);
  Expr recentre(const Step &step);
};

} // namespace attnc

#endif
