"""Runs the user's functions on symbolic tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from attnc import _torch_private
from attnc._native import Error
from attnc._trace import expr, symbolic
from attnc._trace.array import READS, Array, constant, filled
from attnc._trace.expr import Expr, Kind
from attnc._trace.symbolic import Place, Symbolic, mapped

SIGNATURES = {
    "mask": ("b", "h", "q", "kv"),
    "score": ("s", "b", "h", "q", "kv"),
    "sink": ("b", "h"),
}
_TRAITS = {"s": expr.OF_SCORE | expr.HAS_GRADIENT, "q": expr.OF_QUERY, "kv": expr.OF_KEY}


@dataclass(frozen=True)
class _Slot:
    place: int


@dataclass(frozen=True)
class Step:
    """An op that a function applied to real tensors alone, which must run again for each call."""

    function: Callable[..., Any]
    arguments: Any
    form: tuple[torch.Size, torch.dtype]

    def repeat(self, tensors: list[torch.Tensor]) -> bool:
        """Appends its result. False if the trace does not hold for that."""
        args, kwargs = mapped(self.arguments, _Slot, lambda slot: tensors[slot.place])
        tensors.append(self.function(*args, **kwargs))
        return (tensors[-1].shape, tensors[-1].dtype) == self.form


def _as_constant(name: str, args: Any, kwargs: dict[str, Any]) -> Array | None:
    """A 0-d tensor made from a number needs no memory."""
    if name in ("tensor", "as_tensor", "scalar_tensor") and len(args) == 1:
        value = args[0]
    elif name in ("zeros", "ones", "full") and args and args[0] in ((), []):
        value = args[1] if len(args) > 1 else kwargs.get("fill_value", float(name == "ones"))
    else:
        return None
    if not isinstance(value, int | float):
        return None
    return constant(float(value) if name == "scalar_tensor" else value, kwargs.get("dtype"))


class Session(TorchFunctionMode):  # type: ignore[misc, unused-ignore]
    """`tensors` starts as those that the functions can reach, and gains each step's result."""

    def __init__(self, tensors: Sequence[torch.Tensor], device: torch.device) -> None:
        super().__init__()
        self.tensors, self.place = list(tensors), Place(device, torch.is_grad_enabled(), {})
        self.steps: list[Step] = []
        self.is_repeatable = True

    def run(self, role: str, function: Callable[..., Any]) -> Expr:
        if not callable(function):
            raise Error(f"{role}_mod must be a function, not {type(function).__name__}")
        arguments = []
        for name in SIGNATURES[role]:
            dtype = torch.float32 if name == "s" else torch.int64
            value = Expr("name", expr.kind_of(dtype), value=name, traits=_TRAITS.get(name, 0))
            arguments.append(Symbolic(filled(value, dtype), self.place))
        reads: list[tuple[torch.Tensor, int]] = []
        outer = READS.set(reads)
        try:
            with self:
                result = function(*arguments)
        except TypeError as error:
            if error.__traceback__ and not error.__traceback__.tb_next:
                raise Error(f"{role}_mod must take ({', '.join(SIGNATURES[role])})") from error
            raise
        finally:
            READS.reset(outer)
            self.place.calls.clear()
        # The kernel reads them later, and would see the change.
        if any(_torch_private.version_of(tensor) != version for tensor, version in reads):
            raise Error(f"{role}_mod changes a tensor in place after reading it")
        return _result_of(role, result)

    def place_of(self, tensor: torch.Tensor) -> int:
        for place, known in enumerate(self.tensors):
            if known is tensor:
                return place
        self.is_repeatable = False
        return -1

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if symbolic.symbolic_among((args, kwargs)) is not None:
            return symbolic.apply(func, args, kwargs)
        name = symbolic.name_of(func)
        if (array := _as_constant(name, args, kwargs)) is not None:
            return Symbolic(array, self.place)
        if name.removesuffix("_like") in ("rand", "randn", "randint"):
            raise Error(f"cannot trace {name}: capture a tensor of random numbers, and index it")
        if name == "data":  # which has no version counter for a plan to follow
            func = torch.Tensor.detach
        result = func(*args, **kwargs)
        if isinstance(result, torch.Tensor):
            slots = mapped((args, kwargs), torch.Tensor, lambda x: _Slot(self.place_of(x)))
            self.steps.append(Step(func, slots, (result.shape, result.dtype)))
            self.tensors.append(result)
            # Whether a result has a gradient may depend on a mode that the function entered.
            self.is_repeatable &= torch.is_grad_enabled() == self.place.has_autograd
        elif name not in symbolic.METADATA:
            self.is_repeatable = False
        return result


def _result_of(role: str, result: Any) -> Expr:
    try:
        array = symbolic.array_of(result) if isinstance(result, torch.Tensor) else constant(result)
    except TypeError:
        raise Error(f"{role}_mod must return a tensor, not {type(result).__name__}") from None
    if any(size != 1 for size in array.shape):
        raise Error(f"{role}_mod must return one element, not the shape {list(array.shape)}")
    if role == "mask" and array.dtype != torch.bool:
        raise Error(f"mask_mod must return a bool, not {array.dtype}")
    return array.at((0,) * array.rank).to(Kind.BOOL if role == "mask" else Kind.FLOAT)
