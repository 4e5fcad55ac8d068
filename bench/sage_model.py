"""The rounding of SageAttention 2's kernel for Hopper, in PyTorch, as a yardstick for errors.

It leaves out what the tensor cores cut from their sums, as attnc's simulator does.
"""

import torch
from torch import Tensor

TILE, LARGEST_E4M3 = 128, 448


def _as_int8(x: Tensor, *groups: int) -> Tensor:
    """Rows share a scale along every other one of the dimensions into which `groups` cuts them."""
    grouped = torch.unflatten(x, -2, (-1, *groups))
    scale = grouped.abs().amax((*range(-len(groups) - 1, -1, 2), -1), True).clamp(min=1e-30) / 127
    return ((grouped / scale).round() * scale).view(x.shape)


def _as_e4m3(x: Tensor) -> Tensor:
    return x.clamp(-LARGEST_E4M3, LARGEST_E4M3).to(torch.float8_e4m3fn).to(x.dtype)


def attend(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    """Takes [batch, heads, length, dim], with whole tiles of keys and a multiple of 16 queries."""
    q, k, v = q.double(), k.double(), v.double()
    keys = _as_int8(k - k.mean(-2, True), TILE // 8, 4, 2)
    scores = _as_int8(q, 2, 8) @ keys.mT / q.shape[-1] ** 0.5
    if causal:
        scores.masked_fill_(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -torch.inf)
    tiles = scores.unflatten(-1, (-1, TILE))
    running = tiles.amax(-1, True).cummax(-2).values
    weights = _as_e4m3((tiles - running).exp() * LARGEST_E4M3) / LARGEST_E4M3
    weights *= (running - scores.logsumexp(-1)[..., None, None]).exp()
    unit = v.abs().amax(-2, True) / LARGEST_E4M3
    return weights.flatten(-2) @ (_as_e4m3(v / unit) * unit)
