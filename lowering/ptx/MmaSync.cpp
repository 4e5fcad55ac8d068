// Copies and MMAs that every architecture from sm_80 on has: cp.async, ldmatrix and mma.sync.
#include "lowering/ptx/ThreadEmitter.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "runtime/ScaledRow.h"

#include <deque>

namespace attnc {
namespace {

constexpr int64_t kRowBytes = tile::BufferType::kPanelRowBytes;
/// The swizzle's unit, and that of cp.async and ldmatrix.
constexpr int64_t kChunkBytes = 16, kChunks = kRowBytes / kChunkBytes;

/// A thread's view of a stage, from which it reaches the same place in other rows and chunks.
struct View {
  tile::BufferType type;
  Expr first;

  /// `byte` counts within a panel's row, and rows that are reached later are multiples of 8 away.
  View(tile::BufferType type, const Expr &panel, const Expr &row, const Expr &byte)
      : type(type), first(panel + row * kRowBytes + (byte ^ (row % 8 * kChunkBytes))) {}

  /// The chunk must share no bit with the thread's own.
  Ptx &address(Ptx &ptx, int64_t row, int64_t chunk) const {
    return ptx << "[" << (first ^ (chunk % kChunks * kChunkBytes)) << "+"
               << row / type.getRows() * type.getStageBytes() + row % type.getRows() * kRowBytes +
                      chunk / kChunks * type.getPanelBytes()
               << "]";
  }

  Exprs loadMatrices(int64_t row, int64_t chunk, bool transposed) const {
    Ptx ptx(first.builder());
    ptx << "ldmatrix.sync.aligned.m8n8.x4" << (transposed ? ".trans" : "") << ".shared.b16 "
        << Ptx::Out{first.type(), 4} << ", ";
    return (address(ptx, row, chunk) << ";").ordered();
  }

  /// Copies a chunk of a row into a panel, or zeros unless it `reads`.
  void fill(Ptx &ptx, int64_t row, int64_t panel, const Expr &source, const Expr &reads) const {
    ptx << "cp.async.cg.shared.global ";
    (address(ptx, row, panel * kChunks) << ", [" << source << "+" << panel * kRowBytes << "], 16, "
                                        << select(reads, first.like(kChunkBytes), 0) << ";")
        .ordered();
  }

  /// Likewise for 8 bytes, in one half of the row.
  void fillHalf(Ptx &ptx, int64_t row, int64_t half, const Expr &source, const Expr &reads) const {
    ptx << "cp.async.ca.shared.global ";
    (address(ptx, row, half * kChunks / 2) << ", [" << source << "+" << half * kRowBytes / 2
                                           << "], 8, " << select(reads, first.like(8), 0) << ";")
        .ordered();
  }

  void store(Ptx &ptx, int64_t row, int64_t panel, ArrayRef<Expr> words) const {
    ptx << "st.shared.v4.b32 ";
    (address(ptx, row, panel * kChunks) << ", " << Ptx::Vector{words} << ";").ordered();
  }

  Exprs loadFloats(int64_t row, int64_t chunk, int64_t count) const {
    Ptx ptx(first.builder());
    ptx << (count > 1 ? "ld.shared.v2.f32 " : "ld.shared.f32 ")
        << Ptx::Out{first.builder().getF32Type(), count} << ", ";
    return (address(ptx, row, chunk) << ";").ordered();
  }
};

Exprs multiply(StringRef kind, ArrayRef<Expr> lhs, ArrayRef<Expr> rhs, ArrayRef<Expr> sums) {
  ImplicitLocOpBuilder &b = sums[0].builder();
  return (Ptx(b) << "mma.sync.aligned." << kind << suffixOf(sums[0].type()) << " "
                 << Ptx::Out{sums[0].type(), 4} << ", " << Ptx::Vector{lhs} << ", "
                 << Ptx::Vector{rhs} << ", " << Ptx::Vector{sums} << ";")
      .pinned();
}

/// Floats as the sums of two TF32 numbers.
struct Split {
  Exprs high, low;

  explicit Split(ArrayRef<Expr> floats) {
    for (const Expr &x : floats) {
      Type bits = x.builder().getI32Type();
      high.push_back((x.bitcast(bits) + 0x1000) & ~0x1FFF);
      low.push_back((x - high.back().bitcast(x.type())).bitcast(bits));
    }
  }
};

/// One MMA of one thread, whose sums are kept row by row.
struct ThreadMma {
  tile::MmaOp op;
  Fragment result;
  Exprs sums;
  /// The left operand's registers, or a view of it for each 16 of the warp's rows. Transposed f32
  /// has two, of which the second has the odd rows.
  ArrayRef<Expr> lhs;
  SmallVector<View, 2> lhsViews;
  /// For f32 that is not transposed, a second one has the odd rows.
  SmallVector<View, 2> rhsViews;

