"""The backward pass that gathers each query's keys, and adds dK and dV atomically.

A call takes it only if a tile's lists are short beside the keys, as they are here.
"""

import numpy as np
import pytest
import support
from support import example, generator, packed, program, qkv

import attnc

ADA = {"arch": 89}


def few_keys(keys, *shape, size=1):
    """Unsorted, with repeats, -1 and entries past the keys."""
    chosen = generator(shape, keys).integers(-2, keys // size + 2, shape).astype(np.int32)
    return {"block_lists": attnc.BlockLists((1, size), partial_indices=chosen)}


def latent(heads, queries, keys, dim=576, v_dim=512, dtype="fp16"):
    q, k, _ = qkv(1, heads, queries, keys, dim, kv_heads=1, dtype=dtype)
    return q, k, k[..., :v_dim]


@pytest.mark.parametrize(
    ("dim", "v_dim", "dtype", "more"),
    [
        (40, 24, "bf16", {}),
        (128, 128, "fp16", {}),
        (168, 128, "bf16", {}),
        (72, 200, "fp16", ADA),
        (88, 40, "fp32", ADA),
        (576, 512, "fp16", {}),
    ],
    ids=str,
)
def test_head_sizes_and_dtypes(device, dim, v_dim, dtype, more):
    inputs = qkv(2, 40, 2, 640, dim, kv_heads=1, v_dim=v_dim, dtype=dtype)
    keywords = few_keys(640, 2, 1, 2, 75) | more
    device.check_gradients(example("causal"), *inputs, align="end", **keywords)


@pytest.mark.parametrize(("heads", "dim", "v_dim"), [(80, 576, 512), (16, 512, 512)])
def test_a_latent_cache(device, heads, dim, v_dim):
    inputs, lists = latent(heads, 3, 800, dim, v_dim), few_keys(800, 1, 1, 3, 70)
    device.check_gradients(example("causal"), *inputs, align="end", **lists)


@pytest.mark.parametrize("dim", [32, 128])
@pytest.mark.parametrize(("heads", "list_heads", "size"), [(2, 2, 1), (24, 24, 3), (140, 1, 3)])
def test_groups_and_lists_for_any_heads(device, heads, list_heads, size, dim):
    attend, queries = program("def mask(b, h, q, kv): return (q + kv + h) % 3 > 0"), 140 // heads
    inputs = qkv(1, heads, queries, 1100, dim, kv_heads=2)
    device.check_gradients(attend, *inputs, **few_keys(1100, 1, list_heads, queries, 2, size=size))


@pytest.mark.parametrize("dim", [32, 128])
def test_a_packed_batch(device, dim):
    (q, k, v), tables = packed([9, 0, 5], [70, 5, 330], heads=32, dim=dim)
    q = np.concatenate([q, q[:3]])  # rows after the last sequence
    device.check_gradients(example("full"), q, k, v, **few_keys(330, 17, 2, 9), **tables)


LEARNED = """
slopes: f32[heads]
bias: f32[n]
gain: f32
sinks: f32[heads]
def score(s, b, h, q, kv): return gain * s + slopes[h] * (kv - q) + bias[(kv + q) % 7]
def sink(b, h): return sinks[h]
"""


def test_learned_parameters_and_a_sink(device):
    values = {"slopes": np.linspace(0, 0.01, 24), "bias": np.arange(7) / 7, "sinks": np.ones(24)}
    device.check_gradients(
        program(LEARNED),
        *qkv(1, 24, 7, 700, 32, kv_heads=1),
        grad=[*values, "gain"],
        gain=0.9,
        **values,
        **few_keys(700, 1, 1, 7, 40),
    )


@pytest.mark.parametrize("dim", [32, 128])
def test_dropout(device, dim):
    inputs, lists = qkv(1, 2, 20, 1000, dim, kv_heads=1), few_keys(1000, 1, 1, 20, 6)
    device.check_gradients(example("full"), *inputs, dropout=0.3, dropout_seed=1, **lists)


@pytest.mark.parametrize("dim", [32, 136])
def test_deterministic_sums_do_not_depend_on_the_order_of_their_terms(device, dim):
    q, k, v = qkv(1, 64, 12, 200, dim, kv_heads=1, dtype="fp32")
    dout, chosen = support.gradient_for(q, v), generator(1).integers(0, 15, (1, 1, 12, 9), np.int32)

    def gradients(check, rows):
        lists = attnc.BlockLists((1, 1), full_indices=chosen[:, :, rows])
        keywords = {"dout": dout[:, :, rows], "block_lists": lists, "deterministic": True}
        return check(example("full"), q[:, :, rows], k, v, block_m=64, **keywords)

    first = gradients(device.check_gradients, np.arange(12))
    second = gradients(device.gradients, generator(2).permutation(12))
    for name in ("dk", "dv"):
        np.testing.assert_array_equal(first[name], second[name])


@pytest.mark.parametrize("shift", [0, 1e9])
def test_the_exact_delta(device, shift):
    q, k, v = qkv(1, 32, 4, 1300, 128, kv_heads=1)
    attend = program(f"def score(s, b, h, q, kv): return s - {shift} if h == 4 else s")
    device.check_gradients(attend, q, k + 6, v + 6, **few_keys(1300, 1, 1, 4, 80))


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_hidden_nan_reaches_no_gradient(device, deterministic):
    q, k, v = qkv(1, 16, 5, 300, 128, kv_heads=1)
    attend = program("def mask(b, h, q, kv): return kv != 70 + h // 99")
    keywords = few_keys(300, 1, 1, 5, 4) | {"deterministic": deterministic}
    keywords["block_lists"].partial_indices[0, 0, 1, 0] = 70
    clean = device.check_gradients(attend, q, k, v, **keywords)
    k[0, 0, 70, 9] = v[0, 0, 70, 3] = np.nan
    for name, gradient in device.gradients(attend, q, k, v, **keywords).items():
        np.testing.assert_allclose(gradient, clean[name], atol=2e-2)


@pytest.mark.parametrize("keys", [40, 900])
def test_a_plan_serves_either_route(device, keys):
    q, k, v = qkv(1, 16, 9, keys, 32, kv_heads=1)
    attend, lists = example("full"), few_keys(keys, 1, 1, 9, 20)
    device.check_gradients(attend, q, k, v, plan=attnc.Plan(), block_m=128, **lists)


@pytest.mark.parametrize("deterministic", [False, True])
def test_memory_follows_the_lists(gpu, deterministic):
    torch, length = gpu.torch, 1 << 17
    q, k = (torch.randn(1, n, length, 32, device="cuda").half().requires_grad_() for n in (16, 1))
    chosen = torch.randint(length, (1, 1, length, 16), dtype=torch.int32, device="cuda")
    lists = attnc.BlockLists((1, 1), partial_indices=chosen)
    out = example("full")(q, k, k, block_lists=lists, deterministic=deterministic)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out.backward(out)
    assert torch.cuda.max_memory_allocated() - before < length**2 / 20
    assert k.grad.isfinite().all()


@pytest.mark.parametrize(
    ("keys", "more"), [(500, {}), (500, ADA), (60, {})], ids=["wgmma", "mma.sync", "dense"]
)
def test_autograd_gets_one_gradient_for_a_latent_cache(device, keys, more, monkeypatch):
    torch = pytest.importorskip("torch")
    folding, folds = pytest.importorskip("attnc._folding"), []
    places = folding.places
    monkeypatch.setattr(folding, "places", lambda *x: folds.append(places(*x)) or folds[-1])
    attend, (q, k, v) = example("causal"), latent(64, 2, keys)
    keywords = few_keys(keys, 1, 1, 2, 60) | more | {"align": "end"}
    truths, plains = support.reference_gradients(attend, q, k, v, **keywords)
    separate = truths["dv"], plains["dv"]
    for each in (truths, plains):
        each["dk"][..., :512] += each.pop("dv")

    q, k, dout = (torch.as_tensor(device.put(x)) for x in (q, k, support.gradient_for(q, v)))
    v = k.requires_grad_()[..., :512]
    out = attend(q.requires_grad_(), k, v, **device.place(keywords))
    dq, dk = torch.autograd.grad(out, [q, k], dout, retain_graph=True)
    results = {"dq": dq.float().cpu().numpy(), "dk": dk.float().cpu().numpy()}
    support.assert_accurate_gradients(results, truths, plains)
    assert folds.pop()

    # Whoever can see V's own gradient still gets it.
    _, dv = torch.autograd.grad(out, (k, v), dout, retain_graph=True)
    support.assert_within_rule("dv", dv.float().cpu().numpy(), *separate, factor=3)
    if not more:
        v.retain_grad()
        out.backward(dout)
        support.assert_within_rule("dv", v.grad.float().cpu().numpy(), *separate, factor=3)


def test_many_queries_add_to_each_key(gpu):
    inputs, lists = latent(64, 300, 700, dtype="bf16"), few_keys(700, 1, 1, 300, 150)
    gpu.check_gradients(example("causal"), *inputs, align="end", **lists)
