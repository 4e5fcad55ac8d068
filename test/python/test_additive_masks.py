"""Additive masks, which large calls run as boolean ones where their values allow it."""

import numpy as np
import pytest
from support import (
    assert_accurate,
    assert_accurate_gradients,
    dtype_of,
    gradient_for,
    program,
    qkv,
    reference_gradients,
    rounded,
    slow,
    truth_and_plain,
)

import attnc

BATCH, QUERIES, KEYS = 2, 150, 600
LOWEST = float(np.finfo(np.float32).min)
SCORE = "def score(s, b, h, q, kv):\n    return s + bias[{}]\n"
DENSE = "bias: f32[batch, q_len, kv_len]\n" + SCORE.format("b, q, kv")
CAUSAL = "def mask(b, h, q, kv):\n    return kv <= q\n"
# No query of the first sequence sees it.
PADDED_KEY = KEYS - 1


def padding(low, lengths=(270, KEYS)):
    keys, queries = np.arange(KEYS), np.arange(QUERIES)[:, None]
    visible = (keys < np.array(lengths)[:, None, None]) & (keys <= 4 * queries)
    return np.where(visible, -0.0, low).astype(np.float32)


def with_low_rows(low):
    bias = padding(low)
    bias[1, :20] = low
    return bias


class Call:
    """One head, repeated until the call is large enough for the device."""

    def __init__(self, device, source=DENSE, dim=16, dtype="bf16"):
        self.device, self.attend = device, program(source)
        self.q, self.k, self.v = qkv(BATCH, 1, QUERIES, KEYS, dim, dtype=dtype)
        self.heads = 12 if device.name == "sim" else 512

    def repeated(self, *arrays):
        return [np.broadcast_to(x, (BATCH, self.heads, *x.shape[2:])) for x in arrays]

    def run(self, **keywords):
        results = self.device.run(self.attend, *self.repeated(self.q, self.k, self.v), **keywords)
        return [x[:, :1] for x in results]

    def gradients(self, **keywords):
        arrays = self.repeated(self.q, self.k, self.v, gradient_for(self.q, self.v))
        gradients = self.device.gradients(self.attend, *arrays, **keywords)
        return {name: x[:, :1] for name, x in gradients.items()}

    def check(self, **keywords):
        inputs = self.q, self.k, self.v
        references = truth_and_plain(
            self.q,
            lambda plain: self.attend.reference(
                *inputs, plain=plain, dtype=dtype_of(self.q), **keywords
            ),
        )
        assert_accurate(self.run(**keywords), *references)
        assert_accurate_gradients(
            self.gradients(**keywords), *reference_gradients(self.attend, *inputs, **keywords)
        )

    def skips(self, **keywords):
        """Whether each pass leaves out a key under a finite entry, as a NaN in its value shows."""
        q, k, v, dout = self.repeated(self.q, self.k, self.v, gradient_for(self.q, self.v))
        spoilt = v.copy()
        spoilt[0, 0, PADDED_KEY] = np.nan
        out = self.device.run(self.attend, q, k, spoilt, **keywords)[0]
        dq = self.device.gradients(self.attend, q, k, spoilt, dout, **keywords)["dq"]
        return [bool(np.isfinite(x).all()) for x in (out, dq)]

    def check_against_small_call(self, **keywords):
        """A small call adds the entries, and fp32 rounds low sums unlike the reference."""
        inputs = self.q, self.k, self.v
        ours = [*self.run(**keywords), *self.gradients(**keywords).values()]
        added = self.device.run(self.attend, *inputs, **keywords)
        added += self.device.gradients(self.attend, *inputs, **keywords).values()
        for x, y in zip(ours, added, strict=True):
            np.testing.assert_allclose(x, y, rtol=2**-6, atol=2**-7)


@pytest.mark.parametrize("low", [LOWEST, slow(-1e9), -1e4])
def test_low_entries_are_skipped(device, low):
    call = Call(device)
    call.check(bias=padding(low))
    assert call.skips(bias=padding(low)) == [True, True]


@pytest.mark.parametrize("keywords", [{}, slow({"arch": 80})], ids=str)
def test_rows_that_are_all_low_keep_their_equal_weights(device, keywords):
    call = Call(device)
    bias = with_low_rows(LOWEST)
    bias[0, 5], bias[1, 7, 100:] = -np.inf, -np.inf
    call.check_against_small_call(bias=bias, **keywords)
    assert call.skips(bias=bias, **keywords) == [True, True]


@pytest.mark.parametrize(("low", "is_mask"), [(-1e9, True), slow(-1e4, False)])
def test_such_rows_are_a_mask_only_if_scores_round_away(device, low, is_mask):
    call = Call(device)
    call.check_against_small_call(bias=with_low_rows(low))
    assert call.skips(bias=with_low_rows(low)) == [is_mask] * 2


@pytest.mark.parametrize("entry", [-3.0, slow(1e-3), np.nan, slow(np.inf)])
def test_one_other_entry_makes_it_a_bias(device, entry):
    call, bias = Call(device), padding(LOWEST)
    bias[1, 149, 590] = entry
    call.check_against_small_call(bias=bias)


