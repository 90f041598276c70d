"""Sees that an anomaly detector's threshold, which the float model got, holds for its quantized export too."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from mslite_train.compiler import ops
from mslite_train.compiler.ir import Graph, require
from mslite_train.compiler.passes.state import own_outputs
from mslite_train.errors import InputError, Option
from mslite_train.export.options import Options
from mslite_train.export.report import Report
from mslite_train.formats.msfile.manifest import Classifier, Manifest

_MAX_CHANGED_VERDICTS = 0.02


@dataclass(frozen=True)
class _Verdict(Classifier):
    """Reads a score as a yes above `limit`."""

    limit: float = 0.0

    @property
    def threshold(self) -> float:
        return self.limit


def threshold_of(manifest: Manifest, options: Options) -> float | None:
    """Return None unless the export gives an anomaly score. Until `fit` has set a threshold, nothing is an anomaly."""
    if manifest.metadata.threshold is None and manifest.trains_anomaly_score and options.outputs is None:
        return math.inf
    return manifest.metadata.threshold


def comparing_verdicts(graph: Graph, options: Options) -> Options:
    """Return the options with which the report counts the verdicts that quantizing changes."""
    assert options.threshold is not None
    if options.calibration is None:
        raise InputError(
            f"A quantized anomaly detector needs {Option.CALIBRATION} with normal samples, which show that its "
            "threshold still holds."
        )
    verdict = _Verdict(axis=None, has_probabilities=False, limit=options.threshold)
    return replace(options, classifiers=dict.fromkeys(own_outputs(graph), verdict))


def check_threshold_holds(quantized: Graph, report: Report) -> None:
    """Raise a ModelError clause if the export could miss faults, or would raise false alarms."""
    require(
        not any(y.quant_params or y.op is ops.convert for y in own_outputs(quantized).values()),
        "its anomaly score would be an integer, whose range ends with the normal samples and so hides faults. "
        f"Leave its inputs and outputs floats, and let {Option.KEEP_FLOAT} be unset or name the score's layers",
    )
    changed = report.changed_answers or 0
    require(
        changed <= _MAX_CHANGED_VERDICTS,
        f"quantizing changes the verdict on {changed:.0%} of the calibration samples, so its threshold would not hold. "
        "Export it in float32",
    )
