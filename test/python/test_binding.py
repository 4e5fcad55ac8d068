"""The Python interface: arguments, plans, bundles and threads."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import example, example_path, program, qkv

import attnc


def test_scalars_compile_nothing_and_lengths_only_the_kernels_for_decoding(device):
    attend = attnc.load(example_path("sliding_window"))
    device.check(attend, *qkv(1, 2, 100, 100, 64), window=9)
    before = set(attend._program.kernels)
    device.check(attend, *qkv(3, 4, 17, 333, 64, kv_heads=1), window=70, scale=0.3, align="end")
    device.check(attend, *qkv(1, 2, 7, 7, 64), window=3)
    assert set(attend._program.kernels) == before
    device.check(attend, *qkv(3, 4, 16, 333, 64, kv_heads=1), window=70, align="end")
    added = set(attend._program.kernels) - before
    assert {variant.decode for variant in added} == {True}
    device.check(attend, *qkv(1, 2, 1, 90, 64), window=20, align="end")
    assert set(attend._program.kernels) == before | added


def test_parameters_are_listed():
    assert list(example("sinks").parameters.values()) == [
        attnc.Parameter("window", "i32", (), 128, in_mask=True),
        attnc.Parameter("sinks", "f32", ("heads",), None, in_mask=False),
    ]


def test_a_name_that_is_also_an_option_goes_in_bind():
    attend = program("scale: f32\ndef score(s, b, h, q, kv): return s * scale")
    inputs = qkv(1, 1, 30, 30, 64)
    expected = example("full")(*inputs, scale=0.5)
    np.testing.assert_allclose(attend(*inputs, scale=0.25, bind={"scale": 2}), expected, atol=1e-3)


Q, K, V = qkv(2, 4, 10, 12, 64, kv_heads=2)
SINKS = {"sinks": np.zeros(4)}


@pytest.mark.parametrize(
    ("inputs", "keywords", "message"),
    [
        ((Q, K, V), {}, "tensor 'sinks' is not bound"),
        ((Q, K, V), {**SINKS, "widow": 1}, "no parameter 'widow'; it has window, sinks"),
        ((Q, K, V), {"sinks": np.zeros(3)}, "has size 3, but must be heads = 4"),
        ((Q, K, V), {"sinks": np.zeros((4, 1))}, "must have 1 dimension"),
        ((Q, K, V), {"sinks": 1.0}, "is a tensor, but was given a number"),
        ((Q, K, V), {**SINKS, "window": 1.5}, "is an i32, and cannot be 1.5"),
        ((Q, K, V), {**SINKS, "window": 2**31}, "is an i32, and cannot be 2147483648"),
        ((Q, K, V), {**SINKS, "window": np.array([2**40])}, "do not fit i32"),
        ((Q, K, V), {**SINKS, "window": "wide"}, "must be i32"),
        ((Q, K, V), {**SINKS, "scale": float("nan")}, "scale must be finite"),
        ((Q, K, V), {**SINKS, "q_offset": 2**30 - 5}, "the limit is below 2^30"),
        ((Q, K, V), {**SINKS, "align": "end", "q_offset": 1}, "align=end sets q_offset"),
        ((Q, K, V), {**SINKS, "layout": "sbhd"}, "layout must be one of"),
        ((Q, K, V), {**SINKS, "block_m": 100}, "BLOCK_M=100 is not possible"),
        ((Q, K, V), {**SINKS, "block_m": 192, "warps": 8}, "does not divide among 8 warps"),
        ((Q, K, V), {**SINKS, "block_m": 256, "block_n": 256}, "registers for each thread"),
        ((Q[:, :3], K, V), SINKS, "3 heads are not a multiple of k's 2"),
        ((Q, K, V[:, :, :5]), SINKS, "v's length is 5, but k's is 12"),
        ((Q, K[:1], V[:1]), SINKS, "k's batch size is 1, but q's is 2"),
        ((Q, K[..., :60], V), SINKS, "k's head size is 60, but q's is 64"),
        ((Q[0], K, V), SINKS, "q must have 4 dimensions"),
        ((Q, K, V.astype(np.float32)), SINKS, "v is float32, but q is float16"),
        ([x.astype(np.float64) for x in (Q, K, V)], SINKS, "computes in bf16, fp16 or fp32"),
        ((Q.tolist(), K, V), SINKS, "must be a NumPy array or a PyTorch tensor"),
    ],
)
def test_refusals(inputs, keywords, message):
    with pytest.raises(attnc.Error, match=re.escape(message)):
        example("sinks")(*inputs, **keywords)


def test_a_plan_is_shared_by_programs_with_the_same_mask(device):
    inputs = qkv(2, 4, 300, 300, 128)
    plan = example("causal").plan(*map(device.put, inputs))
    for name in ("causal", "alibi", "soft_cap"):
        device.check_forward(example(name), *inputs, plan=plan)
    device.check_forward(example("causal"), *qkv(1, 2, 300, 300, 64), plan=plan, block_m=128)
    assert plan.fills == 1


def test_a_plan_that_does_not_fit_is_filled_again(device):
    plan, inputs = attnc.Plan(), qkv(1, 2, 400, 400, 64)
    for fills, (name, given, keywords) in enumerate(
        [
            ("sliding_window", inputs, {"window": 10}),
            ("sliding_window", inputs, {"window": 300}),
            ("sliding_window", inputs, {"window": 300, "q_offset": 128}),
            ("causal", inputs, {}),
            ("causal", inputs, {"block_n": 32}),
            ("causal", qkv(1, 2, 400, 390, 64), {"block_n": 32}),
        ],
        start=1,
    ):
        device.check_forward(example(name), *given, plan=plan, **keywords)
        assert plan.fills == fills


def test_a_plan_notices_a_tensor_changed_in_place(device):
    attend, inputs = example("documents"), [device.put(x) for x in qkv(1, 2, 400, 400, 64)]
    document = device.put(np.arange(400, dtype=np.int32)[None] // 128)
    plan = attend.plan(*inputs, document=document)
    attend(*inputs, document=document, plan=plan)
    assert plan.fills == 1
    document[...] = 0
    out = attend(*inputs, document=document, plan=plan)
    assert plan.fills == 2
    causal = example("causal")(*inputs, block_m=128)
    np.testing.assert_array_equal(device.get(out), device.get(causal))


def test_a_bundle_gives_what_its_source_gives(device, driver, tmp_path):
    driver("compile", example_path("sinks"), "--dtype", "fp16", "--head-dim", 64, "-o", "b")
    loaded = attnc.load(tmp_path / "b")
    expected, _ = device.run(example("sinks"), Q, K, V, **SINKS)
    np.testing.assert_array_equal(device.run(loaded, Q, K, V, **SINKS)[0], expected)
    with pytest.raises(attnc.Error, match="q's head size is 128, but must be 64"):
        device.run(loaded, *qkv(1, 4, 5, 5, 128), **SINKS)
    with pytest.raises(attnc.Error, match="compiled with block_n=64, not 128"):
        device.run(loaded, Q, K, V, block_n=128, **SINKS)


def test_threads_share_one_program(device):
    attend = attnc.load(example_path("sliding_window"))
    inputs = [device.put(x) for x in qkv(1, 2, 260, 260, 64)]

    def run(window):
        return device.get(attend(*inputs, window=window))

    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(run, range(10, 170, 10)))
    np.testing.assert_array_equal(together, [run(window) for window in range(10, 170, 10)])
