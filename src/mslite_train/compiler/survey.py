"""Looks at a source before it is compiled for training, so that the command can decide on its head and what trains."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from mslite_train.compiler.frontends.formats import open_source
from mslite_train.compiler.frontends.ms.output_shapes import ShapeProbe
from mslite_train.compiler.frontends.source import CompiledLoss
from mslite_train.compiler.ir import Graph, Role
from mslite_train.compiler.ir.sizes import examples_of
from mslite_train.compiler.passes.state import own_outputs
from mslite_train.compiler.sizing import NetworkBuilder
from mslite_train.errors import ModelError


@dataclass(frozen=True, kw_only=True)
class Survey:
    """What is known of a model and of the one output that is to train."""

    sample_shape: tuple[int, ...] | None = None  # That of the output for one sample. None if there are several outputs.
    class_names: tuple[str, ...] = ()
    label_columns: tuple[str, ...] = ()  # Those of the table that it was trained on.
    has_loss: bool = False  # Whether it brings a loss, as a compiled Keras model does.
    is_regression: bool = False  # Whether that loss is for numbers.
    has_frozen_layers: bool = False  # Whether it has frozen most of its parameters, and so says what trains.
    is_untrained: bool = False


def survey_source(
    path: str,
    output: str | None,
    input_shapes: Mapping[str, Sequence[int]],
    batch_axis: int | None,
    probe: ShapeProbe,
) -> Survey:
    """The arguments are those of `make_trainable`. A ModelError's text is a clause."""
    source = open_source(path, [output] if output else (), list(input_shapes), probe=probe, augment=False)
    if source.state:  # Its sample is a sequence of calls, and so are its labels.
        return Survey()
    graph = NetworkBuilder(source, input_shapes, batch_axis).as_declared()
    outputs = {name: y for name, y in own_outputs(graph).items() if output in (None, name)}
    parameters = graph.constants(Role.PARAMETER)
    has_frozen_base = 2 * len(source.frozen & parameters.keys()) > len(parameters)
    survey = Survey(has_frozen_layers=has_frozen_base, is_untrained=_has_first_weights(graph))
    if len(outputs) != 1:
        return survey
    losses: Mapping[str, CompiledLoss] = {}
    with contextlib.suppress(ModelError):  # `make_trainable` reports one that it cannot take, unless it gets another.
        losses = source.losses()
    ((name, y),) = outputs.items()
    batch_axis = graph.batch_axes.get(name, 0)
    return replace(
        survey,
        sample_shape=tuple(size for axis, size in enumerate(examples_of(y.shape)) if axis != batch_axis),
        class_names=source.class_names.get(name) or source.metadata.class_names.get(name, ()),
        label_columns=source.metadata.label_columns,
        has_loss=name in losses,
        is_regression=name in losses and "entropy" not in losses[name].name.casefold(),
    )


def _has_first_weights(graph: Graph) -> bool:
    """Whether each running statistic still has one value throughout, or without any, each bias and each scale.

    PyTorch draws its first biases at random, so a net of its own without batch norms passes for trained.
    """
    vectors = [x for x in graph.constants(Role.PARAMETER).values() if x.rank and max(x.shape) == x.size]
    telling = list(graph.constants(Role.STATISTIC).values()) or vectors
    return all(x.data is None or not np.ptp(np.asarray(x.data)) for x in telling)
