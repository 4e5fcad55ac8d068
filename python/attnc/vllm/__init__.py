"""attnc as an attention back end of vLLM, which finds it by its entry point. See docs/vllm.md."""


def register() -> None:
    """Makes `--attention-backend ATTNC` valid. vLLM calls this in each of its processes."""
    # Importing this package must not need vLLM.
    from vllm.v1.attention.backends import registry  # noqa: PLC0415

    # A worker unpickles its configuration before it loads plug-ins, so the name cannot be a new
    # member of the enum. It is an alias of the member that vLLM keeps for plug-ins.
    backends = registry.AttentionBackendEnum
    if not backends.CUSTOM.is_overridden():
        registry.register_backend(backends.CUSTOM, "attnc.vllm._backend.Selector")
        backends._member_map_["ATTNC"] = backends.CUSTOM
