"""Times attnc and its peers on fine-grained sparsity and on wide heads, and prints CSV.

The rate counts visible pairs only, and the backward pass as 2.5 times the forward. The lines take
turns, as on the scoreboard. Each is first compared with fp32 attention for a sample of the queries,
which alone get a gradient in that check. A line whose error is too large gets no row. Notes, errors
and ratios go to standard error.
"""

import argparse
import ast
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch._functorch.config
from cases import compare_ms, host_ms
from command import describe, machine, note, parse_with, parser_for
from sparse_cases import CASES, Case, Problem, Run
from torch import Tensor

import attnc

LINES = {
    "attnc": "the case's call; lists for a key head are repeated for each of its query heads",
    "attnc_key_heads": "the same with one list for each key head",
    "attnc_dense": "dense or causal attention on the same inputs, which is not checked",
    "fa3": "FlashAttention-3, with each chosen key as a page",
    "fla": "parallel_nsa of fla-core",
    "flex": "compiled FlexAttention, which is slow to compile and runs only if it is named",
}
TOLERANCE, CHUNK = 1e-2, 256


@dataclass(frozen=True)
class Line:
    prepare: Callable[[], Run]
    compile: Callable[[], object] = lambda: None
    """Gets the line's kernels compiled. Any thread may call it."""


def lines_of(x: Problem, options: argparse.Namespace) -> dict[str, Line]:
    def ours(program: str, keywords: dict[str, Any]) -> Line:
        attend = attnc.compile(program, **dict(options.option))
        q, k, v = x.q, *(x.pages or (x.k, x.v))
        keywords = keywords | x.layout
        is_packed = "cu_seqlens_q" in keywords
        if is_packed:
            q, k, v = (t.squeeze(0).transpose(0, 1) for t in (q, k, v))
        attention = partial(attend, q, k, v, **keywords)
        run = (lambda: attention().transpose(0, 1)[None]) if is_packed else attention
        return Line(lambda: run, partial(attend.precompile, q, k, v, **keywords))

    lines = {"attnc": ours(x.program, x.keywords)}
    lines |= {name: ours(x.program, x.keywords | more) for name, more in x.variants.items()}
    if x.dense is not None:
        lines["attnc_dense"] = ours(x.dense, {})
    lines |= {name: Line(prepare) for name, prepare in x.peers.items()}
    return {name: line for name, line in lines.items() if name in options.lines}


def forward_flops(x: Problem) -> float:
    batch, heads, length, dim = x.q.shape
    pairs = 0.0
    for rows in torch.split(torch.arange(length), 8 * CHUNK):
        visible = x.visible(rows)
        pairs += int(visible.count_nonzero()) / (visible.shape[0] * visible.shape[1])
    return 2 * batch * heads * pairs * (dim + x.v.shape[3])


class Reference:
    """fp32 attention for a sample of the queries, which includes the first and the last."""

    def __init__(self, x: Problem, count: int, with_gradients: bool) -> None:
        length, kv_heads = x.q.shape[2], x.k.shape[1]
        self.rows = torch.cat([torch.tensor([0, length - 1]), torch.randperm(length)[:count]])
        self.rows = torch.unique(self.rows)
        self.dout = x.q.new_zeros(*x.q.shape[:3], x.v.shape[3])
        self.dout[:, :, self.rows] = torch.randn_like(self.dout[:, :, self.rows])
        q, k, v = (t.detach().float().requires_grad_(with_gradients) for t in (x.q, x.k, x.v))
        outs = []
        for rows in torch.split(self.rows, CHUNK):
            grouped = torch.unflatten(q[:, :, rows], 1, (kv_heads, -1))
            scores = torch.einsum("bhgqd,bhkd->bhgqk", grouped, k) * q.shape[3] ** -0.5
            weights = scores.masked_fill(~x.visible(rows)[:, :, None], -torch.inf).softmax(-1)
            out = torch.einsum("bhgqk,bhkd->bhgqd", weights, v).flatten(1, 2)
            if with_gradients:
                torch.autograd.backward(out, self.dout[:, :, rows].float())
            outs.append(out.detach())
        self.out = torch.cat(outs, 2)
        self.gradients: list[Any] = [q.grad, k.grad, v.grad]
        if with_gradients and not x.v.is_leaf:  # V is the front of K.
            self.gradients[1][..., : v.shape[3]] += self.gradients.pop()


def difference(results: tuple[Tensor, ...], expected: list[Tensor]) -> float:
    """The largest relative L2 error, or NaN."""
    errors = [(a.detach() - b).norm() / b.norm() for a, b in zip(results, expected, strict=True)]
    return float(torch.stack(errors).max())


