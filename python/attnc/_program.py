"""A program, compiled on demand for each dtype and head size that it meets."""

import copy
import ctypes
import functools
import hashlib
import os
import weakref
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from attnc import _capi, _fork, _plan, _simulator
from attnc._arrays import Arrays, NumpyArrays, arrays_for, common_dtype, is_torch
from attnc._call import Call, Gradients
from attnc._capi import Error
from attnc._floats import refuse_bits, require_floats
from attnc._kernel import Kernel, Parameter, Tiles, Variant, cuda_device
from attnc._options import Arguments, Options, flatten, lacks_seed, split
from attnc._plan import Plan

_BUNDLE_MAGIC = b"\x89attnc"
_BUNDLE_KEY = "bundle sha256 "
_BY_KEY: "weakref.WeakValueDictionary[str, Attention]" = weakref.WeakValueDictionary()
INPUTS = ("q", "k", "v", "out", "lse", "dout", "dlse")
"""Those of the backward pass, in order. The forward pass has the first three."""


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
        self._compiling = _fork.Lock()
        self._bundle = Kernel.from_bundle(contents) if contents.startswith(_BUNDLE_MAGIC) else None
        # Compiling for any problem finds the program's errors and its parameters.
        sample = self._bundle or self._kernel(Variant(_capi.DTYPES["bf16"], 64, 64))
        self.parameters: dict[str, Parameter] = sample.parameters
        self._prepared: dict[Any, Any] = {}
        """Calls on PyTorch's tensors that are ready to be made again."""
        self._key = (
            _BUNDLE_KEY + hashlib.sha256(contents).hexdigest()
            if self._bundle
            else contents.decode(errors="backslashreplace")
        )
        """What names the program in PyTorch's graphs, and so in every process."""
        bare = copy.copy(self)  # shares the kernels, but not the defaults and their tensors
        bare._defaults = {}
        self._registered = _BY_KEY.setdefault(self._key, bare)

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
        arguments = self._arguments(keywords)
        if is_torch(q) and v is not None:
            from attnc import _dispatch  # noqa: PLC0415 - PyTorch is optional

            return _dispatch.call(self._key, q, k, v, arguments, return_lse, plan, self)
        if lacks_seed(arguments):
            arguments["dropout_state"] = NumpyArrays().random_state()
        results = self._run((q, k, v), arguments, return_lse, None, plan)[0]
        return (results["out"], results["lse"]) if return_lse else results["out"]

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
        inputs = (q, k, v, out, lse, dout) + (() if dlse is None else (dlse,))
        arguments = self._arguments(keywords)
        if is_torch(q):
            from attnc import _prepared  # noqa: PLC0415 - PyTorch is optional

            return Gradients.of(_prepared.run(self, inputs, arguments, True, _names(grad), plan))
        return Gradients.of(self._run(inputs, arguments, True, _names(grad), plan)[0])

    def plan(self, q: Any, k: Any, v: Any = None, /, **keywords: Any) -> Plan:
        """Fills a plan for such calls. It needs the shapes, and what the mask reads."""
        call, kernel = self._prepare(
            arrays_for(q), self._arguments(keywords), q=q, k=k, v=k if v is None else v
        )
        plan = Plan()
        plan._attach(kernel.module(call.arrays.gpu), call.raw, call.arrays, call.mask_inputs)
        _simulator.issue_warnings()
        return plan

    def tiles(
        self, q: Any, k: Any, v: Any = None, /, of: tuple[int, int] | None = None, **keywords: Any
    ) -> Tiles:
        """How such a call classes its tiles; `of` is the (sequence, head) to list them for."""
        call, kernel = self._prepare(
            arrays_for(q), self._arguments(keywords), q=q, k=k, v=k if v is None else v
        )
        module, info = kernel.module(call.arrays.gpu), _capi.BundleInfo()
        _capi.call("module_get_info", module, info)
        _held = _plan.fill(module, call.raw, call.arrays)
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

    def reference(
        self,
        q: Any,
        k: Any,
        v: Any,
        /,
        plain: bool = False,
        quantized: bool = False,
        **keywords: Any,
    ) -> Any:
        """(output, LSE) as float64 NumPy arrays, computed on the CPU in fp64.

        With `plain`, S, P and O are rounded to the dtype: the yardstick of the accuracy rule.
        With `quantized`, the inputs are first rounded as `quantize` says.
        """
        call, kernel = self._prepare(NumpyArrays(), self._arguments(keywords), q=q, k=k, v=v)
        results = call.add_results("f64", "f64")
        _capi.call("reference", kernel.bundle, call.raw, bool(plain) + 2 * bool(quantized))
        return results["out"], results["lse"]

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
        call, kernel = self._prepare(
            NumpyArrays(), self._arguments(keywords), learned, q=q, k=k, v=v
        )
        require_floats(dout=dout, dlse=dlse)
        call.add_backward_inputs(dout=dout, dlse=dlse)
        gradients = call.add_gradients("f64", kernel.learned_with(learned), "f64", {})
        _capi.call("reference_backward", kernel.bundle, call.raw, int(plain))
        return Gradients.of(gradients)

    def _arguments(self, keywords: dict[str, Any]) -> Arguments:
        merged = {**self._defaults, **keywords}
        return flatten(merged, merged.pop("bind", None))

    def _split(self, keywords: dict[str, Any]) -> tuple[Options, dict[str, Any]]:
        return split(self._arguments(keywords))

    def _run(
        self,
        inputs: tuple[Any, ...],
        arguments: Arguments,
        with_lse: bool,
        learned: tuple[str, ...] | None,
        plan: Plan | None,
    ) -> tuple[dict[str, Any], Call, _capi.Handle]:
        """Either pass, by the number of its INPUTS. Gives named results, and what made them."""
        q, k, v, *others = inputs
        call, kernel = self._prepare(arrays_for(q), arguments, learned, q=q, k=k, v=v)
        module = kernel.module(call.arrays.gpu)
        if others:
            info = kernel.info
            if call.options.deterministic and info.backward and not info.deterministic:
                raise Error("the bundle was compiled without --deterministic")
            named = dict(zip(INPUTS[3:], others, strict=False))
            require_floats(**named)
            call.add_backward_inputs(**named)
            names = kernel.learned_with(learned or ())
            results = call.add_gradients(call.dtype, names, "f32", arguments)
        else:
            results = call.add_results(call.dtype, "f32" if with_lse else None)
        _held = plan and plan._attach(module, call.raw, call.arrays, call.mask_inputs)
        call.launch(module, "backward" if others else "forward")
        _simulator.issue_warnings()
        given = {n: call.arrays.result(x, call.slots[n].dtype, q) for n, x in results.items()}
        return given, call, module

    def _prepare(
        self,
        arrays: Arrays,
        arguments: Arguments,
        learned: tuple[str, ...] | None = None,
        **matrices: Any,
    ) -> tuple[Call, Kernel]:
        """`learned` is None for a call without gradients."""
        options, bindings = split(arguments)
        if options.lacks_seed():
            raise Error("give dropout the dropout_seed that the forward pass had")
        if learned is not None and options.deterministic is None:
            options = replace(options, deterministic=arrays.wants_determinism())
        require_floats(**matrices)
        refuse_bits(self.parameters, bindings)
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
        if variant.quantize not in (0, bundle.info.quantize):
            raise Error("the bundle was not compiled with that --quantize")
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


@functools.lru_cache(maxsize=1024)
def by_key(key: str) -> Attention:
    """From a program's text, or a loaded bundle's key."""
    if (found := _BY_KEY.get(key)) is not None:
        return found
    if key.startswith(_BUNDLE_KEY):
        raise Error(f"this graph needs the {key}; load it with attnc.load, and keep the result")
    return compile(key)


def load(path: str | os.PathLike[str], /, **defaults: Any) -> Attention:
    """From a .attn file or a bundle."""
    contents = Path(path).read_bytes()
    if not contents:
        raise Error(
            f"{os.fspath(path)} has 0 bytes, so it is neither a program nor a bundle\n"
            'note: attnc.compile("") is attention with no mask or score'
        )
    return Attention(contents, os.fspath(path), defaults)
