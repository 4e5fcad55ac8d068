"""The operators attnc::forward, backward and tangents, for whatever traces or intercepts PyTorch.

Their arguments say all there is to say about a call, in a way that holds in every process:

- `program` is the source text, or a bundle's digest;
- `k` and `v` are None where they come stacked in the tensor before;
- `tensors`, `integers` and `floats` are the values of the keywords that have those types;
- `settings` is a Python literal with their names, the other keywords, and the learned parameters.

Both strings are `escaped`.
"""

import ast
import functools
import numbers
from typing import Any

import torch

from attnc import _call, _contexts, _native, _stacked
from attnc._arrays import common_dtype
from attnc._kernel import by_key
from attnc._native import Error
from attnc._options import BOUND, MAX_SCORES, Arguments
from attnc._results import LEARNED, dense_strides, layout_of
from attnc._torch import TYPES, arrays_on

_QKV = "str program, Tensor q, Tensor? k, Tensor? v"
KEYWORDS = "Tensor[] tensors, SymInt[] integers, float[] floats, str settings"
# The results' order in memory follows the inputs', so the compiler must leave that alone.
_KEEPS_STRIDES = getattr(torch.Tag, "needs_exact_strides", torch.Tag.needs_fixed_stride_order)
_TAGS = (torch.Tag.pt2_compliant_tag, _KEEPS_STRIDES)
_UNSIGNED = ("dropout_seed", "dropout_offset")
_STRIDES_VERSION = 2
"""Ends `settings`, and must change with `layout_of`: Inductor's cache on disk knows old strides."""

_library = torch.library.Library("attnc", "DEF")  # type: ignore[no-untyped-call, unused-ignore]
for _signature in (
    f"forward({_QKV}, {KEYWORDS}) -> (Tensor, Tensor)",
    f"backward({_QKV}, Tensor out, Tensor lse, Tensor dout, Tensor? dlse, {KEYWORDS}) -> Tensor[]",
    # `tangents` are those of Q, K, V and the learned parameters.
    f"tangents({_QKV}, Tensor[] tangents, {KEYWORDS}) -> (Tensor, Tensor, Tensor, Tensor)",
):
    _library.define(_signature, tags=_TAGS)  # type: ignore[no-untyped-call, unused-ignore]


def escaped(text: str) -> str:
    """Inductor pastes an operator's strings into the comments and docstrings of Python code."""
    return text.encode("unicode_escape").decode().replace('"', r"\x22")


@functools.lru_cache(maxsize=1024)
def unescaped(text: str) -> str:
    return text.encode().decode("unicode_escape")


def encode(arguments: Arguments, learned: tuple[str, ...] | None) -> tuple[Any, ...]:
    """The operators' last four arguments. Dynamo traces this."""
    tensors, integers, floats = {}, {}, {}
    constants: Arguments = {}
    for name, value in arguments.items():
        if isinstance(value, torch.Tensor):
            tensors[name] = value
        elif value is None or isinstance(value, (bool, str)):
            constants[name] = value
        elif name in _UNSIGNED and not 0 <= value < 2**63:
            constants[name] = int(value)
        elif isinstance(value, (int, torch.SymInt, numbers.Integral)):
            integers[name] = value
        elif isinstance(value, (float, torch.SymFloat, numbers.Real)):
            floats[name] = value
        else:
            tensors[name] = torch.as_tensor(value)
    names = [*tensors, *integers, *floats]
    settings = escaped(repr((names, list(constants.items()), learned, _STRIDES_VERSION)))
    return list(tensors.values()), list(integers.values()), list(floats.values()), settings


_parse = functools.lru_cache(maxsize=1024)(ast.literal_eval)


def decode(tensors: Any, integers: Any, floats: Any, settings: str) -> tuple[Arguments, Any]:
    names, constants, learned = _parse(unescaped(settings))[:3]
    arguments = dict(zip(names, (*tensors, *integers, *floats), strict=True))
    arguments.update(constants)
    return arguments, learned


def _gradient_names(k: Any, v: Any, learned: tuple[str, ...]) -> list[str]:
    of_matrices = ["dq", "dk", "dv"][: 1 + (k is not None) + (v is not None)]
    return of_matrices + [LEARNED + name for name in learned]


