"""Losses on outputs that are probabilities, however a source spells, moves or pools them."""

import numpy as np
import pytest
from onnx_text import evaluate, source, weights

import mslite_train as mt

ROWS, STEPS, CLASSES = 4, 2, 3
INPUT = f"float[N, {STEPS}, 5] x"
X = np.random.default_rng(1).normal(size=(ROWS, STEPS, 5)).astype(np.float32)
WEIGHTS = weights(w=(5, CLASSES), b=CLASSES, v=(5, CLASSES), u=(5, 1))
NUMBERS = {"one": 1.0, "half": 0.5, "three": 3.0, "six": 6.0, "zero": 0.0, "tiny": 1e-7, "most": 1 - 1e-7}
NUMBERS |= {"listed_one": [1.0], "quarter": 0.25, "rest": 0.75, "shares": [[0.25], [0.75]], "mixer": [[0.25, 0.75]]}
NUMBERS |= {"last": [-1], "steps": [1], "front": [0], "first": [1], "second": [2], "flat": [-1, STEPS * CLASSES]}
NUMBERS |= {"scales": [1.0, 2.0, 1.0]}
LOGITS = "h = MatMul (x, w) z = Add (h, b) "
SIGMOID, SOFTMAX = "p = Sigmoid (z) ", "p = Softmax (z) "
OTHER = "g = MatMul (x, v) "

YES_OR_NO = {
    "exp": "n = Neg (z) e = Exp (n) d = Add (e, one) y = Div (one, d)",
    "exp with a listed one": "n = Neg (z) e = Exp (n) d = Add (listed_one, e) y = Reciprocal (d)",
    "exp over one plus exp": "e = Exp (z) f = Exp (z) d = Add (f, one) y = Div (e, d)",
    "tanh": "n = Mul (z, half) t = Tanh (n) s = Add (t, one) y = Mul (half, s)",
    "hard": "y = HardSigmoid (z)",
    "relu6": "s = Add (z, three) c = Clip (s, zero, six) y = Div (c, six)",
    "exp of log-sigmoid": "s = Softplus (z) l = Sub (z, s) y = Exp (l)",
    "complement": SIGMOID + "y = Sub (one, p)",
    "moved": SIGMOID + "t = Transpose <perm = [0, 2, 1]> (p) r = Reshape (t, flat) y = Slice (r, first, second, last)",
    "mean": SIGMOID + "y = ReduceMean <keepdims = 0> (p, steps)",
    "max": SIGMOID + "y = ReduceMax <keepdims = 0> (p, steps)",
    "sum and half": SIGMOID + "s = ReduceSum (p, steps) y = Mul (s, half)",
    "complement of a mean": SIGMOID + "m = ReduceMean (p, steps) y = Sub (one, m)",
    "clipped": SIGMOID + "y = Clip (p, tiny, most)",
    "weighted": SIGMOID + "m = Mul (p, shares) y = ReduceSum (m, steps)",
    "by a product": SIGMOID + "y = MatMul (mixer, p)",
    "attention": SIGMOID + "g = MatMul (x, u) a = Softmax <axis = 1> (g) m = Mul (a, p) y = ReduceSum (m, steps)",
    "linear softmax": SIGMOID + "m = Mul (p, p) t = ReduceSum (m, steps) s = ReduceSum (p, steps) y = Div (t, s)",
    "masked mean": SIGMOID + "k = Slice (x, front, first, last) c = Less (k, three) m = Where (c, p, zero) "
    "f = CastLike (c, x) t = ReduceSum (m, steps) s = ReduceSum (f, steps) y = Div (t, s)",
    "noisy or": SIGMOID + "q = Sub (one, p) m = ReduceProd (q, steps) y = Sub (one, m)",
    "two heads": SIGMOID + OTHER + "q = Sigmoid (g) m = Mul (p, quarter) n = Mul (q, rest) y = Add (m, n)",
    "resized": SIGMOID + 'y = Resize <mode = "linear"> (p, , scales)',
    "softmax": "y = Softmax (z)",
    "one class of a softmax": SOFTMAX + "y = Slice (p, first, second, last)",
}
SHIFTED = "m = ReduceMax (z, last) d = Sub (z, m) e = Exp (d) s = ReduceSum (e, last) "
EXCLUSIVE = {
    "exp": "e = Exp (z) s = ReduceSum (e, last) y = Div (e, s)",
    "with the maximum": SHIFTED + "y = Div (e, s)",
    "with an epsilon": SHIFTED + "t = Add (s, tiny) y = Div (e, t)",
    "reciprocal": SHIFTED + "r = Reciprocal (s) y = Mul (r, e)",
    "exp of log-softmax": "l = LogSoftmax (z) y = Exp (l)",
    "logsumexp": "s = ReduceLogSumExp (z, last) l = Sub (z, s) y = Exp (l)",
    "moved": "t = Transpose <perm = [0, 2, 1]> (z) p = Softmax <axis = 1> (t) y = Transpose <perm = [0, 2, 1]> (p)",
    "mean": SOFTMAX + "y = ReduceMean <keepdims = 0> (p, steps)",
    "max": SOFTMAX + "y = ReduceMax <keepdims = 0> (p, steps)",
    "clipped": SOFTMAX + "y = Clip (p, tiny, most)",
    "weighted": SOFTMAX + "m = Mul (p, shares) y = ReduceSum <keepdims = 0> (m, steps)",
    "two heads": SOFTMAX + OTHER + "q = Softmax (g) y = Mean (p, q)",
    "gated": SOFTMAX + OTHER + "q = Softmax (g) k = MatMul (x, u) a = Sigmoid (k) c = Sub (one, a) "
    "m = Mul (a, p) n = Mul (q, c) y = Add (m, n)",
    "resized": SOFTMAX + 'y = Resize <mode = "linear"> (p, , scales)',
    "some classes": SOFTMAX + "y = Slice (p, front, second, last)",
    "pair": "k = ReduceMean (z, last) p = Sigmoid (k) q = Sub (one, p) y = Concat <axis = -1> (q, p)",
}


