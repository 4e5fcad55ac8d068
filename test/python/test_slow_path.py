"""What the fast kernels alone would get wrong: NaN in hidden rows, and bounds that are too low."""

import numpy as np
import pytest
import support
from support import example, generator, packed, program, qkv, ragged

import attnc

PADDED = "keep: bool[kv_len]\ndef mask(b, h, q, kv): return keep[kv]\n"
KERNELS = {
    "default": {},
    "deterministic": {"deterministic": True},
    "split": {"splits": 2},
    "mma.sync": {"arch": 86},
    "dropout": {"dropout": 0.5, "dropout_seed": 7},
}


def holes(length):
    keep = np.ones(length, bool)
    keep[[0, 17]] = keep[-9:] = False
    return keep


@pytest.mark.parametrize("kernels", KERNELS)
def test_keys_and_values_that_no_query_sees_may_be_nan(device, kernels):
    q, k, v = qkv(2, 2, 40, 90, 16, kv_heads=1)
    k[1, :, ~holes(90)] = v[1, :, ~holes(90)] = np.nan
    device.check(program(PADDED), q, k, v, keep=holes(90), **KERNELS[kernels])


@pytest.mark.parametrize("junk", [np.nan, -np.inf])
@pytest.mark.parametrize("matrix", [1, 2], ids=["k", "v"])
@pytest.mark.parametrize(("dim", "dtype"), [(24, "bf16"), (16, "fp32"), (256, "fp16")])
def test_one_hidden_element(device, dim, dtype, matrix, junk):
    inputs = qkv(1, 1, 20, 50, dim, dtype=dtype)
    inputs[matrix][0, 0, 17, dim - 3] = junk
    device.check(program(PADDED), *inputs, keep=holes(50))


HIDING = {
    "causal with more keys": ("def mask(b, h, q, kv): return kv <= q", {}),
    "a length": ("n: i32\ndef mask(b, h, q, kv): return kv < n", {"n": 30}),
    "by head": ("def mask(b, h, q, kv): return kv < 29 + h", {}),
    "a score": ("def score(s, b, h, q, kv): return tanh(s) if kv < 30 else -inf", {}),
    "with a sink": ("def mask(b, h, q, kv): return kv < q\ndef sink(b, h): return h", {}),
    "block lists": (
        "",
        {"block_lists": attnc.BlockLists(15, full_indices=np.tile([0, 1], (1, 1, 2, 1)))},
    ),
}


@pytest.mark.parametrize("way", HIDING)
def test_every_way_to_hide_the_end_of_a_cache(device, way):
    source, keywords = HIDING[way]
    q, k, v = qkv(1, 2, 30, 70, 16)
    k[:, :, 30:] = v[:, :, 30:] = np.nan
    device.check(program(source), q, k, v, **keywords)


def test_a_value_behind_an_added_minus_infinity(device):
    q, k, v = qkv(1, 2, 30, 70, 16)
    v[:, :, ~holes(70)] = np.nan
    attend = program("t: f32[kv_len]\ndef score(s, b, h, q, kv): return s + t[kv]")
    device.check(attend, q, k, v, t=np.where(holes(70), 0, -np.inf).astype(np.float32))


def test_the_start_of_a_cache_behind_a_window(device):
    q, k, v = qkv(1, 2, 30, 90, 16)
    k[:, :, :41] = v[:, :, :41] = np.nan
    device.check(example("sliding_window"), q, k, v, window=20, align="end")


@pytest.mark.parametrize("queries", [1, 3, 16])
@pytest.mark.parametrize("more", [{}, {"splits": 3}, {"kv_dtype": "e4m3", "v_scale": 2.0}], ids=str)
def test_decoding_from_an_uninitialised_cache(device, queries, more):
    q, k, v = qkv(2, 4, queries, 300, 16, kv_heads=2)
    k[:, :, 270:] = v[:, :, 270:] = np.nan
    # Only the last query sees a key of the last tile.
    source = "def mask(b, h, q, kv): return kv < (270 if q == q_len - 1 else 100)"
    device.check_forward(program(source), q, k, v, **more)


def test_learned_gradients_pass_over_hidden_values(device):
    q, k, v = qkv(1, 2, 40, 90, 16)
    k[:, :, ~holes(90)] = v[:, :, ~holes(90)] = np.nan
    attend = program(f"t: f32[kv_len]\n{PADDED}def score(s, b, h, q, kv): return s * t[kv]")
    t = generator(1).uniform(0.5, 1.5, 90).astype(np.float32)
    device.check_gradients(attend, q, k, v, keep=holes(90), t=t, grad=["t"])


