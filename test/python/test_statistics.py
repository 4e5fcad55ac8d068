"""Statistics of the weights, and the keys that they choose."""

import math

import numpy as np
import pytest
import torch
from flex_support import assert_close, place_of
from support import generator, packed, program, qkv, ragged, slow
from weighings import CASES, CAUSAL, dense, doubles

import attnc
from attnc import StatsRequest
from attnc.flex import AuxRequest, create_block_mask, flex_attention

ALL = StatsRequest(True, True, True, True)
SUMS = StatsRequest(key_totals=True, weights=True)


def request_for(name, **fields):
    return (SUMS if CASES[name].attend()._is_unnormalized else ALL)._replace(**fields)


def pooled(weights, queries, keys, heads):
    b, h, m, n = weights.shape
    padded = np.pad(weights, [(0, 0), (0, 0), (0, -m % queries), (0, -n % keys)])
    return padded.reshape(b, heads, h // heads, -1, queries, -(-n // keys), keys).sum((2, 4, 6))


@pytest.mark.parametrize("name", CASES)
def test_the_reference_follows_the_definition(name):
    case, (q, k, _) = CASES[name], qkv(2, 4, 20, 23, 16, kv_heads=2, dtype="fp32")
    bound, request = case.bindings(4, 20, 23), request_for(name, block_size=(3, 5), heads=2)
    weights, shares = dense(case, torch.tensor(q), torch.tensor(k), doubles(bound))
    found = case.attend().reference_statistics(q, k, request, dtype="fp32", **bound)
    np.testing.assert_allclose(found.weights, pooled(weights, 3, 5, 2), atol=1e-5)
    np.testing.assert_allclose(found.key_totals, pooled(weights, 20, 1, 2)[:, :, 0], atol=1e-5)
    if shares is not None:
        np.testing.assert_allclose(found.entropy, torch.special.entr(shares).sum(-1), atol=1e-5)
        lse = case.attend().reference(q, k, k, dtype="fp32", **bound)[1]
        np.testing.assert_allclose(
            found.max_scores, np.log(shares[..., :-1].amax(-1).numpy()) + lse, atol=1e-5
        )


@pytest.mark.parametrize("arch", [90, 80])
@pytest.mark.parametrize("name", ["softmax", "alibi", "hstu", "softpick", "gate", "query sinks"])
def test_every_statistic(device, name, arch):
    inputs, bound = qkv(1, 2, 150, 200, 64, kv_heads=1), CASES[name].bindings(2, 150, 200)
    device.check_stats(CASES[name].attend(), *inputs, request_for(name), arch=arch, **bound)


@pytest.mark.parametrize(
    ("block", "heads"),
    [
        ((1, 64), 2),
        ((7, 5), 1),
        ((20, 48), 2),
        ((64, 128), 6),
        ((100, 150), 3),
        ((3, 1), 6),
        (1000, 1),
    ],
)
@pytest.mark.parametrize("mask", ["", CAUSAL])
def test_blocks_of_any_size_without_the_forward_pass(device, block, heads, mask):
    q, k, _ = qkv(2, 6, 210, 330, 32, kv_heads=2)
    request = StatsRequest(weights=True, block_size=block, heads=heads)
    device.check_stats(program(mask), q, k, None, request, align="end")


@pytest.mark.parametrize(("block", "heads"), [((24, 16), 12), ((64, 20), 6)])
def test_a_thread_block_takes_several_bands_of_a_large_call(device, block, heads):
    q, k, _ = qkv(1, 12, 1500, 2000, 16, kv_heads=12)
    attend = program("def mask(b, h, q, kv):\n    return 0 <= q - kv < 30")
    device.check_stats(
        attend, q, k, None, StatsRequest(weights=True, block_size=block, heads=heads)
    )


@pytest.mark.parametrize(
    ("dim", "dtype"), [(128, "bf16"), (20, "fp32"), slow(256, "fp16"), slow(512, "fp32")]
)
def test_head_sizes_and_dtypes(device, dim, dtype):
    device.check_stats(program(CAUSAL), *qkv(1, 2, 140, 140, dim, dtype=dtype), ALL)


@pytest.mark.parametrize("block", [(1, 16), (32, 8)])
def test_a_packed_batch(device, block):
    inputs, tables = packed([70, 0, 130, 9], [70, 5, 100, 0])
    tables["cu_seqlens_q"][-1] -= 3
    found = device.check_stats(program(CAUSAL), *inputs, ALL._replace(block_size=block), **tables)
    assert found["weights"].shape == ((209, 4, 7) if block[0] == 1 else (4, 4, 5, 13))
    assert found["key_totals"].shape == (4, 4, 100)


@pytest.mark.parametrize("options", [{"splits": 3}, {"kv_dtype": "e4m3", "k_scale": 0.5}])
def test_decoding_from_pages(device, options):
    inputs, tables = ragged([1, 3, 1], [500, 130, 2])
    device.check_stats(program(CAUSAL), *inputs, ALL._replace(heads=2), **tables, **options)


def test_block_lists(device):
    indices = generator(0).integers(-1, 4, (1, 1, 70, 2)).astype(np.int32)
    lists = attnc.BlockLists((1, 32), partial_indices=indices)
    device.check_stats(program(CAUSAL), *qkv(1, 4, 70, 128, 64, kv_heads=1), ALL, block_lists=lists)


@pytest.mark.parametrize("arch", [90, 80])
def test_the_largest_score_of_a_row_that_rises_slowly(device, arch):
    """The lazy softmax keeps its running maximum through such a row."""
    q, k, v = qkv(1, 1, 130, 700, 64)
    attend = program("def score(s, b, h, q, kv):\n    return s / 8 + kv / 400")
    device.check_stats(attend, q, k, v, StatsRequest(max_scores=True), arch=arch)


def test_huge_logits_keep_their_weights(device):
    attend = program("def score(s, b, h, q, kv):\n    return -1e30 if q < 5 else s")
    found = device.check_stats(attend, *qkv(1, 1, 70, 100, 64), ALL._replace(max_scores=False))
    np.testing.assert_allclose(found["entropy"][0, 0, :5], math.log(100), rtol=1e-5)


def test_a_hidden_nan_reaches_nothing(device):
    q, k, v = qkv(1, 1, 70, 100, 64)
    k[:, :, 80], v[:, :, 75] = np.nan, np.nan
    device.check_stats(program(CAUSAL), q, k, v, ALL)


def top_k(device, attend, q, k, *arguments, **keywords):
    device.poison()
    lists = attend.top_k(device.put(q), device.put(k), *arguments, **device.place(keywords))
    return [device.get(x).astype(int) for x in (lists.partial_counts, lists.partial_indices)]


def assert_largest(counts, indices, sums, visible):
    """Sums that are nearly equal may fall either way."""
    for row in np.ndindex(counts.shape):
        chosen, others = indices[row][: counts[row]], visible[row].copy()
        assert counts[row] == min(indices.shape[-1], others.sum())
        assert (np.diff(chosen) > 0).all()
        assert (indices[row][counts[row] :] == -1).all()
        assert others[chosen].all()
        others[chosen] = False
        assert (
            sums[row][chosen].min(initial=np.inf) >= sums[row][others].max(initial=-np.inf) - 1e-4
        )


INDEXER = """
w: f32[heads, q_len]
def weight(s, b, h, q, kv):
    return w[h, q] * relu(s)
"""


@pytest.mark.parametrize("arch", [90, 80])
@pytest.mark.parametrize(
    ("source", "count", "block", "heads"),
    [(INDEXER, 40, (1, 1), 1), ("", 3, (1, 32), 2), (INDEXER, 2, (16, 100), 4), ("", 0, (1, 1), 1)],
)
def test_the_largest_visible_blocks_are_chosen(device, source, count, block, heads, arch):
    q, k, _ = qkv(2, 4, 70, 600, 32, kv_heads=2)
    attend = program(source + "def mask(b, h, q, kv):\n    return kv < 9 * q")
    bound = {"w": generator(1).standard_normal((4, 70), np.float32)} if source else {}
    request = StatsRequest(weights=True, block_size=block, heads=heads)
    sums = attend.reference_statistics(q, k, request, **bound).weights
    visible = np.broadcast_to(np.arange(600) < 9 * np.arange(70)[:, None], (2, 4, 70, 600))
    found = top_k(device, attend, q, k, count, block, heads, arch=arch, **bound)
    assert_largest(*found, sums, pooled(visible, *block, heads) > 0)


def test_ties_go_to_the_first_keys_even_at_a_weight_of_minus_zero(device):
    q, k, _ = qkv(1, 2, 200, 200, 32)
    counts, indices = top_k(device, program(INDEXER + CAUSAL), q * 0, k, 150, w=-np.ones((2, 200)))
    assert counts[0, 0].tolist() == [min(n + 1, 150) for n in range(200)]
    assert indices[0, 0, -1].tolist() == list(range(150))


@pytest.mark.parametrize("count", [1, 700, 4000])
@pytest.mark.parametrize("keys", [2048, 5000], ids=["by a warp", "by a block"])
def test_a_row_with_gaps_and_ties_is_chosen_from_exactly(device, keys, count):
    attend = program(
        "sums: f32[q_len, kv_len]\ndef weight(s, b, h, q, kv):\n    return sums[q, kv]\n"
        "def mask(b, h, q, kv):\n    return kv > 200 + q and kv // 300 % 3 != 1 and kv < 4500"
    )
    sums = generator(keys).standard_normal((6, keys), np.float32)
    sums[1], sums[2], sums[3] = sums[1].round(), 1 + sums[2] * 1e-6, -np.abs(sums[3])
    sums[4, 400], sums[5, 1900] = np.nan, np.nan
    counts, indices = top_k(device, attend, *qkv(1, 1, 6, keys, 16)[:2], count, sums=sums)
    kv = np.arange(keys)
    for q in range(5):
        visible = kv[(kv > 200 + q) & (kv // 300 % 3 != 1) & (kv < 4500)]
        wanted = sorted(visible[np.argsort(-sums[q, visible], kind="stable")[:count]])
        assert counts[0, 0, q] == len(wanted)
        assert indices[0, 0, q].tolist() == wanted + [-1] * (count - len(wanted))
    assert counts[0, 0, 5] == count + 1
    assert (indices[0, 0, 5] == -1).all()


@pytest.mark.slow
def test_choosing_takes_rounds_within_the_workspace(device):
    """Its sums would take 160 MiB."""
    q, k, _ = qkv(1, 1, 640, 65536, 16)
    attend = program("def mask(b, h, q, kv):\n    return 0 <= kv - 100 * q < 9")
    counts, indices = top_k(device, attend, q, k, 9)
    assert (counts == 9).all()
    np.testing.assert_array_equal(indices[0, 0], 100 * np.arange(640)[:, None] + np.arange(9))


def test_attention_takes_the_lists_of_a_packed_batch(device):
    (q, k, v), tables = packed([70, 0, 40], [70, 5, 40])
    attend, placed = program(CAUSAL), device.place(tables)
    lists = attend.top_k(device.put(q), device.put(k), 70, **placed)
    assert lists.partial_indices.shape == (110, 1, 70)
    out = attend(*device.put_inputs(q, k, v), block_lists=lists, **placed)
    np.testing.assert_allclose(device.get(out), attend.reference(q, k, v, **tables)[0], atol=3e-3)


@pytest.mark.filterwarnings("ignore::attnc.IndexWarning")
def test_a_fault_spoils_all_that_its_row_goes_into(device):
    attend = program("at: i32[q_len]\nt: bool[4]\ndef mask(b, h, q, kv):\n    return t[at[q]]")
    bound = {"at": np.where(np.arange(70) == 9, 7, 1).astype(np.int32), "t": np.ones(4, bool)}
    q, k, v = qkv(1, 1, 70, 200, 32)
    for values in (v, None):
        request = ALL._replace(max_scores=values is not None, block_size=(4, 16))
        found = device.stats(attend, q, k, values, request, **bound)
        assert np.isnan(found.pop("key_totals")).all()
        assert np.argwhere(np.isnan(found.pop("weights")[0, 0])).tolist() == [
            [2, n] for n in range(13)
        ]
        assert all(np.flatnonzero(np.isnan(x)).tolist() == [9] for x in found.values())
    counts, _ = top_k(device, attend, q, k, 5, **bound)
    assert counts[0, 0].tolist() == [6 if n == 9 else 5 for n in range(70)]
    attnc.take_faults()


@pytest.mark.filterwarnings("ignore::attnc.IndexWarning")
def test_a_bad_page_or_too_small_a_bound_is_a_fault(device):
    (q, k, _), tables = ragged([2, 2, 2], [100, 40, 60])
    attend = program("def weight(s, b, h, q, kv):\n    return s > 0")
    tables["page_table"][1, 1] = -1
    counts, _ = top_k(device, attend, q, k, 5, max_kv_len=64, **tables)
    assert counts[:, 0].tolist() == [6, 6, 6, 6, 5, 5]
    attnc.take_faults()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a, q: a(q, q, q, return_stats=True), "attnc.StatsRequest"),
        (lambda a, q: a.statistics(q, q, ALL), "max_scores come from the forward pass"),
        (lambda a, q: a.statistics(q, q, SUMS._replace(heads=3)), "does not divide q's 4"),
        (lambda a, q: a.statistics(q, q, SUMS._replace(block_size=0)), "block_size must be"),
        (lambda a, q: a.statistics(q[0], q, SUMS), "q must be an array of 4 dimensions"),
        (lambda a, q: a.top_k(q, q, -1), "count must be an integer from 0"),
        (lambda a, q: a.top_k(q, q, 2.5), "count must be an integer from 0"),
        (lambda a, q: a(q, q, q, return_stats=ALL, quantize="int8"), "leave out quantize"),
    ],
)
def test_a_wrong_request_is_refused(call, message):
    with pytest.raises(attnc.Error, match=message):
        call(program(""), qkv(1, 4, 20, 20, 64)[0])


