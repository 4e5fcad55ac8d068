"""Files that the first release wrote. They are never made again.

Each bundle is for fp16 and head size 64, without a cubin. Their sources mean something else now.
One had 0 bytes, and three have an uncalled `sinks` and a `mask(h, b, q, kv)`. The one with dropout
is causal, and its `weight`, `gate` and `normalize` meant nothing then.
"""

import json
import lzma
from pathlib import Path

import numpy as np
import pytest
from support import (
    assert_accurate,
    assert_accurate_gradients,
    packed,
    paged,
    program,
    qkv,
    reference_gradients,
)

import attnc

FOLDER = Path(__file__).parent / "released"
EQUIVALENT = """
window: i32 = 40
slopes: f32[heads]
def mask(b, h, q, kv):
    return 0 <= q - kv < window
def score(s, b, h, q, kv):
    return s + slopes[h] * (kv - q)
"""
SLOPES = np.array([0.5, 0.25, 0.125, 0.0625], np.float32)


@pytest.fixture
def unpack(tmp_path):
    def write(name):
        path = tmp_path / f"{name}.bundle"
        path.write_bytes(lzma.decompress((FOLDER / f"{name}.bundle.xz").read_bytes()))
        return path

    return write


def assert_forward(device, bundle, source, inputs, **keywords):
    references = (program(source).reference(*inputs, plain=p, **keywords) for p in (False, True))
    assert_accurate(device.run(bundle, *inputs, **keywords), *references)


def assert_both_passes(device, bundle, inputs, grad=(), **keywords):
    assert_forward(device, bundle, EQUIVALENT, inputs, **keywords)
    assert_accurate_gradients(
        device.gradients(bundle, *inputs, grad=grad, **keywords),
        *reference_gradients(program(EQUIVALENT), *inputs, grad=grad, **keywords),
    )


def test_both_passes(device, unpack):
    inputs = qkv(2, 4, 150, 150, 64, kv_heads=2)
    assert_both_passes(device, attnc.load(unpack("training")), inputs, ["slopes"], slopes=SLOPES)


def test_a_packed_batch(device, unpack):
    inputs, tables = packed([70, 0, 130], [70, 5, 130])
    assert_both_passes(device, attnc.load(unpack("packed")), inputs, slopes=SLOPES, **tables)


def test_decoding_from_pages(device, unpack):
    q, k, v = qkv(3, 4, 1, 300, 64, kv_heads=2)
    caches, options = paged(k, v, [300, 17, 129], 16)
    options |= {"slopes": SLOPES, "window": 200, "align": "end"}
    assert_forward(device, attnc.load(unpack("paged")), EQUIVALENT, [q, *caches], **options)


def test_the_kernel_for_short_queries_is_still_reported(driver, unpack):
    flags = ["--shape", "1,2,1,70,64", "--page-size=16", "--bind", "slopes=random", "--json"]
    report = json.loads(driver("check", unpack("paged"), *flags).stdout)
    assert report["decode"]["block_m"] == 64 < report["block_m"]


def test_names_that_have_become_hooks(device, unpack):
    source = "def mask(b, h, q, kv): return kv <= q"
    assert_forward(device, attnc.load(unpack("dropout")), source, qkv(1, 2, 70, 70, 64))


def test_both_passes_drop_the_same_weights(device, unpack):
    """One-hot values make the output the weights, and a one-hot dO makes dV their transpose."""
    bundle, keywords = attnc.load(unpack("dropout")), {"dropout": 0.25, "dropout_seed": 7}
    q, k, _ = qkv(1, 2, 64, 64, 64)
    eye = np.tile(np.eye(64, dtype=np.float16), (1, 2, 1, 1))
    whole, dropped = (device.run(bundle, q, k, eye, **x)[0] for x in ({}, keywords))
    assert 0.7 < np.count_nonzero(dropped) / np.count_nonzero(whole) < 0.8
    np.testing.assert_allclose(dropped, np.where(dropped == 0, 0, whole / 0.75), atol=2e-3)
    dv = device.gradients(bundle, q, k, eye, eye, **keywords)["dv"]
    np.testing.assert_allclose(dv.swapaxes(2, 3), dropped, atol=2e-3)


def test_a_source_of_no_bytes(device, unpack):
    assert_forward(device, attnc.load(unpack("empty")), "", qkv(1, 2, 70, 90, 64))


def test_the_command_checks_one(device, driver, unpack):
    flags = ["--shape", "1,2,70,70,64", "--bind", "slopes=random", "--device", device.name]
    driver("check", unpack("training"), *flags)


def test_tuned_tiles_are_recalled(device, driver, tmp_path, monkeypatch):
    monkeypatch.setenv("ATTNC_TUNING_DIR", str(FOLDER / "tuning"))
    (tmp_path / "p.attn").write_text("def mask(b, h, q, kv):\n    return kv <= q\n")
    flags = ["--shape", "1,2,70,70,64", "--dtype", "fp16", "--device", device.name]
    report = json.loads(driver("check", "p.attn", *flags, "--json").stdout)
    assert (report["block_m"], report["block_n"], report["stages"]) == (64, 48, 3)
