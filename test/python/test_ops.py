"""The registered operators: torch.compile, autocast, CUDA graphs and checkpointing."""

import os
import subprocess
import sys

import numpy as np
import pytest
from support import ROOT, example, example_path, ragged

import attnc

torch = pytest.importorskip("torch", reason="needs PyTorch")

from torch.utils import checkpoint  # noqa: E402

from attnc import _dispatch, _operators  # noqa: E402

LEARNING = """
'''Quotes, a "backslash" \\\\ and lines: all travel in the graph.'''
window: i32 = 1000
table: f32[heads, 17]
scale: f32
def mask(b, h, q, kv): return 0 <= q - kv < window
def score(s, b, h, q, kv): return s * scale + table[h, min(q - kv, 16)]
"""
WINDOW = example_path("sliding_window").read_text()


@pytest.fixture
def where(device):
    torch.manual_seed(0)
    torch.compiler.reset()
    return "cuda" if device.name == "cuda" else "cpu"


def leaf(where, *shape, dtype=torch.float16):
    return torch.randn(shape, dtype=dtype, device=where).requires_grad_()


def integers(where, values):
    return torch.tensor(values, dtype=torch.int32, device=where)


def learning_inputs(where):
    """With grouped heads, a padded head size, and Q in another order in memory."""
    q = leaf(where, 2, 40, 4, 32).detach().transpose(1, 2).requires_grad_()
    of_score = leaf(where, 4, 17, dtype=torch.float32), leaf(where, dtype=torch.float32)
    return q, leaf(where, 2, 2, 40, 32), leaf(where, 2, 2, 40, 20), *of_score


def learn(q, k, v, table, scale):
    bind = {"table": table, "scale": scale}
    return _dispatch.attend(LEARNING, q, k, v, return_lse=True, bind=bind, scale=0.2, window=30)


def with_gradients(function, *inputs):
    results = function(*inputs)
    results = list(results) if isinstance(results, tuple) else [results]
    leaves = [x for x in inputs if getattr(x, "requires_grad", False)]
    weights = [x.detach().flip(-1) for x in results]
    return results + list(torch.autograd.grad(results, leaves, weights) if leaves else ())


def assert_same(ours, expected):
    torch.testing.assert_close(ours, expected, atol=0, rtol=0)


def assert_compiles(function, *inputs, backend="aot_eager", **options):
    compiled = torch.compile(function, fullgraph=True, backend=backend, **options)
    assert_same(with_gradients(compiled, *inputs), with_gradients(function, *inputs))


def test_opcheck(where):
    q, k, v, table, scale = learning_inputs(where)
    arguments = {"table": table, "bind.scale": scale, "window": 30, "scale": 0.2}
    forward, backward = torch.ops.attnc.forward.default, torch.ops.attnc.backward.default
    text = _operators.escaped(LEARNING)
    torch.library.opcheck(forward, (text, q, k, v, *_operators.encode(arguments, None)))

    arguments |= {"table": table.detach(), "bind.scale": scale.detach()}
    qkv, keywords = (
        [x.detach() for x in (q, k, v)],
        _operators.encode(arguments, ("table", "scale")),
    )
    out, lse = forward(text, *qkv, *keywords)
    torch.library.opcheck(backward, (text, *qkv, out, lse, out.clone(), lse + 1, *keywords))


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_every_gradient_compiles(where, backend):
    assert_compiles(learn, *learning_inputs(where), backend=backend)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_new_shapes_and_integers_reuse_a_dynamic_graph(where, backend):
    attend = attnc.load(example_path("sliding_window"), layout="bshd", deterministic=True)

    def function(q, k, window):
        return attend(q, k, k, window=window, q_offset=k.shape[1] - q.shape[1], scale=0.3)

    compiled = torch.compile(function, fullgraph=True, backend=backend, dynamic=True)
    for step, (batch, q_len, kv_len) in enumerate([(2, 20, 50), (3, 70, 140), (5, 33, 34)]):
        inputs = leaf(where, batch, q_len, 4, 32), leaf(where, batch, kv_len, 4, 32), 9 + step
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            assert_same(with_gradients(compiled, *inputs), with_gradients(function, *inputs))


def test_a_programs_text_cannot_leave_a_comment_in_generated_code(where):
    source, x, lines = WINDOW + '# """ \\x22 é\u2028\r\n', leaf(where, 1, 2, 30, 32).detach(), []

    def backend(graph, _):
        lines.extend(node.format_node() for node in graph.graph.nodes)
        return graph

    assert_compiles(lambda x: _dispatch.attend(source, x * 2, x, x) + 1, x, backend=backend)
    (line,) = (line for line in lines if "def mask" in line)
    assert line.isprintable()
    assert '"' not in line
    assert _operators.unescaped(_operators.escaped(source)) == source
    assert_compiles(lambda x: _dispatch.attend(source, x * 2, x, x) + 1, x, backend="inductor")


