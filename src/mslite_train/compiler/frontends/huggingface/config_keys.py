"""Refuses a `config.json` with a key that the decoder does not follow, unless that key is known to change nothing."""

from __future__ import annotations

import re
import reprlib
from collections.abc import Container, Mapping
from typing import Any

from mslite_train.errors import ModelError

_WHY_REFUSED = {
    "auto_map": "so the model is defined by code in its folder, which is never run",
    "quantization_config": "so its weights are quantized. Start from the model with float weights",
    "quantization": "so MLX has quantized its weights. Start from the model with float weights",
}
# Each of these is off at that value.
_NEUTRAL_VALUES = {
    "add_cross_attention": False,
    "is_causal": True,
    "is_encoder_decoder": False,
    "mlp_bias": False,
    "partial_rotary_factor": 1,
    "pruned_heads": {},
    "rope_interleaved": False,
    "rope_traditional": False,
    "use_bidirectional_attention": False,
    "use_mrope": False,
    "use_sliding_window": False,
}
# Notes on where a model is from, its tokens, and how it was trained or is best run. The rest are settings for
# generation and for other tasks, which older versions of transformers wrote into every config.
_HARMLESS = re.compile(
    r"""
    _.* | .*_version | .*_token(_ids?|_index)? | unsloth.* | transformers\.js_config | (torch_)?dtype | is_llama_config
    | name_or_path | model_name | license | tokenizer_class | initializer_range | pretraining_tp | use_cache
    | cache_implementation | attn_implementation | (use_)?flash_att\w+ | gradient_checkpointing | keys_to_ignore_\w+
    | base_model_[tp]p_plan | chunk_size_feed_forward | max_sequence_length | (model_)?max_length | seq_length
    | output_(attentions|hidden_states|scores|past) | return_dict\w* | torchscript | use_bfloat16 | tf_legacy_loss
    | is_decoder | tie_encoder_decoder | id2label | label2id | num_labels | problem_type | finetuning_task | prefix
    | task_specific_params | min_length | max_new_tokens | do_sample | early_stopping | temperature | top_[kp]
    | typical_p | num_beam\w+ | num_return_sequences | \w+_penalty | \w*no_repeat_ngram_size | bad_words_ids
    | remove_invalid_values | \w*suppress_tokens | (\w+_)?(notes?|comments?|remarks?|description|author)
    """,
    re.VERBOSE,
)


def check_keys(config: Mapping[str, Any], followed: Container[str]) -> None:
    """Raise a ModelError clause for the first key that is set, and is neither `followed` nor harmless."""
    for key, value in config.items():
        if value is None or key in followed or _HARMLESS.fullmatch(key):
            continue
        if key in _WHY_REFUSED:
            raise ModelError(f"its config has {key!r}, {_WHY_REFUSED[key]}")
        if value != _NEUTRAL_VALUES.get(key):
            raise ModelError(
                f"its config has {key!r}: {reprlib.repr(value)}, which is not supported for this architecture and may "
                "change its results. If it is only a note, remove it from config.json"
            )
