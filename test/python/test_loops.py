"""Long reductions and `for` statements stay loops, and mean what they would unrolled."""

import subprocess

import numpy as np
import oracle
import pytest
from support import generator, program, qkv, rounded
from test_language import values_of

import attnc

BODIES = {
    "sum": "return sum(t[i] * (x + i) for i in range(200))",
    "steps down": "return sum(t[i] * i % (q + 1) for i in range(199, -200, -3))",
    "any and all": "return any(t[i] == x for i in range(200))"
    " + 2 * all(t[i] != q for i in range(99))",
    "extremes": "return max(t[i] * x for i in range(200)) - min(abs(t[i] - x) for i in range(200))",
    "filters": "return sum(i for i in range(200) if t[i] > x if i % 3)"
    " + max(t[i] * x for i in range(200) if i % 50 == 7)",
    "two clauses": "return sum(t[i] > t[j] + x for i in range(40) for j in range(50))",
    "generator of a generator": "return sum(y * y for y in (t[i] - x for i in range(200)))",
    "triangle": "return sum(t[j] * x for i in range(12) for j in range(9 * i))",
    "constant exponents": "return sum((x % 3 - 1) ** i for i in range(99))",
    "recurrence": "a, c = x, 1\nfor i in range(200):\n a, c = c, (a + c * t[i]) % 1009\n"
    "return a + i",
    "walk": "p = q\nfor _ in range(200):\n p = (t[p] + p) % 200\nreturn p",
    "tuple and row": "best = (0, -99)\nfor i in range(200):\n row = u[i % 2]\n"
    " if row[i] * x > best[1]: best = (i, row[i] * x)\nreturn best[0] + row[3]",
    "becomes a float late": "y = 0\nfor i in range(200):\n"
    " y += t[i] * x if i < 5 else 0.25\nreturn y",
    "returns": "for i in range(200):\n if i > 3 and t[i] == x: return i\n"
    " if t[i] * i == 7 * x: return -0.5\nreturn -1",
    "returns from two loops": "for i in range(30):\n for j in range(40):\n"
    "  if t[i] + t[j] == 2 * x: return 100 * i + j\nreturn -1",
    "a result as a constant": "n, y = 0, 0\nfor i in range(99):\n n += 1\n y += t[i] * x\n"
    "return y + sum(x for _ in range(n // 33))",
}


@pytest.mark.parametrize("name", BODIES)
def test_meaning(device, name):
    body = "".join(f"    {line}\n" for line in ["x = q - 40", *BODIES[name].splitlines()])
    source = f"t: i32[200]\nu: i64[2, 200]\ndef score(s, b, h, q, kv):\n{body}"
    random = generator(name)
    tensors = {"t": random.integers(-50, 50, 200), "u": random.integers(-50, 50, (2, 200))}
    score = oracle.functions(source, {}, tensors)["score"]
    expected = np.float32([score(0.0, 0, 0, q, 0) for q in range(90)])
    np.testing.assert_array_max_ulp(values_of(device, source, 90, **tensors), expected, 1)
    q = np.zeros((1, 1, 90, 8), np.float16)
    reference = program(source).reference(q, q[:, :, :1], q[:, :, :1], **tensors)[1]
    np.testing.assert_array_equal(reference[0, 0], expected)


MASKS = {
    "chosen keys": "any(t[q, i] == kv for i in range(64))",
    "ranges": "any(5 * t[0, i] <= q - kv < 5 * t[0, i] + i for i in range(64))",
    "summarised": "sum(t[q, i] for i in range(64)) % 2 == 0"
    " or max(t[kv, i] for i in range(64)) < 99",
}


@pytest.mark.parametrize("name", MASKS)
def test_masks_and_their_tiles(device, name):
    source = f"t: i32[q_len, 64]\ndef mask(b, h, q, kv): return {MASKS[name]}"
    t = generator(name).integers(0, 100, (200, 64)).astype(np.int32)
    t[:128] &= ~1
    visible = oracle.visible(source, 200, 200, t=t)
    block, classes = device.classes(program(source), 200, 200, t=t, block_m=64, block_n=64)
    np.testing.assert_array_equal(classes, oracle.classes(visible, block))
    q, k, v = qkv(1, 1, 200, 200, 16)
    lse = device.check(program(source), q, k, v, t=t)[1]
    logits = np.where(visible, q[0, 0].astype(np.float64) @ k[0, 0].T / 4, -np.inf)
    np.testing.assert_allclose(lse[0, 0], oracle.softmax_attention(logits, v[0, 0])[1], atol=1e-3)


