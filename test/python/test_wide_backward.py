"""The backward pass on wgmma above head size 128: stored tiles, and the passes that add to dQ."""

import numpy as np
import pytest
from support import (
    assert_accurate_gradients,
    example,
    example_bindings,
    packed,
    qkv,
    reference_gradients,
    slow,
)

import attnc

BY_PASSES = {"stored_tile_cap": 1}


def test_rounds_of_any_size_give_the_same_bits(device):
    """A round has one row, some rows of a head, a head or a group."""
    inputs = qkv(2, 4, 290, 270, 320, kv_heads=2)
    whole = device.check_gradients(example("causal"), *inputs)
    for cap in (1, 400_000, 700_000, 1_300_000):
        in_rounds = device.gradients(example("causal"), *inputs, stored_tile_cap=cap)
        for name, gradient in whole.items():
            np.testing.assert_array_equal(in_rounds[name], gradient, f"{name} under {cap}")


@pytest.mark.parametrize("with_plan", [False, True])
def test_each_call_chooses_whether_to_store_tiles(device, with_plan):
    """In one round, in several, and twice by passes."""
    inputs = qkv(2, 4, 290, 270, 256, kv_heads=2, dtype="bf16")
    bindings = example_bindings("documents", 2, 4, 290, 270)
    bindings |= {"plan": attnc.Plan()} if with_plan else {}
    references = reference_gradients(example("documents"), *inputs, **bindings)
    for options in ({}, {"stored_tile_cap": 800_000}, BY_PASSES, {"splits": 2}):
        gradients = device.gradients(example("documents"), *inputs, **bindings, **options)
        assert_accurate_gradients(gradients, *references)


@pytest.mark.parametrize(
    ("dim", "v_dim", "name", "options"),
    [
        (192, 128, "causal", {}),
        (192, 128, "sinks", {"splits": 3, "grad": ["sinks"]}),
        (160, 160, "sliding_window", {}),
        (192, 192, "causal", {}),
        (256, 256, "soft_cap", {}),
        (256, 256, "causal", {"deterministic": True}),
        slow(256, 256, "causal", {"dropout": 0.2, "dropout_seed": 5}),
        slow(192, 128, "alibi", {}),
        slow(200, 72, "documents", {}),
        slow(256, 256, "dense_bias", {}),
    ],
)
def test_passes(device, dim, v_dim, name, options):
    inputs = qkv(1, 4, 290, 270, dim, kv_heads=2, v_dim=v_dim, dtype="bf16")
    bindings = example_bindings(name, 1, 4, 290, 270)
    device.check_gradients(example(name), *inputs, **bindings, **options, **BY_PASSES)


@pytest.mark.parametrize(("dim", "v_dim"), [(192, 128), (256, 256)])
def test_passes_over_a_packed_batch_with_huge_logits(device, dim, v_dim):
    (q, k, v), tables = packed([70, 0, 200, 5], [130, 9, 200, 0], dim=dim)
    attend = attnc.compile("def mask(b, h, q, kv): return kv <= q")
    device.check_gradients(attend, q, k, v[..., :v_dim].copy(), **tables, **BY_PASSES, scale=9.0)
