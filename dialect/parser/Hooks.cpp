#include "dialect/parser/Hooks.h"

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringSwitch.h"

#include <map>
#include <set>

namespace attnc::syntax {
namespace {

using llvm::ArrayRef;
using llvm::StringRef;
using Names = std::set<std::string_view>;

struct Hook {
  StringRef name;
  std::vector<StringRef> parameters;
  /// What people call such functions, besides its name.
  std::vector<StringRef> synonyms;
  /// Few programs have it, so only a close likeness counts.
  bool isRare = false;

  std::string signature() const { return "(" + llvm::join(parameters, ", ") + ")"; }
};

std::array<Hook, 6> allHooks() {
  return {{{"mask", {"b", "h", "q", "kv"}, {"causal", "window"}},
           {"score", {"s", "b", "h", "q", "kv"}, {"bias", "alibi", "softcap", "soft_cap", "logit"}},
           {"sink", {"b", "h"}, {}},
           {"sink", {"b", "h", "q"}, {}, true},
           {"weight", {"s", "b", "h", "q", "kv"}, {}, true},
           {"gate", {"s", "b", "h", "q", "kv"}, {}, true}}};
}

/// The hooks' parameter that a name stands for, as "q" for `q_idx`. Empty if there is none.
StringRef meaningOf(const Expression &parameter) {
  std::string lower = StringRef(parameter.token.text).lower();
  StringRef stem = StringRef(lower).trim('_');
  for (StringRef suffix : {"idx", "index", "ix", "id", "position", "pos", "i"})
    if (stem.consume_back(suffix))
      break;
  return llvm::StringSwitch<StringRef>(stem.trim('_'))
      .Cases({"s", "score", "scores", "logit", "logits", "qk"}, "s")
      .Cases({"b", "batch"}, "b")
      .Cases({"h", "head", "q_head"}, "h")
      .Cases({"q", "query", "row", "token_q"}, "q")
      .Cases({"kv", "k", "key", "col", "column", "token_kv"}, "kv")
      .Default("");
}

void checkOrder(const Statement &function, const Hook &hook) {
  ArrayRef<Expression> parameters = function.expressions;
  for (auto [index, parameter, expected] : llvm::enumerate(parameters, hook.parameters)) {
    std::string_view name = parameter.token.text;
    // Letters in a run, as in (a, b, c, d), mean nothing.
    if (index > 0 && name.size() == 1 &&
        parameters[index - 1].token.text == std::string(1, static_cast<char>(name[0] - 1)))
      continue;
    if (StringRef meaning = meaningOf(parameter); !meaning.empty() && meaning != expected)
      throw SourceError(parameter.token.at, quoted(hook.name) + " is given " + hook.signature() +
                                                " in that order, so " + quoted(name) +
                                                " would hold " + quoted(expected) +
                                                "; reorder or rename the parameters");
  }
}

void addTargets(const Expression &target, Names &names) {
  if (target.isName())
    names.insert(target.token.text);
  for (const Expression &part : target.operands)
    addTargets(part, names);
}

/// The names that a statement assigns, in any of its suites too.
void addTargets(const Statement &statement, Names &names) {
  if (statement.kind == Statement::Define) {
    names.insert(statement.token.text);
    return;
  }
  size_t targets = statement.kind == Statement::Assign ? statement.expressions.size() - 1 : 1;
  if (statement.kind != Statement::If && statement.kind != Statement::Return)
    for (const Expression &target : ArrayRef(statement.expressions).take_front(targets))
      addTargets(target, names);
  for (const Suite &suite : statement.suites)
    for (const Statement &inner : suite)
      addTargets(inner, names);
}

/// The names in some code. A branch that is never taken counts, since a constant may switch it on.
struct Mentions {
  Names all, called;

  void add(const Expression &expression) {
    if (expression.isName())
      all.insert(expression.token.text);
    if (expression.kind == Expression::Call)
      called.insert(expression.operands[0].token.text);
    for (const Expression &operand : expression.operands)
      add(operand);
  }

