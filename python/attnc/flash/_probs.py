"""The softmax weights and dropout's choices, which FlashAttention returns for tests."""

from collections.abc import Callable
from typing import Any

import torch


def signed_weights(
    attend_to: Callable[[torch.Tensor, bool], torch.Tensor],
    v: torch.Tensor,
    sequences: dict[str, Any],
) -> torch.Tensor:
    """[batch, heads, queries, keys], negative where dropped.

    `attend_to(values, drops)` repeats the call. One-hot values make its output the weights of as
    many keys as a value has elements.
    """
    keys, width = torch.arange(v.shape[-3], device=v.device), v.shape[-1]
    longest = v.shape[-3]
    if sequences:
        starts = sequences["cu_seqlens_kv"].to(v.device, torch.int64)
        keys = keys - starts[torch.searchsorted(starts, keys, right=True) - 1]
        longest = sequences["max_kv_len"] or longest

    parts = []
    for first in range(0, max(longest, 1), width):
        one_hot = keys[:, None, None] == torch.arange(first, first + width, device=v.device)
        values = one_hot.to(v.dtype).expand(v.shape).contiguous()
        weights = attend_to(values, False)
        parts.append(torch.where(attend_to(values, True) == 0, -weights, weights))
    signed = torch.cat(parts, -1)[..., :longest]

    if sequences:
        starts, total = sequences["cu_seqlens_q"].to(v.device, torch.int64), signed.shape[0]
        rows = starts[:-1, None] + torch.arange(sequences["max_q_len"] or total, device=v.device)
        padded = torch.cat([signed, signed.new_zeros(1, *signed.shape[1:])])
        signed = padded[torch.where(rows < starts[1:, None], rows, total)]
    return signed.transpose(1, 2)
