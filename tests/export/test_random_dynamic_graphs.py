"""Random graphs with dynamic dimensions, in training and in each export, against NumPy at each size from 1 to 20.

Training also runs at its largest size, and the exports at a far larger one.
"""

import os

import numpy as np
import pytest
from compiler.ops.random_graphs import EPSILON, MOVES, Builder, float32_tolerance
from export.runners import RUNNERS

import mslite_train as mt
from mslite_train.compiler import ops
from mslite_train.compiler.backends.ms import lower_with_sizes
from mslite_train.compiler.backends.ms.sizes import with_size_record
from mslite_train.compiler.frontends.stored_network import Network
from mslite_train.compiler.ir import Role, evaluate
from mslite_train.compiler.ir.sizes import Dimensions, bind, is_dynamic
from mslite_train.compiler.objective import LossSpec
from mslite_train.compiler.passes.parameters import in_training_mode
from mslite_train.compiler.pipeline import training_graph
from mslite_train.export import Options, build_program
from mslite_train.export.options import target_of
from mslite_train.formats import msfile
from mslite_train.formats.msfile.manifest import Manifest
from mslite_train.formats.msfile.repairs import with_repairs
from mslite_train.formats.pieces import joined

SEEDS = int(os.environ.get("MSLITE_TEST_SEEDS", 1))
LARGEST = {"n": 67, "m": 5}
FAR_LARGER = {"n": 1601, "m": 6}  # From 1500 on, a matmul needs a workaround.
SMALL = [{"n": n, "m": n * 3 % 5 + 1 if n > 1 else 1} for n in range(1, 21)]
MOVES_PER_GRAPH = 4


def network_of(seed, part):
    """The graphs of one seed have each move once."""
    dimensions = Dimensions()
    for name, size in LARGEST.items():
        dimensions.add(name, size)
    order = np.random.default_rng(seed).permutation(len(MOVES))[part * MOVES_PER_GRAPH :][:MOVES_PER_GRAPH]
    graph = Builder([seed, part, 14], dimensions).dynamic_graph([list(MOVES)[index] for index in order])
    axes = {x.name: tuple(str(size) if is_dynamic(size) else None for size in x.shape) for x in graph.inputs}
    if "m" not in axes["x0"]:
        del dimensions.examples["m"]
    return Network(graph, axes)


def trainable(network):
    graph = network.graph
    groups = [(mt.SGD(1), set(graph.constants(Role.PARAMETER).values()))]
    with graph.dimensions.temporary_guards():
        lowered = lower_with_sizes(training_graph(graph, [LossSpec("mse", None)], groups), {})
        return msfile.write(with_repairs(with_size_record(lowered, network)))


def exported(network, kind):
    options = Options(kind)
    program, report = build_program(network, target_of(options), options)
    assert not report.warnings
    return joined(target_of(options).write(program, Manifest({}, {}), "net")[0])


def takes(kind, graph, sizes):
    """C has one static size. A .ms file has nodes for each step of a loop, and for each doubling of a scatter."""
    if kind == "ms" and sizes is FAR_LARGER:
        return not any(y.op in (ops.recurrent, ops.segment_sum) for y in graph.values())
    return kind != "c" or sizes is LARGEST


def check_gradients(model, graph, arrays, sizes, tolerance, random):
    """Compare the slope along a random direction with a finite difference. `graph` is in training mode."""
    parameters = graph.constants(Role.PARAMETER).values()
    directions = {p: random.normal(size=p.shape) for p in parameters}
    inputs = {x: array.astype(float) for x, array in zip(graph.inputs, arrays, strict=True)}
    above, below = (
        evaluate([graph.outputs["y"]], inputs | {p: p.data + step * d for p, d in directions.items()}, sizes)[0]
        for step in (1e-7, -1e-7)
    )
    labels = np.asarray(above + random.normal(size=above.shape), np.float32)
    losses = [np.square(y - labels).mean() for y in (above, below)]
    gradients = model.gradients(*arrays, labels)
    terms = np.concatenate([np.ravel(gradients.get(p.name, 0) * d) for p, d in directions.items()])
    # A gradient is a sum over all the residuals, and inherits their errors, even if its terms cancel.
    precision = tolerance / losses[0] ** 0.5 + 32 * EPSILON
    scale = np.abs(terms).sum() + np.abs((above - labels) * (above - below) / 1e-7).mean()
    assert abs(terms.sum() - (losses[0] - losses[1]) / 2e-7) <= 8 * precision * scale + 1e-8, sizes


@pytest.mark.parametrize("part", range(-(-len(MOVES) // MOVES_PER_GRAPH)))
@pytest.mark.parametrize("seed", range(SEEDS))
def test_training_and_exports_at_each_size(seed, part):
    network, random = network_of(seed, part), np.random.default_rng(0)
    graph = network.graph
    in_training = in_training_mode(graph, set(graph.constants(Role.PARAMETER).values()))
    has_batch_norm = any(y.op is ops.batch_norm for y in graph.values())
    exports = {kind: exported(network, kind) for kind in ("ms", "onnx", "tflite", "c")}
    model = mt.TrainModel(trainable(network), threads=1 + part % 2)
    for sizes in (LARGEST, *SMALL, FAR_LARGER):
        arrays = [random.normal(size=[bind(n, sizes) for n in x.shape]).astype(np.float32) for x in graph.inputs]
        inputs = {x: array.astype(float) for x, array in zip(graph.inputs, arrays, strict=True)}
        (wanted,) = evaluate([graph.outputs["y"]], inputs, sizes)
        tolerance = float32_tolerance(graph, arrays, sizes)
        results = {kind: RUNNERS[kind](data, *arrays)[0] for kind, data in exports.items() if takes(kind, graph, sizes)}
        if sizes is not FAR_LARGER:
            results["training"] = model.predict(*arrays)
            in_step = float32_tolerance(in_training, arrays, sizes) if has_batch_norm else tolerance
            check_gradients(model, in_training, arrays, sizes, in_step, random)
        for kind, got in results.items():
            assert got.shape == wanted.shape, (kind, sizes)
            np.testing.assert_allclose(got, wanted, 0, tolerance, err_msg=f"{kind} at {sizes}")
