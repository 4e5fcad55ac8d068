#include "lowering/schedule/Logits.h"

#include <numeric>

namespace attnc {
namespace {

using attn::Dependence;

constexpr unsigned kAcrossRow = Dependence::OnKey | Dependence::OnScore;

Expr scaleOf(KernelBuilder &b) {
  return b.arg32(b.host[Quantity::ScaleBits]).bitcast(b.getF32Type());
}

/// A hoisted value holds registers through the whole loop, so only the costliest few are worth it.
SmallVector<Value> findHoisted(Block *function) {
  constexpr int kMemoryCost = 8, kWorthwhile = 6, kHighestCost = 1 << 20;
  constexpr size_t kMost = 3;
  if (!function)
    return {};
  Dependence dependence(*function);
  DenseMap<Value, int> costs;
  SmallVector<Value> found;
  for (Operation &op : function->without_terminator()) {
    Value value = op.getResult(0);
    if (dependence.any(value, kAcrossRow) || isa<arith::ConstantOp, attn::SizeOp>(op))
      continue;
    int cost = isa<attn::FetchOp, attn::ReadOp, arith::DivSIOp, arith::RemSIOp, arith::DivFOp>(op)
                   ? kMemoryCost
                   : 1;
    for (Value operand : op.getOperands())
      cost = std::min(cost + costs.lookup(operand), kHighestCost);
    costs[value] = cost;
    bool isLast = llvm::any_of(value.getUsers(), [&](Operation *user) {
      return isa<attn::YieldOp>(user) || dependence.any(user->getResult(0), kAcrossRow);
    });
    if (isLast && cost >= kWorthwhile)
      found.push_back(value);
  }
  llvm::sort(found, [&](Value x, Value y) {
    return costs[x] != costs[y] ? costs[x] > costs[y]
                                : x.getDefiningOp()->isBeforeInBlock(y.getDefiningOp());
  });
  found.truncate(std::min(found.size(), kMost));
  return found;
}

/// A thread has 2 of every 8 columns.
constexpr int64_t kColumnsPerWord = 128;
Expr bitOf(const Expr &columnStep) { return 1 << (columnStep / 4 + columnStep % 2); }

bool hasChecks(Block *function) {
  return function && !function->getOps<attn::CheckIndexOp>().empty();
}

} // namespace

Logits::Logits(KernelBuilder &b, const Program &program, const Program *audit,
               const ScoreTables &tables, const Diagonals &diagonals)
    : b(b), program(program), audit(audit), tables(tables), diagonals(diagonals),
      hoisted(findHoisted(program.mask)) {
  hoisted.append(findHoisted(program.score));
}

bool Logits::allowsSharedTiles(const Program &program) {
  return !program.maskReads(attn::kHead) && !program.scoreBounds && !program.diagonalLoad() &&
         program.scoreLoads(attn::Access::Table).empty();
}

Expr Logits::flagsOf(const Expr &isPartial, const Expr &isCut) const {
  return isPartial.i32() * int{kPartial} + (isCut | hasOddScale()).i32() * int{kEdge};
}

Expr Logits::hasOddScale() const {
  return program.score ? b.boolean(false) : ~((scaleOf(b) > 0x1p-60) & (scaleOf(b) < 0x1p60));
}

Expr Logits::factor() const {
  if (!program.score)
    return select(hasOddScale(), 1, scaleOf(b));
  return b.f32(
      cast<attn::ScoreOp>(program.score->getParentOp()).getOutputFactor().convertToDouble());
}

Exprs Logits::rowTerms(const Rows &rows) const {
  Exprs terms;
  for (Value value : hoisted) {
    Dependence dependence(*value.getParentBlock());
    // Leaving out what a value ignores keeps it a scalar if it can be one.
    Expr head = dependence.any(value, Dependence::OnHead) ? rows.head : rows.site.head;
    Expr query = dependence.any(value, Dependence::OnQuery) ? rows.query : rows.firstQuery;
    terms.append(map({head, query}, [&](ArrayRef<Expr> v) {
      return Inliner(b, program, value.getParentBlock(), rows.site,
                     {rows.site.sequence.index, v[0], v[1]})
          .values(value);
    }));
  }
  return terms;
}

Exprs Logits::onElements(const Tile &tile, ArrayRef<Expr> extras,
                         function_ref<Exprs(const Element &)> body) const {
  const Rows &rows = tile.rows;
  Exprs inputs = {rows.head, rows.query, rows.isReal,
                  b.iota(tile::Index::ThreadColumn, tile.columns, tile::Layout::Mma),
                  b.iota(tile::Index::ColumnStep, tile.columns, tile::Layout::Mma)};
  inputs.append(extras.begin(), extras.end());
  inputs.append(tile.rowTerms);
  return map(inputs, [&](ArrayRef<Expr> v) {
    const Sequence &sequence = rows.site.sequence;
    Expr threadKey = tile.firstKey + v[3];
    Site site = rows.site;
    site.keyOrigin = sequence.kv.offset + threadKey;
    site.keyStep = v[4];
    return body({site,
                 {sequence.index, v[0], v[1], site.keyOrigin + site.keyStep},
                 v[2],
                 site.keyStep < sequence.kv.length - threadKey,
                 v[3],
                 v.slice(5, extras.size()),
                 v.take_back(tile.rowTerms.size())});
  });
}

Inliner Logits::inliner(Block *function, const Element &element, const Expr &score) const {
  Exprs arguments = element.arguments;
  if (!function->getOps<attn::FetchOp>().empty())
    arguments[attn::kKey] = clampPosition(arguments[attn::kKey]);
  arguments.push_back(score);
  bool audits = function != program.mask && function != program.score;
  Inliner result(b, audits ? *audit : program, function, element.site, arguments);
  for (auto [value, term] : llvm::zip(hoisted, element.rowTerms))
    result.assume(value, term);
  return result;
}

/// Whole vectors where every row lies inside the tensor and is aligned, single elements otherwise.
Expr Logits::loadRows(const Tile &tile, attn::FetchOp fetch) const {
  const Rows &rows = tile.rows;
  Type stored = declarationOf(fetch).getType();
  int64_t bytes = stored.getIntOrFloatBitWidth() / 8, columns = tile.columns;
  Expr firstKey = rows.site.sequence.kv.offset + tile.firstKey;
  Exprs ends = map({rows.head, rows.query, rows.isReal}, [&](ArrayRef<Expr> v) {
    Expr usable = b.boolean(true);
    Exprs addresses;
    for (int64_t column : {int64_t{0}, columns - 1}) {
      Inliner end(b, program, program.score, rows.site,
                  {rows.site.sequence.index, v[0], v[1], clampPosition(firstKey + column)});
      usable = usable & end.value(fetch.getInside());
      addresses.push_back(end.address(fetch, end.values(fetch.getIndices())));
    }
    auto last = static_cast<int64_t>(fetch.getIndices().size() - 1);
    Host stride = b.host.parameter(program.parameterIndex(fetch.getTensor())).stride(last);
    usable = usable & equal(b.arg64(stride), bytes) &
             equal(addresses[1] - addresses[0], (columns - 1) * bytes) &
             equal(addresses[0] & (2 * bytes - 1), 0);
    return Exprs{addresses[0], v[2] & ~usable};
  });

  Expr loaded = b.splat(Expr(0).materialized(b, stored), rows.query.tileType().getRows(), columns);
  b.when(
      b.any(ends[1]), {&loaded},
      [&] {
        loaded = onElements(tile, {}, [&](const Element &element) {
                   Inliner score = inliner(program.score, element);
                   Expr inside = score.value(fetch.getInside());
                   return Exprs{score.loadStored(fetch, inside, score.values(fetch.getIndices()))};
                 }).front();
      },
      [&] { loaded = {b, tile::LoadRowsOp::create(b, loaded.type(), ends[0], rows.isReal)}; });
  return loaded;
}

Site Logits::withTables(Site site, const Tile &tile) const {
  site.fetch = [this, slot = tile.slot](attn::FetchOp fetch, ArrayRef<Expr> operands) {
    return tables.read(slot, fetch, operands);
  };
  return site;
}

void Logits::prepare(Tile &tile) const {
  for (attn::FetchOp fetch : program.scoreLoads(attn::Access::Rows))
    tile.loadedRows = loadRows(tile, fetch);
  if (!program.hasShortMask())
    findVisibleBits(tile);

  const Rows &rows = tile.rows;
  Expr firstKey = rows.site.sequence.kv.offset + tile.firstKey;
  if (program.scoreBounds)
    tile.isFlat =
        Inliner(b, program, program.scoreBounds, rows.site,
                {rows.site.sequence.index, rows.head, rows.firstQuery, clampPosition(firstKey),
                 rows.lastQuery, clampPosition(firstKey + (tile.columns - 1))})
            .results()[0];
  if (attn::FetchOp fetch = program.diagonalLoad())
    b.when(fetch.getSaturates() ? ~tile.isFlat : b.boolean(true), {}, [&] {
      diagonals.fill(rows.team, withTables(rows.site, tile), rows.firstQuery, firstKey);
    });
}

Expr Logits::applyScore(const Tile &tile, const Expr &products, bool flat) const {
  const Rows &rows = tile.rows;
  SmallVector<Value> saturated;
  Exprs atCorner;
  if (flat) {
    for (attn::FetchOp fetch : program.score->getOps<attn::FetchOp>())
      if (fetch.getSaturates())
        saturated.push_back(fetch);
    const Sequence &sequence = rows.site.sequence;
    atCorner = Inliner(b, program, program.score, withTables(rows.site, tile),
                       {sequence.index, rows.head, rows.firstQuery,
                        clampPosition(sequence.kv.offset + tile.firstKey)})
                   .values(saturated);
  }

  auto function = cast<attn::ScoreOp>(program.score->getParentOp());
  Expr scale = scaleOf(b) * function.getInputFactor().convertToDouble();
  Exprs extras = {products};
  if (!tile.loadedRows.isNull())
    extras.push_back(tile.loadedRows);
  return onElements(tile, extras,
                    [&](Element element) {
                      element.site = withTables(element.site, tile);
                      Expr s(b, arith::MulFOp::create(b, element.extras[0], scale,
                                                      arith::FastMathFlags::contract));
                      Inliner score = inliner(program.score, element, s);
                      if (attn::FetchOp fetch = program.diagonalLoad();
                          fetch && !(flat && fetch.getSaturates()))
                        score.assume(
                            fetch, diagonals.read(rows.team,
                                                  element.arguments[attn::kQuery] - rows.firstQuery,
                                                  element.threadColumn, element.site.keyStep));
                      for (auto [value, known] : llvm::zip(saturated, atCorner))
                        score.assume(value, known);
                      for (attn::FetchOp fetch : program.scoreLoads(attn::Access::Rows))
                        score.assume(fetch, element.extras[1].f32());
                      return score.results();
                    })
      .front();
}

Expr Logits::score(const Tile &tile, const Expr &products) const {
  if (audit && hasChecks(audit->score)) {
    onElements(tile, products, [&](const Element &element) {
      Expr real = element.isRealRow & element.isRealKey;
      if (audit->mask)
        real = real & inliner(audit->mask, element).results()[0];
      inliner(audit->score, element, element.extras[0] * scaleOf(b)).audit(real);
      return Exprs();
    });
  }
  if (!program.score)
    return products;
  if (tile.isFlat.isNull())
    return applyScore(tile, products, false);
  Expr logits = products;
  b.when(
      tile.isFlat, {&logits}, [&] { logits = applyScore(tile, products, true); },
      [&] { logits = applyScore(tile, products, false); });
  return logits;
}

/// A long mask takes a few columns at a time, which bounds its registers and its code.
void Logits::findVisibleBits(Tile &tile) const {
  Exprs &words = tile.visibleBits;
  words.assign(llvm::divideCeilSigned(tile.columns, kColumnsPerWord),
               b.splat(b.i32(0), tile.rows.query.tileType().getRows(), 4));
  b.when(unequal(tile.flags & int{kPartial}, 0), llvm::to_vector(llvm::make_pointer_range(words)),
         [&] {
           Tile part = tile;
           part.rows = tile.rowsAgain();
           for (auto [index, word] : llvm::enumerate(words)) {
             int64_t first = static_cast<int64_t>(index) * kColumnsPerWord;
             int64_t count = std::min(tile.columns - first, kColumnsPerWord);
             part.columns = std::gcd<int64_t>(count, 32);
             auto addPart = [&](const Expr &column) {
               part.firstKey = tile.firstKey + first + column;
               Exprs bits = onElements(part, {}, [&](const Element &element) {
                 return Exprs{select(inliner(program.mask, element).results()[0],
                                     bitOf(element.site.keyStep), 0)};
               });
               word = word | (b.reduceRows(tile::Combiner::Or, bits[0], 4) << (column / 4));
             };
             b.forRange(0, count, {&word}, addPart, part.columns);
           }
         });
}

Expr Logits::hideEdge(const Tile &tile, const Expr &logits) const {
  return onElements(tile, logits,
                    [&](const Element &element) {
                      Expr logit = element.extras[0];
                      if (!program.score)
                        logit = logit * select(hasOddScale(), scaleOf(b), 1);
                      return Exprs{select(element.isRealKey, logit, -HUGE_VAL)};
                    })
      .front();
}

Expr Logits::hideMasked(const Tile &tile, const Expr &logits) const {
  Exprs extras = {logits};
  for (const Expr &word : tile.visibleBits)
    extras.emplace_back(b, tile::SpreadOp::create(b, logits.tileType().with(word.element()), word));
  return onElements(tile, extras,
                    [&](const Element &element) {
                      Expr step = element.site.keyStep, visible;
                      if (tile.visibleBits.empty()) {
                        visible = inliner(program.mask, element).results()[0];
                      } else {
                        Expr word = select(step < kColumnsPerWord, element.extras[1],
                                           element.extras.back());
                        visible = unequal(word & bitOf(step % kColumnsPerWord), 0);
                      }
                      return Exprs{select(visible, element.extras[0], -HUGE_VAL)};
                    })
      .front();
}

Expr Logits::apply(const Tile &tile, const Expr &products) const {
  Expr logits = score(tile, products);
  b.when(unequal(tile.flags, 0), {&logits}, [&] {
    Tile rare = tile;
    rare.rows = tile.rowsAgain();
    b.when(tile.flags >= int{kEdge}, {&logits}, [&] { logits = hideEdge(rare, logits); });
    if (program.mask)
      b.when(unequal(tile.flags & int{kPartial}, 0), {&logits},
             [&] { logits = hideMasked(rare, logits); });
  });
  return logits;
}

Expr Logits::sink(KernelBuilder &b, const Program &program, const Program *audit, const Site &site,
                  const Expr &head, const Expr &isReal) {
  if (!program.sink)
    return {};
  if (audit && hasChecks(audit->sink)) {
    map({head, isReal}, [&](ArrayRef<Expr> v) {
      Inliner(b, *audit, audit->sink, site, {site.sequence.index, v[0]}).audit(v[1]);
      return Exprs();
    });
  }
  return map({head},
             [&](ArrayRef<Expr> v) {
               return Inliner(b, program, program.sink, site, {site.sequence.index, v[0]})
                   .results();
             })
      .front();
}

} // namespace attnc
