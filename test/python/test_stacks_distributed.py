"""Every interface under FSDP, on DTensors and in context_parallel(). Two ranks run this file."""

import datetime
import functools
import importlib.util
import sys
import traceback
from pathlib import Path

import pytest
import support

import attnc

torch = pytest.importorskip("torch")
import stack_support  # noqa: E402
from stack_support import HEADS, Layer, assert_close, sample, with_gradients  # noqa: E402
from torch.distributed import fsdp  # noqa: E402
from torch.distributed.tensor import (  # noqa: E402
    DTensor,
    Replicate,
    Shard,
    distribute_tensor,
    init_device_mesh,
)
from torch.distributed.tensor.debug import CommDebugMode  # noqa: E402
from torch.distributed.tensor.experimental import context_parallel  # noqa: E402
from torch.distributed.tensor.experimental._attention import _cp_options  # noqa: E402
from torch.nn import functional  # noqa: E402

from attnc import flash  # noqa: E402

dist = torch.distributed
INTERFACES = dict(stack_support.INTERFACES)
if not importlib.util.find_spec("transformers"):
    del INTERFACES["transformers"]


def spread(tensors, mesh, *placements):
    return [distribute_tensor(x.detach(), mesh, placements).requires_grad_() for x in tensors]


def whole(tensors):
    return [x.full_tensor() if isinstance(x, DTensor) else x for x in tensors]


def check_dtensors(mesh, kind):
    attend, qkv = kind(2, 12), sample(2, 12)
    truths = with_gradients(attend.theirs(*qkv), qkv)
    for placement in (Shard(0), Shard(1), Replicate(), Shard(2)):
        inputs = spread(qkv, mesh, placement)
        with CommDebugMode() as messages:
            attend.ours(*inputs)
        assert (messages.get_total_counts() > 0) == (placement == Shard(2))
        out = attend(*inputs)
        assert out.placements == (placement,)
        assert_close(whole(with_gradients(out, inputs)), truths)


def check_context_parallel(mesh, kind):
    attend, qkv = kind(2, 8), sample(2, 16)
    truths = [x.detach().clone() for x in with_gradients(attend.theirs(*qkv), qkv)]
    for _cp_options.enable_load_balance in (False, True):
        buffers = [x.detach().clone() for x in (*qkv, *truths)]
        with context_parallel(mesh, buffers=buffers, buffer_seq_dims=[2] * 7):
            inputs = [x.clone().requires_grad_() for x in buffers[:3]]
            assert_close(with_gradients(attend(*inputs), inputs), buffers[3:])


def fsdp1(module, mesh):
    policy = fsdp.MixedPrecision(torch.bfloat16, torch.float32)
    return fsdp.FullyShardedDataParallel(
        module, device_id=torch.device("cpu"), mixed_precision=policy
    )


def fsdp2(module, mesh):
    policy = fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for part in (*getattr(getattr(module, "model", None), "layers", ()), module):
        fsdp.fully_shard(part, mesh=mesh, mp_policy=policy)
    return module


def check_fsdp(mesh, kind):
    """In bf16, each gradient is about as near to the one in fp32 as PyTorch's is."""
    x = torch.randn(2, 12, 8, generator=torch.Generator().manual_seed(dist.get_rank()))

    def gradient(module):
        module(x).float().square().sum().backward()
        return torch.cat([y.flatten() for y in whole(p.grad for p in module.parameters())])

    exact = gradient(Layer(kind(2, 12)).on_pytorch()) / 2
    dist.all_reduce(exact)
    for wrap, truth in ((fsdp1, exact.chunk(2)[dist.get_rank()]), (fsdp2, exact)):
        layer = Layer(kind(2, 12))
        theirs, ours = (gradient(wrap(y, mesh)) - truth for y in (layer.on_pytorch(), layer))
        assert ours.norm() < 2 * theirs.norm() < 0.1 * truth.norm()


def check_a_model_under_fsdp(mesh):
    import transformers  # noqa: PLC0415

    import attnc.transformers  # noqa: F401, PLC0415

    def gradient(name, wrap):
        torch.manual_seed(0)
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
        config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=1, **sizes)
        model, ids = transformers.LlamaForCausalLM(config), torch.randint(0, 50, (2, 12))
        model.set_attn_implementation(name)
        if wrap is fsdp1:
            model.model.layers[0] = wrap(model.model.layers[0], mesh)
        model = wrap(model, mesh)
        model(ids, labels=ids, use_cache=False).loss.backward()
        return torch.cat([x.flatten() for x in whole(p.grad for p in model.parameters())])

    for wrap in (fsdp1, fsdp2):
        ours, theirs = gradient("attnc", wrap), gradient("sdpa", wrap)
        assert (ours - theirs).norm() < 2**-6 * theirs.norm()


