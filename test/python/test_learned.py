"""Learned gradients that Hopper sums on chip."""

import numpy as np
import pytest
from support import (
    generator,
    gradient_for,
    packed,
    program,
    qkv,
    reference_gradients,
    rounded,
    slow,
)

import attnc

CAUSAL = "def mask(b, h, q, kv): return kv <= q\n"


def scored(declarations, score, mask=""):
    return program(f"{declarations}\n{mask}def score(s, b, h, q, kv): return {score}")


def normal(*shape):
    return rounded(generator(shape).standard_normal(shape, np.float32), "bf16")


def pair_bias(sizes="a, c, m, n", index="b, h, q, kv", dtype="bf16", mask=""):
    return scored(f"t: {dtype}[{sizes}]", f"s + t[{index}]", mask)


@pytest.mark.parametrize(
    "shape",
    [(1, 2, 150, 200), (3, 1, 150, 200), (4, 2, 300, 203), (1, 2, 1, 200), (3, 2, 150, 1)],
    ids=str,
)
def test_a_pair_bias_that_is_shared_in_any_way(device, shape):
    dlse = normal(3, 2, 150)
    inputs = qkv(3, 2, 150, 200, 32, kv_heads=1, dtype="bf16")
    device.check_gradients(pair_bias(), *inputs, dlse=dlse, t=normal(*shape), grad="t")


@pytest.mark.parametrize(("dim", "dtype"), [(64, "f32"), (128, "bf16"), slow(256, "f16")])
def test_a_pair_bias_under_a_mask_with_offsets_for_each_sequence(device, dim, dtype):
    offsets = {"q_offset": np.int32([70, 200, 0]), "kv_offset": np.int32([0, 136, 3])}
    attend = pair_bias("heads, m, n", "h, q, kv", dtype, CAUSAL)
    inputs = qkv(3, 1, 140, 150, dim)
    device.check_gradients(attend, *inputs, t=normal(1, 400, 304), grad="t", **offsets)


@pytest.mark.parametrize("mask", ["", CAUSAL])
def test_a_shared_bias_that_is_too_large_for_l2(device, mask):
    """Work then goes head by head through all sequences."""
    attend, t = pair_bias(dtype="f32", mask=mask), normal(1, 4, 1024, 1024)
    device.check(attend, *qkv(3, 4, 150, 140, 32, kv_heads=2), t=t, grad=["t"])


def test_only_dq_varies_between_runs_with_a_pair_bias(gpu):
    """Blocks take several items here, and copies of the bias race with its readers if they can."""
    q, k, v = (gpu.put(x) for x in qkv(2, 8, 1032, 1032, 64))
    attend, t = pair_bias(dtype="f16"), gpu.put(normal(1, 8, 1032, 1032)).half()
    results = attend(q, k, v, t=t, return_lse=True)
    first = attend.backward(q, k, v, *results, q, grad="t", t=t)
    for _ in range(200):
        again = attend.backward(q, k, v, *results, q, grad="t", t=t)
        assert gpu.torch.equal(again.k, first.k)
        assert gpu.torch.equal(again.v, first.v)
        assert gpu.torch.equal(again.learned["t"], first.learned["t"])


def test_a_pair_bias_whose_rows_negative_positions_read_too(device):
    inputs = qkv(2, 2, 300, 136, 32, dtype="bf16")
    device.check_gradients(pair_bias(), *inputs, t=normal(1, 2, 200, 136), grad="t", align="end")


def test_a_pair_bias_that_is_no_plain_term_beside_other_loads(device):
    attend = scored(
        "t: f32[groups, m, n]\ngroup: i32[batch]\npadding: f32[batch, kv_len]\nnear: f32[9]",
        "2 * (s * sigmoid(t[group[b], q, kv]) + padding[b, kv] + near[clamp(kv - q, 0, 8)])",
    )
    q, k, v = qkv(5, 1, 100, 130, 64)
    padding = np.where(np.arange(130) < np.arange(90, 140, 10)[:, None], 0, -np.inf)
    v[0, :, 90:] = np.nan
    keywords = {"group": np.int32([2, 0, 2, -1, 0]), "near": normal(9), "t": normal(4, 100, 130)}
    keywords |= {"padding": padding, "dropout": 0.2, "dropout_seed": 1}
    device.check_gradients(attend, q, k, v, grad=["t", "near"], **keywords)


@pytest.mark.parametrize(("dtype", "keys"), [("bfloat16", 200), ("float16", 131), ("bfloat16", 1)])
@pytest.mark.parametrize("index", ["q, kv", slow("q // 2, kv")])
def test_autograd_gets_a_gradient_in_the_parameters_16_bits(device, dtype, keys, index):
    torch = pytest.importorskip("torch")
    attend = pair_bias("m, n", index, {"bfloat16": "bf16", "float16": "f16"}[dtype])
    q, k, v, t = (
        torch.tensor(x, dtype=getattr(torch, dtype), device=device.name.replace("sim", "cpu"))
        for x in (*qkv(1, 1, 150, 200 if keys == 1 else keys, 32), normal(150, keys))
    )
    out, lse = attend(q, k, v, t=t.requires_grad_(), return_lse=True)
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True
    ) as profile:
        (gradient,) = torch.autograd.grad(out, t, q)
    wide = attend.backward(q, k, v, out.detach(), lse.detach(), q, grad="t", t=t.detach())
    assert wide.learned["t"].dtype == torch.float32
    assert torch.equal(gradient, wide.learned["t"].to(t.dtype))
    assert not any(event.name == "aten::_to_copy" for event in profile.events())


