"""A layer whose mask was made under torch.compile, where the tracer cannot run.

As for attnc.flex, Dynamo turns the mask function into a graph, and an operator traces that.
"""

from collections.abc import Callable
from typing import Any

import torch

from attnc import _contexts, _dispatch, _torch_private
from attnc._trace import dynamo
from attnc.transformers._mask import trace_mask


class _Layer(_torch_private.HigherOrderOperator):  # type: ignore[misc, unused-ignore]
    def __call__(self, *operands: Any) -> Any:  # type: ignore[override, unused-ignore]
        """Takes the operands of PyTorch's FlexAttention operator, with attnc's call as options."""
        q, k, v, _, (graph,), _, (source, bindings, options), _, captured = operands
        mask, of_mask = trace_mask(lambda *positions: graph(None, *positions, *captured), q.device)
        bind = {**of_mask, **bindings}
        return _dispatch.attend(mask + source, q, k, v, return_lse=True, bind=bind, **options)


_operator = dynamo.register(_Layer, "attnc_transformers_layer")


def attend(
    visible: Callable[..., Any],
    source: str,
    qkv: tuple[torch.Tensor, ...],
    bindings: dict[str, Any],
    options: dict[str, Any],
) -> Any:
    """(output, LSE). `source` lacks only the model's mask, which is `visible`."""
    _contexts.refuse_in_traced_function(qkv[0], qkv[1], qkv[2], options)
    call = source, bindings, options
    return _operator(*qkv, lambda s, b, h, q, kv: s, (dynamo.as_score(visible),), None, call)
