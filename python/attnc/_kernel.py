"""A program's kernels: each is one bundle, with its modules on the devices that have used it."""

import ctypes
import functools
import hashlib
import itertools
import re
import weakref
from dataclasses import dataclass, field, make_dataclass
from typing import Any

from attnc import _capi, _fork, _native, _recent, _simulator
from attnc._native import Error
from attnc._options import BOUND, OPTION_NAMES

_BUNDLE_MAGIC = b"\x89attnc"
_BUNDLE_KEY = "bundle sha256 "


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
    grid: tuple[int, ...] = ()
    """If tiles follow the kernel's own order of tokens: its grid, outermost axis first."""
    grid_start: int = 0
    brick: tuple[int, ...] = ()


Variant: Any = make_dataclass(
    "Variant",
    [(option["name"], int, 0) for option in _native.OPTIONS if option["selects_kernel"]]
    + [("learned", tuple[str, ...], ()), ("emit", int, _capi.EMIT_SIMULATOR_BUNDLE)],
    frozen=True,
)
"""All that is fixed when a program is compiled: the fields of attnc_compile_options."""

_cuda_driver = _fork.awaited_lock()
"""Held while the CUDA driver starts or loads code, for which it takes locks of its own."""
GPU_MODULES: dict[tuple[int, bytes], _capi.Handle] = {}
"""By GPU and the bundle's digest. None is ever unloaded, since a kernel in flight or a captured
graph may need its code, and neither says when it is done."""
RECENT_PLANS: dict[int | None, _recent.RecentPlans] = {}
"""By GPU."""
_kernel_numbers = itertools.count()


_FLAG = re.compile(r"(?<![\w-])--((?:bwd-)?(?:block-[mn]|stages|warps)|quantize) (\d+|int8|fp8)")
"""As the planner suggests a choice that would work."""


def _as_keyword(flag: re.Match[str]) -> str:
    return f"{flag[1].replace('-', '_')}={flag[2] if flag[2].isdigit() else repr(flag[2])}"


@functools.cache
def cuda_device(index: int) -> tuple[_capi.Handle, int]:
    """The device, and the architecture to compile for."""
    with _cuda_driver:
        device, info = _capi.create("device", "device_open_cuda", index), _capi.DeviceInfo()
        # Allocating later could break the capture of a CUDA graph.
        memory = ctypes.c_void_p()
        _capi.call("device_allocate", device, ctypes.c_size_t(_recent.BYTES), ctypes.byref(memory))
        RECENT_PLANS.setdefault(index, _recent.RecentPlans(memory.value or 0))
    _capi.call("device_get_info", device, info)
    return device, info.compile_arch


class Kernel:
    def __init__(self, bundle: Any, owner: _capi.Handle, data: bytes) -> None:
        self.bundle, self._owner = bundle, owner
        self._digest = hashlib.sha256(data).digest()
        self.info = _capi.BundleInfo()
        _capi.call("bundle_get_info", bundle, self.info)
        self.parameters = self._read_parameters()
        self._learned = tuple(name for name, x in self.parameters.items() if x.learned)
        self.number = next(_kernel_numbers)
        self.workspaces: dict[Any, int] = {}
        """The sizes that calls have needed, under keys that the compiled call makes."""
        self.modules: dict[int | None, _capi.Handle] = {}

    @classmethod
    def from_source(cls, source: bytes, file_name: bytes, variant: Variant) -> "Kernel":
        try:
            output = _capi.Handle("output", _native.compile(source, file_name, variant))
        except Error as error:
            error.args = (_FLAG.sub(_as_keyword, str(error)),)
            raise
        library, size = _capi.library, ctypes.c_size_t()
        data = ctypes.string_at(library.attnc_output_data(output, ctypes.byref(size)), size.value)
        return cls(ctypes.c_void_p(library.attnc_output_bundle(output)), output, data)

    @classmethod
    def from_bundle(cls, data: bytes) -> "Kernel":
        bundle = _capi.create("bundle", "bundle_load", data, ctypes.c_size_t(len(data)))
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

    def learned_with(self, names: tuple[str, ...]) -> tuple[str, ...]:
        """A bundle writes all of its gradients, and the runtime refuses any other name."""
        return tuple(sorted({*names, *self._learned})) if names or self._learned else ()

    def module(self, gpu: int | None) -> _capi.Handle:
        """On that GPU, or on the simulator for None."""
        if gpu not in self.modules:
            self.modules.setdefault(gpu, self._load(gpu))
        return self.modules[gpu]

    def _load(self, gpu: int | None) -> _capi.Handle:
        device = _simulator.device(self.info.arch) if gpu is None else cuda_device(gpu)[0]
        load = functools.partial(_capi.create, "module", "module_load", device, self.bundle)
        if gpu is None:
            return load()
        with _cuda_driver:
            if (key := (gpu, self._digest)) not in GPU_MODULES:
                GPU_MODULES[key] = load()
            return GPU_MODULES[key]


