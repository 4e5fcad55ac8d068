"""The flat form in which a call's keywords travel. options/Table.cpp defines the options."""

from dataclasses import dataclass
from typing import Any

from attnc._native import OPTIONS, Error

Arguments = dict[str, Any]
"""A call's keywords, with `bind` and `block_lists` spread out as "bind.NAME" and "lists.FIELD"."""

BOUND, LISTS = "bind.", "lists."
STATISTICS, TANGENTS = "wants.statistics", "wants.tangents"
MAX_SCORES = "wants.max_scores"
"""With it, each row's LSE is followed by its largest logit, in a last dimension of size 2. Whatever
wraps, shards or maps an LSE then serves both."""
_LIST_FIELDS = ("partial_counts", "partial_indices", "full_counts", "full_indices")
OPTION_NAMES = frozenset({option["keyword"] for option in OPTIONS} - {""} | {"block_lists"})


@dataclass(frozen=True)
class BlockLists:
    """The blocks of keys that each block of queries may see.

    A pair is visible if its block is listed as full, or listed as partial and `mask` holds. Counts
    are [batch, heads, query blocks] and indices [batch, heads, query blocks, any]; batch and heads
    may be 1, and heads may be those of the keys. In a packed batch whose blocks have one query,
    they may instead be [total, heads] and [total, heads, any]. Order, repeats, negative entries and
    entries past the count do not matter. Without counts, every entry counts.
    """

    block_size: int | tuple[int, int]
    """One size, or those of queries and of keys."""
    partial_counts: Any = None
    partial_indices: Any = None
    full_counts: Any = None
    full_indices: Any = None

    def sizes(self) -> tuple[int, int]:
        """The queries and the keys in a block."""
        size = self.block_size
        q, kv = size if isinstance(size, (tuple, list)) else (size, size)
        if min(q, kv) < 1:
            raise Error(f"block_size must be positive, not {size}")
        return q, kv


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
    return None if name in OPTION_NAMES else name.removeprefix(BOUND)


def lacks_seed(arguments: Arguments) -> bool:
    return bool(
        arguments.get("dropout") is not None
        and arguments["dropout"] != 0
        and arguments.get("dropout_seed") is None
        and arguments.get("dropout_state") is None
    )


def lse_of(both: Any, arguments: Arguments) -> Any:
    """From a forward pass's second result, or its gradient, which may be None."""
    return both[..., 0] if both is not None and arguments.get(MAX_SCORES) else both


def without_tiny_default(arguments: Arguments) -> Arguments:
    """For a caller's workspace, whose size must not depend on a kernel that the shapes choose."""
    return {**arguments, "tiny_len": arguments.get("tiny_len") or 0}


def split(arguments: Arguments) -> tuple[Arguments, dict[str, Any]]:
    """The options that are not None, and the bindings of the program's parameters."""
    options, bindings = {}, {}
    for name, value in arguments.items():
        if (parameter := parameter_of(name)) in bindings:
            raise Error(f"'{parameter}' is bound twice")
        if parameter is not None:
            bindings[parameter] = value
        elif value is not None:
            options[name] = value
    return options, bindings
