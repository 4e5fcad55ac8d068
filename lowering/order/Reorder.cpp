// A position is a sum of coordinates, and the program's divisions give way to those. Intervals are
// then as sharp on a brick as they were on a run of positions, and no pair takes a division.
#include "dialect/attn/Dependence.h"
#include "lowering/order/Bricks.h"
#include "lowering/order/Digits.h"
#include "lowering/order/Order.h"
#include "lowering/passes/Passes.h"

namespace attnc {
namespace {

/// Whether any of the divisions can affect the function's results, if a position is one of those
/// tokens. As a rule they cannot for text, which a mask tells apart first.
bool matterFor(Block &function, const Digits &digits, ArrayRef<Digits::Division> divisions,
               int position, const TokenRange &tokens) {
  using attn::Dependence;
  Dependence dependence(function);
  DenseSet<Value> affected;
  for (const Digits::Division &division : divisions) {
    if (!division.reads(position))
      continue;
    if (division.op->getBlock() != &function)
      return true;
    affected.insert(division.op->getResult(0));
  }
  // The sums know only the grid's tokens, so they are trusted only for plain arithmetic.
  DenseSet<Value> isPlain(llvm::from_range, function.getArguments());
  DenseMap<Value, bool> known;
  auto valueOf = [&](Value x) {
    return known.contains(x) ? std::optional(known.at(x)) : std::nullopt;
  };
  unsigned other = (Dependence::OnQuery | Dependence::OnKey) ^ (1U << position);
  for (Operation &op : function.without_terminator()) {
    SmallVector<Value> inputs = attn::inputsOf(&op);
    bool hasPlainInputs = llvm::all_of(inputs, [&](Value x) { return isPlain.contains(x); });
    if (hasPlainInputs && isa<arith::ConstantOp, attn::ReadOp, arith::ExtSIOp, arith::AddIOp,
                              arith::SubIOp, arith::MulIOp>(op))
      isPlain.insert(op.getResult(0));

    std::optional<bool> result;
    if (isa<arith::CmpIOp>(op) && hasPlainInputs && !dependence.any(op.getResult(0), other)) {
      result = digits.decide(op.getResult(0), tokens);
    } else if (isa<arith::SelectOp>(op) && valueOf(inputs[0])) {
      inputs = {inputs[known.at(inputs[0]) ? 1 : 2]};
      result = valueOf(inputs[0]);
    } else if (isa<arith::ConstantOp>(op) && op.getResult(0).getType().isInteger(1)) {
      result = !matchPattern(op.getResult(0), m_Zero());
    } else if (isa<arith::AndIOp, arith::OrIOp, arith::XOrIOp>(op)) {
      std::optional<bool> x = valueOf(inputs[0]), y = valueOf(inputs[1]);
      bool decisive = isa<arith::OrIOp>(op);
      if (isa<arith::XOrIOp>(op))
        result = x && y ? std::optional(*x != *y) : std::nullopt;
      else if (x == decisive || y == decisive)
        result = decisive;
      else if (x && y)
        result = !decisive;
    }
    if (result)
      known[op.getResult(0)] = *result;
    else if (llvm::any_of(inputs, [&](Value x) { return affected.contains(x); }))
      affected.insert_range(op.getResults());
  }
  return llvm::any_of(function.getTerminator()->getOperands(),
                      [&](Value x) { return affected.contains(x); });
}

class Reorderer {
public:
  Reorderer(Block &function, const TokenOrder &order)
      : function(function), order(order),
        isRagged(attnc::isRagged(function.getParentOp()->getParentOfType<ModuleOp>())),
        parameters(parametersIn(function.getParentOp()->getParentOfType<ModuleOp>())),
        b(ImplicitLocOpBuilder::atBlockBegin(function.getParentOp()->getLoc(), &function)) {}

  void run() {
    Digits digits(function, order);
    auto divisions = llvm::filter_to_vector(digits.divisions, [](const Digits::Division &x) {
      return x.isExact || (x.isSound && !x.multiples.empty());
    });
    for (int position : {attn::kQuery, attn::kKey}) {
      auto matters = [&](const TokenRange &tokens) {
        return matterFor(function, digits, divisions, position, tokens);
      };
      // In a ragged call, any token may lie outside the grid.
      sideOf(position).keepsDivisions =
          isRagged || (order.start.factor != 0 && matters(TokenRange::before())) ||
          (order.hasRest && order.axes[0].size.factor != kUnreachedLimit &&
           matters(TokenRange::after(order)));
    }
    for (attn::Argument position : {attn::kQuery, attn::kKey}) {
      Value row = function.getArgument(position);
      SetVector<Operation *> users(row.user_begin(), row.user_end());
      b.setInsertionPointToStart(&function);
      locate(position);
      for (Operation *user : users)
        useToken(user, row, placeOf(position).token);
    }
    for (const Digits::Division &division : divisions)
      simplify(division);
    hidePadding();
  }

private:
  Block &function;
  const TokenOrder &order;
  bool isRagged;
  SmallVector<Operation *> parameters;
  ImplicitLocOpBuilder b;
  struct Side {
    Bricks::Place place;
    Expr isInGrid;
    /// Whether tokens outside the grid need the divisions as they were written.
    bool keepsDivisions = false;
  };
  std::array<Side, 2> sides;

