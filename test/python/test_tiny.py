"""The kernels whose blocks take whole sequences. Small batches get them only from `tiny_len`."""

import numpy as np
import pytest
import support
from support import example, example_bindings, generator, packed, program, qkv, slow, workspaces
from test_faults import GATHER, STARTS, assert_fault, indices
from test_row_sums import LOWEST, ROUGH, assert_weights_sum_to_1, rough_inputs
from test_slow_path import PADDED, holes, with_low_bounds

import attnc
from attnc import _numpy

BIAS = "t: bf16[1, heads, q_len, kv_len]\ndef score(s, b, h, q, kv): return s + t[0, h, q, kv]\n"
DROPOUT = {"dropout": 0.3, "dropout_seed": 5}


def are_tiny(attend, *inputs, **keywords):
    """For each pass. The routes keep other things in their workspaces, except for the forward pass
    of plain attention, which has none."""
    usual = workspaces(attend, *inputs, **{**keywords, "tiny_len": 0})
    return [x != y for x, y in zip(workspaces(attend, *inputs, **keywords), usual, strict=True)]


def check(device, attend, inputs, tiny_len, grad=(), **keywords):
    keywords["tiny_len"] = tiny_len
    forward, backward = are_tiny(attend, *inputs, grad=grad, **keywords)
    assert backward
    is_long = tiny_len > 128 and "cu_seqlens_q" not in keywords
    if not (forward or is_long or attend is example("full")):
        # Two routes' sizes can agree by chance, but not for two sizes of tile.
        assert are_tiny(attend, *inputs, grad=grad, **keywords, block_m=128)[0]
    results = device.check_forward(attend, *inputs, **keywords)
    return results, device.check_gradients(attend, *inputs, grad=grad, **keywords)


def bias_for(heads, q_len, kv_len):
    return support.rounded(generator(q_len).standard_normal((1, heads, q_len, kv_len)), "bf16")


@pytest.mark.parametrize(
    ("name", "q_len", "kv_len", "dim", "more"),
    [
        ("full", 16, 16, 64, {"dtype": "bf16"}),
        ("causal", 77, 77, 64, {}),
        ("causal", 197, 150, 40, {"kv_heads": 1}),
        ("alibi", 9, 49, 32, {"kv_heads": 1, "v_dim": 72}),
        ("full", 257, 260, 64, {}),
        ("full", 197, 197, 64, {"dtype": "bf16"}),
        slow("causal", 128, 120, 64, {}),
        slow("causal", 60, 64, 64, {"kv_heads": 1}),
        slow("alibi", 100, 128, 72, {}),
        slow("full", 1, 1, 8, {}),
        slow("full", 0, 20, 16, {}),
        slow("causal", 20, 0, 16, {}),
        slow("alibi", 128, 128, 128, {"dtype": "bf16"}),
        slow("causal", 64, 64, 128, {"kv_heads": 1}),
        slow("soft_cap", 100, 120, 64, {}),
    ],
    ids=str,
)
def test_shapes(device, name, q_len, kv_len, dim, more):
    check(device, example(name), qkv(2, 2, q_len, kv_len, dim, **more), max(q_len, kv_len))


@pytest.mark.slow
@pytest.mark.parametrize("is_longer", [False, True])
@pytest.mark.parametrize("name", support.EXAMPLES)
def test_every_example(device, name, is_longer):
    reads_pairs = name in {"block_table", "dense_bias", "tree"}
    length = 60 if not is_longer else 90 if reads_pairs else 120
    bindings = example_bindings(name, 2, 2, length, length)
    check(device, example(name), qkv(2, 2, length, length, 32), length, **bindings)


@pytest.mark.parametrize(("length", "arch"), [(40, 86), slow(110, 80), slow(120, 90)])
def test_a_sink_dropout_offsets_and_a_loss_on_lse(device, length, arch):
    inputs, sinks = qkv(2, 4, length - 7, length, 32, kv_heads=2), np.arange(4, dtype=np.float32)
    keywords = {"sinks": sinks, "q_offset": np.array([7, 30], np.int32), "arch": arch, **DROPOUT}
    check(device, example("sinks"), inputs, length, grad=["sinks"], **keywords)
    dlse = generator(length).standard_normal(inputs[0].shape[:-1], np.float32)
    device.check_gradients(
        example("sinks"), *inputs, dlse=dlse, grad=["sinks"], tiny_len=length, **keywords
    )


