#include "lowering/schedule/backward/LearnedReads.h"

#include "lowering/schedule/program/Logits.h"
#include "lowering/schedule/work/TileLists.h"

namespace attnc {

using attn::Dependence;

ReadShape shapeOf(const Program &program, Operation *read) {
  Dependence dependence(*program.score);
  Value value = read->getResult(0);
  if (dependence.any(value, Dependence::OnScore | Dependence::OnStep))
    return ReadShape::Other;
  if (!dependence.any(value, Dependence::OnKey))
    return ReadShape::Query;
  if (!dependence.any(value, Dependence::OnQuery))
    return ReadShape::Key;
  auto fetch = cast<attn::FetchOp>(read);
  if (fetch.getDiagonal())
    return ReadShape::Diagonal;
  ValueRange indices = fetch.getIndices();
  auto moves = [&](Value index) {
    return dependence.any(index, Dependence::OnQuery | Dependence::OnKey);
  };
  int64_t rank = std::ssize(indices);
  return rank >= 2 && indexesBy(fetch, rank - 2, attn::kQuery) &&
                 indexesBy(fetch, rank - 1, attn::kKey) &&
                 llvm::none_of(indices.drop_back(2), moves)
             ? ReadShape::Pair
             : ReadShape::Other;
}

bool slopeVariesInHead(const Program &program) {
  return program.score && Dependence(*program.score)
                              .any(resultsOf(program.score)[attn::kSlope],
                                   Dependence::OnQuery | Dependence::OnKey | Dependence::OnScore);
}

LearnedRoute LearnedRoute::general(const Program &program) {
  return {.inGeneral = learnedReadsOf(program.score)};
}

LearnedRoute LearnedRoute::onWgmma(const Program &program) {
  // Each holds registers through the main loop.
  constexpr size_t kMostInPasses = 4;
  if (!program.isSoftmax() || TileLists::serve(program) ||
      program.module->hasAttr(attn::kOrderedAttr))
    return general(program);

  SmallVector<Operation *> reads = learnedReadsOf(program.score),
                           ofSink = learnedReadsOf(program.sink);
  auto isOnlyRead = [&](Operation *read) {
    return llvm::count_if(llvm::concat<Operation *>(reads, ofSink), [&](Operation *other) {
             return attn::parameterOf(other) == attn::parameterOf(read);
           }) == 1;
  };
  LearnedRoute route;
  for (Operation *read : reads) {
    bool hasSteps = llvm::any_of(attn::sliceOfTerm(read), llvm::IsaPred<attn::StepOp>);
    ReadShape shape = hasSteps ? ReadShape::Other : shapeOf(program, read);
    if (shape == ReadShape::Query)
      route.byQueries.push_back(read);
    else if (shape == ReadShape::Key || shape == ReadShape::Diagonal)
      route.byKeys.push_back(read);
    else if (shape == ReadShape::Pair && isOnlyRead(read) && !program.isPacked() &&
             cast<attn::FetchOp>(read).getAccess() == attn::Access::Rows)
      route.pairs.push_back(cast<attn::FetchOp>(read));
    else
      route.inGeneral.push_back(read);
  }
  if (!route.inGeneral.empty() || route.byQueries.size() + route.byKeys.size() > kMostInPasses) {
    route.inGeneral.append(std::exchange(route.byQueries, {}));
    route.inGeneral.append(std::exchange(route.byKeys, {}));
  }
  return route;
}

} // namespace attnc