def constants(ending, **changed):
    used = (LOGITS + ending).replace("(", " ").replace(")", " ").replace(",", " ").split()
    return {name: value for name, value in (WEIGHTS | NUMBERS | changed).items() if name in used}


def net(ending, **changed):
    return source(INPUT, LOGITS + ending, constants(ending, **changed))


def outputs(ending, **changed):
    return evaluate(INPUT, LOGITS + ending, constants(ending, **changed), X)


def opened(data, **options):
    return mt.TrainModel(mt.make_trainable(data, batch_size=ROWS, optimizer=mt.SGD(1.0), **options), threads=1)


def binary_cross_entropy(p, labels):
    return -np.log(np.where(labels, p, 1 - p)).mean()


def cross_entropy(p, labels):
    return -np.log(np.take_along_axis(p, labels[..., None], -1)).mean()


def check(ending, loss, formula, labels, accuracy, bias=WEIGHTS["b"]):
    """The loss of `evaluate` and of a step, and the bias's gradient against finite differences."""
    wanted = formula(outputs(ending, b=bias), labels)
    nudges = np.eye(CLASSES) * 1e-4
    sides = [[formula(outputs(ending, b=bias + sign * nudge), labels) for nudge in nudges] for sign in (1, -1)]
    with opened(net(ending, b=bias), loss=loss) as model:
        np.testing.assert_allclose(model.predict(X), outputs(ending, b=bias), atol=1e-4)
        assert model.evaluate(X, labels) == pytest.approx({"loss": wanted, "accuracy": accuracy}, abs=1e-4)
        assert model.step(X, labels) == pytest.approx(wanted, abs=1e-4)
        np.testing.assert_allclose(bias - model.get_weights()["b"], np.subtract(*sides) / 2e-4, atol=1e-4)


