"""Plans whose rows are runs of tiles, as in calls with over 256 rows of over 8,192 tiles each.

Tiles of 16 make rows that long, and empty sequences add rows for free. Without those, the same
call has two bits for each tile, and must give the same bits.
"""

import numpy as np
import oracle
import pytest
import support
from support import example, packed, paged, program, qkv

import attnc

pytestmark = pytest.mark.filterwarnings("ignore::attnc.SimulatorWarning")

LONG, SHORT, MIDDLE = 140_000, 150, 65_500
TILES = {"block_m": 64, "block_n": 16}
ARCHS = {"wgmma": {}, "mma.sync": {"arch": 86}}
EMPTY_SEQUENCES = 260

POSITIONS = np.arange(LONG)
WINDOW = "window: i32 = 300\ndef mask(b, h, q, kv): return 0 <= q - kv < window\n"
GLOBAL = "far: bool[N]\ndef mask(b, h, q, kv): return abs(q - kv) < 99 or far[q] or far[kv]\n"
DOCUMENTS = "ids: i32[N]\ndef mask(b, h, q, kv): return ids[q] == ids[kv]\n"
MASKS = {
    "window on the device": (WINDOW, {"window": np.array(170, np.int32)}),
    "sinks, from the last tile": (
        "def mask(b, h, q, kv): return kv <= q and (q - kv < 200 or kv < 4 or q > 139_990)\n"
        "def score(s, b, h, q, kv): return s + (kv - q) % 5",
        {},
    ),
    "global tokens": (GLOBAL, {"far": np.isin(POSITIONS, [3, 16_384, 99_999, LONG - 1])}),
    "chunks": ("def mask(b, h, q, kv): return kv <= q and q // 820 == kv // 820", {}),
    "dilation": (
        "def mask(b, h, q, kv): return abs(q - kv) < 2000 and (q - kv) % 400 == 0",
        {},
    ),
    "documents": (DOCUMENTS, {"ids": (POSITIONS + 400) // 1100}),
    "nothing": ("def mask(b, h, q, kv): return q + kv < 0", {}),
}


def padded(options, count=EMPTY_SEQUENCES):
    """With empty sequences after the others."""
    more = {name: np.pad(x, (0, count), "edge") for name, x in options.items() if "seqlens" in name}
    if "page_table" in options:
        more["page_table"] = np.pad(options["page_table"], ((0, count), (0, 0)))
        more["kv_lens"] = np.pad(options["kv_lens"], (0, count))
    return options | more


def few_queries(**more):
    inputs, tables = packed([SHORT, 0, 20], [LONG, 7, 40], heads=1, kv_heads=1, dim=8)
    return inputs, {**tables, **TILES, "q_offset": MIDDLE, "max_kv_len": LONG, **more}


def few_keys(**more):
    inputs, tables = packed([30, LONG], [20, SHORT], heads=1, kv_heads=1, dim=8)
    return inputs, {**tables, "kv_offset": MIDDLE, "max_q_len": LONG, **more}


def tiles_of(device, attend, inputs, keywords):
    return attend.tiles(*map(device.put, inputs), of=(0, 0), **device.place(keywords))


def assert_same(ours, theirs):
    for x, y in zip(ours, theirs, strict=True):
        assert not np.isnan(x).any()
        np.testing.assert_array_equal(x, y)


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("name", MASKS)
def test_runs_give_the_bits_that_classes_give(device, name, arch):
    attend, (inputs, options) = program(MASKS[name][0]), few_queries(**MASKS[name][1])
    options |= ARCHS[arch]
    assert tiles_of(device, attend, inputs, padded(options)) == tiles_of(
        device, attend, inputs, options
    )
    assert_same(*(device.run(attend, *inputs, **x) for x in (padded(options), options)))


@pytest.mark.parametrize(
    ("mask", "visible"),
    [
        ("kv <= q", lambda q, kv: kv <= q),
        ("kv >= q or kv // 16 == 1024", lambda q, kv: (kv >= q) | (kv // 16 == 1024)),
        ("kv // 560 % 2 == 1", lambda q, kv: (kv // 560 % 2 == 1) & (q >= 0)),
        (
            "kv // 16 % 34 == 33 and kv < 138_720",
            lambda q, kv: (kv // 16 % 34 == 33) & (kv < 138_720) & (q >= 0),
        ),
        (None, lambda q, kv: q + kv >= 0),
    ],
    ids=["causal", "to the end", "125 runs", "255 runs", "no mask"],
)
def test_the_classes_of_long_runs(device, mask, visible):
    attend = program(f"def mask(b, h, q, kv): return {mask}" if mask else "")
    inputs, options = few_queries()
    pairs = visible(np.arange(SHORT)[:, None] + MIDDLE, POSITIONS)
    tiles = tiles_of(device, attend, inputs, padded(options))
    assert tiles.classes == oracle.classes(pairs, (64, 16)).astype(np.uint8).tobytes()


def test_a_row_with_too_many_runs_joins_the_closest(device):
    # Pairs of tiles with one tile between them, and far from the next pair.
    attend = program("def mask(b, h, q, kv): return kv // 16 % 60 == 0 or kv // 16 % 60 == 2")
    inputs, tables = packed([3], [LONG], heads=1, kv_heads=1, dim=8)
    options = padded({**tables, **TILES})
    expected = np.where(np.arange(LONG // 16) % 60 < 3, 3, 0).astype(np.uint8)
    assert tiles_of(device, attend, inputs, options).classes == expected.tobytes()
    # A tile that is visited in vain must not leak what it holds.
    for x in inputs[1:]:
        x[16:32] = np.nan
    device.check_forward(attend, *inputs, **options)


@pytest.mark.slow
def test_a_long_batch_that_is_not_packed(device):
    """Each head has its own table, which the halves of the queries fill with classes."""
    attend = program("def mask(b, h, q, kv): return 0 <= 14 * q + 9 - kv < 20 + 30 * h")
    q, k, v = qkv(1, 2, 130 * 64, LONG, 8, kv_heads=1)
    halves = [
        device.run(attend, q[:, :, first : first + 65 * 64], k, v, q_offset=first, **TILES)
        for first in (0, 65 * 64)
    ]
    whole = device.run(attend, q, k, v, **TILES)
    assert_same(whole, [np.concatenate(pair, 2) for pair in zip(*halves, strict=True)])


def assert_same_gradients(device, attend, inputs, options):
    dout = device.put(support.gradient_for(inputs[0], inputs[2]))
    inputs = [device.put(x) for x in inputs]
    results = attend(*inputs, return_lse=True, **device.place(options))

    def gradients(keywords):
        found = attend.backward(*inputs, *results, dout, **device.place(keywords))
        return [device.get(x) for x in (found.q, found.k, found.v)]

    ours = gradients(padded(options))
    assert all(x.any() for x in ours)
    assert_same(ours, gradients(options))


HUGE = "def score(s, b, h, q, kv): return s - 1e30 if q % 50 == 0 and 65_400 < q < 65_700 else s"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "source", "bindings"),
    [("wgmma", DOCUMENTS + HUGE, MASKS["documents"][1]), ("mma.sync", WINDOW, {})],
    ids=ARCHS,
)
def test_gradients_from_runs_of_queries(device, arch, source, bindings):
    """Huge logits call for the exact delta, whose kernel reads the plan by columns."""
    inputs, options = few_keys(bwd_block_m=16, deterministic=True, splits=3, **ARCHS[arch])
    assert_same_gradients(device, program(source), inputs, options | bindings)


@pytest.mark.parametrize("split_size", [None, 128])
@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("queries", [1, 70])
def test_decoding_from_runs(device, queries, arch, split_size):
    attend = program("def mask(b, h, q, kv): return kv <= q and (q - kv < 900 or 300 < kv < 340)")
    inputs, tables = packed([queries, 2], [LONG, 500], heads=2, kv_heads=1, dim=8)
    options = {**tables, **TILES, **ARCHS[arch], "align": "end", "decode": True}
    options |= {"max_q_len": max(queries, 2), "split_size": split_size}
    if split_size:
        assert_same(*(device.run(attend, *inputs, **x) for x in (padded(options), options)))
    else:
        device.check_forward(attend, *inputs, **padded(options))


def test_pages_that_no_query_sees_are_not_read(device):
    """Pages keep their classes in any batch of short queries, so this one has a long chunk."""
    attend, queries = example("sliding_window"), 262 * 64
    q, k, v = qkv(1, 1, queries, LONG, 8)
    caches, options = paged(k, v, [LONG], 8)
    options["page_table"][0, : (LONG - queries - 20) // 8] = -1
    keywords = {**TILES, "align": "end", "window": 20}
    out, _ = device.run(attend, q, *caches, **options, **keywords)
    np.testing.assert_array_equal(out, device.run(attend, q, k, v, **keywords)[0])


@pytest.mark.filterwarnings("ignore::attnc.IndexWarning")
def test_indices_are_checked_in_long_rows(device):
    source = DOCUMENTS + "at: i32[N]\nt: f32[9]\ndef score(s, b, h, q, kv): return s + t[at[kv]]"
    length, first = 2048 * 128 + 500, 200_000
    inputs, tables = packed([SHORT], [length], heads=1, kv_heads=1, dim=8)
    at, ids = np.zeros(length, np.int32), np.arange(length, dtype=np.int32) // 100
    at[[5, first + 120]] = 9  # no query sees the first
    options = {**tables, "q_offset": first, "ids": ids, "at": at, "t": np.zeros(9, np.float32)}
    attnc.take_faults()
    _, lse = device.run(program(source), *inputs, **padded(options))
    np.testing.assert_array_equal(np.isnan(lse[0]), np.arange(SHORT) >= 100)
    assert len(attnc.take_faults()) == 1


@pytest.mark.parametrize("arch", ARCHS)
def test_a_window_over_ten_million_tokens(gpu, arch):
    torch, length, window, dim = gpu.torch, 10_000_000, 512, 64
    attend, keywords = example("sliding_window"), {"window": window, **ARCHS[arch]}
    torch.manual_seed(0)
    q, k, v, dout = torch.randn(4, 1, 1, length, dim, device="cuda", dtype=torch.float16)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out, lse = attend(q, k, v, return_lse=True, **keywords)
    assert torch.cuda.max_memory_allocated() - before < out.nbytes + lse.nbytes + 160 * 2**20
    gradients = attend.backward(q, k, v, out, lse, dout, **keywords)
    # Four results, dQ in fp32, and less than one more for the plans and the rows' statistics.
    assert torch.cuda.max_memory_allocated() - before < 7 * q.nbytes
    assert all(x.isfinite().all() for x in (out, gradients.q, gradients.k, gradients.v))

    tiles = attend.tiles(q, k, **keywords)
    rows = -(-length // tiles.block_m)
    assert tiles.full + tiles.partial + tiles.empty == rows * -(-length // tiles.block_n)
    assert window < (tiles.full + tiles.partial + 99) * tiles.block_n / rows < 2 * window

    # A row's results depend only on the tokens within a window of it.
    for middle in (0, 2**22, 2**23, 7_654_321, length):
        first, end = max(middle - 100 - window, 0), min(middle + 100 + window, length)
        near = [x[:, :, first:end].cpu().numpy() for x in (q, k, v, dout)]
        kept = slice(max(middle - 100, 0) - first, min(middle + 100, length) - first)

        def ours(x, first=first, end=end, kept=kept):
            return gpu.get(x[:, :, first:end])[:, :, kept]

        support.assert_accurate(
            [ours(out), ours(lse)],
            *(
                [x[:, :, kept] for x in attend.reference(*near[:3], plain=plain, window=window)]
                for plain in (False, True)
            ),
        )
        support.assert_accurate_gradients(
            {name: ours(x) for name, x in support.by_name(gradients).items()},
            *(
                {name: x[:, :, kept] for name, x in found.items()}
                for found in support.reference_gradients(attend, *near, window=window)
            ),
        )
