// Tall tiles are fastest under a wide window, and waste most of their work under a narrow one.
#include "lowering/planner/Planner.h"
#include "lowering/routes/Routes.h"
#include "lowering/routes/SideRoute.h"

namespace attnc {
namespace {

/// From this many keys on, tall tiles win.
constexpr int64_t kWide = 2048;
/// Every large call reserves the second plan, whatever its window.
constexpr int64_t kMostPlanBytes = 16 << 20;

/// Whether the mask shows a pair, as 1 or 0. Nothing unless it only compares sums of positions and
/// scalars. A scalar in device memory counts as 0.
std::optional<Host> shows(const ProgramTerms &program, int64_t query, int64_t key, Formulas &host) {
  std::vector<std::optional<Host>> values;
  auto valueOf = [&](const Term &term) -> std::optional<Host> {
    auto combine = [&](Formula::Kind kind) -> std::optional<Host> {
      const std::optional<Host> &x = values[term.a], &y = values[term.b];
      return x && y ? std::optional(Host::combined(kind, *x, *y)) : std::nullopt;
    };
    switch (term.kind) {
    case Term::Kind::Range:
      return term.a == term.b ? std::optional<Host>(term.a) : std::nullopt;
    case Term::Kind::Variable:
      switch (static_cast<Variable>(term.a)) {
      case Variable::Query:
        return query;
      case Variable::Key:
        return key;
      case Variable::QLen:
      case Variable::KvLen:
        return query + 1;
      default:
        return std::nullopt;
      }
    case Term::Kind::Scalar:
      return host.parameter(term.a).number();
    case Term::Kind::Abs:
      if (const std::optional<Host> &x = values[term.a])
        return max(*x, 0 - *x);
      return std::nullopt;
    case Term::Kind::Add:
      return combine(Formula::Kind::Add);
    case Term::Kind::Subtract:
      return combine(Formula::Kind::Subtract);
    case Term::Kind::Min:
      return combine(Formula::Kind::Min);
    case Term::Kind::Max:
      return combine(Formula::Kind::Max);
    case Term::Kind::Less:
      return combine(Formula::Kind::Less);
    default:
      return std::nullopt;
    }
  };
  for (const Term &term : program.terms)
    values.push_back(valueOf(term));
  return values[program.isVisible];
}

/// 1 if a query sees both ends of the kWide keys up to its own.
Host isWide(const ProgramTerms &program, Formulas &host) {
  constexpr int64_t kQuery = 2 * kWide;
  Host ofLast = shows(program, kQuery, kQuery, host).value_or(0);
  return ofLast * shows(program, kQuery, kQuery + 1 - kWide, host).value_or(0);
}

bool mayBeWide(const ProgramTerms &program) {
  Formulas scratch;
  FormulaId id = isWide(program, scratch).in(scratch);
  return scratch.all()[id] != Formula{Formula::Kind::Constant, 0};
}

} // namespace

void addTallRoute(Scheduled &main, ModuleOp module, const Tiles &wanted) {
  Variant &variant = main.variant;
  Program program(module, Target(variant.arch));
  if (variant.direction != Direction::Forward || variant.isPortable || !program.mask ||
      program.isQuantised() || program.hasBlockLists() ||
      std::max(program.headDim(), program.vHeadDim()) > 96 || !mayBeWide(variant.program))
    return;
  // Other tiles than the planner's own are used in every call.
  Tiles own = planForward(program, {}).general.tiles;
  program.mask = nullptr;
  Tiles tall = planForward(program, {}).general.tiles;
  if (tall.blockM <= own.blockM || (wanted != Tiles() && wanted != own))
    return;

  // Tall tiles must still fill the GPU.
  auto isLarge = [&](Formulas &host) {
    Host rows = host[Quantity::QLen];
    Host tiles = host[Quantity::Batch] * host[Quantity::Heads] * (rows / tall.blockM);
    return (kWide - 1 < min(rows, host[Quantity::KvLen])) *
           (2 * host[Quantity::Multiprocessors] < tiles + 1);
  };
  SideRoute route(main, schedule(module, nullptr, {variant.arch, variant.direction, tall}),
                  isLarge);
  Formulas &host = route.host;
  Host isTaken = route.join("tall_", isWide(variant.program, host), kMostPlanBytes);
  route.forEachKernel([&](tile::KernelOp, Kernel &kernel, bool isOfSide) {
    if (!isOfSide)
      kernel.blocks = (Host(host, kernel.blocks) * (1 - isTaken)).in(host);
  });
  route.finish();
}

} // namespace attnc
