"""bench/sparse.py at tiny shapes."""

import sys

import pytest

import attnc

torch = pytest.importorskip("torch")


@pytest.fixture
def run(bench):
    """Gives the exit status, the passes and lines that got a row, and the notes."""

    def run(*arguments):
        status, rows, notes = bench("sparse", *arguments)
        return status, {(row[2], row[3]) for row in rows}, notes

    return run


@pytest.mark.parametrize(
    ("case", "passes"),
    [
        ("sparse_nsa", "forward backward"),
        ("sparse_dsa", "forward"),
        ("dsa_training", "forward backward"),
        ("dsa_decode_h16_q2", "forward"),
        ("video_odd", "forward backward"),
        ("video_packed", "forward backward"),
        ("video_chunk_paged", "forward"),
        ("dilated_3*", "forward backward"),
        ("d320*", "forward"),
    ],
)
def test_each_family_agrees_with_the_reference(run, device, case, passes):
    where = "cuda" if device.name == "cuda" else "cpu"
    status, found, notes = run(case, "--lines", "attnc", "--device", where)
    assert (status, found) == (0, {(each, "attnc") for each in passes.split()}), notes


def test_lists_may_be_given_for_each_key_head(run):
    status, found, notes = run("sparse_nsa", "--lines", "attnc_key_heads", "--forward")
    assert (status, found) == (0, {("forward", "attnc_key_heads")}), notes


def test_a_line_that_ignores_its_lists_gets_no_row(run, monkeypatch):
    monkeypatch.setattr(attnc, "BlockLists", lambda *_, **__: None)
    status, found, notes = run("sparse_nsa", "--lines", "attnc,attnc_dense", "--forward")
    assert (status, found) == (1, {("forward", "attnc_dense")})
    assert "sparse_nsa forward attnc is WRONG" in notes


def test_a_peer_that_cannot_be_imported_is_left_out(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn_interface", None)
    status, found, notes = run("sparse_dsa")
    assert (status, found) == (0, {("forward", "attnc")})
    assert "sparse_dsa fa3 is left out: ModuleNotFoundError" in notes


def test_unknown_names_are_refused(run, capsys):
    with pytest.raises(SystemExit):
        run("nas*", "--lines", "attnc,fa4")
    assert "no such case or line: nas*, fa4" in capsys.readouterr().err
