"""The backward pass. Most other numerical tests check dQ, dK and dV too."""

import numpy as np
import oracle
import pytest
from support import (
    assert_accurate_gradients,
    by_name,
    example,
    example_bindings,
    example_path,
    generator,
    gradient_for,
    packed,
    program,
    qkv,
    reference_gradients,
    workspaces,
)

import attnc

EVERYTHING = """
t: f32[heads, 9]
temperature: f32
def mask(b, h, q, kv): return kv <= q + 2
def score(s, b, h, q, kv):
    return 3 * tanh(s * temperature / 3) + t[h, clamp(kv - q, -4, 4)] * t[0, q % 9]
def sink(b, h): return t[h, 8] ** 2 * temperature
"""


def test_the_reference_agrees_with_finite_differences_of_python():
    random = generator(0)
    values = dict(zip(("dq", "dk", "dv"), qkv(2, 4, 12, 15, 8, kv_heads=2), strict=True))
    values |= {"t": random.standard_normal((4, 9), np.float32), "temperature": np.float32(1.25)}
    dout, dlse = (
        gradient_for(values["dq"], values["dv"]),
        random.standard_normal((2, 4, 12), np.float32),
    )

    def loss(dq, dk, dv, **bindings):
        out, lse = oracle.attention(EVERYTHING, dq, dk, dv, **bindings)
        return (out * dout).sum() + (lse * dlse).sum()

    q, k, v, t, temperature = values.values()
    gradients = program(EVERYTHING).reference_backward(
        q, k, v, dout, dlse, ["t", "temperature"], t=t, temperature=temperature
    )
    exact = {name: np.float64(value) for name, value in values.items()}
    for name, gradient in by_name(gradients).items():
        step = 1e-6 * random.standard_normal(gradient.shape)
        above, below = (loss(**exact | {name: exact[name] + sign * step}) for sign in (1, -1))
        assert (gradient * step).sum() == pytest.approx((above - below) / 2, rel=1e-5, abs=0), name


@pytest.mark.parametrize("kv_heads", [1, 2])
@pytest.mark.parametrize("name", ["full", "causal"])
def test_packed_bf16_at_head_size_256_with_shared_key_heads(device, name, kv_heads):
    lengths = [700, 1, 1024, 333] if device.name == "cuda" else [200, 1, 131]
    inputs, tables = packed(lengths, lengths, 8, kv_heads, 256, "bf16")
    gradients = device.gradients(example(name), *inputs, **tables)
    truths, plains = reference_gradients(example(name), *inputs, **tables)
    assert_accurate_gradients(gradients, truths, plains)
    for key, truth in truths.items():
        np.testing.assert_allclose(gradients[key], truth, atol=3e-2, rtol=3e-2)


@pytest.mark.parametrize("batch", range(1, 10))
@pytest.mark.parametrize("deterministic", [False, True])
def test_every_batch_against_every_split_count(device, batch, deterministic):
    """Counts go past the tiles of a row, of which there are 3 or 9."""
    length, most = (1100, 12) if device.name == "cuda" else (300, 5)
    inputs = qkv(batch, 2, length, length, 64, kv_heads=1)
    references = reference_gradients(example("causal"), *inputs)
    for splits in [None, *range(1, most)]:
        gradients = device.gradients(
            example("causal"), *inputs, splits=splits, deterministic=deterministic
        )
        assert_accurate_gradients(gradients, *references)


@pytest.mark.parametrize("arch", [90, 80])
@pytest.mark.parametrize("group", [6, 7, 8])
def test_splits_divide_a_keys_heads_where_they_can(device, group, arch):
    inputs = qkv(1, 2 * group, 200, 140, 64, kv_heads=2)
    attend = program("def mask(b, h, q, kv): return kv <= q - 20 * (h % 5)")
    references = reference_gradients(attend, *inputs)
    for splits in (2, 3, 4, 6, 7, 8, 12, 14):
        gradients = device.gradients(attend, *inputs, splits=splits, arch=arch)
        assert_accurate_gradients(gradients, *references)


def test_grouped_heads_in_bands_of_which_the_last_is_wider(device):
    batch, kv_len = (5, 2100) if device.name == "cuda" else (1, 600)
    inputs = qkv(batch, 14, 70, kv_len, 16, kv_heads=7)
    device.check_gradients(example("causal"), *inputs, align="end")


