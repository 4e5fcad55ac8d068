"""Makes a call on PyTorch's tensors from the attnc_call of an earlier one.

A call's *form* is all that decides its kernel and which fields of the attnc_call it sets. Its
*geometry* is its shapes, strides and numbers. A call of a known form only writes its addresses, and
its geometry if that changed. The runtime checks every launch, and whatever it refuses goes the
general way, which copies what needs copying or names the fault.
"""

import ctypes
import struct
import threading
from typing import Any

import torch

from attnc import _capi, _contexts, _simulator
from attnc._arrays import swap
from attnc._call import POSITIONS, SCALES, Call, Slot, length_class, workspace_size
from attnc._capi import Error
from attnc._options import BOUND, OPTION_NAMES, Arguments, parameter_of
from attnc._plan import Plan
from attnc._program import INPUTS, Attention
from attnc._results import LEARNED, layout_of
from attnc._torch import PLAIN_TENSORS, TYPES, allocator, dense_strides

MOST_KEYS = 512
_VARYING = {
    *POSITIONS,
    *SCALES,
    "scale",
    "max_q_len",
    "max_kv_len",
    "dropout_seed",
    "dropout_offset",
}
_FIXED = frozenset({*OPTION_NAMES - _VARYING, "lists.block_q", "lists.block_kv"})
"""Numbers that belong to the form."""
_NUMBERS = frozenset({int, float, bool})
CONSTANTS = _NUMBERS | {str, type(None)}
_pack_sizes = struct.Struct("8q").pack_into
_SIZES_AT = _capi.Tensor.shape.offset


def _describe(slot: Slot, shape: Any, strides: Any) -> None:
    rank = len(shape)
    if rank > 4 or (slot.swapped and rank != 4):
        raise Error("the tensor has another rank")
    if slot.swapped:
        shape, strides = swap(shape), swap(strides)
    unused = (0,) * (4 - rank)
    slot.raw.rank = rank
    _pack_sizes(slot.raw, _SIZES_AT, *shape, *unused, *strides, *unused)


class _Prepared:
    """An attnc_call, and where each input goes in it. It holds no tensor."""

    def __init__(
        self,
        call: Call,
        module: _capi.Handle,
        tensors: list[str],
        numbers: dict[str, str],
        results: list[str],
    ) -> None:
        self.lock = threading.Lock()
        self._raw, self._module, self._arrays = call.raw, module, call.arrays
        self._layout, self._empty = call.options.layout, allocator(call.q.device)
        self._direction = "backward" if "dout" in tensors else "forward"
        self._function = getattr(_capi.library(), f"attnc_{self._direction}")
        self._handles = module._as_parameter_, ctypes.byref(call.raw)
        self._names = tensors
        self._inputs = [call.slots[name] for name in tensors]
        self._addresses = [slot.raw for slot in self._inputs]
        self._setters = {given: call.setters[name] for given, name in numbers.items()}
        self._in_mask = [(name, tensors.index(name)) for name in call.mask_inputs]
        self._results = {name: call.slots[name] for name in results}
        self.geometry: list[Any] | None = None
        """Each tensor's shape and strides, then the numbers."""
        self._allocations: list[tuple[Any, ...]] = []
        self._plan: _capi.Plan | None = None
        self._workspaces: list[int | None] = [None, None]
        """The bytes needed with a plan, and without."""

    def launch(
        self, tensors: list[Any], arguments: Arguments, geometry: list[Any], plan: Plan | None
    ) -> dict[str, Any] | None:
        """The results by name, or None if the runtime refuses."""
        raw, arrays = self._raw, self._arrays
        if geometry is not self.geometry and geometry != self.geometry:
            self._reshape(tensors, arguments, geometry)
        for described, tensor in zip(self._addresses, tensors):  # noqa: B905 - it costs time
            described.data = tensor.data_ptr()
        raw.stream = arrays.stream()

        attached, self._plan = self._plan, None
        filled = None
        if plan is not None:
            inputs = {name: tensors[i] for name, i in self._in_mask} if self._in_mask else {}
            filled = plan._attach(self._module, raw, arrays, inputs, attached)
        if filled:
            self._plan = filled.raw
        else:
            raw.plan = None
        size = self._workspaces[filled is None]
        if size is None:
            size = workspace_size(self._module, raw, self._direction)
            self._workspaces[filled is None] = size

        results, empty = {}, self._empty
        for name, described, shape, strides, dtype in self._allocations:
            result = results[name] = empty(shape, strides, dtype)
            described.data = result.data_ptr()
        raw.workspace_bytes = size
        if size:
            workspace = empty((size,), (1,), torch.uint8)
            raw.workspace = workspace.data_ptr()
        status = self._function(*self._handles)
        if arrays.gpu is None:
            _simulator.issue_warnings()
        return None if status else results

    def _reshape(self, tensors: list[Any], arguments: Arguments, geometry: list[Any]) -> None:
        before, self.geometry, self._plan = self.geometry, None, None
        self._workspaces = [None, None]
        for index, slot in enumerate(self._inputs):
            if before is None or before[index] != geometry[index]:
                _describe(slot, *geometry[index])
        for name, setter in self._setters.items():
            setter(arguments[name])
        # A step of generation has new keys, but results like the last.
        if before is None or before[0] != geometry[0] or self._direction == "backward":
            self._lay_out_results(tensors)
        self.geometry = geometry

    def _lay_out_results(self, tensors: list[Any]) -> None:
        given = dict(zip(self._names, tensors, strict=True))
        self._allocations = []
        for name, slot in self._results.items():
            if name.startswith(LEARNED):
                bound = given.get(BOUND + name.removeprefix(LEARNED))
                shape, swapped = () if bound is None else tuple(bound.shape), False
            else:
                shape, swapped, _ = layout_of(name, given, self._layout)
            strides = dense_strides(shape, swapped)
            _describe(slot, shape, strides)
            self._allocations.append((name, slot.raw, shape, strides, TYPES[slot.dtype]))


