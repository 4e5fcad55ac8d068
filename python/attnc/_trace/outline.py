"""A traced program apart from its numbers and tensors, by which it is known again."""

import math
from typing import Any, NamedTuple

import torch

from attnc._trace import expr
from attnc._trace.array import MOST_RANK
from attnc._trace.expr import Expr, Kind

_MOST_TABLE_ELEMENTS = 1024
_TYPES = {
    torch.bool: "bool",
    torch.int64: "i64",
    torch.uint32: "i64",
    torch.uint64: "i64",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
}


class Node(NamedTuple):
    op: str
    kind: Kind
    operands: tuple[int, ...]
    """Places of earlier nodes."""
    detail: Any
    """A name, a literal's text, or the place of a number or a tensor."""


class Structure(NamedTuple):
    nodes: tuple[Node, ...]
    results: tuple[tuple[str, int], ...]
    """Each function's name and node."""
    tensors: tuple[tuple[str, int], ...]
    """Types and ranks."""


def _declared_type(dtype: torch.dtype) -> str:
    return _TYPES.get(dtype, "f32" if dtype.is_floating_point else "i32")


def literal(value: Any) -> str:
    if isinstance(value, float) and math.isnan(value):
        return 'float("nan")'
    return repr(value)


def needs_bound_form(tensor: torch.Tensor) -> bool:
    """The language has no 64-bit scalar, and no rank above 4."""
    return tensor.ndim > MOST_RANK or (tensor.ndim == 0 and _declared_type(tensor.dtype) == "i64")


def bound_form(tensor: torch.Tensor) -> torch.Tensor:
    if not needs_bound_form(tensor):
        return tensor
    return tensor.flatten(0, -MOST_RANK) if tensor.ndim else tensor[None]


class Outline:
    def __init__(self, results: dict[str, Expr]) -> None:
        self.numbers: list[Any] = []
        self.tensors: list[torch.Tensor] = []
        self.table_sizes: dict[tuple[int, int], int] = {}
        """By tensor and dimension: the sizes that make a kernel faster by being constants."""
        self._nodes: dict[Node, int] = {}
        self._places: dict[Expr, int] = {}
        ends = tuple((role, self._add(result)) for role, result in results.items())
        types = tuple((_declared_type(x.dtype), min(x.ndim, MOST_RANK)) for x in self.tensors)
        self.structure = Structure(tuple(self._nodes), ends, types)
        self.grid: tuple[int, ...] = self._find_grid() if "mask" in results else ()
        """The numbers from which the compiler may derive an order of tokens."""
        if "score" in results:
            self._find_tables(results["score"])

    def _add(self, result: Expr) -> int:
        # Unrolled sums are deeper than Python's stack.
        places, pending = self._places, [result]
        while pending:
            x = pending[-1]
            if missing := [operand for operand in x.operands if operand not in places]:
                pending += reversed(missing)
            elif pending.pop() not in places:
                node = Node(x.op, x.kind, tuple(places[y] for y in x.operands), self._detail(x))
                places[x] = self._nodes.setdefault(node, len(self._nodes))
        return places[result]

    def _detail(self, x: Expr) -> Any:
        if x.op == "number":
            self.numbers.append(x.value)
            return len(self.numbers) - 1
        if x.op in ("load", "scalar", "search"):
            return self._place_of(x.value)
        return literal(x.value) if x.op == "literal" else x.value

    def _place_of(self, tensor: torch.Tensor) -> int:
        for place, known in enumerate(self.tensors):
            if known is tensor:
                return place
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def _find_grid(self) -> tuple[int, ...]:
        """What positions are divided by, and what is taken off a position before that."""
        found: list[Expr] = []
        for x in self._places:
            if x.op in ("//", "%") and x.kind == Kind.INT and x.traits & expr.OF_PAIR:
                dividend, divisor = x.operands
                found.append(divisor)
                if dividend.op == "-" and dividend.operands[0].op == "name":
                    found.append(dividend.operands[1])
        return tuple(x.value for x in found if x.op == "number" and isinstance(x.value, int))

    def _find_tables(self, score: Expr) -> None:
        """A size that a position indexes directly is a length, and must stay free."""
        seen, pending = {score}, [score]
        while pending:
            x = pending.pop()
            pending += (fresh := set(x.operands) - seen)
            seen |= fresh
            if x.op != "load" or x.value.ndim > MOST_RANK:
                continue
            sizes = {
                (self._place_of(x.value), dim): x.value.shape[dim]
                for dim, index in enumerate(x.operands)
                if index.traits & expr.IRREGULAR and x.traits & (expr.OF_KEY | expr.OF_SCORE)
            }
            is_known = all(isinstance(size, int) for size in sizes.values())
            if is_known and math.prod(sizes.values()) <= _MOST_TABLE_ELEMENTS:
                self.table_sizes |= sizes
