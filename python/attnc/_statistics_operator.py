"""The operator attnc::statistics. Its arguments are like those of attnc::forward."""

from typing import Any

import torch

from attnc import _contexts, _operators, _statistics
from attnc._kernel import by_key
from attnc._native import Error
from attnc._options import Arguments
from attnc._statistics import Pooling
from attnc._torch import arrays_on, autocast

_NAME = "attnc::statistics"
_library = torch.library.Library("attnc", "FRAGMENT")  # type: ignore[no-untyped-call, unused-ignore]
torch.library.define(
    _NAME,
    f"(str program, Tensor q, Tensor k, Tensor? lse, SymInt[] pooling, {_operators.KEYWORDS})"
    " -> Tensor[]",
    lib=_library,
    tags=(torch.Tag.pt2_compliant_tag,),
)


def run(key: str, q: Any, k: Any, lse: Any, arguments: Arguments, pooling: Pooling) -> Any:
    """A `_statistics.Run` for the program with that key. Dynamo traces this."""
    values = (q, k, lse, *arguments.values())
    if any(type(x).__name__ == "DTensor" or getattr(x, "is_nested", False) for x in values):
        raise Error("of the statistics, only max_scores takes DTensors and nested tensors")
    if _contexts.needs_other_ranks(arguments):
        raise Error("context parallelism gives no statistics")
    _contexts.refuse_transformed(values)
    if arguments.get("dtype") is None:
        q, k = autocast(q), autocast(k)
    keywords = _operators.encode(arguments, None)
    found = torch.ops.attnc.statistics(_operators.escaped(key), q, k, lse, list(pooling), *keywords)
    return dict(zip(pooling.results(q, k, arguments), found, strict=True))


def _launch(program: str, q: Any, k: Any, lse: Any, pooling: Any, *keywords: Any) -> list[Any]:
    found, arguments = by_key(_operators.unescaped(program)), _operators.decode(*keywords)[0]
    results = _statistics.launch(
        found, arrays_on(q.device), (q, k, lse), arguments, Pooling(*pooling)
    )
    return list(results.values())


def _fake(_program: str, q: Any, k: Any, _lse: Any, pooling: Any, *keywords: Any) -> list[Any]:
    shapes = Pooling(*pooling).results(q, k, _operators.decode(*keywords)[0])
    return [
        q.new_empty(shape, dtype=torch.int32 if name.startswith("top_") else torch.float32)
        for name, shape in shapes.items()
    ]


def _refuse_gradients(*_: Any) -> Any:
    """A loss that is made of them would otherwise train nothing, and say nothing."""
    raise Error("entropy and pooled weights have no gradients; detach them")


torch.library.impl(_NAME, ("cpu", "cuda"), _launch, lib=_library)
torch.library.register_fake(_NAME, _fake, lib=_library)
torch.library.register_autograd(_NAME, _refuse_gradients, lib=_library)
