"""attnc.flex in place of PyTorch's FlexAttention."""

import copy
import inspect
import re

import pytest
import torch
from flex_support import (
    assert_close,
    assert_same_gradients,
    normal,
    place_of,
    qkv,
    record_compilations,
    unfused,
)
from support import ROOT
from torch.nn.attention import flex_attention as pytorch

import attnc
from attnc import flex


def causal(b, h, q, kv):
    return q >= kv


def window_at(offset, window=20):
    return lambda b, h, q, kv: (q + offset >= kv) & (q + offset - kv < window)


@pytest.mark.parametrize("name", ["flex_attention", "create_block_mask"])
def test_signatures_are_pytorchs(name):
    def parameters(module):
        found = inspect.signature(getattr(module, name)).parameters.values()
        return [(parameter.name, parameter.kind, parameter.default) for parameter in found]

    theirs = parameters(pytorch)  # of which an older release has fewer
    assert parameters(flex)[: len(theirs)] == theirs


def test_the_module_has_pytorchs_names():
    assert set(pytorch.__all__) <= set(flex.__all__)
    of_torchtitan = "_DEFAULT_SPARSE_BLOCK_SIZE _MaskModWrapper _mask_mod_signature"
    for name in f"{of_torchtitan} _score_mod_signature create_mask FlexKernelOptions".split():
        assert getattr(flex, name) is getattr(pytorch, name)
    assert not hasattr(flex, "flex_attention_hop")


def test_every_kernel_option_of_pytorch_is_taken():
    hints = {name: 1 for name in flex.FlexKernelOptions.__annotations__ if "BLOCK_" not in name}
    inputs = qkv("cpu")
    assert_close(flex.flex_attention(*inputs, kernel_options=hints), unfused(*inputs)[0])


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
def test_options_and_results(device):
    place = place_of(device)
    q, k, v = qkv(place, 3, 4, 40, 70, kv_heads=2)
    k, v = k[:1], v[:1, ..., :8]
    mask_mod = flex.or_masks(window_at(-5), lambda b, h, q, kv: (kv == b + h) & (q > 9))
    sizes, options = (mask_mod, 3, 4, 40, 70, place), {"scale": 0.4, "enable_gqa": True}
    wanted = flex.AuxRequest(lse=True)
    truth, (true_lse, _) = pytorch.flex_attention(
        q, k, v, block_mask=pytorch.create_block_mask(*sizes), return_aux=wanted, **options
    )
    options["block_mask"] = flex.create_block_mask(*sizes)
    out, aux = flex.flex_attention(q, k, v, return_aux=wanted, **options)
    assert_close(out, truth)
    assert_close(aux.lse, true_lse)
    assert true_lse.isneginf().any()
    assert torch.equal(flex.flex_attention(q, k, v, return_lse=True, **options)[1], aux.lse)
    assert flex.flex_attention(q, k, v, return_aux=flex.AuxRequest(), **options)[1] == (None, None)


def test_gradients_of_every_kind_of_captured_tensor(device):
    place = place_of(device)
    table, wide = normal(2, 9, place=place), normal(2, 1, 2, 3, 40, place=place)
    precise, gain = normal(40, place=place, dtype=torch.float64), torch.tensor(0.8, device=place)
    tied, buckets = torch.zeros(2, 2, device=place), torch.arange(40, device=place).byte() % 9

    def score_mod(s, b, h, q, kv):
        helper = (table * gain).softmax(-1)
        s = s * gain + helper[h, buckets[kv].long()] + table[h, -1 - q % 9] * s.tanh()
        return s + wide[b, 0, h, q % 3, kv] + precise[kv] + torch.maximum(*tied[h]) * (kv / 40)

    q, k, v = qkv(place)
    leaves = [x.requires_grad_() for x in (q, k[:1].clone(), v[:1].clone())]
    learned = [x.requires_grad_() for x in (table, wide, precise, gain, tied)]
    for _ in range(2):  # the second call reuses the trace, after a step of an optimiser
        out = flex.flex_attention(*leaves, score_mod)
        assert_same_gradients(out, unfused(*leaves, score_mod)[0], leaves + learned)
        with torch.no_grad():
            table.mul_(-1.5)


