"""The scoreboard: the problems on which speed is judged, and how each is timed.

Inputs are unit normal, stored [batch, length, heads, dim]. A mask or score
function takes FlexAttention's arguments, so every contender gets the same one.
"""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

Function = Callable[..., Any]


@dataclass(frozen=True)
class Case:
    group: str
    name: str
    batch: int
    heads: int
    kv_heads: int
    q_len: int
    kv_len: int
    dim: int
    mask: str | None = None
    score: str | None = None
    backward: bool = True
    dtype: torch.dtype = torch.bfloat16
    offset_heads: int = 0
    """In so many heads, the keys and the values have a mean of 1."""


CASES = (
    [
        Case(
            "dense",
            f"d{dim}_{length // 1024}k_{mask or 'full'}",
            16384 // length,
            2048 // dim,
            2048 // dim,
            length,
            length,
            dim,
            mask,
        )
        for dim in (64, 128, 256)
        for length in (1024, 4096, 16384)
        for mask in (None, "causal")
    ]
    + [
        Case("flex", name, 2, 16, 16, 8192, 8192, 128, mask, score)
        for name, mask, score in (
            ("window_1k", "window", None),
            ("prefix_lm", "prefix", None),
            ("documents", "documents", None),
            ("neighbourhood_2d", "neighbourhood", None),
            ("random_blocks", "blocks", None),
            ("alibi", "causal", "alibi"),
            ("softcap", "causal", "softcap"),
            ("bias_table", None, "table"),
        )
    ]
    + [
        Case("wide", "d512_8k_causal", 1, 32, 4, 8192, 8192, 512, "causal"),
        Case("wide", "d512_16k_documents", 1, 32, 4, 16384, 16384, 512, "documents"),
    ]
    + [
        Case("decode", f"b{batch}_{length // 1024}k", batch, 32, 8, 1, length, 128, backward=False)
        for batch, length in ((1, 131072), (8, 8192), (64, 4096))
    ]
    + [
        Case("offsets", f"in_{n}_of_16", 4, 16, 16, 4096, 4096, 128, "causal", offset_heads=n)
        for n in (0, 1, 16)
    ]
    # Sizes that nothing was tuned on.
    + [
        Case("other", "d64_1500_full_fp16", 16, 20, 20, 1500, 1500, 64, dtype=torch.float16),
        Case("other", "d64_5000_causal_gqa8", 3, 64, 8, 5000, 5000, 64, "causal"),
        Case("other", "d96_2049_full", 8, 16, 16, 2049, 2049, 96),
        Case("other", "d96_8k_causal", 2, 32, 32, 8192, 8192, 96, "causal"),
        Case("other", "d128_3001_causal_gqa4", 5, 32, 8, 3001, 3001, 128, "causal"),
        Case("other", "d128_9000_by_777_fp16", 2, 24, 24, 9000, 777, 128, dtype=torch.float16),
        Case("other", "d192_4k_causal", 4, 16, 16, 4096, 4096, 192, "causal"),
        Case("other", "d256_6143_full_gqa2", 2, 8, 4, 6143, 6143, 256),
    ]
)


def document_lengths(total: int) -> list[int]:
    """Uneven lengths that sum to `total` and end off every tile boundary."""
    shares = (0.217, 0.031, 0.113, 0.009, 0.305, 0.071, 0.157)
    lengths = [int(total * share) for share in shares]
    return lengths + [total - sum(lengths)]


def captured(case: Case) -> dict[str, torch.Tensor]:
    """The tensors that the cases' functions read."""
    lengths = torch.tensor(document_lengths(case.kv_len))
    blocks = torch.rand(64, 64, generator=torch.Generator().manual_seed(0)) < 0.1
    tensors = {
        "document": torch.repeat_interleave(torch.arange(len(lengths)), lengths).int(),
        "blocks": blocks | torch.eye(64, dtype=torch.bool),
        "slopes": torch.exp2(-8.0 * torch.arange(1, case.heads + 1) / case.heads),
        "table": torch.randn(case.heads, 257, generator=torch.Generator().manual_seed(0)),
    }
    return {name: tensor.cuda() for name, tensor in tensors.items()}


