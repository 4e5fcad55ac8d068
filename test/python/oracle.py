"""What Python itself makes of a program: a check on the parser and on the C++ reference."""

import ast
import math

import numpy as np

OF_MATH = (
    "floor ceil asin acos atan atan2 sqrt exp expm1 log1p log2 tanh erf erfc sin cos inf".split()
)
FUNCTIONS = {
    **{name: getattr(math, name) for name in OF_MATH},
    "f32": lambda x: float(np.float32(x)),
    "f64": float,
    "exp2": lambda x: 2.0**x,
    "log": lambda x: np.float32(math.log(x) if x else -math.inf),
    "sigmoid": lambda x: 1 / (1 + math.exp(-x)),
    "clamp": lambda x, low, high: min(max(x, low), high),
    "where": lambda condition, x, y: x if condition else y,
}


class Tensor:
    """Gives Python's own numbers, and 0 outside."""

    def __init__(self, array):
        self.array = np.asarray(array)

    def __getitem__(self, index):
        index = tuple(map(int, index)) if isinstance(index, tuple) else int(index)
        try:
            item = self.array[index]
        except IndexError:
            return 0
        return Tensor(item) if item.ndim else item.item()


def functions(source, sizes, bindings):
    """The program's globals. `sizes` gives the built-ins."""
    # int(-inf) stands in branches that are not taken; the language saturates.
    names = {**FUNCTIONS, "int": lambda x: int(max(x, -(2**63))), "q_start": 0, "kv_start": 0}
    names.update(sizes)
    for statement in ast.parse(source).body:
        if not isinstance(statement, ast.AnnAssign):
            exec(compile(ast.Module([statement], []), "program", "exec"), names)
        elif isinstance(statement.annotation, ast.Subscript):
            value = names[statement.target.id] = Tensor(bindings[statement.target.id])
            declared = getattr(statement.annotation.slice, "elts", [statement.annotation.slice])
            for size, actual in zip(declared, value.array.shape, strict=True):
                names.setdefault(getattr(size, "id", ""), actual)
        elif statement.target.id in bindings:
            names[statement.target.id] = bindings[statement.target.id]
        else:
            names[statement.target.id] = eval(ast.unparse(statement.value), names)
    return names


def visible(source, q_len, kv_len, b=0, h=0, batch=1, heads=1, **bindings):
    offset = kv_len - q_len if bindings.get("align") == "end" else 0
    sizes = {"batch": batch, "heads": heads, "q_len": q_len + offset, "kv_len": kv_len}
    mask = functions(source, sizes, bindings).get("mask", lambda *_: True)
    return np.array(
        [[bool(mask(b, h, q + offset, kv)) for kv in range(kv_len)] for q in range(q_len)]
    )


def classes(pairs, block):
    """0 for an empty tile, 1 for a full one and 3 for a partial one."""
    starts = [np.arange(0, size, step) for size, step in zip(pairs.shape, block, strict=True)]
    some, every = (
        test.reduceat(test.reduceat(pairs, starts[0], 0), starts[1], 1)
        for test in (np.logical_or, np.logical_and)
    )
    return np.where(every, 1, 3 * some)


def softmax_attention(logits, values, sink=-math.inf):
    """(output, LSE) of one head in fp64."""
    logits = np.concatenate([logits, np.full((len(logits), 1), sink)], 1)
    lse = np.logaddexp.reduce(logits, 1)
    weights = np.exp(logits[:, :-1] - np.where(np.isinf(lse), 0, lse)[:, None])
    return weights @ values.astype(np.float64), lse


def attention(source, q, k, v, **bindings):
    (batch, heads, q_len, dim), (_, kv_heads, kv_len, _) = q.shape, k.shape
    offset = kv_len - q_len if bindings.get("align") == "end" else 0
    sizes = {"batch": batch, "heads": heads, "kv_heads": kv_heads}
    names = functions(source, {**sizes, "q_len": q_len + offset, "kv_len": kv_len}, bindings)
    mask, score = names.get("mask", lambda *_: True), names.get("score", lambda s, *_: s)
    out, lse = np.zeros((*q.shape[:3], v.shape[3])), np.zeros(q.shape[:3])
    for b, h in np.ndindex(batch, heads):
        keys, values = (x[b, h * kv_heads // heads].astype(np.float64) for x in (k, v))
        logits = q[b, h].astype(np.float64) @ keys.T / math.sqrt(dim)
        for i, j in np.ndindex(q_len, kv_len):
            seen = mask(b, h, i + offset, j)
            logits[i, j] = score(float(logits[i, j]), b, h, i + offset, j) if seen else -math.inf
        sink = names["sink"](b, h) if "sink" in names else -math.inf
        out[b, h], lse[b, h] = softmax_attention(logits, values, sink)
    return out, lse


def philox(first, second, key, rounds):
    for _ in range(rounds):
        high, low = divmod(first * 0xD256D193, 2**32)
        first, second, key = high ^ key ^ second, low, (key + 0x9E3779B9) % 2**32
    return first, second


def keeps(probability, seed, offset, b, h, q, kv):
    """Dropout, as docs/training.md defines it."""
    first, second = philox(seed % 2**32, seed >> 32, b, 10)
    key, salt = philox(first ^ offset % 2**32, second ^ offset >> 32, h, 10)
    step, start = philox(q & ~9, (kv & ~9) ^ salt, key, 7)
    number = (start + step * 0xD256D193 ** ((q & 9) + 2 * (kv & 9))) % 2**32
    return number >= int(probability * 2**32)