def test_a_float_that_changes_changes_the_result(where):
    x = leaf(where, 1, 2, 30, 32).detach()

    def function(x, scale):
        return _dispatch.attend(WINDOW, x, x, x, scale=scale)

    compiled = torch.compile(function, fullgraph=True, backend="aot_eager", dynamic=True)
    for scale in (0.1, 0.2, 0.3):
        assert_same(compiled(x, scale), function(x, scale))


def test_programs_do_not_share_a_graph(where):
    x = leaf(where, 1, 2, 30, 32).detach()
    compiled = torch.compile(lambda attend: attend(x, x, x), fullgraph=True, backend="eager")
    for name in ("sliding_window", "full"):
        assert_same(compiled(example(name)), example(name)(x, x, x))


def test_a_packed_batch_compiles(where):
    starts, window = integers(where, [0, 7, 7, 60]), integers(where, 11)
    attend = attnc.compile(WINDOW)

    def function(x):
        sequences = {"cu_seqlens_q": starts, "cu_seqlens_kv": starts, "max_q_len": 53}
        return attend(x, x, x, return_lse=True, window=window, plan=attnc.Plan(), **sequences)

    assert_compiles(function, leaf(where, 60, 2, 32))


def test_pages_compile(where):
    inputs, options = ragged([1, 20], [50, 33], dim=32)
    options = {n: x if n == "align" else integers(where, x) for n, x in options.items()}
    inputs = [torch.from_numpy(x).to(where) for x in inputs]
    assert_compiles(lambda *qkv: _dispatch.attend(WINDOW, *qkv, window=25, **options), *inputs)


def test_block_lists_offsets_and_seeds_compile(where):
    attend, indices = example("sliding_window"), integers(where, [[[[0], [1]]]])
    x = leaf(where, 2, 1, 100, 32, dtype=torch.float32)

    def function(x):
        lists = attnc.BlockLists((64, 64), partial_indices=indices)
        dropout = {"dropout": 0.25, "dropout_seed": 2**64 - 3, "dropout_offset": 7}
        offsets = {"q_offset": [3, 5], "kv_offset": torch.tensor(2), "window": np.int32(40)}
        return attend(x, x, x, block_lists=lists, dtype="bf16", **dropout, **offsets)

    assert_compiles(function, x)


def test_a_bundle_compiles(where, driver, tmp_path):
    driver("compile", example_path("causal"), "--head-dim=32", "--dtype=fp16", "-o", "bundle")
    first, attend = attnc.load(tmp_path / "bundle"), attnc.load(tmp_path / "bundle")
    del first
    assert_compiles(lambda x: attend(x, x, x), leaf(where, 1, 2, 30, 32).detach())


def test_a_programs_defaults_do_not_reach_its_text(where):
    source, x = WINDOW + "# another key", leaf(where, 1, 2, 30, 32).detach()
    narrow = attnc.compile(source, window=3)
    assert_same(_dispatch.attend(source, x, x, x), _dispatch.attend(WINDOW, x, x, x))
    assert_compiles(lambda x: narrow(x, x, x), x, backend="eager")


def test_a_compiled_call_names_its_fault(where):
    x = leaf(where, 1, 2, 30, 32).detach()
    compiled = torch.compile(
        lambda: _dispatch.attend(WINDOW, x, x, x, widow=3), backend="aot_eager"
    )
    with pytest.raises(attnc.Error, match="no parameter 'widow'"):
        compiled()


def test_an_exported_graph_runs_in_another_process(tmp_path):
    class Layer(torch.nn.Module):
        def forward(self, x):
            return example("sliding_window")(x, x, x, window=5)

    x = leaf("cpu", 1, 2, 30, 32).detach()
    torch.export.save(torch.export.export(Layer(), (x,)), tmp_path / "layer.pt2")
    torch.save((x, Layer()(x)), tmp_path / "case.pt")
    script = (
        "import sys, attnc; assert 'torch' not in sys.modules; import torch, attnc._dispatch;"
        "x, out = torch.load('case.pt');"
        "assert torch.equal(torch.export.load('layer.pt2').module()(x), out)"
    )
    path = os.pathsep.join([str(ROOT / "python"), os.environ.get("PYTHONPATH", "")])
    environment = {**os.environ, "PYTHONPATH": path}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)


@pytest.mark.parametrize("compiles", [False, True])
def test_autocast_follows_the_rule_of_pytorchs_attention(where, compiles):
    q, k = leaf(where, 1, 2, 30, 32, dtype=torch.float32), leaf(where, 1, 2, 30, 32)

    def function(q, k, **options):
        with torch.autocast(where, torch.bfloat16):
            return _dispatch.attend(WINDOW, q, k, k, **options)

    def by_hand(q, k):
        k = k.bfloat16(), k.bfloat16()
        return _dispatch.attend(WINDOW, q.bfloat16(), *k)

    if compiles:
        function = torch.compile(function, fullgraph=True, backend="aot_eager")
    assert_same(with_gradients(function, q, k), with_gradients(by_hand, q, k))
    assert function(q, k, dtype="fp16").dtype == torch.float16
    if not compiles:
        with pytest.raises(attnc.Error, match="float64"):
            function(q.double(), k.double())


