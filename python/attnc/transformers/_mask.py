"""What transformers' mask interface gives the layers: a traced mask function, not a tensor."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from transformers import masking_utils

from attnc._native import Error
from attnc._plan import Plan
from attnc._torch_private import tree_map_only
from attnc._trace import trace
from attnc.transformers import _keywords
from attnc.transformers._extended import extended
from attnc.transformers._lazy import LazyTensor

MODEL_MASK = "model_mask"


class Mask(LazyTensor):
    """One forward pass's mask for all the layers of a kind, with the plan that they share.

    A model that computes with its mask gets the additive tensor that eager attention would have.
    """

    ndim = 4

    def __init__(
        self,
        shape: torch.Size,
        dtype: torch.dtype,
        device: torch.device,
        visible: Callable[..., Any] | None,
        use_vmap: bool,
        offsets: tuple[torch.Tensor, torch.Tensor] | None,
        is_unpadded: torch.Tensor | None,
    ) -> None:
        self.shape, self.dtype, self.device = shape, dtype, device
        self._made_on, self._use_vmap = device, use_vmap
        self.visible = visible
        """None if every pair is."""
        self.offsets = offsets
        """The positions of the first query and key. None if they are 0, or do not matter."""
        self.is_unpadded = is_unpadded
        """A 0-d bool, for one row of several queries that came with a padding mask."""
        self.traced: tuple[str, dict[str, Any]] | None = None
        """What `trace_mask` gives for `visible`. Under torch.compile the layers see to it."""
        self.plan: Plan | None = None
        """Only if nobody else can write to the tensors in `traced`."""
        self.window: int | None = None
        """If it is known, a query sees at most that many keys, which end at its own."""
        self._tensor: torch.Tensor | None = None

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        longer = extended(function, arguments, keywords or {})
        if longer is not None:
            return longer
        return super().__torch_function__(function, types, arguments, keywords)

    def evaluate(self) -> torch.Tensor:
        batch, _, queries, keys = self.shape
        dense: Any = masking_utils.eager_mask(batch, queries, keys, **self._keywords())
        return dense.to(self.device)  # type: ignore[no-any-return, unused-ignore]

    def _keywords(self) -> dict[str, Any]:
        """For a function of transformers' mask interface."""
        return {
            "mask_function": self.visible or masking_utils.bidirectional_mask_function,
            "dtype": self.dtype,
            "device": self._made_on,
            "use_vmap": self._use_vmap,
        }

    def tensor(self) -> torch.Tensor:
        if self._tensor is None:
            warnings.warn(
                "this model needs its attention mask as a tensor, so attnc builds a dense one;"
                " layers that do not use transformers' attention interface do not run on attnc",
                stacklevel=1,
            )
            self._tensor = self.evaluate()
        return self._tensor

    def first_query(self) -> Any:
        """Its place among the keys."""
        return 0 if self.offsets is None else self.offsets[0] - self.offsets[1]

    def to(self, *arguments: Any, **keywords: Any) -> Any:
        """A model that is spread over devices moves each layer's arguments."""
        like = torch.empty(0, dtype=self.dtype, device=self.device).to(*arguments, **keywords)
        if like.dtype != self.dtype:
            return self.tensor().to(*arguments, **keywords)
        if like.device == self.device:
            return self
        parts = self.offsets, self.is_unpadded, self.traced
        *rest, traced = tree_map_only(torch.Tensor, lambda x: x.to(like.device), parts)
        moved = Mask(self.shape, self.dtype, self._made_on, self.visible, self._use_vmap, *rest)
        moved.device, moved.traced, moved.plan = like.device, traced, self.plan and Plan()
        moved.window = self.window
        return moved

    def __getitem__(self, index: Any) -> Any:
        """A model that drops its first queries halfway, as Gemma 4 does, keeps a traced mask."""
        if _drops_heads(index):  # for an indexer, whose own scores are several times as large
            return self.evaluate()[index]
        first = _first_row(index)
        if first is None:
            return self.tensor()[index]
        if first == 0:
            return self
        batch, _, queries, keys = self.shape
        first = min(first, queries) if first > 0 else max(queries + first, 0)
        rest = make_mask(batch, queries - first, keys, first, **self._keywords()).to(self.device)
        rest.is_unpadded = self.is_unpadded
        if self.offsets is not None:
            rest.offsets = self.offsets[0] + first, self.offsets[1]
        return rest

    def __deepcopy__(self, memo: Any) -> "Mask":
        """Nothing changes what a mask means."""
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Its functions cannot be pickled, so it comes back as the tensor."""
        return self.evaluate().__reduce_ex__(protocol)  # type: ignore[no-untyped-call, unused-ignore]


def _drops_heads(index: Any) -> bool:
    """Whether it is [:, 0, :, :]."""
    if not isinstance(index, tuple) or not all(isinstance(part, (int, slice)) for part in index):
        return False
    return index == (slice(None), 0, slice(None), slice(None))


def _first_row(index: Any) -> int | None:
    """The `n` of [:, :, n:, :], or None for an index of any other form."""
    if not isinstance(index, tuple) or len(index) not in (3, 4):
        return None
    for axis, part in enumerate(index):
        if not isinstance(part, slice) or part.stop is not None or part.step is not None:
            return None
        if part.start is not None and (axis != 2 or not isinstance(part.start, int)):
            return None
    return index[2].start or 0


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
    **others: Any,
) -> Any:
    """Never waits for the device, so it does not look whether any token is padding."""
    _keywords.check(others, _keywords.OF_MASK)
    if isinstance(attention_mask, Mask):  # `generate` makes a static cache's mask ahead
        return attention_mask
    device, padding, offsets, is_unpadded = torch.device(device), None, None, None
    if attention_mask is not None:
        if attention_mask.ndim != 2:
            raise Error(f"attention_mask must have 2 or 4 dimensions, not {attention_mask.ndim}")
        whole: Any = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
        in_call = whole[:, kv_offset : kv_offset + kv_length].bool().expand(batch_size, -1)
        # A copy, whose strides are the same at each step of a static cache.
        padding = in_call.clone(memory_format=torch.contiguous_format)
        if batch_size == 1 and q_length > 1:
            is_unpadded = attention_mask[:, -kv_length:].bool().all()
    sees_all = mask_function is masking_utils.bidirectional_mask_function
    if not sees_all and (isinstance(q_offset, torch.Tensor) or q_offset or kv_offset):
        offsets = _on_device(q_offset, device), _on_device(kv_offset, device)
    visible = _in_call(mask_function, offsets, padding)
    shape = torch.Size((batch_size, 1, q_length, kv_length))
    mask = Mask(shape, dtype, device, visible, use_vmap, offsets, is_unpadded)
    if others.get("allow_is_causal_skip"):  # Nothing but padding is added to the causal mask.
        mask.window = others.get("local_size")
    if sees_all and padding is None:
        mask.visible = None
    elif not torch.compiler.is_dynamo_compiling():
        _trace_now(mask, visible, (padding, *(offsets or ())))
    return mask


def _trace_now(mask: Mask, visible: Callable[..., Any], own: tuple[Any, ...]) -> None:
    """Copies the tensors that are not the mask's `own`, so that its plan cannot go stale."""
    try:
        source, bindings = trace_mask(visible, mask.device)
    except Error as error:
        warnings.warn(f"attnc builds a dense attention mask: {error}", stacklevel=1)
        dense = mask.evaluate() == 0
        source, bindings = trace_mask(lambda b, h, q, kv: dense[b, 0, q, kv], mask.device)
        own = (dense,)

    def private(x: torch.Tensor) -> torch.Tensor:
        if x.is_inference():  # a plan takes only tensors that have version counters
            with torch.inference_mode(False):
                return x.detach().clone()
        return x if any(x is mine for mine in own) else x.detach().clone()

    mask.traced = source, tree_map_only(torch.Tensor, private, bindings)
    # Each replay of a CUDA graph would write to the copies.
    if mask.device.type != "cuda" or not torch.cuda.is_current_stream_capturing():
        mask.plan = Plan()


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
