"""The operator attnc::forward under torch.func's `vmap`, `grad` and `vjp`."""

from collections.abc import Sequence
from typing import Any

import torch

from attnc import _contexts, _operators, _rewrite
from attnc._kernel import by_key
from attnc._mapped import Step
from attnc._native import Error
from attnc._options import Arguments, parameter_of
from attnc._results import LEARNED


class _Call:
    """Its steps take the matrices, and then the tensors that `names` lists."""

    def __init__(self, program: str, arguments: Arguments) -> None:
        self.program = program
        self.names = [name for name, x in arguments.items() if isinstance(x, torch.Tensor)]
        self.constants = {**arguments, **dict.fromkeys(self.names)}
        found = by_key(_operators.unescaped(program))
        # Options' tensors have a row for each sequence, and dropout's bits follow its number.
        self.can_join = (
            all(map(parameter_of, self.names))
            and not (arguments.get("dropout") or found.bundle)
            and _rewrite.treats_sequences_alike(found.source)
        )

    def _run(self, inputs: Sequence[Any], values: Sequence[Any], learned: Any) -> dict[str, Any]:
        arguments = self.constants | dict(zip(self.names, values, strict=True))
        return _operators.run(self.program, None, inputs, arguments, True, learned, None)

    def forward(self, *tensors: Any) -> list[Any]:
        return list(self._run(tensors[:3], tensors[3:], None).values())

    def gradients(self, saved: Sequence[Any], douts: Any, needs: Sequence[bool]) -> Sequence[Any]:
        (q, k, v, *values, out, lse), (dout, dlse) = saved, douts
        learned = {
            name: parameter_of(name) for name, x in zip(self.names, needs[3:], strict=True) if x
        }
        for name, parameter in learned.items():
            if parameter is None:
                raise Error(f"{name} has no gradient; a scalar that `score` reads has one")

        def backward(*tensors: Any) -> list[Any]:
            found = self._run(tensors[:7], tensors[7:], tuple(learned.values()))
            return [found.get(name) for name in ("dq", "dk", "dv")] + [
                found[f"{LEARNED}{learned[name]}"].to(x.device) if name in learned else None
                for name, x in zip(self.names, tensors[7:], strict=True)
            ]

        # Each sample has its own gradient of a parameter.
        step = Step(backward, joins=7 if self.can_join and not learned else 0)
        return step(
            q, k, v, out, lse, torch.zeros_like(out) if dout is None else dout, dlse, *values
        )


def _forward(program: str, q: Any, k: Any, v: Any, *keywords: Any) -> Any:
    _contexts.refuse_tangents((q, k, v, *keywords[0]))
    arguments = _operators.decode(*keywords)[0]
    call = _Call(program, arguments)
    step = Step(call.forward, call.gradients, 3 if call.can_join else 0)
    return step(q, k, v, *(arguments[name] for name in call.names))


# This key comes before every transform, so exported and compiled graphs take the same way.
torch.library.impl("attnc::forward", "FuncTorchDynamicLayerFrontMode", _forward)
