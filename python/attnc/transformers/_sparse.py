"""Adds the keys that a sparse model has chosen for each query to a layer's program, as lists."""

from typing import Any

import torch

from attnc._native import Error
from attnc.transformers._extended import Extended
from attnc.transformers._indexers import ChosenBlocks
from attnc.transformers._mask import MODEL_MASK, Mask
from attnc.transformers._source import LayerSource


def add_keys(program: LayerSource, indices: Any) -> None:
    """`indices` is [batch, queries, any], or has heads before the queries."""
    is_shared = isinstance(indices, torch.Tensor) and indices.ndim == 3
    program.add_lists("indices", indices[:, None] if is_shared else indices, 1)


def add_blocks(program: LayerSource, module: Any, blocks: Any, has_mask: bool) -> None:
    size = getattr(getattr(module, "indexer", None), "block_size", None)
    if not isinstance(size, int):
        raise Error("block_indices needs the size of a block, as the layer's indexer.block_size")
    if isinstance(blocks, ChosenBlocks):
        _add_counts(program, blocks.counts)
        blocks = blocks.indices
    elif not has_mask:
        raise Error(
            "attnc refuses block_indices without a mask: it cannot tell which keys of a block are"
            ' padding; use attn_implementation="eager"'
        )
    program.add_lists("block_indices", blocks, size)


def _add_counts(program: LayerSource, counts: torch.Tensor) -> None:
    queries, keys = program.shape[2:]
    slots, unused = counts.shape[1] - 1, -counts[0, 0]
    # A static cache's unused rows come after every query, so any answer does for them.
    places = (torch.arange(keys, device=counts.device) + unused).clamp(max=slots - 1)
    program.capture("is_real", counts.diff()[:, places] > 0, "batch, kv_len")
    program.capture_number("first", (slots - queries - unused).int())
    program.conditions.append("kv <= layer_first + q and layer_is_real[b, kv]")


def add_extended(program: LayerSource, module: Any, extended: Extended) -> None:
    """In a layer whose compressor has an indexer, the columns show only the keys that it chose."""
    mask, columns = extended.mask, extended.columns
    shape = (*mask.shape[:3], mask.shape[3] + columns.shape[3])
    if shape != (program.shape[0], 1, *program.shape[2:]):
        raise Error(f"attention_mask has shape {list(shape)}, but the scores {list(program.shape)}")
    program.capture_number("own", mask.shape[3])
    program.masks_by_tensor = True
    indexer = getattr(getattr(module, "compressor", None), "indexer", None)
    most, lowest = getattr(indexer, "index_topk", None), torch.finfo(columns.dtype).min
    if most is not None and mask.window is not None:
        values, chosen = columns.detach().topk(min(most, columns.shape[3]), sorted=False)
        chosen = torch.where(values > lowest, chosen.int() + mask.shape[3], -1)
        program.add_lists("indices", torch.cat([_windows(mask, mask.window), chosen], -1), 1)
        further = "True"
    else:
        sizes, index = "batch, q_len, layer_further", "[b, q, max(kv - layer_own, 0)]"
        program.capture("is_seen", columns[:, 0] > lowest, sizes)
        program.capture("column", columns[:, 0], sizes)
        program.score += f" + (0.0 if kv < layer_own else layer_column{index})"
        further = f"layer_is_seen{index}"
    own = "True" if mask.visible is None else f"{MODEL_MASK}(b, h, q, min(kv, layer_own - 1))"
    program.conditions.append(f"({own} if kv < layer_own else {further})")


def _windows(mask: Mask, window: int) -> torch.Tensor:
    """[batch, 1, queries, any]: each query's own key and those before it."""
    batch, _, queries, keys = mask.shape
    own = torch.arange(queries, dtype=torch.int32, device=mask.device) + mask.first_query()
    behind = torch.arange(min(window, keys), dtype=torch.int32, device=mask.device)
    return torch.sub(own[:, None], behind).expand(batch, 1, -1, -1)
