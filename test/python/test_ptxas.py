"""What becomes of a compile when ptxas, or the folder for its files, lets it down."""

import os
import resource
import signal

import pytest

TOO_OLD = [
    "ptxas fatal   : Value 'sm_90a' is not defined for option 'gpu-name'",
    "ptxas k.ptx, line 5; fatal   : Unsupported .version 8.4; current version is '8.0'",
]


@pytest.fixture
def build(driver, tmp_path, monkeypatch):
    """Compiles with `tmp_path/bin` first on the path. Gives the bundle, or else the message."""
    (tmp_path / "p.attn").write_text("def mask(b, h, q, kv): return kv <= q")
    for name in ("bin", "temp"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temp"))
    monkeypatch.setenv("ATTNC_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("ATTNC_PTXAS", raising=False)

    def run(status=0, **options):
        done = driver("compile", "p.attn", "--head-dim=16", "-o", "out", status=status, **options)
        assert not list((tmp_path / "temp").iterdir())
        return done.stderr if status else (tmp_path / "out").read_bytes()

    return run


@pytest.fixture
def install(tmp_path):
    def write(script, name="ptxas"):
        path = tmp_path / "bin" / name
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
        return str(path)

    return write


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("echo 'ptxas error : out of registers' >&2; exit 255", "255\nptxas error : out of reg"),
        ("kill -KILL $$", "Killed"),
        ("exit 0", "no whole cubin"),
    ],
)
def test_a_failure_is_reported(build, install, script, message):
    path, text = install(script), build(status=1)
    assert f"{path} failed for sm_90a" in text
    assert message in text


def test_a_cubin_that_is_cut_short_is_refused(build, install, ptxas):
    install(f'{ptxas} "$@" && truncate -s -1 "$4"')
    assert "no whole cubin" in build(status=1)


@pytest.mark.parametrize("complaint", TOO_OLD)
def test_an_old_one_is_passed_over_unless_it_was_named(build, install, monkeypatch, complaint):
    path = install(f'echo "{complaint}" >&2; exit 255')
    bundle = build()
    monkeypatch.setenv("ATTNC_PTXAS", "")
    assert build() == bundle
    monkeypatch.setenv("ATTNC_PTXAS", path)
    assert complaint in build(status=1)


@pytest.mark.parametrize("wrong", ["/no/ptxas", "no-such-ptxas", "bin", "./p.attn"])
def test_a_wrong_name_is_refused_despite_the_cache(build, monkeypatch, wrong):
    monkeypatch.setenv("ATTNC_PTXAS", "")
    build()
    monkeypatch.setenv("ATTNC_PTXAS", wrong)
    assert f"ATTNC_PTXAS is '{wrong}'" in build(status=1)


def test_a_bare_name_is_found_and_sigchld_may_be_ignored(build, install, monkeypatch, ptxas):
    install(f'exec {ptxas} "$@"', "ptxas-12")
    monkeypatch.setenv("ATTNC_PTXAS", "ptxas-12")
    assert b"\x7fELF" in build(preexec_fn=lambda: signal.signal(signal.SIGCHLD, signal.SIG_IGN))


def fill_the_disk():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))


def test_a_full_disk_is_an_ordinary_error(build, install, tmp_path, monkeypatch):
    install("exit 0")
    assert "cannot write ptxas's files" in build(status=1, preexec_fn=fill_the_disk)
    monkeypatch.setenv("ATTNC_PTXAS", "")
    assert "cannot write out" in build(status=1, preexec_fn=fill_the_disk)
    assert not (tmp_path / "out").exists()
    assert not list((tmp_path / "cache").iterdir())


def test_a_missing_temporary_folder_is_named(build, install, monkeypatch):
    install("exit 0")
    monkeypatch.setenv("TMPDIR", "/no/folder")
    assert "in /no/folder: No such file" in build(status=1)
