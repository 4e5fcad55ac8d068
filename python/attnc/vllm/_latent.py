"""A layer of multi-head latent attention (MLA), over all keys or over those that an indexer chose.

vLLM moves the queries into the latent space and the output back. Between the two, all heads attend
to one row of the cache for each token, whose front is also the value.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.v1.attention.backend import MLAAttentionImpl

from attnc._native import Error
from attnc._options import BlockLists
from attnc._writer import write_cache
from attnc.vllm import _source
from attnc.vllm._cache import (
    LATENT_FP8,
    SCALED_ROW_BYTES,
    SCALED_ROWS,
    SMALLEST_PAGE,
    write_scaled_rows,
)
from attnc.vllm._settings import settings_of
from attnc.vllm._step import WORKSPACES, AttncMetadata, Memory, largest_step

_FOR_VLLM = frozenset(
    """attn_type index_group_builder kv_sharing_target_layer_name num_kv_heads q_lora_rank
    qk_head_dim qk_nope_head_dim qk_rope_head_dim v_head_dim""".split()
)
"""Arguments that concern only vLLM's own part of the layer, or its own kernels."""

Queries = Tensor | tuple[Tensor, Tensor]
"""Whole, or as their latent and their rotary part."""


class LatentImpl(MLAAttentionImpl):
    supports_dcp = supports_pcp = False

    def __init__(
        self,
        *,
        num_heads: int,
        head_size: int,
        scale: float,
        kv_cache_dtype: str,
        kv_lora_rank: int,
        kv_b_proj: Any,
        **others: Any,
    ) -> None:
        if unknown := sorted({name for name, x in others.items() if x is not None} - _FOR_VLLM):
            raise Error(f"attnc's latent attention does not apply {', '.join(unknown)}")
        self.num_heads, self.head_size, self.scale = num_heads, head_size, float(scale)
        self.kv_cache_dtype, self.kv_lora_rank = kv_cache_dtype, kv_lora_rank
        config = get_current_vllm_config()
        self._settings = settings_of(config)
        self._user = self._settings.program_for(config, kv_b_proj.prefix, num_heads)
        self._text = _source.source(True, user=self._user)
        self._attend = _source.compiled(self._text)
        self._bind: dict[str, Any] | None = None
        self._start(config)

    def _start(self, config: Any) -> None:
        """Compiles and allocates for the largest step. vLLM's run to measure memory skips MLA."""
        one = torch.ones((), dtype=torch.float32, device=config.device_config.device)
        device, dtype = one.device, config.model_config.dtype
        step = largest_step(config, device)
        self._workspace = WORKSPACES.setdefault(device, Memory())
        self._rows = WORKSPACES.setdefault((device, "rows"), Memory())
        out = self._out(step.num_actual_tokens, dtype, device)
        q = out.new_zeros(self.head_size).expand(*out.shape[:2], -1)
        row = out.new_zeros(1, self.head_size)
        width = SCALED_ROW_BYTES if self.kv_cache_dtype == SCALED_ROWS else self.head_size
        page = out.new_zeros(1, SMALLEST_PAGE, width).to(LATENT_FP8.get(self.kv_cache_dtype, dtype))
        parts = row[:, : self.kv_lora_rank], row[:, None, self.kv_lora_rank :]
        self.do_kv_cache_update(*parts, page, step.slot_mapping, self.kv_cache_dtype, one)

        qkv, keywords = self._call(q, out, page, step, one)
        self._attend.precompile(*qkv, **keywords)
        if self._user.text:  # a call on empty sequences finds a wrong binding before a request does
            self._attend(*qkv, **keywords)
        self._workspace.at_least(self._attend.workspace_size(*qkv, **keywords), device)
        self._plan_bytes = self._attend.plan_size(*qkv, **keywords)
        self._bind = None  # Sleep mode may discard what is allocated beside the weights.

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,
    ) -> None:
        if kv_cache.numel() == 0:  # vLLM is measuring memory
            return
        count = min(slot_mapping.numel(), kv_c_normed.shape[0])  # vLLM pads either for its graphs
        (pages, scales), rank = self._pages(kv_cache, k_scale), self.kv_lora_rank
        front, back = kv_c_normed[:count, None], k_pe[:count].flatten(1)[:, None]
        slots = slot_mapping.flatten()[:count]
        if self.kv_cache_dtype == SCALED_ROWS:
            write_scaled_rows(front, back, pages, slots)
        else:
            write_cache(front, back, pages[..., :rank], pages[..., rank:], slots=slots, **scales)

    def forward_mqa(
        self,
        q: Queries,
        kv_c_and_k_pe_cache: Tensor,
        attn_metadata: AttncMetadata,
        layer: Any,
    ) -> tuple[Tensor, None]:
        """The output lasts until the next layer's call."""
        first = q if isinstance(q, Tensor) else q[0]
        out = self._out(first.shape[0], first.dtype, first.device)
        qkv, keywords = self._call(q, out, kv_c_and_k_pe_cache, attn_metadata, layer._k_scale)
        self._run(qkv, keywords, attn_metadata)
        return out, None

    def _run(
        self, qkv: tuple[Tensor, Tensor, Tensor], keywords: dict[str, Any], step: AttncMetadata
    ) -> None:
        shared = step.plans[self._text, self.num_heads, self.head_size, qkv[1].dtype]
        if shared.falls_to(self, step):
            shared.fill(self._attend, qkv, keywords, self._plan_bytes, self._workspace)
        self._attend(*qkv, plan=shared.plan, workspace=shared.workspace, **keywords)

    def _lists(self, tokens: int) -> BlockLists | None:
        return None

    def _out(self, tokens: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        """In memory that all layers share, and that vLLM has counted."""
        size = tokens * self.num_heads * self.kv_lora_rank * dtype.itemsize
        rows = self._rows.at_least(size, device)[:size].view(dtype)
        return rows.view(tokens, self.num_heads, self.kv_lora_rank)

    def _pages(self, cache: Tensor, scale: Tensor) -> tuple[Tensor, dict[str, Any]]:
        """[pages, page size, 1, row], and its scales as keywords."""
        if (stored := LATENT_FP8.get(self.kv_cache_dtype)) is None:
            return cache[:, :, None], {}
        scales = {} if self.kv_cache_dtype == SCALED_ROWS else {"k_scale": scale, "v_scale": scale}
        return cache.view(stored)[:, :, None], scales

    def _call(
        self, q: Queries, out: Tensor, cache: Tensor, step: AttncMetadata, scale: Tensor
    ) -> tuple[tuple[Tensor, Tensor, Tensor], dict[str, Any]]:
        rank = self.kv_lora_rank
        q, tail = (q[..., :rank], q[..., rank:]) if isinstance(q, Tensor) else q
        if self._bind is None:
            given = self._settings.bind
            self._bind = (
                _source.user_bindings(self._user, given, q.device) if self._user.text else {}
            )
        pages, scales = self._pages(cache, scale)
        return (q, pages, pages[..., :rank]), {
            "q_tail": tail,
            "out": out,
            "scale": self.scale,
            "bind": self._bind,
            "decode": True,
            "align": "end",
            "cu_seqlens_q": step.query_start_loc,
            "max_q_len": step.max_query_len,
            "page_table": step.block_table,
            "kv_lens": step.seq_lens,
            "max_kv_len": step.max_seq_len,
            "block_lists": self._lists(q.shape[0]),
            **scales,
            **self._settings.split_keywords(),
        }


class SparseLatentImpl(LatentImpl):
    is_sparse, supports_dense_mha_prefill = True, False

    def __init__(
        self, *, indexer: Any = None, topk_indices_buffer: Tensor | None = None, **others: Any
    ) -> None:
        if indexer is None and topk_indices_buffer is None:
            raise Error("a sparse layer needs an indexer, or the keys that another layer's chose")
        self._indexer, self._buffer = indexer, topk_indices_buffer
        super().__init__(**others)

    @property
    def topk_indices_buffer(self) -> Any:
        """[tokens, any]: positions in the token's request, or -1. A draft's indexer changes it."""
        return self._buffer if self._indexer is None else self._indexer.topk_indices_buffer

    @topk_indices_buffer.setter
    def topk_indices_buffer(self, buffer: Tensor) -> None:
        self._indexer, self._buffer = None, buffer

    def record_logical_topk_ready(self) -> None:
        """vLLM's back ends start to look up pages here. attnc's kernel does that itself."""

    def _run(
        self, qkv: tuple[Tensor, Tensor, Tensor], keywords: dict[str, Any], step: AttncMetadata
    ) -> None:
        """Each layer has its own lists, so none can share a plan."""
        size = self._attend.workspace_size(*qkv, **keywords)
        self._attend(*qkv, workspace=self._workspace.at_least(size, qkv[0].device), **keywords)

    def _lists(self, tokens: int) -> BlockLists | None:
        return BlockLists((1, 1), partial_indices=self.topk_indices_buffer[:tokens, None])
