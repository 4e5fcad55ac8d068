"""PyTorch's contexts that change what attention means."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.nn import functional

from attnc._native import Error
from attnc._torch_private import (
    SDPA,
    dynamo_callback,
    in_forward_mode,
    in_functorch,
    in_transform,
    is_batched,
    is_batched_gradient,
    is_functorch_wrapped,
)

SECOND_DERIVATIVE = "attnc cannot differentiate twice"
DUAL_LEVEL = 0
"""The only one. A traced graph enters it without telling `forward_ad`, so it is always named."""
_FORWARD_MODE = "this call has no forward-mode derivatives"
_CONTEXT_PARALLEL = "torch.distributed.tensor.experimental."


def unpacked(x: Any) -> tuple[Any, Any]:
    """The primal, and the tangent or None."""
    unpack: Any = forward_ad.unpack_dual
    return tuple(unpack(x, level=DUAL_LEVEL)) if isinstance(x, torch.Tensor) else (x, None)


def has_tangents(values: Sequence[Any]) -> bool:
    """Whether any shows one now. Inside `vmap` that comes to light only once the batch is gone."""
    if not in_transform():
        return False
    tensors = [x for x in values if isinstance(x, torch.Tensor)]
    return not any(map(is_batched, tensors)) and any(unpacked(x)[1] is not None for x in tensors)


def has_dual_tensors(values: Sequence[Any]) -> bool:
    """`has_tangents` outside of torch.func, for a call that Dynamo may trace.

    A graph drops the tangents of its inputs, and Dynamo does not see them. So it is made to give up
    on any call that may have such ones, and to the eager call that follows they are an error.
    """
    if not in_forward_mode():
        return False
    if torch.compiler.is_dynamo_compiling():
        if any(unpacked(x)[1] is not None for x in values):
            return True
    elif not (has_any := any(map(_is_dual, values))) or dynamo_callback() is None:
        return has_any
    raise Error(
        "these dual tensors cannot pass through a compiled function; for forward-mode derivatives,"
        " call torch.func.jvp inside it"
    )


def _is_dual(x: Any) -> bool:
    if torch.compiler.is_dynamo_compiling():  # as a frame of its own, which must run eagerly too
        raise Error(_FORWARD_MODE)
    unpack: Any = forward_ad.unpack_dual
    return isinstance(x, torch.Tensor) and unpack(x, level=DUAL_LEVEL).tangent is not None


def refuse_tangents(values: Sequence[Any]) -> None:
    if in_forward_mode() and (
        torch.compiler.is_dynamo_compiling() or is_transformed(values) or any(map(_is_dual, values))
    ):
        raise Error(_FORWARD_MODE)


def refuse_backward_in_forward_mode() -> None:
    """Its gradients would lack their tangents."""
    if in_forward_mode():
        raise RuntimeError(f"{SECOND_DERIVATIVE}; run the backward pass outside of forward mode")


def is_transformed(values: Iterable[Any]) -> bool:
    """Whether a transform of torch.func may have wrapped one."""
    return bool(in_functorch()) and (
        torch.compiler.is_dynamo_compiling()
        or any(isinstance(x, torch.Tensor) and is_functorch_wrapped(x) for x in values)
    )


def batched_gradients(values: Sequence[Any]) -> list[int]:
    """The places of those that `is_grads_batched` has batched."""
    return [n for n, x in enumerate(values) if x is not None and is_batched_gradient(x)]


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


def refuse_in_traced_function(q: Any, k: Any, v: Any, arguments: dict[str, Any]) -> None:
    """For a call whose mask or score Dynamo captures. Of the transforms, it can follow `jvp`."""
    if not (in_forward_mode() and in_functorch()) or needs_other_ranks(arguments):
        refuse(q, k, v, arguments)


def refuse(q: Any, k: Any, v: Any, arguments: dict[str, Any]) -> None:
    """For a forward pass that can neither be transformed nor reach other ranks."""
    if in_transform():
        refuse_transformed((q, k, v, *arguments.values()))
    if needs_other_ranks(arguments):
        raise Error(
            "inside PyTorch's context_parallel(), attention cannot be part of a graph or write to"
            " a cache, since it would see only this rank's keys"
        )
