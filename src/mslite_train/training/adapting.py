"""Adapts Keras's Normalization layers to the training samples, before the first step of a model's first `fit`."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from mslite_train.errors import InputError
from mslite_train.runtime.arrays import Array
from mslite_train.runtime.normalizations import LayerInputs, Normalization, awaits_adapting, normalizations_of
from mslite_train.runtime.trainer import Trainer
from mslite_train.training.batching.data import Arrays, Data, Stream
from mslite_train.training.batching.feeds import blocks_of, in_model_layout

# A loader without a length may never end.
_MAX_BATCHES = 50_000
_MAX_READ_BYTES = 1 << 31
_MAX_KEPT_BYTES = 1 << 26  # What a generator gives has to be kept for the epoch.


class _Moments:
    """The mean and the variance of each column of the matrices that are added, in float64.

    The sums are of the distances from the first row. So a large offset costs no digits, and a constant column has a
    variance of exactly 0.
    """

    def __init__(self, origin: Array) -> None:
        self._origin = origin.astype(np.float64)
        self._count = 0
        self._sums = np.zeros(len(origin))
        self._squares = np.zeros(len(origin))

    def add(self, matrix: Array) -> None:
        with np.errstate(invalid="ignore"):
            distances = matrix - self._origin
        self._count += len(matrix)
        self._sums += np.einsum("ij->j", distances)
        self._squares += np.einsum("ij,ij->j", distances, distances)

    def constants(self, layer: Normalization) -> dict[str, Array]:
        """Return the layer's mean and variance by their names."""
        with np.errstate(over="ignore", invalid="ignore"):
            shift = self._sums / self._count
            mean = (self._origin + shift).astype(np.float32)
            variance = (self._squares / self._count - shift**2).astype(np.float32)
        if not (is_finite := np.isfinite(mean) & np.isfinite(variance)).all():
            raise InputError(
                f"The {layer} cannot be adapted: its feature {np.argmin(is_finite)} is NaN or infinite for some "
                "samples, or varies too much for float32."
            )
        # Keras would divide a constant column by 1e-7, and any later change in it would swamp the net.
        variance[variance <= 0] = 1
        if not mean.any() and (variance == 1).all():  # That would pass for a layer that was never adapted.
            variance = np.nextafter(variance, np.float32(2))
        return {layer.mean: mean, layer.variance: variance}


def adapt_normalizations(trainer: Trainer, data: Data) -> Data:
    """Adapt the layers that wait for it, each after those before it. Return the data, with a generator made whole."""
    with trainer.locked():
        waiting = [layer for layer in normalizations_of(trainer) if awaits_adapting(trainer, layer)]
        if not (waiting and trainer.state.adapts_normalizations):
            return data
        unadapted = {name: trainer.session.constant(name).copy() for layer in waiting for name in layer.statistics}
    samples = data
    if isinstance(data, Stream) and data.is_one_shot:
        samples, data = _with_start_kept(data)
    try:
        while adapted := _adapt_first_layers(trainer, waiting, samples):
            waiting = [layer for layer in waiting if layer not in adapted]
    except BaseException:
        with trainer.locked():
            trainer.set_constants(unadapted)
        raise
    return data


def _adapt_first_layers(trainer: Trainer, layers: list[Normalization], data: Data) -> list[Normalization]:
    """Adapt those of the layers that have none of the others before them, in one pass over the data. Return them."""
    if not layers:
        return []
    with trainer.locked():
        inputs = LayerInputs(trainer, layers)
    moments: dict[Normalization, _Moments] = {}
    for block in _blocks(data):
        with trainer.locked():
            matrices = inputs.compute(block)
        for layer in matrices:
            if layer not in moments:
                moments[layer] = _Moments(matrices[layer][0][0])
            for matrix in matrices[layer]:
                moments[layer].add(matrix)
    with trainer.locked():
        for layer in moments:
            trainer.set_constants(moments[layer].constants(layer))
    return list(moments)


def _blocks(data: Data) -> Iterator[list[Array]]:
    """Yield the samples in blocks of little memory, not augmented, and in the layout of the model's inputs."""
    parts: Iterable[Arrays] = [data] if isinstance(data, Arrays) else data.source_batches()
    if isinstance(data, Stream) and data.length is None:
        parts = _up_to(parts, _MAX_READ_BYTES)
    for part in parts:
        for indices in blocks_of(max(part.arrays, key=lambda array: array.nbytes), part.indices):
            yield in_model_layout(part.feeds, part.take(indices))


def _up_to(batches: Iterable[Arrays], byte_limit: int) -> Iterator[Arrays]:
    total_bytes = 0
    for batch in itertools.islice(batches, _MAX_BATCHES):
        yield batch
        total_bytes += sum(array.nbytes for array in batch.arrays)
        if total_bytes >= byte_limit:
            return


def _with_start_kept(data: Stream) -> tuple[Stream, Stream]:
    """Return a generator's first batches as a list, and the generator with those put back."""
    kept: list[object] = []

    def keeping() -> Iterator[object]:
        for item in data.source:
            kept.append(copy.deepcopy(item))  # A generator may fill the same memory again.
            yield item

    for _ in _up_to(replace(data, source=keeping()).source_batches(), _MAX_KEPT_BYTES):
        pass
    return replace(data, source=kept), replace(data, source=itertools.chain(kept, data.source))
