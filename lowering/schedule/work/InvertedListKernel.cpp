// The kernel that sorts a chunk's entries by their blocks. It ranks them within their lists and
// counts those of each block, and then goes through them again to put each in its place.
#include "lowering/schedule/program/CallerLists.h"
#include "lowering/schedule/program/ListedMask.h"
#include "lowering/schedule/work/InvertedLists.h"

namespace attnc {

using tile::kWarpThreads;

class InvertedListWriter {
public:
  InvertedListWriter(ModuleOp module, StringRef name, const InvertedLists &lists, Formulas &host)
      : b(module, name, host), lists(lists), program(lists.program),
        cursors(b.words("entries of blocks", kSpare + kThreads)), keys(b.words("keys", kBatch)),
        distinct(b.words("distinct", kBatch)) {}

  Kernel build() {
    b.kernel.setResidents(2);
    b.role("chunk", 1, kWarps, std::nullopt, [&](const Expr &) {
      b.joinChain();
      b.when(lists.survey.goesByBlocks(b), {}, [&] { sort(); });
    });
    return b.finish(Kernel::Stage::Plan, lists.chunks, true);
  }

private:
  static constexpr int64_t kWarps = 16, kThreads = kWarps * kWarpThreads, kBatch = 3 * kThreads;
  /// The rank of an entry that names no block, or one that its list has already.
  static constexpr int64_t kDropped = InvertedLists::kLongestList;
  static constexpr int64_t kKeyBits = 30, kNoKey = 1 << kKeyBits;
  /// In a batch, lists are padded to a multiple of this.
  static constexpr int64_t kUnrolled = 4;
  /// From here on, each thread has a cursor for such entries.
  static constexpr int64_t kSpare = InvertedLists::kMostBlocks + kThreads;

  KernelBuilder b;
  const InvertedLists &lists;
  const Program &program;
  Value cursors, keys, distinct;
  Expr chunk, kvHead, blocks, keyTiles;
  Tiling::Tile tile;

  Expr placeIn(const Host &array, const Host &each, int64_t bytes, const Expr &index) {
    return InvertedLists::placeIn(b, array, each, bytes, chunk, index);
  }

  /// A place counts through a row's full list, and then its partial one.
  struct Entry {
    Expr list, place, isReal, query, block, isPartial, rankAddress;
  };

  Host stride() const { return roundUp(lists.length, kUnrolled); }

  /// A batch holds whole lists.
  void forBatches(function_ref<void(const Entry &)> visit) {
    const auto &[partial, full] = kCallerLists;
    Expr length = b.arg32(lists.length), perQuery = b.arg32(lists.listsPerQuery);
    Expr perBatch = b.arg32(kBatch / stride()), end = tile.rows * perQuery, first = b.i32(0);
    Expr inBatch = b.lanes(kBatch) / b.arg32(stride());
    Expr place = b.lanes(kBatch) - inBatch * b.arg32(stride());
    auto visitBatch = [&] {
      Expr list = first + inBatch, isReal = (inBatch < perBatch) & (list < end) & (place < length);
      Expr inChunk = list / perQuery, query = tile.firstRow + inChunk;
      Expr head = kvHead * b.arg32(groupSize(b.host)) + (list - inChunk * perQuery);
      Expr block = b.lanes(kBatch) * 0 - 1, inPartial = place - b.arg32(full.length(b.host));
      for (auto [given, own] : {std::pair(&full, &place), {&partial, &inPartial}}) {
        b.when((b.arg32(given->length(b.host)) > 0) & (blocks > 0), {&block}, [&] {
          block = max(block, given->loadEntry(b, tile.sequence, head, query, *own, isReal));
        });
      }
      visit({list, place, isReal, query, block, inPartial >= 0,
             placeIn(lists.ranks, lists.entries, 1, list * length + place)});
      first = first + perBatch;
    };
    b.whileLoop({&first}, [&] { return first < end; }, visitBatch);
  }

  /// Adds 1 to each block's cursor, and gives what it was. Other lanes must not meet in one word.
  Expr advance(const Expr &block, const Expr &counts) {
    Expr spare = kSpare + b.lanes(kBatch) % kThreads;
    return map({select(counts, block, spare)}, [&](ArrayRef<Expr> v) {
      return Exprs{{b, tile::AddToWordOp::create(b, b.i32(1), cursors, v[0])}};
    })[0];
  }

