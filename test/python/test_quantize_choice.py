"""Which calls a GPU quantises, and which keep 16 bits because that is faster."""

import numpy as np
import pytest
from support import example, program, qkv

import attnc
from attnc import _shapes

torch = pytest.importorskip("torch")


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def quantises(attend, q, k, **options):
    options |= {"always_quantize": False, "decode": False}
    call = _shapes._prepare(attend._program, (q, k, k), attend._described(options), None)
    return bool(call.kernel.info.quantize)


@pytest.mark.parametrize(
    ("heads", "queries", "keys", "dim", "wanted"),
    [
        (12, 32760, 32760, 128, True),
        (16, 16384, 16384, 128, False),
        (12, 131_072, 512, 128, False),
        (30, 65536, 65536, 64, False),
        (16, 16384, 16384, 256, True),
        (16, 1024, 1024, 256, False),
        (16, 65536, 65536, 512, False),
    ],
)
@pytest.mark.parametrize("quantize", ["int8", "fp8"])
def test_8_bits_are_for_long_calls_with_large_heads(quantize, heads, queries, keys, dim, wanted):
    q, k = meta(1, heads, queries, dim), meta(1, heads, keys, dim)
    assert quantises(example("causal"), q, k, quantize=quantize, arch=90) == wanted


def test_a_mask_with_parameters_is_taken_to_be_sparse():
    x = meta(1, 12, 32760, 128)
    assert not quantises(example("sliding_window"), x, x, window=512, quantize="int8", arch=90)


@pytest.mark.parametrize(("arch", "wanted"), [(80, True), (89, True), (100, False), (120, True)])
def test_the_architecture_decides_at_small_heads(arch, wanted):
    x = meta(1, 30, 17776, 64)
    assert quantises(example("full"), x, x, quantize="int8", arch=arch) == wanted


@pytest.mark.parametrize(("sequences", "wanted"), [(1, True), (64, False)])
def test_a_packed_batch_counts_its_mean_length(sequences, wanted):
    x, starts = meta(32768, 12, 128), meta(sequences + 1, dtype=torch.int32)
    tables = {"cu_seqlens_q": starts, "cu_seqlens_kv": starts}
    assert quantises(example("full"), x, x, quantize="int8", arch=90, **tables) == wanted


def test_a_prefill_from_a_cache_in_e4m3_gains_sooner():
    q, k = meta(1, 32, 2048, 128), meta(1, 8, 8192, 128)
    assert not quantises(example("causal"), q, k, quantize="fp8", arch=90)
    assert quantises(example("causal"), q, k.to(torch.float8_e4m3fn), quantize="fp8", arch=90)


@pytest.mark.parametrize(
    ("quantize", "q_dtype", "shape", "kv_heads", "wanted"),
    [
        ("fp8", torch.float8_e4m3fn, (1, 24, 8192), 24, True),
        ("fp8", torch.float8_e4m3fn, (8, 16, 4096), 16, True),
        ("fp8", torch.float8_e4m3fn, (256, 16, 1024), 1, False),
        ("fp8", torch.bfloat16, (8, 16, 4096), 16, False),
        ("int8", torch.bfloat16, (4, 16, 4096), 4, False),
        ("int8", torch.bfloat16, (2, 16, 8192), 4, True),
    ],
)
def test_keys_in_e4m3_gain_by_the_mode_and_by_q(quantize, q_dtype, shape, kv_heads, wanted):
    batch, _, length = shape
    q = meta(*shape, 128, dtype=q_dtype)
    k = meta(batch, kv_heads, length, 128, dtype=torch.float8_e4m3fn)
    assert quantises(example("causal"), q, k, quantize=quantize, arch=90) == wanted


@pytest.mark.parametrize("always", [None, False, True])
def test_only_the_simulator_insists_by_default(device, always):
    inputs = [device.put(x) for x in qkv(1, 2, 100, 100, 64)]
    attend = example("causal")
    out = attend(*inputs, quantize="int8", always_quantize=always)
    is_quantised = not np.array_equal(device.get(out), device.get(attend(*inputs)))
    assert is_quantised == (device.name == "sim" if always is None else always)


def test_a_long_call_on_a_gpu_is_quantised_and_shares_its_plan(gpu):
    inputs = torch.randn(3, 1, 4, 16384, 256, device=gpu.name, dtype=torch.bfloat16)
    attend = example("causal")
    wanted = attend(*inputs, quantize="int8", always_quantize=True)
    plan = attend.plan(*inputs[:2], quantize="int8")
    assert torch.equal(attend(*inputs, quantize="int8", plan=plan), wanted)
    assert not torch.equal(attend(*inputs), wanted)


def test_what_quantize_lacks_is_refused_at_any_shape():
    with pytest.raises(attnc.Error, match="not with fp32"):
        program("")(*qkv(1, 1, 20, 20, 8), dtype="fp32", quantize="int8", always_quantize=False)
