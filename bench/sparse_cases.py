"""The cases of sparse.py: keys chosen by each query, neighbourhoods, dilation and wide heads."""

import importlib
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import attnc

CAUSAL = "def mask(b, h, q, kv):\n    return kv <= q\n"
LATENT_DIM, ROTARY_DIM = 512, 64

Run = Callable[[], Any]
Mask = Callable[[Tensor, Tensor], Tensor]


@dataclass
class Problem:
    """Q, K, V and outputs are [batch, heads, length, dim], and K and V are not in pages."""

    q: Tensor
    k: Tensor
    v: Tensor
    program: str
    visible: Callable[[Tensor], Tensor]
    """For some rows, a mask that broadcasts to [batch, key heads, rows, keys]."""
    keywords: dict[str, Any] = field(default_factory=dict)
    pages: tuple[Tensor, Tensor] | None = None
    """What attnc reads in the place of K and V."""
    layout: dict[str, Any] = field(default_factory=dict)
    """The keywords that say where the sequences lie, which the dense program takes too."""
    variants: dict[str, dict[str, Any]] = field(default_factory=dict)
    """attnc's further lines, as the keywords that differ."""
    dense: str | None = None
    """The dense program that the sparse one is measured against."""
    peers: dict[str, Callable[[], Run]] = field(default_factory=dict)
    """Each imports and prepares a peer."""

    @property
    def leaves(self) -> list[Tensor]:
        return [x for x in (self.q, self.k, self.v) if x.requires_grad and x.is_leaf]


def normal(batch: int, heads: int, length: int, dim: int, grad: bool) -> Tensor:
    x = torch.randn(batch, length, heads, dim, dtype=torch.bfloat16)
    return x.transpose(1, 2).requires_grad_(grad)


def plain(heads: int, kv_heads: int, length: int, dim: int, grad: bool = True) -> list[Tensor]:
    return [normal(1, n, length, dim, grad) for n in (heads, kv_heads, kv_heads)]


def latent(batch: int, heads: int, q_len: int, kv_len: int, grad: bool) -> list[Tensor]:
    dim = LATENT_DIM + ROTARY_DIM
    k = normal(batch, 1, kv_len, dim, grad)
    return [normal(batch, heads, q_len, dim, grad), k, k[..., :LATENT_DIM]]


