"""Context parallelism. Each test starts this file as its ranks, which make several checks."""

import contextlib
import datetime
import sys
import weakref
from unittest import mock

import numpy as np
import pytest
import support
from support import example, program

import attnc

torch = pytest.importorskip("torch")
import weighings  # noqa: E402

from attnc import _call  # noqa: E402
from attnc._parallel import exchange  # noqa: E402

dist = torch.distributed

LEARNED = """
bias: f32[heads, 9]
gain: f32

def mask(b, h, q, kv):
    return kv <= q and q % 50 != 7

def score(s, b, h, q, kv):
    return gain * s + bias[h, 9 * (q - kv) // kv_len]

def sink(b, h):
    return bias[h, 0] + q_len / 100
"""
LEFT_PADDING = "def score(s, b, h, q, kv): return s - 1e9 if b == 1 else s"
SLOPE = "slopes: f32[heads]\ndef score(s, b, h, q, kv): return s + slopes[h] * kv"


@contextlib.contextmanager
def transfers():
    """Counts the tensors that this rank receives, and the most that are alive at once."""
    counts, alive, start = {"keys": 0, "gradients": 0, "alive": 0}, [], dist.batch_isend_irecv

    def counted(operations):
        for x in (operation.tensor for operation in operations if operation.op is dist.irecv):
            counts["gradients" if x.dtype == torch.float32 else "keys"] += 1
            alive.append(weakref.ref(x))
        counts["alive"] = max(counts["alive"], sum(x() is not None for x in alive))
        return start(operations)

    with mock.patch.object(dist, "batch_isend_irecv", counted):
        yield counts


def check(where, attend, q_len, kv_len=None, dtype="fp16", grad=(), group=None, **keywords):
    """Holds both passes to the accuracy rule, with a loss on LSE too. Gives the transfers."""
    q, k, v = support.qkv(2, 2, q_len, kv_len or q_len, 64, kv_heads=1, dtype=dtype)
    dout, dlse = support.gradient_for(q, v), support.gradient_for(q, v)[..., 0].astype(np.float32)
    kind = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}[dtype]

    def shard(x, kind=kind):
        return attnc.distributed.shard(torch.tensor(x).to(where, kind), 2, group=group)

    def gather(x):
        return attnc.distributed.gather(x.detach(), 2, group=group).double().cpu().numpy()

    inputs = [shard(x).requires_grad_() for x in (q, k, v)]
    placed = keywords | {
        name: torch.tensor(x, device=where, requires_grad=name in grad)
        for name, x in keywords.items()
        if isinstance(x, np.ndarray)
    }
    with transfers() as counts:
        results = attnc.distributed.attend(attend, *inputs, group=group, return_lse=True, **placed)
        torch.autograd.backward(results, [shard(dout), shard(dlse, torch.float32)])
    results = [gather(x) for x in results]
    gradients = {f"d{name}": gather(x.grad) for name, x in zip("qkv", inputs, strict=True)}
    for name in grad:
        dist.all_reduce(placed[name].grad, group=group)
        gradients[name] = placed[name].grad.cpu().numpy()

    if dist.get_rank(group) == 0:
        references = support.truth_and_plain(
            q, lambda plain: attend.reference(q, k, v, plain=plain, dtype=dtype, **keywords)
        )
        support.assert_accurate(results, *references)
        references = support.reference_gradients(
            attend, q, k, v, dout, dlse=dlse, grad=grad, **keywords
        )
        support.assert_accurate_gradients(gradients, *references)
    return counts


def check_results(where):
    learned = {
        "bias": support.generator("bias").standard_normal((2, 9), np.float32),
        "gain": np.array(0.8, np.float32),
    }
    check(where, program(LEARNED), 203, dtype="fp32", grad=("bias", "gain"), **learned)
    check(where, example("causal"), 190, dtype="bf16", dropout=0.3, dropout_seed=5)
    check(where, example("causal"), 61, 150, align="end")
    check(where, example("causal"), 3)
    check(where, program(LEFT_PADDING), 96, dtype="bf16")
    slopes = np.array([0.3, 0.05], np.float32)
    check(where, program(SLOPE), 16, 300, dtype="bf16", grad=("slopes",), slopes=slopes)
    check(where, attnc.load(support.example_path("sliding_window"), window=20), 100)


def check_weighings(where):
    for name in ("softpick", "gate", "query sinks"):
        case = weighings.CASES[name]
        bound = case.bindings(2, 70, 70)
        check(where, case.attend(), 70, grad=tuple(bound), **bound)


BY_TOKEN = """
gain: f32[tokens]
is_seen: bool[keys]
sinks: f32[heads]

def mask(b, h, q, kv):
    return kv <= q and is_seen[kv_start + kv]

def score(s, b, h, q, kv):
    return s * gain[(q_start + q) % tokens] + b * kv / kv_len

def sink(b, h):
    return sinks[h] + q_len / 50
"""


