"""PyTorch's scaled_dot_product_attention, as a program."""

import math
from typing import Any

import torch
from torch import Tensor

from attnc import _contexts, _dispatch, _fx
from attnc._native import Error

_TYPES = {torch.bool: "bool", torch.float16: "f16", torch.bfloat16: "bf16", torch.float32: "f32"}
_MOST_TINY, _FEWEST_USES = 272, 8


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Takes the place of PyTorch's function of this name. docs/flash.md describes it."""
    for name, x in (("query", query), ("key", key), ("value", value)):
        if isinstance(x, torch.fx.Proxy):
            arguments = query, key, value, attn_mask, dropout_p, is_causal
            options = {"scale": scale, "enable_gqa": enable_gqa}
            return _fx.record(x, scaled_dot_product_attention, arguments, options)
        if not isinstance(x, Tensor) or x.ndim < 2:
            raise Error(f"{name} must be a tensor of at least 2 dimensions")
        if x.dtype not in (torch.bfloat16, torch.float16, torch.float32):
            raise Error(f"{name} is {x.dtype}, but attnc computes in bf16, fp16 or fp32")
    if not 0 <= dropout_p <= 1:
        raise Error(f"dropout_p must be from 0 to 1, not {dropout_p}")
    if query.is_nested or key.is_nested or value.is_nested:
        if attn_mask is not None:
            raise Error("nested tensors take no attn_mask, but is_causal works")
        return _attend_nested(query, key, value, dropout_p, is_causal, scale, enable_gqa)
    rank = max(query.ndim, key.ndim, value.ndim)
    q, k, v = [_with_rank(x, max(rank, 4)) for x in (query, key, value)]
    leading, heads, kv_heads = _common_sizes(q, k, v, enable_gqa)
    q, k, v = _flat(q, leading, heads), _flat(k, leading, kv_heads), _flat(v, leading, kv_heads)

    source, score = "", ""
    conditions = ["kv <= q"] if is_causal else []
    bind: dict[str, Any] = {}
    if type(attn_mask).__name__ == "CausalBias":  # importing its module would import Dynamo
        conditions.append(_condition_of(attn_mask, q.shape[2], k.shape[2]))
    elif attn_mask is not None:
        if _contexts.in_context_parallel():
            raise Error("inside context_parallel(), there can be no attn_mask, but is_causal works")
        scores = (*leading, heads, q.shape[2], k.shape[2])
        source, element, bind = _captured(attn_mask, scores, rank)
        if attn_mask.dtype == torch.bool:
            conditions.append(element)
        else:
            score = f"\ndef score(s, b, h, q, kv):\n    return s + {element}\n"
    if conditions:
        source += f"\ndef mask(b, h, q, kv):\n    return {' and '.join(conditions)}\n"

    dropout = dropout_p if dropout_p < 1 else 0.0
    out: Tensor = _dispatch.attend(source + score, q, k, v, bind=bind, scale=scale, dropout=dropout)
    if rank != 4:
        out = out.reshape((*leading, *out.shape[1:])[-rank:]).contiguous()
    return out if dropout_p < 1 else out * 0


def _attend_nested(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float, is_causal: bool, scale: Any, enable_gqa: bool
) -> Tensor:
    if not all(x.is_nested and x.layout == q.layout and x.ndim == 4 for x in (q, k, v)):
        raise Error(
            "if one of query, key and value is nested, all must be, with one layout and as"
            " [batch, heads, length, dim]"
        )
    if q.layout == torch.strided:
        if len({x.size(0) for x in (q, k, v)}) > 1:
            raise Error("query, key and value must have the same number of sequences")
        outs = [
            scaled_dot_product_attention(
                x, y, z, None, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
            )
            for x, y, z in zip(q.unbind(), k.unbind(), v.unbind(), strict=True)
        ]
        return torch.nested.as_nested_tensor(outs)
    if not enable_gqa and k.shape[1] not in (1, q.shape[1]):
        raise Error("query and key have different numbers of heads, which needs enable_gqa=True")
    source = "def mask(b, h, q, kv):\n    return kv <= q\n" if is_causal else ""
    dropout = dropout_p if dropout_p < 1 else 0.0
    out: Tensor = _dispatch.attend(source, q, k, v, scale=scale, dropout=dropout)
    return out if dropout_p < 1 else out * 0


def _with_rank(x: Tensor, rank: int) -> Tensor:
    return x if x.ndim == rank else x[(None,) * (rank - x.ndim)]


def _broadcast(*sizes: int) -> int | None:
    others = [size for size in sizes if size != 1]
    if any(size != others[0] for size in others):
        return None
    return others[0] if others else 1


