"""What the layers of one step share: the batch's description, the plans and the workspace."""

import weakref
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.config import CUDAGraphMode
from vllm.forward_context import get_forward_context
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder

from attnc._native import Error
from attnc._plan import Plan
from attnc._program import Attention
from attnc.vllm._cache import SMALLEST_PAGE


class Memory:
    """Bytes on the device that are never freed while their owner lives, as graphs need."""

    def __init__(self) -> None:
        self._buffers: list[Tensor] = []

    def at_least(self, size: int, device: torch.device) -> Tensor:
        if not self._buffers or self._buffers[-1].numel() < size:
            self._buffers.append(torch.empty(size, dtype=torch.uint8, device=device))
        return self._buffers[-1]


WORKSPACES: "weakref.WeakValueDictionary[Hashable, Memory]" = weakref.WeakValueDictionary()
"""Layers run in turn, so all those on a device share one."""


class SharedPlan:
    """The plan of the layers that have one mask.

    The first of them fills it in each forward pass. A CUDA graph thus holds the filling too, with
    the shapes and bounds that it captured, and a replay needs nothing from the host.
    """

    plan: Plan
    workspace: Tensor

    def __init__(self) -> None:
        self.memory = Memory()
        self._pass: Any = None
        self._step: Any = None
        self._filler: Any = None

    def falls_to(self, layer: object, step: "AttncMetadata") -> bool:
        """Whether `layer` must fill the plan now."""
        current = get_forward_context()
        # vLLM may run a step's metadata twice, or change its tensors between a draft's passes.
        if current is self._pass and step is self._step and layer is not self._filler:
            return False
        self._pass, self._step, self._filler = current, step, layer
        return True

    def fill(
        self,
        attend: Attention,
        qkv: tuple[Tensor, Tensor, Tensor],
        keywords: dict[str, Any],
        plan_bytes: int,
        workspace: Memory,
    ) -> None:
        """`plan_bytes` serve the scheduler's largest step."""
        # Some layers split requests into more sequences than the scheduler's limit.
        size, device = max(plan_bytes, attend.plan_size(*qkv, **keywords)), qkv[0].device
        self.plan = Plan(memory=self.memory.at_least(size, device))
        self.workspace = workspace.at_least(attend.workspace_size(*qkv, **keywords), device)
        attend.plan(*qkv, into=self.plan, **keywords)


@dataclass
class AttncMetadata:
    """It has the names that vLLM's own back ends use, since some models read them."""

    num_actual_tokens: int
    query_start_loc: Tensor
    seq_lens: Tensor
    max_query_len: int
    max_seq_len: int
    block_table: Tensor
    slot_mapping: Tensor
    causal: bool
    plans: defaultdict[Hashable, SharedPlan]


def largest_step(config: Any, device: torch.device) -> AttncMetadata:
    """It has the shapes and bounds of the scheduler's largest, but its sequences are empty."""
    tokens = config.scheduler_config.max_num_batched_tokens
    requests, length = config.scheduler_config.max_num_seqs, config.model_config.max_model_len

    def zeros(*shape: int) -> Tensor:
        return torch.zeros(shape, dtype=torch.int32, device=device)

    table, slots = zeros(requests, -(-length // SMALLEST_PAGE)), zeros(1).long() - 1
    bounds = min(tokens, length), length
    return AttncMetadata(
        tokens, zeros(requests + 1), zeros(requests), *bounds, table, slots, True, defaultdict()
    )


class AttncMetadataBuilder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._plans: defaultdict[Hashable, SharedPlan] = defaultdict(SharedPlan)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> AttncMetadata:
        batch = common_attn_metadata
        return AttncMetadata(
            batch.num_actual_tokens,
            batch.query_start_loc,
            batch.seq_lens,
            int(batch.max_query_len),
            int(batch.max_seq_len),
            batch.block_table_tensor,
            batch.slot_mapping,
            batch.causal,
            self._plans,
        )

    def build_for_cudagraph_capture(self, common_attn_metadata: Any) -> AttncMetadata:
        step = self.build(0, common_attn_metadata)
        if self.vllm_config.compilation_config.cudagraph_mode.mixed_mode() == CUDAGraphMode.FULL:
            # The sample spreads its tokens evenly, but a replay may give them all to one request.
            step.max_query_len = step.num_actual_tokens
        return step

    def update_draft_decode_metadata(self, metadata: AttncMetadata) -> None:
        """Nothing is derived from the batch's tensors before the forward pass."""


class LatentMetadata(AttncMetadata):
    """vLLM's MLA layer takes all tokens for decodes, and so sends them to the latent cache."""

    num_prefills, prefill, shardq = 0, None, None

    @property
    def decode(self) -> AttncMetadata:
        return self

    @property
    def num_decodes(self) -> int:
        return self.seq_lens.shape[0]

    @property
    def num_decode_tokens(self) -> int:
        return self.num_actual_tokens


class LatentMetadataBuilder(AttncMetadataBuilder):
    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> AttncMetadata:
        if common_attn_metadata.causal is not True:
            raise Error("attnc's latent attention is causal, but this model's step is not")
        return LatentMetadata(**vars(super().build(0, common_attn_metadata)))
