"""Turns Python arguments into an attnc_call."""

import ctypes
import numbers
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from attnc import _capi, _results
from attnc._arrays import INT32_MAX, Arrays, allocate, is_e4m3, is_torch
from attnc._capi import Error
from attnc._kernel import Parameter, Variant
from attnc._options import BOUND, INTO, LISTS, Arguments, Options
from attnc._results import LEARNED, padded

POSITIONS = ("q_offset", "kv_offset", "q_whole_len", "kv_whole_len")
SCALES = ("q_scale", "k_scale", "v_scale")
MOST_DECODE_QUERIES = 16


class Gradients(NamedTuple):
    q: Any
    k: Any
    v: Any
    learned: dict[str, Any]
    """By the parameter's name."""

    @classmethod
    def of(cls, results: dict[str, Any]) -> "Gradients":
        learned = {n.removeprefix(LEARNED): x for n, x in results.items() if n.startswith(LEARNED)}
        return cls(results["dq"], results["dk"], results["dv"], learned)


class Slot(NamedTuple):
    """Where an attnc_call describes one array."""

    raw: _capi.Tensor
    dtype: str
    swapped: bool
    """Whether its dimensions 1 and 2 are in the other order than the caller's."""


def length_class(q_shape: Any, k_shape: Any, layout: Any, max_q_len: Any) -> tuple[bool, bool]:
    """All that lengths say about the choice of kernels: (few queries, more keys than queries)."""
    rows = 0 if len(q_shape) == 3 else 1 if layout == "bshd" else 2
    longest = max_q_len if rows == 0 and max_q_len is not None else q_shape[rows]
    return longest <= MOST_DECODE_QUERIES, k_shape[rows] > q_shape[rows]


def _set_number(value: _capi.Value, number: float) -> None:
    value.number = float(number)


def _set_bound(raw: _capi.Call, name: str, longest: int) -> None:
    setattr(raw, name, min(longest, INT32_MAX) or 1)


