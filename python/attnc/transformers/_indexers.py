"""Keeps sparse models from making a dense mask of their chosen keys, or dropping a part of it.

transformers has no registry for this. Each change leaves other implementations' models alone.
"""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any

import torch
from transformers import masking_utils

from attnc.transformers._lazy import LazyTensor
from attnc.transformers._mask import Mask

_BUILDER = "build_attention_mask_from_topk"


class ChosenKeys(LazyTensor):
    """A mask that shows each query the keys in `indices`, and no others."""

    def __init__(self, indices: torch.Tensor, evaluate: Callable[[], torch.Tensor]) -> None:
        self.indices, self._evaluate = indices, evaluate

    def tensor(self) -> torch.Tensor:
        return self._evaluate()


class ChosenBlocks:
    """`block_indices`, with the padding and causality that hold within the blocks."""

    def __init__(self, indices: torch.Tensor, counts: torch.Tensor) -> None:
        self.indices = indices
        self.counts = counts
        """[batch, any]: the real tokens up to each position, from 0 to the last query's. They
        follow one negative number for each unused row of a static cache."""


def install() -> None:
    if not hasattr(masking_utils, "create_compression_mask"):
        # In release 5.17, a layer extends its mask only `if isinstance(mask, torch.Tensor)`.
        _modeling("deepseek_v4").isinstance = _counting_masks_as_tensors
    if (build := getattr(masking_utils, _BUILDER, None)) is None:
        return
    lazy = _choosing_keys(build)
    for name, module in list(sys.modules.items()):  # Models import the function by its name.
        if name.startswith("transformers.") and module and vars(module).get(_BUILDER) is build:
            setattr(module, _BUILDER, lazy)
    indexer = _modeling("minimax_m3_vl").MiniMaxM3VLIndexer
    indexer.forward = _keeping_padding(indexer.forward)


def _modeling(name: str) -> Any:
    return importlib.import_module(f"transformers.models.{name}.modeling_{name}")


def _counting_masks_as_tensors(value: Any, kind: Any) -> bool:
    return isinstance(value, kind) or (kind is torch.Tensor and isinstance(value, Mask))


def _choosing_keys(build: Any) -> Any:
    def wrapper(config: Any, topk_indices: Any, *arguments: Any, **keywords: Any) -> Any:
        evaluate = functools.partial(build, config, topk_indices, *arguments, **keywords)
        if config._attn_implementation != "attnc":
            return evaluate()
        return ChosenKeys(topk_indices, evaluate)

    return functools.wraps(build)(wrapper)


def _keeping_padding(forward: Any) -> Any:
    def wrapper(self: Any, *arguments: Any, **keywords: Any) -> Any:
        chosen = forward(self, *arguments, **keywords)
        if self.config._attn_implementation != "attnc":
            return chosen
        counts = keywords["attention_mask"] if len(arguments) < 3 else arguments[2]
        return ChosenBlocks(chosen[0], counts), chosen[1]

    return functools.wraps(forward)(wrapper)
