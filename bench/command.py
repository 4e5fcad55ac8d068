"""What the command lines of serving.py, sparse.py and model_calls.py have in common."""

import argparse
import sys
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from typing import Protocol, TypeVar

import torch


class Named(Protocol):
    @property
    def group(self) -> str: ...
    @property
    def name(self) -> str: ...


Case = TypeVar("Case", bound=Named)


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:240]}"


def machine(options: argparse.Namespace) -> str:
    return torch.cuda.get_device_name() if options.device == "cuda" else "the simulator"


def parser_for(
    description: str | None, cases: Sequence[Named], lines: dict[str, str]
) -> argparse.ArgumentParser:
    """FlexAttention is slow to compile, so its line runs only if it is named."""
    epilog = ["cases:", *(f"  {case.group:16}{case.name}" for case in cases), "lines:"]
    parser = argparse.ArgumentParser(
        description=description,
        epilog="\n".join([*epilog, *(f"  {name:16}{text}" for name, text in lines.items())]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add, usual = parser.add_argument, [name for name in lines if name != "flex"]
    add("cases", nargs="*", help="groups, names or patterns such as 'llama*'; default: all")
    add("--lines", type=lambda text: text.split(","), default=usual, help="such as attnc,fa3")
    add("--tiny", action="store_true", help="a dry run of small shapes, whose times mean nothing")
    add("--device", choices=["cpu", "cuda"], help="default: cuda, but the simulator with --tiny")
    return parser


def parse_with(
    parser: argparse.ArgumentParser,
    arguments: list[str],
    cases: Sequence[Case],
    lines: Collection[str],
) -> tuple[argparse.Namespace, list[Case]]:
    """Gives the options, and the cases that they name."""
    options = parser.parse_intermixed_args(arguments)
    options.device = options.device or ("cpu" if options.tiny else "cuda")

    def matches(case: Named, pattern: str) -> bool:
        return case.group == pattern or fnmatchcase(case.name, pattern)

    unknown = [p for p in options.cases if not any(matches(case, p) for case in cases)]
    unknown += [name for name in options.lines if name not in lines]
    if unknown:
        parser.error(f"no such case or line: {', '.join(unknown)}")
    if options.device == "cpu" and not options.tiny:
        parser.error("the simulator needs --tiny")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no GPU; --tiny runs on the simulator")
    return options, [c for c in cases if any(matches(c, p) for p in options.cases or ["*"])]
