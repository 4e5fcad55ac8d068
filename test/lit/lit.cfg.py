# ruff: noqa: F821 - lit provides config and lit_config
import os

import lit.formats

build = lit_config.params["build"]
config.name = "attnc"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir", ".attn", ".test"]
config.test_source_root = os.path.dirname(__file__)
config.test_exec_root = os.path.join(build, "test", "lit")
config.environment["PATH"] = os.pathsep.join(
    [os.path.join(build, "bin"), lit_config.params["llvm"], os.environ["PATH"]]
)
config.substitutions += [
    ("%examples", os.path.join(config.test_source_root, "..", "..", "examples")),
    ("%parse", "attnc compile --arch sm_90 --head-dim 64 --emit attn"),
]
config.environment["ATTNC_CACHE_DIR"] = ""
config.environment["ATTNC_TUNING_DIR"] = os.path.join(config.test_exec_root, "no-tuning")
