"""Programs mean what Python would make of them, and bad ones get a located error."""

import math

import numpy as np
import oracle
import pytest
from support import example_path, program, qkv

import attnc


def values_of(device, source, count, **bindings):
    """score(0, b, h, q, 0) for each q: with one key that is LSE, to within one rounding."""
    q, k = np.zeros((1, 1, count, 8), np.float16), np.zeros((1, 1, 1, 8), np.float16)
    return device.run(program(source), q, k, k, **bindings)[1][0, 0]


BODIES = {
    "division": "return x // 7 * 100 + x % 7 + x // -4 * 10000 + x % -4 * 1000 + x // 8 + x % 8",
    "run-time division": "d = q % 9 - 4\nreturn (x // d) * 100 + x % d if d else 0",
    "float division": "return (x * 0.75) // 2.5 + (x * 0.75) % -2.5 + x / 4",
    "bits": "return (x & 12 | x >> 2 ^ 5) + (~x << 3) + (x >> 40) + ((x << 40) >> 38)",
    "wide integers": "return x * 5000000000 // 4999999999 + min(x * 2**31, 2**31) // 2**20",
    "unsigned range": "a = (x & 0xFFFFFFFF)\nreturn min(a, 3000000000) // 1000000 + (a > 5)",
    "powers": "return x**3 + (-2) ** 2 + -(2**2) + 2**-1 + 2.0 ** (q % 5) + 2**3**2",
    "round and ceil": "return round(x / 2) * 1000 + ceil(x / 8) + round(x) * ceil(x) + round(-2.5)",
    "pow": "return pow(x, 2) + pow(2.0, q % 5) + pow(2, 3)",
    "zip": "return sum(i * y * z for i, y, z in zip(range(2, 10**12), (x, q, 5), [1, -1, x, 9]))",
    "chains": "return (-5 < x <= 3 != q) + 2 * (x == x >= 0)",
    "and and or give operands": "return (x % 3 and 7) + (x % 2 or 0.5) + (not x) + (x > 0 and 2)",
    "bools count": "return (x > 0) + (x > 1) * 3 - (x > 2) + abs(x < 0) + ((x > 0) ^ (x > 5))",
    "rounding": "return int(x / 4) * 100 + floor(x / 4) + int(-0.5) + float(x > 0)",
    "extremes": "return min(x, 3, q) + max(x, 0.5) + clamp(x, -2, 4) + max((1, x))",
    "branches": "if x < -9:\n y = 1\nelif x < 0:\n return 2\nelif x < 9:\n y = 3\n"
    " if x == 4: return 4\nelse: y = 5; y *= 2\nreturn y + 100",
    "loops": "t = 0\nfor i in range(10, 0, -3):\n for j in range(i % 3):\n  t += i * j + x\n"
    "  if t > 30: return t\nreturn -t + i",
    "tuples": "a, (b, c) = x, (1, q)\na, b = b, a\nt = (a, b) if x > 0 else (c, 9)\n"
    "return t[0] * 100 + t[-1] + (4, 5, 6)[q % 3]",
    "generators": "i = 7\nreturn sum(i * j for i in range(4) for j in range(i) if j != x) + i"
    " + any(x == k * k for k in range(6)) * 100 + all([x % p for p in (2, 3)]) * 1000",
    "literals": "return 0x1F + 0o17 + 0b11 + 1_000 + 1e1 + .5 + 2. + 00 + True",
    "shadowed built-ins": "heads = 3\nmin = x\nreturn heads + min + q_len",
}


