"""FlexAttention's `kernel_options` as attnc's tile options, and back again in errors."""

import re
from collections.abc import Mapping
from typing import Any

from torch.nn.attention.flex_attention import FlexKernelOptions

from attnc._native import Error

_FORWARD_TILES = {
    "BLOCK_M": "block_m",
    "BLOCK_N": "block_n",
    "num_stages": "stages",
    "num_warps": "warps",
}
_TILES = {
    # A prefixed name comes later, and so wins.
    **_FORWARD_TILES,
    **{f"fwd_{name}": option for name, option in _FORWARD_TILES.items()},
    "BLOCK_M1": "bwd_block_m",
    "BLOCK_N1": "bwd_block_n",
    **{f"bwd_{name}": f"bwd_{option}" for name, option in _FORWARD_TILES.items()},
    "bwd_BLOCK_M1": "bwd_block_m",
    "bwd_BLOCK_N1": "bwd_block_n",
}
_HINTS = frozenset(
    "FLOAT32_PRECISION IS_DIVISIBLE SPLIT_KV num_buffers_warp_spec num_consumer_groups".split()
    + list(FlexKernelOptions.__annotations__)
)
"""They steer PyTorch's kernels, and mean nothing for a result."""

_KEYS = {option: name for name, option in _FORWARD_TILES.items()}
_KEYWORD = re.compile(r"(?<!\w)(bwd_)?(block_[mn]|stages|warps)(?==| must )")


def tile_options(kernel_options: Mapping[str, Any]) -> dict[str, Any]:
    for name in kernel_options:
        if name not in _TILES and name.removeprefix("fwd_").removeprefix("bwd_") not in _HINTS:
            raise Error(f"kernel_options has no {name!r}; attnc takes {', '.join(_TILES)}")
    return {
        option: kernel_options[name] for name, option in _TILES.items() if name in kernel_options
    }


def reworded(message: str) -> str:
    """With the keys of `kernel_options` in place of attnc's keywords."""

    def key(match: re.Match[str]) -> str:
        return ("bwd_" if match[1] else "") + _KEYS[match[2]]

    return _KEYWORD.sub(key, message)
