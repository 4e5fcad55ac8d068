"""The function that transformers calls for each attention layer."""

import functools
from typing import Any

import torch
from torch.nn.attention.flex_attention import BlockMask

from attnc import _dispatch, _statistics
from attnc._native import Error
from attnc._options import flatten
from attnc._statistics import StatsRequest
from attnc.flex import _masks as block_masks
from attnc.transformers import _compiled, _keywords, _paged, _sparse
from attnc.transformers._chunks import Chunk, is_chunked
from attnc.transformers._extended import Extended
from attnc.transformers._indexers import ChosenBlocks, ChosenKeys
from attnc.transformers._mask import MODEL_MASK, Mask, trace_mask
from attnc.transformers._source import LayerSource


def attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any,
    *,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | tuple[int, int] | None = None,
    softcap: float | None = None,
    position_bias: torch.Tensor | None = None,
    s_aux: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    cu_seq_lens_q: torch.Tensor | None = None,
    cu_seq_lens_k: torch.Tensor | None = None,
    position_ids: torch.Tensor | None = None,
    indices: torch.Tensor | None = None,
    block_indices: torch.Tensor | ChosenBlocks | None = None,
    deterministic: bool | None = None,
    output_attentions: bool | None = None,
    **others: Any,
) -> tuple[Any, Any]:
    """Takes [batch, heads, length, dim], and gives [batch, length, heads, dim] and any weights."""
    if "write_index" in others:
        others |= {"cu_seq_lens_q": cu_seq_lens_q, "cu_seq_lens_k": cu_seq_lens_k, "s_aux": s_aux}
        others |= {"scaling": scaling, "sliding_window": sliding_window, "softcap": softcap}
        others |= {"position_bias": position_bias, "sinks": sinks}
        others |= {"output_attentions": output_attentions}
        others |= {"indices": indices, "block_indices": block_indices}
        paged = _paged.uncompiled if "k_cache" in others else _paged.attention
        return paged(module, query, key, value, dropout=dropout, **others)
    _keywords.check(others, _keywords.OF_LAYER)
    if query.shape[0] != key.shape[0]:  # as when a whole batch shares learned queries
        batch = key.shape[0] if query.shape[0] == 1 else query.shape[0]
        query, key, value = (
            x.expand(batch, -1, -1, -1) if x.shape[0] == 1 else x for x in (query, key, value)
        )
    batch, heads, queries, _ = query.shape
    program, mask = LayerSource((batch, heads, queries, key.shape[2])), attention_mask
    program.add_softcap(softcap)
    if position_bias is not None:
        program.score += f" + {program.at_pair('position_bias', position_bias)}"

    is_causal = bool(getattr(module, "is_causal", False) if is_causal is None else is_causal)
    traced = mask if isinstance(mask, Mask) else None
    needs_flags = mask is None and not isinstance(block_indices, ChosenBlocks)
    if mask is not None:
        if isinstance(mask, ChosenKeys) and indices is mask.indices:
            indices = None
        mask = _add_mask(program, module, mask)
    elif needs_flags:
        program.add_flags(is_causal, sliding_window)
    if indices is not None:
        _sparse.add_keys(program, indices)
    if block_indices is not None:
        _sparse.add_blocks(program, module, block_indices, attention_mask is not None)
    if cu_seq_lens_q is not None or cu_seq_lens_k is not None:
        program.add_sequences(cu_seq_lens_q, cu_seq_lens_k)
    elif position_ids is not None and (needs_flags or traced is not None):
        program.add_documents(position_ids, traced, is_causal)
    program.add_sinks(s_aux, sinks)

    # This layout makes the output contiguous as the model wants it, whatever the order of Q.
    options: dict[str, Any] = {"layout": "bshd", "scale": scaling}
    if dropout:
        options["dropout"] = dropout
    if deterministic:
        options["deterministic"] = True
    is_plain = mask is None and not (output_attentions or program.source() or program.lists)
    if is_plain and batch == 1 and queries == key.shape[2] and _may_wait(module):
        return Chunk((query, key, value), options), None

    qkv = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    out, weights = _run(program, mask, qkv, options, bool(output_attentions))
    return out.contiguous(), weights


def _add_mask(program: LayerSource, module: torch.nn.Module, mask: Any) -> Any:
    """Gives the mask that has the program's MODEL_MASK, if any has."""
    if isinstance(mask, Mask) and mask.shape != (program.shape[0], 1, *program.shape[2:]):
        mask = mask.tensor()  # it may yet broadcast
    if isinstance(mask, Mask):
        if mask.visible is not None:
            program.conditions.append(f"{MODEL_MASK}(b, h, q, kv)")
    elif isinstance(mask, BlockMask):
        program.conditions.append(f"{MODEL_MASK}(b, h, q, kv)")
    elif isinstance(mask, torch.Tensor):
        program.add_prepared_mask(mask)
    elif isinstance(mask, ChosenKeys):
        _sparse.add_keys(program, mask.indices)
    elif isinstance(mask, Extended):
        _sparse.add_extended(program, module, mask)
        return mask.mask
    else:
        raise Error(f"attention_mask must be a tensor or a BlockMask, not a {type(mask).__name__}")
    return mask


def _may_wait(module: torch.nn.Module) -> bool:
    layer: Any = type(module)
    return not torch.compiler.is_compiling() and is_chunked(layer)


def _run(
    program: LayerSource,
    mask: Any,
    qkv: tuple[Any, Any, Any],
    options: dict[str, Any],
    wants_weights: bool,
) -> tuple[Any, Any]:
    visible, traced, plan = None, None, None
    if (chosen := program.block_lists()) is not None:
        if isinstance(mask, BlockMask):
            raise Error("a layer with indices or block_indices takes no BlockMask")
        options = flatten({**options, "block_lists": chosen}, None)
    if isinstance(mask, Mask):
        visible, traced = mask.visible, mask.traced
        # The caller may refill its tensors unseen, so a plan is shared only if none is in it.
        if not program.masks_by_tensor and not torch.compiler.is_compiling():
            plan = mask.plan
    elif isinstance(mask, BlockMask):
        visible, lists = block_masks.parts_of(mask, *program.shape[2:])
        if lists is not None:
            options = flatten({**options, "block_lists": lists}, None)
            program.outrank_block_lists()
        plan = None if torch.compiler.is_compiling() else block_masks.plan_of(mask)
    source, bindings = program.source(), program.bindings
    if visible is not None:
        if traced is None:
            if torch.compiler.is_dynamo_compiling():
                if wants_weights:  # Dynamo then runs the layer eagerly, if it may
                    raise Error("output_attentions cannot be part of a compiled graph")
                return _compiled.attend(visible, source, qkv, bindings, options)[0], None
            traced = trace_mask(visible, qkv[0].device)
            if isinstance(mask, Mask):  # it has left a compiled region
                mask.traced = traced
        source, bindings = traced[0] + source, {**traced[1], **bindings}
    if not wants_weights:
        return _dispatch.attend(source, *qkv, plan=plan, bind=bindings, **options), None
    out, lse = _dispatch.attend(source, *qkv, return_lse=True, plan=plan, bind=bindings, **options)
    run, request = functools.partial(_dispatch.statistics, source), StatsRequest(weights=True)
    stats = _statistics.statistics(run, *qkv[:2], lse, flatten(options, bindings), request)
    return out, stats.weights.to(out.dtype)