  void add(const Statement &statement) {
    for (const Expression &expression : statement.expressions)
      add(expression);
    for (const Suite &suite : statement.suites)
      for (const Statement &inner : suite)
        add(inner);
  }
};

/// Which statements of the top level each one uses.
class Uses {
public:
  explicit Uses(const Suite &file) {
    for (const Statement &statement : file) {
      Names targets;
      addTargets(statement, targets);
      if (statement.kind != Statement::Define)
        addAssignment(statement);
      for (std::string_view name : targets)
        latest[name] = &statement;
    }
    for (const Statement &statement : file)
      if (statement.kind == Statement::Define)
        addFunction(statement);
  }

  /// The last statement that binds the name, or null.
  const Statement *bindingOf(std::string_view name) const {
    auto found = latest.find(name);
    return found == latest.end() ? nullptr : found->second;
  }

  /// The functions that a name can stand for, as in `mask = causal if CAUSAL else band`.
  std::vector<const Statement *> functionsNamed(std::string_view name) const {
    std::vector<const Statement *> functions;
    for (const Statement *statement : closure({bindingOf(name)}, aliases))
      if (statement->kind == Statement::Define)
        functions.push_back(statement);
    return functions;
  }

  std::set<const Statement *> usedBy(const Statement *statement) const {
    return closure({statement}, uses);
  }

  /// With all that the top level calls.
  std::set<const Statement *> reachedFrom(std::vector<const Statement *> roots) const {
    llvm::append_range(roots, calledAtTop);
    return closure(std::move(roots), uses);
  }

  bool isUsed(const Statement *statement) const {
    return llvm::any_of(uses, [&](auto &of) { return llvm::is_contained(of.second, statement); });
  }

private:
  using Edges = std::map<const Statement *, std::vector<const Statement *>>;
  std::map<std::string_view, const Statement *> latest;
  Edges uses, aliases;
  std::vector<const Statement *> calledAtTop;

  void addAssignment(const Statement &statement) {
    Mentions mentions;
    size_t targets = statement.kind == Statement::Assign ? statement.expressions.size() - 1 : 0;
    for (const Expression &value : ArrayRef(statement.expressions).drop_front(targets))
      mentions.add(value);
    for (std::string_view name : mentions.all) {
      uses[&statement].push_back(bindingOf(name));
      (mentions.called.contains(name) ? calledAtTop : aliases[&statement])
          .push_back(bindingOf(name));
    }
  }

  void addFunction(const Statement &function) {
    Mentions mentions;
    mentions.add(function);
    Names locals;
    for (const Expression &parameter : function.expressions)
      addTargets(parameter, locals);
    for (const Statement &statement : function.suites[0])
      addTargets(statement, locals);
    for (std::string_view name : mentions.all)
      if (!locals.contains(name))
        uses[&function].push_back(bindingOf(name));
  }

