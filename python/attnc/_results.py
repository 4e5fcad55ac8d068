"""The shapes of results, and their order in memory."""

from typing import Any, NamedTuple

LEARNED = "grad."
"""Comes before a parameter's name in that of its gradient."""

_ROWS_AND_COLUMNS = {"out": ("q", "v"), "dq": ("q", "q"), "dk": ("k", "k"), "dv": ("v", "v")}


def padded(size: int) -> int:
    return (size + 7) // 8 * 8


class Layout(NamedTuple):
    stored_shape: tuple[int, ...]
    swapped: bool = False
    """Whether dimension 2 comes before dimension 1 in memory."""
    width: int | None = None
    """The head size, if it is stored with padding."""

    def trimmed(self, array: Any) -> Any:
        return array if self.width is None else array[..., : self.width]


def layout_of(name: str, matrices: dict[str, Any], layout: str) -> Layout:
    """Of "out", "lse", "dq", "dk" or "dv", given the caller's "q", "k" and "v".

    PyTorch's compiler asks in advance, so addresses must play no part.
    """
    if name == "lse":
        a, b, c, *rest = matrices["q"].shape
        return Layout((b, a) if not rest else (a, c, b) if layout == "bshd" else (a, b, c))
    rows, columns = _ROWS_AND_COLUMNS[name]
    like, width = matrices[rows], int(matrices[columns].shape[-1])
    strides = like.stride() if hasattr(like, "stride") else like.strides
    swapped = len(strides) == 4 and layout == "bhsd" and bool(0 < strides[1] < strides[2])
    return Layout((*like.shape[:-1], padded(width)), swapped, width if width % 8 else None)
