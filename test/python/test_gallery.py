"""Runs the calls of docs/gallery.md on the simulator."""

import re

import pytest
from support import ROOT

torch = pytest.importorskip("torch")


def test_the_gallerys_calls_attend_to_what_they_say(monkeypatch):
    monkeypatch.chdir(ROOT)
    torch.manual_seed(0)
    names = {}
    for text in re.findall(
        r"^```python\n(.*?)^```", (ROOT / "docs/gallery.md").read_text(), re.S | re.M
    ):
        exec(compile(text, "gallery.md", "exec"), names)

    q, cache, keys = names["q"], names["cache"], torch.arange(256)
    latent = q, cache, cache[..., :512]
    in_blocks = (names["best_blocks"][..., None] == keys // 64).any(-2).repeat_interleave(8, 1)
    for result, inputs, is_listed in [
        ("latent", latent, True),
        ("by_keys", latent, (names["best_keys"][..., None] == keys).any(-2)),
        ("by_blocks", (q[..., :128], names["k"], names["v"]), in_blocks),
    ]:
        expected = torch.nn.functional.scaled_dot_product_attention(
            *(x.float() for x in inputs), (keys <= keys[-4:, None]) & is_listed, enable_gqa=True
        )
        # Rounding P and the output to bf16 each costs at most 2^-8 of the largest value, about 4.
        assert (names[result] - expected).abs().max() < 2**-5
