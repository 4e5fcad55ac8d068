"""Importing this lets transformers' models take `attn_implementation="attnc"`."""

from transformers import AttentionInterface, AttentionMaskInterface

from attnc._transformers_layer import attention
from attnc._transformers_mask import make_mask

__all__: list[str] = []

AttentionInterface.register("attnc", attention)
AttentionMaskInterface.register("attnc", make_mask)