def test_half_precision_equals_the_written_program(device):
    place = place_of(device)
    inputs = qkv(place, 1, 2, 200, 200, 64, dtype=torch.bfloat16)
    table = normal(2, 257, place=place, dtype=torch.bfloat16).requires_grad_()
    ours = flex.flex_attention(
        *inputs, lambda s, b, h, q, kv: s + table[h, (kv - q).clamp(-128, 128) + 128]
    )
    written = attnc.load(ROOT / "bench" / "programs" / "table.attn")(*inputs, table=table)
    assert torch.equal(ours, written)
    assert torch.equal(*(torch.autograd.grad(x.sum(), table)[0] for x in (ours, written)))


def test_generation_compiles_nothing_after_the_third_token(device, monkeypatch):
    place, compilations = place_of(device), record_compilations(monkeypatch)
    q, k, v = qkv(place, 1, 2, 230, 230)
    is_real = normal(1, 230, place=place) > -1

    def padded(is_real):
        return lambda b, h, q, kv: is_real[b, kv]

    truth = unfused(q, k, v, None, flex.and_masks(window_at(0), padded(is_real)))[0]
    with torch.inference_mode():
        for token, length in enumerate(range(30, 230)):
            if token == 3:
                compilations.clear()
            mask_mod = flex.and_masks(window_at(length - 1), padded(is_real[:, :length].clone()))
            mask = flex.create_block_mask(mask_mod, 1, None, 1, length, place)
            inputs = q[:, :, length - 1 : length], k[:, :, :length], v[:, :, :length]
            out = flex.flex_attention(*inputs, lambda s, b, h, q, kv: s * 1.0, mask)
            assert_close(out, truth[:, :, length - 1 : length])
    assert not compilations


def test_a_mask_follows_its_tensors_without_making_lists(device):
    place = place_of(device)
    inputs, offset = qkv(place), torch.tensor(0, device=place)
    mask = flex.create_block_mask(window_at(offset), None, None, 40, 40, place, 16)
    flex.flex_attention(*inputs, block_mask=mask)
    assert mask._lists is None
    assert mask.sparsity() < 100
    for shift in (-50, 3, 30):
        offset.fill_(shift)
        out = flex.flex_attention(*inputs, block_mask=mask)
        assert_close(out, unfused(*inputs, None, window_at(shift))[0])


@pytest.mark.parametrize("through", ["optimiser", "data", "numpy"])
def test_a_plan_follows_changes_that_leave_no_version(device, through):
    place = place_of(device)
    inputs, host = qkv(place, q_len=300, kv_len=300), torch.full((2,), 5.0).numpy()
    reach = torch.full((2,), 5.0, device=place, requires_grad=through == "optimiser")

    def mask_mod(b, h, q, kv):
        if through == "numpy":
            return q - kv < torch.as_tensor(host).to(place)[h]
        return q - kv < (reach.data if through == "data" else reach)[h]

    mask = flex.create_block_mask(mask_mod, None, 2, 300, 300, place)
    for _ in range(2):
        with torch.no_grad():
            out = flex.flex_attention(*inputs, block_mask=mask)
            assert_close(out, unfused(*inputs, None, mask_mod)[0])
            host += 200
            if through == "optimiser":
                reach.grad = -torch.ones_like(reach)
                torch.optim.SGD([reach], 200, fused=True).step()
            else:
                reach += 200


def test_a_graph_reads_a_0d_tensor_at_each_replay(gpu):
    inputs, offset = qkv("cuda"), torch.tensor(-50, device="cuda")
    mask = flex.create_block_mask(window_at(offset), None, None, 40, 40)
    flex.flex_attention(*inputs, block_mask=mask)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = flex.flex_attention(*inputs, block_mask=mask)
    for shift in (0, 9):
        offset.fill_(shift)
        graph.replay()
        assert_close(out, unfused(*inputs, None, window_at(shift))[0])


