"""PyTorch's searches in sorted tensors."""

from typing import Any

import torch

from attnc._native import Error
from attnc._trace import expr
from attnc._trace.array import (
    RULES,
    Array,
    Index,
    cast,
    constant,
    converted,
    plain_number,
    promoted_type,
    rule,
)
from attnc._trace.expr import Expr, Kind


def _row_in_memory(sequence: Array, leading: Index) -> Expr | None:
    """The read of an element, if the row is the whole last dimension of a captured tensor."""
    probe = expr.loop_index(0)
    element = sequence.at((*leading, probe))
    if element.op != "load" or element.operands[-1] is not probe:
        return None
    is_whole = element.value.shape[-1] == sequence.shape[-1]
    is_straight = not any(probe in index.indices for index in element.operands[:-1])
    return element if is_whole and is_straight else None


@rule("searchsorted")
def _search(
    sorted_sequence: Array,
    input: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: None = None,
) -> Array:
    if side not in (None, "left", "right") or (right and side == "left"):
        raise Error(f"searchsorted's side must be 'left' or 'right' and agree with right: {side!r}")
    if sorter is not None:
        raise Error("cannot trace searchsorted with a sorter; capture the sorted tensor")
    right = right or side == "right"
    given = input if isinstance(input, Array) else plain_number(input)
    dtype = promoted_type((sorted_sequence, given))
    values = converted(given, dtype) if isinstance(given, Array) else constant(given, dtype)
    outer = sorted_sequence.rank - 1
    if outer < 0 or (outer and sorted_sequence.shape[:-1] != values.shape[:-1]):
        raise Error(
            f"cannot search the shape {list(sorted_sequence.shape)} for {list(values.shape)}"
        )
    # The language would compare such entries without rounding them to 16 bits.
    is_rounded = dtype in expr.ROUNDINGS and dtype != sorted_sequence.dtype

    def at(index: Index) -> Expr:
        value, leading = values.at(index), index[:outer]
        if not is_rounded and (row := _row_in_memory(sorted_sequence, leading)):
            operands = *row.operands[:-1], value, expr.as_expr(bool(right))
            if row.kind < Kind.FLOAT or row.kind == value.kind:
                return Expr("search", Kind.INT, *operands, value=row.value)

        def is_before(place: Index) -> Expr:
            entry = cast(sorted_sequence.at((*leading, *place)), dtype)
            return (entry <= value if right else entry < value) | value.differs(value)

        count: Expr = RULES["sum"](Array(sorted_sequence.shape[-1:], torch.bool, is_before)).at(())
        return count

    return Array(values.shape, torch.int32 if out_int32 else torch.int64, at)


rule("bucketize")(lambda input, boundaries, **options: _search(boundaries, input, **options))
