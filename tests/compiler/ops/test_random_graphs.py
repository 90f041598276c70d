"""The kernels against the NumPy definitions of the operator table, and gradients against finite differences."""

import os

import numpy as np
import pytest
from random_graphs import MOVES, Builder

import mslite_train as mt
from mslite_train.compiler import ops
from mslite_train.compiler.backends.ms import lower
from mslite_train.compiler.ir import Op, Role, evaluate
from mslite_train.compiler.objective import Goal
from mslite_train.compiler.passes.layout import without_transposes
from mslite_train.compiler.passes.parameters import in_training_mode
from mslite_train.compiler.pipeline import training_graph
from mslite_train.formats import msfile

SEEDS = int(os.environ.get("MSLITE_TEST_SEEDS", 4))


def test_every_operator_has_a_move():
    table = {op for op in vars(ops).values() if isinstance(op, Op) and op.compute and not op.random}
    losses = {ops.cross_entropy, ops.binary_cross_entropy}  # They cannot stand in a network, and have their own tests.
    assert {op for op in table - MOVES.keys() if not op.name.endswith("_gradient")} == {*losses, ops.convert}


def assert_close(got, wanted, what):
    np.testing.assert_allclose(got, wanted, rtol=0, atol=3e-4 * max(np.abs(wanted).max(), 1), err_msg=what)


def check(first, seed):
    builder = Builder([seed, list(MOVES).index(first)])
    graph, random = builder.graph(first, 1 + seed % 4), builder.random
    arrays = [np.asarray(random.normal(size=x.shape), np.float32) for x in graph.inputs]
    parameters = graph.constants(Role.PARAMETER).values()
    given = {
        x: a.astype(float) for x, a in (*zip(graph.inputs, arrays, strict=True), *((p, p.data) for p in parameters))
    }
    (wanted,) = evaluate([graph.outputs["y"]], given)
    with mt.Model(msfile.write(lower(without_transposes(graph)))) as model:
        assert_close(model.predict(*arrays), wanted, "prediction")

    in_training = in_training_mode(graph, set(parameters)).outputs["y"]
    labels = np.asarray(wanted + random.normal(size=wanted.shape), np.float32)

    def loss(changes):
        return np.square(evaluate([in_training], given | changes)[0] - labels).mean()

    directions = {p: random.normal(size=p.shape) for p in parameters}
    slopes = {
        p: (loss({p: given[p] + 1e-7 * d}) - loss({p: given[p] - 1e-7 * d})) / 2e-7 for p, d in directions.items()
    }
    data = msfile.write(lower(training_graph(graph, [Goal("mse", None)], [(mt.SGD(1), set(parameters))])))
    for tune in (False, True):
        with mt.TrainModel(data, tune=tune, threads=1 + seed % 3) as model:
            assert_close(model.step(*arrays, labels), loss({}), f"loss, {tune=}")
            after = model.get_weights()
        for p, direction in directions.items():
            terms = (p.data - after.get(p.name, p.data)) * direction
            assert abs(terms.sum() - slopes[p]) <= 1e-3 * np.abs(terms).sum() + 1e-4 * (
                np.abs(wanted).max() + loss({})
            ), f"{p}, {tune=}"


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("first", MOVES, ids=lambda op: op.name)
def test_values_and_gradients(first, seed):
    check(first, seed)
