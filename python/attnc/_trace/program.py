"""Decides which of a program's numbers are constants: those that have never changed."""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from attnc._trace import source
from attnc._trace.expr import SYMBOLIC_NUMBERS, Kind
from attnc._trace.outline import Outline, literal

_MOST_SCALARS = 224
"""The language's limit, less room for 0-d tensors."""
_NARROW, _WIDE = 1, 2
"""How many scalars a number takes."""
_SCALAR_TYPES = {Kind.BOOL: "bool", Kind.INT: "i32", Kind.FLOAT: "f32", Kind.DOUBLE: "f64"}


def _form(value: Any, earlier: str | int | None) -> str | int:
    if isinstance(value, SYMBOLIC_NUMBERS):
        return _WIDE if earlier == _WIDE else _NARROW
    text = literal(value)
    if earlier in (None, text):
        return text
    is_wide = isinstance(value, int) and not -(2**31) <= value < 2**31
    return _WIDE if is_wide or earlier == _WIDE else _NARROW


@dataclass(frozen=True)
class Program:
    source: str
    forms: list[str | int]
    """For each number its text, or how many scalars it takes."""
    sizes: dict[tuple[int, int], int]
    scalars: dict[int, tuple[str, ...]]
    """Their names, by the number's place."""
    tensors: list[str]
    kinds: dict[int, Kind]
    """Of the numbers."""

    def scalar_bindings(self, numbers: list[Any]) -> dict[str, Any]:
        bindings = {}
        for place, names in self.scalars.items():
            value = numbers[place]
            if len(names) == _WIDE:
                bindings[names[0]] = value >> 32
                value = (value + 2**31) % 2**32 - 2**31
            elif isinstance(value, float) and self.kinds[place] == Kind.FLOAT:
                value = ctypes.c_float(value).value  # as PyTorch does beside a float32
            bindings[names[-1]] = value
        return bindings


def program_for(
    outline: Outline, earlier: Program | None, name_of: Callable[[Any], str]
) -> Program:
    """`earlier` is the last program of the same structure, which serves again if it can."""
    forms = [
        _form(value, earlier.forms[place] if earlier else None)
        for place, value in enumerate(outline.numbers)
    ]
    if sum(form for form in forms if isinstance(form, int)) > _MOST_SCALARS:
        forms = [_form(value, None) for value in outline.numbers]
    sizes = outline.table_sizes
    if earlier:
        sizes = {key: size for key, size in sizes.items() if earlier.sizes.get(key) == size}
        if forms == earlier.forms and sizes == earlier.sizes:
            return earlier

    names = source.Names()
    tensors = [names.fresh(name_of(tensor)) for tensor in outline.tensors]
    scalars: dict[int, tuple[str, ...]] = {}
    texts: list[str] = []
    types: dict[str, str] = {}
    kinds = {node.detail: node.kind for node in outline.structure.nodes if node.op == "number"}
    for place, (value, form) in enumerate(zip(outline.numbers, forms, strict=True)):
        if isinstance(form, str):
            texts.append(form)
            continue
        suffixes = ("_high", "_low") if form == _WIDE else ("",)
        parts = scalars[place] = tuple(names.fresh(name_of(value) + end) for end in suffixes)
        types |= dict.fromkeys(parts, _SCALAR_TYPES[kinds[place]])
        texts.append(f"({parts[0]} << 32 | {parts[1]} & 0xFFFFFFFF)" if form == _WIDE else parts[0])
    text = source.write(outline.structure, texts, types, tensors, sizes)
    return Program(text, forms, sizes, scalars, tensors, kinds)
