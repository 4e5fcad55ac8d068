"""What the tests of attnc.flex share."""

import math

import torch

from attnc import _kernel


def place_of(device):
    return "cuda" if device.name == "cuda" else "cpu"


def normal(*shape, place="cpu", seed=0, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed + sum(shape))
    return torch.randn(shape, generator=generator, device="cpu").to(place, dtype)


def qkv(place, batch=2, heads=2, q_len=40, kv_len=40, dim=16, kv_heads=None, dtype=torch.float32):
    keys = batch, kv_heads or heads, kv_len, dim
    shapes = (batch, heads, q_len, dim), keys, keys
    return [normal(*shape, place=place, seed=n, dtype=dtype) for n, shape in enumerate(shapes)]


class Gathering(torch.overrides.TorchFunctionMode):
    """Indexing by a 0-d tensor reads its value, which vmap cannot do."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is not torch.Tensor.__getitem__:
            return func(*args, **(kwargs or {}))
        table, key = args
        items = key if isinstance(key, tuple) else (key,)
        if not all(isinstance(item, int | torch.Tensor) for item in items):
            return table[key]
        return torch.ops.aten.index(table, [torch.as_tensor(i, device=table.device) for i in items])


def over_pairs(function, shape, place, *scores):
    """As PyTorch evaluates it: on 0-d tensors, under vmap."""
    for axis in (3, 2, 1, 0):
        dims = (0,) * len(scores) + tuple(0 if n == axis else None for n in range(4))
        function = torch.vmap(function, in_dims=dims)
    with Gathering():
        return function(*scores, *(torch.arange(size, device=place) for size in shape))


def unfused(q, k, v, score_mod=None, mask_mod=None, scale=None, visible=None):
    """(output, LSE) in fp64, with gradients, which PyTorch's FlexAttention lacks on a CPU."""
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q.double() @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if score_mod:
        scores = over_pairs(score_mod, scores.shape, q.device, scores).double()
    if mask_mod:
        visible = over_pairs(mask_mod, scores.shape, q.device)
    if visible is not None:
        scores = scores.masked_fill(~visible, -math.inf)
    is_empty = scores.isneginf().all(-1, keepdim=True)
    weights = scores.masked_fill(is_empty, 0).softmax(-1).masked_fill(is_empty, 0)
    return weights @ v, scores.logsumexp(-1)


def assert_close(value, truth):
    """The accuracy rule for fp32."""
    slack = 2e-5 * max(1, truth.detach().nan_to_num(0, 0, 0).abs().max().item())
    torch.testing.assert_close(value.double(), truth.double(), atol=slack, rtol=0)


def assert_same_gradients(value, truth, inputs):
    dout = normal(*value.shape, place=value.device, seed=7)
    assert_close(value, truth)
    ours = torch.autograd.grad(value, inputs, dout)
    for pair in zip(ours, torch.autograd.grad(truth, inputs, dout.double()), strict=True):
        assert_close(*pair)


def record_compilations(monkeypatch):
    """A list that gains an entry whenever source is compiled, or fetched from the kernel cache."""
    compiled, original = [], _kernel.Kernel.from_source

    def from_source(*arguments):
        compiled.append(arguments)
        return original(*arguments)

    monkeypatch.setattr(_kernel.Kernel, "from_source", from_source)
    return compiled
