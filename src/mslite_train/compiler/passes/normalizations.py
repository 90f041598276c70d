"""What passes have to know of a Keras Normalization that `fit` is going to adapt.

Its mean has the attribute `adapts`, which the manifest's `Constant` describes.
"""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace

import numpy as np

from mslite_train.compiler.ir import Graph, Role, rewrite


def means_awaiting_fit(graph: Graph) -> list[str]:
    """Return the names of the means of the layers that are unadapted, in a net that is untrained."""
    constants = graph.constants(Role.PARAMETER, Role.STATISTIC, Role.BUFFER)

    def has_changed(name: str, start: float) -> bool:
        return name in constants and bool((np.asarray(constants[name].data) != start).any())

    names = []
    for name, mean in constants.items():
        if "adapts" in mean.attrs:
            variance, *zero_weights = mean.attrs["adapts"]
            if not (has_changed(variance, 1) or any(has_changed(other, 0) for other in (name, *zero_weights))):
                names.append(name)
    return names


def with_weights_redrawn(graph: Graph, names: Container[str]) -> Graph:
    """Record that those weights, such as a new head's, start at random, and so do not show that the net has trained."""
    means = {
        x: replace(x, attrs={**x.attrs, "adapts": tuple(name for name in x.attrs["adapts"] if name not in names)})
        for x in graph.constants(Role.BUFFER).values()
        if "adapts" in x.attrs
    }
    return rewrite(graph, given=means) if means else graph
