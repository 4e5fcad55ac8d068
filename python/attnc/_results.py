"""Results: their names, their shapes, and their order in memory."""

from typing import Any, NamedTuple

LEARNED = "grad."
"""Comes before a parameter's name in that of its gradient."""

_ROWS_AND_COLUMNS = {"out": ("q", "v"), "dq": ("q", "q"), "dk": ("k", "k"), "dv": ("v", "v")}


def padded(size: int) -> int:
    return (size + 7) // 8 * 8


def dense_strides(shape: tuple[int, ...], nesting: list[int] | None = None) -> tuple[int, ...]:
    """`nesting` has the dimensions as they lie in memory, outermost first."""
    strides, step = [0] * len(shape), 1
    for dimension in reversed(nesting or range(len(shape))):
        strides[dimension] = step
        step = step * shape[dimension]
    return tuple(strides)


class Gradients(NamedTuple):
    """What the backward pass gives."""

    q: Any
    k: Any
    v: Any
    learned: dict[str, Any]
    """By the parameter's name."""


class Tangents(NamedTuple):
    """What a pass in forward mode gives."""

    out: Any
    lse: Any
    dout: Any
    """The tangent of the output."""
    dlse: Any
    """The tangent of LSE."""


def lse_shape(q: Any, layout: str | None) -> tuple[Any, ...]:
    a, b, c, *rest = q.shape
    return (b, a) if not rest else (a, c, b) if layout == "bshd" else (a, b, c)


def gradients_of(results: dict[str, Any]) -> Gradients:
    learned = {n.removeprefix(LEARNED): x for n, x in results.items() if n.startswith(LEARNED)}
    return Gradients(results["dq"], results["dk"], results["dv"], learned)


def layout_of(name: str, matrices: dict[str, Any], layout: str) -> tuple[Any, Any]:
    """The shape and strides of "out", "lse", "dq", "dk" or "dv", given the caller's "q", "k", "v".

    PyTorch's compiler asks for them in advance, with symbolic shapes. They must be what the
    compiled call allocates, in python/native/Results.cpp.
    """
    if name == "lse":
        shape = lse_shape(matrices["q"], layout)
        return shape, dense_strides(shape)
    rows, columns = _ROWS_AND_COLUMNS[name]
    like = matrices[rows]
    shape, nesting = (*like.shape[:-1], matrices[columns].shape[-1]), list(range(like.ndim))
    if like.ndim == 4 and layout == "bhsd":
        for outer, inner in ((0, 1), (0, 2), (1, 2)):
            if 0 < like.stride(nesting[outer]) < like.stride(nesting[inner]):
                nesting[outer], nesting[inner] = nesting[inner], nesting[outer]
    return shape, dense_strides(shape, nesting)
