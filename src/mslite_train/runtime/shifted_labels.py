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
    """Whether other tokens in the second half leave the scores of the first half's last token as they are."""
    interface = trainer.file.interface
    tokens, slot = batch[position], interface.input_specs[position]
    half = tokens.shape[1] // 2
    if not half or slot.batch_axis != 0 or not slot.index_limit:
        return False
    other_tokens = tokens.copy()
    other_tokens[:, half:] = (tokens[:, half:] + 1) % slot.index_limit
    scores = []
    with trainer.eval_session(trainer.session.sized) as session:
        for variant in tokens, other_tokens:
            for index in interface.feature_positions:
                session.inputs[index][...] = variant if index == position else batch[index]
            session.native.run_step()
            output = session.predictions[0].view(allocate=False)
            has_scores_per_token = output.shape[:2] == tokens.shape or output.shape[:1] == (tokens.size,)
            if not has_scores_per_token:
                return False
            scores.append(output.reshape(*tokens.shape, -1)[:, half - 1].copy())
    return bool(np.allclose(scores[0], scores[1], rtol=1e-6, atol=1e-7))
