#include "lowering/schedule/work/Plan.h"

namespace attnc {

static constexpr std::array kLists = {Role::PartialCounts, Role::PartialIndices, Role::FullCounts,
                                      Role::FullIndices};

/// 1 if any of these operands has several entries along the dimension.
static Host varies(Formulas &host, ArrayRef<Role> roles, int64_t dimension) {
  Host largest = 0;
  for (Role role : roles)
    largest = max(largest, host[role].size(dimension));
  return 1 < largest;
}

static Tiling tilingOf(const Program &program, attn::Axis axis, const Tiles &tiles) {
  return {axis, axis == attn::Axis::Q ? tiles.blockM : tiles.blockN, program.storage()};
}

/// 1 if the score reads a tensor of pairs that sequences share, that heads do not, and that would
/// leave L2 before the next sequence comes.
static std::optional<Host> sharesLargeBias(const Program &program, Formulas &host) {
  using attn::Dependence;
  constexpr int64_t kFewestBytes = 16 << 20;
  if (!program.score || program.isPacked())
    return std::nullopt;
  Dependence dependence(*program.score);
  for (attn::FetchOp fetch : program.scoreLoads(attn::Access::Rows)) {
    if (!dependence.all(fetch, Dependence::OnHead | Dependence::OnQuery | Dependence::OnKey))
      continue;
    HostOperand tensor = host.parameter(program.parameterIndex(fetch.getTensor()));
    Host bytes = declarationOf(fetch).getType().getIntOrFloatBitWidth() / 8, suits = 1;
    for (auto [dimension, index] : llvm::enumerate(fetch.getIndices())) {
      auto at = static_cast<int64_t>(dimension);
      Host size = select(0 < tensor.stride(at), tensor.size(at), 1);
      bytes = min(bytes, kFewestBytes) * min(size, kFewestBytes);
      if (dependence.any(index, Dependence::OnBatch))
        suits = suits * (size < 2);
      else if (dependence.any(index, Dependence::OnHead))
        suits = suits * (1 < size);
    }
    return suits * (kFewestBytes - 1 < bytes);
  }
  return std::nullopt;
}

Plan::Plan(const Program &program, attn::Axis rowAxis, const Tiles &tiles, Formulas &host)
    : isNeeded(program.mask || program.isPacked()), outer(tilingOf(program, rowAxis, tiles)),
      inner(tilingOf(program, across(rowAxis), tiles)), rows(outer.slots(host)),
      goesByHeads(sharesLargeBias(program, host)) {}

Plan::Plan(const Program &program, attn::Axis rowAxis, const Tiles &tiles, bool takesBits,
           Formulas &host, Regions &memory)
    : Plan(program, rowAxis, tiles, host) {
  if (!isNeeded)
    return;
  Host batch = host[Quantity::Batch], heads = host[Quantity::Heads];
  Host bySequence =
      program.maskReads(attn::kBatch) || program.isPaged() ? 1 : varies(host, kPositions, 0);
  Host byHead = program.maskReads(attn::kHead) ? 1 : 0;
  if (program.hasBlockLists()) {
    ArrayRef<int64_t> block = attn::ProblemOp(program.problem).getListBlockAttr();
    Host arePacked = max(host[Role::PartialIndices].number(), host[Role::FullIndices].number());
    blockTable = {0, select(max(varies(host, kLists, 0), arePacked), max(batch, 1), 1),
                  select(varies(host, kLists, 1), heads, 1),
                  ceilDiv(host[Quantity::QLen], block[0]),
                  ceilDiv(host[Quantity::KvLen], block[1])};
    bySequence = max(bySequence, 1 < blockTable.sequences);
    byHead = max(byHead, 1 < blockTable.heads);
  }
  headTables = select(byHead, heads, 1);
  batchTables = program.isPacked() ? 1 : select(bySequence, batch, 1);

  rowWords = max(ceilDiv(host[lengthAlong(inner.axis)], inner.block * kTilesPerWord), 1);

  // The table of block lists is larger than the classes anyway.
  if (program.hasBlockLists()) {
    classes = memory.reserve(tables() * rows * rowWords * 4);
  } else {
    runs.emplace(program, *this, host, memory);
    classes = runs->address;
    rowWords = runs->rowWords;
  }
  order = memory.reserve(tables() * rows * (int64_t{4} * kOrderFields));
  reserveSummaries(program, host, memory);
  if (program.hasBlockLists())
    blockTable.address = memory.reserve(blockTable.bytes());
  if (program.isPaged() && program.mask)
    seenKeys = memory.reserve(headTables * batch * keyTiles(host) * (4 * seenWordsPerTile()));
  if (runs && program.mask && (seenKeys || rowAxis == attn::Axis::Kv))
    spans.emplace(*this, host, memory);
  if (PartialBits::areWorthwhile(program))
    allBits.emplace(*this, host, memory);
  if (takesBits)
    bits = allBits;
  // Bits and splits both count a row's tiles from its first.
  descends =
      rowAxis == attn::Axis::Q && program.mask && program.score && !bits && !program.decodes();
}

void Plan::reserveSummaries(const Program &program, Formulas &host, Regions &memory) {
  for (attn::Axis axis : {attn::Axis::Q, attn::Axis::Kv})
    if (Block *summary = program.summary(axis))
      summaries[static_cast<size_t>(axis)] = memory.reserve(tables() * along(axis).slots(host) *
                                                            (16 * std::ssize(resultsOf(summary))));
  if (Block *summary = program.summary(inner.axis))
    for (auto [size, address] : llvm::enumerate(rangeSummaries))
      address = memory.reserve(hasLongRows(host) * tables() * ofRanges(size).inner.slots(host) *
                               (16 * std::ssize(resultsOf(summary))));
}

Plan Plan::ofRanges(size_t size) const {
  Plan wide = *this;
  wide.inner.block *= kRangeTiles[size];
  wide.summaries[static_cast<size_t>(inner.axis)] = rangeSummaries[size];
  return wide;
}

void Plan::byForm(KernelBuilder &b, KernelBuilder::Carried carried,
                  function_ref<void(const TileRuns &)> ofRuns, function_ref<void()> ofWords) const {
  if (runs)
    b.when(~runs->used(b), carried, ofWords, [&] { ofRuns(*runs); });
  else if (ofWords)
    ofWords();
}

Expr Plan::tableOf(KernelBuilder &b, const Expr &sequence, const Expr &head) const {
  return min(head, b.arg32(headTables - 1)) * b.arg32(batchTables) +
         min(sequence, b.arg32(batchTables - 1));
}

Expr Plan::firstRowOf(KernelBuilder &b, const Sequence &sequence, const Expr &head) const {
  return tableOf(b, sequence.index, head) * b.arg32(rows) + outer.firstSlot(b, sequence);
}

// A plan has at most 1 GiB, so offsets fit 32 bits.
Expr Plan::classWord(KernelBuilder &b, const Expr &row, const Expr &word) const {
  return b.arg64(classes) + ((row * b.arg32(rowWords) + word) * 4).i64();
}

Expr Plan::orderField(KernelBuilder &b, const Expr &row, OrderField field) const {
  return b.arg64(order) + (row * (4 * kOrderFields)).i64() + 4 * field;
}

Expr Plan::classOf(KernelBuilder &b, const Expr &row, const Expr &tile, const Expr &isReal) const {
  auto ofWords = [&] {
    Expr word = b.load(classWord(b, row, tile / kTilesPerWord), isReal, b.i32(0));
    return Exprs{(word >> (tile % kTilesPerWord * 2)) & 3};
  };
  if (!runs)
    return ofWords()[0];
  return b.choose(~runs->used(b), ofWords,
                  [&] { return Exprs{runs->classOf(b, row, tile, isReal)}; })[0];
}

Expr Plan::nextRowNear(KernelBuilder &b, const Sequence &sequence, const Expr &head, Expr row,
                       const Expr &firstTile, const Expr &lastTile) const {
  if (!spans)
    return row;
  byForm(b, {&row}, [&](const TileRuns &) {
    Expr first = outer.firstSlot(b, sequence);
    Expr end = min(first + ceilDiv(sequence.along(outer.axis).length, outer.block), b.arg32(rows));
    row =
        spans->nextRow(b, tableOf(b, sequence.index, head), first + row, end, firstTile, lastTile) -
        first;
  });
  return row;
}

Expr Plan::seenWord(KernelBuilder &b, const Expr &sequence, const Expr &head, const Expr &tile,
                    const Expr &word) const {
  Expr list = min(head, b.arg32(headTables - 1)) * b.arg32(b.host[Quantity::Batch]) + sequence;
  Expr index = (list * b.arg32(keyTiles(b.host)) + tile) * seenWordsPerTile() + word;
  return b.arg64(seenKeys.value_or(0)) + (index * 4).i64();
}

/// Hashes the mask's ops in order, with values named by when they were defined.
static uint64_t fingerprintOf(Block *mask, std::string text) {
  llvm::raw_string_ostream out(text);
  DenseMap<Value, size_t> numbers;
  std::function<void(Block &)> describe = [&](Block &block) {
    for (Value argument : block.getArguments())
      numbers.try_emplace(argument, numbers.size());
    for (Operation &op : block) {
      out << op.getName() << op.getAttrDictionary();
      for (Value operand : op.getOperands())
        out << ' ' << numbers.at(operand);
      for (Value result : op.getResults()) {
        out << result.getType();
        numbers.try_emplace(result, numbers.size());
      }
      if (auto loop = dyn_cast<scf::ForOp>(op))
        describe(*loop.getBody());
    }
  };
  if (mask)
    describe(*mask);
  return hashBytes(text) | 1;
}

PlanShape describePlans(const Program &program, ArrayRef<Plan> plans, const Regions &memory,
                        Formulas &host) {
  const Plan &first = plans.front();
  PlanShape shape{memory.bytes.in(host), first.headTables.in(host), first.batchTables.in(host),
                  first.rows.in(host), (first.rowWords * 4).in(host)};
  std::string tilings = program.isPacked() ? "packed" : "";
  tilings += program.isPaged() ? "paged" : "";
  // Bundles of format 1 lay long plans out differently.
  tilings += first.runs ? "runs" : "";
  for (const Plan &plan : plans)
    tilings +=
        (stringifyAxis(plan.outer.axis) + Twine(plan.outer.block) + "x" + Twine(plan.inner.block))
            .str();
  shape.fingerprint = fingerprintOf(program.mask, tilings);

  SmallVector<Host> shapeKeys = {
      host[Quantity::QLen], host[Quantity::KvLen],      host[Quantity::AlignEnd], first.headTables,
      first.batchTables,    first.blockTable.sequences, first.blockTable.heads};
  if (program.isPacked())
    shapeKeys.append({host[Quantity::Batch], host[Role::Q].size(2),
                      program.isPaged() ? 0 : host[Role::K].size(2)});
  for (Role role : kPositions)
    shapeKeys.append({host[role].number(), 0 < host[role].address()});
  shapeKeys.append({host[Role::QWhole].given(), host[Role::KvWhole].given()});

  SmallVector<Host> valueKeys;
  Block none;
  (program.mask ? *program.mask : none).walk([&](Operation *op) {
    if (auto read = dyn_cast<attn::ReadOp>(op)) {
      HostOperand scalar = host.parameter(program.parameterIndex(read.getScalar()));
      valueKeys.append({scalar.number(), 0 < scalar.address()});
    } else if (auto size = dyn_cast<attn::SizeOp>(op); size && !declarationOf(size).getInternal()) {
      valueKeys.push_back(host.parameter(program.parameterIndex(size.getTensor()))
                              .size(static_cast<int64_t>(size.getDimension())));
    } else if (auto builtin = dyn_cast<attn::BuiltinOp>(op)) {
      static constexpr std::array kCounts = {Quantity::Batch, Quantity::Heads, Quantity::KvHeads};
      if (builtin.getWhich() <= attn::Builtin::KvHeads)
        shapeKeys.push_back(host[kCounts[static_cast<size_t>(builtin.getWhich())]]);
    }
  });
  for (const Host &key : shapeKeys)
    shape.shapeKeys.push_back(key.in(host));
  for (const Host &key : valueKeys)
    shape.valueKeys.push_back(key.in(host));
  return shape;
}

} // namespace attnc
