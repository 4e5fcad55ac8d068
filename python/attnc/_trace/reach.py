"""Everything that a function can read, so that an unchanged one need not be traced again.

A stale trace would be a wrong result, so whatever is not understood here raises Unknown.
"""

import dis
import enum
import functools
import types
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch

from attnc import _torch_private
from attnc._contexts import may_have_gradient

_MOST_ITEMS = 4096
_PLAIN = frozenset(
    (int, bool, str, type(None), type(...), range, torch.dtype, torch.device, torch.Size)
)
_PURE_BUILTINS = frozenset(
    "abs all any bool callable dict divmod enumerate filter float int isinstance len list map max"
    " min pow range reduce reversed round slice sorted str sum tuple zip".split()
)
_PURE_MODULES = frozenset(
    "math _operator torch torch.functional torch.nn.functional".split()
    + list(_torch_private.MODULES_OF_PURE_FUNCTIONS)
)
_EFFECTS = frozenset(
    "STORE_GLOBAL DELETE_GLOBAL STORE_ATTR DELETE_ATTR STORE_SUBSCR DELETE_SUBSCR IMPORT_NAME"
    " LOAD_NAME LOAD_BUILD_CLASS".split()
)
_GLOBAL, _CELL, _SELF = range(3)
_OWNERS_OF_FUNCTIONS = types.ModuleType, type, type(None)


class Unknown(Exception):
    pass


class Sealed(functools.partial[Any]):
    """Keywords for a generated function whose globals never change, and so are visited once."""


class _Read(NamedTuple):
    scope: int
    key: Any
    """A global's name or a cell's place."""
    follow: Callable[[Any], Any] | None
    """Takes the attributes that the code goes on to read."""
    name: str


def _chains(code: types.CodeType) -> Iterator[tuple[bool, list[str]]]:
    """Whether each loaded variable is global, and its name with the attributes that follow it."""
    chain: list[str] = []
    for step in dis.get_instructions(code):
        op = step.opname
        if op in _EFFECTS or (op.endswith("E_DEREF") and step.argval in code.co_freevars):
            raise Unknown
        if op in ("LOAD_ATTR", "LOAD_METHOD") and not step.is_jump_target:
            chain.append(step.argval)
        elif op == "LOAD_GLOBAL" or "LOAD_DEREF" in op or "LOAD_FAST" in op:
            # From Python 3.13 on, one instruction may name two variables.
            for name in step.argval if isinstance(step.argval, tuple) else (step.argval,):
                chain = [name]
                yield op == "LOAD_GLOBAL", chain
        else:
            chain = []
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _chains(inner)


_READS: dict[int, tuple[types.CodeType, tuple[_Read, ...] | None]] = {}
"""By the code's id, negated for a method. The entry keeps that id from being reused."""


def _reads_of(code: types.CodeType, is_method: bool) -> tuple[_Read, ...] | None:
    try:
        # The chains are complete only once the generator has ended.
        chains = [(is_global, tuple(chain)) for is_global, chain in list(_chains(code))]
    except Unknown:
        return None
    if is_method and not code.co_argcount:
        return None
    reads = []
    for is_global, (name, *attributes) in dict.fromkeys(chains):
        last = attributes[-1] if attributes else name
        follow = attrgetter(".".join(attributes)) if attributes else None
        if is_global:
            reads.append(_Read(_GLOBAL, name, follow, last))
        elif name in code.co_freevars:
            reads.append(_Read(_CELL, code.co_freevars.index(name), follow, last))
        elif is_method and name == code.co_varnames[0]:
            reads.append(_Read(_SELF, None, follow, last))
    return tuple(reads)


@functools.lru_cache(maxsize=1024)
def _is_pure(function: Any) -> bool:
    module, name = function.__module__, function.__name__
    if module in ("builtins", "_functools"):
        return name in _PURE_BUILTINS or (
            isinstance(function, type) and issubclass(function, Exception)
        )
    return module in _PURE_MODULES and not name.startswith(("is_", "get_", "are_", "_"))


