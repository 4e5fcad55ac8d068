"""8-bit attention beside keys that no query sees, attention sinks, and outliers."""

import numpy as np
import pytest
from support import example, example_bindings, generator, packed, program, qkv, rounded, slow
from test_quantize import ARCHS, KINDS, MOST_L1, check_kernel, relative_l1, to_e4m3, with_scores

import attnc

KEYS = np.arange(300)
HIDDEN = (KEYS >= 170) | (KEYS % 7 == 3)
BY_TABLE = "hidden: bool[300]\ndef mask(b, h, q, kv): return not hidden[kv]"
ADDITIVE = "bias: f32[300]\ndef score(s, b, h, q, kv): return s + bias[kv]"
# Each way to hide keys from 150 queries: the program, the call's keywords, and those keys.
WAYS = {
    "table": (BY_TABLE, {"hidden": HIDDEN}, HIDDEN),
    "causal": ("def mask(b, h, q, kv): return kv <= q", {}, KEYS >= 150),
    "window": ("def mask(b, h, q, kv): return 0 <= q - kv < 40", {"align": "end"}, KEYS < 111),
    "shifted": (
        "def mask(b, h, q, kv): return kv <= q",
        {"q_offset": 1100, "kv_offset": 1000},
        KEYS >= 250,
    ),
    "infinite": (ADDITIVE, {"bias": np.where(HIDDEN, -np.inf, 0)}, HIDDEN),
    "finite": (ADDITIVE, {"bias": np.where(HIDDEN, -1e9, 0)}, HIDDEN),
    "lists": (
        "",
        {"block_lists": attnc.BlockLists((256, 16), full_indices=np.array([[[[0, 2, 9]]]]))},
        ~np.isin(KEYS // 16, [0, 2, 9]),
    ),
}


def with_offset_keys(*sizes, **more):
    q, k, v = qkv(*sizes, **more)
    k[..., :8] += 100
    return q, k, v


@pytest.mark.parametrize("arch", [90, slow(89)])
@KINDS
@pytest.mark.parametrize("way", WAYS)
def test_keys_that_no_query_sees_change_no_bit(device, way, quantize, arch):
    source, keywords, hidden = WAYS[way]
    attend, options = program(source), {**keywords, "quantize": quantize, "arch": arch}
    q, k, v = with_offset_keys(1, 2, 150, 300, 64, kv_heads=1)
    clean = check_kernel(device, attend, q, k, v, **options)
    assert relative_l1(clean[0], attend.reference(q, k, v, **keywords)[0]) < MOST_L1[quantize]
    for size in (0, 1e4):
        for x in (k, v):
            x[:, :, hidden] = size * generator(size).standard_normal((hidden.sum(), 64))
        for ours, wanted in zip(device.run(attend, q, k, v, **options), clean, strict=True):
            np.testing.assert_array_equal(ours, wanted)


@ARCHS
@KINDS
@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("matrices", ["k", "v", "kv"])
def test_a_hidden_row_need_not_be_finite(device, matrices, bad, quantize, arch):
    attend, (q, k, v) = program(BY_TABLE), with_offset_keys(1, 1, 20, 300, 40)
    truth, true_lse = attend.reference(q, k, v, hidden=HIDDEN)
    for name in matrices:
        {"k": k, "v": v}[name][:, :, HIDDEN] = bad
    out, lse = device.run(attend, q, k, v, hidden=HIDDEN, quantize=quantize, arch=arch)
    assert relative_l1(out, truth) < MOST_L1[quantize]
    np.testing.assert_allclose(lse, true_lse, atol=0.03)


@KINDS
def test_the_slow_path_reads_inputs_in_e4m3(device, quantize):
    q, k, v = (to_e4m3(40 * x) for x in qkv(1, 2, 20, 300, 40))
    options = {"hidden": HIDDEN, "q_dtype": "e4m3", "kv_dtype": "e4m3"}
    options |= {"q_scale": 0.02, "k_scale": -0.03, "v_scale": 0.5}
    truth, _ = program(BY_TABLE).reference(q, k, v, **options)
    v[:, :, HIDDEN] = np.nan
    out, _ = device.run(program(BY_TABLE), q, k, v, quantize=quantize, **options)
    assert relative_l1(out, truth) < MOST_L1[quantize]


@KINDS
def test_a_key_counts_if_one_query_of_one_head_sees_it(device, quantize):
    """That query is far from the key, in a row of tiles that only one of the warps searches."""
    attend = program("def mask(b, h, q, kv): return kv < 4 or (h == 3 and q == 1000 + b)")
    q, k, v = qkv(2, 4, 1200, 100, 32, kv_heads=2)
    k[:, :, 4:] += 30
    check_kernel(device, attend, q, k, v, quantize=quantize, block_m=64)


@ARCHS
@KINDS
def test_each_packed_sequence_has_its_own_hidden_keys(device, quantize, arch):
    (q, k, v), tables = packed([5, 0, 140, 30], [200, 50, 141, 30])
    hidden = np.r_[5:250, 390]
    k[hidden] = v[hidden] = 3e4
    out, _ = check_kernel(
        device, example("causal"), q, k, v, quantize=quantize, arch=arch, **tables
    )
    assert relative_l1(out, example("causal").reference(q, k, v, **tables)[0]) < MOST_L1[quantize]


@KINDS
def test_a_nan_key_reaches_only_the_queries_that_see_it(device, quantize):
    q, k, v = with_offset_keys(1, 1, 300, 300, 64)
    truth, _ = example("causal").reference(q, k, v)
    k[0, 0, 200, 5] = np.nan
    out, _ = device.run(example("causal"), q, k, v, quantize=quantize)
    assert np.isnan(out[:, :, 200:]).all()
    assert relative_l1(out[:, :, :200], truth[:, :, :200]) < MOST_L1[quantize]


def test_an_infinite_value_is_not_saturated(device):
    q, k, v = qkv(1, 1, 20, 50, 64)
    truth, _ = example("full").reference(q, k, v)
    v[0, 0, 7, 0] = np.inf
    out, _ = device.run(example("full"), q, k, v, quantize="fp8")
    assert not np.isfinite(out[..., 0]).any()
    assert relative_l1(out[..., 1:], truth[..., 1:]) < MOST_L1["fp8"]


@ARCHS
@KINDS
@pytest.mark.parametrize("others", [0, -1e4])
def test_a_row_under_a_finite_fill_still_sees_its_keys(device, others, quantize, arch):
    """They count as hidden, and have values far larger than the others'."""
    attend = program("bias: f32[2, 300]\ndef score(s, b, h, q, kv): return s + bias[q % 2, kv]")
    bias = np.stack([np.where(HIDDEN, -1e4, others), np.full(300, -1e4)])
    q, k, v = qkv(1, 1, 64, 300, 64)
    v[:, :, HIDDEN] *= 1000
    out, _ = device.run(attend, q, k, v, bias=bias, quantize=quantize, arch=arch)
    truth, _ = attend.reference(q, k, v, bias=bias)
    for rows in (np.s_[0, 0, ::2], np.s_[0, 0, 1::2]):
        assert relative_l1(out[rows], truth[rows]) < MOST_L1[quantize]


@ARCHS
@pytest.mark.parametrize("lead", [8, 14, 25])
@pytest.mark.parametrize("value", [0, 1e-5, 0.01, 0.05])
@pytest.mark.parametrize(("keys", "sink"), [(128, 0), (500, 300), (500, 499)])
def test_fp8_keeps_the_keys_in_a_sinks_own_tile(device, keys, sink, value, lead, arch):
    q, k, v = with_scores(lead * (np.arange(keys) == sink))
    v[:, :, sink] = rounded(v[:, :, sink] * value, "bf16")
    out, lse = check_kernel(device, example("full"), q, k, v, quantize="fp8", arch=arch)
    truth, true_lse = example("full").reference(q, k, v, dtype="bf16")
    # An error in the sink's large score scales the whole row, whatever the weights' format.
    of_scores = relative_l1(np.exp(lse - true_lse), np.ones_like(lse))
    assert of_scores < lead / 400
    assert relative_l1(out, truth) < np.hypot(MOST_L1["fp8"], of_scores)


@ARCHS
@pytest.mark.parametrize("name", ["causal", "soft_cap", "sinks"])
def test_fp8_keeps_a_faint_key_with_huge_values(device, name, arch):
    q, k, v = with_scores(-14.0 * (np.arange(300) == 140))
    v[:, :, 140] *= 2.0**20
    keywords = example_bindings(name, 1, 1, 32, 300) | {"align": "end"}
    out, _ = check_kernel(device, example(name), q, k, v, quantize="fp8", arch=arch, **keywords)
    truth, _ = example(name).reference(q, k, v, dtype="bf16", **keywords)
    assert relative_l1(out, truth) < MOST_L1["fp8"]


@KINDS
def test_the_sample_of_a_long_sequence_has_only_keys_that_are_seen(device, quantize):
    attend, hidden = program("def mask(b, h, q, kv): return kv % 4 == 1"), np.arange(4500) % 4 != 1
    q, k, v = with_offset_keys(1, 1, 20, 4500, 32)
    k[:, :, hidden] = v[:, :, hidden] = -3e4
    out, _ = check_kernel(device, attend, q, k, v, quantize=quantize)
    assert relative_l1(out, attend.reference(q, k, v)[0]) < MOST_L1[quantize]


@ARCHS
def test_fp8_keeps_large_values_outside_the_sample(device, arch):
    q, k, v = qkv(1, 1, 20, 4500, 32)
    v[:, :, 8::400, 3] = 5000
    v[..., 9] = 3 * (np.arange(4500) % 4 == 0)
    out, _ = check_kernel(device, example("full"), q, k, v, quantize="fp8", arch=arch)
    truth, _ = example("full").reference(q, k, v)
    for channels in (3, 9, slice(10, None)):
        assert relative_l1(out[..., channels], truth[..., channels]) < MOST_L1["fp8"]


def test_int8_spreads_a_channel_of_outliers(device):
    """Without the rotation, that channel would leave the others 4 bits."""
    q, k, v = qkv(1, 1, 64, 512, 128)
    k[..., 37] *= 16
    q[..., 37] /= 16
    out, _ = check_kernel(device, example("full"), q, k, v, quantize="int8")
    assert relative_l1(out, example("full").reference(q, k, v)[0]) < 1.5 * MOST_L1["int8"]


def test_int8_spreads_a_constant_row(device):
    q, k, v = qkv(1, 1, 64, 512, 128)
    out, _ = check_kernel(device, example("full"), q / 8 + 1, k, v, quantize="int8")
    assert relative_l1(out, example("full").reference(q / 8 + 1, k, v)[0]) < MOST_L1["int8"]