@pytest.mark.parametrize("name", BODIES)
def test_meaning(device, name):
    body = "".join(f"    {line}\n" for line in ["x = q - 40", *BODIES[name].splitlines()])
    source = f"def score(s, b, h, q, kv):\n{body}"
    score = oracle.functions(source, {"q_len": 90}, {})["score"]
    expected = [score(0.0, 0, 0, q, 0) for q in range(90)]
    np.testing.assert_array_max_ulp(values_of(device, source, 90), np.float32(expected), 1)


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("7 // zero", 0),
        ("7 % zero", 0),
        ("((zero + 1 << 63) // (zero - 1)) >> 62", -2),
        ("(zero + 1 << 63) % (zero - 1)", 0),
        ("5 << zero + 64", 0),
        ("-5 >> zero + 700", -1),
        ("5 << zero - 1", 0),
        ("(zero + 0x7FFFFFFFFFFFFFFF) + 1 < 0", 1),
        ("int(inf + zero) == 0x7FFFFFFFFFFFFFFF", 1),
        ("int(inf * zero)", 0),
        ("1 / zero == inf", 1),
        ("~(zero > 0)", 1),
        ("sum(x != x for x in (min(1, inf * zero), max(inf * zero, 2), max(2, inf * zero)))", 3),
        ("sum(x != x for x in (clamp(inf * zero, 0, 1), clamp(1, inf * zero, 2)))", 2),
        ("(zero + 2.0**80) % 7", 2**80 % 7),
        ("bf16(zero + 259) + f16(zero + 2049.0) + f32(zero + 2**24 + 1) % 2", 260 + 2048),
        ("(zero - 5.0) // inf + (zero + 5.0) % inf", 4),
    ],
)
@pytest.mark.parametrize("zero", ["zero = 0", "zero: i32 = 0"])
def test_where_python_would_raise_or_grow(device, zero, expression, expected):
    source = f"{zero}\ndef score(s, b, h, q, kv): return {expression}"
    assert values_of(device, source, 1) == pytest.approx(expected)


FUNCTIONS = {
    **{name: getattr(math, name) for name in ("exp", "expm1", "tanh", "erf", "sin", "cos")},
    **{f"{f.__name__}(abs(x))": lambda x, f=f: f(abs(x)) for f in (math.log, math.log2, math.sqrt)},
    "log1p(abs(x))": lambda x: math.log1p(abs(x)),
    "erfc": math.erfc,
    "atan": math.atan,
    "asin(x / 64)": lambda x: math.asin(x / 64),
    "acos(x / 64)": lambda x: math.acos(x / 64),
    "atan2(-3, x)": lambda x: math.atan2(-3, x),
    "atan2(x, -0.5)": lambda x: math.atan2(x, -0.5),
    "exp2": lambda x: 2**x,
    "sigmoid": lambda x: 1 / (1 + math.exp(-x)),
    "abs(x) ** 1.5": lambda x: abs(x) ** 1.5,
    "x ** -3": lambda x: x**-3,
    "3 / x": lambda x: 3 / x,
}


@pytest.mark.parametrize("function", FUNCTIONS)
def test_math_is_correctly_rounded_where_compared_and_close_elsewhere(device, function):
    sizes = np.concatenate([np.geomspace(1e-6, 60, 900), np.arange(1, 61), [math.pi, math.pi / 2]])
    x = np.float32(np.concatenate([sizes, -sizes]))
    expected = np.array([FUNCTIONS[function](float(each)) for each in x])
    call = function if "x" in function.replace("exp", "") else f"{function}(x)"
    head = "t: f32[q_len]\nwant: f32[q_len]\ndef score(s, b, h, q, kv):\n    x = t[q] + s\n"
    tensors = {"t": x, "want": np.float32(expected)}
    assert values_of(device, f"{head}    return {call} == want[q]", len(x), **tensors).all()
    approximate = values_of(device, f"{head}    return {call}", len(x), **tensors)
    np.testing.assert_allclose(approximate, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("function", [math.sin, math.cos])
def test_compared_sines_are_right_for_every_size(device, function):
    x = np.geomspace(1e-30, 3e38, 2000).astype(np.float32)
    call = f"{function.__name__}(t[q])"
    source = f"t: f32[n]\nwant: f32[n]\ndef score(s, b, h, q, kv): return {call} == want[q]"
    assert values_of(device, source, len(x), t=x, want=[function(each) for each in x]).all()


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (math.erfc, np.linspace(-3, 9, 200)),
        (math.expm1, np.geomspace(-2, -1e-30, 200)),
        (math.log1p, np.geomspace(-0.9, -1e-30, 200)),
    ],
)
def test_approximate_tails_keep_their_relative_accuracy(device, function, x):
    x = np.float32(x)
    call = f"{function.__name__}(t[q] + s) / want[q]"
    source = f"t: f32[n]\nwant: f32[n]\ndef score(s, b, h, q, kv): return {call}"
    ratios = values_of(device, source, len(x), t=x, want=[function(each) for each in x])
    np.testing.assert_allclose(ratios, 1, rtol=2e-5)


