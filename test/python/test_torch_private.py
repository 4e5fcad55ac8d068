"""A private name of PyTorch that goes away costs one feature at most, and no import.

Run as a script, this file takes each name away in a process of its own, and prints what then works.
"""

import importlib
import json
import os
import pkgutil
import subprocess
import sys
import types

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn import functional

import attnc
from attnc import _torch_private

X = torch.randn(1, 1, 8, 16, generator=torch.Generator().manual_seed(0))


def assert_causal(out):
    truth = functional.scaled_dot_product_attention(X, X, X, is_causal=True)
    torch.testing.assert_close(out, truth, atol=1e-4, rtol=0)


def attend(x=X):
    return attnc.scaled_dot_product_attention(x, x, x, is_causal=True)


def flex():
    return importlib.import_module("attnc.flex")


def make_mask():
    at = torch.arange(8)
    return flex().create_block_mask(lambda b, h, q, kv: at[q] >= at[kv], 1, 1, 8, 8, "cpu")


class Masked(torch.nn.Module):
    def forward(self, x, mask):
        return flex().flex_attention(x, x, x, block_mask=mask)


class Double(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, gradient: 2 * gradient)


def traces(function):
    return lambda: flex().trace(score_mod=lambda s, b, h, q, kv: function(s))


def under_autocast():
    with torch.autocast("cpu"):
        assert attend().dtype == torch.bfloat16


def with_gradient():
    attend(x := X.clone().requires_grad_()).sum().backward()
    assert x.grad.any()


def as_operator():
    assert_causal(torch.fx.experimental.proxy_tensor.make_fx(lambda x: attend(x))(X)(X))


def under_jit():
    if hasattr(torch.jit, "trace"):  # which newer releases lack
        assert_causal(torch.jit.trace(attend, X * 2, check_trace=False)(X))


def under_vmap():
    assert_causal(torch.vmap(attend)(X[None])[0])


def with_dual_tensor():
    with forward_ad.dual_level():
        attend(forward_ad.make_dual(X, X))


def in_custom_op():
    @torch.library.custom_op("attnc_private::halve", mutates_args=())
    def halve(x: torch.Tensor) -> torch.Tensor:
        return x / 2

    traces(halve)()


def cropped():
    mask = make_mask()
    mask.mask_mod = mask.mask_mod
    assert mask._adjust(4, 4).kv_indices.shape == (1, 1, 1, 1)


def sliced():
    with pytest.raises((attnc.Error, RuntimeError), match=r"(?i)slice"):
        Masked()(X, make_mask()[0])


def exported():
    assert_causal(torch.export.export(Masked(), (X, mask := make_mask())).module()(X, mask))


def compiled():
    create, at = flex().create_block_mask, torch.arange(8)
    create = torch.compile(create, fullgraph=True, backend="eager")
    assert_causal(Masked()(X, create(lambda b, h, q, kv: at[q] >= at[kv], 1, 1, 8, 8, "cpu")))


def traced():
    assert_causal(Masked()(X, make_mask()))


SURVIVES = {
    "is_any_autocast_enabled": under_autocast,
    "count_dispatch_modes": as_operator,
    "is_jit_tracing": under_jit,
    "in_functorch": lambda: (with_gradient(), under_vmap()),
    **dict.fromkeys("empty_on_cpu empty_on_cuda current_gpu current_stream".split(), with_gradient),
    "is_batched_gradient": with_gradient,
    "mask_mod_of_a_slice": sliced,
    "register_pytree_node": traced,
    **dict.fromkeys(["mod_index", "UserFunctionVariable"], compiled),
}
LOSES = {
    "is_functorch_wrapped": under_vmap,
    "below_autograd": as_operator,
    "dynamo_callback": with_dual_tensor,
    "is_batched": lambda: torch.func.jvp(attend, (X,), (X,)),
    **dict.fromkeys(
        ["version_of", "OpOverload", "without_torch_function", "make_wrapper_subclass"], traced
    ),
    **dict.fromkeys(["without_dispatch_modes", "decomposition_table"], traces(functional.elu)),
    "is_forward_ad_enabled": traces(Double.apply),
    **dict.fromkeys(["KEYS_BY_NAME", "PYTHON_KERNELS"], in_custom_op),
    "adjust_block_mask": cropped,
    "GetAttrKey": exported,
    **dict.fromkeys(
        """HigherOrderOperator patch_dynamo_config GlobalSource TupleVariable build_variable
        wrap_fx_proxy FlexVariable VARIABLES_BY_OPERATOR""".split(),
        compiled,
    ),
}
"""A use of each name's feature. One that is in neither table is simply called."""


