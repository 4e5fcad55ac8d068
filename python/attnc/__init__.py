"""Attention with your own mask and score functions, compiled to block-sparse GPU kernels."""

from attnc._call import Gradients
from attnc._capi import Error
from attnc._kernel import Parameter, Tiles
from attnc._merge import merge
from attnc._options import BlockLists
from attnc._plan import Plan
from attnc._program import Attention, compile, load
from attnc._simulator import IndexWarning

__all__ = [
    "Attention",
    "BlockLists",
    "Error",
    "Gradients",
    "IndexWarning",
    "Parameter",
    "Plan",
    "Tiles",
    "compile",
    "load",
    "merge",
]
