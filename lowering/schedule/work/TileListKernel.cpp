// The kernel that joins the lists of a tile's rows. A block marks them in a bitmap, a window of
// blocks at a time, which sorts them and drops repeats.
#include "lowering/schedule/program/CallerLists.h"
#include "lowering/schedule/work/TileLists.h"

namespace attnc {

using tile::Combiner;
using tile::kWarpThreads;

class TileListWriter {
public:
  TileListWriter(ModuleOp module, StringRef name, const TileLists &lists, Formulas &host)
      : b(module, name, host), lists(lists), program(lists.program),
        bitmap(b.words("listed blocks", kWindowWords)), ranks(b.words("ranks", kWindowWords)),
        totals(b.words("totals", kWarpsPerBlock)) {}

  Kernel build() {
    b.kernel.setResidents(kRoomyResidents);
    b.role("list of a tile", kWarpsPerBlock, 1, std::nullopt, [&](const Expr &index) {
      b.joinChain();
      warp = index;
      list = b.blockId();
      tile = lists.locate(b, list / b.arg32(lists.columns));
      blocks = select(tile.rows > 0, ceilDiv(tile.sequence.kv.length, lists.blockKeys), 0);
      Expr found = b.i32(0), overhang = b.i32(0);
      b.forRange(
          0, blocks, {&found, &overhang},
          [&](const Expr &first) { joinWindow(first, found, overhang); }, kWindowWords * 32);
      b.store(found * lists.blockKeys - overhang, b.arg64(lists.slots) + list.i64() * 4,
              equal(warp, 0));
    });
    return b.finish(Kernel::Stage::Plan, lists.count, true);
  }

private:
  static constexpr int64_t kWindowWords = 4096, kThreads = kWarpsPerBlock * kWarpThreads;
  /// Of each lane.
  static constexpr int64_t kInFlight = 4;

  KernelBuilder b;
  const TileLists &lists;
  const Program &program;
  Value bitmap, ranks, totals;
  Expr warp, list, blocks;
  Tiling::Tile tile;

  void syncBlock() { b.sync(0, kWarpsPerBlock); }
  Expr thread() { return warp * kWarpThreads + b.lanes(); }

  /// `block` counts within the window, and is 0 unless the entry `counts`.
  struct Entry {
    Expr member, block, counts;
    BlockClass kind;
  };

  Expr maskHolds(const Expr &query, const Expr &block) {
    const Sequence &sequence = tile.sequence;
    BlockTable table = lists.table();
    Site site{sequence, b.i32(0), &table};
    site.fetch = [&](attn::FetchOp fetch, ArrayRef<Expr>) {
      return declarationOf(fetch).getInternal() ? b.i32(int{kPartialBlock}).to(fetch.getType())
                                                : Expr();
    };
    return map({query, block}, [&](ArrayRef<Expr> v) {
      Exprs pair = site.pair(site.head, clampPosition(sequence.q.offset + v[0]),
                             sequence.kv.offset + v[1] * lists.blockKeys);
      return Exprs{Inliner(b, program, program.mask, site, pair).result()};
    })[0];
  }

  void forEntries(const Expr &firstBlock, function_ref<void(const Entry &)> visit) {
    Expr column = list % b.arg32(lists.columns), group = b.arg32(groupSize(b.host));
    Expr perGroup = b.arg32(select(lists.byHead, lists.tilesPerGroup, 1));
    Expr inGroup = column % perGroup * b.arg32(lists.headsPerTile);
    Expr queries = b.arg32(min(lists.queriesPerTile, b.host[Quantity::QLen]));
    for (const CallerList &given : kCallerLists) {
      Expr length = b.arg32(given.length(b.host)),
           end = b.arg32(lists.joined * given.length(b.host));
      auto visitSome = [&](const Expr &first) {
        Expr index = first + b.lanes(kInFlight * kWarpThreads), member = index / length;
        Expr place = index - member * length, ownHead = member / queries;
        Expr query = member - ownHead * queries, row = tile.firstRow + query;
        Expr head = column / perGroup * group + inGroup + ownHead;
        Expr isReal = (index < end) & (query < tile.rows) & (inGroup + ownHead < group);
        Expr block = b.loadInput(CallerList::addressOf(b, given.indices, tile.sequence, head, row) +
                                     bytesAlong(b, b.host[given.indices], 3, place),
                                 isReal, b.i32(-1));
        Expr counts = (place < given.loadCount(b, tile.sequence, head, row, isReal)) &
                      within(block, blocks) & within(block - firstBlock, kWindowWords * 32);
        if (lists.appliesMask && given.kind == kPartialBlock)
          counts = counts & maskHolds(row, select(counts, block, 0));
        visit({member, select(counts, block - firstBlock, 0), counts,
               lists.appliesMask ? kFullBlock : given.kind});
      };
      b.forRange(warp * (kInFlight * kWarpThreads), end, {}, visitSome, kInFlight * kThreads);
    }
  }

