"""Short queries with split keys, batches that mix them with long ones, and merging."""

import json
import os
import random

import numpy as np
import pytest
from support import (
    EXAMPLES,
    assert_accurate,
    example,
    example_bindings,
    example_path,
    generator,
    packed,
    paged,
    program,
    qkv,
    ragged,
    starts,
)

import attnc

ARCHS = pytest.mark.parametrize("arch", [90, 86])


@ARCHS
@pytest.mark.parametrize("name", ["full", "sinks"])
@pytest.mark.parametrize("batch", range(1, 10))
def test_every_batch_against_every_split_count(device, arch, name, batch):
    inputs = qkv(batch, 4, 1, 650, 64, kv_heads=1)
    bindings = example_bindings(name, batch, 4, 1, 650)
    for splits in [None, *range(1, 12), 1024]:
        device.check_forward(
            example(name),
            *inputs,
            decode=True,
            splits=splits,
            block_n=64,
            align="end",
            arch=arch,
            **bindings,
        )


@pytest.mark.parametrize("q_len", [*range(1, 18), 64, 200])
def test_each_number_of_queries(device, q_len):
    inputs = qkv(2, 14, q_len, 600, 64, kv_heads=2)
    device.check_forward(example("alibi"), *inputs, decode=True, align="end")


@ARCHS
@pytest.mark.parametrize("name", EXAMPLES)
def test_every_example_in_a_mixed_batch(device, name, arch):
    inputs, options = ragged([1, 140, 0, 16, 17, 5], [400, 273, 9, 300, 17, 0], heads=6)
    options |= example_bindings(name, 6, 6, 400, 400)
    device.check_forward(example(name), *inputs, arch=arch, split_size=128, **options)


@ARCHS
def test_a_packed_batch_without_pages_and_its_gradients(device, arch):
    inputs, tables = packed([1, 140, 0, 16, 3], [400, 273, 9, 300, 0])
    device.check(example("causal"), *inputs, decode=True, align="end", arch=arch, **tables)


def test_a_tree_of_drafts_sees_only_its_ancestors(device):
    parents = [-1, 0, 0, 1, 1, 2, 5, 5, 3, 8, 8, 2, 11, 0, 13, 14]
    is_ancestor = np.eye(16, dtype=bool)
    for node, parent in enumerate(parents[1:], 1):
        is_ancestor[node] |= is_ancestor[parent]
    q, k, v = qkv(1, 8, 16, 520, 64, kv_heads=1)
    caches, options = paged(k, v, [520], 16)
    out, _ = device.check_forward(
        example("tree"), q, *caches, is_ancestor=is_ancestor, align="end", **options
    )
    for node in range(16):
        path = [*range(504), *(504 + np.flatnonzero(is_ancestor[node]))]
        truth, _ = example("full").reference(q[:, :, [node]], k[:, :, path], v[:, :, path])
        np.testing.assert_allclose(out[:, :, [node]], truth, atol=1e-3)


@ARCHS
@pytest.mark.parametrize("fixed", [{"split_size": 200}, {"splits": 3}], ids=str)
@pytest.mark.parametrize("name", ["sliding_window", "soft_cap"])
def test_fixed_splits_ignore_the_batch_and_the_pages(device, arch, fixed, name):
    q, k, v = qkv(4, 8, 150, 1200, 64, kv_heads=1)
    lengths = [(3, 1100), (1, 1200), (150, 400), (16, 90)]
    keywords = {**fixed, "align": "end", "arch": arch} | (
        {"window": 700} if "window" in name else {}
    )

    def results(chosen, page_size):
        q_lengths, kv_lengths = zip(*(lengths[b] for b in chosen), strict=True)
        caches, options = paged(k[chosen], v[chosen], kv_lengths, page_size, seed=len(chosen))
        rows = np.concatenate([q[b, :, : lengths[b][0]].swapaxes(0, 1) for b in chosen])
        ends = starts(q_lengths)
        options |= {"cu_seqlens_q": ends, "max_q_len": max(q_lengths)}
        out, lse = device.run(example(name), rows, *caches, **options, **keywords)
        return {
            b: (out[i:j].tobytes(), lse[:, i:j].tobytes())
            for b, i, j in zip(chosen, ends, ends[1:], strict=False)
        }

    together = results([0, 1, 2, 3], 16)
    for chosen, page_size in [([0], 16), ([1], 1), ([2], 7), ([3, 1, 0], 256), ([2, 0], 16)]:
        assert results(chosen, page_size) == {b: together[b] for b in chosen}


@ARCHS
@pytest.mark.parametrize("fixed", [{"split_size": 200}, {"splits": 3}, {"splits": 1}], ids=str)
def test_fixed_splits_give_the_same_bits_with_and_without_a_list(device, arch, fixed):
    q, k, v = qkv(3, 8, 5, 1100, 64, kv_heads=2)
    caches, options = paged(k, v, [1100] * 3, 16)
    listed = device.run(example("full"), q, *caches, **options, **fixed, arch=arch)
    even = device.run(example("full"), q, k, v, **fixed, arch=arch)
    assert [x.tobytes() for x in even] == [x.tobytes() for x in listed]


