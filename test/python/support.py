"""Devices, inputs and the accuracy rule."""

import ctypes
import dataclasses
import functools
import math
import os
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest

import attnc
from attnc import _capi, _native, _numpy

ROOT = Path(__file__).resolve().parents[2]
EXAMPLES = sorted(path.stem for path in (ROOT / "examples").glob("*.attn"))


@functools.cache
def has_gpu():
    try:
        import torch  # noqa: PLC0415
    except ImportError:
        return False
    return torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)


def run_ranks(script, ranks, *arguments, **variables):
    """Starts the script once for each rank, with the rank and their number as last arguments."""
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        **variables,
    }
    command = [sys.executable, script, *arguments]
    processes = [
        subprocess.Popen([*command, str(rank), str(ranks)], env=environment)
        for rank in range(ranks)
    ]
    try:
        assert [process.wait(600) for process in processes] == [0] * ranks
    finally:
        for process in processes:
            process.kill()


def slow(*values, **keywords):
    """A case that is left to `make test-slow`."""
    return pytest.param(*values, marks=pytest.mark.slow, **keywords)


def example_path(name):
    return ROOT / "examples" / f"{name}.attn"


@functools.cache
def example(name):
    return attnc.load(example_path(name))


program = functools.cache(attnc.compile)


def generator(*key):
    return np.random.default_rng(zlib.crc32(repr(key).encode()))


def rounded(array, dtype):
    """As float16, as the float32 of a bf16, or as the float64 of an fp32."""
    if dtype == "fp16":
        return array.astype(np.float16)
    if dtype == "fp32":
        return array.astype(np.float32).astype(np.float64)
    bits = array.astype(np.float32).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)


def qkv(batch, heads, q_len, kv_len, dim, *, kv_heads=None, v_dim=None, dtype="fp16"):
    random = generator(batch, heads, q_len, kv_len, dim)
    keys = (batch, kv_heads or heads, kv_len)
    shapes = (batch, heads, q_len, dim), (*keys, dim), (*keys, v_dim or dim)
    return [rounded(random.standard_normal(shape, np.float32), dtype) for shape in shapes]


def starts(lengths):
    return np.cumsum([0, *lengths], dtype=np.int32)


def packed(q_lengths, kv_lengths, heads=4, kv_heads=2, dim=64, dtype="fp16"):
    inputs = qkv(1, heads, sum(q_lengths), sum(kv_lengths), dim, kv_heads=kv_heads, dtype=dtype)
    tables = {"cu_seqlens_q": starts(q_lengths), "cu_seqlens_kv": starts(kv_lengths)}
    return [np.ascontiguousarray(x[0].swapaxes(0, 1)) for x in inputs], tables


