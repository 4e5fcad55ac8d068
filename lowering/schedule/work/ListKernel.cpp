// The kernel that writes a WorkList. It has one block, and a thread for each sequence.
#include "lowering/schedule/work/WorkList.h"

namespace attnc {
namespace {

using tile::Combiner;
using tile::kWarpThreads;

/// Sums over the threads of a block of single warps, from one round to the next.
struct RunningSum {
  KernelBuilder &b;
  Value words;
  Expr warp, total;

  /// Gives the sum of all that comes before each thread's value.
  Expr add(const Expr &values) {
    Expr ofWarp = b.reduce(Combiner::Add, values), lane = b.lanes();
    b.sync(0, kListWarps); // the last sums have been read
    b.write(ofWarp, words, warp);
    b.sync(0, kListWarps);
    Expr ofWarps = b.read(words, lane % kListWarps);
    auto upTo = [&](const Expr &end) {
      return total + b.reduce(Combiner::Add, select(lane < end, ofWarps, 0));
    };
    Expr before = upTo(warp) + b.prefixSum(values);
    total = upTo(kListWarps);
    return before;
  }
};

Expr quotient(const Expr &x, const Expr &y) { return x.f32() * approximateReciprocal(y.f32()); }

} // namespace

class Lister {
public:
  Lister(KernelBuilder &b, const WorkList &list)
      : b(b), list(list), plan(list.plan), sums(b.words("sums", kListWarps)),
        offers(b.words("offers", kListWarps * 2 * kOffers)),
        sizes(b.words("sizes", kListWarps * kSizes)),
        scratch(list.prefixes ? Prefixes::allocate(b) : Value()) {}

  void run(const Expr &ofWarp) {
    warp = ofWarp;
    b.write(b.i32(0), sizes, warp * kSizes + b.lanes());
    for (Expr *field : held.fields())
      *field = b.lanes() * 0;
    measure();
    chooseSplits();
    Expr hasRoom = divide();
    b.sync(0, kListWarps);
    place(hasRoom);
  }

private:
  using Entry = WorkList::Entry;
  /// Items are sorted into this many classes by their size.
  static constexpr int64_t kSizes = kWarpThreads, kThreads = kListWarps * kWarpThreads;
  /// Of splits for each block, from 0 on.
  static constexpr int64_t kOffers = WorkList::kMostSplitsPerBlock + 1;

  KernelBuilder &b;
  const WorkList &list;
  const Plan &plan;
  Value sums, offers, sizes, scratch;
  Expr warp;
  /// That of the thread's latest sequence.
  Entry held;
  /// With `split_size`, the rows of the Partials that members need. They cannot do without.
  Expr reserved;
  Expr splitsPerTile, largestItem;

  Expr size() { return b.arg32(list.tilesPerSplit); }
  Expr room() { return b.arg32(list.partialRows); }
  Expr rowsOf(const Entry &entry) { return entry.queries * b.arg32(b.host[Quantity::Heads]); }
  /// Of the Partials, or more than there is room for.
  Expr neededRows(const Entry &entry, const Expr &splits) {
    return min(rowsOf(entry).i64() * splits.i64(), (room() + 1).i64()).i32();
  }
  RunningSum sumFrom(const Expr &first) { return {b, sums, warp, b.i32(first)}; }

  /// `visit` updates `held`. That goes through memory only if a thread has several sequences.
  void forSequences(KernelBuilder::Carried carried, bool isFirstPass,
                    function_ref<void(const Expr &index, const Expr &isReal)> visit) {
    Expr count = b.arg32(list.sequences);
    SmallVector<Expr *> state = held.fields();
    llvm::append_range(state, carried);
    auto round = [&](const Expr &first) {
      Expr index = first + warp * kWarpThreads + b.lanes(), isReal = index < count;
      if (!isFirstPass)
        b.when(count > kThreads, held.fields(), [&] { hold(list.loadEntry(b, index, isReal)); });
      if (!isFirstPass && list.prefixes)
        held.sharedTiles = select(reserved <= room(), held.sharedTiles, 0);
      visit(index, isReal);
    };
    b.forRange(0, count, state, round, kThreads);
  }

  void hold(Entry entry) {
    for (auto [to, from] : llvm::zip(held.fields(), entry.fields()))
      *to = b.lanes() * 0 + (from->isNull() ? 0 : *from);
  }

