#include "lowering/schedule/work/Prefixes.h"

#include "lowering/schedule/program/Logits.h"
#include "lowering/schedule/program/Matrices.h"

namespace attnc {
namespace {

using tile::Combiner;
using tile::kWarpThreads;

constexpr int64_t kThreads = kListWarps * kWarpThreads;
/// A shorter prefix does not repay the merge.
constexpr int64_t kFewestTiles = 4;

Expr pageAt(KernelBuilder &b, const Expr &sequence, const Expr &entry, const Expr &isRead) {
  HostOperand table = b.host[Role::PageTable];
  return b.loadInput(b.arg64(table.address()) + bytesAlong(b, table, 0, sequence) +
                         bytesAlong(b, table, 1, entry),
                     isRead, b.i32(-1));
}

/// The steps of the search, each for a thread's own sequence.
struct Search {
  KernelBuilder &b;
  const Plan &plan;
  Value words;
  Expr warp;
  const WorkItem &item;

  Expr thread() const { return warp * kWarpThreads + b.lanes(); }
  Expr firstSequence() const { return b.reduce(Combiner::Min, item.sequence.index - thread()); }

  /// The page of the last key in so many tiles. A cache that shares it shares all before it.
  Expr lastPage(const Expr &sequence, const Expr &tiles, const Expr &isRead) const {
    return pageAt(b, sequence,
                  max(tiles * plan.inner.block - 1, 0) / b.arg32(b.host[Role::K].size(2)), isRead);
  }

  /// Equal for sequences that may be members together, and negative for one that cannot be.
  Expr keyAt(const Expr &tiles, const Expr &limit) const {
    Expr page = lastPage(item.sequence.index, tiles, tiles <= limit);
    return select(page < 0, -1,
                  (page % (1 << 27)) * Prefixes::kMostQueries + item.sequence.q.length - 1);
  }

  void share(const Expr &value, const Expr &place) const {
    b.sync(0, kListWarps);
    b.write(value, words, place);
    b.sync(0, kListWarps);
  }

  /// Counts the threads' keys that pass a test.
  Expr count(function_ref<Expr(const Expr &key, const Expr &thread)> passes) const {
    constexpr int64_t kAtOnce = 16;
    Expr total = thread() * 0;
    auto round = [&](const Expr &first) {
      for (int64_t step = 0; step < kAtOnce; ++step)
        total = total + passes(b.read(words, first + step), first + step).i32();
    };
    Expr sequences = min(b.arg32(b.host[Quantity::Batch]) - firstSequence(), kThreads);
    b.forRange(0, select(warp * kWarpThreads < sequences, sequences, 0), {&total}, round, kAtOnce);
    return total;
  }

  Expr countAlike(const Expr &key) const {
    share(key, thread());
    return select(key < 0, 0,
                  count([&](const Expr &other, const Expr &) { return equal(other, key); }));
  }

  Expr anyInBlock(const Expr &holds) const {
    b.sync(0, kListWarps);
    b.write(b.any(holds).i32(), words, kThreads + warp);
    b.sync(0, kListWarps);
    return b.any(b.read(words, kThreads + b.lanes() % kListWarps) > 0);
  }

  /// The full tiles with which the row starts, up to `limit`.
  Expr leadingFullTiles(const Expr &limit) const {
    if (!plan.isNeeded)
      return limit;
    Expr tiles = limit * 0, word = b.i32(0);
    auto goesOn = [&] { return equal(tiles, word * Plan::kTilesPerWord) & (tiles < limit); };
    auto ofRuns = [&](const TileRuns &runs) {
      Expr hasRun = runs.countOf(b, item.planRow, limit > 0) > 0;
      TileRuns::Run run = runs.load(b, item.planRow, 1, hasRun);
      tiles = select(hasRun & equal(run.first, 0) & ~run.isPartial, run.count, 0);
    };
    plan.byForm(b, {&tiles}, ofRuns, [&] {
      b.whileLoop(
          {&tiles, &word}, [&] { return b.any(goesOn()); },
          [&] {
            Expr bits = b.load(plan.classWord(b, item.planRow, word), goesOn(), b.i32(0));
            tiles = tiles + emit<math::CountTrailingZerosOp>(bits ^ Plan::kVisitedBits) / 2;
            word = word + 1;
          });
    });
    return min(tiles, limit);
  }