@pytest.mark.parametrize("name", ["full", "block_table"])
@pytest.mark.parametrize(("q_len", "kv_len", "dim"), [(1500, 100, 128), (9, 4500, 256)])
def test_few_long_rows_are_split_unasked(device, name, q_len, kv_len, dim):
    inputs = qkv(1, 3, q_len, kv_len, dim, kv_heads=1)
    bindings = example_bindings(name, 1, 3, q_len, kv_len)
    split = device.check_gradients(example(name), *inputs, deterministic=True, **bindings)
    whole = device.check_gradients(example(name), *inputs, deterministic=True, splits=1, **bindings)
    assert not all(np.array_equal(split[key], whole[key]) for key in split)


@pytest.mark.parametrize("dim", [64, 128])
def test_keys_that_only_some_of_their_heads_see(device, dim):
    """Of a key's two heads, the first, the last, both or neither use each tile."""
    some = program("def mask(b, h, q, kv): return (kv // 128 + b) // (1 + h % 2) % 2 == 0")
    batch = 20 if device.name == "cuda" else 2
    device.check_gradients(some, *qkv(batch, 4, 130, 640, dim, kv_heads=2), splits=1)


INDICES = {
    "head": ("heads", "h"),
    "query": ("q_len", "q"),
    "key": ("heads, kv_len", "h, kv"),
    "diagonal": ("n", "kv - q + q_len"),
    "saturating diagonal": ("heads, 65", "h, clamp(kv - q, -32, 32) + 32"),
    "table": ("7, 11", "q % 7, kv % 11"),
    "saturating table": ("90", "clamp(kv - 2 * q, 0, 89)"),
    "by another tensor": ("n", "order[kv] + order[q]"),
    "dense, shared by heads": ("q_len, kv_len", "q, kv"),
    "by the score": ("64", "int(s * 2)"),
}