@pytest.mark.parametrize("name", YES_OR_NO)
def test_binary_cross_entropy_is_that_of_the_probabilities(name):
    p = outputs(YES_OR_NO[name])
    labels = np.random.default_rng(0).random(p.shape) < p
    accuracy = np.mean(labels == (p > 0.5))
    check(YES_OR_NO[name], "binary_cross_entropy", binary_cross_entropy, labels.astype(np.float32), accuracy)


@pytest.mark.parametrize("name", EXCLUSIVE)
def test_cross_entropy_is_that_of_the_probabilities(name):
    p = outputs(EXCLUSIVE[name])
    labels = np.random.default_rng(0).integers(p.shape[-1], size=p.shape[:-1])
    check(EXCLUSIVE[name], "cross_entropy", cross_entropy, labels, np.mean(labels == p.argmax(-1)))


@pytest.mark.parametrize(
    "ending",
    ["y = LogSoftmax (z)", SIGMOID + "y = Log (p)", SOFTMAX + "q = Add (p, tiny) y = Log (q)"],
    ids=["log-softmax", "log-sigmoid", "epsilon"],
)
def test_binary_cross_entropy_of_log_probabilities(ending):
    p = np.exp(outputs(ending))
    labels = np.float32(np.random.default_rng(0).random(p.shape) < 0.5)
    accuracy = np.mean(labels == (p > 0.5))
    check(ending, "binary_cross_entropy", lambda y, labels: binary_cross_entropy(np.exp(y), labels), labels, accuracy)


@pytest.mark.parametrize(
    "ending",
    [
        "t = Tanh (z) y = Mul (t, six)",
        SIGMOID + "y = Mul (z, p)",
        SIGMOID + "q = Sub (one, p) r = Div (p, q) y = Log (r)",
    ],
    ids=["capped", "swish", "log-odds"],
)
def test_logits_stay_logits(ending):
    def formula(y, labels):
        return binary_cross_entropy(1 / (1 + np.exp(-y)), labels)

    labels = np.ones((ROWS, STEPS, CLASSES), np.float32)
    check(ending, "binary_cross_entropy", formula, labels, np.mean(outputs(ending) > 0))


def test_focal_loss_of_pooled_probabilities():
    def focal(p, labels):
        hit = np.where(labels, p, 1 - p)
        return np.mean(-np.where(labels, 0.25, 0.75) * (1 - hit) ** 2 * np.log(hit))

    p = outputs(YES_OR_NO["mean"])
    check(YES_OR_NO["mean"], "focal", focal, np.float32(p < 0.5), 0)


def test_smoothed_labels_of_pooled_probabilities():
    def smoothed(p, labels):
        return 0.8 * cross_entropy(p, labels) - 0.2 * np.log(p).mean()

    labels = outputs(EXCLUSIVE["mean"]).argmax(-1)
    check(EXCLUSIVE["mean"], mt.losses.CrossEntropy(label_smoothing=0.2), smoothed, labels, 1)


@pytest.mark.parametrize("logit", [-200, -40, 40, 200])
@pytest.mark.parametrize("name", ["exp", "tanh", "mean", "max", "weighted", "resized"])
def test_a_sure_and_wrong_answer_keeps_its_gradient(name, logit):
    with opened(net(YES_OR_NO[name], b=np.full(CLASSES, float(logit))), loss="binary_cross_entropy") as model:
        assert np.isfinite(model.step(X, np.full(model.predict(X).shape, logit < 0, np.float32)))
        np.testing.assert_allclose(logit - model.get_weights()["b"], np.sign(logit) / CLASSES, atol=1e-3)


@pytest.mark.parametrize("name", ["exp", "mean", "max"])
def test_a_sure_and_wrong_class_keeps_its_gradient(name):
    with opened(net(EXCLUSIVE[name], b=[200.0, 0.0, 0.0])) as model:
        assert np.isfinite(model.step(X, np.ones(model.predict(X).shape[:-1], int)))
        np.testing.assert_allclose(model.get_weights()["b"], [199, 1, 0], atol=1e-3)


def test_the_shares_of_a_mean_do_not_train():
    with opened(net(EXCLUSIVE["weighted"])) as model:
        model.fit(X, np.zeros(ROWS, int), epochs=5, verbose=0)
        np.testing.assert_allclose(model.predict(X).sum(1), 1, atol=1e-4)


