"""The tensors that a traced function is given, and how PyTorch's ops on them reach the rules."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from attnc import _torch_private
from attnc._native import Error

# Importing these fills RULES.
from attnc._trace import conversions, gradients, pointwise, reductions, search, views  # noqa: F401
from attnc._trace.array import RULES, Array, captured, constant, converted

_ARITHMETIC = "add sub mul truediv floordiv mod pow and or xor lshift rshift matmul".split()
_OTHER_OPERATORS = "lt le gt ge eq ne neg pos abs invert getitem".split()
_VIEWS = frozenset(
    "alias broadcast_to detach expand getitem permute reshape select slice squeeze t transpose"
    " unbind unsqueeze view".split()
)
METADATA = frozenset(
    "shape dtype device ndim layout requires_grad is_cuda is_sparse is_nested size dim ndimension"
    " numel __len__ is_floating_point is_complex element_size result_type".split()
)


def name_of(function: Any) -> str:
    if isinstance(function, _torch_private.OpOverload):
        return str(function.overloadpacket.__name__)
    name: str = getattr(function, "__name__", type(function).__name__)
    return str(getattr(function.__self__, "__name__", name)) if name == "__get__" else name


def mapped(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """With every instance of `kind` in it changed."""
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, dict):
        return {key: mapped(item, kind, change) for key, item in value.items()}
    if isinstance(value, slice):
        return slice(*mapped((value.start, value.stop, value.step), kind, change))
    if isinstance(value, tuple | list) and not isinstance(value, torch.Size):
        items = [mapped(item, kind, change) for item in value]
        return getattr(type(value), "_make", type(value))(items)
    return value


class Place(NamedTuple):
    """Where a trace began."""

    device: torch.device
    has_autograd: bool
    calls: gradients.Calls


class Symbolic(torch.Tensor):  # type: ignore[misc, unused-ignore]
    """A tensor without memory."""

    array: Array
    place: Place
    writes: list[int]
    """Counts changes in place. Views of one tensor share it."""
    writes_seen: int

    @staticmethod
    def __new__(cls: Any, array: Array, place: Place) -> Any:
        self: Any = _torch_private.make_wrapper_subclass(cls, array.shape, dtype=array.dtype)
        self.array, self.place, self.writes, self.writes_seen = array, place, [0], 0
        return self

    @property
    def device(self) -> torch.device:  # type: ignore[override, unused-ignore]
        return self.place.device

    @property
    def is_cuda(self) -> bool:  # type: ignore[override, unused-ignore]
        return self.place.device.type == "cuda"

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override, unused-ignore]
        return f"<traced {self.array.dtype} of shape {list(self.array.shape)}>"

    def __format__(self, _: str) -> str:
        return repr(self)

    def __hash__(self) -> int:
        return id(self)

    def item(self) -> Any:
        if not self.array.shape and (x := self.array.at(())).op in ("number", "literal"):
            return x.value
        raise Error(
            "a traced function cannot branch on a position, a score or an element of a tensor, or"
            " make a Python number of one. Use torch.where for if; &, | and ~ for and, or and not;"
            " torch.maximum for max; torch for math; and a tensor for a list"
        )

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    __index__ = tolist = item

    def new_tensor(self, *args: Any, **kwargs: Any) -> Any:
        return _by_rule("new_tensor", (self, *args), kwargs, self.place)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return apply(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override, unused-ignore]
        # Autograd cannot run this far down, so the op that was lowered answers for no_grad.
        with torch.enable_grad():
            return apply(func, args, kwargs or {}, is_lowered=True)


def _define_operator(method: str, name: str, reflected: bool = False) -> None:
    """These skip PyTorch's dispatch, which is slow and hides errors of type."""

    def operator(self: Symbolic, *others: Any) -> Any:
        return _by_rule(name, (*others, self) if reflected else (self, *others), {}, self.place)

    setattr(Symbolic, f"__{method}__", operator)


for _name in _ARITHMETIC:
    _define_operator(_name, _name)
    _define_operator(f"r{_name}", _name, reflected=True)
    _define_operator(f"i{_name}", f"{_name}_")
for _name in _OTHER_OPERATORS:
    _define_operator(_name, _name)


def array_of(tensor: torch.Tensor) -> Array:
    if isinstance(tensor, Symbolic):
        if tensor.writes_seen != tensor.writes[0]:
            raise Error("cannot trace a tensor that was changed in place through a view of it")
        return tensor.array
    with _torch_private.without_torch_function():
        return captured(tensor)


def symbolic_among(args: Any) -> Symbolic | None:
    found: list[Symbolic] = []
    mapped(args, Symbolic, found.append)
    return found[0] if found else None


