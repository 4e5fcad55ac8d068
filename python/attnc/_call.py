"""Turns Python arguments into an attnc_call."""

import ctypes
import numbers
from typing import Any

import numpy as np

from attnc import _capi
from attnc._arrays import INT32_MAX, Arrays, is_torch
from attnc._capi import Error
from attnc._kernel import Parameter, Variant
from attnc._options import Options

POSITIONS = ("q_offset", "kv_offset", "q_whole_len", "kv_whole_len")


def _padded(size: int) -> int:
    return (size + 7) // 8 * 8


def _as_number(value: Any) -> float | None:
    """None for what must be read from memory."""
    if isinstance(value, numbers.Real | np.bool_):
        try:
            return float(value)
        except OverflowError:
            raise Error(f"{value} is too large for a scalar") from None
    on_host = isinstance(value, np.ndarray) or (is_torch(value) and not value.is_cuda)
    return float(value.item()) if on_host and value.ndim == 0 else None


class Call:
    """Keeps alive every array that `raw` points to."""

    def __init__(self, arrays: Arrays, options: Options, dtype: str, **matrices: Any) -> None:
        self.arrays, self.options, self.dtype = arrays, options, dtype
        self.raw = _capi.Call(stream=arrays.stream(), align_end=options.align == "end")
        self.packed = options.cu_seqlens_q is not None
        self._kept: list[Any] = []
        self.bound: list[Any] = []
        self.mask_inputs: list[Any] = []
        """The arrays, as the caller gave them, on whose contents a plan depends."""

        self.q, self.k = self._matrix("q", matrices["q"]), self._matrix("k", matrices["k"])
        self.v = self._matrix("v", matrices["v"]) if "v" in matrices else None
        self.head_dim = matrices["q"].shape[-1]
        if matrices["k"].shape[-1] != self.head_dim:
            raise Error(f"k's head size is {matrices['k'].shape[-1]}, but q's is {self.head_dim}")
        self.v_head_dim = matrices.get("v", matrices["k"]).shape[-1]
        scale = max(self.head_dim, 1) ** -0.5 if options.scale is None else float(options.scale)
        self.raw.scale = ctypes.pointer(_capi.Value(number=scale))
        for name in POSITIONS:
            if (value := getattr(options, name)) is not None:
                setattr(self.raw, name, ctypes.pointer(self._value(name, value, "i32", True, True)))

    def variant(self, **fixed: int) -> Variant:
        options = self.options
        list_q, list_kv = options.block_lists.sizes() if options.block_lists else (0, 0)
        return Variant(
            _capi.DTYPES[self.dtype],
            _padded(self.head_dim),
            _padded(self.v_head_dim),
            self.packed,
            list_q,
            list_kv,
            *(
                size or 0
                for size in (options.block_m, options.block_n, options.stages, options.warps)
            ),
            **fixed,
        )

    def bind(self, parameters: dict[str, Parameter], bindings: dict[str, Any]) -> None:
        self.bound, values = list(bindings.values()), []
        for name, value in bindings.items():
            if name not in parameters:
                known = f"; it has {', '.join(parameters)}" if parameters else ""
                raise Error(f"the program has no parameter '{name}'{known}")
            values.append(
                self._value(name, value, parameters[name].dtype, parameters[name].in_mask)
            )
        self.raw.bindings = (_capi.Value * len(values))(*values)
        self.raw.binding_count = len(values)
        if self.packed:
            sized = {size for parameter in parameters.values() for size in parameter.sizes}
            self._set_sequences("q", "q_len" in sized or self.options.block_lists is not None)
            self._set_sequences(
                "kv", "kv_len" in sized or ("q_len" in sized and self.raw.align_end)
            )
        if self.options.block_lists:
            for kind in ("partial", "full"):
                self._set_list(kind)

    def add_results(self, dtype: str, lse_dtype: str | None) -> tuple[Any, Any]:
        """Allocates the output, with q's order in memory, and LSE."""
        shape = (*self.q.shape[:-1], _padded(self.v_head_dim))
        strides = self.raw.q.contents.strides
        if not self.packed and (self.options.layout == "bshd" or 0 < strides[1] < strides[2]):
            out = self.arrays.empty((shape[0], shape[2], shape[1], shape[3]), dtype).swapaxes(1, 2)
        else:
            out = self.arrays.empty(shape, dtype)
        self.raw.out = self._tensor(out, dtype)
        lse = None
        if lse_dtype:
            lse = self.arrays.empty(shape[1::-1] if self.packed else shape[:3], lse_dtype)
            self.raw.lse = self._tensor(lse, lse_dtype)
        out = self._in_layout(out)
        return (out if shape[-1] == self.v_head_dim else out[..., : self.v_head_dim]), lse

    def allocate(self, size: int) -> tuple[Any, int]:
        """Memory, and its address."""
        memory = self.arrays.empty(((size + 7) // 8,), "i64")
        return memory, self._tensor(memory, "i64").contents.data

    def _tensor(self, array: Any, dtype: str) -> Any:
        self._kept.append(array)
        return ctypes.pointer(self.arrays.describe(array, dtype))

    def _in_layout(self, array: Any) -> Any:
        return array.swapaxes(1, 2) if self.options.layout == "bshd" and not self.packed else array

    def _matrix(self, name: str, array: Any) -> Any:
        if array.ndim != (3 if self.packed else 4):
            wanted = (
                "[total, heads, dim]" if self.packed else f"4 dimensions ({self.options.layout})"
            )
            raise Error(f"{name} must have {wanted}, but its shape is {list(array.shape)}")
        array = self.arrays.convert(array, self.dtype, name)
        array = self._in_layout(self.arrays.aligned(array, _padded(array.shape[-1])))
        setattr(self.raw, name, self._tensor(array, self.dtype))
        return array

    def _value(
        self, name: str, value: Any, dtype: str, in_mask: bool, saturate: bool = False
    ) -> _capi.Value:
        if (number := _as_number(value)) is not None:
            return _capi.Value(name=name.encode(), number=number)
        if in_mask:
            self.mask_inputs.append(value)
        array = self.arrays.convert(value, dtype, name, saturate)
        return _capi.Value(name=name.encode(), tensor=self._tensor(array, dtype))

    def _set_indices(self, name: str, value: Any) -> Any:
        self.mask_inputs.append(value)
        array = self.arrays.convert(value, "i32", name, saturate=True)
        setattr(self.raw, name, self._tensor(array, "i32"))
        return array

    def _set_sequences(self, axis: str, needs_longest: bool) -> None:
        name = f"cu_seqlens_{axis}"
        starts = self._set_indices(name, getattr(self.options, name))
        longest = getattr(self.options, f"max_{axis}_len")
        on_host = self.arrays.gpu is None
        if (
            starts.ndim == 1
            and len(starts) > 1
            and (on_host or (longest is None and needs_longest))
        ):
            lengths, total = starts[1:] - starts[:-1], len(self.q if axis == "q" else self.k)
            if starts[0] != 0 or lengths.min() < 0 or starts[-1] > total:
                raise Error(f"{name} must rise from 0 to at most the {total} rows")
            if longest is None:
                longest = int(lengths.max())
            elif longest < lengths.max():
                raise Error(f"max_{axis}_len is {longest}, but a sequence has {int(lengths.max())}")
        if longest is not None:
            setattr(self.raw, f"max_{axis}_len", min(longest, INT32_MAX) or 1)

    def _set_list(self, kind: str) -> None:
        counts = getattr(self.options.block_lists, f"{kind}_counts")
        indices = getattr(self.options.block_lists, f"{kind}_indices")
        if indices is not None:
            indices = self._set_indices(f"{kind}_indices", indices)
        if counts is not None:
            self._set_indices(f"{kind}_counts", counts)
        elif indices is not None:
            counts = self.arrays.empty(indices.shape[:-1], "i32")
            counts[...] = INT32_MAX
            setattr(self.raw, f"{kind}_counts", self._tensor(counts, "i32"))