@pytest.mark.parametrize(("queries", "keys"), [(0, 9), (9, 0)])
def test_an_empty_call(device, queries, keys):
    q, k, v = qkv(1, 2, queries, keys, 16)
    found = device.check_stats(program(CAUSAL), q, k, v, ALL)
    assert found["key_totals"].shape == (1, 2, keys)
    assert not top_k(device, program(CAUSAL), q, k, 3)[0].any()


def leaves(place="cpu"):
    inputs = qkv(2, 2, 40, 40, 16, dtype="fp32")
    return [torch.tensor(x, dtype=torch.float32, device=place, requires_grad=True) for x in inputs]


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True)


@pytest.mark.parametrize("wrap", [lambda f: f, compiled], ids=["eager", "compiled"])
def test_the_output_trains_beside_its_statistics(wrap):
    attend = program(CAUSAL)

    def step(q, k, v):
        out, lse, stats = attend(q, k, v, return_lse=True, return_stats=ALL)
        chosen = attend.top_k(q, k, 4).partial_indices
        return out.sum() + lse.sum(), [x.detach() for x in stats], chosen

    q, k, v = inputs = leaves()
    loss, stats, chosen = wrap(step)(*inputs)
    for found, truth in zip(stats, attend.reference_statistics(q, k, ALL), strict=True):
        assert_close(found, torch.tensor(truth))
    assert torch.equal(chosen, attend.top_k(q, k, 4).partial_indices)
    plain = sum(x.sum() for x in attend(q, k, v, return_lse=True))
    torch.testing.assert_close(
        torch.autograd.grad(loss, inputs), torch.autograd.grad(plain, inputs)
    )


