"""PyTorch's conversions and constants."""

from functools import partial
from typing import Any

import torch

from attnc._trace.array import RULES, Array, constant, converted, rule


@rule("to", "_to_copy", "type", "type_as", "convert_element_type")
def _to(input: Array, *targets: Any, **options: Any) -> Array:
    """Devices mean nothing here: the function runs where the attention does."""
    for target in (*targets, *options.values()):
        if isinstance(target, Array | torch.dtype):
            return converted(input, target.dtype if isinstance(target, Array) else target)
        if isinstance(target, type) or (isinstance(target, str) and target.startswith("torch.")):
            raise TypeError("give a torch.dtype")
    return input


for _name in "bool short int long half bfloat16 float double".split():
    RULES[_name] = partial(_to, dtype=getattr(torch, _name))
rule("byte")(partial(_to, dtype=torch.uint8))
rule("char")(partial(_to, dtype=torch.int8))
rule("clone", "contiguous", "cpu", "cuda", "alias")(lambda input, *_, **__: input)


@rule("new_full")
def _new_full(like: Array, size: Any, fill_value: Any, dtype: Any = None, **_: Any) -> Array:
    shape = (size,) if isinstance(size, int) else size
    if isinstance(fill_value, Array):
        return Array(shape, dtype or like.dtype, converted(fill_value, dtype or like.dtype).at)
    return constant(fill_value, dtype or like.dtype, shape)


rule("new_zeros")(lambda like, size, **options: _new_full(like, size, 0, **options))
rule("new_ones")(lambda like, size, **options: _new_full(like, size, 1, **options))
rule("new_tensor")(lambda like, data, **options: _new_full(like, (), data, **options))
rule("full_like")(lambda x, fill_value, **options: _new_full(x, x.shape, fill_value, **options))
rule("zeros_like")(lambda x, **options: _new_full(x, x.shape, 0, **options))
rule("ones_like")(lambda x, **options: _new_full(x, x.shape, 1, **options))
rule("as_tensor")(lambda data, dtype=None, device=None: _to(data, dtype))
