"""The array library's part, on PyTorch."""

import math
from collections.abc import Callable
from typing import Any

import torch

from attnc import _capi, _rounding
from attnc._arrays import INT32_MAX, NumpyArrays, check_kind, describe, is_aligned, swap
from attnc._capi import Error

TYPES = {
    "bf16": torch.bfloat16,
    "e4m3": torch.float8_e4m3fn,
    "f16": torch.float16,
    "f32": torch.float32,
    "f64": torch.float64,
    "bool": torch.bool,
    "i32": torch.int32,
    "i64": torch.int64,
}
_NAMES = {dtype: name for name, dtype in TYPES.items()}
PLAIN_TENSORS = frozenset({torch.Tensor, torch.nn.Parameter})
"""Subclasses may have no memory, or want to see each operation."""


def dense_strides(shape: tuple[int, ...], swapped: bool = False) -> tuple[int, ...]:
    if swapped:
        return swap(dense_strides(swap(shape)))
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step = step * size
    return tuple(reversed(strides))


def allocator(device: torch.device) -> Callable[[Any, Any, torch.dtype], torch.Tensor]:
    """`torch.empty_strided(shape, strides, dtype)` on that device, in half the time if it can."""

    def public(shape: Any, strides: Any, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    # Inductor's code allocates with these. That for CUDA takes the current device.
    direct = getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}", public)
    if device.type == "cpu" or torch.cuda.device_count() == 1:
        return direct
    index, current = device.index, torch._C._cuda_getDevice
    return lambda *sizes: (direct if current() == index else public)(*sizes)


class TorchArrays:
    def __init__(self, device: torch.device) -> None:
        if device.type not in ("cuda", "cpu"):
            raise Error(f"attnc takes CUDA and CPU tensors, not ones on {device}")
        self.device = device
        self.gpu: int | None = device.index if device.type == "cuda" else None

    def stream(self) -> int:
        return 0 if self.gpu is None else int(torch._C._cuda_getCurrentRawStream(self.gpu))

    def is_capturing(self) -> bool:
        return self.gpu is not None and bool(torch.cuda.is_current_stream_capturing())

    def dtype_of(self, array: Any) -> str:
        return _NAMES.get(array.dtype, str(array.dtype))

    def check_rounding(self, value: Any, dtype: str, name: str) -> None:
        if not (isinstance(value, torch.Tensor) and value.is_cuda):
            NumpyArrays().check_rounding(value, dtype, name)
            return
        # bf16 has the range of fp32, so the usual case of mixed precision needs no look.
        keeps_range = value.dtype == torch.float32 and dtype == "bf16"
        if keeps_range or not value.numel() or not _rounding.can_be_harmed(str(value.dtype), dtype):
            return
        # Looking waits for the GPU, which a graph cannot do.
        if self.is_capturing():
            raise Error(f"'{name}' must be {dtype} in a CUDA graph, not {value.dtype}")
        wide = value.detach().double()
        bottom = wide.nan_to_num(math.inf, math.inf, math.inf).min()
        top = wide.nan_to_num(-math.inf, -math.inf, -math.inf).max()
        ends = torch.stack([bottom, top]).tolist()
        _rounding.check(name, dtype, ends[0], ends[1], lambda: wide.cpu().numpy())

    def convert(self, value: Any, dtype: str, name: str, saturate: bool = False) -> Any:
        target = TYPES[dtype]
        if isinstance(value, torch.Tensor) and value.dtype == target:
            return value.detach().resolve_neg().to(self.device)
        if not (isinstance(value, torch.Tensor) and value.is_cuda):
            host = NumpyArrays().convert(value, dtype, name, saturate).copy()
            tensor = torch.from_numpy(host.view("int16") if dtype == "bf16" else host)
            return tensor.view(target).to(self.device)

        is_bool = value.dtype == torch.bool
        check_kind(name, str(value.dtype), value.is_floating_point(), is_bool, dtype)
        if dtype == "i32" and value.element_size() >= 4:
            bounded = value.clamp(-INT32_MAX - 1, INT32_MAX)
            # Comparing waits for the GPU, which a graph cannot do.
            if not saturate and self.is_capturing():
                raise Error(f"'{name}' must be i32 in a CUDA graph, not {value.dtype}")
            if not saturate and not torch.equal(bounded, value):
                raise Error(f"'{name}' has values that do not fit i32")
            value = bounded
        if dtype == "bf16" and value.dtype in (torch.float32, torch.float64):
            # A mask of fp32's lowest number must stay finite.
            bounded = value.clamp(-_rounding.LARGEST_BF16, _rounding.LARGEST_BF16)
            value = bounded.where(value.abs() <= torch.finfo(torch.float32).max, value)
        if dtype == "e4m3":
            value = value.float().clamp(-448, 448)  # PyTorch would give NaN beyond
        return value.detach().to(self.device, target)

    def aligned(self, array: Any, width: int) -> Any:
        if array.shape[-1] == width and is_aligned(
            array.data_ptr(), array.shape, array.stride(), array.element_size()
        ):
            return array
        copy = array.new_zeros((*array.shape[:-1], width))
        copy[..., : array.shape[-1]] = array
        return copy

    def empty(self, shape: tuple[int, ...], dtype: str, swapped: bool = False) -> Any:
        # Not a view, which autograd would not let the caller change in place.
        strides = dense_strides(shape, swapped)
        return torch.empty_strided(shape, strides, dtype=TYPES[dtype], device=self.device)

    def describe(self, array: Any, dtype: str) -> _capi.Tensor:
        return describe(array.data_ptr(), dtype, array.shape, array.stride())

    def result(self, array: Any, dtype: str, like: Any) -> Any:
        return array

    def random_state(self) -> Any:
        # On the device, so that each replay of a graph draws anew.
        return torch.randint(0, 2**63 - 1, (2,), device=self.device)

    def wants_determinism(self) -> bool:
        return bool(torch.are_deterministic_algorithms_enabled())
