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
        totals(b.words("totals", kWarpsPerBlock)) {
    if (hasLongLists)
      collected = b.words("classes", kWarpsPerBlock * kCollectedWords);
  }

  Kernel build() {
    b.kernel.setResidents(kRoomyResidents);
    b.role("list of a tile", kWarpsPerBlock, 1, std::nullopt, [&](const Expr &index) {
      b.joinChain();
      warp = index;
      b.when(~goesByBlocks(), {}, [&] { join(b.blockId()); });
    });
    return b.finish(Kernel::Stage::Plan, lists.count, true);
  }

  /// The blocks of a call that may go by blocks fit one window.
  Kernel buildSurvey(const ListSurvey &survey) {
    Value tally = b.words("entries", kThreads);
    b.kernel.setResidents(kRoomyResidents);
    b.role("sample", kWarpsPerBlock, 1, std::nullopt, [&](const Expr &index) {
      b.joinChain();
      warp = index;
      Expr sample = b.blockId().i64(), count = b.arg64(lists.count);
      open((((2 * sample + 1) * count / (2 * ListSurvey::kSamples) + sample) % count).i32());
      Host perSpan = (survey.timePerSlot << lists.spanBits) * lists.blockKeys;
      Host perEntry = survey.timePerEntry * select(lists.byHead, 1, groupSize(b.host));
      Expr gain = b.f32(0);
      b.when(spans > 0, {&gain}, [&] {
        b.write(0, tally, thread());
        Expr words = mark(b.i32(0), [&](const Entry &entry) {
          b.write(b.read(tally, thread()) + b.reduce(Combiner::Add, entry.counts.i32()), tally,
                  thread());
        });
        Expr ofWarps = b.read(tally, b.lanes() % kWarpsPerBlock * kWarpThreads);
        Expr entries = b.reduce(Combiner::Add, select(b.lanes() < kWarpsPerBlock, ofWarps, 0));
        gain = rankWords(words, b.i32(0)).f32() * b.arg64(perSpan).f32() -
               entries.f32() * b.arg64(perEntry).f32();
      });
      b.store(gain, survey.gainAt(b, b.blockId()), equal(warp, 0));
    });
    return b.finish(Kernel::Stage::Plan, survey.isTaken * ListSurvey::kSamples, true);
  }

