"""bench/eight_bits.py at tiny shapes, and fp8's error beside that of SageAttention's rounding."""

import importlib

import pytest
from support import ROOT, example, qkv
from test_quantize import relative_l1

import attnc

torch = pytest.importorskip("torch")
OURS = ["attnc", "attnc_int8", "attnc_fp8", "attnc_e4m3"]


@pytest.mark.parametrize("case", ["bits_prefill_16k", "bits_blocks"])
def test_every_line_gets_a_row(bench, case):
    status, rows, notes = bench("eight_bits", case, "--lines", ",".join(OURS))
    assert (status, [row[3] for row in rows]) == (0, OURS), notes


def test_a_line_that_ignores_its_mask_gets_no_row(bench, monkeypatch):
    attend = attnc.sageattn
    monkeypatch.setattr(attnc, "sageattn", lambda *qkv, **_: attend(*qkv))
    status, rows, notes = bench("eight_bits", "bits_prefill_16k", "--lines", "attnc_sageattn")
    assert (status, [row[3] for row in rows]) == (1, ["attnc"])
    assert "attnc_sageattn is WRONG" in notes


@pytest.mark.parametrize("keys", ["normal", "offsets", "outliers"])
def test_fp8_is_as_accurate_as_sageattentions_rounding(device, monkeypatch, keys):
    monkeypatch.syspath_prepend(ROOT / "bench")
    q, k, v = qkv(1, 2, 128, 1024, 128)
    k[..., 40:48] += 0 if keys == "normal" else 20
    k[..., ::37] *= 8 if keys == "outliers" else 1
    truth, _ = example("full").reference(q, k, v)
    theirs = importlib.import_module("sage_model").attend(*map(torch.from_numpy, (q, k, v)), False)
    ours, _ = device.run(example("full"), q, k, v, quantize="fp8")
    assert relative_l1(ours, truth) < relative_l1(theirs.numpy(), truth) < 0.08
