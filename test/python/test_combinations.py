"""Seeded mixtures of weighings, masks, layouts and options, through every kind of kernel."""

import random

import numpy as np
import pytest
from support import (
    assert_within_rule,
    dtype_of,
    generator,
    packed,
    paged,
    qkv,
    ragged,
    rounded,
    slow,
    truth_and_plain,
)
from weighings import CASES, CAUSAL

import attnc

MASKS = [
    "",
    CAUSAL,
    "def mask(b, h, q, kv):\n    return abs(q - kv) < 20 + 30 * h\n",
    "def mask(b, h, q, kv):\n    return (q // 16 + kv // 40 + b) % 3 == 0 and q % 11 != 3\n",
]
LENGTHS = [1, 2, 7, 16, 63, 64, 65, 100, 129, 200, 270]
SEEDS = [206, 568, 791, *range(10), *map(slow, range(10, 100))]
"""The first three have lists of so few keys that they need the exact delta."""


def draw_batch(pick, heads, kv_heads, dim, dtype):
    """Gives Q, K and V, and the options that describe them."""
    batch, kind = pick([1, 2, 3]), pick(["dense", "dense", "bshd", "packed", "paged", "ragged"])
    q_lengths, kv_lengths = ([pick(LENGTHS) for _ in range(batch)] for _ in range(2))
    if kind == "packed":
        q_lengths[-1] *= pick([1, 1, batch == 1])
        return packed(q_lengths, kv_lengths, heads, kv_heads, dim, dtype)
    if kind == "ragged":
        return ragged(q_lengths, kv_lengths, pick([1, 16, 48]), heads, kv_heads, dim, dtype=dtype)
    sizes = batch, heads, q_lengths[0], max(kv_lengths), dim
    q, k, v = qkv(*sizes, kv_heads=kv_heads, v_dim=pick([dim, dim, 24]), dtype=dtype)
    if kind == "paged":
        caches, options = paged(k, v, kv_lengths, pick([16, 128]))
        return [q, *caches], options
    if kind == "bshd":
        return [x.swapaxes(1, 2) for x in (q, k, v)], {"layout": "bshd"}
    size = pick([None, None, (1, 1), (1, 32), (16, 16), (48, 80)])
    if size is None:
        return [q, k, v], {}
    rows, columns = -(-q.shape[2] // size[0]), -(-k.shape[2] // size[1])
    indices = generator(sizes).integers(-1, columns, (batch, 1, rows, 3), np.int32)
    return [q, k, v], {"block_lists": attnc.BlockLists(size, partial_indices=indices)}


def draw(seed):
    """Gives a program, its inputs, its parameters and the options."""
    pick = random.Random(seed).choice
    case, (heads, kv_heads) = CASES[pick(list(CASES))], pick([(1, 1), (2, 1), (3, 3), (4, 2)])
    dim, dtype = pick([8, 32, 64, 64, 72, 128, 128, 256]), pick(["fp16", "bf16", "bf16", "fp32"])
    inputs, options = draw_batch(pick, heads, kv_heads, dim, dtype)
    options |= {"arch": pick([90, 90, 80, 86]), "scale": pick([None, None, 0.03, -0.1])}
    is_paged = "page_table" in options
    if not is_paged and pick([True, False, False]):
        options |= {"dropout": 0.2, "dropout_seed": seed}
    if not is_paged and "block_lists" not in options:
        options["deterministic"] = pick([False, True])
    return case.attend(pick(MASKS)), inputs, case.bindings(heads, 300, 300), options, pick


@pytest.mark.parametrize("seed", SEEDS)
def test_a_mixture(device, seed):
    attend, inputs, bound, options, pick = draw(seed)
    keywords, is_normalised = bound | options, not attend._is_unnormalized
    device.check_forward(attend, *inputs, **keywords)
    block = pick([1, 5, 64, (1, 16), (130, 3)])
    request = attnc.StatsRequest(is_normalised, is_normalised, True, True, block, pick([None, 1]))
    device.check_stats(attend, *inputs, request, **keywords)
    if "page_table" not in options:
        device.check_gradients(attend, *inputs, grad=pick([(), tuple(bound)]), **keywords)
        device.check_tangents(attend, *inputs, tangents=bound, **keywords)


@pytest.mark.parametrize("seed", [1963, 5258, 7002, 8550, 11729])
def test_a_few_gated_rows_meet_the_rule_over_many_draws(device, seed):
    """In one draw, a single weight's rounding decides a row's error, and plain's can be luckier."""
    attend, inputs, bound, options, _ = draw(seed)
    keywords, dtype, outputs = bound | options, dtype_of(inputs[0]), []

    def reference(plain):
        return attend.reference(*inputs, plain=plain, dtype=dtype, **keywords)[0]

    for _ in range(64):
        found = device.run(attend, *inputs, **keywords)[0]
        outputs.append([found, *truth_and_plain(inputs[0], reference)])
        normal = generator(seed, len(outputs)).standard_normal
        inputs = [rounded(normal(x.shape, np.float32), dtype) for x in inputs]
    assert_within_rule("output", *np.stack(outputs, 1), factor=2)
