"""Jagged nested tensors, which are packed batches. Dynamo traces this file."""

from collections.abc import Callable
from typing import Any

import torch

from attnc._native import Error
from attnc._options import Arguments
from attnc._plan import Plan
from attnc._torch_private import longest_of_nested, ragged_dimension


def attend(
    call: Callable[..., Any],
    key: str,
    qkv: tuple[Any, Any, Any],
    arguments: Arguments,
    return_lse: bool,
    plan: Plan | None,
) -> Any:
    """`call` is `_dispatch.call`, to which the packed batch goes."""
    for name in ("cu_seqlens_q", "cu_seqlens_kv", "page_table"):
        if arguments.get(name) is not None:
            raise Error(f"nested tensors have their own lengths, and so take no {name}")
    is_bshd = arguments.get("layout") == "bshd"
    q, k, v = [_by_rows(name, x, is_bshd) for name, x in zip("qkv", qkv, strict=True)]
    keys = q if k is None else k
    differ = v is not None and k.shape[1] != v.shape[1]
    if differ and (torch.compiler.is_compiling() or not torch.equal(k.offsets(), v.offsets())):
        raise Error("nested k and v must have the same offsets")
    longest = longest_of_nested(q)
    packed = {
        **arguments,
        "cu_seqlens_q": q.offsets(),
        "cu_seqlens_kv": keys.offsets(),
        "max_q_len": longest,
        "max_kv_len": longest_of_nested(keys),
    }
    rows = [None if x is None else x.values() for x in (q, k, v)]
    results = call(key, *rows, packed, return_lse, plan, None)

    def nested(values: Any) -> Any:
        return torch.nested.nested_tensor_from_jagged(values, q.offsets(), max_seqlen=longest)

    out = nested(results[0] if return_lse else results)
    out = out if is_bshd else out.transpose(1, 2)
    return (out, nested(results[1].transpose(0, 1)).transpose(1, 2)) if return_lse else out


def _by_rows(name: str, x: Any, is_bshd: bool) -> Any:
    """As [batch, length, heads, dim]."""
    if x is None:
        return None
    if getattr(x, "layout", None) != torch.jagged:
        raise Error(f"with a nested tensor, {name} must be nested too, in the layout torch.jagged")
    if x.lengths() is not None:
        raise Error(f"nested {name} has gaps between its sequences; call contiguous() on it")
    if x.ndim < 4 or ragged_dimension(x) != (1 if is_bshd else 2):
        order = "length, heads" if is_bshd else "heads, length"
        raise Error(f"nested {name} must be [batch, {order}, dim], with the length ragged")
    return x if is_bshd else x.transpose(1, 2)
