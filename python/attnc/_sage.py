"""SageAttention's functions, as programs."""

from typing import Any

from attnc._adapters import bound, forward_only, reword
from attnc._native import Error

# These choose among SageAttention's kernels or allow fewer key heads, and change no result.
_HARMLESS = (
    "enable_gqa",
    "pv_accum_dtype",
    "qk_quant_gran",
    "quantization_backend",
    "smooth_k",
    "smooth_v",
)
_NAMES = {
    "cu_seqlens_kv": "cu_seqlens_k",
    "max_q_len": "max_seqlen_q",
    "max_kv_len": "max_seqlen_k",
    "scale": "sm_scale",
}


def sageattn(
    q: Any,
    k: Any,
    v: Any,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    sm_scale: float | None = None,
    return_lse: bool = False,
    *,
    quantize: str | None = None,
    **others: Any,
) -> Any:
    """Takes the place of sageattention.sageattn. docs/precision.md describes it."""
    if tensor_layout not in ("HND", "NHD"):
        raise Error(f"tensor_layout must be 'HND' or 'NHD', not {tensor_layout!r}")
    layout = "bhsd" if tensor_layout == "HND" else "bshd"
    return _attend(
        "sageattn", q, k, v, is_causal, sm_scale, others,
        quantize=quantize, return_lse=return_lse, layout=layout,
    )  # fmt: skip


def sageattn_varlen(
    q: Any,
    k: Any,
    v: Any,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    max_seqlen_q: int,
    max_seqlen_k: int,
    is_causal: bool = False,
    sm_scale: float | None = None,
    smooth_k: bool = True,
    *,
    quantize: str | None = None,
    **others: Any,
) -> Any:
    """Takes the place of sageattention.sageattn_varlen. Q, K and V are [total, heads, dim]."""
    if cu_seqlens_q is None or cu_seqlens_k is None:
        raise Error("sageattn_varlen needs both cu_seqlens_q and cu_seqlens_k")
    return _attend(
        "sageattn_varlen", q, k, v, is_causal, sm_scale, others,
        quantize=quantize, cu_seqlens_q=cu_seqlens_q, cu_seqlens_kv=cu_seqlens_k,
        max_q_len=bound(max_seqlen_q), max_kv_len=bound(max_seqlen_k),
    )  # fmt: skip


def _attend(
    title: str,
    q: Any,
    k: Any,
    v: Any,
    is_causal: bool,
    sm_scale: float | None,
    others: dict[str, Any],
    quantize: str | None,
    **options: Any,
) -> Any:
    """`others` may hold what callers of PyTorch's attention pass, since these stand in for it."""
    for name, value in others.items():
        if value is None or name in _HARMLESS:
            continue
        if name == "scale":
            if sm_scale is not None and sm_scale != value:
                raise Error(f"scale is {value}, but sm_scale is {sm_scale}")
            sm_scale = value
        elif name not in ("dropout_p", "return_lse") or value != 0:
            raise Error(f"{title} takes no {name}, and will not ignore it")
    source = "def mask(b, h, q, kv):\n    return kv <= q\n" if is_causal else ""
    options |= {"quantize": quantize or "int8", "always_quantize": quantize is not None}
    reason = f"{title} is forward only, and has no gradients"
    try:
        return forward_only(reason, source, q, k, v, scale=sm_scale, **options)
    except Error as error:
        reword(error, _NAMES)
        raise
