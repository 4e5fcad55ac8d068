"""Models in which each query chooses its keys, against transformers' eager attention."""

import copy

import pytest
import test_transformers
from test_transformers import SMALL, assert_same, generated, results, tokens

import attnc

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

pytestmark, place = test_transformers.pytestmark, test_transformers.place

IS_OLDEST = not hasattr(transformers.masking_utils, "build_attention_mask_from_topk")
EXPERTS = {"n_routed_experts": 4, "moe_intermediate_size": 16, "num_experts_per_tok": 2}
# With few heads, an indexer's ReLU would leave many scores tied at 0.
INDEXER = {"q_lora_rank": 16, "index_head_dim": 32, "index_n_heads": 16, "index_topk": 6}
LATENT = {**SMALL, **EXPERTS, **INDEXER, "num_key_value_heads": 4, "head_dim": 16}
LATENT |= {"kv_lora_rank": 16, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 24}
LATENT |= {"n_group": 1, "topk_group": 1}
MODELS = {
    "deepseek_v32": LATENT,
    "glm_moe_dsa": LATENT | {"indexer_types": ["full", "shared"]},
    "hy_v4": LATENT,
    "axk2": LATENT,
    "deepseek_v4": {
        **{**SMALL, **EXPERTS, **INDEXER, "num_key_value_heads": 1, "head_dim": 64},
        **{"o_lora_rank": 16, "o_groups": 1, "sliding_window": 6, "index_topk": 3},
        "num_hidden_layers": 3,
        "layer_types": [
            "sliding_attention",
            "heavily_compressed_attention",
            "compressed_sparse_attention",
        ],
        "compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 8},
    },
    "minimax_m3_vl_text": {
        **{**SMALL, "num_local_experts": 4, "num_experts_per_tok": 2, "rotary_dim": 16},
        **{"dense_intermediate_size": 32, "shared_intermediate_size": 16, "index_head_dim": 32},
        **{"index_n_heads": 2, "index_block_size": 4, "index_topk_blocks": 3},
        # The oldest indexer also scores padding, whose states differ after the first layer.
        "layer_types": ["minimax_m3_sparse", "full_attention"]
        if IS_OLDEST
        else ["indexed_attention"] * 2,
    },
    # It passes no `indices`, but builds its mask from them.
    "kolibri1_1": {
        **{**SMALL, "num_experts": 4, "moe_intermediate_size": 16, "num_experts_per_tok": 2},
        **{"shared_expert_intermediate_size": 16, "mlp_only_intermediate_size": 16},
        **{"index_topk": 8, "index_pool_size": 16, "index_compression": 2, "index_num_heads": 2},
        **{"index_num_local_tokens": 2, "index_num_sink_tokens": 2},
        "layer_types": ["indexed_attention"] * 2,
    },
    "qwen4_text": {
        **{**SMALL, "hc_lowrank": 8, "indexer_head_dim": 32, "indexer_budget": 8},
        "layer_types": ["indexed_attention"] * 2,
    },
}
FAMILIES = ["deepseek_v32", "deepseek_v4", "minimax_m3_vl_text"]


def twins(name, place):
    """(on attnc, on eager attention), with the same random weights."""
    if name not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this release of transformers lacks {name}")
    config = transformers.AutoConfig.for_model(name, **copy.deepcopy(MODELS[name]))
    ours, eager = (
        transformers.AutoModelForCausalLM.from_config(
            copy.deepcopy(config), attn_implementation=attention, experts_implementation="eager"
        )
        for attention in ("attnc", "eager")
    )
    for title, parameter in eager.named_parameters():
        if "sinks" in title:
            torch.nn.init.normal_(parameter)
    ours.load_state_dict(eager.state_dict())
    return ours.to(place).eval(), eager.to(place).eval()


@pytest.fixture
def calls(monkeypatch):
    """For each call of attnc, the keys in a block of its lists. No call may read a dense mask."""
    sizes, attend = [], attnc._dispatch.attend

    def recording(source, q, k, v, **options):
        sizes.append(options.get("lists.block_kv"))
        shapes = [getattr(x, "shape", ())[-2:] for x in options["bind"].values()]
        assert q.shape[1] <= 2 or (q.shape[1], k.shape[1]) not in shapes
        return attend(source, q, k, v, **options)

    monkeypatch.setattr(attnc._dispatch, "attend", recording)
    return sizes


