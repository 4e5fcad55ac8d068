"""Writes an outline as .attn text."""

import keyword
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from attnc._trace.expr import COMPARISONS, ROUNDINGS, Kind
from attnc._trace.outline import Node, Structure
from attnc._trace.session import SIGNATURES

_RESERVED = """
    mask score sink s b h q kv batch heads kv_heads q_len kv_len q_start kv_start inf range any all
    sum abs min max clamp where bool int float floor sqrt exp exp2 log log2 tanh sigmoid erf sin cos
    expm1 log1p erfc ceil round rsqrt asin acos atan atan2 relu silu softplus logsigmoid
    stop_gradient searchsorted i32 i64 f16 bf16 f32 f64
""".split()
_LEVELS = ["or", "and", "not", " ".join(COMPARISONS), "|", "^", "&", "<< >>", "+ -", "* / // %"]
_PRECEDENCE = {op: n for n, ops in enumerate([*_LEVELS, "neg ~", "**"]) for op in ops.split()}
_PREFIXES = {"neg": "-", "~": "~", "not": "not "}
_ATOM = len(_PRECEDENCE)
_LONGEST_OPERAND = 60
_STEPS = {
    "sum": ("0", "{0} + ({1})"),
    "prod": ("1", "{0} * ({1})"),
    "any": ("False", "{0} or ({1})"),
    "all": ("True", "{0} and ({1})"),
    "max": ("-inf", "max({0}, {1})"),
    "min": ("inf", "min({0}, {1})"),
}
"""For a reduction as a `for` statement: the first value, and the next."""
_INTEGER_ENDS = {"-inf": f"-{2**63 - 1} - 1", "inf": f"{2**63 - 1}"}
Text = tuple[str, int]
"""An expression, and how tightly it binds."""


