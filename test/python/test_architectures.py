"""Every architecture, dtype and head size. A Hopper GPU runs the other architectures' kernels."""

import itertools
import json
import random
import re
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from support import (
    EXAMPLES,
    example,
    example_bindings,
    example_path,
    generator,
    packed,
    qkv,
    rounded,
)

import attnc
from attnc import _capi
from attnc._kernel import Kernel, Variant

LIMITS = {
    80: 166_912,
    86: 101_376,
    87: 166_912,
    88: 101_376,
    89: 101_376,
    90: 232_448,
    100: 232_448,
    103: 232_448,
    107: 232_448,
    110: 232_448,
    120: 101_376,
    121: 101_376,
}
DTYPES = ["bf16", "fp16", "fp32"]
HEAD_SIZES = [16, 64, 80, 96, 128, 192, 256, 320, 512]
PROBLEMS = list(itertools.product(LIMITS, DTYPES, HEAD_SIZES))
SAMPLE = sorted({(89, "fp32", 512), (90, "fp32", 128), *random.Random(0).sample(PROBLEMS, 12)})
LEARNED = {"t5_buckets": ["bias"], "dense_bias": ["bias"], "sinks": ["sinks"]}


def assemble(driver, ptxas, folder, arch, *flags):
    driver(
        "compile", example_path("causal"), f"--arch=sm_{arch}", *flags, "--emit=ptx", "-o", "k.ptx"
    )
    target = "sm_90a" if arch == 90 else f"sm_{arch}"
    if f"'{target}'" not in subprocess.check_output([ptxas, "--help"], text=True):
        pytest.skip(f"this ptxas does not know {target}")
    subprocess.run([ptxas, f"-arch={target}", "k.ptx", "-o", "k.cubin"], cwd=folder, check=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("arch", LIMITS)
def test_the_planners_choice_fits(arch, dtype):
    source = example_path("causal").read_bytes()
    for dim in HEAD_SIZES:
        variant = Variant(
            _capi.DTYPES[dtype.replace("fp", "f")], dim, dim, backward=True, arch=arch
        )
        info = Kernel.from_source(source, b"causal", variant).info
        assert 0 < info.shared_bytes <= LIMITS[arch]
        assert 0 < info.bwd_shared_bytes <= LIMITS[arch]
    for dim in (64, 256, 576):
        engine = replace(variant, backward=False, packed=True, paged=True, decode=True)
        info = Kernel.from_source(
            source, b"causal", replace(engine, head_dim=dim, v_head_dim=min(dim, 512))
        ).info
        assert 0 < info.shared_bytes <= LIMITS[arch]
        assert 0 < info.decode_shared_bytes <= LIMITS[arch]


@pytest.mark.parametrize("arch", LIMITS)
def test_each_architecture_assembles(driver, ptxas, tmp_path, arch):
    assemble(driver, ptxas, tmp_path, arch, "--head-dim=16")


@pytest.mark.slow
@pytest.mark.parametrize(("arch", "dtype", "dim"), SAMPLE)
def test_a_sample_assembles(driver, ptxas, tmp_path, arch, dtype, dim):
    assemble(driver, ptxas, tmp_path, arch, f"--dtype={dtype}", f"--head-dim={dim}", "--backward")
    engine = "--packed", "--paged", "--decode"
    assemble(driver, ptxas, tmp_path, arch, f"--dtype={dtype}", f"--head-dim={dim}", *engine)


@pytest.mark.parametrize(("arch", "dtype", "dim"), SAMPLE)
def test_a_sample_is_right(device, arch, dtype, dim):
    device.check(example("causal"), *qkv(1, 2, 150, 170, dim, kv_heads=1, dtype=dtype), arch=arch)


@pytest.mark.parametrize("name", EXAMPLES)
def test_every_example_on_mma_sync(device, name):
    arch, dtype = random.Random(name).choice(list(itertools.product([80, 89], DTYPES)))
    q_len = 20 if name == "tree" else 260
    inputs = qkv(2, 2, q_len, 260, 64, kv_heads=1, dtype=dtype)
    bindings = example_bindings(name, 2, 2, q_len, 260)
    device.check(example(name), *inputs, arch=arch, grad=LEARNED.get(name, ()), **bindings)


CALLS = {
    "dropout": {"dropout": 0.2, "dropout_seed": 7},
    "splits": {"splits": 3},
    "deterministic": {"deterministic": True, "splits": 2},
}
SCHEDULES = [(86, "bf16", 80), (80, "fp32", 40), (90, "bf16", 512)]


@pytest.mark.parametrize("kind", CALLS)
@pytest.mark.parametrize(("arch", "dtype", "dim"), SCHEDULES)
def test_packed_batches_with_each_option(device, arch, dtype, dim, kind):
    inputs, tables = packed([140, 0, 1, 70, 3], [200, 5, 33, 70, 0], dim=dim, dtype=dtype)
    device.check(example("causal"), *inputs, arch=arch, align="end", **tables, **CALLS[kind])


@pytest.mark.parametrize(("arch", "dtype", "dim"), SCHEDULES)
@pytest.mark.parametrize(("q_len", "kv_len"), [(1, 1), (3, 300), (130, 0)])
def test_few_queries_or_keys(device, arch, dtype, dim, q_len, kv_len):
    device.check(
        example("full"), *qkv(2, 6, q_len, kv_len, dim, kv_heads=2, dtype=dtype), arch=arch
    )


@pytest.mark.parametrize(("arch", "dtype", "dim"), SCHEDULES)
def test_deterministic_gradients_repeat(device, arch, dtype, dim):
    length = 1500 if device.name == "cuda" else 200
    inputs = qkv(1, 4, length, length, dim, kv_heads=1, dtype=dtype)
    first, second = (
        device.gradients(example("causal"), *inputs, arch=arch, deterministic=True)
        for _ in range(2)
    )
    assert all(np.array_equal(first[name], second[name]) for name in first)


@pytest.mark.parametrize("arch", [89, 90])
@pytest.mark.parametrize(
    ("dim", "v_dim"), [(320, 320), (512, 512), (576, 512), (64, 392), (392, 64)]
)
def test_wide_heads(device, arch, dim, v_dim):
    inputs = qkv(1, 4, 200, 270, dim, kv_heads=2, v_dim=v_dim, dtype="bf16")
    device.check(example("sliding_window"), *inputs, arch=arch, window=150)


@pytest.mark.parametrize("name", ["soft_cap", "t5_buckets", "documents", "sinks"])
def test_wide_heads_with_other_programs(device, name):
    bindings = example_bindings(name, 1, 2, 200, 200)
    device.check(example(name), *qkv(1, 2, 200, 200, 512), grad=LEARNED.get(name, ()), **bindings)


def test_tiles_too_small_for_wgmma(device):
    tiles = {"block_m": 32, "block_n": 32, "stages": 2, "warps": 4}

    device.check(example("causal"), *qkv(1, 2, 100, 130, 512, kv_heads=1, dtype="bf16"), **tiles)


def users_tiles(seed):
    r = random.Random(seed)
    sizes = [16, 32, 64, 128]
    tiles = {
        "block_m": r.choice(sizes),
        "block_n": r.choice(sizes),
        "stages": r.randint(1, 4),
        "warps": r.choice([1, 2, 4, 8]),
    }
    given = {
        ("bwd_" if seed % 2 else "") + name: tiles[name]
        for name in r.sample(list(tiles), r.randint(1, 4))
    }
    return *r.choice(PROBLEMS), given


def assert_helpful_refusal(message):
    assert re.search(r"needs [\d,]+ (bytes|registers)|must be|cannot", message)
    assert re.search(r"(block-m |block_m=)\d+ .* fits", message)


@pytest.mark.parametrize("seed", range(16))
def test_a_users_tiles_are_right_or_refused(device, seed):
    arch, dtype, dim, given = users_tiles(seed)
    try:
        device.check(example("causal"), *qkv(1, 1, 140, 150, dim, dtype=dtype), arch=arch, **given)
    except attnc.Error as error:
        assert_helpful_refusal(str(error))


def test_a_refusal_gives_the_need_the_limit_and_tiles_that_fit(driver, ptxas, tmp_path):
    problem = "--dtype=fp32", "--head-dim=512"
    tiles = "--block-m=32", "--block-n=32", "--stages=2", "--warps=4"
    done = driver(
        "compile", example_path("causal"), "--arch=sm_89", *problem, *tiles, "-o", "k", status=1
    )
    assert_helpful_refusal(done.stderr)
    assert "101,376" in done.stderr
    offered = re.search(r"(--block-m \d+.*--warps \d+).* fits", done.stderr)[1].split()
    assemble(driver, ptxas, tmp_path, 89, *problem, *offered)


def test_a_bundle_for_several_architectures(driver, device, tmp_path):
    flags = "--arch=sm_89,sm_90,sm_120", "--head-dim=128", "--dtype=fp16", "--backward"
    done = driver("compile", example_path("causal"), *flags, "-o", "k.attnb", "--json")
    assert len(json.loads(done.stdout)["more_archs"]) == 2
    device.check(attnc.load(tmp_path / "k.attnb"), *qkv(1, 2, 150, 150, 128))
    for arch, schedule in (("sm_90", "wgmma"), ("sm_120", "mma.sync"), ("sm_121", "mma.sync")):
        done = driver(
            "check", "k.attnb", "--shape=1,1,70,70,128", "--device=sim", f"--arch={arch}", "--json"
        )
        assert json.loads(done.stdout)["schedule"] == schedule


def test_fp32_keeps_digits_that_tf32_lacks(device):
    q, k, _ = qkv(1, 1, 40, 1, 64, dtype="fp32")
    v = rounded(1 + generator(0).random((1, 1, 1, 64)) / 4096, "fp32")
    out, _ = device.run(example("full"), q, k, v)
    np.testing.assert_allclose(out, np.broadcast_to(v, out.shape), rtol=1e-6)


def test_tuning_stores_a_winner_that_later_compiles_find(driver, gpu):
    problem = example_path("causal"), "--shape=1,4,512,512,64", "--device", gpu.name, "--json"
    tuned = json.loads(driver("tune", *problem, "--stages=3", "--warps=4", "--block-m=64").stdout)[
        "forward"
    ]
    assert len(tuned["tried"]) > 1
    assert all(trial["correct"] for trial in tuned["tried"])
    assert tuned["ms"] == min(trial["ms"] for trial in tuned["tried"])
    report = json.loads(driver("check", *problem).stdout)
    assert tuned["flags"] == "--block-m 64 --block-n {block_n} --stages 3 --warps 4".format(
        **report
    )
    assert json.loads(driver("check", *problem, "--no-tuning").stdout)["block_m"] != 64


def test_fp32_sums_do_not_drift(device):
    """Values of one sign show any bias in the rounding of a long sum."""
    q, k, v = qkv(1, 1, 16, 30_000 if device.name == "cuda" else 3000, 64, dtype="fp32")
    device.check(example("full"), q, k, rounded(v + 4, "fp32"))


@pytest.mark.parametrize(("arch", "dim"), [(90, 64), (90, 96), (90, 192), (80, 128), (89, 64)])
def test_tiles_do_not_depend_on_a_masks_length(driver, tmp_path, arch, dim):
    def tiles(terms):
        edge = "q" + "".join(f" + (q * {2 * i + 3}) % {i + 2}" for i in range(terms))
        (tmp_path / "p.attn").write_text(f"def mask(b, h, q, kv): return kv <= {edge}")
        flags = f"--arch=sm_{arch}", f"--head-dim={dim}", "--emit=tile", "-o", "k.mlir", "--json"
        report = json.loads(driver("compile", "p.attn", *flags).stdout)
        return [report[name] for name in ("block_m", "block_n", "stages", "warps")]

    assert tiles(0) == tiles(2) == tiles(10)
