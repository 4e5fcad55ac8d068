"""bench/beyond_softmax.py at tiny shapes."""

import attnc


def test_every_case_gets_a_row(bench):
    status, rows, notes = bench("beyond_softmax", "--lines", "attnc")
    assert (status, len(rows)) == (0, 16), notes


def test_the_baseline_for_choosing_keys_runs(bench):
    status, rows, notes = bench("beyond_softmax", "choosing")
    assert (status, [row[3] for row in rows]) == (0, ["attnc", "baseline"]), notes


def test_a_case_that_ignores_its_mask_gets_no_row(bench, monkeypatch):
    compile = attnc.compile
    monkeypatch.setattr(attnc, "compile", lambda text: compile(text.replace("kv <= q", "True")))
    status, rows, notes = bench("beyond_softmax", "key_totals")
    assert (status, rows) == (1, [])
    assert "key_totals is WRONG" in notes
