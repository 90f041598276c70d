"""The `calibration=` of `make_trainable`. It runs graphs for the compiler, which cannot load the runtime itself."""

from __future__ import annotations

from collections.abc import Mapping

from mslite_train.compiler.ir import Graph
from mslite_train.errors import Option
from mslite_train.export.calibration import CalibrationSamples
from mslite_train.export.cleaning import clean
from mslite_train.export.options import Options
from mslite_train.export.quantizing import quantize_without_measuring
from mslite_train.export.report import Comparison
from mslite_train.formats.msfile.manifest import Classifier


class TrainingSamples:
    """It implements the compiler's `Calibration`."""

    def __init__(self, calibration: object) -> None:
        self._calibration = calibration

    def quantize(self, graph: Graph) -> Graph:
        options = Options(quantize="full", calibration=self._calibration, keep_float=())
        return quantize_without_measuring(graph, clean(graph, options), options)

    def compare(self, float_graph: Graph, rounded: Graph, classifiers: Mapping[str, Classifier]) -> list[str]:
        comparison = Comparison(float_graph, CalibrationSamples(float_graph, self._calibration), classifiers)
        return (
            comparison.drift_of(rounded)
            .to_report(f"Measure its accuracy, or leave out {Option.QUANTIZE_FROZEN}.")
            .warnings
        )
