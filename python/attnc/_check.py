"""The accuracy report."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from attnc import _call, _capi
from attnc._arrays import is_torch, require_floats
from attnc._native import Error, prepare
from attnc._numpy import NUMPY
from attnc._options import lacks_seed
from attnc._program import Attention
from attnc._results import LEARNED


@dataclass(frozen=True)
class Report:
    """The result of `check`. It prints as `attnc check` does, and is true if the check passed."""

    text: str
    fields: dict[str, Any]
    """Those of `attnc check --json`, which indexing gives too."""

    @property
    def passed(self) -> bool:
        return bool(self.fields["passed"])

    def __bool__(self) -> bool:
        return self.passed

    def __getitem__(self, name: str) -> Any:
        return self.fields[name]

    def __str__(self) -> str:
        return self.text


def check(
    attend: Attention,
    q: Any,
    k: Any,
    v: Any,
    /,
    *,
    against: Any = None,
    rows: int | None = None,
    dout: Any = None,
    grad: Iterable[str] = (),
    **keywords: Any,
) -> Report:
    """Runs a call where its inputs are, and measures its errors against fp64 on the CPU.

    `against` is another kernel's output, to be judged instead. `rows` is about how many to measure;
    the others are searched for gross errors.
    With `dout` the gradients are checked too, also those of the parameters that `grad` names.
    """
    if not isinstance(attend, Attention):
        raise Error(f"check takes a program from attnc.load or attnc.compile, not {type(attend)}")
    if rows is not None and not (isinstance(rows, Integral) and 0 < rows < 2**63):
        raise Error(f"rows must be positive and an integer, not {rows!r}")
    if against is not None and dout is not None:
        raise Error("against judges an output alone, and takes no dout")
    if isinstance(against, tuple):
        raise Error("against takes the output alone, not a tuple")
    if grad and dout is None:
        raise Error("grad needs dout")
    require_floats(against=against, dout=dout)
    for unused in ("return_lse", "plan"):
        keywords.pop(unused, None)
    arguments = attend._arguments(keywords)
    if is_torch(q):
        from attnc._torch import autocast  # noqa: PLC0415 - PyTorch is optional

        q, k, v = (x.detach() if is_torch(x) else x for x in (q, k, v))
        if arguments.get("dtype") is None:
            q, k, v = autocast(q), autocast(k), autocast(v)
    if lacks_seed(arguments):
        arguments["dropout_seed"] = 0
    if arguments.get("quantize") and arguments.get("always_quantize") is None:
        # A sample is small, but is meant to show what 8 bits do.
        arguments["always_quantize"] = True
    learned = None if dout is None else (grad,) if isinstance(grad, str) else tuple(grad)

    program, arrays = attend._program, _call.arrays_for(q)
    call = prepare(program, NUMPY, q, k, v, arguments, learned)
    places = call.allocate_results(against is None, True)
    results = {"out": against}
    if against is None:
        results = _call.run(program, arrays, (q, k, v), arguments, True, learned, None)
    if learned is not None:
        call.add_gradients_of_results(dout, None)
        places |= call.allocate_gradients(call.kernel.learned_with(learned), None, True, ())
        inputs = q, k, v, results["out"], results["lse"], dout, None
        results |= _call.run(program, arrays, inputs, arguments, True, learned, None)
    for name, place in places.items():
        result = NUMPY.convert(results[name], "f64", name.removeprefix(LEARNED))
        if result.shape != place.shape:
            raise Error(f"against has shape {list(result.shape)}, not {list(place.shape)}")
        place[...] = result

    head_dim, v_head_dim, _, _ = call.sizes()
    options = _capi.JudgeOptions(
        head_dim=head_dim, v_head_dim=v_head_dim, rows=rows or 0, foreign=against is not None
    )
    judge = _capi.create("judge", "judge_create", call.kernel.bundle, options)
    verdict = _capi.Verdict()
    _capi.call("judge_expect", judge, call)
    _capi.call("judge_add", judge, call)
    _capi.call("judge_finish", judge, verdict)
    return Report(verdict.text.decode(), json.loads(verdict.json))
