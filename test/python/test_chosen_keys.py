"""Block lists in which each query chooses its own keys."""

import numpy as np
import pytest
import support
from support import example, generator, packed, program, qkv, ragged

import attnc

ARCHS = [{}, {"arch": 80}]


def choose(*shape, blocks):
    """Unsorted, with repeats, -1 and entries past the keys."""
    return generator(shape, blocks).integers(-2, blocks + 2, shape).astype(np.int32)


def partial_lists(size, keys, *shape):
    return attnc.BlockLists((1, size), partial_indices=choose(*shape, blocks=-(-keys // size)))


@pytest.mark.parametrize("more", ARCHS, ids=str)
@pytest.mark.parametrize(("size", "count"), [(1, 90), (3, 20), (16, 6), (64, 2), (128, 2)])
@pytest.mark.parametrize("list_heads", [1, 2, 12])
def test_sizes_of_blocks_and_lists_for_any_heads(device, size, count, list_heads, more):
    lists = partial_lists(size, 333, 2, list_heads, 21, count)
    inputs = qkv(2, 12, 21, 333, 64, kv_heads=2)
    device.check_forward(example("causal"), *inputs, block_lists=lists, align="end", **more)


@pytest.mark.parametrize("heads", [1, 16, 64, 80])
@pytest.mark.parametrize("list_heads", ["one", "each"])
def test_groups_of_any_size(device, heads, list_heads):
    lists = partial_lists(1, 200, 1, 1 if list_heads == "one" else heads, 70 // heads + 2, 40)
    inputs = qkv(1, heads, 70 // heads + 2, 200, 32, kv_heads=1)
    device.check_forward(example("full"), *inputs, block_lists=lists)


@pytest.mark.parametrize("more", ARCHS, ids=str)
@pytest.mark.parametrize("size", [1, 64])
@pytest.mark.parametrize("name", support.EXAMPLES)
def test_every_example_with_both_kinds_of_list(device, name, size, more):
    count = 30 if size == 1 else 2
    partial, full = choose(2, 1, 1, 150, count, blocks=-(-150 // size))
    counts = choose(2, 1, 1, 150, blocks=count - 1).clip(None, count)
    lists = attnc.BlockLists((1, size), counts[0], partial, counts[1] // 2, full)
    keywords = support.example_bindings(name, 1, 4, 150, 150) | more
    inputs = qkv(1, 4, 150, 150, 32, kv_heads=1)
    device.check_forward(example(name), *inputs, block_lists=lists, **keywords)


@pytest.mark.parametrize(
    "more",
    [
        {"dropout": 0.3, "dropout_seed": 1},
        {"block_m": 128, "block_n": 48},
        {"block_m": 48, "block_n": 16},
        {"q_offset": 100, "kv_offset": 30},
        {"decode": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("size", [2, 64])
def test_options(device, size, more):
    attend = program("def mask(b, h, q, kv): return (q + kv + h) % 3 > 0")
    lists = partial_lists(size, 300, 1, 2, 70, 4)
    device.check_forward(attend, *qkv(1, 8, 70, 300, 64, kv_heads=2), block_lists=lists, **more)


@pytest.mark.parametrize("more", ARCHS, ids=str)
@pytest.mark.parametrize(("dim", "heads"), [(576, 64), (576, 128), (512, 16)])
def test_a_latent_cache(device, dim, heads, more):
    q, k, _ = qkv(1, heads, 3, 400, dim, kv_heads=1)
    lists = partial_lists(1, 400, 1, 1, 3, 200)
    device.check_forward(
        example("causal"), q, k, k[..., :512], block_lists=lists, align="end", **more
    )


@pytest.mark.parametrize("more", ARCHS, ids=str)
@pytest.mark.parametrize(("size", "page_size"), [(1, 16), (8, 1), (64, 16), (64, 128)])
@pytest.mark.parametrize("dim", [64, 576])
def test_pages_and_packed_lists(device, size, page_size, dim, more):
    (q, k, v), options = ragged([1, 0, 5, 1], [900, 9, 300, 0], page_size, 16, 1, dim)
    lists = partial_lists(size, 900, 7, 1, 500 // size)
    inputs = q, k, k[..., :512] if dim > 512 else v
    device.check_forward(
        example("sinks"), *inputs, block_lists=lists, sinks=np.ones(16), **options, **more
    )


@pytest.mark.parametrize("shape", [(2, 20, 5), (3, 2, 20, 5), (1, 4, 20, 5)])
def test_a_packed_batch_in_both_passes(device, shape):
    (q, k, v), tables = packed([20, 0, 9], [70, 5, 130])
    q = np.concatenate([q, q[:3]])  # rows after the last sequence
    lists = partial_lists(8, 130, *((32, *shape[::2]) if len(shape) == 3 else shape))
    device.check(example("full"), q, k, v, block_lists=lists, **tables)


@pytest.mark.parametrize("size", [(1, 4), 64])
def test_gradients_with_lists_for_each_key_head(device, size):
    rows, keys = (70, 4) if size != 64 else (2, 64)
    lists = attnc.BlockLists(size, partial_indices=choose(1, 2, rows, 3, blocks=200 // keys))
    device.check(example("causal"), *qkv(1, 6, 70, 200, 64, kv_heads=2), block_lists=lists)


def test_the_order_of_a_list_changes_no_bit(device):
    inputs, chosen = qkv(1, 8, 20, 500, 64, kv_heads=1), choose(1, 1, 20, 100, blocks=500)
    first, second = (
        device.run(example("full"), *inputs, block_lists=attnc.BlockLists((1, 1), full_indices=x))
        for x in (chosen, np.concatenate([chosen[..., ::-1], chosen[..., :7]], -1))
    )
    np.testing.assert_array_equal(first[0], second[0])


@pytest.mark.parametrize("size", [1, 64])
def test_with_split_size_a_query_alone_gets_the_same_bits(device, size):
    (q, k, v), chosen = (
        qkv(1, 8, 20, 900, 64, kv_heads=1),
        choose(1, 1, 20, 300 // size, blocks=900 // size),
    )

    def run(rows):
        lists = attnc.BlockLists((1, size), full_indices=chosen[:, :, rows])
        return device.run(example("full"), q[:, :, rows], k, v, block_lists=lists, split_size=256)[
            0
        ]

    np.testing.assert_array_equal(run(slice(None))[:, :, 5:6], run(slice(5, 6)))


def test_keys_in_several_windows_of_the_bitmap(device):
    q, k, v = qkv(1, 2, 3, 300_000, 8, kv_heads=1)
    lists = partial_lists(1, 300_000, 1, 2, 3, 40)
    device.check_forward(example("full"), q, k, v, block_lists=lists)


@pytest.mark.parametrize("heads", [4, 64])
@pytest.mark.parametrize("size", [2, 64])
def test_a_nan_that_only_other_rows_see_stays_there(device, size, heads):
    q, k, v = qkv(1, heads, 9, 200, 64, kv_heads=1)
    chosen = np.ones((1, 1, 9, 1), np.int32)
    chosen[0, 0, 4] = 2
    attend = program(f"def mask(b, h, q, kv): return kv != {size + 1}")
    lists = attnc.BlockLists((1, size), partial_indices=chosen)
    clean, _ = device.check_forward(attend, q, k, v, block_lists=lists)
    v[0, 0, [size + 1, 2 * size], 5] = np.nan
    clean[0, :, 4, 5] = np.nan
    np.testing.assert_allclose(device.run(attend, q, k, v, block_lists=lists)[0], clean, atol=2e-3)


@pytest.mark.filterwarnings("ignore::attnc.IndexWarning")
@pytest.mark.parametrize(
    "function", ["mask(b, h, q, kv): return t[kv] > 0", "score(s, b, h, q, kv): return s + t[kv]"]
)
def test_only_a_listed_key_can_be_outside_a_tensor(device, function):
    attend, inputs = (
        program(f"t: f32[n]\nu: i32[kv_len]\ndef {function.replace('[kv]', '[u[kv]]')}"),
        qkv(1, 4, 9, 200, 64, kv_heads=1),
    )
    chosen = choose(1, 1, 9, 20, blocks=90)
    chosen[0, 0, 6, 3] = 150
    lists = attnc.BlockLists((1, 1), partial_indices=chosen)
    out, _ = device.run(attend, *inputs, block_lists=lists, t=np.ones(100, "f4"), u=np.arange(200))
    np.testing.assert_array_equal(np.isnan(out).any((0, 3)), np.tile(np.arange(9) == 6, (4, 1)))


@pytest.mark.filterwarnings("ignore::attnc.IndexWarning")
def test_a_count_past_its_list_is_a_fault_of_that_head_alone(device):
    counts = np.full((1, 4, 9), 3, np.int32)
    counts[0, 2, 6] = 6
    lists = attnc.BlockLists((1, 1), counts, choose(1, 4, 9, 5, blocks=90))
    out, _ = device.run(example("full"), *qkv(1, 4, 9, 200, 64, kv_heads=1), block_lists=lists)
    np.testing.assert_array_equal(np.isnan(out).any(-1), counts > 5)


def test_memory_follows_the_lists():
    torch = pytest.importorskip("torch")
    length = 1 << 20
    q, k = (
        torch.empty(1, heads, length, 128, dtype=torch.float16, device="meta") for heads in (64, 1)
    )
    chosen = torch.empty(1, 1, length, 64, dtype=torch.int32, device="meta")
    lists = attnc.BlockLists((1, 1), partial_indices=chosen)
    assert example("causal").workspace_size(q, k, k, block_lists=lists) < 1.1 * chosen.nbytes


def test_lists_for_the_wrong_number_of_heads_are_refused():
    with pytest.raises(attnc.Error, match="heads, key heads or 1"):
        example("full")(
            *qkv(1, 12, 5, 9, 8, kv_heads=2), block_lists=partial_lists(1, 9, 1, 3, 5, 2)
        )


@pytest.mark.parametrize("more", [{}, {"arch": 86}], ids=str)
@pytest.mark.parametrize("size", [16, 32, 64, 128])
@pytest.mark.parametrize(("heads", "list_heads"), [(2, 1), (6, 2), (32, 32), (160, 2)])
def test_gradients_by_the_rows_that_chose_a_block(device, size, heads, list_heads, more):
    queries = 330 // heads
    lists = partial_lists(size, 300, 2, list_heads, queries, 3)
    inputs = qkv(2, heads, queries, 300, 32, kv_heads=2, v_dim=24)
    device.check_gradients(example("causal"), *inputs, block_lists=lists, align="end", **more)


@pytest.mark.parametrize("name", support.EXAMPLES)
def test_gradients_of_every_example(device, name):
    partial, full = choose(2, 1, 4, 150, 1, blocks=3)
    lists = attnc.BlockLists((1, 64), partial_indices=partial, full_indices=full)
    keywords = support.example_bindings(name, 1, 4, 150, 150) | {"block_lists": lists}
    learned = ["sinks"] if name == "sinks" else []
    inputs = qkv(1, 4, 150, 150, 32, kv_heads=1)
    device.check_gradients(example(name), *inputs, grad=learned, **keywords)


def test_gradients_over_several_rounds_of_lists(device):
    lists = partial_lists(64, 1500, 1, 1, 300, 1)
    device.check_gradients(
        example("full"), *qkv(1, 64, 300, 1500, 8, kv_heads=1), block_lists=lists
    )


def test_gradients_of_packed_lists_at_the_widest_head(device):
    inputs, tables = packed([70, 0, 9], [200, 5, 130], dim=128)
    lists = partial_lists(64, 200, 79, 2, 2)
    device.check_gradients(example("causal"), *inputs, block_lists=lists, align="end", **tables)


@pytest.mark.parametrize("shift", [0, 1e9])
def test_gradients_that_need_the_exact_delta(device, shift):
    q, k, v = qkv(1, 6, 100, 500, 64, kv_heads=1)
    attend = program(f"def score(s, b, h, q, kv): return s - {shift} if h == 4 else s")
    lists = partial_lists(64, 500, 1, 6, 100, 8)
    device.check_gradients(attend, q, k + 6, v + 6, block_lists=lists)


def test_a_hidden_nan_reaches_no_gradient(device):
    q, k, v = qkv(1, 6, 50, 200, 64, kv_heads=1)
    attend, lists = (
        program("def mask(b, h, q, kv): return kv != 70"),
        partial_lists(64, 200, 1, 6, 50, 1),
    )
    clean = device.check_gradients(attend, q, k, v, block_lists=lists)
    k[0, 0, 70, 9] = np.nan
    for name, gradient in device.gradients(attend, q, k, v, block_lists=lists).items():
        np.testing.assert_allclose(gradient, clean[name], atol=1e-2)


def test_the_report_marks_the_tiles_that_a_list_touches(device):
    chosen = np.full((1, 1, 100, 2), -1, np.int32)
    chosen[0, 0, 3], chosen[0, 0, 99] = (130, 1000), (0, 199)
    lists = attnc.BlockLists((1, 1), full_indices=chosen)
    size, classes = device.classes(example("full"), 100, 200, block_lists=lists)
    assert size == (64, 64)
    assert classes.tolist() == [[0, 0, 3, 0], [3, 0, 0, 3]]
