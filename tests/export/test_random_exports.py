"""Random graphs in each format's own runtime, against the NumPy definitions of the operator table."""

import math
import os

import numpy as np
import pytest
from compiler.ops.random_graphs import MOVES, Builder, evaluate_with_errors, float32_tolerance
from export.runners import RUNNERS

from mslite_train.compiler import ops
from mslite_train.compiler.frontends.stored_network import Network
from mslite_train.compiler.ir import Graph, evaluate
from mslite_train.compiler.passes.loops import with_loops_unrolled
from mslite_train.compiler.passes.quantization import with_simulated_quantization
from mslite_train.export import Options, build_program, quantizing
from mslite_train.export.cleaning import clean
from mslite_train.export.options import target_of
from mslite_train.formats.msfile.manifest import Manifest
from mslite_train.formats.pieces import joined

SEEDS = int(os.environ.get("MSLITE_TEST_SEEDS", 3))


@pytest.mark.parametrize("kind", RUNNERS)
@pytest.mark.parametrize("first", MOVES, ids=lambda op: op.name)
def test_an_export_computes_its_graph(first, kind):
    for seed in range(SEEDS):
        builder, options = Builder([seed, list(MOVES).index(first), 11]), Options(kind.split()[0])
        graph, target = builder.graph(first, 1 + seed % 4), target_of(options)
        arrays = [np.asarray(builder.random.normal(size=x.shape), np.float32) for x in graph.inputs]
        (wanted,) = evaluate([graph.outputs["y"]], dict(zip(graph.inputs, arrays, strict=True)))
        program, _ = build_program(Network(graph), target, options)
        (got,) = RUNNERS[kind](joined(target.write(program, Manifest({}, {}), "net")[0]), *arrays)
        assert got.shape == wanted.shape, seed
        np.testing.assert_allclose(got, wanted, 0, float32_tolerance(graph, arrays), err_msg=f"{seed=}")


def errors_from_ties(graph, arrays):
    """Return how many steps each entry of a quantized graph's output moves, in each of some runs with other rounding.

    Integer kernels round twice as they rescale, so what lies within a quarter of a step of a tie may go either way.
    Later layers pass that on. The runs round all such ties up, all down, and in random mixtures.
    """
    random = np.random.default_rng(0)

    def run(nudges):
        def quantize(value, array):
            if not (params := value.quant_params):
                return array
            nudge = random.choice(nudges, array.shape) if value.op else 0
            integers = np.floor(array / params.scale + 0.5 + nudge)
            return integers.clip(-128 - params.zero_point, 127 - params.zero_point) * params.scale

        return evaluate_with_errors(graph, arrays, quantize)

    exact = run([0])
    return [steps_between(run(nudges), exact, graph) for nudges in ([-0.25], [0.25], *[[-0.25, 0.25]] * 4)]


def steps_between(first, second, graph):
    return np.rint(np.abs(first - second) / graph.outputs["y"].quant_params.scale)


def check_int8(graph, kind, random, seed):
    arrays = [np.asarray(random.normal(size=x.shape), np.float32) for x in graph.inputs]
    options = Options(kind.split()[0], quantize="full", calibration=tuple(arrays), keep_float=[])
    target = target_of(options)
    quantized, _ = quantizing.quantize_graph(graph, clean(graph, options), options)
    quantized = with_loops_unrolled(quantized)
    rounding = with_simulated_quantization(quantized)
    (wanted,) = evaluate([rounding.outputs["y"]], dict(zip(rounding.inputs, arrays, strict=True)))
    program, _ = build_program(Network(graph), target, options)
    (got,) = RUNNERS[kind](joined(target.write(program, Manifest({}, {}), "net")[0]), *arrays)
    error, allowed = steps_between(got, wanted, quantized), errors_from_ties(quantized, arrays)
    # The kernels' own mixture of ties may be somewhat worse than the worst of the few that were tried.
    assert error.max() <= 1.5 * max(errors.max() for errors in allowed), seed
    assert error.mean() <= 1.5 * max(errors.mean() for errors in allowed), seed


@pytest.mark.parametrize("kind", RUNNERS)
@pytest.mark.parametrize("first", MOVES, ids=lambda op: op.name)
def test_int8_rounds_where_the_scheme_says(first, kind):
    for seed in range(math.ceil(SEEDS / 3)):
        builder = Builder([seed, list(MOVES).index(first), 12])
        check_int8(builder.graph(first, 1), kind, builder.random, seed)


def layered(b):
    x = start = b.input_like((b.number(1, 3), b.number(4, 9), b.number(4, 9), b.choice(1, 3, 8, 17)))
    for _ in range(b.number(1, 2)):
        groups, before = b.choice(1, 1, x.shape[3]), x
        window, count = b.window(x.shape[1:3]), b.choice(1, 5, 16, x.shape[3]) if groups == 1 else groups
        x = ops.convolution(x, b.parameter(count, *window.size, x.shape[3] // groups), window, groups)
        x = b.choice(ops.relu, ops.relu6, lambda x: x)(x + b.parameter(count) if b.choice(0, 1) else x)
        x = ops.relu(x + before) if x.shape == before.shape else x
        pool = b.choice(None, ops.max_pool, ops.average_pool)
        x = ops.pool(pool, x, b.window(x.shape[1:3], pool=True)) if pool else x
    x, flipped = ops.view(x, x.shape[0], -1), b.choice(False, True)
    weights = b.parameter(*(x.shape[1], 11)[:: -1 if flipped else 1])
    return Graph((start,), {"y": ops.matmul(x, weights, flips=(False, flipped)) + b.parameter(11)})


@pytest.mark.parametrize("kind", RUNNERS)
def test_layers_in_int8(kind):
    for seed in range(SEEDS * 5):
        builder = Builder([seed, 13])
        builder.inputs = []
        check_int8(layered(builder), kind, builder.random, seed)
