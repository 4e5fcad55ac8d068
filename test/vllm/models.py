"""Tiny random models, and what transformers computes with them in fp32."""

import safetensors.torch
import torch
import transformers
from transformers import AttentionInterface

VOCABULARY, HEADS, WINDOW, CHOSEN = 256, 4, 24, 16
SIZES = dict(  # noqa: C408
    vocab_size=VOCABULARY,
    hidden_size=128,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=HEADS,
    max_position_embeddings=512,
    initializer_range=0.1,
)
GROUPED = {**SIZES, "num_key_value_heads": 2, "head_dim": 64}
# vLLM knows only DeepSeek's own sizes. No layer has experts, which need compiled ops.
LATENT = {
    **{**SIZES, "num_key_value_heads": HEADS, "first_k_dense_replace": 2, "q_lora_rank": 64},
    **{"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128},
    "initializer_range": 0.05,
}
CONFIGS = {
    "deepseek_v3": lambda: transformers.DeepseekV3Config(**LATENT),
    "deepseek_v32": lambda: transformers.DeepseekV32Config(
        **LATENT, index_topk=CHOSEN, index_n_heads=2
    ),
    "llama": lambda: transformers.LlamaConfig(**GROUPED),
    # A window in one of two layers, and a cap that is low enough to matter.
    "gemma2": lambda: transformers.Gemma2Config(
        **GROUPED, sliding_window=WINDOW, query_pre_attn_scalar=16, attn_logit_softcapping=2.0
    ),
    # ALiBi.
    "bloom": lambda: transformers.BloomConfig(
        vocab_size=VOCABULARY, hidden_size=128, n_layer=2, n_head=HEADS, initializer_range=0.1
    ),
    # The last two layers read the caches of the first two.
    "gemma3n": lambda: transformers.Gemma3nTextConfig(
        **{**GROUPED, "num_hidden_layers": 4, "head_dim": 32, "initializer_range": 0.03},
        layer_types=["sliding_attention", "full_attention"] * 2,
        num_kv_shared_layers=2,
        sliding_window=WINDOW,
        vocab_size_per_layer_input=VOCABULARY,
        hidden_size_per_layer_input=16,
        laurel_rank=8,
        activation_sparsity_pattern=[0.0] * 4,
    ),
    # An encoder, with a window to both sides in one of two layers.
    "modernbert": lambda: transformers.ModernBertConfig(
        **SIZES,
        local_attention=WINDOW,
        global_attn_every_n_layers=2,
        **{f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "cls", "sep")},
    ),
    # An encoder of one second of sound, and a decoder that attends to it.
    "whisper": lambda: transformers.WhisperConfig(
        vocab_size=VOCABULARY,
        d_model=128,
        max_source_positions=50,
        max_target_positions=160,
        init_std=0.1,
        **{f"{side}_layers": 1 + (side == "decoder") for side in ("encoder", "decoder")},
        **{f"{side}_attention_heads": HEADS for side in ("encoder", "decoder")},
        **{f"{side}_ffn_dim": 128 for side in ("encoder", "decoder")},
        **{f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "decoder_start")},
        begin_suppress_tokens=None,
    ),
}
KINDS = {"modernbert": "AutoModel", "whisper": "AutoModelForSpeechSeq2Seq"}


def make(name, folder, dtype):
    torch.manual_seed(0)
    kind = getattr(transformers, KINDS.get(name, "AutoModelForCausalLM"))
    model = kind.from_config(CONFIGS[name](), attn_implementation="eager").to(dtype).eval()
    model.save_pretrained(folder)
    if name in KINDS:  # vLLM does not start these without a tokenizer
        words = ["<|endoftext|>", *map(str, range(1, VOCABULARY))]
        tokenizer = transformers.WhisperTokenizer({x: i for i, x in enumerate(words)}, [])
        tokenizer.save_pretrained(folder)
    return model.float().requires_grad_(False)


def make_eagle(folder, dtype):
    """One layer without its first norm, after a projection of the token and the model's state."""
    config = transformers.LlamaConfig(**{**GROUPED, "num_hidden_layers": 1})
    weights = transformers.LlamaModel(config).state_dict()
    del weights["norm.weight"], weights["layers.0.input_layernorm.weight"]
    weights["fc.weight"] = 0.1 * torch.randn(config.hidden_size, 2 * config.hidden_size)
    config.architectures = ["LlamaForCausalLM"]
    config.save_pretrained(folder)
    weights = {name: x.to(dtype) for name, x in weights.items()}
    safetensors.torch.save_file(weights, folder / "model.safetensors")


def prompts():
    """More than an engine has slots for. Some need several chunks, and every other shares 34."""
    generator = torch.Generator().manual_seed(1)

    def tokens(count):
        return torch.randint(3, VOCABULARY, (count,), generator=generator).tolist()

    shared = tokens(34)
    return [shared * (i % 2) + tokens(n) for i, n in enumerate((70, 5, 1, 9, 20, 3, 33))]


def log_probabilities(model, prompt, tokens, name="input_ids", **inputs):
    """Of all that could have been in the place of each of `tokens`."""
    logits = model(**{name: torch.tensor([prompt + tokens])}, **inputs, use_cache=False).logits
    return logits[0, len(prompt) - 1 : -1].log_softmax(-1)


def change_attention(model, stored=None, score=None, sinks=None):
    """Gives a Llama another causal attention.

    `stored(x, name)` is K or V as the cache keeps it, and `score(s, layer, h, q, kv)` the logits.
    """

    def attention(layer, q, k, v, mask, scaling, **_):
        if stored:
            k, v = stored(k, "k"), stored(v, "v")
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        s, at = q @ k.mT * scaling, torch.arange(q.shape[2])
        if score:
            s = score(s, layer.layer_idx, torch.arange(HEADS)[:, None, None], at[:, None], at)
        s = s.masked_fill(at > at[:, None], -torch.inf)
        if sinks is not None:
            s = torch.cat([s, sinks[:, None, None].expand(*s.shape[:3], 1)], -1)
        return (s.softmax(-1)[..., : len(at)] @ v).transpose(1, 2), None

    AttentionInterface.register("changed", attention)
    model.set_attn_implementation("changed")
