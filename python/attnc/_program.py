"""The public face of a program."""

import copy
import functools
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from attnc import _buffers, _call, _capi, _kernel, _native, _shapes, _simulator, _statistics
from attnc._arrays import Arrays, is_torch
from attnc._buffers import Buffers
from attnc._kernel import Parameter, Program, Tiles
from attnc._native import Error
from attnc._numpy import NUMPY
from attnc._options import MAX_SCORES, Arguments, BlockLists, flatten, lacks_seed
from attnc._plan import Plan
from attnc._results import Gradients, Tangents, gradients_of
from attnc._statistics import Stats, StatsRequest


def _names(grad: Iterable[str]) -> tuple[str, ...]:
    return (grad,) if isinstance(grad, str) else tuple(grad)


def _checked(request: Any) -> StatsRequest:
    if not isinstance(request, StatsRequest):
        raise Error(f"statistics are asked for with an attnc.StatsRequest, not a {type(request)}")
    return request


def _alone(request: Any) -> StatsRequest:
    if _checked(request).max_scores:
        raise Error("max_scores come from the forward pass; call it with return_stats")
    return _checked(request)


def _lse_of_unnormalized(out: Any, arguments: Arguments) -> Any:
    """The kernels' is 0, or NaN where a fault has made the row NaN."""
    column = out[..., 0]
    lse = column.clip(0, 0)
    is_swapped = column.ndim == 2 or arguments.get("layout") == "bshd"
    return lse.swapaxes(-1, -2) if is_swapped else lse


