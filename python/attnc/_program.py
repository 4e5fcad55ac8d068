"""A program, compiled on demand for each dtype and head size that it meets."""

import ctypes
import os
import threading
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from attnc import _capi, _simulator
from attnc._arrays import Arrays, NumpyArrays, arrays_for, is_torch
from attnc._call import Call
from attnc._capi import Error
from attnc._kernel import Kernel, Parameter, Tiles, Variant, cuda_device
from attnc._options import split_keywords
from attnc._plan import Plan

_BUNDLE_MAGIC = b"\x89attnc"


def _dtype_of(matrices: dict[str, Any], chosen: str | None) -> str:
    q = matrices["q"]
    for name, array in matrices.items():
        if not (is_torch(array) or isinstance(array, np.ndarray)):
            raise Error(f"{name} must be a NumPy array or a PyTorch tensor, not {type(array)}")
        if is_torch(array) != is_torch(q) or (is_torch(q) and array.device != q.device):
            raise Error(f"{name} and q must be of one library and on one device")
        if not chosen and array.dtype != q.dtype:
            raise Error(f"{name} is {array.dtype}, but q is {q.dtype}")
    dtype = "f16" if chosen == "fp16" else chosen or arrays_for(q).dtype_of(q)
    if dtype not in ("bf16", "f16"):
        raise Error(
            f"q is {q.dtype}, but attnc computes in bf16 or fp16; pass dtype='bf16' to round"
        )
    return dtype


class Attention:
    """Attention with a program's mask, score and sink. Make one with `load` or `compile`.

    Every method takes the program's scalars and tensors as keywords, beside the options that
    docs/python.md lists. Threads may share one.
    """

    def __init__(self, contents: bytes, file_name: str, defaults: dict[str, Any]) -> None:
        self._source, self._file_name = contents, os.fsencode(file_name)
        self._defaults = defaults
        self._kernels: dict[Variant, Kernel] = {}
        self._compiling = threading.Lock()
        self._bundle = Kernel.from_bundle(contents) if contents.startswith(_BUNDLE_MAGIC) else None
        # Compiling for any problem finds the program's errors and its parameters.
        sample = self._bundle or self._kernel(Variant(_capi.DTYPES["bf16"], 64, 64))
        self.parameters: dict[str, Parameter] = sample.parameters()

    def __call__(
        self,
        q: Any,
        k: Any,
        v: Any,
        /,
        return_lse: bool = False,
        plan: Plan | None = None,
        **keywords: Any,
    ) -> Any:
        """The output, or (output, LSE). CUDA tensors run on the GPU, others on the simulator."""
        call, kernel = self._prepare(arrays_for(q), keywords, q=q, k=k, v=v)
        module = kernel.module(call.arrays.gpu)
        out, lse = call.add_results(call.dtype, "f32" if return_lse else None)
        _held = plan._attach(module, call) if plan else None
        if size := _capi.size("workspace_size", module, call.raw):
            call.raw.workspace, call.raw.workspace_bytes = call.allocate(size)[1], size
        _capi.call("forward", module, call.raw)
        _simulator.issue_warnings()

        inputs = [q, k, v, *call.bound]
        out = call.arrays.result(out, call.dtype, q, inputs)
        return (out, call.arrays.result(lse, "f32", q, inputs)) if return_lse else out

    def plan(self, q: Any, k: Any, v: Any = None, /, **keywords: Any) -> Plan:
        """Fills a plan for such calls. It needs the shapes, and what the mask reads."""
        call, kernel = self._prepare(arrays_for(q), keywords, q=q, k=k, v=k if v is None else v)
        plan = Plan()
        plan._attach(kernel.module(call.arrays.gpu), call)
        _simulator.issue_warnings()
        return plan

    def tiles(
        self, q: Any, k: Any, v: Any = None, /, of: tuple[int, int] | None = None, **keywords: Any
    ) -> Tiles:
        """How such a call classes its tiles; `of` is the (sequence, head) to list them for."""
        call, kernel = self._prepare(arrays_for(q), keywords, q=q, k=k, v=k if v is None else v)
        module, info = kernel.module(call.arrays.gpu), kernel.info
        _held = Plan()._attach(module, call)
        report, classes = _capi.TileReport(), bytearray()
        if of:
            rows, columns = (x.shape[0 if call.packed else 2] for x in (call.q, call.k))
            classes = bytearray(
                b"\xff" * (-(-rows // info.block_m) * -(-columns // info.block_n) + 1)
            )
            report.classes = ctypes.addressof(ctypes.c_char.from_buffer(classes))
            report.class_capacity, (report.sequence, report.head) = len(classes), of
        _capi.call("plan_report", module, call.raw, report)
        _simulator.issue_warnings()
        counts = report.full, report.partial, report.empty
        return Tiles(info.block_m, info.block_n, *counts, bytes(classes.rstrip(b"\xff")))

    def reference(self, q: Any, k: Any, v: Any, /, plain: bool = False, **keywords: Any) -> Any:
        """(output, LSE) as float64 NumPy arrays, computed on the CPU in fp64.

        With `plain`, S, P and O are rounded to the dtype: the yardstick of the accuracy rule.
        """
        call, kernel = self._prepare(NumpyArrays(), keywords, q=q, k=k, v=v)
        results = call.add_results("f64", "f64")
        _capi.call("reference", kernel.bundle, call.raw, int(plain))
        return results

    def _prepare(
        self, arrays: Arrays, keywords: dict[str, Any], **matrices: Any
    ) -> tuple[Call, Kernel]:
        options, bindings = split_keywords(self._defaults | keywords)
        call = Call(arrays, options, _dtype_of(matrices, options.dtype), **matrices)
        call.bind(self.parameters, bindings)
        if self._bundle:
            return call, self._matching_bundle(self._bundle, call.variant())
        if arrays.gpu is None:
            return call, self._kernel(call.variant())
        arch = cuda_device(arrays.gpu)[1]
        return call, self._kernel(call.variant(arch=arch, emit=_capi.EMIT_BUNDLE))

    @staticmethod
    def _matching_bundle(bundle: Kernel, variant: Variant) -> Kernel:
        """Checks what the runtime cannot see in a call."""
        for name, value in asdict(variant).items():
            is_tiling = name.startswith(("list_", "block_")) or name in ("stages", "warps")
            if is_tiling and value and 0 != (fixed := getattr(bundle.info, name)) != value:
                raise Error(f"the bundle was compiled with {name}={fixed}, not {value}")
        return bundle

    def _kernel(self, variant: Variant) -> Kernel:
        if variant not in self._kernels:
            with self._compiling:
                if variant not in self._kernels:
                    self._kernels[variant] = Kernel.from_source(
                        self._source, self._file_name, variant
                    )
        return self._kernels[variant]


def compile(source: str, /, **defaults: Any) -> Attention:
    """From a program's text. `defaults` are keywords for every call, such as `block_m=64`."""
    return Attention(source.encode(errors="replace"), "<source>", defaults)


def load(path: str | os.PathLike[str], /, **defaults: Any) -> Attention:
    """From a .attn file or a bundle."""
    return Attention(Path(path).read_bytes(), os.fspath(path), defaults)
