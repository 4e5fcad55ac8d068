"""Batches packed with cu_seqlens."""

import numpy as np
import pytest
from support import example, generator, packed, program, starts

import attnc

Q_LENGTHS, KV_LENGTHS = [130, 0, 1, 300, 40, 128], [200, 50, 0, 257, 1, 128]


@pytest.mark.parametrize("name", ["full", "causal", "alibi", "block_diffusion"])
@pytest.mark.parametrize("align", ["start", "end"])
def test_each_sequence_is_as_if_alone(device, name, align):
    inputs, tables = packed(Q_LENGTHS, KV_LENGTHS)
    out, lse = device.check(example(name), *inputs, align=align, **tables)
    assert lse.shape == (4, sum(Q_LENGTHS))
    for b in range(len(Q_LENGTHS)):
        rows, keys = (slice(*table[b : b + 2]) for table in tables.values())
        alone = (x[None, part] for x, part in zip(inputs, (rows, keys, keys), strict=True))
        truth, true_lse = example(name).reference(*alone, layout="bshd", align=align)
        np.testing.assert_allclose(out[rows], truth[0], atol=4e-3)
        np.testing.assert_allclose(lse[:, rows], true_lse[0], atol=1e-4)


@pytest.mark.parametrize("name", ["full", "causal"])
def test_nan_in_other_sequences_stays_there(device, name):
    inputs, tables = packed([100, 100, 100], [70, 90, 70], dim=80)
    clean, _ = device.run(example(name), *inputs, **tables)
    for x, (first, end) in zip(inputs, [(100, 200), (70, 160), (70, 160)], strict=True):
        x[:first] = x[end:] = np.nan
    out, _ = device.run(example(name), *inputs, **tables)
    np.testing.assert_array_equal(out[100:200], clean[100:200])
    assert np.isfinite(out[100:200]).all()


PER_TOKEN = """
ids: i32[tokens]
bias: f32[tokens]
reach: i32[batch]
def mask(b, h, q, kv):
    return ids[q_start + q] == ids[kv_start + kv] and kv < reach[b] + 50 * h
def score(s, b, h, q, kv):
    return s + bias[kv_start + kv] * kv_len / 100
"""


def test_slices_of_one_tensor_with_data_for_each_token(device):
    lengths, numbers = [300, 5, 0, 420], generator(7)
    together = numbers.standard_normal((725, 3, 4, 64)).astype(np.float16)
    tensors = {
        "ids": np.arange(725) // 190,
        "bias": numbers.standard_normal(725),
        "reach": np.array([100, 3, 9, 400]),
    }
    tables = {"cu_seqlens_q": starts(lengths), "cu_seqlens_kv": starts(lengths)}
    device.check(program(PER_TOKEN), *together.swapaxes(0, 1), **tables, **tensors, grad=["bias"])


def test_many_short_sequences(device):
    numbers = generator(8)
    inputs, tables = packed(numbers.integers(0, 4, 70), numbers.integers(0, 40, 70), 6, 1)
    device.check(example("causal"), *inputs, align="end", max_q_len=3, **tables)


@pytest.mark.parametrize("arch", [90, 86])
@pytest.mark.parametrize("decode", [False, True])
@pytest.mark.parametrize("longest", [5, 20])
def test_rows_after_the_last_sequence_are_zero(device, arch, decode, longest):
    inputs, tables = packed([5, longest, 300], [9, 30, 10])
    options = {name: table[:-1] for name, table in tables.items()}
    options |= {"sinks": np.ones(4), "max_q_len": longest, "arch": arch, "decode": decode}
    out, lse = device.check(example("sinks"), *inputs, **options)
    assert (out[5 + longest :] == 0).all()
    assert (lse[:, 5 + longest :] == -np.inf).all()


def test_block_lists_count_within_each_sequence(device):
    inputs, tables = packed(Q_LENGTHS, KV_LENGTHS)
    lists = attnc.BlockLists(64, partial_indices=generator(9).integers(0, 4, (6, 1, 5, 2)))
    device.check(example("causal"), *inputs, block_lists=lists, **tables)


def test_tiles_are_counted_for_each_sequence(device):
    inputs, tables = packed([256, 0, 100], [256, 9, 300])
    tiles = example("causal").tiles(*map(device.put, inputs), **device.place(tables))
    assert (tiles.block_m, tiles.block_n) == (64, 64)
    assert (tiles.full, tiles.partial, tiles.empty) == (4 * (6 + 1), 4 * (4 + 2), 4 * (6 + 7))


@pytest.mark.parametrize("table", [[0, 9, 5], [1, 5, 10], [0, 5, 11]])
def test_a_bad_table_is_refused_where_the_host_can_see_it(table):
    inputs, tables = packed([5, 5], [5, 5])
    with pytest.raises(attnc.Error, match="cu_seqlens_q must rise from 0 to at most the 10 rows"):
        example("full")(*inputs, **{**tables, "cu_seqlens_q": np.array(table)})
