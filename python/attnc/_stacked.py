"""Matrices that come in one tensor, and get one gradient that the kernels write in place.

If `v` is None, `k` is [..., 2, heads, dim] and holds K and V. If `k` is None too, `q` is
[..., 3, heads, dim] and holds all three.
"""

from typing import Any

from attnc import _prepared
from attnc._arrays import common_dtype
from attnc._capi import Error
from attnc._options import INTO, Arguments
from attnc._program import Attention
from attnc._results import Layout, padded
from attnc._torch import TYPES


def matrices_of(q: Any, k: Any, v: Any) -> tuple[Any, ...]:
    if v is not None:
        return q, k, v
    name, stack = ("qkv", q) if k is None else ("kv", k)
    if stack.ndim < 3 or stack.shape[-3] != len(name):
        raise Error(f"{name} must be [..., {len(name)}, heads, dim], not {list(stack.shape)}")
    return (*(() if k is None else (q,)), *stack.unbind(-3))


def gradient_layout(stack: Any) -> Layout:
    width = int(stack.shape[-1])
    return Layout((*stack.shape[:-1], padded(width)), False, width if width % 8 else None)


def run(
    program: Attention, inputs: tuple[Any, ...], arguments: Arguments, *rest: Any
) -> dict[str, Any]:
    """`_prepared.run`. The gradient of a stack has the name of its first matrix's."""
    q, k, v, *others = inputs
    matrices = matrices_of(q, k, v)
    if v is not None or not others:
        return _prepared.run(program, (*matrices, *others), arguments, *rest)
    stack, names = (q, ("dq", "dk", "dv")) if k is None else (k, ("dk", "dv"))
    layout, dtype = gradient_layout(stack), common_dtype({"q": q}, arguments.get("dtype"))
    gradient = stack.new_empty(layout.stored_shape, dtype=TYPES[dtype])
    places = {INTO + name: part for name, part in zip(names, gradient.unbind(-3), strict=True)}
    results = _prepared.run(program, (*matrices, *others), arguments | places, *rest)
    return results | {names[0]: layout.trimmed(gradient)}
