// An expanded program, and the inlining of its functions into kernels.
#ifndef ATTNC_LOWERING_SCHEDULE_PROGRAM_PROGRAM_H
#define ATTNC_LOWERING_SCHEDULE_PROGRAM_PROGRAM_H

#include "dialect/attn/Dependence.h"
#include "lowering/schedule/program/Sequence.h"

namespace attnc {

struct Program {
  Program(ModuleOp module, const Target &target);

  ModuleOp module;
  /// What it is being compiled for.
  Target target;
  attn::ProblemOp problem;
  /// Null where the program has none.
  Block *mask, *score, *sink, *maskBounds, *scoreBounds, *faults;
  /// In an order of tokens, perhaps: the mask's bounds on the caller's positions.
  Block *positionBounds = nullptr;
  /// The scalars and tensors that the caller binds, in the bundle's order.
  SmallVector<Operation *> parameters;
  /// Whether the pass goes by TileLists, and whether a tile's keys are then not consecutive.
  bool listsKeys = false, gathersKeys = false;
  /// Whether its kernels read Q's last columns from Role::QTail.
  bool readsQueryTail = false;

  attn::Weighing weighing() const {
    return score ? cast<attn::ScoreOp>(score->getParentOp()).getWeighing()
                 : attn::Weighing::Softmax;
  }
  /// Whether a pair's weight is the softmax of its logit, and nothing more.
  bool isSoftmax() const { return weighing() == attn::Weighing::Softmax; }
  bool isUnnormalized() const { return weighing() == attn::Weighing::Unnormalized; }
  bool hasTwoResults() const { return attn::hasTwoResults(weighing()); }
  bool sinkReadsQuery() const { return sink && sink->getNumArguments() > attn::kQuery; }
  bool givesMaxScores() const { return attn::ProblemOp(problem).getMaxScores(); }