  /// Items that have the same tiles to split.
  struct Run {
    Expr tiles, width, splits;
  };
  /// The sequence's own, and then that of a prefix which it is the first to share.
  SmallVector<Run, 2> runsOf(const Entry &entry) {
    SmallVector<Run, 2> runs = {
        {max(entry.tiles - entry.sharedTiles, 0), entry.width, entry.splits - entry.sharedSplits}};
    if (list.prefixes) {
      Expr leads = (entry.members > 0) & (entry.sharedTiles > 0);
      runs.push_back(
          {select(leads, entry.sharedTiles, 0), select(leads, entry.width, 0), entry.sharedSplits});
    }
    return runs;
  }

  //===-- What each sequence has to do --------------------------------------------------------===//

  /// With `split_size`, the splits from the first that has a tile to the last.
  void findSpan(Entry &entry, const WorkItem &item, const Expr &lastWord, const Expr &isOneRow) {
    Expr first = entry.firstSplit, last = ceilDiv(item.sequence.kv.length, plan.inner.block) - 1;
    if (plan.isNeeded) {
      Expr isKnown = isOneRow & (entry.tiles > 0);
      auto bitsOf = [&](const Expr &word) {
        return b.load(plan.classWord(b, item.planRow, word), isKnown, b.i32(0)) &
               Plan::kVisitedBits;
      };
      auto ofRuns = [&](const TileRuns &runs) {
        first = select(isKnown, runs.load(b, item.planRow, item.firstWord, isKnown).first, 0);
        last = select(isKnown, runs.load(b, item.planRow, lastWord, isKnown).end() - 1, last);
      };
      last = first * 0 + last;
      plan.byForm(b, {&first, &last}, ofRuns, [&] {
        Expr low = emit<math::CountTrailingZerosOp>(bitsOf(item.firstWord)),
             high = 31 - emit<math::CountLeadingZerosOp>(bitsOf(lastWord) | 1);
        first = select(isKnown, item.firstWord * Plan::kTilesPerWord + low / 2, 0);
        last = select(isKnown, lastWord * Plan::kTilesPerWord + high / 2, last);
      });
    }
    entry.firstSplit = first / size();
    entry.splits =
        max(max(last, 0) / size() + 1 - entry.firstSplit, entry.sharedTiles / size() + 1);
  }

  void measure() {
    RunningSum members = sumFrom(0);
    forSequences({&members.total}, true, [&](const Expr &index, const Expr &isReal) {
      WorkItem item{Sequence::load(b, index, list.program.storage())};
      Expr zero = index * 0;
      Entry entry;
      for (Expr *field : entry.fields())
        *field = zero;
      entry.start = item.sequence.q.start;
      entry.queries = select(isReal, item.sequence.q.length, 0);
      WorkList::Shape shape = list.shapeOf(b, entry.queries);
      entry.width = shape.columns * shape.rowTiles;

      // The last row of tiles stands for all. Where heads differ, they count as seeing everything.
      item.head = b.i32(0);
      item.planRow = list.planRowOf(b, item, max(shape.rowTiles - 1, 0));
      Expr lastWord = list.lookUp(b, item, entry.queries > 0),
           byHead = b.arg32(plan.headTables) > 1;
      entry.tiles = select(byHead & (entry.queries > 0),
                           ceilDiv(item.sequence.kv.length, plan.inner.block), item.tiles);
      entry.firstWord = item.firstWord;
      if (list.prefixes) {
        Prefixes::Found found = list.prefixes->find(b, scratch, warp, item, shape.rowBits);
        entry.sharedTiles = found.tiles;
        entry.members = found.members;
        entry.firstMember = found.firstMember;
      }

      b.when(size() > 0, {&entry.firstSplit, &entry.splits, &entry.firstPartial, &members.total},
             [&] {
               findSpan(entry, item, lastWord, (shape.rowTiles < 2) & ~byHead);
               if (!list.prefixes)
                 return;
               entry.firstPartial =
                   members.add(select(entry.sharedTiles > 0, neededRows(entry, entry.splits), 0));
               members.total = min(members.total, room() + 1);
             });
      hold(entry);
      b.when(b.arg32(list.sequences) > kThreads, {},
             [&] { list.storeEntry(b, index, entry, isReal); });
    });
    reserved = members.total;
  }

