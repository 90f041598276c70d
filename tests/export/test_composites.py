"""Norms, attention and resizes are one node from the source to the export, with the numbers of ONNX Runtime."""

import itertools

import numpy as np
import onnx
import onnxruntime
import pytest
from ai_edge_litert.interpreter import Interpreter
from compiler.onnx_text import model as onnx_model
from compiler.onnx_text import weights
from export.runners import RUNNERS

import mslite_train as mt
from mslite_train.compiler import ops
from mslite_train.compiler.frontends.formats import open_source
from mslite_train.compiler.frontends.stored_network import Network
from mslite_train.compiler.ir import FLOAT, Graph, Role, Value, evaluate
from mslite_train.compiler.ir.sizes import Dimensions
from mslite_train.export import Options, build_program
from mslite_train.export.options import target_of
from mslite_train.formats import msfile
from mslite_train.formats.msfile.manifest import Manifest, read_manifest
from mslite_train.formats.pieces import joined

RANDOM = np.random.default_rng(0)


def source(inputs, body, constants, **options):
    net = onnx_model(inputs, body, constants, **options)
    net.ir_version = 11 if options.get("opset", 0) >= 23 else 9
    for y in net.graph.output:
        y.type.tensor_type.ClearField("shape")
    return net.SerializeToString()


def run_source(data, *arrays):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(data, options)
    return session.run(None, {x.name: array for x, array in zip(session.get_inputs(), arrays, strict=True)})[0]


def composites_in(data):
    opened = open_source(data, probe=None, augment=False)
    graph = opened.build({name: tuple(2 if n < 0 else n for n in shape) for name, shape in opened.shapes.items()})
    return [y for y in graph.values() if y.op and y.op.decompose]


def operators_in(data, format):
    if format == "onnx":
        return [node.op_type for node in onnx.load_from_string(data).graph.node if node.op_type != "Constant"]
    return [node["op_name"] for node in Interpreter(model_content=data)._get_ops_details()]  # noqa: SLF001


def check_exports(data, arrays, **options):
    """Compare the training file and its exports with the source. Return the exports by format."""
    wanted = run_source(data, *arrays)
    training_file = mt.make_trainable(data, loss="mse", batch_size=len(arrays[0]), **options)
    with mt.TrainModel(training_file) as model:
        np.testing.assert_allclose(model.predict(*arrays), wanted, atol=2e-5)
        exports = {format: model.export_bytes(format=format, in_place=False) for format in ("onnx", "tflite", "ms")}
        assert np.isfinite(model.step(*arrays, np.zeros_like(wanted)))
        assert all(np.isfinite(weight).all() for weight in model.get_weights().values())
    for format, export in exports.items():
        np.testing.assert_allclose(RUNNERS[format](export, *arrays)[0], wanted, atol=2e-5, err_msg=format)
    return exports | {"training": training_file}


