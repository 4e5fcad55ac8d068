"""Traced functions keep PyTorch's float64, NaN and tails, and their long reductions stay loops."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from flex_support import (
    assert_close,
    assert_same_gradients,
    normal,
    over_pairs,
    place_of,
    qkv,
    unfused,
)

import attnc
from attnc import flex


@pytest.fixture(params=["eager", "compiled"])
def attend(request):
    def function(q, k, v, score_mod=None, mask_mod=None):
        lengths = q.shape[2], k.shape[2]
        mask = mask_mod and flex.create_block_mask(mask_mod, None, None, *lengths, device=q.device)
        return flex.flex_attention(q, k, v, score_mod, mask)

    if request.param == "eager":
        return function
    torch._dynamo.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True)


def test_unix_times(device, attend):
    place = place_of(device)
    times = 1.7e9 + 2 * torch.arange(40, dtype=torch.float64, device=place)
    micros, now = (times * 1e6).long(), times[-1] + 0.5
    rate = torch.tensor([0.1, 0.3], dtype=torch.float64, device=place, requires_grad=True)

    def score_mod(s, b, h, q, kv):
        decay = ((times[q] - times[kv]).abs() * rate[h]).float()
        age = micros[kv].double() / 1e6 - now
        return s - decay + torch.sin(times[kv] * 0.1) + age / 50

    def mask_mod(b, h, q, kv):
        return (times[kv] <= times[q]) & (times[kv] != 1700000006.0)

    inputs = [x.requires_grad_() for x in qkv(place)]
    truth = unfused(*inputs, score_mod, mask_mod)[0]
    assert_same_gradients(attend(*inputs, score_mod, mask_mod), truth, [*inputs, rate])


def test_a_changing_number_keeps_its_width(attend):
    times, inputs = 1.7e9 + 2 * torch.arange(40, dtype=torch.float64), qkv("cpu")
    for now in (1700000011.0, 1700000021.0, 1700000031.5):

        def score_mod(s, b, h, q, kv, now=now):
            return s - (times[kv] - now).abs() / 10

        assert_close(attend(*inputs, score_mod), unfused(*inputs, score_mod)[0])


def test_tensors_are_not_bound_to_a_type_that_would_harm_them(device):
    place = place_of(device)
    attend = attnc.compile("t: f32[n]\nu: f16[n]\ndef mask(b, h, q, kv): return t[kv] > u[q]")
    times, fine = 1.7e9 + torch.arange(40.0, dtype=torch.float64), normal(40).double()
    attend(*qkv(place), t=fine, u=fine.to(place))
    for t, u, message in [(times, fine, "'t' is f32"), (fine, fine.bfloat16() * 1e9, "'u' is f16")]:
        with pytest.raises(attnc.Error, match=message):
            attend(*qkv(place), t=t.to(place), u=u.to(place))


def values_of(function, x):
    """Of the kernel, from the LSE of rows with one key."""
    q = torch.zeros(1, 1, len(x), 8, device=x.device)
    source, bind = flex.trace(score_mod=lambda s, b, h, i, j: function(x[i] + s, i))
    return attnc.compile(source)(q, q[:, :, :1], q[:, :, :1], return_lse=True, bind=bind)[1][0, 0]


def bounded(x):
    return x.clamp(-1e30, 1e30)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "function",
    [
        torch.maximum,
        torch.minimum,
        torch.max,
        torch.fmax,
        torch.fmin,
        torch.logaddexp,
        torch.hypot,
        torch.clamp_min,
        lambda x, y: x.clamp(y, y + 1),
        lambda x, y: x.clamp(-y.new_ones(()), y),
        lambda x, y: F.relu(x) + F.hardtanh(y),
        lambda x, y: torch.stack([x, y]).amax(),
        lambda x, y: torch.stack([x, y]).amin(),
        lambda x, y: torch.stack([x, y]).max(0).values,
        lambda x, y: torch.stack([x, y, y]).argmin(),
        lambda x, y: torch.cat([x.expand(30), y.expand(40)]).amax(),
        lambda x, y: torch.cat([x.expand(30), y.expand(40)]).argmax(),
    ],
)
def test_nan_is_kept_or_dropped_as_in_pytorch(device, function, dtype):
    some = torch.tensor([math.nan, -2, 0.5, math.inf], dtype=dtype, device=place_of(device))
    x, y = torch.cartesian_prod(some, some).T
    truth = torch.stack([bounded(function(*pair).float()) for pair in zip(x, y, strict=True)])
    found = values_of(lambda first, i: bounded(function(first, y[i]).float()), x)
    torch.testing.assert_close(found, truth, equal_nan=True)


def ndtr(x):
    return torch.erfc(-x / 2**0.5) / 2


def tanh_gelu(x):
    return x * torch.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("function", "points", "exact"),
    [
        (torch.erfc, [-2, 0.5, 1.5, 4, 9], None),
        (torch.special.ndtr, [-12, -6, 1], ndtr),
        (F.gelu, [-12, -6, 1], lambda x: x * ndtr(x)),
        (lambda x: F.gelu(x, approximate="tanh"), [-9, -6, 1], tanh_gelu),
        *(
            (f, [-1e-20, 1e-4, 0.12, 0.4, -0.9], None)
            for f in (torch.expm1, torch.log1p, torch.atanh)
        ),
        *((f, [-60, -17, 1e-9, 0.9, 17], None) for f in (F.softplus, F.logsigmoid, F.mish, F.silu)),
        *((f, [-1e30, -1e-20, 0.7, 3, 1e25], None) for f in (torch.asinh, torch.atan)),
        *((f, [-1, -1e-20, 0.3, 1 - 2**-20], None) for f in (torch.asin, torch.acos)),
        (torch.sinh, [-30, 1e-20, 0.1], None),
        (torch.acosh, [1 + 2**-20, 3, 1e30], None),
        (torch.log10, [1e-20, 1 + 2**-20, 3, 1000], None),
        (lambda x: torch.hypot(x, 2 * x), [1e-30, 1, 1e30], None),
    ],
)
def test_tails_keep_their_relative_accuracy(device, function, points, exact, dtype):
    x = torch.tensor(points, dtype=dtype, device=place_of(device))
    truth = (exact or function)(x.double())
    errors = values_of(lambda each, i: function(each) / truth[i] - 1, x)
    assert errors.abs().max() < (3e-5 if dtype == torch.float32 else 1e-13)


def test_masks_round_as_pytorch_does():
    halves, doubles = normal(40).half(), 10.0 ** (torch.arange(40).double() % 20)
    for mask_mod in (
        lambda b, h, q, kv: (q + 500).bfloat16() == kv + 500,
        lambda b, h, q, kv: halves[q] + 300 > halves[kv] + 300,
        lambda b, h, q, kv: (q * 0.1).double() > kv.double() * 0.1,
        lambda b, h, q, kv: (doubles[q] + kv).float() == doubles[q].float(),
        lambda b, h, q, kv: doubles[q].log10().floor() == kv,
        lambda b, h, q, kv: 2 ** (q + kv) == 0,
    ):
        inputs, visible = qkv("cpu"), over_pairs(mask_mod, (1, 1, 40, 40), "cpu")
        out = flex.flex_attention(
            *inputs, None, flex.create_block_mask(mask_mod, 1, 1, 40, 40, "cpu")
        )
        assert_close(out, unfused(*inputs, visible=visible)[0])


def test_a_learned_extreme_equals_its_ties():
    table, inputs = torch.full((40, 7), 0.1).mul(normal(40, 1)).requires_grad_(), qkv("cpu")

    def score_mod(s, b, h, q, kv):
        return s * (table[kv].amax() == table[kv, 0])

    assert_close(flex.flex_attention(*inputs, score_mod), unfused(*inputs)[0])


def test_long_reductions_are_written_as_loops():
    chosen, a = torch.zeros(9, 512, dtype=torch.int32), normal(9, 1024)
    source = flex.trace(
        mask_mod=lambda b, h, q, kv: (chosen[q] == kv).any(),
        score_mod=lambda s, b, h, q, kv: s + torch.dot(a[q], a[kv]),
    ).source
    assert "return any(chosen[q, i] == kv for i in range(512))\n" in source
    assert "return s + sum(a[q, i] * a[kv, i] for i in range(1024))\n" in source


def layers(*sizes):
    torch.manual_seed(0)
    linears = [torch.nn.Linear(*pair) for pair in itertools.pairwise(sizes)]
    return torch.nn.Sequential(*(x for linear in linears for x in (torch.nn.Tanh(), linear)))


REDUCTIONS = {
    "dot": lambda s, x, y, net: s + torch.dot(x, y) / 9,
    "product": lambda s, x, y, net: s * (1 + x * y / 20).prod(),
    "softmax": lambda s, x, y, net: ((x * s).softmax(0) * y).sum(),
    "ties": lambda s, x, y, net: s * y.amax() + y.amin(),
    "matrix": lambda s, x, y, net: s + (x.view(3, 8).T @ y.view(3, 8)).square().mean(),
    "stack": lambda s, x, y, net: torch.stack([s * y[i] for i in range(6)]).logsumexp(0),
    "layers": lambda s, x, y, net: net(s[None])[1],
}


@pytest.mark.parametrize("name", REDUCTIONS)
def test_long_reductions_and_their_gradients(device, attend, name):
    place, function = place_of(device), REDUCTIONS[name]
    a, c = normal(7, 24, place=place), normal(7, 24, place=place, seed=1).round()
    chosen = normal(7, 100, place=place).mul(3).long().abs() // 2 * 2
    net, wide = layers(1, 12, 12, 2).to(place), layers(1, 12, 12, 2).to(place).double()
    a.requires_grad_(), c.requires_grad_()

    def mask_mod(b, h, q, kv):
        return (chosen[q] == kv).any()

    inputs = [x.requires_grad_() for x in qkv(place, 1, 1, 7, 7)]
    out = attend(*inputs, lambda s, b, h, q, kv: function(s, a[q], c[kv], net), mask_mod)
    truth = unfused(*inputs, lambda s, b, h, q, kv: function(s, a[q], c[kv], wide), mask_mod)[0]
    dout = normal(*out.shape, place=place)
    ours = torch.autograd.grad(out, [*inputs, a, c, *net.parameters()], dout, allow_unused=True)
    theirs = torch.autograd.grad(
        truth, [*inputs, a, c, *wide.parameters()], dout.double(), allow_unused=True
    )
    assert_close(out, truth)
    for value, expected in zip(ours, theirs, strict=True):
        if expected is not None:
            assert_close(value, expected)
