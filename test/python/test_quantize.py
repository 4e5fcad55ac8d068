"""Q, K and V quantised to 8 bits by the call, or given in E4M3."""

import json
import random

import numpy as np
import pytest
from support import (
    EXAMPLES,
    assert_accurate,
    dtype_of,
    example,
    example_bindings,
    example_path,
    generator,
    packed,
    paged,
    qkv,
    ragged,
    rounded,
    slow,
)

import attnc

KINDS = pytest.mark.parametrize("quantize", ["int8", "fp8"])
ARCHS = pytest.mark.parametrize("arch", [90, 89])
MOST_L1 = {"int8": 0.015, "fp8": 0.045}

E4M3 = np.array(
    [m * 2.0**-9 if e == 0 else (8 + m) * 2.0 ** (e - 10) for e in range(16) for m in range(8)][:-1]
)


def to_e4m3(x):
    """By search, so that it shares nothing with attnc. Ties go to the even number."""
    middles = (E4M3[1:] + E4M3[:-1]) / 2
    below, above = (np.searchsorted(middles, np.abs(x), side) for side in ("left", "right"))
    nearest = np.where(below % 2, above, below)
    return np.where(np.isnan(x), x, np.copysign(E4M3[nearest], x)).astype(x.dtype)


def relative_l1(out, truth):
    return np.abs(out - truth).sum() / np.abs(truth).sum()


def check_kernel(device, attend, q, k, v, **keywords):
    """Holds a call to the accuracy rule, on its inputs as quantised. Gives the results."""
    keywords["decode"] = False
    results = device.run(attend, q, k, v, **keywords)
    keywords |= {"dtype": dtype_of(q), "quantized": True}
    assert_accurate(results, *(attend.reference(q, k, v, plain=p, **keywords) for p in (0, 1)))
    return results


def error_of(device, q, k, v, quantize):
    out, _ = device.run(example("full"), q, k, v, quantize=quantize, decode=False)
    return relative_l1(out, example("full").reference(q, k, v, dtype=dtype_of(q))[0])