@pytest.mark.parametrize(
    ("longest", "kv_heads", "dim"),
    [(150, 2, 16), (60, 1, 16), slow(30, 2, 16), slow(100, 1, 16), slow(90, 2, 128)],
)
def test_a_packed_batch_with_rows_after_it(device, longest, kv_heads, dim):
    inputs, tables = packed([5, longest, 0, 17, 16, 9], [9, 30, 4, longest, 0, 3], 2, kv_heads, dim)
    keywords = {name: table[:-1] for name, table in tables.items()}
    keywords |= {"max_q_len": longest, "max_kv_len": longest, "align": "end"}
    (out, lse), gradients = check(device, example("causal"), inputs, longest, **keywords)
    assert not any(x.any() for x in (out[-9:], gradients["dq"][-9:], gradients["dv"][-3:]))
    assert (lse[:, -9:] == -np.inf).all()


# ---- The choice of the route ----


def test_the_shapes_choose_it_for_many_short_sequences():
    causal = example("causal")
    assert are_tiny(causal, *qkv(64, 2, 20, 30, 16)) == [True, True]
    assert are_tiny(causal, *qkv(8, 2, 20, 30, 16)) == [False, False]
    assert are_tiny(causal, *qkv(64, 2, 20, 30, 16), splits=2) == [False, False]
    assert are_tiny(causal, *qkv(64, 2, 20, 30, 16), block_m=128) == [False, False]


def test_longer_sequences_with_a_bias_for_each_pair_are_left_to_the_general_kernels():
    inputs, bias = qkv(1, 1, 100, 100, 16), np.zeros((1, 1, 100, 100), np.float32)
    assert are_tiny(example("dense_bias"), *inputs, bias=bias, tiny_len=100) == [False, False]


def test_one_bundle_serves_longer_calls_too_and_makes_plans(device, driver, tmp_path):
    flags = "--head-dim", 16, "--dtype", "fp16", "--backward", "--tiny-len", 20
    driver("compile", support.example_path("causal"), *flags, "-o", "tiny.bundle")
    attend = attnc.load(tmp_path / "tiny.bundle")
    for length in (32, 33):
        inputs = qkv(1, 2, length, length, 16)
        usual = workspaces(example("causal"), *inputs)
        assert (workspaces(attend, *inputs)[0] < usual[0]) == (length == 32)
        device.check(attend, *inputs, plan=attnc.Plan())
        assert attend.tiles(*map(device.put, inputs)).partial == 2


def test_a_workspace_serves_a_smaller_batch(device):
    inputs = qkv(64, 2, 20, 20, 16)
    size = example("causal").workspace_size(*device.put_inputs(*inputs))
    workspace = device.put(np.empty(size, np.uint8))
    for batch in (64, 1):
        device.run(example("causal"), *(x[:batch] for x in inputs), workspace=workspace)


def test_a_length_that_is_not_tiny_is_refused():
    with pytest.raises(attnc.Error, match="a tiny sequence has at most 272 tokens"):
        example("full")(*qkv(1, 1, 4, 4, 16), tiny_len=273)


# ---- Learned parameters ----


def many_sequences(device):
    """So many that a block takes several."""
    return 21 if device.name == "sim" else 300


@pytest.mark.parametrize(("length", "kv_heads"), [(49, 2), slow(64, 2), slow(20, 1)])
def test_a_bias_that_the_batch_shares(device, length, kv_heads):
    inputs = qkv(many_sequences(device), 2, length, length, 32, kv_heads=kv_heads, dtype="bf16")
    keywords = {"t": bias_for(2, length, length), "grad": ["t"]}
    _, gradients = check(device, program(BIAS), inputs, length, **keywords)
    again = device.gradients(program(BIAS), *inputs, tiny_len=length, **keywords)
    assert all(np.array_equal(gradients[name], again[name]) for name in again)


TABLES = """
t: f32[heads, 9]
g: f32
ends: i32[batch]
def mask(b, h, q, kv): return kv < ends[b]
def score(s, b, h, q, kv): return tanh(s * g) * 3 + t[h, clamp(q - kv, -4, 4) + 4]
"""


@pytest.mark.parametrize("has_offsets", [False, slow(True)])
def test_a_table_and_a_scalar_under_a_mask_for_each_sequence(device, has_offsets):
    batch, random = 3 * many_sequences(device), generator("tables")
    keywords = {
        "t": random.standard_normal((2, 9), np.float32),
        "g": 0.7,
        "ends": random.integers(0, 25, batch, np.int32),
        "q_offset": random.integers(0, 9, batch, np.int32) if has_offsets else 3,
    }
    check(device, program(TABLES), qkv(batch, 2, 18, 24, 16), 24, grad=["t", "g"], **keywords)


def test_a_bias_for_each_sequence_is_learned_by_the_general_kernels(device):
    inputs = qkv(2, 2, 20, 20, 16, dtype="bf16")
    keywords = {**example_bindings("dense_bias", 2, 2, 20, 20), "tiny_len": 20, "grad": ["bias"]}
    assert are_tiny(example("dense_bias"), *inputs, **keywords) == [True, False]
    device.check(example("dense_bias"), *inputs, **keywords)


