"""The kernels against the NumPy definitions of the operator table, and gradients against finite differences."""

import os

import numpy as np
import pytest
from random_graphs import EPSILON, MOVES, Builder, float32_tolerance

import mslite_train as mt
from mslite_train.compiler import ops
from mslite_train.compiler.backends.ms import lower
from mslite_train.compiler.ir import Op, Role, evaluate
from mslite_train.compiler.objective import LossSpec
from mslite_train.compiler.passes.layout import without_transposes
from mslite_train.compiler.passes.parameters import in_training_mode
from mslite_train.compiler.pipeline import training_graph
from mslite_train.formats import msfile

SEEDS = int(os.environ.get("MSLITE_TEST_SEEDS", 4))


def test_every_operator_has_a_move():
    table = {op for op in vars(ops).values() if isinstance(op, Op) and op.compute and not op.random}
    losses = {ops.cross_entropy, ops.binary_cross_entropy}  # They cannot stand in a network, and have their own tests.
    sizes = {ops.size_list, ops.iota}  # They have no inputs. tests/compiler/test_dynamic_sizes.py covers them.
    markers = {ops.convert, ops.boundary, ops.unfolded}  # Each equals its input.
    # Their gradients are not the slopes that finite differences find. They have their own tests.
    rounding = {op for op in table if op.name.startswith("fake_quantize")}
    without_move = {op for op in table - MOVES.keys() if not op.name.endswith("_gradient")}
    # A spectrogram needs a far longer axis than these graphs have. It has its own tests.
    assert without_move == {*losses, *sizes, *markers, *rounding, ops.spectrogram}


def check(first, seed):
    builder = Builder([seed, list(MOVES).index(first)])
    graph, random = builder.graph(first, 1 + seed % 4), builder.random
    arrays = [np.asarray(random.normal(size=x.shape), np.float32) for x in graph.inputs]
    parameters = graph.constants(Role.PARAMETER).values()
    given = {x: array.astype(float) for x, array in zip(graph.inputs, arrays, strict=True)}
    given |= {p: p.data.astype(float) for p in parameters}
    (wanted,) = evaluate([graph.outputs["y"]], given)
    with mt.Model(msfile.write(lower(without_transposes(graph)))) as model:
        np.testing.assert_allclose(model.predict(*arrays), wanted, rtol=0, atol=float32_tolerance(graph, arrays))

    in_training = in_training_mode(graph, set(parameters))
    labels = np.asarray(wanted + random.normal(size=wanted.shape), np.float32)

    def loss(changes):
        return np.square(evaluate([in_training.outputs["y"]], given | changes)[0] - labels).mean()

    directions = {p: random.normal(size=p.shape) for p in parameters}
    slopes = {
        p: (loss({p: given[p] + 1e-7 * d}) - loss({p: given[p] - 1e-7 * d})) / 2e-7 for p, d in directions.items()
    }
    # The loss and every gradient are computed from the residuals, and inherit their relative error.
    precision = float32_tolerance(in_training, arrays) / loss({}) ** 0.5 + 32 * EPSILON
    data = msfile.write(lower(training_graph(graph, [LossSpec("mse", None)], [(mt.SGD(1), set(parameters))])))
    for tune in (False, True):
        with mt.TrainModel(data, tune=tune, threads=1 + seed % 3) as model:
            assert model.step(*arrays, labels) == pytest.approx(loss({}), rel=2 * precision, abs=0), f"{tune=}"
            after = model.get_weights()
        terms = {p: (p.data - after.get(p.name, p.data)) * direction for p, direction in directions.items()}
        largest = max(np.abs(products).sum() for products in terms.values())
        for p, direction in directions.items():
            # The wheel's gradient of a power is off by twice `precision`. A gradient that cancels, as that of a bias
            # before a softmax does, keeps the error of the larger ones that it is computed from.
            tolerance = precision * (8 * np.abs(terms[p]).sum() + largest)
            # The gradient is read as the difference of two float32 parameters.
            tolerance += EPSILON * np.abs(p.data * direction).sum()
            assert abs(terms[p].sum() - slopes[p]) <= tolerance, f"{p}, {tune=}"


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("first", MOVES, ids=lambda op: op.name)
def test_values_and_gradients(first, seed):
    check(first, seed)