  //===-- How far to split --------------------------------------------------------------------===//

  /// The tiles of all items, as a float.
  Expr totalWork() {
    // Their sum must fit 32 bits.
    Host most = list.mostPlaces * plan.keyTiles(b.host);
    Expr unitBits = b.arg64(max(ceilLog2(most) - 29, 0)), own = b.lanes() * 0;
    forSequences({&own}, false, [&](const Expr &, const Expr &) {
      for (const Run &run : runsOf(held))
        own = own + ((run.tiles.i64() * run.width.i64() + (1 << unitBits) - 1) >> unitBits).i32();
    });
    RunningSum sum = sumFrom(0);
    sum.add(own);
    return (max(sum.total, 1).i64() << unitBits).f32();
  }

  /// Rounded down, so that a block's share is not exceeded by a few items.
  Expr splitsOf(const Expr &tiles) {
    return max(min(fma(tiles.f32(), splitsPerTile, 0x1p-10), tiles.f32()).i32(), 1);
  }

  /// Estimates when the last block would end, for each number of splits per block.
  void chooseSplits() {
    Expr work = totalWork(), blocks = b.arg32(list.blocks);
    auto aimFor = [&](const Expr &each) { splitsPerTile = quotient(each * blocks, work); };
    // For each offer, the items and the tiles of the largest.
    Exprs found(2 * kOffers, b.lanes() * 0);
    forSequences(llvm::to_vector(llvm::make_pointer_range(found)), false,
                 [&](const Expr &, const Expr &) {
                   for (int64_t each = 0; each < kOffers; ++each) {
                     aimFor(b.i32(each));
                     for (const Run &run : runsOf(held)) {
                       Expr splits = splitsOf(run.tiles);
                       found[each] = found[each] + splits * run.width;
                       found[kOffers + each] =
                           max(found[kOffers + each], (quotient(run.tiles, splits) + 0.99).i32());
                     }
                   }
                 });
    for (auto [index, own] : llvm::enumerate(found))
      b.write(b.reduce(std::cmp_less(index, kOffers) ? Combiner::Add : Combiner::Max, own), offers,
              warp * (2 * kOffers) + index);
    b.sync(0, kListWarps);

    Expr each = min(b.lanes(), kOffers - 1), items = each * 0, largest = items + 1;
    for (int64_t other = 0; other < kListWarps; ++other) {
      items = items + b.read(offers, each + other * 2 * kOffers);
      largest = max(largest, b.read(offers, each + (other * 2 + 1) * kOffers));
    }
    items = max(items, 1);
    Expr mean = quotient(work, items), evenness = quotient(mean, largest);
    evenness = evenness * evenness;
    // Equal items end in whole waves. Unequal ones fill the last, but for a part of the largest.
    Expr share = quotient(items, blocks), waves = ((items - 1) / blocks + 1).f32();
    Expr time = fma(waves - share, evenness, share) * (mean + WorkList::kItemTime) +
                select(items > blocks, largest.f32() * (1 - evenness) * 0.35, 0);
    time = max(time, (largest + WorkList::kItemTime).f32()) +
           select(items > b.reduce(Combiner::Min, items), b.f32(WorkList::kMergeTime), 0);
    // Positive floats sort as their bits do. A tie goes to fewer splits.
    Expr best = b.reduce(Combiner::Min, (time.bitcast(b.getI32Type()) & ~0xFFF) | each) & 0xFFF;
    aimFor(best);
    largestItem = Lane{b, best}(largest);
  }

  /// Counts a run's items in their class, and gives the count before.
  Expr countBySize(const Run &run) {
    Expr share = quotient(run.tiles, max(run.splits, 1)) * quotient(b.i32(kSizes - 1), largestItem);
    Expr word = warp * kSizes + (kSizes - 1) - min(share, kSizes - 1).i32();
    return map({run.splits * run.width, word},
               [&](ArrayRef<Expr> v) {
                 return Exprs{{b, tile::AddToWordOp::create(b, v[0], sizes, v[1])}};
               })
        .front();
  }

