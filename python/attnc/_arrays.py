"""What the binding needs from an array library, and its implementation on NumPy."""

import sys
from typing import Any, Protocol

import numpy as np

from attnc import _capi, _rounding
from attnc._capi import Error

INT32_MAX = 2**31 - 1


class Arrays(Protocol):
    gpu: int | None
    """The device's index, or None for the host."""

    def stream(self) -> int: ...

    def is_capturing(self) -> bool:
        """Whether launches go into a CUDA graph."""

    def dtype_of(self, array: Any) -> str:
        """attnc's name for it, if it has one."""

    def convert(self, value: Any, dtype: str, name: str, saturate: bool = False) -> Any:
        """As an array on this device. Integers that do not fit are refused, or saturated."""

    def check_rounding(self, value: Any, dtype: str, name: str) -> None:
        """Refuses an array that `convert` would change by more than ordinary rounding."""

    def aligned(self, array: Any, width: int) -> Any:
        """As it is if kernels can read it, else a copy. Zeros pad its last size to `width`."""

    def empty(self, shape: tuple[int, ...], dtype: str, swapped: bool = False) -> Any:
        """With `swapped`, dimension 2 comes before dimension 1 in memory."""

    def describe(self, array: Any, dtype: str) -> _capi.Tensor: ...

    def result(self, array: Any, dtype: str, like: Any) -> Any:
        """An output in the form that the caller expects, given Q."""

    def random_state(self) -> Any:
        """Two fresh i64 from the library's own generator."""

    def wants_determinism(self) -> bool: ...


