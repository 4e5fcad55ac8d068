"""Calls under `torch.fx.symbolic_trace`, which knows no shapes and so keeps each as one node."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from attnc import _dispatch
from attnc._options import Arguments


def record(proxy: Any, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Tensor:
    node: Tensor = proxy.tracer.create_proxy("call_function", function, args, kwargs)
    return node


def attend(key: str, q: Any, k: Any, v: Any, arguments: Arguments, return_lse: bool) -> Any:
    if proxy := [x for x in (q, k) if hasattr(x, "tracer")]:
        return record(proxy[0], attend, (key, q, k, v, arguments, return_lse), {})
    return _dispatch.call(key, q, k, v, dict(arguments), return_lse, None, None)
