// Where the tiles that stream through a Hopper kernel come from.
#ifndef ATTNC_LOWERING_SCHEDULE_OPERANDS_TILESOURCE_H
#define ATTNC_LOWERING_SCHEDULE_OPERANDS_TILESOURCE_H

#include "lowering/schedule/operands/Quantised.h"
#include "lowering/schedule/work/Work.h"

namespace attnc {

/// A matrix's tiles in shared memory, with the ring that guards them.
struct TileRing : Ring {
  struct Shape {
    /// Each slot has a stage for each part, which is copied on its own.
    int64_t slots, parts, rows, columns;
    /// Of the matrix, where its tiles come in pieces.
    int64_t firstColumn = 0;
  };
  TileRing(KernelBuilder &b, const Program &program, Role matrix, const Shape &shape,
           int64_t consumerWarps, int64_t producerWarps = 1);
  /// For the 8-bit tiles from which a warpgroup fills `wide`.
  TileRing(KernelBuilder &b, const Program &program, const TileRing &wide, int64_t slots);

  Role matrix;
  int64_t firstColumn = 0;
  Value buffer;
  /// With those, where rows have their own scales: `scaleGroups` for each row of each slot, and a
  /// spare one.
  Value scales;
  int64_t scaleGroups = 1;

  /// Fills a slot from the same use of `bytes`, as the code of a warpgroup.
  void widenFrom(const TileRing &bytes, const Expr &use) const;

  KernelBuilder::Stage at(const Expr &use, const Expr &part = 0) const {
    return {buffer, stage(use, part)};
  }
  tile::BufferType type() const { return cast<tile::BufferType>(buffer.getType()); }
};

/// Fills the stages of a TileRing, as the code of one loading warp.
class TileSource {
public:
  struct Setting {
    KernelBuilder &b;
    const Program &program;
    const Plan &plan;
    const TileRing &ring;
    /// See `tile.copy`.
    bool readsOnce = false;
    /// Null in the backward pass.
    const Quantised *quantised = nullptr;
  };
  /// The source that suits the way in which the program's matrix is stored.
  static std::unique_ptr<TileSource> create(const Setting &setting);

  explicit TileSource(const Setting &setting) : setting(setting) {}
  virtual ~TileSource() = default;

  /// The tiles that follow are this item's, from `firstColumn` on, which is null for 0. The item
  /// must outlive them.
  virtual void open(const WorkItem &item, const Expr &firstColumn) = 0;

  struct Tile {
    /// Within the sequence. `rows` counts to its end, and so may exceed the tile's.
    Expr firstRow, rows, isPartial;
    /// As in PagedTile.
    std::optional<ListedKeys> listed;
  };
  /// Works out addresses while the stage may still be in use, calls `acquire` to wait for it, and
  /// starts to fill it. The stage is published when it lands.
  virtual void load(const Expr &use, const Tile &tile, function_ref<void()> acquire) const = 0;
  /// Brings a tile of all columns into L2, if TMA would load it.
  virtual void prefetch(const Tile &) const {}

  /// Before the warp ends.
  virtual void drain() const {}

protected:
  Setting setting;
};

} // namespace attnc

#endif
