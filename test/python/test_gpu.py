"""What only a GPU can show: sizes past 32 bits, streams, graphs, and NVIDIA's own checks."""

import fcntl
import json
import shutil

import numpy as np
import pytest
from support import EXAMPLES, example, example_bindings, example_path, program, qkv, ragged

import attnc


def normal(torch, *shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


@pytest.fixture
def _all_memory(gpu, tmp_path_factory):
    """Tests that need tens of gigabytes take turns, whichever process they run in."""
    with (tmp_path_factory.getbasetemp().parent / "memory.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
        gpu.torch.cuda.empty_cache()


@pytest.mark.parametrize("name", ["full", "documents"])
def test_a_batch_of_65536(gpu, name):
    torch = gpu.torch
    inputs = [normal(torch, 65_536, 2, 4, 64) for _ in range(3)]
    tensors = {"document": torch.randint(2, (65_536, 4)).int().cuda()} if name != "full" else {}
    last = example(name)(*(x[-9:] for x in inputs), **{n: t[-9:] for n, t in tensors.items()})
    assert torch.equal(example(name)(*inputs, **tensors)[-9:], last)


def test_tensors_past_2_to_the_31_elements(gpu):
    torch, attend = gpu.torch, example("sliding_window")
    x = normal(torch, 1, 2**20 + 64, 17, 128).transpose(1, 2)
    end, keys = x[:, -1:, -192:], x[:, -1:, -448:]
    assert torch.equal(
        attend(x, x, x, window=99)[:, -1:, -192:], attend(end, keys, keys, window=99, align="end")
    )


def test_a_bias_past_2_to_the_31_elements(gpu):
    torch, attend = gpu.torch, example("dense_bias")
    x, bias = normal(torch, 1, 9, 16_384, 64), normal(torch, 1, 9, 16_384, 16_384)
    last = x[:, -1:]
    assert torch.equal(
        attend(x, x, x, bias=bias)[:, -1:], attend(last, last, last, bias=bias[:, -1:])
    )


def gradients_of(attend, qkv, dout, **keywords):
    return attend.backward(*qkv, *attend(*qkv, return_lse=True, **keywords), dout, **keywords)


@pytest.mark.parametrize("tiny_len", [0, 16])
def test_gradients_of_a_batch_of_65536(gpu, tiny_len):
    *inputs, dout = (normal(gpu.torch, 65_536, 2, 4, 64) for _ in range(4))
    last = gradients_of(example("causal"), [x[-9:] for x in inputs], dout[-9:], tiny_len=tiny_len)
    gradients = gradients_of(example("causal"), inputs, dout, tiny_len=tiny_len)
    for whole, part in zip(gradients[:3], last, strict=False):
        assert gpu.torch.equal(whole[-9:], part)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.usefixtures("_all_memory")
def test_gradients_past_2_to_the_31_elements(gpu, deterministic):
    x = normal(gpu.torch, 1, 2**20 + 128, 17, 128).transpose(1, 2)
    end, keywords = x[:, -1:, -512:], {"window": 99, "deterministic": deterministic, "splits": 1}
    parts = gradients_of(example("sliding_window"), [end] * 3, end, **keywords)
    for whole, part in zip(
        gradients_of(example("sliding_window"), [x] * 3, x, **keywords)[:3], parts, strict=False
    ):
        assert gpu.torch.equal(whole[:, -1:, -256:], part[:, :, -256:])


@pytest.mark.usefixtures("_all_memory")
def test_the_gradient_of_a_bias_past_2_to_the_31_elements(gpu):
    torch, attend = gpu.torch, example("dense_bias")
    x, bias = normal(torch, 1, 9, 16_384, 64), normal(torch, 1, 9, 16_384, 16_384)

    def gradient(x, bias):
        results = attend(x, x, x, bias=bias, scale=0.01, return_lse=True)
        return attend.backward(x, x, x, *results, x, grad="bias", bias=bias, scale=0.01).learned[
            "bias"
        ]

    torch.testing.assert_close(
        gradient(x, bias)[:, -1:, -512:],
        gradient(x[:, -1:], bias[:, -1:])[:, :, -512:],
        atol=1e-8,
        rtol=1e-5,
    )


@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("name", ["causal", "t5_buckets", "sinks"])
def test_deterministic_gradients_repeat_over_many_waves(gpu, name, dim):
    torch, attend = gpu.torch, example(name)
    *inputs, dout = (normal(torch, 5, heads, 1500, dim) for heads in (16, 4, 4, 16))
    keywords = gpu.place(example_bindings(name, 5, 16, 1500, 1500))
    results = attend(*inputs, return_lse=True, **keywords)

    def run():
        *of_qkv, learned = attend.backward(
            *inputs, *results, dout, grad=keywords, deterministic=True, **keywords
        )
        return [*of_qkv, *learned.values()]

    first = run()
    for _ in range(20):
        assert all(map(torch.equal, run(), first))


@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("name", ["full", "causal"])
def test_gradients_over_many_waves(gpu, name, dim):
    torch = gpu.torch
    *inputs, dout = (normal(torch, 4, 16, 1100, dim) for _ in range(4))
    exact = [x.double().requires_grad_() for x in inputs]
    out = torch.nn.functional.scaled_dot_product_attention(*exact, is_causal=name == "causal")
    truths = torch.autograd.grad(out, exact, dout.double())
    for _ in range(10):
        for ours, truth in zip(gradients_of(example(name), inputs, dout), truths, strict=False):
            torch.testing.assert_close(ours.double(), truth, atol=3e-2, rtol=3e-2)
            assert (ours - truth).abs().mean() < 3e-4


def test_a_graph_replays_both_passes_with_new_dropout(gpu):
    torch, attend = gpu.torch, example("causal")
    x, state = normal(torch, 2, 4, 500, 64), torch.tensor([1, 0]).cuda()

    def run():
        return gradients_of(
            attend, [x] * 3, x, dropout=0.3, dropout_state=state, deterministic=True
        ).q

    before = run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        dq = run()
    state[1] = 1
    graph.replay()
    assert torch.equal(dq, run())
    assert not torch.equal(dq, before)


@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("name", ["full", "causal"])
def test_many_waves_of_work_repeat_exactly(gpu, name, dim):
    torch = gpu.torch
    inputs = [normal(torch, 6, 16, 1500, dim) for _ in range(3)]
    first = example(name)(*inputs)
    exact = torch.nn.functional.scaled_dot_product_attention(
        *(x.double() for x in inputs), is_causal=name == "causal"
    )
    assert (first - exact).abs().max() < 2**-5
    assert (first - exact).abs().mean() < 3e-4
    for _ in range(30):
        assert torch.equal(example(name)(*inputs), first)


def test_a_side_stream_needs_no_synchronising(gpu):
    torch, attend = gpu.torch, example("causal")
    x = normal(torch, 2, 4, 900, 64)
    expected, late = attend(x, x, x), torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        attend(late, late, late)  # fills the allocator's cache for this stream
        torch.cuda._sleep(500_000_000)
        late.copy_(x)
        out = attend(late, late, late)
        assert not side.query()
    side.synchronize()
    assert torch.equal(out, expected)


def test_a_graph_replays_with_new_lengths_and_scalars(gpu):
    torch, attend = gpu.torch, example("sliding_window")
    x = normal(torch, 900, 4, 64)
    starts, window = (torch.tensor(t, dtype=torch.int32).cuda() for t in ([0, 400, 900], 50))

    def run():
        return attend(x, x, x, cu_seqlens_q=starts, cu_seqlens_kv=starts, window=window)

    before = run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = run()
    starts[1] = 7
    window.fill_(600)
    graph.replay()
    assert torch.equal(out, run())
    assert not torch.equal(out, before)


def in_pages(torch, x, order):
    """Pages of 16 from [batch, heads, length, dim]; page i goes to order[i]."""
    pages = x.transpose(1, 2).reshape(-1, 16, x.shape[1], x.shape[3])
    return torch.empty_like(pages).index_copy_(0, order, pages)


@pytest.mark.parametrize("arch", [90, 86])
@pytest.mark.parametrize(
    ("batch", "q_len", "kv_len"), [(1, 1, 65_536), (70, 4, 2048), (4, 1500, 2048)]
)
def test_pages_over_many_waves_equal_contiguous_keys(gpu, arch, batch, q_len, kv_len):
    torch, attend = gpu.torch, example("causal")
    q, (k, v) = normal(torch, batch, 16, q_len, 128), normal(torch, 2, batch, 4, kv_len, 128)
    keywords = {"align": "end", "arch": arch, "decode": True, "block_n": 64}
    expected = attend(q, k, v, **keywords)
    torch.testing.assert_close(expected, attend(q, k, v, align="end"), atol=4e-3, rtol=2**-7)
    order = torch.randperm(batch * kv_len // 16, device="cuda")
    keywords |= {"page_table": order.view(batch, -1), "kv_lens": np.full(batch, kv_len)}
    caches = [in_pages(torch, x, order) for x in (k, v)]
    for _ in range(20):
        assert torch.equal(attend(q, *caches, **keywords), expected)


def test_a_cache_past_2_to_the_31_elements(gpu):
    torch, pages = gpu.torch, 2**17 + 100
    q, cache = normal(torch, 1, 8, 1, 128), normal(torch, pages, 16, 8, 128)
    table, end = torch.arange(50).cuda()[None], cache[-50:].clone()
    assert torch.equal(
        example("full")(q, cache, cache, page_table=table + pages - 50, kv_lens=[800]),
        example("full")(q, end, end, page_table=table, kv_lens=[800]),
    )


def test_a_graph_replays_a_mixed_batch_with_new_pages_and_tensors(gpu):
    inputs, options = ragged([1, 200, 5], [700, 300, 90])
    inputs, options = (
        [gpu.put(x) for x in inputs],
        gpu.place({**options, "sinks": np.ones(4, np.float32)}),
    )
    before = example("sinks")(*inputs, **options)
    with gpu.torch.cuda.graph(graph := gpu.torch.cuda.CUDAGraph()):
        out = example("sinks")(*inputs, **options)
    options["cu_seqlens_q"][1] = 190
    options["kv_lens"][0] = 650
    options["page_table"][0, :30] = options["page_table"][0, :30].flip(0)
    options["sinks"].fill_(3)
    graph.replay()
    assert gpu.torch.equal(out, example("sinks")(*inputs, **options))
    assert not gpu.torch.equal(out, before)


@pytest.fixture
def memcheck(gpu, driver):
    """Runs `attnc check` on an example under NVIDIA's checker."""
    if not (sanitizer := shutil.which("compute-sanitizer")):
        pytest.skip("needs compute-sanitizer")

    def check(name, *flags, status=0):
        prefix = [sanitizer, "--tool", "memcheck", "--error-exitcode", "9"]
        command = "check", example_path(name), "--device=cuda", *flags
        done = driver(*command, prefix=prefix, status=status)
        assert "ERROR SUMMARY: 0 errors" in done.stdout
        return done.stderr

    return check


@pytest.mark.parametrize("arch", ["sm_90", "sm_89"])
@pytest.mark.parametrize("flag", ["--quantize=fp8", "--q-dtype=e4m3", "--kv-dtype=e4m3"])
def test_memcheck_of_8_bits(memcheck, arch, flag):
    memcheck("causal", "--shape=2,2,333,461,72", "--kv-heads=1", f"--arch={arch}", flag)


@pytest.mark.parametrize("arch", ["sm_90", "sm_86"])
def test_memcheck_of_a_mixed_batch_with_bad_pages(memcheck, tmp_path, arch):
    inputs, options = ragged([1, 200, 0, 5], [700, 300, 9, 90], 5, dim=80)
    options["page_table"][:, 1:4] = -1, len(inputs[1]), 2**31 - 1
    flags = [f"--arch={arch}", f"--align={options.pop('align')}", "--bind=window=400"]
    for name, array in (dict(zip("qkv", inputs, strict=True)) | options).items():
        np.save(tmp_path / f"{name}.npy", array)
        flags.append(f"--{name.replace('_', '-')}={name}.npy")
    assert "a page outside the cache" in memcheck("sliding_window", *flags, status=1)


def test_block_lists_stay_on_the_device(gpu):
    torch, x = gpu.torch, normal(gpu.torch, 1, 2, 512, 64)
    lists = attnc.BlockLists(64, full_indices=torch.rand(1, 2, 8, 8).cuda().topk(3).indices)
    expected = example("full")(x, x, x, block_lists=lists)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):  # a round trip would fail the capture
        out = example("full")(x, x, x, block_lists=lists)
    graph.replay()
    assert torch.equal(out, expected)


def test_cpu_tensors_run_on_the_simulator(gpu):
    x = normal(gpu.torch, 1, 2, 100, 64)
    on_host = example("causal")(x.cpu(), x.cpu(), x.cpu())
    assert (on_host.device.type, on_host.dtype) == ("cpu", x.dtype)
    gpu.torch.testing.assert_close(on_host, example("causal")(x, x, x).cpu(), atol=0.01, rtol=0.01)


def test_wide_integers_are_not_cut_silently(gpu):
    x, ids = normal(gpu.torch, 1, 1, 4, 64), gpu.torch.full((1, 4), 2**31).cuda()
    with pytest.raises(attnc.Error, match="'document' has values that do not fit i32"):
        example("documents")(x, x, x, document=ids)


def test_the_cuda_driver_assembles_ptx_without_ptxas(gpu, monkeypatch):
    monkeypatch.setenv("ATTNC_PTXAS", "")
    gpu.check(program("def mask(b, h, q, kv): return kv <= q + 1"), *qkv(1, 2, 200, 200, 64))


def test_bench(gpu, driver):
    done = driver(
        "bench", example_path("causal"), "--shape", "2,4,1000,1000,64", "--backward", "--json"
    )
    report = json.loads(done.stdout)
    assert report["visible_pairs"] == 8 * 1000 * 1001 // 2
    assert report["tflops"] == pytest.approx(256e-9 * report["visible_pairs"] / report["ms"])
    backward = report["backward"]
    assert backward["tflops"] == pytest.approx(640e-9 * report["visible_pairs"] / backward["ms"])


@pytest.mark.parametrize("name", [*EXAMPLES, "packed"])
def test_memcheck(memcheck, tmp_path, name):
    def saved(label, value):
        if not isinstance(value, np.ndarray):
            return value
        np.save(tmp_path / f"{label}.npy", value)
        return f"{label}.npy"

    flags = ["--shape", "2,2,333,461,128", "--kv-heads", 1]
    flags += {
        "dense_bias": ["--grad=bias"],
        "t5_buckets": ["--grad=bias", "--splits=3"],
        "alibi": ["--dropout=0.1"],
        "gemma3": ["--v-head-dim=256"],
        "documents": ["--arch=sm_86"],
        "prefix_lm": ["--arch=sm_80", "--dtype=fp32"],
        "sliding_window": ["--v-head-dim=328", "--stored-tile-cap=400000"],
    }.get(name, [])
    if name == "packed":
        name, tables = "causal", {"q": np.array([0, 7, 7, 300]), "kv": np.array([0, 130, 131, 461])}
        files = {
            n: x[0].swapaxes(0, 1) for n, x in zip("qkv", qkv(1, 2, 300, 461, 80), strict=True)
        }
        files |= {f"cu-seqlens-{n}": table for n, table in tables.items()}
        files |= {
            "partial-counts": np.full((1, 1, 5), 2),
            "partial-indices": np.tile([0, 2], (1, 1, 5, 1)),
        }
        flags = ["--block-lists=64", *(f"--{n}={saved(n, x)}" for n, x in files.items())]
    for label, value in example_bindings(name, 2, 2, 333, 461).items():
        flags.append(
            f"--align={value}" if label == "align" else f"--bind={label}={saved(label, value)}"
        )
    memcheck(name, "--backward", *flags)