def test_block_masks_have_pytorchs_attributes(device):
    sizes = window_at(0, 50), 2, None, 100, 90, place_of(device), (16, 32)
    ours, theirs = flex.create_block_mask(*sizes), pytorch.create_block_mask(*sizes)
    assert isinstance(ours, flex.BlockMask)
    for mask in (ours, ours.to("cpu"), copy.deepcopy(ours)):
        assert mask.shape == theirs.shape == (2, 1, 100, 90)
        assert (mask.sparsity(), mask.numel(), str(mask)) == (
            theirs.sparsity(),
            theirs.numel(),
            str(theirs),
        )
        for mine, other in zip(mask.as_tuple()[:-1], theirs.as_tuple()[:-1], strict=True):
            assert torch.equal(mine.cpu(), other.cpu()) if torch.is_tensor(mine) else mine == other
    pairs = (pytorch.create_mask(x.mask_mod, *sizes[1:6]) for x in (ours, theirs))
    assert torch.equal(*pairs)
    assert torch.equal(ours[1, :, 2:4].to_dense(), theirs[1, :, 2:4].to_dense())
    assert ours.to("meta").kv_indices.is_meta


@pytest.mark.parametrize("library", [flex, pytorch])
def test_slices_crops_and_edits(device, library):
    place = place_of(device)
    q, k, v = qkv(place, q_len=48, kv_len=48)
    mask = library.create_block_mask(causal, None, None, 48, 48, place, 16)
    truth = unfused(q, k, v, None, causal)[0]

    row = mask[:, :, 2]
    row.seq_lengths = (1, 48)
    with pytest.raises(attnc.Error, match="slice of a BlockMask"):
        flex.flex_attention(q[:, :, 37:38], k, v, block_mask=row)
    row.mask_mod = lambda b, h, q, kv: causal(b, h, q + 37, kv)
    assert_close(flex.flex_attention(q[:, :, 37:38], k, v, block_mask=row), truth[:, :, 37:38])

    short = [x[:, :, :32] for x in (q, k, v)]
    assert_close(flex.flex_attention(*short, block_mask=mask._adjust(32, 32)), truth[:, :, :32])

    assert_close(flex.flex_attention(q, k, v, block_mask=mask), truth)
    mask.full_kv_num_blocks.zero_()
    diagonal = unfused(q, k, v, None, lambda b, h, q, kv: (q >= kv) & (q // 16 == kv // 16))[0]
    assert_close(flex.flex_attention(q, k, v, block_mask=mask), diagonal)

    mask = library.create_block_mask(causal, None, None, 48, 48, place, 16)
    mask.mask_mod = flex.noop_mask
    by_blocks = unfused(q, k, v, None, lambda b, h, q, kv: q // 16 >= kv // 16)[0]
    assert_close(flex.flex_attention(q, k, v, block_mask=mask), by_blocks)


def test_from_kv_blocks(device):
    def lists(*values):
        return torch.tensor(values, dtype=torch.int32, device=place)

    place = place_of(device)
    inputs = [x.requires_grad_() for x in qkv(place, q_len=32, kv_len=48)]
    mask = flex.BlockMask.from_kv_blocks(
        *(lists(1, 2), lists([2, 1, 0], [2, 0, 1]), lists(1, 0), lists([0, 1, 2], [1, 0, 0])),
        BLOCK_SIZE=16,
        mask_mod=lambda b, h, q, kv: kv % 3 == 0,
    )
    classes = lists([2, 0, 1], [1, 0, 1]).repeat_interleave(16, 0).repeat_interleave(16, 1)
    visible = (classes == 2) | (classes == 1) & (torch.arange(48, device=place) % 3 == 0)
    out = flex.flex_attention(*inputs, block_mask=mask)
    assert_same_gradients(out, unfused(*inputs, visible=visible)[0], inputs)


def test_kernel_options_choose_the_tiles(device, monkeypatch):
    place, compilations = place_of(device), record_compilations(monkeypatch)
    inputs = [x.requires_grad_() for x in qkv(place)]
    options = {"fwd_BLOCK_M": 32, "BLOCK_M": 128, "BLOCK_N": 48, "num_stages": 1, "num_warps": 2}
    options |= {"BLOCK_M1": 16, "bwd_BLOCK_N1": 32, "BLOCK_M2": 64, "ROWS_GUARANTEED_SAFE": True}
    out = flex.flex_attention(*inputs, kernel_options=options)
    assert_same_gradients(out, unfused(*inputs)[0], inputs)
    made = compilations[-1][-1]
    assert (made.block_m, made.block_n, made.stages, made.warps) == (32, 48, 1, 2)
    assert (made.bwd_block_m, made.bwd_block_n) == (16, 32)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"query": torch.zeros(2, 40, 16)}, "batch, heads, length, dim"),
        ({"key": None}, "must be tensors"),
        ({"query": torch.zeros(2, 4, 40, 16)}, "enable_gqa=True"),
        ({"query": torch.zeros(3, 2, 40, 16)}, "batch"),
        ({"block_mask": flex.create_block_mask(causal, 1, 1, 64, 40)}, "is for 64 queries"),
        ({"block_mask": torch.ones(40, 40)}, "must be a BlockMask"),
        ({"return_aux": flex.AuxRequest(), "return_lse": True}, "not both"),
        ({"kernel_options": {"BLOCKM": 64}}, "no 'BLOCKM'"),
        ({"kernel_options": {"BLOCK_M": 7}}, "BLOCK_M"),
    ],
)
def test_refusals(change, message):
    arguments = dict(zip(("query", "key", "value"), qkv("cpu"), strict=True))
    with pytest.raises(attnc.Error, match=message):
        flex.flex_attention(**arguments | change)


