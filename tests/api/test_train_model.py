import logging
from dataclasses import replace

import numpy as np
import pytest
from linear_net import Reference, data, linear_graph, linear_model
from numpy.lib.stride_tricks import sliding_window_view
from support import RECORDS, TESTS, assert_matches_record, assert_same_weights, batch, model_path, open_model

import mslite_train as mt
from mslite_train.formats import msfile

each_model = pytest.mark.parametrize("name", RECORDS)


def train(model, seeds):
    return [model.step(*batch(model.inputs, seed)) for seed in seeds]


def test_interface():
    with open_model("lenet_adam") as model:
        assert model.inputs == (
            mt.TensorInfo("inputs0", (32, 28, 28, 1), np.float32),
            mt.TensorInfo("inputs1", (32,), np.int32),
        )
        assert [info.shape for info in model.outputs] == [(32, 10)]
        assert (model.batch_size, model.learning_rate) == (32, 0.002)
        assert type(train(model, [0])[0]) is float
    model.close()
    for use in model.get_weights, model.export_bytes, lambda: model.learning_rate, lambda: train(model, [0]):
        with pytest.raises(mt.ClosedError):
            use()


@each_model
def test_predicting_and_exporting_leave_training_as_it_was(name, tmp_path):
    model, losses = open_model(name), []
    x = batch(model.inputs, 99)[0]
    for seed in range(12):
        losses += train(model, [seed])
        if seed % 4 == 0:
            model.predict(x[:3])
            model.export_bytes(quantize=bool(seed))
            model.save(tmp_path / "saved")
    assert_matches_record(losses, RECORDS[name]["training"]["losses"])
    assert_matches_record(model.predict(x), RECORDS[name]["training"]["after"])
    assert_matches_record(mt.Model(model.export_bytes()).predict(x), RECORDS[name]["training"]["after"])


@each_model
def test_save_keeps_optimizer_state_and_rate(name, tmp_path):
    model = open_model(name)
    model.learning_rate /= 4
    losses = train(model, range(6))
    model.save(tmp_path / "saved")
    if "dropout" not in name:  # A new model starts dropout's sequence again.
        losses += train(mt.TrainModel(tmp_path / "saved"), range(6, 12))
    assert_matches_record(losses, RECORDS[name]["learning_rate"]["losses"][: len(losses)])
    assert mt.TrainModel(tmp_path / "saved").learning_rate == model.learning_rate


def test_only_the_head_trains():
    model = open_model("mobile_head_only")
    before, losses = model.get_weights(), train(model, [0] * 20)
    moved = {name for name, value in model.get_weights().items() if not np.array_equal(value, before[name])}
    assert {name for name in moved if "moving_" not in name} == {"head.0.weight", "head.0.bias"}
    assert set(model.get_weights(trainable=True)) == {"head.0.weight", "head.0.bias"}
    assert losses[-1] < 0.9 * losses[0]


def test_weights_are_parameters_and_statistics_only():
    model = open_model("mobile_dropout_adam")
    kinds = [{name.rpartition(".")[2] for name in model.get_weights(trainable=only)} for only in (True, False)]
    assert kinds == [
        {"weight", "bias", "gamma", "beta"},
        {"weight", "bias", "gamma", "beta", "moving_mean", "moving_variance"},
    ]
    assert len(model.get_weights()) == 32
    model.get_weights()["head.1.bias"][:] = 5
    assert not model.get_weights()["head.1.bias"].any()


def test_filters_are_oihw_and_outputs_can_be_chosen():
    model, rng = open_model("lenet_adam"), np.random.default_rng(0)
    filters = rng.normal(size=(16, 6, 5, 5))
    model.set_weights({"3.weight": filters})
    np.testing.assert_allclose(model.get_weights()["3.weight"], filters, rtol=1e-6)
    parsed = msfile.load(model_path("lenet_adam"))[0]
    second = [node for node in parsed.nodes if node.op == "Conv2DFusion"][1]
    names = [parsed.tensors[index].name for index in (second.outputs[0], second.inputs[0])]
    after, before = mt.Model(model.export_bytes(outputs=names)).predict(rng.random((3, 28, 28, 1)))
    windows = sliding_window_view(before, (5, 5), axis=(1, 2))
    np.testing.assert_allclose(after, np.einsum("nyxihw,oihw->nyxo", windows, filters), atol=2e-3)
    with pytest.raises(mt.InputError, match="no tensor 'nothing'"):
        model.export_bytes(outputs=[names[0], "nothing"])


