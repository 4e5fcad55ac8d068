// How the roles of a kernel hand buffers, and the tensor cores, to each other.
#ifndef ATTNC_LOWERING_SCHEDULE_BUILDER_RING_H
#define ATTNC_LOWERING_SCHEDULE_BUILDER_RING_H

#include "lowering/schedule/builder/KernelBuilder.h"

namespace attnc {

struct Extent;

/// Where a copy starts in its tensor map.
struct Box {
  Expr row, head, batch;
  IntegerAttr fifth;
  /// Null for 0.
  Expr column;
  /// See `tile.copy`.
  bool once = false;
  /// Null unless the map is one of bricks.
  Expr offset;
  /// Where `row` is one of an order of tokens, and is yet to be located: its sequence's rows.
  const Extent *ordered = nullptr;

  Box below(const Expr &rows) const {
    return {row + rows, head, batch, fifth, column, once, {}, ordered};
  }
  Box from(const Expr &first) const { return {row, head, batch, fifth, first, once, {}, ordered}; }
  void prefetch(Value map, Value buffer) const {
    tile::PrefetchOp::create(row.builder(), map, row, head, batch, buffer, column, fifth, offset);
  }
};

/// Slots that a producer fills and consumers release, in order. Both count uses from 0.
class Ring {
public:
  /// A slot is full after `producers` copies, or groups of `producerWarps`.
  Ring(KernelBuilder &b, StringRef title, int64_t slots, int64_t consumerWarps,
       int64_t producers = 1, int64_t producerWarps = 1);

  int64_t parts() const { return producers; }
  Expr slot(const Expr &use) const { return use % slots; }
  void awaitFree(const Expr &use) const { await(free, use, 1); }
  void publish(const Expr &use) const;
  /// Each producer has its own stage of a buffer for each slot.
  Expr stage(const Expr &use, const Expr &producer = 0) const {
    return slot(use) * producers + producer;
  }
  /// Fills a stage by TMA, which publishes it on landing.
  void copy(const Expr &use, Value map, const Box &box, Value buffer,
            const Expr &producer = 0) const;
  void copyTo(const Expr &use, Value map, const Box &box, const KernelBuilder::Stage &to) const;
  /// Likewise by `tile.copy_runs`; the box's row and batch are tiles.
  void copyRuns(const Expr &use, Value map, const Box &box, const Expr &run, Value buffer) const;
  /// Likewise by `tile.gather_rows`.
  void gather(const Expr &use, const Expr &addresses, const Expr &columns, Value buffer,
              TypeAttr format = {}, const Expr &scales = {}, int64_t scaledColumns = 0,
              bool isAligned = false) const;
  void awaitFull(const Expr &use) const { await(full, use, 0); }
  void release(const Expr &use, const Expr &condition = true) const;

private:
  KernelBuilder &b;
  int64_t slots, producers;
  Value full, free;

  void await(Value barriers, const Expr &use, int lag) const;
};

/// Ping-pong: warpgroups use a unit in rotation, so that one's softmax runs under another's MMAs. A
/// `delay` is 0, but ptxas does not know it, and so keeps the barrier after what the delay is
/// computed from.
struct PingPong {
  KernelBuilder &b;
  Expr warpgroup;
  int64_t warpgroups;

  void start() const {
    b.when(equal(warpgroup, warpgroups - 1), {}, [&] { release(); });
  }
  void acquire(const Expr &delay = 0) const {
    if (warpgroups > 1)
      b.sync(warpgroup + 1 + delay, 2 * tile::kWarpgroupWarps);
  }
  void release(const Expr &delay = 0) const {
    if (warpgroups == 1)
      return;
    Expr next =
        warpgroups == 3 ? select(warpgroup < 2, warpgroup + 1, 0) : (warpgroup + 1) % warpgroups;
    b.sync(next + 1 + delay, 2 * tile::kWarpgroupWarps, /*passing=*/true);
  }
};

} // namespace attnc

#endif