  Side &sideOf(int position) { return sides[position - attn::kQuery]; }
  Bricks::Place &placeOf(int position) { return sideOf(position).place; }

  Expr valueOf(const Count &count, Type type) {
    Expr value = Expr(count.factor).materialized(b, type);
    for (int32_t index : count.scalars) {
      StringRef name = SymbolTable::getSymbolName(parameters[index]);
      value = value * Expr(b, attn::ReadOp::create(b, b.getI32Type(), name, nullptr)).to(type);
    }
    return value;
  }

  Expr valueOf(const Digits::Sum &sum) {
    Expr total = Expr(0).materialized(b, b.getI64Type());
    for (const auto &[position, axis, times] : sum) {
      Expr factor = valueOf(times, b.getI64Type());
      total = total + (position == Digits::Term::kConstant
                           ? factor
                           : placeOf(position).coordinates[axis] * factor);
    }
    return total;
  }

  void locate(attn::Argument position) {
    Type i32 = b.getI32Type();
    Exprs sizes;
    for (const TokenOrder::Axis &axis : order.axes)
      sizes.push_back(valueOf(axis.size, i32));
    using enum attn::Builtin;
    auto builtin = [&](attn::Builtin ofQueries, attn::Builtin ofKeys) {
      return Expr(b, attn::BuiltinOp::create(b, position == attn::kQuery ? ofQueries : ofKeys));
    };
    Expr start =
        isRagged || order.start.factor != 0 ? builtin(QBefore, KvBefore) : sizes[0].like(0);
    sizes[0] = builtin(QFrames, KvFrames);

    auto bits = [&](int first, int count) {
      return Expr(b, attn::BitsOp::create(b, function.getArgument(position), first, count));
    };
    Bricks bricks(order, start, sizes,
                  {builtin(QOffset, KvOffset), builtin(QFirstFrame, KvFirstFrame),
                   isRagged && position == attn::kQuery});
    Bricks::Corner corner =
        bricks.cornerOf(bits(TokenOrder::kBrickBits, 30 - TokenOrder::kBrickBits));
    if (isRagged) {
      Expr isKnown = unequal(builtin(InGrids, InGrids), 0);
      corner.isInGrid = corner.isInGrid | isKnown;
      corner.isBefore = corner.isBefore & ~isKnown;
    }
    sideOf(position).isInGrid = corner.isInGrid;
    placeOf(position) =
        bricks.placeOf(corner, [&](int first, int count) { return bits(first, count).i64(); });
  }

  void useToken(Operation *user, Value row, const Expr &token) {
    b.setInsertionPoint(user);
    if (isa<arith::ExtSIOp>(user) && user->getResult(0).getType().isInteger(64)) {
      user->getResult(0).replaceAllUsesWith(token);
    } else if (isa<arith::CmpIOp>(user)) {
      // Intervals do not pass through a truncation.
      for (OpOperand &operand : user->getOpOperands())
        operand.set(operand.get() == row ? token : Expr(b, operand.get()).i64());
    } else {
      user->replaceUsesOfWith(row, token.i32());
    }
  }

  void simplify(const Digits::Division &division) {
    b.setInsertionPoint(division.op);
    Expr result = valueOf(division.givesRemainder ? division.rest : division.multiples);
    if (!division.isExact) {
      Expr divisor = valueOf(division.divisor, b.getI64Type());
      result = division.givesRemainder
                   ? emit<attn::ModOp>(result, divisor)
                   : result + emit<attn::FloorDivOp>(valueOf(division.rest), divisor);
    }
    Expr asWritten;
    for (int position : {attn::kQuery, attn::kKey}) {
      if (!sideOf(position).keepsDivisions || !division.reads(position))
        continue;
      if (asWritten.isNull())
        asWritten = {b, b.clone(*division.op)->getResult(0)};
      result = select(sideOf(position).isInGrid, result, asWritten);
    }
    division.op->getResult(0).replaceAllUsesWith(result);
  }

  void hidePadding() {
    if (!isa<attn::MaskOp, attn::FaultsOp>(function.getParentOp()))
      return;
    b.setInsertionPoint(function.getTerminator());
    Expr areReal = sides[0].place.isReal & sides[1].place.isReal;
    for (OpOperand &operand : function.getTerminator()->getOpOperands()) {
      Expr result(b, operand.get());
      operand.set(result.type().isInteger(1) ? result & areReal : select(areReal, result, 0));
    }
  }
};

} // namespace

void reorder(ModuleOp program, const TokenOrder &order) {
  for (Block *function : functionsOf(program))
    if (function->getNumArguments() > attn::kKey)
      Reorderer(*function, order).run();
  program->setAttr(attn::kOrderedAttr, UnitAttr::get(program.getContext()));
}

} // namespace attnc
