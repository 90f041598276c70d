"""Labels that equal a language model's tokens. Hugging Face's models shift them, and their ONNX files do not."""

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

_UNSHIFTED = (
    "The labels equal the input's tokens, so the model would learn to copy them. To predict the next token, "
    "pass tokens[:, :-1] as the input and tokens[:, 1:] as the labels."
)


def check_labels_are_shifted(trainer: Trainer, batch: Sequence[Array]) -> None:
    """A model that looks ahead may be an autoencoder, which is meant to give its input back."""
    position = _tokens_equal_to_labels(trainer.file.interface, batch)
    if position is None:
        return
    if _is_causal(trainer, batch, position):
        raise InputError(_UNSHIFTED)
    warnings.warn(_UNSHIFTED, stacklevel=4)


def _tokens_equal_to_labels(interface: Interface, batch: Sequence[Array]) -> int | None:
    """The position of such an input."""
    texts = [at for at in interface.features if interface.slots[at].limit and batch[at].ndim == 2]
    for at, slot in enumerate(interface.slots):
        if not texts or at in interface.features or not slot.limit:
            continue
        labels = batch[at]
        counted = labels != slot.ignored
        for text in texts:
            is_equal = batch[text].shape == labels.shape and (batch[text] == labels)[counted].all()
            if is_equal and len(np.unique(labels[counted])) > 3:
                return text
    return None


def _is_causal(trainer: Trainer, batch: Sequence[Array], position: int) -> bool:
    """Whether other tokens in the second half leave the scores of the first half's last token as they are."""
    tokens, slot = batch[position], trainer.file.interface.slots[position]
    half = tokens.shape[1] // 2
    if not half or slot.axis != 0 or not slot.limit:
        return False
    changed = tokens.copy()
    changed[:, half:] = (tokens[:, half:] + 1) % slot.limit
    scores = []
    with trainer.eval_session(trainer.session.sized) as session:
        for text in tokens, changed:
            for at in trainer.file.interface.features:
                session.inputs[at][...] = text if at == position else batch[at]
            session.native.run_step()
            output = session.predictions[0].view(allocate=False)
            if output.shape[:2] != tokens.shape and output.shape[:1] != (tokens.size,):
                return False
            scores.append(output.reshape(*tokens.shape, -1)[:, half - 1].copy())
    return bool(np.allclose(scores[0], scores[1], rtol=1e-6, atol=1e-7))
