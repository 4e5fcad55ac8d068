"""scripts/setup.sh on a Debian that has nothing installed, against stand-ins for apt's commands."""

import os
import shutil

import pytest
from commands import ROOT, run

STAND_INS = {
    "id": "echo 0",
    "dpkg-query": "exit 1",
    "apt-config": "echo \"parts='$SOURCES/'\"",
    "apt-cache": 'grep -qrs "^deb $SECURITY bookworm-security " "$SOURCES"',
    "apt-get": 'case $1 in indextargets) echo "$MIRROR" ;; install) echo "apt: $*" ;; esac',
}
MIRROR = "file:/mirror/debian/"
SECURITY = "file:/mirror/debian-security"
SOURCE = f"deb {SECURITY} bookworm-security main\n"


@pytest.fixture
def sources(tmp_path):
    (tmp_path / "sources").mkdir()
    return tmp_path / "sources"


@pytest.fixture
def set_up(tmp_path, sources):
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    for folder in ("bin", "build/venv"):
        (tmp_path / folder).mkdir(parents=True)
    shutil.copy(ROOT / "scripts/requirements-test.txt", tmp_path / "build/venv")
    for name, body in STAND_INS.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    fixed = {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}", "SOURCES": str(sources)}

    def call(mirror=MIRROR, security=SECURITY, status=0):
        script = tmp_path / "scripts/setup.sh"
        return run(script, status=status, MIRROR=mirror, SECURITY=security, **fixed)

    return call


def contents(folder):
    return {file.name: file.read_text() for file in folder.iterdir()}


def test_sources_that_have_llvm_are_left_alone(set_up, sources):
    (sources / "own.list").write_text(SOURCE)
    assert "libmlir-22-dev" in set_up().partition("apt: install")[2]
    assert contents(sources) == {"own.list": SOURCE}


def test_a_minimal_root_gets_the_security_suite_of_its_own_mirror(set_up, sources):
    before, _, installed = set_up().partition("apt: install")
    assert str(sources / "bookworm-security.list") in before
    assert "libmlir-22-dev" in installed
    assert contents(sources) == {"bookworm-security.list": SOURCE}


@pytest.mark.parametrize(
    ("mirror", "files"),
    [(MIRROR, {}), ("", {}), (MIRROR, {"bookworm-security.list": "# switched off\n"})],
    ids=["the mirror lacks it", "another release", "the user's own file"],
)
def test_a_suite_that_cannot_be_added_is_named_and_nothing_changes(set_up, sources, mirror, files):
    for name, text in files.items():
        (sources / name).write_text(text)
    output = set_up(mirror=mirror, security="file:/elsewhere", status=1)
    assert "apt's sources lack LLVM 22" in output
    assert "apt: install" not in output
    assert contents(sources) == files
