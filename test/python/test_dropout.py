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


@pytest.mark.parametrize("tiles", [{}, {"block_m": 64, "block_n": 48}], ids=str)
def test_the_bits_are_as_documented_for_any_tiles_and_offsets(device, tiles):
    bits = kept(device, 70, 200, 2, 2, dropout=0.3, q_offset=1001, kv_offset=3, **STATE, **tiles)
    expected = [
        oracle.keeps(0.3, *STATE.values(), b, h, q + 1001, kv + 3)
        for b, h, q, kv in np.ndindex(bits.shape)
    ]
    np.testing.assert_array_equal(bits.ravel(), expected)


@pytest.mark.parametrize("probability", [0.01, 0.5, 0.9])
def test_the_bits_look_independent(device, probability):
    draws = [
        kept(device, 256, 256, 2, 2, dropout=probability, dropout_seed=seed, dropout_offset=offset)
        for seed, offset in ((0, 0), (1, 0), (0, 1))
    ]
    centred = (np.array(draws) - (1 - probability)) / np.sqrt(probability * (1 - probability))
    bound = 5 / np.sqrt(centred.size / 2)
    assert abs(centred.mean()) < bound
    for axis in range(centred.ndim):
        assert abs((centred * np.roll(centred, 1, axis)).mean()) < bound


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
