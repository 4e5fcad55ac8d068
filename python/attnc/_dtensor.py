"""DTensors: each rank attends to its own sequences and heads. Dynamo traces this file."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from attnc import _parallel, _rewrite, _torch_private
from attnc._kernel import by_key
from attnc._native import Error
from attnc._options import BOUND, LISTS, Arguments, lacks_seed, parameter_of
from attnc._plan import Plan
from attnc._torch import random_state

_PER_SEQUENCE = ("q_offset", "kv_offset", "q_whole_len", "kv_whole_len")
_SCALES = {"q_scale": "heads", "k_scale": "kv_heads", "v_scale": "kv_heads"}


class _Split:
    """What each dimension of the mesh divides: "batch", "heads", or nothing.

    It follows Q where that gives equal shards of whole groups of heads.
    """

    def __init__(self, q: Any, k: Any, arguments: Arguments, can_divide: bool) -> None:
        is_packed = arguments.get("cu_seqlens_q") is not None
        is_paged = arguments.get("page_table") is not None
        heads_first = not is_packed and arguments.get("layout") != "bshd"
        keys_heads_first = arguments.get("page_layout") == "hnd" if is_paged else heads_first
        self.mesh = q.device_mesh
        self.q_heads, self.kv_heads = (1 if heads_first else -2), (1 if keys_heads_first else -2)
        self.length, self.lse_heads = 2 if heads_first else 1 - is_packed, 1 - is_packed
        self.whole = {
            "batch": arguments["cu_seqlens_q"].shape[0] - 1 if is_packed else q.shape[0],
            "heads": q.shape[self.q_heads],
            "kv_heads": k.shape[self.kv_heads],
        }
        self.own, self.first = dict(self.whole), dict.fromkeys(self.whole, 0)
        self.divided: list[tuple[str, ...]] = []
        for axis, placement in enumerate(q.placements):
            ranks, sizes = self.mesh.size(axis), self._wanted(placement, is_packed or is_paged)
            if not can_divide or any(self.own[size] % ranks != 0 for size in sizes):
                sizes = ()
            for size in sizes:
                self.own[size] //= ranks
                self.first[size] += self.mesh.get_local_rank(axis) * self.own[size]
            self.divided.append(sizes)

    def _wanted(self, placement: Any, has_tables: bool) -> tuple[str, ...]:
        if placement.is_replicate():
            return ()
        if placement == Shard(0) and not has_tables:
            return ("batch",)
        # Every rank can have the one head of K and V.
        return ("heads",) if self.own["kv_heads"] == 1 else ("heads", "kv_heads")

    def placements(self, ndim: int, size: str, heads: int, shared: Any) -> list[Any]:
        """Of a tensor with `size` heads at `heads`. `shared` is for one that all shards read."""
        found: list[Any] = []
        for sizes in self.divided:
            if "batch" in sizes:
                found.append(Shard(0))
            elif size in sizes:
                found.append(Shard(heads % ndim))
            else:
                found.append(shared if sizes else Replicate())
        return found

    def matrix(self, x: Any, size: str, heads: int) -> Any:
        if x is None:
            return None
        moved = x.redistribute(placements=self.placements(x.ndim, size, heads, Replicate()))
        return moved.to_local(grad_placements=self.placements(x.ndim, size, heads, Partial()))

    def parameter(self, x: Any) -> Any:
        """The whole tensor. Its gradient is the sum of the shards'."""
        if not isinstance(x, DTensor):
            if not (isinstance(x, Tensor) and x.requires_grad):
                return x
            x = DTensor.from_local(x, self.mesh, [Replicate()] * self.mesh.ndim)
        if x.device_mesh != self.mesh:
            raise Error("a bound DTensor must be on the mesh of q")
        return x.full_tensor(
            grad_placements=[Partial() if y else Replicate() for y in self.divided]
        )

    def option(self, name: str, x: Any) -> Any:
        """This rank's part of one that is given for each sequence or head."""
        x = x.full_tensor() if isinstance(x, DTensor) else x
        if name in _SCALES:
            sizes = ["batch", _SCALES[name]]
        elif name in _PER_SEQUENCE:
            sizes = ["batch"]
        elif name.startswith(LISTS):
            is_by_key_head = getattr(x, "ndim", 0) > 1 and x.shape[1] == self.whole["kv_heads"] > 1
            sizes = ["batch", "kv_heads" if is_by_key_head else "heads"]
        else:
            return x
        if x is None or isinstance(x, (int, float)):
            return x
        x = torch.as_tensor(x)
        for axis, size in enumerate(sizes[max(len(sizes) - x.ndim, 0) :]):
            if x.shape[axis] == self.whole[size]:
                x = x.narrow(axis, self.first[size], self.own[size])
            elif x.shape[axis] != 1:
                raise _wrong_size(name, axis, x.shape[axis], size, self.whole[size])
        return x

    def dropout(self, arguments: Arguments, device: torch.device) -> Arguments:
        """Replicas must drop the same weights, and shards must not."""
        shard = (self.first["batch"] * self.whole["heads"] + self.first["heads"]) << 32
        state = arguments.get("dropout_state")
        if lacks_seed(arguments):
            drawn = [Partial("max")] * self.mesh.ndim
            state = DTensor.from_local(random_state(device), self.mesh, drawn).full_tensor()
        if state is None:
            return {"dropout_offset": (arguments.get("dropout_offset") or 0) ^ shard}
        state = torch.as_tensor(state)
        return {"dropout_state": state ^ torch.arange(2, device=state.device) * shard}


