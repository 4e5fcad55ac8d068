"""A layer's program: the model's mask, then what the layer adds."""

import math
from typing import Any

import torch

from attnc import _contexts, _parallel
from attnc._native import Error
from attnc._options import BlockLists
from attnc.transformers._mask import Mask

_TYPES = {torch.bool: "bool", torch.bfloat16: "bf16", torch.float16: "f16"}
_INTEGERS = torch.int8, torch.int16, torch.int32, torch.int64


class LayerSource:
    """Text by parts. Its own names begin with `layer_`, to differ from a traced mask's."""

    def __init__(self, shape: tuple[int, int, int, int]) -> None:
        self.shape = shape
        """Batch, heads, queries and keys."""
        self.text, self.score = "", "s"
        self.conditions: list[str] = []
        self.bindings: dict[str, Any] = {}
        self.masks_by_tensor = False
        """Whether the layer has lists, or a condition of its own that reads a tensor."""
        self.lists: tuple[int, torch.Tensor] | None = None
        """The keys in a block, and each query's blocks."""

    def capture(self, name: str, tensor: torch.Tensor, sizes: str, dtype: str = "") -> None:
        self.text += f"layer_{name}: {dtype or _TYPES.get(tensor.dtype, 'f32')}[{sizes}]\n"
        self.bindings[f"layer_{name}"] = tensor

    def capture_number(self, name: str, value: int | torch.Tensor) -> None:
        self.text += f"layer_{name}: i32\n"
        self.bindings[f"layer_{name}"] = value

    def at_pair(self, name: str, tensor: torch.Tensor) -> str:
        """Reads a tensor that broadcasts against the scores."""
        shape = (1,) * (4 - tensor.ndim) + tuple(tensor.shape)
        if shape[-1] > self.shape[3]:  # a mask may cover a whole static cache
            tensor, shape = tensor[..., : self.shape[3]], (*shape[:-1], self.shape[3])
        if len(shape) > 4 or any(n != 1 and n != m for n, m in zip(shape, self.shape)):  # noqa: B905
            raise Error(f"{name} has shape {list(shape)}, but the scores have {list(self.shape)}")
        # A constant index tells the planner that sequences or heads share their tiles.
        sequences, b = ("1", "0") if shape[0] == 1 else ("batch", "b")
        heads, h = ("1", "0") if shape[1] == 1 else ("heads", "h")
        whole = (*shape[:2], *self.shape[2:])
        tensor = tensor if tensor.shape == whole else tensor.expand(whole)
        self.capture(name, tensor, f"{sequences}, {heads}, q_len, kv_len")
        return f"layer_{name}[{b}, {h}, q, kv]"

    def add_prepared_mask(self, mask: torch.Tensor) -> None:
        if mask.dtype != torch.bool and not mask.is_floating_point():
            raise Error(f"a prepared attention_mask must be bool or float, not {mask.dtype}")
        self.masks_by_tensor = True
        visible = self.at_pair("attention_mask", mask.detach())
        if mask.dtype == torch.bool:
            self.conditions.append(visible)
            return
        hidden = max(torch.finfo(mask.dtype).min, torch.finfo(torch.float32).min)
        self.conditions.append(f"not {visible} <= {hidden!r}")
        self.score += f" + {self.at_pair('mask_term', mask)}"

    def add_flags(self, is_causal: bool, window: int | tuple[int, int] | None) -> None:
        """With FlashAttention's meanings, for a layer that was given no mask."""
        behind = "q + kv_len - q_len - kv"
        if is_causal:
            self.conditions.append(f"{behind} >= 0")
        if isinstance(window, tuple):
            for distance, most in zip((behind, f"-({behind})"), window, strict=True):
                if most >= 0:
                    self.conditions.append(f"{distance} <= {int(most)}")
        elif window is not None:
            self.conditions.append(f"abs({behind}) < {int(window)}")

    def add_sequences(self, starts_q: Any, starts_kv: Any) -> None:
        batch, _, queries, keys = self.shape
        if starts_q is None or starts_kv is None:
            raise Error("cu_seq_lens_q and cu_seq_lens_k go together")
        if queries != keys and self.conditions:
            raise Error(
                f"cu_seq_lens with a mask needs as many queries as keys, not {queries} and {keys}"
            )
        of_queries = _sequence_ids(starts_q, batch, queries)
        is_same = starts_kv is starts_q and queries == keys
        self._keep_apart(
            of_queries, of_queries if is_same else _sequence_ids(starts_kv, batch, keys)
        )

    def add_documents(self, position_ids: torch.Tensor, mask: Mask | None, is_causal: bool) -> None:
        """As "flash_attention_2": in one row without padding, each lowest position starts one.

        It does not look whether there are several, since that would wait for the device.
        """
        batch, _, queries, keys = self.shape
        if batch != 1 or queries < 2 or position_ids.shape != (1, queries):
            return
        if queries != keys and not is_causal:  # the keys are another text's
            return
        if _contexts.in_context_parallel():
            position_ids = _parallel.whole_in_context(position_ids, 1)
        is_start = position_ids == position_ids.min()
        if mask is not None and mask.is_unpadded is not None:
            is_start = is_start & mask.is_unpadded.to(is_start.device)
        of_queries = of_keys = is_start.cumsum(1, dtype=torch.int32)
        if queries != keys:
            # Keys in the cache go with the first query, and its unused rows with the last.
            first = keys - queries if mask is None else mask.first_query()
            nearest = torch.arange(keys, device=of_queries.device) - first
            of_keys = of_queries[:, nearest.clamp(0, queries - 1)]
        self._keep_apart(of_queries, of_keys)

    def _keep_apart(self, of_queries: torch.Tensor, of_keys: torch.Tensor) -> None:
        self.capture("q_sequence", of_queries, "batch, q_len", "i32")
        self.capture("kv_sequence", of_keys, "batch, kv_len", "i32")
        self.conditions.append("layer_q_sequence[b, q] == layer_kv_sequence[b, kv]")
        self.masks_by_tensor = True

    def add_lists(self, name: str, indices: Any, size: int) -> None:
        """Hides all but each query's listed blocks of `size` keys."""
        batch, _, queries, _ = self.shape
        if not isinstance(indices, torch.Tensor) or indices.dtype not in _INTEGERS:
            raise Error(f"{name} must be a tensor of signed integers")
        shape = list(indices.shape)
        if len(shape) != 4 or shape[0] not in (1, batch) or shape[2] != queries:
            raise Error(f"{name} has shape {shape}, not [{batch} or 1, heads, {queries}, any]")
        if self.lists is not None:
            raise Error(f"the layer has two choices of keys, one of them in {name}")
        if indices.dtype == torch.int64:  # which a call would wait for the device to check
            indices = indices.clamp(-1, 2**31 - 1)
        self.lists, self.masks_by_tensor = (size, indices.int()), True

    def block_lists(self) -> BlockLists | None:
        if self.lists is None:
            return None
        size, indices = self.lists
        if self.conditions:
            return BlockLists((1, size), partial_indices=indices)
        return BlockLists((1, size), full_indices=indices)

    def add_softcap(self, cap: float | None) -> None:
        if cap is not None:
            if not 0 < cap < math.inf:
                raise Error(f"softcap must be positive and finite, not {cap}")
            self.score = f"{float(cap)!r} * tanh(s / {float(cap)!r})"

    def add_sinks(self, of_heads: torch.Tensor | None, of_queries: Any = None) -> None:
        if of_queries is None:
            if of_heads is not None:
                flat = of_heads if of_heads.ndim == 1 else of_heads.flatten()
                self.capture("s_aux", flat, "heads")
                self.text += "def sink(b, h):\n    return layer_s_aux[h]\n"
            return
        if of_queries.shape != (shape := (*self.shape[:3], 1)):
            raise Error(f"sinks has shape {list(of_queries.shape)}, not {list(shape)}")
        sinks = of_queries[..., 0]
        if of_heads is not None:
            sinks = torch.logaddexp(sinks.float(), of_heads.float().view(-1, 1))
        self.capture("sinks", sinks, "batch, heads, q_len")
        self.text += "def sink(b, h, q):\n    return layer_sinks[b, h, q]\n"

    def outrank_block_lists(self) -> None:
        """A block that is listed as full skips the mask, so the layer's own conditions move out."""
        if own := " and ".join(self.conditions[1:]):
            self.conditions, self.score = self.conditions[:1], f"{self.score} if {own} else -inf"

    def source(self) -> str:
        text = self.text
        if self.conditions:
            text += f"def mask(b, h, q, kv):\n    return {' and '.join(self.conditions)}\n"
        if self.score != "s":
            text += f"def score(s, b, h, q, kv):\n    return {self.score}\n"
        return text


def _sequence_ids(starts: torch.Tensor, batch: int, length: int) -> torch.Tensor:
    """`starts` counts the tokens of the whole batch, row after row."""
    tokens = torch.arange(batch * length, device=starts.device).view(batch, length)
    return torch.bucketize(tokens, starts, right=True, out_int32=True)
