"""Gradients where the rounding of LSE or of the output would show."""

import numpy as np
import pytest
import support
from support import example, generator, packed, program, qkv

ADDED = "t: f32[q_len, kv_len]\ndef score(s, b, h, q, kv): return s + t[q, kv]\n"
CAUSAL = "def mask(b, h, q, kv): return kv <= q\n"
LOWEST = float(np.finfo(np.float32).min)
KERNELS = {
    "five products": {},
    "deterministic": {"deterministic": True},
    "split": {"splits": 3},
    "mma.sync": {"arch": 86},
    "small tiles": {"bwd_block_m": 48, "bwd_block_n": 16},
}


def left_padding(fill, length=200):
    """Rows 0 to 69 see only the fill, and the others real keys too."""
    return np.where(np.arange(length) < 70, fill, 0).astype(np.float32) * np.ones((length, 1), "f4")


def assert_weights_sum_to_1(device, attend, q, k, v, **keywords):
    """dV summed over the keys is dO summed over the queries. Plain attention may be far from the
    truth at such logits, so the accuracy rule alone would allow much."""
    dout = np.abs(support.gradient_for(q, v))
    dv = device.check_gradients(attend, q, k, v, dout=dout, **keywords)["dv"]
    ours, wanted = (x.astype(np.float64).sum((0, 1, 2)) for x in (dv, dout))
    np.testing.assert_allclose(ours, wanted, rtol=5e-3)


@pytest.mark.parametrize("fill", [-1e4, -1e7, -1e9, LOWEST, 1e9])
def test_rows_whose_keys_all_carry_a_huge_fill(device, fill):
    inputs = qkv(2, 2, 200, 200, 64, kv_heads=1, dtype="bf16")
    assert_weights_sum_to_1(device, program(ADDED + CAUSAL), *inputs, t=left_padding(fill))


@pytest.mark.parametrize("kernels", list(KERNELS)[1:])
def test_a_huge_fill_in_every_kind_of_kernel(device, kernels):
    keywords = {"t": left_padding(LOWEST), **KERNELS[kernels]}
    assert_weights_sum_to_1(device, program(ADDED + CAUSAL), *qkv(1, 2, 200, 200, 64), **keywords)


@pytest.mark.parametrize(
    ("dim", "dtype", "more"),
    [
        (256, "bf16", {}),
        (256, "bf16", {"stored_tile_cap": 1}),
        (512, "fp16", {}),
        (64, "fp32", {}),
        (512, "fp32", {}),
    ],
)
def test_a_huge_fill_at_other_sizes(device, dim, dtype, more):
    inputs = qkv(1, 1, 200, 200, dim, dtype=dtype)
    assert_weights_sum_to_1(
        device, program(ADDED + CAUSAL), *inputs, t=left_padding(LOWEST), **more
    )


def test_a_huge_fill_among_many_ordinary_tiles(device):
    source = "def score(s, b, h, q, kv): return s - 1e30 if q == 77 * h + b else s"
    assert_weights_sum_to_1(device, program(source), *qkv(6, 8, 600, 70, 16))


def test_a_huge_fill_in_more_tiles_than_there_are_blocks(device):
    """Under a mask the blocks then take pairs of tiles, of which each head has an odd number."""
    source = "def score(s, b, h, q, kv): return s - 1e30 if q % 64 == h else s\n" + CAUSAL
    batch = 11 if device.name == "cuda" else 1
    assert_weights_sum_to_1(device, program(source), *qkv(batch, 9, 300, 40, 16))


def test_a_huge_fill_in_a_packed_batch_with_dropout_and_a_loss_on_lse(device):
    inputs, tables = packed([70, 0, 130], [90, 5, 200])
    attend = program(CAUSAL + "def score(s, b, h, q, kv): return s - 1e30 if kv < 40 else s")
    dlse = generator(1).standard_normal((4, 200), np.float32)
    device.check_gradients(attend, *inputs, dlse=dlse, dropout=0.25, dropout_seed=3, **tables)


def test_a_sink_as_huge_as_the_keys_gets_its_share(device):
    source = (
        "t: f32[heads]\ndef score(s, b, h, q, kv): return s + 1e30\ndef sink(b, h): return t[h]"
    )
    t = np.full(64, 1e30, np.float32)
    device.check_gradients(program(source), *qkv(1, 64, 9, 7, 16), t=t, grad=["t"])


@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
@pytest.mark.parametrize("scale", [2.0**10, 2.0**20, 2.0**40])
@pytest.mark.parametrize("name", ["causal", "alibi", "dense_bias"])
def test_rows_that_one_huge_logit_dominates(device, name, scale, dtype):
    """Kernels must then agree on each logit to the last bit."""
    q, k, v = qkv(1, 2, 150, 150, 64, dtype=dtype)
    keywords = support.example_bindings(name, 1, 2, 150, 150)
    dout = np.abs(support.gradient_for(q, v))
    dv = device.gradients(example(name), q, k, v, dout, scale=scale, **keywords)["dv"]
    np.testing.assert_allclose(dv.sum(2, dtype=np.float64), dout.sum(2), rtol=5e-3)