  int64_t depth() { return static_cast<int64_t>(op.getDepth()); }

  /// Changes the sums of 16 rows and 8 columns.
  void update(int64_t block, int64_t unit, function_ref<Exprs(ArrayRef<Expr>)> change) {
    int64_t above = 2 * block * result.columns + 2 * unit, below = above + result.columns;
    std::array order = {above, above + 1, below, below + 1};
    for (auto [index, sum] : llvm::zip(order, change(pick(sums, order))))
      sums[index] = sum;
  }

  /// Of 16 or 8 bits. An instruction takes two chunks of each row.
  void multiplyNarrow() {
    int64_t step = op.getRhs().getType().getDepthUnit(), unit = step / 2;
    StringRef element = suffixOf(op.getRhs().getType().getElement());
    std::string kind =
        ("m16n8k" + Twine(step) + ".row.col" + suffixOf(sums[0].type()) + element + element).str();
    for (int64_t k = 0; k < depth(); k += step) {
      SmallVector<Exprs, 2> left;
      for (int64_t block = 0, perRow = depth() / unit; block < result.rows / 2; ++block) {
        int64_t first = 2 * block * perRow + k / unit;
        left.push_back(lhsViews.empty()
                           ? pick(lhs, {first, first + perRow, first + 1, first + perRow + 1})
                       : op.transposesLhs() ? lhsViews[block].loadMatrices(k, 0, true)
                                            : lhsViews[block].loadMatrices(0, k / unit, false));
      }
      for (int64_t n = 0; n < result.columns * 4; n += 16) {
        Exprs right = op.getTransposeRhs() ? rhsViews[0].loadMatrices(n, k / unit, false)
                                           : rhsViews[0].loadMatrices(k, n / 8, true);
        for (int64_t block = 0; block < std::ssize(left); ++block)
          for (int64_t half : {0, 1})
            update(block, n / 8 + half, [&](ArrayRef<Expr> old) {
              return multiply(kind, left[block], ArrayRef(right).slice(2 * half, 2), old);
            });
      }
    }
  }

  /// A thread's two neighbouring columns stand for the instruction's t and t + 4, in both operands.
  Split leftFloats(int64_t block, int64_t k) {
    int64_t perRow = depth() / 4, first = 2 * block * perRow + k / 4;
    if (lhsViews.empty())
      return Split(pick(lhs, {first, first + perRow, first + 1, first + perRow + 1}));
    if (op.transposesLhs()) {
      auto load = [&](int64_t odd, int64_t chunk) {
        return lhsViews[2 * block + odd].loadFloats(k, chunk, 1)[0];
      };
      return Split({load(0, 0), load(0, 2), load(1, 0), load(1, 2)});
    }
    Exprs above = lhsViews[block].loadFloats(0, k / 4, 2),
          below = lhsViews[block].loadFloats(8, k / 4, 2);
    return Split({above[0], below[0], above[1], below[1]});
  }

  Split rightFloats(int64_t k, int64_t n) {
    if (op.getTransposeRhs())
      return Split(rhsViews[0].loadFloats(n, k / 4, 2));
    return Split({rhsViews[0].loadFloats(k, n / 4, 1)[0], rhsViews[1].loadFloats(k, n / 4, 1)[0]});
  }