def test_a_loss_cannot_be_made_of_them():
    out, stats = program("")(*leaves(), return_stats=ALL)
    assert not stats.max_scores.requires_grad
    with pytest.raises(attnc.Error, match="have no gradients; detach them"):
        (out.sum() + stats.entropy.sum()).backward()


@pytest.mark.parametrize("wrap", [lambda f: f, compiled], ids=["eager", "compiled"])
def test_flex_attention_gives_max_scores(device, wrap):
    q, k, v = leaves(place_of(device))
    mask = create_block_mask(lambda b, h, q, kv: q > kv, None, None, 40, 40, q.device)

    def attend(q, k, v):
        wanted = AuxRequest(lse=True, max_scores=True)
        return flex_attention(q, k, v, lambda s, b, h, q, kv: s + h, mask, return_aux=wanted)

    out, aux = wrap(attend)(q, k, v)
    scores = q @ k.mT / 4 + torch.arange(2, device=q.device)[:, None, None]
    scores = scores.masked_fill(torch.ones_like(scores).triu() > 0, -math.inf)
    assert_close(aux.max_scores, scores.amax(-1))
    assert_close(aux.lse, scores.logsumexp(-1))
    assert out.requires_grad
    assert not aux.max_scores.requires_grad


def test_max_scores_of_mapped_and_nested_tensors():
    attend, request, (q, k, v) = program(CAUSAL), StatsRequest(max_scores=True), leaves()
    truth = attend(q, k, v, return_stats=request)[1].max_scores
    mapped = torch.vmap(lambda *x: attend(*x, return_stats=request)[1].max_scores)
    torch.testing.assert_close(mapped(q[:, None], k[:, None], v[:, None])[:, 0], truth)
    rows = torch.nested.nested_tensor(list(q.detach().transpose(1, 2)), layout=torch.jagged)
    found = attend(*[rows.transpose(1, 2)] * 3, return_stats=request)[1].max_scores
    torch.testing.assert_close(
        torch.stack(found.unbind()), attend(q, q, q, return_stats=request)[1].max_scores
    )
