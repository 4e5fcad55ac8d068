"""Forward-mode derivatives. test_contexts.py has them through every interface."""

import itertools

import numpy as np
import pytest
import torch
from flex_support import assert_close, place_of
from support import generator, packed, program, qkv, slow, tangents_for
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from weighings import CASES, CAUSAL, dense_output, doubles

import attnc


def moving(bound):
    return {
        name: generator(name, 1).standard_normal(x.shape, np.float32) for name, x in bound.items()
    }


def check(device, name, inputs, mask=CAUSAL, rows=None, columns=None, **keywords):
    q, k, _ = inputs
    bound = CASES[name].bindings(q.shape[1], rows or q.shape[2], columns or k.shape[2])
    attend = CASES[name].attend(mask)
    return device.check_tangents(attend, *inputs, tangents=moving(bound), **bound, **keywords)


@pytest.mark.parametrize("name", CASES)
def test_the_reference_follows_the_definition(name):
    case, inputs = CASES[name], qkv(2, 4, 20, 24, 16, kv_heads=2, dtype="fp32")
    bound, moved = case.bindings(4, 20, 24), tangents_for(*inputs)
    out, dout = torch.func.jvp(
        lambda *x: dense_output(case, *x),
        (*map(torch.tensor, inputs), doubles(bound)),
        (*map(torch.tensor, moved), doubles(moving(bound))),
    )
    found = case.attend().reference_jvp(*inputs, *moved, moving(bound), dtype="fp32", **bound)
    np.testing.assert_allclose(found.out, out, atol=1e-6)
    np.testing.assert_allclose(found.dout, dout, atol=1e-5)


@pytest.mark.parametrize("arch", [90, 80])
@pytest.mark.parametrize("name", CASES)
def test_every_weighing(device, name, arch):
    check(device, name, qkv(1, 2, 150, 200, 64, kv_heads=1), arch=arch)


@pytest.mark.parametrize(
    ("dim", "v_dim", "dtype"),
    [
        (128, 128, "bf16"),
        (36, 20, "fp32"),
        (192, 136, "fp16"),
        slow(256, 256, "bf16"),
        slow(576, 512, "bf16"),
        slow(512, 512, "fp32"),
    ],
)
def test_head_sizes_and_dtypes(device, dim, v_dim, dtype):
    check(device, "softmax", qkv(2, 1, 70, 140, dim, v_dim=v_dim, dtype=dtype), mask="")


@pytest.mark.parametrize("name", ["alibi", "sigmoid", "query sinks"])
@pytest.mark.parametrize("bounds", [{}, {"max_q_len": 80, "max_kv_len": 80}], ids=["", "too small"])
def test_a_packed_batch(device, name, bounds):
    inputs, tables = packed([70, 0, 130, 9], [70, 5, 100, 0], heads=2)
    tables["cu_seqlens_q"][-1] -= 3
    check(device, name, inputs, rows=130, columns=100, **tables, **bounds)


def test_dropout_and_block_lists(device):
    lists = attnc.BlockLists(48, partial_indices=np.array([[[[0, 1], [2, 0], [1, -1]]]], np.int32))
    options = {"dropout": 0.3, "dropout_seed": 5, "block_lists": lists}
    check(device, "gate", qkv(1, 2, 130, 130, 64), **options)


def test_a_parameter_that_a_loop_reads(device):
    attend = program(
        "waves: f32[40]\ndef score(s, b, h, q, kv):\n"
        "    return s + sum(waves[n] * cos((q - kv) / (n + 1)) for n in range(40)) / 8"
    )
    bound = {"waves": generator(0).standard_normal(40, np.float32)}
    device.check_tangents(attend, *qkv(1, 1, 40, 70, 16), tangents=moving(bound), **bound)


def test_a_tangent_that_a_whole_row_shares_moves_only_lse(device):
    attend = program("shift: f32 = 0\ndef score(s, b, h, q, kv):\n    return s + shift")
    inputs = qkv(1, 1, 70, 300, 64, dtype="bf16")
    found = device.tangents(attend, *inputs, [0 * x for x in inputs], {"shift": 100.0})
    np.testing.assert_allclose(found["dlse"], 100, rtol=1e-5)
    assert np.abs(found["dout"]).max() < 1e-4


