#include "lowering/schedule/tiny/TinyBlock.h"

namespace attnc {

using tile::kWarpRows;

/// Whether what `Logits::prepare` reads is the same for sequences with the same positions.
static bool preparesAlike(const Program &program) {
  using attn::Dependence;
  if (program.isPacked() || program.maskReads(attn::kBatch))
    return false;
  return !program.score ||
         llvm::none_of(program.score->getOps<attn::FetchOp>(), [&](attn::FetchOp fetch) {
           Dependence dependence(*program.score);
           return dependence.any(fetch, Dependence::OnBatch) &&
                  dependence.any(fetch, Dependence::OnQuery | Dependence::OnKey);
         });
}

static bool hasTables(const Program &program) {
  return !program.scoreLoads(attn::Access::Table).empty();
}

static bool canPrepareEarly(const Program &program, const TinyConfig &config) {
  return config.hasWholeRows() && !program.diagonalLoad() && !program.scoreBounds &&
         !hasTables(program);
}

static bool learns(const Program &program, Direction direction) {
  return direction == Direction::Backward && !learnedReadsOf(program.score).empty();
}

bool takesRuns(const Program &program, const TinyConfig &config, Direction direction) {
  bool isCostly = !program.scoreLoads(attn::Access::Rows).empty() || !Logits::unrollsMask(program);
  return learns(program, direction) ||
         (isCostly && canPrepareEarly(program, config) && preparesAlike(program));
}

TinyGrid::TinyGrid(const Program &program, const TinyConfig &config, Direction direction,
                   Host heads, Formulas &host)
    : heads(heads), stride(host[Quantity::Batch]), hasRuns(takesRuns(program, config, direction)),
      preparesOnce(canPrepareEarly(program, config) && (preparesAlike(program) || !hasRuns)) {
  if (!hasRuns)
    return;
  // Each block leaves sums of learned gradients, so there is one wave. Without those, a few waves
  // even out the end.
  Host wave =
      host[Quantity::Multiprocessors] * (config.residents * (learns(program, direction) ? 1 : 4));
  stride = select(hasPositionsOnDevice(host), stride, min(max(wave / heads, 1), stride));
}

void TinyGrid::require(const TinyConfig &config, Variant &variant, Formulas &host) const {
  variant.plan = {Host(0).in(host)};
  variant.requirements.push_back({max(host[Quantity::QLen], host[Quantity::KvLen]).in(host),
                                  config.length, "rows of shared memory"});
  variant.requirements.push_back({(host[Quantity::Batch] * heads * config.warps()).in(host),
                                  int64_t{1} << 30, "warps; the limit is 2^30"});
}

SharedUse measureTiny(const Program &program, const TinyConfig &config, Direction direction) {
  return measureShared(program.dtype().getContext(),
                       [&](KernelBuilder &b) { TinyBlock block(b, program, config, direction); });
}

TinyBlock::TinyBlock(KernelBuilder &b, const Program &program, const TinyConfig &config,
                     Direction direction)
    : tables(b, program, config.groups),
      diagonals(b, program, {config.groups, config.groupWarps(), config.rows(), config.columns}),
      staging(b.words("output", config.warps() * 128)), b(b), program(program), config(config),
      learnsScore(learns(program, direction)) {
  bool isBackward = direction == Direction::Backward;
  for (Role matrix : {Role::Q, Role::K, Role::V, Role::DOut})
    if (matrix != Role::DOut || isBackward)
      matrices.try_emplace(matrix, b, program, matrix, config.slots * config.length / kWarpRows,
                           kWarpRows, depthOf(columnsOf(program, matrix)));
  if (isBackward)
    stats =
        b.words("stats", 3 * llvm::divideCeilSigned(config.length, config.rows()) * config.rows());
}

void TinyBlock::run(const TinyGrid &grid, const Steps &steps) {
  b.role("tiles of rows", config.groups, config.groupWarps(), std::nullopt, [&](const Expr &own) {
    b.joinChain();
    group = config.groups == 1 ? b.i32(0) : own;
    firstStage = b.i32(0);
    head = b.blockId() % b.arg32(grid.heads);
    sequence = Sequence::load(b, b.blockId() / b.arg32(grid.heads), program.storage());
    steps.load();
    steps.prepare();
    grid.hasRuns ? takeRun(grid, steps) : steps.attend();
  });
}

/// A block has more than one sequence only if they differ in nothing but their index.
void TinyBlock::takeRun(const TinyGrid &grid, const Steps &steps) {
  Expr first = sequence.index;
  auto isSequence = [&] { return sequence.index < b.arg32(b.host[Quantity::Batch]); };
  auto advance = [&] {
    sequence.index = sequence.index + b.arg32(grid.stride);
    if (config.slots > 1)
      firstStage = config.length / kWarpRows - firstStage;
  };
  SmallVector<Expr *> carried(steps.carried);
  carried.push_back(&sequence.index);
  if (config.slots > 1) {
    carried.push_back(&firstStage);
    loadNext = [&] {
      std::pair current(sequence.index, firstStage);
      advance();
      b.when(isSequence(), {}, steps.load);
      std::tie(sequence.index, firstStage) = current;
    };
  }
  b.whileLoop(carried, isSequence, [&] {
    steps.attend();
    advance();
    if (!loadNext || hasTables(program))
      sync();
    if (!loadNext)
      b.when(isSequence(), {}, steps.load);
  });
  loadNext = nullptr;
  sequence.index = first;
  if (steps.finish)
    steps.finish();
}

void TinyBlock::load(Role matrix, const Expr &ofHead) const {
  forTiles(axisOf(matrix), {}, [&](const Expr &firstRow) {
    for (int64_t step = 0; step < config.rows(); step += kWarpRows) {
      Expr row = firstRow + step;
      auto copy = [&] {
        matrices.at(matrix).copy(stageOf(row), sequence, ofHead, row,
                                 sequence.along(axisOf(matrix)).length - row);
      };
      // The last tile may reach past the buffer.
      if (step > (config.length - 1) % config.rows())
        b.when(row < config.length, {}, copy);
      else
        copy();
    }
  });
}

void TinyBlock::awaitLoads(const Expr &queryHead) const {
  tables.fill(group, {sequence, queryHead});
  b.awaitCopies();
  if (config.takesWgmma)
    tile::FenceProxyOp::create(b);
  sync();
  if (loadNext)
    loadNext();
}

void TinyBlock::forTiles(attn::Axis axis, KernelBuilder::Carried carried,
                         function_ref<void(const Expr &)> visit) const {
  if (config.hasWholeRows())
    return visit(firstRow());
  b.forRange(firstRow(), sequence.along(axis).length, carried, visit,
             config.groups * config.rows());
}

Rows TinyBlock::rowsOf(attn::Axis axis, const Expr &queryHead, const Expr &firstRow) const {
  return Rows::of(b, group, {sequence, queryHead, nullptr, axis}, firstRow, config.rows());
}

Logits::Tile TinyBlock::tileOf(const Logits &logits, const Rows &rows, const Expr &first,
                               int64_t columns, const Expr &isPartial) const {
  const Site &site = rows.site;
  // Padding among queries has an LSE of -inf, which hides any score but NaN and infinity.
  bool isHidden = site.rowAxis == attn::Axis::Q ? startsHidden() : !program.score;
  Expr isCut = isHidden ? b.boolean(false) : first + columns > site.columns().length;
  // Only learned gradients sum over rows.
  if (learnsScore)
    isCut = isCut | (rows.first - site.rows().offset + rows.count() > site.rows().length);
  return {{&b, rows, first, columns}, {}, group, logits.flagsOf(isPartial, isCut), [rows] {
            return rows;
          }};
}

Logits::Tile TinyBlock::prepare(const Logits &logits, const Rows &rows) const {
  Logits::Tile tile = tileOf(logits, rows, b.i32(0), config.length, b.boolean(!!program.mask));
  tile.rowTerms = logits.rowTerms(rows);
  logits.prepare(tile);
  return tile;
}

Exprs TinyBlock::boundsOf(const Rows &rows, const Expr &first, int64_t columns) const {
  // Bounds on a tensor would take as long as the mask itself.
  if (!program.mask || program.maskReadsTensors() || program.summary(attn::Axis::Q) ||
      program.summary(attn::Axis::Kv))
    return {b.boolean(!program.mask), b.boolean(true)};
  const Site &site = rows.site;
  const Extent &down = site.rows(), &across = site.columns();
  Exprs box = site.pair(site.head, rows.first, across.offset + first);
  box.append(site.ordered(min(rows.last, down.offset + down.length - 1),
                          across.offset + min(first + columns, across.length) - 1));
  return Inliner(b, program, program.maskBounds, site, box).results();
}

void TinyBlock::forScores(const Logits &logits, const Rows &rows,
                          const std::optional<Logits::Tile> &kept, KernelBuilder::Carried carried,
                          function_ref<void(const Logits::Tile &)> visit) const {
  if (kept) {
    Logits::Tile tile = *kept;
    tile.rows = rows;
    tile.rowsAgain = [rows] { return rows; };
    tile.rowTerms = logits.rowTerms(rows);
    return visit(tile);
  }
  if (config.hasWholeRows())
    return visit(prepare(logits, rows));

  Exprs rowTerms = logits.rowTerms(rows);
  Expr first = b.i32(0), end = ceilDiv(rows.site.columns().length, kWarpRows) * kWarpRows;
  SmallVector<Expr *> state(carried);
  state.push_back(&first);
  // Narrower tiles take what is left, so that none reaches a stage that was not loaded.
  int64_t widest = rows.site.rowAxis == attn::Axis::Q ? config.columns : config.keyColumns;
  for (int64_t columns = widest; columns >= kWarpRows; columns /= 2) {
    auto advance = [&] {
      Exprs bounds = boundsOf(rows, first, columns);
      b.when(bounds[1], carried, [&] {
        Logits::Tile tile = tileOf(logits, rows, first, columns, ~bounds[0]);
        tile.rowTerms = rowTerms;
        logits.prepare(tile);
        visit(tile);
      });
      first = first + columns;
    };
    if (columns == widest)
      b.whileLoop(state, [&] { return first + columns <= end; }, advance);
    else
      b.when(first + columns <= end, state, advance);
  }
}

TinyBlock::Later TinyBlock::operand(Role matrix, const Expr &firstRow, bool isKept) const {
  auto load = [=, this] {
    Type type = b.getType<tile::RegType>(config.rows(), depthOf(columnsOf(program, matrix)),
                                         program.dtype(), b.mmaLayout());
    return Expr(
        b, tile::LoadOperandOp::create(b, type, matrices.at(matrix).buffer, stageOf(firstRow)));
  };
  return isKept ? Later([rows = load()] { return rows; }) : load;
}

/// Without `sums`, the right operand is transposed.
TinyBlock::Later TinyBlock::startWgmma(const Expr &lhs, Role matrix, const Pairs &tile,
                                       const Expr &sums) const {
  tile::RegType type = sums.isNull()
                           ? lhs.tileType().with(config.rows(), tile.columns).with(b.getF32Type())
                           : sums.tileType();
  Value pending = tile::MatmulOp::create(b, b.getType<tile::PendingType>(type), lhs, nullptr,
                                         nullptr, matrices.at(matrix).buffer,
                                         stageOf(tile.firstColumn), nullptr, sums.isNull(), sums);
  return [this, pending] { return b.wait(pending); };
}

Expr TinyBlock::addProducts(const Expr &sums, const Expr &rows, Role matrix,
                            const Pairs &tile) const {
  return {b, tile::MmaOp::create(b, sums, rows, nullptr, nullptr, matrices.at(matrix).buffer,
                                 stageOf(tile.firstColumn), b.i32(0), true,
                                 rows.tileType().getColumns())};
}

TinyBlock::Later TinyBlock::multiply(const Later &rows, Role matrix, const Pairs &tile) const {
  if (config.takesWgmma)
    return startWgmma(rows(), matrix, tile, {});
  return [=, this] {
    return addProducts(b.splat(b.f32(0), kWarpRows, tile.columns), rows(), matrix, tile);
  };
}

TinyBlock::Later TinyBlock::scores(const Later &rows, const Pairs &tile) const {
  bool holdsKeys = tile.rows.site.rowAxis == attn::Axis::Kv;
  if (holdsKeys || !startsHidden())
    return multiply(rows, holdsKeys ? Role::Q : Role::K, tile);
  return [=, this] {
    Exprs start = tile.map({}, [&](const Pairs::Element &element) {
      return Exprs{select(element.isRealColumn, b.f32(0), -HUGE_VAL)};
    });
    return addProducts(start[0], rows(), Role::K, tile);
  };
}

Expr TinyBlock::zerosLike(Role matrix) const {
  return b.splat(b.f32(0), config.rows(), depthOf(columnsOf(program, matrix)));
}

TinyBlock::Later TinyBlock::addWeighted(const Expr &sums, const Expr &weights, Role matrix,
                                        const Pairs &tile) const {
  Expr rounded = weights.to(program.dtype());
  if (config.takesWgmma)
    return startWgmma(rounded, matrix, tile, sums);
  Expr total(b, tile::MmaOp::create(b, sums, rounded, nullptr, nullptr, matrices.at(matrix).buffer,
                                    stageOf(tile.firstColumn), b.i32(0), false, tile.columns));
  return [total] { return total; };
}

} // namespace attnc