def _launch(program: str, inputs: Any, arguments: Arguments, learned: Any) -> dict[str, Any]:
    found, arrays = by_key(unescaped(program)), arrays_on(inputs[0].device)
    return _stacked.run(found, arrays, inputs, arguments, True, learned, None)


def _forward(program: str, q: Any, k: Any, v: Any, *keywords: Any) -> tuple[Any, Any]:
    arguments, learned = decode(*keywords)
    _contexts.refuse(q, k, v, arguments)  # an exported graph has no guards
    results = _launch(program, (q, k, v), arguments, learned)
    return results["out"], results["lse"]


def _backward(program: str, *rest: Any) -> list[Any]:
    arguments, learned = decode(*rest[7:])
    _contexts.refuse_transformed((*rest[:7], *arguments.values()))
    results = _launch(program, rest[:7], arguments, learned)
    return [results[name] for name in _gradient_names(rest[1], rest[2], learned)]


def _tangents(program: str, q: Any, k: Any, v: Any, tangents: Any, *keywords: Any) -> Any:
    arguments, learned = decode(*keywords)
    found, arrays = by_key(unescaped(program)), arrays_on(q.device)
    of_learned = dict(zip(learned, tangents[3:], strict=True))
    return tuple(_call.run_tangents(found, arrays, (q, k, v, *tangents[:3]), arguments, of_learned))


def _fakes(names: list[str], q: Any, k: Any, v: Any, arguments: Arguments) -> list[Any]:
    order, chosen = arguments.get("layout") or "bhsd", arguments.get("dtype")
    _native.check_options({"layout": order, "dtype": chosen})
    matrices = dict(zip("qkv", _stacked.matrices_of(q, k, v), strict=True))
    dtype = TYPES[common_dtype(matrices, chosen)]
    for name, matrix in matrices.items():
        if matrix.ndim not in (3, 4):
            raise Error(f"{name} must have 3 or 4 dimensions, not {matrix.ndim}")
    fakes, stacks = [], {} if v is not None else {"dq": q} if k is None else {"dk": k}
    for name in names:
        shape, strides = layout_of(name, matrices, order)
        if name in stacks:
            shape, strides = stacks[name].shape, dense_strides(stacks[name].shape)
        if name == "lse" and arguments.get(MAX_SCORES):
            shape, strides = (*shape, 2), dense_strides((*shape, 2))
        kind = torch.float32 if name == "lse" else dtype
        fakes.append(q.new_empty_strided(shape, strides, dtype=kind))
    return fakes


def _fake_forward(program: str, q: Any, k: Any, v: Any, *keywords: Any) -> tuple[Any, ...]:
    return tuple(_fakes(["out", "lse"], q, k, v, decode(*keywords)[0]))


def _fake_tangents(program: str, q: Any, k: Any, v: Any, _: Any, *keywords: Any) -> Any:
    return tuple(_fakes(["out", "lse", "out", "lse"], q, k, v, decode(*keywords)[0]))


def _fake_backward(program: str, q: Any, k: Any, v: Any, *rest: Any) -> list[Any]:
    arguments, learned = decode(*rest[4:])
    bound = (arguments.get(BOUND + name, arguments.get(name)) for name in learned)
    of_learned = [q.new_empty(getattr(x, "shape", ()), dtype=torch.float32) for x in bound]
    return _fakes(_gradient_names(k, v, ()), q, k, v, arguments) + of_learned


def run(
    program: str,
    _arrays: None,
    inputs: Any,
    arguments: Arguments,
    _lse: bool,
    learned: Any,
    _: None,
) -> dict[str, Any]:
    """`_call.run`, through the operators."""
    keywords = encode(arguments, learned)
    if len(inputs) == 3:
        out, lse = torch.ops.attnc.forward.default(program, *inputs, *keywords)
        return {"out": out, "lse": lse}
    gradients = torch.ops.attnc.backward.default(program, *inputs, *keywords)
    return dict(zip(_gradient_names(inputs[1], inputs[2], learned), gradients, strict=True))


for _name, _kernel, _fake in (
    ("forward", _forward, _fake_forward),
    ("backward", _backward, _fake_backward),
    ("tangents", _tangents, _fake_tangents),
):
    torch.library.impl(f"attnc::{_name}", ("cpu", "cuda"), _kernel, lib=_library)
    torch.library.register_fake(f"attnc::{_name}", _fake, lib=_library)
