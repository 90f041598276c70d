"""An export to the source's format replaces the source. LiteRT, TFLite Micro and ONNX Runtime run the results."""

import io
import warnings
import zipfile

import flatbuffers
import numpy as np
import onnx
import onnxruntime
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from compiler.tflite_parts import Net, packed, scaled, table
from export.runners import Micro, in_litert, in_onnx_runtime
from onnx import numpy_helper, parser

import mslite_train as mt

pytestmark = pytest.mark.filterwarnings("ignore:The model is quantized", "error:The export", "error:The output")


def normal(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype(np.float32)


X = normal(32, 4, 4, 1).clip(-2, 2)
LABELS = (X.mean((1, 2, 3)) > 0).astype(int)


def repacked(data, edit):
    model = schema.ModelT.InitFromPackedBuf(data)
    edit(model)
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def add_weights(net, name, data, kind, axis=0):
    """Add weights of that type, and return the name that a layer reads and their scales."""
    if kind == "FLOAT16":
        net.constant(name, np.float16(data)).tensor(f"{name}32", data.shape).operator("DEQUANTIZE", name, f"{name}32")
        return f"{name}32", None
    if kind == "FLOAT32":
        net.constant(name, data)
        return name, None
    if kind == "UINT8":
        scale = np.abs(data).max() / 120
        net.constant(name, np.uint8(np.rint(data / scale) + 125), quantization=scaled(scale, [125]))
        return name, scale
    scales = np.abs(data).max(tuple(other for other in range(data.ndim) if other != axis), keepdims=True) / 127
    net.constant(name, np.int8(np.rint(data / scales)), quantization=scaled(scales, axis=axis))
    return name, scales.ravel()


def keyword_net(kind, *, softmax=True):
    """Has the layers of TFLite Micro's speech example. Its dense layer lacks a bias."""
    net = Net()
    is_quantized = "INT" in kind

    def activation(name, shape, scale, zero_point):
        if is_quantized:
            net.tensor(name, shape, kind, quantization=scaled(scale, [zero_point + 128 * (kind == "UINT8")]))
        else:
            net.tensor(name, shape)

    activation("x", (1, 4, 4, 1), 1 / 60, 3)
    activation("hidden", (1, 4, 4, 2), 1 / 50, -128)
    activation("flat", (1, 32), 1 / 50, -128)
    activation("logits" if softmax else "y", (1, 3), 1 / 16, 5)
    filters, scales = add_weights(net, "filters", normal(1, 3, 3, 2) / 3, kind, axis=3)
    if is_quantized:
        net.constant("bias", np.int32([90, -300]), quantization=scaled(scales / 60))
    else:
        net.constant("bias", normal(2))
    options = {"strideH": 1, "strideW": 1, "depthMultiplier": 2, "fusedActivationFunction": 1}
    net.operator("DEPTHWISE_CONV_2D", f"x {filters} bias", "hidden", "DepthwiseConv2D", **options)
    net.constant("shape", np.int32([1, 32])).operator("RESHAPE", "hidden shape", "flat", "Reshape", newShape=[1, 32])
    weights, _ = add_weights(net, "weights", normal(3, 32) / 6, kind)
    net.dense(f"flat {weights} -", "logits" if softmax else "y")
    if softmax:
        activation("y", (1, 3), 1 / 256, -128)
        net.operator("SOFTMAX", "logits", "y", "Softmax", beta=1.0)
    return net.file()


def interface_of(data):
    interpreter = Interpreter(model_content=data)
    ports = interpreter.get_input_details() + interpreter.get_output_details()
    described = [(x["name"], x["dtype"], list(x["shape_signature"]), x["quantization"]) for x in ports]
    return described, interpreter.get_signature_list()


def operators_of(data):
    model = schema.ModelT.InitFromPackedBuf(data)
    codes = [model.operatorCodes[operator.opcodeIndex] for operator in model.subgraphs[0].operators]
    # A float16 weight that has trained loses its DEQUANTIZE.
    return [(code.builtinCode, code.version) for code in codes if code.builtinCode != schema.BuiltinOperator.DEQUANTIZE]


def weight_types(data):
    return [tensor.type for tensor in schema.ModelT.InitFromPackedBuf(data).subgraphs[0].tensors if tensor.buffer]


def in_real_values(data, x):
    """Run one sample at a time in LiteRT's reference kernels, and return each output."""
    interpreter = Interpreter(model_content=data, experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    interpreter.allocate_tensors()
    (port,) = interpreter.get_input_details()
    scale, zero_point = port["quantization"]
    if scale:
        x = (np.rint(x / scale) + zero_point).astype(port["dtype"])
    results = []
    for sample in x:
        interpreter.set_tensor(port["index"], sample[None])
        interpreter.invoke()
        results.append([])
        for y in interpreter.get_output_details():
            scale, zero_point = y["quantization"]
            results[-1].append((interpreter.get_tensor(y["index"])[0].astype(float) - zero_point) * (scale or 1))
    return [np.array(output) for output in zip(*results, strict=True)]


def tuned(source, x=X, y=LABELS, **options):
    options = {"trainable": "*", "optimizer": mt.Adam(0.02), "batch_size": len(x), **options}
    model = mt.TrainModel(mt.make_trainable(source, **options), threads=1)
    for _ in range(10):
        model.step(x, y)
    return model


# An int8 file rounds its probabilities. A hidden number halfway between two steps may go either way.
@pytest.mark.parametrize(("kind", "error"), [("FLOAT32", 1e-5), ("FLOAT16", 1e-5), ("INT8", 0.02), ("UINT8", 0.02)])
def test_a_tuned_file_has_the_operators_and_types_of_its_source(kind, error):
    source = keyword_net(kind)
    untrained = mt.TrainModel(mt.make_trainable(source)).export_bytes(format="tflite")
    np.testing.assert_array_equal(in_real_values(untrained, X), in_real_values(source, X))
    assert weight_types(untrained) == weight_types(source)
    model = tuned(source)
    data = model.export_bytes(format="tflite")
    assert interface_of(data) == interface_of(source)
    assert operators_of(data) == operators_of(source)
    (found,) = in_real_values(data, X)
    np.testing.assert_allclose(found, model.predict(X), atol=error)
    assert np.abs(found - in_real_values(source, X)[0]).max() > 0.3


@pytest.mark.parametrize("kind", ["FLOAT32", "FLOAT16", "INT8"])
def test_a_new_head_goes_into_the_source_too(kind):
    source = keyword_net(kind)
    model = tuned(source, num_classes=5)
    data = model.export_bytes(format="tflite")
    assert operators_of(data) == operators_of(source)
    assert interface_of(data)[0][0] == interface_of(source)[0][0]
    np.testing.assert_allclose(in_real_values(data, X)[0], model.predict(X), atol=0.04 if kind == "INT8" else 1e-5)
    if kind != "FLOAT16":  # TFLite Micro has no float16.
        np.testing.assert_allclose(Micro(data)(X[:1])[0], model.predict(X[:1]), atol=0.04)


def test_an_output_keeps_its_scale_while_the_values_fit():
    source = keyword_net("INT8", softmax=False)
    model = mt.TrainModel(mt.make_trainable(source, loss="mse"))
    assert interface_of(model.export_bytes(format="tflite", quantize="full", calibration=X)) == interface_of(source)
    model.set_weights({"weights": 9 * model.get_weights()["weights"]})
    with pytest.raises(mt.InputError, match=r"'y' is int8 in the source, and may have outgrown.*calibration="):
        model.export_bytes(format="tflite")
    data = model.export_bytes(format="tflite", quantize="full", calibration=X)
    expected = model.predict(X)
    np.testing.assert_allclose(in_real_values(data, X)[0], expected, atol=np.ptp(expected) / 80)


@pytest.mark.parametrize("kind", ["INT8", "UINT8"])
def test_an_output_widens_to_what_training_saw(kind, tmp_path):
    source = keyword_net(kind, softmax=False)
    targets = 30 + 5 * normal(32, 3)
    targets[0] = 3000  # No prediction follows it, so it must not make the scale coarse.
    model = tuned(source, y=targets, loss="l1", optimizer=mt.Adam(0.2))
    expected = model.predict(X)
    assert expected.max() > 20  # The source's range ends below 8.
    model.save(tmp_path / "training.ms")
    with pytest.warns(UserWarning, match="'y' has outgrown its range, and now has the scale"):
        data = mt.Model(tmp_path / "training.ms").export_bytes(format="tflite")
    assert operators_of(data) == operators_of(source)
    np.testing.assert_allclose(in_real_values(data, X)[0], expected, atol=expected.max() / 100)


def pooling_net():
    net = Net().tensor("x", (1, 4, 3), "INT8", quantization=scaled(1 / 60))
    net.tensor("hidden", (1, 4, 3), "INT8", quantization=scaled(1 / 16))
    net.tensor("y", (1, 3), "INT8", quantization=scaled(1 / 128))
    weights, _ = add_weights(net, "weights", normal(3, 3) / 4, "INT8")
    net.operator("FULLY_CONNECTED", f"x {weights} -", "hidden", "FullyConnected", keepNumDims=True)
    return net.constant("axes", np.int32([1])).operator("MEAN", "hidden axes", "y", "Reducer").file()


@pytest.mark.parametrize("options", [{}, {"quantize": "full", "calibration": X[:, :, :3, 0], "io": "uint8"}])
def test_an_output_that_ends_in_a_pool_widens_too(options):
    source, x = pooling_net(), X[:, :, :3, 0]
    model = tuned(source, x, 4 * x.mean(1), loss="mse", optimizer=mt.Adam(0.3))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The output 'y' has outgrown")
        data = model.export_bytes(format="tflite", **options)
    assert options or operators_of(data) == operators_of(source)
    assert np.float32 not in [port[1] for port in interface_of(data)[0]]
    assert model.predict(x).max() > 2
    np.testing.assert_allclose(in_real_values(data, x)[0], model.predict(x), atol=0.15)  # That is a few steps.


def test_a_regression_whose_targets_fit_keeps_its_scale():
    source = keyword_net("INT8", softmax=False)
    model = tuned(source, y=normal(32, 3), loss="mse", optimizer=mt.Adam(0.3))  # Its steps overshoot the range.
    assert interface_of(model.export_bytes(format="tflite")) == interface_of(source)


def test_a_compiled_file_keeps_an_integer_output():
    source = keyword_net("INT8", softmax=False)
    model = tuned(source, y=20 + normal(32, 2), loss="mse", num_classes=2, optimizer=mt.Adam(0.2))
    with pytest.warns(UserWarning, match=r"compiled anew|has outgrown its range"):
        data = model.export_bytes(format="tflite")
    assert [port[1] for port in interface_of(data)[0]] == [np.int8, np.int8]
    expected = model.predict(X)
    np.testing.assert_allclose(in_real_values(data, X)[0], expected, atol=expected.max() / 50)


def test_a_change_of_less_than_a_step_that_all_weights_share_is_not_lost():
    model = mt.TrainModel(mt.make_trainable(keyword_net("INT8", softmax=False), loss="mse", quantize_aware=False))
    before, weights = model.predict(X), model.get_weights()["weights"]
    model.set_weights({"weights": weights - np.abs(weights).max(1, keepdims=True) / 127 * 0.4})
    (found,) = in_real_values(model.export_bytes(format="tflite", quantize="full", calibration=X), X)
    assert abs((found - model.predict(X)).mean()) < 0.3 * abs((before - model.predict(X)).mean())


def test_what_trained_in_floats_is_not_rounded_unmeasured():
    model = tuned(keyword_net("INT8"), quantize_aware=False)
    with pytest.warns(UserWarning, match="trained in float32.*calibration="):
        data = model.export_bytes(format="tflite")
    np.testing.assert_allclose(in_real_values(data, X)[0], model.predict(X), atol=0.02)  # Its ends are still int8.
    data = model.export_bytes(format="tflite", quantize="full", calibration=X)
    assert operators_of(data) == operators_of(keyword_net("INT8"))


def test_a_regression_is_int8_throughout_in_another_file_too():
    model = tuned(keyword_net("INT8", softmax=False), y=20 * normal(32, 3), loss="mse")
    data = model.export_bytes(format="tflite", quantize="full", calibration=X, in_place=False)
    assert all(x["dtype"] != np.float32 for x in Interpreter(model_content=data).get_tensor_details())
    expected = model.predict(X)
    np.testing.assert_allclose(in_real_values(data, X)[0], expected, atol=np.ptp(expected) / 50)


@pytest.mark.parametrize("lora", [None, mt.LoRA(rank=2, targets="w")], ids=["rounded", "in floats"])
def test_int8_weights_between_floats_ship_as_they_trained(lora):
    net = Net().tensor("x", (1, 4)).tensor("y", (1, 3)).tensor("floats", (3, 4))
    net.constant("w", np.int8(40 * normal(3, 4)), quantization=scaled(0.05))
    source, x = net.operator("DEQUANTIZE", "w", "floats").dense("x floats -", "y").file(), X[:, 0, :, 0]
    model = tuned(source, x, lora=lora, trainable=None)
    data = model.export_bytes(format="tflite")
    assert (schema.TensorType.INT8 in weight_types(data)) == (not lora)
    np.testing.assert_allclose(in_real_values(data, x)[0], model.predict(x), atol=1e-5)


def test_a_bias_that_outgrows_int32_coarsens_its_weights():
    model = mt.TrainModel(mt.make_trainable(keyword_net("INT8")))
    model.set_weights({"bias": np.float32([1e6, 0])})
    (found,) = in_real_values(model.export_bytes(format="tflite"), X)
    np.testing.assert_allclose(found, model.predict(X), atol=0.04)


def test_layers_that_shared_a_constant_by_chance_get_their_own():
    net = Net().tensor("x", (1, 4)).tensor("hidden", (1, 4)).tensor("y", (1, 4))
    zeros, _ = add_weights(net, "zeros", np.zeros(4), "FLOAT16")
    net.constant("first", normal(4, 4)).constant("second", normal(4, 4).T.copy())
    net.dense(f"x first {zeros}", "hidden").dense(f"hidden second {zeros}", "y")
    model = tuned(net.file(), X[:, 0, :, 0])
    (found,) = in_real_values(model.export_bytes(format="tflite"), X[:, 0, :, 0])
    np.testing.assert_allclose(found, model.predict(X[:, 0, :, 0]), atol=1e-5)


def test_int4_weights_stay_packed():
    integers = np.int8(np.rint(normal(4, 8) * 2).clip(-7, 7))
    net = Net().tensor("x", (1, 8)).tensor("y", (1, 4)).tensor("floats", (4, 8))
    net.constant("w", packed(integers, 4), (4, 8), "INT4", quantization=scaled(0.25))
    source = net.operator("DEQUANTIZE", "w", "floats").dense("x floats -", "y").file()
    model = mt.TrainModel(mt.make_trainable(source))
    model.set_weights({"w": integers[::-1] * np.float32(0.25)})
    (found,) = in_real_values(model.export_bytes(format="tflite"), normal(3, 8))
    np.testing.assert_allclose(found, normal(3, 8) @ integers[::-1].T * 0.25, atol=1e-5)


def metadata_with_labels(*files_by_output):
    """Return a TFLITE_METADATA entry that lists those label files."""
    builder = flatbuffers.Builder()

    def table_with(slot, children):
        builder.StartVector(4, len(children), 4)
        for child in reversed(children):
            builder.PrependUOffsetTRelative(child)
        vector = builder.EndVector()
        builder.StartObject(slot + 1)
        builder.PrependUOffsetTRelativeSlot(slot, vector, 0)
        return builder.EndObject()

    def label_file(name):
        text = builder.CreateString(name)
        builder.StartObject(3)
        builder.PrependUOffsetTRelativeSlot(0, text, 0)
        builder.PrependInt8Slot(2, 2, 0)
        return builder.EndObject()

    outputs = [table_with(6, [label_file(name) for name in names]) for names in files_by_output]
    builder.Finish(table_with(3, [table_with(3, outputs)]), b"M001")
    return bytes(builder.Output())


METADATA = metadata_with_labels([], ["en.txt", "de.txt"])
FILES = {"en.txt": b"cat\ndog\nfox\n", "de.txt": b"Katze\nHund\nFuchs\n", "notes.txt": b"a\nb\nc\n"}


def app_model():
    """Has an output that does not train, labels in two languages, and a second signature with the first layer."""
    net = Net().tensor("x", (1, 4)).tensor("hidden", (1, 5)).tensor("y", (1, 3)).tensor("boxes", (1, 2))
    for name, shape in {"first": (5, 4), "first_bias": (5,), "head": (3, 5), "bias": (3,), "box": (2, 5)}.items():
        net.constant(name, normal(*shape))
    net.dense("x first first_bias", "hidden").dense("hidden head bias", "y").dense("hidden box -", "boxes")

    def edit(model):
        (main,) = model.subgraphs
        main.outputs = [net.index("boxes"), net.index("y")]
        model.subgraphs.append(
            table("SubGraph", tensors=main.tensors, inputs=[0], outputs=[1], operators=main.operators[:1])
        )
        model.signatureDefs = [
            schema.SignatureDefT(
                [schema.TensorMapT("audio", 0)], [schema.TensorMapT(*pair) for pair in outputs.items()], key, index
            )
            for index, (key, outputs) in enumerate({"detect": {"where": 3, "what": 2}, "embed": {"vector": 1}}.items())
        ]
        model.buffers.append(table("Buffer", data=np.frombuffer(METADATA, np.uint8)))
        model.metadata = [schema.MetadataT("TFLITE_METADATA", len(model.buffers) - 1)]

    file = io.BytesIO(repacked(net.file(), edit))
    with zipfile.ZipFile(file, "a") as archive:
        for name, content in FILES.items():
            archive.writestr(name, content)
    return file.getvalue()


def appended_files(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


@pytest.mark.parametrize(("options", "error"), [({}, 1e-5), ({"quantize": True}, 0.1), ({"batch_size": 2}, 1e-5)])
def test_an_app_finds_all_outputs_signatures_metadata_and_labels(options, error):
    source, x = app_model(), X[:, 0, :, 0]
    model = tuned(source, x, output="y")
    data = model.export_bytes(format="tflite", **options)
    assert interface_of(data)[1] == interface_of(source)[1]
    assert "batch_size" in options or interface_of(data) == interface_of(source)
    assert appended_files(data) == FILES
    exported = schema.ModelT.InitFromPackedBuf(data)
    assert {x.name: exported.buffers[x.buffer].data.tobytes() for x in exported.metadata} == {
        b"TFLITE_METADATA": METADATA
    }
    weights, x = model.get_weights(), x[: options.get("batch_size", 1)]
    hidden = x @ weights["first"].T + weights["first_bias"]
    interpreter = Interpreter(model_content=data)
    found = interpreter.get_signature_runner("detect")(audio=x)
    np.testing.assert_allclose(found["what"], model.predict(x), atol=error)
    np.testing.assert_allclose(found["where"], hidden @ normal(2, 5).T, atol=error)
    np.testing.assert_allclose(interpreter.get_signature_runner("embed")(audio=x[:1])["vector"], hidden[:1], atol=1e-5)


@pytest.mark.parametrize("quantize", [False, True])
def test_a_new_head_updates_the_labels(quantize):
    model = mt.TrainModel(mt.make_trainable(app_model(), output="y", num_classes=4, keep_head=True))
    assert appended_files(model.export_bytes(format="tflite"))["de.txt"] == b"Katze\nHund\nFuchs\n(class 3)\n"
    model.set_class_names(["cat", "dog", "fox", "owl"])
    data = model.export_bytes(format="tflite", quantize=quantize)
    assert appended_files(data) == FILES | {"en.txt": b"cat\ndog\nfox\nowl\n", "de.txt": b"Katze\nHund\nFuchs\nowl\n"}
    assert [y.shape for y in in_litert(data, X[:1, 0, :, 0])] == [(1, 2), (1, 4)]
    fresh = mt.TrainModel(mt.make_trainable(app_model(), output="y", num_classes=3))
    assert b"cat" not in appended_files(fresh.export_bytes(format="tflite"))["en.txt"]


@pytest.mark.parametrize("text", [b"a\nb\nc", b"a \nb \nc \n", b"\xef\xbb\xbfa\r\nb\r\nc\r\n\r\n", b"a\na\n\xe9\n"])
def test_a_label_file_that_no_metadata_lists(text):
    file = io.BytesIO(keyword_net("FLOAT32"))
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr("words.txt", text)
    assert appended_files(mt.Model(file.getvalue()).export_bytes(format="tflite")) == {"words.txt": text}
    model = mt.TrainModel(mt.make_trainable(file.getvalue(), num_classes=4, keep_head=True))
    lines = appended_files(model.export_bytes(format="tflite"))["words.txt"].splitlines()
    assert [line.strip() for line in lines[::3]] == [b"a", b"(class 3)"]


@pytest.mark.parametrize("damage", [lambda data: data[:-30], lambda data: data.replace(b"Hund", b"Hand")])
def test_damaged_label_files_are_not_dropped(damage):
    model = mt.Model(damage(app_model()))
    with pytest.raises(mt.UnsupportedError, match="label files at its source's end is damaged"):
        model.export_bytes(format="tflite")
    assert len(in_litert(model.export_bytes(format="tflite", in_place=False), X[:1, 0, :, 0])) == 2


def test_adapters_are_merged_into_the_source():
    source = keyword_net("FLOAT32")
    model = tuned(source, lora=mt.LoRA(rank=2, targets="weights"), trainable=None)
    data = model.export_bytes(format="tflite")
    assert operators_of(data) == operators_of(source)
    np.testing.assert_allclose(in_real_values(data, X)[0], model.predict(X), atol=1e-5)


def test_an_operator_that_the_source_lacks_is_named():
    model = mt.TrainModel(mt.make_trainable(keyword_net("FLOAT32"), num_classes=2, loss="binary_cross_entropy"))
    with pytest.warns(UserWarning, match="needs .*LOGISTIC, which its source did not.*another activation"):
        data = model.export_bytes(format="tflite")
    np.testing.assert_allclose(in_real_values(data, X)[0], model.predict(X), atol=1e-5)


def test_a_file_without_names_goes_back():
    def strip(model):
        for tensor in model.subgraphs[0].tensors:
            tensor.name = None

    model = tuned(repacked(keyword_net("FLOAT32"), strip))
    np.testing.assert_allclose(in_real_values(model.export_bytes(format="tflite"), X)[0], model.predict(X), atol=1e-5)


def test_in_place_can_be_turned_off():
    model = mt.TrainModel(mt.make_trainable(keyword_net("FLOAT32")))
    np.testing.assert_allclose(
        in_litert(model.export_bytes(format="tflite", in_place=False), X)[0], model.predict(X), 0, 1e-5
    )


def test_bytes_stay_uint8():
    net = parser.parse_model("""<ir_version: 8, opset_import: ["" : 17]>
        net (uint8[N, 4] x) => (float[N, 3] y) { floats = Cast <to = 1> (x)  y = MatMul (floats, weight) }""")
    net.graph.initializer.append(numpy_helper.from_array(normal(4, 3), "weight"))
    data = mt.TrainModel(mt.make_trainable(net.SerializeToString())).export_bytes(format="tflite", batch_size=1)
    x = np.uint8([[0, 7, 128, 255]])
    np.testing.assert_allclose(Micro(data).whole(x), x @ normal(4, 3), rtol=1e-5)


PROPERTIES = {"character": "a\nb\nc", "names": "{0: 'a', 1: 'b', 2: 'c'}", "rate": "16000"}


def onnx_app_model():
    """Has an old opset, a weight in a Constant node, a dense layer on a sequence, and an output that does not train."""
    net = parser.parse_model("""<ir_version: 6, opset_import: ["" : 11]>
        net (float[1, 4, T] x) => (float[1, T, 2] boxes, float[1, 3] y) {
            filtered = Conv <pads = [1, 1]> (x, filters)
            normalized = BatchNormalization (filtered, scale, shift, mean, variance)
            steps = Transpose <perm = [0, 2, 1]> (normalized)
            product = MatMul (steps, val_1)
            hidden = Add (product, bias)
            boxes = MatMul (hidden, box)
            pooled = ReduceMean <axes = [1], keepdims = 0> (hidden)
            y = MatMul (pooled, head)
        }""")
    arrays = {"val_1": normal(6, 5), "bias": normal(5), "box": normal(5, 2), "head": normal(5, 3)}
    arrays |= {"scale": normal(6), "shift": normal(6) / 2, "mean": normal(6) / 3, "variance": normal(6) ** 2 + 1}
    net.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in arrays.items())
    filters = onnx.helper.make_node("Constant", [], ["filters"], value=numpy_helper.from_array(normal(6, 4, 3) / 3))
    net.graph.node.insert(0, filters)
    onnx.helper.set_model_props(net, PROPERTIES)
    return net


@pytest.mark.parametrize(("options", "error"), [({}, 1e-4), ({"quantize": True}, 0.2)])
def test_an_onnx_file_keeps_its_outputs_and_metadata(options, error):
    source = onnx_app_model()
    model = tuned(source.SerializeToString(), X[..., 0], output="y", input_shapes={"x": (32, 4, 4)})
    data = model.export_bytes(format="onnx", **options)
    exported = onnx.load_from_string(data)
    assert exported.graph.input == source.graph.input
    assert [y.name for y in exported.graph.output] == ["boxes", "y"]
    assert {entry.key: entry.value for entry in exported.metadata_props} == PROPERTIES
    assert exported.opset_import == source.opset_import
    if not options:
        assert [node.op_type for node in exported.graph.node] == [node.op_type for node in source.graph.node[1:]]
    boxes, scores = in_onnx_runtime(data, X[:1, ..., 0])
    np.testing.assert_allclose(scores, model.predict(X[:1, ..., 0]), atol=error)
    in_place_boxes, _ = in_onnx_runtime(model.export_bytes(format="onnx"), X[:1, ..., 0])
    np.testing.assert_allclose(boxes, in_place_boxes, atol=error)


def test_an_opset_that_the_source_lacks_is_named():
    model = mt.Model(onnx_app_model().SerializeToString(), input_shapes={"x": (1, 4, 4)})
    with pytest.warns(UserWarning, match="opset 13, which its source did not"):
        model.export_bytes(format="onnx", quantize="full", calibration=X[..., 0], keep_float=[])


@pytest.mark.parametrize("opset", [11, 12, 13, 14, 17])
def test_a_compiled_onnx_file_has_its_sources_opset(opset):
    net = parser.parse_model(f"""<ir_version: 6, opset_import: ["" : {opset}]>
        net (float[N, 2, 3, 4] x) => (float[N, 2, 6, 1] y)
        <float[0] none = {{}}, float[4] scales = {{1, 1, 2, 2}}, float two = {{2}}, float epsilon = {{0.001}}> {{
            large = Resize <mode = "linear"> (x, none, scales)
            gate = HardSigmoid <alpha = 0.16666667> (large)
            swish = Mul (large, gate)
            mean = ReduceMean <axes = [-1]> (swish)
            centred = Sub (swish, mean)
            squares = Pow (centred, two)
            variance = ReduceMean <axes = [-1]> (squares)
            padded = Add (variance, epsilon)
            deviation = Sqrt (padded)
            normalized = Div (centred, deviation)
            scaled = Mul (normalized, gain)
            last = Transpose <perm = [0, 3, 2, 1]> (scaled)
            shares = Softmax <axis = 3> (last)
            first = Transpose <perm = [0, 3, 2, 1]> (shares)
            is_large = Greater (first, gate)
            is_small = Not (is_large)
            chosen = Where (is_small, first, scaled)
            y = ReduceL1 <axes = [3]> (chosen)
        }}""")
    net.graph.initializer.append(numpy_helper.from_array(normal(8), "gain"))
    source, x = net.SerializeToString(), normal(3, 2, 3, 4)
    data = mt.Model(source).export_bytes(format="onnx", outputs="y")
    onnx.checker.check_model(data, full_check=True)
    assert onnx.load_from_string(data).opset_import == net.opset_import
    np.testing.assert_allclose(in_onnx_runtime(data, x)[0], in_onnx_runtime(source, x)[0], atol=1e-4)


@pytest.mark.parametrize(
    ("head", "shape", "fits"),
    [
        ("f = Flatten (p) s = Gemm <transB = 1> (f, w, b) y = Softmax (s)", (3, 4), True),
        ("f = Flatten (p) m = MatMul (f, w) y = Add (m, b)", (4, 3), True),
        ("c = Conv (p, w, b) y = Flatten (c)", (3, 4, 1, 1), True),
        ("f = Flatten (p) s = Gemm (f, w, b) y = Sigmoid (s)", (4, 3), False),
        ("c = Conv (p, w, b) k = Constant <value = int64[2] {-1, 3}> () y = Reshape (c, k)", (3, 4, 1, 1), False),
    ],
    ids=["Gemm", "MatMul", "Conv", "another activation", "a constant with the old classes"],
)
def test_a_new_head_goes_into_an_onnx_source(head, shape, fits):
    net = parser.parse_model(f"""<ir_version: 6, opset_import: ["" : 11]>
        net (float[N, 4, 4, 1] x) => (float[N, 3] y) {{ p = GlobalAveragePool (x) {head} }}""")
    net.graph.initializer.extend(
        numpy_helper.from_array(normal(*s), name) for name, s in {"w": shape, "b": [3]}.items()
    )
    model = tuned(net.SerializeToString(), num_classes=4)
    data = model.export_bytes(format="onnx")
    onnx.checker.check_model(data, full_check=True)
    exported = onnx.load_from_string(data)
    assert exported.opset_import == net.opset_import
    assert ([node.op_type for node in exported.graph.node] == [node.op_type for node in net.graph.node]) == fits
    np.testing.assert_allclose(in_onnx_runtime(data, X)[0], model.predict(X), atol=1e-5)


def test_a_compiled_onnx_file_has_its_sources_precision_at_its_ends():
    net = parser.parse_model("""<ir_version: 8, opset_import: ["" : 17]>
        net (float16[N, 4] x) => (float16[N, 3] y) { y = MatMul (x, weight) }""")
    net.graph.initializer.append(numpy_helper.from_array(np.float16(normal(4, 3)), "weight"))
    x = np.float16(normal(2, 4))
    (found,) = in_onnx_runtime(mt.TrainModel(mt.make_trainable(net.SerializeToString())).export_bytes(format="onnx"), x)
    assert found.dtype == np.float16
    np.testing.assert_allclose(found, x @ np.float16(normal(4, 3)), atol=1e-2)


def test_a_compiled_onnx_file_keeps_an_input_that_nothing_reads():
    net = onnx_app_model()
    net.graph.input.append(onnx.helper.make_tensor_value_info("unused", onnx.TensorProto.INT64, [1]))
    del net.graph.output[0]
    model = mt.TrainModel(mt.make_trainable(net.SerializeToString(), num_classes=2, input_shapes={"x": (1, 4, 4)}))
    assert onnx.load_from_string(model.export_bytes(format="onnx")).graph.input == net.graph.input


@pytest.mark.parametrize("options", [{}, {"quantize": "full", "calibration": normal(32, 4)}])
def test_an_unread_input_stays_without_the_sources_file(options):
    net = parser.parse_model("""<ir_version: 8, opset_import: ["" : 17]>
        net (int64[N, T] unread, float16[N, 4] x) => (float16[N, 3] y) { y = MatMul (x, weight) }""")
    net.graph.initializer.append(numpy_helper.from_array(np.float16(normal(4, 3)), "weight"))
    source = net.SerializeToString()
    model = mt.TrainModel(mt.make_trainable(source, loss="mse", input_shapes={"unread": (32, 2)}))
    inputs = np.zeros((2, 5), np.int64), np.float16(normal(32, 4)[:2])
    found = in_onnx_runtime(model.export_bytes(format="onnx", **options), *inputs)
    np.testing.assert_allclose(found, in_onnx_runtime(source, *inputs), atol=0.1 if options else 0.01)


def test_an_output_that_an_export_would_lack_is_refused():
    net = parser.parse_model("""<ir_version: 8, opset_import: ["" : 17]>
        net (float16[N, 4] x) => (float16[N, 3] y, float16[N, 4] z) { y = MatMul (x, weight) z = Relu (x) }""")
    net.graph.initializer.append(numpy_helper.from_array(np.float16(normal(4, 3)), "weight"))
    model = mt.TrainModel(mt.make_trainable(net.SerializeToString(), output="y"))
    with pytest.raises(mt.UnsupportedError, match=r"would lack its source's 'z'.*half precision.*in_place=False"):
        model.export_bytes(format="onnx")
    (found,) = in_onnx_runtime(model.export_bytes(format="onnx", in_place=False), normal(2, 4))
    np.testing.assert_allclose(found, normal(2, 4) @ np.float16(normal(4, 3)), atol=1e-5)


def test_a_new_head_updates_the_classes_in_onnx_metadata():
    source = onnx_app_model().SerializeToString()
    model = mt.TrainModel(mt.make_trainable(source, output="y", num_classes=2, input_shapes={"x": (1, 4, 4)}))
    model.set_class_names(["no", "yes"])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        data = model.export_bytes(format="onnx")
    properties = onnxruntime.InferenceSession(data).get_modelmeta().custom_metadata_map
    assert {"character": "no\nyes", "names": "{0: 'no', 1: 'yes'}", "rate": "16000"}.items() <= properties.items()
    x = normal(1, 4, 7)
    np.testing.assert_allclose(in_onnx_runtime(data, x)[0], in_onnx_runtime(source, x)[0], atol=1e-4)
