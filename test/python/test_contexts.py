"""PyTorch's transforms and context_parallel(), in which a call must not give a wrong answer."""

import contextlib

import pytest

import attnc

torch = pytest.importorskip("torch")
from torch.autograd import forward_ad  # noqa: E402
from torch.distributed.device_mesh import init_device_mesh  # noqa: E402
from torch.distributed.tensor.experimental import context_parallel  # noqa: E402

from attnc import distributed, flash, flex  # noqa: E402

PROGRAM = attnc.compile("")


def through_transformers():
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("attnc.transformers")
    attention = transformers.AttentionInterface()["attnc"]
    make_mask = transformers.AttentionMaskInterface()["attnc"]
    return lambda x: attention(None, x, x, x, make_mask(1, x.shape[2], x.shape[2]))[0]


def with_cache(x):
    return flash.flash_attn_with_kvcache(x, *torch.zeros(2, *x.shape), x, x, cache_seqlens=0)


def in_score(x):
    constant = torch.ones(x.shape)
    return flex.flex_attention(
        constant, constant, constant, lambda s, b, h, q, kv: s + x[b, h, q, kv]
    )


CALLS = {
    "load": lambda x: PROGRAM(x, x, x),
    "sdpa": lambda x: attnc.scaled_dot_product_attention(x, x, x),
    "flex": lambda x: flex.flex_attention(x, x, x),
    "captured": in_score,
    "flash": lambda x: flash.flash_attn_func(x, x, x),
    "cache": with_cache,
    "sage": lambda x: attnc.sageattn(x.half(), x.half(), x.half()),
}


@pytest.fixture(params=[*CALLS, "transformers"])
def call(request):
    torch.compiler.reset()
    return CALLS.get(request.param) or through_transformers()


def sample():
    return torch.randn(1, 2, 16, 32, generator=torch.Generator().manual_seed(0))


def tangent(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x))).tangent


TRANSFORMS = {
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (x,))[1],
    "dual": tangent,
    "jacfwd": lambda f, x: torch.func.jacfwd(lambda gain: f(gain * x))(torch.ones(())),
}
REFUSAL, OF_DUALS = "forward-mode derivatives", "call torch.func.jvp inside it"


def test_vmap_and_grad_are_right_in_every_interface(call):
    samples = torch.stack([sample(), sample().flip(2) / 2])

    def gradient(x):
        return torch.autograd.grad(call(x.requires_grad_()).square().sum(), x)[0]

    if call is with_cache:
        with pytest.raises(attnc.Error, match=r"torch\.func transforms"):
            torch.vmap(call)(samples)
        return
    torch.testing.assert_close(torch.vmap(call)(samples), torch.stack([call(x) for x in samples]))
    if call is not CALLS["sage"]:
        found = torch.vmap(torch.func.grad(lambda x: call(x).square().sum()))(samples)
        torch.testing.assert_close(found, torch.stack([gradient(x.clone()) for x in samples]))


def by_differences(function, x):
    """The derivative along `x` itself, which all of TRANSFORMS take."""
    return (function(1.01 * x) - function(0.99 * x)) / 0.02


def assert_forward_mode(differentiate, call):
    if call in (with_cache, CALLS["sage"]):
        with pytest.raises(attnc.Error, match=REFUSAL):
            differentiate(sample())
        return
    torch.testing.assert_close(
        differentiate(sample()), by_differences(call, sample()), atol=2e-3, rtol=2e-3
    )


def assert_right_or_refused(compiled, eager):
    """From a dual tensor that a score captures, Dynamo stands back altogether in some releases."""
    try:
        found = compiled(sample())
    except attnc.Error as error:
        if OF_DUALS not in str(error):
            raise
    else:
        torch.testing.assert_close(found, eager(sample()))


@pytest.mark.parametrize("name", TRANSFORMS)
def test_forward_mode_is_right_eager_and_compiled(request, call, name):
    def transformed(x):
        return TRANSFORMS[name](call, x)

    assert_forward_mode(transformed, call)
    interface = request.node.callspec.params["call"]
    is_whole = interface not in ("captured", "cache", "sage")
    if name == "dual" and interface in ("flex", "transformers"):
        with pytest.raises(attnc.Error, match=OF_DUALS):
            torch.compile(transformed, backend="aot_eager")(sample())
    elif name == "dual" and interface == "captured":
        assert_right_or_refused(torch.compile(transformed, backend="aot_eager"), transformed)
    else:
        compiled = torch.compile(transformed, backend="aot_eager", fullgraph=is_whole)
        assert_forward_mode(compiled, call)


def test_a_graph_that_was_compiled_without_a_tangent_does_not_drop_one(call):
    def doubled(x):
        return call(2 * x)

    compiled = torch.compile(doubled, backend="aot_eager")
    if call is not CALLS["sage"]:
        compiled(sample())
    if call is in_score:
        assert_right_or_refused(lambda x: tangent(compiled, x), lambda x: tangent(doubled, x))
        return
    with pytest.raises(attnc.Error, match=REFUSAL):
        tangent(compiled, sample())


def test_a_hessian_is_refused():
    x = sample()
    with pytest.raises(RuntimeError, match="cannot differentiate twice"):
        torch.func.hessian(lambda gain: CALLS["load"](gain * x).sum())(torch.ones(()))


class Layer(torch.nn.Module):
    def forward(self, x):
        return x + PROGRAM(x, x, x)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_an_exported_graph_has_forward_mode(name):
    exported = torch.export.export(Layer(), (sample(),)).module()
    assert_forward_mode(lambda x: TRANSFORMS[name](exported, x), exported)


def test_the_backward_pass_refuses_a_tangent():
    x = sample().requires_grad_()
    out, lse = PROGRAM(x, x, x, return_lse=True)
    for backward in (
        lambda dout: torch.autograd.grad(out, x, dout)[0],
        lambda dout: PROGRAM.backward(x, x, x, out, lse, dout).q,
    ):
        with pytest.raises((attnc.Error, RuntimeError), match=f"{REFUSAL}|differentiate twice"):
            tangent(backward, sample())


@pytest.fixture
def sharding(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    mesh = init_device_mesh("cpu", (1,))

    @contextlib.contextmanager
    def sharding():
        manager = contextlib.ExitStack()  # PyTorch's does not clean up after an exception
        manager.enter_context(context_parallel(mesh, buffers=[sample()], buffer_seq_dims=[2]))
        try:
            yield
        finally:
            manager.close()

    yield sharding
    torch.distributed.destroy_process_group()


def test_context_parallel_refuses_to_append_to_a_cache(sharding):
    with sharding(), pytest.raises(attnc.Error, match=r"context_parallel\(\)"):
        with_cache(sample())


def test_context_parallel_refuses_vmap(sharding):
    with sharding(), pytest.raises(attnc.Error, match=r"torch\.func transforms"):
        torch.vmap(CALLS["load"])(sample()[None])


def test_context_parallel_refuses_an_exported_graph_but_not_attnc_distributed(sharding):
    x = sample()
    exported, truth = torch.export.export(Layer(), (x,)).module(), PROGRAM(x, x, x)
    with sharding():
        torch.testing.assert_close(distributed.attend(PROGRAM, x, x, x), truth)
        with pytest.raises(attnc.Error, match=r"context_parallel\(\)"):
            exported(x)
    assert torch.equal(exported(x), x + truth)
