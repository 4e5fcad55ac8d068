"""Statistics of a call's weights, and the keys that they choose. Dynamo traces this file."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from attnc import _call, _capi
from attnc._arrays import Arrays
from attnc._kernel import Program
from attnc._native import Error, prepare
from attnc._options import MAX_SCORES, STATISTICS, Arguments, BlockLists
from attnc._results import lse_shape

_UNUSED: tuple[str, ...] = (MAX_SCORES, "v_scale", "quantize", "always_quantize")
_UNUSED += ("dropout", "dropout_seed", "dropout_offset", "dropout_state")
_SCALED_ROW_BYTES, _SCALED_ROW_VALUES = 656, 512
_LONGEST = 2**30


class StatsRequest(NamedTuple):
    """Which statistics a call is to give. docs/statistics.md has their shapes."""

    max_scores: bool = False
    """Each row's largest logit."""
    entropy: bool = False
    """Each row's entropy, in nats."""
    key_totals: bool = False
    """Each key's weight, summed over the queries."""
    weights: bool = False
    """The weights, summed over blocks of pairs."""
    block_size: int | tuple[int, int] = 1
    """Of those blocks: one size, or those of queries and of keys."""
    heads: int | None = None
    """The heads of `key_totals` and `weights`, each the sum of a run of the queries' heads."""


class Stats(NamedTuple):
    """What a `StatsRequest` has asked for, in fp32. The others are None."""

    max_scores: Any = None
    entropy: Any = None
    key_totals: Any = None
    weights: Any = None


class Pooling(NamedTuple):
    """One call of attnc_statistics. Its fields travel as integers."""

    entropy: int = 0
    weights: int = 0
    top: int = -1
    """The length of a list, or -1 for none."""
    heads: int = 0
    queries: int = 1
    keys: int = 1

    def results(self, q: Any, k: Any, arguments: Arguments) -> dict[str, tuple[Any, ...]]:
        """Their shapes."""
        rows = lse_shape(q, arguments.get("layout"))
        found = {"entropy": rows} if self.entropy else {}
        if not self.weights and self.top < 0:
            return found
        starts = arguments.get("cu_seqlens_q")
        if starts is None:
            cells = (rows[0], self.heads, _blocks(rows[2], self.queries))
        elif self.queries == 1:
            cells = (rows[1], self.heads)  # type: ignore[assignment]
        else:
            longest = min(max(arguments["max_q_len"], 1), rows[1])
            cells = (len(starts) - 1, self.heads, _blocks(longest, self.queries))
        if self.weights:
            found["weights"] = (*cells, _blocks(_most_keys(k, arguments), self.keys))
        if self.top >= 0:
            found.update(top_indices=(*cells, self.top), top_counts=cells)
        return found


Run = Callable[[Any, Any, Any, Arguments, Pooling], dict[str, Any]]
"""From Q, K and LSE or None, to the results by name."""


def _blocks(length: Any, block: Any) -> Any:
    return (length + block - 1) // block


def _most_keys(k: Any, arguments: Arguments) -> Any:
    if (table := arguments.get("page_table")) is not None:
        room = table.shape[-1] * k.shape[2 if arguments.get("page_layout") == "hnd" else 1]
    elif arguments.get("cu_seqlens_q") is not None:
        room = k.shape[0]
    else:
        return k.shape[1 if arguments.get("layout") == "bshd" else 2]
    return min(max(arguments["max_kv_len"], 1), room)


def _with_bounds(arguments: Arguments) -> Arguments:
    """They size the results, so one that is missing is read from its table, which waits."""
    found = dict(arguments)
    for bound, table in (
        ("max_q_len", "cu_seqlens_q"),
        ("max_kv_len", "cu_seqlens_kv"),
        ("max_kv_len", "kv_lens"),
    ):
        if (x := found.get(table)) is not None and found.get(bound) is None:
            entries = [int(n) for n in (x.tolist() if hasattr(x, "tolist") else x)]
            if table != "kv_lens":
                entries = [end - start for start, end in zip(entries, entries[1:])]  # noqa: B905, RUF007
            found[bound] = max([0, *entries])
    return found


def _count(name: str, value: Any, least: int) -> Any:
    try:
        number = value if hasattr(value, "node") else operator.index(value)  # a SymInt has that
    except TypeError:
        number = None
    if number is None or not least <= number < _LONGEST:
        raise Error(f"{name} must be an integer from {least} to below 2^30, not {value!r}")
    return number


