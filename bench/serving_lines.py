"""The ways in which attnc and FlashAttention-3 (FA3) can run a serving case."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from serving_cases import BF16, E4M3, LATENT_DIM, Case
from serving_inputs import CACHE_SCALE, Inputs, Memory
from torch import Tensor

import attnc
import attnc.flash

EXAMPLES = Path(__file__).parents[1] / "examples"
LINES = {
    "attnc": "the causal or window program, called with no plan",
    "attnc_plan": "the same with one plan, which each step fills for all of its layers",
    "attnc_invariant": "attnc_plan with split_size, which is batch-invariant",
    "attnc_bf16": "attnc on a bf16 cache, beside a cache of 8 bits",
    "attnc_fp8": "attnc with quantize='fp8', for a prefill from a cache in E4M3",
    "attnc_e4m3": "the same with Q in E4M3 too, as FA3 takes it",
    "attnc_nomask": "the empty program, which is right for one query",
    "attnc_sinks": "the window program with sinks, which FA3 lacks",
    "attnc_two_calls": "the decodes and the prefill of a mixed batch, apart",
    "attnc_cascade": "a shared prefix and the rest apart, merged by hand",
    "attnc_flash": "attnc.flash.flash_attn_with_kvcache",
    "attnc_scatter": "attnc_nomask after PyTorch has appended",
    "fa3": "flash_attn_with_kvcache, which makes its schedule in each call",
    "fa3_meta": "the same with a schedule that was made beforehand, as in vLLM",
    "fa3_cascade": "shared prefixes and the rest apart, merged by hand",
    "fa3_scatter": "fa3 after PyTorch has appended",
}

Layer = Callable[[int], Tensor | tuple[Tensor, ...]]
"""Runs one layer. Several outputs are consecutive rows."""


@dataclass(frozen=True)
class Line:
    name: str
    inputs: Inputs
    begin_step: Callable[[], Layer]
    """Does the work that a step's layers share."""
    compile: Callable[[], object] = lambda: None
    """Gets the line's kernels compiled. Any thread may call it."""
    with_sinks: bool = False


@cache
def load(program: str, *variant: object) -> attnc.Attention:
    """One for each variant, since a program compiles one kernel at a time."""
    return attnc.load(EXAMPLES / f"{program}.attn")


def bind(x: Inputs, program: str, **more: Any) -> tuple[attnc.Attention, dict[str, Any]]:
    case = x.case
    keywords = {"kv_lens": x.kv_lens, "align": "end", "layout": "bshd", **more}
    if case.is_packed:
        keywords |= {"cu_seqlens_q": x.cu_seqlens_q, "max_q_len": max(case.q_lens)}
    if case.window:
        keywords["window"] = case.window
    if case.cache != BF16:
        keywords |= {"k_scale": x.k_scale, "v_scale": x.v_scale}
    variant = (case.dim, case.cache, case.token_scales, case.is_packed, case.is_decode, *more)
    return load(program, *variant), keywords


def plain(name: str, x: Inputs, program: str, queries: Tensor | None = None, **more: Any) -> Line:
    attend, keywords = bind(x, program, **more)
    q = x.q if queries is None else queries

    def layer(i: int) -> Any:
        if x.case.append:
            x.scatter(i)
        return attend(q, x.k, x.v, page_table=x.tables[i], **keywords)

    fill = partial(attend.plan, q, x.k, x.v, page_table=x.tables[0], **keywords)
    return Line(name, x, lambda: layer, fill, "sinks" in more)


def planned(name: str, x: Inputs, program: str, **more: Any) -> Line:
    attend, keywords = bind(x, program, **more)
    fill = partial(attend.plan, x.q, x.k, x.v, page_table=x.tables[0], **keywords)

    def layer(plan: attnc.Plan, i: int) -> Any:
        if x.case.append:
            attnc.write_cache(x.new_k, x.new_v, x.k, x.v, slots=x.slots[i])
        return attend(x.q, x.k, x.v, page_table=x.tables[i], plan=plan, **keywords)

    return Line(name, x, lambda: partial(layer, fill()), fill)


