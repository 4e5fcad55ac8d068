"""What vLLM asks about a back end: what it can do, and how its KV cache is stored."""

import dataclasses
from typing import Any, ClassVar

import torch
from vllm.config import get_current_vllm_config_or_none
from vllm.v1.attention.backend import AttentionBackend, MultipleOf
from vllm.v1.attention.backends import utils

from attnc.vllm._cache import (
    FP8,
    LATENT_FP8,
    PER_TOKEN,
    SCALED_ROW_BYTES,
    SCALED_ROWS,
    SMALLEST_PAGE,
    width_of,
)
from attnc.vllm._latent import LatentImpl, SparseLatentImpl
from attnc.vllm._layer import AttncImpl
from attnc.vllm._step import AttncMetadataBuilder, LatentMetadataBuilder


def _yes() -> bool:
    return True


class _Backend(AttentionBackend):
    forward_includes_kv_cache_update = False
    supports_batch_invariance = staticmethod(_yes)

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        return [MultipleOf(SMALLEST_PAGE)]

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return bool(capability.major >= 8)

    @classmethod
    def validate_configuration(cls, **layer: Any) -> list[str]:
        """Adds the limits for which vLLM has no question of its own."""
        reasons: list[str] = super().validate_configuration(**layer)
        dtype, cache = layer["dtype"], layer["kv_cache_dtype"]
        if cache in FP8 and dtype == torch.float32:
            reasons.append("an FP8 KV cache needs a model in float16 or bfloat16")
        if cache in FP8 and layer["head_size"] % 16:
            reasons.append("an FP8 KV cache needs a head size that is a multiple of 16")
        if cache == SCALED_ROWS and layer["head_size"] != 576:
            reasons.append(f"{SCALED_ROWS} needs rows of 576 elements")
        if cache in ("float16", "bfloat16") and getattr(torch, cache) != dtype:
            reasons.append("a 16-bit KV cache must have the model's dtype")
        if cache == PER_TOKEN and layer.get("use_kv_connector"):
            reasons.append(f"KV connector not supported with {PER_TOKEN}")
        model = getattr(get_current_vllm_config_or_none(), "model_config", None)
        if model and model.rswa_window is not None:
            reasons.append("reference sliding windows not supported")
        if model and model.is_diffusion:
            reasons.append("diffusion language models not supported")
        return reasons


class AttncBackend(_Backend):
    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar = ["auto", "float16", "bfloat16", *FP8]

    supports_sink = supports_sliding_window = supports_alibi_sqrt = staticmethod(_yes)
    supports_non_causal = supports_per_head_quant_scales = staticmethod(_yes)

    @staticmethod
    def get_impl_cls() -> type[AttncImpl]:
        return AttncImpl

    @staticmethod
    def get_builder_cls() -> type[AttncMetadataBuilder]:
        return AttncMetadataBuilder

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in ("decoder", "encoder", "encoder_only", "encoder_decoder")

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        # At another size, each call would copy the cache.
        return head_size % 8 == 0 and head_size <= 512

    # vLLM 0.26 asks for the cache's shape and order. Later releases choose both, and ask only for
    # the bytes of a token.

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int,
        block_size: int,
        num_kv_heads: int,
        head_size: int,
        cache_dtype_str: str = "auto",
    ) -> tuple[int, ...]:
        return num_blocks, num_kv_heads, block_size, width_of(head_size, cache_dtype_str)

    @staticmethod
    def get_kv_cache_stride_order(include_num_layers_dimension: bool = False) -> tuple[int, ...]:
        if utils.get_kv_cache_layout() == "HND":
            return (1, 2, 0, 3, 4) if include_num_layers_dimension else (0, 1, 2, 3)
        return (1, 0, 3, 2, 4) if include_num_layers_dimension else (0, 2, 1, 3)

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        if not spec.kv_quant_mode.is_per_token_head:
            return spec
        return dataclasses.replace(spec, state_content_bytes=width_of(spec.head_size, PER_TOKEN))


class LatentBackend(_Backend):
    """Multi-head latent attention (MLA). A token's one row of the cache is both K and V."""

    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16]
    supported_kv_cache_dtypes: ClassVar = ["auto", "float16", "bfloat16", *LATENT_FP8]

    is_mla = staticmethod(_yes)

    @staticmethod
    def get_impl_cls() -> type[LatentImpl]:
        return LatentImpl

    @staticmethod
    def get_builder_cls() -> type[LatentMetadataBuilder]:
        return LatentMetadataBuilder

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return [320, 576]

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int,
        block_size: int,
        num_kv_heads: int,
        head_size: int,
        cache_dtype_str: str = "auto",
    ) -> tuple[int, ...]:
        width = SCALED_ROW_BYTES if cache_dtype_str == SCALED_ROWS else head_size
        return num_blocks, block_size, width

    @staticmethod
    def get_kv_cache_stride_order(include_num_layers_dimension: bool = False) -> tuple[int, ...]:
        return (0, 1, 2, 3) if include_num_layers_dimension else (0, 1, 2)


class SparseLatentBackend(LatentBackend):
    """MLA over the keys that the model's indexer has chosen for each query."""

    is_sparse = staticmethod(_yes)

    @staticmethod
    def get_impl_cls() -> type[LatentImpl]:
        return SparseLatentImpl

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        """vLLM's indexer shares the page table, and takes no other size."""
        return [MultipleOf(64)]


class Selector(AttncBackend):
    """vLLM has one name for a plug-in, but takes a class for each kind of attention.

    It validates a layer with this class, and then asks it for the name of the class to use.
    """

    _chosen: ClassVar[type[_Backend]] = AttncBackend

    @classmethod
    def validate_configuration(cls, **layer: Any) -> list[str]:
        latent = SparseLatentBackend if layer["use_sparse"] else LatentBackend
        cls._chosen = latent if layer["use_mla"] else AttncBackend
        return cls._chosen.validate_configuration(**layer)

    @classmethod
    def full_cls_name(cls) -> tuple[str, str]:
        return cls._chosen.__module__, cls._chosen.__qualname__
