"""The function that transformers calls for each attention layer."""

import math
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from attnc import _dispatch
from attnc._capi import Error
from attnc._plan import Plan
from attnc.transformers import _compiled
from attnc.transformers._mask import MODEL_MASK, Mask, trace_mask
from attnc.transformers._source import LayerSource

_REFUSED = {
    "output_attentions": "it never forms the weights",
    "head_mask": "it does not scale heads",
    "block_indices": "it does not read a sparse model's chosen blocks",
    "cache": "it does not read the paged cache of continuous batching",
}
_plans_of_prepared_masks: Any = WeakIdKeyDictionary()


def _plan_of(mask: Any) -> Plan | None:
    if mask is None or torch.compiler.is_compiling():
        return None
    if isinstance(mask, Mask):
        return None if mask.visible is None else mask.plan
    plan: Plan = _plans_of_prepared_masks.setdefault(mask, Plan())
    return plan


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
    sliding_window: int | None = None,
    softcap: float | None = None,
    position_bias: torch.Tensor | None = None,
    s_aux: torch.Tensor | None = None,
    cu_seq_lens_q: torch.Tensor | None = None,
    cu_seq_lens_k: torch.Tensor | None = None,
    indices: torch.Tensor | None = None,
    deterministic: bool | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """Takes [batch, heads, length, dim], and gives [batch, length, heads, dim] with no weights."""
    for name, given in others.items():
        if name in _REFUSED and given is not None and given is not False:
            raise Error(f'attnc refuses {name}: {_REFUSED[name]}; use attn_implementation="eager"')
    batch, heads, queries, _ = query.shape
    program, mask = LayerSource((batch, heads, queries, key.shape[2])), attention_mask
    if softcap is not None:
        if not 0 < softcap < math.inf:
            raise Error(f"softcap must be positive and finite, not {softcap}")
        program.score = f"{float(softcap)!r} * tanh(s / {float(softcap)!r})"
    if position_bias is not None:
        program.score += f" + {program.at_pair('position_bias', position_bias)}"

    if isinstance(mask, Mask) and mask.shape != (batch, 1, queries, key.shape[2]):
        mask = mask.tensor()  # it may yet broadcast
    if isinstance(mask, Mask):
        if mask.visible is not None:
            program.conditions.append(f"{MODEL_MASK}(b, h, q, kv)")
    elif isinstance(mask, torch.Tensor):
        program.add_prepared_mask(mask)
    elif mask is None:
        is_causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
        program.add_flags(bool(is_causal), sliding_window)
    else:
        raise Error(f"attention_mask must be a tensor, not a {type(mask).__name__}")
    if cu_seq_lens_q is not None or cu_seq_lens_k is not None:
        program.add_sequences(cu_seq_lens_q, cu_seq_lens_k, mask)
    if indices is not None:
        program.add_chosen_keys(indices)
    if s_aux is not None:
        program.add_sinks(s_aux)

    # This layout makes the output contiguous as the model wants it, whatever the order of Q.
    qkv = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    options: dict[str, Any] = {"layout": "bshd", "scale": scaling}
    if dropout:
        options["dropout"] = dropout
    if deterministic:
        options["deterministic"] = True
    return _run(program, mask, qkv, options).contiguous(), None


def _run(
    program: LayerSource, mask: Any, qkv: tuple[Any, Any, Any], options: dict[str, Any]
) -> Any:
    source, bindings = program.source(), program.bindings
    if isinstance(mask, Mask) and mask.visible is not None:
        if mask.traced is None:
            if torch.compiler.is_dynamo_compiling():
                return _compiled.attend(mask.visible, source, qkv, bindings, options)
            mask.traced = trace_mask(mask.visible, mask.device)  # it has left a compiled region
        source, bindings = mask.traced[0] + source, {**mask.traced[1], **bindings}
    return _dispatch.attend(source, *qkv, plan=_plan_of(mask), bind=bindings, **options)