class Attention:
    """Attention with a program's hooks. Make one with `load` or `compile`.

    Every method takes the program's scalars and tensors as keywords, beside the options that
    docs/options.md lists. Threads may share one.
    """

    def __init__(self, program: Program, defaults: dict[str, Any]) -> None:
        self._program, self._key, self._defaults = program, program.key, defaults
        self._is_unnormalized = program.is_unnormalized
        self.parameters: dict[str, Parameter] = dict(program.parameters)
        """The scalars and tensors that the program declares, by name."""

    def __getstate__(self) -> tuple[bytes, bytes, dict[str, Any]]:
        """The source or the bundle itself, so that a saved model needs no other file."""
        return self._program.source, self._program.file_name, self._defaults

    def __setstate__(self, state: tuple[bytes, bytes, dict[str, Any]]) -> None:
        Attention.__init__(self, Program(*state[:2]), state[2])

    def __deepcopy__(self, memo: dict[int, Any]) -> "Attention":
        """Shares the kernels. A default that is a module's weight becomes the new module's."""
        return Attention(self._program, copy.deepcopy(self._defaults, memo))

    def __call__(
        self,
        q: Any,
        k: Any,
        v: Any,
        /,
        return_lse: bool = False,
        plan: Plan | None = None,
        *,
        out: Any = None,
        workspace: Any = None,
        return_stats: StatsRequest | None = None,
        **keywords: Any,
    ) -> Any:
        """Returns the output, or with `return_lse` the output and each row's log-sum-exp (LSE).

        CUDA tensors run on the GPU, and all others on the simulator. The output is written in
        `out`, if that is given, and `workspace` serves in place of new scratch memory. With
        `return_stats`, a `Stats` follows the other results.
        """
        if return_lse and self._is_unnormalized:
            raise Error("weights that are not normalised have no LSE; their outputs simply add up")
        if return_stats is not None and self._unless_declared(
            "return_stats", return_stats, keywords
        ):
            call = functools.partial(
                self.__call__, q, k, v, plan=plan, out=out, workspace=workspace
            )
            return self._with_stats(call, q, k, return_lse, return_stats, keywords)
        if out is not None or workspace is not None:
            out = self._unless_declared("out", out, keywords)
            workspace = self._unless_declared("workspace", workspace, keywords)
            if out is not None or workspace is not None:
                return self._call_in(Buffers(out, workspace), (q, k, v), return_lse, plan, keywords)
        arguments = self._arguments(keywords)
        if hasattr(q, "tracer") or hasattr(k, "tracer"):
            from attnc import _fx  # noqa: PLC0415 - PyTorch is optional

            return _fx.attend(self._key, q, k, v, arguments, return_lse)
        if is_torch(q) and v is not None:
            # PyTorch is optional. Of the ways to import, this one costs a call least.
            import attnc._dispatch as dispatch  # noqa: PLC0415

            return dispatch.call(self._key, q, k, v, arguments, return_lse, plan, self._program)
        if lacks_seed(arguments):
            arguments["dropout_state"] = NUMPY.random_state()
        results = _call.run(self._program, NUMPY, (q, k, v), arguments, return_lse, None, plan)
        return (results["out"], results["lse"]) if return_lse else results["out"]

    def backward(
        self,
        q: Any,
        k: Any,
        v: Any,
        out: Any,
        lse: Any,
        dout: Any,
        /,
        dlse: Any = None,
        grad: Iterable[str] = (),
        plan: Plan | None = None,
        **keywords: Any,
    ) -> Gradients:
        """Returns the gradients of Q, K, V and the parameters in `grad`, without autograd.

        `out` and `lse` are the results of a call with the same keywords. Weights that are not
        normalised have None as their `lse`.
        """
        arguments = self._arguments(keywords)
        if lse is None and self._is_unnormalized:
            lse = _lse_of_unnormalized(out, arguments)
        inputs = q, k, v, out, lse, dout, dlse
        if is_torch(q):
            from attnc import _contexts  # noqa: PLC0415 - PyTorch is optional

            _contexts.refuse_transformed((*inputs, *arguments.values()))
        arrays = _call.arrays_for(q)
        return gradients_of(
            _call.run(self._program, arrays, inputs, arguments, True, _names(grad), plan)
        )

    def jvp(
        self,
        q: Any,
        k: Any,
        v: Any,
        dq: Any,
        dk: Any,
        dv: Any,
        /,
        tangents: dict[str, Any] | None = None,
        **keywords: Any,
    ) -> Tangents:
        """Returns the output and LSE with their forward-mode derivatives, without autograd.

        `dq`, `dk` and `dv` are the tangents of Q, K and V, and `tangents` has those of parameters.
        """
        inputs, arguments = (q, k, v, dq, dk, dv), self._arguments(keywords)
        if is_torch(q):
            from attnc import _contexts  # noqa: PLC0415 - PyTorch is optional

            _contexts.refuse(q, k, v, arguments)
        arrays = _call.arrays_for(q)
        if lacks_seed(arguments):
            arguments["dropout_state"] = arrays.random_state()
        return _call.run_tangents(self._program, arrays, inputs, arguments, tangents or {})

    def statistics(
        self, q: Any, k: Any, request: StatsRequest, /, lse: Any = None, **keywords: Any
    ) -> Stats:
        """Returns statistics of a call's weights without its output, and so without V.

        The `lse` of that call saves a pass over the keys. Only the call itself has `max_scores`.
        """
        q, arguments = self._for_statistics(q, keywords)
        return _statistics.statistics(self._runner(q), q, k, lse, arguments, _alone(request))

    def top_k(
        self,
        q: Any,
        k: Any,
        count: int,
        /,
        block_size: int | tuple[int, int] = 1,
        heads: int | None = 1,
        lse: Any = None,
        **keywords: Any,
    ) -> BlockLists:
        """Chooses the `count` keys, or blocks of them, to which each query gives the most weight.

        Weights are summed over blocks and heads as for a `StatsRequest`. Hidden blocks are never
        chosen. The result is for the `block_lists` of another call, whose mask then still applies.
        """
        q, arguments = self._for_statistics(q, keywords)
        return _statistics.top_k(self._runner(q), q, k, lse, arguments, (count, block_size, heads))

    def plan(self, q: Any, k: Any, v: Any = None, /, *, into: Any = None, **keywords: Any) -> Plan:
        """Fills a plan for calls like this one. It needs the shapes, and what the mask reads.

        The plan is a new one, or the `Plan` that `into` gives.
        """
        plan = self._unless_declared("into", into, keywords)
        if plan is None:
            plan = Plan()
        elif not isinstance(plan, Plan):
            raise Error(f"into must be an attnc.Plan, not {type(plan)}")
        arrays, arguments = _call.arrays_for(q), self._described(keywords)
        qkv = q, k, k if v is None else v
        if is_torch(q) and arguments.get("dtype") is None:
            # PyTorch is optional. Of the ways to import, this one costs a call least.
            import attnc._dispatch as dispatch  # noqa: PLC0415

            qkv = dispatch.as_computed(qkv)
        if lacks_seed(arguments):
            arguments["dropout_seed"] = 0
        call = _native.prepare(self._program, arrays, *qkv, arguments, None)
        with _simulator.running():
            plan._renew(call, arrays)
        return plan

    def precompile(self, q: Any, k: Any, v: Any, /, **keywords: Any) -> None:
        """Compiles and loads the kernel of such a call. It reads no data and launches nothing.

        Meta tensors stand for ones on the current GPU, or without one for CPU tensors.
        """
        _shapes.precompile(self._program, (q, k, v), self._described(keywords))

    def workspace_size(self, q: Any, k: Any, v: Any, /, **keywords: Any) -> int:
        """The bytes of a `workspace` for this call and all smaller ones. It reads only shapes."""
        calls = _shapes.with_each_kernel(self._program, (q, k, v), self._described(keywords))
        return max(call.workspace_bytes() for call in calls)

    def plan_size(self, q: Any, k: Any, v: Any = None, /, **keywords: Any) -> int:
        """The bytes of a plan's `memory` for this call and all smaller ones, likewise."""
        qkv = q, k, k if v is None else v
        calls = _shapes.with_each_kernel(self._program, qkv, self._described(keywords))
        return max(call.plan_bytes() for call in calls)

    def tiles(
        self, q: Any, k: Any, v: Any = None, /, of: tuple[int, int] | None = None, **keywords: Any
    ) -> Tiles:
        """Counts a call's full, partial and empty tiles. `of=(sequence, head)` also lists them."""
        arrays = _call.arrays_for(q)
        call = self._prepare(arrays, q, k, k if v is None else v, keywords)
        return _call.tiles(call, arrays, of)

    def reference(
        self,
        q: Any,
        k: Any,
        v: Any,
        /,
        plain: bool = False,
        quantized: bool = False,
        **keywords: Any,
    ) -> Any:
        """Computes the output and LSE on the CPU in fp64, and returns them as NumPy arrays.

        With `plain`, S, P and O are rounded to the dtype: the yardstick of the accuracy rule.
        With `quantized`, the inputs are first rounded as `quantize` says.
        """
        call = self._prepare(NUMPY, q, k, v, keywords)
        results = call.allocate_results(True, True)
        _capi.call("reference", call.kernel.bundle, call, bool(plain) + 2 * bool(quantized))
        return results["out"], results["lse"]

    def reference_backward(
        self,
        q: Any,
        k: Any,
        v: Any,
        dout: Any,
        /,
        dlse: Any = None,
        grad: Iterable[str] = (),
        plain: bool = False,
        **keywords: Any,
    ) -> Gradients:
        """Computes the gradients in fp64. With `plain`, dP, dS and the results are rounded."""
        learned = _names(grad)
        call = self._prepare(NUMPY, q, k, v, keywords, learned)
        call.add_gradients_of_results(dout, dlse)
        gradients = call.allocate_gradients(call.kernel.learned_with(learned), None, True, ())
        _capi.call("reference_backward", call.kernel.bundle, call, int(plain))
        return gradients_of(gradients)

    def reference_jvp(
        self,
        q: Any,
        k: Any,
        v: Any,
        dq: Any,
        dk: Any,
        dv: Any,
        /,
        tangents: dict[str, Any] | None = None,
        plain: bool = False,
        **keywords: Any,
    ) -> Tangents:
        """Computes `jvp` in fp64. With `plain`, S, P, their tangents and O are rounded."""
        inputs, arguments = (q, k, v, dq, dk, dv), self._arguments(keywords)
        call = _call.prepare_tangents(self._program, NUMPY, inputs, arguments, tangents or {})
        results = call.allocate_tangents(True)
        _capi.call("reference_tangents", call.kernel.bundle, call, int(plain))
        return Tangents(**results)

    def reference_statistics(
        self, q: Any, k: Any, request: StatsRequest, /, plain: bool = False, **keywords: Any
    ) -> Stats:
        """Computes every kind of statistic in fp64. With `plain`, S is rounded to the dtype."""
        q, arguments = self._for_statistics(q, keywords)

        def run(q: Any, k: Any, lse: Any, own: Arguments, pooling: Any) -> dict[str, Any]:
            return _statistics.launch(self._program, NUMPY, (q, k, lse), own, pooling, int(plain))

        found = _statistics.statistics(run, q, k, None, arguments, _checked(request))
        if not request.max_scores:
            return found
        v, own = _statistics.without_values(k, arguments)
        call = _native.prepare(self._program, NUMPY, q, k, v, {**own, MAX_SCORES: True}, None)
        both = call.allocate_results(True, True)["lse"]
        _capi.call("reference", call.kernel.bundle, call, int(plain))
        return found._replace(max_scores=both[..., 1])

    def _with_stats(
        self, call: Any, q: Any, k: Any, return_lse: bool, request: Any, keywords: dict[str, Any]
    ) -> Any:
        """`call` is `__call__` with its arrays."""
        largest = None
        if _checked(request).max_scores:
            if self._is_unnormalized:
                raise Error("weights that are not normalised have no logits, and so no max_scores")
            out, both = call(return_lse=True, **keywords, **{MAX_SCORES: True})
            lse, largest = both[..., 0], both[..., 1].detach() if is_torch(both) else both[..., 1]
        elif self._is_unnormalized:
            out, lse = call(**keywords), None
        else:
            out, lse = call(return_lse=True, **keywords)
        stats = Stats()
        if request.entropy or request.key_totals or request.weights:
            q, arguments = self._for_statistics(q, keywords)
            stats = _statistics.statistics(self._runner(q), q, k, lse, arguments, request)
        stats = Stats(largest, stats.entropy, stats.key_totals, stats.weights)
        return (out, lse, stats) if return_lse else (out, stats)

    def _for_statistics(self, q: Any, keywords: dict[str, Any]) -> tuple[Any, Arguments]:
        """Q with its tail, and the other arguments."""
        arguments = self._described(keywords)
        if (tail := arguments.pop("q_tail", None)) is None:
            return q, arguments
        if not is_torch(q):
            return np.concatenate([q, tail], -1), arguments
        import torch  # noqa: PLC0415 - PyTorch is optional

        return torch.cat([q, tail], -1), arguments

    def _runner(self, q: Any) -> _statistics.Run:
        if is_torch(q):
            import attnc._dispatch as dispatch  # noqa: PLC0415 - PyTorch is optional

            return functools.partial(dispatch.statistics, self._key)
        return lambda *x: _statistics.launch(self._program, NUMPY, x[:3], *x[3:])

    def _unless_declared(self, name: str, value: Any, keywords: dict[str, Any]) -> Any:
        """A program's own parameter of that name takes the value first."""
        if value is None or name not in self.parameters:
            return value
        keywords[name] = value
        return None

    def _call_in(
        self,
        buffers: Buffers,
        qkv: tuple[Any, Any, Any],
        return_lse: bool,
        plan: Plan | None,
        keywords: dict[str, Any],
    ) -> Any:
        program, arguments = self._program, self._arguments(keywords)
        if is_torch(qkv[0]):
            import attnc._dispatch as dispatch  # noqa: PLC0415 - PyTorch is optional

            return dispatch.call_in(buffers, program, self._key, qkv, arguments, return_lse, plan)
        if lacks_seed(arguments):
            arguments["dropout_state"] = NUMPY.random_state()
        return _buffers.run(program, NUMPY, qkv, arguments, return_lse, plan, buffers)

    def _described(self, keywords: dict[str, Any]) -> Arguments:
        """A call's arguments, without those that only say where it reads and writes."""
        for name in ("return_lse", "return_stats", "plan", "out", "workspace"):
            if name in keywords and name not in self.parameters:
                del keywords[name]
        return self._arguments(keywords)

    def _arguments(self, keywords: dict[str, Any]) -> Arguments:
        merged = {**self._defaults, **keywords}
        if "bind" in merged or "block_lists" in merged:
            return flatten(merged, merged.pop("bind", None))
        return merged

    def _prepare(
        self,
        arrays: Arrays,
        q: Any,
        k: Any,
        v: Any,
        keywords: dict[str, Any],
        learned: tuple[str, ...] | None = None,
    ) -> _native.Call:
        return _native.prepare(self._program, arrays, q, k, v, self._arguments(keywords), learned)


def compile(source: str, /, **defaults: Any) -> Attention:
    """Compiles a program's text. `defaults` are keywords for every call, such as `block_m=64`."""
    return Attention(_kernel.from_text(source), defaults)


def load(path: str | os.PathLike[str], /, **defaults: Any) -> Attention:
    """Loads a .attn file or a bundle. `defaults` are keywords for every call."""
    contents = Path(path).read_bytes()
    if not contents:
        raise Error(
            f"{os.fspath(path)} has 0 bytes, so it is neither a program nor a bundle\n"
            'note: attnc.compile("") is attention with no mask or score'
        )
    return Attention(Program(contents, os.fsencode(path)), defaults)
