"""Whole networks with the tuned plan and without."""

import numpy as np
import pytest
from random_net import RandomNet
from support import OFFICIAL, assert_same_weights, batch, model_path, open_model, run_python

import mslite_train as mt
from mslite_train import graph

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
