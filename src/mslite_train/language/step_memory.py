"""Chooses how much memory a language model's step takes by default, which is little, even where much is free."""

from __future__ import annotations

from mslite_train.compiler.frontends.huggingface.config import DecoderConfig
from mslite_train.language.compiling import TrainingOptions

_FLOAT_BYTES = 4
_MIN_BYTES = 96 * 2**20  # Saving memory below this is not worth any time.
# With room for so many hidden states of each layer, the backward pass repeats about one forward pass.
_STATES_PER_LAYER = 3.6
_SCORE_TENSORS = 3  # The gradient of one layer's attention holds so many tensors with the size of its scores.


def preferred_step_bytes(config: DecoderConfig, options: TrainingOptions) -> int:
    """Return the room for the longest batch's logits and a few of its activations. The others are recomputed."""
    states = _STATES_PER_LAYER * config.layer_count * config.hidden_size
    # This much is needed at once within one layer, which matters for long samples and shallow models.
    one_layer = _SCORE_TENSORS * max(config.head_count * options.max_length, 2 * config.intermediate_size)
    floats_per_token = config.vocab_size + max(states, 2 * one_layer)
    return max(int(_FLOAT_BYTES * floats_per_token * options.batch_size * options.max_length), _MIN_BYTES)
