"""Expressions of the language, with its own semantics."""

from collections.abc import Callable
from enum import IntEnum
from typing import Any

import torch

from attnc._contexts import may_have_gradient


class Kind(IntEnum):
    """In the order of promotion."""

    BOOL = 0
    INT = 1
    FLOAT = 2
    DOUBLE = 3

    @property
    def category(self) -> "Kind":
        """PyTorch's, in which all floats are alike."""
        return min(self, Kind.FLOAT)


# What an expression inherits from its operands.
OF_QUERY = 1
OF_KEY = 2
OF_SCORE = 4
OF_PAIR = OF_QUERY | OF_KEY | OF_SCORE
LARGE = 8
"""Made from a product, a shift or 64-bit data, so it may pass 32 bits."""
IRREGULAR = 16
"""Not a linear function of the positions."""
STACKED = 32
"""Of a loop's index: it chooses among many tensors, which only a constant does cheaply."""
# Only floats have these.
HAS_GRADIENT = 64
LEARNED = 128

_LINEAR = frozenset(("+", "-", "*", "//", "neg", "name"))
_GROWING = frozenset(("*", "<<", "**"))
COMPARISONS = frozenset(("<", "<=", ">", ">=", "==", "!="))
ROUNDINGS = {torch.float16: "f16", torch.bfloat16: "bf16"}
_NO_INDICES: frozenset["Expr"] = frozenset()
SYMBOLIC_NUMBERS = (torch.SymBool, torch.SymInt, torch.SymFloat)


def kind_of(dtype: torch.dtype) -> Kind:
    if dtype == torch.bool:
        return Kind.BOOL
    if dtype == torch.float64:
        return Kind.DOUBLE
    return Kind.FLOAT if dtype.is_floating_point else Kind.INT


def kind_of_number(value: Any) -> Kind:
    if isinstance(value, bool | torch.SymBool):
        return Kind.BOOL
    return Kind.INT if isinstance(value, int | torch.SymInt) else Kind.FLOAT


def _operator(symbol: str, reflected: bool = False) -> Callable[["Expr", Any], "Expr"]:
    if reflected:
        return lambda x, y: binary(symbol, y, x)
    return lambda x, y: binary(symbol, x, y)


class Expr:
    """`op` is an operator or a function of the language, or one of these, which have a `value`:

    name: an argument of the function. literal: a constant of the tracer's own. number: one of the
    user's, which may change. scalar: a 0-d tensor. load: an element of a tensor. index: a loop's,
    with the number of loops around that one. reduce: the loop, with its reduction's name and its
    length; its operands are its index and its term. search: a place in a tensor's sorted row; its
    operands are the row's indices, what is sought, and whether it goes after its equals.

    either has no value: it is its first operand if it feeds a comparison or an integer, and else
    its second.
    """

    __slots__ = ("indices", "kind", "op", "operands", "steps", "traits", "value")

    def __init__(
        self, op: str, kind: Kind, *operands: "Expr", value: Any = None, traits: int = 0
    ) -> None:
        self.op, self.kind, self.operands, self.value = op, kind, operands, value
        self.indices: frozenset[Expr] = _NO_INDICES
        """Those of the loops that it must be computed in."""
        self.steps = 1
        """Of the nested loops that run again for each value of those."""
        for operand in operands:
            traits |= operand.traits
            if operand.indices:
                self.indices |= operand.indices
                self.steps = max(self.steps, operand.steps)
        if kind < Kind.FLOAT:
            traits &= HAS_GRADIENT - 1
        if op in _GROWING:
            traits |= LARGE
        if traits & OF_PAIR and op not in _LINEAR:
            traits |= IRREGULAR
        self.traits: int = traits

    __add__, __radd__ = _operator("+"), _operator("+", True)
    __sub__, __rsub__ = _operator("-"), _operator("-", True)
    __mul__, __rmul__ = _operator("*"), _operator("*", True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", True)
    __floordiv__, __mod__, __pow__ = _operator("//"), _operator("%"), _operator("**")
    __and__, __or__, __xor__ = _operator("&"), _operator("|"), _operator("^")
    __lshift__, __rshift__ = _operator("<<"), _operator(">>")
    __lt__, __le__ = _operator("<"), _operator("<=")
    __gt__, __ge__ = _operator(">"), _operator(">=")
    equals, differs = _operator("=="), _operator("!=")

    def __neg__(self) -> "Expr":
        return Expr("neg", max(self.kind, Kind.INT), self)

    def __invert__(self) -> "Expr":
        return Expr("not" if self.kind == Kind.BOOL else "~", self.kind, self)

    def __abs__(self) -> "Expr":
        return Expr("abs", max(self.kind, Kind.INT), self)

    def to(self, kind: Kind) -> "Expr":
        if kind == self.kind:
            return self
        if kind == Kind.DOUBLE:
            # The language would compute a float of integers and constants again, without rounding.
            is_computed = self.kind == Kind.FLOAT and self.op not in ("name", "load", "scalar")
            return Expr("f64", kind, Expr("f32", self.kind, self) if is_computed else self)
        narrows = (self.kind, kind) == (Kind.DOUBLE, Kind.FLOAT)
        return Expr("f32" if narrows else kind.name.lower(), kind, self)


def as_expr(x: Any) -> Expr:
    return x if isinstance(x, Expr) else Expr("literal", kind_of_number(x), value=x)


def number(value: Any, kind: Kind | None = None) -> Expr:
    return Expr("number", kind or kind_of_number(value), value=value)


def loop_index(depth: int) -> Expr:
    index = Expr("index", Kind.INT, value=depth)
    index.indices = frozenset((index,))
    return index


def reduction(name: str, index: Expr, length: int, term: Expr) -> Expr:
    loop = Expr("reduce", term.kind, index, term, value=(name, length))
    loop.indices -= {index}
    loop.steps *= length
    loop.traits |= LARGE * (name == "prod")
    return loop


def binary(symbol: str, left: Any, right: Any) -> Expr:
    x, y = as_expr(left), as_expr(right)
    kind = max(x.kind, y.kind)
    if symbol in COMPARISONS:
        return Expr(symbol, Kind.BOOL, x, y)
    if kind == Kind.BOOL and symbol in ("&", "|"):
        if x.op == "literal":
            return y if x.value == (symbol == "&") else x
        return Expr("and" if symbol == "&" else "or", kind, x, y)
    least = Kind.FLOAT if symbol == "/" else Kind.BOOL if symbol == "^" else Kind.INT
    return Expr(symbol, max(kind, least), x, y)


def call(function: str, *arguments: Any) -> Expr:
    """For the functions whose result is of their arguments' kind."""
    operands = [as_expr(x) for x in arguments]
    return Expr(function, max(x.kind for x in operands), *operands)


def where(condition: Expr, chosen: Any, otherwise: Any) -> Expr:
    x, y = as_expr(chosen), as_expr(otherwise)
    return Expr("where", max(x.kind, y.kind), condition, x, y)


def read(tensor: torch.Tensor, *indices: Any) -> Expr:
    element = Expr(
        "load" if indices else "scalar",
        kind_of(tensor.dtype),
        *map(as_expr, indices),
        value=tensor,
        traits=(HAS_GRADIENT | LEARNED) * may_have_gradient(tensor),
    )
    is_wide = tensor.dtype in (torch.int64, torch.uint32, torch.uint64)
    element.traits = element.traits & ~LARGE | LARGE * is_wide
    return element
