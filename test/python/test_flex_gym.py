"""Every mask and score function of the attn-gym package, against PyTorch's eager FlexAttention."""

import importlib
import inspect
import pkgutil

import pytest
import torch
from attn_gym import masks, mods
from flex_support import assert_close, assert_same_gradients, normal, place_of, qkv, unfused
from torch.nn.attention import flex_attention as pytorch

from attnc import flex

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
BATCH, HEADS, LENGTH = 2, 2, 144


def public_functions():
    for package in (masks, mods):
        for found in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
            for name, value in vars(importlib.import_module(found.name)).items():
                if inspect.isfunction(value) and value.__module__ == found.name and name[0] != "_":
                    yield name, value


GYM = dict(public_functions())
# These prepare arguments or draw pictures; none is or returns a mask or a score function.
OTHERS = """
    build_tree_ancestor_matrix compute_vsa_coarse_attention compute_vsa_tile_scores
    compute_vsa_topk_indices create_vsa_tile_metadata deinterleave_bits_32 generate_random_lengths
    interleave_bits_32 length_to_offsets lift_vsa_tile_output main morton_decode morton_encode
    pool_to_vsa_tiles shortest_path_distances shortest_path_edge_types tile_vsa_sequence
    undo_softmax untile_vsa_sequence validate_vsa_block_mask_inputs vsa_additive_combine
    vsa_gated_mix vsa_topk_from_sparsity force_self_into_topk
""".split()


def offsets(place):
    return GYM["length_to_offsets"]([50, 1, 63, 30], place)


def graph(place):
    edges = normal(BATCH, LENGTH, LENGTH, place=place) > 2.2
    return edges | edges.mT


def edge_bias(place):
    kinds = (normal(BATCH, LENGTH, LENGTH, place=place, seed=1).abs() * 2).long().clamp(max=3)
    return normal(HEADS, 3, 4, place=place), *GYM["shortest_path_edge_types"](
        graph(place), kinds, 3
    )


def tiles(place):
    return normal(BATCH, HEADS, 9, 9, place=place).topk(3).indices


def tile_sizes(place):
    return torch.tensor([16, 3, 16, 16, 9, 1, 16, 8, 12], device=place)