@pytest.mark.parametrize("kind", INDICES)
@pytest.mark.parametrize("use", ["s + t[{}]", "s * sigmoid(t[{}])"])
def test_a_learned_tensor(device, kind, use):
    sizes, index = INDICES[kind]
    source = f"""t: f32[{sizes}]
order: i32[kv_len]
def mask(b, h, q, kv): return kv <= q + 200
def score(s, b, h, q, kv): return {use.format(index)}"""
    heads, q_len, kv_len = (64, 70, 100) if kind == "head" else (2, 300, 450)
    shape = eval(f"({sizes},)", {"heads": heads, "q_len": q_len, "kv_len": kv_len, "n": 900})
    q, k, v = qkv(2, heads, q_len, kv_len, 64, kv_heads=heads // 2)
    random = generator(kind)
    # A term that a whole row shares has a gradient only through LSE.
    dlse = random.standard_normal((2, heads, q_len), np.float32)
    gradients = device.check_gradients(
        program(source),
        np.round(q),
        np.round(k),
        v,
        dlse=dlse,
        grad="t",
        t=random.standard_normal(shape),
        order=random.permutation(kv_len),
    )
    assert np.abs(gradients["t"]).max() > 0.1


@pytest.mark.parametrize(("dtype", "dim"), [("bf16", 128), ("fp16", 64), ("bf16", 256)])
@pytest.mark.parametrize(
    ("name", "learned", "heads", "length"),
    [("dense_bias", "bias", 2, 300), ("t5_buckets", "bias", 4, 450), ("sinks", "sinks", 64, 70)],
)
def test_what_the_examples_learn(device, name, learned, heads, length, dtype, dim):
    inputs = qkv(1, heads, length, length, dim, kv_heads=2, dtype=dtype)
    bindings = example_bindings(name, 1, heads, length, length)
    device.check_gradients(example(name), *inputs, grad=learned, splits=2, **bindings)


def test_learned_slopes_far_into_a_sequence(device):
    attend = program(
        "t: f32[heads]\ndef mask(b, h, q, kv): return kv <= q\n"
        "def score(s, b, h, q, kv): return s + t[h] * (kv - q)"
    )
    device.check_gradients(
        attend,
        *qkv(1, 64, 40, 200, 64, kv_heads=8),
        grad="t",
        t=2 ** -np.linspace(0, 8, 64),
        kv_offset=131_000,
        align="end",
    )


def test_one_tensor_read_by_the_score_twice_and_by_the_sink_and_a_scalar(device):
    inputs, tables = packed([20, 0, 30], [30, 9, 70], 4, 2)
    random = generator(1)
    keywords = {
        "t": random.standard_normal((4, 9)),
        "temperature": 0.75,
        "grad": ["t", "temperature"],
        **tables,
    }
    # The scalar's gradient is one number, so it is judged over many calls.
    draws = [{"dout": random.standard_normal((50, 4, 64)).astype(np.float16)} for _ in range(24)]
    ours = [device.gradients(program(EVERYTHING), *inputs, **keywords, **draw) for draw in draws]
    truths, plains = zip(
        *(reference_gradients(program(EVERYTHING), *inputs, **keywords, **draw) for draw in draws),
        strict=True,
    )
    assert_accurate_gradients(
        *(
            {name: np.stack([call[name] for call in calls]) for name in calls[0]}
            for calls in (ours, truths, plains)
        )
    )


def test_what_only_the_mask_reads_has_a_gradient_of_zero(device):
    attend = program("t: f32[kv_len]\nunused: f32 = 1\ndef mask(b, h, q, kv): return t[kv] > 0")
    t = generator(2).standard_normal(100)
    gradients = device.check_gradients(attend, *qkv(1, 1, 100, 100, 64), t=t, grad=["t", "unused"])
    assert (gradients["t"] == 0).all()
    assert gradients["unused"] == 0


@pytest.mark.parametrize("size", [1e-20, 1e20])
def test_learned_gradients_of_any_magnitude(device, size):
    inputs, bias = (
        qkv(1, 2, 200, 200, 64, dtype="bf16"),
        example_bindings("t5_buckets", 1, 2, 200, 200),
    )
    dout, power = gradient_for(*inputs[::2]), np.float32(2 ** round(np.log2(size)))
    usual, scaled = (
        device.gradients(example("t5_buckets"), *inputs, x, grad="bias", **bias)
        for x in (dout, dout * power)
    )
    np.testing.assert_allclose(scaled["bias"] / power, usual["bias"], rtol=1e-5)


@pytest.mark.parametrize("name", ["t5_buckets", "sinks"])
def test_an_infinite_dout_shows_in_every_gradient(device, name):
    inputs, bindings = qkv(1, 2, 100, 100, 64), example_bindings(name, 1, 2, 100, 100)
    dout = gradient_for(*inputs[::2])
    dout[0, 1, 50, 3] = np.inf
    gradients = device.gradients(example(name), *inputs, dout, grad=bindings, **bindings)
    assert not any(np.isfinite(gradient).all() for gradient in gradients.values())


@pytest.mark.parametrize(
    "score",
    [
        "sqrt(s) if s > 0 else s",
        "sqrt(max(s - 0.01, 0))",
        "where(s > 1, log(s), s - 1)",
        "log(max(s, 0))",
        "min(exp(s), 3) + abs(s) ** 1.5",
        "erf(s) + sin(s) * cos(2 * s)",
        "0.25 * s",
        "-2 * s",
        "float(kv % 3)",
        "s / (1 + s * s)",
    ],
)
def test_score_functions(device, score):
    q, k, v = qkv(1, 2, 150, 200, 64, dtype="bf16")
    # Whole numbers keep the scores that are not 0 away from where a slope is infinite.
    device.check(program(f"def score(s, b, h, q, kv): return {score}"), np.round(q), np.round(k), v)


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_loss_on_lse_alone(device, deterministic):
    q, k, v = qkv(2, 2, 300, 200, 128)
    dlse = generator(3).standard_normal((2, 300, 2), np.float32).swapaxes(1, 2)
    dlse[:, :, :100] = np.nan  # these rows see nothing
    gradients = device.check_gradients(
        example("causal"), q, k, v, dout=0 * q, dlse=dlse, align="end", deterministic=deterministic
    )
    assert (gradients["dv"] == 0).all()
    assert (gradients["dq"][:, :, :100] == 0).all()


@pytest.mark.parametrize("strides", ["all zero", "zero but the last"])
def test_a_dout_without_strides(device, strides):
    inputs = qkv(2, 2, 150, 150, 64)
    row = np.float16(1) if strides == "all zero" else inputs[0][0, 0, 0].copy()
    device.check_gradients(
        example("causal"), *inputs, dout=np.broadcast_to(np.array(row), inputs[0].shape)
    )


@pytest.mark.parametrize("deterministic", [False, True])
def test_nan_in_other_sequences_stays_there(device, deterministic):
    (q, k, v), tables = packed([100, 100, 100, 9], [70, 90, 70, 200], dim=80)
    keywords = {
        "deterministic": deterministic,
        **{name: table[:-1] for name, table in tables.items()},
    }
    dout = gradient_for(q, v)
    clean = device.check_gradients(example("causal"), q, k, v, dout=dout, **keywords)
    for x, (first, end) in zip((q, dout, k, v), [(100, 200)] * 2 + [(70, 160)] * 2, strict=True):
        x[:first] = x[end:] = np.nan
    dirty = device.gradients(example("causal"), q, k, v, dout, **keywords)
    for name, rows, spare in (
        ("dq", slice(100, 200), 300),
        ("dk", slice(70, 160), 230),
        ("dv", slice(70, 160), 230),
    ):
        np.testing.assert_array_equal(dirty[name][rows], clean[name][rows])
        assert (dirty[name][spare:] == 0).all()


TILES = [
    (64, {"bwd_block_m": 64, "bwd_block_n": 64}),
    (64, {"bwd_block_m": 48, "bwd_warps": 12}),
    (72, {"bwd_block_m": 16, "bwd_stages": 5}),
    (128, {"bwd_block_n": 64}),
    (128, {"bwd_stages": 1}),
    (128, {"bwd_block_m": 144}),
    (256, {"bwd_block_m": 64}),
]


@pytest.mark.parametrize(("dim", "tiles"), TILES, ids=str)
def test_a_users_tiles(device, dim, tiles):
    inputs = qkv(2, 3, 330, 410, dim, kv_heads=1)
    device.check_gradients(
        example("block_table"), *inputs, **example_bindings("block_table", 2, 3, 330, 410), **tiles
    )


def test_one_plan_serves_both_passes(device):
    inputs, plan = qkv(1, 2, 300, 300, 64), attnc.Plan()
    for window in (50, 50, 200):
        device.check_gradients(example("sliding_window"), *inputs, window=window, plan=plan)
    # A forward pass that knows of no gradients leaves out the backward's tables.
    assert plan.fills == 4


@pytest.mark.parametrize("shape", [(4096, 16, 5, 128), (1024, 16, 520, 3), (2048, 16, 17, 72)])
def test_padding_does_not_take_the_workspace_past_its_bound(shape):
    x = np.zeros(shape, np.float16)
    backward = workspaces(example("causal"), x, x, x, tiny_len=0)[1]
    assert backward <= max(4 * x.nbytes, 1 << 27)


def test_refusals(driver, tmp_path):
    inputs = qkv(1, 1, 8, 8, 64)
    results, document = example("causal")(*inputs, return_lse=True), np.zeros((1, 8), int)
    driver("compile", example_path("causal"), "--head-dim=64", "--dtype=fp16", "-o", "forward")
    for attend, keywords, message in [
        (attnc.load(tmp_path / "forward"), {}, "gradients need a bundle compiled with --backward"),
        (example("causal"), {"grad": "t"}, "the program has no parameter 't'"),
        (
            example("documents"),
            {"grad": "document", "document": document},
            "only floats have gradients",
        ),
        (example("causal"), {"splits": 0}, "splits must be an integer from 1"),
        (example("causal"), {"dropout": 0.5}, "the dropout_seed that the forward pass had"),
        (example("causal"), {"dlse": np.zeros((1, 1, 9))}, "dlse's length is 9, but q's is 8"),
        (
            example("causal"),
            {"bwd_block_m": 256, "bwd_stages": 8},
            "needs [\\d,]+ bytes(.|\n)*bwd_block_m=\\d+ .* fits",
        ),
    ]:
        with pytest.raises(attnc.Error, match=message):
            attend.backward(*inputs, *results, results[0], **keywords)
