"""The entry "attnc" of vLLM's `additional_config`."""

from dataclasses import dataclass, field, fields, replace
from typing import Any

from vllm import envs
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.model_executor.models.utils import extract_layer_index

from attnc._native import Error
from attnc.vllm._source import UserProgram, read_program


@dataclass(frozen=True)
class Settings:
    program: str | None = None
    """The path of a .attn file, whose hooks are added to the model's own."""
    bind: dict[str, Any] = field(default_factory=dict)
    """Its parameters, as numbers or nested lists."""
    layers: list[int] | None = None
    """Those that run it. The default is all."""
    split_size: int = 1024
    """For vLLM's batch-invariant mode."""

    def split_keywords(self) -> dict[str, Any]:
        return {"split_size": self.split_size} if envs.VLLM_BATCH_INVARIANT else {}

    def program_for(self, config: Any, layer_name: str, heads: int) -> UserProgram:
        """`heads` are those of this rank."""
        if self.program is None:
            return UserProgram()
        if self.layers is not None and extract_layer_index(layer_name) not in self.layers:
            return UserProgram()
        ranks = config.parallel_config.tensor_parallel_size
        kv_heads = config.model_config.get_total_num_kv_heads()
        first = heads * get_tensor_model_parallel_rank()
        return read_program(self.program, heads * ranks, kv_heads, first)


def settings_of(config: Any) -> Settings:
    """For the model that is being loaded. A draft runs no program."""
    extra = config.additional_config
    given = extra.get("attnc", {}) if isinstance(extra, dict) else {}
    names = [x.name for x in fields(Settings)]
    if not isinstance(given, dict) or given.keys() - names:
        raise Error(f"additional_config's attnc takes the keys {', '.join(names)}, but is {given}")
    settings = Settings(**given)
    if settings.program is None and (settings.bind or settings.layers is not None):
        raise Error("additional_config's attnc has bind or layers, but no program")
    count = config.model_config.get_total_num_hidden_layers()
    layers = [] if settings.layers is None else settings.layers
    if not isinstance(layers, list) or any(x not in range(count) for x in layers):
        raise Error(f"attnc's layers must be a list of numbers below {count}, not {layers!r}")
    return replace(settings, program=None) if settings.program and _is_loading_draft() else settings


def _is_loading_draft() -> bool:
    from vllm.compilation import backends  # noqa: PLC0415 - it is slow to import

    return bool(backends.model_tag != "backbone")
