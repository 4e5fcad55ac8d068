"""Orders of tokens for chunks, packed batches and pages, where sequences have their own grids."""

import numpy as np
import oracle
import pytest
from grids import DILATED, SCORES, declared, each_schedule, tokens_of, window
from support import generator, packed, paged, program, qkv, ragged, slow

import attnc

TEXT, FRAME = 5, 7 * 13
MASK = window((5, 7, 13), (2, 4, 6), TEXT, True)
VIDEO = declared((5, 7, 13), (2, 8, 8), start=TEXT) + MASK
RESIDUES = declared((1000, 3), (128, 1)) + DILATED.replace("% 8", "% 3")
# Whole frames, part of one, less than the text, nothing, less than a brick, and text after all.
LENGTHS = [TEXT + 3 * FRAME, TEXT + 2 * FRAME + 40, 3, 0, TEXT + FRAME + 60, TEXT + 5 * FRAME + 9]
FRAMES = [3, 2, 0, 0, 0, 5]


def batch_of(lengths=LENGTHS, keys=None, **sizes):
    inputs, tables = packed(
        lengths, keys or lengths, **{"heads": 2, "kv_heads": 1, "dim": 16} | sizes
    )
    return inputs, tables | {"max_q_len": max(lengths), "max_kv_len": max(keys or lengths)}


def tiles_of(device, attend, inputs, keywords, sequence=0):
    used = {name: value for name, value in keywords.items() if not name.startswith("dropout")}
    return attend.tiles(*map(device.put, inputs), of=(sequence, 0), **device.place(used))


def frames_of(device, attend, inputs, keywords, count):
    grids = (tiles_of(device, attend, inputs, keywords, b).grid for b in range(count))
    return [grid[0] if grid else 0 for grid in grids]


def assert_exact_classes(tiles, mask, queries, keys, first=0):
    rows, columns = (
        (tokens_of(tiles, queries, first), tokens_of(tiles, keys))
        if tiles.grid
        else (np.arange(queries), np.arange(keys))
    )
    pairs = oracle.visible(mask, first + queries, keys)[first:][rows][:, columns]
    expected = oracle.classes(
        pairs & (columns >= 0) & (rows >= 0)[:, None], (tiles.block_m, tiles.block_n)
    )
    np.testing.assert_array_equal(np.frombuffer(tiles.classes, np.uint8), expected.ravel())


@each_schedule
def test_each_packed_sequence_has_its_own_frames(device, arch):
    attend, (inputs, keywords) = program(VIDEO), batch_of(heads=1)
    keywords["arch"] = arch
    assert frames_of(device, attend, inputs, keywords, len(LENGTHS)) == FRAMES
    for b in (1, 4):
        tiles = tiles_of(device, attend, inputs, keywords, b)
        assert_exact_classes(tiles, MASK, LENGTHS[b], LENGTHS[b])
    # Rows after the last sequence get zeros.
    device.check(attend, *(np.concatenate([x, x[:150]]) for x in inputs), **keywords)


@pytest.mark.parametrize("arch", [90, slow(80)])
def test_a_neighbours_nan_changes_no_bit(device, arch):
    """The slow path would mend a leak, but with other rounding."""
    attend, (inputs, keywords) = (
        program(VIDEO),
        batch_of([TEXT + 3 * FRAME, 140, TEXT + 3 * FRAME + 7], heads=1),
    )
    keywords["arch"], edges = arch, keywords["cu_seqlens_q"]
    assert frames_of(device, attend, inputs, keywords, 3) == [3, 0, 3]

    def results():
        found = [device.run(attend, *inputs, **keywords)[0]]
        found += [device.gradients(attend, *inputs, **keywords)[name] for name in ("dk", "dv")]
        return [np.delete(x, np.s_[edges[1] : edges[2]], 0) for x in found]

    clean = results()
    for x in inputs:
        x[edges[1] : edges[2]] = np.nan
    for ours, theirs in zip(results(), clean, strict=True):
        assert np.isfinite(ours).all()
        np.testing.assert_array_equal(ours, theirs)


