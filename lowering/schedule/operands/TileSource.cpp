#include "lowering/schedule/operands/TileSource.h"

#include "lowering/schedule/operands/GatheredSources.h"
#include "runtime/ScaledRow.h"

namespace attnc {

namespace {

/// A sequence's rows follow each other, so one TMA copy loads a tile.
class ContiguousSource : public TileSource {
public:
  explicit ContiguousSource(const Setting &setting)
      : TileSource(setting),
        matrix(setting.b, setting.program, setting.ring.matrix, setting.ring.buffer) {}

  void open(const WorkItem &item, const Expr &firstColumn) override {
    origin =
        matrix.originOf(item.sequence, headOf(item, axisOf(setting.ring.matrix))).from(firstColumn);
    origin.once = setting.readsOnce;
  }

  void load(const Expr &use, const Tile &tile, function_ref<void()> acquire) const override {
    acquire();
    matrix.copy(setting.ring, use, origin.below(tile.firstRow));
  }

  void prefetch(const Tile &tile) const override { matrix.prefetch(origin.below(tile.firstRow)); }

private:
  MatrixMap matrix;
  Box origin;
};

/// V in E4M3, of which the quantiser has left each tile transposed in the workspace.
class TransposedSource : public TileSource {
public:
  explicit TransposedSource(const Setting &setting)
      : TileSource(setting), map(setting.quantised->valueMap(setting.b, setting.ring.buffer)) {}

  void open(const WorkItem &opened, const Expr &firstColumn) override {
    item = &opened;
    channel = firstColumn;
  }

  void load(const Expr &use, const Tile &tile, function_ref<void()> acquire) const override {
    KernelBuilder &b = setting.b;
    Expr number = setting.quantised->tileOf(b, item->sequence, item->kvHead, tile.firstRow);
    acquire();
    const TileRing &ring = setting.ring;
    for (int64_t part = 0; part < ring.parts(); ++part)
      ring.copy(use, map, {b.i32(channel) + part * ring.type().getRows(), number, b.i32(0)},
                ring.buffer, part);
  }

private:
  Value map;
  const WorkItem *item = nullptr;
  Expr channel;
};

} // namespace

TileRing::TileRing(KernelBuilder &b, const Program &program, Role matrix, const Shape &shape,
                   int64_t consumerWarps, int64_t producerWarps)
    : Ring(b, titleOf(matrix), shape.slots, consumerWarps, shape.parts, producerWarps),
      matrix(matrix), firstColumn(shape.firstColumn),
      buffer(allocateTiles(b, program, matrix, shape.slots * shape.parts, shape.rows,
                           shape.columns)) {}

TileRing::TileRing(KernelBuilder &b, const Program &program, const TileRing &wide, int64_t slots)
    : Ring(b, ("8-bit " + titleOf(wide.matrix)).str(), slots, tile::kWarpgroupWarps),
      matrix(wide.matrix), firstColumn(wide.firstColumn),
      buffer(b.allocate(("8-bit " + titleOf(matrix)).str(),
                        b.getType<tile::BufferType>(slots, wide.type().getRows(),
                                                    wide.type().getColumns(),
                                                    program.storedType(matrix)))) {
  if (program.hasScaledRows())
    scaleGroups = type().getColumns() / ScaledRow::kGroup;
  if (program.hasTokenScales() || program.hasScaledRows())
    scales =
        b.words((titleOf(matrix) + " scales").str(), slots * scaleGroups * type().getRows() + 1);
}

void TileRing::widenFrom(const TileRing &bytes, const Expr &use) const {
  bytes.awaitFull(use);
  awaitFree(use);
  tile::WidenOp::create(use.builder(), bytes.buffer, bytes.slot(use), buffer, slot(use),
                        bytes.scales, bytes.scaleGroups);
  tile::FenceProxyOp::create(use.builder());
  bytes.release(use);
  publish(use);
}

std::unique_ptr<TileSource> TileSource::create(const Setting &setting) {
  const Program &program = setting.program;
  Role matrix = setting.ring.matrix;
  if (program.gathersKeys || (program.widens(matrix) && setting.ring.type().getElementBytes() > 1))
    return std::make_unique<GatheredSource>(setting);
  if (program.isPaged() && !program.isCopied(matrix))
    return std::make_unique<PagedSource>(setting);
  if (program.widens(matrix))
    return std::make_unique<ByteSource>(setting);
  if (matrix == Role::V && program.isFp8())
    return std::make_unique<TransposedSource>(setting);
  return std::make_unique<ContiguousSource>(setting);
}

} // namespace attnc
