"""Inputs that have broken other attention kernels."""

import numpy as np
import oracle
import pytest
from support import example, generator, program, qkv, rounded

EXACT_SIZES = """
rows: f32[q_len]
columns: f32[kv_len]
pairs: f32[q_len, kv_len]
keep: bool[kv_len]

def mask(b, h, q, kv):
    return keep[kv]

def score(s, b, h, q, kv):
    if q >= q_len or kv >= kv_len or not keep[kv]:
        return inf - inf if kv % 2 else 3e38
    return s + rows[q] + columns[kv] + pairs[q, kv]
"""


@pytest.mark.parametrize("length", [1, 63, 129, 2046])
def test_padding_lanes_leave_no_trace(device, length):
    random, q_len = generator(length), min(length, 200)
    tensors = {
        "rows": random.standard_normal(q_len, np.float32),
        "columns": random.standard_normal(length, np.float32),
        "pairs": random.standard_normal((q_len, length), np.float32),
        "keep": np.arange(length) % 7 != 3,
    }
    inputs = qkv(max(1, 64 // q_len), 1, q_len, length, 64)
    device.check(program(EXACT_SIZES), *inputs, grad=["rows", "columns", "pairs"], **tensors)


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("scale", [0.0, -0.2, 1e-30, 1e-42, 30.0, 1e8, -1e8, 1e25])
@pytest.mark.parametrize("name", ["causal", "alibi"])
def test_any_finite_scale(device, name, dtype, scale):
    inputs = qkv(1, 2, 150, 150, 64, dtype=dtype)
    # There even plain attention's dQ and dK overflow: they are its rounding errors times the scale.
    overflows = dtype == "fp16" and scale == 1e25
    (device.check_forward if overflows else device.check)(example(name), *inputs, scale=scale)


@pytest.mark.parametrize("shift", [-6e4, 1e9, -3e38])
def test_the_softmax_is_that_of_the_scores_as_rounded_to_fp32(device, shift):
    q, k, v = qkv(1, 1, 70, 300, 64)
    bias = (shift + 2 * generator(1).integers(0, 100, (70, 300))).astype(np.float32)
    attend = program("t: f32[q_len, kv_len]\ndef score(s, b, h, q, kv): return t[q, kv]")
    out, lse = device.check_forward(attend, q, k, v, t=bias)
    device.check_gradients(attend, q, k, v, t=bias, grad=["t"])
    top = bias.max(1, keepdims=True).astype(np.float64)
    expected, rest = oracle.softmax_attention(bias - top, v[0, 0])
    np.testing.assert_allclose(out[0, 0], expected, atol=3e-3)
    np.testing.assert_allclose(lse[0, 0], top[:, 0] + rest, rtol=1e-6)


def test_first_tiles_and_whole_rows_of_minus_infinity(device):
    attend = program("def score(s, b, h, q, kv): return s if kv > 400 and q % 3 else -inf")
    out, lse = device.check(attend, *qkv(1, 2, 100, 500, 64))
    assert (out[:, :, ::3] == 0).all()
    assert (lse[:, :, ::3] == -np.inf).all()


def test_a_row_with_nothing_visible_has_its_sink_as_lse(device):
    sinks = np.array([-2.5, 1e4, -np.inf], np.float32)
    out, lse = device.check(example("sinks"), *qkv(2, 3, 500, 100, 64), window=20, sinks=sinks)
    assert (out[:, :, 119:] == 0).all()
    np.testing.assert_allclose(lse[:, :, 119:], np.broadcast_to(sinks[:, None], (2, 3, 381)), 1e-6)


def test_keys_that_no_query_sees_are_not_loaded(device):
    q, k, v = qkv(1, 2, 100, 700, 64)
    k[:, :, :384] = v[:, :, :384] = np.nan
    device.check(example("sliding_window"), q, k, v, window=100, align="end")


def test_a_window_of_2_to_the_31_does_not_overflow(device):
    attend = program("window: i32\ndef mask(b, h, q, kv): return kv <= q < kv + window")
    inputs = qkv(1, 2, 300, 300, 64)
    out, _ = device.run(attend, *inputs, window=2**31 - 1)
    np.testing.assert_array_equal(out, device.run(example("causal"), *inputs, block_n=64)[0])


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("end", [131_072, 2**30 - 1])
def test_alibi_far_into_a_sequence(device, dtype, end):
    kv_len = 131_072 if device.name == "cuda" else 2048
    inputs = qkv(1, 8, 64, kv_len, 64, kv_heads=1, dtype=dtype)
    device.check(example("alibi"), *inputs, kv_offset=end - kv_len, align="end")


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("scale", [0.125, 2.0, 10.0, 100.0])
def test_a_soft_cap_that_saturates(device, dtype, scale):
    device.check(example("soft_cap"), *qkv(2, 4, 300, 300, 64, dtype=dtype), scale=scale)


def test_a_soft_cap_far_above_the_logits(device):
    attend = program("cap: f32\ndef score(s, b, h, q, kv): return cap * tanh(s / cap)")
    device.check(attend, *qkv(1, 2, 200, 200, 64), cap=1e6)


BIAS_VIEWS = {
    "aligned": lambda t: t[:, :, :384],
    "odd start": lambda t: t[:, :, 1:385],
    "every other": lambda t: t[:, :, :768:2],
    "odd rows": lambda t: np.ascontiguousarray(t[:, :, :385])[:, :, :384],
    "one row": lambda t: np.broadcast_to(t[:1, :1, :384], (2, 150, 384)),
    "transposed": lambda t: np.asfortranarray(t[:, :, :384]),
}


@pytest.mark.parametrize("view", BIAS_VIEWS)
@pytest.mark.parametrize("element", ["f16", "f32"])
def test_a_dense_bias_with_any_strides(device, view, element):
    source = (
        f"t: {element}[heads, q_len, kv_len]\ndef score(s, b, h, q, kv): return s + t[h, q, kv]"
    )
    stored = generator(view).standard_normal((2, 150, 800), np.float32)
    bias = BIAS_VIEWS[view](rounded(stored, "fp16") if element == "f16" else stored)
    device.check(program(source), *qkv(1, 2, 150, 384, 64), t=bias, grad="t")


@pytest.mark.parametrize("index", ["kv - q", "abs(q - kv)", "kv - q // 2 * 2"])
def test_a_row_of_indices_that_wraps_around(device, index):
    attend = program(f"t: f32[n]\ndef score(s, b, h, q, kv): return s + t[{index}]")
    device.check(attend, *qkv(1, 1, 300, 300, 64), t=generator(2).standard_normal(300), grad="t")


@pytest.mark.parametrize(
    "index",
    ["clamp(kv - q, -100, 100)", "clamp(kv - 2 * q, 0, 200)", "(kv * q) % 201", "int(s * 9)"],
)
def test_a_small_table(device, index):
    source = f"t: f32[batch, 201, heads]\ndef score(s, b, h, q, kv): return s + t[b, {index}, h]"
    q, k, v = qkv(3, 4, *((300, 700) if device.name == "cuda" else (140, 330)), 64, kv_heads=2)
    # Whole numbers make every dot product exact, so that `int` of one has a single right value.
    inputs = np.round(q), np.round(k), v
    device.check(program(source), *inputs, t=generator(3).standard_normal((3, 201, 4)), grad="t")
