"""The one path on which every pass is launched."""

import contextlib
import ctypes
from typing import Any

import numpy as np

from attnc import _capi, _simulator
from attnc._arrays import Arrays, is_torch
from attnc._kernel import RECENT_PLANS, Program, Tiles
from attnc._native import Call, Error, prepare
from attnc._numpy import NUMPY
from attnc._options import BOUND, MAX_SCORES, TANGENTS, Arguments, lse_of
from attnc._plan import Plan
from attnc._results import Tangents


def arrays_for(q: Any) -> Arrays:
    if not is_torch(q):
        return NUMPY
    from attnc._torch import arrays_on  # noqa: PLC0415 - PyTorch is optional

    return arrays_on(q.device)


def run(
    program: Program,
    arrays: Arrays,
    inputs: tuple[Any, ...],
    arguments: Arguments,
    with_lse: bool,
    learned: tuple[str, ...] | None,
    plan: Plan | None,
    places: dict[str, Any] | None = None,
    rounded: tuple[str, ...] = (),
) -> dict[str, Any]:
    """The results by name.

    `inputs` are Q, K and V, and for the backward pass also out, lse, dout and dlse or None.
    `learned` is None for a call without gradients. `places` holds arrays to write gradients in.
    The gradients of the `rounded` parameters come in those parameters' own 16-bit types.
    """
    call = prepare(program, arrays, inputs[0], inputs[1], inputs[2], arguments, learned)
    if len(inputs) == 3:
        results = call.allocate_results(with_lse, False)
    else:
        call.add_forward_results(inputs[3], lse_of(inputs[4], arguments))
        call.add_gradients_of_results(inputs[5], lse_of(inputs[6], arguments))
        learned = call.kernel.learned_with(learned or ())
        results = call.allocate_gradients(learned, places, False, rounded)
    if arrays.gpu is not None:
        launch(call, arrays, plan, len(inputs) == 3)
        return results
    with _simulator.running():
        launch(call, arrays, plan, len(inputs) == 3)
    return {name: arrays.result(x, inputs[0]) for name, x in results.items()}


def prepare_tangents(
    program: Program,
    arrays: Arrays,
    inputs: tuple[Any, ...],
    arguments: Arguments,
    learned: dict[str, Any],
) -> Call:
    """`inputs` are Q, K, V and their tangents, and `learned` has those of parameters."""
    if arguments.get(MAX_SCORES):
        raise Error("max_scores cannot be had together with forward-mode derivatives")
    arguments = {**arguments, TANGENTS: True}
    call = prepare(program, arrays, inputs[0], inputs[1], inputs[2], arguments, tuple(learned))
    learned = dict(learned)
    for name in call.kernel.learned_with(()):
        if name not in learned:  # a bundle reads a tangent for each
            bound: Any = arguments.get(BOUND + name, arguments.get(name))
            learned[name] = np.zeros(np.shape(bound), "f4")
    call.add_tangents(inputs[3], inputs[4], inputs[5], learned)
    return call


def run_tangents(
    program: Program,
    arrays: Arrays,
    inputs: tuple[Any, ...],
    arguments: Arguments,
    learned: dict[str, Any],
) -> Tangents:
    call = prepare_tangents(program, arrays, inputs, arguments, learned)
    results = call.allocate_tangents(False)
    launch_unplanned(call, arrays)
    return Tangents(**{name: arrays.result(x, inputs[0]) for name, x in results.items()})


def launch_unplanned(call: Call, arrays: Arrays) -> None:
    """For the passes that always make their own plan."""
    with _simulator.running() if arrays.gpu is None else contextlib.nullcontext():
        call.launch(0, 0)


def launch(call: Call, arrays: Arrays, plan: Plan | None, is_forward: bool) -> None:
    if plan is None or plan._is_implicit:
        recent = RECENT_PLANS.get(arrays.gpu)
        if recent is not None and recent.launch(call, arrays, is_forward):
            return
    _held = plan and plan._attach(call, arrays)
    call.launch(0, 0)


def tiles(call: Call, arrays: Arrays, of: tuple[int, int] | None = None) -> Tiles:
    """It waits for the GPU."""
    module, report, classes = call.kernel.module(arrays.gpu), _capi.TileReport(), bytearray()
    with _simulator.running():
        call.fill_plan(None)
        report.sequence, report.head = of or (0, 0)
        _capi.call("plan_report", module, call, report)
        sizes, rank = (report.block_m, report.block_n), report.grid_rank
        if of:
            rows, columns = (report.q_rows, report.kv_rows) if rank else call.sizes()[2:]
            classes = bytearray(b"\xff" * (-(-rows // sizes[0]) * -(-columns // sizes[1]) + 1))
            report.classes = ctypes.addressof(ctypes.c_char.from_buffer(classes))
            report.class_capacity = len(classes)
            _capi.call("plan_report", module, call, report)
    return Tiles(
        *sizes,
        full=report.full,
        partial=report.partial,
        empty=report.empty,
        classes=bytes(classes.rstrip(b"\xff")),
        grid=tuple(report.grid[:rank]),
        grid_start=report.grid_start,
        brick=tuple(report.brick[:rank]),
    )