def test_a_query_that_sees_nothing_may_be_nan_and_so_may_its_gradient(device):
    q, k, v = qkv(1, 2, 50, 50, 16, kv_heads=1)
    dout = support.gradient_for(q, v)
    q[0, 0, 21, 5] = dout[0, 1, 33, 2] = np.nan
    attend = program("def mask(b, h, q, kv): return kv <= q and q % 12 != 9")
    device.check_forward(attend, q, k, v)
    device.check_gradients(attend, q, k, v, dout=dout)


def test_hidden_values_in_a_packed_batch(device):
    (q, k, v), tables = packed([20, 0, 33], [40, 3, 50], dim=16)
    k[20:43] = v[20:43] = np.nan
    device.check(example("causal"), q, k, v, **tables)


@pytest.mark.parametrize("matrix", [0, 1, 2], ids=["q", "k", "v"])
@pytest.mark.parametrize("queries", [1, 40])
def test_a_nan_that_a_query_sees_stays(device, matrix, queries):
    """In decoding too, where it fills a whole split."""
    inputs = qkv(1, 2, queries, 600, 16)
    inputs[matrix][0, 1, : queries if matrix == 0 else 300] = np.nan
    out, _ = device.run(program(PADDED), *inputs, keep=holes(600), splits=4)
    assert np.isnan(out[0, 1]).all()
    assert np.isfinite(out[0, 0]).all()


def test_an_overflow_in_the_gradient_of_the_output_stays(device):
    q, k, v = qkv(1, 1, 40, 50, 16)
    dout = support.gradient_for(q, v)
    dout[0, 0, 7, 3] = np.inf
    found = device.gradients(program(PADDED), q, k, v, dout, keep=holes(50))
    assert not np.isfinite(found["dq"][0, 0, 7]).any()
    assert not np.isfinite(found["dk"][0, 0, holes(50)]).any()
    assert not np.isfinite(found["dv"][0, 0, holes(50), 3]).any()


def with_low_bounds(device, attend, inputs, bounds, backward=True, **keywords):
    """Holds a call with those bounds to the references of one without."""
    q = inputs[0]
    references = support.truth_and_plain(
        q, lambda plain: attend.reference(*inputs, plain=plain, **keywords)
    )
    support.assert_accurate(device.run(attend, *inputs, **bounds, **keywords), *references)
    if backward:
        support.assert_accurate_gradients(
            device.gradients(attend, *inputs, **bounds, **keywords),
            *support.reference_gradients(attend, *inputs, **keywords),
        )


BOUNDS = [
    {"max_q_len": 70, "max_kv_len": 89},
    {"max_q_len": 69, "max_kv_len": 90},
    {"max_q_len": 1, "max_kv_len": 1},
    {"max_q_len": 8},
]


@pytest.mark.parametrize("bounds", BOUNDS, ids=str)
@pytest.mark.parametrize("name", ["full", "causal"])
def test_sequences_that_are_longer_than_their_bounds(device, name, bounds):
    inputs, tables = packed([5, 70, 0, 1], [9, 90, 4, 1], heads=2, kv_heads=1, dim=16)
    with_low_bounds(device, example(name), inputs, bounds, align="end", **tables)


@pytest.mark.parametrize("kernels", list(KERNELS)[1:])
def test_low_bounds_in_every_kind_of_kernel(device, kernels):
    inputs, tables = packed([5, 70], [9, 150], heads=2, kv_heads=1, dim=16)
    keywords = {"align": "end", **tables, **KERNELS[kernels]}
    with_low_bounds(device, example("alibi"), inputs, {"max_q_len": 9, "max_kv_len": 9}, **keywords)


def test_low_bounds_with_stored_tiles(device):
    inputs, tables = packed([5, 20], [9, 140], heads=1, kv_heads=1, dim=256)
    with_low_bounds(device, example("full"), inputs, {"max_q_len": 9, "max_kv_len": 9}, **tables)


@pytest.mark.parametrize("bounds", BOUNDS, ids=str)
def test_low_bounds_with_pages(device, bounds):
    inputs, options = ragged([5, 70, 1], [9, 90, 60], heads=2, kv_heads=1, dim=16)
    with_low_bounds(device, example("causal"), inputs, bounds, backward=False, **options)


@pytest.mark.parametrize("longest", [(50, 49), (49, 50), (0, 0)])
def test_flash_attention_needs_no_true_bounds(device, longest):
    unfused = pytest.importorskip("unfused")
    from attnc.flash import flash_attn_varlen_func  # noqa: PLC0415

    lengths = [7, 50]
    starts = unfused.starts(device, lengths)
    unfused.check(
        device,
        lambda *xs: flash_attn_varlen_func(*xs, starts, starts, *longest, causal=True),
        lambda dtype, *xs: unfused.like_varlen(dtype, *xs, lengths, lengths, causal=True),
        unfused.normal(device, *[(57, 2, 16)] * 3),
    )