def with_offsets(keys, values, sharpness=1):
    def change(q, k, v):
        of_k, of_v = generator("offsets").standard_normal((2, k.shape[-1]), np.float32)
        return q * sharpness, k + keys * of_k, v + values * of_v

    return change


def one_hot(gain):
    def change(q, k, v):
        k = k * 8 / np.linalg.norm(k, axis=-1, keepdims=True)
        return k * gain, k, v

    return change


def with_a_sink(logit, value):
    def change(q, k, v):
        q[..., 0], k[..., 0], k[..., 0, :] = 4, 0, 0
        k[..., 0, 0] = 2 * logit
        v[..., 0, :] *= value
        return q, k, v

    return change


# With delta from the rounded output, dQ has 2 to 200 times the error of unfused attention on these.
ROUGH = {
    "small offsets": with_offsets(1, 1),
    "large offsets": with_offsets(8, 8),
    "offsets and even weights": with_offsets(8, 0.3, 0.05),
    "offsets and sharp weights": with_offsets(4, 4, 4),
    "one-hot": one_hot(1.5),
    "nearly exactly one-hot": one_hot(2),
    "a sink": with_a_sink(11, 1),
    "a sink with a small value": with_a_sink(12, 0.1),
}


def rough_inputs(kind, *shape, dtype="bf16"):
    changed = ROUGH[kind](*(x.copy() for x in qkv(*shape, dtype="bf16")))
    return [support.rounded(x.astype(np.float32), dtype) for x in changed]


@pytest.mark.parametrize("name", ["full", "causal"])
@pytest.mark.parametrize("kind", ROUGH)
def test_data_on_which_the_rounded_output_would_spoil_delta(device, kind, name):
    device.check_gradients(example(name), *rough_inputs(kind, 1, 2, 450, 450, 64))


@pytest.mark.parametrize(
    "more", [*list(KERNELS.values())[1:], {"dropout": 0.1, "dropout_seed": 1}], ids=str
)
def test_offsets_in_every_kind_of_kernel(device, more):
    inputs = rough_inputs("large offsets", 2, 2, 130, 300, 64, dtype="fp16")
    device.check_gradients(example("full"), *inputs, **more)


@pytest.mark.parametrize("dim", [24, 128, 256])
def test_offsets_in_one_sequence_of_a_packed_batch(device, dim):
    (q, k, v), tables = packed([70, 0, 129, 1], [90, 5, 200, 40], dim=dim)
    k[95:295] += 6
    v[95:295] += 6
    device.check_gradients(example("full"), q, k, v, **tables)


@pytest.mark.parametrize(
    "more", [{"scale": 0.01}, {}, {"scale": 1}, {"dropout": 0.1, "dropout_seed": 1}], ids=str
)
@pytest.mark.parametrize("name", ["full", "causal"])
def test_ordinary_data_takes_no_extra_pass(device, name, more):
    """The pass would replace the delta that comes from a wrong output."""
    q, k, v = (device.put(x) for x in qkv(1, 4, 384, 384, 64))
    attend, dout = example(name), device.put(support.gradient_for(q, v))
    out, lse = attend(q, k, v, return_lse=True, **more)
    right, wrong = (
        device.get(attend.backward(q, k, v, x, lse, dout, deterministic=True, **more).q)
        for x in (out, -out)
    )
    assert (right != wrong).reshape(24, -1).any(1).all()


@pytest.mark.parametrize(
    ("kind", "keys", "spread"), [("values", 256, 4), ("values", 3, 1), ("one-hot", 24, 1)]
)
def test_a_pair_bias_where_only_its_own_gradient_needs_the_exact_delta(device, kind, keys, spread):
    q, k, v = qkv(2, 1, keys if kind == "one-hot" else 256, keys, 64, dtype="bf16")
    changed = (one_hot(1.5) if kind == "one-hot" else with_offsets(0, 8, 0.05))(q, k, v)
    t = spread * generator(1).standard_normal((q.shape[2], keys), np.float32)
    inputs = [support.rounded(x, "bf16") for x in changed]
    device.check_gradients(program(ADDED), *inputs, t=t, grad="t")


SLOPES = {
    "by key": "s + p[h] * kv",
    "by both": "s + p[h] * (kv + q)",
    "by an offset": "s + p[h] * (kv - q + 5000)",
    "of a scalar": "s + p[h] * kv + g * (kv + 1000)",
}


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("term", SLOPES)
def test_a_learned_slope_is_not_swamped_by_the_position(device, term, dtype):
    source = f"p: f32[heads]\ng: f32 = 0\n{CAUSAL}def score(s, b, h, q, kv): return {SLOPES[term]}"
    p = generator(term).uniform(0.05, 0.5, 64).astype(np.float32)
    inputs = qkv(1, 64, 16, 300, 16, dtype=dtype)
    device.check_gradients(program(source), *inputs, p=p, g=2.0**-7, grad=["p"], align="end")