# ---- Hard data ----


@pytest.mark.parametrize("length", [40, slow(60), slow(120)])
@pytest.mark.parametrize("fill", [LOWEST, slow(-1e4), slow(1e9)])
def test_rows_whose_keys_all_carry_a_huge_fill(device, fill, length):
    t = np.where(np.arange(length) < 21, fill, 0).astype(np.float32)
    attend = program(
        "t: f32[kv_len]\ndef score(s, b, h, q, kv): return s + t[kv]\n"
        "def mask(b, h, q, kv): return kv <= q"
    )
    for kv_heads in (2, 1):
        inputs = qkv(1, 2, length, length, 16, kv_heads=kv_heads)
        assert_weights_sum_to_1(device, attend, *inputs, t=t, tiny_len=length)


@pytest.mark.parametrize("scale", [0, -0.2])
def test_padding_stays_hidden_under_any_scale(device, scale):
    device.check(example("full"), *qkv(1, 2, 9, 21, 16), scale=scale, tiny_len=21)


@pytest.mark.parametrize("length", [77, slow(197)])
def test_data_on_which_the_rounded_output_would_spoil_delta(device, length):
    for kind in ROUGH:
        inputs = rough_inputs(kind, 1, 2, length, length, 64, dtype="fp16")
        device.check_gradients(example("causal"), *inputs, tiny_len=length)


@pytest.mark.parametrize("keys", [77, slow(197)])
def test_a_part_takes_the_output_and_lse_of_the_whole(device, keys):
    attend, (q, k, v) = example("causal"), qkv(1, 2, 70, 2 * keys, 64)
    dout, keywords = support.gradient_for(q, v), {"q_offset": 2 * keys - 70}
    results = attend(*map(device.put, (q, k, v)), return_lse=True, **keywords)
    halves = [
        attend.backward(
            *map(device.put, (q, k[:, :, first : first + keys], v[:, :, first : first + keys])),
            *results,
            device.put(dout),
            kv_offset=first,
            tiny_len=keys,
            **keywords,
        )
        for first in (0, keys)
    ]
    truth = attend.reference_backward(q, k, v, dout, **keywords)
    np.testing.assert_allclose(sum(device.get(x.q) for x in halves), truth.q, atol=3e-3)
    np.testing.assert_allclose(device.get(halves[1].k), truth.k[:, :, keys:], atol=3e-3)


@pytest.mark.parametrize("length", [40, slow(50), slow(150)])
def test_keys_and_values_that_no_query_sees_may_be_nan(device, length):
    for kv_heads in (2, 1):
        q, k, v = qkv(2, 2, 40, length, 16, kv_heads=kv_heads)
        k[1, :, ~holes(length)] = v[1, :, ~holes(length)] = np.nan
        check(device, program(PADDED), (q, k, v), length, keep=holes(length))


def test_sequences_that_are_longer_than_their_bounds(device):
    inputs, tables = packed([5, 170, 0, 1], [9, 90, 4, 160], heads=2, kv_heads=1, dim=16)
    bounds = {"max_q_len": 150, "max_kv_len": 150, "tiny_len": 150}
    assert are_tiny(example("causal"), *inputs, **bounds, **tables) == [True, True]
    with_low_bounds(device, example("causal"), inputs, bounds, align="end", **tables)


@pytest.mark.filterwarnings("ignore::attnc.IndexWarning")
def test_impossible_starts_of_queries(device, monkeypatch):
    monkeypatch.setattr(_numpy.NUMPY, "checks_tables", False)
    attnc.take_faults()
    inputs, tables = packed([30, 40], [30, 40], dim=16)
    for starts, rows in STARTS.values():
        keywords = {**tables, "cu_seqlens_q": np.array(starts, np.int32), "tiny_len": 150}
        assert_fault(device.run(example("causal"), *inputs, **keywords), rows, "cu_seqlens_q must")
        dq = device.gradients(example("causal"), *inputs, **keywords)["dq"]
        assert np.isnan(dq[np.broadcast_to(rows, 70)]).all()
        attnc.take_faults()


@pytest.mark.filterwarnings("ignore::attnc.IndexWarning")
def test_a_bad_index(device):
    attnc.take_faults()
    keywords = {"t": np.ones(10, np.float32), "at": indices(10), "q_offset": 160, "tiny_len": 20}
    results = device.run(program(GATHER), *qkv(2, 2, 20, 20, 16), **keywords)
    assert_fault(results, np.arange(20) == 10, "an index is outside dimension 0 of 't'")
