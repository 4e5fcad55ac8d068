#include "lowering/schedule/program/Logits.h"

namespace attnc {
namespace {

using attn::Dependence;

unsigned dependenceOn(attn::Axis axis) {
  return axis == attn::Axis::Q ? Dependence::OnQuery : Dependence::OnKey;
}

/// A hoisted value holds registers through the whole loop, so only the costliest few are worth it.
SmallVector<Value> findHoisted(Block *function, Direction direction, unsigned ofColumns) {
  constexpr int kMemoryCost = 8, kLoopCost = 1 << 10, kWorthwhile = 6, kHighestCost = 1 << 20;

  if (!function)
    return {};
  Dependence dependence(*function);
  DenseMap<Value, int> costs;
  SmallVector<Value> found;
  unsigned acrossRow = ofColumns | Dependence::OnScore | Dependence::OnStep;
  SmallVector<Operation *> slice = direction == Direction::Forward
                                       ? attn::sliceOf(*function, attn::primalResultsOf(*function))
                                       : attn::sliceOf(*function, resultsOf(function));
  for (Operation &op : llvm::make_pointee_range(slice)) {
    if (dependence.any(op.getResult(0), acrossRow) || isa<arith::ConstantOp, attn::SizeOp>(op))
      continue;
    int cost = isa<attn::FetchOp, attn::ReadOp, arith::DivSIOp, arith::RemSIOp, arith::DivFOp>(op)
                   ? kMemoryCost
               : isa<scf::ForOp>(op) ? kLoopCost
                                     : 1;
    for (Value input : attn::inputsOf(&op))
      cost = std::min(cost + costs.lookup(input), kHighestCost);
    for (Value value : op.getResults()) {
      costs[value] = cost;
      if (cost >= kWorthwhile && dependence.meets(value, acrossRow))
        found.push_back(value);
    }
  }
  auto place = [](Value x) { return cast<OpResult>(x).getResultNumber(); };
  llvm::sort(found, [&](Value x, Value y) {
    if (costs[x] != costs[y])
      return costs[x] > costs[y];
    return x.getDefiningOp() == y.getDefiningOp()
               ? place(x) < place(y)
               : x.getDefiningOp()->isBeforeInBlock(y.getDefiningOp());
  });
  size_t most = direction == Direction::Forward ? 3 : 2;
  found.truncate(std::min(found.size(), most));
  return found;
}

/// The constant by which an op multiplies, if that may be applied to the scale instead.
std::optional<double> joinableFactorOf(Operation *op) {
  auto product = dyn_cast<arith::MulFOp>(op);
  APFloat factor(0.0F);
  if (!product || product.getFastmath() != arith::FastMathFlags::reassoc ||
      !matchPattern(product.getRhs(), m_ConstantFloat(&factor)))
    return std::nullopt;
  return factor.convertToDouble();
}

Host bitsOf(float value) { return std::bit_cast<int32_t>(value); }

/// 1 if the call's scale cannot be the factor, so that every tile must apply it. Decided on the
/// host, it takes no register.
Host hasOddScale(Formulas &host) {
  Host scale = host[Quantity::ScaleBits];
  return 1 - (bitsOf(0x1p-60) < scale) * (scale < bitsOf(0x1p60));
}

/// The call's scale if `condition` is 1, and otherwise 1.
Expr scaleIf(KernelBuilder &b, const Host &condition) {
  return b.arg32(select(condition, b.host[Quantity::ScaleBits], bitsOf(1))).bitcast(b.getF32Type());
}

} // namespace

Expr scaleOf(KernelBuilder &b) {
  return b.arg32(b.host[Quantity::ScaleBits]).bitcast(b.getF32Type());
}

Expr inputScaleOf(KernelBuilder &b, const Program &program) {
  auto function = cast<attn::ScoreOp>(program.score->getParentOp());
  return scaleOf(b) * function.getInputFactor().convertToDouble();
}

Logits::Logits(KernelBuilder &b, const Program &program, Direction direction, attn::Axis rowAxis,
               const ScoreTables &tables, const Diagonals &diagonals)
    : b(b), program(program), direction(direction), rowAxis(rowAxis), tables(tables),
      diagonals(diagonals), columnFetch(columnLoad(program, rowAxis)) {
  unsigned ofColumns = dependenceOn(across(rowAxis));
  if (program.listsKeys && rowAxis == attn::Axis::Kv)
    ofColumns |= Dependence::OnHead;
  // Beside gathers, registers are too few to hold terms that only partial tiles need.
  if (unrollsMask(program) || !(program.gathers() || program.listsKeys || b.host.order))
    hoisted = findHoisted(program.mask, direction, ofColumns);
  hoisted.append(findHoisted(program.score, direction, ofColumns));
}

static bool dependsOn(attn::FetchOp fetch, unsigned sources) {
  return Dependence(*fetch->getBlock()).any(fetch, sources);
}

attn::FetchOp Logits::columnLoad(const Program &program, attn::Axis rowAxis) {
  // In a decode, it matters more that heads share a tile.
  if (!program.score || program.decodes() || program.listsKeys)
    return nullptr;
  for (attn::FetchOp fetch : program.score->getOps<attn::FetchOp>()) {
    bool isEarly = rowAxis == attn::Axis::Q ? fetch.getAccess() == attn::Access::Rows
                                            : !fetch.getAccess() && fetch.getType().isF32();
    if (isEarly && dependsOn(fetch, dependenceOn(across(rowAxis))) &&
        !dependsOn(fetch, dependenceOn(rowAxis) | Dependence::OnScore | Dependence::OnStep))
      return fetch;
  }
  return nullptr;
}

bool Logits::allowsSharedTiles(const Program &program) {
  if (attn::FetchOp fetch = columnLoad(program, attn::Axis::Q);
      fetch && dependsOn(fetch, Dependence::OnHead))
    return false;
  return !program.maskReads(attn::kHead) && !program.scoreBounds && !program.diagonalLoad() &&
         program.scoreLoads(attn::Access::Table).empty() && !program.hasDropout();
}

bool Logits::unrollsMask(const Program &program) {
  constexpr size_t kLongMask = 16;
  Block *mask = program.mask;
  // Listed keys are read from memory, which must not wait for the scores.
  if (program.listsKeys)
    return false;
  return !mask || (mask->getOperations().size() < kLongMask && mask->getOps<scf::ForOp>().empty());
}

Expr Logits::flagsOf(const Expr &isPartial, const Expr &isCut) const {
  Expr isEdge = program.score ? isCut : isCut | (b.arg32(hasOddScale(b.host)) > 0);
  return isPartial.i32() * int{kPartial} + isEdge.i32() * int{kEdge};
}

Expr Logits::factorOf(KernelBuilder &b, const Program &program) {
  if (!program.score)
    return scaleIf(b, 1 - hasOddScale(b.host));
  return b.f32(
      cast<attn::ScoreOp>(program.score->getParentOp()).getOutputFactor().convertToDouble());
}

Exprs Logits::rowTerms(const Rows &rows) const {
  Exprs terms;
  for (Value value : hoisted) {
    Dependence dependence(*value.getParentBlock());
    // Leaving out what a value ignores keeps it a scalar if it can be one.
    Expr head = dependence.any(value, Dependence::OnHead) ? rows.head : rows.site.head;
    Expr row = dependence.any(value, dependenceOn(rowAxis)) ? rows.position : rows.first;
    terms.append(map({head, row}, [&](ArrayRef<Expr> v) {
      return Inliner(b, program, value.getParentBlock(), rows.site, rows.site.pair(v[0], v[1], {}))
          .values(value);
    }));
  }
  return terms;
}

Exprs Logits::onElements(const Tile &tile, ArrayRef<Expr> extras,
                         function_ref<Exprs(const Element &)> body) {
  Exprs inputs(extras);
  inputs.append(tile.rowTerms);
  return tile.map(inputs, body);
}

Inliner Logits::inliner(Block *function, const Element &element, const Expr &score) const {
  bool loads = attn::readsTensor(function->getParentOp());
  Exprs arguments = element.site.pair(element.head, element.row,
                                      loads ? clampPosition(element.column) : element.column);
  arguments.push_back(score);
  Inliner result(b, program, function, element.site, arguments);
  // A load for a single row goes without the rows' terms.
  for (auto [value, term] : llvm::zip(hoisted, element.extras.take_back(hoisted.size())))
    result.assume(value, term);
  return result;
}

Site Logits::withTables(Site site, const Tile &tile) const {
  site.fetch = [this, slot = tile.slot](attn::FetchOp fetch, ArrayRef<Expr> operands) {
    return tables.read(slot, fetch, operands);
  };
  return site;
}

/// The columns for which the mask is evaluated at once.
static int64_t stepOfBits(const Program &program, const Pairs &tile) {
  constexpr size_t kShortListedMask = 48;
  // Each step would wait for the listed block and its classes again.
  if (program.listsKeys && !program.gathersKeys && tile.rows.site.rowAxis == attn::Axis::Q &&
      program.mask->getOperations().size() < kShortListedMask)
    return 64;
  return program.gathers() ? 16 : tile.usualStep();
}

void Logits::prepare(Tile &tile) const {
  attn::FetchOp ofColumns =
      rowAxis == attn::Axis::Q && tile.loadedColumns.isNull() ? columnFetch : nullptr;
  if (ofColumns && tile.rows.head.tileType() && dependsOn(ofColumns, Dependence::OnHead))
    ofColumns = nullptr;
  if (ofColumns) {
    Tile oneRow = tile;
    oneRow.rows.head = tile.rows.site.head;
    oneRow.rows.position = b.splat(tile.rows.first, 1, 1);
    oneRow.rows.isReal = b.splat(b.boolean(true), 1, 1);
    oneRow.rowTerms.clear();
    tile.loadedColumns = loadRows(oneRow, ofColumns);
  }
  for (attn::FetchOp fetch : program.scoreLoads(attn::Access::Rows))
    if (tile.loadedRows.isNull() && (fetch != columnFetch || tile.loadedColumns.isNull()) &&
        !llvm::is_contained(hoisted, Value(fetch)))
      tile.loadedRows = loadRows(tile, fetch);
  if (!tile.hideUnlisted && (!unrollsMask(program) || !tile.visibleBits.empty())) {
    Expr needsBits = unequal(tile.flags & int{kPartial}, 0);
    if (tile.visibleBits.empty())
      tile.visibleBits = tile.sameBits(false);
    else
      needsBits = needsBits & ~tile.hasBits;
    b.when(needsBits, llvm::to_vector(llvm::make_pointer_range(tile.visibleBits)), [&] {
      Pairs rare = tile;
      rare.rows = tile.rowsAgain();
      auto isVisible = [&](const Element &element) {
        return inliner(program.mask, element).result();
      };
      // The plan has the bits of nearly all of an order's tiles, so this may be slow to spare
      // registers.
      bool isCramped = (direction == Direction::Backward || program.gathers()) &&
                       !tile.hasBits.isNull() &&
                       (b.host.hasRaggedOrder || (b.host.order && b.host.order->readsScalars()));
      tile.visibleBits =
          isCramped ? rare.findBits(tile.rowTerms, 8, isVisible)
                    : rare.findVisible(tile.rowTerms, stepOfBits(program, tile), isVisible);
    });
  }

  const Rows &rows = tile.rows;
  if (program.scoreBounds) {
    Exprs box = rows.site.pair(rows.head, rows.first, tile.positionOf(0));
    box.append(rows.site.ordered(rows.last, tile.positionOf(tile.columns - 1)));
    tile.isFlat = Inliner(b, program, program.scoreBounds, rows.site, box).result();
  }
  if (attn::FetchOp fetch = program.diagonalLoad())
    b.when(fetch.getSaturates() ? ~tile.isFlat : b.boolean(true), {},
           [&] { diagonals.fill(tile, withTables(rows.site, tile)); });
}

Exprs Logits::inlineScore(const Tile &tile, const Expr &qk, ArrayRef<Expr> extras, OnScore body,
                          bool flat) const {
  const Rows &rows = tile.rows;
  SmallVector<Value> saturated;
  Exprs atCorner;
  if (flat) {
    for (attn::FetchOp fetch : program.score->getOps<attn::FetchOp>())
      if (fetch.getSaturates())
        saturated.push_back(fetch);
    atCorner = Inliner(b, program, program.score, withTables(rows.site, tile),
                       rows.site.pair(rows.head, rows.first, tile.positionOf(0)))
                   .values(saturated);
  }

  Expr scale = inputScaleOf(b, program);
  Exprs inputs = {qk, tile.loadedRows.isNull() ? qk : tile.loadedRows,
                  tile.loadedColumns.isNull() ? qk : tile.loadedColumns};
  inputs.append(extras.begin(), extras.end());
  inputs.append(tile.cotangents);
  return onElements(tile, inputs, [&](Element element) {
    element.site = withTables(element.site, tile);
    Inliner score = inliner(program.score, element, fusableProduct(element.extras[0], scale));
    for (Operation *user : program.score->getArgument(attn::kScore).getUsers())
      if (std::optional<double> factor = joinableFactorOf(user))
        score.assume(user->getResult(0), fusableProduct(element.extras[0], scale * *factor));
    if (attn::FetchOp fetch = program.diagonalLoad(); fetch && !(flat && fetch.getSaturates()))
      score.assume(fetch, diagonals.read(tile, element));
    for (auto [value, known] : llvm::zip(saturated, atCorner))
      score.assume(value, known);
    if (!tile.loadedColumns.isNull())
      score.assume(attn::FetchOp(columnFetch), element.extras[2].f32());
    if (!tile.loadedRows.isNull())
      score.assume(program.scoreLoads(attn::Access::Rows).front(), element.extras[1].f32());
    if (!tile.cotangents.empty())
      score.assumeCotangents(element.extras.slice(3 + extras.size(), tile.cotangents.size()));
    return body(score, element.extras.slice(3, extras.size()));
  });
}

Exprs Logits::onScores(const Tile &tile, const Expr &qk, ArrayRef<Expr> extras,
                       OnScore body) const {
  auto inGeneral = [&] { return inlineScore(tile, qk, extras, body, false); };
  if (tile.isFlat.isNull())
    return inGeneral();
  return b.choose(
      tile.isFlat, [&] { return inlineScore(tile, qk, extras, body, true); }, inGeneral);
}

Expr Logits::hideEdge(const Tile &tile, const Expr &values, double hidden) const {
  return tile
      .map(values,
           [&](const Element &element) {
             Expr value = element.extras[0], isReal = element.isRealColumn;
             if (!program.score)
               value = value * scaleIf(b, hasOddScale(b.host));
             // In the forward pass a row affects only its own results.
             if (direction != Direction::Forward)
               isReal = isReal & element.isRealRow;
             return Exprs{select(isReal, value, hidden)};
           })
      .front();
}

Expr Logits::hideMasked(const Tile &tile, const Expr &values, double hidden) const {
  if (tile.hideUnlisted)
    return tile.hideUnlisted(tile, values, hidden);
  if (!tile.visibleBits.empty())
    return tile.keep(tile.visibleBits, values, hidden);
  return onElements(tile, values,
                    [&](const Element &element) {
                      return Exprs{select(inliner(program.mask, element).result(),
                                          element.extras[0], hidden)};
                    })
      .front();
}

Expr Logits::hide(const Tile &tile, Expr values, double hidden) const {
  b.when(unequal(tile.flags, 0), {&values}, [&] {
    Tile rare = tile;
    rare.rows = tile.rowsAgain();
    b.when(tile.flags >= int{kEdge}, {&values}, [&] { values = hideEdge(rare, values, hidden); });
    if (program.mask)
      b.when(unequal(tile.flags & int{kPartial}, 0), {&values},
             [&] { values = hideMasked(rare, values, hidden); });
  });
  return values;
}

Exprs Logits::results(const Tile &tile, const Expr &qk) const {
  return onScores(tile, qk, {}, [](Inliner &score, ArrayRef<Expr>) {
    return Exprs{score.result(), score.lastResult()};
  });
}

Expr Logits::score(const Tile &tile, const Expr &qk) const {
  auto logit = [](Inliner &score, ArrayRef<Expr>) { return Exprs{score.result()}; };
  return program.score ? onScores(tile, qk, {}, logit).front() : qk;
}

Expr Logits::sink(KernelBuilder &b, const Program &program, const Site &site, const Expr &head,
                  const Expr &row) {
  if (program.isUnnormalized())
    return b.f32(0);
  if (!program.sink)
    return {};
  Exprs arguments = {site.sequence.index, head};
  if (program.sinkReadsQuery())
    arguments.push_back(clampPosition(site.sequence.q.offset + row));
  Exprs logit = map(arguments, [&](ArrayRef<Expr> v) {
    return Exprs{Inliner(b, program, program.sink, site, v).result()};
  });
  return program.decodes() ? select(b.arg32(b.host[Quantity::OmitSink]) > 0, -HUGE_VAL, logit[0])
                           : logit[0];
}

} // namespace attnc
