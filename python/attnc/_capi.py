"""The C interfaces, through ctypes."""

import ctypes
import functools
import os
import weakref
from ctypes import POINTER, c_char_p, c_double, c_int32, c_int64, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from attnc import _interruption

DTYPES = {"bf16": 1, "f16": 2, "f32": 3, "bool": 4, "i32": 5, "i64": 6, "f64": 7, "e4m3": 8}
DTYPE_NAMES = {number: name for name, number in DTYPES.items()}
QUANTIZE = {None: 0, "int8": 1, "fp8": 2}
EMIT_BUNDLE, EMIT_SIMULATOR_BUNDLE = 0, 1


class Error(ValueError):
    """An input that attnc refuses, or a failure of the device."""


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


class Value(Struct):
    _fields_ = _fields(name=c_char_p, number=c_double, tensor=POINTER(Tensor))


class Plan(Struct):
    _fields_ = _fields(memory=c_void_p, bytes=c_size_t, identity=c_uint64 * 4)


class Call(Struct):
    _fields_ = _fields(
        **_all(POINTER(Tensor), "q k v out lse"),
        **_all(POINTER(Value), "scale bindings"),
        binding_count=c_size_t,
        **_all(POINTER(Value), "q_offset kv_offset q_whole_len kv_whole_len"),
        align_end=c_int32,
        **_all(POINTER(Tensor), "cu_seqlens_q cu_seqlens_kv"),
        **_all(c_int64, "max_q_len max_kv_len"),
        **_all(POINTER(Tensor), "partial_counts partial_indices full_counts full_indices"),
        plan=POINTER(Plan),
        workspace=c_void_p,
        workspace_bytes=c_size_t,
        stream=c_void_p,
        dropout=c_double,
        **_all(c_uint64, "dropout_seed dropout_offset"),
        **_all(POINTER(Tensor), "dropout_state dout dlse dq dk dv"),
        gradients=POINTER(Value),
        gradient_count=c_size_t,
        splits=c_int32,
        stored_tile_cap=c_int64,
        **_all(POINTER(Tensor), "page_table kv_lens"),
        split_size=c_int64,
        omit_sink=c_int32,
        **_all(POINTER(Value), "q_scale k_scale v_scale"),
    )


class MergeCall(Struct):
    _fields_ = _fields(**_all(POINTER(Tensor), "part_outs part_lses out lse"), stream=c_void_p)


_PROBLEM = "arch dtype head_dim v_head_dim packed list_block_q list_block_kv"
_TRAINING = "dropout backward deterministic"
_TILES = "block_m block_n stages warps"
_BWD_TILES = "bwd_block_m bwd_block_n bwd_stages bwd_warps"
TILE_OPTIONS = f"{_TILES} {_BWD_TILES}".split()


class CompileOptions(Struct):
    _fields_ = _fields(
        file_name=c_char_p,
        **_all(c_int32, f"emit {_PROBLEM} {_TILES} {_TRAINING}"),
        learned=POINTER(c_char_p),
        learned_count=c_size_t,
        **_all(c_int32, _BWD_TILES),
        more_archs=POINTER(c_int32),
        more_arch_count=c_size_t,
        **_all(c_int32, "ignore_tuning paged decode use_cache quantize q_dtype kv_dtype"),
    )


class BundleInfo(Struct):
    _fields_ = _fields(
        **_all(c_int32, f"format_version {_PROBLEM} {_TILES}"),
        **_all(c_int32, "shared_bytes shared_limit parameter_count"),
        **_all(c_int32, f"{_TRAINING} {_BWD_TILES} bwd_shared_bytes"),
        **_all(c_int32, "portable bwd_portable arch_count paged decode"),
        **_all(c_int32, "decode_block_m decode_stages decode_warps decode_shared_bytes"),
        **_all(c_int32, "quantize q_dtype kv_dtype"),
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
        **_all(c_int32, "sequence head"),
    )


class Fault(Struct):
    _fields_ = _fields(cause=c_char_p, sequence=c_int32)


class JudgeOptions(Struct):
    _fields_ = _fields(**_all(c_int32, "head_dim v_head_dim"), rows=c_int64, foreign=c_int32)


class Verdict(Struct):
    _fields_ = _fields(passed=c_int32, **_all(c_char_p, "text json"))


@functools.cache
def library() -> ctypes.CDLL:
    """The compiler's library, which also brings in the runtime's functions."""
    package = Path(__file__).resolve().parent
    folders = [package / "lib", package.parents[1] / "build" / "lib"]
    if chosen := os.environ.get("ATTNC_LIBRARY_DIR"):
        folders = [Path(chosen)]
    for folder in folders:
        if (path := folder / "libattnc_compiler.so").exists():
            loaded = ctypes.CDLL(str(path))
            loaded.attnc_last_error.restype = c_char_p
            loaded.attnc_output_bundle.restype = c_void_p
            loaded.attnc_output_data.restype = c_void_p
            return loaded
    raise Error(f"libattnc_compiler.so is not in {' or '.join(map(str, folders))}; run `make`")


def attempt(name: str, *arguments: Any) -> bool:
    """Calls attnc_NAME, passing structs by pointer, and tells whether it succeeded."""
    passed = (ctypes.byref(a) if isinstance(a, Struct) else a for a in arguments)
    _interruption.allow(library())
    status = getattr(library(), f"attnc_{name}")(*passed)
    _interruption.raise_pending()
    return bool(status == 0)


def call(name: str, *arguments: Any) -> None:
    if not attempt(name, *arguments):
        raise Error(library().attnc_last_error().decode(errors="replace"))


def size(name: str, *arguments: Any) -> int:
    result = c_size_t()
    call(name, *arguments, ctypes.byref(result))
    return result.value


class Handle:
    """What attnc_CREATE gives, freed by attnc_KIND_free when this is collected."""

    def __init__(self, kind: str, create: str, *arguments: Any) -> None:
        self._as_parameter_ = c_void_p()
        call(create, *arguments, ctypes.byref(self._as_parameter_))
        free = getattr(library(), f"attnc_{kind}_free")
        # At exit the CUDA driver may be gone already.
        finalizer: Any = weakref.finalize(self, free, self._as_parameter_)
        finalizer.atexit = False