  /// Gives false if the Partials are too few, which only overlapping sequences can cause.
  Expr divide() {
    Expr isSized = size() > 0, wanted = b.arg32(b.host[Quantity::Splits]);
    RunningSum partials = sumFrom(select(reserved <= room(), reserved, 0)), merged = sumFrom(0);
    forSequences(
        {&partials.total, &merged.total}, false, [&](const Expr &index, const Expr &isReal) {
          Entry &entry = held;
          Expr isMember = entry.sharedTiles > 0, isReserved = isSized & isMember;
          entry.sharedSplits = select(
              isMember,
              select(isSized, entry.sharedTiles / max(size(), 1), splitsOf(entry.sharedTiles)), 0);
          Expr chosen = entry.sharedSplits + splitsOf(max(entry.tiles - entry.sharedTiles, 0));
          Expr counted =
              select(entry.queries <= kMostDecodeQueries, max(min(wanted, entry.tiles), 1), 1);
          Expr splits = select(isSized, select(chosen > 1, entry.splits, 1),
                               select(wanted > 0, counted, chosen));

          Expr needed = select((splits > 1) & ~isReserved, neededRows(entry, splits), 0);
          needed = select(isSized & (needed > room()), 0, needed);
          Expr first = partials.add(needed);
          partials.total = min(partials.total, room() + 1);
          Expr isSplit = isReserved | ((needed > 0) & (needed <= room() - first));
          entry.splits = select(isSplit, splits, 1);
          entry.firstPartial = select(isReserved, entry.firstPartial, select(isSplit, first, -1));
          entry.firstMergedRow = merged.add(select(isSplit, rowsOf(entry), 0));
          list.storeEntry(b, index, entry, isReal);
          for (const Run &run : runsOf(entry))
            countBySize(run);
        });
    b.store(merged.total, b.arg64(list.counts) + 4, equal(warp, 0));
    return isSized | (partials.total <= room());
  }

  //===-- The order ---------------------------------------------------------------------------===//

  void placeRun(const Expr &run, const Expr &first, const Expr &count) {
    constexpr int64_t kOwn = 8;
    auto store = [&](const Expr &ofRun, const Expr &firstTicket, const Expr &number,
                     const Expr &end) {
      b.store(ofRun.i64() << 32 | number.i64(),
              b.arg64(list.places) + (firstTicket + number).i64() * 8, number < end);
    };
    store(run, first, b.iota(tile::Index::Row, kOwn, b.lanesLayout()), count);
    forLanes(b, count > kOwn, {}, [&](const Lane &lane) {
      Expr ofRun = lane(run), firstTicket = lane(first), end = lane(count);
      b.forRange(
          kOwn, end, {},
          [&](const Expr &step) { store(ofRun, firstTicket, step + b.lanes(), end); },
          kWarpThreads);
    });
  }

  /// A counting sort, largest first.
  void place(const Expr &hasRoom) {
    Expr ofClass = b.lanes() * 0, before = ofClass;
    for (int64_t other = 0; other < kListWarps; ++other) {
      Expr count = b.read(sizes, other * kSizes + b.lanes());
      ofClass = ofClass + count;
      before = before + select(other < warp, count, 0);
    }
    Expr total = b.reduce(Combiner::Add, ofClass);
    total = select(hasRoom & within(total, b.arg32(list.mostItems + 1)), total, 0);
    b.store(total, b.arg64(list.counts), equal(warp, 0));
    b.sync(0, kListWarps);
    b.write(b.prefixSum(ofClass) + before, sizes, warp * kSizes + b.lanes());
    b.sync(0, kListWarps);
    forSequences({}, false, [&](const Expr &index, const Expr &) {
      for (auto [which, run] : llvm::enumerate(runsOf(held)))
        placeRun(2 * index + which, countBySize(run), select(total > 0, run.splits * run.width, 0));
    });
  }
};

Kernel WorkList::buildKernel(ModuleOp module, Formulas &host) const {
  KernelBuilder b(module, "list_work", host);
  b.kernel.setAwaitsCaller(true);
  Lister lister(b, *this);
  b.role("sequences", kListWarps, 1, std::nullopt, [&](const Expr &warp) {
    tile::StartNextKernelOp::create(b);
    lister.run(warp);
  });
  return b.finish(Kernel::Stage::List, 1, true);
}

} // namespace attnc