  /// Tensor cores round their sums towards 0, which would add up. So they sum only a few terms.
  void multiplyFloats() {
    constexpr StringLiteral kKind = "m16n8k8.row.col.f32.tf32.tf32";
    constexpr int64_t kTerms = 16;
    for (int64_t block = 0; block < result.rows / 2; ++block) {
      for (int64_t k = 0; k < depth(); k += kTerms) {
        std::array left = {leftFloats(block, k), leftFloats(block, k + 8)};
        for (int64_t n = 0; n < result.columns * 4; n += 8) {
          std::array right = {rightFloats(k, n), rightFloats(k + 8, n)};
          Exprs part(4, sums[0].like(0));
          for (auto [x, y] : llvm::zip(left, right))
            part = multiply(kKind, x.high, y.low, multiply(kKind, x.low, y.high, part));
          for (auto [x, y] : llvm::zip(left, right))
            part = multiply(kKind, x.high, y.high, part);
          update(block, n / 8, [&](ArrayRef<Expr> old) {
            return Exprs{old[0] + part[0], old[1] + part[1], old[2] + part[2], old[3] + part[3]};
          });
        }
      }
    }
  }
};

} // namespace

Exprs ThreadEmitter::emitMma(tile::MmaOp mma) {
  auto panelOf = [&](Value buffer, Value stage, const Expr &column) {
    auto type = cast<tile::BufferType>(buffer.getType());
    return stageAddress(buffer, stage) + column / type.getPanelColumns() * type.getPanelBytes();
  };
  tile::BufferType rhs = mma.getRhs().getType();
  bool isF32 = rhs.getElement().isF32();
  // The two orders in which ldmatrix can take the four quarters of 16 x 16 elements.
  Expr downRow = lane % 16, downByte = lane / 16 * kChunkBytes;
  Expr acrossRow = lane % 8 + lane / 16 * 8, acrossByte = lane / 8 % 2 * kChunkBytes;
  Expr quad = lane / 4, inQuad = lane % 4;

  ThreadMma own{mma, fragmentOf(mma.getType()), lowered.at(mma.getAccumulator()),
                lowered.at(mma.getLhs())};
  if (auto lhs = dyn_cast<tile::BufferType>(mma.getLhs().getType())) {
    for (int64_t block = 0; block < own.result.rows / 2; ++block) {
      Expr column = lowered.at(mma.getLhsColumn())[mma.transposesLhs() ? 2 * block : 0];
      Expr panel = panelOf(mma.getLhs(), mma.getLhsStage(), column);
      Expr row = warpInGroup() * tile::kWarpRows + block * groupRows();
      if (mma.transposesLhs() && isF32)
        for (int64_t odd : {0, 1})
          own.lhsViews.emplace_back(lhs, panel, inQuad * 2 + odd, ((column & 16) + quad) * 4);
      else if (mma.transposesLhs())
        own.lhsViews.emplace_back(lhs, panel, acrossRow, (column & 48) * 2 + acrossByte);
      else
        own.lhsViews.emplace_back(lhs, panel, row + (isF32 ? quad : downRow),
                                  isF32 ? inQuad * 8 : downByte);
    }
  }
  Expr panel = panelOf(mma.getRhs(), mma.getRhsStage(), scalar(mma.getRhsColumn()));
  if (!isF32)
    own.rhsViews.emplace_back(rhs, panel, mma.getTransposeRhs() ? acrossRow : downRow,
                              mma.getTransposeRhs() ? acrossByte : downByte);
  else if (mma.getTransposeRhs())
    own.rhsViews.emplace_back(rhs, panel, quad, inQuad * 8);
  else
    own.rhsViews = {{rhs, panel, inQuad * 2, quad * 4}, {rhs, panel, inQuad * 2 + 1, quad * 4}};

  if (isF32)
    own.multiplyFloats();
  else
    own.multiplyNarrow();
  return own.sums;
}

/// Eight threads take a row of a panel.
void ThreadEmitter::emitCopyRows(tile::CopyRowsOp copy) {
  tile::BufferType type = copy.getBuffer().getType();
  int64_t rowsAtOnce = groupWarps * tile::kWarpThreads / kChunks,
          chunkColumns = type.getPanelColumns() / kChunks;
  Expr chunk = lane % kChunks, stage = stageAddress(copy.getBuffer(), copy.getStage()),
       bits = scalar(copy.getBits());
  Expr firstRow = (warpInGroup() * tile::kWarpThreads + lane) / kChunks;
  Expr first = scalar(copy.getAddress()) + (chunk * kChunkBytes).i64(),
       rowBytes = scalar(copy.getRowBytes());
  bool isOneMatrix = scalar(copy.getMatrices()).asConstantInt() == 1;
  for (int64_t step = 0; step < type.getRows(); step += rowsAtOnce) {
    Expr row = firstRow + step, source = first + firstRow.i64() * rowBytes + rowBytes * step;
    Expr isReal = step < scalar(copy.getRows()) - firstRow;
    if (!isOneMatrix) {
      Expr matrix = row >> bits, within = row - (matrix << bits);
      source = first + within.i64() * rowBytes + matrix.i64() * scalar(copy.getMatrixBytes());
      isReal = (within < scalar(copy.getRows())) & (matrix < scalar(copy.getMatrices()));
    }
    View target(type, stage, firstRow + step % 8, chunk * kChunkBytes);
    for (int64_t panel = 0; panel < type.getPanels(); ++panel) {
      Expr reads = isReal & (chunk * chunkColumns + panel * type.getPanelColumns() <
                             scalar(copy.getColumns()));
      Ptx ptx(b);
      if (step + rowsAtOnce > type.getRows())
        ptx.onlyIf(row < type.getRows());
      target.fill(ptx, step / 8 * 8, panel, source, reads);
    }
  }
  (Ptx(b) << "cp.async.commit_group;").ordered();
}

/// Likewise, and the eight get the row's address from the lane that holds it.
void ThreadEmitter::emitGatherRows(tile::GatherRowsOp gather) {
  constexpr int64_t kRowsAtOnce = tile::kWarpThreads / kChunks;
  tile::BufferType type = gather.getBuffer().getType();
  tile::GatherLayout layout(type.getRows(), groupWarps);
  Expr chunk = lane % kChunks, stage = stageAddress(gather.getBuffer(), gather.getStage());
  Expr firstRow = warpInGroup() * layout.run + lane / kChunks;
  Expr firstColumn = chunk * (type.getPanelColumns() / kChunks);
  auto guarded = [&](int64_t step) {
    Ptx ptx(b);
    if ((groupWarps - 1) * layout.run + step >= type.getRows())
      ptx.onlyIf(firstRow + step < type.getRows());
    return ptx;
  };

  auto ofRow = [&](Value tile, int64_t step) {
    return shuffle("idx", lowered.at(tile)[step / tile::kWarpThreads],
                   lane / kChunks + step % tile::kWarpThreads);
  };

  // To be widened, as many chunks are in flight as the role has registers for.
  struct Loaded {
    View target;
    int64_t step, panel;
    Exprs bytes;
    Expr scale;
  };
  std::deque<Loaded> inFlight;
  // A warp that signals a barrier only loads, so it holds no accumulators.
  bool isRoomy = gather.getBarriers() && !gather->getParentOfType<tile::RoleOp>().getRegisters();
  auto widenAllBut = [&](size_t later) {
    for (; inFlight.size() > later; inFlight.pop_front()) {
      auto &[target, step, panel, bytes, ownScale] = inFlight.front();
      Expr scale = gather.getScales() ? ofRow(gather.getScales(), step) : ownScale;
      Exprs words;
      for (const Expr &four : bytes)
        words.append(widen(four, *gather.getFormat(), type.getElement(), scale,
                           kernel.mayUse(Instructions::E4m3)));
      Ptx ptx = guarded(step);
      target.store(ptx, step / 8 * 8, panel, words);
    }
  };

  auto scaledColumns = static_cast<int64_t>(gather.getScaledColumns());
  Expr skipped = scaledColumns - scalar(gather.getColumns());
  StringRef load = kernel.getAwaitsCaller() ? "ld.global" : "ld.global.nc";

  bool keepsBytes = type.getElementBytes() == 1 && !gather.getAligned();
  int64_t sourceChunkBytes = gather.getFormat() || keepsBytes ? kChunkBytes / 2 : kChunkBytes;
  for (int64_t step = 0; step < layout.run; step += kRowsAtOnce) {
    Expr address = ofRow(gather.getAddresses(), step);
    Expr source = address + (chunk * sourceChunkBytes).i64();
    if (keepsBytes) {
      View target(type, stage, firstRow + step % 8, chunk * sourceChunkBytes);
      for (int64_t half = 0; half * kRowBytes / 2 < type.getColumns(); ++half) {
        Ptx ptx = guarded(step);
        target.fillHalf(ptx, step / 8 * 8, half, source,
                        unequal(address, 0) & (chunk * sourceChunkBytes + half * kRowBytes / 2 <
                                               scalar(gather.getColumns())));
      }
      continue;
    }
    View target(type, stage, firstRow + step % 8, chunk * kChunkBytes);
    Expr scale;
    for (int64_t panel = 0; panel < type.getPanels(); ++panel) {
      Expr reads = unequal(address, 0) &
                   (firstColumn + panel * type.getPanelColumns() < scalar(gather.getColumns()));
      if (!gather.getFormat()) {
        Ptx ptx = guarded(step);
        target.fill(ptx, step / 8 * 8, panel, source, reads);
        continue;
      }
      if (scaledColumns > 0) {
        Expr column = skipped + panel * type.getPanelColumns(), row = address - skipped.i64();
        std::optional<int64_t> known = column.asConstantInt();
        if (known >= ScaledRow::kValues) {
          Ptx ptx = guarded(step);
          target.fill(ptx, step / 8 * 8, panel,
                      row + (ScaledRow::tailAt(column + firstColumn) - panel * kRowBytes).i64(),
                      reads);
          continue;
        }
        if (panel == 0 || !known || *known % ScaledRow::kGroup == 0)
          scale = (Ptx(b).onlyIf(reads) << load << ".f32 " << Ptx::InOut{{i32(0).f32()}, false}
                                        << ", [" << row + ScaledRow::scaleAt(column).i64() << "];")
                      .pinned()
                      .front();
      }
      Exprs zeros(2, i32(0));
      inFlight.push_back(
          {target, step, panel,
           (Ptx(b).onlyIf(reads) << load << ".v2.b32 " << Ptx::InOut{zeros} << ", [" << source
                                 << "+" << panel * kChunks * sourceChunkBytes << "];")
               .pinned(),
           scale});
      widenAllBut(isRoomy ? 63 : 7);
    }
  }
  widenAllBut(0);
  (Ptx(b) << "cp.async.commit_group;").ordered();
  if (!gather.getBarriers())
    return;
  // Each thread holds the phase open until its copies land; then the warp's arrival can go ahead.
  Expr barrier = barrierAddress(gather.getBarriers(), gather.getIndex());
  (Ptx(b) << "cp.async.mbarrier.arrive.shared::cta.b64 [" << barrier << "];").ordered();
  if (groupWarps > 1)
    syncWarp();
  arrive(barrier, true);
}

/// Neighbouring threads take the same chunk of neighbouring rows, which the swizzle keeps free of
/// bank conflicts on both sides.
void ThreadEmitter::emitWiden(tile::WidenOp op) {
  constexpr int64_t kInFlight = 4;
  tile::BufferType from = op.getBytes().getType(), to = op.getBuffer().getType();
  int64_t rows = from.getRows(), threads = groupWarps * tile::kWarpThreads;
  int64_t units = rows * llvm::divideCeilSigned(from.getColumns(), kChunkBytes);
  Expr own = warpInGroup() * tile::kWarpThreads + lane;
  Expr source = stageAddress(op.getBytes(), op.getBytesStage()),
       target = stageAddress(op.getBuffer(), op.getStage());
  auto placeOf = [&](int64_t first) {
    if (first % rows != 0 || threads % rows != 0)
      return std::pair((own + first) % rows, (own + first) / rows);
    return std::pair(own % rows, threads == rows ? i32(first / rows) : own / rows + first / rows);
  };
  auto addressOf = [&](tile::BufferType type, const Expr &stage, const Expr &row,
                       const Expr &chunk) {
    return stage + row * kRowBytes + (chunk ^ row) % kChunks * kChunkBytes +
           chunk / kChunks * type.getPanelBytes();
  };
  auto guarded = [&](int64_t first) {
    Ptx ptx(b);
    if (first + threads > units)
      ptx.onlyIf(own < units - first);
    return ptx;
  };

  std::deque<Exprs> loaded;
  for (int64_t first = 0, ahead = 0; first < units; first += threads) {
    for (; ahead < std::min(units, first + kInFlight * threads); ahead += threads) {
      auto [row, chunk] = placeOf(ahead);
      loaded.push_back((guarded(ahead) << "ld.shared.v4.b32 " << Ptx::Out{b.getI32Type(), 4}
                                       << ", [" << addressOf(from, source, row, chunk) << "];")
                           .ordered());
    }
    auto [row, chunk] = placeOf(first);
    Expr scale;
    if (op.getScales()) {
      auto groups = static_cast<int64_t>(op.getGroups());
      Expr group = groups == 1 ? i32(0) : chunk / (from.getColumns() / groups / kChunkBytes);
      Expr word = (scalar(op.getBytesStage()) * groups + group) * rows + row;
      scale = {b, LLVM::LoadOp::create(b, b.getF32Type(),
                                       sharedPointer(scalar(op.getScales()) + word * 4))};
    }
    for (int64_t half : {0, 1}) {
      Exprs words;
      for (const Expr &four : ArrayRef(loaded.front()).slice(2 * half, 2))
        words.append(widen(four, from.getElement(), to.getElement(), scale,
                           kernel.mayUse(Instructions::E4m3)));
      (guarded(first) << "st.shared.v4.b32 [" << addressOf(to, target, row, chunk * 2 + half)
                      << "], " << Ptx::Vector{words} << ";")
          .ordered();
    }
    loaded.pop_front();
  }
}

} // namespace attnc
