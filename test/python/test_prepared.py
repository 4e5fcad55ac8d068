"""A call that reuses an earlier one's preparation gives what a first call gives."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import example_path, ragged

import attnc

torch = pytest.importorskip("torch", reason="needs PyTorch")

from attnc import _call, _prepared  # noqa: E402

SOURCE = """
window: i32 = 1000
slope: f32 = 1.0
bias: f32[heads, kv_len]
def mask(b, h, q, kv): return 0 <= q - kv < window
def score(s, b, h, q, kv): return s + bias[h, kv] + (0.1 * kv if 1 / slope > 0 else 0.0)
"""


class Twins:
    """One program twice: `fast` remembers its calls, and the other forgets them."""

    def __init__(self, source):
        self.fast, self._forgetful = attnc.compile(source), attnc.compile(source)
        self.first_calls, run = 0, self.fast._run

        def counting(*arguments):
            self.first_calls += 1
            return run(*arguments)

        self.fast._run = counting

    def check(self, *qkv, first_calls=0, plan=None, **keywords):
        def results(attend, **more):
            out = attend(*qkv, **keywords, **more)
            found = list(out) if isinstance(out, tuple) else [out]
            leaves = [x for x in (*qkv, *keywords.values()) if getattr(x, "requires_grad", False)]
            weights = [x.detach().cos() for x in found]
            return found + list(torch.autograd.grad(found, leaves, weights) if leaves else ())

        self._forgetful._prepared.clear()
        self.first_calls = 0
        ours, expected = results(self.fast, plan=plan), results(self._forgetful)
        torch.testing.assert_close(ours, expected, atol=0, rtol=0)
        assert [x.stride() for x in ours] == [x.stride() for x in expected]
        assert self.first_calls == first_calls


@pytest.fixture
def normal(device):
    torch.manual_seed(0)
    where = "cuda" if device.name == "cuda" else "cpu"
    return lambda *shape, dtype=torch.float16: torch.randn(shape, dtype=dtype, device=where)


@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
@pytest.mark.parametrize("trains", [False, True])
def test_new_addresses_shapes_strides_and_numbers(normal, trains, layout):
    twins = Twins(SOURCE)

    def check(sizes=(2, 2, 1, 40, 50), swap="", first_calls=0, **numbers):
        batch, heads, kv_heads, q_len, kv_len = sizes
        qkv = []
        for name, shape in zip("qkv", [(heads, q_len), *[(kv_heads, kv_len)] * 2], strict=True):
            x = normal(batch, *shape[:: -1 if name in swap else 1], 32)
            is_swapped = (name in swap) != (layout == "bshd")
            qkv.append((x.transpose(1, 2) if is_swapped else x).requires_grad_(trains))
        keywords = {"window": 30, "slope": 0.0, "scale": 0.2, "q_offset": 0, "dropout_seed": 1}
        keywords["bias"] = normal(heads, kv_len + 3, dtype=torch.float32).requires_grad_(trains)
        fixed = {"layout": layout, "dropout": 0.25, "return_lse": True}
        twins.check(*qkv, first_calls=first_calls, **fixed, **keywords | numbers)

    check(first_calls=1 + trains)
    check()
    for numbers in ({"slope": -0.0}, {"window": 7}, {"scale": 0.5}, {"q_offset": 9}):
        check(**numbers)
    check(dropout_seed=2**64 - 1)
    for swap in ("q", "k", "v", "qkv"):
        check(swap=swap)
    for sizes in [(1, 4, 2, 40, 50), (1, 3, 1, 40, 50), (1, 3, 1, 130, 140), (1, 1, 1, 17, 260)]:
        check(sizes)
    check((0, 4, 2, 40, 50))
    check((1, 2, 2, 20, 20), first_calls=1 + trains)  # no longer more keys than queries
    check((1, 2, 2, 20, 0))
    check()


def test_whatever_selects_another_kernel_or_field_is_prepared_apart(normal):
    twins, x = Twins(example_path("sliding_window").read_text()), normal(1, 20, 20, 32)
    window = torch.tensor([5], dtype=torch.int32, device=x.device)
    calls = [
        ((x, x, x), {}),
        ((x[:, :, :3], x, x), {}),
        ((x, x, x[..., :16]), {}),
        ((x[..., :16], x[..., :16], x), {}),
        ((x.bfloat16(),) * 3, {}),
        ((x, x, x), {"return_lse": True}),
        ((x, x, x), {"layout": "bshd"}),
        ((x, x, x), {"layout": "bhsd"}),
        ((x, x, x), {"window": 5}),
        ((x, x, x), {"q_offset": 5}),
        ((x, x, x), {"window": window}),
        ((x, x, x), {"bind": {"window": window}}),
        ((x, x, x), {"dropout": 0.5, "dropout_seed": 1}),
        ((x, x, x), {"dropout": 0.25, "dropout_seed": 1}),
    ]
    for first_calls in (1, 0):
        for qkv, keywords in calls:
            twins.check(*qkv, first_calls=first_calls, **keywords)


def test_determinism_is_asked_for_at_each_call(normal):
    attend, x = attnc.compile(""), normal(1, 1, 20, 32).requires_grad_()
    for _ in range(2):
        attend(x, x, x).backward(x.detach())
    torch.use_deterministic_algorithms(True)
    try:
        attend(x, x, x).backward(x.detach())
    finally:
        torch.use_deterministic_algorithms(False)
    assert {v.deterministic for v in attend._kernels if v.backward} == {False, True}


def test_generation_prepares_one_step(normal):
    twins, plan = Twins(example_path("sliding_window").read_text()), attnc.Plan()
    for step, length in enumerate((20, 21, 129, 700, 22)):
        qkv = normal(1, 4, 1, 32), normal(1, 2, length, 32), normal(1, 2, length, 32)
        for layer in range(2):
            first_calls = int(step == layer == 0)
            twins.check(*qkv, first_calls=first_calls, align="end", window=15, plan=plan)
        assert plan.fills == step + 1


def test_packed_and_paged_batches(normal, monkeypatch):
    monkeypatch.setattr(_call.Call, "_checks_tables", lambda _: False)  # as on a GPU
    twins, where = Twins(example_path("causal").read_text()), normal(1).device
    for step, lengths in enumerate([([1, 20], [50, 33]), ([140, 0, 5], [200, 9, 5])]):
        inputs, options = ragged(*lengths, dim=32)
        options = {n: x if n == "align" else torch.tensor(x).to(where) for n, x in options.items()}
        q, k, v = (torch.from_numpy(x).to(where) for x in inputs)
        bounds = {"max_q_len": max(lengths[0]), "max_kv_len": max(lengths[1])}
        twins.check(q, k, v, first_calls=1 - step, return_lse=True, **options, **bounds)
        starts = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_kv"), options["cu_seqlens_q"])
        q.requires_grad_()
        twins.check(q, q, q, first_calls=2 - 2 * step, deterministic=True, **starts, **bounds)


def test_what_needs_a_copy_or_a_look_gets_it_every_time(normal):
    twins, x = Twins(example_path("sliding_window").read_text()), normal(1, 2, 20, 32)
    twins.check(x, x, x, first_calls=1)
    odd = normal(x.numel() + 1)[1:].view(x.shape)
    for k in (odd, normal(1, 2, 32, 20).mT):
        twins.check(x, k, x, first_calls=1)
    for value in (3, 9):
        twins.check(x, x, x, first_calls=1, window=torch.tensor(value, dtype=torch.int32))
        twins.check(x, x, x, first_calls=1, window=torch.tensor([value], device=x.device))
        twins.check(x, x, x, first_calls=1, scale=torch.tensor(value / 9, device=x.device))
    twins.check(x, x, x)


def test_a_fault_is_named_after_a_good_call(normal):
    attend, x = attnc.load(example_path("sliding_window")), normal(1, 2, 20, 32)
    good = {"window": 5, "scale": 0.1, "dropout_seed": 0}
    expected = attend(x, x, x, **good)
    for qkv, keywords, message in [
        ((x, x, x[:, :, :5]), {}, "v's length is 5"),
        ((x, x[..., :16], x), {}, "k's head size is 16"),
        ((x, x[0], x), {}, "k must have 4 dimensions"),
        ((x[0, 0, 0], x, x), {}, "q must have 4 dimensions"),
        ((x, x, None), {}, "v must be a NumPy array or a PyTorch tensor"),
        ((x, x, x), {"window": 2**31}, "is an i32"),
        ((x, x, x), {"window": 10**400}, "too large"),
        ((x, x, x), {"scale": float("nan")}, "must be finite"),
        ((x, x, x), {"dropout_seed": -1}, "dropout_seed must be"),
    ]:
        assert torch.equal(attend(x, x, x, **good), expected)
        with pytest.raises(attnc.Error, match=message):
            attend(*qkv, **good | keywords)


def test_no_tensor_is_kept_and_few_calls_are(normal, monkeypatch):
    monkeypatch.setattr(_prepared, "MOST_KEYS", 6)
    attend = attnc.compile(SOURCE)
    for step in range(12):
        x, bias = normal(1, 2, 20, 32), normal(2, 20, dtype=torch.float32)
        out = attend(x, x, x, bias=bias, stored_tile_cap=1 + step // 2)
        watched = [weakref.ref(tensor.untyped_storage()) for tensor in (x, bias, out)]
        del x, bias, out
        gc.collect(0)
        assert not any(storage() is not None for storage in watched)
        assert 0 < len(attend._prepared) <= 6


def test_threads_share_prepared_calls(normal):
    attend, plan = attnc.load(example_path("sliding_window")), attnc.Plan()
    inputs = [normal(1, 2, 20 + n, 32) for n in range(32)]

    def run(x):
        return attend(x, x, x, window=x.shape[2] // 2, plan=plan)

    expected = [run(x) for x in inputs]
    with ThreadPoolExecutor(8) as pool:
        assert all(map(torch.equal, pool.map(run, inputs), expected))


TWO_TABLES = """
first: i32[q_len]
last: i32[q_len]
def mask(b, h, q, kv): return first[q] <= kv <= last[q]
"""


def tables(x, *values):
    return [torch.full((x.shape[2],), n, dtype=torch.int32, device=x.device) for n in values]


def test_a_prepared_call_keeps_its_plan_fresh(normal):
    twins, x = Twins(TWO_TABLES), normal(1, 1, 300, 32)
    plan, other = attnc.Plan(), attnc.Plan()
    low, high = tables(x, 0, 299)
    twins.check(x, x, x, first_calls=1, first=low, last=high, plan=plan)
    for chosen in (plan, plan, other, None, plan):
        twins.check(x, x, x, first=low, last=high, plan=chosen)
    assert (plan.fills, other.fills) == (1, 1)
    high.fill_(10)
    twins.check(x, x, x, first=low, last=high, plan=plan)
    high.fill_(299)
    twins.check(x, x, x, first=low, last=high, plan=plan)
    twins.check(x, x, x, first_calls=1, last=low, first=high, plan=plan)
    twins.check(x, x, x, first=low, last=high, plan=plan)
    assert plan.fills == 5
    with torch.inference_mode():
        high = high.clone()
        for value in (299, 10):
            twins.check(x, x, x, first=low, last=high.fill_(value), plan=plan)


def test_a_kept_plan_does_not_make_a_replay_stale(gpu):
    attend, plan = attnc.compile(TWO_TABLES), attnc.Plan()
    x = torch.randn(1, 2, 600, 32, dtype=torch.float16, device="cuda")
    first, last = tables(x, 0, 599)
    torch.cuda.synchronize()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        for _ in range(2):
            attend(x, x, x, first=first, last=last, plan=plan)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
        out = attend(x, x, x, first=first, last=last, plan=plan)
    last.fill_(10)
    graph.replay()
    assert torch.equal(out, attend(x, x, x, first=first, last=last))


def test_a_plan_is_not_read_before_another_stream_has_filled_it(gpu):
    attend, plan = attnc.compile(TWO_TABLES), attnc.Plan()
    x = torch.randn(1, 2, 600, 32, dtype=torch.float16, device="cuda")
    first, last = tables(x, 130, 400)
    expected = attend(x, x, x, first=first, last=last)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        late = attend(x, x, x, first=first, last=last, plan=plan)
    out = attend(x, x, x, first=first, last=last, plan=plan)
    torch.cuda.synchronize()
    assert plan.fills == 2
    assert torch.equal(out, expected)
    assert torch.equal(late, expected)