def is_torch(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def swap(sizes: Any) -> tuple[int, ...]:
    """Turns four sizes or strides in the order bshd into bhsd, and back."""
    return sizes[0], sizes[2], sizes[1], sizes[3]


def describe(address: int, dtype: str, shape: Any, strides: Any) -> _capi.Tensor:
    if len(shape) > 4:
        raise Error(f"a tensor has {len(shape)} dimensions; the most is 4")
    return _capi.Tensor(
        data=address,
        dtype=_capi.DTYPES[dtype],
        rank=len(shape),
        shape=tuple(shape),
        strides=tuple(strides),
    )


def is_aligned(address: int, shape: Any, strides: Any, itemsize: int) -> bool:
    """Strides count elements."""
    outer, unit = zip(shape[:-1], strides[:-1], strict=True), min(8 * itemsize, 16)
    return (
        address % unit == 0
        and strides[-1] == 1
        and all(
            size <= 1 or (stride >= 0 and stride * itemsize % unit == 0) for size, stride in outer
        )
    )


def check_kind(name: str, source: str, is_float: bool, is_bool: bool, dtype: str) -> None:
    if dtype == "e4m3" and "int" in source:
        raise Error(f"'{name}' is {source}; view raw bytes as float8_e4m3fn, or give floats")
    if (is_float and dtype in ("i32", "i64")) or (dtype == "bool" and not is_bool):
        raise Error(f"'{name}' must be {dtype}, not {source}")


def round_to_bf16(array: Any) -> Any:
    """The bits of the nearest bf16, ties to even."""
    with np.errstate(over="ignore", invalid="ignore"):
        wide = array.astype(np.float64)
        # A mask of fp32's lowest number must stay finite.
        bounded = np.clip(wide, -_rounding.LARGEST_BF16, _rounding.LARGEST_BF16)
        fraction, exponent = np.frexp(np.where(np.abs(wide) < 2.0**128, bounded, wide))
        kept = 8 - np.maximum(-125 - exponent, 0)  # subnormals have fewer bits
        rounded = np.ldexp(np.rint(np.ldexp(fraction, kept)), exponent - kept).astype(np.float32)
    return (np.asarray(rounded).view(np.uint32) >> 16).astype(np.uint16)


def round_to_e4m3(array: Any) -> Any:
    """The bits of the nearest E4M3, ties to even. It saturates at 448."""
    magnitude = np.fmin(np.abs(array.astype(np.float64)), 448)
    exponent = np.frexp(np.fmax(magnitude, 2.0**-6))[1] - 1
    bits = (exponent + 6) * 8 + np.rint(np.ldexp(magnitude, 3 - exponent))
    return (np.where(np.isnan(array), 0x7F, bits) + 0x80 * np.signbit(array)).astype(np.uint8)


def is_e4m3(array: Any) -> bool:
    """In PyTorch, or in NumPy through ml_dtypes."""
    return str(array.dtype).endswith("float8_e4m3fn")


def _on_host(value: Any) -> Any:
    if is_torch(value):
        value = value.detach().cpu()
        value = value.double() if value.is_floating_point() else value
    return np.asarray(value)


class NumpyArrays:
    """NumPy has neither bf16 nor E4M3, so those are held as their bits."""

    gpu: int | None = None
    _TYPES: dict[str, Any] = {  # noqa: RUF012
        "bf16": np.uint16,
        "e4m3": np.uint8,
        "f16": np.float16,
        "f32": np.float32,
        "f64": np.float64,
        "bool": np.bool_,
        "i32": np.int32,
        "i64": np.int64,
    }

    def stream(self) -> int:
        return 0

    def is_capturing(self) -> bool:
        return False

    def dtype_of(self, array: Any) -> str:
        names = {"float16": "f16", "bfloat16": "bf16", "float32": "f32"}
        return names.get(array.dtype.name, str(array.dtype.name))

    def check_rounding(self, value: Any, dtype: str, name: str) -> None:
        if _rounding.can_be_harmed(str(getattr(value, "dtype", "")), dtype):
            values = _on_host(value).astype(np.float64, copy=False)
            finite = values[np.isfinite(values)]
            ends = float(finite.min(initial=np.inf)), float(finite.max(initial=-np.inf))
            _rounding.check(name, dtype, *ends, lambda: finite)

    def convert(self, value: Any, dtype: str, name: str, saturate: bool = False) -> Any:
        array = _on_host(value)
        if is_e4m3(array):
            array = array.astype(np.float32)
        is_bf16 = array.dtype.name == "bfloat16"
        if array.dtype.kind not in "biuf" and not is_bf16:
            raise Error(f"'{name}' must be {dtype}, not {array.dtype}")
        is_float = (is_bf16 or array.dtype.kind == "f") and array.size > 0
        check_kind(name, array.dtype.name, is_float, array.dtype.kind == "b", dtype)
        if dtype == "bf16":
            return array.view(np.uint16) if is_bf16 else round_to_bf16(array)
        if dtype == "e4m3":
            return round_to_e4m3(array)
        target = self._TYPES[dtype]
        if dtype[0] == "i" and array.size and not np.can_cast(array.dtype, target):
            limits = np.iinfo(target)
            if saturate:
                array = np.clip(array.astype(np.float64), limits.min, limits.max)
            elif int(array.min()) < limits.min or int(array.max()) > limits.max:
                raise Error(f"'{name}' has values that do not fit {dtype}")
        with np.errstate(over="ignore"):
            return np.require(array, target, "A")

    def aligned(self, array: Any, width: int) -> Any:
        strides = [stride / array.itemsize for stride in array.strides]
        if array.shape[-1] == width and is_aligned(
            array.ctypes.data, array.shape, strides, array.itemsize
        ):
            return array
        copy = np.zeros((*array.shape[:-1], width), array.dtype)
        copy[..., : array.shape[-1]] = array
        return copy

    def empty(self, shape: tuple[int, ...], dtype: str, swapped: bool = False) -> Any:
        if swapped:
            return self.empty(swap(shape), dtype).swapaxes(1, 2)
        array = np.empty(shape, self._TYPES[dtype])
        array.reshape(-1).view(np.uint8).fill(0xFF)  # the simulator's memory starts poisoned
        return array

    def describe(self, array: Any, dtype: str) -> _capi.Tensor:
        strides = [stride // array.itemsize for stride in array.strides]
        return describe(array.ctypes.data, dtype, array.shape, strides)

    def random_state(self) -> Any:
        return np.random.randint(0, 2**63 - 1, 2, np.int64)

    def wants_determinism(self) -> bool:
        return False

    def result(self, array: Any, dtype: str, like: Any) -> Any:
        if dtype != "bf16":
            return array
        if like.dtype.name == "bfloat16":
            return array.view(like.dtype)
        return (array.astype(np.uint32) << 16).view(np.float32)


def allocate(arrays: Arrays, size: int) -> tuple[Any, int]:
    """That many bytes, and their address."""
    memory = arrays.empty(((size + 7) // 8,), "i64")
    return memory, arrays.describe(memory, "i64").data


def arrays_for(q: Any) -> Arrays:
    if is_torch(q):
        from attnc._torch import TorchArrays  # noqa: PLC0415 - PyTorch is optional

        return TorchArrays(q.device)
    return NumpyArrays()


def common_dtype(matrices: dict[str, Any], chosen: str | None) -> str:
    """What to compute in: the `dtype` option, else that of all the matrices but those in E4M3."""
    title, first = next(iter(matrices.items()))
    for name, array in matrices.items():
        if not (is_torch(array) or isinstance(array, np.ndarray)):
            raise Error(f"{name} must be a NumPy array or a PyTorch tensor, not {type(array)}")
        if is_torch(array) != is_torch(first) or (is_torch(first) and array.device != first.device):
            raise Error(f"{name} and {title} must be of one library and on one device")
    wide = {name: array for name, array in matrices.items() if not is_e4m3(array)}
    if not (wide or chosen):
        return "bf16"
    title, first = next(iter((wide or matrices).items()))
    for name, array in wide.items():
        if not chosen and array.dtype != first.dtype:
            raise Error(f"{name} is {array.dtype}, but {title} is {first.dtype}")
    dtype = chosen.replace("fp", "f") if chosen else arrays_for(first).dtype_of(first)
    if dtype not in ("bf16", "f16", "f32"):
        raise Error(
            f"{title} is {first.dtype}, but attnc computes in bf16, fp16 or fp32;"
            " pass dtype= to round"
        )
    return dtype
