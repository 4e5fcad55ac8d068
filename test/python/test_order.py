"""Orders of tokens: which one a call gets, and that its results do not show it."""

import itertools
import json
import math
import re
import subprocess

import numpy as np
import oracle
import pytest
from grids import DILATED, SCORES, SMALL, SMALL_LENGTH, declared, each_schedule, tokens_of, window
from support import example, example_path, generator, program, qkv, slow

import attnc

DILATED_2D = """
def near(own, other):
    return abs(own - other) <= 6 and (own - other) % 2 == 0
def mask(b, h, q, kv):
    return near(q // 64, kv // 64) and near(q % 64, kv % 64)
"""
BY_SCALARS = """
width: i32
text: i32
def mask(b, h, q, kv):
    if q < text or kv < text:
        return True
    x, y = q - text, kv - text
    return abs(x // width - y // width) <= 12 and abs(x % width - y % width) <= 4
"""
CLAMPED = """
def mask(b, h, q, kv):
    x, y = max(q - 50, 0), (0 if kv < 50 else kv - 50)
    return kv < 50 or abs(x // 64 - y // 64) <= 12 and abs(x % 64 - y % 64) <= 4
"""
TEXT_IN_WINDOWS = """
def mask(b, h, q, kv):
    x, y = q - 50, kv - 50
    reach = 12 if y < 2048 else 20
    return abs(x // 64 - y // 64) <= reach and abs(x % 64 - y % 64) <= 4
"""
DERIVED = {
    "video": (window((8, 16, 16), (6, 5, 5)), 2048, {}),
    "odd video": (window((7, 15, 23), (5, 7, 7)), 7 * 15 * 23, {}),
    "image": (window((32, 64), (24, 8)), 2048, {}),
    "square": (example_path("neighbourhood_2d").read_text(), 2048, {}),
    "text before": (window((31, 62), (24, 8), before=77), 77 + 31 * 62, {}),
    "text after": (window((32, 64), (24, 8), after=True), 2048 + 150, {}),
    "dilation": (DILATED, 1024, {}),
    "dilation with a rest": (DILATED, 1029, {}),
    "dilated image": (DILATED_2D.replace("<= 6", "<= 14"), 2048, {}),
    "scalar dilation": (example_path("dilated_window").read_text(), 1100, {"dilation": 3}),
    "clamped text": (CLAMPED, 50 + 32 * 64, {}),
    "text with coordinates": (TEXT_IN_WINDOWS, 50 + 32 * 64 + 70, {}),
    "scalar grid": (BY_SCALARS, 9 + 30 * 48, {"width": 48, "text": 9}),
}


def tiles_of(device, attend, length, keys=None, **keywords):
    q, k = (device.put(np.zeros((1, 1, n, 64), np.float16)) for n in (length, keys or length))
    return attend.tiles(q, k, **device.place(keywords))


def check_in_order(device, source, *inputs, grad=(), **keywords):
    attend = program(source)
    used = {name: value for name, value in keywords.items() if not name.startswith("dropout")}
    dtype = {2: "fp16", 4: "bf16", 8: "fp32"}[inputs[0].itemsize]
    assert attend.tiles(*map(device.put, inputs[:2]), dtype=dtype, **device.place(used)).grid
    device.check(attend, *inputs, grad=grad, **keywords)


def quick(cases, *chosen):
    """All the others are slow."""
    assert set(chosen) <= set(cases)
    return [case if case in chosen else slow(*case) for case in cases]


@pytest.mark.parametrize(
    ("name", "arch"),
    quick(
        [*itertools.product(DERIVED, [90, 80])],
        ("text after", 90),
        ("dilation with a rest", 80),
        ("scalar grid", 90),
    ),
)
def test_derived_orders(device, name, arch):
    source, length, bindings = DERIVED[name]
    batch, heads, dim = (2, 4, 32) if device.name == "cuda" else (1, 1, 8)
    check_in_order(device, source, *qkv(batch, heads, length, length, dim), arch=arch, **bindings)


