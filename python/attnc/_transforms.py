"""The operator attnc::forward under autograd, in forward mode and under torch.func's transforms."""

from collections.abc import Sequence
from typing import Any

import torch

from attnc import _autograd, _contexts, _operators, _rewrite, _stacked, _torch_private
from attnc._contexts import SECOND_DERIVATIVE
from attnc._kernel import by_key
from attnc._mapped import Step, with_tangents
from attnc._options import TANGENTS, Arguments, parameter_of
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

    def _learned(self, moves: Sequence[bool], derivative: str) -> dict[str, str]:
        """The parameters behind those of the `names` that move, by those names."""
        pairs = zip(self.names, moves, strict=True)
        return {name: _autograd.learned_by(name, derivative) for name, x in pairs if x}

    def duals(self, primals: Sequence[Any], tangents: Sequence[Any]) -> Sequence[Any]:
        """The output and LSE, and then their tangents, from one kernel."""
        learned = self._learned([x is not None for x in tangents[3:]], "tangent")
        pairs = zip(primals[:3], tangents, strict=False)
        given = (torch.zeros_like(x) if dx is None and x is not None else dx for x, dx in pairs)
        moving = [*_stacked.matrices_of(*given), *(x for x in tangents[3:] if x is not None)]
        count = len(self.names)

        # The matrices and their tangents come first, since samples can join those.
        def forward(*tensors: Any) -> Any:
            arguments = self.constants | dict(zip(self.names, tensors[6:], strict=False))
            keywords = _operators.encode(arguments, tuple(learned.values()))
            moved = [*tensors[3:6], *tensors[6 + count :]]
            return torch.ops.attnc.tangents.default(self.program, *tensors[:3], moved, *keywords)

        def gradients(saved: Sequence[Any], douts: Any, needs: Sequence[bool]) -> Sequence[Any]:
            if any(x is not None for x in douts[2:]):
                raise RuntimeError(f"{SECOND_DERIVATIVE}; detach the tangent of its output")
            _contexts.refuse_backward_in_forward_mode()
            own = *saved[:3], *saved[6 : 6 + count], *saved[-4:-2]
            found = self.gradients(own, douts[:2], (*needs[:3], *needs[6 : 6 + count]))
            return *found[:3], None, None, None, *found[3:], *[None] * len(learned)

        step = Step(forward, gradients, 6 if self.can_join else 0)
        return step(*_stacked.matrices_of(*primals[:3]), *moving[:3], *primals[3:], *moving[3:])

    def gradients(self, saved: Sequence[Any], douts: Any, needs: Sequence[bool]) -> Sequence[Any]:
        (q, k, v, *values, out, lse), (dout, dlse) = saved, douts
        learned = self._learned(needs[3:], "gradient")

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
    arguments = _operators.decode(*keywords)[0]
    has_duals = arguments.pop(TANGENTS, False)
    call = _Call(program, arguments)
    tensors = q, k, v, *(arguments[name] for name in call.names)
    if has_duals:
        return with_tangents(call.duals, tensors)
    return Step(call.forward, call.gradients, 3 if call.can_join else 0, call.duals)(*tensors)


def _forward_with_autograd(program: str, q: Any, k: Any, v: Any, *keywords: Any) -> Any:
    tensors = q, k, v, *keywords[0]
    if TANGENTS in keywords[-1] or _contexts.has_tangents(tensors):
        return _forward(program, q, k, v, *keywords)
    if _autograd.is_needed(tensors):
        arguments = _operators.decode(*keywords)[0]
        return _autograd.attend(_operators.run, program, None, (q, k, v), arguments, True, None)
    with _torch_private.below_autograd():
        return torch.ops.attnc.forward.default(program, q, k, v, *keywords)


torch.library.impl("attnc::forward", "Autograd", _forward_with_autograd)
# This key comes before every transform, so exported and compiled graphs take the same way.
torch.library.impl("attnc::forward", "FuncTorchDynamicLayerFrontMode", _forward)
