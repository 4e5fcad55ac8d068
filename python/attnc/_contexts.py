"""PyTorch's contexts that change what attention means, and in which attnc would be wrong."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.nn import functional

from attnc._capi import Error

TRANSFORMS = "attnc supports neither torch.func transforms nor forward-mode derivatives"
_CONTEXT_PARALLEL = "torch.distributed.tensor.experimental."
_SDPA = torch._C._nn.scaled_dot_product_attention


def in_transform() -> bool:
    return forward_ad._current_level >= 0 or bool(torch._C._are_functorch_transforms_active())


def refuse_transformed(values: Iterable[Any]) -> None:
    """Dynamo sees no tangent on a graph's input, so there any call in a transform is refused."""
    if not in_transform():
        return
    if torch.compiler.is_dynamo_compiling():
        raise Error(TRANSFORMS)
    unpack: Any = forward_ad.unpack_dual
    for x in values:
        if isinstance(x, torch.Tensor) and (
            torch._C._functorch.is_functorch_wrapped_tensor(x) or unpack(x).tangent is not None
        ):
            raise Error(TRANSFORMS)


def refuse_context_parallel() -> None:
    """That manager shards the sequence, and joins it only in the function that it patches."""
    patched = functional.scaled_dot_product_attention
    if patched is not _SDPA and getattr(patched, "__module__", "").startswith(_CONTEXT_PARALLEL):
        raise Error(
            "attnc would attend only within this rank's shard inside PyTorch's context_parallel();"
            " use attnc.distributed in its place"
        )


def refuse(q: Any, k: Any, v: Any, arguments: dict[str, Any]) -> None:
    """For a forward pass. One that states the keys' whole length knows that it has a part."""
    if forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
        refuse_transformed((q, k, v, *arguments.values()))
    if (
        functional.scaled_dot_product_attention is not _SDPA
        and arguments.get("kv_whole_len") is None
    ):
        refuse_context_parallel()
