"""Attention without the softmax, gates after it, and a sink for each query."""

import numpy as np
import pytest
import torch
from support import (
    by_name,
    generator,
    gradient_for,
    packed,
    program,
    qkv,
    ragged,
    rounded,
    slow,
)
from weighings import CASES, CAUSAL, NEW, dense_output, doubles

import attnc

KINDS = ["sigmoid", "normalised silu", "gate"]


def check(device, name, inputs, mask=CAUSAL, rows=None, columns=None, **keywords):
    q, k, _ = inputs
    bound = CASES[name].bindings(q.shape[1], rows or q.shape[2], columns or k.shape[2])
    return device.check(CASES[name].attend(mask), *inputs, grad=list(bound), **bound, **keywords)


@pytest.mark.parametrize("name", NEW)
def test_the_reference_follows_the_definition(name):
    case, inputs = CASES[name], qkv(2, 4, 20, 24, 16, kv_heads=2, dtype="fp32")
    bound, dout = case.bindings(4, 20, 24), gradient_for(inputs[0], inputs[2])
    leaves = doubles(dict(zip(("dq", "dk", "dv"), inputs, strict=True)) | bound)
    q, k, v, *_ = (x.requires_grad_() for x in leaves.values())
    truth = dense_output(case, q, k, v, leaves)
    truth.backward(torch.tensor(dout))

    out, _ = case.attend().reference(*inputs, dtype="fp32", **bound)
    np.testing.assert_allclose(out, truth.detach(), atol=1e-6)
    found = case.attend().reference_backward(*inputs, dout, grad=bound, dtype="fp32", **bound)
    for key, gradient in by_name(found).items():
        np.testing.assert_allclose(gradient, leaves[key].grad, atol=1e-5, err_msg=key)


@pytest.mark.parametrize("arch", [90, 80])
@pytest.mark.parametrize("name", NEW)
def test_both_passes(device, name, arch):
    check(device, name, qkv(1, 2, 200, 150, 64, kv_heads=1), arch=arch)


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize(
    ("dim", "dtype"),
    [(128, "bf16"), (40, "fp32"), slow(192, "bf16"), slow(256, "fp16"), slow(512, "bf16")],
)
def test_head_sizes_and_dtypes(device, name, dim, dtype):
    check(device, name, qkv(1, 2, 140, 140, dim, dtype=dtype))


@pytest.mark.parametrize("name", [*KINDS, "query sinks"])
def test_a_packed_batch_with_rows_that_see_nothing(device, name):
    inputs, tables = packed([70, 0, 130, 9], [70, 5, 100, 0], heads=2)
    tables["cu_seqlens_q"][-1] -= 3
    check(device, name, inputs, rows=130, columns=100, **tables)


@pytest.mark.parametrize("name", [*KINDS, "query sinks"])
@pytest.mark.parametrize("options", [{"splits": 3}, {"split_size": 128}, slow({"arch": 80})])
def test_decoding_from_pages(device, name, options):
    inputs, tables = ragged([1, 3, 1], [500, 130, 2], heads=2)
    bound = CASES[name].bindings(2, 500, 500)
    device.check_forward(CASES[name].attend(), *inputs, **tables, **bound, **options)


@pytest.mark.parametrize("name", KINDS)
def test_dropout_without_a_mask(device, name):
    options = {"dropout": 0.25, "dropout_seed": 3, "deterministic": True}
    check(device, name, qkv(1, 1, 130, 130, 64), mask="", **options)


