"""A new head replaces the real last layer, and the output keeps its meaning."""

import numpy as np
import pytest
from onnx_text import evaluate, source, weights
from test_output_kinds import EXCLUSIVE, ROWS, YES_OR_NO, X, net, opened, outputs

import mslite_train as mt

ONE_SCORE = weights(w=(5, 1), b=1, v=(5, 1))
IMAGE = "float[N, 3, 8, 8] x"
IMAGES = np.random.default_rng(2).normal(size=(ROWS, 3, 8, 8)).astype(np.float32)


def fresh(model):
    return {name: array for name, array in model.get_weights().items() if name in ("w", "b", "v")}


@pytest.mark.parametrize("name", [name for name in EXCLUSIVE if name not in ("some classes", "pair")])
def test_a_softmax_stays_behind_the_new_layer(name):
    with opened(net(EXCLUSIVE[name]), num_classes=4) as model:
        assert {array.shape[-1] for array in fresh(model).values()} == {4}
        np.testing.assert_allclose(model.predict(X), outputs(EXCLUSIVE[name], **fresh(model)), atol=1e-5)


@pytest.mark.parametrize("name", ["exp", "tanh", "hard", "mean", "two heads", "attention", "noisy or", "resized"])
def test_a_sigmoid_stays_for_a_binary_loss(name):
    with opened(net(YES_OR_NO[name], **ONE_SCORE), num_classes=4, loss="binary_cross_entropy") as model:
        assert {array.shape[-1] for array in fresh(model).values()} == {4}
        np.testing.assert_allclose(model.predict(X), outputs(YES_OR_NO[name], **fresh(model)), atol=1e-5)


@pytest.mark.parametrize("name", ["exp with a listed one", "tanh", "exp of log-sigmoid"])
@pytest.mark.parametrize("old", [ONE_SCORE, {}], ids=["one", "several"])
def test_a_sigmoid_becomes_a_softmax_for_cross_entropy(name, old):
    with opened(net(YES_OR_NO[name], **old), num_classes=4) as model:
        np.testing.assert_allclose(model.predict(X), outputs("y = Softmax (z)", **fresh(model)), atol=1e-5)


@pytest.mark.parametrize("classes", [1, 4])
@pytest.mark.parametrize(
    "ending", [EXCLUSIVE["with the maximum"], YES_OR_NO["one class of a softmax"]], ids=["all", "one"]
)
def test_a_softmax_becomes_sigmoids_for_a_binary_loss(ending, classes):
    with opened(net(ending), num_classes=classes, loss="focal") as model:
        np.testing.assert_allclose(model.predict(X), outputs("y = Sigmoid (z)", **fresh(model)), atol=1e-5)


def test_a_score_that_lost_its_axis_gets_one_for_the_classes():
    ending = "p = Sigmoid (z) s = Squeeze (p, last) y = ReduceMean (s, steps)"
    with opened(net(ending, **ONE_SCORE), num_classes=4) as model:
        np.testing.assert_allclose(model.predict(X), outputs(EXCLUSIVE["mean"], **fresh(model)), atol=1e-5)


PAIR = "p = Sigmoid (z) q = Sub (one, p) "
# The ending, and how the probability of class 1 follows from its output.
SCORES = {
    "logit": ("y = Identity (z)", lambda y: 1 / (1 + np.exp(-y))),
    "shifted": ("s = Sub (z, half) y = Sigmoid (s)", lambda y: y),
    **{name: (YES_OR_NO[name], lambda y: y) for name in ("exp", "complement", "mean", "two heads")},
    "pair": (PAIR + "y = Concat <axis = -1> (q, p)", lambda y: y[..., 1:]),
    "reversed pair": (PAIR + "y = Concat <axis = -1> (p, q)", lambda y: y[..., 1:]),
}