def test_scores_that_outweigh_the_low_entries(device):
    call = Call(device)
    call.k[0, :, 500] = rounded(call.k[0, :, 500] * 2e4, "bf16")
    call.check(bias=padding(-1e4))


def test_a_mask_of_keys_beside_a_mask_function_and_a_sink(device):
    source = "bias: f16[batch, 1000]\ndef sink(b, h):\n    return 1.5\n" + SCORE.format("b, kv")
    call = Call(device, source + CAUSAL, dim=72, dtype="fp16")
    bias = np.where(np.arange(1000) < [[300], [1000]], 0, -65504).astype(np.float16)
    keywords = {"bias": bias, "q_offset": 461, "kv_offset": 7}
    call.check(**keywords)
    assert call.skips(**keywords, plan=attnc.Plan()) == [True, True]


@pytest.mark.slow
def test_a_sequence_that_is_all_padding(device):
    call = Call(device, "bias: f32[batch, kv_len]\n" + SCORE.format("b, kv"))
    bias = np.where(np.arange(KEYS) < [[300], [0]], 0, LOWEST).astype(np.float32)
    call.check_against_small_call(bias=bias)
    assert call.skips(bias=bias) == [True, True]


def test_a_low_row_has_no_share_in_an_lse_of_more_keys(device):
    call, bias = Call(device), with_low_rows(LOWEST)
    out, lse = call.run(bias=padding(LOWEST))
    arrays = call.repeated(call.q, call.k, call.v, out, lse, gradient_for(call.q, call.v))
    keywords = {"bias": device.put(bias), "dtype": "bf16"}
    dq = device.get(call.attend.backward(*map(device.put, arrays), **keywords).q)
    assert not dq[1, :, :20].any()
    assert dq[1, :, 20:].any()


@pytest.mark.slow
def test_the_slow_path_keeps_equal_weights(device):
    call, bias = Call(device), with_low_rows(LOWEST)
    bias[1, :, 3] = -np.inf
    q, k, v, dout = call.repeated(call.q, call.k, call.v, gradient_for(call.q, call.v))
    v = v.copy()
    v[1, 0, 3] = np.nan
    results = device.run(call.attend, q, k, v, bias=bias)
    results += device.gradients(call.attend, q, k, v, dout, bias=bias).values()
    for x in results:
        np.testing.assert_allclose(x[:, 0], x[:, 1], rtol=2**-6, atol=2**-7)


@pytest.mark.parametrize(
    ("declaration", "index", "keywords"),
    [
        ("heads, q_len, kv_len", "h, q, kv", {}),
        ("batch, q_len, kv_len", "b, q, kv", {"grad": ["bias"]}),
        ("1000", "q - kv", {}),
    ],
)
def test_biases_have_no_second_route(driver, tmp_path, declaration, index, keywords):
    def kernels(source, *flags):
        (tmp_path / "p.attn").write_text(source)
        return driver("compile", "p.attn", "--head-dim=64", "--emit=tile", *flags).stdout

    assert "@masked_forward" in kernels(DENSE)
    flags = [f"--grad={name}" for name in keywords.get("grad", [])]
    assert "@masked_" not in kernels(f"bias: f32[{declaration}]\n" + SCORE.format(index), *flags)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dim", "dtype", "keywords"),
    [
        (256, "bf16", {}),
        (64, "fp32", {}),
        (64, "bf16", {"dropout": 0.2, "dropout_seed": 1, "deterministic": True}),
        (128, "fp16", {"scale": -0.1, "splits": 2}),
    ],
)
def test_other_schedules(device, dim, dtype, keywords):
    call = Call(device, dim=dim, dtype=dtype)
    call.check_against_small_call(bias=with_low_rows(LOWEST), **keywords)
    call.check(bias=padding(-1e4), **keywords)


@pytest.mark.parametrize("dtype", ["bf16", "f32"])
@pytest.mark.parametrize("odd_key", [None, 1027, 2099])
def test_the_survey_of_long_rows_misses_no_entry(device, dtype, odd_key):
    """It loads most of such a row in words, and the rest one by one."""
    attend = program(f"bias: {dtype}[q_len, kv_len]\n" + SCORE.format("q, kv"))
    q, k, v = qkv(1, 1, 70, 2100, 16, dtype="bf16")
    bias = np.full((70, 2100), -(2.0**120), np.float32)
    bias[:, 1024:1026] = 0
    if odd_key:
        bias[69, odd_key] = -0.5
    truth, _ = attend.reference(q, k, v, bias=bias, dtype="bf16")
    # Only the boolean route leaves this key out.
    v[:, :, 5] = 0 if odd_key else np.nan
    heads = 16 if device.name == "sim" else 512
    repeated = [np.broadcast_to(x, (1, heads, *x.shape[2:])) for x in (q, k, v)]
    out, _ = device.run(attend, *repeated, bias=bias, decode=False)
    np.testing.assert_allclose(out[:, :1], truth, atol=2**-5)