@ARCHS
@pytest.mark.parametrize("omit_sink", [False, True])
@pytest.mark.parametrize(
    ("batch", "heads", "kv_heads", "q_len", "kv_len"),
    [(1, 3, 1, 1, 0), (1, 3, 1, 16, 1), (1, 40, 1, 3, 900), (5, 2, 1, 7, 2100), (66, 6, 2, 2, 270)],
)
def test_equal_lengths_with_and_without_a_merge(
    device, arch, omit_sink, batch, heads, kv_heads, q_len, kv_len
):
    inputs = qkv(batch, heads, q_len, kv_len, 16, kv_heads=kv_heads)
    attend = program("def sink(b, h): return 0.3 * h - 0.1 * b")
    device.check_forward(attend, *inputs, omit_sink=omit_sink, decode=True, arch=arch)


@ARCHS
def test_more_sequences_than_one_round_of_the_list(device, arch):
    numbers = generator(3)
    q_lengths = numbers.choice([0, 1, 1, 1, 2, 20], 300)
    inputs, options = ragged(
        q_lengths, numbers.integers(0, 40, 300), 4, heads=2, kv_heads=1, dim=16
    )
    device.check_forward(example("causal"), *inputs, arch=arch, block_n=16, **options)


@ARCHS
@pytest.mark.parametrize("splits", [2, 37])
def test_splits_start_far_into_a_sparse_row(device, arch, splits):
    attend = program(
        "def mask(b, h, q, kv): return kv > 700 and (kv // 16 % 5 != 3 and kv < 9000 or kv > 19000)"
    )
    device.check_forward(
        attend, *qkv(1, 2, 2, 20_000, 16, kv_heads=1), splits=splits, block_n=16, arch=arch
    )


@ARCHS
@pytest.mark.parametrize("longest", [3, 20])
def test_rows_after_the_last_sequence_are_zero(device, arch, longest):
    inputs, options = ragged([1, longest, 150], [90, 30, 10])
    options |= {name: options[name][:-1] for name in ("cu_seqlens_q", "kv_lens", "page_table")}
    out, lse = device.check_forward(
        example("sinks"), *inputs, sinks=np.ones(4), max_q_len=longest, arch=arch, **options
    )
    assert (out[longest + 1 :] == 0).all()
    assert (lse[:, longest + 1 :] == -np.inf).all()


@ARCHS
@pytest.mark.parametrize("logit", ["s - 60000", "1e9", "-inf if kv < 500 else s", "-inf"])
def test_extreme_logits_across_splits(device, arch, logit):
    attend, (q, k, v) = program(f"def score(s, b, h, q, kv): return {logit}"), qkv(1, 2, 2, 650, 64)
    whole = device.run(attend, q, k, v, arch=arch)
    for ours, theirs in zip(device.run(attend, q, k, v, splits=4, arch=arch), whole, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=3e-4, rtol=1e-7, equal_nan=False)


@pytest.mark.parametrize("scale", [0, -0.3, 1e20])
def test_any_scale(device, scale):
    device.check_forward(
        example("full"), *qkv(2, 4, 3, 500, 64, dtype="bf16"), splits=3, scale=scale
    )


@ARCHS
@pytest.mark.parametrize("q_lengths", [[1, 2], [40, 1]], ids=str)
def test_latent_attention(device, arch, q_lengths):
    (q, cache, _), options = ragged(
        q_lengths, [150, 333], 64, heads=16, kv_heads=1, dim=576, dtype="bf16"
    )
    device.check_forward(
        example("causal"), q, cache, cache[..., :512], scale=192**-0.5, arch=arch, **options
    )


@pytest.mark.parametrize("seed", range(int(os.environ.get("ATTNC_RANDOM_CALLS", "20"))))
def test_a_random_call(device, seed):
    r = random.Random(seed)
    name, batch, kv_heads = r.choice(EXAMPLES), r.randint(1, 6), r.choice([1, 2])
    q_lengths = [r.choice([0, 1, 1, r.randint(2, 16), r.randint(17, 200)]) for _ in range(batch)]
    kv_lengths = [length + r.choice([0, r.randint(0, 500)]) for length in q_lengths]
    q_lengths[0], kv_lengths[0] = q_lengths[0] + 1, kv_lengths[0] + 30
    heads, dim = kv_heads * r.choice([1, 3, 8, 20]), r.choice([64, 72, 128])
    inputs, options = ragged(q_lengths, kv_lengths, r.choice([1, 5, 16, 256]), heads, kv_heads, dim)
    options |= example_bindings(name, batch, heads, max(kv_lengths), max(kv_lengths))
    options |= r.choice(
        [{}, {"splits": r.randint(1, 9)}, {"split_size": r.randint(1, 300)}, {"decode": False}]
    )
    options |= r.choice(
        [{}, {"block_n": r.choice([16, 48, 64])}, {"block_m": r.choice([16, 64])}, {"stages": 1}]
    )
    device.check_forward(example(name), *inputs, arch=r.choice([90, 90, 80, 89]), **options)


