#include "dialect/attn/Dependence.h"
#include "lowering/passes/Intervals.h"
#include "lowering/passes/Passes.h"

namespace attnc {

#define GEN_PASS_DEF_CLASSIFYLOADS
#include "lowering/passes/Passes.h.inc"

namespace {

using attn::Dependence;

constexpr unsigned kAcrossRow = Dependence::OnKey | Dependence::OnScore;
constexpr unsigned kAcrossTile = kAcrossRow | Dependence::OnQuery;
/// For all of a program's tables together. Each is held twice, for this tile of queries and the
/// next.
constexpr int64_t kTableWords = 1024;
/// Looking further for what could saturate would take quadratic time.
constexpr int kMaxLoads = 16;

/// Whether `index` is kv plus something that a row shares.
bool stepsWithKey(Value index, Block &score, const Dependence &dependence) {
  while (Operation *op = index.getDefiningOp()) {
    bool commutes = isa<arith::AddIOp>(op);
    if (isa<arith::ExtSIOp>(op) ||
        ((commutes || isa<arith::SubIOp>(op)) && !dependence.any(op->getOperand(1), kAcrossRow)))
      index = op->getOperand(0);
    else if (commutes && !dependence.any(op->getOperand(0), kAcrossRow))
      index = op->getOperand(1);
    else
      return false;
  }
  return index == score.getArgument(attn::kKey);
}

bool readsRows(attn::LoadOp load, const Dependence &dependence) {
  return load.getType().isF32() &&
         stepsWithKey(load.getIndices().back(), *load->getBlock(), dependence) &&
         llvm::none_of(load.getIndices().drop_back(),
                       [&](Value index) { return dependence.any(index, kAcrossRow); });
}

/// The size of the slice that a tile can read, or more than fits.
int64_t sliceWords(attn::LoadOp load, const Dependence &dependence) {
  constexpr int64_t kTooMany = kTableWords + 1;
  int64_t words = load.getType().getIntOrFloatBitWidth() > 32 ? kTooMany : 1;
  for (auto [dimension, index] : llvm::enumerate(load.getIndices()))
    if (dependence.any(index, kAcrossTile))
      words *=
          std::min(declarationOf(load).getConstantSize(dimension).value_or(kTooMany), kTooMany);
  return words == 0 ? kTooMany : words;
}

bool maySaturate(attn::LoadOp load, const Dependence &dependence) {
  return !dependence.any(load, Dependence::OnScore) &&
         llvm::any_of(attn::sliceOf(*load->getBlock(), load.getIndices()), [&](Operation *op) {
           return isa<arith::MinSIOp, arith::MaxSIOp, arith::MinimumFOp, arith::MaximumFOp,
                      arith::SelectOp>(op) &&
                  dependence.all(op->getResult(0), Dependence::OnQuery | Dependence::OnKey);
         });
}

/// Whether positions reach the load only as kv - q or q - kv.
bool followsDiagonals(attn::LoadOp load, const Dependence &dependence) {
  Block &score = *load->getBlock();
  Value q = score.getArgument(attn::kQuery), kv = score.getArgument(attn::kKey);
  auto isDifference = [&](Value value) {
    using matchers::m_Val;
    auto between = [&](Value x, Value y) {
      return matchPattern(value, m_Op<arith::SubIOp>(m_Op<arith::ExtSIOp>(m_Val(x)),
                                                     m_Op<arith::ExtSIOp>(m_Val(y))));
    };
    return between(kv, q) || between(q, kv);
  };
  return load.getType().isF32() && !dependence.any(load, Dependence::OnScore) &&
         llvm::none_of(attn::sliceOf(score, load.getIndices(), isDifference), [&](Operation *op) {
           return llvm::any_of(attn::inputsOf(op), [&](Value v) { return v == q || v == kv; });
         });
}

struct ClassifyLoads : impl::ClassifyLoadsBase<ClassifyLoads> {
  void runOnOperation() override {
    auto score = findOp<attn::ScoreOp>(getOperation());
    // With lists for each query, a tile has several heads, and its keys need not be consecutive.
    auto problem = findOp<attn::ProblemOp>(getOperation());
    if (!score || (problem && problem.getListBlock() && problem.getListBlockAttr()[0] == 1))
      return;
    Block &body = *score.getBody();
    Dependence dependence(body);
    // A schedule has room for one tile of rows, and for one set of diagonals.
    bool hasRows = false, hasDiagonals = false;
    // That tile is worth most to a load that differs from row to row.
    auto readsOwnRows = [&](attn::LoadOp load) {
      return dependence.all(load, Dependence::OnQuery | Dependence::OnKey) &&
             readsRows(load, dependence) && !followsDiagonals(load, dependence);
    };
    bool hasOwnRows = llvm::any_of(body.getOps<attn::LoadOp>(), readsOwnRows);
    int64_t freeWords = kTableWords;
    int seen = 0;
    SmallVector<attn::LoadOp> saturating;
    for (attn::LoadOp load : body.getOps<attn::LoadOp>()) {
      if (!dependence.any(load, kAcrossRow) || ++seen > kMaxLoads)
        continue;
      load.setDiagonal(followsDiagonals(load, dependence));
      if (!hasDiagonals && load.getDiagonal()) {
        hasDiagonals = true;
      } else if (!hasRows && (hasOwnRows ? readsOwnRows(load) : readsRows(load, dependence))) {
        load.setAccess(attn::Access::Rows);
        hasRows = true;
        continue;
      }
      if (int64_t words = sliceWords(load, dependence); words <= freeWords) {
        load.setAccess(attn::Access::Table);
        freeWords -= words;
      }
      if (maySaturate(load, dependence)) {
        load.setSaturates(true);
        saturating.push_back(load);
      }
    }
    if (saturating.empty())
      return;

    ImplicitLocOpBuilder b(score.getLoc(), &getContext());
    Block &bounds =
        *addFunction<attn::ScoreBoundsOp>(b, getOperation(), attn::kFirstSummary).getBody();
    IntervalEmitter intervals(b, body);
    Expr flat = Expr(true).materialized(b, b.getI1Type());
    for (attn::LoadOp load : saturating)
      for (Value index : load.getIndices())
        flat = flat & intervals.of(index).isPoint();
    attn::YieldOp::create(b, Value(flat));
    for (attn::LoadOp copy : bounds.getOps<attn::LoadOp>()) {
      copy.setAccess(std::nullopt);
      copy.setSaturates(false);
      copy.setDiagonal(false);
    }
  }
};

} // namespace
} // namespace attnc
