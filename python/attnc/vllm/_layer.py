"""One attention layer of a model that vLLM serves."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers import attention
from vllm.v1.attention.backend import AttentionImpl

from attnc._native import Error
from attnc._program import Attention
from attnc._writer import write_cache
from attnc.vllm import _cache, _source
from attnc.vllm._settings import settings_of
from attnc.vllm._step import WORKSPACES, AttncMetadata, Memory, largest_step


class _Variant(NamedTuple):
    """A layer's program for causal steps, or for the others."""

    attend: Attention
    key: Hashable
    """Layers with equal keys share a plan."""
    plan_bytes: int
    """For the largest step."""


class AttncImpl(AttentionImpl):
    supports_dcp = False

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = "decoder",
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        use_alibi_sqrt: bool = False,
    ) -> None:
        self.num_heads, self.num_kv_heads = num_heads, num_kv_heads or num_heads
        self.head_size, self.scale, self.attn_type = head_size, float(scale), attn_type
        self.kv_cache_dtype, self.sinks = kv_cache_dtype, sinks
        self._is_paged = attn_type in ("decoder", "encoder_decoder")
        self._window = None if attn_type == "encoder_decoder" else sliding_window
        self._cap, self._slopes = logits_soft_cap or 0, alibi_slopes
        self._alibi = None if alibi_slopes is None else "sqrt" if use_alibi_sqrt else "linear"
        self._config = get_current_vllm_config()
        self._settings = settings_of(self._config)
        self._variants: dict[bool, _Variant] = {}

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        """A model without a cache may make no forward pass until its first request."""
        if self._is_paged or self._variants:
            return
        layers = self._config.compilation_config.static_forward_context.values()
        (layer,) = (x for x in layers if getattr(x, "impl", None) is self)
        self._start(
            layer, torch.empty(0, dtype=act_dtype, device=self._config.device_config.device)
        )
        # Sleep mode may discard what is allocated beside the weights, so only the kernels stay.
        self._variants.clear()

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if not self._is_paged:
            return
        if (count := slot_mapping.shape[0]) != key.shape[0]:
            count = min(count, key.shape[0])  # vLLM pads either for its graphs
            key, value, slot_mapping = key[:count], value[:count], slot_mapping[:count]
        k, v, scales = self._cached(layer, kv_cache)
        write_cache(key, value, k, v, slots=slot_mapping, page_layout="hnd", **scales)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: AttncMetadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        """Rows after the last request need no slicing off: they belong to no sequence."""
        if not self._variants:
            self._start(layer, query)
        if (step := attn_metadata) is None:  # vLLM is measuring memory
            return output.zero_()
        causal = step.causal and self.attn_type == "decoder"
        attend, plan_key, plan_bytes = self._variants.get(causal) or self._add(layer, query, causal)
        k, v, keywords = self._operands(layer, key, value, kv_cache, step)
        shared = step.plans[plan_key]
        if shared.falls_to(self, step):
            shared.fill(attend, (query, k, v), keywords, plan_bytes, self._workspace)
        attend(query, k, v, out=output, plan=shared.plan, workspace=shared.workspace, **keywords)
        return output

    def _cached(self, layer: Any, kv_cache: Tensor) -> _cache.Cache:
        cache = _cache.views_of(kv_cache, self.kv_cache_dtype)
        if cache.scales or self.kv_cache_dtype not in _cache.FP8:
            return cache
        # A checkpoint's scales are read each time, since loading weights may replace them.
        return cache._replace(scales={"k_scale": layer._k_scale, "v_scale": layer._v_scale})

    def _operands(
        self, layer: Any, k: Tensor, v: Tensor, kv_cache: Tensor, step: AttncMetadata
    ) -> tuple[Tensor, Tensor, dict[str, Any]]:
        starts, longest = step.query_start_loc, step.max_query_len
        keywords = {**self._keywords, "cu_seqlens_q": starts, "max_q_len": longest}
        if not self._is_paged:
            # A step of tiny sequences must not stop to compile a kernel of its own.
            keywords.update(cu_seqlens_kv=starts, max_kv_len=longest, tiny_len=0)
            return k, v, keywords
        k, v, scales = self._cached(layer, kv_cache)
        keywords.update(
            scales, page_table=step.block_table, kv_lens=step.seq_lens, max_kv_len=step.max_seq_len
        )
        return k, v, keywords

    def _start(self, layer: Any, query: Tensor) -> None:
        """Compiles and allocates all that the layer will need.

        The first forward pass is the time for it: vLLM counts the memory that this pass takes, and
        its sleep mode does not discard it.
        """
        device, self._user = query.device, self._user_program(layer)
        self._workspace = WORKSPACES.setdefault(device, Memory())
        bind = (
            _source.user_bindings(self._user, self._settings.bind, device)
            if self._user.text
            else {}
        )
        if self._window is not None:
            bind["vllm_window"] = self._window
        if self._slopes is not None:
            bind["vllm_slopes"] = torch.as_tensor(self._slopes, dtype=torch.float32, device=device)
        if self.sinks is not None:
            bind["vllm_sinks"] = self.sinks
        splits = self._settings.split_keywords()
        # With `decode` given, no shape can choose another kernel.
        decode = self._is_paged or bool(splits)
        self._keywords: dict[str, Any] = {"scale": self.scale, "decode": decode, **splits}
        if bind:
            self._keywords["bind"] = bind
        if self._is_paged:
            self._keywords["page_layout"] = "hnd"
        if self.attn_type == "decoder":
            self._keywords["align"] = "end"
            self._add(layer, query, True)
        if (
            self.attn_type != "decoder"
            or self._config.attention_config.use_non_causal
            or isinstance(layer, attention.PrefillPrefixLMAttention)
        ):
            self._add(layer, query, False)

    def _user_program(self, layer: Any) -> _source.UserProgram:
        if self.attn_type == "encoder_decoder":
            return _source.UserProgram()
        user = self._settings.program_for(self._config, layer.layer_name, self.num_heads)
        if user.text and isinstance(layer, attention.ChunkedLocalAttention):
            raise Error(
                f"vLLM restarts the positions of {layer.layer_name} in each chunk, so it cannot run"
                f" {self._settings.program}; leave it out of attnc's layers"
            )
        return user

    def _add(self, layer: Any, query: Tensor, causal: bool) -> _Variant:
        """Prepares for the largest step that the scheduler can make."""
        text = _source.source(
            causal, self._window is not None, self._cap, self._alibi, self.sinks, self._user
        )
        attend, step = _source.compiled(text), largest_step(self._config, query.device)
        q = query.new_zeros(1, self.num_heads, self.head_size).expand(
            step.num_actual_tokens, -1, -1
        )
        new = q[:, : self.num_kv_heads]
        width = _cache.width_of(self.head_size, self.kv_cache_dtype)
        shape = 1, self.num_kv_heads, _cache.SMALLEST_PAGE, width
        page = query.new_empty(shape, dtype=_cache.FP8.get(self.kv_cache_dtype, query.dtype))
        self.do_kv_cache_update(layer, new, new, page, step.slot_mapping)

        k, v, keywords = self._operands(layer, new, new, page, step)
        attend.precompile(q, k, v, **keywords)
        if self._user.text:  # a call on empty sequences finds a wrong binding before a request does
            attend(q, k, v, **keywords)
        self._workspace.at_least(attend.workspace_size(q, k, v, **keywords), query.device)
        key = text, self._window, self.num_heads, self.num_kv_heads, self.head_size, k.dtype
        self._variants[causal] = _Variant(attend, key, attend.plan_size(q, k, v, **keywords))
        return self._variants[causal]
