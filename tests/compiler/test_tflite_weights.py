"""Sparse, blockwise and hybrid weights, and static batches, against LiteRT."""

import itertools

import numpy as np
import pytest
from export.runners import in_litert
from tflite_parts import Net, packed, scaled, table

import mslite_train as mt

pytestmark = pytest.mark.filterwarnings("ignore:The model is quantized")
RANDOM = np.random.default_rng(0)
X, TOKENS = RANDOM.normal(size=(1, 64)).astype(np.float32), np.int32([2, 0, 7])
PRUNED = (RANDOM.normal(size=(8, 64)) * np.kron(RANDOM.random((4, 4)) < 0.5, np.ones((2, 16)))).astype(np.float32)


def check(net, x=X, tolerance=1e-5, **options):
    (wanted,) = in_litert(net.file(), x, **{"xnnpack": False} | options)
    np.testing.assert_allclose(mt.Model(mt.convert(net.file())).predict(x), wanted, atol=tolerance * np.ptp(wanted))


def sparse(dense, order, compressed, blocks=None, index_kind="Int32"):
    """The stored numbers, and the tensor's sparsity. `compressed` has the levels that list their entries."""
    blocks = blocks or {}
    sides = [(size // blocks.get(axis, 1), blocks.get(axis, 1)) for axis, size in enumerate(dense.shape)]
    split = dense.reshape([*itertools.chain(*sides)])
    axes = [*range(0, split.ndim, 2), *(2 * axis + 1 for axis in blocks)]
    rest = [axis for axis in range(split.ndim) if axis not in axes]
    parts = [split.transpose(axes + rest).reshape([split.shape[axis] for axis in axes]).transpose(order)]
    levels, kind = [], ["Int32", "Uint16", "Uint8"].index(index_kind) + 1
    for level in range(len(order)):
        size = len(parts[0])
        kept = [[at for at in range(size) if level not in compressed or part[at].any()] for part in parts]
        parts = [part[at] for part, places in zip(parts, kept, strict=True) for at in places]
        if level not in compressed:
            levels.append(table("DimensionMetadata", denseSize=size))
            continue
        segments = table(f"{index_kind}Vector", values=np.cumsum([0, *map(len, kept)]).tolist())
        indices = table(f"{index_kind}Vector", values=[*itertools.chain(*kept)])
        fields = {"arraySegmentsType": kind, "arraySegments": segments, "arrayIndicesType": kind}
        levels.append(table("DimensionMetadata", format=1, arrayIndices=indices, **fields))
    sparsity = table("SparsityParameters", traversalOrder=list(order), blockMap=list(blocks), dimMetadata=levels)
    return {"data": np.array(parts, dense.dtype), "shape": dense.shape, "sparsity": sparsity}


def layer(**weights):
    return Net().tensor("x", (1, 64)).constant("w", **weights).tensor("y", (1, 8))


@pytest.mark.parametrize(
    "layout",
    [
        ((0, 1), [1]),
        ((0, 1), []),
        ((1, 0), [1], None, "Uint16"),
        ((0, 1), [0, 1], None, "Uint8"),
        ((0, 1, 2), [1], {1: 4}),
        ((0, 1, 2), [1], {0: 2}),
        ((0, 1, 2, 3), [1], {0: 2, 1: 4}),
        ((1, 0, 3, 2), [0, 1], {0: 2, 1: 8}),
    ],
)
def test_densify(layout):
    net = layer(**sparse(PRUNED, *layout)).tensor("full", (8, 64)).operator("DENSIFY", "w", "full")
    check(net.dense("x full -", "y"))
    weights = mt.TrainModel(mt.make_trainable(net.file())).get_weights(trainable=True)
    np.testing.assert_array_equal(weights["w"], PRUNED)


def test_sparse_half_precision_filters():
    filters = PRUNED.reshape(8, 2, 2, 16).astype(np.float16)
    net = Net().tensor("x", (1, 2, 2, 16)).constant("w", **sparse(filters, range(4), [3]))
    net.tensor("half", filters.shape, "FLOAT16").tensor("full", filters.shape).tensor("y", (1, 2, 2, 8))
    net.constant("b", X[0, :8]).operator("DENSIFY", "w", "half").operator("DEQUANTIZE", "half", "full")
    check(net.operator("CONV_2D", "x full b", "y", "Conv2D", strideW=1, strideH=1), X.reshape(1, 2, 2, 16))


@pytest.mark.parametrize("layout", [((0, 1), [1]), ((0, 1, 2), [1], {1: 4})])
def test_a_dense_layer_reads_sparse_weights_itself(layout):
    check(layer(**sparse(PRUNED, *layout)).constant("b", X[0, :8]).dense("x w b", "y"))


# A hybrid kernel rounds its input to 8 bits, and we do not.
HYBRID = 0.02


def test_sparse_hybrid_weights():
    stored = sparse(np.rint(PRUNED * 30).astype(np.int8), (0, 1, 2), [1], {1: 16})
    check(layer(**stored, quantization=scaled(0.03)).constant("b", X[0, :8]).dense("x w b", "y"), tolerance=HYBRID)


@pytest.mark.parametrize(("field", "value"), [("traversalOrder", [0, 0]), ("blockMap", [1]), ("dimMetadata", [])])
def test_a_damaged_layout_is_refused(field, value):
    stored = sparse(PRUNED, (0, 1), [1])
    setattr(stored["sparsity"], field, value)
    with pytest.raises(mt.ModelError, match="sparse tensor 'w'"):
        mt.convert(layer(**stored).dense("x w -", "y").file())


def test_an_index_outside_the_tensor_is_refused():
    stored = sparse(PRUNED, (0, 1), [1])
    stored["sparsity"].dimMetadata[1].arrayIndices.values[0] = 64
    with pytest.raises(mt.ModelError, match="sparse tensor 'w'"):
        mt.convert(layer(**stored).dense("x w -", "y").file())


def integers(kind):
    bits = int(kind[-1])
    values = RANDOM.integers(1 - 2 ** (bits - 1), 2 ** (bits - 1), (8, 64)).astype(np.int8)
    return {"data": packed(values, bits), "shape": (8, 64), "kind": kind}


def lookup(**weights):
    net = Net().tensor("x", (3,), "INT32").constant("w", **weights).tensor("y", (3, 64))
    return net.operator("EMBEDDING_LOOKUP", "x w", "y")


@pytest.mark.parametrize(("kind", "count"), [("UINT8", 1), ("INT8", 8), ("INT4", 1), ("INT4", 8), ("INT2", 8)])
def test_hybrid_weights(kind, count):
    weights = integers(kind) | {"quantization": scaled(RANDOM.uniform(0.01, 0.1, count))}
    check(lookup(**weights), TOKENS)
    check(layer(**weights).dense("x w -", "y"), tolerance=HYBRID)


def test_hybrid_filters_that_are_labelled_unsigned():
    net = Net().tensor("x", (1, 2, 2, 16)).tensor("y", (1, 1, 1, 8)).constant("b", X[0, :8])
    net.constant("w", **integers("UINT8") | {"shape": (8, 2, 2, 16)}, quantization=scaled(0.01))
    net.operator("CONV_2D", "x w b", "y", "Conv2D", padding=1, strideW=1, strideH=1)
    check(net, X.reshape(1, 2, 2, 16), HYBRID)


def test_unsigned_weights_stay_so_behind_a_dequantize():
    net = layer(**integers("UINT8"), quantization=scaled(0.01, [120])).tensor("real", (8, 64))
    check(net.operator("DEQUANTIZE", "w", "real").dense("x real -", "y"))


def blockwise(make, kind="INT4", details="Blockwise", **fields):
    quantization = table("QuantizationParameters", detailsType=2 if details == "Blockwise" else 3)
    quantization.details = table(details + "Quantization", **{"scales": 3, "zeroPoints": -1, "blockSize": 32} | fields)
    net = make(**integers(kind), quantization=quantization)
    return net.constant("scales", RANDOM.uniform(0.01, 0.1, (8, 2)).astype(np.float16))


def test_blockwise_weights():
    check(blockwise(lookup), TOKENS)
    check(blockwise(lookup, "INT2"), TOKENS)
    check(blockwise(layer).dense("x w -", "y"), tolerance=HYBRID, xnnpack=True)


@pytest.mark.parametrize(
    ("net", "cause"),
    [
        (blockwise(lookup, details="MultiAxis"), "multi-axis"),
        (blockwise(lookup, blockShape=[2, 32]), "blocks that are not"),
        (blockwise(lookup, blockSize=16), "a scale for each block"),
        (blockwise(lookup, zeroPoints=3), "zero points"),
        (lookup(**integers("INT8")), "no scale"),
        (lookup(**integers("INT8"), quantization=scaled([1, 2, 3])), "3 scales"),
        (lookup(**integers("INT8"), externalBuffer=1), "another file"),
        (layer(**integers("UINT8"), quantization=scaled(0.1, [128])).dense("x w -", "y"), "zero point"),
    ],
)
def test_what_would_be_misread_is_refused(net, cause):
    with pytest.raises(mt.ModelError, match=cause):
        mt.convert(net.file())


def between_casts(scale, zero=0):
    """The operators that are added compute `b` from `a`."""
    net = Net().tensor("x", (1, 64)).tensor("a", (1, 64), "INT8", quantization=scaled(0.02, [3]))
    return net.tensor("b", (1, 64), "INT8", quantization=scaled(scale, [zero])).operator("QUANTIZE", "x", "a")


def test_a_reshape_keeps_the_integers_whatever_its_result_says():
    net = between_casts(0.05, -9).constant("shape", np.int32([1, 64])).operator("RESHAPE", "a shape", "b")
    check(net.tensor("y", (1, 64)).operator("DEQUANTIZE", "b", "y"), tolerance=0.005)


def test_a_bias_has_the_scale_of_the_sums():
    net = Net().tensor("x", (1, 1, 1, 64), "INT8", quantization=scaled(0.03))
    net.constant("w", **integers("INT8") | {"shape": (8, 1, 1, 64)}, quantization=scaled([0.002] * 8))
    net.constant("b", RANDOM.integers(-30000, 30000, 8).astype(np.int32), quantization=scaled([0.001] * 8))
    net.tensor("y", (1, 1, 1, 8), "INT8", quantization=scaled(0.05))
    check(net.operator("CONV_2D", "x w b", "y", "Conv2D", strideW=1, strideH=1), X.reshape(1, 1, 1, 64), 0.02)


def sliced(shape):
    """Its slice and its reshape have the batch size in their constants."""
    rows, width = shape
    net = Net().tensor("x", shape).constant("w", X.reshape(8, 8)[:width, :width].copy()).tensor("h", shape)
    net.constant("start", np.int32([0, 1])).constant("size", np.int32([rows, 1])).tensor("part", (rows, 1))
    net.constant("shape", np.int32([rows, -1])).tensor("sum", shape).tensor("flat", shape).tensor("y", shape)
    net.dense("x w -", "h").operator("SLICE", "h start size", "part").operator("MUL", "h part", "sum", "Mul")
    return net.operator("RESHAPE", "sum shape", "flat").operator("SOFTMAX", "flat", "y", "Softmax", beta=1.0).file()


@pytest.mark.parametrize("stored", [1, 2])
def test_a_batch_in_input_shapes_keeps_the_samples_apart(stored):
    data, x, shapes = sliced((stored, 4)), X.reshape(16, 4)[:6] / 2, {"x": (6, 4)}
    wanted = np.concatenate([in_litert(data, part)[0] for part in x.reshape(-1, stored, 4)])
    np.testing.assert_allclose(mt.Model(mt.convert(data, input_shapes=shapes)).predict(x), wanted, atol=1e-5)
    for batch_size in (6, 3):
        model = mt.TrainModel(mt.make_trainable(data, loss="mse", batch_size=batch_size, input_shapes=shapes))
        np.testing.assert_allclose(model.predict(x), wanted, atol=1e-5)
