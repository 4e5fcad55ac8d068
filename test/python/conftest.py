"""One numerical suite serves the simulator and, where there is one, the GPU."""

import importlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, Gpu, Simulator, has_gpu

# When threads race to MKL's first `exp` or `tanh`, PyTorch's result can lose three digits.
os.environ["OMP_NUM_THREADS"] = "1"

NO_GPU = pytest.mark.skipif(not has_gpu(), reason="needs a Hopper GPU and PyTorch")


@pytest.fixture(params=["sim", pytest.param("cuda", marks=[NO_GPU, pytest.mark.gpu])])
def device(request):
    return Simulator() if request.param == "sim" else Gpu()


@pytest.fixture(params=[pytest.param("cuda", marks=[NO_GPU, pytest.mark.gpu])])
def gpu():
    return Gpu()


@pytest.fixture(autouse=True)
def _own_user_files(tmp_path, tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.getbasetemp()
    shared = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder
    monkeypatch.setenv("ATTNC_CACHE_DIR", str(shared / "kernels"))
    monkeypatch.setenv("ATTNC_TUNING_DIR", str(tmp_path / "tuning"))


@pytest.fixture
def driver(tmp_path):
    """Runs `attnc` in an empty folder, and checks its exit status."""
    binary = Path(os.environ.get("ATTNC_BIN_DIR", ROOT / "build" / "bin")) / "attnc"

    def run(*arguments, status=0, prefix=(), **options):
        command = [*prefix, binary, *map(str, arguments)]
        done = subprocess.run(
            command, cwd=tmp_path, capture_output=True, text=True, check=False, **options
        )
        assert done.returncode in ((0, 1) if status is None else (status,)), (
            done.stdout + done.stderr
        )
        return done

    return run


@pytest.fixture
def bench(monkeypatch, capsys):
    """Runs a script of bench/ at tiny shapes. Gives the exit status, the rows and the notes."""
    monkeypatch.syspath_prepend(ROOT / "bench")

    def run(script, *arguments):
        status = importlib.import_module(script).main(["--tiny", *arguments])
        out, notes = capsys.readouterr()
        return status, [line.split(",") for line in out.splitlines()[1:]], notes

    return run


@pytest.fixture(scope="session")
def ptxas():
    installed = sorted(Path(sys.prefix).glob("lib/*/site-packages/nvidia/*/bin/ptxas"))
    found = installed[-1] if installed else shutil.which("ptxas")
    if not found:
        (pytest.fail if os.environ.get("ATTNC_REQUIRE_PTXAS") else pytest.skip)("needs ptxas")
    return found
