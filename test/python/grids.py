"""Programs with an order of tokens, and the rows of such an order."""

import math

import numpy as np
import pytest

NEAR = """
def near(own, other, size, window):
    return 0 <= other - clamp(own - window // 2, 0, size - window) < window
"""


def window(grid, sizes, before=0, after=False):
    """A neighbourhood in raster order. Text before or after the grid sees all, and all see it."""
    shift = f" - {before}" if before else ""
    steps = [math.prod(grid[axis + 1 :]) for axis in range(len(grid))]
    terms = [
        f"near((q{shift}) // {step} % {n}, (kv{shift}) // {step} % {n}, {n}, {size})"
        for step, n, size in zip(steps, grid, sizes, strict=True)
    ]
    text = [f"q < {before} or kv < {before}"] * bool(before)
    text += [f"q >= {before + math.prod(grid)} or kv >= {before + math.prod(grid)}"] * after
    return f"{NEAR}def mask(b, h, q, kv):\n    return {' or '.join([*text, ' and '.join(terms)])}\n"


def declared(grid, brick=None, start=0):
    lines = [f"token_grid = {grid}", f"token_grid_start = {start}"]
    return "\n".join(lines + [f"token_brick = {brick}"] * bool(brick)) + "\n"


DILATED = "def mask(b, h, q, kv):\n    return kv <= q and (q - kv) % 8 == 0\n"
# Padding along every axis, and text on both sides.
SMALL = declared((3, 7, 13), (2, 8, 8), start=5) + window((3, 7, 13), (2, 4, 6), 5, True)
SMALL_LENGTH = 5 + 3 * 7 * 13 + 20

SCORES = """
bias: f32[heads, 13, 25]
dense: f32[q_len, kv_len]
of_key: f32[kv_len]
sinks: f32[heads]
def score(s, b, h, q, kv):
    x, y = q - 5, kv - 5
    near = bias[h, x // 13 % 7 - y // 13 % 7 + 6, x % 13 - y % 13 + 12]
    return 8 * tanh(s / 8) + near + dense[q, kv] + of_key[kv] + (kv - q) / kv_len
def sink(b, h):
    return sinks[h]
"""
each_schedule = pytest.mark.parametrize("arch", [90, 80])


def tokens_of(tiles, length, first=0):
    """Each row's token in a chunk from `first` on, or -1, as docs/order.md defines them."""
    brick, frame = tiles.brick, math.prod(tiles.grid[1:])
    earlier = -(-max(first - tiles.grid_start, 0) // frame)
    start = tiles.grid_start + earlier * frame - first
    sizes = (min((length - start) // frame, tiles.grid[0] - earlier), *tiles.grid[1:])
    end, rank = start + math.prod(sizes), len(sizes)
    padding = [(0, -size % side) for size, side in zip(sizes, brick, strict=True)]
    grid = np.pad(np.arange(start, end).reshape(sizes), padding, constant_values=-1)
    split = grid.reshape([x for n, b in zip(grid.shape, brick, strict=True) for x in (n // b, b)])
    outer = sorted(range(rank), key=lambda axis: axis == 0 or brick[axis] > 1)
    rows = split.transpose([2 * axis for axis in outer] + [2 * axis + 1 for axis in range(rank)])
    before = np.pad(np.arange(start), (0, -start % 128), constant_values=-1)
    return np.concatenate([before, rows.ravel(), np.arange(end, length)])