ALIKE = ["video", "image", "square", "text before", "dilation", "dilated image", "text after"]


@pytest.mark.parametrize("name", [slow(x) if x in ALIKE else x for x in [*DERIVED, "small"]])
def test_the_tiles_visited_are_exactly_those_with_a_visible_pair(device, name):
    source, length, bindings = DERIVED.get(name, (SMALL, SMALL_LENGTH, {}))
    tiles = tiles_of(device, program(source), length, of=(0, 0), **bindings)
    tokens = tokens_of(tiles, length)
    shape = np.zeros((1, 1, length, 8), np.float16)
    pairs = visible(source, shape, bindings)[tokens][:, tokens]
    pairs &= (tokens >= 0) & (tokens >= 0)[:, None]
    expected = oracle.classes(pairs, (tiles.block_m, tiles.block_n))
    np.testing.assert_array_equal(np.frombuffer(tiles.classes, np.uint8), expected.ravel())


def visible(source, like, bindings):
    """The reference's mask. With equal scores, the output shows which of 512 keys a query sees."""
    length, parts = like.shape[2], []
    for first in range(0, length, 512):
        v = np.eye(length, 512, -first, np.float16)[None, None]
        parts.append(program(source).reference(like, like, v, **bindings)[0][0, 0] > 0)
    return np.concatenate(parts, 1)[:, :length]


@pytest.mark.parametrize(
    ("arch", "dtype", "dim", "v_dim"),
    [(90, "bf16", 256, 256), (90, "fp16", 72, 40), (80, "fp32", 24, 16)],
)
def test_head_sizes_and_dtypes(device, arch, dtype, dim, v_dim):
    inputs = qkv(1, 1, SMALL_LENGTH, SMALL_LENGTH, dim, v_dim=v_dim, dtype=dtype)
    check_in_order(device, SMALL, *inputs, arch=arch)


@each_schedule
@pytest.mark.parametrize(
    ("dtype", "dim", "v_dim"),
    [("bf16", 128, 128), ("fp16", 64, 64), ("fp16", 72, 40), ("bf16", 256, 256), ("fp32", 64, 64)],
)
def test_head_sizes_and_dtypes_in_batches(gpu, arch, dtype, dim, v_dim):
    inputs = qkv(2, 4, SMALL_LENGTH, SMALL_LENGTH, dim, kv_heads=2, v_dim=v_dim, dtype=dtype)
    check_in_order(gpu, SMALL, *inputs, arch=arch)


@pytest.mark.parametrize(
    "brick",
    [slow((1, 1, 128)), (128, 1, 1), (1, 16, 8), slow((4, 2, 16)), (2, 64, 1), slow((8, 1, 16))],
)
def test_a_poor_brick_changes_no_result(device, brick):
    grid = tuple(max(side - 1, 2) if side > 4 else 3 for side in brick)
    source = declared(grid, brick) + "def mask(b, h, q, kv): return (q * 7 + kv * 3) % 11 < 4"
    length = math.prod(grid) + 3
    check_in_order(device, source, *qkv(1, 1, length, length, 16))


OPTIONS = [
    (90, {"deterministic": True}),
    (80, {"splits": 3}),
    (80, {"block_m": 64, "block_n": 64}),
    (90, {"block_n": 32, "bwd_block_m": 32, "bwd_block_n": 64}),
    (80, {"dropout": 0.3, "dropout_seed": 7}),
]


@pytest.mark.parametrize(
    ("arch", "options"),
    OPTIONS + [slow(80 if arch == 90 else 90, x) for arch, x in OPTIONS],
    ids=str,
)
def test_options(device, arch, options):
    attend, inputs = program(SMALL), qkv(1, 1, SMALL_LENGTH, SMALL_LENGTH, 16)
    tile_options = {name: size for name, size in options.items() if name.startswith("block")}
    assert tiles_of(device, attend, SMALL_LENGTH, arch=arch, **tile_options).grid
    device.check(attend, *inputs, arch=arch, **options)


