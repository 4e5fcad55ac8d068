"""Importing this lets transformers' models take `attn_implementation="attnc"`."""

from transformers import AttentionInterface, AttentionMaskInterface

from attnc.transformers import _batching, _indexers, _paged
from attnc.transformers._layer import attention
from attnc.transformers._mask import make_mask

__all__: list[str] = []

AttentionInterface.register("attnc", attention)
AttentionMaskInterface.register("attnc", make_mask)
AttentionInterface.register(_batching.PAGED, _paged.attention)
_batching.install()
_indexers.install()
