"""Latent caches in FP8: DeepSeek's rows that hold their own scales, and plain ones."""

import numpy as np
import pytest
from support import assert_accurate, example, generator, program, qkv, ragged, rounded
from test_float8 import with_token_scales
from test_quantize import to_e4m3

import attnc

torch = pytest.importorskip("torch")
ARCHS = pytest.mark.parametrize("arch", [90, 80])
DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


def place_of(device):
    return "cpu" if device.name == "sim" else "cuda"


def encode(rows, dtype):
    """(rows of 656 bytes, the 576 numbers that each stands for). Groups differ in their range."""
    rows = torch.from_numpy(rows).float()
    groups = rows[..., :512].unflatten(-1, (4, 128)) * torch.tensor([[0.1], [2], [0.7], [0.01]])
    scales = groups.abs().amax(-1, keepdim=True) / 448
    values, tail = (groups / scales).to(torch.float8_e4m3fn), rows[..., 512:].to(DTYPES[dtype])
    parts = values.flatten(-2), scales.flatten(-2), tail
    stored = torch.cat([x.contiguous().view(torch.uint8) for x in parts], -1)
    numbers = torch.cat([(values.float() * scales).flatten(-2), tail.float()], -1)
    return stored.view(torch.float8_e4m3fn), rounded(numbers.numpy(), dtype)


def check(device, attend, q, k, dtype="fp16", **keywords):
    """Against the reference for the decoded rows, which the reference for the bytes must equal."""
    (stored, numbers), place = encode(k, dtype), place_of(device)
    queries = torch.from_numpy(q).to(DTYPES[dtype])
    cache = stored.to(place)
    results = attend(
        queries.to(place), cache, cache[..., :512], return_lse=True, **device.place(keywords)
    )
    truth, plain = (
        attend.reference(q, numbers, numbers[..., :512], plain=plain, dtype=dtype, **keywords)
        for plain in (False, True)
    )
    assert_accurate([x.float().cpu().numpy() for x in results], truth, plain)
    of_bytes, _ = attend.reference(queries, stored, stored[..., :512], **keywords)
    np.testing.assert_array_equal(of_bytes, truth[0])


@pytest.mark.parametrize(
    "more", [{}, {"warps": 4}, {"arch": 80}, {"arch": 89}, {"dtype": "bf16"}], ids=str
)
def test_pages_of_scaled_rows(device, more):
    dtype = more.get("dtype", "fp16")
    (q, k, _), options = ragged([1, 0, 5], [200, 9, 70], 16, 16, 1, 576, v_dim=512, dtype=dtype)
    check(device, example("causal"), q, k, **options, **more)


@ARCHS
def test_keys_chosen_among_scaled_rows(device, arch):
    q, k, _ = qkv(2, 64, 2, 300, 576, kv_heads=1, v_dim=512)
    chosen = generator(arch).integers(-1, 300, (2, 1, 2, 90), np.int32)
    lists = attnc.BlockLists((1, 1), partial_indices=chosen)
    check(device, example("causal"), q, k, block_lists=lists, align="end", arch=arch)


def test_a_hidden_row_of_nan_sends_scaled_rows_through_the_slow_path(device):
    q, k, _ = qkv(1, 2, 3, 100, 576, kv_heads=1, v_dim=512)
    k[0, 0, 77] = np.nan
    check(device, program("def mask(b, h, q, kv): return kv != 77"), q, k)


def test_scaled_rows_under_torch_compile(device):
    q, k, _ = qkv(1, 2, 3, 40, 576, kv_heads=1, v_dim=512)
    q, k = (x.to(place_of(device)) for x in (torch.from_numpy(q), encode(k, "fp16")[0]))
    attend = example("full")

    def layer(q, cache):
        return attend(q, cache, cache[..., :512])

    assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(q, k), layer(q, k))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda k: {"v": k[..., :512].contiguous()}, "v must be a view of k's first 512 bytes"),
        (lambda k: {"v": k[..., :256]}, "head sizes 576 and 512, not 576 and 256"),
        (lambda k: {"k_scale": 2.0}, "take no k_scale"),
        (lambda k: {"k": k.half(), "v": k.half()[..., :512]}, "are in e4m3, not in f16"),
    ],
)
def test_refusals(change, message):
    q, k, _ = qkv(1, 2, 3, 10, 576, kv_heads=1, v_dim=512)
    k, _ = encode(k, "fp16")
    arguments = {"v": k[..., :512], "k": k} | change(k)
    with pytest.raises(attnc.Error, match=message):
        example("full")(torch.from_numpy(q), arguments.pop("k"), arguments.pop("v"), **arguments)


@pytest.mark.parametrize("scales", ["head", "token", "tokens of k and of v"])
def test_a_plain_latent_cache_in_e4m3(device, scales):
    (q, k, _), options = ragged([1, 3], [200, 70], 16, 16, 1, 576, v_dim=512)
    (k, _), of_tokens = with_token_scales("e4m3", k, k)
    options |= of_tokens
    if scales == "head":
        options |= {"k_scale": 0.05, "v_scale": 0.3}
    elif scales == "token":
        options["v_scale"] = options["k_scale"]
    placed = device.place(options)
    if scales == "token":
        placed["v_scale"] = placed["k_scale"]
    cache = torch.from_numpy(to_e4m3(k)).to(torch.float8_e4m3fn)
    queries, cache = (x.to(place_of(device)) for x in (torch.tensor(q), cache))
    results = example("causal")(queries, cache, cache[..., :512], return_lse=True, **placed)
    references = (
        example("causal").reference(q, k, k[..., :512], plain=plain, **options)
        for plain in (False, True)
    )
    assert_accurate([x.float().cpu().numpy() for x in results], *references)
