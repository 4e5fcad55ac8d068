"""Has Dynamo capture an operator's functions as it does those of PyTorch's FlexAttention."""

from collections.abc import Callable
from typing import Any

from attnc import _torch_private


class _Variable(_torch_private.FlexVariable):  # type: ignore[misc, unused-ignore]
    def create_wrapped_node(self, tx: Any, query: Any, *arguments: Any) -> Any:  # type: ignore[override, unused-ignore]
        # The sample indices are made like the query, and a DTensor cannot index a plain tensor.
        if query.python_type().__name__ == "DTensor":
            query = query.call_method(tx, "to_local", [], {})
        # Otherwise `lambda b, h, q, kv, offset=offset: ...` would keep its first offset for ever.
        with _torch_private.patch_dynamo_config(skip_guards_on_constant_func_defaults=False):
            return super().create_wrapped_node(tx, query, *arguments)


class _MaskAsScore(_Variable):
    def create_wrapped_node(self, tx: Any, query: Any, *arguments: Any) -> Any:  # type: ignore[override, unused-ignore]
        return super().create_wrapped_node(tx, query, arguments[0], "score_mod")


def as_score(mask_mod: Callable[..., Any]) -> Callable[..., Any]:
    """The form in which an operator takes its mask.

    Newer releases check a mask's operands for aliases, and that check fails under torch.func.jvp.
    """
    return lambda _, b, h, q, kv: mask_mod(b, h, q, kv)


def register(kind: Any, name: str, variable: type = _MaskAsScore) -> Any:
    """Gives the operator of that HigherOrderOperator class."""
    needed = "HigherOrderOperator", "FlexVariable", "VARIABLES_BY_OPERATOR"
    if refuse := _torch_private.refusal_without(*needed):
        return refuse
    _torch_private.VARIABLES_BY_OPERATOR[name] = variable
    return kind(name)
