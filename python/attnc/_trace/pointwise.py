"""PyTorch's elementwise ops."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from attnc._native import Error
from attnc._trace import expr
from attnc._trace.array import (
    Array,
    Index,
    broadcast_shape,
    constant,
    converted,
    elementwise,
    plain_number,
    promoted_type,
    rule,
)
from attnc._trace.expr import Expr, Kind, call, kind_of, where

Function = Callable[..., Expr]
exp, expm1, log, log1p, sqrt, tanh, sigmoid, softplus, erfc, sin, cos = (
    partial(call, name)
    for name in "exp expm1 log log1p sqrt tanh sigmoid softplus erfc sin cos".split()
)
on_floats = partial(elementwise, least=Kind.FLOAT)
_HUGE = 2.0**30
"""Beside its square, 1 is lost even in a double."""


def _unary(names: str, function: Function, **how: Any) -> None:
    rule(*names.split())(lambda input: elementwise(function, input, **how))


def _binary(names: str, function: Function, **how: Any) -> None:
    rule(*names.split())(lambda input, other: elementwise(function, input, other, **how))


def _whole(rounding: Function) -> Function:
    """Floats from 2^52 on are whole already, and may not fit an integer."""
    return lambda x: where(abs(x) < 2.0**52, rounding(x), x) if x.kind >= Kind.FLOAT else x


def _floor(x: Expr) -> Expr:
    return Expr("floor", Kind.INT, x)


_trunc = _whole(lambda x: x.to(Kind.INT))


def _truncated_quotient(x: Expr, y: Expr) -> Expr:
    if x.kind >= Kind.FLOAT:
        return _trunc(x / y)
    return where((x < 0) ^ (y < 0), -(-x // y), x // y)


def _extreme(name: str, x: Expr, y: Expr) -> Expr:
    if (x.traits | y.traits) & expr.LEARNED:
        # Parameters often start equal, and PyTorch shares the gradient at a tie.
        return where(x.equals(y), 0.5 * x + 0.5 * y, call(name, x, y))
    return call(name, x, y)


maximum, minimum = partial(_extreme, "max"), partial(_extreme, "min")


def _ignoring_nan(name: str, x: Expr, y: Expr) -> Expr:
    if x.kind < Kind.FLOAT:
        return call(name, x, y)
    return where((x >= y if name == "max" else x <= y) | y.differs(y), x, y)


def _integer_power(base: Expr, exponent: Expr) -> Expr:
    result, square = where((exponent & 1).equals(1), base, 1), base
    for bit in range(1, 6):
        square = square * square
        result = result * where((exponent & (1 << bit)).differs(0), square, 1)
    is_zero = (abs(base) > 1) & (exponent < 0) | base.equals(0) & exponent.differs(0)
    return where(is_zero | (base & 1).equals(0) & (exponent > 63), 0, result)


def _hypot(x: Expr, y: Expr) -> Expr:
    """Scaled by a power of 2, the squares neither overflow nor vanish."""
    size, (edge, shift) = abs(x) + abs(y), (500, 600) if x.kind == Kind.DOUBLE else (50, 90)
    scale = where(size > 2.0**edge, 2.0**-shift, where(size < 2.0**-edge, 2.0**shift, 1.0))
    result = sqrt((x * scale) ** 2 + (y * scale) ** 2) / scale
    return where(abs(x).equals(math.inf) | abs(y).equals(math.inf), math.inf, result)


def _asinh(x: Expr) -> Expr:
    sign = where(x < 0, -1.0, 1.0)
    near = log1p(sign * x + x * x / (1 + sqrt(1 + x * x)))
    return sign * where(abs(x) < _HUGE, near, log(abs(x)) + math.log(2))


def _acosh(x: Expr) -> Expr:
    return where(x < _HUGE, log1p(x - 1 + sqrt(x - 1) * sqrt(x + 1)), log(x) + math.log(2))


def _atanh(x: Expr) -> Expr:
    return 0.5 * (log1p(x) - log1p(-x))


def _log10(x: Expr) -> Expr:
    """Exact at powers of 10, so that 1000 does not fall in the bucket below 3."""
    if x.kind == Kind.FLOAT:
        return (log(x.to(Kind.DOUBLE)) / math.log(10)).to(x.kind)
    whole = call("clamp", _floor(log(x) / math.log(10) + 0.5), -300, 300).to(x.kind)
    return whole + log(x / expr.as_expr(10.0) ** whole) / math.log(10)


def _normal_cdf(x: Expr) -> Expr:
    return 0.5 * erfc(x * -math.sqrt(0.5))


def _logaddexp(x: Expr, y: Expr) -> Expr:
    sums = where(x > y, x + log1p(exp(y - x)), y + log1p(exp(x - y)))
    return where(x.equals(y), 0.5 * x + 0.5 * y + math.log(2), sums)


_OF_FLOATS: dict[str, Function] = {
    **{name: partial(call, name) for name in "exp log log2 sqrt rsqrt tanh sin cos silu".split()},
    **{f"a{name} arc{name}": partial(call, f"a{name}") for name in ("sin", "cos", "tan")},
    "exp2 special_exp2": partial(call, "exp2"),
    "erf special_erf": partial(call, "erf"),
    "sigmoid special_expit": sigmoid,
    "erfc special_erfc": erfc,
    "special_ndtr": _normal_cdf,
    "expm1 special_expm1": expm1,
    "log1p special_log1p": log1p,
    "log10": _log10,
    "reciprocal": lambda x: 1 / x,
    "tan": lambda x: sin(x) / cos(x),
    "sinh": lambda x: 0.5 * (expm1(x) - expm1(-x)),
    "cosh": lambda x: 0.5 * (exp(x) + exp(-x)),
    "asinh arcsinh": _asinh,
    "acosh arccosh": _acosh,
    "atanh arctanh": _atanh,
    "log_sigmoid": partial(call, "logsigmoid"),
    "mish": lambda x: x * tanh(softplus(x)),
    "frac": lambda x: x - _trunc(x),
}
for _names, _function in _OF_FLOATS.items():
    _unary(_names, _function, least=Kind.FLOAT)

_unary("abs absolute", abs, grows=True)
_unary("neg negative", operator.neg, grows=True)
rule("pos", "positive")(lambda input: input)
_unary("square", lambda x: x * x, least=Kind.INT, grows=True)
_unary("sign sgn", lambda x: (x > 0) - (x < 0))
_unary("relu", partial(call, "relu"))
_unary("floor", _whole(_floor))
_unary("ceil", _whole(partial(Expr, "ceil", Kind.INT)))
_unary("trunc fix", _trunc)
_unary("invert bitwise_not", operator.invert, grows=True)
_unary("logical_not", lambda x: ~x.to(Kind.BOOL), compares=True)
_unary("isnan", lambda x: x.differs(x), compares=True)
_unary("isinf", lambda x: abs(x).equals(math.inf), compares=True)
_unary("isposinf", lambda x: x.equals(math.inf), compares=True)
_unary("isneginf", lambda x: x.equals(-math.inf), compares=True)
_unary("isfinite", lambda x: abs(x) < math.inf, compares=True)

_binary("mul multiply", operator.mul, grows=True)
_binary("truediv true_divide", operator.truediv, least=Kind.FLOAT)
_binary("floordiv floor_divide", operator.floordiv, grows=True)
_binary("mod remainder", operator.mod)
_binary("fmod", lambda x, y: where(x < 0, -(-x % abs(y)), x % abs(y)))
_binary("and bitwise_and", operator.and_)
_binary("or bitwise_or", operator.or_)
_binary("xor bitwise_xor", operator.xor)
_binary("lshift bitwise_left_shift", operator.lshift, grows=True)
_binary("rshift bitwise_right_shift", operator.rshift)
_binary("maximum", maximum)
_binary("minimum", minimum)
_binary("fmax", partial(_ignoring_nan, "max"))
_binary("fmin", partial(_ignoring_nan, "min"))
_binary("logaddexp", _logaddexp, least=Kind.FLOAT)
_binary("atan2 arctan2", partial(call, "atan2"), least=Kind.FLOAT)
_binary("hypot", _hypot, least=Kind.FLOAT)
_binary("lt less", operator.lt, compares=True)
_binary("le less_equal", operator.le, compares=True)
_binary("gt greater", operator.gt, compares=True)
_binary("ge greater_equal", operator.ge, compares=True)
_binary("eq", Expr.equals, compares=True)
_binary("ne not_equal", Expr.differs, compares=True)
_binary("logical_and", lambda x, y: x.to(Kind.BOOL) & y.to(Kind.BOOL), compares=True)
_binary("logical_or", lambda x, y: x.to(Kind.BOOL) | y.to(Kind.BOOL), compares=True)
_binary("logical_xor", lambda x, y: x.to(Kind.BOOL) ^ y.to(Kind.BOOL), compares=True)


def _scaled(function: Function, input: Any, other: Any, *, alpha: Any = None) -> Array:
    if alpha is None:
        return elementwise(function, input, other, grows=True)
    return elementwise(lambda x, y, a: function(x, a * y), input, other, alpha, grows=True)


rule("add")(partial(_scaled, operator.add))
rule("sub", "subtract")(partial(_scaled, operator.sub))
rule("rsub")(lambda input, other, alpha=None: _scaled(operator.sub, other, input, alpha=alpha))


@rule("div", "divide")
def _divide(input: Any, other: Any, *, rounding_mode: str | None = None) -> Array:
    if rounding_mode is None:
        return on_floats(operator.truediv, input, other)
    if rounding_mode not in ("floor", "trunc"):
        raise Error(f"rounding_mode must be None, 'floor' or 'trunc', not {rounding_mode!r}")
    quotient: Function = operator.floordiv if rounding_mode == "floor" else _truncated_quotient
    return elementwise(quotient, input, other)


@rule("pow")
def _power(input: Any, exponent: Any) -> Array:
    if kind_of(promoted_type((input, exponent))) >= Kind.FLOAT:
        return elementwise(operator.pow, input, exponent)
    if not isinstance(exponent, int):
        return elementwise(_integer_power, input, exponent, grows=True)
    if exponent < 0:
        raise Error("an integer cannot be raised to a negative integer power")
    return elementwise(lambda x: x**exponent, input, least=Kind.INT, grows=True)


@rule("round")
def _round(input: Array, decimals: int = 0) -> Array:
    nearest, unit = _whole(partial(Expr, "round", Kind.INT)), 10.0 ** abs(decimals)
    if decimals > 0:
        return elementwise(lambda x: nearest(x * unit) / unit, input)
    return elementwise((lambda x: nearest(x / unit) * unit) if decimals else nearest, input)


@rule("clamp", "clip")
def _clamp(input: Array, min: Any = None, max: Any = None) -> Array:
    if min is not None and max is not None:
        return elementwise(partial(call, "clamp"), input, min, max)
    if max is None:
        return elementwise(partial(call, "max"), input, min)
    return elementwise(partial(call, "min"), input, max)


rule("clamp_min")(lambda input, min: _clamp(input, min))
rule("clamp_max")(lambda input, max: _clamp(input, None, max))


@rule("hardtanh")
def _hardtanh(input: Array, min_val: Any = -1.0, max_val: Any = 1.0) -> Array:
    """Unlike `clamp`, it passes no gradient at its bounds."""
    return elementwise(
        lambda x, low, high: where(x <= low, low, where(x >= high, high, x)),
        input,
        min_val,
        max_val,
    )


rule("relu6")(lambda input: _hardtanh(input, 0, 6))


@rule("where")
def select(condition: Array, input: Any, other: Any) -> Array:
    if not isinstance(condition, Array) or condition.dtype != torch.bool:
        raise Error("a condition must be a tensor of bools")
    sides = [x if isinstance(x, Array) else plain_number(x) for x in (input, other)]
    dtype = promoted_type(sides)
    x, y = (converted(x, dtype) if isinstance(x, Array) else constant(x, dtype) for x in sides)

    def at(index: Index) -> Expr:
        return where(condition.broadcast_at(index), x.broadcast_at(index), y.broadcast_at(index))

    return Array(broadcast_shape((condition, x, y)), dtype, at)


@rule("masked_fill")
def _masked_fill(input: Array, mask: Array, value: Any) -> Array:
    return converted(select(mask, value, input), input.dtype)


@rule("gelu")
def _gelu(input: Array, approximate: str = "none") -> Array:
    if approximate == "tanh":
        slope = 2 * math.sqrt(2 / math.pi)
        return on_floats(lambda x: x * sigmoid(slope * (x + 0.044715 * x * x * x)), input)
    if approximate != "none":
        raise Error(f"gelu's approximate must be 'none' or 'tanh', not {approximate!r}")
    return on_floats(lambda x: x * _normal_cdf(x), input)


@rule("softplus")
def _scaled_softplus(input: Array, beta: Any = 1.0, threshold: Any = 20.0) -> Array:
    def scaled(x: Expr, beta: Expr, threshold: Expr) -> Expr:
        return where(x * beta > threshold, x, softplus(x * beta) / beta)

    return on_floats(scaled, input, beta, threshold)
