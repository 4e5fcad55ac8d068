"""One bundle, and its modules on the devices that have used it."""

import ctypes
import functools
import hashlib
from dataclasses import asdict, dataclass, field
from typing import Any

from attnc import _capi, _fork, _simulator


@dataclass(frozen=True)
class Parameter:
    """A scalar or a captured tensor that a program declares."""

    name: str
    dtype: str
    sizes: tuple[int | str, ...]
    """Empty for a scalar."""
    default: float | None
    in_mask: bool
    learned: bool = False
    """Whether a bundle gives its gradient."""


@dataclass(frozen=True)
class Tiles:
    """A call's tiles, summed over sequences and query heads."""

    block_m: int
    block_n: int
    full: int
    partial: int
    empty: int
    classes: bytes = field(repr=False)
    """Those of one sequence and head, row by row: 0 for empty, 1 for full and 3 for partial."""


@dataclass(frozen=True)
class Variant:
    """All that is fixed when a program is compiled. The names are those of the C options."""

    dtype: int
    head_dim: int
    v_head_dim: int
    packed: bool = False
    list_block_q: int = 0
    list_block_kv: int = 0
    block_m: int = 0
    block_n: int = 0
    stages: int = 0
    warps: int = 0
    bwd_block_m: int = 0
    bwd_block_n: int = 0
    bwd_stages: int = 0
    bwd_warps: int = 0
    dropout: bool = False
    backward: bool = False
    deterministic: bool = False
    paged: bool = False
    decode: bool = False
    quantize: int = 0
    q_dtype: int = 0
    kv_dtype: int = 0
    learned: tuple[str, ...] = ()
    arch: int = 90
    emit: int = _capi.EMIT_SIMULATOR_BUNDLE


_driver = _fork.awaited_lock()
"""Held while the CUDA driver starts or loads code, for which it takes locks of its own."""
GPU_MODULES: dict[tuple[int, bytes], _capi.Handle] = {}
"""By GPU and the bundle's digest. None is ever unloaded, since a kernel in flight or a captured
graph may need its code, and neither says when it is done."""


@functools.cache
def cuda_device(index: int) -> tuple[_capi.Handle, int]:
    """The device, and the architecture to compile for."""
    with _driver:
        device, info = _capi.Handle("device", "device_open_cuda", index), _capi.DeviceInfo()
    _capi.call("device_get_info", device, info)
    return device, info.compile_arch


class Kernel:
    def __init__(self, bundle: Any, owner: _capi.Handle, data: bytes) -> None:
        self.bundle, self._owner = bundle, owner
        self._digest = hashlib.sha256(data).digest()
        self.info = _capi.BundleInfo()
        _capi.call("bundle_get_info", bundle, self.info)
        self.parameters = self._read_parameters()
        self._modules: dict[int | None, _capi.Handle] = {}

    @classmethod
    def from_source(cls, source: bytes, file_name: bytes, variant: Variant) -> "Kernel":
        numbers = asdict(variant)
        names = [name.encode() for name in numbers.pop("learned")]
        for name, value in numbers.items():
            if not isinstance(value, int) or not 0 <= value < 2**31:
                raise _capi.Error(f"{name} must be a positive 32-bit integer, not {value!r}")
        options = _capi.CompileOptions(file_name=file_name, use_cache=True, **numbers)
        options.learned, options.learned_count = (ctypes.c_char_p * len(names))(*names), len(names)
        output = _capi.Handle("output", "compile", source, ctypes.c_size_t(len(source)), options)
        library, size = _capi.library(), ctypes.c_size_t()
        data = ctypes.string_at(library.attnc_output_data(output, ctypes.byref(size)), size.value)
        return cls(ctypes.c_void_p(library.attnc_output_bundle(output)), output, data)

    @classmethod
    def from_bundle(cls, data: bytes) -> "Kernel":
        bundle = _capi.Handle("bundle", "bundle_load", data, ctypes.c_size_t(len(data)))
        return cls(bundle, bundle, data)

    def _read_parameters(self) -> dict[str, Parameter]:
        found = {}
        for index in range(self.info.parameter_count):
            raw = _capi.Parameter()
            _capi.call("bundle_get_parameter", self.bundle, index, raw)
            pairs = zip(raw.size_names[: raw.rank], raw.sizes, strict=False)
            found[raw.name.decode()] = Parameter(
                name=raw.name.decode(),
                dtype=_capi.DTYPE_NAMES[raw.dtype],
                sizes=tuple(name.decode() if name else size for name, size in pairs),
                default=raw.default_value if raw.has_default else None,
                in_mask=bool(raw.in_mask),
                learned=bool(raw.learned),
            )
        return found

    def learned_with(self, names: tuple[str, ...]) -> list[str]:
        """A bundle writes all of its gradients, and the runtime refuses any other name."""
        return sorted({*names, *(name for name, p in self.parameters.items() if p.learned)})

    def module(self, gpu: int | None) -> _capi.Handle:
        """On that GPU, or on the simulator for None."""
        if gpu not in self._modules:
            self._modules.setdefault(gpu, self._load(gpu))
        return self._modules[gpu]

    def _load(self, gpu: int | None) -> _capi.Handle:
        device = _simulator.device(self.info.arch) if gpu is None else cuda_device(gpu)[0]
        load = functools.partial(_capi.Handle, "module", "module_load", device, self.bundle)
        if gpu is None:
            return load()
        with _driver:
            if (key := (gpu, self._digest)) not in GPU_MODULES:
                GPU_MODULES[key] = load()
            return GPU_MODULES[key]
