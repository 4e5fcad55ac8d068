"""Calls that are only described, to compile their kernels and to size their memory."""

import numbers
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from attnc import _call
from attnc._arrays import Arrays, is_torch
from attnc._kernel import Program
from attnc._native import DTYPES, Call, prepare
from attnc._numpy import NUMPY
from attnc._options import Arguments, lacks_seed, parameter_of, without_tiny_default
from attnc._results import dense_strides


class _Shape(NamedTuple):
    shape: tuple[int, ...]
    dtype: str


_UNQUANTISED = {"quantize": None, "always_quantize": None}


class _Shapes(Arrays):
    """Puts a shape in each array's place, so that nothing is read, copied or allocated."""

    def __init__(self, real: Arrays) -> None:
        super().__init__(real.gpu, (0, 0), real.types, real.allocate, int)
        self.checks_tables, self._real = False, real

    def convert(self, value: Any, dtype: str, name: str, saturate: bool = False) -> Any:
        return _Shape(tuple(value.shape if is_torch(value) else np.shape(value)), dtype)

    def operand(self, value: Any, dtype: str, name: str, saturate: bool) -> Any:
        if isinstance(value, numbers.Real | np.bool_):
            return super().operand(value, dtype, name, saturate)
        return self.convert(value, dtype, name)

    def check_rounding(self, value: Any, dtype: str, name: str) -> None:
        pass

    def padded_copy(self, array: Any, width: int) -> Any:
        return array._replace(shape=(*array.shape[:-1], width))

    def random_state(self) -> Any:
        return _Shape((2,), "i64")

    def wants_determinism(self) -> bool:
        return self._real.wants_determinism()

    def describe(self, array: Any, name: str) -> tuple[int, int, tuple[int, ...], tuple[int, ...]]:
        if not isinstance(array, _Shape):
            return super().describe(array, name)
        return 0, DTYPES[array.dtype], array.shape, dense_strides(array.shape)

    def whole_counts(self, indices: Any) -> Any:
        return _Shape(indices.shape[:-1], "i32")

    def longest_packed(self, starts: Any, name: str, total: int) -> int | None:
        return None

    def longest_paged(self, lengths: Any, table: Any, page_size: int) -> int | None:
        return None


def _prepare(
    program: Program, qkv: tuple[Any, ...], arguments: Arguments, learned: tuple[str, ...] | None
) -> Call:
    real: Arrays = NUMPY
    if is_torch(qkv[0]):
        import torch  # noqa: PLC0415 - PyTorch is optional

        from attnc._torch import autocast  # noqa: PLC0415

        device = qkv[0].device
        if qkv[0].is_meta:
            device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        real = _call.arrays_for(torch.empty(0, device=device))

        def cast(x: Any) -> Any:
            dtype = autocast(torch.empty(0, dtype=x.dtype, device=device)).dtype
            return x if dtype == x.dtype else x.new_empty((), dtype=dtype).expand(x.shape)

        if arguments.get("dtype") is None:
            qkv = tuple(cast(x) if is_torch(x) else x for x in qkv)
    # No size depends on the program's parameters, and no data says how long they must be.
    known = program.declared
    options = {name: value for name, value in arguments.items() if name not in known}
    if lacks_seed(options):
        options["dropout_seed"] = 0
    return prepare(program, _Shapes(real), qkv[0], qkv[1], qkv[2], options, learned)


def precompile(program: Program, qkv: tuple[Any, ...], arguments: Arguments) -> None:
    learned = None
    if is_torch(qkv[0]):
        from attnc import _autograd  # noqa: PLC0415 - PyTorch is optional

        if _autograd.is_needed((*qkv, *arguments.values())):
            names = (name for name, x in arguments.items() if getattr(x, "requires_grad", False))
            learned = tuple(filter(None, map(parameter_of, names)))
    # Sizing it loads the kernel, and refuses shapes that it cannot serve.
    _prepare(program, qkv, arguments, learned).workspace_bytes()


def with_each_kernel(
    program: Program, qkv: tuple[Any, ...], arguments: Arguments
) -> Iterator[Call]:
    """The call with each kernel that it or a smaller call may get."""
    if arguments.get("quantize") and not (program.bundle or arguments.get("always_quantize")):
        yield from with_each_kernel(program, qkv, {**arguments, "always_quantize": True})
        arguments = {**arguments, **_UNQUANTISED, "decode": arguments.get("decode") or False}
    arguments = without_tiny_default(arguments)
    yield (call := _prepare(program, qkv, arguments, None))
    is_implied = any(arguments.get(name) for name in ("split_size", "omit_sink")) or (
        arguments.get("page_table") is not None and not arguments.get("quantize")
    )
    if not (program.bundle or arguments.get("decode") is not None or is_implied):
        decodes = not call.kernel.info.decode
        changed = {"decode": decodes, **(_UNQUANTISED if decodes else {})}
        yield _prepare(program, qkv, {**arguments, **changed}, None)
