// Barriers, and the movement of whole tiles.
#include "lowering/ptx/ThreadEmitter.h"

namespace attnc {

Expr ThreadEmitter::stageAddress(Value buffer, Value stage) const {
  return scalar(buffer) + scalar(stage) * cast<tile::BufferType>(buffer.getType()).getStageBytes();
}

Expr ThreadEmitter::barrierAddress(Value barriers, Value index) const {
  return scalar(barriers) + scalar(index) * 8;
}

void ThreadEmitter::syncWarp() { (Ptx(b) << "bar.warp.sync -1;").ordered(); }

void ThreadEmitter::arrive(const Expr &barrier, const Expr &condition) {
  // One lane arrives for the others' accesses too. A warpgroup's lanes have met in an MMA since.
  if (groupWarps == 1)
    syncWarp();
  (Ptx(b).onlyIf(equal(lane, 0) & condition)
   << "mbarrier.arrive.shared::cta.b64 _, [" << barrier << "];")
      .ordered();
}

void ThreadEmitter::emitAwait(tile::AwaitOp await) {
  (Ptx(b) << "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, ["
          << barrierAddress(await.getBarriers(), await.getIndex()) << "], "
          << scalar(await.getParity()) << "; @!done bra again; }")
      .ordered();
}

/// One box for each panel.
template <typename Op>
Exprs ThreadEmitter::coordinatesOf(Op op, int64_t panel) {
  Exprs coordinates = {i32(panel * op.getBuffer().getType().getPanelColumns()), scalar(op.getRow()),
                       scalar(op.getHead()), scalar(op.getBatch())};
  if (op.getColumn())
    coordinates[0] = coordinates[0] + scalar(op.getColumn());
  if (std::optional<uint32_t> fifth = op.getFifth())
    coordinates.push_back(i32(*fifth));
  else if (op.getOffset())
    coordinates.push_back(scalar(op.getOffset()));
  return coordinates;
}

static Ptx &expectBytes(Ptx &ptx, const Expr &barrier, int64_t bytes) {
  return ptx << "mbarrier.arrive.expect_tx.shared::cta.b64 _, [" << barrier << "], " << bytes
             << ";";
}

static Expr evictFirst(ImplicitLocOpBuilder &b) {
  return (Ptx(b) << "createpolicy.fractional.L2::evict_first.b64 " << Ptx::Out{b.getI64Type()}
                 << ";")
      .pure()
      .front();
}

/// `policy` may be null.
static void copyBox(Ptx &ptx, const Expr &target, const Expr &map, ArrayRef<Expr> at,
                    const Expr &barrier, const Expr &policy) {
  ptx << "cp.async.bulk.tensor." << std::ssize(at)
      << "d.shared::cluster.global.mbarrier::complete_tx::bytes"
      << (policy.isNull() ? "" : ".L2::cache_hint") << " [" << target << "], [" << map << ", "
      << Ptx::Vector{at} << "], [" << barrier << "]";
  (policy.isNull() ? ptx : ptx << ", " << policy) << ";";
}

void ThreadEmitter::emitCopy(tile::CopyOp copy) {
  tile::BufferType type = copy.getBuffer().getType();
  Expr target = stageAddress(copy.getBuffer(), copy.getStage());
  Expr barrier = barrierAddress(copy.getBarriers(), copy.getIndex());
  Expr policy = copy.getOnce() ? evictFirst(b) : Expr();
  Ptx ptx(b);
  expectBytes(ptx.electOne() << "\n\t@one ", barrier, type.getStageBytes());
  for (int64_t panel = 0; panel < type.getPanels(); ++panel) {
    Exprs at = coordinatesOf(copy, panel);
    copyBox(ptx << "\n\t@one ", target + panel * type.getPanelBytes(), scalar(copy.getMap()), at,
            barrier, policy);
  }
  (ptx << " }").ordered();
}

void ThreadEmitter::emitCopyRuns(tile::CopyRunsOp copy) {
  tile::BufferType type = copy.getBuffer().getType();
  Expr barrier = barrierAddress(copy.getBarriers(), copy.getIndex());
  expectBytes(Ptx(b).onlyIf(equal(lane, 0)), barrier, type.getStageBytes()).ordered();
  syncWarp();
  // The instruction takes its operands from uniform registers, so runs go one after another.
  Expr run = scalar(copy.getRun()), stage = stageAddress(copy.getBuffer(), copy.getStage());
  auto loop = scf::ForOp::create(b, i32(0), type.getRows() / run, i32(1));
  OpBuilder::InsertionGuard guard(b);
  b.setInsertionPointToStart(loop.getBody());
  Expr index(b, loop.getInductionVar());
  Expr row = shuffle("idx", lowered.at(copy.getRows())[0], index),
       batch = shuffle("idx", lowered.at(copy.getBatches())[0], index),
       target = stage + index * run * tile::BufferType::kPanelRowBytes;
  Expr policy = copy.getOnce() ? evictFirst(b) : Expr();
  Ptx ptx(b);
  ptx.electOne();
  for (int64_t panel = 0; panel < type.getPanels(); ++panel)
    copyBox(ptx << "\n\t@one ", target + panel * type.getPanelBytes(), scalar(copy.getMap()),
            {scalar(copy.getColumn()) + panel * type.getPanelColumns(), row, scalar(copy.getHead()),
             batch},
            barrier, policy);
  (ptx << " }").ordered();
}

void ThreadEmitter::emitPrefetch(tile::PrefetchOp prefetch) {
  Ptx ptx(b);
  ptx.electOne();
  for (int64_t panel = 0; panel < prefetch.getBuffer().getType().getPanels(); ++panel) {
    Exprs at = coordinatesOf(prefetch, panel);
    ptx << "\n\t@one cp.async.bulk.prefetch.tensor." << std::ssize(at) << "d.L2.global ["
        << scalar(prefetch.getMap()) << ", " << Ptx::Vector{at} << "];";
  }
  (ptx << " }").pinned();
}

void ThreadEmitter::forEachMatrices(Type tile, Value buffer, Value stage,
                                    function_ref<void(const Expr &, ArrayRef<int64_t>)> visit) {
  auto type = cast<tile::BufferType>(buffer.getType());
  Fragment fragment = fragmentOf(tile);
  int64_t perRow = fragment.registersPerRow();
  Expr firstRow = stageAddress(buffer, stage) +
                  (warpInGroup() * 16 + lane % 16) * tile::BufferType::kPanelRowBytes;
  // Each warp has a stage of its own, and those past the buffer repeat its last.
  if (cast<tile::RegType>(tile).getRows() > type.getRows())
    firstRow = scalar(buffer) + lane % 16 * tile::BufferType::kPanelRowBytes +
               min(scalar(stage) + warpInGroup(), type.getStages() - 1) * type.getStageBytes();
  // A register holds a thread's part of 8 columns, which are 16 bytes: the swizzle's unit.
  for (int64_t row = 0; row < fragment.rows; row += 2) {
    for (int64_t unit = 0; unit < perRow; unit += 2) {
      int64_t first = row * perRow + unit;
      visit(firstRow + ((lane / 16 + unit % 8) ^ (lane % 8)) * 16 +
                (unit / 8 * type.getPanelBytes() +
                 row / 2 * groupRows() * tile::BufferType::kPanelRowBytes),
            {first, first + perRow, first + 1, first + perRow + 1});
    }
  }
}

/// A warp reads 16 of the stage's columns from all its rows.
Exprs ThreadEmitter::emitLoadTransposed(tile::LoadOperandOp load) {
  constexpr int64_t kRowBytes = tile::BufferType::kPanelRowBytes;
  tile::BufferType type = load.getBuffer().getType();
  Fragment fragment = fragmentOf(load.getType());
  int64_t perRow = fragment.registersPerRow();
  auto addressOf = [&](const Expr &row, const Expr &column) {
    Expr byte = (warpInGroup() * tile::kWarpRows + column) * type.getElementBytes();
    return stageAddress(load.getBuffer(), load.getStage()) +
           byte / kRowBytes * type.getPanelBytes() + row * kRowBytes +
           ((byte % kRowBytes) ^ (row % 8 * 16));
  };
  Exprs registers(fragment.registers());
  if (!fragment.isPacked()) {
    for (int64_t corner = 0; corner < 4; ++corner) {
      Expr first = addressOf(lane % 4 * 2 + corner % 2, lane / 4 + corner / 2 * 8);
      for (int64_t unit = 0; unit < perRow / 2; ++unit)
        registers[corner / 2 * perRow + 2 * unit + corner % 2] =
            (Ptx(b) << "ld.shared.f32 " << Ptx::Out{b.getF32Type()} << ", [" << first << "+"
                    << unit * 8 * kRowBytes << "];")
                .ordered()
                .front();
    }
    syncWarp(); // one lane may go on to release the stage
    return registers;
  }
  Expr first = addressOf(lane / 16 * 8 + lane % 8, lane & 8);
  for (int64_t unit = 0; unit < perRow; unit += 2) {
    Exprs loaded =
        (Ptx(b) << "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 " << Ptx::Out{b.getI32Type(), 4}
                << ", [" << first << "+" << unit * 8 * kRowBytes << "];")
            .ordered();
    for (int64_t matrix = 0; matrix < 4; ++matrix)
      registers[matrix % 2 * perRow + unit + matrix / 2] = loaded[matrix];
  }
  return registers;
}

Exprs ThreadEmitter::emitLoadOperand(tile::LoadOperandOp load) {
  if (load.getTransposed())
    return emitLoadTransposed(load);
  Exprs registers(fragmentOf(load.getType()).registers());
  forEachMatrices(load.getType(), load.getBuffer(), load.getStage(),
                  [&](const Expr &address, ArrayRef<int64_t> order) {
                    Exprs loaded =
                        (Ptx(b) << "ldmatrix.sync.aligned.m8n8.x4.shared.b16 "
                                << Ptx::Out{b.getI32Type(), 4} << ", [" << address << "];")
                            .ordered();
                    for (auto [index, value] : llvm::zip(order, loaded))
                      registers[index] = value;
                  });
  return registers;
}

void ThreadEmitter::emitStoreOperand(tile::StoreOperandOp store) {
  ArrayRef<Expr> registers = lowered.at(store.getTile());
  constexpr int64_t kRowBytes = tile::BufferType::kPanelRowBytes;
  if (Fragment fragment = fragmentOf(store.getTile().getType()); !fragment.isPacked()) {
    Expr first = stageAddress(store.getBuffer(), store.getStage()) +
                 (warpInGroup() * tile::kWarpRows + lane / 4) * kRowBytes +
                 ((lane / 4 * 16) ^ (lane % 4 * 8));
    for (int64_t index = 0; index < std::ssize(registers); index += 2) {
      int64_t row = index / fragment.columns, pair = index % fragment.columns / 2;
      int64_t offset = (row / 2 * groupRows() + row % 2 * 8) * kRowBytes +
                       pair / 4 * store.getBuffer().getType().getPanelBytes();
      (Ptx(b) << "st.shared.v2.f32 [" << (first ^ (pair % 4 * 32)) << "+" << offset << "], "
              << Ptx::Vector{registers.slice(index, 2)} << ";")
          .ordered();
    }
    return;
  }
  if (!kernel.mayUse(Instructions::Stmatrix)) {
    int64_t perRow = fragmentOf(store.getTile().getType()).registersPerRow();
    Expr first = stageAddress(store.getBuffer(), store.getStage()) +
                 (warpInGroup() * tile::kWarpRows + lane / 4) * kRowBytes + lane / 4 * 16 +
                 lane % 4 * 4;
    for (int64_t index = 0; index < std::ssize(registers); ++index) {
      int64_t row = index / perRow, unit = index % perRow;
      int64_t offset = (row / 2 * groupRows() + row % 2 * 8) * kRowBytes +
                       unit / 8 * store.getBuffer().getType().getPanelBytes();
      (Ptx(b) << "st.shared.b32 [" << (first ^ (unit % 8 * 16)) << "+" << offset << "], "
              << registers[index] << ";")
          .ordered();
    }
    return;
  }
  forEachMatrices(store.getTile().getType(), store.getBuffer(), store.getStage(),
                  [&](const Expr &address, ArrayRef<int64_t> order) {
                    (Ptx(b) << "stmatrix.sync.aligned.m8n8.x4.shared.b16 [" << address << "], "
                            << Ptx::Vector{pick(registers, order)} << ";")
                        .ordered();
                  });
}

Exprs ThreadEmitter::emitLoadRows(tile::LoadRowsOp load) {
  Fragment fragment = fragmentOf(load.getType());
  int64_t pairBytes = fragment.isPacked() ? 4 : 8;
  Exprs zeros(pairBytes / 4, fragment.isPacked() ? i32(0) : i32(0).f32()), registers;
  for (auto [address, valid] :
       llvm::zip(lowered.at(load.getAddresses()), lowered.at(load.getValid()))) {
    Expr first = address + (lane % 4 * pairBytes).i64();
    int64_t rowBytes = fragment.columns * 2 * pairBytes;
    (Ptx(b).onlyIf(valid) << "prefetch.global.L2 [" << address + (lane % 4 * (rowBytes / 4)).i64()
                          << "+" << rowBytes << "];")
        .pinned();
    for (int64_t pair = 0; pair < fragment.columns / 2; ++pair)
      registers.append(
          (Ptx(b).onlyIf(load.getColumns() ? valid & (8 * pair < scalar(load.getColumns())) : valid)
           << (fragment.isPacked() ? "ld.global.nc.b32 " : "ld.global.nc.v2.f32 ")
           << Ptx::InOut{zeros, !fragment.isPacked()} << ", [" << first << "+"
           << pair * 4 * pairBytes << "];")
              .pinned());
  }
  return registers;
}

/// L2 takes few wide requests faster than many narrow ones. So lanes trade floats until each has
/// four in a row, and eight lanes have a whole cache line.
void ThreadEmitter::emitAddRows(tile::StoreRowsOp store) {
  // Of two neighbours, the first gets both `x` and the second both `y`.
  auto trade = [&](MutableArrayRef<Expr> x, MutableArrayRef<Expr> y, int64_t bit) {
    Expr isSecond = unequal(lane & bit, 0);
    for (auto [first, second] : llvm::zip(x, y)) {
      Expr traded = shuffle("bfly", select(isSecond, first, second), bit);
      first = select(isSecond, traded, first);
      second = select(isSecond, second, traded);
    }
  };
  Expr inLine = lane % 2 * 32 + (lane & 2) * 8 + (lane & 4) * 16;
  Exprs floats = lowered.at(store.getTile());
  Fragment fragment = fragmentOf(store.getTile().getType());
  for (int64_t row = 0; row < fragment.rows; ++row) {
    Exprs addresses(
        2, select(lowered.at(store.getValid())[row], lowered.at(store.getAddresses())[row], 0));
    trade(addresses[0], addresses[1], 4);
    for (int64_t column = 0; std::cmp_less(column, store.getColumns()); column += 32) {
      auto own = MutableArrayRef(floats).slice(row * fragment.columns + column / 4, 8);
      for (int64_t first : {0, 4})
        trade(own.slice(first, 2), own.slice(first + 2, 2), 1);
      trade(own.take_front(4), own.take_back(4), 4);
      for (auto [index, address] : llvm::enumerate(addresses))
        (Ptx(b).onlyIf(unequal(address, 0))
         << "red.global.add.v4.f32 [" << address + inLine.i64() << "+" << column * 4 << "], "
         << Ptx::Vector{own.slice(4 * index, 4)} << ";")
            .pinned();
    }
  }
}

/// A quad holds 16 bytes of a row in each register, as one 8 x 8 matrix. Through shared memory,
/// each lane trades its 4 bytes of several matrices for consecutive bytes of one.
void ThreadEmitter::emitStoreRows(tile::StoreRowsOp store) {
  constexpr int64_t kMatrixBytes = 128;
  Fragment fragment = fragmentOf(store.getTile().getType());
  int64_t perRow = fragment.registersPerRow(), most = store.getStagingBytesPerWarp() / kMatrixBytes;
  Expr staging = scalar(store.getStaging()) + warpInRole * store.getStagingBytesPerWarp();
  auto units = static_cast<int64_t>(store.getColumns() / 8);
  if (store.getAdds() && kernel.mayUse(Instructions::VectorAtomics) && units % 4 == 0) {
    emitAddRows(store);
    return;
  }
  if (!fragment.isPacked()) {
    // A quad's floats fill a sector as they are.
    int64_t together = store.getAdds() && !kernel.mayUse(Instructions::VectorAtomics) ? 1 : 2;
    for (int64_t row = 0; row < fragment.rows; ++row) {
      for (int64_t index = 0; index < 2 * units; index += together) {
        auto floats = ArrayRef(lowered.at(store.getTile())).slice(row * perRow + index, together);
        Ptx ptx(b);
        ptx.onlyIf(lowered.at(store.getValid())[row])
            << (store.getAdds() ? "red.global.add" : "st.global") << (together > 1 ? ".v2" : "")
            << ".f32 [" << lowered.at(store.getAddresses())[row] + (lane % 4 * 8).i64() << "+"
            << index / 2 * 32 + index % 2 * 4 << "], ";
        ((together > 1 ? ptx << Ptx::Vector{floats} : ptx << floats[0]) << ";").pinned();
      }
    }
    return;
  }

  auto regroup = [&](ArrayRef<Expr> matrices) {
    int64_t count = std::ssize(matrices);
    if (count == 1)
      return Exprs(matrices);
    // Rotating each matrix's rows keeps both sides free of bank conflicts.
    auto place = [&](const Expr &matrix, const Expr &row) {
      return staging + matrix * kMatrixBytes + (row + matrix * (8 / count)) % 8 * 16;
    };
    if (!kernel.mayUse(Instructions::Stmatrix)) {
      for (int64_t index = 0; index < count; ++index)
        (Ptx(b) << "st.shared.b32 [" << place(i32(index), lane / 4) + lane % 4 * 4 << "], "
                << matrices[index] << ";")
            .ordered();
    } else {
      (Ptx(b) << "stmatrix.sync.aligned.m8n8.x" << count << ".shared.b16 ["
              << place(lane / 8 % count, lane % 8) << "], " << Ptx::Vector{matrices} << ";")
          .ordered();
    }
    syncWarp();
    Expr byte = lane % 4 * (4 * count);
    Exprs words = (Ptx(b) << "ld.shared.v" << count << ".b32 " << Ptx::Out{b.getI32Type(), count}
                          << ", [" << place(byte / 16, lane / 4) + byte % 16 << "];")
                      .ordered();
    syncWarp();
    return words;
  };

  for (int64_t row = 0; row < fragment.rows; ++row) {
    // A row's stores come after all its loads, which can then overlap.
    SmallVector<std::pair<int64_t, Exprs>> pieces;
    for (int64_t unit = 0; unit < units; unit += std::ssize(pieces.back().second)) {
      auto count = std::min<size_t>(most, llvm::bit_floor<uint64_t>(units - unit));
      pieces.emplace_back(
          unit, regroup(ArrayRef(lowered.at(store.getTile())).slice(row * perRow + unit, count)));
    }
    for (auto &[unit, words] : pieces) {
      int64_t count = std::ssize(words);
      Expr address = lowered.at(store.getAddresses())[row] + (lane % 4 * (4 * count)).i64();
      Ptx ptx(b);
      ptx.onlyIf(lowered.at(store.getValid())[row]) << "st.global";
      if (count > 1)
        ptx << ".v" << count;
      (ptx << ".b32 [" << address << "+" << unit * 16 << "], " << Ptx::Vector{words} << ";")
          .pinned();
    }
  }
}

} // namespace attnc
