"""Where every call on PyTorch's tensors begins. Dynamo traces this file."""

from typing import Any

import torch

from attnc import _autograd, _library, _prepared
from attnc._capi import Error
from attnc._options import Arguments, flatten, lacks_seed
from attnc._plan import Plan
from attnc._program import Attention
from attnc._program import by_key as _program
from attnc._torch import PLAIN_TENSORS, TorchArrays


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
    """Runs the program with that text, as `Attention.__call__` does."""
    return call(source, q, k, v, flatten(options, bind), return_lse, plan, None)


def call(
    key: str,
    q: Any,
    k: Any,
    v: Any,
    arguments: Arguments,
    return_lse: bool,
    plan: Plan | None,
    program: Attention | None,
) -> Any:
    """`program` is the one with that key, if the caller has it."""
    needs_operator = torch.compiler.is_dynamo_compiling() or _is_watched(q, k, v, arguments)
    if needs_operator:
        for name, matrix in (("q", q), ("k", k), ("v", v)):
            if not isinstance(matrix, torch.Tensor):
                raise Error(f"{name} must be a PyTorch tensor here, not {type(matrix)}")
    if torch._C._is_any_autocast_enabled() and arguments.get("dtype") is None:
        q, k, v = _autocast(q), _autocast(k), _autocast(v)
    if "dropout" in arguments and lacks_seed(arguments):
        arguments["dropout_state"] = TorchArrays(q.device).random_state()

    if needs_operator:
        out, lse = torch.ops.attnc.forward.default(key, q, k, v, *_library.encode(arguments, None))
    elif _autograd.is_needed((q, k, v, *arguments.values())):
        program = program or _program(key)
        out, lse = _autograd.attend(_prepared.run, program, (q, k, v), arguments, plan)
    else:
        program = program or _program(key)
        results = _prepared.run(program, (q, k, v), arguments, return_lse, None, plan)
        out, lse = results["out"], results.get("lse")
    return (out, lse) if return_lse else out


def _is_watched(q: Any, k: Any, v: Any, arguments: Arguments) -> bool:
    """Whether a mode, a tracer or a subclass expects to see an operator. Those take much longer."""
    if type(q) not in PLAIN_TENSORS or type(k) not in PLAIN_TENSORS or type(v) not in PLAIN_TENSORS:
        return True
    for value in arguments.values():
        if type(value) not in _ORDINARY and isinstance(value, torch.Tensor):
            return True
    return bool(torch._C._len_torch_dispatch_stack() or torch._C._get_tracing_state())


_ORDINARY = frozenset({*PLAIN_TENSORS, int, float, bool, str, type(None)})


def _autocast(matrix: torch.Tensor) -> torch.Tensor:
    """The rule of PyTorch's own attention: all floats but float64 take the lower precision."""
    device = matrix.device.type
    if (
        device in ("cpu", "cuda")
        and torch.is_autocast_enabled(device)
        and matrix.is_floating_point()
        and matrix.dtype != torch.float64
    ):
        return matrix.to(torch.get_autocast_dtype(device))
    return matrix