@pytest.mark.parametrize(
    ("dtype", "options", "message"),
    [
        (torch.float64, {}, "convert them to torch.bfloat16"),
        (torch.int32, {}, "convert them to torch.bfloat16"),
        (torch.bfloat16, {"BLOCK_M": 48, "num_warps": 2}, "note: BLOCK_M=48 num_warps=1 does"),
        (torch.bfloat16, {"BLOCK_N1": 16, "bwd_num_warps": 2}, "bwd_BLOCK_N=16 bwd_num_warps=1"),
        (torch.bfloat16, {"BLOCK_N": 256, "num_stages": 8}, r"BLOCK_N=\d+ num_stages=\d .* fits"),
        (torch.bfloat16, {"num_stages": 9}, "num_stages"),
        (torch.bfloat16, {"BLOCK_M": "wide"}, "BLOCK_M must be"),
    ],
)
def test_errors_use_the_names_of_flex_attention(dtype, options, message):
    inputs = [x.requires_grad_(dtype.is_floating_point) for x in qkv("cpu", dim=128, dtype=dtype)]
    with pytest.raises(attnc.Error, match=message) as refusal:
        flex.flex_attention(*inputs, kernel_options=options)
    assert not re.search(r"--|dtype=|block_[mn]|\b(stages|warps)=", str(refusal.value))


def test_refusals_of_create_block_mask():
    for arguments, message in (
        ((None, 1, 1, 8, 8), "must be a function"),
        ((causal, 1, 1, -8, 8), "negative"),
        ((causal, 1, 1, 8, 8, "cpu", 0), "BLOCK_SIZE"),
        ((causal, 1, 1, 8, 8, "cpu", 8, False, True, True, "last"), "dq_kv_order"),
    ):
        with pytest.raises(attnc.Error, match=message):
            flex.create_block_mask(*arguments)
