"""The accuracy report, in Python and in the driver."""

import json

import numpy as np
import pytest
from support import example, example_path, gradient_for, packed, qkv

import attnc


def measures(value, truth):
    value, error = value.astype(np.float64), np.abs(value - truth)
    return {
        "cosine": (value * truth).sum() / np.linalg.norm(value) / np.linalg.norm(truth),
        "relative_l1": error.sum() / np.abs(truth).sum(),
        "rmse": np.sqrt((error**2).mean()),
        "max_error": error.max(),
        "mean_error": error.mean(),
    }


def assert_measures(fields, prefix, value, truth):
    expected = measures(value, truth)
    assert {name: fields[prefix + name] for name in expected} == pytest.approx(expected, rel=1e-9)


def saved(tmp_path, **arrays):
    for name, array in arrays.items():
        np.save(tmp_path / f"{name}.npy", array)
    return [f"--{name}={name}.npy" for name in arrays]


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "bf16"},
        {"dtype": "fp16"},
        {"dtype": "fp32"},
        {"quantize": "int8"},
        {"quantize": "fp8"},
        {"kv_dtype": "e4m3", "k_scale": 0.9},
    ],
    ids=str,
)
def test_the_figures_are_those_of_the_results(device, options):
    attend, inputs = example("causal"), qkv(2, 2, 60, 90, 36)
    placed = [device.put(x) for x in inputs]
    report = attnc.check(attend, *placed, **options)
    out = device.get(attend(*placed, **device.place(options)))
    assert report
    assert str(report).endswith("within the accuracy rule\n")
    assert (report["rows"], report["checked_rows"], report["notes"]) == (240, 240, [])

    truth, plain, quantised = (
        attend.reference(*inputs, **kind, **options)[0]
        for kind in ({}, {"plain": True}, {"quantized": True})
    )
    assert_measures(report["output"], "", out, truth)
    assert_measures(report["output"], "plain_", plain, truth)
    worst = np.unravel_index(np.abs(out - truth).argmax(), out.shape)
    assert report["output"]["worst"] == dict(
        zip(("batch", "head", "row", "column"), worst, strict=True)
    )
    if "quantize" in options:
        assert_measures(report["output"], "quantization_", quantised, truth)
        assert_measures(report["output"], "kernel_", out, quantised)


def test_gradients_of_a_packed_batch(device):
    inputs, tables = packed([70, 0, 30], [50, 9, 80])
    keywords = {**tables, "sinks": np.arange(4, dtype=np.float32), "grad": ["sinks"]}
    dout = gradient_for(inputs[0], inputs[2])
    report = attnc.check(
        example("sinks"), *map(device.put, inputs), dout=device.put(dout), **device.place(keywords)
    )
    ours = device.gradients(example("sinks"), *inputs, **keywords)
    truth = example("sinks").reference_backward(*inputs, dout, **keywords)
    assert_measures(report["dk"], "", ours["dk"], truth.k)
    assert_measures(report["dv"], "", ours["dv"], truth.v)
    assert_measures(report["dsinks"], "", ours["sinks"], truth.learned["sinks"])


def test_a_scale_of_sqrt_d_is_named_and_the_kernel_found_sound(device, driver, tmp_path):
    heads = 32 if device.name == "cuda" else 1
    q, k, v = (x / 2 for x in qkv(1, heads, 1024, 1024, 128))
    flags = [*saved(tmp_path, q=q, k=k, v=v), "--dtype=fp16", "--quantize=int8", "--json"]
    done = driver(
        "check", example_path("full"), *flags, f"--scale={128**0.5}", f"--device={device.name}"
    )
    report = json.loads(done.stdout)
    assert report["passed"]
    assert report["checked_rows"] == heads * 1024
    assert report["output"]["quantization_max_error"] > 0.1
    assert report["output"]["kernel_max_error"] < 2e-3
    assert "the scale 11.3 is 128 times 1/sqrt(128) = 0.0884" in report["notes"][0]
    assert "its reciprocal was probably meant" in report["notes"][1]


