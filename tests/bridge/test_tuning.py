"""Whole networks with the tuned plan and without."""

import random

import numpy as np
import onnx.parser
import pytest
from onnx import numpy_helper
from support import OFFICIAL, assert_same_weights, batch, model_path, open_model, run_python

import mslite_train as mt
from mslite_train import graph

pytestmark = pytest.mark.skipif(OFFICIAL, reason="Only the bundled runtime has a tuned plan.")


class RandomNet:
    """Convolutions, norms, activations, pools and skip connections in ONNX's text form."""

    def __init__(self, seed):
        self.pick, self.rng = random.Random(seed).choice, np.random.default_rng(seed)
        self.lines, self.weights = [], []
        self.shape = [self.pick([2, 8, 9]), self.pick([1, 3, 16]), self.pick([8, 13]), self.pick([8, 12])]

    def weight(self, *shape, center=0.0, spread=None):
        value = self.rng.normal(center, spread or np.prod(shape[1:]) ** -0.5, shape).astype(np.float32)
        self.weights.append(numpy_helper.from_array(value, f"w{len(self.weights)}"))
        return self.weights[-1].name

    def node(self, op, *inputs):
        self.lines.append(f"t{len(self.lines)} = {op}({', '.join(inputs)})")
        return f"t{len(self.lines) - 1}"

    def block(self, x, channels):
        depthwise, size, stride = (
            channels > 1 and self.pick([False, False, True]),
            self.pick([1, 3]),
            self.pick([1, 1, 2]),
        )
        width, groups = (channels, channels) if depthwise else (self.pick([channels, 6, 32]), 1)
        inputs = [
            self.weight(width, channels // groups, size, size),
            *self.pick([[], [self.weight(width, spread=0.1)]]),
        ]
        y = self.node(
            f"Conv<group={groups}, kernel_shape={[size] * 2}, strides={[stride] * 2}, pads={[size // 2] * 4}>",
            x,
            *inputs,
        )
        if self.pick([False, True]):
            y = self.node(
                "BatchNormalization", y, *(self.weight(width, center=center, spread=0.1) for center in (1, 0, 0, 1))
            )
        if (width, stride) == (channels, 1):
            y = self.node("Add", x, y)
        activation = self.pick(["Relu", "Relu", "Clip", "Tanh", "HardSwish"])
        y = self.node(activation, y, *(["zero", "six"] if activation == "Clip" else []))
        return self.pick([y, y, None]) or self.node("MaxPool<kernel_shape=[3, 3], pads=[1, 1, 1, 1]>", y), width

    def write(self, path):
        x, channels = "x", self.shape[1]
        for _ in range(3):
            x, channels = self.block(x, channels)
        x = self.node("Flatten", self.node("GlobalAveragePool", x))
        body = "\n".join(
            [*self.lines, f"y = Gemm<transB=1>({x}, {self.weight(10, channels)}, {self.weight(10, spread=0.1)})"]
        )
        header = f'<ir_version: 8, opset_import: ["" : 17]> net (float{self.shape} x) => (float[{self.shape[0]}, 10] y)'
        model = onnx.parser.parse_model(f"{header} <float zero = {{0}}, float six = {{6}}> {{{body}}}")
        model.graph.initializer.extend(self.weights)
        onnx.save(model, path)


@pytest.mark.parametrize("seed", range(12))
def test_random_graphs_give_the_same_results_both_ways(seed, tmp_path):
    net = RandomNet(seed)
    net.write(tmp_path / "net.onnx")
    trainable = [weight.name for weight in net.weights[-2:]] if seed % 4 == 3 else None
    options = {
        "optimizer": mt.SGD(0.02, momentum=0.9, weight_decay=0.01),
        "batch_size": net.shape[0],
        "trainable": trainable,
    }
    data = mt.make_trainable(tmp_path / "net.onnx", loss="cross_entropy", **options)
    plain, tuned, threaded = (
        mt.TrainModel(data, tune=False),
        mt.TrainModel(data, threads=1),
        mt.TrainModel(data, threads=3),
    )
    for step in range(3):
        x, y = batch(plain.inputs, step)
        assert tuned.step(x, y) == threaded.step(x, y) == pytest.approx(plain.step(x, y), rel=1e-4)
    assert_same_weights(tuned.get_weights(), plain.get_weights(), 2e-4)
    assert_same_weights(threaded.get_weights(), tuned.get_weights())
    np.testing.assert_allclose(tuned.predict(x), plain.predict(x), atol=1e-3)


def test_steps_with_callbacks_see_the_files_nodes_and_mix_with_tuned_ones():
    mixed, plain, names = open_model("mobile_dropout_adam"), open_model("mobile_dropout_adam", tune=False), []
    x, y = batch(mixed.inputs, 0)
    for hook in None, lambda node: names.append(node.name), None:
        assert mixed.step(x, y, after=hook) == pytest.approx(plain.step(x, y), rel=1e-4)
    np.testing.assert_allclose(mixed.predict(x, after=lambda node: None), plain.predict(x), atol=2e-3)
    assert sorted(names) == sorted(node.name for node in graph.load(model_path("mobile_dropout_adam"))[0].nodes)


def test_files_stay_plain(tmp_path):
    tuned, plain = open_model("lenet_adam"), open_model("lenet_adam", tune=False)
    for model in tuned, plain:
        model.predict(batch(model.inputs, 0)[0])
    assert tuned.export_bytes() == plain.export_bytes()
    tuned.step(*batch(tuned.inputs, 0))
    tuned.save(tmp_path / "saved")
    assert graph.load(tmp_path / "saved")[0].nodes == graph.load(model_path("lenet_adam"))[0].nodes


@pytest.mark.parametrize(("setting", "fused"), [(None, True), ("0", False)])
def test_the_environment_switches_tuning_off(setting, fused):
    code = """
        from support import batch, open_model
        model = open_model("lenet_adam")
        print(model._native.profile(lambda: model.step(*batch(model.inputs, 0))))
    """
    done = run_python(code, MSLITE_TUNE=setting)
    assert "Conv2DBackpropFilterFusion" in done.stdout, done.stderr
    assert ("Conv2DFusion+BiasAdd+Activation" in done.stdout) == fused


@pytest.fixture
def head_only(tmp_path):
    net = RandomNet(2)
    net.write(tmp_path / "net.onnx")
    trainable = [weight.name for weight in net.weights[-2:]]
    return mt.make_trainable(
        tmp_path / "net.onnx", loss="cross_entropy", optimizer=mt.SGD(0.1), batch_size=8, trainable=trainable
    )


def ran_a_convolution(model, x, y):
    return any("Conv2D" in operators for _, operators, _ in model._native.profile(lambda: model.step(x, y)))


def test_the_feature_cache_knows_rows_by_their_content(head_only, monkeypatch):
    monkeypatch.delenv("MSLITE_TUNE", raising=False)
    model = mt.TrainModel(head_only)
    x, y = batch(model.inputs, 0)
    model._native.set_feature_cache(1 << 20)
    assert [ran_a_convolution(model, rows, y) for rows in (x, x[::-1], x + 1, x)] == [True, False, True, False]
    model.set_weights({"w0": model.get_weights()["w0"] * 2})
    assert ran_a_convolution(model, x, y)
    model._native.set_feature_cache(300)
    assert [ran_a_convolution(model, x, y) for _ in range(2)] == [True, True]


def test_a_front_that_updates_batch_statistics_is_computed_from_there_on():
    cached, fresh = open_model("mobile_head_only"), open_model("mobile_head_only")
    x, y = batch(cached.inputs, 0, rows=70)
    cached.fit(x, y, epochs=2, seed=0)
    fresh.fit(x, y, epochs=2, seed=0, feature_cache_mb=0)
    assert_same_weights(cached.get_weights(), fresh.get_weights())


def test_fit_gives_the_same_bits_with_the_cache(head_only):
    cached, fresh = mt.TrainModel(head_only), mt.TrainModel(head_only)
    x, y = batch(cached.inputs, 0, rows=30)
    assert cached.fit(x, y, epochs=3, seed=0)["loss"] == fresh.fit(x, y, epochs=3, seed=0, feature_cache_mb=0)["loss"]
    assert_same_weights(cached.get_weights(), fresh.get_weights())
