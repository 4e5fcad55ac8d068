"""A tile called empty or full always is, and one called partial is too."""

import random

import numpy as np
import oracle
import pytest
from support import example, example_bindings, generator, program, qkv

import attnc

LENGTH = 200
HEAD = """n: i32
ids: i32[kv_len]
wide: i64[batch, kv_len]
times: f32[kv_len]
flags: bool[7, 9]
def mask(b, h, q, kv):
    return """


def integer(r, depth):
    if depth == 0:
        constant = str(r.choice([0, 1, 3, 16, 64, 100, -1, -40, 2**31, 2**62 + 1]))
        return r.choice(
            ["q", "kv"] * 4 + ["n", "b", "h", "ids[q]", "ids[kv]", "wide[b, kv]", constant]
        )
    x, y, small = (
        integer(r, depth - 1),
        integer(r, r.randrange(depth)),
        r.choice([2, 7, 32, 64, -48]),
    )
    return r.choice(
        [f"({x} {op} {y})" for op in "+ - - * // % & | ^ << >>".split()]
        + [f"({x} {op} {small})" for op in "// // % % * & >> <<".split()]
        + [f"abs({x})", f"min({x}, {y})", f"max({x}, {y})", f"(-{x})", f"ids[{x} % 200]"]
        + [f"({x} if {condition(r, depth - 1)} else {y})", f"int({real(r, depth - 1)})"]
    )


def real(r, depth):
    if depth == 0:
        return r.choice(["times[q]", "times[kv]", "float(q)", "(kv - 70.5)", "0.0", "inf", "2.5"])
    x, y = real(r, depth - 1), r.choice([real, integer])(r, r.randrange(depth))
    return r.choice(
        [f"({x} {op} {y})" for op in "+ - * /".split()]
        + [f"{name}({x})" for name in ("abs", "sqrt", "log", "exp2", "tanh", "sin", "-")]
        + [f"min({x}, {y})", f"max({y}, {x})", f"({x} ** 2)"]
    )


def condition(r, depth):
    kind = r.choice([integer, integer, real])
    compared = f"({kind(r, depth)} {r.choice('< <= > >= == !='.split())} {kind(r, r.randrange(2))})"
    if depth == 0 or r.random() < 0.5:
        return compared
    other = r.choice([condition(r, depth - 1), "flags[q // 32, kv // 32]"])
    return r.choice([f"({compared} {op} {other})" for op in ("and", "or", "^", "and not")])


def pairs_of(attend, q_len, kv_len, b=0, h=0, **keywords):
    """The reference's mask: with equal scores, the output for one-hot values shows it."""
    q, k = (np.zeros((b + 1, h + 1, n, 8), np.float16) for n in (q_len, kv_len))
    v = np.broadcast_to(np.eye(kv_len, dtype=np.float16), (b + 1, h + 1, kv_len, kv_len))
    return (q, k, v), attend.reference(q, k, v, **keywords)[0] > 0


@pytest.mark.parametrize("seed", range(150))
def test_random_masks(device, seed):
    r, numbers = random.Random(seed), generator(seed)
    source = HEAD + condition(r, 1 + seed % 3)
    times = np.sort(numbers.standard_normal(LENGTH) * 50).astype(np.float32)
    times[numbers.integers(LENGTH, size=3)] = np.nan, np.inf, -0.0
    bindings = {
        "n": r.choice([0, 50, -3, 2**31 - 1]),
        "ids": np.sort(numbers.integers(-2, 5, LENGTH)),
        "wide": numbers.integers(-3, 3, (2, LENGTH)).cumsum(1) * r.choice([1, 2**58]),
        "times": times,
        "flags": numbers.random((7, 9)) < 0.5,
        "align": r.choice(["start", "end"]),
        "block_m": 64,
        "block_n": 16,
    }
    attend = attnc.compile(source)
    inputs, pairs = pairs_of(attend, 150, LENGTH, 1, 1, **bindings)
    tiles = attend.tiles(*map(device.put, inputs), of=(1, 1), **device.place(bindings))
    assert list(tiles.classes) == list(oracle.classes(pairs[1, 1], (64, 16)).flat), source
    np.testing.assert_array_equal(device.run(attend, *inputs, **bindings)[0] > 0, pairs, source)


