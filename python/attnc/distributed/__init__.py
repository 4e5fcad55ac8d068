"""Context parallelism: one sequence on the ranks of a process group. See docs/distributed.md."""

from typing import Any

import torch
from torch import Tensor

from attnc import _parallel
from attnc._native import Error
from attnc._parallel.exchange import Chunks, Ranks
from attnc._plan import Plan
from attnc._program import Attention

__all__ = ["attend", "gather", "shard"]


def shard(x: Tensor, dim: int, *, group: Any = None) -> Tensor:
    """Returns this rank's part of a whole sequence, which lies along `dim`."""
    ranks = Ranks(group, x.device)
    chunks = Chunks.balanced(x.shape[dim], ranks.count)
    parts = [x.narrow(dim, chunks.start(i), chunks.size(i)) for i in chunks.of(ranks.rank)]
    return torch.cat(parts, dim)


def gather(x: Tensor, dim: int, *, group: Any = None) -> Tensor:
    """Joins the whole sequence from each rank's shard. It has no gradient."""
    if x.requires_grad and torch.is_grad_enabled():
        raise Error("gather has no gradient; detach the tensor, or use torch.no_grad()")
    return Ranks(group, x.device).join(x, dim, True)


def attend(
    program: Attention,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    /,
    *,
    group: Any = None,
    return_lse: bool = False,
    plan: Plan | None = None,
    **keywords: Any,
) -> Any:
    """Computes this rank's shard of `program(q, k, v, **keywords)` from its shards of Q, K, V.

    Every rank of the group must make the call, and its backward pass.
    """
    if not isinstance(program, Attention):
        raise Error(f"program must come from attnc.load or attnc.compile, not be {type(program)}")
    if "return_stats" not in program.parameters and keywords.pop("return_stats", None) is not None:
        raise Error("context parallelism gives no statistics")
    arguments = program._arguments(keywords)
    return _parallel.attend(program._program, (q, k, v), arguments, return_lse, plan, group, True)