@pytest.mark.parametrize("slope", [0, 1 / 100, -1 / 100])
def test_a_tangent_that_drifts_along_a_row(device, slope):
    """Such rows move their running maximum in few tiles, or in none."""
    attend = program("slope: f32 = 0\ndef score(s, b, h, q, kv):\n    return s / 8 + slope * kv")
    inputs = qkv(1, 1, 70, 1100, 64, dtype="bf16")
    device.check_tangents(attend, *inputs, tangents={"slope": 1.0}, slope=slope)


def test_tangents_that_are_broadcast(device):
    inputs = qkv(2, 2, 150, 200, 64)
    dq, dk, dv = tangents_for(*inputs)
    parts = dq[:1], dk[:, :, :1], dv[:, :1]
    moved = [np.broadcast_to(part, x.shape) for part, x in zip(parts, inputs, strict=True)]
    check(device, "softmax", inputs, moved=moved)


def test_weights_of_zero_have_tangents(device):
    q, k, v = qkv(1, 1, 70, 200, 64)
    k[:, :, :64] = k[:, :, 128:] = 0
    check(device, "normalised silu", (q, k, v), mask="")


@pytest.mark.parametrize("name", ["softmax", "sigmoid", "softpick", "gate"])
def test_a_hidden_nan_reaches_nothing(device, name):
    inputs = qkv(1, 1, 70, 100, 64)
    moved = tangents_for(*inputs)
    inputs[1][:, :, 80] = moved[1][:, :, 81] = moved[2][:, :, 75] = np.nan
    check(device, name, inputs, moved=moved)


@pytest.mark.filterwarnings("ignore::attnc.IndexWarning")
def test_a_fault_spoils_its_row(device):
    attend = program(
        "at: i32[q_len]\nt: f32[4]\ndef score(s, b, h, q, kv):\n    return s * t[at[q]]"
    )
    bound = {"at": np.where(np.arange(70) == 9, 7, 1).astype(np.int32), "t": np.ones(4, np.float32)}
    for x in device.tangents(attend, *qkv(1, 1, 70, 70, 32), **bound).values():
        assert np.flatnonzero(np.isnan(x).reshape(70, -1).any(-1)).tolist() == [9]
    attnc.take_faults()


def test_wrong_tangents_are_refused():
    q, attend = qkv(1, 1, 20, 20, 16)[0], CASES["alibi"].attend()
    with pytest.raises(attnc.Error, match=r"dk has the shape \[1, 1, 19, 16\], but k has"):
        attend.jvp(q, q, q, q, q[:, :, 1:], q, slopes=[1.0])
    with pytest.raises(attnc.Error, match=r"the tangent of 'slopes': it must have the shape \[1\]"):
        attend.jvp(q, q, q, q, q, q, {"slopes": np.ones(2)}, slopes=[1.0])
    with pytest.raises(attnc.Error, match=r"8-bit attention .* no forward-mode derivatives"):
        attend.jvp(q, q, q, q, q, q, slopes=[1.0], kv_dtype="e4m3")


def test_a_bundle_keeps_the_workspaces_of_its_passes_apart(device, driver, tmp_path):
    (tmp_path / "a.attn").write_text(CAUSAL)
    driver(*"compile a.attn --head-dim=64 --dtype=fp16 --tangents --backward -o a.bundle".split())
    inputs = qkv(1, 1, 70, 70, 64)
    for passes in itertools.permutations([device.check_tangents, device.check_gradients]):
        bundle = attnc.load(tmp_path / "a.bundle")
        for check_pass in passes:
            check_pass(bundle, *inputs)