MORTON = """
def coordinate(position): return sum((position >> 2 * i & 1) << i for i in range(5))
def near(x, y): return abs(coordinate(x) - coordinate(y)) <= 2
def mask(b, h, q, kv): return near(q, kv) and near(q >> 1, kv >> 1)
"""
UNSORTED = "ids: i32[kv_len]\ndef mask(b, h, q, kv): return ids[q] == ids[kv]"
DENSE = "pairs: bool[q_len, kv_len]\ndef mask(b, h, q, kv): return pairs[q, kv]"


def lone_pairs():
    pairs = np.zeros((600, 600), bool)
    pairs[:, 256:512] = True
    for q, kv in generator(5).integers(600, size=(12, 2)):
        pairs[q, kv] ^= True
    return pairs


@pytest.mark.parametrize(
    ("source", "bindings"),
    [
        (MORTON, {}),
        (UNSORTED, {"ids": np.repeat([5, 0, 9, 2, 5, 7, 0, 3], 75)}),
        (DENSE, {"pairs": lone_pairs()}),
    ],
    ids=["Morton order", "unsorted ids", "dense"],
)
def test_masks_that_intervals_cannot_decide(device, source, bindings):
    block, classes = device.classes(program(source), 600, 600, **bindings)
    expected = oracle.classes(oracle.visible(source, 600, 600, **bindings), block)
    np.testing.assert_array_equal(classes, expected)
    assert (classes == 0).any()
    device.check(program(source), *qkv(1, 2, 600, 600, 64), **bindings)


@pytest.mark.parametrize("batch", [1, 300])
def test_a_dense_mask_is_classified_whether_or_not_its_tiles_fill_the_gpu(device, batch):
    pairs = np.zeros((batch, 130, 140), bool)
    pairs[::2, :, :128] = True
    for place in generator(batch).integers(pairs.shape, size=(3 * batch, 3)):
        pairs[tuple(place)] ^= True
    source = "pairs: bool[batch, q_len, kv_len]\ndef mask(b, h, q, kv): return pairs[b, q, kv]"
    device.check(program(source), *qkv(batch, 1, 130, 140, 8), pairs=pairs)


@pytest.mark.parametrize(
    ("kv_len", "tiles"), [(9000, {"block_n": 16}), (500, {"block_n": 160})], ids=["many", "wide"]
)
def test_the_plans_bits_of_partial_tiles(device, kv_len, tiles):
    """A row has slots for 64, and is searched 512 tiles at a time."""
    random = generator(kv_len)
    pairs = random.random((200, kv_len)) < 0.3
    pairs[:128, 300:8500] = False
    inputs = qkv(1, 2, 200, kv_len, 64)
    device.check(program(DENSE), *inputs, pairs=pairs, **tiles)


def test_a_plan_serves_kernels_that_read_it_differently(device):
    """Without its bits, and from its last tile."""
    inputs = qkv(1, 2, 300, 300, 64)
    tiles = {"block_m": 64, "block_n": 64}
    documents = example_bindings("documents", 1, 2, 300, 300)
    for first, second, bindings in [
        (("documents", {"warps": 2}), ("documents", {}), documents),
        (("causal", {}), ("alibi", {}), {}),
    ]:
        keywords = device.place({**bindings, **tiles, "plan": attnc.Plan()})
        placed = [device.put(x) for x in inputs]
        example(first[0])(*placed, **keywords, **first[1])
        shared = example(second[0])(*placed, **keywords, **second[1])
        assert keywords["plan"].fills == 1
        alone = device.check_forward(example(second[0]), *inputs, **bindings, **tiles)[0]
        np.testing.assert_array_equal(device.get(shared), alone)


