"""A layer's KV cache, as the tensors that attnc takes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnc._writer import write_cache

PER_TOKEN = "fp8_per_token_head"
SCALED_ROWS, SCALED_ROW_BYTES = "fp8_ds_mla", 656
"""DeepSeek's latent rows, which hold their own scales."""
FP8 = {
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
    PER_TOKEN: torch.float8_e4m3fn,
}
"""By vLLM's name for the cache's type."""
LATENT_FP8 = dict.fromkeys(["fp8", "fp8_e4m3", SCALED_ROWS], torch.float8_e4m3fn)
SMALLEST_PAGE = 16
"""Any size works, but vLLM gives windows the smallest that it may, and small pages are slow."""
_SCALE_BYTES = 8
"""Of a token's two scales in one head."""


class Cache(NamedTuple):
    k: Tensor
    v: Tensor
    scales: dict[str, Any]
    """As keywords."""


def width_of(head_size: int, kind: str) -> int:
    """The elements that a token takes in one head."""
    return 2 * head_size + _SCALE_BYTES * (kind == PER_TOKEN)


def views_of(cache: Tensor, kind: str) -> Cache:
    """vLLM's cache is [pages, heads, page size, K and V], in any order in memory."""
    # Making views takes longer than a launch. On the tensor, they are freed when vLLM drops it.
    views = getattr(cache, "attnc_views", None)
    if views is None:
        views = cache.attnc_views = _split(cache.data, kind)  # type: ignore[attr-defined]
    return views


def _split(cache: Tensor, kind: str) -> Cache:
    scales = {}
    if kind == PER_TOKEN:
        # Scales between the rows would misalign them, so a head's scales follow all of its rows.
        pages, heads, size, width = cache.shape
        in_memory = cache if cache.stride(2) == width else cache.transpose(1, 2)
        runs = in_memory.view(pages, heads, size * width)
        end = size * (width - _SCALE_BYTES)
        cache = runs[..., :end].view(pages, heads, size, -1)
        k_scale, v_scale = runs[..., end:].view(torch.float32).chunk(2, -1)
        scales = {"k_scale": k_scale, "v_scale": v_scale}
    k, v = cache.view(FP8.get(kind, cache.dtype)).chunk(2, -1)
    return Cache(k, v, scales)


def write_scaled_rows(values: Tensor, rest: Tensor, pages: Tensor, slots: Tensor) -> None:
    """To the writer, each group of 128 values is a head of K or V with a scale for each token."""
    groups, scales, tail = pages[:, :, 0].split([512, 16, 128], -1)  # type: ignore[no-untyped-call]
    k_scale, v_scale = scales.view(torch.float32).chunk(2, -1)
    new, stored = (torch.unflatten(x, -1, (4, 128)).chunk(2, -2) for x in (values[:, 0], groups))
    write_cache(*new, *stored, slots=slots, k_scale=k_scale, v_scale=v_scale)
    write_cache(*rest.chunk(2, -1), *tail.view(rest.dtype)[:, :, None].chunk(2, -1), slots=slots)
