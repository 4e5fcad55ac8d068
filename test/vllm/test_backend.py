"""What the back end declines, and the programs that no tiny model asks for."""

import engine
import models
import pytest
import torch
from torch import float16
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.selector import AttentionSelectorConfig

import attnc
from attnc.vllm import _cache, _source
from attnc.vllm._backend import Selector


def reasons_against(**changes):
    layer = AttentionSelectorConfig(64, float16, "auto", 16)._asdict()
    layer |= {"device_capability": DeviceCapability(*changes.pop("gpu", (9, 0))), **changes}
    return "; ".join(Selector.validate_configuration(**layer))


def test_vllms_checks_decline_what_it_cannot_do():
    assert reasons_against() == reasons_against(gpu=(8, 0), head_size=72) == ""
    for changes, reason in [
        ({"gpu": (7, 5)}, "compute capability"),
        ({"head_size": 100}, "head_size"),
        ({"head_size": 576}, "head_size"),
        ({"block_size": 24}, "block_size"),
        ({"use_sparse": True}, "sparse"),
        ({"use_mm_prefix": True}, "multimodal"),
        ({"use_pcp": True}, "PCP"),
        ({"kv_cache_dtype": "int8_per_token_head"}, "kv_cache_dtype"),
        ({"kv_cache_dtype": "bfloat16"}, "the model's dtype"),
        ({"kv_cache_dtype": "fp8", "dtype": torch.float32}, "float16 or bfloat16"),
        ({"kv_cache_dtype": "fp8", "head_size": 72}, "multiple of 16"),
        ({"kv_cache_dtype": "fp8_per_token_head", "use_kv_connector": True}, "KV connector"),
    ]:
        assert reason in reasons_against(**changes)


@pytest.mark.parametrize("is_sparse", [False, True])
def test_vllms_checks_decline_what_latent_attention_cannot_do(is_sparse):
    latent = {"use_mla": True, "use_sparse": is_sparse, "head_size": 576, "block_size": 64}
    assert reasons_against(**latent) == reasons_against(**latent, gpu=(8, 0)) == ""
    assert Selector.full_cls_name()[1] == "Sparse" * is_sparse + "LatentBackend"
    for changes, reason in [
        ({"head_size": 512}, "head_size"),
        ({"block_size": 32 if is_sparse else 24}, "block_size"),
        ({"dtype": torch.float32}, "dtype"),
        ({"kv_cache_dtype": "fp8_ds_mla", "head_size": 320}, "rows of 576"),
        ({"kv_cache_dtype": "fp8_e5m2"}, "kv_cache_dtype"),
        ({"has_sink": True}, "sinks"),
        ({"has_sliding_window": True}, "sliding window"),
        ({"use_non_causal": True}, "non-causal"),
        ({"use_pcp": True}, "PCP"),
    ]:
        assert reason in reasons_against(**latent | changes)
    assert (reasons_against(), Selector.full_cls_name()[1]) == ("", "AttncBackend")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"programme": "x.attn"}, "takes the keys program, bind, layers, split_size"),
        ({"program": "x.attn", "layers": [2]}, "numbers below 2"),
        ({"program": "wrong.attn"}, r"wrong.attn:2:\d+: error"),
        ({"program": "x.attn"}, "'recent'"),
    ],
    ids=["key", "layer", "syntax", "unbound"],
)
def test_a_mistake_in_the_settings_stops_the_start(tmp_path, settings, message):
    models.make("llama", tmp_path, float16)
    mask = "def mask(b, h, q, kv):\n    return q - kv < recent\n"
    (tmp_path / "wrong.attn").write_text(mask)
    (tmp_path / "x.attn").write_text("recent: i32\n" + mask)
    if "program" in settings:
        settings = {**settings, "program": str(tmp_path / settings["program"])}
    with pytest.raises(attnc.Error, match=message):
        engine.start(tmp_path, float16, additional_config={"attnc": settings})


def softmax_of(text, **bind):
    """The weights of 2 heads over 8 keys, where every dot product is 1."""
    q, v = torch.ones(1, 2, 8, 8), torch.eye(8).expand(1, 2, 8, 8)
    return torch.from_numpy(attnc.compile(text).reference(q, q, v, scale=1 / 8, bind=bind)[0][0])


def test_alibi_with_square_roots_and_to_both_sides():
    slopes, at = torch.tensor([0.5, 2.0]), torch.arange(8).double()
    distance = at[:, None] - at
    rooted = (-slopes[:, None, None] * distance.sqrt()).nan_to_num(-torch.inf).softmax(-1)
    both = (-slopes[:, None, None] * distance.abs()).softmax(-1)
    for text, wanted in [
        (_source.source(True, alibi="sqrt"), rooted),
        (_source.source(False, alibi="linear"), both),
    ]:
        torch.testing.assert_close(softmax_of(text, vllm_slopes=slopes), wanted)


def test_a_users_hooks_join_the_models_and_see_the_heads_of_all_ranks(tmp_path):
    (path := tmp_path / "mine.attn").write_text(
        "gain: f32[heads]\n"
        "def odd(b, h, q, kv):\n    return kv == q or kv % 2 == 1\n"
        "mask = odd\n"
        "def score(s, b, h, q, kv):\n    return s * kv * gain[h]\n"
        "def sink(b, h):\n    return h / heads"
    )
    user = _source.read_program(str(path), heads=4, kv_heads=2, first_head=2)
    bind = _source.user_bindings(user, {"gain": [0.0, 0.0, 0.5, -1.0]}, torch.device("cpu"))
    got = softmax_of(_source.source(True, True, 0.5, user=user), vllm_window=5, **bind)

    q, kv = torch.arange(8)[:, None], torch.arange(8)
    s = 0.5 * torch.tensor(2.0).double().tanh() * kv * torch.tensor([0.5, -1.0])[:, None, None]
    s = s.masked_fill((kv > q) | (q - kv >= 5) | ((kv != q) & (kv % 2 == 0)), -torch.inf)
    sinks = torch.tensor([0.5, 0.75])[:, None, None].expand(2, 8, 1)
    torch.testing.assert_close(got, torch.cat([s, sinks], -1).softmax(-1)[..., :8].double())
    with pytest.raises(attnc.Error, match="sinks of its own"):
        _source.source(True, sinks=torch.zeros(2), user=user)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (1, 0, 2, 3)], ids=str)
def test_scales_for_each_token_share_a_page_with_aligned_rows(order):
    shape = 5, 3, 16, _cache.width_of(32, _cache.PER_TOKEN)
    memory = torch.zeros([shape[i] for i in order], dtype=torch.uint8).permute(order)
    k, v, scales = _cache.views_of(memory, _cache.PER_TOKEN)
    assert k.shape == v.shape == (5, 3, 16, 32)
    assert all(n % 16 == 0 for x in (k, v) for n in (*x.stride()[:3], x.storage_offset()))
    for part in (k, v, *scales.values()):
        part[2].view(torch.uint8).add_(1)
    assert (memory[2] == 1).all()
    assert memory.sum() == memory[2].numel()
