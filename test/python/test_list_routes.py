"""The routes that the forward pass takes where few heads share each query's lists.

The host chooses by the work for each multiprocessor. So on a GPU the shapes are larger,
and the results are compared with those of the usual route, which `splits=1` keeps.
"""

import numpy as np
import pytest
import support
from support import example, generator, packed, program, qkv, ragged
from test_float8 import to_e5m2, with_token_scales

import attnc

ROUTES = ["blocks", "dense"]


def sizes_for(device, route):
    """Queries, keys and key heads at which four heads with two blocks of 64 take the route."""
    if route == "dense":
        return 256, 330, 1 if device.name == "sim" else 33
    return (384, 3000, 1) if device.name == "sim" else (1536, 4500, 8)


def choose(*shape, blocks):
    """Unsorted, with repeats, -1, entries past the keys, and a block that most lists have."""
    random = generator(shape, blocks)
    chosen = random.integers(-1, blocks + 1, shape).astype(np.int32)
    return np.where(random.random(shape) < 0.2, 1, chosen)


def partial_lists(size, keys, *shape):
    return attnc.BlockLists((1, size), partial_indices=choose(*shape, blocks=-(-keys // size)))


def problem(device, route, dim=16, **more):
    """(Q, K, V), and lists for each key head."""
    queries, keys, heads = sizes_for(device, route)
    inputs = qkv(1, 4 * heads, queries, keys, dim, kv_heads=heads, **more)
    return inputs, partial_lists(64, keys, 1, heads, queries, 2)


def run(device, route, attend, inputs, **keywords):
    """Also checks the route: beside a plan, only partial results are written to a workspace."""
    described = device.place({**keywords, "dtype": support.dtype_of(inputs[0])})
    size = attend.workspace_size(*device.put_inputs(*inputs), **described)
    workspace = device.put(np.full(size, 0x7F, np.uint8))
    results = device.run(attend, *inputs, workspace=workspace, plan=attnc.Plan(), **keywords)
    assert ((workspace != 0x7F).sum() > results[0].size) == (route == "blocks")
    return results


def check(device, route, attend, inputs, **keywords):
    results = run(device, route, attend, inputs, **keywords)
    usual = device.run(attend, *inputs, splits=1, **keywords)
    assert not all(map(np.array_equal, results, usual))
    dtype = support.dtype_of(inputs[0])
    if device.name == "sim":
        references = support.truth_and_plain(
            inputs[0], lambda plain: attend.reference(*inputs, plain=plain, dtype=dtype, **keywords)
        )
        support.assert_accurate(results, *references)
    else:
        step = 2.0 ** (-10 if dtype == "fp16" else -7)
        np.testing.assert_allclose(results[0], usual[0], rtol=2 * step, atol=2 * step)
        np.testing.assert_allclose(results[1], usual[1], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", ["alibi", "documents", "dense_bias"])
def test_examples_with_both_kinds_of_list(device, name, route):
    (q, k, v), _ = problem(device, route)
    queries, keys, heads = sizes_for(device, route)
    partial, full = choose(2, 1, heads, queries, 1, blocks=-(-keys // 64))
    counts = choose(1, heads, queries, blocks=1).clip(0, 1)
    lists = attnc.BlockLists((1, 64), None, partial, counts, full)
    keywords = support.example_bindings(name, 1, 4 * heads, queries, keys)
    if name != "dense_bias":
        keywords["q_offset"] = keys - queries
    check(device, route, example(name), (q, k, v), block_lists=lists, **keywords)


@pytest.mark.parametrize(
    ("route", "size", "count"),
    [
        *[("blocks", 16, 4), ("blocks", 48, 2), ("blocks", 128, 2), ("blocks", 384, 1)],
        *[
            ("dense", 1, 40),
            ("dense", 3, 20),
            ("dense", 4, 20),
            ("dense", 16, 6),
            ("dense", 256, 2),
        ],
    ],
)
def test_sizes_of_blocks_and_lists_for_each_head(device, route, size, count):
    queries, keys, heads = sizes_for(device, route)
    inputs = qkv(1, 6 * heads, queries - 3, keys, 24, kv_heads=2 * heads, v_dim=40, dtype="bf16")
    lists = partial_lists(size, keys, 1, 6 * heads, queries - 3, count)
    check(device, route, example("causal"), inputs, block_lists=lists, align="end")


@pytest.mark.parametrize(
    ("route", "more"),
    [
        ("blocks", {"arch": 80}),
        ("blocks", {"decode": True}),
        ("dense", {"decode": True}),
        ("dense", {"dropout": 0.3, "dropout_seed": 1}),
    ],
    ids=str,
)
def test_options(device, route, more):
    inputs, lists = problem(device, route)
    attend = program("def mask(b, h, q, kv): return (q + kv + h) % 3 > 0")
    check(device, route, attend, inputs, block_lists=lists, **more)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("is_paged", [False, True])
def test_ragged_batches(device, route, is_paged):
    queries, keys, heads = sizes_for(device, route)
    lengths = [queries, 0, 3, queries - 30, 5], [keys, 9, 70, keys - 99, 0]
    make = ragged if is_paged else packed
    (q, k, v), options = make(*lengths, heads=4 * heads, kv_heads=heads, dim=16)
    q = np.concatenate([q, q[:3]])  # rows after the last sequence
    options |= {"block_lists": partial_lists(64, keys, len(q), heads, 2), "align": "end"}
    options |= {"max_q_len": queries, "max_kv_len": keys, "sinks": np.ones(4 * heads)}
    check(device, route, example("sinks"), (q, k, v), **options)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("scales", ["heads", "tokens"])
def test_keys_and_values_in_8_bits(device, route, scales):
    (q, k, v), lists = problem(device, route)
    if scales == "tokens":
        (k, v), options = with_token_scales("e5m2", k, v)
    else:
        k, v, options = to_e5m2(30 * k), to_e5m2(v), {"k_scale": 1 / 30, "v_scale": 2.0}
    options |= {"kv_dtype": "e5m2", "block_lists": lists}
    check(device, route, example("full"), (q, k, v), **options)


@pytest.mark.parametrize("more", [{}, {"arch": 80}], ids=str)
def test_lists_that_overlap_keep_the_usual_route(device, more):
    inputs, lists = problem(device, "blocks")
    alike = attnc.BlockLists(
        (1, 64), partial_indices=lists.partial_indices[:, :, ::32].repeat(32, 2)
    )
    np.testing.assert_array_equal(
        run(device, "usual", example("full"), inputs, block_lists=alike, **more)[0],
        device.run(example("full"), *inputs, block_lists=alike, splits=1, **more)[0],
    )


def test_several_rounds(device):
    """Chunks have the mean length, and a round has at most 32 of them."""
    queries = 900 if device.name == "sim" else 30_000
    inputs, options = packed([1] * 19 + [queries], [9] * 19 + [3000], 4, 1, 8)
    lists = attnc.BlockLists((1, 64), full_indices=choose(queries + 19, 1, 1, blocks=47))
    options |= {"max_q_len": queries, "max_kv_len": 3000}
    check(device, "blocks", example("full"), inputs, block_lists=lists, **options)


@pytest.mark.parametrize("route", ROUTES)
def test_the_order_of_a_list_changes_no_bit(device, route):
    inputs, lists = problem(device, route)
    turned = attnc.BlockLists((1, 64), partial_indices=lists.partial_indices[..., ::-1].copy())
    first, second = (
        run(device, route, example("full"), inputs, block_lists=x) for x in (lists, turned)
    )
    np.testing.assert_array_equal(first[0], second[0])


@pytest.mark.parametrize("route", ROUTES)
def test_only_rows_that_see_a_nan_or_an_infinity_get_it(device, route):
    (q, k, v), _ = problem(device, route)
    lists = partial_lists(64, k.shape[2], *q.shape[:3], 2)
    attend = program("def mask(b, h, q, kv): return kv != 70")
    expected, _ = run(device, route, attend, (q, k, v), block_lists=lists)
    v[0, :, 70, 5], v[0, :, 130, 6], v[0, :, 200, 7] = np.nan, np.nan, np.inf
    expected[..., 6][(lists.partial_indices == 2).any(-1)] = np.nan
    expected[..., 7][(lists.partial_indices == 3).any(-1)] = np.inf
    out, _ = run(device, route, attend, (q, k, v), block_lists=lists)
    is_finite = np.isfinite(expected).all(-1)
    np.testing.assert_allclose(out[is_finite], expected[is_finite], atol=2e-3)
    assert not np.isfinite(out[~np.isfinite(expected)]).any()


@pytest.mark.parametrize("factor", [2.0**-100, 2.0**100])
def test_partial_results_keep_the_range_of_bf16(device, factor):
    (q, k, v), lists = problem(device, "blocks", dtype="bf16")
    plain, scaled = (
        run(device, "blocks", example("full"), (q, k, x), block_lists=lists)[0]
        for x in (v, v * np.float32(factor))
    )
    np.testing.assert_array_equal(scaled, plain * np.float32(factor))


@pytest.mark.filterwarnings("ignore::attnc.IndexWarning")
@pytest.mark.parametrize("route", ROUTES)
def test_faults_stay_in_their_rows(device, route):
    inputs, lists = problem(device, route)
    last = inputs[1].shape[2] // 64 - 1
    chosen = lists.partial_indices.clip(None, last - 1)
    counts = np.full(chosen.shape[:3], 2, np.int32)
    chosen[0, 0, 77, 1], counts[0, 0, 101] = last, 3
    attend = program("t: f32[n]\nu: i32[kv_len]\ndef mask(b, h, q, kv): return t[u[kv]] > 0")
    tables = {"t": np.ones(64 * last, "f4"), "u": np.arange(inputs[1].shape[2])}
    lists = attnc.BlockLists((1, 64), counts, chosen)
    out, _ = run(device, route, attend, inputs, block_lists=lists, **tables)
    assert np.argwhere(np.isnan(out[0]).any(-1)).tolist() == [
        [head, row] for head in range(4) for row in (77, 101)
    ]


@pytest.mark.parametrize("size", [1, 64])
def test_sizes_serve_smaller_calls_on_any_route(size):
    def sizes(queries, keys):
        def empty(*shape, dtype=np.float16):
            return np.broadcast_to(np.zeros((), dtype), shape)

        chosen = np.empty((1, 2, queries, 8), np.int32)
        lists = attnc.BlockLists((1, size), partial_indices=chosen)
        inputs = empty(1, 8, queries, 64), *[empty(1, 2, keys, 64)] * 2
        attend = example("causal")
        return [f(*inputs, block_lists=lists) for f in (attend.workspace_size, attend.plan_size)]

    lengths = [1, 100, 333, 1000, 5000, 40_000, 1 << 20]
    table = np.array([[sizes(queries, keys) for keys in lengths] for queries in lengths])
    assert (np.diff(table, axis=0) >= 0).all()
    assert (np.diff(table, axis=1) >= 0).all()
