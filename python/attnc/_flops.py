"""The operators' cost for FlopCounterMode. Like PyTorch's own formulas, it counts hidden pairs."""

import functools
from typing import Any

import torch

from attnc import _operators, _stacked, _torch_private
from attnc._options import Arguments


def teach_counters() -> None:
    """A counter copies PyTorch's table when it is made, which may be before attnc's first call."""
    for formulas in _torch_private.active_flop_formulas():
        formulas.setdefault(torch.ops.attnc.forward, functools.partial(_count, (1, 1)))
        # The backward pass computes the scores again.
        formulas.setdefault(torch.ops.attnc.backward, functools.partial(_count, (3, 2)))
        formulas.setdefault(torch.ops.attnc.tangents, functools.partial(_count, (3, 3)))


def _count(products: tuple[int, int], _program: str, *inputs: Any, out_val: Any = None) -> int:
    """`products` are the matrix products at the head sizes of Q and of V."""
    q, k, v = _stacked.matrices_of(*inputs[:3])
    arguments, _ = _operators.decode(*inputs[-4:])
    heads, rows = (2, 1) if arguments.get("layout") == "bshd" else (1, 2)
    if (starts := arguments.get("cu_seqlens_q")) is not None:
        heads, queries = 1, _lengths(starts.diff(), arguments.get("max_q_len") or len(q))
    else:
        queries = [q.shape[rows]] * len(q)
    keys = _keys(k, arguments) or [k.shape[rows] if k.ndim == 4 else 0] * len(queries)
    pairs = sum(m * n for m, n in zip(queries, keys, strict=True))
    return int(2 * pairs * q.shape[heads] * (products[0] * q.shape[-1] + products[1] * v.shape[-1]))


def _keys(k: Any, arguments: Arguments) -> list[int] | None:
    """Those of each packed or paged sequence."""
    longest = arguments.get("max_kv_len")
    if (table := arguments.get("page_table")) is not None:
        room = table.shape[1] * k.shape[2 if arguments.get("page_layout") == "hnd" else 1]
        return _lengths(arguments["kv_lens"], longest or room)
    if (starts := arguments.get("cu_seqlens_kv")) is not None:
        return _lengths(starts.diff(), longest or len(k))
    return None


def _lengths(lengths: torch.Tensor, longest: int) -> list[int]:
    has_values = type(lengths) is torch.Tensor and not lengths.is_meta
    return lengths.tolist() if has_values else [longest] * len(lengths)
