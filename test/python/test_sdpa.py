"""attnc.scaled_dot_product_attention, against PyTorch's in fp64."""

import math

import pytest

import attnc

torch = pytest.importorskip("torch")
from unfused import attention, check, normal  # noqa: E402

ours = attnc.scaled_dot_product_attention
theirs = torch.nn.functional.scaled_dot_product_attention
SHAPES = (2, 3, 70, 64), (2, 3, 90, 64), (2, 3, 90, 64)


def compare(device, inputs, fixed_mask=None, call=ours, **arguments):
    """A fourth input is a mask that gets a gradient."""

    def unfused(dtype, q, k, v, mask=fixed_mask):
        if mask is not None and mask.dtype != torch.bool:
            mask = mask.double()
        if dtype == torch.float64:
            with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
                return theirs(q, k, v, mask, **arguments)
        if arguments.get("is_causal"):
            mask = q.new_ones(q.shape[-2], k.shape[-2]).tril().bool()
        if mask is not None and mask.dtype == torch.bool:
            mask = torch.where(mask, 0, -math.inf)
        bias = 0 if mask is None else mask
        return attention(q, k, v, dtype, arguments.get("scale"), lambda s: s + bias)[0]

    def fused(q, k, v, mask=fixed_mask):
        return call(q, k, v, mask, **arguments)

    return check(device, fused, unfused, inputs)[0]


@pytest.mark.parametrize("lengths", [(70, 130), (130, 70)])
def test_causal_is_aligned_top_left(device, lengths):
    inputs = normal(device, *((2, 2, n, 64) for n in (*lengths, lengths[1])))
    compare(device, inputs, is_causal=True, scale=0.2)


@pytest.mark.parametrize(
    ("leading", "enable_gqa"),
    [
        (((), (), ()), False),
        (((3,), (3,), (3,)), False),
        (((2, 1, 3, 2), (2, 1, 3, 2), (2, 1, 3, 2)), False),
        (((2, 3), (1, 1), (3,)), False),
        (((2, 1, 1), (3, 2), ()), False),
        (((2, 6), (2, 2), (2, 2)), True),
        (((12,), (2,), (3,)), True),
        (((0, 2), (0, 2), (0, 2)), False),
    ],
    ids=str,
)
def test_leading_dimensions(device, leading, enable_gqa):
    shapes = (a + b for a, b in zip(leading, ((20, 64), (33, 64), (33, 32)), strict=True))
    compare(device, normal(device, *shapes, dtype=torch.float32), enable_gqa=enable_gqa)


@pytest.mark.parametrize("shape", [(70, 90), (2, 1, 1, 90), (3, 70, 1), (2, 3, 70, 90)], ids=str)
def test_boolean_masks(device, shape):
    mask = normal(device, shape)[0] > 0
    mask[1] = False
    out, dq, _, _ = compare(device, normal(device, *SHAPES), mask)
    empty = ~mask.expand(2, 3, 70, 90).any(-1)
    assert not out[empty].any()
    assert not dq[empty].any()


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((70, 90), torch.float16), ((2, 1, 1, 90), torch.float32), ((2, 3, 70, 90), torch.float16)],
    ids=str,
)
def test_additive_masks_and_their_gradients(device, shape, dtype):
    mask, hidden = normal(device, shape, shape, dtype=dtype)
    mask[hidden > 1] = mask[1] = -math.inf
    compare(device, [*normal(device, *SHAPES), mask])


def test_the_lowest_float_hides_a_key(device):
    inputs = normal(device, *SHAPES, dtype=torch.float32)
    (draw,) = normal(device, (70, 90))
    mask = torch.where(draw > 0, 0, torch.finfo(torch.float32).min)
    compare(device, inputs, mask)
    mask[5] = torch.finfo(torch.float32).min
    mean = inputs[2].mean(2)
    torch.testing.assert_close(ours(*inputs, mask)[:, :, 5], mean, atol=2e-5, rtol=0)


def test_a_mask_shared_by_some_leading_dimensions(device):
    shapes = [(2, 3, 2, 40, 64)] * 3 + [(3, 1, 40, 40)]
    compare(device, normal(device, *shapes))


def test_masks_are_not_expanded_in_memory(monkeypatch):
    bound = []

    def attend(source, q, k, v, bind, **options):
        bound.append(bind["attn_mask"])
        return q

    monkeypatch.setattr("attnc._dispatch.attend", attend)
    q, mask = torch.zeros(2, 3, 4, 8, 64), torch.ones(3, 1, 1, 8, dtype=torch.bool)
    ours(q, q, q, mask)
    ours(q, q, q, mask.expand(2, 3, 4, 8, 8))
    assert [(x.data_ptr(), x.numel()) for x in bound] == [(mask.data_ptr(), 24)] * 2


def test_a_mask_with_is_causal_applies_both(device):
    inputs, mask = normal(device, *SHAPES), normal(device, (70, 90))[0] > -1
    compare(device, inputs, mask.tril(), lambda q, k, v, _: ours(q, k, v, mask, is_causal=True))


@pytest.mark.parametrize(("name", "diagonal"), [("upper_left", 0), ("lower_right", 20)])
def test_causal_biases(device, name, diagonal):
    from torch.nn.attention import bias  # noqa: PLC0415 - it takes seconds

    inputs, given = normal(device, *SHAPES), getattr(bias, f"causal_{name}")(70, 90)
    mask = inputs[0].new_ones(70, 90).tril(diagonal).bool()
    compare(device, inputs, mask, lambda q, k, v, _: ours(q, k, v, given))


def test_dropout(device):
    (q,) = normal(device, (2, 3, 64, 64))
    identity = torch.eye(64).to(q).expand_as(q)
    weights = ours(q * 0, q, identity, dropout_p=0.5)
    assert weights.unique().tolist() == [0, 2 / 64]
    assert (weights == 0).float().mean().item() == pytest.approx(0.5, abs=0.02)
    assert not ours(q, q, q, dropout_p=1.0).any()


Q = torch.zeros(2, 4, 8, 64)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"key": Q[:, :2], "value": Q[:, :2]}, "need enable_gqa=True"),
        ({"key": Q[:, :3], "value": Q[:, :3], "enable_gqa": True}, "must divide query's 4"),
        ({"key": torch.zeros(3, 4, 8, 64)}, "do not broadcast"),
        ({"attn_mask": torch.zeros(8, 7)}, r"\[8, 7\] does not broadcast to \[2, 4, 8, 8\]"),
        ({"attn_mask": torch.zeros(8, 8, dtype=torch.int64)}, "attn_mask must be a tensor of bool"),
        ({"query": Q.double()}, "query is torch.float64"),
        ({"value": Q[0, 0, 0]}, "value must be a tensor of at least 2 dimensions"),
        ({"dropout_p": -0.1}, "dropout_p must be from 0 to 1"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(attnc.Error, match=message):
        ours(**{"query": Q, "key": Q, "value": Q} | arguments)