def _as_tensors(result: Any, name: str, args: Any, place: Place) -> Any:
    """Keeps track of which of them PyTorch would make share memory with the first argument."""
    base = args[0] if args and isinstance(args[0], Symbolic) else None
    if base is not None and result is base.array and name not in ("clone", "_to_copy"):
        return base
    is_view = name in _VIEWS and symbolic_among(args[1:]) is None

    def as_tensor(array: Array) -> Symbolic:
        tensor = Symbolic(array, place)
        if base is not None and is_view:
            tensor.writes, tensor.writes_seen = base.writes, base.writes_seen
        return tensor

    return mapped(result, Array, as_tensor)


def _by_rule(name: str, args: Any, kwargs: dict[str, Any], place: Place) -> Any:
    in_place = kwargs.pop("inplace", False) or name not in RULES
    name = name.rstrip("_")
    with _torch_private.without_torch_function():
        operands, options = mapped((args, kwargs), torch.Tensor, array_of)
        try:
            result = RULES[name](*operands, **options)
            if place.has_autograd and not torch.is_grad_enabled():
                result = mapped(result, Array, lambda x: gradients.without_autograd(x, place.calls))
            if not in_place:
                return _as_tensors(result, name, args, place)
        except TypeError as error:
            raise Error(f"cannot trace {name} with these arguments: {error}") from error
    target = args[0]
    if not isinstance(target, Symbolic):
        raise Error(f"cannot trace {name} in place on a captured tensor")
    if result.shape != target.array.shape or not torch.can_cast(result.dtype, target.array.dtype):
        raise Error(f"the result of {name} does not fit in place in {target!r}")
    target.array = converted(result, target.array.dtype)
    target.writes_seen = target.writes[0] = target.writes_seen + 1
    return target


def _rule_name(function: Any, name: str) -> str | None:
    """A final underscore means in place."""
    operator = getattr(function, "overloadpacket", function)
    if qualified := getattr(operator, "_qualified_op_name", None):
        library = qualified.partition("::")[0]
        if f"{library}.{name}" in RULES:
            return f"{library}.{name}"
        if library not in ("aten", "prims"):
            return None
    if name.startswith("__"):
        name = name.strip("_")
        if name[0] == "i" and name[1:] in _ARITHMETIC:
            return f"{name[1:]}_"
    return name if name in RULES or name.removesuffix("_") in RULES else None


def apply(function: Any, args: Any, kwargs: dict[str, Any], is_lowered: bool = False) -> Any:
    name = name_of(function)
    if name in METADATA:
        with _torch_private.without_torch_function():
            return function(*args, **kwargs)
    first = symbolic_among((args, kwargs))
    assert first is not None
    if is_lowered:
        args, kwargs = mapped((args, kwargs), torch.Tensor, lambda x: _own(x, first.place))
    if function is torch.Tensor.where:
        kwargs = {
            "input": args[0],
            **dict(zip(("condition", "other"), args[1:], strict=False)),
        } | kwargs
        args = ()
    if known := _rule_name(function, name):
        return _by_rule(known, args, kwargs, first.place)
    if is_lowered:
        return _decomposed(function, args, kwargs)

    # PyTorch lowers it to simpler ops, which come back through __torch_dispatch__.
    def symbolic(x: torch.Tensor) -> Symbolic:
        return x if isinstance(x, Symbolic) else Symbolic(array_of(x), first.place)

    args, kwargs = mapped((args, kwargs), torch.Tensor, symbolic)
    try:
        with _torch_private.without_dispatch_modes(), _torch_private.without_torch_function():
            result = function(*args, **kwargs)
    except Exception as error:
        raise Error(f"cannot trace {name}: {error}") from error
    place = first.place
    if place.has_autograd and not torch.is_grad_enabled():
        return mapped(
            result,
            Symbolic,
            lambda x: Symbolic(gradients.without_autograd(x.array, place.calls), place),
        )
    return result


def _own(x: torch.Tensor, place: Place) -> torch.Tensor:
    """The user's tensors are symbolic by now, so a real number is one of PyTorch's constants."""
    if isinstance(x, Symbolic) or x.ndim:
        return x
    return Symbolic(constant(x.item(), x.dtype), place)


def _decomposed(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if op.namespace not in ("aten", "prims"):
        # A custom op that is written in Python can be traced through. Native kernels would read
        # memory that a symbolic tensor does not have.
        if kernel := _torch_private.python_kernel(op):
            return kernel(*args, **kwargs)
    # Dropout and its kin fill an empty tensor with random numbers, which would become a constant.
    elif torch.Tag.nondeterministic_seeded not in op.tags and "empty" not in op.name():
        if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        decomposition_table = _torch_private.decomposition_table
        if op in decomposition_table and not _torch_private.is_mutable(op):
            return decomposition_table[op](*args, **kwargs)
    raise Error(f"the language has nothing for {op.overloadpacket}")
