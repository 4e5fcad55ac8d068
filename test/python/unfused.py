"""Attention in PyTorch's own operations, which shares nothing with the layers that it checks."""

import itertools
import math
import zlib

import torch
from support import assert_within_rule


def where(device):
    return "cuda" if device.name == "cuda" else "cpu"


def normal(device, *shapes, dtype=torch.float16):
    random = torch.Generator().manual_seed(zlib.crc32(repr(shapes).encode()))
    return [torch.randn(shape, generator=random).to(where(device), dtype) for shape in shapes]


class _Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, dtype):
        ctx.dtype = dtype
        return x.to(dtype).double()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.to(ctx.dtype).double(), None


def attention(q, k, v, dtype, scale=None, score=lambda s: s, factors=1.0):
    """(output, logits) of [..., heads, length, dim] in fp64, with steps rounded to `dtype`."""
    k, v = (
        x.repeat_interleave(q.shape[-3] // x.shape[-3], -3)
        if min(x.ndim, q.ndim) > 2 and x.shape[-3] < q.shape[-3]
        else x
        for x in (k, v)
    )
    scale = 1 / math.sqrt(q.shape[-1]) if scale is None else scale
    logits = score(_Rounded.apply(q @ k.mT * scale, dtype))
    sees = (logits > -math.inf).any(-1, keepdim=True)
    weights = _Rounded.apply(logits.where(sees, 0).softmax(-1) * sees * factors, dtype)
    return _Rounded.apply(weights @ v, dtype), logits


def _with_gradients(function, inputs, dout):
    leaves = [x.detach().requires_grad_(dout is not None) for x in inputs]
    out = function(*leaves)
    gradients = () if dout is None else torch.autograd.grad(out, leaves, dout.to(out.dtype))
    return [out.detach(), *gradients]


def check(device, ours, unfused, inputs, backward=True):
    """Holds `ours(*inputs)` and its gradients to the accuracy rule. Gives them, and the truth.

    `unfused(dtype, *inputs)` takes fp64 tensors.
    """
    dtype, exact = inputs[0].dtype, [x.double() for x in inputs]
    dout = None
    if backward:
        (dout,) = normal(device, unfused(torch.float64, *exact).shape, dtype=dtype)
    device.poison()
    results = _with_gradients(ours, inputs, dout)
    truths = plains = _with_gradients(lambda *xs: unfused(torch.float64, *xs), exact, dout)
    if dtype != torch.float32:
        plains = _with_gradients(lambda *xs: unfused(dtype, *xs), exact, dout)
    for index, (result, truth, plain) in enumerate(zip(results, truths, plains, strict=True)):
        assert result.dtype == (inputs[index - 1].dtype if index else dtype)
        plain = truth if dtype == torch.float32 else plain.to(result.dtype)
        arrays = (x.double().cpu().numpy() for x in (result, truth, plain))
        assert_within_rule(f"gradient {index}" if index else "output", *arrays, 3 if index else 2)
    return results, truths


def like_flash(dtype, q, k, v, factors=1.0, with_logits=False, softmax_scale=None, **arguments):
    """On [batch, length, heads, dim]."""
    q_len, kv_len = q.shape[1], k.shape[1]
    rows, columns = (torch.arange(n, device=q.device) for n in (q_len, kv_len))
    ahead = columns - (rows[:, None] + kv_len - q_len)
    left, right = arguments.get("window_size", (-1, -1))
    right = 0 if arguments.get("causal") else right
    hidden = ((ahead < -left) & (left >= 0)) | ((ahead > right) & (right >= 0))

    def score(s):
        if cap := arguments.get("softcap"):
            s = cap * torch.tanh(s / cap)
        if (slopes := arguments.get("alibi_slopes")) is not None:
            s = s - slopes.double()[..., None, None] * ahead.abs()
        return s.masked_fill(hidden, -math.inf)

    heads_first = (x.transpose(1, 2) for x in (q, k, v))
    out, logits = attention(*heads_first, dtype, softmax_scale, score, factors)
    return logits if with_logits else out.transpose(1, 2)


def of_sequence(arguments, b):
    slopes = arguments.get("alibi_slopes")
    return (
        arguments if slopes is None or slopes.ndim == 1 else arguments | {"alibi_slopes": slopes[b]}
    )


def like_varlen(dtype, q, k, v, q_lens, kv_lens, **arguments):
    pieces = zip(q.split(q_lens), k.split(kv_lens), v.split(kv_lens), strict=True)
    return torch.cat(
        [
            like_flash(dtype, *(x[None] for x in piece), **of_sequence(arguments, b))[0]
            for b, piece in enumerate(pieces)
        ]
    )


def integers(device, values):
    return torch.tensor(values, dtype=torch.int32, device=where(device))


def starts(device, lengths):
    return integers(device, [0, *itertools.accumulate(lengths)])


def slopes(device, *shape):
    return normal(device, shape, dtype=torch.float32)[0].abs() / 8
