"""The two functions that transformers calls, with the arguments that few models pass."""

import gc
import math
import weakref
from types import SimpleNamespace

import pytest

import attnc

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytest.importorskip("attnc.transformers")

attention = transformers.AttentionInterface()["attnc"]
make_mask = transformers.AttentionMaskInterface()["attnc"]
BEHIND = torch.arange(20)[:, None] + 4 - torch.arange(24)
INDEXED = SimpleNamespace(indexer=SimpleNamespace(block_size=5))


def inputs(place="cpu"):
    torch.manual_seed(0)
    return [torch.randn(2, 2, n, 32, device=place) for n in (20, 24, 24)]


def assert_attends(qkv, mask, terms, module=None, **keywords):
    q, k, v = (x.double().cpu() for x in qkv)
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    if terms.dtype == torch.bool:
        terms = torch.where(terms, 0, -math.inf)
    truth = ((q @ k.mT / math.sqrt(32) + terms.cpu()).softmax(-1) @ v).transpose(1, 2)
    out, weights = attention(module, *qkv, mask, **keywords)
    assert weights is None
    assert out.is_contiguous()
    torch.testing.assert_close(out.double().cpu(), truth, atol=2e-5, rtol=0)
    return out, truth


@pytest.mark.parametrize(
    ("of_module", "keywords", "visible"),
    [
        (False, {}, BEHIND < 99),
        (True, {}, BEHIND >= 0),
        (True, {"is_causal": False, "sliding_window": 3}, BEHIND.abs() < 3),
        (False, {"is_causal": True, "sliding_window": 3}, (BEHIND >= 0) & (BEHIND < 3)),
        (False, {"sliding_window": (3, 1)}, (BEHIND >= -1) & (BEHIND <= 3)),
        (False, {"sliding_window": (-1, 2)}, BEHIND >= -2),
        (True, {"cache": transformers.DynamicCache()}, BEHIND >= 0),
    ],
)
def test_flags_stand_in_for_a_missing_mask(of_module, keywords, visible):
    assert_attends(inputs(), None, visible, SimpleNamespace(is_causal=of_module), **keywords)


@pytest.mark.parametrize("shape", [(2, 1, 1, 24), (1, 2, 20, 30), (20, 24)])
def test_a_prepared_mask_broadcasts_and_learns(shape):
    qkv, terms = inputs(), torch.randn(shape, requires_grad=True)
    results = assert_attends(qkv, terms, terms[..., :24])
    ours, truth = (torch.autograd.grad(x.square().sum(), terms)[0] for x in results)
    torch.testing.assert_close(ours, truth, atol=2e-5 * truth.abs().max().item(), rtol=0)


def test_a_prepared_mask_may_change_and_is_not_kept():
    qkv, mask = inputs(), (BEHIND >= 0)[None, None].clone()
    assert_attends(qkv, mask, mask)
    mask.fill_(True)
    assert_attends(qkv, mask, mask)
    kept = weakref.ref(mask)
    del mask
    gc.collect()
    assert kept() is None


@pytest.mark.parametrize("name", ["attention_mask", "cu_seq_lens", "position_ids", "closure"])
def test_a_write_that_leaves_no_version(device, name):
    """It counts in what the layer is given. A mask keeps what it was made from, as on "sdpa"."""
    place = "cuda" if device.name == "cuda" else "cpu"
    qkv, at = list(torch.randn(3, 1, 1, 300, 32, device=place)), torch.arange(300, device=place)
    buffer = None
    for start in (150, 10):
        document = at >= start
        visible = document[:, None] == document
        contents = {
            "attention_mask": visible[None, None],
            "cu_seq_lens": torch.tensor([0, start, 300], device=place),
            "position_ids": (at - start * document)[None],
            "closure": document,
        }[name]
        if buffer is None:
            buffer, first = contents.clone(), visible
            function = {
                "closure": lambda b, h, q, kv, document=buffer: document[q] == document[kv]
            }.get(name, lambda b, h, q, kv: q >= 0)
            mask = make_mask(1, 300, 300, mask_function=function, device=place)
        torch.from_dlpack(buffer).copy_(contents)
        if name == "attention_mask":
            assert_attends(qkv, buffer, visible)
        elif name == "closure":
            assert_attends(qkv, mask, first)
        else:
            names = [name] if name == "position_ids" else [f"{name}_q", f"{name}_k"]
            assert_attends(qkv, mask, visible, **dict.fromkeys(names, buffer))


