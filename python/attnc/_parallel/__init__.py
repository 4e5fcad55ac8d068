"""Attention over rows that lie on the ranks of a process group. See docs/distributed.md."""

from typing import Any

import torch
from torch import Tensor

from attnc import _native, _stacked, _torch_private
from attnc._autograd import first_order
from attnc._kernel import Program, by_key
from attnc._native import Error
from attnc._options import MAX_SCORES, Arguments, lacks_seed, split
from attnc._parallel.exchange import Chunks, Ranks, digest
from attnc._parallel.merged import Merged
from attnc._parallel.parts import Parts
from attnc._parallel.split_call import SplitCall
from attnc._plan import Plan
from attnc._torch import TYPES, autocast, random_state

_UNSUPPORTED = ("page_table", "kv_lens", "q_offset", "kv_offset", "q_whole_len", "kv_whole_len")


def attend_in_context(
    key: str, qkv: Any, arguments: Arguments, return_lse: bool, plan: Plan | None, mesh: Any = None
) -> Any:
    """For PyTorch's context parallelism, which has sharded the rows in an order of its own."""
    if torch.compiler.is_compiling():
        eager = torch.compiler.disable(attend_in_context)  # type: ignore[no-untyped-call, unused-ignore]
        return eager(key, qkv, arguments, return_lse, plan, mesh)
    if arguments.get("cu_seqlens_q") is not None:
        raise Error(
            "PyTorch's context_parallel() takes no packed or nested batch; attnc.distributed does"
        )
    group = (_torch_private.mesh_of_context_parallel() if mesh is None else mesh).get_group()
    qkv, is_balanced = _stacked.matrices_of(*qkv), _torch_private.balances_load()
    return attend(by_key(key), qkv, arguments, return_lse, plan, group, is_balanced)


def whole_in_context(x: Tensor, dim: int) -> Any:
    """Joins a buffer that `context_parallel()` has sharded."""
    if torch.compiler.is_compiling():
        return torch.compiler.disable(whole_in_context)(x, dim)  # type: ignore[no-untyped-call, unused-ignore]
    ranks = Ranks(_torch_private.mesh_of_context_parallel().get_group(), x.device)
    return ranks.join(x, dim, _torch_private.balances_load())


def attend(
    program: Program,
    qkv: Any,
    arguments: Arguments,
    return_lse: bool,
    plan: Plan | None,
    group: Any,
    is_balanced: bool,
) -> Any:
    """This rank's shard of the results. `is_balanced` is the order of the `Chunks`."""
    if torch.compiler.is_compiling():
        eager = torch.compiler.disable(attend)  # type: ignore[no-untyped-call, unused-ignore]
        return eager(program, qkv, arguments, return_lse, plan, group, is_balanced)
    options, bind = split(arguments)
    _check(qkv, options)
    if program.is_unnormalized:
        raise Error("context parallelism does not take weights that are not normalised")
    is_packed, is_bshd = "cu_seqlens_q" in options, options.get("layout") == "bshd"
    q, k, v = (_computed_as(x, options) for x in qkv)
    tensors = {name: x for name, x in bind.items() if isinstance(x, Tensor)}
    trains = torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v, *tensors.values()))
    ranks = Ranks(group, q.device)
    queries, keys = _agree(ranks, (q, k, v), options, trains, is_balanced)
    if lacks_seed(options):
        options["dropout_state"] = ranks.gather(random_state(q.device))[0].to(q.device)
    elif isinstance(options.get("dropout_state"), Tensor):
        # The backward pass reads it again.
        options["dropout_state"] = options["dropout_state"].clone()

    call = SplitCall(Parts(program, options, queries, keys), ranks)
    with torch.no_grad(), torch.autocast(q.device.type, enabled=False):
        call.agree_on_visible((q, k, v), bind, plan)
    others = {name: x for name, x in bind.items() if name not in tensors}
    out, lse = _Attention.apply(call, others, tuple(tensors), q, k, v, *tensors.values())  # type: ignore[no-untyped-call, unused-ignore]
    if is_packed or is_bshd:
        out = out.transpose(1, 2).contiguous()
    if is_packed:
        out, lse = out[0], lse[0]
    return (out, lse) if return_lse else out


