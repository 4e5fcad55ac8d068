"""Models that chunk their rows, slice their mask, take a BlockMask, or are copied."""

import copy
import io
import pickle

import pytest
import test_transformers
from test_transformers import SMALL, WINDOWED, assert_same, generated, results, tokens, twins

import attnc

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
flex = pytest.importorskip("attnc.flex")
pytorch_flex = pytest.importorskip("torch.nn.attention.flex_attention")

pytestmark = test_transformers.pytestmark
place, calls = test_transformers.place, test_transformers.calls

TOWER = {"hidden_size": 64, "intermediate_size": 64, "patch_size": 2, "initializer_range": 0.1}
QWEN = {**TOWER, "depth": 2, "num_heads": 2, "out_hidden_size": 32, "temporal_patch_size": 1}
TOWERS = {
    "qwen2_5_vl": (
        "Qwen2_5_VisionTransformerPretrainedModel",
        {**QWEN, "window_size": 8, "fullatt_block_indexes": [1]},
    ),
    "qwen3_vl": ("Qwen3VLVisionModel", {**QWEN, "deepstack_visual_indexes": []}),
    "video_llama_3": (
        "VideoLlama3VisionModel",
        {**TOWER, "num_hidden_layers": 2, "num_attention_heads": 2},
    ),
}


def tower(name, place):
    module = pytest.importorskip(f"transformers.models.{name}.modeling_{name}")
    kind = getattr(module, TOWERS[name][0])
    return kind._from_config(kind.config_class(**TOWERS[name][1])).to(place)


def features(model, attention, pixels, grids):
    """The output, and every gradient of a loss on it."""
    model.set_attn_implementation(attention)
    model.zero_grad()
    merges = (torch.full_like(grids[:, 0], 2),) if "Llama" in type(model).__name__ else ()
    out = model(pixels, grids, *merges).last_hidden_state
    (out * torch.arange(out.numel()).sin().view_as(out).to(out)).sum().backward()
    found = {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
    return {"out": out.detach(), **found}


@pytest.mark.parametrize(
    ("name", "grids"),
    [*((name, [[1, 10, 14], [2, 2, 6]]) for name in TOWERS), ("qwen2_5_vl", [[1, 6, 6]])],
)
def test_a_packed_vision_layer_makes_one_call(place, name, grids, calls):
    model, grids = tower(name, place), torch.tensor(grids, device=place)
    pixels = torch.randn(grids.prod(1).sum(), 12, device=place)
    assert_same(*(features(model, attention, pixels, grids) for attention in ("attnc", "eager")))
    assert len(calls) == 2


def test_a_chunk_that_is_used_in_another_way_is_a_tensor(place):
    layer = tower("qwen3_vl", place).blocks[0].attn
    chunks = [torch.randn(3, 1, 2, n, 32, device=place) for n in (5, 5, 9)]
    uses = [
        lambda x: x[0].reshape(5, -1),
        lambda x: x[0] + x[1],
        lambda x: torch.cat(x[:2], dim=2),
        lambda x: torch.cat([x[0].mul_(2), x[2]], dim=1),
        lambda x: (x[0].mul_(2), torch.cat(x, dim=1))[1],
    ]
    for use in uses:
        ours, truth = (
            use([attend(layer, *x, None, scaling=0.1 * x.shape[3])[0] for x in chunks])
            for attend in map(transformers.AttentionInterface().get, ("attnc", "sdpa"))
        )
        assert_same({"out": ours}, {"out": truth})


def prefix(b, h, q, kv):
    return (q >= kv) | (kv < 20 + b)


@pytest.mark.parametrize("how", ["eager", "compiled"])
@pytest.mark.parametrize("maker", [flex, pytorch_flex], ids=["attnc", "pytorch"])
def test_a_block_mask_is_an_attention_mask(place, maker, how, calls):
    (ours, eager), inputs = twins("llama", place), tokens(place)
    visible = pytorch_flex.create_mask(prefix, 2, 1, 70, 70, place)
    truth = results(eager, inputs | {"attention_mask": torch.where(visible, 0, -torch.inf)})
    inputs["attention_mask"] = maker.create_block_mask(prefix, 2, None, 70, 70, place, 32)
    if how == "compiled":
        torch.compiler.reset()
        ours.compile(backend="aot_eager", fullgraph=True)
    assert_same(results(ours, inputs), truth)
    if how == "eager" and maker is flex:
        assert calls[0] is calls[1] is not None


def test_gemma4_drops_queries_without_a_dense_mask(place):
    """Its layers that share keys see only the tokens whose logits are wanted."""
    config = transformers.Gemma4TextConfig(
        **WINDOWED | {"num_hidden_layers": 4, "layer_types": WINDOWED["layer_types"] * 2},
        num_kv_shared_layers=2,
        global_head_dim=32,
        hidden_size_per_layer_input=8,
        vocab_size_per_layer_input=SMALL["vocab_size"],
    )
    model, found = transformers.Gemma4ForCausalLM(config).to(place).eval(), []
    inputs = tokens(place, 20, padding=(0, 3))
    for attention in ("attnc", "eager"):
        model.set_attn_implementation(attention)
        with torch.no_grad():
            kept = {n: model(**inputs, logits_to_keep=n).logits[:, -5:] for n in (0, 5)}
        found.append(kept | generated(model, inputs, 2))
    assert_same(*found)


def saved(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize(
    "way",
    [copy.deepcopy, saved, lambda x: pickle.loads(pickle.dumps(x))],
    ids=["deepcopy", "torch.save", "pickle"],
)
def test_a_model_that_holds_its_mask_can_be_copied(place, way, calls):
    (ours, _), inputs = twins("llama", place), tokens(place, padding=(0, 9))
    hook = ours.model.layers[0].register_forward_pre_hook(
        lambda _, __, keywords: setattr(ours, "mask", keywords["attention_mask"]), with_kwargs=True
    )
    truth = results(ours, inputs, inputs["attention_mask"])
    hook.remove()
    other = way(ours)
    held = inputs | {"attention_mask": other.mask}
    for given in (inputs, held):
        assert_same(results(other, given, inputs["attention_mask"]), truth)
    assert len(calls) == 6


def test_layers_compiled_one_by_one_share_a_graph_across_packings(place):
    ours, eager = twins("llama", place)
    torch.compiler.reset()
    for layer in ours.model.layers:
        layer.compile(backend="aot_eager", fullgraph=True)
    for lengths, stance in (((30, 1, 39), "default"), ((5, 65), "fail_on_recompile")):
        inputs = test_transformers.flattened(place, lengths) | {"use_cache": False}
        with torch.compiler.set_stance(stance):
            assert_same(results(ours, inputs), results(eager, inputs))


def test_a_block_mask_of_another_size_is_refused(place):
    ours, _ = twins("llama", place)
    mask = flex.create_block_mask(prefix, 2, None, 64, 64, place)
    with pytest.raises(attnc.Error, match="64 queries and 64 keys, but the call has 70"):
        ours(**tokens(place), attention_mask=mask)
