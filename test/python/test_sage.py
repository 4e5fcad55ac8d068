"""SageAttention's functions."""

import numpy as np
import pytest
from support import example, packed, qkv
from test_quantize import MOST_L1, relative_l1

import attnc

torch = pytest.importorskip("torch")
from unfused import normal, where  # noqa: E402

from attnc import sageattn, sageattn_varlen  # noqa: E402


def tensors(device, arrays):
    return [torch.from_numpy(x).to(where(device)) for x in arrays]


def test_sageattn(device):
    arrays = qkv(2, 4, 100, 100, 64, kv_heads=2)
    q, k, v = tensors(device, arrays)
    truth, true_lse = example("causal").reference(*arrays, scale=0.1)
    out, lse = attnc.sageattn(q, k, v, "HND", True, 0.1, True, smooth_k=True, quantize="int8")
    assert 1e-3 < relative_l1(out.cpu().numpy(), truth) < MOST_L1["int8"]
    np.testing.assert_allclose(lse.cpu(), true_lse, atol=0.03)

    of_sdpa = {"attn_mask": None, "dropout_p": 0.0, "scale": 0.1, "enable_gqa": True}
    assert torch.equal(sageattn(q, k, v, is_causal=True, quantize="int8", **of_sdpa), out)
    swapped = [x.transpose(1, 2) for x in (q, k, v)]
    compiled = torch.compile(sageattn, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(*swapped, "NHD", True, 0.1, quantize="int8"), out.transpose(1, 2))
    out = sageattn(q, k, v, quantize="fp8").cpu().numpy()
    assert (
        MOST_L1["int8"] < relative_l1(out, example("full").reference(*arrays)[0]) < MOST_L1["fp8"]
    )


@pytest.mark.parametrize(("name", "kv_lens"), [("causal", [70, 0, 33]), ("full", [20, 5, 90])])
def test_sageattn_varlen(device, name, kv_lens):
    arrays, tables = packed([70, 0, 33], kv_lens)
    truth, _ = example(name).reference(*arrays, **tables, scale=0.1)
    starts = [x.long() for x in tensors(device, tables.values())]
    longest = 70, torch.tensor(max(kv_lens))
    out = sageattn_varlen(
        *tensors(device, arrays), *starts, *longest, name == "causal", 0.1, quantize="int8"
    )
    assert 1e-3 < relative_l1(out.cpu().numpy(), truth) < MOST_L1["int8"]


def test_a_short_call_keeps_16_bits(device):
    arrays = qkv(1, 2, 100, 100, 64)
    q, k, v = tensors(device, arrays)
    assert torch.equal(sageattn(q, k, v), example("full")(q, k, v))


def test_only_the_backward_pass_is_refused(device):
    q, k, v = normal(device, *[(1, 2, 20, 64)] * 3)
    wanted = sageattn(q, k, v, is_causal=True)
    out, lse = sageattn(q, k.requires_grad_(), v, is_causal=True, return_lse=True)
    assert torch.equal(out, wanted)
    for result in (out, lse):
        with pytest.raises(attnc.Error, match="sageattn is forward only"):
            result.sum().backward()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"attn_mask": torch.ones(8, 8)}, "takes no attn_mask"),
        ({"dropout_p": 0.1}, "takes no dropout_p"),
        ({"scale": 0.1, "sm_scale": 0.2}, "scale is 0.1, but sm_scale is 0.2"),
    ],
)
def test_what_would_change_the_result_is_refused(keywords, message):
    with pytest.raises(attnc.Error, match=message):
        sageattn(*torch.zeros(3, 1, 2, 8, 64).half(), **keywords)
