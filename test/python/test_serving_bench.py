"""bench/serving.py at tiny shapes, where attnc.flash3 stands in for FlashAttention-3."""

import importlib

import pytest
from support import ROOT

torch = pytest.importorskip("torch")


@pytest.fixture
def serving(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench")
    return importlib.import_module("serving")


@pytest.fixture
def run(serving, capsys):
    """Gives the exit status, the lines that got a row, and the notes."""

    def run(*arguments):
        status = serving.main(["--tiny", "--fa3", "attnc.flash3", *arguments])
        out, notes = capsys.readouterr()
        results = importlib.import_module("tables").read(out)
        return status, {peer for result in results for _, peer in result.times}, notes

    return run


EVERYWHERE = "attnc_plan attnc_invariant fa3"


@pytest.mark.parametrize(
    ("case", "lines"),
    [
        ("llama_b8_2k_wide", "attnc attnc_nomask fa3_meta"),
        ("mixed*", "attnc attnc_two_calls"),
        ("fp8_b1_32k", "attnc attnc_nomask attnc_bf16"),
        ("fp8_prefill*", "attnc attnc_bf16 attnc_fp8 attnc_e4m3"),
        ("gptoss_window*", "attnc attnc_sinks"),
        ("shared_prefix_8k*", "attnc attnc_nomask attnc_cascade fa3_cascade"),
        ("shared_prefix_3*", "attnc attnc_nomask fa3_cascade"),
        ("append_b8_2k", "attnc_flash attnc_scatter fa3_scatter"),
        ("host_decode", "attnc attnc_nomask attnc_flash"),
    ],
)
def test_every_line_of_a_case_agrees_with_the_reference(run, device, case, lines):
    status, found, notes = run(case, "--device", "cuda" if device.name == "cuda" else "cpu")
    assert (status, found) == (0, {*EVERYWHERE.split(), *lines.split()}), notes


def test_a_line_that_does_not_append_gets_no_row(run, monkeypatch):
    inputs = importlib.import_module("serving_inputs")
    monkeypatch.setattr(inputs.Inputs, "scatter", lambda self, layer: None)
    status, found, notes = run("append_b8_2k", "--lines", "attnc_flash,attnc_scatter")
    assert (status, found) == (1, {"attnc_flash"})
    assert "append_b8_2k attnc_scatter is WRONG" in notes


def test_a_peer_that_cannot_be_imported_is_left_out(run):
    status, found, notes = run("llama_b1_2k", "--lines", "attnc,fa3", "--fa3", "absent")
    assert (status, found) == (0, {"attnc"})
    assert "FA3 is left out: ModuleNotFoundError" in notes


def test_unknown_names_are_refused(run, capsys):
    with pytest.raises(SystemExit):
        run("lama*", "--lines", "attnc,fa4")
    assert "no such case or line: lama*, fa4" in capsys.readouterr().err


def test_the_mean_is_of_ordinary_lines_against_the_best_of_fa3(serving):
    cases = {case.name: case for case in serving.CASES}
    times = {
        "llama_b1_2k": {"attnc": 4, "attnc_plan": 1, "attnc_nomask": 0.1, "fa3": 9, "fa3_meta": 8},
        "append_b8_2k": {"attnc_flash": 2, "attnc_scatter": 0.1, "fa3": 3, "fa3_scatter": 1},
        "llama_b8_2k": {"fa3": 1},
        "mla_h16_b64_4k": {"attnc": 100, "fa3": 1},
        "fp8_prefill_2k_over_6k": {"attnc": 100, "fa3": 1},
        "heads_8_1_b4_16k": {"attnc": 1, "fa3": 3},
    }
    assert list(serving.table([(cases[name], each) for name, each in times.items()]))[-2:] == [
        "serving: 2.00 x FA3 over 2 of 3 cases, at least 0.50 (append_b8_2k)",
        "related: 3.00 x FA3 over 1 of 1 cases, at least 3.00 (heads_8_1_b4_16k)",
    ]


def test_the_profile_counts_a_launch_for_each_layer(run, gpu):
    *_, notes = run("llama_b1_2k", "--device", "cuda", "--lines", "attnc_plan", "--profile")
    assert "     2 x " in notes.partition("llama_b1_2k attnc_plan, 2 layers:")[2]