@each_schedule
def test_huge_logits(device, arch):
    source = SMALL + "def score(s, b, h, q, kv): return s + 3000.0"
    check_in_order(device, source, *qkv(1, 1, SMALL_LENGTH, SMALL_LENGTH, 16), arch=arch)


@each_schedule
def test_queries_in_two_parts(device, arch):
    q, k, v = qkv(1, 2, SMALL_LENGTH, SMALL_LENGTH, 96, v_dim=64)
    parts = device.run(
        program(SMALL), q[..., :64].copy(), k, v, q_tail=q[..., 64:].copy(), arch=arch
    )
    np.testing.assert_array_equal(parts[0], device.run(program(SMALL), q, k, v, arch=arch)[0])


def test_any_strides(device):
    fused = np.stack(qkv(2, 2, SMALL_LENGTH, SMALL_LENGTH, 16)).transpose(1, 3, 0, 2, 4).copy()
    q, k, v = fused.transpose(2, 0, 3, 1, 4)
    check_in_order(device, SMALL, q, k, np.broadcast_to(v[:1], v.shape))


@pytest.mark.parametrize(
    ("queries", "keys"), [(5 + 2 * 91, SMALL_LENGTH), (SMALL_LENGTH, 5 + 3 * 91)]
)
def test_queries_and_keys_of_different_lengths(device, queries, keys):
    check_in_order(device, SMALL, *qkv(1, 2, queries, keys, 64))


@pytest.mark.parametrize("arch", [slow(90), 80])
def test_functions_see_the_callers_positions(device, arch):
    random, n = generator("scores"), SMALL_LENGTH
    shapes = {"bias": (2, 13, 25), "dense": (n, n), "of_key": (n,), "sinks": (2,)}
    bindings = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    inputs = qkv(1, 2, n, n, 16)
    check_in_order(device, SMALL + SCORES, *inputs, grad=tuple(shapes), arch=arch, **bindings)


def test_a_declared_grid_serves_a_mask_that_reads_its_coordinates(device):
    source = """
row: i32[kv_len]
column: i32[kv_len]
def mask(b, h, q, kv):
    return abs(row[q] - row[kv]) <= 12 + h and abs(column[q] - column[kv]) <= 4 or q == kv
"""
    row, column = np.divmod(np.arange(32 * 64, dtype=np.int32), 64)
    ordered = tiles_of(device, program(declared((32, 64)) + source), 2048, row=row, column=column)
    plain = tiles_of(device, program(source), 2048, row=row, column=column)
    assert (ordered.grid, ordered.brick, plain.grid) == ((32, 64), (8, 16), ())
    assert ordered.partial < plain.partial
    inputs = qkv(1, 2, 512, 512, 16)
    check_in_order(device, declared((32, 64)) + source, *inputs, row=row[:512], column=column[:512])


@each_schedule
def test_hidden_nans_reach_no_result(device, arch):
    source = declared((3, 7, 13), (2, 8, 8), start=5) + (
        "def mask(b, h, q, kv): return kv % 50 != 3 and q % 70 != 4 and abs(q - kv) < 9"
    )
    attend, inputs = program(source), qkv(1, 1, 5 + 2 * 91, 5 + 2 * 91, 8)
    clean = device.run(attend, *inputs, arch=arch), device.gradients(attend, *inputs, arch=arch)
    q, k, v = (x.copy() for x in inputs)
    q[:, :, 4::70] = k[:, :, 3::50] = v[:, :, 3::50] = np.nan
    assert tiles_of(device, attend, 5 + 2 * 91, arch=arch).grid
    spoilt = device.run(attend, q, k, v, arch=arch), device.gradients(attend, q, k, v, arch=arch)
    for ours, theirs in zip(
        [*spoilt[0], *spoilt[1].values()], [*clean[0], *clean[1].values()], strict=True
    ):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=2e-3, equal_nan=False)