class Measurement:
    def __init__(self, case: Case, x: Problem, options: argparse.Namespace) -> None:
        self.case, self.x, self.is_tiny = case, x, options.tiny
        self.has_backward = bool(x.leaves) and not options.forward
        self.reference = Reference(x, options.rows, self.has_backward)
        self.flops = forward_flops(x)
        self.runs: dict[str, dict[str, Run]] = {"forward": {}, "backward": {}}
        self.errors: dict[tuple[str, str], float] = {}
        self.failed = False

    def add(self, name: str, line: Line) -> None:
        try:
            self._check(name, line.prepare())
        except torch.AcceleratorError:
            raise
        except Exception as error:
            note(f"{self.case.name} {name} is left out: {describe(error)}")
            self.failed |= name == "attnc"

    def _check(self, name: str, run: Run) -> None:
        reference, out = self.reference, run()
        error = difference((out[:, :, reference.rows],), [reference.out])
        self._admit("forward", name, run, error if out.isfinite().all() else torch.nan)
        if self.has_backward:
            backward = partial(torch.autograd.grad, out, self.x.leaves, retain_graph=True)
            error = difference(backward(reference.dout), reference.gradients)
            self._admit("backward", name, partial(backward, torch.randn_like(out)), error)

    def _admit(self, direction: str, name: str, run: Run, error: float) -> None:
        if name != "attnc_dense":
            if not error < TOLERANCE:
                note(f"{self.case.name} {direction} {name} is WRONG by {error:.1e}")
                self.failed = True
                return
            self.errors[direction, name] = error
        self.runs[direction][name] = run

    def report(self) -> None:
        for direction, runs in self.runs.items():
            times = (host_ms if self.is_tiny else compare_ms)(runs) if runs else {}
            flops = self.flops * (2.5 if direction == "backward" else 1)
            for name, ms in times.items():
                row = f"{self.case.group},{self.case.name},{direction},{name}"
                print(f"{row},{ms:.4f},{flops / ms / 1e9:.1f},TFLOP/s", flush=True)
            ours, error = times.pop("attnc", None), self.errors.get((direction, "attnc"))
            if ours:
                ratios = "".join(f", {ms / ours:.2f} x {name}" for name, ms in times.items())
                note(f"{self.case.name} {direction}: error {error:.1e}{ratios}")

    def print_kernels(self) -> None:
        for direction, runs in self.runs.items():
            for name, run in runs.items():
                with torch.profiler.profile(
                    activities=[torch.profiler.ProfilerActivity.CUDA]
                ) as profile:
                    run()
                    torch.cuda.synchronize()
                note(f"{self.case.name} {direction} {name}:")
                for event in profile.events() or ():
                    if event.device_type == torch.profiler.DeviceType.CUDA:
                        note(f"  {event.time_range.elapsed_us():10.1f} us  {event.name[:100]}")


def option(text: str) -> tuple[str, Any]:
    name, value = text.split("=")
    return name, ast.literal_eval(value)


def parse(arguments: list[str]) -> tuple[argparse.Namespace, list[Case]]:
    parser = parser_for(__doc__, CASES, LINES)
    add = parser.add_argument
    add("--forward", action="store_true", help="leave out the backward pass")
    add("--option", type=option, action="append", default=[], help="of attnc, such as block_n=64")
    add("--rows", type=int, default=CHUNK, help=f"the queries to check; default: {CHUNK}")
    add("--profile", action="store_true", help="list the kernels of each line")
    options, cases = parse_with(parser, arguments, CASES, LINES)
    if options.device == "cpu" and options.profile:
        parser.error("the simulator has no --profile")
    return options, cases


def main(arguments: list[str]) -> int:
    options, cases = parse(arguments)
    start, work = time.perf_counter(), []
    if "flex" in options.lines:  # This lets one compiled graph run backward repeatedly.
        torch._functorch.config.donated_buffer = False
    # A line that fails to compile fails again when it is checked, and is reported then.
    with ThreadPoolExecutor(os.cpu_count()) as threads, torch.device(options.device):
        for case in cases:
            torch.manual_seed(0)
            x = case.make(*(case.tiny if options.tiny else case.real))
            work.append((case, x, lines := lines_of(x, options)))
            for line in lines.values():
                threads.submit(line.compile)
    note(f"on {machine(options)}; inputs and kernels took {time.perf_counter() - start:.1f} s")
    print("group,case,direction,peer,ms,rate,unit", flush=True)
    failed, profiled = False, []
    for case, x, lines in work:
        with torch.device(options.device):
            measurement = Measurement(case, x, options)
        for name, line in lines.items():
            measurement.add(name, line)
        measurement.report()
        failed |= measurement.failed
        if options.profile:
            profiled.append(measurement)
    # The profiler slows later launches, so it comes last.
    for measurement in profiled:
        measurement.print_kernels()
    note(f"the run took {time.perf_counter() - start:.1f} s")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
