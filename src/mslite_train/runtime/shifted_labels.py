"""Catches a common mistake before the first step: a language model's labels that equal its input tokens.

Hugging Face's models shift such labels by one position, and their ONNX files do not.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from mslite_train.errors import InputError
from mslite_train.runtime.arrays import Array
from mslite_train.runtime.interface import Interface

if TYPE_CHECKING:
    from mslite_train.runtime.trainer import Trainer

_MESSAGE = (
    "The labels equal the input's tokens, so the model would learn to copy them. To predict the next token, "
    "pass tokens[:, :-1] as the input and tokens[:, 1:] as the labels."
)
# With fewer different tokens, the labels may equal them by chance.
_MIN_DISTINCT_TOKENS = 4


def check_labels_are_shifted(trainer: Trainer, batch: Sequence[Array]) -> None:
    """Raise for a causal model. Another only gets a warning: it may be an autoencoder, meant to give its input back."""
    position = _find_tokens_equal_to_labels(trainer.file.interface, batch)
    if position is None:
        return
    if _is_causal(trainer, batch, position):
        raise InputError(_MESSAGE)
    warnings.warn(_MESSAGE, stacklevel=5)  # That is the caller of TrainModel.step.


def _find_tokens_equal_to_labels(interface: Interface, batch: Sequence[Array]) -> int | None:
    """Return the position of an input of tokens that equals some labels, wherever those count."""
    slots = interface.input_specs
    token_positions = [
        index for index in interface.feature_positions if slots[index].index_limit and batch[index].ndim == 2
    ]
    if not token_positions:
        return None
    for label_position, slot in enumerate(slots):
        if label_position in interface.feature_positions or not slot.index_limit:
            continue
        labels = batch[label_position]
        is_counted = labels != slot.ignored_label
        for position in token_positions:
            is_equal = batch[position].shape == labels.shape and (batch[position] == labels)[is_counted].all()
            if is_equal and len(np.unique(labels[is_counted])) >= _MIN_DISTINCT_TOKENS:
                return position
    return None


def _is_causal(trainer: Trainer, batch: Sequence[Array], position: int) -> bool:
    """Whether a token's scores depend on earlier tokens, and not on later ones. That is tried in the middle."""
    tokens, slot = batch[position], trainer.file.interface.input_specs[position]
    half = tokens.shape[1] // 2
    if not half or slot.batch_axis != 0 or not slot.index_limit:
        return False
    others = (tokens + 1) % slot.index_limit
    other_end = np.hstack([tokens[:, :half], others[:, half:]])
    other_start = np.hstack([others[:, :half], tokens[:, half:]])
    scores = []
    with trainer.eval_session(trainer.session.sized) as session:
        for variant in tokens, other_end, other_start:
            for index in trainer.file.interface.feature_positions:
                session.inputs[index][...] = variant if index == position else batch[index]
            session.compute_predictions()
            output = session.predictions[0].view(allocate=False)
            has_scores_per_token = output.shape[:2] == tokens.shape or output.shape[:1] == (tokens.size,)
            if not has_scores_per_token:
                return False
            scores.append(output.reshape(*tokens.shape, -1)[:, half - 1 : half + 1].copy())
    plain, with_other_end, with_other_start = scores
    ignores_later = np.allclose(plain[:, 0], with_other_end[:, 0], rtol=1e-6, atol=1e-7)
    ignores_earlier = np.allclose(plain[:, 1], with_other_start[:, 1], rtol=1e-6, atol=1e-7)
    return bool(ignores_later and not ignores_earlier)