@pytest.mark.parametrize("has_mask", [False, True])
@pytest.mark.parametrize(
    ("positions", "documents"),
    [
        ([2, 3, 4, 2, 2, 3], [0, 0, 0, 1, 2, 2]),
        ([4, 5, 0, 1, 2, 3], [0, 0, 1, 1, 1, 1]),
        ([4, 5, 5, 9, 7, 8], [0, 0, 0, 0, 0, 0]),
    ],
)
@pytest.mark.parametrize("cached", [0, 4])
def test_each_lowest_position_starts_a_document(positions, documents, has_mask, cached):
    keys = 6 + cached
    qkv = [torch.randn(1, 2, n, 32) for n in (6, keys, keys)]
    of_keys = torch.tensor([0] * cached + documents)
    visible = (of_keys[cached:, None] == of_keys).tril(cached)
    mask = make_mask(1, 6, keys, q_offset=cached) if has_mask else None
    assert_attends(qkv, mask, visible, is_causal=True, position_ids=torch.tensor([positions]))


def test_the_mask_function_refuses_a_keyword_that_it_does_not_know():
    with pytest.raises(attnc.Error, match="refuses dilation"):
        make_mask(2, 20, 24, dilation=2)


def test_a_mask_keeps_the_offset_that_a_static_cache_advances():
    offset = torch.tensor(4)
    mask = make_mask(2, 20, 24, q_offset=offset)
    offset += 20
    assert_attends(inputs(), mask.to("cpu"), BEHIND >= 0)


def test_a_mask_may_leave_a_compiled_region():
    real = (torch.arange(24) > 2).expand(2, -1)
    compiled = torch.compile(make_mask, backend="eager", fullgraph=True)
    mask = compiled(2, 20, 24, q_offset=4, attention_mask=real)
    assert_attends(inputs(), mask, (BEHIND >= 0) & real[0])


def test_a_mask_acts_as_eager_attentions_tensor():
    mask = make_mask(2, 20, 24, q_offset=4)
    eager = transformers.AttentionMaskInterface()["eager"](2, 20, 24, q_offset=4)
    uses = [
        lambda x: x[:, :, :5],
        lambda x: x[:, :, -5:, :],
        lambda x: x[1:, :, 5:],
        lambda x: torch.ones(24) + x,
        lambda x: torch.cat([x, x], -1),
        lambda x: x == 0,
        lambda x: x.squeeze(1),
        lambda x: x.to(torch.bool),
    ]
    with pytest.warns(UserWarning, match="dense"):
        assert all(torch.equal(use(mask), use(eager)) for use in uses)


@pytest.mark.filterwarnings("error:.*attnc builds a dense")
@pytest.mark.parametrize("first", [0, 3, -1, -30])
def test_a_mask_without_its_first_rows_is_still_traced(first):
    (q, k, v), real = inputs(), (torch.arange(24) > 2).expand(2, -1)
    mask = make_mask(2, 20, 24, q_offset=4, attention_mask=real)[:, :, first:, :]
    assert_attends((q[:, :, first:], k, v), mask, ((BEHIND >= 0) & real[0])[first:])


def assert_same_gradients(outputs, leaves):
    ours, truths = (torch.autograd.grad(x.square().sum(), leaves) for x in outputs)
    for found, truth in zip(ours, truths, strict=True):
        torch.testing.assert_close(found, truth, atol=2e-5 * truth.abs().max().item(), rtol=0)


@pytest.mark.parametrize("shared", ["q", "kv"])
def test_a_batch_of_one_is_broadcast(device, shared):
    place = "cuda" if device.name == "cuda" else "cpu"
    named = zip("qkv", inputs(place), strict=True)
    qkv = [(x[:1] if name in shared else x).requires_grad_() for name, x in named]
    mask = make_mask(2, 20, 24, q_offset=4, device=place)
    assert_same_gradients(assert_attends(qkv, mask, BEHIND >= 0), qkv)