@pytest.mark.parametrize(
    ("ending", "loss", "message"),
    [
        (YES_OR_NO["exp"], "cross_entropy", "exclude each other.*binary_cross_entropy"),
        (YES_OR_NO["mean"], "cross_entropy", "exclude each other"),
        (SOFTMAX + "y = Reshape (p, flat)", "cross_entropy", "exclude each other"),
        ("y = Softmax (z)", mt.losses.CrossEntropy(axis=1), "along axis 2"),
        (SIGMOID + "y = ReduceSum (p, steps)", "binary_cross_entropy", "may exceed 1"),
        (SIGMOID + "y = Concat <axis = -1> (p, z)", "focal", "logits or probabilities"),
    ],
)
def test_a_loss_that_does_not_fit_is_refused(ending, loss, message):
    with pytest.raises(mt.ModelError, match=message):
        opened(net(ending), loss=loss)


def int8_tflite(ending):
    with opened(net(ending), loss="mse") as model:
        return model.export_bytes(format="tflite", quantize="full", calibration=X)


@pytest.mark.parametrize("written", [lambda ending: mt.convert(net(ending)), int8_tflite], ids=["ms", "int8"])
@pytest.mark.parametrize("name", ["logsumexp", "max", "weighted", "exp of log-sigmoid"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_probabilities_are_still_such_in_an_export(name, written):
    exclusive = name in EXCLUSIVE
    data = written(EXCLUSIVE[name] if exclusive else YES_OR_NO[name])
    with opened(data, loss="cross_entropy" if exclusive else "binary_cross_entropy") as model:
        p = model.predict(X)
        labels = p.argmax(-1) if exclusive else np.float32(p > 0.5)
        wanted = cross_entropy(p, labels) if exclusive else binary_cross_entropy(p, labels)
        assert model.step(X, labels) == pytest.approx(wanted, abs=1e-4)


def test_an_average_of_heads_takes_shorter_sequences():
    ending = EXCLUSIVE["two heads"]
    data = source("float[N, T, 5] x", LOGITS + ending, constants(ending))
    with opened(data, input_shapes={"x": (ROWS, 16, 5)}) as model:
        labels = np.zeros((ROWS, STEPS), int)
        assert model.step(X, labels) == pytest.approx(cross_entropy(outputs(ending), labels), abs=1e-4)


def test_accuracy_finds_the_classes_of_a_numpy_loss_by_the_labels():
    ending = "y = Transpose <perm = [0, 2, 1]> (z)"
    labels = outputs(ending).argmax(1)

    def loss(labels, scores):
        return -np.take_along_axis(scores, labels[:, None], 1)

    with opened(net(ending), loss=loss, labels=labels) as model:
        assert model.evaluate(X, labels, metrics=["accuracy"])["accuracy"] == 1


@pytest.mark.parametrize("suffix", ["tflite", "onnx"])
@pytest.mark.filterwarnings("ignore:The model is quantized")
def test_a_hard_sigmoid_of_an_int8_export_gives_probabilities(suffix, tmp_path):
    random = np.random.default_rng(0)
    x, labels = random.normal(0, 3, (64, 4)).astype(np.float32), random.integers(0, 2, (64, 3))
    data = source("float[N, 4] x", "z = Gemm (x, w, b) y = HardSigmoid (z)", weights(w=(4, 3), b=3))
    with opened(data, loss="mse") as model:
        model.export(tmp_path / f"net.{suffix}", quantize="full", calibration=x)
    with opened(tmp_path / f"net.{suffix}", loss="binary_cross_entropy") as model:
        p = model.predict(x)
        assert (p.min(), p.max()) == (0, 1)
        unsure = ((p > 0) & (p < 1)).all(1)  # The loss of a sure and wrong answer is capped.
        wanted = binary_cross_entropy(p[unsure], labels[unsure])
        assert model.evaluate(x[unsure], labels[unsure])["loss"] == pytest.approx(wanted, abs=1e-4)