  Block *summary(attn::Axis axis) const;
  int64_t parameterIndex(StringRef name) const;
  /// The score's loads with this access.
  SmallVector<attn::FetchOp> scoreLoads(attn::Access access) const;
  /// The score's first load that is the same along each diagonal, or null.
  attn::FetchOp diagonalLoad() const;
  bool maskReads(attn::Argument argument) const {
    return mask && !mask->getArgument(argument).use_empty();
  }
  bool maskReadsTensors() const { return mask && attn::readsTensor(mask->getParentOp()); }
  bool isPacked() const { return attn::ProblemOp(problem).getPacked(); }
  bool isPaged() const { return attn::ProblemOp(problem).getPaged(); }
  bool hasRaggedOrder() const {
    return (isPacked() || isPaged()) && module->hasAttr(attn::kOrderedAttr);
  }
  Storage storage() const { return {isPacked(), isPaged()}; }
  bool decodes() const { return attn::ProblemOp(problem).getDecode(); }
  bool hasDropout() const { return attn::ProblemOp(problem).getDropout(); }
  Type dtype() const { return attn::ProblemOp(problem).getDtype(); }
  int64_t elementBytes() const { return dtype().getIntOrFloatBitWidth() / 8; }
  /// Whether Q and K are multiplied in INT8, and whether P and V are in E4M3 too.
  bool isQuantised() const { return attn::ProblemOp(problem).getInt8(); }
  bool isFp8() const { return attn::ProblemOp(problem).getFp8(); }
  /// Whether Q x K is in INT8. With fp8, a Q and K that are given in E4M3 stay so.
  bool multipliesIntegers() const {
    return isQuantised() && !(isFp8() && isE4m3(Role::Q) && isE4m3(Role::K));
  }
  /// What every schedule needs for it.
  Instructions needs() const { return isFp8() ? Instructions::E4m3 : Instructions::None; }
  /// Whether the caller gives it in E4M3.
  bool isE4m3(Role matrix) const {
    return matrix == Role::Q ? attn::ProblemOp(problem).getE4m3Q()
                             : attn::ProblemOp(problem).getE4m3Kv();
  }
  /// Whether the caller gives Q, K or V in 8 bits, and in which type.
  bool is8Bit(Role matrix) const {
    return isE4m3(matrix) || (matrix != Role::Q && attn::ProblemOp(problem).getE5m2Kv());
  }
  Type storedType(Role matrix) const {
    return isE4m3(matrix)   ? Float8E4M3FNType::get(dtype().getContext())
           : is8Bit(matrix) ? Float8E5M2Type::get(dtype().getContext())
                            : dtype();
  }
  /// Whether each row of K and V has its own scale, which applies as the row is widened.
  bool hasTokenScales() const { return attn::ProblemOp(problem).getTokenScales(); }
  /// Whether K and V are ScaledRows.
  bool hasScaledRows() const { return attn::ProblemOp(problem).getScaledRows(); }
  /// Whether a head's rows share a scale, which applies to their products.
  bool hasHeadScale(Role matrix) const {
    return is8Bit(matrix) && (matrix == Role::Q || !(hasTokenScales() || hasScaledRows()));
  }
  /// As the tensor cores take it.
  Type elementOf(Role matrix) const {
    if (matrix != Role::V && multipliesIntegers())
      return IntegerType::get(dtype().getContext(), 8);
    return isFp8() ? Float8E4M3FNType::get(dtype().getContext()) : dtype();
  }
  /// Whether K or V goes from 8 bits to the dtype on its way to shared memory.
  bool widens(Role matrix) const {
    return matrix != Role::Q && is8Bit(matrix) && elementOf(matrix) == dtype();
  }
  /// For `tile.gather_rows`; null unless the matrix is widened.
  TypeAttr widenedFormat(Role matrix) const {
    return widens(matrix) ? TypeAttr::get(storedType(matrix)) : nullptr;
  }
  /// Whether attention reads a quantised copy of K or V.
  bool isCopied(Role matrix) const { return matrix == Role::V ? isFp8() : isQuantised(); }
  bool gathers(Role matrix) const {
    return (isPaged() && !isCopied(matrix)) || widens(matrix) || gathersKeys;
  }
  /// If K is gathered, V is too.
  bool gathers() const { return gathers(Role::V); }
  int64_t headDim() const { return static_cast<int64_t>(attn::ProblemOp(problem).getHeadDim()); }
  int64_t vHeadDim() const { return static_cast<int64_t>(attn::ProblemOp(problem).getVHeadDim()); }
  /// The slope of a differentiated score by `s`, if that is the same everywhere.
  std::optional<double> constantSlope() const;
  bool hasBlockLists() const { return attn::ProblemOp(problem).getListBlock().has_value(); }
};

inline ValueRange resultsOf(Block *function) { return function->getTerminator()->getOperands(); }

/// A differentiated function's reads of learned parameters. `function` may be null.
SmallVector<Operation *> learnedReadsOf(Block *function);
/// Whether a function reads an element of the caller's memory for each pair. It may be null.
bool readsPairs(Block *function);

struct Site;

/// The table that a kernel makes of the caller's block lists: one byte for each block.
struct BlockTable {
  Host address, sequences, heads, rows, columns;
  /// Where there are TileLists instead, this finds an entry in them.
  std::function<Expr(KernelBuilder &, const Site &, const Expr &query, const Expr &block,
                     const Expr &isReal)>
      search;

