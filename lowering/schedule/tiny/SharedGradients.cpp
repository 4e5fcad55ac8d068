#include "lowering/schedule/tiny/SharedGradients.h"

namespace attnc {

using attn::Dependence;
using tile::Combiner;
using tile::kWarpThreads;

bool SharedGradients::serve(const Program &program) {
  return llvm::none_of(learnedReadsOf(program.score), [&](Operation *read) {
    return program.isPacked() ||
           Dependence(*program.score)
               .any(read->getResult(0), Dependence::OnBatch | Dependence::OnScore) ||
           llvm::any_of(attn::sliceOfTerm(read), llvm::IsaPred<attn::StepOp>);
  });
}

/// A warp reports four magnitudes for each of its rows and reads, and a sink one for each query.
static Host measurementsOf(const Program &program, const TinyConfig &config, Formulas &host) {
  return host[Quantity::Batch] * host[Quantity::Heads] * config.length *
         (4 * std::ssize(learnedReadsOf(program.score)) + std::ssize(learnedReadsOf(program.sink)));
}

SharedGradients::SharedGradients(const Program &program, const TinyConfig &config,
                                 const TinyGrid &grid, Formulas &host, Regions &workspace)
    : learned(program, measurementsOf(program, config, host), host, workspace), program(program),
      host(host), reads(learnedReadsOf(program.score)), rows(config.rows()), length(config.length),
      blocks(grid.stride) {
  // This is enough for fewer heads too, which may fill the wave better.
  Host heads = host[Quantity::Heads], all = host[Quantity::Batch] * heads;
  Host wave = host[Quantity::Multiprocessors] * config.residents * groupSize(host);
  address = workspace.reserve(max(blocks * heads, min(wave, all)) *
                              (std::ssize(reads) * length * length * 4));
}

Exprs SharedGradients::zeros(KernelBuilder &b) const {
  return reads.empty() ? Exprs() : Exprs(reads.size(), b.splat(b.f32(0), rows, length));
}

void SharedGradients::add(Exprs &sums, const Logits &logits, const Logits::Tile &tile,
                          const Expr &qk, const Expr &gradients) const {
  for (auto [read, sum] : llvm::zip(reads, sums))
    sum = logits.onScores(tile, qk, {gradients, sum}, [&](Inliner &score, ArrayRef<Expr> v) {
      // Where the pair is hidden, the slope may be anything.
      Expr slope = score.result(attn::slopeOf(read).value_or(0)), added = fma(v[0], slope, v[1]);
      bool isFinite = std::isfinite(slope.asConstantFloat().value_or(HUGE_VAL));
      return Exprs{isFinite ? added : select(equal(v[0], 0), v[1], added)};
    })[0];
}

Expr SharedGradients::addressOf(KernelBuilder &b, const Expr &block, const Expr &head, size_t read,
                                const Expr &pair) const {
  Expr tile = (block * b.arg32(host[Quantity::Heads]) + head).i64() * reads.size() + read;
  return b.arg64(address) + tile * (length * length * 4) + (pair * 4).i64();
}

void SharedGradients::store(KernelBuilder &b, const TinyBlock &block, const Expr &queryHead,
                            ArrayRef<Expr> sums) const {
  Expr row = block.firstRow() + b.rows(rows);
  for (auto [index, read, sum] : llvm::enumerate(reads, sums)) {
    Expr terms = sum * Logits::factorOf(b, program);
    tile::StoreRowsOp::create(b, terms,
                              addressOf(b, block.sequence.index, queryHead, index, row * length),
                              row < length, block.staging, length);
    learned.measure(b, attn::parameterOf(read),
                    LearnedSums::largestIn(b, b.reduceRows(Combiner::Add, abs(terms), 4)));
  }
}

/// Each lane has one pair, and sums the blocks in order.
void SharedGradients::addRun(KernelBuilder &b, const Expr &firstBlock, const Expr &endBlock,
                             const Expr &head, const Expr &pair) const {
  constexpr int64_t kInFlight = 8;
  Sequence sequence = Sequence::load(b, firstBlock, program.storage());
  Expr q = clampPosition(sequence.q.offset + pair / length),
       kv = clampPosition(sequence.kv.offset + pair % length);
  for (auto [index, read] : llvm::enumerate(reads)) {
    Expr sum = (pair * 0).f32();
    auto addBlocks = [&](const Expr &first) {
      Exprs terms;
      for (int64_t step = 0; step < kInFlight; ++step)
        terms.push_back(b.load(addressOf(b, first + step, head, index, pair),
                               first + step < endBlock, b.f32(0)));
      for (const Expr &term : terms)
        sum = sum + term;
    };
    b.forRange(firstBlock, endBlock, {&sum}, addBlocks, kInFlight);
    Expr units = (sum * learned.unitsOf(b, attn::parameterOf(read))).i64();
    if (!Dependence(*program.score)
             .any(read->getResult(0), Dependence::OnQuery | Dependence::OnKey))
      units = select(equal(b.lanes(), 0), b.reduce(Combiner::Add, units), 0);
    map({q, kv, units}, [&](ArrayRef<Expr> v) {
      Inliner score(b, program, program.score, {sequence, head},
                    {sequence.index, head, v[0], v[1]});
      learned.add(b, read, score.values(read->getOperands()), v[2]);
      return Exprs();
    });
  }
}

void SharedGradients::addKernel(ModuleOp module, std::vector<Kernel> &kernels) const {
  constexpr int64_t kLongestRun = 32;
  if (reads.empty())
    return;
  KernelBuilder b(module, "add_learned", host);
  int64_t perTile = length * length / kWarpThreads;
  Host run = select(hasPositionsOnDevice(host), 1, kLongestRun);
  Host units = ceilDiv(blocks, run) * host[Quantity::Heads] * perTile;
  addWarpRole(b, "pairs", units, [&](const Expr &unit, const Expr &) {
    Expr heads = b.arg32(host[Quantity::Heads]), first = unit / perTile / heads * b.arg32(run);
    addRun(b, first, min(first + b.arg32(run), b.arg32(blocks)), unit / perTile % heads,
           unit % perTile * kWarpThreads + b.lanes());
  });
  kernels.push_back(b.finish(Kernel::Stage::Attention, ceilDiv(units, kWarpsPerBlock), true));
}

} // namespace attnc
