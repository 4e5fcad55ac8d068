"""What a call needs from an array library, and the rules that are the same for all of them."""

import numbers
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from attnc import _capi
from attnc._native import DTYPES, Error
from attnc._results import dense_strides

INT32_MAX = 2**31 - 1
FLOAT8 = {"e4m3": 448, "e5m2": 57344}
"""The largest finite number of each."""
_SHORT_NAMES = {
    "bfloat16": "bf16",
    "float8_e4m3fn": "e4m3",
    "float8_e5m2": "e5m2",
    "float16": "f16",
    "float32": "f32",
    "float64": "f64",
    "bool": "bool",
    "int32": "i32",
    "int64": "i64",
}


def is_torch(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _dtype_name(array: Any) -> str:
    """As NumPy would name it, which leaves out the byte order."""
    dtype = getattr(array, "dtype", "")
    return getattr(dtype, "name", None) or str(dtype).removeprefix("torch.")


def short_name(array: Any) -> str:
    """What attnc calls its dtype, or nothing. NumPy has the narrow floats through ml_dtypes."""
    return _SHORT_NAMES.get(_dtype_name(array), "")


def by_number(types: dict[str, Any]) -> tuple[Any, ...]:
    """A library's dtypes, each at the place of its attnc_dtype."""
    return (None, *(types[name] for name in sorted(DTYPES, key=DTYPES.__getitem__)))


def check_kind(name: str, source: str, is_float: bool, is_bool: bool, dtype: str) -> None:
    if dtype in FLOAT8 and "int" in source:
        known = next(long for long, short in _SHORT_NAMES.items() if short == dtype)
        raise Error(f"'{name}' is {source}; view raw bytes as {known}, or give floats")
    if (is_float and dtype in ("i32", "i64")) or (dtype == "bool" and not is_bool):
        raise Error(f"'{name}' must be {dtype}, not {source}")


def _refuse_bits(pattern: str, name: str, array: Any) -> None:
    """Refuses integers that can only be a narrow float's bits, since NumPy lacks bf16."""
    if re.fullmatch(pattern, _dtype_name(array)):
        raise Error(
            f"'{name}' is {array.dtype};"
            " view raw bytes as float8_e4m3fn or bfloat16, or give floats"
        )


def require_floats(**arrays: Any) -> None:
    """For activations and their gradients. Other checks refuse what is no array."""
    for name, array in arrays.items():
        _refuse_bits(r"u?int\d+|bool", name, array)


def _require_array(name: str, value: Any) -> None:
    if not (is_torch(value) or isinstance(value, np.ndarray)):
        raise Error(f"{name} must be a NumPy array or a PyTorch tensor, not {type(value)}")
    if getattr(value, "is_nested", False):
        raise Error(f"{name} is nested, so q, k and v must all have the layout torch.jagged")
    if type(value).__name__ == "DTensor":
        raise Error(f"{name} is a DTensor, which only a call and its autograd take")


def common_dtype(matrices: dict[str, Any], chosen: str | None) -> str:
    """What to compute in: the `dtype` option, else that of all the matrices but the 8-bit ones."""
    title, first = next(iter(matrices.items()))
    for name, array in matrices.items():
        _require_array(name, array)
        if is_torch(array) != is_torch(first) or (is_torch(first) and array.device != first.device):
            raise Error(f"{name} and {title} must be of one library and on one device")
    if chosen:
        return chosen.replace("fp", "f")
    wide = {name: array for name, array in matrices.items() if short_name(array) not in FLOAT8}
    if not wide:
        return "bf16"
    title, first = next(iter(wide.items()))
    for name, array in wide.items():
        if array.dtype != first.dtype:
            raise Error(f"{name} is {array.dtype}, but {title} is {first.dtype}")
    if (dtype := short_name(first)) not in ("bf16", "f16", "f32"):
        raise Error(
            f"{title} is {first.dtype}, but attnc computes in bf16, fp16 or fp32;"
            " pass dtype= to round"
        )
    return dtype


class Arrays(ABC):
    """An array library on one device.

    The compiled call reads the attributes. It turns to the methods only for an input that it
    cannot take as it is, and they convert the input or raise.
    """

    def __init__(
        self,
        gpu: int | None,
        dlpack_device: tuple[int, int],
        types: tuple[Any, ...],
        allocate: Callable[[tuple[int, ...], tuple[int, ...], Any], Any],
        stream: Callable[[], int],
    ) -> None:
        self.gpu = gpu
        """The device's index, or None for the host."""
        self.dlpack_device = dlpack_device
        """The type and index of the tensors that can be read in place. No tensor has type 0."""
        self.types = types
        self.allocate = allocate
        """Takes a shape, strides that leave no gaps, and one of `types`."""
        self.stream = stream
        self.checks_tables = gpu is None
        """Whether every table of lengths is read on the host. On a GPU that would wait for it."""

    @abstractmethod
    def convert(self, value: Any, dtype: str, name: str, saturate: bool = False) -> Any:
        """As an array on this device. Integers that do not fit are refused, or saturated."""

    @abstractmethod
    def check_rounding(self, value: Any, dtype: str, name: str) -> None:
        """Refuses an array that `convert` would change by more than ordinary rounding."""

    @abstractmethod
    def padded_copy(self, array: Any, width: int) -> Any:
        """A dense copy. Zeros pad its last size to `width`."""

    @abstractmethod
    def random_state(self) -> Any:
        """Two fresh i64 from the library's own generator."""

    def is_capturing(self) -> bool:
        """Whether launches go into a CUDA graph."""
        return False

    def wants_determinism(self) -> bool:
        return False

    def version_of(self, array: Any) -> Any:
        """Equal for two arrays only if their contents are. None if that cannot be told."""
        if is_torch(array):
            return None
        array = np.asarray(array)
        return array.dtype, array.shape, array.tobytes()

    def mark_written(self, arrays: list[Any]) -> None:  # noqa: B027 - NumPy keeps no record
        """Tells the library that a kernel has changed the caller's arrays."""

    def result(self, array: Any, like: Any) -> Any:
        """An output in the form that the caller expects, given Q."""
        return array

    def empty(self, shape: tuple[int, ...], dtype: str) -> Any:
        return self.allocate(shape, dense_strides(shape), self.types[DTYPES[dtype]])

    def describe(self, array: Any, name: str) -> tuple[int, int, tuple[int, ...], tuple[int, ...]]:
        """Its address, its attnc_dtype or 0, its shape, and its strides in elements."""
        if array.ndim > 4:
            raise Error(f"{name} has {array.ndim} dimensions, {list(array.shape)}; the most is 4")
        dtype = DTYPES.get(short_name(array), 0)
        if is_torch(array):
            return array.data_ptr(), dtype, tuple(array.shape), array.stride()
        strides = tuple(stride // array.itemsize for stride in array.strides)
        return array.ctypes.data, dtype, array.shape, strides

    def locate(self, array: Any, name: str, is_written: bool) -> tuple[int, int, Any, Any]:
        """As `describe`, but a library refuses all that a kernel cannot use where it lies."""
        return self.describe(array, name)

    def view(self, array: Any, name: str, is_written: bool = False) -> bytes:
        """An attnc_tensor of the array itself."""
        address, dtype, shape, strides = self.locate(array, name, is_written)
        if not dtype:
            raise Error(f"{name} is {array.dtype}, which attnc does not take")
        if len(shape) > 4:
            raise Error(f"{name} has {len(shape)} dimensions, {list(shape)}; the most is 4")
        return _capi.view(address, dtype, shape, strides)

    def computed_in(self, q: Any, k: Any, v: Any, chosen: str | None) -> int:
        require_floats(q=q, k=k, v=v)
        return DTYPES[common_dtype({"q": q, "k": k, "v": v}, chosen)]

    def activation(self, value: Any, dtype: str, name: str) -> Any:
        """Converts Q, K, V, a result, or a result's gradient."""
        _require_array(name, value)
        require_floats(**{name: value})
        return self.convert(value, dtype, name)

    def operand(self, value: Any, dtype: str, name: str, saturate: bool) -> Any:
        """A float for a number that the host can see, and otherwise the converted array."""
        if isinstance(value, numbers.Real | np.bool_):
            try:
                return float(value)
            except OverflowError:
                raise Error(f"{value} is too large for a scalar") from None
        if dtype in ("bf16", "f16"):
            _refuse_bits(r"u?int16", name, value)
        on_host = isinstance(value, np.ndarray) or (is_torch(value) and not value.is_cuda)
        if on_host and value.ndim == 0:
            return float(value.item())
        array = self.convert(value, dtype, name, saturate)
        self.check_rounding(value, dtype, name)
        return array

    def whole_counts(self, indices: Any) -> Any:
        """The counts of a block list in which every entry counts."""
        # All heads share them, so they never keep the lists of heads apart.
        sizes = (1 if i == 1 else n for i, n in enumerate(indices.shape[:-1]))
        counts = self.empty(tuple(sizes), "i32")
        counts[...] = indices.shape[-1] if indices.ndim else 0
        return counts

    def longest_packed(self, starts: Any, name: str, total: int) -> int | None:
        """None for a table that has no sequence, or that the runtime will refuse for its shape."""
        if starts.ndim != 1 or len(starts) < 2:
            return None
        lengths = starts[1:] - starts[:-1]
        if starts[0] != 0 or lengths.min() < 0 or starts[-1] > total:
            raise Error(f"{name} must rise from 0 to at most the {total} rows")
        return int(lengths.max())

    def longest_paged(self, lengths: Any, table: Any, page_size: int) -> int | None:
        """Likewise."""
        if table.ndim != 2 or lengths.ndim != 1 or len(lengths) == 0:
            return None
        longest, room = int(lengths.max()), table.shape[1] * page_size
        if lengths.min() < 0 or longest > room:
            raise Error(f"kv_lens must be from 0 to the {room} keys that page_table has room for")
        return longest
