"""What transformers' mask interface gives the layers: a traced mask function, not a tensor."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.utils._pytree import tree_map_only
from transformers import masking_utils

from attnc._capi import Error
from attnc._plan import Plan
from attnc._trace import trace

MODEL_MASK = "model_mask"


@dataclass(eq=False)
class Mask:
    """One forward pass's mask for all the layers of a kind, with the plan that they share.

    A model that computes with its mask gets the additive tensor that eager attention would have.
    """

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    visible: Callable[..., Any] | None
    """None if every pair is."""
    evaluate: Callable[[], torch.Tensor]
    traced: tuple[str, dict[str, Any]] | None
    """What `trace_mask` gives for `visible`. Under torch.compile the layers see to it."""
    plan: Plan
    sequences: tuple[Any, Any, dict[str, torch.Tensor]] | None = field(default=None, init=False)
    """The cu_seq_lens that a layer last gave, and the bindings made from them."""
    _tensor: torch.Tensor | None = field(default=None, init=False)
    ndim = 4

    def tensor(self) -> torch.Tensor:
        if self._tensor is None:
            warnings.warn(
                "this model needs its attention mask as a tensor, so attnc builds a dense one;"
                " layers that do not use transformers' attention interface do not run on attnc",
                stacklevel=1,
            )
            self._tensor = self.evaluate()
        return self._tensor

    def to(self, *arguments: Any, **keywords: Any) -> Any:
        """A model that is spread over devices moves each layer's arguments."""
        like = torch.empty(0, dtype=self.dtype, device=self.device).to(*arguments, **keywords)
        if like.dtype != self.dtype:
            return self.tensor().to(*arguments, **keywords)
        if like.device == self.device:
            return self
        return replace(
            self,
            device=like.device,
            plan=Plan(),
            traced=tree_map_only(torch.Tensor, lambda x: x.to(like.device), self.traced),
            evaluate=lambda: self.evaluate().to(like.device),
        )

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        arguments, keywords = tree_map_only(cls, cls.tensor, (arguments, keywords or {}))
        return function(*arguments, **keywords)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(torch.Tensor, name):
            raise AttributeError(name)
        return getattr(self.tensor(), name)


def _on_tensor(name: str) -> Callable[..., Any]:
    return lambda mask, *arguments: getattr(mask.tensor(), name)(*arguments)


# Python looks for operators on the class, past __getattr__.
for _name in "getitem neg add radd sub rsub mul rmul truediv eq ne lt le gt ge".split():
    setattr(Mask, f"__{_name}__", _on_tensor(f"__{_name}__"))


def _on_device(offset: Any, device: torch.device) -> torch.Tensor:
    """In device memory, so that a step of decoding changes neither a program nor a CUDA graph."""
    if isinstance(offset, torch.Tensor):  # a static cache's counter, which its layer will advance
        return offset.to(device, torch.int32, copy=True)
    return torch.full((), offset, dtype=torch.int32, device=device)


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: Any = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Any = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    use_vmap: bool = False,
    **_: Any,
) -> Any:
    """Never waits for the device, so it does not look whether any token is padding."""
    if isinstance(attention_mask, Mask):  # `generate` makes a static cache's mask ahead
        return attention_mask
    device, padding, offsets = torch.device(device), None, None
    if attention_mask is not None:
        if attention_mask.ndim != 2:
            raise Error(f"attention_mask must have 2 or 4 dimensions, not {attention_mask.ndim}")
        whole: Any = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
        in_call = whole[:, kv_offset : kv_offset + kv_length].bool().expand(batch_size, -1)
        # A copy, whose strides are the same at each step of a static cache.
        padding = in_call.clone(memory_format=torch.contiguous_format)
    sees_all = mask_function is masking_utils.bidirectional_mask_function
    if not sees_all and (isinstance(q_offset, torch.Tensor) or q_offset or kv_offset):
        offsets = _on_device(q_offset, device), _on_device(kv_offset, device)
    visible = _in_call(mask_function, offsets, padding)

    def evaluate() -> Any:
        sizes = batch_size, q_length, kv_length
        return masking_utils.eager_mask(
            *sizes, mask_function=visible, dtype=dtype, device=device, use_vmap=use_vmap
        )

    shape, traced = torch.Size((batch_size, 1, q_length, kv_length)), None
    if sees_all and padding is None:
        return Mask(shape, dtype, device, None, evaluate, None, Plan())
    if not torch.compiler.is_dynamo_compiling():
        try:
            source, bindings = trace_mask(visible, device)
        except Error as error:
            warnings.warn(f"attnc builds a dense attention mask: {error}", stacklevel=1)
            return evaluate()
        if torch.is_inference_mode_enabled():
            # A plan is shared only if what the mask reads has version counters, which these get.
            with torch.inference_mode(False):
                bindings = tree_map_only(torch.Tensor, torch.clone, bindings)
        traced = source, bindings
    return Mask(shape, dtype, device, visible, evaluate, traced, Plan())


def trace_mask(visible: Callable[..., Any], device: torch.device) -> tuple[str, dict[str, Any]]:
    """Text that defines MODEL_MASK, and its bindings."""
    source, bindings = trace(mask_mod=visible, device=device)
    source = source or "def mask(b, h, q, kv):\n    return True\n"
    return source.replace("def mask(", f"def {MODEL_MASK}("), bindings


def _in_call(
    function: Callable[..., Any], offsets: tuple[Any, Any] | None, padding: torch.Tensor | None
) -> Callable[..., Any]:
    """The mask by a call's own rows. Offsets stay inside it, as a bias is indexed without them."""
    if offsets is not None:
        function = masking_utils.add_offsets_to_mask_function(function, *offsets)
    if padding is None:
        return function
    return lambda b, h, q, kv: function(b, h, q, kv) & padding[b, kv]