def test_masks_that_differ_only_inside_a_loop_share_no_plan(device):
    plan, t = attnc.Plan(), np.arange(64, dtype=np.int32)
    for test in ("kv == t[i] + w", "kv > t[i] + w"):
        source = "t: i32[64]\nw: i32\ndef mask(b, h, q, kv):\n"
        source += f"    return any(i > 0 and {test} for i in range(64))"
        for w in (0, 130):
            device.check_forward(program(source), *qkv(1, 1, 20, 300, 16), t=t, w=w, plan=plan)


SCORES = {
    "dot": "return s + tanh(sum(a[q, i] * c[kv, i] for i in range(20)))",
    "of the score": "return sum(w[i] * sin(s * a[0, i] + p) for i in range(20))",
    "by distance": "return s + sum(w[i] * w[clamp(kv - q + i, 0, 19)] for i in range(20))",
    "the same element": "return s * sum(w[i // 64] * p / 20 for i in range(20))",
    "largest": "return max(s * w[i] + c[kv, i] for i in range(20))",
    "layers": "return s + sum(w[j] * tanh(sum(a[j, i] * c[kv, i] for i in range(10)))"
    " for j in range(4))",
    "recurrence": "y, z = s, p\nfor i in range(20):\n y, z = tanh(z) * w[i] + y, y * 0.5\nreturn y",
    "branches": "y = s\nfor i in range(20):\n if c[kv, i] > 0: y += sqrt(c[kv, i]) * w[i]\n"
    " if a[q, i] > 0.9: return y * w[i]\nreturn y",
}


@pytest.mark.parametrize("dtype", ["fp16", "fp32"])
@pytest.mark.parametrize("name", SCORES)
def test_gradients(device, name, dtype):
    body = "".join(f"    {line}\n" for line in SCORES[name].splitlines())
    source = (
        "a: f32[q_len, 20]\nc: f32[kv_len, 20]\nw: f32[20]\np: f32\n"
        f"def score(s, b, h, q, kv):\n{body}"
        "def sink(b, h): return tanh(sum(w[i] * a[h, i] for i in range(20)))"
    )
    random, inputs = generator(name), qkv(1, 1, 9, 11, 8, dtype=dtype)
    shapes = {"a": (9, 20), "c": (11, 20), "w": (20,), "p": ()}
    learned = {n: rounded(random.normal(0.1, 0.5, shape), "fp32") for n, shape in shapes.items()}
    dout = rounded(random.standard_normal((1, 1, 9, 8)), dtype)
    found = device.check_gradients(program(source), *inputs, dout=dout, grad=[*learned], **learned)
    if dtype != "fp32":
        return

    # The reference shares the slopes, so Python itself must vouch for them.
    for moved, value in {"dq": inputs[0], **learned}.items():
        step = 1e-6 * random.standard_normal(value.shape)

        def loss(changed, moved=moved):
            values = {"dq": inputs[0], **learned, moved: changed}
            q, p = values.pop("dq"), float(values.pop("p"))
            return (oracle.attention(source, q, *inputs[1:], p=p, **values)[0] * dout).sum()

        measured = (loss(value + step) - loss(value - step)) / 2
        assert (found[moved] * step).sum() == pytest.approx(measured, rel=1e-3, abs=1e-10), moved


LONG = """
t: i32[q_len, {0}]
a: f32[q_len, {0}]
c: f64[kv_len, {0}]
def mask(b, h, q, kv): return any(t[q, i] == kv for i in range({0}))
def score(s, b, h, q, kv):
    for i in range({0}):
        s += a[q, i] * c[kv, i]
    return s
"""


def test_the_code_does_not_grow_with_the_length(driver, tmp_path, ptxas):
    sizes = []
    for length in (100, 1024):
        (tmp_path / "p.attn").write_text(LONG.format(length))
        options = "--head-dim 64 --grad a --emit ptx".split()
        sizes.append(len((ptx := driver("compile", "p.attn", *options).stdout).splitlines()))
    assert sizes[1] < 1.02 * sizes[0]
    (tmp_path / "p.ptx").write_text(ptx)
    subprocess.run([ptxas, "-arch=sm_90a", "p.ptx"], cwd=tmp_path, check=True)


def test_too_many_places_are_refused_and_a_loop_is_one_place():
    inputs, w = qkv(1, 1, 4, 4, 8), np.zeros(300)

    def gradient(total):
        attend = attnc.compile(f"w: f32[300]\ndef score(s, b, h, q, kv): return s * {total}")
        results = attend(*inputs, return_lse=True, w=w)
        return attend.backward(*inputs, *results, results[0], grad=["w"], w=w).learned["w"]

    with pytest.raises(attnc.Error, match="in 300 places; the limit is 256"):
        gradient(f"sum(w[i] for i in {tuple(range(300))})")
    slopes = gradient("sum(w[i] for i in range(300))")
    assert slopes[0] != 0
    np.testing.assert_allclose(slopes, slopes[0], rtol=1e-6)
