"""Traced masks get an order of tokens too."""

import pytest
import torch
from attn_gym.masks import natten
from flex_support import assert_same_gradients, place_of, qkv, unfused

import attnc
from attnc import _trace, flex


@pytest.fixture(autouse=True)
def _no_history(monkeypatch):
    monkeypatch.setattr(_trace, "_programs", {})
    monkeypatch.setattr(_trace, "_recipes", {})


def after_text(text, width):
    def mask_mod(b, h, q, kv):
        x, y = q - text, kv - text
        near = ((x // width - y // width).abs() <= 12) & ((x % width - y % width).abs() <= 4)
        return (q < text) | (kv < text) | near

    return mask_mod


def grid_of(mask_mod, length):
    source, bindings = _trace.trace(mask_mod)
    zeros = torch.zeros(1, 1, length, 16)
    tiles = attnc.compile(source).tiles(zeros, zeros, bind=bindings)
    return tiles.grid, tiles.grid_start


@pytest.mark.parametrize(
    ("mask_mod", "length", "order"),
    [
        (natten.generate_natten(24, 60, 19, 7), 1440, ((60, 24), 0)),
        (after_text(30, 48), 1566, ((32, 48), 30)),
        (lambda b, h, q, kv: (q >= kv) & ((q - kv) % 4 == 0), 1027, ((256, 4), 0)),
    ],
    ids=["natten", "text", "dilation"],
)
def test_both_passes(device, mask_mod, length, order):
    assert grid_of(mask_mod, length) == order
    place = place_of(device)
    inputs = [x.requires_grad_() for x in qkv(place, 1, 1, length, length)]
    mask = flex.create_block_mask(mask_mod, None, None, length, length, place)
    out = flex.flex_attention(*inputs, block_mask=mask)
    assert_same_gradients(out, unfused(*inputs, mask_mod=mask_mod)[0], inputs)


def test_each_of_the_first_grids_keeps_its_constants():
    for text, width in ((30, 50), (77, 64), (30, 50), (1, 48)):
        assert grid_of(after_text(text, width), text + 32 * width) == ((32, width), text)


def test_ever_new_grids_come_to_share_a_program():
    assert len({_trace.trace(after_text(30, width)).source for width in range(40, 70)}) == 10