  void rank(const Entry &entry) {
    Expr lane = b.lanes(kBatch), length = b.arg32(stride());
    Expr first = min(lane - entry.place, kBatch - length);
    auto forOthers = [&](Value words, KernelBuilder::Carried carried,
                         function_ref<void(const Expr &)> visit) {
      auto visitSome = [&](const Expr &done) {
        for (int64_t step = 0; step < kUnrolled; ++step)
          visit(b.read(words, first + done + step));
      };
      b.forRange(0, length, carried, visitSome, kUnrolled);
    };
    Expr key = select(within(entry.block, blocks), entry.block << 8 | entry.place, kNoKey);
    b.write(key, keys, lane);
    b.syncGroup();
    Expr isRepeat = lane < 0;
    forOthers(keys, {&isRepeat}, [&](const Expr &theirs) {
      isRepeat = isRepeat | within(theirs - (key & ~kDropped), entry.place);
    });
    key = select(isRepeat, kNoKey, key);
    b.write(key, distinct, lane);
    b.syncGroup();

    Expr below = lane * 0, count = below + (lists.pieces == 1 ? length : 0);
    forOthers(distinct, {&below, &count}, [&](const Expr &theirs) {
      below = below - ((theirs - key) >> 31);
      // The last block may have fewer pieces.
      count = lists.pieces == 1 ? count - (theirs >> kKeyBits)
                                : count + clamp(keyTiles - min(theirs >> 8, blocks) * lists.pieces,
                                                0, lists.pieces);
    });
    b.store(select(key < kNoKey, below, kDropped).to(b.getI8Type()), entry.rankAddress,
            entry.isReal);
    b.store(count, placeIn(lists.counts, lists.lists, 4, entry.list),
            entry.isReal & equal(entry.place, 0));
    advance(entry.block, key < kNoKey);
  }

  /// Each thread sums a run of the blocks' counts.
  void findStarts() {
    Expr thread = b.lanes(kThreads), each = b.arg32(ceilDiv(lists.blocks + 1, kThreads));
    Expr own = thread * 0;
    b.forRange(0, each, {&own},
               [&](const Expr &step) { own = own + b.read(cursors, thread * each + step); });
    Expr start = b.prefixSum(own);
    b.write(start + own, keys, thread);
    b.syncGroup();
    b.forRange(1, kWarps, {&start}, [&](const Expr &warp) {
      Expr end = warp * kWarpThreads;
      start = start + select(end <= thread, b.read(keys, end - 1), 0);
    });
    b.forRange(0, each, {&start}, [&](const Expr &step) {
      Expr block = thread * each + step, count = b.read(cursors, block);
      b.write(start, cursors, block);
      b.store(start, placeIn(lists.starts, lists.blocks + 1, 4, block),
              block <= b.arg32(lists.blocks));
      start = start + count;
    });
  }

  /// The order within a block varies from run to run, but no result depends on it.
  void place(const Entry &entry) {
    Expr rank =
        b.load(entry.rankAddress, entry.isReal, b.i32(kDropped).to(b.getI8Type())).i32() & kDropped;
    Expr counts = rank < kDropped;
    Expr isFull = ~entry.isPartial | maskHoldsThroughout(b, program, tile.sequence, entry.query,
                                                         select(counts, entry.block, 0));
    b.store(entry.list << 9 | rank << 1 | isFull.i32(),
            placeIn(lists.sorted, lists.entries, 4, advance(entry.block, counts)), counts);
  }

  void sort() {
    Expr perHead = b.arg32(lists.queries.count(b.host));
    chunk = b.blockId();
    kvHead = chunk / perHead;
    tile = lists.queries.locate(b, chunk % perHead);
    Expr length = select(tile.rows > 0, tile.sequence.kv.length, 0);
    blocks = ceilDiv(length, keysPerBlock(program));
    keyTiles = ceilDiv(length, lists.pieceKeys);
    for (auto [word, value] : llvm::enumerate(Exprs{tile.sequence.index, tile.firstRow, keyTiles}))
      b.store(value, placeIn(lists.headers, int64_t{InvertedLists::kHeaderWords}, 4, b.i32(word)),
              true);

    b.forRange(
        0, b.arg32(lists.blocks + 1), {},
        [&](const Expr &first) { b.write(0, cursors, first + b.lanes(kThreads)); }, kThreads);
    b.write(0, cursors, kSpare + b.lanes(kThreads));
    forBatches([&](const Entry &entry) { rank(entry); });
    b.syncGroup();
    findStarts();
    b.syncGroup();
    forBatches([&](const Entry &entry) { place(entry); });
  }
};

Kernel InvertedLists::buildKernel(ModuleOp module, StringRef name, Formulas &host) const {
  return InvertedListWriter(module, name, *this, host).build();
}

} // namespace attnc