def _check(qkv: Any, options: Arguments) -> None:
    _native.check_options(options)
    for name in _UNSUPPORTED:
        if name in options:
            raise Error(f"context parallelism does not take {name}")
    if "lists.block_q" in options:
        raise Error("context parallelism does not take block lists")
    if any(getattr(options.get(name), "ndim", 0) == 3 for name in ("k_scale", "v_scale")):
        raise Error("context parallelism does not take a scale for each token")
    if options.get(MAX_SCORES):
        raise Error("context parallelism gives no statistics")
    if options.get("omit_sink"):
        raise Error("context parallelism does not take omit_sink")
    if ("cu_seqlens_q" in options) != ("cu_seqlens_kv" in options):
        raise Error("cu_seqlens_q and cu_seqlens_kv go together")
    rank = 3 if "cu_seqlens_q" in options else 4
    if not all(isinstance(x, Tensor) and x.ndim == rank for x in qkv):
        raise Error(f"q, k and v must be PyTorch tensors of {rank} dimensions")
    if any(x.is_nested or x.is_meta or type(x).__name__ == "DTensor" for x in qkv):
        raise Error("context parallelism takes each rank's own rows as plain CUDA or CPU tensors")


def _computed_as(x: Tensor, options: Arguments) -> Tensor:
    """As [batch, heads, length, dim], in the dtype of the kernels. A packed batch is one row."""
    dtype = options.get("dtype")
    x = x.to(TYPES[dtype.replace("fp", "f")]) if dtype else autocast(x)
    if x.ndim == 3:
        return x[None].transpose(1, 2)
    return x.transpose(1, 2) if options.get("layout") == "bshd" else x


def _agree(
    ranks: Ranks, qkv: Any, options: Arguments, trains: bool, is_balanced: bool
) -> tuple[Chunks, Chunks]:
    """Finds the whole lengths, and refuses on every rank what would make their messages differ."""
    q, k, v = qkv
    kinds = [(*x.shape[:2], x.shape[3], x.dtype) for x in qkv]
    own = digest(kinds, trains, options.get("align") == "end", lacks_seed(options))
    told = ranks.gather_numbers([own, *(x.shape[2] for x in qkv)])
    digests, q_lens, k_lens, v_lens = map(list, zip(*told, strict=True))
    if len(set(digests)) > 1:
        raise Error(
            "the ranks' calls must agree in dtype, batch size, heads, head sizes, align, dropout"
            " and whether they need gradients"
        )
    if k_lens != v_lens:
        raise Error(f"the ranks' lengths of v are {v_lens}, but those of k are {k_lens}")
    if not q.dtype == k.dtype == v.dtype:
        raise Error(f"q, k and v must have one dtype, not {q.dtype}, {k.dtype} and {v.dtype}")
    return Chunks.from_shards(q_lens, "q", is_balanced), Chunks.from_shards(
        k_lens, "k", is_balanced
    )


class _Attention(torch.autograd.Function):  # type: ignore[misc, unused-ignore]
    @staticmethod
    def forward(
        ctx: Any, call: SplitCall, others: dict[str, Any], names: tuple[str, ...], *inputs: Tensor
    ) -> Any:
        q, k, v, *values = inputs
        with torch.autocast(q.device.type, enabled=False):
            merged = call.forward(q, k, v, others | dict(zip(names, values, strict=True)))
        ctx.call, ctx.others, ctx.names = call, others, names
        ctx.huge = call.huge_chunks(merged) if any(ctx.needs_input_grad) else None
        ctx.save_for_backward(*merged, *inputs)
        ctx.set_materialize_grads(False)
        return merged.out().to(q.dtype), merged.lse()

    @staticmethod
    @first_order
    def backward(ctx: Any, saved: Any, dout: Tensor | None, dlse: Tensor | None) -> Any:
        merged, (q, k, v, *values) = Merged(*saved[:3]), saved[3:]
        bound = dict(zip(ctx.names, values, strict=True))
        needs = zip(ctx.names, ctx.needs_input_grad[6:], strict=True)
        learned = tuple(name for name, is_needed in needs if is_needed)
        dout = torch.zeros_like(merged.sums, dtype=q.dtype) if dout is None else dout
        with torch.autocast(q.device.type, enabled=False):
            found = ctx.call.backward(
                [q, k, v, dout, dlse], merged, ctx.huge, ctx.others | bound, learned
            )
        of_learned = dict(zip(learned, found[3:], strict=True))
        # Autograd rounds each to its input's dtype.
        return None, None, None, *found[:3], *(of_learned.get(name) for name in ctx.names)