def test_t5s_bucket_edges(device):
    table = np.arange(32, dtype=np.float32)[:, None]
    buckets = values_of(device, example_path("t5_buckets").read_text(), 200, bias=table)
    assert list(np.flatnonzero(np.diff(np.round(buckets))) + 1) == [
        *range(1, 9),
        12,
        16,
        23,
        32,
        46,
        64,
        91,
    ]


def test_a_tensor_indexed_by_another_and_from_the_end(device):
    source = "a: i64[n]\nt: bf16[3, n]\ndef score(s, b, h, q, kv): return t[-1][a[-1 - q]] + n"
    order, table = np.array([2, -1, 0, 1]), np.arange(12.0).reshape(3, 4)
    assert list(values_of(device, source, 4, a=order, t=table)) == pytest.approx([13, 12, 15, 14])


def test_scalars_by_value_and_in_memory(device):
    source = "i: i32 = -3\nf: f32\nc: bool = True\ndef score(s, b, h, q, kv): return i + f * c"
    assert values_of(device, source, 1, f=0.5) == pytest.approx(-2.5)
    in_memory = {"i": np.array([7], np.int32), "f": np.float32([0.25]), "c": np.array([True])}
    assert values_of(device, source, 1, **in_memory) == pytest.approx(7.25)


def test_a_long_function_is_right_too(device):
    source = """
def mask(b, h, q, kv): return sum((q * i + kv) % 7 == 0 for i in range(12)) != 2
def score(s, b, h, q, kv): return s + sum(sin(s * i) / i for i in range(1, 12)) / 8
"""
    device.check(program(source), *qkv(1, 2, 150, 200, 64))


ORDINARY = 'w: i32 = 3\ndef mask(b, h, q, kv):\n    """Doc."""\n    return (q -\n kv < w)\n'


@pytest.mark.parametrize(
    "source",
    [
        ORDINARY.replace("\n", "\r\n"),
        ORDINARY.replace("\n", "\r"),
        "\ufeff" + ORDINARY,
        ORDINARY.replace("    ", "\t"),
        "# fenêtre 窓\n\f\n" + ORDINARY.replace("Doc", "窓") + "   # end",
        ORDINARY.replace("kv):", "kv: torch.Tensor[int, 2],) -> bool:").rstrip(),
        ORDINARY.replace("return", "pass; return \\\n"),
    ],
)
def test_ordinary_variations_of_the_text(source):
    inputs = qkv(1, 1, 20, 20, 8)
    np.testing.assert_array_equal(program(source)(*inputs), program(ORDINARY)(*inputs))


MASK = "def mask(b, h, q, kv):\n    "


