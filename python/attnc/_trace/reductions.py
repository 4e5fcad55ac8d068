"""PyTorch's reductions and products, unrolled."""

import itertools
import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from attnc._capi import Error
from attnc._trace import expr, pointwise
from attnc._trace.array import RULES, Array, Index, converted, elementwise, rule
from attnc._trace.expr import Expr, Kind, kind_of
from attnc._trace.views import axis, unsqueeze

MOST_TERMS = 1024
Combine = Callable[[Expr, Expr], Expr]


def _reduce(combine: Combine, of_none: Any, x: Array, dim: Any, keepdim: bool) -> Array:
    given = [dim] if isinstance(dim, int) else dim or range(x.rank)
    dims = sorted({axis(d, x.rank) for d in given}) if x.rank else []
    count = math.prod(x.shape[d] for d in dims)
    if count > MOST_TERMS:
        raise Error(f"a reduction over {count} elements passes the limit of {MOST_TERMS}")
    if count == 0 and of_none is None:
        raise Error("cannot take the largest or smallest of no elements")
    kept = [d for d in range(x.rank) if keepdim or d not in dims]

    def at(index: Index) -> Expr:
        result, place = None, dict(zip(kept, index, strict=True))
        for inner in itertools.product(*(range(x.shape[d]) for d in dims)):
            place.update(zip(dims, inner, strict=True))
            term = x.at(tuple(place[d] for d in range(x.rank)))
            result = term if result is None else combine(result, term)
        return expr.as_expr(of_none).to(kind_of(x.dtype)) if result is None else result

    return Array([1 if d in dims else x.shape[d] for d in kept], x.dtype, at)


def _accumulate(
    combine: Combine,
    of_none: int,
    input: Array,
    dim: Any = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Array:
    x = converted(input, dtype) if dtype else input
    x = x if kind_of(x.dtype) == Kind.FLOAT else converted(x, torch.int64)
    return converted(_reduce(combine, of_none, x, dim, keepdim), dtype or x.dtype)


def _quantify(
    combine: Combine, of_none: bool, input: Array, dim: Any = None, keepdim: bool = False
) -> Array:
    return _reduce(combine, of_none, converted(input, torch.bool), dim, keepdim)


def _extreme(name: str, input: Array, dim: Any = None, keepdim: bool = False) -> Array:
    return _reduce(partial(expr.call, name), None, input, dim, keepdim)


def _place_of_extreme(name: str, input: Array, dim: Any = None, keepdim: bool = False) -> Array:
    """The first, among equals."""
    if dim is None and input.rank != 1:
        raise TypeError("give dim")
    dim, best = axis(dim or 0, input.rank), _extreme(name, input, dim, True)

    def place_if_best(index: Index) -> Expr:
        is_worse = input.at(index).differs(best.broadcast_at(index))
        return expr.where(is_worse, input.shape[dim] - 1, index[dim])

    return _extreme("min", Array(input.shape, torch.int64, place_if_best), dim, keepdim)


def _max_or_min(
    name: str, input: Array, dim: Any = None, keepdim: bool = False, *, other: Any = None
) -> Any:
    if other is not None or isinstance(dim, Array):
        return RULES[f"{name}imum"](input, dim if other is None else other)
    values = _extreme(name, input, dim, keepdim)
    if dim is None:
        return values
    return getattr(torch.return_types, name)((values, _place_of_extreme(name, input, dim, keepdim)))


_sum = rule("sum")(partial(_accumulate, operator.add, 0))
rule("prod")(partial(_accumulate, operator.mul, 1))
rule("any")(partial(_quantify, operator.or_, False))
rule("all")(partial(_quantify, operator.and_, True))
for _name in ("max", "min"):
    rule(_name)(partial(_max_or_min, _name))
    rule(f"a{_name}")(partial(_extreme, _name))
    rule(f"arg{_name}")(partial(_place_of_extreme, _name))


@rule("mean")
def _mean(input: Array, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Array:
    total = _sum(input, dim, keepdim, dtype=dtype)
    count = math.prod(input.shape) // max(math.prod(total.shape), 1)
    return pointwise.on_floats(lambda x: x / count, total)


@rule("linalg_vector_norm")
def _norm(x: Array, ord: Any = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    sizes = elementwise(abs, x)
    if math.isinf(ord):
        return _extreme("max" if ord > 0 else "min", sizes, dim, keepdim)
    if ord in (0, 1):
        terms = elementwise(lambda size: size if ord else size > 0, sizes)
        return _sum(terms, dim, keepdim)

    def root(total: Expr) -> Expr:
        # At 0 the slope is taken as 0, not as infinite.
        result = pointwise.sqrt(total) if ord == 2 else total ** (1 / ord)
        return expr.where(total.equals(0), 0.0, result)

    return elementwise(root, _sum(elementwise(lambda size: size**ord, sizes), dim, keepdim))


@rule("matmul", "dot", "vdot", "mv", "mm", "bmm")
def _product(input: Array, other: Array) -> Any:
    if not (input.rank and other.rank) or input.shape[-1] != other.shape[-min(other.rank, 2)]:
        raise Error(f"cannot multiply the shapes {list(input.shape)} and {list(other.shape)}")
    if other.rank == 1:
        return _sum(RULES["mul"](input, other), -1)
    columns = other if input.rank == 1 else unsqueeze(other, -3)
    return _sum(RULES["mul"](unsqueeze(input, -1), columns), -2)
