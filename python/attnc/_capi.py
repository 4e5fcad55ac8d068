"""The parts of the C interfaces that are outside the path of a call, through ctypes.

A test compares each struct's layout with that in the C headers.
"""

import ctypes
import struct
import weakref
from ctypes import POINTER, c_char_p, c_double, c_int32, c_int64, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from attnc import _interruption, _native
from attnc._native import Error

DTYPES = _native.DTYPES
DTYPE_NAMES = {number: name for name, number in DTYPES.items()}
EMIT_BUNDLE, EMIT_SIMULATOR_BUNDLE = 0, 1


class Struct(ctypes.Structure):
    def __init__(self, **fields: Any) -> None:
        super().__init__(struct_size=ctypes.sizeof(self), **fields)


def _fields(**groups: Any) -> list[tuple[str, Any]]:
    return [("struct_size", c_size_t), *groups.items()]


def _all(kind: Any, names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), kind)


class Tensor(Struct):
    _fields_ = _fields(
        data=c_void_p, dtype=c_int32, rank=c_int32, shape=c_int64 * 4, strides=c_int64 * 4
    )


_VIEWS = [struct.Struct("NPii" + f"{rank}q{32 - 8 * rank}x" * 2) for rank in range(5)]


def view(address: int, dtype: int, shape: Any, strides: Any) -> bytes:
    """The bytes of a `Tensor`, which take a fraction of its time to make."""
    packer = _VIEWS[len(shape)]
    return packer.pack(packer.size, address, dtype, len(shape), *shape, *strides)


View = c_char_p
"""A pointer to what `view` gives."""


class MergeCall(Struct):
    _fields_ = _fields(
        **_all(View, "part_outs part_lses out lse"),
        stream=c_void_p,
        **_all(POINTER(View), "outs lses"),
        part_count=c_size_t,
        workspace=c_void_p,
        workspace_bytes=c_size_t,
    )


_PROBLEM = "arch dtype head_dim v_head_dim packed list_block_q list_block_kv"
_TRAINING = "dropout backward deterministic"
_TILES = "block_m block_n stages warps"
_BWD_TILES = "bwd_block_m bwd_block_n bwd_stages bwd_warps"


class BundleInfo(Struct):
    _fields_ = _fields(
        **_all(c_int32, f"format_version {_PROBLEM} {_TILES}"),
        **_all(c_int32, "shared_bytes shared_limit parameter_count"),
        **_all(c_int32, f"{_TRAINING} {_BWD_TILES} bwd_shared_bytes"),
        **_all(c_int32, "portable bwd_portable arch_count paged decode"),
        **_all(c_int32, "decode_block_m decode_stages decode_warps decode_shared_bytes"),
        **_all(c_int32, "quantize q_dtype kv_dtype token_scales writer scaled_rows"),
        **_all(c_int32, "max_scores statistics tangents unnormalized"),
    )


class Parameter(Struct):
    _fields_ = _fields(
        name=c_char_p,
        **_all(c_int32, "dtype rank"),
        sizes=c_int64 * 4,
        size_names=c_char_p * 4,
        **_all(c_int32, "in_mask has_default"),
        default_value=c_double,
        learned=c_int32,
    )


class DeviceInfo(Struct):
    _fields_ = _fields(
        name=c_char_p, **_all(c_int32, "arch multiprocessors shared_limit compile_arch")
    )


Warn = ctypes.CFUNCTYPE(None, c_void_p, c_char_p)
OnLargeCall = ctypes.CFUNCTYPE(c_int32, c_void_p, c_char_p)


class SimulatorOptions(Struct):
    _fields_ = _fields(
        **_all(c_int32, "arch multiprocessors shared_limit"),
        seed=c_uint64,
        warn=Warn,
        user=c_void_p,
        on_large_call=OnLargeCall,
    )


class TileReport(Struct):
    _fields_ = _fields(
        **_all(c_int64, "full partial empty"),
        classes=c_void_p,
        class_capacity=c_size_t,
        **_all(c_int32, "sequence head block_m block_n"),
        **_all(c_int64, "q_rows kv_rows"),
        **_all(c_int32, "grid_rank grid_start"),
        **_all(c_int32 * 8, "grid brick"),
        **_all(c_int64, "q_first kv_first"),
    )


class Fault(Struct):
    _fields_ = _fields(cause=c_char_p, sequence=c_int32)


class JudgeOptions(Struct):
    _fields_ = _fields(**_all(c_int32, "head_dim v_head_dim"), rows=c_int64, foreign=c_int32)


class Verdict(Struct):
    _fields_ = _fields(passed=c_int32, **_all(c_char_p, "text json"))


library = ctypes.CDLL(str(Path(_native.__file__).with_name("libattnc_compiler.so.1")))
"""The compiler's library, which also brings in the runtime's functions."""
library.attnc_last_error.restype = c_char_p
library.attnc_output_bundle.restype = c_void_p
library.attnc_output_data.restype = c_void_p


def _passed(argument: Any) -> Any:
    if isinstance(argument, _native.Call):
        return c_void_p(argument.address)
    return ctypes.byref(argument) if isinstance(argument, Struct) else argument


def call(name: str, *arguments: Any) -> None:
    """Calls attnc_NAME, passing structs by pointer."""
    _interruption.allow(library)
    status = getattr(library, f"attnc_{name}")(*map(_passed, arguments))
    _interruption.raise_pending()
    if status != 0:
        raise Error(library.attnc_last_error().decode(errors="replace"))


class Handle:
    """Freed by attnc_KIND_free when this is collected."""

    def __init__(self, kind: str, address: int | None) -> None:
        self.address, self._as_parameter_ = address, c_void_p(address)
        free = getattr(library, f"attnc_{kind}_free")
        # At exit the CUDA driver may be gone already.
        finalizer: Any = weakref.finalize(self, free, self._as_parameter_)
        finalizer.atexit = False


def create(kind: str, function: str, *arguments: Any) -> Handle:
    """What attnc_FUNCTION gives through its last parameter."""
    result = c_void_p()
    call(function, *arguments, ctypes.byref(result))
    return Handle(kind, result.value)
