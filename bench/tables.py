"""Reads the CSV that scoreboard.sh prints, and makes the manual's tables from it.

A file may hold several runs, each of which starts with the header. A row in the unit "MiB" gives
the call's peak memory.
"""

import csv
import re
import statistics
from collections import defaultdict
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch
from typing import NamedTuple

DIRECTIONS = ("forward", "backward")
BEST_FA3, BEST_PEER = "fa3*", "[!a]*"  # All of attnc's own lines start with its name.


class Column(NamedTuple):
    """The speed of one contender as a multiple of another's."""

    title: str
    ours: str
    theirs: str


@dataclass
class Result:
    """What one run measured for one case, by direction and contenders."""

    group: str
    case: str
    times: dict[tuple[str, str], float] = field(default_factory=dict)
    mebibytes: dict[tuple[str, str], float] = field(default_factory=dict)

    def time(self, direction: str, peer: str) -> float | None:
        """The least, if `peer` is a pattern that several contenders match."""
        times = (
            ms for (way, name), ms in self.times.items() if way == direction and fnmatch(name, peer)
        )
        return min(times, default=None)

    def ratios(self, column: Column) -> dict[str, float]:
        found = {}
        for direction in DIRECTIONS:
            ours, theirs = (self.time(direction, p) for p in (column.ours, column.theirs))
            if ours and theirs:
                found[direction] = theirs / ours
        return found


def read(text: str) -> list[Result]:
    results: dict[tuple[int, str, str], Result] = {}
    run = 0
    for group, case, direction, peer, ms, rate, unit in csv.reader(text.splitlines()):
        if group == "group":
            run += 1
            continue
        result = results.setdefault((run, group, case), Result(group, case))
        if ms:
            result.times[direction, peer] = float(ms)
        if unit == "MiB" and rate:
            result.mebibytes[direction, peer] = float(rate)
    return list(results.values())


def markdown(header: list[str], *rows: list[str]) -> str:
    lines = ["|" + "|".join(f" {c} " if c else " " for c in row) + "|\n" for row in (header, *rows)]
    return "".join([lines[0], "|---" * len(header) + "|\n", *lines[1:]])


def multiples(ratios: dict[str, float]) -> str:
    return " / ".join(f"{ratio:.2f}x" for ratio in ratios.values())


def mean_text(mean: float) -> str:
    return f"{mean:.1f}x" if mean >= 10 else f"{mean:.2f}x"


@dataclass(frozen=True)
class Comparison:
    title: str
    cases: tuple[str, ...]
    """Groups or names, as on the command line of scoreboard.py."""
    columns: tuple[Column, ...]
    decimals: int = 2
    """Of its times, in milliseconds."""
    timed: str = "attnc"
    not_in_means: tuple[str, ...] = ()
    """The beginnings of cases' names."""
    shows_memory: bool = False

    def rows(self, results: list[Result]) -> list[Result]:
        """Each case comes from the first run that has the most columns, so no row mixes runs."""

        def coverage(result: Result) -> int:
            return sum(bool(result.ratios(column)) for column in self.columns)

        by_case = defaultdict(list)
        for wanted in self.cases:
            for result in results:
                if wanted in (result.group, result.case) and coverage(result):
                    by_case[result.case].append(result)
        return [max(runs, key=coverage) for runs in by_case.values()]

    def means(self, results: list[Result], column: Column) -> dict[str, float]:
        counted = (row for row in self.rows(results) if not row.case.startswith(self.not_in_means))
        rows = [row.ratios(column) for row in counted]
        means = {
            direction: statistics.geometric_mean(ratios)
            for direction in DIRECTIONS
            if (ratios := [row[direction] for row in rows if direction in row])
        }
        if not means:
            cases = ", ".join(self.cases)
            raise ValueError(f"no run times {column.ours} beside {column.theirs} on {cases}")
        return means

    def table(self, results: list[Result]) -> str:
        """A column has a mean if it covers all cases of a whole group."""
        rows = self.rows(results)
        lines = [["Case", "attnc, ms"]]
        for row in rows:
            times = [ms for (_, peer), ms in row.times.items() if peer == self.timed]
            lines.append([row.case, " / ".join(f"{ms:.{self.decimals}f}" for ms in times)])
        if not any(line[1] for line in lines[1:]):
            lines = [line[:1] for line in lines]
        last = ["**Geometric mean**", ""][: len(lines[0])]
        for column in self.columns:
            cells = [multiples(row.ratios(column)) for row in rows]
            for line, cell in zip(lines, [column.title, *cells], strict=True):
                line.append(cell)
            means = " / ".join(map(mean_text, self.means(results, column).values()))
            last.append(means if all(cells) else "")
        if self.shows_memory:
            peaks = [f"{row.mebibytes['backward', self.timed]:.0f}" for row in rows]
            for line, cell in zip([*lines, last], ["Backward, MiB", *peaks, ""], strict=True):
                line.append(cell)
        has_means = len(self.cases) == 1 and any(last[1:])
        return markdown(*lines, last) if has_means else markdown(*lines)