@pytest.mark.parametrize(
    "more", [{}, {"dropout": 0.3, "dropout_seed": 1}, {"arch": 86}, {"splits": 2}], ids=str
)
def test_a_term_that_a_whole_row_shares_has_no_gradient(device, more):
    source = f"t: f32[q_len]\n{CAUSAL}def score(s, b, h, q, kv): return s + t[q]"
    inputs = qkv(1, 2, 200, 200, 64, dtype="bf16")
    gradient = device.gradients(program(source), *inputs, t=np.zeros(200, "f4"), grad="t", **more)
    assert np.abs(gradient["t"]).max() < 2e-5


def test_the_yardstick_is_autograd_on_unfused_attention():
    torch = pytest.importorskip("torch")
    q, k, v = qkv(1, 8, 256, 256, 64, dtype="bf16")
    dout, p = support.gradient_for(q, v), np.linspace(0.1, 0.5, 8, dtype=np.float32)
    attend = program(f"p: f32[heads]\n{CAUSAL}def score(s, b, h, q, kv): return s + p[h] * kv")
    plain = attend.reference_backward(q, k, v, dout, grad="p", plain=True, p=p, dtype="bf16")

    leaves = [torch.tensor(x).bfloat16().requires_grad_() for x in (q, k, v)]
    slopes, at = torch.tensor(p, requires_grad=True), torch.arange(256)
    logits = (leaves[0] @ leaves[1].mT / 8).float() + slopes[:, None, None] * at
    out = logits.masked_fill(at > at[:, None], -torch.inf).softmax(-1).bfloat16() @ leaves[2]
    theirs = torch.autograd.grad(out, [*leaves, slopes], torch.tensor(dout).bfloat16())
    for ours, gradient in zip(plain[:3], theirs, strict=False):
        assert (ours == gradient.double().numpy()).mean() > 0.9
    np.testing.assert_allclose(plain.learned["p"], theirs[3], rtol=0.01, atol=0.5)


@pytest.mark.parametrize("shift", [0, 1000])
def test_a_part_takes_the_output_and_lse_of_the_whole(device, shift):
    """As in ring attention, where the keys of one call are only some of a row's."""
    attend = program(f"p: f32[heads]\ndef score(s, b, h, q, kv): return s * p[h] + {shift}")
    q, k, v = qkv(1, 2, 100, 200, 64)
    dout, p = support.gradient_for(q, v), np.ones(2, np.float32)
    results = attend(*map(device.put, (q, k, v)), p=device.put(p), return_lse=True)
    halves = [
        attend.backward(
            *map(device.put, (q, k[:, :, keys], v[:, :, keys])),
            *results,
            device.put(dout),
            grad="p",
            p=device.put(p),
        )
        for keys in (slice(100), slice(100, 200))
    ]
    truth = attend.reference_backward(q, k, v, dout, p=p)
    np.testing.assert_allclose(sum(device.get(x.q) for x in halves), truth.q, atol=3e-3)
    np.testing.assert_allclose(device.get(halves[1].v), truth.v[:, :, 100:], atol=3e-3)


@pytest.mark.parametrize("every", [7, 40])
def test_rows_that_see_nearly_one_key_among_rows_that_see_none(device, every):
    source = (
        f"def mask(b, h, q, kv): return kv == q and q % {every} == 1\ndef sink(b, h): return -4"
    )
    device.check_gradients(program(source), *qkv(1, 4, 64, 300, 64, dtype="bf16"))


@pytest.mark.parametrize(("length", "dim"), [(8, 128), (70, 8), (70, 64)])
@pytest.mark.parametrize("window", [2, 3])
def test_rows_that_see_two_or_three_keys(device, window, length, dim):
    for batch in range(1, 4):
        inputs = (x[-1:] for x in qkv(batch, 1, length, length, dim, dtype="bf16"))
        device.check_gradients(example("sliding_window"), *inputs, window=window, tiny_len=0)


@pytest.mark.parametrize("lone", [0, 37, 127])
def test_a_lone_row_that_sees_one_key_under_dropout(device, lone):
    """Its output is a scaled row of V, which is rounded, and its true dS is 0."""
    attend = program("lone: i32\ndef mask(b, h, q, kv): return q != lone or kv == 5")
    inputs = qkv(1, 4, 128, 300, 64, dtype="bf16")
    found = device.check_gradients(attend, *inputs, lone=lone, dropout=0.2, dropout_seed=1)
    assert np.abs(found["dq"][:, :, lone]).max() < 1e-5