@pytest.mark.filterwarnings("ignore:.*outside")
def test_a_bad_index_spoils_only_the_callers_own_row(device):
    source = (
        SMALL + "place: i32[q_len]\nt: f32[4]\ndef score(s, b, h, q, kv): return s + t[place[q]]"
    )
    place = np.zeros(SMALL_LENGTH, np.int32)
    place[[2, 100, SMALL_LENGTH - 1]] = 9
    inputs, bindings = qkv(1, 1, *[SMALL_LENGTH] * 2, 64), {"place": place, "t": np.ones(4, "f")}
    assert tiles_of(device, program(source), SMALL_LENGTH, **bindings).grid
    out, _ = device.run(program(source), *inputs, **bindings)
    np.testing.assert_array_equal(np.isnan(out[0, 0]).all(-1), place > 0)
    assert np.isfinite(out[0, 0, place == 0]).all()


@pytest.mark.parametrize(
    ("source", "length", "keywords"),
    [
        (DILATED, 1000, {}),
        (DILATED, 1024, {"q_offset": 3}),
        (DILATED, 1024, {"kv_offset": np.array([8], np.int32)}),
        (DILATED, 1024, {"block_n": 96}),
        (DILATED, 1024, {"decode": True}),
        (DILATED + "token_grid = ()", 1024, {}),
        (DERIVED["image"][0], 2000, {}),
        slow(DERIVED["text before"][0], 2000, {}),
        (DERIVED["text after"][0], 2000, {}),
        (DERIVED["scalar dilation"][0], 1100, {"dilation": 1}),
        (DERIVED["scalar dilation"][0], 1100, {"dilation": 0}),
        (DERIVED["scalar dilation"][0], 1100, {"dilation": -3}),
        (DERIVED["scalar dilation"][0], 1100, {"dilation": 500}),
        (DERIVED["scalar dilation"][0], 1100, {"dilation": np.array([3], np.int32)}),
        (BY_SCALARS, 1440, {"width": 48, "text": -48}),
        (BY_SCALARS, 1440, {"width": 48, "text": 1430}),
    ],
    ids=lambda value: "" if isinstance(value, str) else str(value),
)
def test_other_calls_keep_the_callers_order(device, source, length, keywords):
    assert tiles_of(device, program(source), length, **keywords).grid == ()
    device.check_forward(program(source), *qkv(1, 1, length, length, 8), **keywords)


@pytest.mark.parametrize(
    "source",
    [
        *(
            example_path(name).read_text()
            for name in ("causal", "sliding_tiles_3d", "block_diffusion")
        ),
        "def mask(b, h, q, kv): return kv // 64 <= q // 64",
        window((64, 128), (3, 3)),
    ],
    ids=["causal", "sliding tiles", "block diffusion", "block causal", "tiny window"],
)
def test_a_mask_that_would_not_gain_has_no_order(driver, tmp_path, source):
    (tmp_path / "p.attn").write_text(source)
    assert "ordered_" not in driver("compile", "p.attn", "--head-dim=64", "--emit=tile").stdout


@pytest.mark.parametrize(
    ("source", "length", "share"),
    [
        slow(window((16, 48, 48), (8, 16, 16)), 16 * 48 * 48, 0.112),
        slow(window((21, 30, 52), (9, 13, 13)), 21 * 30 * 52, 0.2),
        (window((128, 128), (33, 33)), 128 * 128, 0.118),
        (DILATED, 16384, 0.067),
    ],
    ids=["video", "odd video", "image", "dilation"],
)
def test_the_share_of_tiles_that_is_visited(device, source, length, share):
    tiles = tiles_of(device, program(source), length)
    assert (tiles.full + tiles.partial) * tiles.block_m * tiles.block_n <= share * length**2