def test_each_query_may_have_its_own_sink(device):
    """The first four queries see no key."""
    place = "cuda" if device.name == "cuda" else "cpu"
    leaves = [x.requires_grad_() for x in (*inputs(place), torch.randn(2, 2, 20, 1, device=place))]
    q, k, v, sinks = (x.double().cpu() for x in leaves)
    scores = (q @ k.mT / math.sqrt(32)).masked_fill(BEHIND < 8, -math.inf)
    truth = (torch.cat([scores, sinks], -1).softmax(-1)[..., :-1] @ v).transpose(1, 2)
    mask = make_mask(2, 20, 24, kv_offset=4, device=place)
    out, _ = attention(None, *leaves[:3], mask, sinks=leaves[3])
    torch.testing.assert_close(out.double().cpu(), truth, atol=2e-5, rtol=0)
    assert_same_gradients((out, truth), leaves)


def test_it_gives_the_weights_on_request(device):
    place = "cuda" if device.name == "cuda" else "cpu"
    q, k, v = inputs(place)
    mask = make_mask(2, 20, 24, kv_offset=4, device=place)
    out, weights = attention(None, q, k, v, mask, softcap=2.0, output_attentions=True)
    scores = (2 * torch.tanh(q @ k.mT / math.sqrt(32) / 2)).cpu().masked_fill(BEHIND < 8, -math.inf)
    torch.testing.assert_close(weights.cpu(), scores.softmax(-1).nan_to_num())
    torch.testing.assert_close(out, (weights @ v).transpose(1, 2))


def test_sequences_stay_apart_in_the_full_blocks_of_a_block_mask(device):
    place = "cuda" if device.name == "cuda" else "cpu"
    flex = pytest.importorskip("torch.nn.attention.flex_attention")
    qkv = [torch.randn(1, 2, 300, 32, device=place, requires_grad=True) for _ in range(3)]
    mask = flex.create_block_mask(lambda b, h, q, kv: q >= kv, None, None, 300, 300, place)
    assert mask.full_kv_num_blocks.sum() > 0
    starts, second = torch.tensor([0, 150, 300], device=place), torch.arange(300) >= 150
    visible = (second[:, None] == second).tril()
    outputs = assert_attends(qkv, mask, visible, cu_seq_lens_q=starts, cu_seq_lens_k=starts)
    assert_same_gradients(outputs, qkv)


def test_a_mask_that_cannot_be_traced_is_evaluated():
    def visible(b, h, q, kv):
        return torch.special.bessel_j0((q - kv).float()) > 0

    with pytest.warns(UserWarning, match="dense.*bessel_j0"):
        mask = make_mask(2, 20, 24, q_offset=4, mask_function=visible)
    assert_attends(inputs(), mask, visible(0, 0, BEHIND, 0))


def test_each_layer_may_choose_its_keys():
    qkv, mask = inputs(), make_mask(2, 20, 24, q_offset=4)
    for _ in range(2):
        indices = torch.randint(-2, 26, (2, 20, 6), dtype=torch.int32)
        indices[..., 0] = 0
        chosen = (indices[..., None] == torch.arange(24)).any(2)[:, None]
        assert_attends(qkv, mask, chosen & (BEHIND >= 0), indices=indices)