def test_set_weights_reaches_batch_norm():
    trained, fresh = open_model("mobile_bn_momentum"), open_model("mobile_bn_momentum")
    train(trained, range(12))
    x = batch(fresh.inputs, 99)[0]
    fresh.predict(x)
    fresh.set_weights(trained.get_weights())
    assert_matches_record(fresh.predict(x), RECORDS["mobile_bn_momentum"]["training"]["after"])


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"3.weight": np.zeros((16, 5, 5, 6))}, r"\(16, 6, 5, 5\) \(OIHW\)"),
        ({"3.wieght": 0}, "closest names are '3.weight'"),
        ({"moment1.3.bias": np.zeros(16)}, "no weight"),
        ({"3.bias": np.full(16, np.nan)}, "nan"),
        ({"3.bias": ["a"] * 16}, "real numbers"),
    ],
)
def test_set_weights_is_all_or_nothing(bad, message):
    model = open_model("lenet_adam")
    before = model.get_weights()
    with pytest.raises(mt.InputError, match=message):
        model.set_weights({"0.bias": np.ones(6)} | bad)
    assert_same_weights(model.get_weights(), before)


def test_set_weights_takes_a_state_dict_with_other_entries():
    model = open_model("lenet_adam")
    model.set_weights({"0.bias": np.ones(6), "1.num_batches_tracked": 7})
    model.set_weights({"3.bias": np.full(16, 2), "mask": np.ones(3)}, strict=False)
    assert [set(model.get_weights()[name]) for name in ("0.bias", "3.bias")] == [{1}, {2}]
    with pytest.raises(mt.InputError, match=r"no weight 'module\.0\.bias'"):
        model.set_weights({"module.0.bias": np.ones(6)}, strict=False)


def test_an_inference_export_has_nothing_of_training():
    exported = msfile.load(open_model("mobile_dropout_adam").export_bytes())[0]
    assert [exported.tensors[index].name for index in exported.inputs] == ["inputs0"]
    assert not [
        node for node in exported.nodes if any(part in node.op for part in ("Grad", "Dropout", "Adam", "Entropy"))
    ]
    assert not [tensor for tensor in exported.tensors if "moment" in tensor.name or "learning_rate" in tensor.name]


def test_a_hopeless_prediction_has_a_finite_loss():
    model = open_model("mlp_sgd")
    model.set_weights({"2.weight": np.zeros((10, 64)), "2.bias": [500] + [0] * 9})
    assert model.step(np.zeros((32, 784)), [1] * 32) == pytest.approx(500)


def test_a_loss_with_another_name():
    with pytest.raises(mt.ModelError, match=r"'cost/mean'.*loss_names="):
        mt.TrainModel(linear_model(8, loss_scope="cost"))
    model, (x, _) = mt.TrainModel(linear_model(8, loss_scope="cost"), loss_names="cost"), data(0)
    np.testing.assert_allclose(model.predict(x), x @ Reference("SGD").weight.T, atol=1e-5)


def test_tensors_that_share_a_name_stay_apart(tmp_path):
    plain, reference = linear_graph(8, op="Adam"), Reference("Adam")
    source = msfile.write(plain.edited(replace(t, name="weight") if t.is_constant else t for t in plain.tensors))
    for seed in range(3):
        model = mt.TrainModel(source)
        model.step(*data(seed, 8))
        reference.step(*data(seed, 8))
        model.save(source := tmp_path / "saved")
    np.testing.assert_allclose(model.get_weights()["weight"], reference.weight, atol=1e-6)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda model: setattr(model, "learning_rate", -1),
        lambda model: setattr(model, "learning_rate", float("nan")),
        lambda model: setattr(model, "learning_rate", "0.1"),
        lambda model: model.set_virtual_batch(-1),
        lambda model: model.set_virtual_batch(2.5),
        lambda model: model.set_weights([1]),
        lambda model: model.export(3),
        lambda model: model.export_bytes(outputs=[]),
        lambda model: model.export_micro_weights("unused", changeable="nobody"),
        lambda model: model.step(*batch(model.inputs, 0), after=5),
        lambda model: open_model("mlp_sgd", threads=0),
        lambda model: mt.TrainModel(None),
    ],
)
def test_bad_arguments(mistake):
    with pytest.raises(mt.InputError):
        mistake(open_model("mlp_sgd"))


def test_an_inference_model_is_sent_to_the_class_that_runs_it():
    with pytest.raises(mt.ModelError, match=r"inference model.*mt\.Model"):
        mt.TrainModel(open_model("mlp_sgd").export_bytes())


def test_predict_stays_with_one_native_model_and_gradients_logs_its_second(caplog):
    model = mt.TrainModel(mt.make_trainable(TESTS.parent / "examples" / "digits.onnx"))
    x, y = batch(model.inputs, 0)
    with caplog.at_level(logging.DEBUG, "mslite_train.runtime"):
        expected = model.predict(x)[:1]
        for _ in range(6):
            np.testing.assert_array_equal(model.predict(x[:1]), expected)
        assert caplog.messages == []
        model.gradients(x, y)
    assert caplog.messages == ["Building a native model for gradients."]