def blocks_of(name):
    minimax = [4, None if IS_OLDEST else 4]
    return {"deepseek_v4": [None, None, 1], "minimax_m3_vl_text": minimax}.get(name, [1, 1])


@pytest.mark.parametrize("name", MODELS)
def test_a_padded_batch_and_its_gradients(place, name, calls):
    inputs = tokens(place, 37, padding=(0, 3))
    inputs["attention_mask"][0, [9, 35, 36]] = 0
    assert_same(*(results(x, inputs, inputs["attention_mask"]) for x in twins(name, place)))
    assert calls == blocks_of(name)


@pytest.mark.parametrize(
    ("name", "cache"),
    [*((name, "dynamic") for name in MODELS), (FAMILIES[0], "static"), (FAMILIES[2], "static")],
)
def test_generation(place, name, cache, calls):
    """The prompt has fewer keys than a query may choose, and the text more."""
    inputs = tokens(place, 5, padding=(0, 2))
    options = {"cache_implementation": cache, "disable_compile": True}
    assert_same(*(generated(model, inputs, 14, **options) for model in twins(name, place)))
    assert calls == blocks_of(name) * 14


@pytest.mark.parametrize("name", FAMILIES)
def test_a_prompt_in_chunks(place, name, calls):
    ids, found = tokens(place, 37)["input_ids"], []
    for model in twins(name, place):
        cache = transformers.DynamicCache(config=model.config)
        with torch.no_grad():
            logits = [model(x, past_key_values=cache).logits for x in ids.split([1, 19, 17], 1)]
        found.append({"logits": torch.cat(logits, 1)})
    assert_same(*found)
    assert calls[-len(blocks_of(name)) :] == blocks_of(name)


@pytest.mark.parametrize("name", FAMILIES)
def test_activation_checkpointing(place, name):
    inputs, models = tokens(place, 21) | {"use_cache": False}, twins(name, place)
    models[0].train().gradient_checkpointing_enable()
    assert_same(*(results(model, inputs) for model in models))


@pytest.mark.parametrize("name", FAMILIES)
def test_a_compiled_layer(place, name):
    inputs, (ours, eager) = tokens(place, 21, padding=(0, 3)), twins(name, place)
    torch.compiler.reset()
    for layer in ours.model.layers:
        layer.self_attn.compile(backend="aot_eager", fullgraph=True)
    inputs["use_cache"] = False
    assert_same(*(results(x, inputs, inputs["attention_mask"]) for x in (ours, eager)))


@pytest.mark.parametrize("name", FAMILIES[:2])
def test_no_dense_mask_is_built_for_attention(place, name, monkeypatch):
    ours, _ = twins(name, place)
    for builder in ("build_selection_mask", *["eager_mask"] * (name == "deepseek_v4")):
        monkeypatch.setattr(transformers.masking_utils, builder, None, raising=False)
    assert ours(**tokens(place, 21)).logits.isfinite().all()


def test_deepseek_v4_with_a_window_to_both_sides_takes_no_lists(place, calls):
    inputs, models = tokens(place, 21), twins("deepseek_v4", place)
    for model in models:
        model.config.is_causal = False
    assert_same(*(results(model, inputs) for model in models))
    assert calls == [None] * 3


@pytest.mark.skipif(IS_OLDEST, reason="its indexers do not know packed sequences")
def test_packed_sequences(place, calls):
    starts = torch.tensor([0, 20, 21, 37], dtype=torch.int32, device=place)
    inputs = {"input_ids": tokens(place, 37)["input_ids"][:1], "use_cache": False}
    inputs |= {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts}
    inputs["position_ids"] = torch.cat([torch.arange(n) for n in (20, 1, 16)])[None].to(place)
    assert_same(*(results(model, inputs) for model in twins("deepseek_v32", place)))
    assert calls == [1, 1]