@pytest.mark.parametrize("loss", ["cross_entropy", "binary_cross_entropy"])
@pytest.mark.parametrize("name", SCORES)
def test_a_kept_score_is_class_1_against_class_0(name, loss):
    ending, probability = SCORES[name]
    with opened(net(ending, **ONE_SCORE), num_classes=2, keep_head=True, loss=loss) as model:
        found, p = model.predict(X), probability(outputs(ending, **ONE_SCORE))
    if name == "logit":
        found = np.exp(found) / (np.exp(found).sum(-1, keepdims=True) if loss == "cross_entropy" else 1 + np.exp(found))
    np.testing.assert_allclose(found, np.concatenate([1 - p, p], -1), atol=1e-5)


@pytest.mark.parametrize(("classes", "names"), [(1, ["ok", "fault"]), (3, ["ok", "fault", "(class 2)"])])
def test_a_kept_score_keeps_its_class_names(classes, names):
    with opened(net(YES_OR_NO["mean"], **ONE_SCORE), loss="binary_cross_entropy") as old:
        old.set_class_names(["ok", "fault"])
        data, before = old.export_bytes(), old.predict(X)
    with opened(data, num_classes=classes, keep_head=True, loss="binary_cross_entropy") as model:
        assert list(model.class_names) == names
        np.testing.assert_allclose(model.predict(X)[..., min(classes - 1, 1)], before[..., 0], atol=1e-5)


@pytest.mark.parametrize(
    ("ending", "options", "message"),
    [
        (YES_OR_NO["max"], {"keep_head": True}, "two classes of one score"),
        ("s = Add (z, x) y = Sigmoid (s)", {}, "do not come from the last layer"),
        (YES_OR_NO["noisy or"], {}, "exclude each other"),
    ],
)
def test_what_would_change_its_meaning_is_refused(ending, options, message):
    with pytest.raises(mt.ModelError, match=message):
        opened(net(ending, **ONE_SCORE), num_classes=3, **options)


BODY = "c = Conv <strides = [2, 2], pads = [1, 1, 1, 1]> (x, body) f = Relu (c) "
DOUBLED = '= Resize <mode = "{}"> ({}, , twice) '.format
SEGMENTERS = {
    "linear": "z = Conv (f, w, b) y " + DOUBLED("linear", "z"),
    "cubic probabilities": "z = Conv (f, w, b) p = Softmax <axis = 1> (z) y " + DOUBLED("cubic", "p"),
    "two heads": "d = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (f) e = Conv (d, v) "
    f"g {DOUBLED('nearest', 'e')} z = Conv (f, w, b) s = Add (z, g) y " + DOUBLED("linear", "s"),
    "transposed": "y = ConvTranspose <strides = [2, 2]> (f, up, b)",
}
MAPS = weights(body=(6, 3, 3, 3), w=(5, 6, 1, 1), b=5, v=(5, 6, 1, 1), up=(6, 5, 2, 2), scale=5, mean=5)
MAPS |= {"twice": [1.0, 1.0, 2.0, 2.0], "var": np.ones(5)}


def used(ending):
    words = (BODY + ending).replace("(", " ").replace(")", " ").replace(",", " ").split()
    return {name: value for name, value in MAPS.items() if name in words}


@pytest.mark.parametrize("name", SEGMENTERS)
def test_a_segmenter_stays_one(name):
    ending = SEGMENTERS[name]
    with opened(source(IMAGE, BODY + ending, used(ending)), num_classes=2) as model:
        arrays = model.get_weights()
        assert arrays.keys() == used(ending).keys() - {"twice"}
        found = model.predict(IMAGES)
        assert found.shape == (ROWS, 2, 8, 8)
        np.testing.assert_allclose(found, evaluate(IMAGE, BODY + ending, used(ending) | arrays, IMAGES), atol=1e-4)
        assert np.isfinite(model.step(IMAGES, np.zeros((ROWS, 8, 8), int)))


def test_a_segmenter_without_a_last_layer_is_not_pooled():
    ending = "z = Conv (f, w) n = BatchNormalization (z, scale, b, mean, var) y " + DOUBLED("linear", "n")
    with pytest.raises(mt.ModelError, match=r"convolution at the end.*batch_norm"):
        opened(source(IMAGE, BODY + ending, used(ending)), num_classes=2)


