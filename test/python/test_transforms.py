"""torch.func, batched gradients and torch.fx give what they give on plain attention."""

import math

import pytest
import torch
from flex_support import assert_close, normal, place_of, qkv
from support import example, program
from torch import func

import attnc
from attnc import _call, flex


def plain(q, k, v, bias=0):
    """(output, LSE)"""
    scores = q.double() @ k.double().mT / math.sqrt(q.shape[-1]) + bias
    return scores.softmax(-1) @ v.double(), scores.logsumexp(-1)


def assert_all_close(values, truths):
    for pair in zip(values, truths, strict=True):
        assert_close(*pair)


def loss_of(attend):
    def loss(*inputs):
        out, lse = attend(*inputs)
        return out.sin().sum() + lse.cos().sum()

    return loss


def samples(device, batch=2):
    return [normal(3, batch, 2, 12, 16, place=place_of(device), seed=n) for n in range(3)]


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("in_dims", [(0, 0, 0), (0, None, None), (None, 2, 0), (4, None, 0)])
@pytest.mark.parametrize("gain", ["2", "b + 1", "batch"])
def test_vmap_and_the_gradients_of_each_sample(device, gain, in_dims, batch):
    attend = program(f"def score(s, b, h, q, kv): return s * ({gain})")
    inputs = [
        x[0] if dim is None else x.movedim(0, dim)
        for x, dim in zip(samples(device, batch), in_dims, strict=True)
    ]
    sequences = torch.arange(batch, device=place_of(device)).view(-1, 1, 1, 1)
    factor = {"2": 2, "b + 1": sequences + 1, "batch": batch}[gain]

    def ours(*x):
        return attend(*x, return_lse=True)

    def theirs(q, k, v):
        return plain(q * factor, k, v)

    for transform in (lambda f: f, lambda f: func.grad(loss_of(f), (0, 1, 2))):
        assert_all_close(*(func.vmap(transform(f), in_dims)(*inputs) for f in (ours, theirs)))


def test_samples_share_a_launch_where_they_can(device, monkeypatch):
    launches, run = [], _call.run
    monkeypatch.setattr(_call, "run", lambda *x: launches.append(len(x[2])) or run(*x))
    func.vmap(func.grad(lambda *x: example("causal")(*x).sum()))(*samples(device))
    assert launches == [3, 7]


BIASED = "bias: f32[12, 12]\ndef score(s, b, h, q, kv): return s + bias[q, kv]"
WITH_BIAS = {
    "load": lambda q, k, v, x: program(BIASED)(q, k, v, bias=x),
    "sdpa": attnc.scaled_dot_product_attention,
    "flex": lambda q, k, v, x: flex.flex_attention(
        q, k, v, lambda s, b, h, i, j: s + 2 * x[i, j] - x[i, j].detach()
    ),
}


@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize("name", WITH_BIAS)
def test_a_learned_tensor_under_vmap(device, name, is_shared):
    bias = normal(3, 12, 12, place=place_of(device))
    inputs = (*samples(device), (bias[0] if is_shared else bias).requires_grad_())
    in_dims = (0, 0, 0, None if is_shared else 0)

    def gradients(attend):
        each = func.vmap(func.grad(lambda *x: attend(*x).sin().sum(), 3), in_dims)(*inputs)
        total = func.vmap(attend, in_dims)(*inputs).sin().sum()
        return each, *torch.autograd.grad(total, inputs[3])

    def theirs(q, k, v, x):
        return plain(q, k, v, 2 * x - x.detach() if name == "flex" else x)[0]

    assert_all_close(gradients(WITH_BIAS[name]), gradients(theirs))


def through_autograd(function, inputs):
    leaves = [x.clone().requires_grad_() for x in inputs]
    out = function(*leaves)
    rows = torch.eye(len(out), dtype=out.dtype, device=out.device)
    return func.vmap(lambda x: torch.autograd.grad(out, leaves, x, retain_graph=True))(rows)


JACOBIANS = {
    "jacrev": lambda f, x: func.jacrev(f, (0, 1, 2))(*x),
    "vectorize": lambda f, x: torch.autograd.functional.jacobian(f, tuple(x), vectorize=True),
    "vmap of autograd": through_autograd,
}


@pytest.mark.parametrize("name", JACOBIANS)
def test_jacobians(device, name):
    q, k, _ = qkv(place_of(device), 1, 2, 12, 12)
    inputs = q, k, normal(12, 12, place=q.device)

    def some_of(out, lse):
        return torch.cat([out[0, 1, 3, :2], lse[0, 0, :1]])

    def ours(q, k, bias):
        return some_of(*program(BIASED)(q, k, k, bias=bias, return_lse=True))

    def theirs(q, k, bias):
        return some_of(*plain(q, k, k, bias))

    assert_all_close(*(JACOBIANS[name](f, inputs) for f in (ours, theirs)))


def test_nested_and_empty_vmaps(device):
    q, k, v = samples(device)
    attend = func.vmap(func.vmap(example("full"), (0, None, None)), (None, 0, 0))
    assert_close(attend(q, k, v), plain(q, k[:, None], v[:, None])[0])
    assert attend(q, k[:0], v[:0]).shape == (0, *q.shape)


def test_each_sample_has_its_own_packed_batch(device):
    q, k, v = (x[:, 0].transpose(1, 2) for x in samples(device))
    starts = torch.tensor([[0, 5, 12], [0, 12, 12], [0, 1, 12]], device=q.device).int()

    def attend(q, k, v, table):
        return example("causal")(q, k, v, cu_seqlens_q=table, cu_seqlens_kv=table)

    truth = torch.stack([attend(*x) for x in zip(q, k, v, starts, strict=True)])
    assert torch.equal(func.vmap(attend)(q, k, v, starts), truth)