def summary(title: str, comparisons: list[Comparison], results: list[Result]) -> str:
    """A row of means for each comparison, which has one column."""
    rows = []
    for comparison in comparisons:
        means = comparison.means(results, *comparison.columns)
        cells = [mean_text(means[name]) if name in means else "" for name in DIRECTIONS]
        rows.append([comparison.title, *cells])
    return markdown([title, "Forward", "Backward"], *rows)


CUDNN = Column("Against cuDNN", "attnc", "cudnn")
FA3 = Column("Against FA3", "attnc", "fa3")
FLEX = Column("Against FlexAttention", "attnc", "flex")
DENSE = Column("Against dense attnc", "attnc", "attnc_dense")
FLA = Column("Against fla-core", "attnc", "fla")
BEST = Column("Against the best peer", "attnc", BEST_PEER)
PLAIN = Column("Against plain attnc", "attnc", "attnc_plain")
EIGHT_BITS = (
    *(Column(f"{x} against bf16", f"attnc_{x}", "attnc") for x in ("int8", "fp8")),
    *(Column(f"Always {x}", f"attnc_{x}_always", "attnc") for x in ("int8", "fp8")),
    Column("E4M3 inputs, against FA3", "attnc_e4m3", "fa3_e4m3"),
)

BY_CASE = {
    "models": Comparison("The calls of models", ("models",), (BEST, PLAIN), 3, shows_memory=True),
    "learned": Comparison("Learned scores", ("learned",), (PLAIN,), shows_memory=True),
    "families": Comparison("Related calls", ("families",), (BEST, PLAIN), 3, shows_memory=True),
    "dense": Comparison("Dense attention", ("dense",), (CUDNN, FA3)),
    "other": Comparison("Other sizes", ("other",), (CUDNN, FA3)),
    "flex": Comparison("Masks and scores", ("flex",), (FLEX, FA3)),
    "wide": Comparison("Head size 512", ("wide",), (FLEX,)),
    "offsets": Comparison("Keys and values with offsets", ("offsets",), (CUDNN,)),
    "sparse": Comparison("Fine-grained sparsity", ("sparse", "sparse_related"), (DENSE, FA3, FLA)),
    "8-bit": Comparison("8 bits", ("bits", "bits_related"), EIGHT_BITS),
}
BUSY = {
    "busy": Comparison(
        "Beside busy multiprocessors",
        ("flux_4608", "llama_8k"),
        tuple(Column(f"{x}, busy against idle", f"{x}_busy", x) for x in ("attnc", "cudnn")),
    )
}
COSTS = {
    "memory": Comparison(
        "The workspace's bound",
        ("dense", "other"),
        (Column("Against 1 GiB of stored tiles", "attnc", "attnc_1gib"),),
        shows_memory=True,
    ),
    "beyond": Comparison(
        "Weights, statistics and tangents",
        ("weights", "statistics", "pooled", "choosing", "tangents"),
        (Column("As a multiple of the baseline's time", "baseline", "attnc"),),
    ),
}
PLANNED = Column("Against FA3", "attnc_plan", BEST_FA3)
STEP = (
    PLANNED,
    Column("The same, without a plan", "attnc", BEST_FA3),
    Column("Batch-invariant against default", "attnc_invariant", "attnc_plan"),
)
SERVING = {
    group: Comparison(group, (group,), STEP, 4, "attnc_plan", ("mla", "fp8_prefill"))
    for group in ("serving", "related")
}
MMA_SYNC = Comparison(
    "mma.sync, against FlashAttention-2", ("dense",), (Column("Mean", "attnc_mma", "fa2"),)
)
DETERMINISTIC = Comparison(
    "The default, against deterministic",
    ("dense",),
    (Column("Mean", "attnc", "attnc_deterministic"),),
)
HEADLINE = [
    Comparison("The calls of models, against the best peer", ("models",), (BEST,)),
    Comparison("Dense, against cuDNN", ("dense",), (CUDNN,)),
    Comparison("Dense, against FlashAttention-3", ("dense",), (FA3,)),
    Comparison("Masks and scores, against FlexAttention", ("flex",), (FLEX,)),
    Comparison("Head size 512, against FlexAttention", ("wide",), (FLEX,)),
    replace(
        SERVING["serving"],
        title="An engine's calls, against FlashAttention-3",
        columns=(PLANNED,),
    ),
]
MEANS = {"headline": HEADLINE, "mma": [MMA_SYNC], "deterministic": [DETERMINISTIC]}


def with_tables(page: str, results: list[Result]) -> str:
    """Replaces the table that follows each line `<!-- bench/chart.py writes: NAME -->`."""

    def rewrite(found: re.Match[str]) -> str:
        marker, name = found.groups()
        if name in MEANS:
            return marker + summary("Geometric mean", MEANS[name], results)
        return marker + (BY_CASE | BUSY | COSTS | SERVING)[name].table(results)

    return re.sub(r"(<!-- bench/chart\.py writes: (\S+) -->\n\n)(?:\|.*\n)*", rewrite, page)