def _common_sizes(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> tuple[Any, int, int]:
    """The sizes before the heads, the query heads and the key heads."""
    leading = [_broadcast(q.shape[i], k.shape[i], v.shape[i]) for i in range(q.ndim - 3)]
    of_q, of_k, of_v = q.shape[-3], k.shape[-3], v.shape[-3]
    if enable_gqa and of_k > 0 and of_v > 0:
        if of_q % of_k != 0 or of_q % of_v != 0:
            raise Error(f"key's {of_k} and value's {of_v} heads must divide query's {of_q}")
        heads: int | None = of_q
        kv_heads: int | None = of_k if of_k == of_v else of_q
    else:
        heads, kv_heads = _broadcast(of_q, of_k, of_v), _broadcast(of_k, of_v)
    if heads is None or kv_heads is None or any(size is None for size in leading):
        raise Error(
            f"the leading sizes {list(q.shape[:-2])}, {list(k.shape[:-2])} and"
            f" {list(v.shape[:-2])} of query, key and value do not broadcast"
            + ("; fewer key heads need enable_gqa=True" if heads is None else "")
        )
    return tuple(leading), heads, kv_heads


def _flat(x: Tensor, leading: tuple[int, ...], heads: int) -> Tensor:
    """As [batch, heads, length, dim]."""
    if x.shape[-3] != heads and x.shape[-3] != 1:
        x = x.repeat_interleave(heads // x.shape[-3], -3)
    if x.shape[:-2] != (*leading, heads):
        x = x.expand(*leading, heads, -1, -1)
    return x if x.ndim == 4 else x.flatten(0, -4)


def _condition_of(bias: Any, q_len: int, kv_len: int) -> str:
    """For the results of torch.nn.attention.bias's causal_upper_left and causal_lower_right."""
    if (bias.seq_len_q, bias.seq_len_kv) != (q_len, kv_len):
        raise Error(
            f"attn_mask is for {bias.seq_len_q} queries and {bias.seq_len_kv} keys,"
            f" but there are {q_len} and {kv_len}"
        )
    return "kv <= q" if bias.variant.name == "UPPER_LEFT" else "kv - q <= kv_len - q_len"


def _with_aligned_rows(bias: Tensor, pairs: int) -> Tensor:
    """TMA can load such a bias, which repays a copy if many sequences or heads share it."""
    keys = bias.shape[-1]
    if keys <= _MOST_TINY or pairs < _FEWEST_USES * bias.numel():
        return bias
    dense = bias.contiguous()
    return torch.nn.functional.pad(dense, (0, -keys % 8)) if keys % 8 else dense


def _captured(mask: Tensor, scores: tuple[int, ...], rank: int) -> tuple[str, str, dict[str, Any]]:
    """The mask's declarations, the expression for a pair's element, and the bindings.

    The expression leaves out each position along which the mask is shared. So sequences and heads
    share a plan, and a gradient has the mask's own size.
    """
    if not isinstance(mask, Tensor) or mask.dtype not in _TYPES:
        raise Error("attn_mask must be a tensor of bool, bf16, fp16 or fp32")
    if mask.ndim > rank or any(
        mask.shape[-i] != 1 and mask.shape[-i] != scores[-i] for i in range(1, mask.ndim + 1)
    ):
        raise Error(
            f"attn_mask's shape {list(mask.shape)} does not broadcast to {list(scores[-rank:])}"
        )
    mask = _with_rank(mask, len(scores))
    if not mask.requires_grad:
        for axis in range(mask.ndim):
            if mask.stride(axis) == 0 and mask.shape[axis] > 1:
                mask = mask.narrow(axis, 0, 1)

    source, sizes, indices = "", [], []
    own, leading = mask.shape[:-3], scores[:-3]
    bind = {"attn_mask": mask if mask.ndim == 4 else mask.flatten(0, -4)}
    for axis, (size, index) in enumerate(
        (("batch", "b"), ("heads", "h"), ("q_len", "q"), ("kv_len", "kv"))
    ):
        varies = own == leading if axis == 0 else mask.shape[axis - 4] == scores[axis - 4]
        sizes.append(size if varies else "1")
        indices.append(index if varies else "0")
    if own != leading and math.prod(own) != 1:
        numbers = torch.arange(math.prod(own), dtype=torch.int32, device=mask.device)
        bind["mask_of"] = numbers.view(own).expand(leading).flatten()
        source, sizes[0], indices[0] = "mask_of: i32[batch]\n", "masks", "mask_of[b]"
    if mask.requires_grad and mask.shape[-2:] == scores[-2:]:
        bind["attn_mask"] = _with_aligned_rows(bind["attn_mask"], math.prod(scores))
    source += f"attn_mask: {_TYPES[mask.dtype]}[{', '.join(sizes)}]\n"
    return source, f"attn_mask[{', '.join(indices)}]", bind