def test_a_plan_tells_lengths_with_equally_many_rows_apart(device):
    attend, plan = program(DILATED), attnc.Plan()
    for length in (1040, 1048, 1048):
        assert len(tokens_of(tiles_of(device, attend, length), length)) == 2048
        device.check_forward(attend, *qkv(1, 1, length, length, 16), plan=plan)
    assert plan.fills == 2


@pytest.mark.parametrize(("source", "bindings"), [(DILATED, {}), DERIVED["scalar dilation"][::2]])
def test_sizes_serve_every_smaller_call(device, source, bindings):
    def sizes(length):
        inputs = [device.put(x) for x in qkv(1, 1, length, length, 16)]
        attend = program(source)
        return attend.workspace_size(*inputs, **bindings), attend.plan_size(*inputs, **bindings)

    found = np.array([sizes(length) for length in (1000, 1024, 1031, 1032, 2047, 2048, 2049)])
    assert (np.diff(found, axis=0) >= 0).all()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("token_grid = 64", "1:1: error: 'token_grid' must be a tuple of positive constant"),
        ("token_grid = (4, 0)", "'token_grid' must be a tuple of positive constant"),
        ("n: i32\ntoken_grid = (4, n)", "2:1: error: 'token_grid' must be a tuple of positive"),
        ("token_grid = (64,)", "must have 2 to 8 sizes, or none"),
        ("token_grid = (4, 1, 4)", "a size of 1 only in its first place"),
        ("token_grid = (4, 4096, 4096)", "exceeds the limit of 2\\^21"),
        ("token_brick = (8, 16)", "'token_brick' has no effect without a 'token_grid'"),
        ("token_grid_start = 3", "'token_grid_start' has no effect without"),
        ("token_grid = (9, 9)\ntoken_grid_start = -1", "not negative"),
        ("token_grid = (9, 9)\ntoken_brick = (128,)", "as many sizes as 'token_grid'"),
        ("token_grid = (9, 9)\ntoken_brick = (8, 8)", "whose product is 128"),
        ("token_grid = (9, 9, 9, 9)\ntoken_brick = (2, 4, 4, 4)", "at most 3 sizes above 1"),
    ],
)
def test_a_bad_grid_is_refused(text, message):
    with pytest.raises(attnc.Error, match=message):
        attnc.compile(f"{text}\n{DILATED}")


def test_show_draws_the_order(driver, tmp_path):
    (tmp_path / "p.attn").write_text(SMALL)
    flags = ["show", "p.attn", "--shape", f"1,1,{SMALL_LENGTH},{SMALL_LENGTH},64"]
    text = driver(*flags).stdout
    assert "order    grid 3 x 7 x 13 from token 5 in bricks of 2 x 8 x 8" in text
    assert "\n" + "aaaaaaaabbbbb\n" * 14 + "ccccccccddddd\n" * 2 in text
    report = json.loads(driver(*flags, "--json").stdout)
    assert report["order"]["brick"] == [2, 8, 8]
    assert report["visible_pairs"] == oracle.visible(SMALL, SMALL_LENGTH, SMALL_LENGTH).sum()


def test_the_gallerys_video_has_an_order(device):
    assert tiles_of(device, example("neighbourhood_3d"), 8 * 32 * 32 + 77).grid == (8, 32, 32)


TRAINED = [
    *((name, "--head-dim=128") for name in DERIVED),
    ("odd video", "--head-dim=64"),
    ("odd video", "--head-dim=256"),
    ("odd video", "--head-dim=128 --dropout"),
    ("odd video", "--head-dim=128 --deterministic"),
    ("odd video", "--head-dim=128 --arch=sm_80"),
    ("odd video", "--head-dim=128 --packed"),
    ("dilation", "--head-dim=128 --packed"),
    ("text before", "--head-dim=64"),
    ("text before", "--head-dim=128 --arch=sm_80"),
]


