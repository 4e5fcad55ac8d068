"""What the tests of installation share."""

import os
import subprocess
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
BUILD = Path(os.environ.get("ATTNC_BUILD_DIR", ROOT / "build"))


def run(*command, status=0, cwd=None, **environment):
    """Both streams of a command. A variable given as None is removed."""
    variables = {name: x for name, x in (os.environ | environment).items() if x is not None}
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    done = subprocess.run(command, check=False, cwd=cwd, env=variables, **output)
    assert done.returncode == status, done.stdout
    return done.stdout
