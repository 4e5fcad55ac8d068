// What the kernels of RowSums.h share. A subclass finds the tiles of rows, and their keys.
#ifndef ATTNC_LOWERING_SCHEDULE_BACKWARD_ROWSUMSKERNEL_H
#define ATTNC_LOWERING_SCHEDULE_BACKWARD_ROWSUMSKERNEL_H

#include "lowering/schedule/backward/ScoreGradients.h"
#include "lowering/schedule/operands/MmaOperands.h"

namespace attnc {

class RowSumsKernel {
public:
  /// A tile's keys divide `mostColumns`.
  RowSumsKernel(ModuleOp module, const Program &program, const Deltas &deltas, int64_t mostColumns,
                Formulas &host);
  virtual ~RowSumsKernel() = default;

protected:
  struct Layout {
    Layout(const Program &program, int64_t mostColumns, bool hasWgmma);
    int64_t columns;
    bool holdsInShared, onWgmma;
  };

  KernelBuilder b;
  const Program &program;
  const Deltas &deltas;
  Layout layout;
  /// A block waits for each tile that it loads, and only the others on its multiprocessor cover
  /// that.
  int64_t residents = 2;
  /// It has tile::kMmaRows rows, of one head unless it says otherwise.
  WorkItem item;

  virtual Rows rows() = 0;
  /// For `rows()`.
  virtual Deltas::Queries queries() = 0;
  struct KeyTile {
    /// `keys` may exceed the tile's.
    Expr firstColumn, firstKey, keys, isPartial;
  };
  virtual void load(const MmaStream &stream, Role matrix, const KeyTile &tile);
  virtual void forKeyTiles(KernelBuilder::Carried sums,
                           function_ref<void(const KeyTile &)> visit) = 0;
  void sumRows();

private:
  std::array<MmaHeld, 2> held;
  std::array<MmaStream, 2> streams;
  ScoreTables tables;
  Diagonals diagonals;
  Logits logits;

  void store(const Expr &lse, Expr mass, const Expr &weighted);
};

} // namespace attnc

#endif
