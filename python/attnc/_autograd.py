"""Attention as a node of PyTorch's graph."""

from collections.abc import Callable
from typing import Any

import torch

from attnc import _contexts, _folding, _torch_private
from attnc._contexts import SECOND_DERIVATIVE
from attnc._mapped import Step
from attnc._native import Error
from attnc._options import Arguments, parameter_of
from attnc._results import LEARNED

Run = Callable[..., dict[str, Any]]
"""Makes either pass. It has the signature of `_call.run`, with a program of its own kind."""
_NARROW = {torch.bfloat16: "bf16", torch.float16: "f16"}
_CONSTANTS = frozenset({int, float, bool, str, type(None)})


class _Refusal(torch.autograd.Function):  # type: ignore[misc, unused-ignore]
    @staticmethod
    def forward(ctx: Any, gradients: tuple[Any, ...], *_sources: Any) -> Any:
        return tuple(x if x is None else x.detach() for x in gradients)

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise RuntimeError(SECOND_DERIVATIVE)


def first_order(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Gives `backward` the saved tensors too, and makes a derivative of its results an error.

    With `once_differentiable`, one that does not pass through dO would silently be left out.
    """

    def checked(ctx: Any, *douts: Any) -> Any:
        if _contexts.has_tangents(douts):
            _contexts.refuse_backward_in_forward_mode()
        saved = ctx.saved_tensors
        if _contexts.is_transformed(douts) or _contexts.batched_gradients(douts):
            count = len(saved)
            return Step(lambda *x: backward(ctx, x[:count], *x[count:]))(*saved, *douts)
        if not torch.is_grad_enabled():
            return backward(ctx, saved, *douts)
        with torch.no_grad():
            gradients = backward(ctx, saved, *douts)
        refusal: Any = _Refusal
        return refusal.apply(gradients, *saved, *douts)

    return checked


def _in_16_bits(program: Any, arguments: Arguments, names: list[str]) -> tuple[str, ...]:
    """The parameters whose gradients autograd would only round, in a pass of its own."""
    parameters = {parameter_of(name): arguments[name].dtype for name in names}
    return tuple(
        name
        for name, dtype in parameters.items()
        if name and _NARROW.get(dtype) == program.parameters[name].dtype
    )


class _Attention(torch.autograd.Function):  # type: ignore[misc, unused-ignore]
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *tensors: torch.Tensor) -> Any:
        run, program, arrays, arguments, names, learned, plan, with_lse, latent = call
        results = run(program, arrays, tensors[:3], arguments, True, learned, plan)
        out, lse = results["out"], results["lse"]
        others = {**arguments, **dict.fromkeys(names)} if names else arguments
        # A plan in the caller's memory may be another call's by the backward pass.
        kept = plan if plan is None or plan._memory is None else None
        ctx.call = run, program, arrays, others, names, learned, kept, latent
        # Saving the options' tensors lets PyTorch refuse one that was changed in place.
        ctx.save_for_backward(out, lse, *tensors)
        ctx.set_materialize_grads(False)
        return (out, lse) if with_lse else out

    @staticmethod
    @first_order
    def backward(ctx: Any, saved: Any, dout: Any, dlse: Any = None) -> Any:
        run, program, arrays, arguments, names, learned, plan, latent = ctx.call
        out, lse, q, k, v = saved[:5]
        if names:
            arguments = arguments | dict(zip(names, saved[5:], strict=True))
        inputs = q, k, v, out, lse, torch.zeros_like(out) if dout is None else dout, dlse
        if places := latent and _folding.places(latent, k, v):
            results = run(program, arrays, inputs, arguments, True, learned, plan, places)
            results["dk"] = places["dk"]
        elif learned and arrays and v is not None and not program.bundle:
            rounded = _in_16_bits(program, arguments, names)
            results = run(program, arrays, inputs, arguments, True, learned, plan, None, rounded)
        else:
            results = run(program, arrays, inputs, arguments, True, learned, plan)
        gradients = [None, results["dq"], results.get("dk"), results.get("dv")]
        for name in names:
            parameter = parameter_of(name)
            gradient = results[f"{LEARNED}{parameter}"] if parameter in learned else None
            gradients.append(gradient if gradient is None else gradient.to(arguments[name].device))
        return tuple(gradients)


# Function.apply only adds the means to refuse torch.func's transforms, and takes microseconds.
_apply = super(torch.autograd.Function, _Attention).apply  # type: ignore[misc, unused-ignore]


def learned_by(name: str, derivative: str) -> str:
    """The parameter that an argument with a gradient or a tangent binds."""
    if (parameter := parameter_of(name)) is None:
        raise Error(f"{name} has no {derivative}; a scalar that `score` reads has one")
    return parameter


def is_needed(inputs: Any) -> bool:
    return torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in inputs)


def attend(
    run: Run, program: Any, arrays: Any, qkv: Any, arguments: Arguments, with_lse: bool, plan: Any
) -> Any:
    """The output, or (output, LSE)."""
    names, tensors, learned = [], [], []
    for name, value in arguments.items():
        # isinstance is slow to deny that something is a tensor.
        if type(value) not in _CONSTANTS and isinstance(value, torch.Tensor):
            names.append(name)
            tensors.append(value)
            if value.requires_grad:
                learned.append(learned_by(name, "gradient"))
    # PyTorch's operator has no arrays, and allocates its own results.
    latent = arrays and _folding.candidate(qkv[0], qkv[1], qkv[2], arguments)
    call = run, program, arrays, arguments, names, tuple(learned), plan, with_lse, latent
    apply: Any = _Attention.apply if _torch_private.in_functorch() else _apply
    return apply(call, *qkv, *tensors)
