#include "dialect/parser/Grid.h"

namespace attnc::syntax {
namespace {

// The limits of an order of tokens.
constexpr int64_t kMostAxes = 8, kMostThickAxes = 3, kBrickRows = 128;
constexpr int64_t kMostFrameTokens = 1 << 21, kMostTokens = 1 << 26;

/// A constant of the file, and where it is last assigned.
struct Constant {
  std::string_view name;
  const Object &value;
  Position at;

  void check(bool holds, const std::string &rule) const {
    if (!holds)
      throw SourceError(at, quoted(name) + " " + rule);
  }

  int64_t integer(const Object &object, int64_t least, const char *rule) const {
    const Expr *number = object.as<Expr>();
    int64_t found =
        number && number->type().isInteger(64) ? number->asConstantInt().value_or(-1) : -1;
    check(found >= least, rule);
    check(found <= kMostTokens, "exceeds the limit of 2^26 tokens");
    return found;
  }

  SmallVector<int64_t> sizes() const {
    constexpr const char *kRule = "must be a tuple of positive constant integers";
    check(value.as<Tuple>(), kRule);
    return llvm::map_to_vector(*value.as<Tuple>()->items,
                               [&](const Object &item) { return integer(item, 1, kRule); });
  }
};

bool assigns(const Expression &target, std::string_view name) {
  return target.isName() ? target.token.text == name
                         : llvm::any_of(target.operands, [&](const Expression &part) {
                             return assigns(part, name);
                           });
}

/// A parameter or a function of that name is just that.
std::optional<Constant> find(const Suite &file, const Scope &globals, std::string_view name) {
  for (const Statement &statement : llvm::reverse(file))
    if (statement.kind <= Statement::Update)
      for (const Expression &target : ArrayRef(statement.expressions).drop_back())
        if (assigns(target, name))
          return Constant{name, globals.at(name), target.token.at};
  return std::nullopt;
}

} // namespace

void declareGrid(ModuleOp module, const Suite &file, const Scope &globals) {
  Builder b(module.getContext());
  std::optional<Constant> grid = find(file, globals, "token_grid"),
                          start = find(file, globals, "token_grid_start"),
                          brick = find(file, globals, "token_brick");
  SmallVector<int64_t> sizes;
  if (grid) {
    sizes = grid->sizes();
    grid->check(sizes.size() != 1 && sizes.size() <= kMostAxes,
                "must have 2 to 8 sizes, or none to keep the caller's order");
    int64_t frame = 1;
    for (size_t axis = 1; axis < sizes.size(); ++axis) {
      frame *= sizes[axis];
      grid->check(sizes[axis] > 1, "can have a size of 1 only in its first place");
      grid->check(frame <= kMostFrameTokens,
                  "exceeds the limit of 2^21 tokens for each step along its first axis");
    }
    module->setAttr(attn::kGridAttr, b.getDenseI64ArrayAttr(sizes));
  }
  if (start) {
    start->check(!sizes.empty(), "has no effect without a 'token_grid'");
    module->setAttr(attn::kGridStartAttr,
                    b.getI64IntegerAttr(start->integer(
                        start->value, 0, "must be a constant integer that is not negative")));
  }
  if (brick) {
    brick->check(!sizes.empty(), "has no effect without a 'token_grid'");
    SmallVector<int64_t> sides = brick->sizes();
    brick->check(sides.size() == sizes.size(), "must have as many sizes as 'token_grid'");
    int64_t rows = 1;
    for (int64_t side : sides)
      rows = std::min(rows * side, kMostTokens);
    brick->check(rows == kBrickRows, "must have sizes whose product is 128");
    brick->check(std::ssize(sides) - llvm::count(sides, 1) <= kMostThickAxes,
                 "can have at most 3 sizes above 1");
    module->setAttr(attn::kBrickAttr, b.getDenseI64ArrayAttr(sides));
  }
}

} // namespace attnc::syntax
