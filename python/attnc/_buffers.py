"""A forward pass in the caller's `out` and `workspace`."""

from typing import Any, NamedTuple

from attnc import _call, _memory, _simulator
from attnc._arrays import Arrays, is_torch
from attnc._kernel import Program
from attnc._native import Call, Error, prepare
from attnc._options import BOUND, Arguments, without_tiny_default
from attnc._plan import Plan


class Buffers(NamedTuple):
    """Either may be None."""

    out: Any
    workspace: Any


def require_like(out: Any, result: Any) -> None:
    """Dynamo traces this."""
    if out.shape != result.shape:
        raise Error(f"out has shape {list(out.shape)}, but the output has {list(result.shape)}")
    if out.dtype != result.dtype:
        raise Error(f"out is {out.dtype}, but the output is {result.dtype}")


def run(
    program: Program,
    arrays: Arrays,
    qkv: tuple[Any, Any, Any],
    arguments: Arguments,
    with_lse: bool,
    plan: Plan | None,
    buffers: Buffers,
) -> Any:
    """The output, or (output, LSE)."""
    out, workspace = buffers
    if workspace is not None:
        arguments = without_tiny_default(arguments)
    call = prepare(program, arrays, qkv[0], qkv[1], qkv[2], arguments, None)
    # The compiled call compares whole ranges of addresses, which nearly always settles it.
    is_placed = out is None or call.write_in(out, False)
    if not is_placed:
        if is_torch(out) != is_torch(qkv[0]):
            raise Error(f"out must be of the same library as q, not {type(out)}")
        _memory.require_writable("out", out, arrays)
        _memory.require_apart("out", out, _inputs(qkv, arguments))
        is_placed = call.write_in(out, True)
    if workspace is not None:
        _memory.require_writable("workspace", workspace, arrays)
        address, size = _memory.bytes_of("workspace", workspace)
        if not is_placed or call.may_read(address, size):
            _memory.require_apart("workspace", workspace, {**_inputs(qkv, arguments), "out": out})
        call.work_in(address, size)
    if plan is not None and plan._memory is not None:
        _require_apart_from_plan(plan._memory, call, buffers)

    results = call.allocate_results(with_lse, False)
    if not is_placed:
        require_like(out, arrays.result(results["out"], qkv[0]))
    if arrays.gpu is not None:
        _call.launch(call, arrays, plan, True)
    else:
        with _simulator.running():
            _call.launch(call, arrays, plan, True)
        results = {name: arrays.result(x, qkv[0]) for name, x in results.items()}
    if not is_placed:
        out[...] = results["out"]
    out = results["out"] if out is None else out
    return (out, results["lse"]) if with_lse else out


def _inputs(qkv: tuple[Any, Any, Any], arguments: Arguments) -> dict[str, Any]:
    named = {name.removeprefix(BOUND): value for name, value in arguments.items()}
    return {"q": qkv[0], "k": qkv[1], "v": qkv[2]} | {f"'{n}'": x for n, x in named.items()}


def _require_apart_from_plan(memory: Any, call: Call, buffers: Buffers) -> None:
    address, size = _memory.bytes_of("the plan's memory", memory)
    is_near = call.may_read(address, size)
    if buffers.workspace is not None:
        start, count = _memory.bytes_of("workspace", buffers.workspace)
        is_near |= start < address + size and address < start + count
    if is_near:
        _memory.require_apart("the plan's memory", memory, buffers._asdict())
