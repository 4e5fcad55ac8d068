"""Has Dynamo capture an operator's functions as it does those of PyTorch's FlexAttention."""

from typing import Any

import torch
from torch._dynamo.variables import higher_order_ops


class _Variable(higher_order_ops.FlexAttentionHigherOrderVariable):  # type: ignore[misc, unused-ignore]
    def create_wrapped_node(self, *arguments: Any) -> Any:  # type: ignore[override, unused-ignore]
        # Otherwise `lambda b, h, q, kv, offset=offset: ...` would keep its first offset for ever.
        with torch._dynamo.config.patch(skip_guards_on_constant_func_defaults=False):
            return super().create_wrapped_node(*arguments)


def register(kind: Any, name: str) -> Any:
    """Gives the operator of that HigherOrderOperator class."""
    higher_order_ops._hop_name_to_variable_class[name] = _Variable
    return kind(name)
