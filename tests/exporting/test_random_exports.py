"""Random graphs in each format's own runtime, against the NumPy definitions of the operator table."""

import os

import numpy as np
import pytest
from ops.random_graphs import MOVES, Builder
from exporting.runners import RUNNERS

from mslite_train.exporting import Options, program_of
from mslite_train.exporting.options import target_of
from mslite_train.frontends.network import Network
from mslite_train.ir import evaluate
from mslite_train.msfile.manifest import Manifest

SEEDS = int(os.environ.get("MSLITE_TEST_SEEDS", 3))


@pytest.mark.parametrize("kind", RUNNERS)
@pytest.mark.parametrize("first", MOVES, ids=lambda op: op.name)
def test_an_export_computes_its_graph(first, kind):
    for seed in range(SEEDS):
        builder, options = Builder([seed, list(MOVES).index(first), 11]), Options(kind.split()[0])
        graph, target = builder.graph(first, 1 + seed % 4), target_of(options)
        arrays = [np.asarray(builder.random.normal(size=x.shape), np.float32) for x in graph.inputs]
        (wanted,) = evaluate([graph.outputs["y"]], dict(zip(graph.inputs, arrays, strict=True)))
        program, _ = program_of(Network(graph), target, options)
        (got,) = RUNNERS[kind](target.write(program, Manifest({}, {}), "net")[0], *arrays)
        assert got.shape == wanted.shape, seed
        np.testing.assert_allclose(got, wanted, 0, 1e-4 * max(np.abs(wanted).max(), 1), err_msg=f"{seed=}")