@pytest.mark.parametrize(
    ("factor", "scale", "note"),
    [(30, None, "Q and K are large"), (1, 1e-4, "hardly affect"), (np.nan, None, "NaN too")],
)
def test_other_ill_conditioned_inputs_are_explained(factor, scale, note):
    q, k, v = qkv(1, 2, 40, 90, 64)
    report = attnc.check(example("full"), q * np.float16(factor), k, v, scale=scale)
    assert report.passed
    assert note in str(report)


@pytest.mark.parametrize("flags", [[], ["--quantize=int8"], ["--quantize=fp8"]], ids=str)
def test_another_kernels_output_fails_by_one_wrong_row(driver, tmp_path, flags):
    q, k, v = qkv(2, 3, 200, 200, 36)
    out = example("causal")(q, k, v, quantize=flags[0].split("=")[1] if flags else None)
    command = [
        "check",
        example_path("causal"),
        "--dtype=fp16",
        *flags,
        *saved(tmp_path, q=q, k=k, v=v),
    ]
    driver(*command, *saved(tmp_path, against=out))
    out[1, 2, 170] = out[1, 2, 171]
    text = driver(*command, *saved(tmp_path, against=out), status=1).stdout
    assert "worst: batch 1, head 2, row 170," in text
    assert "OUTSIDE the accuracy rule" in text
    assert (
        "against.npy has shape [3, 200, 36]"
        in driver(*command, *saved(tmp_path, against=out[0]), status=1).stderr
    )


def test_8_bits_that_do_not_suit_the_inputs_are_explained():
    q, k, v = qkv(1, 1, 32, 1024, 64)
    k[:, :, ::2] += 300
    report = attnc.check(example("full"), q, k, v, quantize="int8")
    assert "mostly from quantising the inputs" in report["notes"][-1]

    # Two keys whose values cancel outweigh the rest of their tile.
    q, k, v = qkv(1, 1, 32, 64, 64)
    q[..., 0], k[..., 0], k[:, :, :2], v[:, :, 0], v[:, :, 1] = 8, 0, 0, 1, -1
    k[:, :, :2, 0] = 14
    report = attnc.check(example("full"), q, k, v * 1024, quantize="fp8")
    assert "mostly from rounding the weights" in report["notes"][-1]


@pytest.mark.parametrize("quantize", ["int8", "fp8"])
def test_a_quantised_call_may_take_rows_in_16_bits(quantize):
    q, k, v = qkv(1, 2, 200, 300, 64)
    v[:, :, 200:] = np.nan
    report = attnc.check(example("causal"), q, k, v, quantize=quantize, block_m=128, block_n=128)
    assert report
    assert report["output"]["relative_l1"] > 1e-3


def test_an_output_too_small_for_the_rule_is_explained():
    q, k, v = qkv(1, 1, 16, 64, 64)
    assert "could hide an error" in str(attnc.check(example("full"), q, k, v / 1000))


def test_true_nan_does_not_hide_a_wrong_one():
    q, k, v = qkv(1, 2, 400, 20, 16)
    q[0, 0, :200] = np.nan
    out = example("full")(q, k, v)
    assert attnc.check(example("full"), q, k, v, against=out, rows=10)
    out[0, 1, 301, 2] = np.nan
    assert not attnc.check(example("full"), q, k, v, against=out, rows=10)


def test_autocast_applies_as_in_a_call():
    torch = pytest.importorskip("torch")
    inputs = [torch.from_numpy(x).float() for x in qkv(1, 2, 40, 90, 64)]
    with torch.autocast("cpu", torch.bfloat16):
        assert attnc.check(example("full"), *inputs, against=example("full")(*inputs))


def test_an_8_bit_output_fails_as_a_16_bit_one():
    inputs = qkv(1, 2, 100, 200, 64)
    out = example("full")(*inputs, quantize="int8")
    assert not attnc.check(example("full"), *inputs, against=out)
    assert attnc.check(example("full"), *inputs, against=out, quantize="int8")


