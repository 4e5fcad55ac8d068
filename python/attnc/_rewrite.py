"""Programs for a part of a call, whose hooks still see the indices and sizes of the whole.

The language is a subset of Python, so Python's parser reads any program that attnc has accepted.
"""

import ast
import functools

from attnc._native import Error

SIZES = ("batch", "heads", "kv_heads")
_OF_PAIRS = "s, {}, {}, q, kv"


class _Source:
    def __init__(self, source: bytes) -> None:
        self.body = ast.parse(source).body
        self.prefix = "whole_"
        """No name of the program's has it."""
        while self.prefix.encode() in source:
            self.prefix += "_"

    def definition(self, name: str) -> ast.stmt | None:
        return next((x for x in self.body if name in _defined(x)), None)

    def is_function(self, name: str) -> bool:
        """One that is defined so, or assigned from another."""
        definition = self.definition(name)
        if not isinstance(definition, ast.Assign):
            return isinstance(definition, ast.FunctionDef)
        called = [x.func for x in ast.walk(definition) if isinstance(x, ast.Call)]
        values = {x.id for x in _names(definition.value) if x not in called}
        return any(map(self.is_function, values - _defined(definition)))

    def hooks(self) -> dict[str, str]:
        """Each one's parameters, with places for the sequence and the head."""
        found = {"mask": "{}, {}, q, kv", "score": _OF_PAIRS, "sink": "{}, {}"}
        helpers = set().union(*map(self.reads, found))
        found |= {name: _OF_PAIRS for name in ("weight", "gate") if name not in helpers}
        if self.is_function("sink") and self._arity("sink") == 3:
            found["sink"] += ", q"
        return {name: x for name, x in found.items() if self.is_function(name)}

    def _arity(self, name: str) -> int:
        definition = self.definition(name)
        if isinstance(definition, ast.FunctionDef):
            return len(definition.args.args)
        others = (x.id for x in _names(definition or ast.Pass()) if x.id != name)
        return self._arity(next(filter(self.is_function, others)))

    def reads(self, name: str) -> set[str]:
        """All the names on which it may depend."""
        found, waiting = set(), [name]
        while waiting:
            if (name := waiting.pop()) not in found and (definition := self.definition(name)):
                waiting += [x.id for x in _names(definition)]
            found.add(name)
        return found

    def rename(self, name: str) -> bool:
        """Gives it the prefix, also where it is local, and tells whether it occurs."""
        occurs = False
        for node in (node for statement in self.body for node in ast.walk(statement)):
            for field in ("id", "arg", "name"):
                if getattr(node, field, None) == name:
                    setattr(node, field, self.prefix + name)
                    occurs = True
        return occurs

    def replace_built_in(self, name: str) -> bool:
        """Renames it up to where the program shadows it, and tells whether the program reads it."""
        if (definition := self.definition(name)) is None:
            return self.rename(name)
        before = self.body[: self.body.index(definition) + 1]
        uses = [x for s in before if isinstance(s, ast.Assign) for x in _names(s.value)]
        uses = [x for x in uses if x.id == name]
        for use in uses:
            use.id = self.prefix + name
        return bool(uses)

    def text(self, before: list[str], after: list[str]) -> str:
        statements = [ast.unparse(x) for x in self.body if not isinstance(x, ast.Expr)]
        return "\n".join([*before, *statements, *after, ""])


def _names(node: ast.AST) -> list[ast.Name]:
    return [x for x in ast.walk(node) if isinstance(x, ast.Name)]


def _defined(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.FunctionDef):
        return {statement.name}
    return {x.id for x in _names(statement) if isinstance(x.ctx, ast.Store)}


@functools.lru_cache(maxsize=256)
def treats_sequences_alike(source: bytes) -> bool:
    """True only if no hook reads `b`, and nothing `batch`."""
    program = _Source(source)
    if any(x.id == "batch" for statement in program.body for x in _names(statement)):
        return False
    for name, parameters in program.hooks().items():
        hook = program.definition(name)
        if not isinstance(hook, ast.FunctionDef):
            return False
        sequence = hook.args.args[1 if parameters == _OF_PAIRS else 0].arg
        if any(x.id == sequence for x in _names(hook)):
            return False
    return True


@functools.lru_cache(maxsize=256)
def for_batch_and_heads(source: bytes) -> tuple[str, str]:
    """For some of the sequences and heads. Gives the text, and the prefix of its new scalars.

    Those are `first_b`, `first_h` and the whole `SIZES`. Tensors stay whole, so the caller must
    check the dimensions that they declare with one of `SIZES`.
    """
    program = _Source(source)
    prefix = program.prefix
    declared = [x.annotation for x in program.body if isinstance(x, ast.AnnAssign)]
    for number, size in enumerate(size for x in declared for size in _names(x)):
        if size.id in SIZES and program.definition(size.id) is None:
            size.id = f"{prefix}size_{number}"
    for name in SIZES:
        program.replace_built_in(name)
    wrappers = []
    for name, parameters in program.hooks().items():
        program.rename(name)
        own, moved = parameters.format("b", "h"), (f"{x} + {prefix}first_{x}" for x in "bh")
        wrappers.append(f"def {name}({own}): return {prefix}{name}({parameters.format(*moved)})")
    scalars = [f"{prefix}{name}: i32" for name in ("first_b", "first_h", *SIZES)]
    return program.text(scalars, wrappers), prefix


@functools.lru_cache(maxsize=256)
def for_packed_rows(source: bytes) -> tuple[str, str] | None:
    """For a chunk of a packed batch's rows, or None if the program reads no sequence's start.

    The new scalars are `q_row` and `kv_row`, where the chunks begin, and `q_first` and `kv_first`,
    where the sequences begin that have those rows.
    """
    program = _Source(source)
    if program.is_function("sink") and "kv_start" in program.reads("sink"):
        raise Error("context parallelism does not take a sink that reads kv_start")
    lines, is_needed = [], False
    for side in ("q", "kv"):
        start, new = f"{side}_start", program.prefix + side
        lines += [f"{new}_row: i32", f"{new}_first: i32"]
        if program.replace_built_in(start):
            lines.append(f"{new}_start = {start} + {new}_row if {start} > 0 else {new}_first")
            is_needed = True
    return (program.text(lines, []), program.prefix) if is_needed else None