def _set_unsigned(raw: _capi.Call, name: str, number: int) -> None:
    if not 0 <= number < 2**64:
        raise OverflowError
    setattr(raw, name, number)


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
        self.paged = options.page_table is not None
        self._kept: list[Any] = []
        self._given, self._is_bshd = matrices, options.layout == "bshd" and not self.packed
        self.mask_inputs: dict[str, Any] = {}
        """The arrays, as the caller gave them, on whose contents a plan depends."""
        self.slots: dict[str, Slot] = {}
        self.setters: dict[str, Callable[[Any], None]] = {}
        """For each number that `raw` holds, how to give it another value."""
        self.read_tables = False
        """Whether the host looked into a table of lengths."""

        self._dtypes = {
            name: (options.q_dtype if name == "q" else options.kv_dtype)
            or ("e4m3" if is_e4m3(matrix) else dtype)
            for name, matrix in matrices.items()
        }
        if self._dtypes.get("v", self._dtypes["k"]) != self._dtypes["k"]:
            raise Error("k and v must both be in e4m3, or neither")
        self.q, self.k = self._matrix("q", matrices["q"]), self._matrix("k", matrices["k"])
        self.v = self._matrix("v", matrices["v"]) if "v" in matrices else None
        self.head_dim = matrices["q"].shape[-1]
        if matrices["k"].shape[-1] != self.head_dim:
            raise Error(f"k's head size is {matrices['k'].shape[-1]}, but q's is {self.head_dim}")
        self.v_head_dim = matrices.get("v", matrices["k"]).shape[-1]
        scale = max(self.head_dim, 1) ** -0.5 if options.scale is None else float(options.scale)
        self.raw.scale = ctypes.pointer(self._fill(_capi.Value(), "scale", scale, "f32", False))
        for names, kind in ((POSITIONS, "i32"), (SCALES, "f32")):
            for name in names:
                if (value := getattr(options, name)) is not None:
                    filled = self._fill(_capi.Value(), name, value, kind, names is POSITIONS)
                    setattr(self.raw, name, ctypes.pointer(filled))
        self._set_dropout()
        self.raw.splits = options.splits or 0
        self.raw.split_size = options.split_size or 0
        self.raw.omit_sink = bool(options.omit_sink)
        self.raw.stored_tile_cap = options.stored_tile_cap or 0

    def variant(self, learned: tuple[str, ...] | None, **fixed: int) -> Variant:
        """`learned` is None for a call without gradients."""
        options = self.options
        list_q, list_kv = options.block_lists.sizes() if options.block_lists else (0, 0)
        return Variant(
            _capi.DTYPES[self.dtype],
            padded(self.head_dim),
            padded(self.v_head_dim),
            self.packed,
            list_q,
            list_kv,
            **{name: getattr(options, name) or 0 for name in _capi.TILE_OPTIONS},
            dropout=options.dropout != 0,
            backward=learned is not None,
            deterministic=learned is not None and bool(options.deterministic),
            learned=tuple(sorted(set(learned or ()))),
            paged=self.paged,
            decode=self._decodes(learned is not None),
            quantize=_capi.QUANTIZE[options.quantize],
            **{f"{side}_dtype": self._narrow_dtype(side[0]) for side in ("q", "kv")},
            **fixed,
        )

    def bind(self, parameters: dict[str, Parameter], bindings: dict[str, Any]) -> None:
        values = (_capi.Value * len(bindings))(*(_capi.Value() for _ in bindings))
        for raw, (name, value) in zip(values, bindings.items(), strict=True):
            if name not in parameters:
                known = f"; it has {', '.join(parameters)}" if parameters else ""
                raise Error(f"the program has no parameter '{name}'{known}")
            raw.name = name.encode()
            self._fill(raw, BOUND + name, value, parameters[name].dtype, parameters[name].in_mask)
        self.raw.bindings, self.raw.binding_count = values, len(values)
        sized = {size for parameter in parameters.values() for size in parameter.sizes}
        needs_kv_len = "kv_len" in sized or ("q_len" in sized and self.raw.align_end)
        if self.packed:
            self._set_sequences("q", "q_len" in sized or self.options.block_lists is not None)
        if self.paged:
            self._set_pages(needs_kv_len)
        elif self.packed:
            self._set_sequences("kv", needs_kv_len)
        if self.options.block_lists:
            for kind in ("partial", "full"):
                self._set_list(kind)

    def add_results(self, dtype: str, lse_dtype: str | None) -> dict[str, Any]:
        """Allocates "out" and "lse"."""
        return self._allocate({"out": dtype, "lse": lse_dtype} if lse_dtype else {"out": dtype})

    def add_backward_inputs(self, **inputs: Any) -> None:
        """Any of out, lse, dout and dlse."""
        for name, value in inputs.items():
            if value is None and name == "dlse":
                continue
            if not (is_torch(value) or isinstance(value, np.ndarray)):
                raise Error(f"{name} must be a NumPy array or a PyTorch tensor, not {type(value)}")
            if name.endswith("lse"):
                self._set(name, self.arrays.convert(value, "f32", name), "f32")
                continue
            self._matrix(name, value)
            if value.shape[-1] != self.v_head_dim:
                raise Error(
                    f"{name}'s head size is {value.shape[-1]}, but v's is {self.v_head_dim}"
                )

    def add_gradients(
        self, dtype: str, learned: list[str], learned_dtype: str, arguments: Arguments
    ) -> dict[str, Any]:
        """Allocates "dq", "dk" and "dv" unless they have a place, and each "grad.NAME"."""
        results: dict[str, Any] = {}
        for name in ("dq", "dk", "dv"):
            if (place := arguments.get(INTO + name)) is None:
                results |= self._allocate({name: dtype})
            else:
                setattr(self.raw, name, self._tensor(INTO + name, place, dtype, self._is_bshd))
        values = []
        for name in learned:
            slot = self.slots.get(BOUND + name)
            shape = tuple(slot.raw.shape[: slot.raw.rank]) if slot else ()
            gradient = results[LEARNED + name] = self.arrays.empty(shape, learned_dtype)
            tensor = self._tensor(LEARNED + name, gradient, learned_dtype)
            values.append(_capi.Value(name=name.encode(), tensor=tensor))
        self.raw.gradients = (_capi.Value * len(values))(*values)
        self.raw.gradient_count = len(values)
        return results

    def launch(self, module: _capi.Handle, direction: str) -> None:
        self.raw.workspace_bytes = size = workspace_size(module, self.raw, direction)
        _held, self.raw.workspace = allocate(self.arrays, size) if size else (None, None)
        _capi.call(direction, module, self.raw)

    def _narrow_dtype(self, matrix: str) -> int:
        """As a compile option."""
        return 0 if self._dtypes[matrix] == self.dtype else _capi.DTYPES[self._dtypes[matrix]]

    def _decodes(self, has_gradients: bool) -> bool:
        """Whether to add the kernels that split the keys of short queries."""
        options = self.options
        if options.quantize and (options.split_size or options.omit_sink):
            raise Error("quantize excludes split_size and omit_sink")
        if options.decode is not None:
            return bool(options.decode)
        if options.split_size or options.omit_sink or (self.paged and self.packed):
            return True
        shapes = self._given["q"].shape, self._given["k"].shape
        is_short, has_cache = length_class(*shapes, options.layout, self.raw.max_q_len or None)
        if self.paged:
            return bool(is_short)
        if has_gradients or not is_short:
            return False
        # The tile options would not apply to the kernel for short queries.
        has_tiles = options.block_m or options.block_n or options.stages or options.warps
        return options.splits is not None or (has_cache and not has_tiles and not options.quantize)

    def _tensor(self, name: str, array: Any, dtype: str, swapped: bool = False) -> Any:
        self._kept.append(array)
        raw = self.arrays.describe(array.swapaxes(1, 2) if swapped else array, dtype)
        self.slots[name] = Slot(raw, dtype, swapped)
        return ctypes.pointer(raw)

    def _set(self, name: str, array: Any, dtype: str, swapped: bool = False) -> None:
        setattr(self.raw, name.removeprefix(LISTS), self._tensor(name, array, dtype, swapped))

    def _allocate(self, dtypes: dict[str, str]) -> dict[str, Any]:
        results, layout = {}, self.options.layout
        for name, dtype in dtypes.items():
            result = _results.layout_of(name, self._given, layout)
            array = self.arrays.empty(result.stored_shape, dtype, result.swapped)
            self._set(name, array, dtype, self._is_bshd and name != "lse")
            results[name] = result.trimmed(array)
        return results

    def _set_dropout(self) -> None:
        options = self.options
        self.raw.dropout = options.dropout
        for name in ("dropout_seed", "dropout_offset"):
            self.setters[name] = partial(_set_unsigned, self.raw, name)
            self.setters[name](getattr(options, name) or 0)
        if options.dropout_state is not None:
            state = self.arrays.convert(options.dropout_state, "i64", "dropout_state")
            self._set("dropout_state", state, "i64")

    def _matrix(self, name: str, array: Any) -> Any:
        in_pages = self.paged and name in ("k", "v")
        layout = self.options.page_layout if in_pages else self.options.layout
        packed = self.packed and not in_pages
        if array.ndim != (3 if packed else 4):
            wanted = "[total, heads, dim]" if packed else f"4 dimensions ({layout})"
            raise Error(f"{name} must have {wanted}, but its shape is {list(array.shape)}")
        dtype = self._dtypes.get(name, self.dtype)
        array = self.arrays.convert(array, dtype, name)
        array = self.arrays.aligned(array, padded(array.shape[-1]))
        swapped = not packed and layout in ("bshd", "hnd")
        self._set(name, array, dtype, swapped)
        return array.swapaxes(1, 2) if swapped else array

    def _fill(
        self, raw: _capi.Value, name: str, value: Any, dtype: str, in_mask: bool
    ) -> _capi.Value:
        if (number := _as_number(value)) is not None:
            raw.number, self.setters[name] = number, partial(_set_number, raw)
            return raw
        if in_mask:
            self.mask_inputs[name] = value
        array = self.arrays.convert(value, dtype, name.removeprefix(BOUND), name in POSITIONS)
        self.arrays.check_rounding(value, dtype, name.removeprefix(BOUND))
        raw.tensor = self._tensor(name, array, dtype)
        return raw

    def _set_indices(self, name: str, value: Any) -> Any:
        self.mask_inputs[name] = value
        array = self.arrays.convert(value, "i32", name.removeprefix(LISTS), saturate=True)
        self._set(name, array, "i32")
        return array

    def _checks_tables(self) -> bool:
        """Reading one on the GPU would wait for it."""
        return self.arrays.gpu is None

    def _reads_table(self, axis: str, needs_longest: bool) -> bool:
        lacks_bound = needs_longest and getattr(self.options, f"max_{axis}_len") is None
        reads = lacks_bound or self._checks_tables()
        self.read_tables |= reads
        return reads

    def _set_sequences(self, axis: str, needs_longest: bool) -> None:
        name = f"cu_seqlens_{axis}"
        starts = self._set_indices(name, getattr(self.options, name))
        if self._reads_table(axis, needs_longest) and starts.ndim == 1 and len(starts) > 1:
            lengths, total = starts[1:] - starts[:-1], len(self.q if axis == "q" else self.k)
            if starts[0] != 0 or lengths.min() < 0 or starts[-1] > total:
                raise Error(f"{name} must rise from 0 to at most the {total} rows")
            self._set_longest(axis, int(lengths.max()))
        else:
            self._set_longest(axis, None)

    def _set_pages(self, needs_longest: bool) -> None:
        table = self.arrays.convert(self.options.page_table, "i32", "page_table", saturate=True)
        self._set("page_table", table, "i32")
        lengths, longest = self._set_indices("kv_lens", self.options.kv_lens), None
        looks = self._reads_table("kv", needs_longest)
        if looks and table.ndim == 2 and lengths.ndim == 1 and len(lengths) > 0:
            longest, room = int(lengths.max()), table.shape[1] * self.k.shape[1]
            if lengths.min() < 0 or longest > room:
                raise Error(
                    f"kv_lens must be from 0 to the {room} keys that page_table has room for"
                )
        self._set_longest("kv", longest)

    def _set_longest(self, axis: str, seen: int | None) -> None:
        name = f"max_{axis}_len"
        longest = getattr(self.options, name)
        if longest is None:
            longest = seen
        if longest is not None:
            self.setters[name] = partial(_set_bound, self.raw, name)
            self.setters[name](longest)

    def _set_list(self, kind: str) -> None:
        counts = getattr(self.options.block_lists, f"{kind}_counts")
        indices = getattr(self.options.block_lists, f"{kind}_indices")
        if indices is not None:
            indices = self._set_indices(f"{LISTS}{kind}_indices", indices)
        if counts is not None:
            self._set_indices(f"{LISTS}{kind}_counts", counts)
        elif indices is not None:
            counts = self.arrays.empty(indices.shape[:-1], "i32")
            counts[...] = indices.shape[-1]
            self._set(f"{LISTS}{kind}_counts", counts, "i32")


def workspace_size(module: _capi.Handle, raw: _capi.Call, direction: str) -> int:
    prefix = "" if direction == "forward" else "backward_"
    return _capi.size(f"{prefix}workspace_size", module, raw)
