"""The cases of model_calls.py: attention as models call it in training and in diffusion."""

import importlib
import random
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, flex_attention, sdpa_kernel

import attnc
import attnc.flash
import attnc.flex

Run = Callable[[], Tensor]
BACKENDS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "fa2": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
WINDOW_AND_SINKS = """
window: i32
sinks: f32[heads]
def mask(b, h, q, kv):
    return 0 <= q - kv < window
def sink(b, h):
    return sinks[h]
"""


@dataclass(frozen=True)
class Shape:
    batch: int
    heads: int
    length: int
    dim: int
    kv_heads: int = 0
    kv_len: int = 0
    v_dim: int = 0
    dtype: torch.dtype = torch.bfloat16

    def tiny(self) -> "Shape":
        lengths = {"length": min(self.length, 80), "kv_len": min(self.kv_len, 48)}
        return replace(self, batch=2, heads=2, kv_heads=min(self.kv_heads, 1), **lengths)  # type: ignore[arg-type]

    def inputs(self) -> list[Tensor]:
        """Q, K and V as [batch, heads, length, dim] views."""
        keys = self.kv_len or self.length, self.kv_heads or self.heads
        sizes = (
            (self.length, self.heads, self.dim),
            (*keys, self.dim),
            (*keys, self.v_dim or self.dim),
        )
        return [
            torch.randn(self.batch, *size, dtype=self.dtype).transpose(1, 2).requires_grad_()
            for size in sizes
        ]


@dataclass
class Problem:
    leaves: list[Tensor]
    """Q, K, V and what else is learned."""
    lines: dict[str, Run]
    """All of these give the same results."""
    unlike: dict[str, Run] = field(default_factory=dict)
    """These do other work, or draw other random numbers."""


