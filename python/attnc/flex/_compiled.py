"""flex_attention under torch.compile.

Dynamo cannot follow the tracer, but it can turn functions into graphs whose captured tensors and
changing numbers are operands, as it does for PyTorch's own FlexAttention. It is told to do the same
for the operator here, which traces those graphs and leaves only attnc's custom op behind.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention.flex_attention import noop_mask

from attnc import _contexts, _dispatch, _torch_private, _trace
from attnc._native import Error
from attnc._options import BlockLists
from attnc._trace import dynamo


class _FlexAttention(_torch_private.HigherOrderOperator):  # type: ignore[misc, unused-ignore]
    @torch.compiler.disable  # type: ignore[misc, untyped-decorator, unused-ignore]
    def __call__(  # type: ignore[override, unused-ignore]
        self,
        like: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        score_graph: Callable[..., Any],
        block_mask: tuple[Any, ...],
        scale: Any,
        options: dict[str, Any],
        score_operands: tuple[Any, ...] = (),
        mask_operands: tuple[Any, ...] = (),
    ) -> Any:
        """After a graph break it gets the functions themselves, and no operands."""
        query, *lists, mask_graph = block_mask
        source, bind = _trace.trace(
            lambda *positions: mask_graph(None, *positions, *mask_operands),
            lambda *arguments: score_graph(*arguments, *score_operands),
            device=query.device,
        )
        options = {**options, "scale": scale}
        if lists:
            options["block_lists"] = BlockLists((int(lists[0]), int(lists[1])), *lists[2:])
        return _dispatch.attend(source, query, key, value, return_lse=True, bind=bind, **options)


_operator = dynamo.register(_FlexAttention, "attnc_flex_attention")


def _unchanged(score: torch.Tensor, *_: torch.Tensor) -> torch.Tensor:
    return score


def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    score_mod: Callable[..., Any] | None,
    mask_mod: Callable[..., Any] | None,
    lists: BlockLists | None,
    options: dict[str, Any],
) -> Any:
    """(output, LSE). Dynamo traces this, and adds the operator's last two arguments."""
    _contexts.refuse_in_traced_function(query, key, value, options)
    if query.is_nested:  # Dynamo then runs the call eagerly, if it may
        raise Error("flex_attention on nested tensors cannot be part of a compiled graph")
    block_mask: tuple[Any, ...] = (dynamo.as_score(noop_mask if mask_mod is None else mask_mod),)
    if lists is not None:
        partial = lists.partial_counts, lists.partial_indices
        block_mask = (*lists.sizes(), *partial, lists.full_counts, lists.full_indices, *block_mask)
    score_mod = _unchanged if score_mod is None else score_mod
    scale = options.pop("scale", None)
    # Dynamo makes the functions' arguments like the first operand, and they must not be DTensors.
    like: Any = query
    if type(like).__name__ == "DTensor":
        like = like.to_local()
    return _operator(like, key, value, score_mod, (query, *block_mask), scale, options)