def check_a_model_in_context_parallel(mesh):
    """One row of two documents. As accelerate does, a hook takes the layer's mask away."""
    import transformers  # noqa: PLC0415

    import attnc.transformers  # noqa: F401, PLC0415

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=1, **sizes)
    model, ids = transformers.LlamaForCausalLM(config), torch.randint(0, 50, (1, 16))
    positions = torch.arange(16)[None] % 10
    truth = model(ids, position_ids=positions, use_cache=False).logits.detach().clone()
    model.set_attn_implementation("attnc")
    model.model.layers[0].self_attn.register_forward_pre_hook(
        lambda _, given, keywords: (given, keywords | {"attention_mask": None}), with_kwargs=True
    )
    with context_parallel(mesh, buffers=[ids, positions, truth], buffer_seq_dims=[1] * 3):
        assert_close(model(ids, position_ids=positions, use_cache=False).logits, truth)


NAMES = '''
"""It hides names of the language, and makes a helper its hook."""
bias: f32[batch, heads]
whole_batch: i32 = 1
heads_each = heads // kv_heads
batch_size = batch

def near(b, h, q, kv):
    heads = h // heads_each
    return abs(q - kv) < 2 + heads + b * batch_size + whole_batch

mask = near

def score(s, sequence, head, q, kv):
    return s * bias[sequence, head] + (0.1 * q * kv if mask(0, 0, q, kv) else 0)

def sink(b, h):
    return bias[batch - 1 - b, heads - 1 - h]
'''


def check_dtensors_beside_other_tensors(mesh):
    """Learned tensors, options for each sequence, one head of keys, and an odd batch."""
    attend, grid = attnc.compile(NAMES), init_device_mesh("cpu", (1, 2))
    for batch, kv_heads, on, placements, of_bias in (
        (2, 2, mesh, [Shard(0)], None),
        (2, 1, mesh, [Shard(1)], [Shard(1)]),
        (3, 2, mesh, [Shard(0)], [Replicate()]),
        (2, 2, grid, [Shard(0), Shard(1)], None),
    ):
        q, k, v = sample(batch, 9)
        bias = torch.linspace(0.5, 2, batch * HEADS).view(batch, HEADS).requires_grad_()
        plain = [q, k[:, :kv_heads], v[:, :kv_heads], bias]
        keywords = {"q_offset": torch.arange(batch), "return_lse": True}

        def results(inputs, keywords=keywords):
            out, lse = attend(*inputs[:3], bias=inputs[3], **keywords)
            return [lse, *with_gradients(out * lse[..., None], inputs)]

        inputs = spread(plain[:1], on, *placements)
        inputs += spread(plain[1:3], on, *(placements if kv_heads > 1 else [Replicate()]))
        inputs += spread([bias], on, *of_bias) if of_bias else [bias]
        assert_close(whole(results(inputs)), results(plain))


WEIGHED = """
gain: f32[batch, heads]
normalize = True
def weight(s, b, h, q, kv): return silu(s * gain[b, h])
def gate(s, sequence, head, q, kv): return (sequence + head + q + kv) % 3 != 0
def sink(b, h, q): return gain[b, h] * q / 9
"""


def check_dtensors_with_weights(mesh):
    attend, request = attnc.compile(WEIGHED), attnc.StatsRequest(max_scores=True)
    gain, qkv = torch.linspace(0.5, 2, 2 * HEADS).view(2, HEADS).requires_grad_(), sample(2, 9)

    def results(inputs):
        out, stats = attend(*inputs, gain=gain, return_stats=request)
        return [stats.max_scores, *with_gradients(out, [*inputs, gain])]

    for placement in (Shard(0), Shard(1), Shard(2)):
        assert_close(whole(results(spread(qkv, mesh, placement))), results(qkv))


def check_dtensors_of_other_shapes(mesh):
    """A stack, a packed batch, and a mask that is sharded too."""
    stack, starts = torch.randn(1, 12, 3, 2, 16), torch.tensor([0, 5, 12], dtype=torch.int32)
    dist.broadcast(stack, 0)
    for x, attend in (
        (stack, flash.flash_attn_qkvpacked_func),
        (stack[0], lambda x: flash.flash_attn_varlen_qkvpacked_func(x, starts, 7)),
    ):
        plain, (sharded,) = x.clone().requires_grad_(), spread([x], mesh, Shard(x.ndim - 2))
        found = with_gradients(attend(sharded), sharded)
        assert_close(whole(found), with_gradients(attend(plain), plain))
    q = sample(2, 12)[0]
    plain = [q, q, q, q[..., :12].detach() > -0.5]
    out = attnc.scaled_dot_product_attention(
        *(distribute_tensor(x, mesh, [Shard(0)]) for x in plain)
    )
    assert_close(out.full_tensor(), functional.scaled_dot_product_attention(*plain))


