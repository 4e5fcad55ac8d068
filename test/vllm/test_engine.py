"""The engine's ways of running a model."""

import os

import engine
import models
import pytest
import torch
from engine import COUNTS
from torch import float16

TOLERANCE = 0.03


@pytest.mark.parametrize(
    ("graphs", "sizes"),
    [("FULL_DECODE_ONLY", (2, 4)), ("FULL", (3, 24, 48))],
    ids=["decode", "all"],
)
def test_full_cuda_graphs(tmp_path, graphs, sizes):
    """Batches are padded to those sizes, and their lengths are not those of the capture."""
    model = models.make("llama", tmp_path, float16)
    llm = engine.start(tmp_path, float16, graphs, sizes)
    engine.check(llm, model, TOLERANCE)
    assert COUNTS["replays"] >= 8


@pytest.mark.skipif(not engine.HAS_GPU, reason="needs a GPU")
def test_vllms_default_of_compiled_pieces_and_full_graphs(tmp_path):
    model = models.make("llama", tmp_path, float16)
    engine.check(
        engine.start(tmp_path, float16, "FULL_AND_PIECEWISE", (2, 4, 48)), model, TOLERANCE
    )
    assert COUNTS["replays"] >= 8


def test_eagle_shares_the_models_metadata(tmp_path):
    """Its random drafts are rejected, so the model's cache is written over again and again."""
    model = models.make("llama", tmp_path, float16)
    models.make_eagle(tmp_path / "eagle", float16)
    draft = {"method": "eagle", "model": str(tmp_path / "eagle"), "num_speculative_tokens": 2}
    draft["attention_backend"] = "ATTNC"
    llm = engine.start(tmp_path, float16, "FULL_DECODE_ONLY", (3, 12), speculative_config=draft)
    engine.check(llm, model, TOLERANCE)
    assert COUNTS["replays"] >= 16


def test_a_draft_that_is_the_model_itself_is_nearly_always_accepted(tmp_path):
    """A draft's attention shows in nothing else."""
    model = models.make("llama", tmp_path, float16)
    draft = {"method": "draft_model", "model": str(tmp_path), "num_speculative_tokens": 3}
    draft["attention_backend"] = "ATTNC"
    llm = engine.start(
        tmp_path,
        float16,
        "FULL_DECODE_ONLY",
        (4, 16),
        speculative_config=draft,
        disable_log_stats=False,
    )
    engine.check(llm, model, TOLERANCE)
    counts = {x.name: getattr(x, "value", None) for x in llm.get_metrics()}
    drafted, accepted = (counts[f"vllm:spec_decode_num_{x}_tokens"] for x in ("draft", "accepted"))
    assert accepted >= 0.8 * drafted > 20


def test_batch_invariance(tmp_path):
    """Alone, each prompt is cut into other chunks, and some come from the prefix cache."""
    os.environ["VLLM_BATCH_INVARIANT"] = "1"
    model = models.make("llama", tmp_path, float16)
    llm = engine.start(tmp_path, float16, additional_config={"attnc": {"split_size": 64}})
    engine.check_alone(llm, engine.check(llm, model, TOLERANCE)[:3])


PROGRAM = '''"""The first keys and a recent window, with a bias for each head."""
recent: i32
bias: f32[heads]

def mask(b, h, q, kv):
    return kv < 4 or q - kv < recent

def score(s, b, h, q, kv):
    return s + bias[h] * (kv % 3)
'''
BIAS = torch.tensor([1.0, -2.0, 0.5, 0.0])


def streaming(folder):
    """The `additional_config` that runs PROGRAM in the second layer."""
    (path := folder / "streaming.attn").write_text(PROGRAM)
    bind = {"recent": 10, "bias": BIAS.tolist()}
    return {"attnc": {"program": str(path), "bind": bind, "layers": [1]}}


def streaming_score(s, layer, h, q, kv):
    changed = (s + BIAS[h] * (kv % 3)).masked_fill((kv >= 4) & (q - kv >= 10), -torch.inf)
    return changed if layer == 1 else s


def test_a_users_program(tmp_path):
    model = models.make("llama", tmp_path, float16)
    models.change_attention(model, score=streaming_score)
    llm = engine.start(tmp_path, float16, "FULL_DECODE_ONLY", additional_config=streaming(tmp_path))
    engine.check(llm, model, TOLERANCE)