@pytest.mark.parametrize(
    ("name", "flags"),
    quick(TRAINED, ("text before", "--head-dim=128")),
)
def test_ordered_kernels_do_not_spill(driver, ptxas, tmp_path, name, flags):
    (tmp_path / "p.attn").write_text(DERIVED[name][0])
    driver("compile", "p.attn", *flags.split(), "--backward", "--emit=ptx", "-o", "k.ptx")
    arch = "sm_80" if "sm_80" in flags else "sm_90a"
    command = [ptxas, "-v", f"-arch={arch}", "k.ptx", "-o", "k.cubin"]
    log = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    spills = dict(re.findall(r"properties for (\w+)\n.* (\d+) bytes spill stores", log))
    assert "ordered_forward" in spills
    for kernel, size in spills.items():
        # Under these masks, mma.sync kernels spill a little in any order.
        allowed = int(spills[kernel.removeprefix("ordered_")]) if arch == "sm_80" else 0
        assert int(size) <= allowed or not kernel.startswith("ordered_"), kernel
    assert "Potential Performance Loss" not in log


def random_mask(random):
    """Arithmetic on a 3 x 8 x 12 grid after 5 tokens, right or wrong, and tests for the text."""

    def pick(*choices):
        return choices[random.integers(len(choices))]

    def number(depth):
        x, other = pick(("q", "kv"), ("kv", "q"))
        if depth == 0:
            return pick(
                *[f"({x} - 5)"] * 4,
                x,
                f"max({x} - 5, 0)",
                f"min({x} - 5, 287)",
                f"(0 if {other} < 5 else {x} - 5)",
                f"({x} - {other})",
                f"({x} - n)",
            )
        inner, divisor = number(depth - 1), pick(2, 3, 4, 8, 12, 12, 24, 96, 96, 7, -12, "n")
        return pick(
            *[f"({inner} // {divisor})", f"({inner} % {divisor})"] * 2,
            f"({inner} >> 2)",
            f"({inner} & 3)",
            f"({inner} * {divisor} + {number(depth - 1)})",
            f"({inner} - {number(depth - 1)})",
        )

    test = f"({number(3)} + {number(2)} + {number(1)}) % 5 < 3"
    guard = pick("", "q < 5 or kv < 5 or ", "q >= 293 or kv > 292 or ", "5 <= kv < 293 and ")
    return f"n: i32 = 12\ndef mask(b, h, q, kv): return {guard}{test}\n"


@pytest.mark.parametrize("seed", [*range(8), *map(slow, range(8, 24))])
def test_rewritten_arithmetic_keeps_its_meaning(device, seed):
    mask, length = random_mask(generator("order", seed)), 5 + 288 + 11
    attend = program(declared((3, 8, 12), (2, 4, 16), start=5) + mask)
    assert tiles_of(device, attend, length).grid
    zeros, weights = np.zeros((1, 1, length, 64), np.float16), 1 + np.arange(length) // 64
    # With equal scores, each column of the output counts the visible keys among five.
    v = (np.eye(64)[np.arange(length) % 64] * 2.0 ** weights[:, None]).astype(np.float16)
    out, lse = device.run(attend, zeros, zeros, v[None, None])
    found = np.rint(out[0, 0] * np.exp(lse[0, 0])[:, None])
    np.testing.assert_array_equal(found, oracle.visible(mask, length, length, n=12) @ v.astype(int))


def test_no_minimum_or_maximum_reads_a_negation(driver, tmp_path):
    """ptxas can lose its sign, and the plan of this mask then left out visible tiles."""
    source = example_path("neighbourhood_2d")
    driver("compile", source, "--head-dim=64", "--emit=ptx", "-o", "k.ptx")
    extremes = 0
    for kernel in (tmp_path / "k.ptx").read_text().split(".entry"):
        negated = set(re.findall(r"neg\.s32\s+(%r\d+)", kernel))
        for operands in re.findall(r"(?:min|max)\.[su]32\s+%r\d+, (\S+), (\S+);", kernel):
            extremes += 1
            assert negated.isdisjoint(operands)
    assert extremes > 0