def mask_function(case: Case) -> Function | None:
    document, blocks = (captured(case)[name] for name in ("document", "blocks"))
    functions: dict[str | None, Function | None] = {
        None: None,
        "causal": lambda b, h, q, kv: q >= kv,
        "window": lambda b, h, q, kv: (q >= kv) & (q - kv < 1024),
        "prefix": lambda b, h, q, kv: (q >= kv) | (kv < 2000),
        "documents": lambda b, h, q, kv: (q >= kv) & (document[q] == document[kv]),
        "neighbourhood": lambda b, h, q, kv: (
            ((q // 128 - kv // 128).abs() <= 6) & ((q % 128 - kv % 128).abs() <= 6)
        ),
        "blocks": lambda b, h, q, kv: blocks[q // 128, kv // 128],
    }
    return functions[case.mask]


def score_function(case: Case) -> Function | None:
    slopes, table = (captured(case)[name] for name in ("slopes", "table"))
    functions: dict[str | None, Function | None] = {
        None: None,
        "alibi": lambda s, b, h, q, kv: s + slopes[h] * (kv - q),
        "softcap": lambda s, b, h, q, kv: 30.0 * torch.tanh(s / 30.0),
        "table": lambda s, b, h, q, kv: s + table[h, torch.clamp(kv - q, -128, 128) + 128],
    }
    return functions[case.score]


def inputs(case: Case) -> list[torch.Tensor]:
    """Q, K and V as [batch, heads, length, dim] views."""
    shapes = [(case.q_len, case.heads)] + [(case.kv_len, case.kv_heads)] * 2
    qkv = [
        torch.randn(case.batch, length, heads, case.dim, device="cuda", dtype=case.dtype)
        for length, heads in shapes
    ]
    for x in qkv[1:]:
        x[:, :, : case.offset_heads] += 1
    return [x.transpose(1, 2).requires_grad_(case.backward) for x in qkv]


def forward_flops(case: Case) -> int:
    """Counts visible pairs only; the backward pass counts as 2.5 times this."""
    pairs = case.q_len * case.kv_len
    if mask := mask_function(case):
        q, kv = (torch.arange(n, device="cuda") for n in (case.q_len, case.kv_len))
        pairs = int(mask(0, 0, q[:, None], kv[None, :]).sum())
    return 4 * case.batch * case.heads * pairs * case.dim


def kv_bytes(case: Case) -> int:
    return 4 * case.batch * case.kv_heads * case.kv_len * case.dim


def compare_ms(runs: dict[str, Function]) -> dict[str, float]:
    """Each contender's median device time for one call.

    The card is power-limited, so whoever runs after a pause gets higher clocks. Contenders
    therefore take turns, each call behind a large matrix product as in a model. The product
    also evicts the L2 cache and hides the host's launch time.
    """
    load = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    event: Function = torch.cuda.Event

    def timed(run: Function) -> list[Any]:
        events = [event(enable_timing=True) for _ in range(2)]
        load @ load
        events[0].record()
        run()
        events[1].record()
        return events

    for _ in range(150):
        load @ load
    rounds = [{name: timed(run) for name, run in runs.items()} for _ in range(21)]
    torch.cuda.current_stream().synchronize()
    return {
        name: statistics.median(start.elapsed_time(end) for start, end in (r[name] for r in rounds))
        for name in runs
    }


def host_ms(runs: dict[str, Function]) -> dict[str, float]:
    """In the place of `compare_ms`, for a dry run."""
    times = {}
    for name, run in runs.items():
        start = time.perf_counter()
        run()
        times[name] = (time.perf_counter() - start) * 1e3
    return times


def peak_mib(run: Function) -> float:
    """The most device memory that a call takes, beyond what it leaves behind."""
    torch.cuda.reset_peak_memory_stats()
    results = run()
    extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    del results
    return extra / 2**20
