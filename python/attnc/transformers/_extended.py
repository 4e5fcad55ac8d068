"""The mask of a layer that appends further keys to its own, as DeepSeek V4 does compressed ones."""

from typing import Any

import torch

from attnc.transformers._lazy import LazyTensor


class Extended(LazyTensor):
    """A traced mask, followed by additive columns of [batch, 1, queries, further keys]."""

    def __init__(self, mask: Any, columns: torch.Tensor) -> None:
        self.mask, self.columns = mask, columns

    def tensor(self) -> torch.Tensor:
        return torch.cat([self.mask.tensor(), self.columns], -1)


def extended(function: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
    """The result of a function that appends columns to a traced mask, or None for any other."""
    if function is torch.cat and keywords == {"dim": -1} and len(arguments[0]) == 2:
        mask, columns = arguments[0]
        if not isinstance(columns, torch.Tensor):
            return None
        if (columns.shape[:-1], columns.dtype) != (mask.shape[:-1], mask.dtype):
            return None
    elif function is torch.nn.functional.pad and keywords == {"mode": "constant", "value": 0}:
        mask, sides = arguments
        if len(sides) != 2 or sides[0] != 0 or sides[1] < 0:
            return None
        zero = torch.zeros((), dtype=mask.dtype, device=mask.device)
        columns = zero.expand(*mask.shape[:-1], sides[1])
    else:
        return None
    return Extended(mask, columns) if columns.shape[3] else mask
