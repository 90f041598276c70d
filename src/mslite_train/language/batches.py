"""Groups token sequences into batches of similar length, as the loader that `TrainModel.fit` and `evaluate` read."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from mslite_train.language.tokenizer import Tokens
from mslite_train.runtime.arrays import Array
from mslite_train.training.batching.data import shuffler_of

_IGNORED_LABEL = -100


class Batches:
    """Yields (input_ids, logits_at, labels). With a `seed`, each epoch has an order of its own.

    Sequences are padded on the right, where a causal model never looks. Logits are asked for only at the positions
    whose next token counts.
    """

    def __init__(self, tokens: Tokens, batch_size: int, seed: int | None = None) -> None:
        self.dataset = tokens  # A checkpoint records its length, as it does a DataLoader's.
        self.batch_size = batch_size
        self.tokens_per_step = len(tokens.values) / len(self)  # The progress bar shows a speed if a loader has this.
        self._seed = seed
        self._epoch = 0

    def __len__(self) -> int:
        return math.ceil(len(self.dataset) / self.batch_size)

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __iter__(self) -> Iterator[tuple[Array, Array, Array]]:
        lengths = np.diff(self.dataset.offsets)
        order = np.arange(len(lengths))
        starts = np.arange(0, len(lengths), self.batch_size)
        if self._seed is not None:
            generator = shuffler_of(self._seed, self._epoch)
            generator.shuffle(order)
            generator.shuffle(starts)
        order = order[np.argsort(lengths[order], kind="stable")]
        for start in starts:
            yield self._batch(order[start : start + self.batch_size])

    def _batch(self, indices: Array) -> tuple[Array, Array, Array]:
        sequences = [self.dataset.sequence(index) for index in indices]
        length = max(len(ids) for ids, _ in sequences) - 1
        label_count = max(int(is_counted.sum()) for _, is_counted in sequences)
        input_ids = np.zeros((len(indices), length), np.int32)
        logits_at = np.zeros((len(indices), label_count), np.int32)
        labels = np.full((len(indices), label_count), _IGNORED_LABEL, np.int32)
        for row, (ids, is_counted) in enumerate(sequences):
            counted_positions = np.flatnonzero(is_counted)
            input_ids[row, : len(ids) - 1] = ids[:-1]
            logits_at[row, : len(counted_positions)] = counted_positions - 1
            labels[row, : len(counted_positions)] = ids[counted_positions]
        return input_ids, logits_at, labels
