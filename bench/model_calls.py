"""Times attnc and its peers on the calls of real models, and prints CSV.

Beside each time stands the memory that the call takes at its peak, apart from its results. The
lines take turns, as on the scoreboard. attnc gets no row if it differs from the first peer that
computes the same. Notes and ratios go to standard error.
"""

import argparse
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
import torch._functorch.config
from busy import busy_multiprocessors
from cases import compare_ms, host_ms, peak_mib
from command import describe, machine, note, parse_with, parser_for
from model_cases import CASES, Case, Problem

LINES = {
    "attnc": "the case's call",
    "attnc_plain": "the same without the bias or the score, or with a boolean mask",
    "cudnn": "PyTorch's cuDNN attention",
    "fa2": "PyTorch's FlashAttention-2",
    "efficient": "PyTorch's memory-efficient attention",
    "fa3": "FlashAttention-3",
    "flex": "compiled FlexAttention, which is slow to compile and runs only if it is named",
}
TOLERANCE = 2e-2

Runs = dict[str, Callable[[], Any]]


class Measurement:
    """Making one runs each line once, in both passes."""

    def __init__(self, case: Case, x: Problem, lines: list[str]) -> None:
        self.case, self.failed = case, False
        forward: Runs = {name: run for name, run in (x.lines | x.unlike).items() if name in lines}
        outs = self._admit("forward", forward, x)
        dout = torch.randn_like(next(iter(outs.values()))) if outs else None
        backward: Runs = {
            name: partial(
                torch.autograd.grad, out, x.leaves, dout, retain_graph=True, allow_unused=True
            )
            for name, out in outs.items()
        }
        self._admit("backward", backward, x)
        self.runs = {"forward": forward, "backward": backward}

    def _admit(self, direction: str, runs: Runs, x: Problem) -> dict[str, Any]:
        """Removes the lines that fail, and gives the results of the others."""
        results = {}
        for name, run in list(runs.items()):
            try:
                results[name] = run()
            except torch.AcceleratorError:
                raise
            except Exception as error:
                note(f"{self.case.name} {direction} {name} is left out: {describe(error)}")
                self.failed |= name == "attnc"
                del runs[name]
        peers = [name for name in results if name in x.lines and name != "attnc"]
        if "attnc" in results and peers:
            distance = difference(results["attnc"], results[peers[0]])
            if not distance < TOLERANCE:
                note(f"{self.case.name} {direction} attnc is WRONG by {distance:.1e}")
                self.failed = True
                del runs["attnc"]
        return results

    def report(self, options: argparse.Namespace) -> None:
        for direction, runs in self.runs.items():
            on_gpu = options.device == "cuda"
            times = (host_ms if options.tiny else compare_ms)(runs) if runs else {}
            if options.busy:
                with busy_multiprocessors(options.busy):
                    times |= {f"{name}_busy": ms for name, ms in compare_ms(runs).items()}
            for name, ms in times.items():
                memory = f"{peak_mib(runs[name]):.1f}" if on_gpu and name in runs else ""
                row = f"{self.case.group},{self.case.name},{direction},{name}"
                print(f"{row},{ms:.4f},{memory},MiB", flush=True)
            if ours := times.pop("attnc", None):
                ratios = "".join(f", {ms / ours:.2f} x {name}" for name, ms in times.items())
                note(f"{self.case.name} {direction}: {ours:.3f} ms{ratios}")


def difference(ours: Any, theirs: Any) -> float:
    """The relative L2 error of a tensor, or of several taken as one."""
    pairs = list(zip(ours, theirs, strict=True)) if isinstance(ours, tuple) else [(ours, theirs)]
    errors = torch.stack([(x.detach().float() - y.detach()).norm() for x, y in pairs])
    return float(errors.norm() / torch.stack([y.detach().float().norm() for _, y in pairs]).norm())


def parse(arguments: list[str]) -> tuple[argparse.Namespace, list[Case]]:
    parser = parser_for(__doc__, CASES, LINES)
    parser.add_argument(
        "--busy",
        type=int,
        default=0,
        help="also time each line beside so many busy multiprocessors",
    )
    options, cases = parse_with(parser, arguments, CASES, LINES)
    if options.device == "cpu" and options.busy:
        parser.error("the simulator has no --busy")
    return options, cases


def main(arguments: list[str]) -> int:
    options, cases = parse(arguments)
    if "flex" in options.lines:  # This lets one compiled graph run backward repeatedly.
        torch._functorch.config.donated_buffer = False
    # Threads compile attnc's kernels. The peers choose their back end globally, so they come after.
    with ThreadPoolExecutor(os.cpu_count()) as threads, torch.device(options.device):
        torch.manual_seed(0)
        problems = [case.make(case.shape.tiny() if options.tiny else case.shape) for case in cases]
        for x in problems:
            for name, run in (x.lines | x.unlike).items():
                if name.startswith("attnc"):
                    threads.submit(run)
    measurements = [Measurement(*each, options.lines) for each in zip(cases, problems, strict=True)]
    note(f"on {machine(options)}")
    print("group,case,direction,peer,ms,rate,unit", flush=True)
    for measurement in measurements:
        measurement.report(options)
    return int(any(measurement.failed for measurement in measurements))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
