"""Traces functions written for FlexAttention into the language."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from attnc._trace.names import Namer
from attnc._trace.outline import Outline, Structure, bound_form, needs_bound_form
from attnc._trace.program import Program, program_for
from attnc._trace.reach import Reach
from attnc._trace.session import SIGNATURES, Session, Step

Function = Callable[..., Any] | None
_CPU = torch.device("cpu")
_MOST_REMEMBERED = 1024
_MOST_GRIDS = 8
"""For each structure. Beyond that, divisors become scalars like any other number."""


class Traced(NamedTuple):
    """A program that was traced from Python functions."""

    source: str
    """The program's text."""
    bindings: dict[str, Any]
    """Its parameters' values, by name."""


class _Recipe(NamedTuple):
    """How to get a trace's bindings from the tensors that its functions reach."""

    source: str
    scalars: dict[str, Any]
    steps: list[Step]
    tensors: list[tuple[str, int, bool]]
    """Each one's name and place, and whether it is bound in another form."""

    def follow(self, tensors: list[torch.Tensor]) -> Traced | None:
        for step in self.steps:
            if not step.repeat(tensors):
                return None
        bindings = self.scalars.copy()
        for name, place, is_changed in self.tensors:
            bindings[name] = bound_form(tensors[place]) if is_changed else tensors[place]
        return tuple.__new__(Traced, (self.source, bindings))  # Traced(...) takes twice as long


_Programs = dict[Structure, dict[tuple[int, ...], Program]]
"""The last of each structure and grid."""
_programs: _Programs = {}
_recipes: dict[tuple[Any, ...], _Recipe] = {}


def _remember(table: dict[Any, Any], key: Any, value: Any) -> None:
    if len(table) >= _MOST_REMEMBERED and key not in table:
        table.clear()
    table[key] = value


def trace(
    mask_mod: Function = None,
    score_mod: Function = None,
    sink_mod: Function = None,
    *,
    device: torch.device = _CPU,
) -> Traced:
    """`device` is what the functions' arguments give as theirs.

    A number is a constant until a program of the same structure comes with another in its place.
    The first few grids each have a program of their own, since an order of tokens needs constants.
    """
    functions = mask_mod, score_mod, sink_mod
    reach = Reach()
    key = reach.key
    try:
        reach.visit_callables(functions)
    except Exception:  # also from a property, an empty cell, or a function that reaches itself
        key.clear()
    if not key:
        return _run(functions, Session((), device), _programs)[0]
    key += device, torch.is_grad_enabled(), torch.get_default_dtype()
    count = len(reach.tensors)
    if (recipe := _recipes.get(tuple(key))) and (traced := recipe.follow(reach.tensors)):
        return traced
    session = Session(reach.tensors[:count], device)
    traced, recipe = _run(functions, session, _programs)
    if session.is_repeatable:
        _remember(_recipes, tuple(key), recipe)
    return traced


def trace_afresh(
    mask_mod: Function = None, score_mod: Function = None, *, device: torch.device = _CPU
) -> Traced:
    """Neither uses nor leaves a memory of other traces, so every plain number is a constant."""
    return _run((mask_mod, score_mod, None), Session((), device), {})[0]


def _run(
    functions: tuple[Function, ...], session: Session, programs: _Programs
) -> tuple[Traced, _Recipe]:
    results = {
        role: session.run(role, function)
        for role, function in zip(SIGNATURES, functions, strict=True)
        if function is not None
    }
    # A function that changes nothing is left out, which spares the kernel its plan or its step.
    for role, idle in (("mask", ("literal", True)), ("score", ("name", "s"))):
        result = results.get(role)
        if result is not None and result.op == idle[0] and result.value == idle[1]:
            del results[role]
    outline = Outline(results)
    namer = functools.cache(lambda: Namer(*functions))
    by_grid = programs.get(outline.structure, {})
    grid = outline.grid if outline.grid in by_grid or len(by_grid) < _MOST_GRIDS else ()
    earlier = by_grid.get(grid)
    program = program_for(outline, earlier, lambda value: namer().name_of(value))
    if program is not earlier:
        _remember(programs, outline.structure, by_grid | {grid: program})

    scalars = program.scalar_bindings(outline.numbers)
    named = list(zip(program.tensors, outline.tensors, strict=True))
    places = [(name, session.place_of(x), needs_bound_form(x)) for name, x in named]
    traced = Traced(program.source, scalars | {name: bound_form(x) for name, x in named})
    return traced, _Recipe(program.source, scalars, session.steps, places)
