"""Where every call on PyTorch's tensors begins. Dynamo traces this file."""

from typing import Any

import torch

from attnc import (
    _autograd,
    _buffers,
    _call,
    _contexts,
    _flops,
    _nested,
    _operators,
    _parallel,
    _stacked,
    _statistics_operator,
    _transforms,  # noqa: F401 - it registers kernels
)
from attnc._buffers import Buffers
from attnc._kernel import Program, by_key
from attnc._native import Error, greatest_demand
from attnc._options import TANGENTS, Arguments, flatten, lacks_seed
from attnc._plan import Plan
from attnc._torch import arrays_on, autocast, random_state
from attnc._torch_private import (
    count_dispatch_modes,
    in_transform,
    is_any_autocast_enabled,
    is_jit_tracing,
)

_GRADIENT, _OPERATOR = 1, 2
"""What a call needs of PyTorch, as `greatest_demand` numbers it."""


def attend(
    source: str,
    q: Any,
    k: Any,
    v: Any,
    *,
    return_lse: bool = False,
    plan: Plan | None = None,
    bind: dict[str, Any] | None = None,
    **options: Any,
) -> Any:
    """Runs the program with that text, as `Attention.__call__` does.

    If `v` is None, `k` is [..., 2, heads, dim]. If `k` is None too, `q` is [..., 3, heads, dim].
    Such a stack is read in place, and gets its gradient with no copy.
    """
    return call(source, q, k, v, flatten(options, bind), return_lse, plan, None)


def call(
    key: str,
    q: Any,
    k: Any,
    v: Any,
    arguments: Arguments,
    return_lse: bool,
    plan: Plan | None,
    program: Program | None,
) -> Any:
    """`program` is the one with that key, if the caller has it."""
    needs_other_ranks = _contexts.needs_other_ranks(arguments)
    # A tracer, a mode or a subclass must see an operator. Going through one takes twice as long.
    if (
        (in_transform() and _is_transformed((q, k, v), arguments, needs_other_ranks))
        or torch.compiler.is_dynamo_compiling()
        or count_dispatch_modes()
        or is_jit_tracing()
        or q.is_meta
    ):
        demand = _OPERATOR
    else:
        demand = greatest_demand(q, k, v, arguments)
    if arguments.get("q_tail") is not None and (
        needs_other_ranks or demand == _OPERATOR or (demand and torch.is_grad_enabled())
    ):
        q = torch.cat([q, arguments.pop("q_tail")], -1)
    if is_any_autocast_enabled() and arguments.get("dtype") is None:
        q, k, v = autocast(q), autocast(k), autocast(v)
    if demand == _OPERATOR:
        if any(type(x).__name__ == "DTensor" for x in (q, k, v, *arguments.values())):
            from attnc import _dtensor  # noqa: PLC0415 - PyTorch's is slow to import

            return _dtensor.attend(call, key, (q, k, v), arguments, return_lse, plan)
        if any(getattr(x, "is_nested", False) for x in (q, k, v)):
            return _nested.attend(call, key, (q, k, v), arguments, return_lse, plan)
        if not torch.compiler.is_dynamo_compiling():
            _flops.teach_counters()
    if needs_other_ranks:
        return _parallel.attend_in_context(key, (q, k, v), arguments, return_lse, plan)
    if "dropout" in arguments and lacks_seed(arguments):
        arguments["dropout_state"] = random_state(q.device)

    if demand == _OPERATOR:
        keywords = _operators.encode(arguments, None)
        out, lse = torch.ops.attnc.forward.default(_operators.escaped(key), q, k, v, *keywords)
        return (out, lse) if return_lse else out
    run: _autograd.Run = _stacked.run if v is None else _call.run
    program, arrays = program or by_key(key), arrays_on(q.device)
    if demand == _GRADIENT and torch.is_grad_enabled():
        return _autograd.attend(run, program, arrays, (q, k, v), arguments, return_lse, plan)
    results = run(program, arrays, (q, k, v), arguments, return_lse, None, plan)
    return (results["out"], results["lse"]) if return_lse else results["out"]


def _is_transformed(qkv: tuple[Any, ...], arguments: Arguments, needs_other_ranks: bool) -> bool:
    values = (*qkv, *arguments.values())
    if needs_other_ranks:
        _contexts.refuse_transformed(values)
    if _contexts.is_transformed(values):
        return True
    # In a traced graph, nothing else would tell the operator to look for them.
    if has_duals := _contexts.has_dual_tensors(values):
        arguments[TANGENTS] = True
    return has_duals


statistics = _statistics_operator.run


def as_computed(qkv: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
    q, k, v = qkv
    return (autocast(q), autocast(k), autocast(v)) if is_any_autocast_enabled() else qkv


def call_in(
    buffers: Buffers,
    program: Program,
    key: str,
    qkv: tuple[Any, Any, Any],
    arguments: Arguments,
    return_lse: bool,
    plan: Plan | None,
) -> Any:
    """`call`, in the caller's buffers."""
    (q, k, v), out = qkv, buffers.out
    if out is not None and not isinstance(out, torch.Tensor):
        raise Error(f"out must be of the same library as q, not {type(out)}")
    is_traced = torch.compiler.is_dynamo_compiling()
    if is_traced or count_dispatch_modes() or is_jit_tracing() or q.is_meta:
        demand = _OPERATOR
    else:
        demand = max(greatest_demand(q, k, v, arguments), greatest_demand(out, None, None, {}))
    if demand and _autograd.is_needed((q, k, v, out, *arguments.values())):
        raise Error(
            "a call with out or workspace has no gradients, but a tensor requires one;"
            " leave them out, or call under torch.no_grad()"
        )
    if in_transform():
        _contexts.refuse_transformed((q, k, v, out, *arguments.values()))
    if _contexts.needs_other_ranks(arguments) or demand == _OPERATOR:
        # PyTorch must see the write, and it is PyTorch that places an operator's memory.
        results = call(key, q, k, v, arguments, return_lse, plan, program)
        if out is None:
            return results
        result = results[0] if return_lse else results
        if out.device != result.device:
            raise Error(f"out is on {out.device}, but q is on {result.device}")
        _buffers.require_like(out, result)
        out.copy_(result)
        return (out, results[1]) if return_lse else out

    if out is not None:
        if not out.is_inference():
            torch.autograd.graph.increment_version(out)
        elif not torch.is_inference_mode_enabled():
            raise Error("out was made in inference mode, and can only be written in that mode")
    if arguments.get("dtype") is None:
        qkv = as_computed(qkv)
    if "dropout" in arguments and lacks_seed(arguments):
        arguments["dropout_state"] = random_state(q.device)
    return _buffers.run(program, arrays_on(q.device), qkv, arguments, return_lse, plan, buffers)
