import random
import re
import subprocess

import numpy as np
import oracle
import pytest
from support import EXAMPLES, example, example_bindings, example_path, qkv, slow

each_example = pytest.mark.parametrize("name", EXAMPLES)


@each_example
def test_the_reference_agrees_with_python(name):
    q, k, v = qkv(2, 2, 60, 170, 16, kv_heads=1)
    bindings = example_bindings(name, 2, 2, 60, 170)
    expected = oracle.attention(example_path(name).read_text(), q, k, v, **bindings)
    for ours, theirs in zip(example(name).reference(q, k, v, **bindings), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-9)


@each_example
@pytest.mark.parametrize(("dtype", "dim"), [("bf16", 128), ("fp16", 64), slow("bf16", 256)])
def test_accuracy(device, name, dtype, dim):
    shape = (2, 4, 1100, 1200) if device.name == "cuda" else (2, 2, 400, 530)
    inputs = qkv(*shape, dim, kv_heads=shape[1] // 2, dtype=dtype)
    device.check(example(name), *inputs, **example_bindings(name, *shape))


@each_example
def test_the_tiles_visited_are_exactly_those_with_a_visible_pair(device, name):
    length = 1100 if name in ("neighbourhood_2d", "sliding_tiles_3d") else 700
    where = {"batch": 2, "heads": 2, **example_bindings(name, 2, 2, 500, length)}
    block, classes = device.classes(example(name), 500, length, of=(1, 1), **where)
    pairs = oracle.visible(example_path(name).read_text(), 500, length, b=1, h=1, **where)
    np.testing.assert_array_equal(classes, oracle.classes(pairs, block))


LEARNED = {"dense_bias": "bias", "sinks": "sinks", "t5_buckets": "bias"}
TRAINING = [(name, "--head-dim 128") for name in EXAMPLES] + [
    (name, flags)
    for name in ("full", "causal", "alibi", "soft_cap", "sinks", "documents")
    for flags in ("--head-dim 64 --dtype fp16", "--head-dim 256", "--head-dim 192 --packed")
]
TRAINING += [
    ("causal", "--head-dim 96 --block-lists 64"),
    *(
        (name, f"--head-dim {size}")
        for name in ("full", "prefix_lm", "sliding_window")
        for size in (40, 96)
    ),
    *((name, "--head-dim 64") for name in ("dense_bias", "t5_buckets")),
    *((name, "--head-dim 64 --dropout") for name in ("full", "alibi")),
    *((name, "--head-dim 128 --deterministic") for name in ("causal", "documents", "prefix_lm")),
    ("causal", "--head-dim 64 --deterministic"),
    ("alibi", "--head-dim 128 --deterministic"),
    ("causal", "--head-dim 128 --dropout"),
    *((name, f"--head-dim 128 --grad {learned}") for name, learned in LEARNED.items()),
    ("full", "--head-dim 128 --block-lists 1,64"),
    ("causal", "--head-dim 128 --block-lists 1,64"),
    ("soft_cap", "--head-dim 128 --dtype fp16"),
    ("causal", "--head-dim 8 --v-head-dim 200 --block-lists 64"),
]

ENGINE, LATENT = "--packed --paged --decode", "--head-dim 576 --v-head-dim 512"
PLANNED = [(name, f"{flags} --backward") for name, flags in TRAINING]
PLANNED += [(name, f"--head-dim 128 {ENGINE}") for name in EXAMPLES]
PLANNED += [
    ("causal", f"{sizes} {flags}")
    for sizes in ("--head-dim 64", "--head-dim 256", LATENT)
    for flags in ("--packed --decode", "--paged --decode", ENGINE)
]
PLANNED += [
    ("causal", f"--head-dim 64 {ENGINE} --kv-dtype e5m2"),
    ("causal", f"{LATENT} --block-lists 1,1"),
    ("causal", f"{LATENT} --block-lists 1,1 {ENGINE}"),
    ("causal", f"{LATENT} --block-lists 1,1 {ENGINE} --kv-dtype e4m3 --scaled-rows"),
    ("causal", "--head-dim 128 --block-lists 1,16"),
]
PLANNED += [
    (name, f"{flags} --quantize {kind}")
    for kind in ("int8", "fp8")
    for name, flags in (
        *((name, "--head-dim 128") for name in ("alibi", "dense_bias", "documents", "t5_buckets")),
        *((name, f"--head-dim {n}") for name in ("full", "causal") for n in (64, 128, 192, 256)),
        ("full", "--head-dim 128 --block-lists 128"),
        ("causal", "--head-dim 128 --packed --paged --kv-dtype e4m3"),
    )
]
# One of each schedule is quick enough for every change.
QUICK = {
    ("causal", "--head-dim 128 --backward"),
    ("full", "--head-dim 64 --dtype fp16 --backward"),
    ("alibi", "--head-dim 256 --backward"),
    ("documents", "--head-dim 192 --packed --backward"),
    ("causal", "--head-dim 128 --block-lists 1,64 --backward"),
    ("sliding_window", f"--head-dim 128 {ENGINE}"),
    ("causal", "--head-dim 128 --quantize fp8"),
    ("causal", f"{LATENT} --block-lists 1,1 {ENGINE}"),
}
assert QUICK.issubset(PLANNED)
QUICK.add(OF_WEIGHTS := ("causal", "--head-dim 128 --max-scores --statistics --tangents"))
PLANNED.append(OF_WEIGHTS)


@pytest.mark.parametrize(("name", "flags"), [x if x in QUICK else slow(*x) for x in PLANNED])
def test_the_planners_kernels_stay_on_the_fast_path(driver, ptxas, tmp_path, name, flags):
    driver("compile", example_path(name), *flags.split(), "--emit", "ptx", "-o", "k.ptx")
    command = [ptxas, "-v", "-arch=sm_90a", "k.ptx", "-o", "k.cubin"]
    log = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    spills = dict(re.findall(r"properties for (\w+)\n.* (\d+) bytes spill stores", log))
    assert len(spills) >= log.count("Compiling entry function") > 0
    assert {kernel: size for kernel, size in spills.items() if size != "0"} == {}
    for complaint in ("Potential Performance Loss", "is injected", "warning", "ignored"):
        assert complaint not in log


@pytest.mark.parametrize("seed", [*range(8), *map(slow, range(8, 24))])
def test_a_users_tiles_assemble_or_are_refused(driver, ptxas, tmp_path, seed):
    r = random.Random(seed)
    flags = [f"--head-dim={8 * r.randint(1, 32)}", f"--v-head-dim={8 * r.randint(1, 32)}"]
    block_m, block_n = 64 * r.randint(1, 4), 16 * r.randint(1, 12)
    flags += r.sample(
        [f"--block-m={block_m}", f"--block-n={block_n}", "--stages=3", "--warps=4"], 2
    )
    if seed % 2:
        tiles = [f"--bwd-block-m={block_n}", f"--bwd-block-n={min(block_m, 192)}", "--bwd-stages=3"]
        flags[2:] = ["--backward", *r.sample(tiles, 2)]
    done = driver(
        "compile", example_path("causal"), *flags, "--emit=ptx", "-o", "k.ptx", status=None
    )
    if done.returncode == 0:
        subprocess.run([ptxas, "-arch=sm_90a", "k.ptx", "-o", "k.cubin"], cwd=tmp_path, check=True)
    else:
        assert re.search(r"needs [\d,]+ (bytes|registers).*block-m \d+ .* fits", done.stderr, re.S)
