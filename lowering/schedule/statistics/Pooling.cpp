#include "lowering/schedule/statistics/Pooling.h"

#include "lowering/schedule/program/Matrices.h"

namespace attnc {

Pooling::Side::Side(const Host &length, const Host &block, int64_t tile)
    : cells(max(tile / block, 1)), inTile(min(block, tile)), allCells(ceilDiv(length, block)) {
  span = cells * block;
  allSpans = ceilDiv(length, span);
  spanTiles = max(ceilDiv(min(span, length), tile), 1);
}

Pooling::Pooling(const SoloConfig &config, Formulas &host, Regions &workspace)
    : queries(host[Quantity::QLen], host[Quantity::PoolQ], tile::kMmaRows),
      keys(host[Quantity::KvLen], host[Quantity::PoolKv], config.keys),
      heads(host[Quantity::Heads] / max(host[Quantity::PooledHeads], 1)),
      bands(host[Quantity::Batch] * host[Quantity::PooledHeads] * queries.allSpans) {
  Host chooses = host[Role::TopIndices].given();
  bandBytes = max((queries.cells * keys.allCells + keys.allSpans) * 4, 1);
  Host room = max(min(host[Quantity::WorkspaceBudget], int64_t{1} << 30), bandBytes);
  scratch = workspace.reserve(chooses * min(bands * bandBytes, room));
  Host perRound = max(select(chooses, room / bandBytes, bands), 1);
  rounds = ceilDiv(bands, perRound);
  firstOfRound = host[Quantity::Round] * perRound;
  inRound = min(bands - firstOfRound, perRound);
}

Pooling::Band Pooling::locate(KernelBuilder &b, const Program &program, const Expr &band) const {
  Expr number = b.arg32(firstOfRound) + band, spans = b.arg32(queries.allSpans),
       runs = b.arg32(b.host[Quantity::PooledHeads]);
  return {Sequence::load(b, number / spans / runs, program.storage()), number / spans % runs,
          number % spans * b.arg32(queries.cells)};
}

Expr Pooling::scratchRow(KernelBuilder &b, const Expr &band, const Expr &row) const {
  return scratchFlag(b, band, b.arg32(keys.allSpans)) + row.i64() * b.arg64(keys.allCells * 4);
}

Expr Pooling::scratchFlag(KernelBuilder &b, const Expr &band, const Expr &span) const {
  return b.arg64(scratch) + band.i64() * b.arg64(bandBytes) + span.i64() * 4;
}

std::pair<Expr, Expr> Pooling::resultRow(KernelBuilder &b, Role result, const Sequence &sequence,
                                         const Expr &run, const Expr &cell) {
  HostOperand tensor = b.host[result];
  Expr isPacked = b.arg32(tensor.number()) > 0;
  Expr address = b.arg64(tensor.address()) + bytesAlong(b, tensor, 0, sequence.index) +
                 bytesAlong(b, tensor, 1, run) +
                 bytesAlong(b, tensor, 2, select(isPacked, sequence.q.start, 0) + cell);
  // A result that is not given has no rows.
  Expr hasRow =
      select(isPacked, cell < sequence.q.length,
             within(cell, b.arg32(tensor.size(2))) & (sequence.index < b.arg32(tensor.size(0))));
  return {address, hasRow};
}

} // namespace attnc
