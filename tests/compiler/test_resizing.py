"""A converted model takes other sizes if they give what its source would, and refuses them otherwise."""

import numpy as np
import pytest
from onnx_text import evaluate, source, weights

import mslite_train as mt
from mslite_train.formats import msfile
from mslite_train.formats.msfile.enums import PadMode

CONSTANTS = weights(w=(3, 2, 3)) | {"pads": [0, 0, 1, 0, 0, 1], "two": [2], "zero": [0], "nine": [9], "end": [-1]}
CONSTANTS |= {"scales": [1.0, 1.0, 2.0]}
X = np.random.default_rng(0).normal(size=(3, 2, 12))


@pytest.mark.parametrize("length", [3, 8])
def test_convolutions_and_pools_take_any_size(length):
    body = "a = Conv (x, w) b = Relu (a) y = GlobalAveragePool (b)"
    with mt.Model(mt.convert(source(f"float[2, 2, {length}] x", body, CONSTANTS))) as model:
        model.resize(X.shape)
        np.testing.assert_allclose(model.predict(X), evaluate("float[3, 2, 12] x", body, CONSTANTS, X), atol=1e-5)


def test_an_embedding_takes_any_length():
    constants, x = weights(table=(5, 3)) | {"one": [1]}, np.arange(14).reshape(2, 7) % 5
    with mt.Model(
        mt.convert(source("int64[2, 4] x", "a = Gather (table, x) y = ReduceMean (a, one)", constants))
    ) as model:
        model.resize(x.shape)
        np.testing.assert_allclose(model.predict(x), constants["table"][x].mean(1, keepdims=True), atol=1e-6)


def test_pads_by_tensorflows_rule_follow_the_size():
    body, constants = "y = Conv <strides = [2, 2], {}> (x, w)", weights(w=(1, 1, 3, 3))
    graph = msfile.read(mt.convert(source("float[1, 1, 8, 8] x", body.format("pads = [0, 0, 1, 1]"), constants)))
    next(node for node in graph.nodes if node.op == "Conv2DFusion").attrs["pad_mode"] = PadMode.SAME
    x = np.random.default_rng(0).normal(size=(1, 1, 9, 9))
    with mt.Model(mt.convert(msfile.write(graph))) as model:
        model.resize(x.shape)
        wanted = evaluate("float[1, 1, 9, 9] x", body.format("pads = [1, 1, 1, 1]"), constants, x)
        np.testing.assert_allclose(model.predict(x), wanted, atol=1e-5)


@pytest.mark.parametrize(
    "body",
    [
        'y = Pad <mode = "reflect"> (x, pads)',
        'y = Resize (x, "", scales)',
        "y = Slice (x, zero, end, two)",
        "y = Slice (x, zero, nine, two)",
        "y = Gather <axis = 2> (x, end)",
        "y = MaxPool <kernel_shape = [2], strides = [2], ceil_mode = 1> (x)",
        "s = Shape <start = 2> (x) n = Cast <to = 1> (s) y = Div (x, n)",
    ],
)
def test_a_size_that_was_folded_in_cannot_change(body):
    data = source("float[2, 2, 8] x", body, CONSTANTS)
    with mt.Model(mt.convert(data)) as model, pytest.raises(mt.InputError, match="input_shapes="):
        model.resize(X.shape)
    with pytest.raises(mt.ModelError, match="input_shapes="):
        mt.convert(mt.convert(data), input_shapes={"x": X.shape})


def test_another_batch_size_is_no_other_size():
    body = "a = Conv (x, w) y = Flatten (a)"
    converted = mt.convert(source("float[1, 2, 12] x", body, CONSTANTS))
    with mt.Model(mt.convert(converted, input_shapes={"x": X.shape})) as model:
        assert model.inputs[0].shape == X.shape
        np.testing.assert_allclose(model.predict(X), evaluate("float[3, 2, 12] x", body, CONSTANTS, X), atol=1e-5)
