"""The `attnc` command that pip installs. It becomes the driver, which is inside the package."""

import os
import signal
import sys
from pathlib import Path


def main() -> None:
    driver = Path(__file__).resolve().parent / "bin" / "attnc"
    if not driver.exists():
        sys.exit(f"error: {driver} is missing; install attnc again, or run build/bin/attnc")
    # Python ignores these, and the driver would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(driver, ["attnc", *sys.argv[1:]])
