"""Times contenders on the scoreboard and prints CSV: scoreboard.py PEER[,PEER...] [GROUP|CASE...]

attnc's time includes making its plan; FlexAttention's excludes its block mask. Each time is
followed by the call's peak memory, apart from its results. The first peer's speed as a ratio to
each of the others follows on standard error.
"""

import argparse
import statistics
import sys
from collections import defaultdict
from functools import partial

import torch
import torch._functorch.config
from cases import CASES, Case, Function, compare_ms, forward_flops, inputs, kv_bytes, peak_mib
from peers import FORWARD_ONLY, PEERS

Ratios = dict[tuple[str, str], dict[str, float]]


def check_agreement(case: Case, outputs: dict[str, torch.Tensor]) -> None:
    """A fast wrong result must not get a figure."""
    others = [out for name, out in outputs.items() if not name.startswith(("attnc", "fa3"))]
    most = defaultdict(lambda: 1e-2, attnc_int8=0.015, attnc_fp8=0.045)
    for name, out in outputs.items():
        if not (name.startswith("attnc") and others):
            continue
        ours, theirs = out.detach().float(), others[0].detach().float()
        if not (difference := float((ours - theirs).norm() / theirs.norm())) < most[name]:
            sys.exit(f"{case.name}: {name} differs from its peer by {difference:.2e}")


def measure(case: Case, contenders: dict[str, Function], backward: bool, ratios: Ratios) -> None:
    def report(direction: str, runs: dict[str, Function], work: float, unit: str) -> None:
        for run in runs.values():
            run()
        times = compare_ms(runs)
        for name, ms in times.items():
            row = f"{case.group},{case.name},{direction},{name}"
            print(f"{row},{ms:.4f},{work / ms:.0f},{unit}")
            print(f"{row},,{peak_mib(runs[name]):.1f},MiB", flush=True)
            if name != (first := next(iter(times))):
                ratios[f"{first}, {case.group} {direction}", name][case.name] = ms / times[first]

    qkv = inputs(case)
    forward: dict[str, Function] = {name: partial(run, *qkv) for name, run in contenders.items()}
    outputs = {name: run() for name, run in forward.items()}
    check_agreement(case, outputs)
    if not case.backward:
        report("forward", forward, kv_bytes(case) / 1e6, "GB/s")
        return
    work = forward_flops(case) / 1e9
    report("forward", forward, work, "TFLOP/s")
    if backward:
        douts = {out.shape: torch.randn_like(out) for out in outputs.values()}
        gradients: dict[str, Function] = {
            name: partial(torch.autograd.grad, out, qkv, douts[out.shape], retain_graph=True)
            for name, out in outputs.items()
        }
        by_peer = {name: run() for name, run in gradients.items()}
        # With offsets, the peers' dQ is the inaccurate one.
        for index in range(1 if case.offset_heads else 0, len(qkv)):
            check_agreement(case, {name: each[index] for name, each in by_peer.items()})
        report("backward", gradients, 2.5 * work, "TFLOP/s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=lambda text: text.split(","), help=", ".join(PEERS))
    parser.add_argument("cases", nargs="*", help="groups or names; default: all")
    parser.add_argument("--forward", action="store_true", help="leave out the backward pass")
    arguments = parser.parse_args()
    known = {*PEERS, *(case.group for case in CASES), *(case.name for case in CASES)}
    if unknown := {*arguments.peers, *arguments.cases} - known:
        parser.error(f"no such peer or case: {', '.join(sorted(unknown))}")
    if not arguments.forward and (names := FORWARD_ONLY & {*arguments.peers}):
        parser.error(f"{min(names)} needs --forward")

    torch._functorch.config.donated_buffer = False  # lets one graph run backward repeatedly
    ratios: Ratios = defaultdict(dict)
    print("group,case,direction,peer,ms,rate,unit")
    for case in CASES:
        if not arguments.cases or {case.group, case.name} & set(arguments.cases):
            torch._dynamo.reset()
            able = {name: run for name in arguments.peers if (run := PEERS[name](case))}
            measure(case, able, not arguments.forward, ratios)
    for (title, peer), by_case in ratios.items():
        worst = min(by_case, key=by_case.__getitem__)
        mean = statistics.geometric_mean(by_case.values())
        print(
            f"{title}: {mean:.2f} x {peer} over {len(by_case)} cases,"
            f" at least {by_case[worst]:.2f} ({worst})",
            file=sys.stderr,
        )


if __name__ == "__main__":
    main()
