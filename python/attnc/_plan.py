"""Plans that outlive a call."""

import ctypes
from dataclasses import dataclass
from typing import Any

import numpy as np

from attnc import _capi
from attnc._arrays import Arrays, allocate, is_torch


def _state_of(value: Any) -> Any:
    """Equal for two arrays only if their contents are. None if that cannot be told."""
    if not is_torch(value):
        array = np.asarray(value)
        return array.dtype, array.shape, array.tobytes()
    # These have no version, or may change without it: in a fused optimiser, or through NumPy.
    if value.is_inference() or value.requires_grad or not value.untyped_storage().resizable():
        return None
    return value.data_ptr(), value.dtype, value.shape, value.stride(), value._version


@dataclass(frozen=True)
class Filled:
    raw: _capi.Plan
    memory: Any
    state: Any
    inputs: dict[str, Any]
    """Held so that no other tensor takes their addresses."""


def fill(module: _capi.Handle, call: _capi.Call, arrays: Arrays) -> tuple[_capi.Plan, Any]:
    """Gives the call a new plan. Returns it, and its memory."""
    call.plan = None
    size = _capi.size("plan_size", module, call)
    memory, address = allocate(arrays, size)
    raw = _capi.Plan(memory=address, bytes=size)
    _capi.call("plan_fill", module, call, raw)
    call.plan = ctypes.pointer(raw)
    return raw, memory


class Plan:
    """A mask's tile classes, kept so that several calls can share them.

    A call fills it again if its mask, shapes or numbers differ, or if PyTorch's version counter
    shows that a tensor which the mask reads has changed. Other writes, such as by a collective,
    through DLPack or `.data`, or in a graph's replay, go unnoticed and make results wrong: after
    one, the caller must make a new plan.
    """

    _may_read_arrays = True

    def __init__(self) -> None:
        self._filled: Filled | None = None
        self.fills = 0
        """How often it has been filled."""

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts empty."""
        return Plan, ()

    def _attach(
        self,
        module: _capi.Handle,
        call: _capi.Call,
        arrays: Arrays,
        inputs: dict[str, Any],
        attached: _capi.Plan | None = None,
    ) -> Filled | None:
        """Makes the call use this plan, if it safely can. The result must outlive the launch.

        `inputs` are the arrays that the mask reads. `attached` is a plan that the call has already,
        and is known to fit.
        """
        if inputs and not self._may_read_arrays:
            call.plan = None
            return None
        # Another stream would neither wait for the filling nor keep the memory from being reused.
        stream = call.stream
        state = {name: _state_of(value) for name, value in inputs.items()}
        # A replay must see its tensors' new contents, and may outlive this plan's memory.
        if None in state.values() or (stream and arrays.is_capturing()):
            call.plan = None
            return None
        state["device"] = arrays.gpu, stream
        filled = self._filled
        if filled and filled.state == state:
            if filled.raw is attached:
                return filled
            call.plan = ctypes.pointer(filled.raw)
            if _capi.attempt("supports", module, call):
                return filled
        self._filled = filled = Filled(*fill(module, call, arrays), state, inputs)
        self.fills += 1
        return filled


class ImplicitPlan(Plan):
    """One that the user did not ask for, and so cannot be expected to renew.

    Nothing reveals every write to a tensor, so it serves only masks of numbers and shapes.
    """

    _may_read_arrays = False