@pytest.mark.parametrize("list_heads", [1, 2, 4])
def test_groups_of_heads_may_choose_blocks(list_heads):
    qkv, mask = [torch.randn(2, 4, 20, 32), *inputs()[1:]], make_mask(2, 20, 24, q_offset=4)
    blocks = torch.randint(-1, 6, (2, list_heads, 20, 4))
    blocks[..., 0], blocks[..., 1] = 0, 2**32 + 1
    chosen = (blocks[..., None] == torch.arange(24) // 5).any(3)
    visible = chosen.repeat_interleave(4 // list_heads, 1) & (BEHIND >= 0)
    assert_attends(qkv, mask, visible, INDEXED, block_indices=blocks)


def test_blocks_are_refused_where_their_padding_is_unknown():
    with pytest.raises(attnc.Error, match=r"block_indices without a mask.*padding"):
        attention(INDEXED, *inputs(), None, block_indices=torch.zeros(2, 1, 20, 1).int())


@pytest.mark.filterwarnings("error:.*attnc builds a dense")
def test_columns_that_extend_a_mask_are_added_and_learn():
    columns = torch.randn(2, 1, 20, 7).masked_fill(torch.rand(20, 7) < 0.5, -math.inf)
    own = torch.where(BEHIND[:, :17] >= 0, 0, -math.inf).expand(2, 1, -1, -1)
    mask, terms = (
        torch.cat([front, columns.requires_grad_()], dim=-1)
        for front in (make_mask(2, 20, 17, q_offset=4), own)
    )
    results = assert_attends(inputs(), mask, terms)
    ours, truth = (torch.autograd.grad(x.square().sum(), columns)[0] for x in results)
    torch.testing.assert_close(ours, truth, atol=2e-5 * truth.abs().max().item(), rtol=0)


@pytest.mark.filterwarnings("ignore:.*attnc builds a dense")
def test_an_extended_mask_is_a_tensor_for_any_other_use():
    columns, mask = torch.randn(2, 1, 20, 3), make_mask(2, 20, 24, q_offset=4)
    for use in [
        lambda x: torch.cat([x, columns], dim=-1) + 0,
        lambda x: torch.cat([columns, x], dim=-1),
        lambda x: torch.cat([x, columns.double()], dim=-1),
        lambda x: torch.nn.functional.pad(x, (0, 2), value=0.0)[..., 3:],
        lambda x: torch.nn.functional.pad(x, (1, 2), value=0.0),
        lambda x: x[:, 0, :, :],
    ]:
        assert torch.equal(use(mask), use(mask.evaluate()))


def test_dropout_drops_its_share_of_the_weights(device):
    place = "cuda" if device.name == "cuda" else "cpu"
    q, v = torch.zeros(8, 2, 32, 32, device=place), torch.eye(32, device=place).repeat(8, 2, 1, 1)
    first, second = (attention(None, q, q, v, None, dropout=0.25)[0] for _ in range(2))
    assert not torch.equal(first, second)
    assert (first == 0).float().mean().item() == pytest.approx(0.25, abs=0.02)
    assert first[first != 0].tolist() == pytest.approx([1 / 24] * int((first != 0).sum()), 1e-4)


STARTS = torch.tensor([0, 20, 40])


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"head_mask": torch.ones(2)}, "head_mask"),
        ({"indices": STARTS}, "indices"),
        ({"indices": torch.zeros(2, 20, 3)}, "indices must be a tensor of signed integers"),
        ({"indices": torch.zeros(2, 19, 3).int()}, r"indices has shape \[2, 1, 19, 3\]"),
        ({"block_indices": STARTS}, "block_indices needs the size of a block"),
        ({"cache": object()}, "cache"),
        ({"sinks": torch.zeros(2, 2, 1, 1)}, r"sinks has shape \[2, 2, 1, 1\]"),
        ({"causal": False}, "refuses causal"),
        ({"softcap": math.nan}, "softcap"),
        ({"cu_seq_lens_q": STARTS}, "go together"),
        ({"cu_seq_lens_q": STARTS, "cu_seq_lens_k": STARTS, "is_causal": True}, "as many queries"),
        ({"position_bias": torch.zeros(1, 3, 20, 24)}, r"position_bias has shape \[1, 3"),
        ({"s_aux": torch.zeros(3)}, "s_aux"),
        ({"attention_mask": torch.zeros(2, 1, 20, 23)}, "attention_mask has shape"),
        ({"attention_mask": torch.ones(2, 1, 20, 24, dtype=torch.int64)}, "bool or float"),
        ({"attention_mask": [1]}, "not a list"),
    ],
)
def test_refusals(keywords, message):
    with pytest.raises(attnc.Error, match=message):
        attention(None, *inputs(), **{"attention_mask": None, **keywords})
