"""Graphs with a dynamic batch and length, in each format's own runtime at many sizes, against NumPy."""

import numpy as np
import onnx
import pytest
from export.runners import RUNNERS

import mslite_train as mt
from mslite_train.compiler import ops
from mslite_train.compiler.frontends.stored_network import Network
from mslite_train.compiler.ir import FLOAT, INT, Graph, Role, Value, constant, evaluate, literal
from mslite_train.compiler.ir.sizes import Dimensions, ceil_divide, example_of, is_equal, larger, smaller
from mslite_train.compiler.ir.static import with_static_sizes
from mslite_train.compiler.pipeline import resize_inference_model
from mslite_train.export import Options, build_program
from mslite_train.export.options import target_of
from mslite_train.formats import msfile
from mslite_train.formats.msfile.manifest import Manifest
from mslite_train.formats.pieces import joined
from mslite_train.runtime.hazards import check_official_library_can_predict

CHANNELS, LARGE = 4, 601
FORMATS = ("ms", "onnx", "tflite")
REFUSAL = r"(?i)reshape|could not (run|resize)"


def weight(random, *shape):
    return constant(f"w{random.integers(2**30)}", random.normal(size=shape) / 3, Role.PARAMETER)


def window(x, size, stride, pads=None, dilation=1):
    """Without `pads`, the padding is "same"."""
    result = ops.Window((size,), (stride,), (dilation,), (pads or (0, 0),))
    return result if pads else result.with_same_pads(x.shape[1:2])


def conv(size, *settings):
    return lambda x, random: ops.convolution(x, weight(random, CHANNELS, size, CHANNELS), window(x, size, *settings))


def pool(op, *settings):
    return lambda x, random: ops.pool(op, x, window(x, *settings))


def sliced(*bounds):
    return lambda x, random: ops.slice_axis(x, 1, slice(*bounds))


def positions(x, dtype=INT):
    return ops.view(ops.arange(x.shape[1], dtype), -1, 1)


def causal_attention(x, random):
    scores = ops.numpy_matmul(x, ops.numpy_matmul(x, weight(random, CHANNELS, CHANNELS)), flip_b=True)
    mask = ops.where(ops.arange(x.shape[1]) <= positions(x), literal(0, FLOAT), -np.inf)
    return ops.numpy_matmul(ops.softmax(scores + mask, axes=(2,)), x)


def attention_pooling(x, random):
    """Its matmul has one row, which is as long as the input."""
    scores = ops.numpy_matmul(weight(random, 1, CHANNELS), x, flip_b=True)
    return ops.numpy_matmul(ops.softmax(scores, axes=(2,)), x)


