"""Wide windows, whose forward pass takes the tiles of causal attention."""

import numpy as np
import pytest
from support import program, qkv

import attnc

WINDOW = "w: i32\ndef mask(b, h, q, kv):\n    return 0 <= q - kv < w\n"
# For head size 72. Up to 64, both routes have the same BLOCK_N, and so give the same bits.
TALL = {"block_m": 192, "block_n": 96, "stages": 2, "warps": 12}
# Another number of stages changes no bit, but is not the planner's own choice.
USUAL = {"block_m": 128, "block_n": 128, "stages": 1, "warps": 8}


@pytest.mark.parametrize(("window", "is_wide"), [(2048, True), (100, False)])
def test_the_window_decides_the_tiles(device, window, is_wide):
    heads = 1 if device.name == "sim" else 40
    inputs = [np.broadcast_to(x, (1, heads, 2100, 72)) for x in qkv(1, 1, 2100, 2100, 72)]
    attend = program(WINDOW)

    def run(**keywords):
        return device.run(attend, *inputs, w=window, **keywords)[0]

    out, tall, usual = run(), run(**TALL), run(**USUAL)
    assert (tall != usual).any()
    np.testing.assert_array_equal(out, tall if is_wide else usual)
    np.testing.assert_array_equal(out, run(plan=attnc.Plan()))


@pytest.mark.parametrize(
    ("condition", "has_route"),
    [
        ("0 <= q - kv < 4096", True),
        ("0 <= q - kv < 512", False),
        ("q // 4096 == kv // 4096", False),
    ],
)
def test_only_masks_that_can_be_wide_bands_have_them(driver, tmp_path, condition, has_route):
    (tmp_path / "p.attn").write_text(f"def mask(b, h, q, kv):\n    return {condition}\n")
    text = driver("compile", "p.attn", "--arch=sm_90", "--head-dim=64", "--emit=tile").stdout
    assert ("@tall_forward" in text) == has_route


def test_a_very_long_call_reserves_little_for_a_second_plan():
    x = np.broadcast_to(np.zeros(72, np.float16), (1, 1, 10_000_000, 72))
    sizes = [program(WINDOW).workspace_size(x, x, x, w=512, **tiles) for tiles in ({}, USUAL)]
    assert sizes[1] < sizes[0] < sizes[1] + 17 * 2**20 < 160 * 2**20
