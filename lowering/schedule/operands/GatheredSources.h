// Sources of K and V that no single TMA copy can load. Threads write some of their tiles, so
// consumers need a `tile.fence_proxy` before an MMA reads one.
#ifndef ATTNC_LOWERING_SCHEDULE_OPERANDS_GATHEREDSOURCES_H
#define ATTNC_LOWERING_SCHEDULE_OPERANDS_GATHEREDSOURCES_H

#include "lowering/schedule/operands/Pages.h"
#include "lowering/schedule/operands/TileSource.h"

namespace attnc {

/// Loads each row from an address of its own, and widens it if the ring has more bits than memory.
class GatheredSource : public TileSource {
public:
  using TileSource::TileSource;

  void open(const WorkItem &opened, const Expr &column) override {
    item = &opened;
    firstColumn = column;
  }
  void load(const Expr &use, const Tile &tile, function_ref<void()> acquire) const override;
  void drain() const override { setting.b.awaitCopies(); }

protected:
  const WorkItem *item = nullptr;
  Expr firstColumn;

  PagedTile keysOf(const Tile &tile) const {
    return {setting.program, setting.plan,   *item,      tile.firstRow,
            tile.rows,       tile.isPartial, tile.listed};
  }
  /// Calls `acquire`, and fills the ring's scales if it has those.
  void acquireWithScales(const Expr &use, const Tile &tile, function_ref<void()> acquire) const;
};

/// Whole tiles go by TMA, a run of rows at a time, if the page size allows it. Others are gathered.
class PagedSource : public GatheredSource {
public:
  explicit PagedSource(const Setting &setting);

  void load(const Expr &use, const Tile &tile, function_ref<void()> acquire) const override;
  void prefetch(const Tile &tile) const override;

private:
  /// Each lane has a run.
  struct Runs {
    Expr isReal, page, inPage, serveTile;
  };
  Runs runsOf(const Tile &tile) const;

  Value map;
  /// The rows of one copy, which divide both a page and a tile; 0 if TMA cannot be used.
  Host run;
};

/// Contiguous rows of 8 bits. They go by TMA if they are aligned for it, and are otherwise
/// gathered.
class ByteSource : public GatheredSource {
public:
  explicit ByteSource(const Setting &setting)
      : GatheredSource(setting),
        matrix(setting.b, setting.program, setting.ring.matrix, setting.ring.buffer) {}

  void load(const Expr &use, const Tile &tile, function_ref<void()> acquire) const override;
  void prefetch(const Tile &tile) const override;

private:
  Expr isCopied(const Tile &tile) const;
  Box boxOf(const Tile &tile) const;

  MatrixMap matrix;
};

} // namespace attnc

#endif
