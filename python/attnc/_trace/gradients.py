"""attnc differentiates the traced program, so what would give PyTorch other gradients is refused."""

import inspect
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from attnc._capi import Error
from attnc._trace import expr
from attnc._trace.array import Array, Index, rule
from attnc._trace.expr import Expr

_APPLY = inspect.unwrap(torch.autograd.Function.__dict__["apply"].__func__).__code__
_PROBES = (-2.3, -0.41, 0.37, 1.19, 3.3)


@rule("detach")
def detach(input: Array) -> Array:
    """The language cannot stop a gradient. That matters only if the value reaches the result."""

    def at(index: Index) -> Expr:
        x = input.at(index)
        has_gradient = x.traits & expr.HAS_GRADIENT
        return Expr("float", x.kind, x, traits=expr.DETACHED) if has_gradient else x

    return Array(input.shape, input.dtype, at)


def check_result(result: Expr) -> None:
    if result.traits & expr.DETACHED and torch.is_grad_enabled():
        raise Error(
            "cannot trace detach or no_grad on a value that has a gradient; detach a captured"
            " tensor before indexing it"
        )


def without_autograd(result: Array) -> Array:
    """For an op that ran with gradients switched off: by no_grad, or by an autograd.Function."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not _APPLY:
        frame = frame.f_back
    if frame is None:
        return detach(result)  # type: ignore[no-any-return]
    function, arguments = frame.f_locals["cls"], frame.f_locals["args"]
    if not _backward_is_derivative(function, arguments):
        raise Error(
            f"cannot trace {function.__name__}: its backward is not the derivative of its forward"
        )
    return result


def _backward_is_derivative(function: Any, arguments: tuple[Any, ...]) -> bool:
    def probe(x: Any, value: float) -> Any:
        if not isinstance(x, torch.Tensor):
            return x
        if not x.dtype.is_floating_point:
            return torch.zeros(x.shape, dtype=x.dtype)
        return torch.full(x.shape, value, dtype=torch.float64, requires_grad=True)

    def agrees(value: float) -> bool:
        inputs = tuple(probe(x, value + n / 16) for n, x in enumerate(arguments))
        results = function.apply(*inputs)
        results = results if isinstance(results, tuple | list) else (results,)
        if not all(x.isfinite().all() for x in results):
            return True
        return bool(
            torch.autograd.gradcheck(
                function.apply, inputs, raise_exception=False, check_undefined_grad=False
            )
        )

    with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.enable_grad():
        return all(map(agrees, _PROBES))
