"""Multi-head latent attention, over all keys and over chosen ones, against transformers."""

import os

import engine
import indexer
import models
import pytest
import torch
from engine import COUNTS
from test_engine import streaming, streaming_score
from torch import float16

TOLERANCE = 0.01


def test_mixed_batches_share_a_plan_and_are_batch_invariant(tmp_path):
    os.environ["VLLM_BATCH_INVARIANT"] = "1"
    model = models.make("deepseek_v3", tmp_path, float16)
    llm = engine.start(tmp_path, float16, additional_config={"attnc": {"split_size": 64}})
    results = engine.check(llm, model, TOLERANCE)
    assert max(x.num_cached_tokens for x in results) == 32
    assert COUNTS["calls"] == 2 * COUNTS["plans"]
    engine.check_alone(llm, results[:2])


def test_an_fp8_cache_and_a_users_program_in_full_graphs(tmp_path):
    """The reference rounds the cache alike, but some of it falls on the other side of a tie."""
    model, scale = models.make("deepseek_v3", tmp_path, float16), 0.02

    def stored(x):
        return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale

    def with_stored_rotary_part(x, name):
        return x if name == "v" else torch.cat([x[..., :-64], stored(x[..., -64:])], -1)

    def set_scale(served):
        """In place, since the graphs have been captured."""
        for layer in served.modules():
            if hasattr(layer, "_k_scale"):
                layer._k_scale.fill_(scale)

    for layer in model.model.layers:
        layer.self_attn.kv_a_layernorm.register_forward_hook(lambda _, __, x: stored(x))
    models.change_attention(model, stored=with_stored_rotary_part, score=streaming_score)
    llm = engine.start(
        tmp_path,
        float16,
        "FULL",
        (3, 48),
        kv_cache_dtype="fp8",
        additional_config=streaming(tmp_path),
    )
    llm.apply_model(set_scale)
    engine.check(llm, model, 4 * TOLERANCE)
    assert COUNTS["replays"] >= 8


def test_rows_in_fp8_that_hold_their_scales(tmp_path):
    model = models.make("deepseek_v3", tmp_path, float16)

    def stored(x):
        groups = x.unflatten(-1, (4, 128))
        scales = groups.abs().amax(-1, keepdim=True) / 448
        return ((groups / scales).to(torch.float8_e4m3fn).float() * scales).flatten(-2)

    for layer in model.model.layers:
        layer.self_attn.kv_a_layernorm.register_forward_hook(lambda _, __, x: stored(x))
    llm = engine.start(tmp_path, float16, "FULL_DECODE_ONLY", (3,), kv_cache_dtype="fp8_ds_mla")
    engine.check(llm, model, 4 * TOLERANCE)
    assert COUNTS["replays"] >= 3


def test_chosen_keys(tmp_path):
    """It has few tokens, since Triton's interpreter runs this model's kernels in later releases."""
    model = models.make("deepseek_v32", tmp_path, float16)
    indexer.replace(model, "cuda" if engine.HAS_GPU else "cpu")
    llm = engine.start(
        tmp_path, float16, "FULL_DECODE_ONLY", (3,), block_size=None, max_num_batched_tokens=24
    )
    long, *others = models.prompts()
    results = engine.check(llm, model, TOLERANCE, [others[1], long, long[:67], others[0][-5:]])
    assert max(x.num_cached_tokens for x in results) == 64
    assert COUNTS["replays"] >= 3


@pytest.mark.skipif(not engine.HAS_GPU, reason="needs a GPU")
def test_vllms_default_of_compiled_pieces_and_full_graphs(tmp_path):
    model = models.make("deepseek_v3", tmp_path, float16)
    llm = engine.start(tmp_path, float16, "FULL_AND_PIECEWISE", (2, 4, 48))
    engine.check(llm, model, TOLERANCE)
    assert COUNTS["replays"] >= 8