def choose(batch: int, heads: int, q_len: int, kv_len: int, count: int, size: int) -> Tensor:
    """[batch, heads, queries, count]: a query's own block and random earlier ones, then -1."""
    own = torch.arange(kv_len - q_len, kv_len)[:, None] // size
    blocks = torch.arange(-(-kv_len // size))
    scores = torch.rand(batch, q_len, heads, len(blocks)).transpose(1, 2) + (blocks == own)
    best = scores.masked_fill(blocks > own, -1).topk(count)
    return best.indices.masked_fill(best.values < 0, -1).int()


def listed(chosen: Tensor, size: int, kv_len: int) -> Callable[[Tensor], Tensor]:
    def visible(rows: Tensor) -> Tensor:
        keys, entries = torch.arange(kv_len), chosen[:, :, rows].long() + 1
        blocks = torch.zeros(*entries.shape[:3], -(-kv_len // size) + 1, dtype=torch.bool)
        is_causal = keys <= rows[:, None] + kv_len - chosen.shape[2]
        return blocks.scatter_(3, entries, True)[..., keys // size + 1] & is_causal

    return visible


def blocks(length: int, heads: int, kv_heads: int, count: int, size: int) -> Problem:
    """NSA: each query chooses blocks of keys, for all the heads of a key head."""
    q, k, v = plain(heads, kv_heads, length, 128)
    chosen = choose(1, kv_heads, length, length, count, size)

    def lists(indices: Tensor) -> dict[str, Any]:
        return {"block_lists": attnc.BlockLists((1, size), partial_indices=indices)}

    def fla() -> Run:
        attend = importlib.import_module("fla.ops.nsa").parallel_nsa
        indices = chosen.transpose(1, 2).contiguous().long()
        keywords = {"block_indices": indices, "block_counts": count, "block_size": size}
        return lambda: attend(*(x.transpose(1, 2) for x in (q, k, v)), **keywords).transpose(1, 2)

    return Problem(
        *(q, k, v, CAUSAL, listed(chosen, size, length)),
        keywords=lists(chosen.repeat_interleave(heads // kv_heads, 1)),
        variants={"attnc_key_heads": lists(chosen)} if kv_heads < heads else {},
        dense=CAUSAL,
        peers={"fla": fla},
    )


def fa3_on_rows(q: Tensor, cache: Tensor, rows: Tensor) -> Run:
    """Each query is a sequence, and the `rows` of the cache that it chose are pages of one key."""
    attend = importlib.import_module("flash_attn_interface").flash_attn_with_kvcache
    batch, heads, length, dim = q.shape
    each = q.detach().transpose(1, 2).reshape(-1, 1, heads, dim)
    pages, table = cache.detach().view(-1, 1, 1, dim), rows.flatten(0, 2)
    operands = each[..., LATENT_DIM:], pages[..., LATENT_DIM:], pages[..., :LATENT_DIM]
    keywords = {
        "qv": each[..., :LATENT_DIM],
        "cache_seqlens": (table >= 0).sum(1).int(),
        "page_table": table.clamp(min=0).int(),
        "softmax_scale": dim**-0.5,
    }
    return lambda: attend(*operands, **keywords).view(batch, length, heads, -1).transpose(1, 2)


def keys(length: int, heads: int, count: int, grad: bool) -> Problem:
    """DSA: each query chooses single keys of a latent cache."""
    q, k, v = latent(1, heads, length, length, grad)
    chosen = choose(1, 1, length, length, count, 1)
    return Problem(
        *(q, k, v, CAUSAL, listed(chosen, 1, length)),
        keywords={"block_lists": attnc.BlockLists((1, 1), partial_indices=chosen)},
        peers={} if grad else {"fa3": lambda: fa3_on_rows(q, k.transpose(1, 2), chosen)},
    )


def paged_keys(batch: int, heads: int, q_len: int, kv_len: int, count: int) -> Problem:
    """DSA's decode, from shuffled pages of 64 keys."""
    (q, k, v), size = latent(batch, heads, q_len, kv_len, False), 64
    chosen = choose(batch, 1, q_len, kv_len, count, 1)
    order = torch.randperm(batch * kv_len // size)
    in_order = k.reshape(-1, size, 1, k.shape[3])
    cache, table = torch.empty_like(in_order).index_copy_(0, order, in_order), order.view(batch, -1)
    pages = table.gather(1, chosen.flatten(1).clamp(min=0).long() // size).view_as(chosen)
    rows = torch.where(chosen < 0, -1, pages * size + chosen % size)
    return Problem(
        *(q, k, v, CAUSAL, listed(chosen, 1, kv_len)),
        keywords={
            "block_lists": attnc.BlockLists((1, 1), partial_indices=chosen),
            "page_table": table.int(),
            "kv_lens": torch.full((batch,), kv_len, dtype=torch.int32),
            "max_kv_len": kv_len,
            "align": "end",
        },
        pages=(cache, cache[..., :LATENT_DIM]),
        peers={"fa3": lambda: fa3_on_rows(q, cache, rows)},
    )


def masked(qkv: list[Tensor], program: str, mask: Mask, dense: str | None) -> Problem:
    """`mask` says in PyTorch what `program` says."""
    q, k, v = qkv
    length = q.shape[2]

    def flex() -> Run:
        torch.compiler.reset()
        make: Any = torch.compile(create_block_mask, dynamic=False)
        tiles = make(lambda b, h, i, j: mask(i, j), None, None, length, length, q.device)
        options: Any = None
        if q.shape[3] > 256:  # the best setting known to transformers
            options = {"BLOCK_M": 32, "BLOCK_N": 32, "num_stages": 2, "num_warps": 4}
        attend = torch.compile(flex_attention, dynamic=False)
        return lambda: attend(q, k, v, block_mask=tiles, kernel_options=options)

    def visible(rows: Tensor) -> Tensor:
        return mask(rows[:, None], torch.arange(length))[None, None]

    return Problem(q, k, v, program, visible, dense=dense, peers={"flex": flex})


def window_of(grid: tuple[int, ...], window: tuple[int, ...]) -> tuple[str, Mask]:
    """A window around each token of an image or a video, in raster order."""
    axes = [(math.prod(grid[i + 1 :]), grid[i], window[i]) for i in range(len(grid))]
    terms = (f"near(q // {s} % {n}, kv // {s} % {n}, {n}, {w})" for s, n, w in axes)
    program = (
        "def near(a, b, size, w):\n    return 0 <= b - clamp(a - w // 2, 0, size - w) < w\n"
        f"def mask(b, h, q, kv):\n    return {' and '.join(terms)}\n"
    )

    def mask(q: Tensor, kv: Tensor) -> Tensor:
        is_near = q >= 0
        for step, size, width in axes:
            place = kv // step % size - (q // step % size - width // 2).clamp(0, size - width)
            is_near = is_near & (place >= 0) & (place < width)
        return is_near

    return program, mask


def neighbourhood(grid: tuple[int, ...], window: tuple[int, ...], heads: int) -> Problem:
    return masked(plain(heads, heads, math.prod(grid), 128), *window_of(grid, window), "")


def packed_videos(
    frames: tuple[int, ...], frame: tuple[int, ...], window: tuple[int, ...], heads: int
) -> Problem:
    """Videos with different numbers of frames in one packed batch."""
    program, is_near = window_of((max(frames), *frame), window)
    lengths = torch.tensor(frames) * math.prod(frame)
    starts = torch.cat([lengths[:1] * 0, lengths.cumsum(0)])
    video, longest = torch.repeat_interleave(lengths), int(lengths.max())

    def mask(q: Tensor, kv: Tensor) -> Tensor:
        return (video[q] == video[kv]) & is_near(q - starts[video[q]], kv - starts[video[kv]])

    x = masked(plain(heads, heads, len(video), 128), program, mask, "")
    x.layout = {"cu_seqlens_q": starts.int(), "cu_seqlens_kv": starts.int()}
    x.layout |= {"max_q_len": longest, "max_kv_len": longest}
    return x


def video_chunk(grid: tuple[int, ...], window: tuple[int, ...], heads: int, frames: int) -> Problem:
    """A video's last frames, over shuffled pages of 64 keys."""
    (program, is_near), length, size = window_of(grid, window), math.prod(grid), 64
    q, k, v = plain(heads, heads, length, 128, False)
    first, order = length - frames * math.prod(grid[1:]), torch.randperm(length // size)
    caches = [torch.unflatten(t[0].transpose(0, 1), 0, (-1, size))[order.argsort()] for t in (k, v)]
    return Problem(
        *(q[:, :, first:], k, v, program),
        visible=lambda rows: is_near(first + rows[:, None], torch.arange(length))[None, None],
        pages=(caches[0], caches[1]),
        layout={
            "page_table": order[None].int(),
            "kv_lens": torch.tensor([length], dtype=torch.int32),
            "align": "end",
        },
        dense="",
    )


def dilated(length: int, heads: int, step: int, window: int | None = None) -> Problem:
    reach = f" and q - kv < {window}" if window else ""
    program = f"def mask(b, h, q, kv):\n    return kv <= q and (q - kv) % {step} == 0{reach}\n"

    def mask(q: Tensor, kv: Tensor) -> Tensor:
        return (kv <= q) & ((q - kv) % step == 0) & (q - kv < (window or length))

    return masked(plain(heads, heads, length, 128), program, mask, CAUSAL)


def wide(length: int, heads: int, dim: int) -> Problem:
    return masked(plain(heads, heads, length, dim, False), CAUSAL, lambda q, kv: kv <= q, None)


@dataclass(frozen=True)
class Case:
    group: str
    name: str
    make: Callable[..., Problem]
    real: tuple[Any, ...]
    tiny: tuple[Any, ...]


CASES = [
    Case("sparse", "sparse_nsa", blocks, (16384, 64, 4, 16, 64), (96, 4, 2, 2, 16)),
    Case("sparse", "sparse_dsa", keys, (8192, 64, 2048, False), (48, 2, 8, False)),
    Case(
        *("sparse", "sparse_video", neighbourhood),
        *(((16, 48, 48), (8, 16, 16), 8), ((4, 6, 6), (2, 4, 4), 1)),
    ),
    Case("sparse", "sparse_dilated", dilated, (16384, 16, 8), (128, 1, 8)),
    *(Case("wide", f"d{d}_8k_causal", wide, (8192, 16, d), (80, 1, d)) for d in (320, 384, 512)),
    Case("sparse_related", "nsa_group4", blocks, (16384, 32, 8, 16, 64), (96, 4, 1, 2, 16)),
    Case("sparse_related", "nsa_group1_b128", blocks, (16384, 16, 16, 8, 128), (96, 2, 2, 2, 32)),
    Case("sparse_related", "dsa_training", keys, (8192, 64, 2048, True), (48, 2, 8, True)),
    Case(
        "sparse_related",
        "dsa_decode_h128",
        paged_keys,
        (64, 128, 1, 32768, 2048),
        (2, 4, 1, 128, 8),
    ),
    Case(
        "sparse_related",
        "dsa_decode_h16_q2",
        paged_keys,
        (32, 16, 2, 16384, 2048),
        (2, 2, 2, 128, 8),
    ),
    Case(
        "sparse_related", "image", neighbourhood, ((128, 128), (32, 32), 16), ((12, 12), (4, 4), 1)
    ),
    Case(
        *("sparse_related", "video_odd", neighbourhood),
        *(((21, 30, 52), (7, 13, 17), 8), ((3, 5, 7), (3, 3, 5), 1)),
    ),
    Case(
        *("sparse_related", "video_packed", packed_videos),
        *(((16, 9, 12, 21), (32, 48), (8, 16, 16), 8), ((3, 2), (5, 7), (2, 3, 5), 1)),
    ),
    Case(
        *("sparse_related", "video_chunk_paged", video_chunk),
        *(((24, 48, 48), (8, 16, 16), 16, 4), ((4, 4, 8), (2, 3, 5), 1, 2)),
    ),
    Case("sparse_related", "dilated_3_window", dilated, (16000, 16, 3, 6000), (100, 1, 3, 40)),
]
