"""Turns Python arguments into an attnc_call."""

import ctypes
import numbers
from typing import Any, NamedTuple

import numpy as np

from attnc import _capi
from attnc._arrays import INT32_MAX, Arrays, is_torch
from attnc._capi import Error
from attnc._kernel import Parameter, Variant
from attnc._options import Options

POSITIONS = ("q_offset", "kv_offset", "q_whole_len", "kv_whole_len")
MOST_DECODE_QUERIES = 16


class Gradients(NamedTuple):
    q: Any
    k: Any
    v: Any
    learned: dict[str, Any]
    """By the parameter's name."""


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
        self.paged = options.page_table is not None
        self._kept: list[Any] = []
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
            _padded(self.head_dim),
            _padded(self.v_head_dim),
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
            **fixed,
        )

    def bind(self, parameters: dict[str, Parameter], bindings: dict[str, Any]) -> None:
        values = []
        for name, value in bindings.items():
            if name not in parameters:
                known = f"; it has {', '.join(parameters)}" if parameters else ""
                raise Error(f"the program has no parameter '{name}'{known}")
            values.append(
                self._value(name, value, parameters[name].dtype, parameters[name].in_mask)
            )
        self.raw.bindings = (_capi.Value * len(values))(*values)
        self.raw.binding_count = len(values)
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

    def add_results(self, dtype: str, lse_dtype: str | None) -> tuple[Any, Any]:
        """Allocates the output and LSE."""
        out, lse = self._result("out", "q", self.v_head_dim, dtype), None
        if lse_dtype:
            shape = tuple(self.q.shape)
            lse = self.arrays.empty(shape[1::-1] if self.packed else shape[:3], lse_dtype)
            self.raw.lse = self._tensor(lse, lse_dtype)
        return out, lse

    def add_backward_inputs(self, **inputs: Any) -> None:
        """Any of out, lse, dout and dlse."""
        for name, value in inputs.items():
            if value is None and name == "dlse":
                continue
            if not (is_torch(value) or isinstance(value, np.ndarray)):
                raise Error(f"{name} must be a NumPy array or a PyTorch tensor, not {type(value)}")
            if name.endswith("lse"):
                setattr(
                    self.raw, name, self._tensor(self.arrays.convert(value, "f32", name), "f32")
                )
                continue
            self._matrix(name, value)
            if value.shape[-1] != self.v_head_dim:
                raise Error(
                    f"{name}'s head size is {value.shape[-1]}, but v's is {self.v_head_dim}"
                )

    def add_gradients(self, dtype: str, learned: list[str], learned_dtype: str) -> Gradients:
        """Allocates them."""
        shapes = {
            value.name.decode(): tuple(value.tensor[0].shape[: value.tensor[0].rank])
            for value in self.raw.bindings[: self.raw.binding_count]
            if value.tensor
        }
        of_learned = {
            name: self.arrays.empty(shapes.get(name, ()), learned_dtype) for name in learned
        }
        values = [
            _capi.Value(name=name.encode(), tensor=self._tensor(gradient, learned_dtype))
            for name, gradient in of_learned.items()
        ]
        self.raw.gradients = (_capi.Value * len(values))(*values)
        self.raw.gradient_count = len(values)
        return Gradients(
            self._result("dq", "q", self.head_dim, dtype),
            self._result("dk", "k", self.head_dim, dtype),
            self._result("dv", "v", self.v_head_dim, dtype),
            of_learned,
        )

    def launch(self, module: _capi.Handle, direction: str) -> None:
        prefix = "" if direction == "forward" else "backward_"
        if size := _capi.size(f"{prefix}workspace_size", module, self.raw):
            self.raw.workspace, self.raw.workspace_bytes = self.allocate(size)[1], size
        _capi.call(direction, module, self.raw)

    def allocate(self, size: int) -> tuple[Any, int]:
        """Memory, and its address."""
        memory = self.arrays.empty(((size + 7) // 8,), "i64")
        return memory, self._tensor(memory, "i64").contents.data

    def _decodes(self, has_gradients: bool) -> bool:
        options = self.options
        if options.decode is not None:
            return bool(options.decode)
        if options.split_size or options.omit_sink or (self.paged and self.packed):
            return True
        longest = (self.raw.max_q_len or len(self.q)) if self.packed else self.q.shape[2]
        if longest > MOST_DECODE_QUERIES or self.paged or has_gradients:
            return self.paged and bool(longest <= MOST_DECODE_QUERIES)
        # The tile options would not apply to the kernel for short queries.
        has_tiles = options.block_m or options.block_n or options.stages or options.warps
        rows = 0 if self.packed else 2
        has_cache = self.k.shape[rows] > self.q.shape[rows]
        return options.splits is not None or (bool(has_cache) and not has_tiles)

    def _tensor(self, array: Any, dtype: str) -> Any:
        self._kept.append(array)
        return ctypes.pointer(self.arrays.describe(array, dtype))

    def _result(self, name: str, like: str, width: int, dtype: str) -> Any:
        """A matrix with the rows of another, and its order in memory."""
        shape = (*getattr(self, like).shape[:-1], _padded(width))
        strides = getattr(self.raw, like).contents.strides
        if not self.packed and (self.options.layout == "bshd" or 0 < strides[1] < strides[2]):
            array = self.arrays.empty((shape[0], shape[2], shape[1], shape[3]), dtype).swapaxes(
                1, 2
            )
        else:
            array = self.arrays.empty(shape, dtype)
        setattr(self.raw, name, self._tensor(array, dtype))
        array = self._in_layout(array)
        return array if shape[-1] == width else array[..., :width]

    def _set_dropout(self) -> None:
        options = self.options
        if options.lacks_seed():
            raise Error("give dropout the dropout_seed that the forward pass had")
        self.raw.dropout = options.dropout
        self.raw.dropout_seed = options.dropout_seed or 0
        self.raw.dropout_offset = options.dropout_offset
        if options.dropout_state is not None:
            state = self.arrays.convert(options.dropout_state, "i64", "dropout_state")
            self.raw.dropout_state = self._tensor(state, "i64")

    def _in_layout(self, array: Any) -> Any:
        return array.swapaxes(1, 2) if self.options.layout == "bshd" and not self.packed else array

    def _matrix(self, name: str, array: Any) -> Any:
        in_pages = self.paged and name in ("k", "v")
        layout = self.options.page_layout if in_pages else self.options.layout
        packed = self.packed and not in_pages
        if array.ndim != (3 if packed else 4):
            wanted = "[total, heads, dim]" if packed else f"4 dimensions ({layout})"
            raise Error(f"{name} must have {wanted}, but its shape is {list(array.shape)}")
        array = self.arrays.convert(array, self.dtype, name)
        array = self.arrays.aligned(array, _padded(array.shape[-1]))
        if not packed and layout in ("bshd", "hnd"):
            array = array.swapaxes(1, 2)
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
            self._set_longest(axis, int(lengths.max()))
        else:
            self._set_longest(axis, None)

    def _set_pages(self, needs_longest: bool) -> None:
        table = self.arrays.convert(self.options.page_table, "i32", "page_table", saturate=True)
        self.raw.page_table = self._tensor(table, "i32")
        lengths, longest = self._set_indices("kv_lens", self.options.kv_lens), None
        looks = self.arrays.gpu is None or (self.options.max_kv_len is None and needs_longest)
        if looks and table.ndim == 2 and lengths.ndim == 1 and len(lengths) > 0:
            longest, room = int(lengths.max()), table.shape[1] * self.k.shape[1]
            if lengths.min() < 0 or longest > room:
                raise Error(
                    f"kv_lens must be from 0 to the {room} keys that page_table has room for"
                )
        self._set_longest("kv", longest)

    def _set_longest(self, axis: str, seen: int | None) -> None:
        longest = getattr(self.options, f"max_{axis}_len")
        if longest is None:
            longest = seen
        elif seen is not None and longest < seen:
            raise Error(f"max_{axis}_len is {longest}, but a sequence has {seen}")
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