def test_packed_chunks_with_scores_sinks_and_dropout(device):
    keys, queries = [TEXT + 4 * FRAME, 150, TEXT + 3 * FRAME + 30], [2 * FRAME, 190, 2 * FRAME + 50]
    (inputs, keywords), random = batch_of(queries, keys), generator("scores")
    shapes = {"bias": (2, 13, 25), "of_key": (max(keys),), "sinks": (2,)}
    keywords |= {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    keywords |= {"align": "end", "dropout": 0.25, "dropout_seed": 3}
    source = VIDEO + SCORES.replace("dense: f32[q_len, kv_len]", "").replace(" + dense[q, kv]", "")
    attend = program(source.replace("f32[kv_len]", "f32[N]"))
    assert frames_of(device, attend, inputs, keywords, 3) == [4, 0, 3]
    device.check_forward(attend, *inputs, **keywords)
    device.check_gradients(attend, *inputs, grad=tuple(shapes), **keywords)


def test_packed_dilation(device):
    attend, (inputs, keywords) = program(RESIDUES), batch_of([400, 200, 385], heads=1)
    assert frames_of(device, attend, inputs, keywords, 3) == [133, 0, 128]
    device.check(attend, *inputs, **keywords)


@pytest.mark.filterwarnings("ignore:.*cu_seqlens")
def test_a_packed_order_survives_wrong_lengths(device, monkeypatch):
    monkeypatch.setattr(attnc._numpy.NUMPY, "checks_tables", False)
    attend, (inputs, keywords) = (
        program(VIDEO),
        batch_of([TEXT + 2 * FRAME, TEXT + 2 * FRAME + 9], heads=1),
    )
    too_low = keywords | {"max_q_len": TEXT + 2 * FRAME}
    assert frames_of(device, attend, inputs, too_low, 2) == [2, 0]
    device.check(attend, *inputs, **too_low)
    for wrong in ([0, 300, 200], [9, 200, 9999]):
        table = np.array(wrong, np.int32)
        out, _ = device.run(attend, *inputs, **keywords | {"cu_seqlens_q": table})
        assert np.isnan(out[:9]).all()
        assert np.isnan(out[200:]).all()


def test_a_batch_of_short_sequences_takes_the_other_kernels(device):
    """Only the other kernels' plan would serve a program without the order."""
    inputs, keywords = batch_of([100, 150, 90, 20] * 2)
    # A plan is filled again for other tensors of lengths.
    plan, attend, keywords = attnc.Plan(), program(VIDEO), device.place(keywords)
    for each in (attend, program(MASK + "token_grid = ()")):
        device.run(each, *inputs, plan=plan, **keywords)
    assert plan.fills == 1


@pytest.mark.parametrize(("arch", "page_size"), [slow(90, 1), (90, 16), (80, 64)])
def test_chunks_over_pages(device, arch, page_size):
    queries = [2 * FRAME, TEXT + 3 * FRAME, 1, FRAME + 70]
    keys = [TEXT + 4 * FRAME, TEXT + 3 * FRAME, 200, TEXT + 3 * FRAME + 30]
    inputs, keywords = ragged(queries, keys, page_size, heads=2, kv_heads=1, dim=16)
    attend, keywords["arch"], keywords["max_q_len"] = program(VIDEO), arch, max(queries)
    assert frames_of(device, attend, inputs, keywords, 4) == [4, 3, 0, 3]
    assert_exact_classes(
        tiles_of(device, attend, inputs, keywords, 3),
        MASK,
        queries[3],
        keys[3],
        keys[3] - queries[3],
    )
    device.check_forward(attend, *inputs, **keywords)


def test_three_frames_over_pages_take_a_derived_order(device):
    frame, source = 30 * 52, window((24, 30, 52), (7, 13, 17))
    q, cache = np.zeros((1, 2, 3 * frame, 8), np.float16), np.zeros((1, 64, 1, 8), np.float16)
    keywords = {"page_table": np.zeros((1, 98), np.int32), "align": "end"}
    keywords["kv_lens"] = np.array([4 * frame], np.int32)
    assert tiles_of(device, program(source), [q, cache, cache], keywords).grid == (4, 30, 52)


def test_whole_bricks_come_from_pages_in_runs(device):
    """Rows of 24 cross some pages of 16 within a brick of 16, but none of 48."""
    source = declared((4, 4, 24), (2, 4, 16)) + "def mask(b, h, q, kv): return kv // 96 <= q // 96"
    q, k, v = qkv(1, 6, 192, 384, 16, kv_heads=1)
    for page_size in (16, 48):
        caches, keywords = paged(k, v, [384], page_size)
        keywords["align"] = "end"
        assert tiles_of(device, program(source), [q, *caches], keywords).grid == (4, 4, 24)
        device.check_forward(program(source), q, *caches, **keywords)


@pytest.mark.parametrize(
    ("queries", "options"),
    [(1, {}), (2 * FRAME, {"split_size": 128}), (2 * FRAME, {"splits": 2})],
    ids=str,
)
def test_decodes_and_splits_keep_the_callers_order(device, queries, options):
    inputs, keywords = ragged([queries] * 3, [TEXT + 3 * FRAME] * 3, heads=2, kv_heads=1, dim=16)
    assert tiles_of(device, program(VIDEO), inputs, keywords | options).grid == ()
    assert bool(tiles_of(device, program(VIDEO), inputs, keywords).grid) == (queries > 1)


@pytest.mark.parametrize(
    ("arch", "queries", "keys", "options"),
    [
        (90, 2 * FRAME, TEXT + 5 * FRAME, {"align": "end"}),
        (80, 2 * FRAME, TEXT + 3 * FRAME, {"align": "end"}),
        (
            90,
            2 * FRAME,
            2 + 3 * FRAME,
            {"q_offset": TEXT + FRAME, "kv_offset": 3, "kv_whole_len": 999},
        ),
    ],
    ids=["at the end", "on mma.sync", "offsets"],
)
def test_chunks_of_whole_frames(device, arch, queries, keys, options):
    attend = program(VIDEO + "def score(s, b, h, q, kv): return s + (kv - q + q_len) / kv_len")
    inputs, keywords = qkv(1, 1, queries, keys, 16), {**options, "arch": arch}
    assert tiles_of(device, attend, inputs, keywords).grid
    device.check(attend, *inputs, **keywords)


@pytest.mark.filterwarnings("ignore::attnc.SimulatorWarning")
@pytest.mark.parametrize(
    ("grid", "mask"),
    [
        (
            declared((9000, 32), (8, 16), start=40),
            "kv < 40 or abs((q - 40) // 32 - (kv - 40) // 32) < 300 + h and (kv - 40) % 32 < 20",
        ),
        (declared((90_000, 2), (128, 1), start=40), "(q - kv) % 2 == 0 and 0 <= q - kv < 9000 + h"),
    ],
    ids=["image", "dilation"],
)
def test_a_long_plan_has_the_classes_of_a_short_one(device, grid, mask):
    """Many heads give the plan so many rows that they hold runs, found for many bricks at once."""
    attend = program(f"{grid}def mask(b, h, q, kv): return {mask}")
    keywords = {"block_m": 64, "block_n": 16, "q_offset": 40 + 65_536}
    found = []
    for heads in (1, 65):
        q, k = (
            np.zeros((1, heads, 256, 8), np.float16),
            np.zeros((1, 1, 40 + 132_032, 8), np.float16),
        )
        found.append(tiles_of(device, attend, [q, k, k], keywords))
    assert found[0].grid
    assert found[0].classes == found[1].classes


@each_schedule
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("name", ["video", "dilation"])
def test_derived_orders_of_longer_batches(gpu, name, dim, arch):
    source, frame = {
        "video": (window((9, 15, 23), (5, 7, 7), before=77), 15 * 23),
        "dilation": (DILATED, 8),
    }[name]
    lengths = [77 + 9 * 345, 50, 77 + 8 * 345 + 100, 1300]
    inputs, keywords = batch_of(lengths, heads=4, kv_heads=2, dim=dim)
    attend, keywords["arch"] = program(source), arch
    assert np.prod(tiles_of(gpu, attend, inputs, keywords).grid[1:]) == frame
    gpu.check(attend, *inputs, **keywords)
    inputs, keywords = ragged([77 + 9 * 345, 8 * 345], [77 + 9 * 345] * 2, dim=dim)
    keywords |= {"arch": arch, "max_q_len": 77 + 9 * 345}
    assert tiles_of(gpu, attend, inputs, keywords).grid
    gpu.check_forward(attend, *inputs, **keywords)