  /// Sets each word's rank, counted from `found`, and gives the bits that are set in all.
  Expr rankWords(const Expr &words, const Expr &found) {
    Expr share = ceilDiv(words, kThreads) * kWarpThreads, first = warp * share;
    auto bitsAt = [&](const Expr &word) { return emit<math::CtPopOp>(b.read(bitmap, word)); };
    Expr own = b.lanes() * 0;
    b.forRange(
        first, first + share, {&own},
        [&](const Expr &word) { own = own + bitsAt(word + b.lanes()); }, kWarpThreads);
    b.write(b.reduce(Combiner::Add, own), totals, warp);
    syncBlock();

    Expr ofWarps = b.read(totals, b.lanes() % kWarpsPerBlock);
    Expr rank = found + b.reduce(Combiner::Add, select(b.lanes() < warp, ofWarps, 0));
    auto rankSome = [&](const Expr &word) {
      Expr bits = bitsAt(word + b.lanes());
      b.write(rank + b.prefixSum(bits), ranks, word + b.lanes());
      rank = rank + b.reduce(Combiner::Add, bits);
    };
    b.forRange(first, first + share, {&rank}, rankSome, kWarpThreads);
    return b.reduce(Combiner::Add, select(b.lanes() < kWarpsPerBlock, ofWarps, 0));
  }

  void clearClasses(const Expr &firstEntry, const Expr &endEntry) {
    Expr first = ceilDiv(firstEntry, TileLists::kClassesPerWord);
    Expr words = ceilDiv(endEntry, TileLists::kClassesPerWord) - first;
    Expr end = words * b.arg32(lists.joined * lists.hasClasses);
    auto clear = [&](const Expr &done) {
      Expr index = done + thread();
      b.store(b.i32(0), lists.classWordAt(b, list, index / words, first + index % words),
              index < end);
    };
    b.forRange(0, end, {}, clear, kThreads);
  }

  /// `overhang` is the keys by which the sequence's last block passes its end, if that is listed.
  void joinWindow(const Expr &firstBlock, Expr &found, Expr &overhang) {
    Expr words = min(ceilDiv(blocks - firstBlock, 32), kWindowWords);
    b.forRange(
        0, words, {}, [&](const Expr &word) { b.write(0, bitmap, word + thread()); }, kThreads);
    syncBlock();
    forEntries(firstBlock, [&](const Entry &entry) {
      // Lanes with nothing to mark must not all meet in one word.
      map({select(entry.counts, 1 << entry.block % 32, 0),
           select(entry.counts, entry.block / 32, b.lanes(kInFlight * kWarpThreads))},
          [&](ArrayRef<Expr> v) {
            tile::SetBitsOp::create(b, v[0], bitmap, v[1]);
            return Exprs();
          });
    });
    syncBlock();

    Expr end = found + rankWords(words, found);
    clearClasses(found, end);
    Expr last = min(blocks - 1 - firstBlock, kWindowWords * 32 - 1);
    Expr hasLast = unequal((b.read(bitmap, last / 32) >> last % 32) & 1, 0);
    overhang = select(hasLast, blocks * lists.blockKeys - tile.sequence.kv.length, 0);
    syncBlock();

    forEntries(firstBlock, [&](const Entry &entry) {
      Expr word = entry.block / 32, below = b.read(bitmap, word) & ((1 << entry.block % 32) - 1);
      Expr rank = b.read(ranks, word) + emit<math::CtPopOp>(below);
      const Expr &counts = entry.counts;
      b.store(firstBlock + entry.block, lists.entryAt(b, list, rank), counts);
      b.atomic(Combiner::Or, int{entry.kind} << (rank % TileLists::kClassesPerWord * 2),
               lists.classWordAt(b, list, entry.member, rank / TileLists::kClassesPerWord),
               counts & lists.isPartial(b));
    });
    syncBlock();
    found = end;
  }
};

Kernel TileLists::buildKernel(ModuleOp module, StringRef name, Formulas &host) const {
  return TileListWriter(module, name, *this, host).build();
}

} // namespace attnc