def test_many_rows_of_tiles(device):
    """More than one window of the ordering, and a word of tiles for each warp."""
    q, k, v = qkv(1, 1, 66_000, 600, 8)
    attend = program("def mask(b, h, q, kv): return q % 997 < 3 and 0 <= q % 600 - kv < 20")
    device.check(attend, q, k, v, block_m=64, block_n=16)


@pytest.mark.parametrize(("block", "tiles"), [(64, (64, 64)), (192, (64, 96)), (256, (128, 128))])
def test_tiles_suit_the_masks_blocks(device, block, tiles):
    attend = program(f"def mask(b, h, q, kv): return (q // {block} + kv // {block}) % 2")
    size, classes = device.classes(attend, 800, 800)
    assert size == tiles
    assert set(classes.flat) == {0, 1}


@pytest.mark.parametrize(
    ("mask", "tiles"),
    [
        ("kv <= q", (256, 64)),
        ("kv <= q + 5 or kv < 100", (256, 64)),
        ("0 <= q - kv < 100", (64, 64)),
        ("abs(q - kv) < 100", (64, 64)),
    ],
)
def test_a_mask_that_may_be_narrow_gets_no_tall_tiles(mask, tiles):
    chosen = program(f"def mask(b, h, q, kv): return {mask}").tiles(*qkv(1, 1, 300, 300, 64))
    assert (chosen.block_m, chosen.block_n) == tiles


def random_lists(shape, blocks):
    numbers = generator(shape)
    return [
        array
        for _ in ("partial", "full")
        for array in (numbers.integers(-1, 5, shape), numbers.integers(-2, blocks + 2, (*shape, 4)))
    ]


@pytest.mark.parametrize("size", [(1, 32), (16, 16), (64, 64), (128, 128), (50, 70)], ids=str)
@pytest.mark.parametrize("shared", [(1, 1), (2, 1), (2, 4)], ids=str)
def test_block_lists(device, size, shared):
    q_len, kv_len = 200, 250
    arrays = random_lists((*shared, -(-q_len // size[0])), -(-kv_len // size[1]))
    lists = attnc.BlockLists(size, *arrays)

    def listed(counts, indices):
        counted = np.where(np.arange(4) < counts[..., None], indices, -1)
        hit = (counted[..., None] == np.arange(kv_len) // size[1]).any(-2)
        return hit[:, :, np.arange(q_len) // size[0]]

    expected = listed(*arrays[2:]) | (listed(*arrays[:2]) & np.tri(q_len, kv_len, dtype=bool))
    inputs, pairs = pairs_of(example("causal"), q_len, kv_len, 1, 3, block_lists=lists)
    np.testing.assert_array_equal(pairs, np.broadcast_to(expected, pairs.shape))
    np.testing.assert_array_equal(
        device.run(example("causal"), *inputs, block_lists=lists)[0] > 0, pairs
    )
    device.check(example("causal"), *qkv(2, 4, q_len, kv_len, 64, kv_heads=2), block_lists=lists)


@pytest.mark.parametrize("heads", [1, 8])
def test_lists_for_each_token_when_decoding(device, heads):
    indices = generator(heads).integers(0, 10, (3, heads, 4, 3))
    lists = attnc.BlockLists((1, 64), partial_indices=indices)
    device.check(
        example("causal"), *qkv(3, 8, 4, 640, 64, kv_heads=2), block_lists=lists, align="end"
    )


def test_lists_alone_are_a_mask(device):
    lists = attnc.BlockLists(128, full_indices=np.array([[[[2], [0], [-1]]]]))
    _, classes = device.classes(example("full"), 384, 384, block_lists=lists)
    assert classes.tolist() == [[0, 0, 1], [1, 0, 0], [0, 0, 0]]