class Names:
    """Hands out identifiers that are safe in the language, each once."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = {*_RESERVED, *keyword.kwlist, *taken}
        self._counts: Counter[str] = Counter()

    def fresh(self, wish: str) -> str:
        name = stem = wish if re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,39}", wish) else "value"
        while name in self._taken:
            self._counts[stem] += 1
            name = f"{stem}_{self._counts[stem]}"
        self._taken.add(name)
        return name


def _within(operand: Text, precedence: int) -> str:
    return operand[0] if operand[1] >= precedence else f"({operand[0]})"


def _operation(node: Node, operands: list[Text]) -> Text:
    if node.op not in _PRECEDENCE:
        return f"{node.op}({', '.join(text for text, _ in operands)})", _ATOM
    level = _PRECEDENCE[node.op]
    if node.op in _PREFIXES:
        return _PREFIXES[node.op] + _within(operands[0], level + 1), level
    # Comparisons would chain, and ** groups to the right.
    left = _within(operands[0], level + (node.op in COMPARISONS or node.op == "**"))
    return f"{left} {node.op} {_within(operands[1], level + 1)}", level


class _Function:
    """Each value is computed in the outermost loop that has the indices it needs."""

    def __init__(
        self, structure: Structure, numbers: Sequence[str], tensors: Sequence[str], names: Names
    ) -> None:
        nodes = list(structure.nodes)
        self._wide = {place for place, (dtype, _) in enumerate(structure.tensors) if dtype == "i64"}
        self._nodes, self._numbers, self._tensors, self._names = nodes, numbers, tensors, names
        self._texts: dict[int, Text] = {}
        self._variables = 0
        loops: list[int] = []
        for node in nodes:
            bits = 1 << node.detail if node.op == "index" else 0
            for operand in node.operands:
                bits |= loops[operand]
            loops.append(bits & ~loops[node.operands[0]] if node.op == "reduce" else bits)
        self._depths = [bits.bit_length() for bits in loops]
        self._deciding: set[int] = set()
        """The values that feed a comparison or an integer."""
        for place, node in reversed(list(enumerate(nodes))):
            if node.op == "either":
                chosen = node.operands[0 if place in self._deciding else 1]
                nodes[place] = node._replace(op="float", operands=(chosen,))
            if node.kind < Kind.FLOAT or place in self._deciding:
                self._deciding.update(nodes[place].operands)

    def write(self, role: str, end: int) -> str:
        lines = [f"def {role}({', '.join(SIGNATURES[role])}):", *self._statements(end, 0)]
        return "\n    ".join([*lines, f"return {self._texts[end][0]}"]) + "\n"

    def _statements(self, end: int, depth: int) -> list[str]:
        """For the values of this depth that `end` needs."""
        uses = Counter([end])
        for place in range(end, -1, -1):
            if place in uses and self._depths[place] >= depth:
                node = self._nodes[place]
                # A use in an inner loop is many uses.
                repeats = self._depths[place] > depth or node.op == "reduce"
                uses.update(node.operands * (2 if repeats else 1))

        lines: list[str] = []
        for place in sorted(place for place in uses if self._depths[place] == depth):
            node = self._nodes[place]
            if node.op == "index":
                continue
            text = self._reduction(node, lines) if node.op == "reduce" else self._value(place)
            is_worth_a_name = uses[place] > 1 or len(text[0]) > _LONGEST_OPERAND
            if node.operands and place != end and is_worth_a_name and not text[0].isidentifier():
                name = self._variable()
                lines.append(f"{name} = {text[0]}")
                text = name, _ATOM
            self._texts[place] = text
        return lines

    def _variable(self) -> str:
        self._variables += 1
        return self._names.fresh(f"t{self._variables}")

    def _value(self, place: int) -> Text:
        node = self._nodes[place]
        operands = [self._texts[operand] for operand in node.operands]
        if node.op == "load":
            return f"{self._tensors[node.detail]}[{', '.join(text for text, _ in operands)}]", _ATOM
        if node.op == "search":
            *indices, value, is_right = (text for text, _ in operands)
            row = self._tensors[node.detail] + (f"[{', '.join(indices)}]" if indices else "")
            return f"searchsorted({row}, {value}, {is_right})", _ATOM
        if node.op == "scalar":
            return self._tensors[node.detail] + "[0]" * (node.detail in self._wide), _ATOM
        if node.op in ROUNDINGS.values() and place not in self._deciding:
            # Elsewhere, rounding to 16 bits would only lose time and accuracy.
            return operands[0]
        if operands:
            return _operation(node, operands)
        leaf = self._numbers[node.detail] if node.op == "number" else node.detail
        if node.kind == Kind.DOUBLE:
            return f"f64({leaf})", _ATOM
        return leaf, _PRECEDENCE["neg"] if leaf.startswith("-") else _ATOM

    def _reduction(self, node: Node, lines: list[str]) -> Text:
        """A generator if the term is one expression, and else a statement that `lines` gains."""
        (name, length), (index, term) = node.detail, node.operands
        counter = self._names.fresh("i")
        self._texts[index] = counter, _ATOM
        body = self._statements(term, self._depths[index])
        loop, text = f"for {counter} in range({length})", self._texts[term][0]
        if not body and name != "prod":
            return f"{name}({text} {loop})", _ATOM
        total, (first, step) = self._variable(), _STEPS[name]
        first = _INTEGER_ENDS.get(first, first) if node.kind == Kind.INT else first
        body.append(f"{total} = {step.format(total, text)}")
        lines += [f"{total} = {first}", f"{loop}:", *(f"    {line}" for line in body)]
        return total, _ATOM


def write(
    structure: Structure,
    numbers: Sequence[str],
    scalars: Mapping[str, str],
    tensors: Sequence[str],
    sizes: Mapping[tuple[int, int], int],
) -> str:
    """Takes each number's text, the types of the scalars in those, and each tensor's name."""
    names = Names([*scalars, *tensors])
    declarations = [f"{name}: {dtype}\n" for name, dtype in scalars.items()]
    taken = [*scalars, *tensors]
    reads = (node for node in structure.nodes if node.op in ("load", "scalar"))
    doubles = {node.detail for node in reads if node.kind == Kind.DOUBLE}
    doubles |= {
        node.detail
        for node in structure.nodes
        if node.op == "search" and structure.nodes[node.operands[-2]].kind == Kind.DOUBLE
    }
    for place, (name, (dtype, rank)) in enumerate(zip(tensors, structure.tensors, strict=True)):
        shape = [
            str(sizes[place, dim]) if (place, dim) in sizes else names.fresh(f"{name}_size{dim}")
            for dim in range(rank)
        ] or ["1"] * (dtype == "i64")
        taken += shape
        declared = "f64" if place in doubles and dtype == "f32" else dtype
        declarations.append(f"{name}: {declared}" + (f"[{', '.join(shape)}]\n" if shape else "\n"))
    functions = [
        _Function(structure, numbers, tensors, Names(taken)).write(role, end)
        for role, end in structure.results
    ]
    return "\n\n".join(filter(None, ["".join(declarations), *functions]))