def check_dtensors_with_tables(mesh):
    """Block lists for each sequence and head, pages, and a bundle, which cannot be divided."""
    q, k, v = (x.detach().bfloat16() for x in sample(2, 32, dim=64))
    blocks = torch.tensor([[0, 1, 1, 1], [1, 0, 0, 1]], dtype=torch.int32).view(2, HEADS, 1, 1)
    lists = attnc.BlockLists((128, 16), full_indices=blocks)
    pages = {"page_table": [[1], [0]], "kv_lens": [20, 32], "page_layout": "hnd"}
    for attend, keywords in (
        (support.program(""), {"block_lists": lists}),
        (support.program(""), pages),
        (attnc.load(Path(sys.argv[1]) / "a.bundle"), {"sinks": torch.arange(4.0)}),
    ):
        for placement in (Shard(0), Shard(1)):
            out = attend(*(distribute_tensor(x, mesh, [placement]) for x in (q, k, v)), **keywords)
            torch.testing.assert_close(out.full_tensor(), attend(q, k, v, **keywords))


def check_dtensors_in_a_graph(mesh):
    for name in ("load", "flash", "flex"):
        attend, qkv = INTERFACES[name](2, 12), sample(2, 12)
        inputs = spread(qkv, mesh, Shard(1))
        out = torch.compile(attend, backend="aot_eager", fullgraph=True)(*inputs)
        assert_close(whole(with_gradients(out, inputs)), with_gradients(attend.theirs(*qkv), qkv))


def check_dropout_on_dtensors(mesh):
    """With equal inputs and unequal generators, replicas agree. With one seed, shards differ."""
    torch.manual_seed(dist.get_rank())
    x = sample(1, 12)[0].detach()
    for placement, seed in ((Replicate(), None), (Shard(0), 5)):
        q = DTensor.from_local(x, mesh, [placement])
        out = support.program("")(q, q, q, dropout=0.5, dropout_seed=seed).to_local()
        first, second = DTensor.from_local(out, mesh, [Shard(0)]).full_tensor()
        assert torch.equal(first, second) == (seed is None)


def check_mistakes_with_dtensors(mesh):
    attend, plain = attnc.compile(stack_support.SOURCE), sample(2, 12)
    qkv, slopes = spread(plain, mesh, Shard(1)), torch.ones(HEADS)
    for message, inputs, bound in (
        ("must be whole, and not this rank's part", qkv, slopes[:2]),
        ("but k is not one", [qkv[0], *plain[1:]], slopes),
        ("but q is not one", plain, spread([slopes], mesh, Shard(0))[0]),
    ):
        with pytest.raises(attnc.Error, match=message):
            attend(*inputs, slopes=bound)
    with pytest.raises(attnc.Error, match="q is a DTensor"):
        attend.tiles(*qkv, slopes=slopes)


def check_context_parallel_around_other_things(mesh):
    """A compiled layer, PyTorch's own function once it is replaced, and a mask of one shard."""
    attend, qkv = INTERFACES["sdpa"](2), [x.detach() for x in sample(2, 16)]
    compiled = torch.compile(attend, backend="aot_eager")
    compiled(*sample(2, 8))
    buffers = [*qkv, attend.theirs(*qkv)]
    attnc.replace_sdpa("cpu")
    with context_parallel(mesh, buffers=buffers, buffer_seq_dims=[2] * 4):
        assert_close(compiled(*qkv), buffers[3])
        out = functional.scaled_dot_product_attention(*qkv, is_causal=True, enable_gqa=True)
        assert_close(out, buffers[3])
        with pytest.raises(attnc.Error, match="no attn_mask"):
            attnc.scaled_dot_product_attention(*qkv, torch.zeros(8, 8), enable_gqa=True)
    torch.nn.attention.restore_flash_attention_impl()


OF_MODELS = check_a_model_under_fsdp, check_a_model_in_context_parallel
CHECKS = {
    f"{check.__name__}[{name}]": functools.partial(check, kind=kind)
    for check in (check_dtensors, check_context_parallel, check_fsdp)
    for name, kind in INTERFACES.items()
} | {
    check.__name__: check
    for check in (
        *(OF_MODELS if "transformers" in INTERFACES else ()),
        check_dtensors_beside_other_tensors,
        check_dtensors_with_weights,
        check_dtensors_of_other_shapes,
        check_dtensors_with_tables,
        check_dtensors_in_a_graph,
        check_dropout_on_dtensors,
        check_mistakes_with_dtensors,
        check_context_parallel_around_other_things,
    )
}


def run_rank(folder, chosen, rank, ranks):
    """Runs the checks whose names contain `chosen`."""
    timeout = datetime.timedelta(minutes=2)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, int(ranks), int(rank))
    mesh, failed = init_device_mesh("cpu", (int(ranks),)), []
    for name in filter(lambda name: chosen in name, CHECKS):
        try:
            CHECKS[name](mesh)
        except Exception:
            failed.append(name)
            print(f"{name} failed on rank {rank}:", traceback.format_exc(-12), flush=True)
    dist.barrier()
    dist.destroy_process_group()
    sys.exit(f"failed: {failed}" if failed else 0)


def test_on_two_ranks(driver, tmp_path):
    driver("compile", support.example_path("sinks"), "--head-dim", 64, "-o", "a.bundle")
    support.run_ranks(__file__, 2, tmp_path, "", CUDA_VISIBLE_DEVICES="")


if __name__ == "__main__":
    run_rank(*sys.argv[1:])