def test_a_bundle_has_the_tangents_that_it_was_compiled_for(driver, tmp_path):
    (tmp_path / "a.attn").write_text(CASES["alibi"].source)
    flags = "compile", "a.attn", "--head-dim=16", "--dtype=fp16", "-o"
    driver(*flags, "with.bundle", "--tangents", "--grad=slopes", "--statistics", "--max-scores")
    driver(*flags, "without.bundle")
    q, source = qkv(1, 1, 20, 20, 16)[0], program(CASES["alibi"].source)
    for tangents in ({}, {"slopes": [2.0]}):
        found, truth = (
            x.jvp(q, q, q, q, q, q, tangents, slopes=[1.0]).dout
            for x in (attnc.load(tmp_path / "with.bundle"), source)
        )
        np.testing.assert_array_equal(found, truth)
    wanted = attnc.StatsRequest(True, True)
    found, truth = (
        x(q, q, q, return_stats=wanted, slopes=[1.0])[1][:2]
        for x in (attnc.load(tmp_path / "with.bundle"), source)
    )
    np.testing.assert_array_equal(found, truth)
    without = attnc.load(tmp_path / "without.bundle", slopes=[1.0])
    with pytest.raises(attnc.Error, match="without --tangents"):
        without.jvp(q, q, q, q, q, q)
    with pytest.raises(attnc.Error, match="without --statistics"):
        without.top_k(q, q, 3)


def by_jvp(function, primals, tangents):
    return torch.func.jvp(function, primals, tangents)


def by_duals(function, primals, tangents):
    with forward_ad.dual_level():
        return tuple(
            forward_ad.unpack_dual(function(*map(forward_ad.make_dual, primals, tangents)))
        )


def by_compiled_jvp(function, primals, tangents):
    def both(*primals):
        out, dout = torch.func.jvp(function, primals, tangents)
        return out, dout.detach()

    torch.compiler.reset()
    return torch.compile(both, backend="aot_eager", fullgraph=True)(*primals)


def tensors(place="cpu"):
    """Q, K, V and the slopes, and their tangents."""
    arrays = [*qkv(2, 2, 30, 30, 16, dtype="fp32"), np.array([0.5, -1.0])]
    primals, tangents = (
        tuple(torch.tensor(x, dtype=torch.float32, device=place) for x in group)
        for group in (arrays, tangents_for(*arrays))
    )
    return tuple(x.requires_grad_() for x in primals), tangents


ALIBI = CASES["alibi"].attend()


def ours(q, k, v, slopes):
    return ALIBI(q, k, v, slopes=slopes)


def theirs(q, k, v, slopes):
    q, k, v, slopes = (x.double().cpu() for x in (q, k, v, slopes))
    return dense_output(CASES["alibi"], q, k, v, {"slopes": slopes})


@pytest.mark.parametrize("differentiate", [by_jvp, by_duals, by_compiled_jvp])
def test_the_output_trains_beside_its_tangent(device, differentiate):
    primals, tangents = tensors(place_of(device))
    results = []
    for out, dout in (differentiate(ours, primals, tangents), by_jvp(theirs, primals, tangents)):
        loss = (out - dout.detach()).square().sum()
        results.append([x.cpu() for x in (out, dout, *torch.autograd.grad(loss, primals))])
    for pair in zip(*results, strict=True):
        assert_close(*pair)


def test_one_kernel_gives_both():
    class Operators(TorchDispatchMode):
        seen = ()

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            self.seen += (operator.name(),) * (operator.namespace == "attnc")
            return operator(*args, **(kwargs or {}))

    for differentiate in (by_jvp, by_duals):
        with Operators() as mode:
            differentiate(ours, *tensors())
        assert mode.seen == ("attnc::tangents",)


def test_inside_and_around_vmap():
    (q, k, v, slopes), (dq, *_) = tensors()

    def results(f):
        mapped = torch.vmap(lambda x: f(x[None], k[:1], v[:1], slopes))
        by_slopes = torch.func.jacfwd(lambda x: f(q, k, v, x))(slopes)
        return torch.func.jvp(mapped, (q,), (dq,))[1], by_slopes

    for pair in zip(results(ours), results(theirs), strict=True):
        assert_close(*pair)


def test_second_derivatives_are_refused():
    primals, tangents = tensors()

    def backward_in_forward_mode():
        with forward_ad.dual_level():
            out = ours(*map(forward_ad.make_dual, primals, tangents))
            torch.autograd.grad(out, primals[0], torch.ones(out.shape))

    for second in (
        lambda: by_jvp(ours, primals, tangents)[1].sum().backward(),
        lambda: by_jvp(lambda *x: by_jvp(ours, x, tangents)[1], primals, tangents),
        lambda: by_jvp(torch.func.grad(lambda *x: ours(*x).sum()), primals, tangents),
        backward_in_forward_mode,
    ):
        with pytest.raises(RuntimeError, match="cannot differentiate twice"):
            second()
