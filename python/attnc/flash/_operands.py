"""FlashAttention-3's further operands: a second query that meets V, and the scales of FP8."""

from typing import Any

import torch
from torch import Tensor

from attnc._contexts import is_transformed
from attnc._native import Error

FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_WIDEST = 576
Descales = tuple[Tensor | None, Tensor | None, Tensor | None]


def scales_of(q: Tensor, k: Tensor, batch: int, descales: Descales) -> dict[str, Any]:
    """The options. Engines pass descales whatever the dtype, and only FP8 has a use for them."""
    options, heads, kv_heads = {}, q.shape[-2], k.shape[-2]
    for name, matrix, descale in zip("qkv", (q, k, k), descales, strict=True):
        if descale is None or matrix.dtype not in FLOAT8:
            continue
        if not isinstance(descale, Tensor) or descale.shape != (batch, kv_heads):
            raise Error(f"{name}_descale must be a tensor of the shape [{batch}, {kv_heads}]")
        if name == "q" and heads > kv_heads > 0:
            descale = descale.repeat_interleave(heads // kv_heads, 1)
        options[f"{name}_scale"] = descale
    return options


def check_qv(q: Tensor, k: Tensor, v: Tensor, qv: Any) -> None:
    wanted = (*q.shape[:-1], v.shape[-1])
    if not isinstance(qv, Tensor) or (qv.shape, qv.dtype, qv.device) != (wanted, q.dtype, q.device):
        raise Error(f"qv must be a tensor {list(wanted)} of {q.dtype} on {q.device}")
    if q.dtype in FLOAT8 or k.dtype in FLOAT8:
        raise Error("qv cannot go with float8_e4m3fn or e5m2, since the descales may differ")
    if (k.shape[:-1], k.dtype, k.device) != (v.shape[:-1], v.dtype, v.device):
        raise Error("with qv, the keys and the values may differ only in their head size")
    if (width := q.shape[-1] + v.shape[-1]) > _WIDEST:
        raise Error(f"the head sizes of q and qv add up to {width}, but the most is {_WIDEST}")


def _continues(first: Tensor, second: Tensor) -> bool:
    """Whether each row of `second` follows that of `first` in memory."""
    return bool(
        first.stride() == second.stride()
        and first.stride(-1) == 1
        and first.untyped_storage() is second.untyped_storage()
        and second.storage_offset() == first.storage_offset() + first.shape[-1]
    )


def joined(q: Tensor, k: Tensor, v: Tensor, qv: Tensor) -> tuple[Tensor, Tensor]:
    """Queries and keys whose product is that of q and k plus that of qv and v."""
    has_gradient = torch.is_grad_enabled() and (k.requires_grad or v.requires_grad)
    is_traced = torch.compiler.is_compiling() or is_transformed((k, v))
    if not (is_traced or has_gradient) and type(k) is type(v) is Tensor:
        # An engine keeps both in one latent cache, which is far too large to copy.
        shape = (*k.shape[:-1], k.shape[-1] + v.shape[-1])
        for queries, (first, second) in (((qv, q), (v, k)), ((q, qv), (k, v))):
            if _continues(first, second):
                return torch.cat(queries, -1), first.as_strided(shape, first.stride())
    return torch.cat((qv, q), -1), torch.cat((v, k), -1)
