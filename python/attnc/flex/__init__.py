"""FlexAttention's interface. docs/flex.md describes it."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn.attention import flex_attention as _pytorch
from torch.nn.attention.flex_attention import (
    AuxOutput,
    AuxRequest,
    BlockMask,
    FlexKernelOptions,
    and_masks,
    create_mask,
    noop_mask,
    or_masks,
)

from attnc import _dispatch, _trace
from attnc._native import Error
from attnc._options import MAX_SCORES, flatten
from attnc._trace import Traced
from attnc.flex import _frozen, _kernel_options, _lists, _masks, _tree  # noqa: F401 - it registers

__all__ = [
    "AuxOutput",
    "AuxRequest",
    "BlockMask",
    "FlexKernelOptions",
    "Traced",
    "and_masks",
    "create_block_mask",
    "create_mask",
    "flex_attention",
    "noop_mask",
    "or_masks",
    "trace",
]

_UNLISTED = frozenset(
    """
    _DEFAULT_SPARSE_BLOCK_SIZE _LARGE_SPARSE_BLOCK_SIZE _MaskModWrapper _create_empty_block_mask
    _identity _mask_mod_signature _score_mod_signature
    """.split()
)
"""Private names of PyTorch's module that its users import, such as torchtitan."""
_DTYPES = frozenset((torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn))


def __getattr__(name: str) -> Any:
    if name not in _UNLISTED:
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    return getattr(_pytorch, name)


def flex_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    score_mod: Callable[..., Any] | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Mapping[str, Any] | None = None,
    *,
    return_aux: AuxRequest | None = None,
) -> Any:
    """Returns the output. `return_lse` adds the LSE, and `return_aux` an AuxOutput."""
    try:
        batch, heads, q_len, _ = query.shape
        kv_batch, kv_heads, kv_len, _ = key.shape
        device, _ = query.device, value.shape
    except (AttributeError, ValueError, RuntimeError):
        raise Error("query, key and value must be tensors of [batch, heads, length, dim]") from None
    if heads != kv_heads and not enable_gqa:
        raise Error(f"query has {heads} heads and key has {kv_heads}, which needs enable_gqa=True")
    if kv_batch != batch and kv_batch == 1:
        key, value = key.expand(batch, -1, -1, -1), value.expand(batch, -1, -1, -1)
    if return_aux is not None:
        if return_lse:
            raise Error("give return_lse or return_aux, not both")
        return_lse = return_aux.lse or return_aux.max_scores

    options = _kernel_options.tile_options(kernel_options) if kernel_options else {}
    if scale is not None:
        options["scale"] = scale
    if return_aux is not None and return_aux.max_scores:
        options[MAX_SCORES] = True
    mask_mod, lists = None, None
    if block_mask is not None and query.is_nested:
        mask_mod = _masks.function_of(block_mask)
    elif block_mask is not None:
        mask_mod, lists = _masks.parts_of(block_mask, q_len, kv_len)

    if torch.compiler.is_dynamo_compiling():
        from attnc.flex import _compiled  # noqa: PLC0415 - it imports Dynamo, which is slow

        if refusal := _refusal_of_dtypes(query, key, value):
            raise Error(refusal)
        both = _compiled.attend(query, key, value, score_mod, mask_mod, lists, options)
        result = both if return_lse else both[0]
    else:
        source, bind = _trace.trace(mask_mod, score_mod, device=device)
        plan = None if block_mask is None else _masks.plan_of(block_mask)
        if lists is not None:
            options["block_lists"] = lists
        arguments = options if lists is None and not bind else flatten(options, bind)
        try:
            result = _dispatch.call(source, query, key, value, arguments, return_lse, plan, None)
        except Error as error:
            refusal = _refusal_of_dtypes(query, key, value)
            error.args = (refusal or _kernel_options.reworded(str(error)),)
            raise
    if return_aux is None:
        return result
    if return_aux.max_scores:
        lse = result[1][..., 0] if return_aux.lse else None
        return result[0], AuxOutput(lse=lse, max_scores=result[1][..., 1].detach())
    return (result[0], AuxOutput(lse=result[1])) if return_lse else (result, AuxOutput())


def create_block_mask(
    mask_mod: Callable[..., Any],
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: torch.device | str | int | None = None,
    BLOCK_SIZE: int | tuple[int, int] = 128,
    _compile: bool = False,
    separate_full_blocks: bool = True,
    compute_dq_write_order: bool = False,
    dq_kv_order: bool = True,
) -> BlockMask:
    """Fixes the Python values and the tensors that `mask_mod` reads, but not their contents."""
    if not callable(mask_mod):
        raise Error(f"mask_mod must be a function, not {type(mask_mod).__name__}")
    shape = (1 if B is None else B, 1 if H is None else H, Q_LEN, KV_LEN)
    sizes = (BLOCK_SIZE, BLOCK_SIZE) if isinstance(BLOCK_SIZE, int) else tuple(BLOCK_SIZE)
    if any(size < 0 for size in shape):
        raise Error(f"B, H, Q_LEN and KV_LEN cannot be negative, but are {shape}")
    if len(sizes) != 2 or sizes[0] < 1 or sizes[1] < 1:
        raise Error(f"BLOCK_SIZE must be one or two positive integers, not {BLOCK_SIZE}")
    if not isinstance(dq_kv_order, bool):
        raise Error(f"dq_kv_order must be a bool, not {type(dq_kv_order).__name__}")
    place = _masks.place_of(device)
    if torch.compiler.is_dynamo_compiling():
        from attnc.flex import _frozen_compiled  # noqa: PLC0415 - it imports Dynamo, which is slow

        mask_mod = _frozen_compiled.freeze(mask_mod, place)
    else:
        mask_mod = _frozen.freeze(mask_mod, place)
    of_lists = separate_full_blocks, compute_dq_write_order, dq_kv_order
    request = _lists.Request(mask_mod, shape, device, (sizes[0], sizes[1]), *of_lists)
    return _masks.LazyBlockMask(request=request)


def trace(
    *, score_mod: Callable[..., Any] | None = None, mask_mod: Callable[..., Any] | None = None
) -> Traced:
    """Translates the functions into a program. Their Python numbers become its constants."""
    return _trace.trace_afresh(mask_mod, score_mod)


def _refusal_of_dtypes(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> str | None:
    """attnc's own suggests an option that FlexAttention does not have."""
    if all(x.dtype in _DTYPES for x in (query, key, value)):
        return None
    return (
        f"query, key and value are {query.dtype}, {key.dtype} and {value.dtype}; convert them to"
        " torch.bfloat16, torch.float16 or torch.float32"
    )
