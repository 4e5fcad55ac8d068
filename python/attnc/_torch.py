"""The array library's part, on PyTorch."""

from typing import Any

import torch

from attnc import _capi
from attnc._arrays import INT32_MAX, NumpyArrays, check_kind, describe, is_aligned
from attnc._capi import Error

_TYPES = {
    "bf16": torch.bfloat16,
    "f16": torch.float16,
    "f32": torch.float32,
    "f64": torch.float64,
    "bool": torch.bool,
    "i32": torch.int32,
    "i64": torch.int64,
}
_NAMES = {dtype: name for name, dtype in _TYPES.items()}


class TorchArrays:
    def __init__(self, device: torch.device) -> None:
        if device.type not in ("cuda", "cpu"):
            raise Error(f"attnc takes CUDA and CPU tensors, not ones on {device}")
        self.device = device
        self.gpu: int | None = device.index if device.type == "cuda" else None

    def stream(self) -> int:
        return 0 if self.gpu is None else int(torch.cuda.current_stream(self.device).cuda_stream)

    def dtype_of(self, array: Any) -> str:
        return _NAMES.get(array.dtype, str(array.dtype))

    def convert(self, value: Any, dtype: str, name: str, saturate: bool = False) -> Any:
        target = _TYPES[dtype]
        if isinstance(value, torch.Tensor) and value.dtype == target:
            return value.detach().to(self.device)
        if not (isinstance(value, torch.Tensor) and value.is_cuda):
            host = NumpyArrays().convert(value, dtype, name, saturate).copy()
            tensor = torch.from_numpy(host.view("int16") if dtype == "bf16" else host)
            return tensor.view(target).to(self.device)

        is_bool = value.dtype == torch.bool
        check_kind(name, str(value.dtype), value.is_floating_point(), is_bool, dtype)
        if dtype == "i32" and value.element_size() >= 4:
            bounded = value.clamp(-INT32_MAX - 1, INT32_MAX)
            # Comparing waits for the GPU, which a graph cannot do.
            if not saturate and torch.cuda.is_current_stream_capturing():
                raise Error(f"'{name}' must be i32 in a CUDA graph, not {value.dtype}")
            if not saturate and not torch.equal(bounded, value):
                raise Error(f"'{name}' has values that do not fit i32")
            value = bounded
        return value.detach().to(self.device, target)

    def aligned(self, array: Any, width: int) -> Any:
        if array.shape[-1] == width and is_aligned(
            array.data_ptr(), array.shape, array.stride(), array.element_size()
        ):
            return array
        copy = array.new_zeros((*array.shape[:-1], width))
        copy[..., : array.shape[-1]] = array
        return copy

    def empty(self, shape: tuple[int, ...], dtype: str) -> Any:
        return torch.empty(shape, dtype=_TYPES[dtype], device=self.device)

    def describe(self, array: Any, dtype: str) -> _capi.Tensor:
        return describe(array.data_ptr(), dtype, array.shape, array.stride())

    def result(self, array: Any, dtype: str, like: Any) -> Any:
        return array

    def random_state(self) -> Any:
        # On the device, so that each replay of a graph draws anew.
        return torch.randint(0, 2**63 - 1, (2,), device=self.device)

    def wants_determinism(self) -> bool:
        return bool(torch.are_deterministic_algorithms_enabled())
