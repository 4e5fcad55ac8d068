"""Gives DeepSeek V3.2 the same choice of keys in vLLM and in transformers.

vLLM's indexer needs DeepGEMM and compiled ops, and scores in FP8, so it would break near ties in
another way. Here a layer's choice is a random function of the query's position.
"""

import sys
from unittest.mock import MagicMock

import models
import torch
from vllm.model_executor.layers import sparse_attn_indexer
from vllm.model_executor.models import deepseek_v2, registry
from vllm.model_executor.models.utils import extract_layer_index
from vllm.v1.attention.backends.mla import indexer


def choices(layers, length):
    """[layers, positions, chosen]: earlier keys in no order, then -1."""
    scores = torch.rand(layers, length, length, generator=torch.Generator().manual_seed(2)) + 1
    best = scores.tril().topk(models.CHOSEN)
    return best.indices.masked_fill(best.values == 0, -1).int()


def replace(model, device):
    table = choices(model.config.num_hidden_layers, model.config.max_position_embeddings)
    for layer, chosen in zip(model.model.layers, table, strict=True):
        layer.self_attn.indexer.forward = in_transformers(chosen)
    on_device = table.to(device)

    def choose(module, positions):
        chosen = on_device[extract_layer_index(module.prefix)].index_select(0, positions)
        module.topk_indices_buffer[: len(chosen)] = chosen

    sparse_attn_indexer.has_deep_gemm = lambda: True  # which its constructor demands
    indexer.has_deep_gemm = lambda: False
    deepseek_v2.Indexer.forward = lambda self, hidden, q, positions, *_: choose(self, positions)
    if registry._VLLM_MODELS["DeepseekV32ForCausalLM"][0] != "deepseek_v2":
        in_fused_layer(choose)


def in_transformers(chosen):
    def forward(hidden_states, *_, **__):
        rows = chosen[None, : hidden_states.shape[1]]
        return torch.where(rows < 0, rows[..., :1], rows)  # Release 5.17 knows no -1.

    return forward


def in_fused_layer(choose):
    """Later releases of vLLM call the indexer's kernels from the attention layer."""
    from vllm.models.deepseek_v32 import attention  # noqa: PLC0415 - vLLM 0.26 lacks it

    # Its Triton kernel then serves in the place of one that needs CUTLASS.
    absent = MagicMock(is_fused_q_cutedsl_supported=lambda *_, **__: False)
    sys.modules["vllm.models.deepseek_v32.nvidia.ops.fused_q_cutedsl"] = absent
    attend = attention.DeepseekV32Attention._sparse_indexer_and_attn

    def after_choosing(layer, positions, *arguments):
        choose(layer.indexer, positions)
        attend(layer, positions, *arguments)

    attention.sparse_attn_indexer = lambda *_, **__: None
    attention.DeepseekV32Attention._sparse_indexer_and_attn = after_choosing
