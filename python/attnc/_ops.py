"""Programs by their text, for the layers that produce it."""

import functools
from typing import Any

from attnc._plan import Plan
from attnc._program import compile

_program = functools.lru_cache(maxsize=1024)(compile)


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
    return _program(source)(q, k, v, return_lse=return_lse, plan=plan, bind=bind, **options)
