"""What depends on an f64 is computed in fp64, and binding does no more than ordinary rounding."""

import math
import subprocess

import numpy as np
import oracle
import pytest
from support import generator, program, qkv
from test_language import values_of

import attnc

TIMES = 1.7e9 + 2.0 * np.arange(200)


@pytest.mark.parametrize(
    "expression",
    [
        "t[q] - now",
        "t[q] * 0.1 - 1.7e8",
        "t[q] * (1 / 3) - 17e8 / 3",
        "t[q] * log2(3) - sqrt(7.26e18)",
        "(t[q] + q * 0.1 + exp(q / 90) - t[q]) * 1000",
        "t[q] - (1700000000.25 if q % 2 else -(-1700000000.5))",
        "t[q] - micros[q] / 1e6",
        "f64(micros[q]) / 1e6 - 1.7e9",
        "t[q] - f32(t[q])",
        "t[q] - f32(1700000001.0) - f64(f32(q / 10)) * 1e6 + q * 1e5",
        "float(t[q]) % 3600 + t[q] // 7.5 % 10",
        "int(t[q] * 1e6) % 1000003 + floor(-t[q] / 3) % 5",
        "clamp(t[q], now + 9, 1700000050.5) - max(now, 1)",
        "t[q] * 1e290 / 1e295",
        "sum(t[i] * (q == i) for i in range(200)) - now",
        "default - 1.7e9",
    ],
)
def test_meaning(device, expression):
    source = (
        "t: f64[n]\nmicros: i64[n]\nnow: f64\ndefault: f64 = 1.7e9 + 0.1\n"
        f"def score(s, b, h, q, kv): return {expression}"
    )
    bindings = {"t": TIMES, "micros": (TIMES * 1e6).astype(np.int64) + 12345, "now": 1.7e9 + 0.3}
    score = oracle.functions(source, {}, bindings)["score"]
    expected = np.float32([score(0.0, 0, 0, q, 0) for q in range(90)])
    for now in (bindings["now"], np.array([bindings["now"]])):
        found = values_of(device, source, 90, **bindings | {"now": now})
        np.testing.assert_array_max_ulp(found, expected, 1)


def signed(sizes):
    return np.concatenate([sizes, -sizes])


WIDE = np.geomspace(1e-300, 1e308, 1500)
NEAR = signed(np.concatenate([np.geomspace(1e-300, 1, 300), np.linspace(0, 26, 1200)]))
FUNCTIONS = {
    "exp(x)": (math.exp, NEAR * 27),
    "exp2(x)": (lambda x: 2**x, NEAR * 39),
    "expm1(x)": (math.expm1, NEAR),
    "log(x)": (math.log, np.concatenate([WIDE, 1 + NEAR / 27, [5e-324]])),
    "log2(x)": (math.log2, np.concatenate([WIDE, 1 + NEAR / 27])),
    "log1p(x)": (math.log1p, np.concatenate([WIDE, NEAR / 27])),
    "sqrt(x)": (math.sqrt, WIDE),
    "x ** 0.93": (lambda x: x**0.93, WIDE),
    "x ** -3": (lambda x: x**-3, signed(np.geomspace(1e-90, 1e90, 500))),
    "tanh(x)": (math.tanh, NEAR),
    "sigmoid(x)": (lambda x: 1 / (1 + math.exp(-x)), NEAR * 20),
    "erf(x)": (math.erf, NEAR),
    "erfc(x)": (math.erfc, NEAR),
    "atan(x)": (math.atan, np.concatenate([signed(WIDE), NEAR])),
    "asin(x)": (math.asin, np.concatenate([NEAR / 27, [1, -1, 1 - 2**-53]])),
    "acos(x)": (math.acos, np.concatenate([NEAR / 27, [-1, 1 - 2**-53]])),
    "atan2(0.7, x)": (lambda x: math.atan2(0.7, x), NEAR),
    "sin(x)": (math.sin, np.concatenate([signed(WIDE), NEAR, [math.pi]])),
    "cos(x)": (math.cos, np.concatenate([signed(WIDE), NEAR, [math.pi / 2]])),
}