def test_a_shared_prefix_merges_with_each_suffix(device):
    q, k, v = qkv(3, 4, 2, 500, 72, kv_heads=2, dtype="fp32")
    k[:, :, :400], v[:, :, :400] = k[0, :, :400], v[0, :, :400]
    attend, keywords = example("sinks"), {"sinks": np.arange(4.0), "q_offset": 498}
    prefix = device.run(attend, q, k[:, :, :400], v[:, :, :400], omit_sink=True, **keywords)
    suffix = device.run(attend, q, k[:, :, 400:], v[:, :, 400:], kv_offset=400, **keywords)
    merged = attnc.merge(*([device.put(x) for x in part] for part in (prefix, suffix)))
    truth = attend.reference(q, k, v, dtype="fp32", **keywords)
    assert_accurate([device.get(x) for x in merged], truth, truth)


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
def test_a_ring_counts_the_sink_once(device, layout, dtype):
    q, k, v = qkv(2, 2, 220, 220, 64, dtype=dtype)
    attend, keywords = example("sinks"), {"sinks": np.array([3.0, -1]), "layout": layout}

    def laid_out(*arrays):
        return [x.swapaxes(1, 2) if layout == "bshd" else x for x in arrays]

    parts = [
        device.run(
            attend,
            *laid_out(q, k[:, :, i : i + 20], v[:, :, i : i + 20]),
            kv_offset=i,
            omit_sink=i > 0,
            **keywords,
        )
        for i in range(0, 220, 20)
    ]
    merged = attnc.merge(
        *([device.put(x) for x in part] for part in parts), layout=layout, dtype=dtype
    )
    references = (
        attend.reference(*laid_out(q, k, v), plain=plain, dtype=dtype, **keywords)
        for plain in (False, True)
    )
    assert_accurate([device.get(x) for x in merged], *references)


def test_the_backward_pass_cannot_omit_the_sink(device):
    with pytest.raises(attnc.Error, match="the backward pass cannot omit the sink"):
        device.gradients(example("sinks"), *qkv(1, 2, 3, 40, 64), sinks=np.ones(2), omit_sink=True)


def test_the_driver_splits_short_queries_over_a_cache(device, driver, tmp_path):
    inputs, sinks = qkv(1, 2, 3, 700, 64), np.array([4.0, 5])
    flags = [example_path("sinks"), "--dtype=fp16", "--align=end", f"--device={device.name}"]
    for name, array in zip(("q", "k", "v", "sinks"), (*inputs, sinks), strict=True):
        np.save(tmp_path / f"{name}.npy", array)
    flags += ["--q=q.npy", "--k=k.npy", "--v=v.npy", "--bind=sinks=sinks.npy", "--out=out.npy"]
    assert "decode" in json.loads(driver("run", *flags, "--json").stdout)
    assert "decode" not in json.loads(driver("run", *flags, "--json", "--block-m=64").stdout)

    driver("run", *flags, "--split-size=256", "--omit-sink", "--bind=window=600")
    options = {"align": "end", "split_size": 256, "window": 600}
    expected, _ = device.run(example("sliding_window"), *inputs, **options)
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), expected)


def test_merging_ignores_the_output_of_an_empty_part(device):
    out, lse = (
        generator(5).standard_normal((7, 2, 3)).astype(np.float16),
        np.ones((2, 7), np.float32),
    )
    lse[1, 4] = -np.inf
    empty = device.put(np.full_like(out, np.nan)), device.put(np.full_like(lse, -np.inf))
    merged = attnc.merge(empty, (device.put(out), device.put(lse)), empty)
    out[4, 1] = 0
    for ours, expected in zip(merged, (out, lse), strict=True):
        np.testing.assert_array_equal(device.get(ours), expected)


def test_merge_refusals():
    out, lse = np.ones((1, 2, 3, 8), np.float16), np.ones((1, 2, 3), np.float32)
    for parts, message in [
        ([], "one or more pairs"),
        ([out, lse], "one or more pairs"),
        ([(out, lse), (out[:, :1], lse)], r"part 1 has the shapes \[1, 1, 3, 8\]"),
        (
            [(out, lse), (out.astype(np.float32), lse)],
            "output 1 is float32, but output 0 is float16",
        ),
        ([(out[0, 0], lse)], "3 or 4 dimensions"),
    ]:
        with pytest.raises(attnc.Error, match=message):
            attnc.merge(*parts)