  Host rowBytes() const { return roundUp(columns, 4); }
  Host bytes() const { return sequences * heads * rows * rowBytes(); }
};

/// The keys of an item of TileLists. A slot is given as a scalar within a tile, and a step from it.
struct ListedKeys {
  Expr slots;
  std::function<Expr(const Expr &first, const Expr &step)> keyAt;
  /// The slot's entry in the BlockTable, in a partial tile.
  std::function<Expr(const Expr &head, const Expr &query, const Expr &first, const Expr &step)>
      classAt;
  /// In a pass over keys, the slots are rows of Q instead. `keyAt` gives their queries, and this
  /// their heads.
  std::function<Expr(const Expr &first, const Expr &step)> headAt;
};

/// Where a function is being evaluated.
struct Site {
  Sequence sequence;
  /// A tile's first query head. Functions that need it uniform are never given several.
  Expr head;
  const BlockTable *blockTable = nullptr;
  /// What the rows of tiles count.
  attn::Axis rowAxis = attn::Axis::Q;
  /// Offered each fetch with its inlined operands first. Gives null to leave it alone.
  std::function<Expr(attn::FetchOp, ArrayRef<Expr> operands)> fetch;
  /// For `attn.distance`: a position's part that a thread's columns share, and the rest.
  Expr columnOrigin, columnStep;
  /// With these, the columns of tiles count slots.
  std::optional<ListedKeys> listed;
  /// Whether all its rows and columns are known to lie in the grids of a ragged order.
  bool isInGrids = false;

  const Extent &rows() const { return sequence.along(rowAxis); }
  const Extent &columns() const { return sequence.along(across(rowAxis)); }
  /// As (q, kv).
  Exprs ordered(const Expr &row, const Expr &column) const {
    return rowAxis == attn::Axis::Q ? Exprs{row, column} : Exprs{column, row};
  }
  /// A function's arguments for a pair of positions.
  Exprs pair(const Expr &ofHead, const Expr &row, const Expr &column) const {
    Exprs positions = ordered(row, column);
    return {sequence.index, ofHead, positions[0], positions[1]};
  }
};

/// Copies the ops behind some of a function's values to the builder's position.
class Inliner {
public:
  /// `arguments` are scalars: for tiles, use this inside a `map`. Null ones must not be needed.
  Inliner(KernelBuilder &b, const Program &program, Block *function, Site site,
          ArrayRef<Expr> arguments);

  void assume(Value value, const Expr &known) { mapping.map(value, Value(known)); }
  Exprs values(ValueRange roots);
  Expr value(Value root) { return values(root).front(); }
  Exprs results() { return values(resultsOf(function)); }
  /// A mask's only result, or a logit without its slopes.
  Expr result(size_t index = 0) { return value(resultsOf(function)[index]); }
  /// A score's gate or its weight, where its weighing is not the softmax.
  Expr lastResult() { return value(attn::primalResultsOf(*function).back()); }
  /// For such a score's slopes: the gradients of its first and its last result.
  void assumeCotangents(ArrayRef<Expr> both) {
    for (auto [argument, value] :
         llvm::zip(function->getArguments().drop_front(attn::kOfFirstResult), both))
      assume(argument, value);
  }

  Expr address(attn::FetchOp fetch, ArrayRef<Expr> indices);
  /// Reads the element as the tensor stores it.
  Expr loadStored(attn::FetchOp fetch, const Expr &inside, ArrayRef<Expr> indices);
  Expr load(attn::FetchOp fetch, const Expr &inside, ArrayRef<Expr> indices);

private:
  KernelBuilder &b;
  const Program &program;
  Block *function;
  Site site;
  IRMapping mapping;

  HostOperand operand(StringRef name) { return b.host.parameter(program.parameterIndex(name)); }
  Expr builtin(attn::Builtin which);
  Expr scalar(attn::ReadOp read);
  Expr size(attn::SizeOp size);
  Expr translate(Operation *op);
  Exprs valuesIn(Block &block, ValueRange roots);
  void copyLoop(scf::ForOp loop);
};

/// A learned read in a loop has a term for each step. This runs `body` for each, with a copy of
/// `function` that knows the step, and tells it how many there are. Other reads have one.
void forEachStep(KernelBuilder &b, Inliner &function, Operation *read,
                 function_ref<void(Inliner &atStep, double steps)> body,
                 KernelBuilder::Carried carried = {});

/// Keeps a padding lane's position in the range that functions were optimised for.
inline Expr clampPosition(const Expr &position) { return min(position, attn::kPositionLimit - 1); }

} // namespace attnc

#endif
