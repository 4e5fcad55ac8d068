"""Starts the real vLLM, on a GPU if there is one, and counts what attnc does in it."""

# ruff: noqa: E402

import collections
import contextlib
import functools
import importlib.util
import shutil
from pathlib import Path

import pytest

HAS_GPU = shutil.which("nvidia-smi") is not None
if importlib.util.find_spec("vllm") is None:
    pytest.skip("needs vLLM", allow_module_level=True)
if not HAS_GPU:
    import simulated  # noqa: F401

import models
import torch
import vllm
from vllm.model_executor.models import registry

import attnc

# vLLM would start a process to look at each model's class, which takes longer than a test.
registry._run_in_subprocess = lambda function: function()

if not HAS_GPU:  # once, and not in each test's process
    for name in ("entrypoints.llm", "v1.worker.gpu.model_runner", "model_executor.models.llama"):
        importlib.import_module(f"vllm.{name}")
    importlib.import_module("transformers.models.llama.modeling_llama")

COUNTS = collections.Counter()


def count(owner, name, label):
    function = getattr(owner, name)

    @functools.wraps(function)
    def counted(*args, **kwargs):
        COUNTS[label] += 1
        return function(*args, **kwargs)

    setattr(owner, name, counted)


count(attnc._kernel.Kernel, "_load", "loads")
count(attnc._native, "compile", "compiles")
count(attnc.Attention, "__call__", "calls")
count(attnc.Attention, "plan", "plans")
count(torch.cuda.CUDAGraph, "replay", "replays")


def start(folder, dtype, graphs="NONE", sizes=(2, 4), **options):
    """Piecewise graphs bring `torch.compile` with them."""
    compilation = {"mode": 3 if "PIECEWISE" in graphs else 0, "cudagraph_mode": graphs}
    if graphs != "NONE":
        compilation["cudagraph_capture_sizes"] = list(sizes)
    if not HAS_GPU:
        compilation["custom_ops"] = ["none"]
    defaults = {
        "attention_backend": "ATTNC",
        "skip_tokenizer_init": not Path(folder, "tokenizer.json").exists(),
        # Layers that share another's cache have weights that transformers does not save.
        "model_loader_extra_config": {"enable_weights_track": False},
        "block_size": 16,
        "max_model_len": 160,
        "max_num_seqs": 4,
        "max_num_batched_tokens": 48,
        "kv_cache_memory_bytes": 2**21,
        "gpu_memory_utilization": 0.02,
    }
    return vllm.LLM(
        str(folder), dtype=dtype, compilation_config=compilation, **{**defaults, **options}
    )


@contextlib.contextmanager
def serving():
    """Nothing may be compiled or loaded after start-up, and no row may meet a fault."""
    assert COUNTS["loads"]
    COUNTS.clear()
    yield
    assert (COUNTS["compiles"], COUNTS["loads"]) == (0, 0), COUNTS
    assert COUNTS["calls"] or COUNTS["replays"]
    faults = attnc.take_faults()
    assert not faults, faults


def generate(llm, prompts, lengths=None):
    """Requests end at different times, so that batches mix prefill with decoding."""
    greedy = functools.partial(
        vllm.SamplingParams, temperature=0, logprobs=0, ignore_eos=True, detokenize=False
    )
    prompts = [{"prompt_token_ids": x} if isinstance(x, list) else x for x in prompts]
    lengths = lengths or range(4, 4 + len(prompts))
    return llm.generate(prompts, [greedy(max_tokens=n) for n in lengths], use_tqdm=False)


def answer_of(result):
    """The tokens, and their log-probabilities."""
    (output,) = result.outputs
    tokens = list(output.token_ids)
    return tokens, torch.tensor(
        [x[t].logprob for t, x in zip(tokens, output.logprobs, strict=True)]
    )


def error_of(results, reference):
    """The worst of a log-probability's error, and half of how far a token is from the best.

    `reference(prompt, tokens)` continues from the engine's tokens, so a near tie does not spread.
    """
    errors = []
    for result in results:
        tokens, got = answer_of(result)
        rows = reference(list(result.prompt_token_ids), tokens)
        wanted = rows[range(len(tokens)), tokens]
        errors += [(got - wanted).abs(), (rows.amax(-1) - wanted) / 2]
    return float(torch.cat(errors).max())


def check(llm, model, tolerance, prompts=None):
    with serving():
        results = generate(llm, prompts or models.prompts())
    error = error_of(results, functools.partial(models.log_probabilities, model))
    print(f"error {error:.4f}, {dict(COUNTS)}")
    assert error < tolerance, f"a log-probability is off by {error:.4f}"
    return results


def check_alone(llm, results):
    """Each request must give the same bits when it is served alone."""
    for result in results:
        tokens, log_probabilities = answer_of(result)
        (alone,) = generate(llm, [list(result.prompt_token_ids)], [len(tokens)])
        assert answer_of(alone)[0] == tokens
        assert torch.equal(answer_of(alone)[1], log_probabilities)