private:
  static constexpr int64_t kWindowWords = 4096, kThreads = kWarpsPerBlock * kWarpThreads;
  /// The entries that a warp loads at once, and the words of classes that it collects.
  static constexpr int64_t kBatch = 4 * kWarpThreads, kCollectedWords = 512;

  KernelBuilder b;
  const TileLists &lists;
  const Program &program;
  /// Lists of a few keys a block tend to be.
  bool hasLongLists = lists.blockKeys < 16;
  Value bitmap, ranks, totals, collected;
  Expr warp, list, blocks, spanBits, spans;
  Tiling::Tile tile;

  void syncBlock() { b.sync(0, kWarpsPerBlock); }
  Expr thread() { return warp * kWarpThreads + b.lanes(); }

  /// `span` counts within the window. It and `block` are 0 unless the entry `counts`.
  struct Entry {
    Expr member, query, block, span, counts;
    BlockClass kind;
  };

  /// Also records that for the later kernels.
  Expr goesByBlocks() {
    const std::optional<ListSurvey> &survey = lists.route.survey;
    if (!survey)
      return b.boolean(false);
    Expr isTaken = b.arg32(survey->isTaken) > 0;
    Expr gains =
        b.reduce(Combiner::Add, b.load(survey->gainAt(b, b.lanes()), isTaken, b.f32(0))) > 0;
    b.store(gains.i32(), survey->verdictAt(b), isTaken & equal(b.blockId() + warp, 0));
    return gains;
  }

  void open(const Expr &number) {
    list = number;
    tile = lists.locate(b, list / b.arg32(lists.columns));
    blocks = select(tile.rows > 0, ceilDiv(tile.sequence.kv.length, lists.blockKeys), 0);
    spanBits = b.arg32(lists.spanBits);
    spans = ((blocks - 1) >> spanBits) + 1;
  }

  Expr maskHolds(const Expr &query, const Expr &block) {
    const Sequence &sequence = tile.sequence;
    BlockTable table = lists.table();
    Site site = withPartialBlocks({sequence, b.i32(0), &table});
    return map({query, block}, [&](ArrayRef<Expr> v) {
      Exprs pair = site.pair(site.head, clampPosition(sequence.q.offset + v[0]),
                             sequence.kv.offset + v[1] * lists.blockKeys);
      return Exprs{Inliner(b, program, program.mask, site, pair).result()};
    })[0];
  }

  struct Member {
    Expr number, head, query, isReal;
  };
  Member memberAt(const Expr &number) {
    Expr column = list % b.arg32(lists.columns), group = b.arg32(groupSize(b.host));
    Expr perGroup = b.arg32(select(lists.byHead, lists.tilesPerGroup, 1));
    Expr queries = b.arg32(min(lists.queriesPerTile, b.host[Quantity::QLen]));
    Expr ownHead = number / queries, query = number - ownHead * queries;
    Expr inGroup = column % perGroup * b.arg32(lists.headsPerTile) + ownHead;
    return {number, column / perGroup * group + inGroup, tile.firstRow + query,
            (number < b.arg32(lists.joined)) & (query < tile.rows) & (inGroup < group)};
  }

  Entry entryOf(const CallerList &given, const Member &member, const Expr &place,
                const Expr &firstSpan) {
    Expr block = given.loadEntry(b, tile.sequence, member.head, member.query, place, member.isReal);
    Expr span = (block >> spanBits) - firstSpan;
    Expr counts = within(block, blocks) & within(span, kWindowWords * 32);
    if (lists.appliesMask && given.kind == kPartialBlock)
      counts = counts & maskHolds(member.query, select(counts, block, 0));
    return {member.number,           member.query, select(counts, block, 0),
            select(counts, span, 0), counts,       lists.appliesMask ? kFullBlock : given.kind};
  }

  /// Long lists go to the warps one by one, or in parts if they are few.
  Host partsOfList() { return max(kWarpsPerBlock / lists.joined, 1); }
  void forParts(function_ref<void(const Member &, const Expr &part)> visit) {
    Expr parts = b.arg32(partsOfList());
    b.forRange(
        warp, b.arg32(lists.joined * partsOfList()), {},
        [&](const Expr &unit) { visit(memberAt(unit / parts), unit % parts); }, kWarpsPerBlock);
  }
  void forEntriesOf(const Member &member, const Expr &part, const Expr &firstSpan,
                    function_ref<void(const Entry &)> visit) {
    for (const CallerList &given : kCallerLists) {
      Expr share = b.arg32(roundUp(ceilDiv(given.length(b.host), partsOfList()), kBatch));
      b.forRange(
          part * share, min((part + 1) * share, b.arg32(given.length(b.host))), {},
          [&](const Expr &first) {
            visit(entryOf(given, member, first + b.lanes(kBatch), firstSpan));
          },
          kBatch);
    }
  }

  void forEntries(const Expr &firstSpan, function_ref<void(const Entry &)> visit) {
    if (hasLongLists) {
      forParts([&](const Member &member, const Expr &part) {
        forEntriesOf(member, part, firstSpan, visit);
      });
      return;
    }
    for (const CallerList &given : kCallerLists) {
      Expr length = b.arg32(given.length(b.host));
      auto visitSome = [&](const Expr &first) {
        Expr index = first + b.lanes(kBatch), member = index / length;
        visit(entryOf(given, memberAt(member), index - member * length, firstSpan));
      };
      b.forRange(warp * kBatch, b.arg32(lists.joined * given.length(b.host)), {}, visitSome,
                 kWarpsPerBlock * kBatch);
    }
  }

  /// Lanes with nothing to set must not all meet in one word.
  void setBits(Value words, const Expr &index, const Expr &bits, const Expr &isSet,
               const Expr &spare = 0) {
    map({select(isSet, bits, 0), select(isSet, index, spare + b.lanes(kBatch) % kWarpThreads)},
        [&](ArrayRef<Expr> v) {
          tile::SetBitsOp::create(b, v[0], words, v[1]);
          return Exprs();
        });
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

  /// The words of classes that so many entries have a part in.
  Expr wordsFor(const Expr &entries) {
    int64_t unit = lists.classUnit();
    return ceilDiv(entries << spanBits, unit) * (unit / TileLists::kClassesPerWord);
  }

  void clearClasses(const Expr &firstEntry, const Expr &endEntry) {
    Expr first = wordsFor(firstEntry), words = wordsFor(endEntry) - first;
    Expr end = words * b.arg32(lists.joined * lists.hasClasses);
    auto clear = [&](const Expr &done) {
      Expr index = done + thread();
      b.store(b.i32(0), lists.classWordAt(b, list, index / words, first + index % words),
              index < end);
    };
    b.forRange(0, end, {}, clear, kThreads);
  }

  /// Gives the words of the bitmap that are in use. `inspect` may be null.
  Expr mark(const Expr &firstSpan, function_ref<void(const Entry &)> inspect) {
    Expr words = min(ceilDiv(spans - firstSpan, 32), kWindowWords);
    // Long lists would crowd a small bitmap, so each lane then marks a copy of its own.
    Value marked = hasLongLists ? ranks : bitmap;
    Expr copies = hasLongLists
                      ? select(words <= kWindowWords / kWarpThreads, b.i32(kWarpThreads), 1)
                      : b.i32(1);
    b.forRange(
        0, words * copies, {}, [&](const Expr &word) { b.write(0, marked, word + thread()); },
        kThreads);
    syncBlock();
    forEntries(firstSpan, [&](const Entry &entry) {
      setBits(marked, entry.span / 32 * copies + (b.lanes(kBatch) & (copies - 1)),
              1 << entry.span % 32, entry.counts);
      if (inspect)
        inspect(entry);
    });
    syncBlock();
    if (!hasLongLists)
      return words;

    auto joinCopies = [&](const Expr &first) {
      Expr word = first + thread(), bits = word * 0;
      b.forRange(0, copies, {&bits}, [&](const Expr &copy) {
        bits =
            bits | b.read(marked, min(word, words - 1) * copies + ((word + copy) & (copies - 1)));
      });
      b.write(select(word < words, bits, 0), bitmap, word);
    };
    b.forRange(0, words, {}, joinCopies, kThreads);
    syncBlock();
    return words;
  }

  struct Placed {
    /// In the list; and of the member's words of classes, with the entry's bits in that.
    Expr rank, word, bits;
  };
  Placed place(const Entry &entry) {
    Expr word = entry.span / 32, below = b.read(bitmap, word) & ((1 << entry.span % 32) - 1);
    Expr rank = b.read(ranks, word) + emit<math::CtPopOp>(below), kind = b.i32(int{entry.kind});
    if (lists.mayPromote && entry.kind == kPartialBlock)
      kind = kind + maskHoldsThroughout(b, program, tile.sequence, entry.query, entry.block).i32();
    Expr own = lists.placeOfClass((rank << spanBits) + (entry.block & ((1 << spanBits) - 1)));
    return {rank, own / TileLists::kClassesPerWord, kind << (own % TileLists::kClassesPerWord * 2)};
  }

  void storeShort(const Expr &firstSpan) {
    forEntries(firstSpan, [&](const Entry &entry) {
      Placed own = place(entry);
      b.store(firstSpan + entry.span, lists.entryAt(b, list, own.rank), entry.counts);
      b.atomic(Combiner::Or, own.bits, lists.classWordAt(b, list, entry.member, own.word),
               entry.counts & lists.isPartial(b));
    });
  }

  /// The entries come from the bitmap, and a warp collects a list's classes in shared memory.
  void storeLong(const Expr &firstSpan, const Expr &words, const Expr &found, const Expr &end) {
    auto storeEntries = [&](const Expr &first) {
      Expr word = first + thread(), bits = b.read(bitmap, word), rank = b.read(ranks, word);
      b.whileLoop(
          {&bits, &rank}, [&] { return b.any(unequal(bits, 0)); },
          [&] {
            b.store(firstSpan + word * 32 + emit<math::CountTrailingZerosOp>(bits | INT32_MIN),
                    lists.entryAt(b, list, rank), unequal(bits, 0));
            bits = bits & (bits - 1);
            rank = rank + 1;
          });
    };
    b.forRange(0, words, {}, storeEntries, kThreads);

    int64_t unitWords = lists.classUnit() / TileLists::kClassesPerWord;
    Expr own = warp * kCollectedWords, endWord = wordsFor(end) * b.arg32(lists.hasClasses);
    auto storeClasses = [&](const Expr &firstWord) {
      Expr count = min(endWord - firstWord, kCollectedWords);
      auto forWords = [&](function_ref<void(const Expr &word)> visit) {
        b.forRange(
            0, count, {}, [&](const Expr &first) { visit(first + b.lanes()); }, kWarpThreads);
      };
      forParts([&](const Member &member, const Expr &part) {
        forWords([&](const Expr &word) { b.write(0, collected, own + word); });
        b.syncGroup(warp);
        forEntriesOf(member, part, firstSpan, [&](const Entry &entry) {
          Placed at = place(entry);
          setBits(collected, own + (at.word - firstWord), at.bits,
                  entry.counts & within(at.word - firstWord, count), own);
        });
        b.syncGroup(warp);
        forWords([&](const Expr &word) {
          Expr bits = b.read(collected, own + word);
          b.atomic(Combiner::Or, bits, lists.classWordAt(b, list, member.number, firstWord + word),
                   unequal(bits, 0));
        });
      });
    };
    b.forRange((found << spanBits) / lists.classUnit() * unitWords, endWord, {}, storeClasses,
               kCollectedWords);
  }

  /// `overhang` is the keys by which the sequence's last span passes its end, if that is listed.
  void joinWindow(const Expr &firstSpan, Expr &found, Expr &overhang) {
    Expr words = mark(firstSpan, nullptr), end = found + rankWords(words, found);
    clearClasses(found, end);
    Expr last = min(spans - 1 - firstSpan, kWindowWords * 32 - 1);
    Expr hasLast = unequal((b.read(bitmap, last / 32) >> last % 32) & 1, 0);
    overhang = select(hasLast, (spans << spanBits) * lists.blockKeys - tile.sequence.kv.length, 0);
    syncBlock();

    hasLongLists ? storeLong(firstSpan, words, found, end) : storeShort(firstSpan);
    syncBlock();
    found = end;
  }

  void join(const Expr &number) {
    open(number);
    Expr found = b.i32(0), overhang = b.i32(0);
    b.forRange(
        0, spans, {&found, &overhang},
        [&](const Expr &first) { joinWindow(first, found, overhang); }, kWindowWords * 32);
    b.store((found << spanBits) * lists.blockKeys - overhang, b.arg64(lists.slots) + list.i64() * 4,
            equal(warp, 0));
  }
};

Kernel TileLists::buildKernel(ModuleOp module, StringRef name, Formulas &host) const {
  return TileListWriter(module, name, *this, host).build();
}

Kernel TileLists::buildSurvey(ModuleOp module, Formulas &host) const {
  return TileListWriter(module, "survey_lists", *this, host)
      .buildSurvey(route.survey.value_or(ListSurvey()));
}

} // namespace attnc
