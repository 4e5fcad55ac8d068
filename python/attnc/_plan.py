"""Plans that outlive a call."""

import ctypes
from dataclasses import dataclass
from typing import Any

import numpy as np

from attnc import _capi
from attnc._arrays import is_torch
from attnc._call import Call


def _state_of(value: Any) -> Any:
    """Equal for two arrays only if their contents are."""
    if not is_torch(value):
        array = np.asarray(value)
        return array.dtype, array.shape, array.tobytes()
    if value.is_inference():  # these have no version to go by
        return object()
    return value.data_ptr(), value.dtype, value.shape, value.stride(), value._version


@dataclass(frozen=True)
class _Filled:
    raw: _capi.Plan
    memory: Any
    state: Any
    inputs: list[Any]
    """Held so that no other tensor takes their addresses."""


class Plan:
    """A mask's tile classes, kept so that several calls can share them.

    It never changes a result: a call that it does not fit fills it again. That includes a captured
    tensor changed in place, as far as PyTorch's version counter knows of it.
    """

    def __init__(self) -> None:
        self._filled: _Filled | None = None
        self.fills = 0
        """How often it has been filled."""

    def _attach(self, module: _capi.Handle, call: Call) -> _Filled:
        """Makes the call use this plan. The result must outlive the launch."""
        state = call.arrays.gpu, [_state_of(value) for value in call.mask_inputs]
        filled = self._filled
        if filled and filled.state == state:
            call.raw.plan = ctypes.pointer(filled.raw)
            if _capi.attempt("supports", module, call.raw):
                return filled
        size = _capi.size("plan_size", module, call.raw)
        memory, address = call.allocate(size)
        filled = _Filled(_capi.Plan(memory=address, bytes=size), memory, state, call.mask_inputs)
        _capi.call("plan_fill", module, call.raw, filled.raw)
        call.raw.plan = ctypes.pointer(filled.raw)
        self._filled = filled
        self.fills += 1
        return filled
