"""Times 8-bit attention beside bf16 and its peers, in the forward pass, and prints CSV.

attnc's times include quantising. Beside each time stands the line's relative difference from attnc
in bf16, and a line of attnc that differs too much gets no row. Notes and ratios go to standard
error.
"""

import importlib
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from cases import compare_ms, host_ms
from command import describe, machine, note, parse_with, parser_for
from model_calls import difference
from model_cases import Run, Shape, fa3

import attnc

EXAMPLES = Path(__file__).parents[1] / "examples"
LINES = {
    "attnc": "bf16",
    "attnc_int8": "quantize='int8'",
    "attnc_fp8": "quantize='fp8'",
    "attnc_int8_always": "quantize='int8', even where 16 bits are faster",
    "attnc_fp8_always": "likewise with quantize='fp8'",
    "attnc_e4m3": "quantize='fp8' on inputs that are in E4M3 already",
    "attnc_sageattn": "attnc.sageattn, which chooses its bits",
    "fa3": "FlashAttention-3 in bf16",
    "fa3_e4m3": "FlashAttention-3 on inputs in E4M3",
    "sage": "SageAttention, with its quantising",
}
MOST_DIFFERENCE = {
    "attnc_int8": 0.015,
    "attnc_int8_always": 0.015,
    "attnc_sageattn": 0.015,
    "attnc_fp8": 0.045,
    "attnc_fp8_always": 0.045,
    "attnc_e4m3": 0.07,
}


@dataclass(frozen=True)
class Case:
    group: str
    name: str
    program: str
    shape: Shape
    bindings: dict[str, int] = field(default_factory=dict)
    listed: float = 0
    """If not 0, the share of blocks that each block of queries lists."""


VIDEO, LONG = Shape(1, 12, 32760, 128), Shape(1, 16, 16384, 128)
CASES = [
    Case("bits", "bits_wan_32k", "full", VIDEO),
    Case("bits", "bits_prefill_16k", "causal", LONG),
    Case("bits_related", "bits_full_8k", "full", Shape(1, 24, 8192, 128)),
    Case("bits_related", "bits_d64_18k", "full", Shape(2, 30, 17776, 64)),
    Case("bits_related", "bits_d256_16k", "causal", Shape(1, 16, 16384, 256, 2)),
    Case("bits_related", "bits_grouped_32k", "causal", Shape(1, 32, 32768, 128, 8)),
    Case("bits_related", "bits_window", "sliding_window", VIDEO, {"window": 8192}),
    Case("bits_related", "bits_blocks", "full", VIDEO, listed=0.25),
    Case("bits_related", "bits_soft_cap", "soft_cap", LONG),
    Case("bits_related", "bits_alibi", "alibi", LONG),
]


def lines_of(case: Case, shape: Shape) -> dict[str, Run]:
    qkv = [x.detach() for x in shape.inputs()]
    narrow = [x.to(torch.float8_e4m3fn) for x in qkv]
    keywords: dict[str, Any] = {**case.bindings, "keep_plan": False}
    if case.listed:
        blocks = -(-shape.length // 128)
        order = torch.rand(1, shape.heads, blocks, blocks).argsort().int()
        indices = order[..., : max(int(case.listed * blocks), 1)]
        keywords["block_lists"] = attnc.BlockLists(128, full_indices=indices)

    def ours(inputs: list[torch.Tensor], **options: Any) -> Run:
        attend = attnc.load(EXAMPLES / f"{case.program}.attn")
        return partial(attend, inputs[0], inputs[1], inputs[2], **options, **keywords)

    lines = {
        "attnc": ours(qkv),
        "attnc_int8": ours(qkv, quantize="int8"),
        "attnc_fp8": ours(qkv, quantize="fp8"),
        "attnc_int8_always": ours(qkv, quantize="int8", always_quantize=True),
        "attnc_fp8_always": ours(qkv, quantize="fp8", always_quantize=True),
        "attnc_e4m3": ours(narrow, quantize="fp8"),
    }
    if case.listed or case.program not in ("full", "causal"):
        return lines
    causal = case.program == "causal"

    def sage(module: str) -> Run:
        return lambda: importlib.import_module(module).sageattn(*qkv, is_causal=causal)

    return lines | {
        "attnc_sageattn": sage("attnc"),
        "fa3": fa3(qkv, causal=causal),
        "fa3_e4m3": fa3(narrow, causal=causal),
        "sage": sage("sageattention"),
    }


def report(case: Case, lines: dict[str, Run], compare: Callable[..., dict[str, float]]) -> bool:
    """Gives whether all of attnc's lines got a row."""
    wanted, differences = lines["attnc"](), {}
    for name, run in lines.items():
        try:
            distance = difference(run(), wanted)
        except torch.AcceleratorError:
            raise
        except Exception as error:
            note(f"{case.name} {name} is left out: {describe(error)}")
            continue
        if distance < MOST_DIFFERENCE.get(name, 1):
            differences[name] = distance
        else:
            note(f"{case.name} {name} is WRONG by {distance:.1e}")
    times = compare({name: lines[name] for name in differences})
    for name, ms in times.items():
        row = f"{case.group},{case.name},forward,{name}"
        print(f"{row},{ms:.4f},{differences[name]:.1e},difference", flush=True)
    bf16 = times.pop("attnc")
    ratios = "".join(f", {name} {bf16 / ms:.2f} x" for name, ms in times.items())
    note(f"{case.name}: bf16 {bf16:.3f} ms{ratios}")
    return all(name in differences for name in lines if name.startswith("attnc"))


def main(arguments: list[str]) -> int:
    options, cases = parse_with(parser_for(__doc__, CASES, LINES), arguments, CASES, LINES)
    problems = []
    # Threads compile attnc's kernels.
    with ThreadPoolExecutor(os.cpu_count()) as threads, torch.device(options.device):
        torch.manual_seed(0)
        for case in cases:
            lines = lines_of(case, case.shape.tiny() if options.tiny else case.shape)
            problems.append({n: run for n, run in lines.items() if n in ("attnc", *options.lines)})
            for name, run in problems[-1].items():
                if name.startswith("attnc"):
                    threads.submit(run)
    note(f"on {machine(options)}")
    print("group,case,direction,peer,ms,rate,unit", flush=True)
    compare = host_ms if options.tiny else compare_ms
    passed = [report(case, lines, compare) for case, lines in zip(cases, problems, strict=True)]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