class Program:
    """Source, which is compiled on demand for each variant that calls need, or one bundle.

    The compiled call reads the attributes.
    """

    def __init__(self, contents: bytes, file_name: bytes) -> None:
        self.source, self.file_name = contents, file_name
        self.kernels: dict[Variant, Kernel] = {}
        self.chosen: dict[Any, Kernel] = {}
        """What `choose` has answered, under keys that the compiled call makes."""
        self._compiling = _fork.Lock()
        self.bundle = Kernel.from_bundle(contents) if contents.startswith(_BUNDLE_MAGIC) else None
        self.bundle_info = ctypes.addressof(self.bundle.info) if self.bundle else None

        # Compiling for any problem finds the program's errors and its parameters.
        sample = self.bundle or self.kernel(Variant(_native.DTYPES["bf16"], 64, 64))
        self.parameters, self.is_unnormalized = sample.parameters, bool(sample.info.unnormalized)
        self.declared = {
            keyword: (name, _native.DTYPES[parameter.dtype], parameter.in_mask)
            for name, parameter in self.parameters.items()
            for keyword in {name, BOUND + name} - OPTION_NAMES
        }
        """By each keyword that binds a parameter."""
        self.mask_has_parameters = any(x.in_mask for x in self.parameters.values())
        sizes = {size for parameter in self.parameters.values() for size in parameter.sizes}
        self.is_sized_by_q_len, self.is_sized_by_kv_len = "q_len" in sizes, "kv_len" in sizes

        self.key = (
            _BUNDLE_KEY + hashlib.sha256(contents).hexdigest()
            if self.bundle
            else contents.decode(errors="backslashreplace")
        )
        """What names the program in PyTorch's graphs, and so in every process."""
        # The first program with this key answers to it, so that one must live as long as this.
        first = _BY_KEY.setdefault(self.key, self)
        self._first = None if first is self else first

    def no_such_parameter(self, keyword: str) -> str:
        known = f"; it has {', '.join(self.parameters)}" if self.parameters else ""
        return f"the program has no parameter '{keyword.removeprefix(BOUND)}'{known}"

    @staticmethod
    def arch_of(gpu: int | None) -> int:
        """0 for the simulator's default."""
        return 0 if gpu is None else cuda_device(gpu)[1]

    def choose(
        self, options: dict[str, int], learned: tuple[str, ...] | None, gpu: int | None
    ) -> Kernel:
        """`options` are those that select a kernel."""
        if self.bundle:
            return self.bundle
        if gpu is not None:
            options = {"arch": self.arch_of(gpu), **options, "emit": _capi.EMIT_BUNDLE}
        return self.kernel(Variant(**options, learned=tuple(sorted(set(learned or ())))))

    def kernel(self, variant: Variant) -> Kernel:
        if variant not in self.kernels:
            with self._compiling:
                if variant not in self.kernels:
                    self.kernels[variant] = Kernel.from_source(self.source, self.file_name, variant)
        return self.kernels[variant]


_BY_KEY: "weakref.WeakValueDictionary[str, Program]" = weakref.WeakValueDictionary()


def from_text(source: str) -> Program:
    return Program(source.encode(errors="replace"), b"<source>")


@functools.lru_cache(maxsize=1024)
def by_key(key: str) -> Program:
    """From a program's text, or a loaded bundle's key."""
    if (found := _BY_KEY.get(key)) is not None:
        return found
    if key.startswith(_BUNDLE_KEY):
        raise Error(f"this graph needs the {key}; load it with attnc.load, and keep the result")
    return from_text(key)