def check_packed(where):
    """Sequences that span several chunks, begin with one, or are empty, and rows after the last."""
    random = support.generator("packed")
    by_token = {
        "gain": random.uniform(0.5, 1.5, 37).astype(np.float32),
        "is_seen": random.random(80) < 0.8,
        "sinks": np.array([0.5, -1], np.float32),
    }
    for attend, q_lengths, kv_lengths, keywords in (
        (program(BY_TOKEN), [20, 0, 43, 2, 15], [20, 0, 43, 2, 15], by_token),
        (example("causal"), [3, 30, 0, 9], [25, 30, 4, 21], {"align": "end", "dropout": 0.2}),
    ):
        qkv, tables = support.packed(q_lengths, kv_lengths, 2, 1, 16, "fp32")
        for table in tables.values():
            table[-1] -= 2
        whole = [torch.tensor(x, device=where).float().requires_grad_() for x in qkv]
        bound = {
            name: torch.tensor(x, device=where, requires_grad=name == "sinks")
            for name, x in (tables | keywords).items()
            if isinstance(x, np.ndarray)
        }
        keywords = keywords | bound | {"return_lse": True, "dropout_seed": 3}
        learned = [x for x in bound.values() if x.requires_grad]

        def gradients(out, inputs):
            return torch.autograd.grad(out.square().sum(), inputs)

        out, lse = attend(*whole, **keywords)
        truths = out, lse.T, *gradients(out, whole + learned)
        shards = [attnc.distributed.shard(x, 0) for x in whole]
        out, lse = attnc.distributed.attend(attend, *shards, **keywords)
        assert out.is_contiguous()
        found = [out, lse.T, *gradients(out, shards + learned)]
        for x in found[5:]:
            dist.all_reduce(x)
        found[:5] = [attnc.distributed.gather(x.detach(), 0) for x in found[:5]]
        torch.testing.assert_close(found, truths, atol=1e-4, rtol=1e-4)


def repeated_steps(where):
    """Steps with an unchanged mask, each of which has run once, and the tensor of one of them."""
    x = torch.randn(2, 2, 48, 64, device=where).half().requires_grad_()
    rows, length = x[0].transpose(0, 1).detach().requires_grad_(), 48 * dist.get_world_size()
    document = torch.zeros(2, length, dtype=torch.int32, device=where)
    starts = torch.tensor([0, 7, length], dtype=torch.int32)

    def step(name, x, **keywords):
        def run():
            out = attnc.distributed.attend(example(name), x, x, x, **keywords)
            torch.autograd.grad(out, x, out)
            return out.detach()

        run()
        return run

    def tables(x):
        return {"cu_seqlens_q": x, "cu_seqlens_kv": x}

    return document, [
        step("documents", x, document=document, plan=attnc.Plan()),
        step("causal", x, dropout=0.1),
        step("causal", rows, **tables(starts)),
        step("causal", rows, **tables(starts.to(where)), plan=attnc.Plan()),
    ]


def check_that_masks_are_classed_once(where):
    document, steps = repeated_steps(where)
    with mock.patch.object(_call, "tiles", wraps=_call.tiles) as tiles:
        before, *_ = [step() for step in steps]
        assert not tiles.called
        document[:, 30:] = 1
        assert attnc.distributed.gather(steps[0]() - before, 2).any()
        assert tiles.called


def check_that_the_gpu_is_not_waited_for():
    """The host runs through both passes while the GPU is still busy with earlier work."""
    for step in repeated_steps("cuda")[1]:
        # The first run loads the kernels of a backward pass that comes early, and pins memory.
        for _ in range(2):
            torch.cuda.synchronize()
            torch.cuda._sleep(2**29)
            busy = torch.cuda.current_stream().record_event()
            step()
        assert not busy.query()


def check_gloo_beside_nccl():
    """A group that cannot send from the host still carries the ranks' numbers."""
    ranks = exchange.Ranks(dist.new_group(backend="cuda:gloo"), torch.device("cpu"))
    assert ranks.gather_numbers([ranks.rank, 7]) == [[i, 7] for i in range(ranks.count)]


