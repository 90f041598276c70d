"""Records how far the outputs of a quantized source reach in training.

Training does not clip them to the source's ranges. An export into that source needs to know whether they still fit.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mslite_train.formats.msfile.manifest import REGRESSION_LOSSES
from mslite_train.runtime.arrays import Array
from mslite_train.runtime.model_file import ModelFile
from mslite_train.runtime.session import Session


class OutputRanges:
    """The present state of `SourceInterface.output_ranges`. The manifest is too large to rewrite at each step."""

    def __init__(self, file: ModelFile) -> None:
        self._file = file
        manifest, source = file.manifest, file.manifest.source
        self._ranges = None if source is None or source.output_ranges is None else dict(source.output_ranges)
        probabilities = {name for name, classifier in manifest.classifiers.items() if classifier.has_probabilities}
        is_quantized = bool(source and (source.activation_types or source.quantized_ports))
        # The position of each watched output, by its name.
        self.watched = {
            info.name: position
            for position, info in enumerate(file.interface.outputs)
            if is_quantized and info.name not in probabilities
        }
        input_names = [info.name for info in file.interface.inputs]
        self._label_positions = {
            term.outputs[0]: input_names.index(term.labels[0])
            for term in manifest.terms
            if self.watched and term.kind in REGRESSION_LOSSES
        }

    def add_step(self, session: Session, batch: Sequence[Array]) -> None:
        """Cover the predictions of the step that `session` has just taken on `batch`.

        A regression counts only as far as its targets reach too. So neither a step that overshoots nor a stray target
        makes the scale coarse.
        """
        ranges = self._ranges or {}
        for name, position in self.watched.items():
            predictions = session.predictions[position].view(allocate=False)
            extremes = np.array([predictions.min(), predictions.max()])
            if name in self._label_positions:
                targets = batch[self._label_positions[name]]
                extremes = extremes.clip(targets.min(), targets.max())
            if np.isfinite(extremes).all():
                low, high = ranges.get(name, (0.0, 0.0))
                ranges[name] = min(low, float(extremes[0])), max(high, float(extremes[1]))
        self._ranges = ranges or self._ranges

    def forget(self) -> None:
        """Call this when the model gets weights that no step has seen."""
        if self.watched:
            self._ranges = None

    def store(self) -> None:
        """Put the ranges into the file's manifest, for saving or exporting it."""
        manifest = self._file.manifest
        if self.watched and manifest.source:
            ranges = None if self._ranges is None else dict(self._ranges)
            self._file.set_manifest(replace(manifest, source=replace(manifest.source, output_ranges=ranges)))