def test_sdpa_aligns_the_rows_of_a_shared_bias(device):
    """AlphaFold's has its heads innermost."""
    torch = pytest.importorskip("torch")
    inputs, bias = qkv(8, 2, 20, 275, 32), normal(20, 275, 2)
    q, k, v, t = (
        torch.tensor(x, device=device.name.replace("sim", "cpu")).half() for x in (*inputs, bias)
    )
    out = attnc.scaled_dot_product_attention(q, k, v, t.requires_grad_().permute(2, 0, 1))
    assert out.grad_fn.saved_tensors[-1].shape == (1, 2, 20, 280)
    (gradient,) = torch.autograd.grad(out, t, q)
    wide = t.detach().double().requires_grad_()
    logits = q.double() @ k.double().mT / 32**0.5 + wide.permute(2, 0, 1)
    (truth,) = torch.autograd.grad(logits.softmax(-1) @ v.double(), wide, q.double())
    torch.testing.assert_close(gradient.double(), truth, atol=1e-3, rtol=2e-3)


GATES = ("a: f32[heads, m]\nc: f32[heads, n]", "s + a[h, q] - c[h, kv]")


@pytest.mark.parametrize("splits", [None, 3])
def test_gates_in_a_packed_batch(device, splits):
    inputs, tables = packed([70, 0, 300], [90, 5, 330], dtype="bf16")
    keywords = {"a": normal(4, 300), "c": normal(4, 330), "splits": splits, **tables}
    device.check(scored(*GATES, CAUSAL), *inputs, grad=["a", "c"], **keywords)


def test_the_gradients_of_gates_sum_to_0(device):
    """Gates are cumulative sums, whose own gradient would gather every row's error."""
    gate = np.cumsum(-0.1 * np.abs(normal(2, 500)), -1)
    inputs = qkv(1, 2, 500, 500, 128, dtype="bf16")
    gradients = device.gradients(scored(*GATES, CAUSAL), *inputs, a=gate, c=gate, grad=["a", "c"])
    assert np.abs(gradients["a"]).max() < 2e-5
    assert np.abs(gradients["c"].sum(-1, np.float64)).max() < 5e-4 < np.abs(gradients["c"]).mean()


@pytest.mark.parametrize("dim", [64, 128])
def test_distances_of_which_the_last_has_nearly_all_weight(device, dim):
    attend = scored("t: f32[heads, 5]", "s + t[h, min(abs(kv - q), 4)]")
    inputs = qkv(1, 16, 70, 400, dim, kv_heads=2, dtype="bf16")
    device.check_gradients(attend, *inputs, t=normal(16, 5), grad="t", align="end")


def test_parts_of_the_keys_give_their_shares_of_learned_gradients(device):
    """As in ring attention. A row's dS does not sum to 0 in a part, so nothing is corrected."""
    attend = scored(*GATES)
    q, k, v = qkv(1, 2, 100, 200, 64)
    dout, gates = gradient_for(q, v), {"a": normal(2, 100), "c": normal(2, 200)}
    inputs, placed = [device.put(x) for x in (q, k, v)], device.place(gates)
    results = attend(*inputs, return_lse=True, **placed)
    first = inputs[0], *(x[:, :, :100] for x in inputs[1:])
    part = attend.backward(*first, *results, device.put(dout), grad=["a", "c"], **placed).learned
    truth = attend.reference_backward(q, k, v, dout, grad="c", **gates).learned["c"][:, :100]
    np.testing.assert_allclose(device.get(part["c"])[:, :100], truth, atol=5e-3)
    np.testing.assert_allclose(device.get(part["a"]).sum(1), -truth.sum(1), atol=5e-2)


@pytest.mark.parametrize("term", ["t[h, 0] * s", "t[h, kv]", "t[h, clamp(q - kv, 0, 20)]"])
def test_hidden_keys_and_values_may_be_nan(device, term):
    mask = "def mask(b, h, q, kv): return kv <= q and kv % 100 != 7\n"
    attend = scored("t: f32[heads, 300]", f"s + {term}", mask)
    q, k, v = qkv(1, 1, 300, 300, 64)
    clean = device.gradients(attend, q, k, v, t=normal(1, 300), grad="t")["t"]
    k[:, :, 7::100] = v[:, :, 7::100] = np.nan
    dirty = device.gradients(attend, q, k, v, t=normal(1, 300), grad="t")["t"]
    assert np.abs(clean).max() > 0.1
    np.testing.assert_allclose(dirty, clean, atol=1e-4)


@pytest.mark.parametrize(("kind", "offset"), [("f32", 0), ("bf16", 0.3)])
def test_the_rows_of_a_pair_bias_sum_to_0_as_closely_as_in_unfused_attention(device, kind, offset):
    """A caller who makes the bias as slope * kv multiplies each row's sum by a position."""
    q, k, v = qkv(1, 1, 128, 1024, 64, dtype="bf16")
    v = rounded(v + offset, "bf16")
    attend = program(f"t: {kind}[q_len, kv_len]\ndef score(s, b, h, q, kv): return s + t[q, kv]")
    bias = np.zeros((128, 1024), np.float32)
    ours = device.gradients(attend, q, k, v, grad=["t"], t=bias)["t"].astype(np.float64)
    truth, _ = reference_gradients(attend, q, k, v, grad=["t"], t=bias)
    allowed = np.linalg.norm(rounded(truth["t"], "bf16").sum(1, np.float64))
    assert np.linalg.norm(ours.sum(1)) < allowed * (0.1 if kind == "f32" else 3)
