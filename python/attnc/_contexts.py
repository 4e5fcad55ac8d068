"""PyTorch's contexts that change what attention means."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.nn import functional

from attnc._native import Error
from attnc._torch_private import (
    SDPA,
    in_forward_mode,
    in_functorch,
    in_transform,
    is_functorch_wrapped,
)

FORWARD_MODE = "attnc has no forward-mode derivatives"
_CONTEXT_PARALLEL = "torch.distributed.tensor.experimental."


def refuse_tangents(values: Iterable[Any]) -> None:
    """Dynamo sees no tangent on a graph's input, so there any call in forward mode is refused."""
    if not in_forward_mode():
        return
    if torch.compiler.is_dynamo_compiling():
        raise Error(FORWARD_MODE)
    unpack: Any = forward_ad.unpack_dual
    for x in values:
        if isinstance(x, torch.Tensor) and (
            is_functorch_wrapped(x) or unpack(x).tangent is not None
        ):
            raise Error(FORWARD_MODE)


def is_transformed(values: Iterable[Any]) -> bool:
    """Whether a transform of torch.func may have wrapped one."""
    return bool(in_functorch()) and (
        torch.compiler.is_dynamo_compiling()
        or any(isinstance(x, torch.Tensor) and is_functorch_wrapped(x) for x in values)
    )


def may_have_gradient(x: torch.Tensor) -> bool:
    """`vmap` hides that."""
    return x.requires_grad or (x.is_floating_point() and is_transformed((x,)))


def refuse_transformed(values: Sequence[Any]) -> None:
    refuse_tangents(values)
    if is_transformed(values):
        raise Error(
            "this call works neither under torch.func transforms nor with forward-mode derivatives"
        )


def in_context_parallel() -> bool:
    """That manager shards the sequence, and joins it only in the function that it patches."""
    patched = functional.scaled_dot_product_attention
    return patched is not SDPA and getattr(patched, "__module__", "").startswith(_CONTEXT_PARALLEL)


def needs_other_ranks(arguments: dict[str, Any]) -> bool:
    """A forward pass that states the keys' whole length knows that it has only a part of them."""
    return (
        functional.scaled_dot_product_attention is not SDPA
        and arguments.get("kv_whole_len") is None
        and in_context_parallel()
    )


def refuse(q: Any, k: Any, v: Any, arguments: dict[str, Any]) -> None:
    """For a forward pass that can neither be transformed nor reach other ranks."""
    if in_transform():
        refuse_transformed((q, k, v, *arguments.values()))
    if needs_other_ranks(arguments):
        raise Error(
            "inside PyTorch's context_parallel(), attention cannot be part of a graph or write to"
            " a cache, since it would see only this rank's keys"
        )