def _wrong_size(name: str, axis: int, given: int, size: str, whole: int) -> Error:
    return Error(
        f"dimension {axis} of '{name}' is {given}, but {size} is {whole};"
        " with DTensors, a plain tensor must be whole, and not this rank's part"
    )


@torch.compiler.assume_constant_result  # type: ignore[misc, untyped-decorator, unused-ignore]
def _rewritten(key: str) -> Any:
    """The text, its prefix, and the dimensions to check. None for a bundle, which has no text."""
    program = by_key(key)
    if program.bundle:
        return None
    dimensions = tuple(
        (name, axis, size)
        for name, parameter in program.parameters.items()
        for axis, size in enumerate(parameter.sizes)
        if size in _rewrite.SIZES
    )
    return *_rewrite.for_batch_and_heads(program.source), dimensions


@torch.compiler.assume_constant_result  # type: ignore[misc, untyped-decorator, unused-ignore]
def _is_context_parallel() -> bool:
    return _torch_private.dtensors_are_context_parallel(DTensor)


def attend(
    call: Callable[..., Any],
    key: str,
    qkv: tuple[Any, Any, Any],
    arguments: Arguments,
    return_lse: bool,
    plan: Plan | None,
) -> Any:
    """`call` is `_dispatch.call`, to which the local tensors go."""
    (q, k, v), rewritten = qkv, _rewritten(key)
    _check(qkv)
    split = _Split(q, q if k is None else k, arguments, rewritten is not None)
    if Shard(split.length) in q.placements and _is_context_parallel():
        return _attend_by_length(key, qkv, split, arguments, return_lse, plan)

    local = {
        name: split.option(name, x) if parameter_of(name) is None else split.parameter(x)
        for name, x in arguments.items()
    }
    if any(split.divided):
        key, prefix, dimensions = rewritten
        _check_parameters(dimensions, local, split.whole)
        numbers = {"first_b": split.first["batch"], "first_h": split.first["heads"], **split.whole}
        local.update({BOUND + prefix + name: x for name, x in numbers.items()})
    if arguments.get("dropout"):
        local.update(split.dropout(local, q.device))
    keys = [split.matrix(x, "kv_heads", split.kv_heads) for x in (k, v)]
    queries = split.matrix(q, "heads", split.q_heads)
    results = call(key, queries, *keys, local, return_lse, plan, None)

    def joined(x: Tensor, heads: int) -> Any:
        placements = split.placements(x.ndim, "heads", heads, None)
        return DTensor.from_local(x, split.mesh, placements)

    out = joined(results[0] if return_lse else results, split.q_heads)
    if k is not None:
        out = out.redistribute(
            placements=[Replicate() if x.is_partial() else x for x in q.placements]
        )
    return (out, joined(results[1], split.lse_heads)) if return_lse else out


def _check(qkv: tuple[Any, Any, Any]) -> None:
    for name, x in zip("qkv", qkv, strict=True):
        if x is None:
            continue
        if not isinstance(x, DTensor):
            raise Error(
                f"a call with a DTensor needs q, k and v as DTensors, but {name} is not one"
            )
        if x.device_mesh != qkv[0].device_mesh:
            raise Error(f"{name} and q must be on one mesh")
        if x.ndim < 3:
            raise Error(f"{name} must have 3 or 4 dimensions, not {x.ndim}")


def _check_parameters(dimensions: Any, arguments: Arguments, whole: dict[str, int]) -> None:
    for name, axis, size in dimensions:
        shape = getattr(arguments.get(BOUND + name, arguments.get(name)), "shape", ())
        given = shape[axis] if axis < len(shape) else whole[size]  # the call refuses its rank
        if given < whole[size] or (given > whole[size] and size != "batch"):
            raise _wrong_size(name, axis, given, size, whole[size])


@torch.compiler.disable  # type: ignore[misc, untyped-decorator, unused-ignore]
def _attend_by_length(
    key: str, qkv: Any, split: _Split, arguments: Arguments, return_lse: bool, plan: Plan | None
) -> Any:
    """PyTorch's context parallelism wraps each rank's rows so, whatever their order."""
    by_length = (Shard(split.length),)
    if any(x is not None and tuple(x.placements) != by_length for x in qkv):
        raise Error("context parallelism needs q, k and v sharded by length, on a mesh of its own")
    if any(isinstance(x, DTensor) for x in arguments.values()):
        raise Error("context parallelism takes only whole, plain tensors beside q, k and v")
    local = [None if x is None else x.to_local() for x in qkv]
    out, lse = _parallel.attend_in_context(key, local, arguments, True, plan, split.mesh)
    out = DTensor.from_local(out, split.mesh, by_length)
    return (out, DTensor.from_local(lse, split.mesh, [Shard(2)])) if return_lse else out