@KINDS
def test_the_reference_quantises_as_documented(quantize):
    q, k, v = (x.astype(np.float64) for x in qkv(2, 2, 30, 256, 64))
    k[..., :8] += 16
    k = k.astype(np.float16).astype(np.float64)
    ours, lse = example("full").reference(q, k, v, dtype="fp16", quantize=quantize, quantized=True)

    # A column mixes with those that have the same bits 2 and 3.
    column = np.arange(64)
    place = column % 4 + column // 16 * 4
    signs = (-1) ** np.bitwise_count(place[:, None] & place).astype(int)
    signs *= (-1) ** ((place % 4 == 3) ^ (place // 4 == 3))[:, None]
    rotation = signs * ((column[:, None] ^ column) & 12 == 0) / 4

    def to_int8(x, *axes):
        scale = np.abs(x).max((*axes, -1), keepdims=True) / 127
        return np.rint(x / scale) * scale

    mean, block = k.mean(2, keepdims=True), {"int8": 32, "fp8": 128}[quantize]
    keys = ((k - mean) @ rotation).reshape(2, 2, -1, block // 8, 4, 2, 64)
    keys = to_int8(keys, 3, 5).reshape(k.shape)
    scores = (to_int8(q @ rotation) @ keys.swapaxes(2, 3) + q @ mean.swapaxes(2, 3)) / 8
    if quantize == "fp8":
        unit = 2 ** np.floor(np.log2(np.abs(v).max(2, keepdims=True))) / 32
        v = to_e4m3(v / unit) * unit
    totals = np.exp(scores).sum(-1, keepdims=True)
    # A few ties round the other way in fp32.
    assert relative_l1(ours, np.exp(scores) / totals @ v) < 5e-4
    assert np.median(np.abs(lse - np.log(totals[..., 0]))) < 1e-5


@ARCHS
@KINDS
@pytest.mark.parametrize("name", EXAMPLES)
def test_every_example_with_offset_keys(device, name, quantize, arch):
    """The offset moves each row's scores by several units, which only the mean's term knows of."""
    q, k, v = qkv(2, 4, 150, 290, 64, kv_heads=2)
    k[..., :8] += 6
    bindings = example_bindings(name, 2, 4, 150, 290)
    out, lse = check_kernel(
        device, example(name), q, k, v, quantize=quantize, arch=arch, **bindings
    )
    truth, true_lse = example(name).reference(q, k, v, **bindings)
    assert relative_l1(out, truth) < MOST_L1[quantize]
    np.testing.assert_allclose(lse, true_lse, atol=0.06)


@ARCHS
@KINDS
@pytest.mark.parametrize(
    ("dim", "v_dim"), [(8, 8), (40, 72), (100, 36), (128, 128), (192, 128), (256, 256), (576, 328)]
)
def test_head_sizes(device, arch, quantize, dim, v_dim):
    inputs = qkv(2, 3, 70, 200, dim, kv_heads=1, v_dim=v_dim, dtype="bf16")
    check_kernel(device, example("causal"), *inputs, align="end", quantize=quantize, arch=arch)


@pytest.mark.parametrize("arch", [80, 86, 120])
def test_int8_on_other_architectures(device, arch):
    check_kernel(device, example("alibi"), *qkv(1, 2, 130, 130, 128), quantize="int8", arch=arch)


@ARCHS
@KINDS
@pytest.mark.parametrize("name", ["full", "sinks", "soft_cap"])
def test_a_packed_batch_among_nan(device, arch, quantize, name):
    (q, k, v), tables = packed([1, 140, 0, 16, 3, 9], [400, 129, 9, 600, 0, 40])
    for x, axis in ((q, "q"), (k, "kv"), (v, "kv")):
        x[tables[f"cu_seqlens_{axis}"][-2] :] = np.nan
    options = {name: table[:-1] for name, table in tables.items()}
    options |= example_bindings(name, 5, 4, 600, 600)
    check_kernel(device, example(name), q, k, v, quantize=quantize, arch=arch, **options)


@KINDS
@pytest.mark.parametrize("seed", range(8))
def test_a_random_call(device, quantize, seed):
    r = random.Random(seed)
    name, batch, kv_heads = r.choice(EXAMPLES), r.randint(1, 3), r.choice([1, 2])
    sizes = batch, kv_heads * r.choice([1, 3, 8]), r.choice([1, 5, 63, 200]), r.randint(200, 700)
    options = example_bindings(name, *sizes) | {
        "quantize": quantize,
        "arch": r.choice([90, 90, 89]),
    }
    options |= r.choice([{}, {"dropout": 0.2, "dropout_seed": 1}, {"layout": "bshd"}])
    options |= r.choice(
        [{"block_n": r.choice([32, 96])}, {"block_m": r.choice([16, 64])}, {"stages": 1}]
    )
    inputs = qkv(*sizes, r.choice([64, 72]), kv_heads=kv_heads)
    inputs = [x.swapaxes(1, 2) if "layout" in options else x for x in inputs]
    check_kernel(device, example(name), *inputs, **options)


@KINDS
@pytest.mark.parametrize("scale", [0, -0.3, 11, 1e-25])
def test_any_scale(device, quantize, scale):
    inputs = qkv(2, 2, 40, 200, 64, dtype="bf16")
    check_kernel(device, example("sinks"), *inputs, sinks=[1.0, -2], quantize=quantize, scale=scale)


@KINDS
@pytest.mark.parametrize("shape", [(0, 2, 5, 5), (2, 2, 5, 0), (2, 2, 0, 5)], ids=str)
def test_empty_work(device, quantize, shape):
    out, lse = device.run(example("full"), *qkv(*shape, 64), quantize=quantize)
    assert out.shape == (*shape[:3], 64)
    assert (out == 0).all()
    assert (lse == -np.inf).all()


@ARCHS
@KINDS
def test_rows_blocks_and_channels_of_zeros(device, arch, quantize):
    q, k, v = qkv(2, 2, 200, 300, 64)
    q[0, 0, 7] = q[0, 1, :128] = k[0, 0, 128:256] = k[1, 0] = v[0, 0, :, 3] = v[1, 1] = 0
    out, _ = check_kernel(device, example("full"), q, k, v, quantize=quantize, arch=arch)
    assert relative_l1(out, example("full").reference(q, k, v)[0]) < MOST_L1[quantize]


@KINDS
def test_nan_in_an_input_is_not_lost(device, quantize):
    q, k, v = qkv(1, 4, 20, 50, 64)
    q[0, 0, 3, 5] = k[0, 1, 4, 6] = v[0, 2, 5, 7] = np.nan
    out, _ = device.run(example("full"), q, k, v, quantize=quantize)
    np.testing.assert_array_equal(np.isnan(out), np.isnan(example("full").reference(q, k, v)[0]))


def test_int8_is_close_to_fp64_on_a_users_inputs(device):
    heads = 32 if device.name == "cuda" else 2
    q, k, v = (x / 2 for x in qkv(1, heads, 1024, 1024, 128))
    out, _ = device.run(example("full"), q, k, v, quantize="int8")
    np.testing.assert_allclose(out, example("full").reference(q, k, v)[0], atol=1e-3, rtol=1e-3)


@KINDS
def test_errors_stay_small_with_offset_keys_and_128k_keys(device, quantize):
    q, k, v = qkv(1, 1, 128, 1024, 128)
    ordinary = error_of(device, q, k, v, quantize)
    assert ordinary < MOST_L1[quantize]
    k[..., 3:11] += 20
    assert error_of(device, q, k, v, quantize) < 1.2 * ordinary
    assert error_of(device, *qkv(1, 1, 64, 131_072, 128), quantize) < 1.2 * ordinary


def with_scores(scores):
    """Inputs whose scores are these, and about unit normal noise. bf16 holds tiny outputs too."""
    q, k, v = qkv(1, 1, 32, len(scores), 64, dtype="bf16")
    q[..., 0], k[..., 0] = 4, rounded(2 * scores, "bf16")
    return q, k, v


@ARCHS
@pytest.mark.parametrize("lead", [slow(12), 14, slow(18)])
@pytest.mark.parametrize("sink", [0, 7000])
def test_fp8_keeps_the_keys_behind_a_strong_sink(device, arch, lead, sink):
    """Its value is 0, as in language models, so the output is made of the small weights alone."""
    q, k, v = with_scores(lead * (np.arange(65_536) == sink))
    v[:, :, sink] = 0
    out, _ = check_kernel(device, example("full"), q, k, v, quantize="fp8", arch=arch)
    options = {"dtype": "bf16", "quantize": "fp8", "decode": False, "quantized": True}
    # Rounding the weights to E4M3 costs 0.027, and the sink's own tile must add nothing to that.
    assert relative_l1(out, example("full").reference(q, k, v, **options)[0]) < 0.03


@ARCHS
@pytest.mark.parametrize("slope", [-1, -0.05, 0.05, 1])
@pytest.mark.parametrize("largest_value", [1, 2.0**120])
def test_fp8_follows_scores_that_fall_or_rise_far(device, arch, slope, largest_value):
    q, k, v = with_scores(slope * np.arange(2000))
    out, _ = check_kernel(
        device, example("full"), q, k, v * largest_value, quantize="fp8", arch=arch
    )
    assert np.isfinite(out).all()


@ARCHS
def test_a_long_sum_of_e4m3_does_not_drift(gpu, arch):
    """Values of one sign show what the tensor cores cut from a sum, which must not add up."""
    q, k, v = qkv(1, 1, 256, 1024, 128)

    def bias(repeats):
        keys, values = (np.tile(x, (1, 1, repeats, 1)) for x in (k, v + 4))
        out, _ = gpu.run(example("full"), q, keys, values, quantize="fp8", arch=arch)
        return abs(
            out.mean(dtype=np.float64) / example("full").reference(q, k, v + 4)[0].mean() - 1
        )

    assert bias(128) < 1.2 * bias(1) + 2**-11


@KINDS
@pytest.mark.parametrize("name", ["full", "causal"])
def test_many_waves_repeat_exactly(gpu, quantize, name):
    torch = gpu.torch
    inputs = torch.randn(3, 6, 16, 1500, 128, device="cuda", dtype=torch.bfloat16)
    options = {"quantize": quantize, "always_quantize": True}
    first, exact = example(name)(*inputs, **options), example(name)(*inputs).float()
    assert 4e-3 < (first - exact).abs().sum() / exact.abs().sum() < MOST_L1[quantize]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = example(name)(*inputs, **options)
    for _ in range(20):
        graph.replay()
        assert torch.equal(out, first)


def scales_for(batch, heads, kv_heads):
    numbers = generator(batch, heads)
    return {
        "q_scale": numbers.uniform(0.01, 0.03, heads).astype(np.float32),
        "k_scale": numbers.uniform(-0.04, 0.04, (batch, kv_heads)).astype(np.float32),
        "v_scale": 0.37,
    }


@pytest.mark.parametrize("arch", [90, 80])
@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("q_len", [2, 150])
def test_e4m3_inputs_meet_the_rule_on_their_dequantised_values(device, arch, dtype, q_len):
    q, k, v = (to_e4m3(40 * x) for x in qkv(2, 4, q_len, 300, 72, kv_heads=2, dtype=dtype))
    scales, keywords = scales_for(2, 4, 2), {"align": "end", "arch": arch}
    narrow = {"q_dtype": "e4m3", "kv_dtype": "e4m3", **scales}
    out, _ = device.check_forward(example("soft_cap"), q, k, v, **narrow, **keywords)
    wide = (
        q.astype(np.float64) * scales["q_scale"][:, None, None],
        k.astype(np.float64) * scales["k_scale"][..., None, None],
        v.astype(np.float64) * scales["v_scale"],
    )
    truth, _ = example("soft_cap").reference(*wide, dtype="fp32", **keywords)
    assert relative_l1(out, truth) < (3e-3 if dtype == "bf16" else 4e-4)


@pytest.mark.parametrize("arch", [90, 80])
@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_every_e4m3_value_is_widened_exactly(device, arch, dtype):
    values = rounded(np.concatenate([E4M3, -E4M3, [np.nan, 0]]).reshape(1, 4, 1, 64), dtype)
    zeros = np.zeros_like(values)
    out, _ = device.run(example("full"), zeros, zeros, values, kv_dtype="e4m3", arch=arch)
    np.testing.assert_array_equal(out, values)
    _, lse = device.run(
        example("full"),
        *(x.reshape(1, -1, 1, 1) for x in (values, zeros + 1, zeros)),
        q_dtype="e4m3",
        arch=arch,
    )
    np.testing.assert_allclose(lse.ravel(), values.ravel(), atol=1e-4)


@ARCHS
@KINDS
def test_e4m3_inputs_on_8_bit_tensor_cores(device, arch, quantize):
    inputs, tables = packed([70, 3], [200, 130])
    inputs, options = [to_e4m3(40 * x) for x in inputs], {**tables, **scales_for(2, 4, 2)}
    options |= {"q_dtype": "e4m3", "kv_dtype": "e4m3", "arch": arch}
    out, _ = check_kernel(device, example("causal"), *inputs, quantize=quantize, **options)
    assert relative_l1(out, example("causal").reference(*inputs, **options)[0]) < MOST_L1[quantize]


@ARCHS
@pytest.mark.parametrize(("name", "dim"), [("causal", 128), ("soft_cap", 72), ("full", 256)])
def test_fp8_leaves_the_scores_of_e4m3_inputs_exact(device, arch, name, dim):
    q, k, v = (to_e4m3(40 * x) for x in qkv(1, 4, 70, 600, dim, kv_heads=4))
    caches, options = paged(k, v, [600], 16)
    options |= {"q_dtype": "e4m3", "kv_dtype": "e4m3", "arch": arch, "align": "end"}
    options |= {"q_scale": 0.02, "k_scale": np.float32([0.03, -0.03, 0, 1e-30])}
    _, lse = check_kernel(device, example(name), q, *caches, quantize="fp8", **options)
    # INT8 would be off by 0.01.
    np.testing.assert_allclose(lse, example(name).reference(q, *caches, **options)[1], atol=1e-3)


@pytest.mark.parametrize("arch", [90, 86])
@pytest.mark.parametrize("page_size", [1, 16])
@pytest.mark.parametrize(("dim", "dtype"), [(64, "fp16"), (128, "bf16"), (328, "bf16")])
def test_an_e4m3_cache_serves_a_mixed_batch(device, arch, page_size, dim, dtype):
    (q, k, v), options = ragged([1, 140, 0, 5], [500, 273, 9, 90], page_size, dim=dim, dtype=dtype)
    options |= {"kv_dtype": "e4m3", "k_scale": 1 / 30, "v_scale": [0.5, 2], "window": 200}
    options["page_table"][0, : 256 // page_size] = -1
    device.check_forward(
        example("sliding_window"), q, to_e4m3(30 * k), to_e4m3(v), arch=arch, **options
    )


@ARCHS
@KINDS
@pytest.mark.parametrize(("page_size", "kv_dtype"), [(1, None), (16, "e4m3"), (48, "e4m3")])
def test_a_paged_prefill(device, arch, quantize, page_size, kv_dtype):
    """Pages that have left the window are freed."""
    (q, k, v), options = ragged([70, 140, 0, 5], [600, 273, 9, 90], page_size, dim=72)
    options |= {"window": 200, "arch": arch, "kv_dtype": kv_dtype}
    options["page_table"][0, : 320 // page_size] = -1
    attend = example("sliding_window")
    out, _ = check_kernel(device, attend, q, k, v, quantize=quantize, **options)
    assert 1e-3 < relative_l1(out, attend.reference(q, k, v, **options)[0]) < MOST_L1[quantize]


@KINDS
def test_pages_give_the_bits_of_whole_sequences(device, quantize):
    q, k, v = qkv(2, 4, 100, 300, 64, kv_heads=2)
    caches, tables = paged(k, v, [300, 300], 16)
    options = {"quantize": quantize, "align": "end", "block_m": 128, "block_n": 64}
    whole = device.run(example("causal"), q, k, v, **options)
    in_pages = device.run(example("causal"), q, *caches, **tables, **options)
    for ours, wanted in zip(in_pages, whole, strict=True):
        np.testing.assert_array_equal(ours, wanted)


@KINDS
@pytest.mark.filterwarnings("ignore::attnc.IndexWarning")
def test_a_bad_page_gives_nan_to_the_rows_that_see_it(device, quantize):
    q, k, v = qkv(1, 1, 100, 100, 64)
    caches, tables = paged(k, v, [100], 16)
    tables["page_table"][0, 4] = -1
    attnc.take_faults()
    out, _ = device.run(example("causal"), q, *caches, quantize=quantize, **tables)
    assert np.isnan(out[:, :, 64:]).all()
    truth, _ = example("causal").reference(q, k, v)
    assert relative_l1(out[:, :, :64], truth[:, :, :64]) < MOST_L1[quantize]
    assert "in a page outside the cache" in attnc.take_faults()[0]


def lists_for_each_query():
    indices = generator("lists").integers(0, 10, (1, 1, 64, 3))
    return qkv(1, 16, 64, 640, 64, kv_heads=1), {
        "block_lists": attnc.BlockLists((1, 64), full_indices=indices)
    }


@KINDS
@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("full", lambda: (qkv(1, 2, 4, 300, 64), {})),
        ("causal", lambda: ragged([1, 3], [200, 90])),
        ("full", lists_for_each_query),
        ("dilated_window", lambda: (qkv(1, 1, 2048, 2048, 16), {"reach": 200, "dilation": 8})),
    ],
    ids=["decode", "paged_decode", "lists", "order"],
)
def test_a_faster_route_in_16_bits_is_kept(device, quantize, name, make):
    inputs, options = make()
    wanted, _ = device.run(example(name), *inputs, **options)
    out, _ = device.run(example(name), *inputs, quantize=quantize, **options)
    np.testing.assert_array_equal(out, wanted)


def test_a_workspace_serves_the_smaller_calls_that_decode():
    attend, (q, k, v) = example("full"), qkv(1, 1, 20, 1500, 8)
    size = attend.workspace_size(q, k, v, quantize="int8")
    assert size >= attend.workspace_size(q[:, :, :4], k, v, decode=True)
    assert size >= attend.workspace_size(q, k, v, quantize="int8", decode=False)


def test_pytorchs_e4m3_is_read_in_place(device):
    torch = pytest.importorskip("torch")
    q, k, v = qkv(2, 4, 1, 300, 64, kv_heads=2)
    caches, options = paged(to_e4m3(k), to_e4m3(v), [300, 77], 16)
    expected, _ = device.run(example("full"), q, *caches, kv_dtype="e4m3", k_scale=0.5, **options)
    where = "cpu" if device.name == "sim" else "cuda"
    q, k, v, table, lengths = (
        torch.from_numpy(x).to(where) for x in (q, *caches, *options.values())
    )
    k, v, scale = k.to(torch.float8_e4m3fn), v.to(torch.float8_e4m3fn), torch.ones((), device=where)

    full = example("full")

    def attend():
        return full(q, k, v, page_table=table, kv_lens=lengths, k_scale=scale)

    assert not np.array_equal(attend().cpu(), expected)
    scale /= 2
    np.testing.assert_array_equal(attend().cpu(), expected)
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    np.testing.assert_array_equal(compiled().cpu(), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": "int4"}, "quantize must be one of"),
        ({"quantize": "int8", "dtype": "fp32"}, "goes with bf16 or fp16"),
        ({"quantize": "int8", "decode": True}, "excludes --decode"),
        (
            {"quantize": "fp8", "arch": 86, "decode": False},
            "quantize='fp8' needs sm_89 or later, not sm_86",
        ),
        ({"quantize": "fp8", "block_n": 48}, "BLOCK_N=48 .* multiple of 32"),
        ({"quantize": "int8", "omit_sink": True}, "excludes split_size and omit_sink"),
        ({"k_scale": 2}, "k_scale is only for a matrix in e4m3"),
        ({"kv_dtype": "e4m3", "v_scale": 1e99}, "v_scale must be finite"),
        ({"kv_dtype": "e4m3", "k_scale": np.ones(3)}, r"k_scale must .* broadcasts to \[1, 2\]"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(attnc.Error, match=message):
        example("full")(*qkv(1, 2, 5, 9, 64), **options)


def test_raw_bytes_are_not_taken_for_numbers(driver, tmp_path):
    q, raw = np.ones((1, 1, 4, 8), np.float16), np.full((1, 1, 4, 8), 0x38, np.uint8)
    with pytest.raises(attnc.Error, match="view raw bytes as float8_e4m3fn"):
        example("full")(q, raw, raw, kv_dtype="e4m3", dtype="fp16")
    np.save(tmp_path / "raw.npy", raw)
    flags = [f"--{name}=raw.npy" for name in "qkv"]
    done = driver("check", example_path("full"), *flags, "--kv-dtype=e4m3", status=1)
    assert "must hold floats" in done.stderr


@pytest.mark.parametrize("options", [{"quantize": "int8"}, {"kv_dtype": "e4m3"}], ids=str)
def test_there_are_no_gradients(device, options):
    with pytest.raises(attnc.Error, match="8-bit attention is forward only"):
        device.gradients(example("full"), *qkv(1, 2, 5, 9, 64), **options)


def test_the_driver_and_its_bundles(device, driver, tmp_path):
    inputs, flags = qkv(1, 2, 40, 90, 64), [f"--device={device.name}", "--out=out.npy", "--json"]
    for name, array in zip("qkv", inputs, strict=True):
        np.save(tmp_path / f"{name}.npy", array)
        flags.append(f"--{name}={name}.npy")
    fixed = ["--dtype=fp16", "--quantize=fp8", "--kv-dtype=e4m3"]
    driver("compile", example_path("causal"), "--head-dim=64", *fixed, "-o", "8.bundle")
    expected, _ = device.run(example("causal"), *inputs, quantize="fp8", kv_dtype="e4m3", v_scale=3)
    for given in (["8.bundle"], [example_path("causal"), *fixed]):
        report = json.loads(driver("run", *given, *flags, "--v-scale=3").stdout)
        assert (report["quantize"], report["kv_dtype"]) == ("fp8", "e4m3")
        np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), expected)
    assert (
        "without --quantize int8"
        in driver("run", "8.bundle", *flags, "--quantize=int8", status=1).stderr
    )


def test_an_fp8_bundle_is_refused_before_sm_89(driver):
    flags = ["--head-dim=64", "--arch=sm_89", "--quantize=fp8", "-o", "8.bundle"]
    driver("compile", example_path("full"), *flags)
    flags = ["check", "8.bundle", "--shape=1,1,64,64,64", "--device=sim"]
    driver(*flags, "--arch=sm_120")
    assert "but the simulator is sm_86" in driver(*flags, "--arch=sm_86", status=1).stderr
