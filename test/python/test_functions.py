"""The activations, angles, searches and stopped gradients of the language, beside PyTorch's."""

import itertools
import math

import numpy as np
import oracle
import pytest
import support
import torch
import torch.nn.functional as F
from flex_support import assert_same_gradients, place_of, qkv, unfused
from support import generator, program
from test_language import values_of

from attnc import flex

ACTIVATIONS = {
    "relu": F.relu,
    "silu": F.silu,
    "softplus": lambda x: F.softplus(x, threshold=100),
    "logsigmoid": F.logsigmoid,
    "rsqrt": torch.rsqrt,
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_keeps_its_relative_accuracy(device, name):
    x = np.geomspace(1e-6, 60, 300, dtype=np.float32)
    x = x if name in ("relu", "rsqrt") else np.concatenate([x, -x])
    source = f"t: f32[n]\nw: f32[n]\ndef score(s, b, h, q, kv): return {name}(t[q] + s) / w[q]"
    want = ACTIVATIONS[name](torch.from_numpy(x).double()).numpy()
    np.testing.assert_allclose(values_of(device, source, len(x), t=x, w=want), 1, rtol=2e-5)


@pytest.mark.parametrize("one", ["one = 1.0", "one: f32 = 1", "one: f64 = 1"])
@pytest.mark.parametrize(
    "holds",
    [
        "relu(-one) == 0 and relu(int(one) - 3) == 0 and relu(int(one) << 60) + 1 > 1 << 60",
        "softplus(inf * one) == inf and softplus(-inf * one) == 0 and logsigmoid(inf * one) == 0",
        "abs(softplus(one - 1) - log(2)) < 1e-7 and abs(silu(one) - sigmoid(1)) < 1e-7",
        "rsqrt(4 * one) == 0.5 and rsqrt(one - 1) == inf and stop_gradient(one) == 1",
        "round(0.5 * one) == 0 and round(-1.5 * one) == -2 and ceil(-0.5 * one) == 0",
        "all(y != y for y in (relu(one * inf * 0), softplus(one * inf * 0), asin(2 * one)))",
    ],
)
def test_special_values(device, one, holds):
    assert values_of(device, f"{one}\ndef score(s, b, h, q, kv): return {holds}", 1) > 0.5


@pytest.mark.parametrize(("dtype", "factor"), [("f32", "1"), ("f32", "exp2(s)"), ("f64", "1")])
def test_atan2_in_every_quadrant_and_at_every_size(device, dtype, factor):
    sizes = [0.0, 1e-42, 1e-20, 1, 2.5, 3e38, math.inf]
    y, x = np.float32(list(itertools.product([*sizes, *(-s for s in sizes), math.nan], repeat=2))).T
    source = (
        f"y: {dtype}[n]\nx: {dtype}[n]\n"
        f"def score(s, b, h, q, kv): return atan2(y[q] * {factor}, x[q])"
    )
    angles = values_of(device, source, len(x), x=x, y=y)
    np.testing.assert_allclose(angles, np.arctan2(y, x, dtype=np.float64), atol=1e-6)


SLOPES = {
    **{f"{name}(x)": ACTIVATIONS[name] for name in ("relu", "silu", "softplus", "logsigmoid")},
    "asin(x / 8) + 2 * acos(x / 8)": lambda x: (x / 8).asin() + 2 * (x / 8).acos(),
    "atan(x) + atan2(x, 1 - x)": lambda x: x.atan() + x.atan2(1 - x),
    "x * stop_gradient(x)": lambda x: x * x.detach(),
    "x + stop_gradient(round(x) - x)": lambda x: x + (x.round() - x).detach(),
}


@pytest.mark.parametrize("call", SLOPES)
def test_gradients_are_pytorchs_also_at_0(device, call):
    place = place_of(device)
    table = torch.tensor([0.0, 6, -1, 1.25, -0.4], device=place, requires_grad=True)
    inputs = [x.requires_grad_() for x in qkv(place)]
    source = (
        f"t: f32[5]\ndef score(s, b, h, q, kv):\n    x = t[kv % 5]\n    return s * 0.5 + {call}"
    )

    def score_mod(s, b, h, q, kv):
        return s * 0.5 + SLOPES[call](table[kv % 5])

    for out in (program(source)(*inputs, t=table), flex.flex_attention(*inputs, score_mod)):
        assert_same_gradients(out, unfused(*inputs, score_mod)[0], [table, *inputs])


@pytest.mark.parametrize(
    "stopped",
    [
        lambda x: x.detach(),
        torch.no_grad()(torch.tanh),
        torch.no_grad()(F.elu),
    ],
    ids=["detach", "no_grad", "decomposed"],
)
def test_traced_code_stops_gradients(device, stopped):
    inputs = [x.requires_grad_() for x in qkv(place_of(device))]

    def score_mod(s, b, h, q, kv):
        return s * stopped(s / 4) + s

    out = flex.flex_attention(*inputs, score_mod)
    assert_same_gradients(out, unfused(*inputs, score_mod)[0], inputs)


def test_a_parameter_that_is_only_read_stopped_gets_zeros(device):
    source = "t: f32[heads]\ndef score(s, b, h, q, kv): return stop_gradient(s * t[h])"
    inputs, t = support.qkv(1, 2, 40, 40, 16), np.float32([1, 2])
    found = device.gradients(program(source), *inputs, grad=["t"], t=t)
    assert [name for name, x in found.items() if x.any()] == ["dv"]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(
    ("size", "is_constant"),
    [(0, False), (1, False), (1, True), (32, True), (63, True), (64, True), (1000, False)],
)
def test_searchsorted_is_numpys(device, size, is_constant, side):
    rows = np.sort(generator(size).integers(-30, 30, (2, size)).astype(np.int32))
    source = (
        f"t: i32[2, {size if is_constant else 'n'}]\n"
        f"def score(s, b, h, q, kv): return searchsorted(t[1], (q - 70) / 2, {side == 'right'})"
    )
    want = np.searchsorted(rows[1], (np.arange(140) - 70) / 2, side)
    np.testing.assert_allclose(values_of(device, source, 140, t=rows), want, rtol=1e-6)


def test_searchsorted_puts_nan_last(device):
    t, x = np.float32([-np.inf, 0, 1, np.inf]), np.float32([np.nan, np.inf, -np.inf, 0.5])
    source = "t: f32[n]\nx: f32[4]\ndef score(s, b, h, q, kv): return searchsorted(t, x[q])"
    np.testing.assert_allclose(values_of(device, source, 4, t=t, x=x), [4, 3, 0, 2], rtol=1e-6)


@pytest.mark.parametrize(
    ("mask", "visible"),
    [
        ("place(q) == place(kv)", lambda place, q, kv: place(q) == place(kv)),
        ("place(abs(q - kv)) % 2", lambda place, q, kv: place(abs(q - kv)) % 2 == 1),
    ],
    ids=["documents", "distances"],
)
def test_a_mask_that_searches_is_sparse(device, mask, visible):
    starts = np.int32([0, 256, 270, 270, 700])
    source = "starts: i32[n]\ndef place(x): return searchsorted(starts, x, True)\n"
    attend = program(f"{source}def mask(b, h, q, kv): return {mask}")
    block, classes = device.classes(attend, 900, 900, starts=starts)
    pairs = visible(lambda x: np.searchsorted(starts, x, "right"), *np.ogrid[:900, :900])
    np.testing.assert_array_equal(classes, oracle.classes(pairs, block))
    assert (classes == 0).any()
    device.check(attend, *support.qkv(1, 2, 400, 400, 64), starts=starts)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_traced_searches_in_a_long_tensor_and_a_learned_table(device, is_compiled):
    place = place_of(device)
    starts = (torch.arange(6000, device=place) * 7 // 3 - 3000).view(3000, 2).T
    edges = torch.tensor([-9, -2.5, 0, 4], device=place)
    table = torch.linspace(-1, 1, 5, device=place).requires_grad_()

    def mask_mod(b, h, q, kv):
        return torch.searchsorted(starts[b], q) <= torch.searchsorted(starts[b], kv, right=True)

    def score_mod(s, b, h, q, kv):
        return s + table[torch.bucketize(q - kv, edges)]

    def attend(*inputs):
        return flex.flex_attention(*inputs, score_mod, mask)

    inputs, mask = qkv(place), flex.create_block_mask(mask_mod, 2, 1, 40, 40, place)
    if is_compiled:
        attend = torch.compile(attend, backend="aot_eager", fullgraph=True)
    at = torch.arange(40, device=place).repeat(2, 1)
    left, right = (torch.searchsorted(starts.contiguous(), at, right=x) for x in (False, True))
    visible = left[:, None, :, None] <= right[:, None, None, :]
    assert_same_gradients(attend(*inputs), unfused(*inputs, score_mod, visible=visible)[0], [table])