def flash(x: Inputs) -> Line:
    k, v = (x.new_k[:, None], x.new_v[:, None]) if x.case.append else (None, None)
    cached = x.kv_lens - int(x.case.append)

    def layer(i: int) -> Any:
        return attnc.flash.flash_attn_with_kvcache(
            x.q, x.k, x.v, k, v, cache_seqlens=cached, block_table=x.tables[i], causal=True
        )

    return Line("attnc_flash", x, lambda: layer, partial(layer, 0))


def two_calls(x: Inputs) -> Line:
    """The last sequence is the prefill."""
    n, chunk = x.case.batch - 1, x.case.q_lens[-1]
    decode = partial(load("full"), x.q[:n, None], x.k, x.v, kv_lens=x.kv_lens[:n], layout="bshd")
    attend, keywords = bind(x, "causal")
    keywords |= {"kv_lens": x.kv_lens[n:], "cu_seqlens_q": x.integers([0, chunk])}
    prefill = partial(attend, x.q[n:], x.k, x.v, **keywords)

    def layer(i: int) -> tuple[Tensor, Tensor]:
        return decode(page_table=x.tables[i][:n]), prefill(page_table=x.tables[i][n:])

    return Line("attnc_two_calls", x, lambda: layer, partial(layer, 0))


def cascade(x: Inputs) -> Line:
    """All sequences share the prefix, so their queries can attend to it as one sequence."""
    keys = x.case.prefixes[0].keys
    pages, prefix_len, rest = keys // x.case.page_size, x.integers([keys]), x.kv_lens - keys
    attend = partial(load("full"), layout="bshd", return_lse=True)
    together = x.q.flatten(0, 1)[None]

    def layer(i: int) -> Any:
        table = x.tables[i]
        out, lse = attend(together, x.k, x.v, page_table=table[:1, :pages], kv_lens=prefix_len)
        own = attend(x.q, x.k, x.v, page_table=table[:, pages:], kv_lens=rest)
        return attnc.merge((out.reshape(x.q.shape), lse.transpose(0, 2)), own, layout="bshd")[0]

    return Line("attnc_cascade", x, lambda: layer, partial(layer, 0))


def ours(x: Inputs, memory: Memory, split_size: int) -> Iterator[Line]:
    case = x.case
    program = "sliding_window" if case.window else "causal"
    if not case.append:
        yield plain("attnc", x, program)
    yield planned("attnc_plan", x, program)
    yield planned("attnc_invariant", x, program, split_size=split_size)
    if case.cache != BF16:
        wide = Inputs(replace(case, cache=BF16, token_scales=False), memory)
        yield plain("attnc_bf16", wide, program)
    if case.cache == E4M3 and not (case.is_decode or case.token_scales or case.latent):
        yield plain("attnc_fp8", x, program, quantize="fp8")
        yield plain("attnc_e4m3", x, program, x.q.to(E4M3), quantize="fp8")
    if case.is_decode and not case.window:
        yield plain("attnc_scatter" if case.append else "attnc_nomask", x, "full")
    if case.sinks:
        yield plain("attnc_sinks", x, "sinks", sinks=x.sinks)
    if min(case.q_lens) < max(case.q_lens) and case.group != "host":
        yield two_calls(x)
    if is_one_group(case):
        yield cascade(x)
    if case.append or (case.group == "host" and case.is_decode):
        yield flash(x)


def is_one_group(case: Case) -> bool:
    return any(len(prefix.members) == case.batch for prefix in case.prefixes)


