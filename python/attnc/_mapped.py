"""Computations on plain tensors, made to work under torch.func and with batched gradients."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from attnc import _contexts
from attnc._contexts import SECOND_DERIVATIVE


@dataclass(frozen=True)
class Step:
    run: Callable[..., Sequence[Tensor | None]]
    """It takes tensors or None, and no transform is active in it."""
    gradients: Callable[[Sequence[Any], Sequence[Any], Sequence[bool]], Sequence[Any]] | None = None
    """From the tensors and results, the results' gradients, and which tensors need one."""
    joins: int = 0
    """If not 0, the results and so many of the tensors begin with a batch that samples can join."""
    duals: Callable[[Sequence[Any], Sequence[Any]], Sequence[Any]] | None = None
    """From the tensors and their tangents or None, the results and then their tangents."""

    def __call__(self, *tensors: Tensor | None) -> tuple[Any, ...]:
        if places := _contexts.batched_gradients(tensors):
            return _for_each_gradient(self, tensors, places)
        if self.duals and _contexts.has_tangents(tensors):
            return with_tangents(self.duals, tensors)
        node: Any = _Node
        return tuple(node.apply(self, *tensors))


def with_tangents(duals: Callable[..., Sequence[Any]], tensors: Sequence[Any]) -> tuple[Any, ...]:
    """A node's own rule for tangents would run after its results, and so repeat their work."""
    found = duals(*zip(*map(_contexts.unpacked, tensors), strict=True))
    pairs = zip(found, found[len(found) // 2 :], strict=False)
    make_dual: Any = forward_ad.make_dual
    return tuple(make_dual(*x, level=_contexts.DUAL_LEVEL) for x in pairs)


class _Node(torch.autograd.Function):  # type: ignore[misc, unused-ignore]
    @staticmethod
    def forward(step: Step, *tensors: Any) -> Any:
        return tuple(step.run(*tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.gradients = inputs[0].gradients
        ctx.set_materialize_grads(False)
        if ctx.gradients:
            ctx.save_for_backward(*inputs[1:], *output)

    @staticmethod
    def backward(ctx: Any, *douts: Any) -> Any:
        if ctx.gradients is None:
            raise RuntimeError(SECOND_DERIVATIVE)
        return None, *ctx.gradients(ctx.saved_tensors, douts, ctx.needs_input_grad[1:])

    @staticmethod
    def jvp(*_: Any) -> Any:
        """Only a derivative of a derivative gets here."""
        raise RuntimeError(SECOND_DERIVATIVE)

    @staticmethod
    def vmap(info: Any, in_dims: Any, step: Step, *tensors: Any) -> Any:
        size, dims = info.batch_size, in_dims[1:]
        pairs = list(zip(tensors, dims, strict=True))
        joined, others = pairs[: step.joins], pairs[step.joins :]
        # A tensor that the samples share would be copied for each, unless it is one sequence.
        can_join = all(x is None or dim is not None or x.shape[0] == 1 for x, dim in joined)
        if size and joined and can_join and all(dim is None for _, dim in others):
            inputs = (x if x is None else _joined(x, dim, size) for x, dim in joined)
            results = step(*inputs, *tensors[step.joins :])
            results = tuple(x if x is None else x.unflatten(0, (size, -1)) for x in results)
        else:
            samples = [
                step(*(_sample(x, dim, place) for x, dim in pairs)) for place in range(size or 1)
            ]
            by_result = zip(*samples, strict=True)
            results = tuple(x[0] if x[0] is None else torch.stack(x)[:size] for x in by_result)
        return results, tuple(x if x is None else 0 for x in results)


def _joined(x: Tensor, dim: int | None, size: int) -> Tensor:
    return x.expand(size, *x.shape[1:]) if dim is None else x.movedim(dim, 0).flatten(0, 1)


def _sample(x: Any, dim: int | None, place: int) -> Any:
    """Where there are no samples, zeros give the results' shapes."""
    if dim is None:
        return x
    return x.select(dim, place) if x.shape[dim] else x.sum(dim).to(x.dtype)


# `is_grads_batched` uses an older vmap, which can only repeat an operator that has one result.
_library: Any = torch.library.Library("attnc", "FRAGMENT")  # type: ignore[no-untyped-call, unused-ignore]
_library.define("for_each_gradient(int number, Tensor first, Tensor last) -> Tensor")
_library.impl("for_each_gradient", lambda n, *x: _running[n](*x), "CompositeExplicitAutograd")
_running: dict[int, Callable[..., Tensor]] = {}
_numbers = itertools.count()


def _for_each_gradient(step: Step, tensors: Sequence[Any], places: list[int]) -> tuple[Any, ...]:
    """Only the gradients of the output and of LSE can be batched."""
    if torch.is_grad_enabled():
        raise RuntimeError(f"{SECOND_DERIVATIVE}, so batched gradients cannot have create_graph")
    results: list[Any] = []

    def flat_results(first: Tensor, last: Tensor) -> Tensor:
        inputs = list(tensors)
        inputs[places[0]], inputs[places[-1]] = first, last
        results[:] = step.run(*inputs)
        return torch.cat([x.flatten().to(first.device) for x in results if x is not None])

    _running[number := next(_numbers)] = flat_results
    try:
        flat = torch.ops.attnc.for_each_gradient(number, tensors[places[0]], tensors[places[-1]])
    finally:
        del _running[number]
    pieces = iter(flat.split([x.numel() for x in results if x is not None]))
    return tuple(x if x is None else next(pieces).reshape(x.shape).to(x) for x in results)