@pytest.mark.parametrize("name", ["relu squared", "softpick", slow("query sinks")])
@pytest.mark.parametrize(("block", "dim"), [(1, 64), (32, 64), slow(1, 512)])
def test_lists_for_each_query(device, name, block, dim):
    indices = generator(block).integers(-1, 128 // block, (1, 1, 40, 3 if block > 1 else 20))
    lists = attnc.BlockLists((1, block), partial_indices=indices.astype(np.int32))
    inputs = qkv(1, 8, 40, 128, dim, kv_heads=1)
    check(device, name, inputs, rows=128, block_lists=lists, align="end")


@pytest.mark.parametrize(
    "weight",
    [
        "sigmoid(s)",
        "sigmoid(shift[h] - s)",
        "sigmoid(s + s)",
        "sigmoid(kv / 50 + s) * s / 8",
        "max(s, 0) ** 2 / 16",
        "max(s, 0.5) ** 2 / 16",
        "relu(s - shift[h]) ** 2 / 16 + relu(s - shift[h])",
    ],
)
def test_sigmoids_and_squares_that_are_simplified(device, weight):
    attend = program(f"shift: f32[heads]\ndef weight(s, b, h, q, kv):\n    return {weight}")
    inputs, shift = qkv(1, 2, 70, 100, 32), np.array([-1, 0.5], np.float32)
    device.check(attend, *inputs, grad=["shift"] if "shift" in weight else [], shift=shift)


@pytest.mark.parametrize("name", ["linear", "hstu", "normalised silu"])
def test_a_weight_of_zero_has_its_slope(device, name):
    q, k, v = qkv(1, 1, 70, 70, 64)
    k[:, :, 1::2] = 0
    bound = CASES[name].bindings(1, 70, 70)
    bound |= {"table": np.zeros((1, 33), np.float32)} if name == "hstu" else {}
    found = device.check_gradients(CASES[name].attend(), q, k, v, **bound)
    assert np.abs(found["dk"][:, :, 1::2]).max(-1).min() > 0


@pytest.mark.parametrize("name", KINDS)
def test_a_hidden_nan_reaches_nothing(device, name):
    q, k, v = qkv(1, 1, 70, 100, 64)
    k[:, :, 80], v[:, :, 75] = np.nan, np.inf
    check(device, name, (q, k, v))


@pytest.mark.parametrize("hook", ["weight", "gate"])
def test_what_a_hook_gives_for_a_hidden_pair_does_not_matter(device, hook):
    attend = program(f"def {hook}(s, b, h, q, kv):\n    return s / sqrt(q - kv + 0.5)\n" + CAUSAL)
    device.check(attend, *qkv(1, 1, 150, 150, 64))


@pytest.mark.parametrize("normalize", [False, True])
def test_weights_beyond_the_range_of_fp16(device, normalize):
    attend = program(
        f"normalize = {normalize}\ndef weight(s, b, h, q, kv):\n    return 1e5 * s * s"
    )
    q, k, v = qkv(1, 1, 70, 70, 64)
    device.check_forward(attend, q, k, rounded(v / 1e4, "fp16"))


@pytest.mark.filterwarnings("ignore::attnc.IndexWarning")
@pytest.mark.parametrize("start", ["", "normalize = True\n"])
@pytest.mark.parametrize("hook", ["weight", "gate"])
def test_a_fault_spoils_its_row_in_both_passes(device, start, hook):
    source = (
        f"{start}at: i32[q_len]\nt: f32[4]\n"
        "def weight(s, b, h, q, kv):\n    return sigmoid(s)\n"
        "def gate(s, b, h, q, kv):\n    return 0.5\n"
    ).replace("sigmoid(s)" if hook == "weight" else "0.5", "s * t[at[q]]")
    at = np.where(np.arange(70) == 5, 9, 1).astype(np.int32)
    attend, inputs = program(source + CAUSAL), qkv(1, 1, 70, 70, 64)
    bound = {"at": at, "t": np.ones(4, np.float32)}
    out, found = device.run(attend, *inputs, **bound)[0], device.gradients(attend, *inputs, **bound)
    attnc.take_faults()
    for rows, spoilt in ((out, [5]), (found["dq"], [5]), (found["dv"], list(range(6)))):
        assert np.flatnonzero(np.isnan(rows[0, 0]).any(-1)).tolist() == spoilt


def test_a_helper_or_a_parameter_may_have_a_hooks_name():
    inputs = qkv(1, 1, 20, 20, 16)
    truth = program("def score(s, b, h, q, kv):\n    return 2 * s").reference(*inputs)[0]
    for source in (
        "def weight(s, b, h, q, kv):\n    return 2\ndef gate(x):\n    return x\n"
        "def score(s, b, h, q, kv):\n    return gate(s) * weight(s, b, h, q, kv)",
        "weight: f32 = 2\ngate = 1\nnormalize = True\n"
        "def score(s, b, h, q, kv):\n    return s * weight * gate if normalize else 0",
    ):
        np.testing.assert_array_equal(program(source).reference(*inputs)[0], truth)


WEIGHT = "def weight(s, b, h, q, kv):\n    return s\n"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (WEIGHT + "def score(s, b, h, q, kv):\n    return s", "takes the place of 'score'"),
        (WEIGHT + "def sink(b, h):\n    return 0", "write 'normalize = True', or delete it"),
        (WEIGHT + "normalize: bool = True", "must be the constant True or False"),
        (WEIGHT + "normalise = True", "'normalise' has no effect; write 'normalize = True'"),
        (CAUSAL + "normalize = False", "it goes with 'def weight"),
        (CAUSAL + WEIGHT.replace("weight", "weights"), r"rename it to 'weight\(s, b, h, q, kv\)'"),
        (CAUSAL + WEIGHT.replace("weight", "my_gate"), r"rename it to 'gate\(s, b, h, q, kv\)'"),
        ("def gate(b, h, q, kv):\n    return 1", r"'gate' must take \(s, b, h, q, kv\)"),
        ("def weight(s, b, h, kv, q):\n    return s", "in that order"),
        ("def sink(b, h, q, kv):\n    return 0", r"must take \(b, h\) or \(b, h, q\)"),
        ("def sink(b, h, kv):\n    return kv", "in that order"),
    ],
)
def test_a_program_that_cannot_be_what_was_meant(source, message):
    with pytest.raises(attnc.Error, match=message):
        attnc.compile(source)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"return_lse": True}, "have no LSE"),
        ({"return_stats": attnc.StatsRequest(max_scores=True)}, "no max_scores"),
        ({"return_stats": attnc.StatsRequest(entropy=True)}, "no entropy"),
        ({"quantize": "int8"}, "quantize is for the plain softmax"),
    ],
)
def test_what_needs_a_softmax_is_refused(keywords, message):
    with pytest.raises(attnc.Error, match=message):
        program(WEIGHT)(*qkv(1, 1, 20, 20, 64), **keywords)


@pytest.mark.parametrize("name", ["hstu", "gate"])
def test_autograd_and_check(name):
    case, inputs = CASES[name], qkv(2, 2, 30, 30, 16, dtype="fp32")
    arrays = dict(zip("qkv", inputs, strict=True)) | case.bindings(2, 30, 30)
    exact = {key: x.requires_grad_() for key, x in doubles(arrays).items()}
    leaves = {key: x.detach().float().requires_grad_() for key, x in exact.items()}
    (q, k, v), bound = list(leaves.values())[:3], dict(list(leaves.items())[3:])
    case.attend()(q, k, v, **bound).square().sum().backward()
    dense_output(case, exact["q"], exact["k"], exact["v"], exact).square().sum().backward()
    for key, x in leaves.items():
        torch.testing.assert_close(x.grad.double(), exact[key].grad, atol=1e-4, rtol=1e-4)
    assert attnc.check(case.attend(), q, k, v, dout=v, grad=bound, **bound)
