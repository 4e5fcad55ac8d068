"""One gradient for a latent K and its view V, which halves the backward pass's atomics."""

import weakref
from typing import Any

import torch

from attnc import _torch_private
from attnc._options import Arguments

_WIDEST_ORDINARY_HEAD = 256


def candidate(q: Any, k: Any, v: Any, arguments: Arguments) -> Any:
    """A weak reference to V if the kernels can add its gradient to K's, and otherwise None."""
    if arguments.get("lists.block_q") != 1 or v is None or "dtype" in arguments:
        return None
    is_suitable = (
        k.requires_grad
        and k.shape[-1] > _WIDEST_ORDINARY_HEAD
        and k.shape[-1] % 8 == v.shape[-1] % 8 == 0
        and q.dtype == k.dtype
        and k.dtype in {torch.float16, torch.bfloat16, torch.float32}
    )
    return weakref.ref(v) if is_suitable and (v is k or _is_front_of(k, v)) else None


def _is_front_of(k: torch.Tensor, v: torch.Tensor) -> bool:
    """Whether autograd knows V as `k[..., :n]`."""
    if v.grad_fn is None or v.grad_fn.name() != "SliceBackward0":
        return False
    edge = torch.autograd.graph.get_gradient_edge(k)
    return (
        v.grad_fn.next_functions[0] == (edge.node, edge.output_nr)
        and v.shape[:-1] == k.shape[:-1]
        and (v.stride(), v.storage_offset()) == (k.stride(), k.storage_offset())
    )


def places(reference: Any, k: torch.Tensor, v: torch.Tensor) -> dict[str, torch.Tensor] | None:
    """dK and the same view of it as dV, unless someone could see V's own gradient."""
    # A hook for saved tensors gives another V, which tells nothing of the caller's.
    if reference() is not v:
        return None
    if v is not k and _torch_private.is_gradient_watched(v):
        return None
    dk = k.new_empty(k.shape)
    return {"dk": dk, "dv": dk[..., : v.shape[-1]]}
