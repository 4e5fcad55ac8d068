"""Names for a traced program's parameters."""

from typing import Any

import torch

from attnc._trace.reach import Reach


class Namer(Reach):
    """Finds what the user calls each tensor and number, as far as it can see."""

    def __init__(self, *functions: Any) -> None:
        super().__init__()
        self._named: list[tuple[Any, str]] = []
        self._seen: dict[int, Any] = {}
        for function in functions:
            self.visit(getattr(function, "__call__", None))  # noqa: B004
            self.visit(function)

    def visit(self, value: Any, name: str = "") -> None:
        if name:
            self._named.append((value, name))
        if id(value) not in self._seen:
            self._seen[id(value)] = value
            try:
                super().visit(value, name)
            except Exception:
                return

    def name_of(self, value: Any) -> str:
        if isinstance(value, torch.Tensor):
            return next((name for known, name in self._named if known is value), "tensor")
        plain = [(x, name) for x, name in self._named if type(x) in (int, float)]
        names = {name for x, name in plain if type(value) in (int, float) and x == value}
        return names.pop() if len(names) == 1 else "number"