def grouped_conv(x, random):
    return ops.convolution(x, weight(random, CHANNELS, 3, CHANNELS // 2), window(x, 3, 1, (1, 1)), groups=2)


def class_token(x, random):
    return ops.join([ops.expand(weight(random, 1, 1, CHANNELS), (x.shape[0], 1, CHANNELS)), x], 1)


def rounded_sizes(x, random):
    batch, length, _ = x.shape
    sizes = [(7 - length) // 3, (5 - 2 * length) % 4, length * length // (batch + 1), smaller(length, 9) % batch]
    return x + literal(sizes, FLOAT) / 64


def every_other_overwritten(x, random):
    indices = ops.view(ops.arange(ceil_divide(x.shape[1], 2)) * 2, 1, -1, 1)
    updates = ops.slice_axis(x, 1, slice(None, None, 2)) * 3
    return ops.scatter_elements(x, ops.expand(indices, updates.shape), updates, 1)


def only_if(condition):
    def layer(x, random):
        assert condition(x.shape[1])
        return ops.view(x * 2, -1, 1, CHANNELS)

    return layer


LAYERS = {
    "valid conv": conv(3, 2, (0, 0)),
    "padded conv": conv(5, 1, (2, 2)),
    "unevenly padded conv": conv(3, 2, (0, 1)),
    "same conv": conv(3, 2),
    "wide same conv": conv(7, 2),
    "same conv with gaps": conv(2, 5),
    "same conv of one tap": conv(1, 2),
    "dilated same conv": conv(3, 2, None, 2),
    "transposed conv": lambda x, random: ops.transposed_convolution(
        x, weight(random, CHANNELS, 4, CHANNELS), window(x, 4, 2, (1, 1))
    ),
    "same max pool": pool(ops.max_pool, 3, 2),
    "same average pool": pool(ops.average_pool, 3, 2),
    "same max pool with gaps": pool(ops.max_pool, 2, 4),
    "same average pool with gaps": pool(ops.average_pool, 2, 4),
    "padded max pool": pool(ops.max_pool, 3, 2, (1, 1)),
    "padded average pool": pool(ops.average_pool, 3, 2, (1, 1)),
    "pad to a multiple": lambda x, random: ops.pad_or_crop(x, {1: (1, -x.shape[1] % 4)}, 0.5),
    "all but the first": sliced(1, None),
    "last three": sliced(-3, None),
    "first nine": sliced(9),
    "every third": sliced(None, None, 3),
    "reversed": sliced(None, None, -1),
    "position table": lambda x, random: x + ops.slice_axis(weight(random, 40, CHANNELS), 0, slice(x.shape[1])),
    "sinusoids": lambda x, random: x * ops.cos(positions(x, FLOAT) * np.float32([1, 1 / 4, 1 / 16, 1 / 64])),
    "repeated": lambda x, random: ops.gather(x, ops.arange(x.shape[1] * 2) / 2, 1),
    "mean of at least eight": lambda x, random: ops.reduce_sum(x, axes=(1,)) / literal(larger(x.shape[1], 8), FLOAT),
    "causal attention": causal_attention,
    "class token": class_token,
    "every other overwritten": every_other_overwritten,
    "largest half": lambda x, random: ops.top_k(x, ceil_divide(x.shape[1], 2), 1)[0],
    "rounded sizes": rounded_sizes,
    "even length": only_if(lambda length: is_equal(length % 2, 0)),
    "not nine": only_if(lambda length: not is_equal(length, 9)),
}
GUARDING = ("even length", "not nine")


def network_of(layers, seed=0):
    dimensions, random = Dimensions(), np.random.default_rng(seed)
    y = x = Value((dimensions.add("batch", 2), dimensions.add("time", 16), CHANNELS), FLOAT, Role.INPUT, "x")
    for layer in layers:
        if example_of(y.shape[1]) >= 3:  # A shorter input would not fit every window.
            y = layer(y, random)
    graph = Graph((x,), {"y": y}, batch_axes={"x": 0}, dimensions=dimensions)
    return Network(graph, {"x": ("batch", "time", None)}, "batch")


def exported(network, kind, **options):
    options = Options(kind, **options)
    program, report = build_program(network, target_of(options), options)
    return joined(target_of(options).write(program, Manifest({}, {}), "net")[0]), report.warnings


def check_each_size(network, kind, lengths, tolerance=1e-4, **options):
    graph, random = network.graph, np.random.default_rng(0)
    guards = [*graph.dimensions.guards]
    data, warning_texts = exported(network, kind.removesuffix(" in Model"), **options)
    assert not [text for text in warning_texts if "takes only" in text]
    assert [*graph.dimensions.guards] == guards
    run = RUNNERS.get(kind, lambda data, x: [mt.Model(data).predict(x)])
    for length in lengths:
        sizes = {"batch": 1 + length % 3 if kind in RUNNERS else 2, "time": length}
        x = random.uniform(-1, 1, (sizes["batch"], length, CHANNELS)).astype(np.float32)
        if all(guard.holds(sizes) for guard in guards):
            (wanted,) = evaluate([graph.outputs["y"]], {graph.inputs[0]: x}, sizes)
            (got,) = run(data, x)
            assert got.shape == wanted.shape, sizes
            np.testing.assert_allclose(got, wanted, 1e-5, tolerance, err_msg=str(sizes))
        else:
            with pytest.raises(Exception, match=REFUSAL):
                run(data, x)


@pytest.mark.parametrize("kind", [*FORMATS, "ms in Model"])
@pytest.mark.parametrize("name", LAYERS)
def test_each_size_is_right_or_breaks_a_guard(name, kind):
    lengths = [*range(1, 21), LARGE] if kind in FORMATS else [1, 9, 16, 22]
    check_each_size(network_of([LAYERS[name]]), kind, lengths)


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("seed", range(12))
def test_layers_in_a_row(seed, kind):
    names = np.random.default_rng(seed).choice([name for name in LAYERS if name not in GUARDING], 3)
    check_each_size(network_of([LAYERS[name] for name in names], seed), kind, [*range(1, 21), LARGE])


@pytest.mark.parametrize("quantize", [False, True, "full"])
def test_an_app_can_enlarge_a_grouped_convolution(quantize):
    samples = np.random.default_rng(1).uniform(-1, 1, (200, 16, CHANNELS)).astype(np.float32)
    options = {"quantize": quantize, "calibration": samples} if quantize else {}
    # The outputs reach about 2, so a step of int8 is 0.02, and a rare value is clipped.
    check_each_size(network_of([grouped_conv]), "ms", [1, 16, 17, 200], 0.25 if quantize else 1e-4, **options)


def test_a_grouped_convolution_of_a_static_batch():
    graph = with_static_sizes(network_of([grouped_conv]).graph, {"batch": 2, "time": 16})
    x = np.random.default_rng(0).normal(size=graph.inputs[0].shape).astype(np.float32)
    (wanted,) = evaluate([graph.outputs["y"]], {graph.inputs[0]: x})
    np.testing.assert_allclose(mt.Model(exported(Network(graph), "ms")[0]).predict(x), wanted, atol=1e-5)


def test_one_row_may_grow_long():
    network = network_of([attention_pooling])
    check_each_size(network, "ms", [1, 16, 1601])
    data, _ = exported(network, "ms")
    check_official_library_can_predict(resize_inference_model(msfile.read(data), [(1, 1601, CHANNELS)], None))


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("quantize", [True, "full"])
def test_calibration_leaves_the_sizes_dynamic(quantize, kind):
    network = network_of([LAYERS[name] for name in ("same conv", "class token", "causal attention", "padded conv")])
    samples = np.random.default_rng(1).uniform(-1, 1, (200, 16, CHANNELS)).astype(np.float32)
    # The outputs reach about 3, so a step of int8 is 0.03. Five roundings add up, and a rare value is clipped.
    check_each_size(network, kind, [1, 2, 7, 16, 33], 0.25, quantize=quantize, calibration=samples)


def test_a_mask_is_not_stored():
    assert all(len(exported(network_of([causal_attention]), kind)[0]) < 16_000 for kind in FORMATS)


@pytest.mark.parametrize("kind", FORMATS)
def test_a_plain_net_computes_no_sizes(kind):
    dimensions, random, options = Dimensions(), np.random.default_rng(0), Options(kind)
    axes = ("batch", "height", "width")
    x = Value((*(dimensions.add(name, 8) for name in axes), CHANNELS), FLOAT, Role.INPUT, "x")
    same = ops.Window((3, 3), (2, 2), (1, 1), ((0, 0), (0, 0))).with_same_pads(x.shape[1:3])
    features = ops.reduce_mean(ops.convolution(x, weight(random, 5, 3, 3, CHANNELS), same), axes=(1, 2))
    y = ops.numpy_matmul(ops.view(features, x.shape[0], 5), weight(random, 5, 3))
    graph = Graph((x,), {"y": y}, batch_axes={"x": 0}, dimensions=dimensions)
    program, _ = build_program(Network(graph, {"x": (*axes, None)}, "batch"), target_of(options), options)
    assert "shape" not in {node.op.lower() for node in program.nodes}


def test_a_size_that_is_an_attribute_becomes_static():
    def whole_window(x, random):
        return ops.pool(ops.max_pool, x, window(x, x.shape[1], 1, (0, 0)))

    network = network_of([whole_window])
    for kind in FORMATS:
        data, (warning_text,) = exported(network, kind)
        assert warning_text.startswith("The export takes only the size 16 along axis 1 of 'x'")
        x = np.random.default_rng(0).normal(size=(3, 17, CHANNELS)).astype(np.float32)
        np.testing.assert_array_equal(RUNNERS[kind](data, x[:, :16])[0], x[:, :16].max(1, keepdims=True))
        with pytest.raises(Exception, match=f"{REFUSAL}|invalid dimensions"):
            RUNNERS[kind](data, x, **{"strict": False} if kind == "tflite" else {})


def test_onnx_has_the_names_of_the_dimensions():
    def declared(**options):
        (x,) = onnx.load_from_string(exported(network_of([LAYERS["valid conv"]]), "onnx", **options)[0]).graph.input
        return [size.dim_param or size.dim_value for size in x.type.tensor_type.shape.dim]

    assert declared() == ["batch", "time", CHANNELS]
    assert declared(batch_size=5) == [5, "time", CHANNELS]