@pytest.mark.parametrize("call", FUNCTIONS)
def test_math_has_the_accuracy_of_a_double(device, call):
    function, x = FUNCTIONS[call]
    want = np.array([function(float(each)) for each in x])
    source = (
        "t: f64[n]\nwant: f64[n]\nunit: f64[n]\n"
        f"def score(s, b, h, q, kv):\n    x = t[q]\n    return ({call} - want[q]) / unit[q]"
    )
    units = values_of(device, source, len(x), t=x, want=want, unit=np.spacing(abs(want)))
    assert abs(units).max() <= (32 if "erf" in call else 4), x[abs(units).argmax()]


@pytest.mark.parametrize(
    "holds",
    [
        "exp(big) == inf and exp(-big) == 0 and exp2(big) == inf and exp(-inf * one) == 0",
        "exp2(-1074 * one) == 5e-324 and exp2(10 * one) == 1024 and log2(1024 * one) == 10",
        "10 ** (15 * one) == 1e15 and (7 * one) ** 3 == 343 and (49 * one) ** 0.5 == 7",
        "log(one - 1) == -inf and log2(inf * one) == inf and log1p(-one) == -inf",
        "(one - 1) ** 3 == 0 and (one - 1) ** -1 == inf and one**inf == 1 and big**big == inf",
        "tanh(big) == 1 and erf(-big) == -1 and erfc(big) == 0 and expm1(-big) == -1",
        "int(big) == 2**63 - 1 and int(2.0**62 * one + 1024) == 2**62 + 1024",
        "all(y != y for y in (log(-one), sin(inf * one), (-one) ** 0.5, big % 7))",
        "all(y != y for y in (exp(nan), erf(nan), erfc(nan), tanh(nan), max(1, nan), nan**2.5))",
    ],
)
def test_math_at_its_edges(device, holds):
    head = 'one: f64 = 1\nbig: f64 = 1e300\nnan: f64 = float("nan")\n'
    assert values_of(device, f"{head}def score(s, b, h, q, kv): return {holds}", 1) > 0.5


DECAY = """
t: f64[kv_len]
rate: f64[heads]
now: f64 = 1.7e9
def mask(b, h, q, kv): return 0 <= t[q] - t[kv] < 150.5
def score(s, b, h, q, kv): return s * cos(t[kv]) - (t[q] - t[kv]) * rate[h]
def sink(b, h): return (t[h] - now) * rate[h]
"""


@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
def test_a_decay_over_unix_times(device, dtype):
    inputs, bindings = (
        qkv(1, 2, 200, 200, 16, dtype=dtype),
        {"t": TIMES, "rate": np.array([0.1, 0.02])},
    )
    device.check(program(DECAY), *inputs, grad=["t", "rate", "now"], **bindings)
    truth = program(DECAY).reference(*inputs, dtype=dtype, **bindings)[0]
    np.testing.assert_allclose(truth, oracle.attention(DECAY, *inputs, **bindings)[0], atol=1e-5)


@pytest.mark.parametrize("times", [TIMES, -TIMES, np.where(np.arange(200) == 70, np.nan, TIMES)])
def test_tiles(device, times):
    bindings = {"t": times, "rate": np.ones(1)}
    block, classes = device.classes(program(DECAY), 200, 200, block_m=32, block_n=32, **bindings)
    visible = oracle.visible(DECAY, 200, 200, **bindings)
    np.testing.assert_array_equal(classes, oracle.classes(visible, block))


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_ptxas_takes_every_function(driver, tmp_path, ptxas, arch):
    total = " + ".join([*FUNCTIONS, "max(x, now) % 3 + int(x) + bf16(x) + f16(x)"])
    source = f"t: f64[n]\nnow: f64\ndef sink(b, h):\n    x = t[h]\n    return {total}"
    (tmp_path / "p.attn").write_text(source)
    options = f"--head-dim 16 --grad t --arch {arch.rstrip('a')} --emit ptx".split()
    (tmp_path / "p.ptx").write_text(driver("compile", "p.attn", *options).stdout)
    subprocess.run([ptxas, f"-arch={arch}", "p.ptx"], cwd=tmp_path, check=True)