@pytest.mark.parametrize(
    "ending",
    [
        "z = Conv (f, w) g = Conv (f, v) s = Add (z, g) y = Relu (s)",
        "z = Conv (f, w) g = Conv (f, v) y = Concat <axis = 1> (z, g)",
        "z = Conv (f, w) a = GlobalAveragePool (z) m = GlobalMaxPool (z) y = Concat <axis = 1> (a, m)",
    ],
    ids=["added", "joined", "pooled twice"],
)
def test_an_encoder_with_branches_gets_a_dense_layer(ending):
    with opened(source(IMAGE, BODY + ending, used(ending)), num_classes=2) as model:
        arrays = model.get_weights()
        features = evaluate(IMAGE, BODY + ending, used(ending), IMAGES).mean((2, 3))
        wanted = features @ arrays["head.weight"].T + arrays["head.bias"]
        np.testing.assert_allclose(model.predict(IMAGES), wanted, atol=1e-4)


def test_a_named_logit_stays_class_1_under_a_numpy_loss():
    with opened(net("y = Identity (z)", **ONE_SCORE), loss="binary_cross_entropy") as old:
        old.set_class_names(["ok", "fault"])
        data, before = old.export_bytes(), old.predict(X)
    with opened(data, num_classes=3, keep_head=True, loss=lambda labels, scores: (labels - scores) ** 2) as model:
        np.testing.assert_allclose(model.predict(X)[..., :2], before * [-1, 1], atol=1e-5)


def test_a_normalized_map_of_the_size_of_its_image_is_not_pooled():
    body = "c = Conv <pads = [1, 1, 1, 1], strides = [{0}, {0}]> (x, body) f = Relu (c) "
    ending = "z = Conv (f, w) y = BatchNormalization (z, scale, b, mean, var)"
    with pytest.raises(mt.ModelError, match=r"convolution at the end.*batch_norm"):
        opened(source(IMAGE, body.format(1) + ending, used(ending)), num_classes=2)
    with opened(source(IMAGE, body.format(2) + ending, used(ending)), num_classes=2) as encoder:
        assert encoder.outputs[0].shape == (ROWS, 2)


def test_the_heads_of_a_detector_are_not_pooled():
    ending = """d = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (f) near = Conv (f, w) far = Conv (d, v)
        p = Transpose <perm = [0, 2, 3, 1]> (near) q = Transpose <perm = [0, 2, 3, 1]> (far)
        r = Reshape (p, anchors) s = Reshape (q, anchors) y = Concat <axis = 1> (r, s)"""
    constants = weights(body=(6, 3, 3, 3), w=(4, 6, 1, 1), v=(6, 6, 1, 1)) | {"anchors": [0, -1, 2]}
    with pytest.raises(mt.ModelError, match=r"2 last layers.*detector"):
        opened(source(IMAGE, BODY + ending, constants), num_classes=3)


@pytest.mark.parametrize("last", ["Softmax", "Sigmoid", "Identity", "Relu"])
def test_no_head_is_stacked_on_that_of_an_int8_ms_file(last, tmp_path):
    with opened(source("float[N, 4] x", f"z = Gemm (x, w, b) y = {last} (z)", weights(w=(4, 3), b=3)), loss="mse") as m:
        m.export(tmp_path / "net.ms", quantize="full", calibration=weights(x=(64, 4))["x"])
    if last == "Relu":  # It gives features.
        with pytest.raises(mt.ModelError, match=r"int8 activations cannot train.*trainable='\*'"):
            opened(tmp_path / "net.ms", num_classes=2)
        with opened(tmp_path / "net.ms", num_classes=2, trainable="*") as model:
            assert model.outputs[0].shape == (ROWS, 2)
    else:
        with pytest.raises(mt.ModelError, match="last layer, which has int8 activations"):
            opened(tmp_path / "net.ms", num_classes=2)