def _block_of(size: Any) -> tuple[int, int]:
    pair = size if isinstance(size, (tuple, list)) else (size, size)
    if len(pair) != 2:
        raise Error(f"block_size must be one or two positive integers, not {size}")
    return _count("block_size", pair[0], 1), _count("block_size", pair[1], 1)


def _heads_of(q: Any, arguments: Arguments, wanted: int | None) -> tuple[int, int]:
    """Those of Q, and of the sums."""
    if getattr(q, "ndim", 0) != (4 if arguments.get("cu_seqlens_q") is None else 3):
        raise Error("q must be an array of 4 dimensions, or of 3 in a packed batch")
    own = lse_shape(q, arguments.get("layout"))[-2]
    if wanted is not None and own % _count("heads", wanted, 1):
        raise Error(f"heads is {wanted}, which does not divide q's {own}")
    return own, own if wanted is None else wanted


def statistics(
    run: Run, q: Any, k: Any, lse: Any, arguments: Arguments, request: StatsRequest
) -> Stats:
    """All but `max_scores`, which the forward pass gives."""
    own, heads = _heads_of(q, arguments, request.heads)
    block, found = _block_of(request.block_size), {}
    if request.weights or request.key_totals:
        arguments = _with_bounds(arguments)
    if request.entropy or request.weights:
        pooling = Pooling(int(bool(request.entropy)), int(bool(request.weights)), -1, heads, *block)
        found = run(q, k, lse, arguments, pooling)
    if request.key_totals:
        # Each head is summed apart, since thread blocks share out only keys and heads here.
        totals = run(q, k, lse, arguments, Pooling(0, 1, -1, own, _LONGEST, 1))["weights"]
        shape = totals.shape[0], heads, own // max(heads, 1) * totals.shape[2], totals.shape[3]
        totals = totals.reshape(shape)
        found["key_totals"] = totals[:, :, 0] if shape[2] == 1 else totals.sum(2)
    return Stats(**found)


def top_k(
    run: Run, q: Any, k: Any, lse: Any, arguments: Arguments, wanted: tuple[Any, Any, Any]
) -> BlockLists:
    """`wanted` has the count, the block size and the heads."""
    count, block = _count("count", wanted[0], 0), _block_of(wanted[1])
    pooling = Pooling(0, 0, count, _heads_of(q, arguments, wanted[2])[1], *block)
    found = run(q, k, lse, _with_bounds(arguments), pooling)
    return BlockLists(block, found["top_counts"], found["top_indices"])


def without_values(k: Any, arguments: Arguments) -> tuple[Any, Arguments]:
    """A stand-in for V, of which a narrow one leaves the least to compile, and what matters."""
    if getattr(k, "ndim", 0) not in (3, 4):
        raise Error("k must be an array of 3 or 4 dimensions")
    own = {name: x for name, x in arguments.items() if name not in _UNUSED}
    if getattr(own.get("k_scale"), "ndim", 0) == 3:
        own["v_scale"] = own["k_scale"]
    return k[..., : _SCALED_ROW_VALUES if k.shape[-1] == _SCALED_ROW_BYTES else 8], own


def launch(
    program: Program,
    arrays: Arrays,
    inputs: tuple[Any, Any, Any],
    arguments: Arguments,
    pooling: Pooling,
    reference_kind: int | None = None,
) -> dict[str, Any]:
    """`inputs` are Q, K and LSE or None. With a `reference_kind`, the reference computes it."""
    q, k, lse = inputs
    v, own = without_values(k, arguments)
    call = prepare(program, arrays, q, k, v, {**own, STATISTICS: True}, None)
    floats = "f32" if reference_kind is None else "f64"
    results = {
        name: arrays.empty(shape, "i32" if name.startswith("top_") else floats)
        for name, shape in pooling.results(q, k, own).items()
    }
    # The LSE of a quantised pass belongs to other logits.
    call.add_statistics(None if arguments.get("quantize") else lse, *pooling[-2:], results)
    if reference_kind is None:
        _call.launch_unplanned(call, arrays)
    else:
        _capi.call("reference_statistics", call.kernel.bundle, call, reference_kind)
    return results