def fa3_cascade(x: Inputs, fa3: Any) -> Line:
    """Each group's queries attend to its prefix as one sequence. The tables are made beforehand."""
    case, size = x.case, x.case.page_size
    groups = [prefix.members for prefix in case.prefixes]
    prefix_lens = [prefix.keys for prefix in case.prefixes]
    skipped = [sum(p.keys for p in case.prefixes if b in p.members) for b in range(case.batch)]
    rest = [n - shared for n, shared in zip(case.kv_lens, skipped, strict=True)]
    columns = torch.arange(-(-max(rest) // size), device=x.device)
    columns = (columns + x.integers(skipped)[:, None] // size).clamp(max=x.tables[0].shape[1] - 1)
    leaders = x.integers([group[0] for group in groups])
    prefix_tables = [table[leaders, : max(prefix_lens) // size] for table in x.tables]
    own_tables = [table.gather(1, columns) for table in x.tables]
    members = x.integers([*itertools.chain(*groups)]).long()
    attend = partial(fa3.flash_attn_with_kvcache, return_softmax_lse=True)
    attend_own = partial(attend, x.q, x.k, x.v, cache_seqlens=x.integers(rest))
    attend_prefixes = partial(
        attend,
        cache_seqlens=x.integers(prefix_lens),
        cu_seqlens_q=x.integers([0, *itertools.accumulate(map(len, groups))]),
        max_seqlen_q=max(map(len, groups)),
    )
    everyone = is_one_group(case)

    def of_members(rows: Tensor) -> Tensor:
        return rows if everyone else rows.index_select(0, members)

    def layer(i: int) -> Tensor:
        out, lse, *_ = attend_prefixes(of_members(x.q[:, 0]), x.k, x.v, page_table=prefix_tables[i])
        own, own_lse, *_ = attend_own(page_table=own_tables[i])
        weight = torch.sigmoid(lse.T - of_members(own_lse[..., 0])).to(BF16)
        merged = torch.lerp(of_members(own[:, 0]), out, weight[..., None])
        return merged if everyone else own[:, 0].index_copy_(0, members, merged)

    return Line("fa3_cascade", x, lambda: layer)


def theirs(x: Inputs, fa3: Any) -> Iterator[Line]:
    case, q, k = x.case, x.q, x.k
    if case.cache not in (BF16, E4M3) or case.token_scales:
        return
    keywords: dict[str, Any] = {"cache_seqlens": x.kv_lens, "causal": True}
    if case.is_packed:
        keywords |= {"cu_seqlens_q": x.cu_seqlens_q, "max_seqlen_q": max(case.q_lens)}
    if case.window:
        keywords["window_size"] = (case.window - 1, 0)
    if case.cache == E4M3:
        q, ones = q.to(E4M3), torch.ones(case.batch, case.kv_heads, device=x.device)
        scales = ones * CACHE_SCALE
        keywords |= {"q_descale": ones, "k_descale": scales, "v_descale": scales}
    if case.latent:
        keywords["qv"] = q[..., :LATENT_DIM].contiguous()
        q, k = q[..., LATENT_DIM:].contiguous(), k[..., LATENT_DIM:]

    def layer(i: int, **more: Any) -> Any:
        return fa3.flash_attn_with_kvcache(q, k, x.v, page_table=x.tables[i], **(keywords | more))

    def after_scatter(i: int) -> Any:
        x.scatter(i)
        return layer(i)

    @cache
    def schedule() -> Any:
        room = x.tables[0].shape[1] * case.page_size
        return fa3.get_scheduler_metadata(
            *(case.batch, 1, room, case.heads, case.kv_heads, case.dim, x.kv_lens),
            cu_seqlens_q=keywords.get("cu_seqlens_q"),
            page_size=case.page_size,
            causal=True,
        )

    if case.append:
        new = {"k": x.new_k[:, None], "v": x.new_v[:, None], "cache_seqlens": x.kv_lens - 1}
        yield Line("fa3", x, lambda: partial(layer, **new))
        yield Line("fa3_scatter", x, lambda: after_scatter)
        return
    yield Line("fa3", x, lambda: layer)
    if case.prefixes:
        yield fa3_cascade(x, fa3)
    elif case.is_decode and case.cache == BF16 and case.dim == 128 and case.group != "host":
        yield Line("fa3_meta", x, lambda: partial(layer, scheduler_metadata=schedule()))
