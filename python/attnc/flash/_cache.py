"""A cache of keys and values, as FlashAttention describes one. Nothing here waits for a GPU."""

from typing import Any

import torch

from attnc._capi import Error


def _can_look_at(x: torch.Tensor) -> bool:
    return x.device.type == "cpu" and not torch.compiler.is_compiling()


def _check_range(indices: torch.Tensor, end: int, what: str) -> None:
    """On a GPU, PyTorch's indexing checks the upper bound."""
    if _can_look_at(indices) and ((indices < 0) | (indices >= end)).any():
        raise Error(f"{what} must be from 0 to below {end}")


def check_indices(name: str, x: Any, rank: int, batch: int, device: torch.device) -> None:
    if x is None:
        return
    if not isinstance(x, torch.Tensor) or x.dtype not in (torch.int32, torch.int64):
        raise Error(f"{name} must be a tensor of int32")
    if x.ndim != rank or x.shape[0] != batch:
        wanted = f"[{batch}]" if rank == 1 else f"[{batch}, any]"
        raise Error(f"{name} must have the shape {wanted}, not {list(x.shape)}")
    if x.device != device:
        raise Error(f"{name} is on {x.device}, but q is on {device}")


def table_of(
    cache: torch.Tensor, batch: int, rows: torch.Tensor | None, block_table: torch.Tensor | None
) -> torch.Tensor:
    """A cache without pages is one that has a single page for each sequence."""
    if block_table is not None:
        if rows is not None:
            raise Error("cache_batch_idx cannot go with block_table")
        return block_table
    if rows is not None:
        _check_range(rows, cache.shape[0], "cache_batch_idx")
        return rows[:, None]
    if cache.shape[0] < batch:
        raise Error(f"the cache holds {cache.shape[0]} sequences, but q has {batch}")
    return torch.arange(batch, dtype=torch.int32, device=cache.device)[:, None]


def positions_after(lengths: torch.Tensor, count: int) -> torch.Tensor:
    """[batch, count]"""
    first = lengths[:, None].long()
    return first if count == 1 else first + torch.arange(count, device=lengths.device)


def rotate(
    x: torch.Tensor, cos: Any, sin: Any, positions: torch.Tensor, interleaved: bool
) -> torch.Tensor:
    """The rotary embedding of [batch, length, heads, dim], computed in fp32."""
    if cos is None or sin is None:
        raise Error("rotary_cos and rotary_sin go together")
    if cos.ndim != 2 or cos.shape != sin.shape or 2 * cos.shape[1] > x.shape[3]:
        raise Error(
            f"rotary_cos and rotary_sin must both be [positions, at most {x.shape[3] // 2}],"
            f" not {list(cos.shape)} and {list(sin.shape)}"
        )
    _check_range(positions, cos.shape[0], "a position in rotary_cos")
    pairs = cos.shape[1]
    cos, sin = cos[positions][:, :, None].float(), sin[positions][:, :, None].float()
    first = slice(0, 2 * pairs, 2) if interleaved else slice(0, pairs)
    second = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)
    real, imaginary = x[..., first], x[..., second]
    rotated = x.clone()
    rotated[..., first] = torch.addcmul(real * cos, imaginary, sin, value=-1)
    rotated[..., second] = torch.addcmul(real * sin, imaginary, cos)
    return rotated


def check_new(name: str, new: torch.Tensor, cache: torch.Tensor, batch: int, count: int) -> None:
    wanted = (batch, count, *cache.shape[2:])
    if new.shape != wanted or new.dtype != cache.dtype or new.device != cache.device:
        raise Error(
            f"{name} must be {list(wanted)} of {cache.dtype} on {cache.device},"
            f" not {list(new.shape)} of {new.dtype} on {new.device}"
        )


def slots_of(
    cache: torch.Tensor, table: torch.Tensor, positions: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The page, and the row in it, of each position."""
    page_size = cache.shape[1]
    _check_range(positions, table.shape[1] * page_size, "the position of a new key in the cache")
    if table.shape[1] == 1:
        pages, rows = table, positions
    else:
        pages, rows = table.gather(1, positions // page_size), positions % page_size
    _check_range(pages, cache.shape[0], "the block of a new key")
    return pages, rows