def tree(place):
    return 100, GYM["build_tree_ancestor_matrix"]([-1, *(n // 3 for n in range(43))], place)


# The arguments of each generator, by its name and perhaps a word for the variant.
MASKS = {
    "causal_mask": None,
    "batchify_mask_mod": lambda _: (masks.causal_mask, 50),
    "generate_block_diffusion_mask": lambda _: (72, 8),
    "generate_dilated_sliding_window": lambda _: (40, 3),
    "generate_doc_mask_mod": lambda place: (masks.generate_sliding_window(9), offsets(place)),
    "generate_packed_causal_doc_mask_mod": lambda place: (offsets(place),),
    "generate_vision_cross_attention_mask_mod": lambda place: (
        torch.tensor([[0, 40], [30, 100], [120, 144]], device=place),
        48,
    ),
    "generate_global_sliding_window": lambda place: (5, normal(LENGTH, place=place) > 1.8),
    "generate_jetspec_tree_causal_mask_mod": tree,
    "generate_jetspec_training_mask_mod": lambda _: (48, 16),
    "generate_natten": lambda _: (12, 12, 5, 3),
    "generate_tiled_natten": lambda _: (12, 12, 5, 3, 4, 2),
    "generate_morton_natten": lambda _: (16, 16, 5, 3),
    "generate_prefix_lm_mask": lambda _: (37,),
    "generate_shared_prefix_mask_mod": lambda place: (
        offsets(place),
        torch.tensor([0, 0, 0, 3], device=place),
    ),
    "generate_sliding_window": lambda _: (20,),
    "generate_sta_mask_mod_2d": lambda _: ((8, 16), (6, 8), (2, 4), 10),
    "generate_sta_mask_mod_3d": lambda _: ((4, 4, 8), (2, 4, 6), (2, 2, 2), 10),
    "generate_spatial_head_mask_mod": lambda _: (6, 6, 23, 2, False, 8),
    "generate_spatial_head_mask_mod sink": lambda _: (6, 6, 23, 2, True, 8),
    "generate_temporal_head_mask_mod": lambda _: (6, 6, 23, 2),
    "generate_vsa_mask_mod": lambda place: (tiles(place), 16),
    "generate_vsa_mask_mod padded": lambda place: (tiles(place), 16, tile_sizes(place)),
    "generate_vsa_padding_mask_mod": lambda place: (tile_sizes(place), 16),
}
SCORES = {
    "generate_activation_score_mod": lambda _: (),
    "generate_activation_score_mod relu": lambda _: (torch.nn.functional.relu,),
    "generate_alibi_bias": lambda _: (HEADS,),
    "generate_graphormer_spatial_bias": lambda place: (
        normal(HEADS, 6, place=place),
        GYM["shortest_path_distances"](graph(place), 4),
    ),
    "generate_graphormer_edge_bias": edge_bias,
    "generate_mla_rope_score_mod": lambda place: (
        normal(BATCH, HEADS, LENGTH, 8, place=place),
        normal(BATCH, 1, LENGTH, 8, place=place),
        HEADS,
        0.3,
    ),
    "generate_sandwich_bias": lambda place: (HEADS, LENGTH, 16, place),
    "generate_tanh_softcap": lambda _: (2,),
    "generate_tanh_softcap approximate": lambda _: (2, True),
}
BLOCK_MASKS = {
    "create_causal_block_mask_fast": lambda place: (None, None, LENGTH, LENGTH, place, 64),
    "create_vsa_block_mask": lambda place: (tiles(place), 16, 9, tile_sizes(place)),
    "create_vsa_flash_block_mask": lambda place: (tiles(place), 16, 9, 8, tile_sizes(place)),
}


def made(case, table, place):
    function = GYM[case.split()[0]]
    return function(*table[case](place)) if table[case] else function


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    """Eager FlexAttention runs on Dynamo, which would otherwise reach its limit of variants."""
    torch.compiler.reset()


def test_no_function_is_left_out():
    assert {case.split()[0] for case in (*MASKS, *SCORES, *BLOCK_MASKS, *OTHERS)} == GYM.keys()
    for name in OTHERS:
        returns = str(inspect.signature(GYM[name]).return_annotation)
        assert "Callable" not in returns
        assert "_mod_signature" not in returns
        assert "BlockMask" not in returns


@pytest.mark.parametrize("case", MASKS)
def test_mask(device, case):
    place = place_of(device)
    q_len = 44 if "tree" in case else LENGTH
    inputs, mask_mod = qkv(place, BATCH, HEADS, q_len, LENGTH), made(case, MASKS, place)
    sizes = mask_mod, BATCH, HEADS, q_len, LENGTH, place
    assert 0 < pytorch.create_mask(*sizes).float().mean() < 1
    assert_close(
        flex.flex_attention(*inputs, block_mask=flex.create_block_mask(*sizes)),
        pytorch.flex_attention(*inputs, block_mask=pytorch.create_block_mask(*sizes)),
    )


@pytest.mark.parametrize("case", SCORES)
def test_score(device, case):
    place = place_of(device)
    inputs, score_mod = qkv(place, BATCH, HEADS, LENGTH, LENGTH), made(case, SCORES, place)
    assert_close(
        flex.flex_attention(*inputs, score_mod), pytorch.flex_attention(*inputs, score_mod)
    )


@pytest.mark.parametrize("case", BLOCK_MASKS)
def test_block_mask(device, case):
    """Eager FlexAttention ignores the lists of blocks, so it is given an equal function."""
    place = place_of(device)
    inputs = qkv(place, BATCH, HEADS, LENGTH, LENGTH)
    same = made("generate_vsa_mask_mod padded" if "vsa" in case else "causal_mask", MASKS, place)
    dense = pytorch.create_block_mask(same, BATCH, HEADS, LENGTH, LENGTH, place)
    assert_close(
        flex.flex_attention(*inputs, block_mask=made(case, BLOCK_MASKS, place)),
        pytorch.flex_attention(*inputs, block_mask=dense),
    )


@pytest.mark.parametrize("case", [case for case in SCORES if "graphormer" in case or "mla" in case])
def test_gradients_of_captured_tensors(device, case):
    place = place_of(device)
    arguments = SCORES[case](place)
    learned = [x for x in arguments if isinstance(x, torch.Tensor) and x.is_floating_point()]
    inputs = qkv(place, BATCH, HEADS, LENGTH, LENGTH)
    leaves = [x.requires_grad_() for x in (*inputs, *learned)]
    out = flex.flex_attention(*inputs, GYM[case](*arguments))
    assert_same_gradients(out, unfused(*inputs, GYM[case](*arguments))[0], leaves)
