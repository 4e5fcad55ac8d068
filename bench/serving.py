"""Times attnc and FlashAttention-3 (FA3) on an inference engine's calls, and prints CSV.

A time is for one layer. A CUDA graph holds a step of 4 to 32 layers, each with its own shuffled
pages, which together are several times the L2 cache. That cache is also swept before each replay.
The lines take turns, and the time is the median of 9 replays. The group "host" gives the host's
time for an eager call instead. The rate is the relative L2 error of the replayed output against
fp32; a line whose error is too large gets no row. Notes and a table of ratios go to standard error.
"""

import argparse
import importlib
import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from command import describe, machine, note, parse_with, parser_for
from serving_cases import BF16, CASES, Case, tiny
from serving_inputs import Inputs, Memory, pools
from serving_lines import LINES, Line, ours, theirs
from serving_table import Times, table

import attnc

ROUNDS, HOST_CALLS = 9, 50
TOLERANCE, TOLERANCE_OF_8_BITS = 1e-2, 5e-2


class Step:
    """A line that has run once, and whose result has been compared with the reference."""

    def __init__(self, line: Line, memory: Memory) -> None:
        self.line, self.memory, inputs = line, memory, line.inputs
        self.layers = len(inputs.tables)
        self.graph: torch.cuda.CUDAGraph | None = None
        inputs.erase_appended()
        self.layer = line.begin_step()
        out = self.layer(self.layers - 1)
        if memory.device == "cuda" and inputs.case.group != "host":
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                self.layer = line.begin_step()
                outputs = [self.layer(i) for i in range(self.layers)]
            out = outputs[-1]
            for part in out if isinstance(out, tuple) else (out,):
                part.fill_(torch.nan)  # It may lie where an earlier line left the right result.
            inputs.erase_appended()
            graph.replay()
            self.graph = graph
        if isinstance(out, tuple):
            out = torch.cat([part.flatten(0, -3) for part in out])
        self.difference = inputs.difference(out, line.with_sinks)

    @property
    def is_right(self) -> bool:
        in_8_bits = (
            self.line.name.startswith(("fa3", "attnc_fp8", "attnc_e4m3"))
            and self.line.inputs.case.cache != BF16
        )
        return self.difference < (TOLERANCE_OF_8_BITS if in_8_bits else TOLERANCE)

    def milliseconds(self) -> float:
        if self.graph is None:
            return self._host_milliseconds()
        event: Any = torch.cuda.Event
        start, end = event(enable_timing=True), event(enable_timing=True)
        pools(self.memory, BF16)[0][: 2**28].sum()  # Sweeps L2, and hides the graph's launch.
        start.record()
        self.graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / self.layers

    def _host_milliseconds(self) -> float:
        calls, start = HOST_CALLS if self.memory.device == "cuda" else 1, time.perf_counter()
        for _ in range(calls):
            self.layer(0)
        seconds = time.perf_counter() - start
        wait(self.memory)
        return seconds * 1e3 / calls

    def print_kernels(self) -> None:
        if self.graph is None:
            return
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            self.graph.replay()
            wait(self.memory)
        kernels = defaultdict(list)
        for event in profile.events() or ():
            if event.device_type == torch.profiler.DeviceType.CUDA:
                kernels[event.name].append(event.time_range.elapsed_us())
        note(f"{self.line.inputs.case.name} {self.line.name}, {self.layers} layers:")
        for name, times in kernels.items():
            note(f"  {len(times):4} x {statistics.mean(times):8.2f} us  {name[:100]}")


def wait(memory: Memory) -> None:
    if memory.device == "cuda":
        torch.cuda.synchronize()


class Run:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        sizes = (2**18, 0) if options.tiny else (2**30, 256e6)
        self.memory = Memory(options.device, *sizes)
        self.results: list[tuple[Case, Times]] = []
        self.profiled: list[Step] = []
        self.failed = False
        self.fa3: Any = None
        if any(name.startswith("fa3") for name in options.lines):
            try:
                self.fa3 = importlib.import_module(options.fa3)
            except ImportError as error:
                note(f"FA3 is left out: {describe(error)}")

    def lines(self, case: Case) -> list[Line]:
        torch.manual_seed(0)
        inputs = Inputs(case, self.memory)
        found = [*ours(inputs, self.memory, self.options.split_size)]
        found += theirs(inputs, self.fa3) if self.fa3 else ()
        return [line for line in found if line.name in self.options.lines]

    def measure(self, case: Case, lines: list[Line]) -> None:
        steps = []
        for line in lines:
            try:
                steps.append(Step(line, self.memory))
            except Exception as error:
                note(f"{case.name} {line.name} is left out: {describe(error)}")
                self.failed |= line.name.startswith("attnc") and not isinstance(error, attnc.Error)
                wait(self.memory)  # Raises if a kernel has ruined the CUDA context.
        rounds = 1 if self.options.tiny else ROUNDS
        samples = [[step.milliseconds() for step in steps] for _ in range(rounds)]
        times = {}
        for step, each in zip(steps, zip(*samples, strict=True), strict=True):
            name, ms, difference = step.line.name, statistics.median(each), step.difference
            if step.is_right:
                times[name] = ms
                row = f"{case.group},{case.name},forward,{name},{ms:.5f},{difference:.1e}"
                print(f"{row},difference", flush=True)
            else:
                note(f"{case.name} {name} is WRONG by {difference:.1e}, in {ms:.5f} ms")
                self.failed = True
        self.results.append((case, times))
        if self.options.profile:
            self.profiled += steps


def compile_all(lines: list[Line]) -> None:
    # A line that fails here fails again when it is measured, and is reported then.
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        for line in lines:
            threads.submit(line.compile)


def parse(arguments: list[str]) -> tuple[argparse.Namespace, list[Case]]:
    parser = parser_for(__doc__, CASES, LINES)
    add, names = parser.add_argument, [case.name for case in CASES]
    add("--split-size", type=int, default=2048, help="of attnc_invariant; default: 2048")
    add("--profile", action="store_true", help="list the kernels of each line's graph")
    add("--fa3", default="flash_attn_interface", metavar="MODULE", help="what to import as FA3")
    add("--after", metavar="CASE", help="leave out the cases up to this one")
    options, chosen = parse_with(parser, arguments, CASES, LINES)
    if options.after not in (None, *names):
        parser.error(f"no such case or line: {options.after}")
    if options.after:
        chosen = [case for case in chosen if names.index(case.name) > names.index(options.after)]
    return options, [tiny(case) for case in chosen] if options.tiny else chosen


def main(arguments: list[str]) -> int:
    options, cases = parse(arguments)
    start, run = time.perf_counter(), Run(options)
    work = [(case, run.lines(case)) for case in cases]
    compile_all([line for _, lines in work for line in lines])
    wait(run.memory)
    note(f"on {machine(options)}; inputs and kernels took {time.perf_counter() - start:.1f} s")
    print("group,case,direction,peer,ms,rate,unit", flush=True)
    for case, lines in work:
        try:
            run.measure(case, lines)
        except torch.AcceleratorError as error:
            note("\n".join(table(run.results)))
            note(f"{case.name} lost the CUDA context: {describe(error)}")
            if not options.after:  # A new process goes on, but only once.
                subprocess.run([sys.executable, __file__, *arguments, "--after", case.name])
            return 1
    note("\n".join(table(run.results)))
    # The profiler slows later launches, so it comes last.
    for step in run.profiled:
        step.print_kernels()
    note(f"the run took {time.perf_counter() - start:.1f} s")
    return int(run.failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