NORMAL = generator().standard_normal(200)
IS_MASKED = NORMAL > 0
HARMED = [
    ("f16", np.where(IS_MASKED, -1e9, 0), "-1000000000.0|-1e\\+09"),
    ("f16", np.float32(NORMAL * 1e5), "inf; declare a wider type"),
    ("f32", np.where(IS_MASKED, np.finfo(np.float64).min, 0), "-inf"),
    ("bf16", NORMAL * 1e39, "inf"),
    ("f32", TIMES, "declare it f64"),
    ("f32", -TIMES, "declare it f64"),
    ("f32", TIMES.astype(np.int64) * 1000, "declare it f64"),
    ("f32", np.where(IS_MASKED, 0, TIMES), "declare it f64"),
    ("f32", np.full(200, 1700000001.0), "declare it f64"),
    ("bf16", TIMES, "declare it f64"),
]
ORDINARY = [
    *((dtype, NORMAL * scale) for dtype in ("f16", "bf16", "f32") for scale in (1e-9, 1, 1e3)),
    *(("f32", NORMAL * scale) for scale in (2e5, 1e9, 1e30)),
    *((dtype, np.where(IS_MASKED, -1e9, 0) + NORMAL) for dtype in ("bf16", "f32")),
    ("f16", np.where(IS_MASKED, -np.inf, NORMAL)),
    ("bf16", np.float32(np.where(IS_MASKED, np.finfo(np.float32).min, 0))),
    ("f32", np.where(IS_MASKED, 1e10, 0)),
    ("f32", np.float32(TIMES)),
    ("f32", np.arange(200) + 2**23),
    ("f64", TIMES),
]


def reader(dtype):
    return (
        f"t: {dtype}[n]\ndef score(s, b, h, q, kv): return max(t[q], -1e38) + (t[q] == -inf) * 1e38"
    )


def run_command(driver, tmp_path, dtype, values, status):
    (tmp_path / "p.attn").write_text(reader(dtype))
    np.save(tmp_path / "t.npy", values)
    np.save(tmp_path / "q.npy", np.zeros((1, 1, 200, 8)))
    np.save(tmp_path / "k.npy", np.zeros((1, 1, 1, 8)))
    options = "--q q.npy --k k.npy --v k.npy --device sim --bind t=t.npy --out o.npy --lse l.npy"
    return driver("run", "p.attn", *options.split(), status=status)


@pytest.mark.parametrize(("dtype", "values", "message"), HARMED)
def test_binding_refuses_more_than_ordinary_rounding(
    device, driver, tmp_path, dtype, values, message
):
    with pytest.raises(attnc.Error, match=f"'t' is {dtype}, in which .*({message})") as refusal:
        values_of(device, reader(dtype), 200, t=values)
    said = run_command(driver, tmp_path, dtype, values, 1).stderr
    assert f"'t' is {dtype}, in which" in said
    assert str(refusal.value).partition(";")[2] in said


@pytest.mark.parametrize(("dtype", "values"), ORDINARY)
def test_binding_rounds_ordinary_data(device, driver, tmp_path, dtype, values):
    expected = np.where(values == -np.inf, 0, np.maximum(values, -1e38))
    found = values_of(device, reader(dtype), 200, t=values)
    np.testing.assert_allclose(found, expected, rtol=2**-8, atol=1e-6)
    run_command(driver, tmp_path, dtype, values, 0)
    np.testing.assert_allclose(np.load(tmp_path / "l.npy")[0, 0], expected, rtol=2**-8, atol=1e-6)


def test_numbers_are_held_to_the_same_rule(device):
    source = "x: f32\ndef score(s, b, h, q, kv): return x"
    for number in (0.1, -1e9, 1e10, -1e30, 1e7 / 3):
        assert values_of(device, source, 1, x=number) == pytest.approx(number)
    for number in (1700000001, 1.7e12, -1e39, np.array(1700000001.0), np.array([1700000001.0])):
        with pytest.raises(attnc.Error, match="'x' is f32, in which"):
            values_of(device, source, 1, x=number)


def test_only_a_conversion_that_may_harm_waits_for_the_gpu(gpu):
    torch = gpu.torch
    inputs = [gpu.put(x) for x in qkv(1, 1, 200, 1, 8)]
    for dtype, given in [("f64", "float64"), ("f64", "int64"), ("f32", "half"), ("bf16", "float")]:
        attend, t = program(reader(dtype)), gpu.put(NORMAL).to(getattr(torch, given))
        attend(*inputs, t=t)
        torch.cuda.set_sync_debug_mode("error")
        try:
            attend(*inputs, t=t)
        finally:
            torch.cuda.set_sync_debug_mode("default")
