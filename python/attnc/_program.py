"""A program, compiled on demand for each dtype and head size that it meets."""

import ctypes
import os
import threading
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from attnc import _capi, _simulator
from attnc._arrays import Arrays, NumpyArrays, arrays_for, common_dtype, is_torch
from attnc._call import Call, Gradients
from attnc._capi import Error
from attnc._kernel import Kernel, Parameter, Tiles, Variant, cuda_device
from attnc._options import Options, split_keywords
from attnc._plan import Plan

_BUNDLE_MAGIC = b"\x89attnc"


def _names(grad: Iterable[str]) -> tuple[str, ...]:
    return (grad,) if isinstance(grad, str) else tuple(grad)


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
        self.parameters: dict[str, Parameter] = sample.parameters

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
        arrays = arrays_for(q)
        options, bindings = self._split(keywords)
        if options.lacks_seed():
            options = replace(options, dropout_state=arrays.random_state())
        if is_torch(q):
            from attnc import _autograd  # noqa: PLC0415 - PyTorch is optional

            if _autograd.is_needed([q, k, v, *bindings.values()]):
                passes = _autograd.Passes(
                    partial(self._forward, plan, True), partial(self._backward, plan)
                )
                out, lse = _autograd.attend(passes, options, bindings, q, k, v)
                return (out, lse) if return_lse else out
        out, lse = self._forward(plan, return_lse, options, bindings, None, q=q, k=k, v=v)
        return (out, lse) if return_lse else out

    def backward(
        self,
        q: Any,
        k: Any,
        v: Any,
        out: Any,
        lse: Any,
        dout: Any,
        /,
        dlse: Any = None,
        grad: Iterable[str] = (),
        plan: Plan | None = None,
        **keywords: Any,
    ) -> Gradients:
        """Gradients without autograd, also of the parameters that `grad` names.

        `out` and `lse` are the results of a call with the same keywords.
        """
        arrays = {"q": q, "k": k, "v": v, "out": out, "lse": lse, "dout": dout, "dlse": dlse}
        return self._backward(plan, *self._split(keywords), _names(grad), **arrays)

    def plan(self, q: Any, k: Any, v: Any = None, /, **keywords: Any) -> Plan:
        """Fills a plan for such calls. It needs the shapes, and what the mask reads."""
        call, kernel = self._prepare(
            arrays_for(q), *self._split(keywords), q=q, k=k, v=k if v is None else v
        )
        plan = Plan()
        plan._attach(kernel.module(call.arrays.gpu), call)
        _simulator.issue_warnings()
        return plan

    def tiles(
        self, q: Any, k: Any, v: Any = None, /, of: tuple[int, int] | None = None, **keywords: Any
    ) -> Tiles:
        """How such a call classes its tiles; `of` is the (sequence, head) to list them for."""
        call, kernel = self._prepare(
            arrays_for(q), *self._split(keywords), q=q, k=k, v=k if v is None else v
        )
        module, info = kernel.module(call.arrays.gpu), _capi.BundleInfo()
        _capi.call("module_get_info", module, info)
        _held = Plan()._attach(module, call)
        report, classes = _capi.TileReport(), bytearray()
        if of:
            rows, columns = (x.shape[0 if call.packed else 2] for x in (call.q, call.k))
            if call.paged:
                columns = call.raw.page_table.contents.shape[1] * call.k.shape[1]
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
        call, kernel = self._prepare(NumpyArrays(), *self._split(keywords), q=q, k=k, v=v)
        results = call.add_results("f64", "f64")
        _capi.call("reference", kernel.bundle, call.raw, int(plain))
        return results

    def reference_backward(
        self,
        q: Any,
        k: Any,
        v: Any,
        dout: Any,
        /,
        dlse: Any = None,
        grad: Iterable[str] = (),
        plain: bool = False,
        **keywords: Any,
    ) -> Gradients:
        """The gradients, likewise. With `plain`, dP, dS and each gradient are rounded too."""
        learned = _names(grad)
        call, kernel = self._prepare(NumpyArrays(), *self._split(keywords), learned, q=q, k=k, v=v)
        call.add_backward_inputs(dout=dout, dlse=dlse)
        gradients = call.add_gradients("f64", kernel.learned_with(learned), "f64")
        _capi.call("reference_backward", kernel.bundle, call.raw, int(plain))
        return gradients

    def _split(self, keywords: dict[str, Any]) -> tuple[Options, dict[str, Any]]:
        return split_keywords(self._defaults | keywords)

    def _forward(
        self,
        plan: Plan | None,
        with_lse: bool,
        options: Options,
        bindings: dict[str, Any],
        learned: tuple[str, ...] | None,
        **qkv: Any,
    ) -> tuple[Any, Any]:
        call, kernel = self._prepare(arrays_for(qkv["q"]), options, bindings, learned, **qkv)
        module = kernel.module(call.arrays.gpu)
        out, lse = call.add_results(call.dtype, "f32" if with_lse else None)
        _held = plan._attach(module, call) if plan else None
        call.launch(module, "forward")
        _simulator.issue_warnings()
        return call.arrays.result(out, call.dtype, qkv["q"]), lse

    def _backward(
        self,
        plan: Plan | None,
        options: Options,
        bindings: dict[str, Any],
        learned: tuple[str, ...],
        q: Any,
        k: Any,
        v: Any,
        **inputs: Any,
    ) -> Gradients:
        call, kernel = self._prepare(arrays_for(q), options, bindings, learned, q=q, k=k, v=v)
        if call.options.deterministic and kernel.info.backward and not kernel.info.deterministic:
            raise Error("the bundle was compiled without --deterministic")
        module = kernel.module(call.arrays.gpu)
        call.add_backward_inputs(**inputs)
        dq, dk, dv, of_learned = call.add_gradients(call.dtype, kernel.learned_with(learned), "f32")
        _held = plan._attach(module, call) if plan else None
        call.launch(module, "backward")
        dq, dk, dv = (call.arrays.result(x, call.dtype, q) for x in (dq, dk, dv))
        return Gradients(dq, dk, dv, of_learned)

    def _prepare(
        self,
        arrays: Arrays,
        options: Options,
        bindings: dict[str, Any],
        learned: tuple[str, ...] | None = None,
        **matrices: Any,
    ) -> tuple[Call, Kernel]:
        """`learned` is None for a call without gradients."""
        if learned is not None and options.deterministic is None:
            options = replace(options, deterministic=arrays.wants_determinism())
        call = Call(arrays, options, common_dtype(matrices, options.dtype), **matrices)
        call.bind(self.parameters, bindings)
        if self._bundle:
            if options.arch:
                raise Error("arch is for source: a bundle's architectures are fixed")
            if options.decode and not self._bundle.info.decode:
                raise Error("the bundle was compiled without --decode")
            return call, self._matching_bundle(self._bundle, call.variant(learned))
        if arrays.gpu is None:
            return call, self._kernel(call.variant(learned, arch=options.arch or Variant.arch))
        arch = options.arch or cuda_device(arrays.gpu)[1]
        return call, self._kernel(call.variant(learned, arch=arch, emit=_capi.EMIT_BUNDLE))

    @staticmethod
    def _matching_bundle(bundle: Kernel, variant: Variant) -> Kernel:
        """Checks what the runtime cannot see in a call."""
        for name in ("list_block_q", "list_block_kv", *_capi.TILE_OPTIONS):
            value, fixed = getattr(variant, name), getattr(bundle.info, name)
            if value and fixed and fixed != value:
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
