"""Metrics against scikit-learn, and the weights of samples and classes."""

import numpy as np
import pytest
from compiler.onnx_text import MLP
from sklearn import metrics
from support import batch, open_model

import mslite_train as mt
from mslite_train.training import epoch_outputs

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(45, 4)).astype(np.float32), RANDOM.choice(3, 45, p=[0.6, 0.3, 0.1])


@pytest.fixture(autouse=True, params=[2**20, 250], ids=["at_once", "in_tallies"])
def waiting_bytes(request, monkeypatch):
    monkeypatch.setattr(epoch_outputs, "_MAX_WAITING_BYTES", request.param)


def opened(**options):
    return mt.TrainModel(mt.make_trainable(MLP, batch_size=8, **options))


def test_metrics_of_several_classes_leave_ignored_labels_out():
    model, labels = opened(), np.where(np.arange(45) % 7, Y, -100)
    true, said = Y[labels >= 0], model.predict(X).argmax(1)[labels >= 0]
    scores = model.evaluate(X, labels, metrics=["f1", "balanced_accuracy"])
    assert scores["accuracy"] == pytest.approx(metrics.accuracy_score(true, said))
    assert scores["f1"] == pytest.approx(metrics.f1_score(true, said, average="macro"))
    assert scores["balanced_accuracy"] == pytest.approx(metrics.balanced_accuracy_score(true, said))


@pytest.mark.parametrize(("loss", "classes"), [("cross_entropy", 2), ("binary_cross_entropy", 1), ("focal", 1)])
def test_metrics_of_two_classes(loss, classes):
    model, true = opened(loss=loss, num_classes=classes), Y % 2
    outputs = model.predict(X)
    margins = outputs[:, 1] - outputs[:, 0] if classes == 2 else outputs[:, 0]
    scores = model.evaluate(X, true, metrics=["f1", "auc"])
    assert scores["f1"] == pytest.approx(metrics.f1_score(true, margins > 0))
    assert scores["auc"] == pytest.approx(metrics.roc_auc_score(true, margins))


@pytest.mark.parametrize(("loss", "scores"), [("cross_entropy", 4), ("binary_cross_entropy", 1)])
def test_the_confusion_matrix(loss, scores):
    model, true = opened(loss=loss, num_classes=scores), Y if scores > 1 else Y % 2
    outputs = model.predict(X)
    said = outputs.argmax(1) if scores > 1 else outputs[:, 0] > 0
    expected = metrics.confusion_matrix(true, said, labels=range(max(scores, 2)))
    for each in (model, mt.Model(model.export_bytes())):
        for chosen in (["confusion_matrix"], ["confusion_matrix", len_of]):
            np.testing.assert_array_equal(each.evaluate(X, true, metrics=chosen)["confusion_matrix"], expected)
    assert model.evaluate(X, true, metrics="confusion_matrix", verbose=2)["confusion_matrix"].dtype == np.int64
    with pytest.raises(mt.InputError, match="Ask evaluate"):
        model.fit(X, true, metrics="confusion_matrix")


def len_of(labels, outputs):
    return len(labels)


def test_a_function_sees_each_sample_once_and_all_together():
    model, targets = opened(loss="mse"), X[:, :3]
    chosen = {"r2": metrics.r2_score, "rows": lambda labels, outputs: len(outputs), "mae": "mae"}
    history = model.fit(X, targets, schedule=0.0, metrics=chosen, validation_data=(X[:11], targets[:11]))
    outputs = model.predict(X)
    assert (history["rows"], history["val_rows"]) == ([45], [11])
    assert history["r2"] == pytest.approx([metrics.r2_score(targets, outputs)], rel=1e-5)
    assert history["val_mae"] == pytest.approx([metrics.mean_absolute_error(targets[:11], outputs[:11])])


def test_an_epochs_metric_survives_a_resume_in_its_middle(tmp_path):
    class Cut(Exception):
        def on_batch_end(self, step, logs):
            if step == 3:
                raise self

    options = {"seed": 1, "metrics": "f1", "class_weight": "balanced"}
    with pytest.raises(Cut):
        opened().fit(X, Y, checkpoint=tmp_path / "run", checkpoint_every=1, callbacks=[Cut()], **options)
    assert opened().fit(X, Y, checkpoint=tmp_path / "run", **options) == opened().fit(X, Y, **options)


