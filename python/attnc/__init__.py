"""Attention with your own mask and score functions, compiled to block-sparse GPU kernels."""

import importlib
from typing import Any

from attnc._check import Report, check
from attnc._faults import take_faults
from attnc._kernel import Parameter, Tiles
from attnc._merge import merge
from attnc._native import Error
from attnc._options import BlockLists
from attnc._plan import Plan
from attnc._program import Attention, compile, load
from attnc._results import Gradients, Tangents
from attnc._simulator import IndexWarning, SimulatorWarning
from attnc._statistics import Stats, StatsRequest
from attnc._writer import Written, write_cache

__all__ = [
    "Attention",
    "BlockLists",
    "Error",
    "Gradients",
    "IndexWarning",
    "Parameter",
    "Plan",
    "Report",
    "SimulatorWarning",
    "Stats",
    "StatsRequest",
    "Tangents",
    "Tiles",
    "Written",
    "check",
    "compile",
    "load",
    "merge",
    "take_faults",
    "write_cache",
]
_NEED_PYTORCH = {
    "replace_sdpa": "_replace_sdpa",
    "sageattn": "_sage",
    "sageattn_varlen": "_sage",
    "scaled_dot_product_attention": "_sdpa",
}


def __getattr__(name: str) -> Any:
    """What needs PyTorch is imported on first use."""
    if name in ("distributed", "flash", "flash3", "flex", "varlen"):
        return importlib.import_module(f"attnc.{name}")
    if module := _NEED_PYTORCH.get(name):
        globals()[name] = getattr(importlib.import_module(f"attnc.{module}"), name)
        return globals()[name]
    raise AttributeError(f"module 'attnc' has no attribute '{name}'")