@pytest.mark.parametrize(
    ("source", "place", "message"),
    [
        (MASK + "return kv <= qq", "2:18", "name 'qq' is not defined; did you mean 'q'"),
        (MASK + "return k", "2:12", "did you mean 'kv'"),
        (MASK + "return kv_idx", "2:12", "did you mean 'kv'"),
        (MASK + "return arctan(q)", "2:12", "did you mean 'atan'"),
        (MASK + "return maximum(q, 1)", "2:12", "did you mean 'max'"),
        (MASK + "return qlen", "2:12", "did you mean 'q_len'"),
        ("WINDOW = 3\n" + MASK + "return window", "3:12", "did you mean 'WINDOW'"),
        (MASK + "return any(zip(q, kv))", "2:20", "expected a range or a tuple"),
        (MASK + "return searchsorted((1, 2), q)", "2:25", "needs a tensor with one dimension"),
        ("t: i32[2, 2]\n" + MASK + "return searchsorted(t, q)", "3:25", "one dimension left"),
        ("t: i32[2]\n" + MASK + "return searchsorted(t, q, kv)", "3:31", "must be a constant"),
        (MASK + "return kv <=", "2:17", "expected an expression"),
        (MASK + "return (kv", "2:12", "never closed"),
        (MASK + "kv <= q", "2:5", "is a 'return' missing"),
        (MASK + "if q: return True", "1:5", "without a 'return'"),
        (MASK + "if q: x = 1\n    return x", "3:12", "not assigned on every path"),
        (MASK + "while q: pass", "2:5", "'while' is not part"),
        (MASK + "return q * 0.5 & 1", "2:20", "needs integers"),
        (MASK + "return q ** kv", "2:14", "constant exponent"),
        (MASK + "return q / 2", "1:5", "must return a bool"),
        (MASK + "return any(i for i in range(q))", "2:33", "constant integers"),
        (MASK + "return torch.abs(q)", "2:17", "attributes are not part"),
        (MASK + "return exp(q, 2)", "2:12", "takes 1 argument"),
        (MASK + "return 1__0", "2:12", "not a number"),
        (MASK + "return 99999999999999999999", "2:12", "does not fit"),
        (MASK + "return q ≤ kv", "2:14", "outside ASCII"),
        (MASK + "x = 1\n  return x", "3:3", "no outer level"),
        (MASK + "return mask(b, h, q, kv)", "2:5", "limit of 200"),
        ("t: i32[2]\n" + MASK + "return t[0.5]", "3:12", "must be an integer"),
        ("t: i32[2]\n" + MASK + "return t[q, kv]", "3:17", "too many indices"),
        ("t: i32[2, 2]\n" + MASK + "return t[q] > 0", "3:12", "1 of its 2 indices"),
        ("A = 1\n" + MASK + "A = A + 1\n    return A", "3:9", "before it is assigned"),
        ("def mask(q, kv): return True", "1:5", r"must take \(b, h, q, kv\)"),
        ("import math", "1:1", "imports are not part"),
        ("x: f16", "1:4", "i32, f32, f64 or bool"),
        ("x: i32 = 2**31", "1:11", "fits 32 bits"),
        ("x: i32\nx = 2", "2:1", "cannot be redefined"),
        ("t: f32[1, 1, 1, 1, 1]", "1:4", "1 to 4 sizes"),
        ("t: f32[2 * heads]", "1:10", "a size is a constant"),
        pytest.param("#" * (2**20 + 1), "1:1", "limit of 1 MiB", id="source"),
        pytest.param("x = " + "(" * 201 + "1" + ")" * 201, "1:205", "limit of 200", id="brackets"),
        pytest.param("x = " + "-" * 100_000 + "1", "1:205", "limit of 200", id="signs"),
        pytest.param(MASK + "return q" + " + kv" * 150_000, "2:", "100,000 ops", id="ops"),
        (MASK + "return any(q == i for i in range(10**18))", "2:", "1,048,576 steps"),
        (MASK + "return sum(q * i * j for i in range(2000) for j in range(2000))", "2:", "steps"),
        (MASK + "return max(i for i in range(9) if q)", "2:", "cannot filter its first item"),
        (MASK + "return max(q for i in range(0))", "2:12", "at least 1 item"),
        (MASK + "for i in range(10**18): pass", "2:", "100,000 ops"),
        pytest.param("".join(f"t{i}: f32[1]\n" for i in range(33)), "33:1", "of 32", id="tensors"),
    ],
)
def test_errors(source, place, message):
    with pytest.raises(attnc.Error, match=f"^<source>:{place}[0-9]*: error: .*{message}"):
        attnc.compile(source)


def test_an_error_shows_its_line_and_a_caret():
    with pytest.raises(attnc.Error) as refusal:
        attnc.compile('"""é"""; x = \ty\r\n')
    assert str(refusal.value).splitlines()[1:] == ['"""é"""; x = \ty', "             \t^"]


def test_nesting_up_to_the_limit_is_fine():
    assert attnc.compile(MASK + "return " + "(1 + " * 199 + "q" + ")" * 199).parameters == {}