def test_dropout_follows_the_randomness_of_vmap(device):
    q, k, _ = (x[0] for x in samples(device))
    copies = torch.eye(12, 16, device=q.device).expand(2, 2, 2, 12, 16)

    def weights_and_their_sums(v):
        out, pull_back = func.vjp(lambda x: example("full")(q, k, x, dropout=0.5), v)
        return out, pull_back(torch.ones_like(out))[0]

    for randomness in ("same", "different"):
        out, dv = func.vmap(weights_and_their_sums, randomness=randomness)(copies)
        assert torch.equal(out[0], out[1]) == (randomness == "same")
        assert_close(dv[..., 0], out.sum(-2)[..., :12])
    with pytest.raises(RuntimeError, match="randomness"):
        func.vmap(weights_and_their_sums)(copies)


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.bias = torch.nn.Parameter(normal(12, 12))
        self.attend = program(BIASED)

    def forward(self, x):
        y = attnc.scaled_dot_product_attention(x, x, x, is_causal=True, scale=0.2)
        out, lse = self.attend(x, y, y, bias=self.bias, return_lse=True)
        return out + lse.unsqueeze(-1)


def plain_layer(x, bias):
    y = plain(x * 0.8, x, x, torch.full_like(bias, -math.inf).triu(1))[0]
    out, lse = plain(x, y, y, bias)
    return out + lse.unsqueeze(-1)


@pytest.mark.parametrize(
    "way", ["compile outside", "graph break", "compile inside", "export", "symbolic_trace"]
)
def test_graphs_can_be_transformed(device, way):
    torch.compiler.reset()
    x = samples(device)[0]
    layer = Layer().to(x.device)

    def each_gradient(function):
        return func.vmap(func.grad(lambda y: function(y).sin().sum()))

    if way == "compile outside":
        found = torch.compile(each_gradient(layer), backend="aot_eager", fullgraph=True)
    elif way == "graph break":
        broken = each_gradient(lambda y: print(end="") or layer(y))
        found = torch.compile(broken, backend="aot_eager")
    elif way == "compile inside":
        found = each_gradient(torch.compile(layer, backend="aot_eager"))
    elif way == "export":
        found = each_gradient(torch.export.export(layer, (x[0],)).module())
    else:
        found = each_gradient(torch.fx.symbolic_trace(layer))
    with torch.no_grad():
        gradients = found(x)
    assert_close(gradients, each_gradient(lambda y: plain_layer(y, layer.bias))(x))


@pytest.mark.parametrize("outer", [func.grad, func.jacrev])
def test_a_second_derivative_is_refused(outer):
    x = qkv("cpu", 1, 1, 8, 8)[0]
    gradient = func.grad(lambda y: (y.square() + example("full")(y, y, y)).sum())
    with pytest.raises(RuntimeError, match="differentiate twice"):
        outer(lambda y: gradient(y).sum())(x)


def test_a_transform_cannot_write_to_out():
    x = normal(2, 1, 1, 8, 16)
    with pytest.raises(attnc.Error, match=r"torch\.func transforms"):
        func.vmap(lambda y: example("full")(y, y, y, out=torch.empty(1, 1, 8, 16)))(x)


@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
def test_merge_has_a_gradient(device, layout):
    """The last part is empty in the first rows."""
    bias = torch.zeros(12, 12, device=place_of(device))
    bias[:5, 8:] = -math.inf
    attend = program(BIASED)

    def ordered(x):
        return x if layout == "bhsd" else x.transpose(1, 2)

    def ours(q, k, v):
        parts = [
            attend(
                *map(ordered, (q, k[:, :, start:end], v[:, :, start:end])),
                return_lse=True,
                bias=bias,
                kv_offset=start,
                layout=layout,
            )
            for start, end in ((0, 3), (3, 8), (8, 12))
        ]
        out, lse = attnc.merge(*parts, layout=layout)
        return ordered(out), lse

    inputs = samples(device)
    truth = func.vmap(func.grad(loss_of(lambda *x: plain(*x, bias)), (0, 1, 2)))(*inputs)
    assert_all_close(func.vmap(func.grad(loss_of(ours), (0, 1, 2)))(*inputs), truth)
    leaves = [x[0].clone().requires_grad_() for x in inputs]
    for function in (ours, torch.compile(ours, backend="aot_eager")):
        gradients = torch.autograd.grad(loss_of(function)(*leaves), leaves)
        assert_all_close(gradients, [x[0] for x in truth])


def test_rows_that_are_empty_in_every_part_pass_no_gradient(device):
    out = normal(2, 1, 1, 4, 16, place=place_of(device)).requires_grad_()
    lse = torch.tensor([[-math.inf, 0, math.inf, 1], [-math.inf, math.inf, math.inf, 2]])
    lse = lse.to(out.device).view(2, 1, 1, 4).requires_grad_()
    attnc.merge(*zip(out, lse, strict=True))[0].sum().backward()
    assert out.grad[..., 0].flatten().tolist() == pytest.approx(
        [0, 1, 0, 1 / (1 + math.e), 0, 0, 0, 1 / (1 + 1 / math.e)]
    )
    assert lse.grad.flatten().ne(0).tolist() == [False, False, False, True] * 2
    with pytest.raises(attnc.Error, match="a merge with out has no gradient"):
        attnc.merge((out[0], lse[0]), out=torch.empty_like(out[0]))
