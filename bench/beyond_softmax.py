"""Times other weights, statistics, chosen keys and tangents, and prints CSV.

Each case has a baseline: attnc's plain attention, or for choosing keys chunked PyTorch under
torch.compile. Before it is timed, a case's last rows must agree with plain PyTorch. Notes and
ratios go to standard error.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from cases import compare_ms, host_ms
from command import machine, note, parse_with, parser_for
from model_calls import difference
from model_cases import Shape
from torch import Tensor

import attnc
from attnc import StatsRequest

CAUSAL = "def mask(b, h, q, kv): return kv <= q\n"
INDEXER = "w: f32[heads, q_len]\ndef weight(s, b, h, q, kv): return w[h, q] * relu(s)\n"
LINES = {"attnc": "the feature", "baseline": "what it is measured against"}
CHECKED_ROWS, MOST_DIFFERENCE = 32, 0.02


@dataclass(frozen=True)
class Problem:
    ours: Callable[[], Any]
    baseline: Callable[[], Any]
    found: Tensor
    wanted: Tensor


def last_scores(q: Tensor, k: Tensor, rows: int = CHECKED_ROWS) -> tuple[Tensor, Tensor]:
    """Of the rows that are checked, and which of them are visible."""
    scores = q[:, :, -rows:].float() @ k.float().mT / q.shape[-1] ** 0.5
    return scores, torch.ones_like(scores[0, 0]).tril(k.shape[2] - scores.shape[2]) > 0


def last_weights(q: Tensor, k: Tensor, rows: int = CHECKED_ROWS) -> Tensor:
    scores, visible = last_scores(q, k, rows)
    return scores.masked_fill(~visible, -torch.inf).softmax(-1)


def weighing(text: str, weigh: Callable[[Tensor], Tensor], backward: bool, shape: Shape) -> Problem:
    q, k, v = qkv = [x.detach().requires_grad_(backward) for x in shape.inputs()]
    ours, plain = (
        attnc.compile(f"{CAUSAL}def weight(s, b, h, q, kv): return {text}"),
        attnc.compile(CAUSAL),
    )
    scores, visible = last_scores(q, k)
    out, wanted = ours(q, k, v), (weigh(scores) * visible) @ v.float()
    if not backward:
        return Problem(
            partial(ours, q, k, v), partial(plain, q, k, v), out[:, :, -CHECKED_ROWS:], wanted
        )
    dout = torch.randn_like(out)
    runs = [partial(torch.autograd.grad, x, qkv, dout, True) for x in (out, plain(q, k, v))]
    (dq,) = torch.autograd.grad(wanted, q, dout[:, :, -CHECKED_ROWS:].float())
    return Problem(runs[0], runs[1], runs[0]()[0][:, :, -CHECKED_ROWS:], dq[:, :, -CHECKED_ROWS:])


def statistic(name: str, shape: Shape) -> Problem:
    """The time includes the forward pass."""
    (q, k, v), attend = (x.detach() for x in shape.inputs()), attnc.compile(CAUSAL)
    run = partial(attend, q, k, v, return_stats=StatsRequest()._replace(**{name: True}))
    found, weights = getattr(run()[1], name), last_weights(q, k)
    if name == "max_scores":
        scores, visible = last_scores(q, k)
        wanted = scores.masked_fill(~visible, -torch.inf).amax(-1)
    elif name == "entropy":
        wanted = torch.special.entr(weights).sum(-1)
    else:  # only those rows see the last keys
        wanted = weights.sum(2)[..., -CHECKED_ROWS:]
    return Problem(run, partial(attend, q, k, v), found[..., -CHECKED_ROWS:], wanted)


def pooled(block: tuple[int, int], sums_heads: bool, shape: Shape) -> Problem:
    """The time includes the forward pass."""
    (q, k, v), attend = (x.detach() for x in shape.inputs()), attnc.compile(CAUSAL)
    request = StatsRequest(weights=True, block_size=block, heads=1 if sums_heads else None)
    run = partial(attend, q, k, v, return_stats=request)
    keys = last_weights(q, k, (shape.length - 1) % block[0] + 1).sum(2)
    wanted = torch.stack([part.sum(-1) for part in torch.split(keys, block[1], -1)], -1)
    wanted = wanted.sum(1, keepdim=True) if sums_heads else wanted
    return Problem(run, partial(attend, q, k, v), run()[1].weights[:, :, -1], wanted)


def tangents(shape: Shape) -> Problem:
    (q, k, v), attend = (x.detach() for x in shape.inputs()), attnc.compile(CAUSAL)
    dq, dk, dv = moved = tuple(torch.randn_like(x) for x in (q, k, v))
    run = partial(attend.jvp, q, k, v, dq, dk, dv)
    wanted = torch.func.jvp(lambda q, k, v: last_weights(q, k) @ v.float(), (q, k, v), moved)[1]
    return Problem(run, partial(attend, q, k, v), run().dout[:, :, -CHECKED_ROWS:], wanted)


def indexer(shape: Shape) -> Problem:
    q, k, _ = (x.detach() for x in shape.inputs())
    w, count = torch.randn(q.shape[1], shape.length), shape.length // 16
    run = partial(attnc.compile(CAUSAL + INDEXER).top_k, q, k, count, w=w)

    def choose(q: Tensor, k: Tensor, w: Tensor) -> Tensor:
        sums = ((q @ k.mT).relu().float() * w[..., None]).sum(0)
        visible = torch.ones_like(sums).tril(len(k) - len(sums)) > 0
        return sums.masked_fill(~visible, -torch.inf).topk(count, sorted=False).indices

    chunk, fused = max(count // 2, 1), torch.compile(choose, dynamic=True, disable=not q.is_cuda)

    def chunked() -> list[Tensor]:
        """The first queries keep all of their keys."""
        ends = range(count + chunk, shape.length + 1, chunk)
        return [fused(q[0, :, n - chunk : n], k[0, 0, :n], w[:, n - chunk : n]) for n in ends]

    scores, visible = last_scores(q, k)
    sums = (scores.relu() * w[:, -CHECKED_ROWS:, None]).sum(1)[0].masked_fill(~visible, -torch.inf)
    chosen = run().partial_indices[0, 0, -CHECKED_ROWS:].long()
    found = sums.gather(-1, chosen).sort(descending=True).values
    return Problem(run, chunked, found, sums.topk(count).values)


@dataclass(frozen=True)
class Case:
    group: str
    name: str
    make: Callable[[Shape], Problem]
    shape: Shape = Shape(1, 16, 8192, 128)  # noqa: RUF009


WEIGHTS: dict[str, tuple[str, Callable[[Tensor], Tensor]]] = {
    "sigmoid": ("sigmoid(s - 5)", lambda s: torch.sigmoid(s - 5)),
    "relu_squared": ("relu(s) ** 2 / 256", lambda s: s.relu() ** 2 / 256),
}
CASES = [
    *(
        Case("weights", f"{name}_{direction}", partial(weighing, *both, direction == "backward"))
        for name, both in WEIGHTS.items()
        for direction in ("forward", "backward")
    ),
    *(
        Case("statistics", x, partial(statistic, x))
        for x in ("max_scores", "entropy", "key_totals")
    ),
    *(Case("pooled", f"blocks_{n}", partial(pooled, (n, n), False)) for n in (128, 64, 16, 100)),
    Case("pooled", "blocks_128_all_heads", partial(pooled, (128, 128), True)),
    Case("pooled", "blocks_1x64_all_heads", partial(pooled, (1, 64), True)),
    Case("choosing", "indexer_32k", indexer, Shape(1, 64, 32768, 128, 1)),
    Case("tangents", "jvp", tangents),
    Case("tangents", "jvp_d64", tangents, Shape(2, 16, 4096, 64)),
]


def main(arguments: list[str]) -> int:
    options, cases = parse_with(parser_for(__doc__, CASES, LINES), arguments, CASES, LINES)
    note(f"on {machine(options)}")
    print("group,case,direction,peer,ms,rate,unit", flush=True)
    compare, status = host_ms if options.tiny else compare_ms, 0
    for case in cases:
        with torch.device(options.device):
            torch.manual_seed(0)
            problem = case.make(case.shape.tiny() if options.tiny else case.shape)
        if not (distance := difference(problem.found, problem.wanted)) < MOST_DIFFERENCE:
            note(f"{case.name} is WRONG by {distance:.1e}")
            status = 1
            continue
        lines = {"attnc": problem.ours, "baseline": problem.baseline}
        times = compare({name: lines[name] for name in options.lines})
        direction = "backward" if case.name.endswith("backward") else "forward"
        for name, ms in times.items():
            print(f"{case.group},{case.name},{direction},{name},{ms:.4f},{distance:.1e},difference")
        if len(times) == len(lines):
            note(f"{case.name}: {times['attnc'] / times['baseline']:.2f} x the baseline's time")
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
