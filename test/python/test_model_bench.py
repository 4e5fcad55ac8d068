"""bench/model_calls.py at tiny shapes."""

import pytest

import attnc

torch = pytest.importorskip("torch")


@pytest.fixture
def run(bench):
    """Gives the exit status, the rows by pass and line, and the notes."""

    def run(*arguments):
        status, rows, notes = bench("model_calls", *arguments)
        return status, {(row[2], row[3]): row[4:] for row in rows}, notes

    return run


@pytest.mark.parametrize(
    "case", ["bert_packed", "padding_additive", "swin_bias", "gpt_oss_window", "learned_gates"]
)
def test_each_family_runs_in_both_passes(run, case):
    status, rows, notes = run(case, "--lines", "attnc")
    assert (status, rows.keys()) == (0, {("forward", "attnc"), ("backward", "attnc")}), notes


def test_a_line_that_ignores_its_mask_gets_no_row(run, monkeypatch):
    attend = attnc.scaled_dot_product_attention
    monkeypatch.setattr(attnc, "scaled_dot_product_attention", lambda *qkv, **_: attend(*qkv))
    status, rows, notes = run("clip_text_77", "--lines", "attnc,fa2")
    assert (status, {line for _, line in rows}) == (1, {"fa2"})
    assert "clip_text_77 forward attnc is WRONG" in notes


@pytest.mark.usefixtures("gpu")
def test_a_row_has_the_peak_memory(run):
    status, rows, notes = run("flux_4608", "--lines", "attnc,fa2", "--device", "cuda")
    _, mebibytes, unit = rows["backward", "attnc"]
    assert (status, unit) == (0, "MiB"), notes
    assert 0 < float(mebibytes) < 1
