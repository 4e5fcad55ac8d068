"""The forward kernel whose two warpgroups each have half of the output's columns."""

import numpy as np
import pytest
import support
from support import example, program, qkv, ragged

import attnc

SIZES = [(576, 512), (512, 512), (64, 512), (320, 320), (336, 288), (448, 440), (264, 264)]
WIDE = {"block_m": 64, "warps": 8}


def latent(q, k, v):
    return q, k, k[..., : v.shape[-1]]


@pytest.mark.parametrize(("dim", "v_dim"), SIZES)
def test_head_sizes(device, dim, v_dim):
    inputs = qkv(2, 2, 130, 200, dim, kv_heads=1, v_dim=v_dim)
    device.check_forward(example("causal"), *inputs, align="end", **WIDE)


@pytest.mark.parametrize(("dim", "v_dim"), [size for size in SIZES if size[0] >= size[1]])
def test_values_that_are_a_view_of_the_keys_give_the_bits_of_a_copy(device, dim, v_dim):
    q, k, v = latent(*qkv(2, 2, 130, 200, dim, kv_heads=1, v_dim=v_dim))
    shared = device.check_forward(example("causal"), q, k, v, align="end", **WIDE)
    apart = device.run(example("causal"), q, k, v.copy(), align="end", **WIDE)
    for x, y in zip(shared, apart, strict=True):
        np.testing.assert_array_equal(x, y)


def test_values_that_only_start_where_the_keys_do(device):
    q, k, _ = qkv(1, 1, 20, 200, 576, v_dim=512)
    keys = device.put(k)
    out = example("full")(device.put(q), keys[:, :, :100], keys[:, :, ::2, :512])
    truth, _ = example("full").reference(q, k[:, :, :100], k[:, :, ::2, :512])
    np.testing.assert_allclose(device.get(out), truth, atol=2e-3)


@pytest.mark.parametrize("name", support.EXAMPLES)
def test_every_example_on_a_latent_cache(device, name):
    inputs = latent(*qkv(1, 2, 150, 150, 576, kv_heads=1, v_dim=512))
    device.check_forward(example(name), *inputs, **support.example_bindings(name, 1, 2, 150, 150))


def test_a_running_maximum_that_keeps_rising_with_dropout(device):
    attend = program("def score(s, b, h, q, kv): return s + 0.2 * kv")
    inputs = latent(*qkv(1, 2, 70, 330, 576, kv_heads=1, v_dim=512))
    device.check_forward(attend, *inputs, dropout=0.2, dropout_seed=1)


@pytest.mark.parametrize("page_size", [1, 16, 64])
@pytest.mark.parametrize("heads", [16, 128])
@pytest.mark.parametrize("more", [{}, {"split_size": 128}], ids=str)
def test_latent_pages(device, heads, page_size, more):
    inputs, options = ragged([1, 0, 2, 1], [500, 9, 70, 0], page_size, heads, 1, 576, v_dim=512)
    device.check_forward(example("causal"), *latent(*inputs), **options, **more)


def test_a_prefill_carries_its_sums_through_the_splits(device):
    inputs, options = ragged([300, 1], [420, 200], 16, 6, 1, 576, v_dim=512)
    device.check_forward(example("causal"), *latent(*inputs), **options, split_size=64)


@pytest.mark.parametrize("is_mistaken", [False, True])
def test_latent_pages_with_a_shared_prefix(device, is_mistaken):
    inputs, options = ragged([1] * 6, [700] * 6, 64, 16, 1, 576, v_dim=512)
    options["page_table"][1:, :9] = options["page_table"][0, :9]
    if is_mistaken:
        options["page_table"][2, 3] = options["page_table"][2, 9]
    device.check_forward(example("causal"), *latent(*inputs), **options)


def test_a_hidden_nan_in_a_latent_row_is_harmless(device):
    q, k, v = latent(*qkv(1, 2, 70, 130, 576, kv_heads=1, v_dim=512))
    attend = program("def mask(b, h, q, kv): return kv != 77")
    clean, _ = device.check_forward(attend, q, k, v)
    k[0, 0, 77, 300] = np.nan
    np.testing.assert_allclose(device.run(attend, q, k, v)[0], clean, atol=2e-3)


def test_the_planner_takes_it_for_latent_attention():
    q, k, _ = qkv(1, 2, 70, 130, 576, kv_heads=1, v_dim=512)
    tiles = attnc.compile("").tiles(q, k, k[..., :512])
    assert (tiles.block_m, tiles.block_n) == (64, 64)


@pytest.mark.parametrize("more", [{}, {"arch": 80}, {"decode": True}], ids=str)
@pytest.mark.parametrize(("dim", "v_dim"), [(576, 512), (336, 288), (192, 128)])
def test_queries_in_two_parts(device, dim, v_dim, more):
    q, k, v = latent(*qkv(2, 4, 9, 150, dim, kv_heads=1, v_dim=v_dim))
    k[:, :, 77, 3] = np.nan  # so that the slow path reads the parts too
    attend = program("def mask(b, h, q, kv): return kv != 77 and (b == 0 or kv < 64)")
    whole = device.run(attend, q, k, v, **more)
    first, tail = q[..., :v_dim].copy(), q[..., v_dim:].copy()
    parts = device.run(attend, first, k, v, q_tail=tail, **more)
    truth, _ = attend.reference(first, k, v, q_tail=tail)
    np.testing.assert_array_equal(parts[0], whole[0])
    np.testing.assert_allclose(parts[0], truth, atol=3e-3)


def test_packed_queries_in_two_parts_over_pages(device):
    (q, k, v), options = ragged([1, 3], [200, 70], 16, 16, 1, 576, v_dim=512)
    inputs = latent(q[..., :512].copy(), k, v)
    device.check_forward(example("causal"), *inputs, q_tail=q[..., 512:].copy(), **options)


def test_both_parts_get_gradients():
    torch = pytest.importorskip("torch")
    q, k, v = (torch.tensor(x, requires_grad=True) for x in qkv(1, 2, 9, 20, 24, v_dim=16))
    whole = torch.autograd.grad(example("full")(q, k, v).sum(), q)
    parts = torch.autograd.grad(example("full")(q[..., :16], k, v, q_tail=q[..., 16:]).sum(), q)
    assert torch.equal(whole[0], parts[0])


@pytest.mark.parametrize(("first", "v_dim"), [(8, 16), (12, 12)])
def test_parts_of_other_sizes_are_refused(first, v_dim):
    q, k, v = qkv(1, 2, 9, 20, 24, v_dim=v_dim)
    with pytest.raises(attnc.Error, match="q must have v's head size"):
        example("full")(q[..., :first], k, v, q_tail=q[..., first:])
