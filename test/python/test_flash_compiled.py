"""attnc.flash and attnc.scaled_dot_product_attention under torch.compile(fullgraph=True)."""

import pytest

import attnc

torch = pytest.importorskip("torch")
from test_flash import FORMS, packed_forms  # noqa: E402
from test_flash_cache import Cache, check_step, rotary_tables  # noqa: E402
from test_sdpa import SHAPES, compare  # noqa: E402
from unfused import check, like_flash, like_varlen, normal, slopes, starts  # noqa: E402

from attnc import flash  # noqa: E402


@pytest.fixture
def compiled(device):
    """Inductor's code for CPUs takes long to build, and only surrounds the operators."""
    torch.compiler.reset()
    backend = "inductor" if device.name == "cuda" else "aot_eager"
    return lambda function, **more: torch.compile(function, backend=backend, fullgraph=True, **more)


@pytest.mark.parametrize("form", FORMS)
def test_packed_forms(device, compiled, form):
    ours, unfused, inputs = packed_forms(device)[form]
    check(device, compiled(ours), unfused, inputs)


def test_numbers_and_shapes_that_change(device, compiled):
    function = compiled(flash.flash_attn_func)
    for batch, length, cap in ((2, 70, 1.5), (3, 90, 2.0)):
        arguments = {
            "window_size": (length // 3, 4),
            "softcap": cap,
            "softmax_scale": cap / 10,
            "alibi_slopes": slopes(device, batch, 2),
        }
        check(
            device,
            lambda *qkv, arguments=arguments: function(*qkv, **arguments),
            lambda *inputs, arguments=arguments: like_flash(*inputs, **arguments),
            normal(device, *[(batch, length, 2, 64)] * 3),
        )


def test_varlen_with_dynamic_sizes(device, compiled):
    function = compiled(flash.flash_attn_varlen_qkvpacked_func, dynamic=True)
    for lengths, as_given in (([70, 1, 49], int), ([30, 90], int), ([30, 90], torch.tensor)):
        rest = starts(device, lengths), as_given(max(lengths))
        check(
            device,
            lambda qkv, rest=rest: function(qkv, *rest, causal=True),
            lambda dtype, qkv, n=lengths: like_varlen(dtype, *qkv.unbind(1), n, n, causal=True),
            normal(device, (120, 3, 2, 64)),
        )


def test_dropout_and_its_weights(device, compiled):
    q, k, v = normal(device, *[(1, 40, 2, 64)] * 3)
    out, _, signed = compiled(flash.flash_attn_func)(q, k, v, 0.5, return_attn_probs=True)
    mixed = torch.einsum("bhqk,bkhd->bqhd", 2 * signed.clamp(min=0).float(), v.float())
    assert (signed < 0).any()
    torch.testing.assert_close(out.float(), mixed, atol=4e-3, rtol=4e-3)


@pytest.mark.parametrize("kind", ["plain", "indexed", "paged"])
def test_cache(device, compiled, kind):
    function = compiled(flash.flash_attn_with_kvcache)
    for length in (150, 77):
        lengths, pads = [length] * 3, (5 * (kind == "indexed"), 0, 0)
        arguments = {"cache_seqlens": length} if kind == "plain" else {}
        arguments |= {"causal": True, **rotary_tables(device)}
        check_step(device, Cache(device, kind, lengths, pads), lengths, 2, 2, function, **arguments)


@pytest.mark.parametrize("dynamic", [False, True])
def test_scaled_dot_product_attention(device, compiled, dynamic):
    function = compiled(attnc.scaled_dot_product_attention, dynamic=dynamic)
    *inputs, mask = normal(device, *SHAPES, (70, 90))
    compare(device, inputs, (mask > 0).expand(2, 3, -1, -1), function)
    compare(device, [*inputs, mask], call=function)
    grouped = normal(device, (2, 2, 6, 40, 64), (2, 2, 2, 40, 64), (2, 2, 3, 40, 64))
    compare(device, grouped, mask[:2, None, None, :40] > 0, function, enable_gqa=True)