def outcome_without(name):
    """PyTorch needs its own names, so this one is gone only while attnc looks for it."""
    path, resolve = _torch_private._NAMES[name].path, pkgutil.resolve_name
    pkgutil.resolve_name = lambda x: resolve(f"{x}_is_gone" if x == path else x)
    vars(_torch_private).pop(name, None)
    importlib.reload(_torch_private)
    for package in ("attnc.flex", "attnc.flash", "attnc.distributed"):
        importlib.import_module(package)
    if importlib.util.find_spec("transformers"):
        importlib.import_module("attnc.transformers")
    assert_causal(attend())
    try:
        {**SURVIVES, **LOSES}.get(name, lambda: getattr(_torch_private, name)())()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "works"


def main():
    # What is slow to import is imported once. Nothing has yet taken a name from _torch_private.
    assert "attnc._dispatch" not in sys.modules
    for module in ("torch._dynamo", "torch.nn.attention.flex_attention", "torch.export._trace"):
        importlib.import_module(module)
    if importlib.util.find_spec("transformers"):
        importlib.import_module("transformers.modeling_utils")
    torch.compile(lambda x: x + 1, backend="eager")(X)
    for name in _torch_private._NAMES:
        if os.fork() == 0:
            try:
                outcome = outcome_without(name)
            except Exception as error:
                outcome = f"breaks an import or a plain call: {error!r}"
            print(json.dumps([name, outcome]), flush=True)
            os._exit(0)
        os.wait()


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    cache = str(tmp_path_factory.mktemp("kernels"))
    settings = {"PYTHONPATH": os.pathsep.join(sys.path), "ATTNC_CACHE_DIR": cache}
    settings |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}  # neither survives a fork
    done = subprocess.run(
        [sys.executable, __file__], env=os.environ | settings, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return dict(map(json.loads, done.stdout.splitlines()))


@pytest.mark.parametrize("name", _torch_private._NAMES)
def test_the_loss_of_a_name_costs_one_feature_at_most(outcomes, name):
    if name in SURVIVES:
        assert outcomes[name] == "works"
    else:
        path, feature = _torch_private._NAMES[name]
        assert f"attnc cannot {feature} with PyTorch" in outcomes[name]
        assert f"has no {path.replace(':', '.')}" in outcomes[name]
        assert not outcomes[name].startswith("breaks")


def test_this_release_has_every_name():
    for name, (path, _) in _torch_private._NAMES.items():
        if "cuda" not in path or torch.backends.cuda.is_built():
            assert getattr(_torch_private, name) == pkgutil.resolve_name(path)
    assert forward_ad._current_level == -1


def test_the_public_means_on_a_gpu(gpu):
    def public(name):
        return _torch_private._NAMES[name].otherwise

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert public("current_stream")(public("current_gpu")()) == stream.cuda_stream
    made = public("empty_on_cuda")((2, 3), (1, 2), torch.half)
    assert (made.is_cuda, made.stride(), made.dtype) == (True, (1, 2), torch.half)


def test_a_tangent_is_seen_without_the_level_of_forward_mode(monkeypatch):
    monkeypatch.setattr(_torch_private, "forward_ad", types.SimpleNamespace())
    assert_causal(attend())
    with forward_ad.dual_level():
        assert forward_ad.unpack_dual(attend(forward_ad.make_dual(X, X))).tangent is not None


def test_the_loss_of_an_ops_attributes():
    op = types.SimpleNamespace(namespace="attnc", name=lambda: "attnc::forward")
    op.has_kernel_for_dispatch_key = lambda key: True
    attend()  # which registers that operator
    for use, name in (("is_mutable", "_schema"), ("python_kernel", "_op_dk")):
        with pytest.raises(attnc.Error, match=f"has no SimpleNamespace.{name}"):
            getattr(_torch_private, use)(op)


if __name__ == "__main__":
    main()
