"""The chart and the tables that repeat docs/performance.csv."""

import importlib
import re

import pytest
from support import ROOT

HEADER = "group,case,direction,peer,ms,rate,unit\n"
SCOREBOARD = (ROOT / "docs" / "performance.csv").read_text()


@pytest.fixture
def chart(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench")
    return importlib.import_module("chart")


@pytest.fixture
def tables(chart):
    return importlib.import_module("tables")


def run(group, times):
    """As scoreboard.py prints it, from {case: {peer: its times}}."""
    return HEADER + "".join(
        f"{group},{case},{direction},{peer},{ms:.4f},600,TFLOP/s\n"
        for case, peers in times.items()
        for peer, each in peers.items()
        for direction, ms in zip(("forward", "backward"), each, strict=False)
    )


def test_the_chart_and_the_tables_are_those_of_the_csv(chart):
    for path, text in chart.generated(SCOREBOARD).items():
        assert path.read_text() == text, f"{path.name} is out of date; run bench/chart.py"


def test_every_table_has_its_place_in_a_page(chart, tables):
    pages = "".join(chart.generated(SCOREBOARD).values())
    names = re.findall(r"writes: (\S+) -->\n\n\|", pages)
    known = tables.BY_CASE | tables.BUSY | tables.COSTS | tables.SERVING | tables.MEANS
    assert sorted(names) == sorted(known)


def test_the_csv_has_the_scoreboards_columns():
    assert SCOREBOARD.startswith(HEADER)
    assert f'print("{HEADER.strip()}")' in (ROOT / "bench" / "scoreboard.py").read_text()


def test_times_become_ratios_and_geometric_means(tables):
    first = {"attnc": (1, 2), "flex": (2, 1), "fa3": (1.5, 2)}
    text = run("flex", {"first": first, "second": {"attnc": (0.5, 1), "flex": (4, 2)}})
    assert tables.BY_CASE["flex"].table(tables.read(text)).splitlines()[2:] == [
        "| first | 1.00 / 2.00 | 2.00x / 0.50x | 1.50x / 1.00x |",
        "| second | 0.50 / 1.00 | 8.00x / 2.00x | |",
        "| **Geometric mean** | | 4.00x / 1.00x | |",
    ]


def test_a_table_without_a_whole_column_has_no_row_of_means(tables):
    cases = {"first": {"attnc": (1,), "flex": (2,)}, "second": {"attnc": (1,), "fa3": (3,)}}
    assert tables.BY_CASE["flex"].table(tables.read(run("flex", cases))).splitlines()[2:] == [
        "| first | 1.00 | 2.00x | |",
        "| second | 1.00 | | 3.00x |",
    ]


def test_a_row_takes_all_its_times_from_one_run(tables):
    dense = {"attnc": (1, 2), "cudnn": (9, 9), "fa3": (9, 9)}
    paged = {"attnc": (2,), "cudnn": (3,), "fa3": (4,), "attnc_paged": (2.5,)}
    text = "".join(run("dense", {"d128_4k_causal": times}) for times in (dense, paged))
    columns = tables.CUDNN, tables.FA3, tables.Column("Paged", "attnc_paged", "attnc")
    table = tables.Comparison("", ("decode", "dense"), columns, 3).table(tables.read(text))
    assert table.splitlines()[2:] == ["| d128_4k_causal | 2.000 | 1.50x | 2.00x | 0.80x |"]


def test_serving_meets_the_best_way_to_call_fa3_and_leaves_mla_out_of_the_mean(tables):
    ours = {"attnc_plan": (1,), "attnc": (2,), "attnc_invariant": (4,)}
    cases = {"llama": {**ours, "fa3": (5,), "fa3_meta": (3,)}, "mla": {**ours, "fa3": (0.5,)}}
    table = tables.SERVING["serving"].table(tables.read(run("serving", cases)))
    assert table.splitlines()[2:] == [
        "| llama | 1.0000 | 3.00x | 1.50x | 0.25x |",
        "| mla | 1.0000 | 0.50x | 0.25x | 0.25x |",
        "| **Geometric mean** | | 3.00x | 1.50x | 0.25x |",
    ]


def test_a_models_call_meets_its_fastest_peer_and_shows_its_memory(tables):
    times = {"attnc": 1, "attnc_plain": 0.5, "cudnn": 4, "fa2": 3}
    text = HEADER + "".join(f"models,a,backward,{p},{ms},{8 * ms},MiB\n" for p, ms in times.items())
    table = tables.BY_CASE["models"].table(tables.read(text))
    assert table.splitlines()[2] == "| a | 1.000 | 3.00x | 0.50x | 8 |"


def test_a_missing_peer_is_an_error(chart):
    without = "".join(line for line in SCOREBOARD.splitlines(True) if "fa3" not in line)
    with pytest.raises(ValueError, match="no run times attnc beside fa3 on dense"):
        chart.generated(without)
