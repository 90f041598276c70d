"""Whole networks with the tuned plan and without."""

import os

import numpy as np
import onnx.parser
import pytest
from compiler.onnx_text import source, weights
from onnx import numpy_helper
from random_net import RandomNet
from support import OFFICIAL, assert_same_weights, batch, model_path, open_model, run_python

import mslite_train as mt
from mslite_train.api.train_model import trainer_of
from mslite_train.formats import msfile

pytestmark = pytest.mark.skipif(OFFICIAL, reason="Only the bundled runtime has a tuned plan.")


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
        mt.TrainModel(data, threads=3 + 5 * (seed % 2)),
    )
    for step in range(3):
        x, y = batch(plain.inputs, step)
        assert tuned.step(x, y) == threaded.step(x, y) == pytest.approx(plain.step(x, y), rel=1e-4)
    assert_same_weights(tuned.get_weights(), plain.get_weights(), 2e-4)
    assert_same_weights(threaded.get_weights(), tuned.get_weights())
    np.testing.assert_allclose(tuned.predict(x), plain.predict(x), atol=1e-3)


def test_only_the_threads_that_the_work_needs_are_started():
    def threads_started(width):
        net = source(f"float[N, {width}] x", "y = MatMul (x, w)", weights(w=(width, width)))
        with mt.TrainModel(mt.make_trainable(net), threads=64) as model:
            before = set(os.listdir("/proc/self/task"))
            for _ in range(12):
                model.step(np.ones((32, width)), np.arange(32) % 4)
            return len(set(os.listdir("/proc/self/task")) - before)

    assert threads_started(4) == 0
    assert threads_started(512) > 1


@pytest.fixture
def frozen_wide_layer():
    """A convolution that Winograd's method suits, with a batch norm to fold. Its 28 squares leave a short last task."""
    rng = np.random.default_rng(0)
    net = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["" : 17]>
        net (float[7, 48, 8, 7] x) => (float[7, 10] y) {
            a = Conv <pads = [1, 1, 1, 1]> (x, filters) b = BatchNormalization(a, gamma, beta, mean, variance)
            c = Relu(b) flat = Flatten(c) y = MatMul(flat, head)
        }""")
    values = {"filters": rng.normal(0, 0.05, (50, 48, 3, 3)), "head": rng.normal(0, 0.02, (2800, 10))}
    values |= {name: rng.uniform(0.5, 1.5, 50) for name in ("gamma", "beta", "mean", "variance")}
    net.graph.initializer.extend(numpy_helper.from_array(v.astype(np.float32), name) for name, v in values.items())
    return mt.make_trainable(net.SerializeToString(), optimizer=mt.SGD(0.001), batch_size=7, trainable=["head"])


def test_a_frozen_layer_follows_its_weights_when_they_are_set(frozen_wide_layer):
    tuned, plain = mt.TrainModel(frozen_wide_layer), mt.TrainModel(frozen_wide_layer, tune=False)
    x, y = batch(plain.inputs, 0)
    for name in "filters", "gamma", "mean":
        for model in tuned, plain:
            model.set_weights({name: model.get_weights()[name][::-1]})
        assert tuned.step(x, y) == pytest.approx(plain.step(x, y), rel=1e-5)
        np.testing.assert_allclose(tuned.predict(x), plain.predict(x), atol=2e-5)


def test_a_frozen_layer_gives_a_row_the_same_bits_anywhere(frozen_wide_layer):
    one, three = (mt.TrainModel(frozen_wide_layer, threads=threads) for threads in (1, 3))
    x, _ = batch(one.inputs, 0)
    np.testing.assert_array_equal(one.predict(x), three.predict(x[::-1])[::-1])
    np.testing.assert_array_equal(one.predict(x)[6], one.predict(np.stack([x[6], x[0] * 1e30]))[0])


def test_steps_with_callbacks_see_the_files_nodes_and_mix_with_tuned_ones():
    mixed, plain, names = open_model("mobile_dropout_adam"), open_model("mobile_dropout_adam", tune=False), []
    x, y = batch(mixed.inputs, 0)
    for hook in None, lambda node: names.append(node.name), None:
        assert mixed.step(x, y, after=hook) == pytest.approx(plain.step(x, y), rel=1e-4)
    np.testing.assert_allclose(mixed.predict(x, after=lambda node: None), plain.predict(x), atol=2e-3)
    assert sorted(names) == sorted(node.name for node in msfile.load(model_path("mobile_dropout_adam"))[0].nodes)


def test_files_stay_plain(tmp_path):
    tuned, plain = open_model("lenet_adam"), open_model("lenet_adam", tune=False)
    for model in tuned, plain:
        model.predict(batch(model.inputs, 0)[0])
    assert tuned.export_bytes() == plain.export_bytes()
    tuned.step(*batch(tuned.inputs, 0))
    tuned.save(tmp_path / "saved")
    assert msfile.load(tmp_path / "saved")[0].nodes == msfile.load(model_path("lenet_adam"))[0].nodes


@pytest.mark.parametrize(("setting", "fused"), [(None, True), ("0", False)])
def test_the_environment_switches_tuning_off(setting, fused):
    code = """
        from mslite_train.api.train_model import trainer_of
        from support import batch, open_model
        model = open_model("lenet_adam")
        print(trainer_of(model).session.native.profile(lambda: model.step(*batch(model.inputs, 0))))
    """
    done = run_python(code, MSLITE_TUNE=setting)
    assert "Conv2DBackpropFilterFusion" in done.stdout, done.stderr
    assert ("Conv2DFusion+BiasAdd+Activation" in done.stdout) == fused


@pytest.mark.parametrize("positions", [(), (3,)])
@pytest.mark.parametrize("classes", [2, 7, 8, 21, 3000])
def test_the_fused_loss_is_the_composition(classes, positions):
    random = np.random.default_rng(classes)
    net = source(f"float{['N', *positions, 2]} x".replace("'", ""), "y = MatMul (x, w)", weights(w=(2, classes)))
    data = mt.make_trainable(net, optimizer=mt.SGD(1.0), batch_size=37)
    fused, plain = mt.TrainModel(data, threads=2), mt.TrainModel(data, tune=False)
    x, y = random.normal(size=(37, *positions, 2)), random.integers(classes, size=(37, *positions))
    y[::3] = -100
    for scale, factors in ((1, None), (100, None), (1, random.random(37))):
        got, wanted = (model.step(x * scale, y, sample_weight=factors) for model in (fused, plain))
        assert got == pytest.approx(wanted, rel=1e-4)
        assert_same_weights(fused.get_weights(), plain.get_weights(), 2e-4)
    steps = [label for _, label, _ in trainer_of(fused).session.native.profile(lambda: fused.step(x, y))]
    assert {"CrossEntropy", "CrossEntropyGrad"} <= set(steps)
    assert not any("Softmax" in label for label in steps)
    fused.set_weights({"w": np.full((2, classes), 3e38)})
    with pytest.raises(mt.DivergenceError, match="became nan"):
        fused.step(np.abs(x) + 1, y)
