"""Writes an outline as .attn text."""

import keyword
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from attnc._trace.expr import COMPARISONS
from attnc._trace.outline import Node, Structure
from attnc._trace.session import SIGNATURES

_RESERVED = """
    mask score sink s b h q kv batch heads kv_heads q_len kv_len q_start kv_start inf range any all
    sum abs min max clamp where bool int float floor sqrt exp exp2 log log2 tanh sigmoid erf sin cos
    i32 i64 f16 bf16 f32
""".split()
_LEVELS = ["or", "and", "not", " ".join(COMPARISONS), "|", "^", "&", "<< >>", "+ -", "* / // %"]
_PRECEDENCE = {op: n for n, ops in enumerate([*_LEVELS, "neg ~", "**"]) for op in ops.split()}
_PREFIXES = {"neg": "-", "~": "~", "not": "not "}
_ATOM = len(_PRECEDENCE)
_LONGEST_OPERAND = 60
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


def _function(
    role: str,
    end: int,
    structure: Structure,
    numbers: Sequence[str],
    tensors: Sequence[str],
    names: Names,
) -> str:
    uses = Counter([end])
    for place in range(end, -1, -1):
        if uses[place]:
            uses.update(structure.nodes[place].operands)

    lines = [f"def {role}({', '.join(SIGNATURES[role])}):"]
    texts: dict[int, Text] = {}
    for place in sorted(uses):
        node = structure.nodes[place]
        operands = [texts[operand] for operand in node.operands]
        if node.op == "load":
            text = f"{tensors[node.detail]}[{', '.join(text for text, _ in operands)}]", _ATOM
        elif node.op == "scalar":
            is_wide = structure.tensors[node.detail][0] == "i64"
            text = tensors[node.detail] + "[0]" * is_wide, _ATOM
        elif operands:
            text = _operation(node, operands)
        else:
            leaf = numbers[node.detail] if node.op == "number" else node.detail
            text = leaf, _PRECEDENCE["neg"] if leaf.startswith("-") else _ATOM
        if operands and place != end and (uses[place] > 1 or len(text[0]) > _LONGEST_OPERAND):
            name = names.fresh(f"t{len(lines)}")
            lines.append(f"{name} = {text[0]}")
            text = name, _ATOM
        texts[place] = text
    return "\n    ".join([*lines, f"return {texts[end][0]}"]) + "\n"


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
    for place, (name, (dtype, rank)) in enumerate(zip(tensors, structure.tensors, strict=True)):
        shape = [
            str(sizes[place, dim]) if (place, dim) in sizes else names.fresh(f"{name}_size{dim}")
            for dim in range(rank)
        ] or ["1"] * (dtype == "i64")
        taken += shape
        declarations.append(f"{name}: {dtype}" + (f"[{', '.join(shape)}]\n" if shape else "\n"))
    functions = [
        _function(role, end, structure, numbers, tensors, Names(taken))
        for role, end in structure.results
    ]
    return "\n\n".join(filter(None, ["".join(declarations), *functions]))
