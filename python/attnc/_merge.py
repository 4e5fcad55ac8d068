"""Attention over several sets of keys, from the results for each."""

import ctypes
import functools
from typing import Any

from attnc import _capi, _native
from attnc._arrays import Arrays, common_dtype, is_torch
from attnc._call import arrays_for
from attnc._kernel import Kernel, Variant
from attnc._native import Error


@functools.cache
def _kernel(dtype: str, emit: int) -> Kernel:
    # Any decode bundle can merge, and one for sm_86 runs everywhere.
    variant = Variant(_capi.DTYPES[dtype], 8, 8, decode=True, arch=86, emit=emit)
    return Kernel.from_source(b"", b"<merge>", variant)


def merge(
    *parts: tuple[Any, Any], layout: str = "bhsd", dtype: str | None = None, out: Any = None
) -> Any:
    """Returns the output and LSE over all the parts' keys. Each part is a call's (output, LSE).

    The parts are read where they lie. The output goes to `out`, which may be one of theirs.
    If the program has a sink, all parts but one must have `omit_sink`.
    """
    _native.check_options({"layout": layout, "dtype": dtype})
    if not parts or any(not isinstance(part, tuple | list) or len(part) != 2 for part in parts):
        raise Error("merge takes one or more pairs of an output and its LSE")
    dtype = common_dtype({f"output {i}": x for i, (x, _) in enumerate(parts)}, dtype)
    first = parts[0][0]
    if first.ndim not in (3, 4):
        raise Error(f"an output must have 3 or 4 dimensions, but its shape is {list(first.shape)}")
    if out is not None and tuple(getattr(out, "shape", ())) != tuple(first.shape):
        raise Error(f"out must be an array of the shape {list(first.shape)}")
    rows = 0 if first.ndim == 3 else 1 if layout == "bshd" else None
    if is_torch(first):
        from attnc import _merge_gradient  # noqa: PLC0415 - PyTorch is optional

        if _merge_gradient.is_needed(parts, out):
            return _merge_gradient.merge(lambda x: _launch(x, dtype, None, rows), parts, rows)
    return _launch(parts, dtype, out, rows)


def _readable(arrays: Arrays, x: Any, dtype: str, name: str) -> Any:
    """A subclass of tensors, such as a collective's result, may have no memory of its own."""
    x = arrays.convert(x, dtype, name)
    if is_torch(x) and type(x).__name__ != "Tensor":
        x, given = arrays.empty(tuple(x.shape), dtype), x
        x.copy_(given)
    return x


def _launch(parts: Any, dtype: str, out: Any, rows: int | None) -> tuple[Any, Any]:
    """`rows` is the outputs' dimension of queries, if it comes before the heads."""
    first = parts[0][0]
    arrays, number = arrays_for(first), _capi.DTYPES[dtype]

    def heads_first(sizes: Any) -> list[int]:
        order = list(sizes)
        if rows is not None:
            order[rows], order[rows + 1] = sizes[rows + 1], sizes[rows]
        return order

    def output_view(x: Any, name: str, is_written: bool = False) -> bytes:
        address, _, shape, strides = arrays.locate(x, name, is_written)
        return _capi.view(address, number, heads_first(shape), heads_first(strides))

    of_lse, inputs = heads_first(first.shape)[:-1], []
    for index, (x, lse) in enumerate(parts):
        inputs.append((_readable(arrays, x, dtype, "output"), _readable(arrays, lse, "f32", "LSE")))
        if x.shape != first.shape or list(inputs[-1][1].shape) != of_lse:
            raise Error(
                f"part {index} has the shapes {list(x.shape)} and {list(inputs[-1][1].shape)},"
                f" but must have {list(first.shape)} and {of_lse}"
            )
    if out is not None and arrays.locate(out, "out", True)[1] != number:
        raise Error(f"out must be {dtype}, not {out.dtype}")
    result = arrays.empty(tuple(first.shape), dtype) if out is None else out
    lse = arrays.empty(tuple(of_lse), "f32")

    listed = _capi.View * len(parts)
    call = _capi.MergeCall(
        out=output_view(result, "out", True),
        lse=arrays.view(lse, "lse"),
        outs=listed(*(output_view(x, "an output") for x, _ in inputs)),
        lses=listed(*(arrays.view(x, "an LSE") for _, x in inputs)),
        part_count=len(parts),
        stream=arrays.stream(),
    )
    emit = _capi.EMIT_SIMULATOR_BUNDLE if arrays.gpu is None else _capi.EMIT_BUNDLE
    module, size = _kernel(dtype, emit).module(arrays.gpu), ctypes.c_size_t()
    _capi.call("merge_workspace_size", module, call, ctypes.byref(size))
    if size.value:
        workspace = arrays.empty((size.value // 4,), "f32")
        call.workspace, call.workspace_bytes = arrays.describe(workspace, "workspace")[0], size
    _capi.call("merge", module, call)
    if out is None:
        return arrays.result(result, first), lse
    arrays.mark_written([out])
    return out, lse