def normal(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


NORM_CONSTANTS = weights(scale=6, shift=6, column=(6, 1), other_column=(6, 1)) | {"last": [-1], "second": [1]}
NORM_CONSTANTS |= {"groups": [0, 3, -1]}
STATISTICS = """
    epsilon = Constant <value_float = 0.01> ()
    mean = ReduceMean (x, last) centred = Sub (x, mean) squares = Mul (centred, centred)
    variance = ReduceMean (squares, last) padded = Add (variance, epsilon) deviation = Sqrt (padded)
"""
RMS = """
    epsilon = Constant <value_float = 0.01> () two = Constant <value_float = 2.0> ()
    squares = Pow (x, two) mean = ReduceMean (squares, last) padded = Add (mean, epsilon) root = Sqrt (padded)
    factor = Reciprocal (root) n = Mul (x, factor) y = Mul (scale, n)
"""
NORMS = {
    "layer": ("y = LayerNormalization (x, scale, shift)", "LayerNormalization"),
    "instance": ("y = InstanceNormalization (x, scale, shift)", "InstanceNormalization"),
    "group": ("y = GroupNormalization <num_groups = 2> (x, scale, shift)", "InstanceNormalization"),
    "as PyTorch": (
        STATISTICS + "n = Div (centred, deviation) m = Mul (n, scale) y = Add (m, shift)",
        "LayerNormalization",
    ),
    "as TensorFlow": (
        STATISTICS + "r = Reciprocal (deviation) f = Mul (r, scale) a = Mul (x, f) b = Mul (mean, f) "
        "c = Sub (shift, b) y = Add (a, c)",
        "LayerNormalization",
    ),
    "variance as a difference": (
        "epsilon = Constant <value_float = 0.01> () mean = ReduceMean (x, last) xx = Mul (x, x) mm = Mul (mean, mean) "
        "power = ReduceMean (xx, last) variance = Sub (power, mm) padded = Add (variance, epsilon) d = Sqrt (padded) "
        "c = Sub (x, mean) n = Div (c, d) m = Mul (n, scale) y = Add (m, shift)",
        "LayerNormalization",
    ),
    "channels first": (
        STATISTICS.replace("last", "second") + "n = Div (centred, deviation) m = Mul (column, n) "
        "y = Add (m, other_column)",
        "LayerNormalization",
    ),
    "group as PyTorch": (
        "ones = Constant <value_floats = [1.0, 1.0, 1.0]> () zeros = Constant <value_floats = [0.0, 0.0, 0.0]> () "
        "g = Reshape (x, groups) n = InstanceNormalization (g, ones, zeros) s = Shape (x) r = Reshape (n, s) "
        "m = Mul (r, column) y = Add (m, other_column)",
        "InstanceNormalization",
    ),
    "RMS": (RMS, None),
}


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_is_one_node_with_its_weights(name):
    body, onnx_operator = NORMS[name]
    data = source("float[N, 6, 6] x", body, NORM_CONSTANTS, opset=21)
    (norm,) = composites_in(data)
    assert all(map(ops.if_given, norm.inputs[: 3 if onnx_operator else 2]))
    exports = check_exports(data, [normal(3, 6, 6) + 1])
    written = [op for op in operators_in(exports["onnx"], "onnx") if op.endswith("Normalization")]
    assert written == ([onnx_operator] if onnx_operator else [])
    assert onnx.load_from_string(exports["onnx"]).opset_import[0].version == 18
    assert "RSQRT" in operators_in(exports["tflite"], "tflite")
    assert [x.op for x in composites_in(exports["tflite"])] == [ops.norm]
    (entry,) = read_manifest(msfile.read(exports["training"])).composites.entries
    assert entry.kind == "norm"
    assert entry.operand_gradients[1]


@pytest.mark.parametrize(
    "ending",
    [
        "y = Div (x, deviation)",
        "n = Div (centred, deviation) y = Add (n, mean)",
        "n = Div (centred, deviation) y = Mul (n, variance)",
        "d = Add (deviation, epsilon) y = Div (centred, d)",
        "t = Transpose <perm = [0, 2, 1]> (deviation) y = Div (centred, t)",
        "s = Constant <value_ints = [0, 1, 6]> () t = Reshape (deviation, s) y = Div (centred, t)",
    ],
)
def test_what_only_resembles_a_norm_stays(ending):
    assert not composites_in(source("float[N, 6, 6] x", STATISTICS + ending, NORM_CONSTANTS))


ATTENTION_CONSTANTS = weights(wq=(4, 4), wk=(4, 4), wv=(4, 4), table=(2, 5, 5)) | {"last": [-1]}
PROJECTIONS = """
    q = MatMul (x, wq) k = MatMul (x, wk) v = MatMul (x, wv)
    half = Constant <value_float = 0.5> () zero = Constant <value_float = 0.0> () low = Constant <value_float = -1e9> ()
    minus = Constant <value_float = -1.0> () lowest = Div (minus, zero) allowed = Greater (m, zero)
"""
SCORES = PROJECTIONS + "t = Transpose <perm = [0, 1, 3, 2]> (k) dot = MatMul (q, t) s = Mul (dot, half) "
WITHOUT_NAN = "p = Softmax (b) nan = IsNaN (p) z = Where (nan, zero, p) y = MatMul (z, v)"
ATTENTIONS = {
    "plain": SCORES + "b = Add (s, m) p = Softmax (b) y = MatMul (p, v)",
    "finite mask": SCORES + "a = Add (table, s) b = Where (allowed, a, low) p = Softmax (b) y = MatMul (p, v)",
    "lowest float": SCORES + "least = Constant <value_float = -3.4028235e38> () bias = Where (allowed, zero, least) "
    "b = Add (s, bias) p = Softmax (b) y = MatMul (p, v)",
    "filled": SCORES + "hidden = Not (allowed) b = Where (hidden, lowest, s) " + WITHOUT_NAN,
    "added": SCORES + "bias = Where (allowed, zero, lowest) a = Add (s, table) b = Add (a, bias) " + WITHOUT_NAN,
}
ATTENTION_INPUTS = "float[N, 2, 5, 4] x, float[N, 1, 5, 5] m"


def attention_arrays():
    """One query may attend to no key."""
    mask = normal(3, 1, 5, 5)
    mask[1, 0, 2] = -1
    return [normal(3, 2, 5, 4), mask]


@pytest.mark.parametrize("name", ATTENTIONS)
@pytest.mark.parametrize("opset", [20, 23])
def test_attention_is_one_node(name, opset):
    data = source(ATTENTION_INPUTS, ATTENTIONS[name], ATTENTION_CONSTANTS, opset=opset)
    assert [y.op for y in composites_in(data)] == [ops.attention]
    exports = check_exports(data, attention_arrays())
    has_operator = opset == 23 and name != "finite mask"
    assert ("Attention" in operators_in(exports["onnx"], "onnx")) == has_operator
    assert onnx.load_from_string(exports["onnx"]).opset_import[0].version == (23 if has_operator else 18)
    assert [x.kind for x in read_manifest(msfile.read(exports["training"])).composites.entries] == ["attention"]


def test_the_operators_of_opset_23_come_back():
    body = PROJECTIONS + "a = Attention (q, k, v, allowed) y = RMSNormalization (a, scale)"
    data = source(ATTENTION_INPUTS, body, ATTENTION_CONSTANTS | weights(scale=4), opset=23)
    export = check_exports(data, attention_arrays())["onnx"]
    assert {"Attention", "RMSNormalization"} <= set(operators_in(export, "onnx"))


def test_probabilities_that_others_read_stay_apart():
    body = SCORES + "p = Softmax (s) a = MatMul (p, v) b = ReduceMax (p, last) y = Add (a, b)"
    assert not composites_in(source(ATTENTION_INPUTS, body, ATTENTION_CONSTANTS))


def test_each_attention_has_dropout_of_its_own():
    body = PROJECTIONS + "t = Transpose <perm = [0, 1, 3, 2]> (k) on = Constant <value = bool {1}> () "
    for name in "ab":
        body += f"s{name} = MatMul (q, t) p{name} = Softmax (s{name}) d{name} = Dropout (p{name}, half, on) "
        body += f"{name} = MatMul (d{name}, v) "
    data = source(ATTENTION_INPUTS, body + "y = Sub (a, b)", ATTENTION_CONSTANTS)
    assert [y.attrs["keep"] for y in composites_in(data)] == [0.5, 0.5]
    arrays = attention_arrays()[:1]
    with mt.TrainModel(mt.make_trainable(data, loss="mse", batch_size=3)) as model:
        assert not model.predict(*arrays).any()
        assert not RUNNERS["onnx"](model.export_bytes(format="onnx"), *attention_arrays())[0].any()
        assert model.step(*arrays, np.zeros_like(arrays[0])) > 0.01


def test_a_new_head_replaces_the_layer_before_a_norm_only_if_that_gives_probabilities():
    constants = weights(w=(4, 6), scale=6, shift=6)
    body = "a = MatMul (x, w) n = LayerNormalization (a, scale, shift) "
    for ending, width in (("y = Identity (n)", 6), ("y = Softmax (n)", 3)):
        data = mt.make_trainable(source("float[N, 4] x", body + ending, constants), num_classes=3, batch_size=2)
        with mt.TrainModel(data) as model:
            assert model.get_weights()["scale"].shape == (width,)
            assert model.predict(normal(2, 4)).shape == (2, 3)


def export_of(graph, format, **settings):
    options = Options(format, **settings)
    target = target_of(options)
    return joined(target.write(build_program(Network(graph), target, options)[0], Manifest({}, {}), "net")[0])


@pytest.mark.parametrize("mode", ops.RESIZE_MODES)
@pytest.mark.parametrize("coordinates", ops.ONNX_COORDINATES)
def test_resizes_read_the_pixels_of_onnx_runtime(mode, coordinates):
    x = normal(2, 2, 5, 6)
    targets = ['"", scales', '"", "", sizes'] if coordinates != "align_corners" else ['"", "", sizes']
    for target, rounding in itertools.product(targets, ("floor", "round_prefer_floor")[: 1 + (mode == "nearest")]):
        settings = f'mode = "{mode}", coordinate_transformation_mode = "{coordinates}", nearest_mode = "{rounding}"'
        body = f"a = Mul (x, scale) y = Resize <{settings}> (a, {target})"
        constants = weights(scale=6) | {"scales": [1.0, 1.0, 1.5, 2.0], "sizes": [2, 2, 3, 13]}
        exports = check_exports(source("float[2, 2, 5, 6] x", body, constants), [x])
        assert "Resize" in operators_in(exports["onnx"], "onnx")
        if mode == "linear" and "sizes" in target:
            assert "RESIZE_BILINEAR" in operators_in(exports["tflite"], "tflite")


def dynamic_resize(make):
    dimensions = Dimensions()
    shape = (2, dimensions.add("height", 8), dimensions.add("width", 6), 3)
    x = Value(shape, FLOAT, Role.INPUT, "x")
    return Graph((x,), {"y": make(x)}, dimensions=dimensions)


def by_scale(scale, **method):
    outputs, inputs = scale.as_integer_ratio()

    def make(x):
        sizes = {axis: x.shape[axis] * outputs // inputs for axis in (1, 2)}
        return ops.resize_axes(x, {a: ops.AxisResize(x.shape[a], n, scale=scale, **method) for a, n in sizes.items()})

    return make


def to_size(**method):
    return lambda x: ops.resize_axes(x, {a: ops.AxisResize(x.shape[a], x.shape[a] + 7, **method) for a in (1, 2)})


@pytest.mark.parametrize(
    ("make", "formats_with_operator"),
    [
        (by_scale(3.0, mode="nearest", coordinates="asymmetric"), "onnx tflite"),
        (by_scale(2.0, mode="linear", coordinates="pytorch_half_pixel"), "onnx tflite"),
        (by_scale(1.5, mode="nearest", coordinates="half_pixel", rounding="round_prefer_floor"), "onnx"),
        (by_scale(1.5, mode="linear", coordinates="half_pixel"), "onnx"),
        (by_scale(1.25, mode="linear", coordinates="half_pixel"), ""),
        (to_size(mode="linear", coordinates="align_corners"), "onnx tflite"),
        (to_size(mode="cubic", coordinates="half_pixel"), "onnx"),
        (to_size(mode="nearest", coordinates="asymmetric"), ""),
    ],
)
@pytest.mark.parametrize("kind", ["onnx", "tflite", "tflite without XNNPACK"])
def test_a_dynamic_resize_is_the_formats_own_if_that_is_right_at_all_sizes(make, formats_with_operator, kind):
    graph, format = dynamic_resize(make), kind.split()[0]
    export = export_of(graph, format)
    assert any("resize" in op.lower() for op in operators_in(export, format)) == (format in formats_with_operator)
    for height, width in [(1, 1), (2, 3), (7, 14), (39, 26)]:
        x = normal(2, height, width, 3)
        (wanted,) = evaluate([graph.outputs["y"]], {graph.inputs[0]: x}, {"height": height, "width": width})
        np.testing.assert_allclose(RUNNERS[kind](export, x)[0], wanted, atol=5e-5)


@pytest.mark.parametrize("linear", [False, True])
@pytest.mark.parametrize(("half_pixels", "corners"), [(True, False), (False, False), (False, True)])
def test_tensorflows_resizes_go_back_to_tflite(linear, half_pixels, corners):
    """From 26 to 44 and from 14 to 46, float32 rounds some ties to another pixel than exact arithmetic does."""
    x = Value((1, 26, 14, 2), FLOAT, Role.INPUT, "x")
    y = ops.resize_images(x, (44, 46), linear=linear, half_pixels=half_pixels, corners=corners)
    graph, array = Graph((x,), {"y": y}), normal(*x.shape)
    (wanted,) = evaluate([y], {x: array})
    operator = "RESIZE_BILINEAR" if linear else "RESIZE_NEAREST_NEIGHBOR"
    for kind in ("onnx", "tflite", "tflite without XNNPACK"):
        np.testing.assert_allclose(RUNNERS[kind](export_of(graph, kind.split()[0]), array)[0], wanted, atol=5e-5)
    int8 = export_of(graph, "tflite", quantize="full", calibration=array)
    assert (operators_in(int8, "tflite") == [operator]) == (linear or half_pixels or corners)
    # The int8 kernel's positions drift by up to 0.02 pixels here, and neighbours differ by up to 6.
    np.testing.assert_allclose(RUNNERS["tflite without XNNPACK"](int8, array)[0], wanted, atol=0.2 if linear else 0.02)


def test_a_long_int8_resize_whose_positions_would_drift_stays_gathers():
    x = Value((1, 2, 100, 1), FLOAT, Role.INPUT, "x")
    graph = Graph((x,), {"y": ops.resize_images(x, (2, 700), linear=True, half_pixels=True)})
    int8 = export_of(graph, "tflite", quantize="full", calibration=normal(*x.shape))
    assert "RESIZE_BILINEAR" not in operators_in(int8, "tflite")