def test_sampled_rows():
    inputs = qkv(2, 4, 500, 100, 16)
    out = example("full")(*inputs)
    report = attnc.check(example("full"), *inputs, against=out, rows=200)
    assert report
    assert 150 < report["checked_rows"] < 300
    assert f"{report['checked_rows']} of 4,000 rows" in str(report)

    for wrong, value in (((1, 2, slice(300, 428)), 0), ((0, 1, 77, 3), np.nan)):
        changed = out.copy()
        changed[wrong] = value
        report = attnc.check(example("full"), *inputs, against=changed, rows=200)
        assert not report
        assert (report["output"]["worst"]["batch"], report["output"]["worst"]["head"]) == wrong[:2]


def worst_row(report):
    return tuple(report["output"]["worst"][name] for name in ("batch", "head", "row"))


@pytest.mark.parametrize("options", [{}, {"dtype": "fp32"}, {"quantize": "int8"}], ids=str)
def test_any_wrong_row_is_found_outside_the_sample(options):
    attend, inputs = example("causal"), qkv(2, 2, 500, 500, 16)
    out = attend(*inputs, **options)
    assert attnc.check(attend, *inputs, rows=8, **options)
    assert attnc.check(attend, *inputs, against=out, rows=8, **options)
    at = 1, 0, 333
    for wrong in (100, 0, -out[at], out[1, 1, 333], out[at] + np.eye(16)[5] / 2):
        changed = out.copy()
        changed[at] = wrong
        report = attnc.check(attend, *inputs, against=changed, rows=8, **options)
        assert not report
        assert worst_row(report) == at


@pytest.mark.parametrize("dim", [1, 8, 64])
def test_the_search_does_not_fail_plain_attention(dim):
    attend, inputs = example("causal"), qkv(2, 4, 400, 400, dim, dtype="bf16")
    keywords = {"dtype": "bf16", "scale": 2.0}
    plain = attend.reference(*inputs, plain=True, **keywords)[0]
    assert attnc.check(attend, *inputs, against=plain, rows=4, **keywords)


def test_outliers_are_found_where_rows_are_too_many_to_compute():
    """Each query sees one key, so the output is V. The cost is counted as if it saw them all."""
    attend = attnc.compile("def mask(b, h, q, kv): return q == kv")
    q, k, v = qkv(1, 5, 2**13, 2**13, 256)
    report = attnc.check(attend, q, k, v, against=v, rows=8)
    assert report
    assert "searched for outliers" in str(report)
    at = 0, 3, 5000
    for wrong in (v[at] * 4, 0):
        changed = v.copy()
        changed[at] = wrong
        report = attnc.check(attend, q, k, v, against=changed, rows=8)
        assert not report
        assert worst_row(report) == at


def test_the_command_finds_a_wrong_row_outside_the_sample(driver, tmp_path):
    q, k, v = qkv(1, 2, 500, 100, 16)
    out = example("full")(q, k, v)
    out[0, 1, 77] *= -1
    flags = saved(tmp_path, q=q, k=k, v=v, against=out)
    text = driver(
        "check", example_path("full"), "--dtype=fp16", "--rows=8", *flags, status=1
    ).stdout
    assert "worst: batch 0, head 1, row 77," in text


def test_a_large_problem_is_sampled(gpu, driver):
    flags = ["--shape=1,4,16384,16384,128", "--quantize=fp8", "--json"]
    report = json.loads(driver("check", example_path("causal"), *flags).stdout)
    assert report["passed"]
    assert 1000 < report["checked_rows"] < 3000


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"rows": 0}, "rows must be positive"),
        ({"rows": 1.5}, "an integer, not 1.5"),
        ({"grad": ["bias"]}, "grad needs dout"),
        ({"against": np.ones(3)}, r"against has shape \[3\], not \[1, 1, 4, 8\]"),
        ({"against": "out.npy"}, "must be f64"),
        ({"against": 1, "dout": 1}, "takes no dout"),
    ],
)
def test_refusals(keywords, message):
    with pytest.raises(attnc.Error, match=message):
        attnc.check(example("full"), *qkv(1, 1, 4, 4, 8), **keywords)
