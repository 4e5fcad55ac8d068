"""attnc differentiates the traced program, so it follows or refuses what changes gradients."""

import inspect
from collections.abc import Iterator
from types import FrameType, FunctionType
from typing import Any

import torch

from attnc import _torch_private
from attnc._native import Error
from attnc._trace import expr
from attnc._trace.array import Array, Index, rule
from attnc._trace.expr import Expr

Call = tuple[Any, tuple[Any, ...]]
"""An autograd.Function and its arguments."""
Calls = dict[FrameType, list[Call]]
"""Those still to be checked, as their first op found them: `forward` may rebind its arguments."""
_PROBES = (-31.7, -2.3, -0.41, 0.37, 1.19, 3.3, 29.3)
_STEP = 1e-6


@rule("detach")
def detach(input: Array) -> Array:
    def at(index: Index) -> Expr:
        x = input.at(index)
        if not x.traits & expr.HAS_GRADIENT:
            return x
        stopped = expr.call("stop_gradient", x)
        stopped.traits &= ~(expr.HAS_GRADIENT | expr.LEARNED)
        return stopped

    return Array(input.shape, input.dtype, at)


def without_autograd(result: Array, calls: Calls) -> Array:
    """For an op that ran with gradients switched off: by no_grad, or by an autograd.Function."""
    unchecked = _enclosing_call(calls)
    if unchecked is None:
        return detach(result)
    while unchecked and result.at((0,) * result.rank).traits & expr.HAS_GRADIENT:
        function, arguments = unchecked[-1]
        if not _backward_is_derivative(function, arguments):
            raise Error(
                f"cannot trace {function.__name__}: its backward is not the derivative of its"
                " forward"
            )
        unchecked.pop()
    return result


def _enclosing_call(calls: Calls) -> list[Call] | None:
    """`Function.apply` may be a C method, which has no frame, so this looks for `forward`."""
    if _torch_private.is_forward_ad_enabled():  # which apply switches off, and no_grad does not
        return None
    functions = list(_subclasses(torch.autograd.Function))
    frame = inspect.currentframe()
    while frame is not None:
        if frame in calls:
            return calls[frame]
        # Several may share one `forward`, and then all must be right.
        if found := [call for function in functions if (call := _call_in(frame, function))]:
            return calls.setdefault(frame, found)
        frame = frame.f_back
    return None


def _subclasses(kind: type) -> Iterator[type]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _call_in(frame: FrameType, function: Any) -> Call | None:
    """What `function.apply` was given, if the frame may be that of its `forward`."""
    forward, code = function.forward, frame.f_code
    if type(forward) is not FunctionType or forward.__code__ is not code:
        return None
    names, rest, _, values = inspect.getargvalues(frame)
    closure = zip(code.co_freevars, forward.__closure__ or (), strict=True)
    if any(name in values and values[name] is not cell.cell_contents for name, cell in closure):
        return None
    arguments = (*map(values.get, names[: code.co_argcount]), *values.get(rest or "", ()))
    if function.setup_context is not torch.autograd.Function.setup_context:
        return function, arguments
    is_its_context = arguments and type(arguments[0]).__name__ == f"{function.__name__}Backward"
    return (function, arguments[1:]) if is_its_context else None


def _backward_is_derivative(function: Any, arguments: tuple[Any, ...]) -> bool:
    """Compares them at a few points, in one direction."""
    rates = {
        place: 1 + place / 3
        for place, x in enumerate(arguments)
        if isinstance(x, torch.Tensor) and x.dtype.is_floating_point
    }

    def total(value: torch.Tensor) -> Any:
        inputs = list(arguments)
        for place, x in enumerate(arguments):
            if place in rates:
                inputs[place] = (value * rates[place]).expand(x.shape)
            elif isinstance(x, torch.Tensor):
                inputs[place] = torch.zeros(x.shape, dtype=x.dtype, device="cpu")
        results = function.apply(*inputs)
        results = results if isinstance(results, tuple | list) else [results]
        # Dynamo's stand-in returns intermediate values too, and ignores their gradients.
        return sum(x.sum() for x in results[: 1 if function.__name__ == "ApplyTemplate" else None])

    def disagrees(point: float) -> bool:
        value = torch.tensor(point, dtype=torch.float64, device="cpu", requires_grad=True)
        slope = (total(value + _STEP) - total(value - _STEP)) / (2 * _STEP)
        result = total(value)
        claimed = torch.autograd.grad(result, value)[0] if result.requires_grad else 0
        return bool(abs(claimed - slope) > 1e-4 * (1 + abs(slope)))

    with (
        _torch_private.without_dispatch_modes(),
        _torch_private.without_torch_function(),
        torch.enable_grad(),
    ):
        return not any(map(disagrees, _PROBES))
