"""A manifest comes back as it was written, and a damaged one is refused."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest

import mslite_train as mt
from mslite_train.formats.msfile import Graph, Tensor
from mslite_train.formats.msfile.constraints import Constraint
from mslite_train.formats.msfile.manifest import (
    MANIFEST_PREFIX,
    Adapters,
    Classifier,
    Constant,
    InputQuantization,
    Manifest,
    Metadata,
    Term,
    read_manifest,
)

TENSORS = (
    Tensor("x", (8, 6)),
    Tensor("y", (8, 4)),
    Tensor("labels", (8,)),
    Tensor("losses", (8,)),
    Tensor("loss"),
    Tensor("w").with_value(np.ones((4, 6), np.int8)),
    Tensor("scales").with_value(np.ones((4, 1), np.float32)),
)
MANIFEST = Manifest(
    constants={"w": Constant("parameter", layout=((-1, 2, 3), (1, 2, 0)), penalty=(0, 0.5), biased=(0.9, 8))},
    batch_axes={"x": 0},
    ranges={"x": (-math.inf, 7.0)},
    predictions=("y",),
    loss="loss",
    terms=(Term("mse", 1, ("y",), ("labels",), "loss", losses="losses"),),
    classifiers={"y": Classifier(1, has_probabilities=False, has_log_probabilities=True)},
    metadata=Metadata({"y": ("größe", "not UTF-8: \udcff")}, mean=(0,), std=(0.25,)),
    dynamic_axes={"x": (None, "time")},
    quantized={"x": InputQuantization("int8", 0.5, -3)},
    adapters=Adapters(2, 16, 0.0, {"dense": "w"}, config={"task_type": None}),
    scales={"w": "scales"},
    constraints={"w": Constraint((2,), 0.0, 2.0)},
)
GRAPH = MANIFEST.attached_to(Graph(TENSORS, (), (0,), (1,)))
ABSENT = object()


def with_stored(path, value):
    """Return the graph with one value of its manifest's JSON changed. `path` has the keys, separated by dots."""
    stored = parent = json.loads(GRAPH.name.removeprefix(MANIFEST_PREFIX))
    *keys, last_key = (int(key) if key.isdigit() else key for key in path.split("."))
    for key in keys:
        parent = parent[key]
    if value is ABSENT:
        del parent[last_key]
    else:
        parent[last_key] = value
    return replace(GRAPH, name=MANIFEST_PREFIX + json.dumps(stored))


def test_a_manifest_comes_back_equal_and_is_written_to_the_same_text():
    assert read_manifest(GRAPH) == MANIFEST
    assert read_manifest(GRAPH).attached_to(GRAPH).name == GRAPH.name


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("batch_axes.x", -2),
        ("classifiers.y.axis", -1),
        ("constraints.w.axes", [2, -1]),
        ("batch_axes.dropped", 0),
        ("constants.dropped", {"role": "buffer"}),
        ("a_key_of_a_later_release", 1),
        ("optimizer_settings", ABSENT),
    ],
)
def test_another_way_to_store_the_same_manifest(path, value):
    assert read_manifest(with_stored(path, value)) == MANIFEST


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("version", "1"),
        ("rows_apart", ABSENT),
        ("rows_apart", 1),
        ("batch_axes.x", 2),
        ("ranges.x", [0]),
        ("constants.w.role", "weight"),
        ("constants.w.unknown", 1),
        ("constants.w.filter_rank", 2),
        ("constants.w.layout", [[-1, 5], [1, 0]]),
        ("constants.w.layout", [[-1, 2, 3], [1, 1, 0]]),
        ("constants.w.penalty", [1]),
        ("constants.w.biased", [0.9, 0]),
        ("terms.0.unknown", 1),
        ("terms.0.outputs", []),
        ("terms.0.weights", "dropped"),
        ("terms.0.batch_axis", 1),
        ("classifiers.y.chances", ABSENT),
        ("classifiers.y.axis", 2),
        ("legend.class_names.y", [1]),
        ("open_axes.x", ["time"]),
        ("quantized.x.zero", 0.5),
        ("adapters.rank", True),
        ("scales.w", "x"),
        ("scales.scales", "w"),
        ("constraints.w.rate", ABSENT),
        ("constraints.w.high", math.inf),
        ("constraints.w.axes", [3]),
    ],
)
def test_a_damaged_manifest_is_refused(path, value):
    with pytest.raises(mt.ModelError, match="its manifest is damaged"):
        read_manifest(with_stored(path, value))


def test_a_newer_manifest_asks_for_an_upgrade():
    with pytest.raises(mt.ModelError, match=r"newer version 2.*Upgrade"):
        read_manifest(with_stored("version", 2))
