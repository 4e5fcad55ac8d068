"""Refuses integers where they can only be a narrow float's bits, since NumPy lacks bf16."""

import re
from typing import Any

from attnc._capi import Error
from attnc._kernel import Parameter


def _refuse(pattern: str, name: str, array: Any) -> None:
    dtype = getattr(array, "dtype", "")
    # NumPy's `name` leaves out the byte order.
    if re.fullmatch(pattern, getattr(dtype, "name", str(dtype).removeprefix("torch."))):
        raise Error(
            f"'{name}' is {dtype}; view raw bytes as float8_e4m3fn or bfloat16, or give floats"
        )


def require_floats(**arrays: Any) -> None:
    """For activations and their gradients. Other checks refuse what is no array."""
    for name, array in arrays.items():
        _refuse(r"u?int\d+|bool", name, array)


def refuse_bits(parameters: dict[str, Parameter], bindings: dict[str, Any]) -> None:
    """A float parameter takes integers, unless both have 16 bits."""
    for name, value in bindings.items():
        if name in parameters and parameters[name].dtype in ("bf16", "f16"):
            _refuse(r"u?int16", name, value)