def ours(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Run:
    grouped = q.shape[1] != k.shape[1]
    return partial(attnc.scaled_dot_product_attention, q, k, v, enable_gqa=grouped, **options)


def pytorch(names: str, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> dict[str, Run]:
    def attend(name: str) -> Tensor:
        with sdpa_kernel(BACKENDS[name]):
            return torch.nn.functional.scaled_dot_product_attention(
                q, k, v, enable_gqa=q.shape[1] != k.shape[1], **options
            )

    return {name: partial(attend, name) for name in names.split()}


def fa3(qkv: list[Tensor], **options: Any) -> Run:
    def attend() -> Tensor:
        call = importlib.import_module("flash_attn_interface").flash_attn_func
        out: Tensor = call(*(x.transpose(1, 2) for x in qkv), **options)
        return out.transpose(1, 2)

    return attend


def plain(shape: Shape, causal: bool = False) -> Problem:
    qkv = shape.inputs()
    lines = {"attnc": ours(*qkv, is_causal=causal)}
    if shape.dtype == torch.float32:
        return Problem(qkv, lines | pytorch("efficient", *qkv, is_causal=causal))
    lines |= pytorch("cudnn fa2", *qkv, is_causal=causal)
    return Problem(qkv, lines | {"fa3": fa3(qkv, causal=causal)})


def packed(shape: Shape, shortest: int, causal: bool = False) -> Problem:
    """The shape has the number of sequences, and their greatest length."""
    draw = random.Random(1)
    lengths = [draw.randint(shortest, shape.length) for _ in range(shape.batch)]
    starts, longest = torch.tensor([0, *lengths]).cumsum(0).int(), max(lengths)
    qkv = [
        x.detach()[0].transpose(0, 1).requires_grad_()
        for x in replace(shape, batch=1, length=sum(lengths)).inputs()
    ]

    def attend(module: str) -> Tensor:
        call = importlib.import_module(module).flash_attn_varlen_func
        out: Tensor = call(*qkv, starts, starts, longest, longest, causal=causal)
        return out

    def fa2() -> Tensor:
        out: Tensor = torch.ops.aten._flash_attention_forward(
            *qkv, starts, starts, longest, longest, 0.0, causal, False
        )[0]
        return out

    modules = {"attnc": "attnc.flash", "fa3": "flash_attn_interface"}
    return Problem(qkv, {name: partial(attend, m) for name, m in modules.items()} | {"fa2": fa2})


def dropout(shape: Shape, causal: bool = True) -> Problem:
    qkv = shape.inputs()
    options: dict[str, Any] = {"is_causal": causal, "dropout_p": 0.1}
    return Problem(qkv, {"attnc": ours(*qkv, **options)}, pytorch("cudnn fa2", *qkv, **options))


def padded(shape: Shape, low: float | None = None) -> Problem:
    """A causal mask over sequences that are padded on the right. With `low` it is additive."""
    qkv, keys = shape.inputs(), torch.arange(shape.length)
    lengths = torch.linspace(shape.length // 3, shape.length, shape.batch)
    mask = visible = (keys < lengths[:, None, None, None]) & (keys <= keys[:, None])
    if low:
        mask = torch.where(visible, 0, low).to(shape.dtype)
    lines = {"attnc": ours(*qkv, attn_mask=mask)} | pytorch("cudnn efficient", *qkv, attn_mask=mask)
    return Problem(qkv, lines, {"attnc_plain": ours(*qkv, attn_mask=visible)} if low else {})


def biased(shape: Shape, dtype: torch.dtype = torch.bfloat16) -> Problem:
    """A learned bias for each pair and head, which the batch shares."""
    qkv = shape.inputs()
    bias = torch.randn(1, shape.heads, shape.length, shape.length, dtype=dtype)
    options = {"attn_mask": bias.requires_grad_()}
    peers = pytorch("efficient" if dtype == shape.dtype else "", *qkv, **options)
    lines = {"attnc": ours(*qkv, **options)} | peers
    return Problem([*qkv, bias], lines, {"attnc_plain": ours(*qkv)})


def sinks(shape: Shape, window: int) -> Problem:
    """The peers have no sinks."""
    qkv, logits = shape.inputs(), torch.zeros(shape.heads, requires_grad=True)
    attend = partial(
        attnc.compile(WINDOW_AND_SINKS), qkv[0], qkv[1], qkv[2], window=window, sinks=logits
    )
    peers = {"fa3": fa3(qkv, causal=True, window_size=(window - 1, 0))}
    if window >= shape.length:
        peers |= pytorch("cudnn", *qkv, is_causal=True)
    return Problem(qkv, {"attnc": attend}, peers)


Learned = tuple[list[Tensor], Callable[..., Tensor]]


def gates(shape: Shape) -> Learned:
    decay = torch.nn.functional.logsigmoid(torch.randn(shape.heads, shape.length) + 6).cumsum(-1)
    of_queries, of_keys = leaves = [decay.clone().requires_grad_() for _ in range(2)]
    return leaves, lambda s, b, h, q, kv: s + of_queries[h, q] - of_keys[h, kv]


def temperature(shape: Shape) -> Learned:
    factors = torch.randn(shape.heads, requires_grad=True)
    return [factors], lambda s, b, h, q, kv: s * factors[h]


def distances(shape: Shape) -> Learned:
    table = torch.randn(shape.heads, 257, requires_grad=True)
    return [table], lambda s, b, h, q, kv: s + table[h, (q - kv).clamp(0, 256)]


def alibi(shape: Shape) -> Learned:
    slopes = torch.logspace(-1, -8, shape.heads, base=2)
    return [], lambda s, b, h, q, kv: s + slopes[h] * (kv - q)


def soft_cap(_: Shape) -> Learned:
    return [], lambda s, b, h, q, kv: 30 * torch.tanh(s / 30)


def learned(shape: Shape, make: Callable[[Shape], Learned]) -> Problem:
    qkv, (leaves, score) = shape.inputs(), make(shape)

    def line(module: Any, prepare: Callable[[], Callable[..., Any]]) -> Run:
        sizes = None, None, shape.length, shape.length, qkv[0].device
        mask = cache(partial(module.create_block_mask, lambda b, h, q, kv: kv <= q, *sizes))
        attend = cache(prepare)
        return lambda: attend()(*qkv, score, mask())

    lines = {
        "attnc": line(attnc.flex, lambda: attnc.flex.flex_attention),
        "flex": line(flex_attention, lambda: torch.compile(flex_attention.flex_attention)),
    }
    return Problem([*qkv, *leaves], lines, {"attnc_plain": ours(*qkv, is_causal=True)})


@dataclass(frozen=True)
class Case:
    group: str
    name: str
    make: Callable[[Shape], Problem]
    shape: Shape


causal = partial(plain, causal=True)
GPT_OSS, LONG = Shape(1, 64, 8192, 64, 8), Shape(1, 16, 8192, 128)
PADDED, SMALL_HEADS = Shape(4, 32, 2048, 128), Shape(1, 32, 8192, 64)
CASES = [
    Case("models", "vit_b16", plain, Shape(256, 12, 197, 64)),
    Case("models", "dinov2_257", plain, Shape(128, 16, 257, 64)),
    Case("models", "clip_text_77", causal, Shape(1024, 12, 77, 64)),
    Case("models", "temporal_16", plain, Shape(4096, 16, 16, 64)),
    Case("models", "siglip_d72", plain, Shape(32, 16, 729, 72)),
    Case("models", "sd15_d40", plain, Shape(8, 8, 4096, 40)),
    Case("models", "flux_4608", plain, Shape(1, 24, 4608, 128)),
    Case("models", "wan_cross", plain, Shape(1, 40, 32760, 128, kv_len=512)),
    Case("models", "llama_tp8_2k", causal, Shape(1, 8, 2048, 128, 1)),
    Case("models", "llama_8k", causal, Shape(1, 32, 8192, 128, 8)),
    Case("models", "qwen35_d256", causal, Shape(1, 16, 8192, 256, 2)),
    Case("models", "qwen35_d256_32k", causal, Shape(1, 16, 32768, 256, 2)),
    Case("models", "mla_train", causal, Shape(1, 64, 4096, 192, v_dim=128)),
    Case("models", "bert_packed", partial(packed, shortest=12), Shape(620, 12, 200, 64)),
    Case(
        "models",
        "sft_packed",
        partial(packed, shortest=40, causal=True),
        Shape(70, 32, 900, 128, 8),
    ),
    Case("models", "gpt2_dropout", dropout, Shape(16, 12, 1024, 64)),
    Case("models", "fp32_2k", plain, Shape(4, 16, 2048, 64, dtype=torch.float32)),
    Case("models", "padding_bool", padded, PADDED),
    Case(
        "models", "padding_additive", partial(padded, low=torch.finfo(torch.bfloat16).min), PADDED
    ),
    Case("models", "swin_bias", biased, Shape(4096, 4, 64, 32)),
    Case("models", "triangle_384", biased, Shape(384, 4, 384, 32)),
    Case("models", "triangle_768", biased, Shape(768, 4, 768, 32)),
    Case("models", "pair_bias_2k", biased, Shape(4, 16, 2048, 64)),
    Case("models", "gpt_oss_window", partial(sinks, window=128), GPT_OSS),
    Case("models", "gpt_oss_full", partial(sinks, window=8192), GPT_OSS),
    Case("learned", "learned_gates", partial(learned, make=gates), LONG),
    Case("learned", "learned_temperature", partial(learned, make=temperature), LONG),
    Case("learned", "learned_distances", partial(learned, make=distances), LONG),
    Case("families", "llama_tp8_8k", causal, Shape(1, 8, 8192, 128, 1)),
    Case("families", "llama_3x2k", causal, Shape(3, 32, 2048, 128, 8)),
    Case("families", "llama_16k", causal, Shape(1, 32, 16384, 128, 8)),
    Case("families", "qwen_2x6k", causal, Shape(2, 28, 6144, 128, 4)),
    Case("families", "gemma_d256_2x4k", causal, Shape(2, 16, 4096, 256, 4)),
    Case("families", "bert_dropout", partial(dropout, causal=False), Shape(16, 12, 1024, 64)),
    Case("families", "padding_1e9", partial(padded, low=-1e9), PADDED),
    Case(
        "families", "pair_bias_fp32", partial(biased, dtype=torch.float32), Shape(4, 16, 2048, 64)
    ),
    Case("families", "learned_gates_d64", partial(learned, make=gates), SMALL_HEADS),
    Case("families", "alibi_d64", partial(learned, make=alibi), SMALL_HEADS),
    Case("families", "soft_cap_d64", partial(learned, make=soft_cap), SMALL_HEADS),
]