class Reach:
    """Equal keys mean equal traces, given the tensors in the same places."""

    __slots__ = ("key", "tensors")

    def __init__(self) -> None:
        self.key: list[Any] = []
        self.tensors: list[torch.Tensor] = []

    def visit(self, value: Any, name: str = "") -> None:
        kind, key = type(value), self.key
        if kind is types.BuiltinFunctionType and _is_pure_builtin(value):
            key.append(value)
        elif kind is types.FunctionType:
            self._visit_function(value, None)
        elif kind in _PLAIN:
            key += kind, value
        elif kind is float:
            key += kind, value or str(value)  # 0.0 equals -0.0
        elif kind is torch.Tensor or kind is torch.nn.Parameter:
            self._visit_tensor(value)
        elif isinstance(value, Sealed):
            self._visit_sealed(value)
        elif kind is tuple or kind is list:
            if len(key) + len(value) > _MOST_ITEMS:
                raise Unknown
            key += kind, len(value)
            for item in value:
                self.visit(item, name)
        else:
            self._visit_rare(value, name)

    def _visit_tensor(self, tensor: torch.Tensor) -> None:
        for place, known in enumerate(self.tensors):
            if known is tensor:
                self.key += torch.Tensor, place
                return
        self.tensors.append(tensor)
        self.key += tensor.dtype, tensor.shape, tensor.get_device(), may_have_gradient(tensor)
        if tensor.__dict__:
            self.visit(tensor.__dict__)

    def _visit_sealed(self, sealed: Sealed) -> None:
        _visit_once(sealed.func)
        self.key.append(sealed.func)
        for name, value in sealed.keywords.items():
            self.visit(value, name)

    def _visit_function(self, function: Any, owner: Any) -> None:
        code = function.__code__
        identity = id(code) if owner is None else -id(code)
        entry = _READS.get(identity)
        if entry is None:
            if function.__globals__.get("__name__") in _PURE_MODULES and _is_pure(function):
                self.key.append(function)
                return
            entry = _READS[identity] = code, _reads_of(code, owner is not None)
        if entry[1] is None or len(self.key) > _MOST_ITEMS:
            raise Unknown
        self.key.append(identity)
        for scope, key, follow, name in entry[1]:
            if scope == _CELL:
                value = function.__closure__[key].cell_contents
            elif scope == _SELF:
                value = owner
            elif (value := function.__globals__.get(key, Unknown)) is Unknown:
                value = function.__builtins__[key]
            self.visit(follow(value) if follow else value, name)
        if function.__defaults__ or function.__kwdefaults__ or function.__dict__:
            defaults = function.__defaults__ or ()
            names = code.co_varnames[code.co_argcount - len(defaults) : code.co_argcount]
            self.visit(dict(zip(names, defaults, strict=True)))
            self.visit((function.__kwdefaults__, function.__dict__))

    def _visit_rare(self, value: Any, name: str) -> None:
        kind, owner = type(value), getattr(value, "__self__", None)
        self.key.append(kind)
        if kind is dict:
            self.visit(tuple(value))
            for key, item in value.items():
                self.visit(item, key if isinstance(key, str) else name)
        elif kind is functools.partial:
            self.visit((value.func, value.args, value.keywords), name)
        elif isinstance(owner, torch.Tensor) and hasattr(torch.Tensor, value.__name__):
            self.visit((value.__name__, owner))
        elif kind is types.MethodType and type(value.__func__) is types.FunctionType:
            self._visit_function(value.__func__, owner)
        elif isinstance(value, np.number | np.bool_):
            self.visit(value.item(), name)
        elif isinstance(value, enum.Enum):
            self.visit((value.name, value.value))
        elif isinstance(value, type) and _is_pure(value):
            self.key.append(value)
        else:
            # Also an object that is called: its other attributes could be read through an alias.
            raise Unknown

    def visit_callables(self, functions: tuple[Any, ...]) -> None:
        """For functions that are only called, so that an object can stand for its `__call__`."""
        for function in functions:
            if function is None:
                self.key.append(None)
            elif type(function) is types.FunctionType:
                self._visit_function(function, None)
            elif isinstance(function, Sealed):
                self._visit_sealed(function)
            else:
                call = getattr(function, "__call__", None)  # noqa: B004
                self.visit(call if type(call) is types.MethodType else function)


@functools.lru_cache(maxsize=1024)
def _visit_once(function: Any) -> None:
    Reach().visit(function)


def _is_pure_builtin(function: Any) -> bool:
    return isinstance(function.__self__, _OWNERS_OF_FUNCTIONS) and _is_pure(function)
