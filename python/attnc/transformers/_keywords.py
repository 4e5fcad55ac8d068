"""The keywords that reach attnc from transformers, other than those that it applies."""

from typing import Any

from transformers import Cache

from attnc._native import Error

_REFUSED = {
    "output_attentions": "it gives no weights in continuous batching",
    "head_mask": "it does not scale heads",
    "indices": "it does not read chosen keys in continuous batching",
    "block_indices": "it does not read chosen blocks in continuous batching",
    "cache": "it reads a paged cache only in continuous batching",
}
_UNKNOWN = "it does not know what this keyword means, and will not ignore it"

_HINTS = "kernel_options max_length_k max_length_q"
_FOR_RESULTS = """
    ignore_index labels logits_to_keep num_items_in_batch output_hidden_states output_router_logits
    return_dict return_token_accuracy shift_labels skip_logits use_token_scaling
"""
_FOR_OTHER_LAYERS = """
    audio_feature_lengths bbox cache_params cache_position cross_attention_mask
    decoder_attention_mask decoder_input_ids decoder_inputs_embeds decoder_position_ids
    encoder_attention_mask encoder_hidden_states encoder_outputs feature_attention_mask
    full_text_row_masked_out_mask image_sizes images_per_sample input_features input_ids
    inputs_embeds interpolate_pos_encoding mm_token_type_ids past_key_values pixel_values
    pixel_values_videos position_embeddings return_shared_kv_states rope_deltas second_per_grid_ts
    seq_idx shared_kv_states token_type_ids use_audio_in_video use_cache video_second_per_grid
"""
_FOR_ENCODERS = """
    bilinear_indices bilinear_weights cu_seqlens cu_window_seqlens grid_thw interp_indices
    interp_weights max_seqlen max_window_seqlen merge_sizes merged_shape position_ids window_index
"""
OF_LAYER = frozenset(
    (
        *f"{_HINTS} {_FOR_RESULTS} {_FOR_OTHER_LAYERS}".split(),
        *(f"{kind}_{name}" for kind in ("image", "video") for name in _FOR_ENCODERS.split()),
    )
)
"""A model passes its own keywords on to every layer. These change no attention's result."""

_OF_BATCH = """
    block_table cache cu_seq_lens_k cu_seq_lens_q deterministic is_causal k_cache logits_indices
    logits_processor_args max_seqlen_k max_seqlen_q position_ids read_index v_cache write_index
"""
OF_BATCH = OF_LAYER | frozenset(_OF_BATCH.split())
"""With those that describe a step of continuous batching."""

OF_MASK = frozenset(("allow_is_bidirectional_skip", "allow_is_causal_skip", "config", "local_size"))
"""These only tell other implementations when they may do without a mask."""


def check(keywords: dict[str, Any], harmless: frozenset[str]) -> None:
    for name, value in keywords.items():
        if name in harmless or value is None or (value is False and name in _REFUSED):
            continue
        if name == "cache" and isinstance(value, Cache):  # which its own layer has read
            continue
        reason = _REFUSED.get(name, _UNKNOWN)
        raise Error(f'attnc refuses {name}: {reason}; use attn_implementation="eager"')
