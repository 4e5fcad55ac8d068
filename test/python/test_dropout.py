import functools
import itertools
import math

import numpy as np
import oracle
import pytest
from support import example, example_bindings, packed, qkv

import attnc

STATE = {"dropout_seed": 2**63 + 12345, "dropout_offset": 2**40 + 7}


def kept(device, q_len, kv_len, batch=1, heads=1, **keywords):
    """With equal scores, the output for one-hot values shows it."""
    q, k = (np.zeros((batch, heads, n, 8), np.float16) for n in (q_len, kv_len))
    v = np.broadcast_to(np.eye(kv_len, dtype=np.float16), (batch, heads, kv_len, kv_len))
    return device.run(example("full"), q, k, v, **keywords)[0] > 0


def test_the_oracle_is_philox():
    """The known answers that Random123 publishes."""
    assert oracle.philox(0, 0, 0, 10) == (0xFF1DAE59, 0x6CD10DF2)
    assert oracle.philox(0x243F6A88, 0x85A308D3, 0x13198A2E, 10) == (0xDD7CE038, 0xF62A4C12)


@functools.cache
def documented(shape, probability, q_offset, kv_offset):
    bits = [
        oracle.keeps(probability, *STATE.values(), b, h, q + q_offset, kv + kv_offset)
        for b, h, q, kv in np.ndindex(shape)
    ]
    return np.reshape(bits, shape)


# Threads share a draw only if both offsets are multiples of 16.
OFFSETS = [(0, 0), (1008, 48), (1001, 3), (16, 8)]


@pytest.mark.parametrize("tiles", [{}, {"block_m": 64, "block_n": 48}, {"arch": 80}], ids=str)
def test_the_bits_are_as_documented_for_any_tiles_and_offsets(device, tiles):
    for q_offset, kv_offset in OFFSETS:
        offsets = {"q_offset": q_offset, "kv_offset": kv_offset}
        bits = kept(device, 70, 152, 2, 2, dropout=0.3, **offsets, **STATE, **tiles)
        np.testing.assert_array_equal(bits, documented(bits.shape, 0.3, q_offset, kv_offset))


@pytest.mark.parametrize(("v_dim", "tiles"), [(64, {}), (72, {}), (72, {"arch": 80})], ids=str)
def test_the_backward_pass_has_those_bits_too(device, v_dim, tiles):
    """With equal scores, dV for a one-hot dO shows them."""
    queries = v_dim - 2
    q, k = (np.zeros((2, 2, n, 8), np.float16) for n in (queries, 152))
    dout = np.broadcast_to(np.eye(queries, v_dim, dtype=np.float16), (2, 2, queries, v_dim))
    v = np.zeros((2, 2, 152, v_dim), np.float16)
    for q_offset, kv_offset in OFFSETS:
        keywords = {"q_offset": q_offset, "kv_offset": kv_offset, **STATE, **tiles}
        dv = device.gradients(example("full"), q, k, v, dout, dropout=0.3, **keywords)["dv"]
        bits = dv[..., :queries].swapaxes(2, 3) > 0
        np.testing.assert_array_equal(bits, documented(bits.shape, 0.3, q_offset, kv_offset))


@pytest.mark.parametrize("probability", [0.001, 0.1, 0.5, 0.9])
def test_the_bits_look_independent(device, probability):
    draws = [
        kept(device, 256, 256, 2, 2, dropout=probability, dropout_seed=seed, dropout_offset=offset)
        for seed, offset in ((0, 0), (1, 0), (0, 1))
    ]
    centred = (np.array(draws) - (1 - probability)) / np.sqrt(probability * (1 - probability))
    # At a small p, a product is nearly always 0, and its tail is heavier than a normal one.
    bound = (5 if probability > 0.01 else 10) / np.sqrt(centred.size / 2)
    assert abs(centred.mean()) < 5 / np.sqrt(centred.size)
    for axis in range(3):
        assert abs((centred * np.roll(centred, 1, axis)).mean()) < bound
    # These reach each other pair of the same draw, and the neighbouring draws.
    flips, index = (0, 1, 2, 8, 9, 16), np.arange(256)
    for of_q, of_kv in list(itertools.product(flips, flips))[1:]:
        other = centred[..., index ^ of_q, :][..., index ^ of_kv]
        assert abs((centred * other).mean()) < bound


@pytest.mark.parametrize("probability", [0.1, 0.5])
def test_the_pairs_of_one_draw_are_dropped_as_if_each_had_its_own(device, probability):
    bits = kept(device, 1024, 256, 2, 2, dropout=probability, **STATE)
    dropped = (~bits).reshape(-1, 2, 4, 2, 16, 2, 4, 2).sum((1, 3, 5, 7))
    binomial = [
        math.comb(16, n) * probability**n * (1 - probability) ** (16 - n) for n in range(17)
    ]
    expected = dropped.size * np.array(binomial)
    counts = np.bincount(dropped.ravel(), minlength=17)
    assert (abs(counts - expected) < 5 * np.sqrt(expected) + 2).all()


@pytest.mark.parametrize(
    ("name", "dim"),
    [("full", 64), ("causal", 128), ("soft_cap", 128), ("sinks", 256), ("t5_buckets", 64)],
)
@pytest.mark.parametrize("deterministic", [False, True])
def test_both_passes_drop_the_same(device, name, dim, deterministic):
    bindings = example_bindings(name, 2, 4, 200, 330)
    grad = ["bias"] if name == "t5_buckets" and deterministic else []
    device.check(
        example(name),
        *qkv(2, 4, 200, 330, dim, kv_heads=2),
        dropout=0.25,
        deterministic=deterministic,
        grad=grad,
        **STATE,
        **bindings,
    )


def test_short_packed_queries_with_a_state_in_memory(device):
    inputs, tables = packed([3, 0, 40], [100, 5, 20], 8, 2)
    keywords = {"dropout": 0.5, "align": "end", **tables}
    out, _ = device.check(example("causal"), *inputs, dropout_state=np.array([5, 6]), **keywords)
    same, _ = device.run(example("causal"), *inputs, dropout_seed=5, dropout_offset=6, **keywords)
    np.testing.assert_array_equal(out, same)


def test_without_a_seed_each_call_draws_anew(device):
    assert (kept(device, 64, 64, dropout=0.5) != kept(device, 64, 64, dropout=0.5)).any()


@pytest.mark.parametrize("probability", [-0.1, 1.0, np.nan])
def test_a_probability_out_of_range(probability):
    with pytest.raises(attnc.Error, match="dropout must be from 0 to below 1"):
        example("full")(*qkv(1, 1, 8, 8, 64), dropout=probability)
