"""Input that could be given a meaning, but not the one that its author had in mind."""

import numpy as np
import pytest
from support import program, qkv

import attnc

MASK = "def mask(b, h, q, kv):\n    return kv <= q\n"
SCORE = "def score(s, b, h, q, kv):\n    return s * 2\n"
SINK = "def sink(b, h):\n    return 1.0\n"


def function(signature):
    return f"def {signature}:\n    return 1\n"


@pytest.mark.parametrize(
    ("others", "signature", "advice"),
    [
        ("", "mask_mod(b, h, q_idx, kv_idx)", "rename it to 'mask"),
        ("", "score_mod(s, b, h, q, kv)", "rename it to 'score"),
        ("", "squash(x)", "rename it to 'mask', 'score', 'weight', 'gate' or 'sink'"),
        (SCORE, "causal(b, h, q, kv)", "rename it to 'mask"),
        (SCORE, "causal(i, j)", "rename it to 'mask"),
        (SCORE, "allowed(w, x, y, z)", "rename it to 'mask"),
        (SCORE, "allowed(query, key)", "rename it to 'mask"),
        (SCORE, "MASK(x)", "rename it to 'mask"),
        (SCORE, "paddingMask(x)", "rename it to 'mask"),
        (MASK, "sinks(b, h)", "rename it to 'sink"),
        (MASK, "snik(x, y)", "rename it to 'sink"),
        (MASK, "sinc(h)", "rename it to 'sink"),
        (MASK, "extra(batch, head)", "rename it to 'sink"),
        (MASK, "alibi(s, b, h, q, kv)", "rename it to 'score"),
        (MASK, "slope(h, q, kv)", "rename it to 'score"),
        (MASK, "capped(s)", "rename it to 'score"),
        (MASK, "softcap(x)", "rename it to 'score"),
        (MASK, "band(b, h, q, kv)", "call it from 'mask'"),
        (MASK + SCORE + SINK, "Score(x)", "call it from 'score'"),
    ],
)
def test_an_uncalled_function_that_could_be_a_hook_is_refused(others, signature, advice):
    line, name = others.count("\n") + 1, signature.partition("(")[0]
    with pytest.raises(attnc.Error, match=f":{line}:5: error: '{name}' is never called.*{advice}"):
        attnc.compile(others + function(signature))


CAUSAL = MASK.replace("mask", "causal")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (CAUSAL + "mask_mod = causal\n" + SCORE, "'causal' is never called"),
        (CAUSAL + "def outer(x):\n    return causal(0, 0, x, x)\n" + SCORE, "'causal' is never"),
        (CAUSAL + "def score(s, b, h, q, kv):\n    causal = 1\n    return causal\n", "'causal' is"),
        (MASK + MASK, ":1:5: error: 'mask' is defined again"),
        (MASK + "mask = True\n", "'mask' has no effect"),
        ("mask: bool[q_len, kv_len]\n", "'mask' has no effect"),
        ("sink = 5.0\n" + MASK, "'sink' has no effect"),
        ("score = tanh\n", "'score' has no effect"),
        (function("mask(q, kv, b, h)"), "'q' would hold 'b'"),
        (function("mask(b, h, kv_idx, q_idx)"), "'kv_idx' would hold 'q'"),
        (function("mask(_, __, Key, Query)"), "'Key' would hold 'q'"),
        (function("mask(h, b, i, j)"), "'h' would hold 'b'"),
        (function("score(b, h, q, kv, s)"), "'b' would hold 's'"),
        (function("sink(head, batch)"), "'head' would hold 'b'"),
        (function("band(b, h, k, q)") + "mask = band\n", "'k' would hold 'q'"),
    ],
)
def test_a_hook_that_would_not_act_as_written_is_refused(source, message):
    with pytest.raises(attnc.Error, match=message):
        attnc.compile(source)