  /// Prefixes can nest. This tries lengths that double, and takes the one that saves most reading.
  Expr bestKey(const Expr &limit, const Expr &mostMembers) const {
    Expr tiles = b.i32(kFewestTiles), best = limit * 0 - 1, mostSaved = limit * 0;
    Expr goesOn = b.boolean(true);
    b.whileLoop(
        {&tiles, &best, &mostSaved, &goesOn}, [&] { return goesOn; },
        [&] {
          Expr key = keyAt(tiles, limit), alike = countAlike(key);
          Expr saved = tiles - tiles / clamp(alike, 1, max(mostMembers, 1));
          best = select(saved > mostSaved, key, best);
          mostSaved = max(mostSaved, saved);
          goesOn = anyInBlock(alike > 1);
          tiles = tiles * 2;
        });
    return best;
  }

  /// By bisection.
  Expr tilesSharedWith(const Expr &leader, const Expr &limit) const {
    Expr low = limit * 0, high = limit;
    b.whileLoop(
        {&low, &high}, [&] { return b.any(low < high); },
        [&] {
          Expr middle = (low + high + 1) / 2, isOpen = low < high;
          Expr isShared = equal(lastPage(item.sequence.index, middle, isOpen),
                                lastPage(leader, middle, isOpen));
          high = select(isShared, high, middle - 1);
          low = select(isShared, middle, low);
        });
    return low;
  }
};

} // namespace

bool Prefixes::canBeShared(const Program &program) {
  using attn::Dependence;
  if (!program.isPaged() || !Logits::allowsSharedTiles(program) || program.isE4m3(Role::Q) ||
      program.hasBlockLists())
    return false;
  if (!program.score)
    return true;
  auto readsSequence = [](attn::BuiltinOp op) {
    return op.getWhich() > attn::Builtin::KvHeads ? WalkResult::interrupt() : WalkResult::advance();
  };
  return !program.score->walk(readsSequence).wasInterrupted() &&
         !Dependence(*program.score)
              .any(resultsOf(program.score).front(), Dependence::OnBatch | Dependence::OnHead |
                                                         Dependence::OnQuery | Dependence::OnKey);
}

Prefixes::Prefixes(const Program &program, const Plan &plan, const Host &blockM,
                   const Host &tilesPerSplit, const Host &sharesTiles, Formulas &host)
    : plan(plan), blockM(blockM), tilesPerSplit(tilesPerSplit) {
  // A fixed number of splits leaves none for a prefix.
  isSought = sharesTiles * (1 < host[Quantity::Batch]) * (kFewestTiles < plan.keyTiles(host)) *
             max(0 < tilesPerSplit, host[Quantity::Splits] < 1);
  if (program.hasHeadScale(Role::K))
    isSought = isSought * (host[Role::KScale].size(0) < 2);
}

Value Prefixes::allocate(KernelBuilder &b) { return b.words("prefixes", kThreads + kListWarps); }

Prefixes::Found Prefixes::find(KernelBuilder &b, Value scratch, const Expr &warp,
                               const WorkItem &item, const Expr &rowBits) const {
  Search search{b, plan, scratch, warp, item};
  const Sequence &sequence = item.sequence;
  Expr zero = sequence.index * 0;
  Found found{zero, zero, zero};
  SmallVector<Expr *> results = {&found.tiles, &found.members, &found.firstMember};
  Expr mostMembers = min((b.arg32(blockM) >> rowBits) / b.arg32(groupSize(b.host)), kWarpThreads);
  Expr limit = select((sequence.index < b.arg32(b.host[Quantity::Batch])) & (mostMembers > 1) &
                          within(sequence.q.length - 1, kMostQueries),
                      sequence.kv.length / plan.inner.block, 0);

  auto group = [&](const Expr &isCandidate) {
    limit = search.leadingFullTiles(select(isCandidate, limit, 0));
    Expr key = search.bestKey(limit, mostMembers), alike = search.countAlike(key);
    Expr thread = search.thread(), each = max(mostMembers, 1);
    Expr earlier = search.count(
        [&](const Expr &other, const Expr &its) { return equal(other, key) & (its < thread); });
    // Sequences are sorted by key. Threads without one keep their places, at the end.
    Expr batch = b.arg32(b.host[Quantity::Batch]), isCounted = sequence.index < batch;
    Expr start = search.count([&](const Expr &other, const Expr &its) {
      return (other < key) & (its < batch - search.firstSequence());
    });
    Expr place = select(isCounted, start + earlier, thread), first = place - earlier % each;
    Expr count = select(key < 0, 0, min(alike - earlier / each * each, each));

    search.share(sequence.index, place);
    Expr leader = b.read(scratch, select(count > 1, first, place));
    search.share(search.tilesSharedWith(leader, select(count > 1, limit, 0)), place);
    Expr tiles = select(count > 1, limit, 0);
    b.forRange(0, b.reduce(Combiner::Max, count), {&tiles}, [&](const Expr &member) {
      tiles = min(tiles, b.read(scratch, select(member < count, first + member, place)));
    });
    Expr unit = b.arg32(max(tilesPerSplit, 1));
    tiles = tiles / unit * unit;
    found.tiles = select(tiles < kFewestTiles, 0, tiles);
    found.members = select((found.tiles > 0) & equal(place, first), count, 0);
    found.firstMember = search.firstSequence() + first;
    b.store(sequence.index, b.arg64(members) + (search.firstSequence() + place).i64() * 4,
            found.tiles > 0);
  };
  b.when(b.arg32(isSought) > 0, results, [&] {
    Expr isCandidate = search.countAlike(search.keyAt(b.i32(kFewestTiles), limit)) > 1;
    b.when(search.anyInBlock(isCandidate), results, [&] { group(isCandidate); });
  });
  return found;
}

Expr Prefixes::memberOf(KernelBuilder &b, const WorkItem &item, const Expr &member) const {
  Expr last = b.arg32(b.host[Quantity::Batch] - 1);
  Expr place = clamp(item.firstMember + min(member, item.members - 1), 0, last);
  return clamp(b.load(b.arg64(members) + place.i64() * 4, true, b.i32(0)), 0, last);
}

Expr Prefixes::differ(KernelBuilder &b, const WorkItem &item, const Expr &firstTile) const {
  constexpr int64_t kMembersAtOnce = 8;
  Expr differs = b.boolean(false);
  b.when(item.members > 1, {&differs}, [&] {
    Expr pageSize = b.arg32(b.host[Role::K].size(2));
    Expr end =
        (min((firstTile + item.tiles) * plan.inner.block, item.sequence.kv.length) + pageSize - 1) /
        pageSize;
    auto compareMembers = [&](const Expr &firstMember) {
      Expr others = memberOf(
          b, item, firstMember + b.iota(tile::Index::Row, kMembersAtOnce, b.lanesLayout()));
      auto compareEntries = [&](const Expr &first) {
        Expr entry = first + b.lanes();
        differs = differs | b.any(unequal(pageAt(b, item.sequence.index, entry, entry < end),
                                          pageAt(b, others, entry, entry < end)));
      };
      b.forRange(firstTile * plan.inner.block / pageSize, end, {&differs}, compareEntries,
                 kWarpThreads);
    };
    b.forRange(1, item.members, {&differs}, compareMembers, kMembersAtOnce);
  });
  return differs;
}

} // namespace attnc