def paged(k, v, lengths, page_size, seed=0):
    """([K, V] in shuffled pages among NaN, their options), from [batch, heads, length, dim]."""
    random, counts = generator(seed), [-(-length // page_size) for length in lengths]
    order = random.permutation(sum(counts) + 3)
    table = random.integers(-(2**31), 2**31, (len(lengths), max(counts, default=0) + 2), np.int32)
    caches = [
        np.full((len(order), page_size, x.shape[1], x.shape[3]), np.nan, x.dtype) for x in (k, v)
    ]
    for b, (first, length) in enumerate(zip(starts(counts), lengths, strict=False)):
        table[b, : counts[b]] = order[first : first + counts[b]]
        page, row = np.divmod(np.arange(length), page_size)
        for cache, x in zip(caches, (k, v), strict=True):
            cache[table[b, page], row] = x[b, :, :length].swapaxes(0, 1)
    return caches, {"page_table": table, "kv_lens": np.array(lengths, np.int32)}


def ragged(q_lengths, kv_lengths, page_size=16, heads=4, kv_heads=2, dim=64, **more):
    """(packed Q with paged K and V, their options)"""
    sizes = len(q_lengths), heads, max(q_lengths), max(kv_lengths), dim
    q, k, v = qkv(*sizes, kv_heads=kv_heads, **more)
    rows = np.concatenate([x[:, :n].swapaxes(0, 1) for x, n in zip(q, q_lengths, strict=True)])
    caches, options = paged(k, v, kv_lengths, page_size)
    return [rows, *caches], {**options, "cu_seqlens_q": starts(q_lengths), "align": "end"}


def example_bindings(name, batch, heads, q_len, kv_len):
    """Values that give each example some structure at a few hundred tokens."""
    random, length = generator(name), max(q_len, kv_len)

    def runs(*shape):
        return np.cumsum(random.random((*shape, length)) < 6 / length, -1).astype(np.int32)

    def normal(*shape):
        return random.standard_normal(shape, np.float32)

    def tree(drafts=20):
        is_ancestor = np.eye(drafts, dtype=bool)
        for node in range(1, drafts):
            is_ancestor[node] |= is_ancestor[random.integers(node)]
        return is_ancestor

    blocks = (heads, -(-length // 128), -(-length // 128))
    makers = {
        "block_table": lambda: {"blocks": random.random(blocks) < 0.5},
        "dense_bias": lambda: {"bias": rounded(normal(batch, heads, q_len, kv_len), "bf16")},
        "dilated_window": lambda: {"reach": 40, "dilation": 3},
        "documents": lambda: {"document": runs(batch)},
        "gemma3": lambda: {"window": 100, "image": np.where((r := runs(batch)) % 2, r, -1)},
        "global_window": lambda: {"reach": 50, "is_global": random.random((batch, length)) < 0.003},
        "llama4_chunks": lambda: {"chunk": 200, "padding": random.integers(0, 150, batch)},
        "prefix_lm": lambda: {"prefix": 140},
        "shared_prefix": lambda: {"branch": runs()},
        "sinks": lambda: {"sinks": 3 * normal(heads)},
        "sliding_window": lambda: {"window": 150},
        "t5_buckets": lambda: {"bias": normal(32, heads)},
        "tree": lambda: {"is_ancestor": tree(), "align": "end"},
    }
    return makers.get(name, dict)()


def errors(value, truth):
    with np.errstate(invalid="ignore"):
        return np.where(value == truth, 0, np.nan_to_num(np.abs(value - truth), nan=math.inf))


def assert_within_rule(name, value, truth, plain, factor):
    """The rule of docs/results.md. In fp32, `plain` is the truth."""
    assert value.shape == truth.shape
    if truth.size == 0:
        return
    assert not np.isnan(truth).any()
    slack = 2e-5 * np.abs(truth[np.isfinite(truth)]).max(initial=1)
    ours, theirs = errors(value.astype(np.float64), truth), errors(plain, truth)
    assert np.isfinite(theirs).all()
    assert ours.max() <= factor * theirs.max() + slack, f"largest error of {name}"
    assert name == "LSE" or ours.mean() <= 1.5 * theirs.mean() + slack, f"mean error of {name}"


def assert_accurate(results, truths, plains):
    for case in zip(("output", "LSE")[: len(results)], results, truths, plains, strict=True):
        assert_within_rule(*case, factor=2)


def by_name(gradients):
    return {"dq": gradients.q, "dk": gradients.k, "dv": gradients.v, **gradients.learned}


def assert_accurate_gradients(gradients, truths, plains):
    """Each is a dict by name."""
    assert gradients.keys() == truths.keys()
    for name, value in gradients.items():
        assert_within_rule(name, value, truths[name], plains[name], factor=3)


def dtype_of(q):
    """Inputs in float32 stand for bf16, and those in float64 for fp32."""
    return {2: "fp16", 4: "bf16", 8: "fp32"}[q.itemsize]


def gradient_for(q, v):
    shape = (*q.shape[:-1], v.shape[-1])
    return rounded(generator(shape).standard_normal(shape, np.float32), dtype_of(q))


def truth_and_plain(q, compute):
    """fp32 gets no allowance for rounding."""
    truth = compute(False)
    return truth, truth if dtype_of(q) == "fp32" else compute(True)


def reference_gradients(attend, q, k, v, dout=None, **keywords):
    """(truth, plain)"""
    dout = gradient_for(q, v) if dout is None else dout
    keywords |= {"dtype": dtype_of(q)}
    keywords.pop("plan", None)
    return truth_and_plain(
        q, lambda plain: by_name(attend.reference_backward(q, k, v, dout, plain=plain, **keywords))
    )


def with_lse(attend, *qkv, **keywords):
    if attend._is_unnormalized:
        return attend(*qkv, **keywords), None
    return attend(*qkv, return_lse=True, **keywords)


def tangents_for(*arrays):
    return [
        rounded(generator(n, x.shape).standard_normal(x.shape, np.float32), dtype_of(x))
        for n, x in enumerate(arrays)
    ]


class Simulator:
    name = "sim"

    def put(self, value):
        return value

    def get(self, value):
        return value

    def put_inputs(self, q, k, v):
        """V stays a view of K's first columns."""
        keys = self.put(k)
        is_view = v.size and (v.ctypes.data, v.strides) == (k.ctypes.data, k.strides)
        return self.put(q), keys, keys[..., : v.shape[-1]] if is_view else self.put(v)

    def place(self, keywords):
        placed = {name: self.put(value) for name, value in keywords.items()}
        # A GPU would keep 16 bits in such small calls.
        if keywords.get("quantize"):
            placed.setdefault("always_quantize", True)
        if lists := keywords.get("block_lists"):
            placed["block_lists"] = attnc.BlockLists(*map(self.put, dataclasses.astuple(lists)))
        return placed

    def poison(self):
        """The simulator's memory starts as NaN anyway."""

    def run(self, attend, q, k, v, **keywords):
        """(output, LSE), or the output alone for weights that are not normalised."""
        self.poison()
        keywords["dtype"] = dtype_of(q)
        results = with_lse(attend, *self.put_inputs(q, k, v), **self.place(keywords))
        return [self.get(result) for result in results if result is not None]

    def gradients(self, attend, q, k, v, dout=None, dlse=None, grad=(), **keywords):
        """By name. The default dO is random."""
        inputs = self.put_inputs(q, k, v)
        dout = self.put(gradient_for(q, v) if dout is None else dout)
        keywords = self.place({**keywords, "dtype": dtype_of(q)})
        results = with_lse(attend, *inputs, **keywords)
        self.poison()
        gradients = attend.backward(*inputs, *results, dout, self.put(dlse), grad, **keywords)
        return {name: self.get(value) for name, value in by_name(gradients).items()}

    def check_forward(self, attend, q, k, v, **keywords):
        """Runs a call, holds it to the accuracy rule, and gives its results."""
        results = self.run(attend, q, k, v, **keywords)
        keywords.pop("plan", None)
        references = truth_and_plain(
            q, lambda plain: attend.reference(q, k, v, plain=plain, dtype=dtype_of(q), **keywords)
        )
        assert_accurate(results, *(x[: len(results)] for x in references))
        return results

    def tangents(self, attend, q, k, v, moved=None, tangents=(), **keywords):
        """By name. The default tangents of Q, K and V are random."""
        self.poison()
        inputs = map(self.put, (q, k, v, *(moved or tangents_for(q, k, v))))
        keywords = self.place({**keywords, "dtype": dtype_of(q)})
        found = attend.jvp(*inputs, tangents=self.place(dict(tangents)), **keywords)
        return {name: self.get(x) for name, x in found._asdict().items()}

    def check_tangents(self, attend, q, k, v, moved=None, **keywords):
        found = self.tangents(attend, q, k, v, moved, **keywords)
        inputs = q, k, v, *(moved or tangents_for(q, k, v))
        keywords["dtype"] = dtype_of(q)
        truth, plain = truth_and_plain(
            q, lambda plain: attend.reference_jvp(*inputs, plain=plain, **keywords)._asdict()
        )
        for name, factor in {"out": 2, "lse": 2, "dout": 3, "dlse": 3}.items():
            title = "LSE" if name.endswith("lse") else name
            assert_within_rule(title, found[name], truth[name], plain[name], factor)
        return found

    def stats(self, attend, q, k, v, request, **keywords):
        """Those that were asked for, by name. Without V, from `Attention.statistics`."""
        self.poison()
        q, k, keywords = self.put(q), self.put(k), self.place({**keywords, "dtype": dtype_of(q)})
        if v is None:
            found = attend.statistics(q, k, request, **keywords)
        else:
            found = attend(q, k, self.put(v), return_stats=request, **keywords)[-1]
        return {name: self.get(x) for name, x in found._asdict().items() if x is not None}

    def check_stats(self, attend, q, k, v, request, **keywords):
        """They are in fp32 throughout, so they get no allowance for 16 bits."""
        found = self.stats(attend, q, k, v, request, **keywords)
        truth = attend.reference_statistics(q, k, request, dtype=dtype_of(q), **keywords)
        assert list(found) == [name for name in truth._fields if getattr(request, name)]
        for name, value in found.items():
            assert_within_rule(name, value, getattr(truth, name), getattr(truth, name), 0)
        return found

    def check_gradients(self, attend, *qkv, **keywords):
        gradients = self.gradients(attend, *qkv, **keywords)
        assert_accurate_gradients(gradients, *reference_gradients(attend, *qkv, **keywords))
        return gradients

    def check(self, attend, *qkv, grad=(), **keywords):
        """Both passes. Learning anything takes other kernels, so then both kinds are checked."""
        results = self.check_forward(attend, *qkv, **keywords)
        for learned in {(), tuple(grad)}:
            self.check_gradients(attend, *qkv, grad=learned, **keywords)
        return results

    def classes(self, attend, q_len, kv_len, *, batch=1, heads=1, of=(0, 0), **keywords):
        """(the tile size, and one head's classes as a matrix)"""
        q, k = (np.zeros((batch, heads, n, 64), np.float16) for n in (q_len, kv_len))
        tiles = attend.tiles(self.put(q), self.put(k), of=of, **self.place(keywords))
        classes = np.frombuffer(tiles.classes, np.uint8).reshape(-(-q_len // tiles.block_m), -1)
        return (tiles.block_m, tiles.block_n), classes


class Gpu(Simulator):
    name = "cuda"

    def __init__(self):
        import torch  # noqa: PLC0415

        self.torch = torch

    def put(self, value):
        """Copies all that an array is a view of, so that its strides and surroundings stay."""
        if not isinstance(value, np.ndarray):
            return value
        if value.size == 0 or min(value.strides, default=0) < 0:
            return self.torch.from_numpy(value.copy()).cuda()
        owner = value
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        storage = self.torch.from_numpy(owner.ravel("K").view(value.dtype).copy()).cuda()
        offset = (value.ctypes.data - owner.ctypes.data) // value.itemsize
        strides = [stride // value.itemsize for stride in value.strides]
        return storage.as_strided(value.shape, strides, offset)

    def get(self, value):
        return value.float().cpu().numpy()

    def poison(self):
        # The results and the workspace reuse these blocks, so they start as NaN.
        sizes = (2**18,) * 16 + (2**23,) * 2
        blocks = [self.torch.full((size,), math.nan, device="cuda") for size in sizes]
        del blocks


def workspaces(attend, q, k, v, grad=(), **keywords):
    """The bytes for each pass."""
    keywords["dtype"] = dtype_of(q)
    call = _native.prepare(attend._program, _numpy.NUMPY, q, k, v, keywords, tuple(grad))
    sizes = ctypes.c_size_t(), ctypes.c_size_t()
    for name, size in zip(("workspace_size", "backward_workspace_size"), sizes, strict=True):
        _capi.call(name, call.kernel.module(None), call, ctypes.byref(size))
    return [size.value for size in sizes]