def check_transfers(where):
    """K and V of a chunk are two tensors, and each pass fetches them."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    length = 2 * ranks * 24

    def expect(counts, fetched, lent):
        assert (counts["keys"], counts["gradients"]) == (4 * fetched, 2 * lent)
        assert counts["alive"] <= 12

    counts = check(where, example("full"), length)
    expect(counts, 2 * (ranks - 1), 2 * (ranks - 1))
    # Beside the chunks in use, the next ones and the last gradients are on their way.
    assert counts["alive"] == 12 or ranks < 4
    # Only the late chunks of earlier ranks come after all of this rank's queries.
    later = ranks - 1 - rank
    expect(check(where, example("causal"), length), rank + 2 * later, 2 * rank + later)
    # A short window reaches into the chunk before, and a window of 1 into none.
    neighbours = (rank > 0) + (later > 0)
    expect(check(where, example("sliding_window"), length, window=2), neighbours, neighbours)
    expect(check(where, example("sliding_window"), length, window=1), 0, 0)
    document = np.tile(np.arange(length, dtype=np.int32) // 24, (2, 1))
    expect(check(where, example("documents"), length, document=document), 0, 0)
    document[1, 24] = 0
    counts = check(where, example("documents"), length, document=document)
    expect(counts, rank == 1, rank == 0 and ranks > 1)

    work = attnc.distributed.shard(torch.arange(1, length + 1), 0).sum()
    assert work * ranks == length * (length + 1) // 2


def check_like_one_device(where):
    """Layout, autocast, and dropout without a seed, which takes that of rank 0."""
    attend, keywords = example("causal"), {"layout": "bshd", "dropout": 0.3}
    inputs = [torch.tensor(x).to(where).float() for x in support.qkv(2, 90, 2, 2, 64)]
    with torch.autocast(where, torch.bfloat16):
        torch.manual_seed(dist.get_rank())
        shards = (attnc.distributed.shard(x, 1) for x in inputs)
        out = attnc.distributed.attend(attend, *shards, **keywords)
    torch.manual_seed(0)
    whole = attend(*(x.bfloat16() for x in inputs), **keywords)
    torch.testing.assert_close(attnc.distributed.gather(out, 1), whole, atol=0.02, rtol=0.02)


def check_refusals(where):
    """What one rank gets wrong is raised on all, and the group still works afterwards."""
    is_last = dist.get_rank() == dist.get_world_size() - 1
    x = torch.zeros(1, 2, 16, 64, dtype=torch.float16, device=where)
    for message, odd, keywords in (
        ("must agree in dtype", x[:, :1], {}),
        ("but shard gives", x[:, :, :4], {}),
        ("no parameter 'width'|call was refused", x, {"width": 1}),
    ):
        with pytest.raises(attnc.Error, match=message):
            attnc.distributed.attend(
                example("causal"), *[odd if is_last else x] * 3, **(keywords if is_last else {})
            )
    with pytest.raises(attnc.Error, match="'sinks' is not bound"):
        attnc.distributed.attend(example("sinks"), x, x, x)
    with pytest.raises(attnc.Error, match="does not take q_offset"):
        attnc.distributed.attend(example("causal"), x, x, x, q_offset=1)
    with pytest.raises(attnc.Error, match="weights that are not normalised"):
        attnc.distributed.attend(weighings.CASES["linear"].attend(), x, x, x)
    with pytest.raises(attnc.Error, match="no statistics"):
        attnc.distributed.attend(
            example("causal"), x, x, x, return_stats=attnc.StatsRequest(max_scores=True)
        )
    rows, total = x[0].transpose(0, 1), 16 * dist.get_world_size()
    for message, starts in (
        ("the same cu_seqlens", [0, 3 + is_last, total]),
        ("must rise from 0|call was refused", [0, total + is_last]),
    ):
        with pytest.raises(attnc.Error, match=message):
            attnc.distributed.attend(
                example("causal"), rows, rows, rows, cu_seqlens_q=starts, cu_seqlens_kv=starts
            )
    with pytest.raises(attnc.Error, match="gather has no gradient"):
        attnc.distributed.gather(x.requires_grad_(), 2)


def run_rank(backend, where, rendezvous, rank, ranks):
    dist.init_process_group(
        backend, f"file://{rendezvous}", datetime.timedelta(minutes=3), int(ranks), int(rank)
    )
    if dist.get_world_size() > 1:
        check_refusals(where)
    check_results(where)
    check_weighings(where)
    check_packed(where)
    check_transfers(where)
    check_that_masks_are_classed_once(where)
    check_gloo_beside_nccl()
    if backend == "nccl":
        check_that_the_gpu_is_not_waited_for()
    if where == "cuda":
        check(where, example("causal"), 1100)
    check_like_one_device(where)
    if dist.get_world_size() == 4:
        groups = [dist.new_group(members) for members in ([0, 2], [1, 3])]
        check(where, example("causal"), 50, group=groups[dist.get_rank() % 2])
    dist.barrier()
    dist.destroy_process_group()


def run(tmp_path, backend, where, ranks):
    support.run_ranks(__file__, ranks, backend, where, tmp_path / "rendezvous")


@pytest.mark.parametrize("ranks", [2, 4])
def test_gloo_on_the_simulator(tmp_path, ranks):
    run(tmp_path, "gloo", "cpu", ranks)


@pytest.mark.parametrize(("backend", "ranks"), [("nccl", 1), ("gloo", 2)])
def test_on_one_gpu(gpu, tmp_path, backend, ranks):
    run(tmp_path, backend, "cuda", ranks)


def test_it_needs_a_process_group():
    with pytest.raises(attnc.Error, match="init_process_group"):
        attnc.distributed.shard(torch.zeros(8), 0)


if __name__ == "__main__":
    run_rank(*sys.argv[1:])