def _prepare(
    call: Call, module: _capi.Handle, inputs: Any, arguments: Arguments, results: list[str]
) -> _Prepared | None:
    """None unless the call held each tensor as it was given, and nothing that the host derived."""
    tensors, numbers = dict(zip(INPUTS, inputs, strict=False)), {}
    for given, value in arguments.items():
        parameter = parameter_of(given)
        name = given if parameter is None else BOUND + parameter
        if type(value) in PLAIN_TENSORS:
            tensors[name] = value
        elif type(value) in _NUMBERS and given not in _FIXED:
            numbers[given] = name
    if (
        call.read_tables
        or call.slots.keys() != {*tensors, *results}
        or not call.setters.keys() >= set(numbers.values())
        or any(call.slots[name].raw.data != x.data_ptr() for name, x in tensors.items())
    ):
        return None
    return _Prepared(call, module, list(tensors), numbers, results)


def _kind_of_sizes(geometry: list[Any], arguments: Arguments) -> Any:
    """The part of the form that shapes give. None for a call that is sure to be refused."""
    q, k, v = geometry[0][0], geometry[1][0], geometry[2][0]
    try:
        lengths = length_class(q, k, arguments.get("layout"), arguments.get("max_q_len"))
        return len(q), len(k), len(v), q[-1], v[-1], lengths
    except (IndexError, TypeError):
        return None


def run(
    program: Attention,
    inputs: tuple[Any, ...],
    arguments: Arguments,
    with_lse: bool,
    learned: tuple[str, ...] | None,
    plan: Plan | None,
) -> dict[str, Any]:
    """The results of `Attention._run`."""
    if len(inputs) > 3:  # a forward pass has been through this
        _contexts.refuse_transformed((*inputs, *arguments.values()))
    is_deterministic = learned is not None and torch.are_deterministic_algorithms_enabled()
    form: list[Any] = [len(inputs), not with_lse, learned, is_deterministic]
    tensors, numbers = [*inputs], []
    for name, value in arguments.items():
        kind = type(value)
        if kind not in CONSTANTS:
            form += name, torch.Tensor
            tensors.append(value)
        elif kind in _NUMBERS and name not in _FIXED:
            form += name, kind
            numbers.append(value or str(value))  # 0.0 equals -0.0
        else:
            form += name, kind, value
    geometry: list[Any] = []
    for tensor in tensors:
        if type(tensor) not in PLAIN_TENSORS or tensor.is_neg():
            return program._run(inputs, arguments, with_lse, learned, plan)[0]
        form += tensor.dtype, tensor.device
        geometry.append((tensor.shape, tensor.stride()))
    geometry += numbers

    # The last call of this form is kept under a shorter key too, for its exact repeats.
    key, known = tuple(form), program._prepared
    prepared: _Prepared | None = known.get(key)
    if prepared is not None and (last := prepared.geometry) == geometry:
        geometry, whole_key = last, None
    else:
        whole_key = key, _kind_of_sizes(geometry, arguments)
        if (prepared := known.get(whole_key)) is not None:
            known[key] = prepared

    # A thread that finds it in use does not wait.
    if prepared is not None and prepared.lock.acquire(False):
        try:
            if (results := prepared.launch(tensors, arguments, geometry, plan)) is not None:
                return results
        except (Error, OverflowError):
            pass
        finally:
            prepared.lock.release()
    results, call, module = program._run(inputs, arguments, with_lse, learned, plan)
    if prepared is None and (prepared := _prepare(call, module, inputs, arguments, [*results])):
        if len(known) >= MOST_KEYS:
            known.clear()
        known[key] = known[whole_key] = prepared
    return results