  static std::set<const Statement *> closure(std::vector<const Statement *> pending,
                                             const Edges &edges) {
    std::set<const Statement *> reached;
    while (!pending.empty()) {
      const Statement *statement = pending.back();
      pending.pop_back();
      if (statement && reached.insert(statement).second && edges.contains(statement))
        llvm::append_range(pending, edges.at(statement));
    }
    return reached;
  }
};

/// How much an uncalled function looks like the hook: 0 for not at all.
int likeness(const Statement &function, const Hook &hook, bool isMissing) {
  std::string lower = StringRef(function.token.text).lower();
  StringRef name = StringRef(lower).trim("_0123456789");
  std::set<StringRef> meanings;
  for (const Expression &parameter : function.expressions)
    meanings.insert(meaningOf(parameter));
  auto takes = [&](ArrayRef<StringRef> wanted) {
    return llvm::all_of(wanted, [&](StringRef one) { return meanings.contains(one); });
  };
  bool hasArity = function.expressions.size() == hook.parameters.size();
  bool isMisspelt =
      name.edit_distance(hook.name) <= 1 ||
      (name.size() == hook.name.size() && std::ranges::is_permutation(name, hook.name));

  if (name == hook.name || name == hook.name.str() + "s" || name == hook.name.str() + "_mod")
    return 5;
  if (hook.isRare && hasArity && (isMisspelt || name.contains(hook.name)))
    return 5;
  if (hasArity && takes(hook.parameters))
    return 4;
  if (hook.isRare)
    return 0;
  if ((name.contains(hook.name) && (hasArity || isMissing)) ||
      (isMisspelt && (hasArity || (isMissing && !meanings.contains("")))))
    return 3;
  if (isMissing && llvm::any_of(hook.synonyms, [&](StringRef word) { return name.contains(word); }))
    return 2;
  // Parameters may have any names, but many helpers take two.
  if (hasArity && hook.parameters.size() > 2 && (isMissing || takes({"q", "kv"})))
    return 2;
  bool takesSome = (hook.name == "mask" && takes({"q", "kv"})) ||
                   (hook.name == "score" && (takes({"s"}) || takes({"h", "q", "kv"})));
  return isMissing && takesSome ? 1 : 0;
}

bool standsAlone(const Uses &uses, std::string_view name) {
  return !uses.reachedFrom(
                  {uses.bindingOf("mask"), uses.bindingOf("score"), uses.bindingOf("sink")})
              .contains(uses.bindingOf(name));
}

/// Refuses a `normalize` that nothing reads.
void checkNormalize(const Uses &uses, bool hasWeight) {
  for (std::string_view name :
       {"normalize", "normalise", "normalized", "normalised", "NORMALIZE"}) {
    const Statement *binding = uses.bindingOf(name);
    if (!binding || uses.isUsed(binding) || (hasWeight && name == "normalize"))
      continue;
    if (hasWeight || (name == "normalize" && binding->kind == Statement::Assign))
      throw SourceError(binding->token.at,
                        quoted(name) + " has no effect; " +
                            (hasWeight ? "write 'normalize = True'"
                                       : "it goes with 'def weight(s, b, h, q, kv)'"));
  }
}

} // namespace

bool standsAlone(const Suite &file, std::string_view name) { return standsAlone(Uses(file), name); }

void checkHooks(const Suite &file) {
  const std::array hooks = allHooks();
  Uses uses(file);
  std::vector<const Statement *> roots;
  Names missing;
  for (const Hook &hook : hooks) {
    const Statement *binding = uses.bindingOf(hook.name);
    if (hook.isRare && hook.name != "sink" &&
        (!binding || binding->kind == Statement::Declare || !standsAlone(uses, hook.name))) {
      missing.insert(hook.name);
      continue;
    }
    std::vector<const Statement *> functions = uses.functionsNamed(hook.name);
    for (const Statement *function : functions)
      if (function->expressions.size() == hook.parameters.size())
        checkOrder(*function, hook);
    // In `mask = choose(kind)`, only running the helper would tell which function it returns.
    bool isChosen = llvm::any_of(uses.usedBy(binding), [&](const Statement *used) {
      return used->kind == Statement::Define && used->expressions.size() == hook.parameters.size();
    });
    if (!functions.empty() || isChosen)
      roots.push_back(binding);
    else if (!binding || uses.isUsed(binding) || hook.isRare)
      missing.insert(hook.name);
    else
      throw SourceError(binding->expressions[0].token.at,
                        quoted(hook.name) + " has no effect, since it is not defined as 'def " +
                            hook.name.str() + hook.signature() + "' and nothing reads it");
  }

  checkNormalize(uses, !missing.contains("weight"));

  std::set<const Statement *> reached = uses.reachedFrom(roots);
  // Callers tend to follow their helpers, and it is the caller that has the wrong name.
  for (const Statement &function : llvm::reverse(file)) {
    if (function.kind != Statement::Define || reached.contains(&function))
      continue;
    auto rank = [&](const Hook &hook) {
      return likeness(function, hook, missing.contains(hook.name));
    };
    const Hook &hook = *std::ranges::max_element(hooks, {}, rank);
    std::string start = quoted(function.token.text) + " is never called, so it has no effect; ";
    if (rank(hook) == 0 && roots.empty())
      throw SourceError(
          function.token.at,
          start + "rename it to 'mask', 'score', 'weight', 'gate' or 'sink', or delete it");
    if (rank(hook) == 0)
      continue;
    if (uses.bindingOf(function.token.text) != &function)
      throw SourceError(function.token.at,
                        quoted(function.token.text) +
                            " is defined again below, so this has no effect; keep only one");
    throw SourceError(function.token.at,
                      start +
                          (missing.contains(hook.name)
                               ? "rename it to '" + hook.name.str() + hook.signature() + "'"
                               : "call it from " + quoted(hook.name)) +
                          ", or delete it");
  }
}

} // namespace attnc::syntax
