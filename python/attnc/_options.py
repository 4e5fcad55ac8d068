"""The options of a call, and the flat form in which all of its keywords travel."""

import numbers
from dataclasses import dataclass, fields
from typing import Any

from attnc._capi import Error

Arguments = dict[str, Any]
"""A call's keywords, with `bind` and `block_lists` spread out as "bind.NAME" and "lists.FIELD"."""

BOUND, LISTS = "bind.", "lists."
INTO = "into."
"""Comes before the name of a result, for memory in which to write it."""
_LIST_FIELDS = ("partial_counts", "partial_indices", "full_counts", "full_indices")


@dataclass(frozen=True)
class BlockLists:
    """The blocks of keys that each block of queries may see.

    A pair is visible if its block is listed as full, or listed as partial and `mask` holds. Counts
    are [batch, heads, query blocks] and indices [batch, heads, query blocks, any]; batch and heads
    may be 1. Order, negative entries and entries past the count do not matter. Without counts,
    every entry counts.
    """

    block_size: int | tuple[int, int]
    """One size, or those of queries and of keys."""
    partial_counts: Any = None
    partial_indices: Any = None
    full_counts: Any = None
    full_indices: Any = None

    def sizes(self) -> tuple[int, int]:
        size = self.block_size
        q, kv = size if isinstance(size, (tuple, list)) else (size, size)
        if min(q, kv) < 1:
            raise Error(f"block_size must be positive, not {size}")
        return q, kv


@dataclass
class Options:
    """docs/python.md describes each."""

    scale: float | None = None
    layout: str = "bhsd"
    dtype: str | None = None
    quantize: str | None = None
    q_dtype: str | None = None
    kv_dtype: str | None = None
    q_scale: Any = None
    k_scale: Any = None
    v_scale: Any = None
    align: str = "start"
    q_offset: Any = None
    kv_offset: Any = None
    q_whole_len: Any = None
    kv_whole_len: Any = None
    cu_seqlens_q: Any = None
    cu_seqlens_kv: Any = None
    max_q_len: int | None = None
    max_kv_len: int | None = None
    page_table: Any = None
    kv_lens: Any = None
    page_layout: str = "nhd"
    decode: bool | None = None
    split_size: int | None = None
    omit_sink: bool = False
    block_lists: BlockLists | None = None
    arch: int | None = None
    block_m: int | None = None
    block_n: int | None = None
    stages: int | None = None
    warps: int | None = None
    bwd_block_m: int | None = None
    bwd_block_n: int | None = None
    bwd_stages: int | None = None
    bwd_warps: int | None = None
    deterministic: bool | None = None
    splits: int | None = None
    stored_tile_cap: int | None = None
    dropout: float = 0.0
    dropout_seed: int | None = None
    dropout_offset: int = 0
    dropout_state: Any = None

    def __post_init__(self) -> None:
        for name, choices in (
            ("layout", ("bhsd", "bshd")),
            ("align", ("start", "end")),
            ("page_layout", ("nhd", "hnd")),
            ("dtype", (None, "bf16", "fp16", "f16", "fp32", "f32")),
            ("quantize", (None, "int8", "fp8")),
            ("q_dtype", (None, "e4m3")),
            ("kv_dtype", (None, "e4m3")),
        ):
            if getattr(self, name) not in choices:
                raise Error(f"{name} must be one of {choices}, not {getattr(self, name)!r}")
        if (self.page_table is None) != (self.kv_lens is None):
            raise Error("page_table and kv_lens go together")
        if self.page_table is not None:
            if self.cu_seqlens_kv is not None:
                raise Error("a paged cache takes kv_lens, not cu_seqlens_kv")
        elif (self.cu_seqlens_q is None) != (self.cu_seqlens_kv is None):
            raise Error("cu_seqlens_q and cu_seqlens_kv go together")
        for name, least, bits in (
            ("dropout_seed", 0, 64),
            ("dropout_offset", 0, 64),
            ("splits", 1, 31),
            ("split_size", 1, 63),
            ("stored_tile_cap", 1, 63),
            ("arch", 1, 31),
        ):
            value = getattr(self, name)
            if value is not None and not (
                isinstance(value, numbers.Integral) and least <= int(value) < 2**bits
            ):
                raise Error(
                    f"{name} must be an integer from {least} to below 2^{bits}, not {value!r}"
                )

    def lacks_seed(self) -> bool:
        return lacks_seed(vars(self))


OPTION_NAMES = frozenset(option.name for option in fields(Options))


def flatten(keywords: dict[str, Any], bind: dict[str, Any] | None) -> Arguments:
    """Works in place, on keywords without `bind`."""
    if bind:
        for name, value in bind.items():
            keywords[f"{BOUND}{name}"] = value
    lists = keywords.pop("block_lists", None)
    if lists is not None:
        if not isinstance(lists, BlockLists):
            raise Error(f"block_lists must be an attnc.BlockLists, not {type(lists)}")
        keywords["lists.block_q"], keywords["lists.block_kv"] = lists.sizes()
        for name in _LIST_FIELDS:
            keywords[LISTS + name] = getattr(lists, name)
    return keywords


def parameter_of(name: str) -> str | None:
    """The parameter that an argument binds, or None if it is an option."""
    is_option = name in OPTION_NAMES or name.startswith((LISTS, INTO))
    return None if is_option else name.removeprefix(BOUND)


def lacks_seed(arguments: Arguments) -> bool:
    return bool(
        arguments.get("dropout", 0) != 0
        and arguments.get("dropout_seed") is None
        and arguments.get("dropout_state") is None
    )


def split(arguments: Arguments) -> tuple[Options, dict[str, Any]]:
    """The options, and the bindings of the program's parameters."""
    options = {name: value for name, value in arguments.items() if name in OPTION_NAMES}
    if "lists.block_q" in arguments:
        size = arguments["lists.block_q"], arguments["lists.block_kv"]
        options["block_lists"] = BlockLists(size, *(arguments[LISTS + f] for f in _LIST_FIELDS))
    bindings = {}
    for name, value in arguments.items():
        if (parameter := parameter_of(name)) is not None:
            if parameter in bindings:
                raise Error(f"'{parameter}' is bound twice")
            bindings[parameter] = value
    return Options(**options), bindings
