// The partial results of ByBlocks.h, and the kernel that merges them.
#include "lowering/schedule/forward/ByBlocks.h"

#include "lowering/schedule/forward/Epilogue.h"
#include "lowering/schedule/guards/RowWalk.h"
#include "lowering/schedule/program/Logits.h"

#include <numbers>

namespace attnc {

using tile::Combiner;

ByBlocks::ByBlocks(const Program &program, int64_t pieceKeys, Formulas &host)
    : lists(program, pieceKeys, 2 * program.vHeadDim() + kHeaderBytes, host), program(program) {}

void ByBlocks::reserve(const ListSurvey &survey, Regions &memory, Regions &workspace,
                       Formulas &host) {
  lists.reserve(survey, memory);
  sums = workspace.reserve(lists.mostPartials * (2 * program.vHeadDim()));
  headers = workspace.reserve(lists.mostPartials * kHeaderBytes);
  spoilt = workspace.reserve(lists.mostQueries * groupSize(host));
}

Expr ByBlocks::isSpoilt(KernelBuilder &b, const Sequence &sequence, const Expr &head,
                        const Expr &query, const Expr &isReal) const {
  Expr row = lists.rowNumber(b, sequence, head, query);
  Expr isRead = isReal & lists.survey.goesByBlocks(b) & (query < b.arg32(b.host[Quantity::QLen])) &
                within(row, b.arg32(lists.chunks * lists.rowsPerChunk));
  return unequal(b.load(b.arg64(spoilt) + row.i64(), isRead, b.i32(0).to(b.getI8Type())), 0);
}

namespace {

/// A thread loads and stores words of four elements.
constexpr int64_t kWordElements = 4, kWordBytes = 8, kElementBits = 16;

Expr elementOf(KernelBuilder &b, const Expr &word, size_t index) {
  return (word >> (index * kElementBits)).to(b.getI16Type()).bitcast(b.getF16Type()).f32();
}

Expr wordOf(KernelBuilder &b, ArrayRef<Expr> elements, Type type) {
  Expr word = b.i64(0);
  for (auto [index, element] : llvm::enumerate(elements))
    word = word | (element.to(type).bitcast(b.getI16Type()).i64() & UINT16_MAX)
                      << (index * kElementBits);
  return word;
}

} // namespace

Kernel ByBlocks::buildMerge(ModuleOp module, Formulas &host) const {
  constexpr int64_t kInFlight = 4, kResidents = 3;
  const int64_t lanesPerRow = program.vHeadDim() > 128 ? 16 : 8;
  const int64_t rowsPerWarp = tile::kWarpThreads / lanesPerRow;
  const int64_t allWords = program.vHeadDim() / kWordElements;
  const int64_t words = llvm::divideCeilSigned(allWords, lanesPerRow);
  KernelBuilder b(module, "merge_blocks", host);
  b.kernel.setResidents(kResidents);
  Host perChunk = ceilDiv(lists.rowsPerChunk, rowsPerWarp);
  Host warps = perChunk * min(lists.chunksPerRound,
                              lists.chunks - host[Quantity::Round] * lists.chunksPerRound);

  auto mergeRows = [&](const Expr &unit) {
    Expr chunk = lists.firstChunkOfRound(b) + unit / b.arg32(perChunk);
    Expr inWarp = b.lanes() / lanesPerRow, lane = b.lanes() % lanesPerRow;
    Expr number = unit % b.arg32(perChunk) * rowsPerWarp + inWarp, group = b.arg32(groupSize(host));
    InvertedLists::Row row{number / group, number % group};
    InvertedLists::Chunk own = lists.loadChunk(b, chunk, true);
    Sequence sequence = Sequence::load(b, own.sequence, program.storage());
    Expr head = own.kvHead * group + row.head, query = own.firstQuery + row.query;
    Expr isInChunk = number < b.arg32(lists.rowsPerChunk);
    Expr isReal = isInChunk & (query < sequence.q.length);
    Expr count = lists.loadCount(b, chunk, row, isReal);
    auto offsetOf = [&](int64_t word) {
      return (lane * kWordBytes).i64() + word * lanesPerRow * kWordBytes;
    };
    auto has = [&](int64_t word) {
      return (word + 1) * lanesPerRow <= allWords ? b.boolean(true)
                                                  : lane + word * lanesPerRow < allWords;
    };

    Expr total = (lane * 0).f32(), largest = total - HUGE_VAL;
    SmallVector<Expr> merged(words * kWordElements, total);
    auto addPartials = [&](const Expr &first) {
      Exprs maxima, totals, undoings;
      SmallVector<Exprs> loaded(kInFlight);
      Expr previous = largest;
      for (auto [index, ofPartial] : llvm::enumerate(loaded)) {
        Expr partial = lists.partialOf(b, chunk, row, first + index),
             isRead = first + index < count;
        Expr header = headerAt(b, partial);
        Expr softmax = b.load(header, isRead, b.i64(std::bit_cast<uint32_t>(-HUGE_VALF)));
        maxima.push_back(softmax.i32().bitcast(b.getF32Type()));
        totals.push_back((softmax >> 32).i32().bitcast(b.getF32Type()));
        undoings.push_back(b.load(header + 8, isRead, b.f32(0)));
        for (int64_t word = 0; word < words; ++word)
          ofPartial.push_back(
              b.load(sumsAt(b, partial) + offsetOf(word), isRead & has(word), b.i64(0)));
      }
      for (const Expr &maximum : maxima)
        largest = max(largest, maximum);
      Expr base = select(equal(largest, -HUGE_VAL), 0, largest);
      auto weightOf = [&](const Expr &maximum) {
        return approximate<math::Exp2Op>((maximum - base) *
                                         (Logits::factorOf(b, program) * std::numbers::log2e));
      };
      Expr correction = weightOf(previous);
      total = total * correction;
      for (Expr &sum : merged)
        sum = sum * correction;
      for (auto [maximum, ofPiece, undoing, ofPartial] :
           llvm::zip(maxima, totals, undoings, loaded)) {
        Expr weight = weightOf(maximum), scale = weight * undoing;
        total = fma(ofPiece, weight, total);
        for (auto [index, sum] : llvm::enumerate(merged))
          sum = fma(elementOf(b, ofPartial[index / kWordElements], index % kWordElements), scale,
                    sum);
      }
    };
    SmallVector<Expr *> carried = {&total, &largest};
    llvm::append_range(carried, llvm::make_pointer_range(merged));
    b.forRange(0, b.reduce(Combiner::Max, count), carried, addPartials, kInFlight);

    // The rows after a packed batch's last sequence have no sink.
    Expr isSequence = sequence.index < b.arg32(host[Quantity::Batch]);
    Expr sink = Logits::sink(b, program, {sequence, own.kvHead * group}, head, query);
    auto [normaliser, lse] =
        Softmax::ofRowSums(b, total, largest * Logits::factorOf(b, program),
                           sink.isNull() ? sink : select(isSequence, sink, -HUGE_VAL));
    Expr isBad = lane < 0,
         scale = givenScale(b, program, Role::V, sequence.index, own.kvHead, true);
    for (Expr &sum : merged) {
      sum = sum * normaliser * scale;
      isBad = isBad | isNotFinite(sum);
    }
    for (int64_t word = 0; word < words; ++word)
      b.store(
          wordOf(b, ArrayRef(merged).slice(word * kWordElements, kWordElements), program.dtype()),
          rowAddress(b, Role::Out, sequence, head, query) + offsetOf(word), isReal & has(word));
    storeLse(b, sequence, head, query, isReal & equal(lane, 0), lse);
    storeMaxScore(b, program, sequence, head, query, isReal & equal(lane, 0),
                  largest * Logits::factorOf(b, program) + total * 0);
    Expr badRows = b.reduce(Combiner::Or, isBad.i32() << inWarp);
    b.store(((badRows >> inWarp) & 1).to(b.getI8Type()),
            b.arg64(spoilt) + (chunk * b.arg32(lists.rowsPerChunk) + number).i64(),
            isInChunk & equal(lane, 0));
  };
  Host resident = min(warps, host[Quantity::Multiprocessors] * (kResidents * kWarpsPerBlock));
  addWarpRole(b, "rows", resident, [&](Expr unit, const Expr &) {
    Expr end = select(lists.survey.goesByBlocks(b), b.arg32(warps), 0);
    b.whileLoop(
        {&unit}, [&] { return unit < end; },
        [&] {
          mergeRows(unit);
          unit = unit + b.arg32(resident);
        });
  });
  return b.finish(Kernel::Stage::Round, ceilDiv(resident, kWarpsPerBlock), true);
}

} // namespace attnc
