"""The backward pass on mma.sync whose warps come in pairs."""

import numpy as np
import pytest
from support import example, example_bindings, example_path, packed, qkv, rounded, slow


@pytest.mark.parametrize(
    ("name", "flags", "is_paired"),
    [
        ("causal", ["--arch=sm_100", "--head-dim=128"], True),
        ("causal", ["--arch=sm_80", "--head-dim=64"], True),
        ("causal", ["--arch=sm_89", "--head-dim=64"], False),
        ("causal", ["--arch=sm_100", "--head-dim=64", "--deterministic"], False),
        ("causal", ["--arch=sm_100", "--head-dim=64", "--dropout"], False),
        ("soft_cap", ["--arch=sm_100", "--head-dim=64"], False),
    ],
)
def test_which_programs_take_it(driver, name, flags, is_paired):
    text = driver("compile", example_path(name), *flags, "--backward", "--emit=tile").stdout
    assert ('tile.role "dS and dK"' in text) == is_paired


@pytest.mark.parametrize(
    ("name", "dim", "v_dim"),
    [("causal", 128, 128), ("documents", 64, 64), ("sinks", 40, 104), slow("full", 96, 24)],
)
def test_gradients(device, name, dim, v_dim):
    inputs = qkv(2, 4, 330, 290, dim, kv_heads=2, v_dim=v_dim, dtype="bf16")
    bindings = example_bindings(name, 2, 4, 330, 290)
    device.check_gradients(example(name), *inputs, arch=100, **bindings)


@pytest.mark.parametrize("splits", [1, 3])
def test_a_packed_batch(device, splits):
    inputs, tables = packed([140, 0, 1, 70, 3], [200, 5, 33, 70, 0])
    device.check_gradients(
        example("causal"), *inputs, arch=100, align="end", splits=splits, **tables
    )


def test_huge_logits_in_some_tiles(device):
    q, k, v = qkv(1, 2, 300, 200, 64, dtype="bf16")
    q[:, :, 70:130] = rounded(q[:, :, 70:130] * 2**10, "bf16")
    gradients = device.check_gradients(example("full"), q, k, v, arch=100)
    assert all(np.isfinite(x).all() for x in gradients.values())


@pytest.mark.parametrize("tiles", [{"bwd_stages": 2}, {"bwd_block_m": 128}], ids=str)
def test_tiles_of_your_own(device, tiles):
    device.check_gradients(example("causal"), *qkv(1, 2, 400, 400, 64), arch=100, **tiles)
