"""A program of each weighing, beside its definition in plain PyTorch."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from support import generator, program
from torch.nn import functional

CAUSAL = "def mask(b, h, q, kv):\n    return q >= kv\n"


class Case(NamedTuple):
    source: str
    weights: Callable
    """From the scores, the parameters, the visible pairs and (q, kv), to (weights, shares)."""
    shapes: Callable = lambda heads, rows, columns: {}

    def attend(self, mask=CAUSAL):
        return program(self.source + mask)

    def bindings(self, heads, rows, columns):
        shapes = self.shapes(heads, rows, columns).items()
        return {name: generator(name).standard_normal(shape, np.float32) for name, shape in shapes}


def given(weights, visible):
    return weights.where(visible, 0), None


def softmax(logits, visible, sink=None):
    logits = logits.where(visible, -math.inf)
    extra = torch.full_like(logits[..., :1], -1e300) if sink is None else sink.expand_as(logits)
    shares = torch.cat([logits, extra[..., :1]], -1).softmax(-1)
    return shares[..., :-1], shares


def gated(logits, gate, visible, sink=None):
    weights, shares = softmax(logits, visible, sink)
    return weights * gate, shares


def divided(weights, visible, gate=1, extra=0):
    sizes = weights.abs().where(visible, 0)
    total = sizes.sum(-1, keepdim=True) + extra
    total = total.where(total > 0, 1)
    shares = torch.cat([sizes, torch.zeros_like(total) + extra], -1) / total
    return (weights * gate).where(visible, 0) / total, shares


CASES = {
    "softmax": Case("", lambda s, p, visible, q, kv: softmax(s, visible)),
    "alibi": Case(
        "slopes: f32[heads]\ndef score(s, b, h, q, kv):\n"
        "    return 8 * tanh((s + slopes[h] * (kv - q) / 32) / 8)\n",
        lambda s, p, visible, q, kv: softmax(
            8 * torch.tanh((s + p["slopes"][:, None, None] * (kv - q) / 32) / 8), visible
        ),
        lambda heads, rows, columns: {"slopes": (heads,)},
    ),
    "sigmoid": Case(
        "bias: f32\ndef weight(s, b, h, q, kv):\n    return sigmoid(s + bias - 3)\n",
        lambda s, p, visible, q, kv: given(torch.sigmoid(s + p["bias"] - 3), visible),
        lambda heads, rows, columns: {"bias": ()},
    ),
    "relu squared": Case(
        "def weight(s, b, h, q, kv):\n    return relu(s) ** 2 / kv_len\n",
        lambda s, p, visible, q, kv: given(s.relu() ** 2 / s.shape[-1], visible),
    ),
    "linear": Case(
        "def weight(s, b, h, q, kv):\n    return s / 16\n",
        lambda s, p, visible, q, kv: given(s / 16, visible),
    ),
    "hstu": Case(
        "table: f32[heads, 33]\nfade: f32[kv_len]\ndef weight(s, b, h, q, kv):\n"
        "    return silu(s + table[h, min(abs(q - kv), 32)]) / 64\n"
        "def gate(s, b, h, q, kv):\n    return fade[kv]\n",
        lambda s, p, visible, q, kv: given(
            functional.silu(s + p["table"][:, (q - kv).abs().clamp(max=32)]) / 64 * p["fade"],
            visible,
        ),
        lambda heads, rows, columns: {"table": (heads, 33), "fade": (columns,)},
    ),
    "normalised silu": Case(
        "normalize = True\ngain: f32[heads]\n"
        "def weight(s, b, h, q, kv):\n    return silu(s * gain[h])\n",
        lambda s, p, visible, q, kv: divided(
            functional.silu(s * p["gain"][:, None, None]), visible
        ),
        lambda heads, rows, columns: {"gain": (heads,)},
    ),
    "softpick": Case(
        "normalize = True\ndef weight(s, b, h, q, kv):\n    return expm1(s)\n"
        "def gate(s, b, h, q, kv):\n    return s > 0\ndef sink(b, h):\n    return log(0.5)\n",
        lambda s, p, visible, q, kv: divided(s.expm1(), visible, s > 0, 0.5),
    ),
    "gate": Case(
        "gates: f32[heads, q_len, kv_len]\nsinks: f32[heads]\n"
        "def score(s, b, h, q, kv):\n    return 2 * s\n"
        "def gate(s, b, h, q, kv):\n    return sigmoid(gates[h, q, kv] + s)\n"
        "def sink(b, h):\n    return sinks[h]\n",
        lambda s, p, visible, q, kv: gated(
            2 * s, torch.sigmoid(p["gates"] + s), visible, p["sinks"][:, None, None]
        ),
        lambda heads, rows, columns: {"gates": (heads, rows, columns), "sinks": (heads,)},
    ),
    "mask on weights": Case(
        "def gate(s, b, h, q, kv):\n    return (q + kv) % 3 != 0\n",
        lambda s, p, visible, q, kv: gated(s, (q + kv) % 3 != 0, visible),
    ),
    "query sinks": Case(
        "sinks: f32[heads, q_len]\ndef sink(b, h, q):\n    return 2 * sinks[h, q]\n",
        lambda s, p, visible, q, kv: softmax(s, visible, 2 * p["sinks"][..., None]),
        lambda heads, rows, columns: {"sinks": (heads, rows)},
    ),
}
NEW = [name for name in CASES if name not in ("softmax", "alibi")]


def doubles(arrays):
    return {name: torch.tensor(x, dtype=torch.float64) for name, x in arrays.items()}


def dense(case, q, k, parameters):
    """(weights, shares) under the causal mask."""
    k = k.repeat_interleave(q.shape[1] // k.shape[1], 1)
    rows, columns = torch.arange(q.shape[2])[:, None], torch.arange(k.shape[2])
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    return case.weights(scores, parameters, rows >= columns, rows, columns)


def dense_output(case, q, k, v, parameters):
    return dense(case, q, k, parameters)[0] @ v.repeat_interleave(q.shape[1] // k.shape[1], 1)