@pytest.mark.parametrize(
    ("first", "waiting_bytes", "unknown"), [("f1", 2**20, []), ("f1", 1, ["rows"]), (None, 1, ["accuracy", "rows"])]
)
def test_a_metric_that_a_resume_adds_is_right_or_reported_as_unknown(
    first, waiting_bytes, unknown, tmp_path, monkeypatch, recwarn
):
    def cut(step):
        if step == 3:
            raise KeyError(step)
        return 0.01

    monkeypatch.setattr(epoch_outputs, "_MAX_WAITING_BYTES", waiting_bytes)
    options = {"seed": 1, "epochs": 2, "checkpoint_every": 1, "validation_data": (X, Y)}
    with pytest.raises(KeyError):
        opened().fit(X, Y, checkpoint=tmp_path / "run", metrics=first, schedule=lambda step: cut(step), **options)
    chosen = {"accuracy": "accuracy", "rows": lambda labels, outputs: len(outputs)}
    resumed = opened().fit(X, Y, checkpoint=tmp_path / "run", metrics=chosen, schedule=0.01, **options)
    unbroken = opened().fit(X, Y, checkpoint=tmp_path / "other", metrics=chosen, schedule=0.01, **options)
    reports = [warning for warning in recwarn if "logs NaN" in str(warning.message)]
    assert [warning.filename for warning in reports] == ([__file__] if unknown else [])
    for name in chosen:
        assert any(repr(name) in str(warning.message) for warning in reports) == (name in unknown)
        np.testing.assert_equal(resumed[name], [np.nan if name in unknown else unbroken[name][0], unbroken[name][1]])
        assert resumed[f"val_{name}"] == unbroken[f"val_{name}"]


def test_weights_follow_their_samples_through_a_shuffle_a_split_and_a_loader():
    model, weights = opened(), RANDOM.uniform(0, 2, 45)
    outputs = model.predict(X).astype(float)
    each = weights * (np.logaddexp.reduce(outputs, 1) - outputs[np.arange(45), Y])
    history = model.fit(X, Y, sample_weight=weights, schedule=0.0, validation_split=0.28)
    assert history["loss"] + history["val_loss"] == pytest.approx([each[:32].mean(), each[32:].mean()], rel=1e-5)
    loader = [(X[at : at + 5], Y[at : at + 5], weights[at : at + 5]) for at in range(0, 45, 5)]
    assert model.evaluate(loader, sample_weight=True)["loss"] == pytest.approx(each.mean(), rel=1e-5)
    assert len(model.inputs) == 2
    assert model.step(X[:8], Y[:8]) == pytest.approx((each / weights)[:8].mean(), rel=1e-5)


def test_a_batch_without_a_label_that_counts_has_no_loss_and_no_gradient():
    model = opened(optimizer=mt.SGD(1.0), clip_norm=1.0)
    before = model.get_weights()
    assert model.step(X[:8], np.full(8, -100)) == 0
    assert all(np.array_equal(before[name], value) for name, value in model.get_weights().items())


def test_class_names_are_kept_by_every_file(tmp_path):
    model, names = opened(), ["cat", "Ünïcode", '"quoted"']
    model.set_class_names(names)
    model.fit(X, Y, class_weight={"cat": 2}, checkpoint=tmp_path / "run")
    model.save(tmp_path / "saved")
    model.save_weights(tmp_path / "weights")
    assert mt.TrainModel(tmp_path / "saved").class_names == mt.Model(model.export_bytes()).class_names == names
    for name in ("run", "weights"):
        (fresh := opened()).load_weights(tmp_path / name)
        assert fresh.class_names == names


def test_a_loss_for_fit_that_measures_nothing_is_refused():
    with pytest.raises(mt.InputError, match="make_trainable"):
        opened().fit(X, Y, loss=lambda labels, outputs: outputs[:, 0])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"sample_weight": np.ones(44)}, "different lengths"),
        ({"sample_weight": np.ones((45, 2))}, "one number for each sample"),
        ({"sample_weight": np.full(45, np.nan)}, "sample_weight has nan"),
        ({"class_weight": {3: 1}}, "classes are 0 to 2"),
        ({"class_weight": {0: -1}}, "not negative"),
        ({"class_weight": [1, 2, 3]}, "must be a dict"),
        ({"metrics": "f2"}, "no metric 'f2'"),
        ({"metrics": "mae"}, "output of numbers"),
        ({"metrics": "auc"}, "two classes"),
        ({"metrics": {"loss": "f1"}}, "kept for the run's own"),
    ],
)
def test_a_mistake_is_named_before_any_weight_changes(options, cause):
    before = (model := opened()).get_weights()
    with pytest.raises(mt.InputError, match=cause):
        model.fit(X, Y, **options)
    assert all(np.array_equal(before[name], value) for name, value in model.get_weights().items())


def test_a_file_without_a_place_for_weights_refuses_them():
    model = open_model("mlp_sgd")
    with pytest.raises(mt.UnsupportedError, match="make_trainable"):
        model.fit(*batch(model.inputs, 0), class_weight={0: 2})


@pytest.mark.parametrize("name", ["mlp_sgd", "lenet_adam", "lenet_momentum_onehot", "regressor_mse_adam"])
def test_gradients_and_their_update_are_a_step_of_a_model_that_mindspore_wrote(name):
    stepped, split = open_model(name), open_model(name)
    for seed in range(3):
        stepped.step(*batch(stepped.inputs, seed))
        split.apply_gradients(split.gradients(*batch(split.inputs, seed)))
    for key, value in stepped.get_weights().items():
        np.testing.assert_allclose(split.get_weights()[key], value, atol=2e-5, err_msg=key)