def drop(x, identity):
    """With that V, the output is the weights."""
    return _dispatch.attend(WINDOW, x, x, identity, dropout=0.5, scale=0.01, deterministic=True)


def saves_attention(_context, operator, *_arguments, **_keywords):
    policy = checkpoint.CheckpointPolicy
    is_ours = operator is torch.ops.attnc.forward.default
    return policy.MUST_SAVE if is_ours else policy.PREFER_RECOMPUTE


CHECKPOINTS = {
    "none": None,
    "reentrant": {"use_reentrant": True},
    "hooks": {"use_reentrant": False},
    "selective": {
        "use_reentrant": False,
        "context_fn": lambda: checkpoint.create_selective_checkpoint_contexts(saves_attention),
    },
}


@pytest.mark.parametrize(
    ("kind", "backend"),
    [
        ("reentrant", None),
        ("hooks", None),
        ("selective", None),
        ("none", "inductor"),
        ("hooks", "inductor"),
        ("hooks", "aot_eager"),
    ],
)
def test_both_passes_drop_the_same_weights(where, kind, backend):
    x = leaf(where, 1, 1, 32, 32)
    identity = torch.eye(32, dtype=x.dtype, device=where)[None, None].requires_grad_()
    options = CHECKPOINTS[kind]

    def function(*inputs):
        return checkpoint.checkpoint(drop, *inputs, **options) if options else drop(*inputs)

    if backend:
        function = torch.compile(function, fullgraph=True, backend=backend)
    kept = []
    for _ in range(2):
        identity.grad, weights = None, function(x, identity)
        weights.backward(identity.detach())
        kept.append(weights != 0)
        assert 200 < kept[-1].sum() < 330  # half of 528
        assert torch.equal(identity.grad.mT != 0, kept[-1])
    assert not torch.equal(*kept)


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize(("count", "dim"), [(3, 32), (2, 32), (3, 28)])
def test_stacked_matrices_get_one_gradient(where, count, dim, compiles):
    starts = integers(where, [0, 9, 40])
    packed = {"cu_seqlens_q": starts, "cu_seqlens_kv": starts}
    rows, options = ((40,), packed) if count == 3 else ((2, 40), {"layout": "bshd"})

    def stacked(*inputs):
        return _dispatch.attend(WINDOW, *(*inputs, None, None)[:3], **options)

    def apart(*inputs):
        return _dispatch.attend(WINDOW, *inputs[:-1], *inputs[-1].unbind(-3), **options)

    if compiles:
        stacked = torch.compile(stacked, fullgraph=True, backend="inductor")
    for _ in range(2):
        inputs = [leaf(where, *rows, 4, dim)] * (3 - count) + [leaf(where, *rows, count, 2, dim)]
        assert_same(with_gradients(stacked, *inputs), with_gradients(apart, *inputs))
    if dim == 32 and not compiles:
        dout = torch.ones_like(stacked(*inputs))
        with torch.autograd.profiler.profile(record_shapes=True) as profile:
            torch.autograd.grad(stacked(*inputs), inputs, dout)
        on_matrices = {e.name for e in profile.function_events if [*rows, 2, dim] in e.input_shapes}
        operators = {event.name for event in profile.function_events}
        assert "_AttentionBackward" in operators
        assert not {"aten::cat", "aten::stack"} & operators
        assert not {"aten::copy_", "aten::add"} & on_matrices


def test_an_output_can_be_changed_in_place(where):
    x = leaf(where, 1, 30, 2, 32)
    out = _dispatch.attend(WINDOW, x, x, x, layout="bshd")
    assert out.is_contiguous()
    assert out.mul_(2).requires_grad


def test_an_option_has_no_gradient(where):
    x = leaf(where, 1, 2, 30, 32)
    with pytest.raises(attnc.Error, match="scale has no gradient"):
        _dispatch.attend(WINDOW, x, x, x, scale=leaf(where))


def test_a_graph_replays_autograd_with_new_inputs_and_dropout(gpu):
    x = leaf("cuda", 1, 1, 32, 32)
    identity = torch.eye(32, dtype=x.dtype, device="cuda")[None, None].requires_grad_()

    def step():
        weights = drop(x, identity)
        return weights.detach(), torch.autograd.grad(weights, identity, identity.detach())[0]

    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        weights, gradient = step()
    kept = []
    for _ in range(2):
        graph.replay()
        kept.append(weights != 0)
        assert torch.equal(gradient.mT != 0, kept[-1])
    assert not torch.equal(*kept)


def test_reduce_overhead(gpu):
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    compiled = torch.compile(learn, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        inputs = learning_inputs("cuda")
        assert_same(with_gradients(compiled, *inputs), with_gradients(learn, *inputs))
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