@pytest.mark.parametrize(
    "source",
    [
        CAUSAL + "mask = causal\n",
        CAUSAL + "def choose():\n    return causal\nmask = choose()\n",
        CAUSAL + function("full(b, h, q, kv)") + "mask = causal if True else full\n",
        CAUSAL + "ALL = (causal,)\n" + MASK.replace("kv <= q", "all(f(b, h, q, kv) for f in ALL)"),
        CAUSAL
        + function("band(b, h, q, kv)")
        + MASK.replace("kv <= q", "band(b, h, q, kv) if False else causal(b, h, q, kv)"),
        function("window(x)") + "W = window(2)\n" + MASK,
        MASK + function("near(q, kv)") + function("sinh(x)") + function("add(x, y)"),
        "sink = 0\n" + MASK.replace("<= q", "<= q + sink"),
        "def mask(a, b, c, d):\n    return d <= c\n",
        "def mask(i, j, k, l):\n    return l <= k\n",
        "def mask(batch, head, q_idx, k_idx):\n    return k_idx <= q_idx\n",
    ],
)
def test_helpers_and_other_names_stay_legal(source):
    inputs = qkv(1, 1, 8, 8, 16)
    np.testing.assert_array_equal(
        attnc.compile(source).reference(*inputs)[0], program(MASK).reference(*inputs)[0]
    )


def test_the_command_refuses_a_misnamed_hook(driver, tmp_path):
    (tmp_path / "p.attn").write_text(CAUSAL)
    done = driver("check", "p.attn", "--shape", "1,1,8,8,16", status=1)
    assert "p.attn:1:5: error: 'causal' is never called" in done.stderr


@pytest.mark.parametrize("name", ["empty.attn", "empty.bundle"])
def test_a_file_of_no_bytes_is_refused(driver, tmp_path, name):
    (tmp_path / name).touch()
    with pytest.raises(attnc.Error, match="has 0 bytes"):
        attnc.load(tmp_path / name)
    for command in (["check", "--shape", "1,1,8,8,16"], ["compile", "--head-dim", 16, "-o", "o"]):
        assert "has 0 bytes" in driver(*command, name, status=1).stderr


BIASED = "bias: bf16[kv_len]\ndef score(s, b, h, q, kv):\n    return s + bias[kv]\n"


@pytest.mark.parametrize("dtype", ["u2", ">i2", "i1", "i8", "?"])
@pytest.mark.parametrize("flag", ["q", "k", "v", "dout", "against"])
def test_the_command_refuses_integers_for_activations(driver, tmp_path, flag, dtype):
    (tmp_path / "p.attn").write_text(MASK)
    np.save(tmp_path / "x.npy", np.ones((1, 1, 8, 16), "f4"))
    np.save(tmp_path / "bits.npy", np.ones((1, 1, 8, 16), dtype))
    files = dict.fromkeys("qkv", "x.npy") | {flag: "bits.npy"}
    done = driver("check", "p.attn", *(f"--{f}={path}" for f, path in files.items()), status=1)
    assert "bits.npy holds" in done.stderr
    assert "must hold floats" in done.stderr


def test_a_16_bit_parameter_takes_integers_but_not_bits(driver, tmp_path):
    (tmp_path / "p.attn").write_text(BIASED)
    inputs, check = qkv(1, 1, 8, 8, 16), ["check", "p.attn", "--shape", "1,1,8,8,16"]
    np.save(tmp_path / "whole.npy", whole := np.arange(8))
    np.save(tmp_path / "bits.npy", bits := whole.astype("u2"))
    driver(*check, "--bind", "bias=whole.npy")
    assert "must hold floats" in driver(*check, "--bind", "bias=bits.npy", status=1).stderr
    assert attnc.check(program(BIASED), *inputs, bias=whole)
    with pytest.raises(attnc.Error, match="'bias' is uint16"):
        program(BIASED)(*inputs, bias=bits)


@pytest.mark.parametrize("dtype", ["i2", "i8", "?"])
@pytest.mark.parametrize("name", ["q", "k", "v", "dout"])
def test_python_refuses_integers_for_activations(device, name, dtype):
    attend, x = program(MASK), np.ones((1, 1, 8, 16), "f2")
    given = dict.fromkeys(("q", "k", "v", "dout"), x) | {name: x.astype(dtype)}
    *inputs, dout = map(device.put, given.values())
    results = attend(*[device.put(x)] * 3, return_lse=True)
    calls = [
        lambda: attend.backward(*inputs, *results, dout, dtype="fp16"),
        lambda: attend.reference_backward(*inputs, dout, dtype="fp16"),
        lambda: attnc.check(attend, *inputs, dout=dout, dtype="fp16"),
    ]
    for call in calls if name == "dout" else [*calls, lambda: attend(*inputs, dtype="bf16")]:
        with pytest.raises(attnc.Error, match=f"'{name}' is .*give floats"):
            call()
