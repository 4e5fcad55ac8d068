"""`attnc.merge` as a node of PyTorch's graph."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from attnc import _autograd, _contexts
from attnc._mapped import Step
from attnc._native import Error


def is_needed(parts: Any, out: Any) -> bool:
    tensors = [out, *(x for part in parts for x in part)]
    _contexts.refuse_tangents(tensors)
    if not (_autograd.is_needed(tensors) or _contexts.is_transformed(tensors)):
        return False
    if out is not None:
        raise Error("a merge with out has no gradient and cannot be transformed; leave it out")
    return True


def merge(launch: Callable[[Any], Any], parts: Any, rows: int | None) -> Any:
    """`rows` is the outputs' dimension of queries, if it comes before the heads."""
    if torch.compiler.is_dynamo_compiling():  # The launch cannot be part of a graph anyway.
        eagerly: Any = torch.compiler.disable
        return eagerly(merge)(launch, parts, rows)

    def run(*tensors: Any) -> Any:
        return launch(list(zip(tensors[::2], tensors[1::2], strict=True)))

    tensors = (torch.as_tensor(x) for part in parts for x in part)
    return Step(run, functools.partial(_gradients, rows))(*tensors)


def _gradients(rows: int | None, saved: Sequence[Any], douts: Any, _: Any) -> list[Any]:
    """They come from the parts alone, since the merged output is rounded."""

    def transposed(x: Any) -> Any:
        """Between the orders of LSE and of an output."""
        return x if rows is None else x.transpose(rows, rows + 1)

    (dout, dlse), outs = douts, saved[:-2:2]
    lses = torch.stack([x.float() for x in saved[1:-2:2]])
    is_empty = lses.isinf()
    lowest = torch.finfo(torch.float32).min
    weights = lses.masked_fill(is_empty, lowest).softmax(0).masked_fill(is_empty, 0)
    by_lse: Any = 0 if dlse is None else dlse
    by_outs: list[Any] = [None] * len(outs)
    if dout is not None:
        dout = dout.float()
        products = torch.stack([transposed((dout * x).sum(-1)) for x in outs]).float()
        products = torch.where(is_empty, 0, products)
        by_lse = by_lse + products - (weights * products).sum(0)
        by_outs = [transposed(x).unsqueeze(-1) * dout for x in weights.unbind()]
    return [x for pair in zip(by_outs, (weights * by_lse).unbind(), strict=True) for x in pair]
