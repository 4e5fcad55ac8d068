"""Runs each section of docs/recipes.md, and compares it with plain PyTorch in fp64."""

import math
import re
from types import SimpleNamespace

import pytest
import torch
from flex_support import assert_close, assert_same_gradients, place_of
from support import ROOT
from torch.nn import functional

SECTIONS = {
    text.partition("\n")[0]: "".join(re.findall(r"^```python\n(.*?)^```", text, re.S | re.M))
    for text in re.split(r"^##? ", (ROOT / "docs/recipes.md").read_text(), flags=re.M)[1:]
}
CHECKS = {}


def checks(title):
    return lambda function: CHECKS.setdefault(title, function)


def scores_of(q, k):
    k = k.double().repeat_interleave(q.shape[1] // k.shape[1], 1)
    return q.double() @ k.mT / math.sqrt(q.shape[-1])


def behind(n):
    return torch.arange(n)[:, None] - torch.arange(n)


def weights_of(scores, visible=None):
    visible = behind(scores.shape[-1]) >= 0 if visible is None else visible
    return scores.masked_fill(~visible, -1e300).softmax(-1) * visible


def best(sums, visible, count):
    chosen = (
        sums.masked_fill(~visible, -math.inf).sort(dim=-1, descending=True, stable=True).indices
    )
    return (
        torch.zeros(sums.shape, dtype=torch.bool).scatter(-1, chosen[..., :count], True) & visible
    )


@checks("Sigmoid attention")
def _(x):
    weights = torch.sigmoid(scores_of(x.q, x.k) - math.log(x.length)).tril()
    assert_same_gradients(x.out, weights @ x.v.double(), (x.q, x.k, x.v))


@checks("HSTU")
def _(x):
    passed = (x.times[0, :, None] - x.times[0]).clamp(min=1)
    bias = x.by_time[(passed.log() / 0.301).long().clamp(max=31)]
    bias = bias + x.by_distance[behind(x.length).clamp(0, 63)]
    weights = functional.silu(scores_of(x.q, x.k) + bias).tril() / x.length
    assert_same_gradients(x.out, weights @ x.v.double(), (x.q, x.by_time, x.by_distance))


@checks("Forgetting attention")
def _(x):
    decay = functional.logsigmoid(x.gates).cumsum(-1).double()
    weights = weights_of(scores_of(x.q, x.k) + decay[..., None] - decay[..., None, :])
    assert_same_gradients(x.out, weights @ x.v.double(), (x.q, x.gates))


@checks("Differential attention")
def _(x):
    first, second = map(weights_of, map(scores_of, x.q.chunk(2, -1), x.k.chunk(2, -1)))
    assert_same_gradients(x.out, (first - x.strength * second) @ x.v.double(), (x.q, x.k, x.v))


@checks("QK-clip")
def _(x):
    before, after = (
        scores_of(x.q * by, x.k * by).tril().amax((0, 2, 3)) for by in (1, x.shrink[:, None, None])
    )
    assert before.max() > x.limit
    assert_close(after, before.clamp(max=x.limit))


@checks("Cache eviction")
def _(x):
    votes = weights_of(scores_of(x.q, x.k))[:, :, -x.recent :].sum(2)
    votes[..., -x.recent :] = 100
    is_kept = best(votes, votes > 0, x.kept)
    assert torch.equal(x.small_k.flatten(0, 2), x.k[is_kept])


@checks("Native sparse attention")
def _(x):
    k, v = x.k[:, :2], x.v[:, :2].double().repeat_interleave(2, 1)
    short_k, short_v = (y.unflatten(2, (-1, x.BLOCK)).mean(3) for y in (k, v))
    blocks, rows = torch.arange(x.length // x.BLOCK), torch.arange(x.length)[:, None]
    is_past = (blocks + 1) * x.BLOCK <= rows + 1
    coarse, scores = weights_of(scores_of(x.q, short_k), is_past), scores_of(x.q, k)
    chosen = best(coarse.unflatten(1, (2, 2)).sum(2), is_past, x.CHOSEN) | (
        blocks == rows // x.BLOCK
    )
    chosen = chosen.repeat_interleave(2, 1).repeat_interleave(x.BLOCK, -1)
    near = behind(x.length)
    branches = [weights_of(scores, y & (near >= 0)) @ v for y in (chosen, near < 24)]
    mixed = torch.stack([coarse @ short_v, *branches], -1) * x.mix.sigmoid()[..., None, :]
    assert_same_gradients(x.out, mixed.sum(-1), (x.q, x.k, x.v, x.mix))


@checks("DeepSeek's sparse attention")
def _(x):
    logits = (x.w[..., None] * scores_of(x.index_q, x.index_k).relu()).sum(1, keepdim=True)
    chosen = best(logits, behind(x.length) >= 0, 24)
    weights = weights_of(scores_of(x.q, x.k[:, :1]), chosen)
    assert_same_gradients(x.out, weights @ x.v[:, :1].double(), (x.q, x.k, x.v))
    guess = logits.masked_fill(~chosen, -1e9).log_softmax(-1)
    loss = functional.kl_div(guess, weights.detach().mean(1, keepdim=True), reduction="sum")
    assert_same_gradients(x.indexer_loss, loss, (x.index_q, x.index_k, x.w))


@checks("A MeanFlow step")
def _(x):
    def model(z, r, t):
        q, k, v = ((z + t - r / 2) @ matrix for matrix in x.mixing)
        return scores_of(q, k).softmax(-1) @ v.double()

    u, dudt = torch.func.jvp(model, (x.z, x.r, x.t), (x.velocity, 0 * x.r, x.t / x.t))
    assert_close(x.dudt, dudt)
    loss = (u - (x.velocity - (x.t - x.r) * dudt).detach()).square().mean()
    assert_close(x.mixing.grad, torch.autograd.grad(loss, x.mixing)[0])


@pytest.mark.parametrize("title", list(SECTIONS)[1:])
def test_a_recipe(device, title):
    session = {}
    torch.manual_seed(0)
    with torch.device(place_of(device)):
        exec(compile(SECTIONS["Recipes"] + SECTIONS[title], "recipes.md", "exec"), session)
        CHECKS[title](SimpleNamespace(**session))
