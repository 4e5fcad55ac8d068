"""Attention as a node of PyTorch's graph."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from attnc._options import Options


@dataclass(frozen=True)
class Passes:
    """Each takes the options, the bindings and the learned names, then tensors as keywords."""

    forward: Callable[..., Any]
    backward: Callable[..., Any]


def _tensors_in(options: Options) -> list[torch.Tensor]:
    values = [
        *vars(options).values(),
        *(vars(options.block_lists).values() if options.block_lists else ()),
    ]
    return [value for value in values if isinstance(value, torch.Tensor)]


class _Attention(torch.autograd.Function):  # type: ignore[misc, unused-ignore]
    @staticmethod
    def forward(
        ctx: Any,
        passes: Passes,
        options: Options,
        others: dict[str, Any],
        names: tuple[str, ...],
        *inputs: torch.Tensor,
    ) -> Any:
        q, k, v, *values = inputs
        bound = dict(zip(names, values, strict=True))
        learned = tuple(name for name, value in bound.items() if value.requires_grad)
        results = passes.forward(options, others | bound, learned, q=q, k=k, v=v)
        ctx.call = passes, options, others, names, learned
        # Saving the options' tensors lets PyTorch refuse one that was changed in place.
        ctx.save_for_backward(*results, *inputs, *_tensors_in(options))
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    @torch.autograd.function.once_differentiable  # type: ignore[misc, unused-ignore]
    def backward(ctx: Any, dout: torch.Tensor | None, dlse: torch.Tensor | None) -> Any:
        passes, options, others, names, learned = ctx.call
        out, lse, q, k, v, *values = ctx.saved_tensors
        bound = dict(zip(names, values, strict=False))
        dout = torch.zeros_like(out) if dout is None else dout
        *of_qkv, of_learned = passes.backward(
            options, others | bound, learned, q=q, k=k, v=v, out=out, lse=lse, dout=dout, dlse=dlse
        )
        of_bound = (
            of_learned[name].reshape(value.shape).to(value.device) if name in learned else None
            for name, value in bound.items()
        )
        return None, None, None, None, *of_qkv, *of_bound


def is_needed(inputs: list[Any]) -> bool:
    return bool(torch.is_grad_enabled()) and any(
        isinstance(x, torch.Tensor) and x.requires_grad for x in inputs
    )


def attend(passes: Passes, options: Options, bindings: dict[str, Any], *qkv: Any) -> Any:
    """(output, LSE)"""
    tensors = {name: x for name, x in bindings.items() if isinstance(x, torch.Tensor)}
    others = {name: x for name, x in bindings.items() if name not in tensors}
    return _Attention.apply(passes, options, others, tuple(tensors), *qkv, *tensors.values())  # type: ignore[no-untyped-call, unused-ignore]
