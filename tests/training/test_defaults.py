"""What `fit` does by default to keep a run, and to train what was meant."""

import os
import signal
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from compiler.onnx_text import DENSE_WEIGHTS, MLP, source, weights
from linear_net import OPTIMIZERS, RATE, Reference, data, linear_graph, linear_model
from safetensors.numpy import load_file
from support import OFFICIAL, assert_same_weights, run_python

import mslite_train as mt
from mslite_train.api.train_model import trainer_of
from mslite_train.formats.msfile import write
from mslite_train.training.batching.data import data_of
from mslite_train.training.divergence import recovery

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(48, 4)).astype(np.float32), RANDOM.integers(0, 3, 48)


def mlp(**options):
    return mt.TrainModel(mt.make_trainable(MLP, **{"batch_size": 4, "optimizer": mt.SGD(0.1)} | options))


def linear(optimizer="sgd_momentum"):
    return mt.TrainModel(linear_model(8, **OPTIMIZERS[optimizer]))


class AtStep:
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_batch_end(self, step, logs):
        return self.action() if step == self.step else None


@pytest.mark.parametrize("op", ["SGD"] if OFFICIAL else ["SGD", "AdamWeightDecay"])
@pytest.mark.parametrize("ending", [lambda: None, lambda: True, lambda: 1 / 0], ids=["end", "stop", "exception"])
def test_a_schedule_ends_with_its_call(op, ending, tmp_path):
    model, reference, (x, y) = mt.TrainModel(linear_model(8, op=op)), Reference(op), data(0, 8)
    try:
        model.fit(x, y, epochs=2, schedule=mt.schedules.step_decay(0.01, every=1), callbacks=[AtStep(1, ending)])
    except ZeroDivisionError:
        assert model.learning_rate == RATE
    model.save(tmp_path / "net.ms")
    assert model.learning_rate == mt.TrainModel(tmp_path / "net.ms").learning_rate == RATE
    model.step(x, y)
    for reference.rate in 0.01, 0.001, RATE:
        reference.step(x, y)
    np.testing.assert_allclose(model.get_weights()["weight"], reference.weight, atol=1e-5)


def test_a_files_several_rates_outlast_a_schedule():
    graph = linear_graph(8)
    update, first = graph.nodes[-1], len(graph.tensors)
    rate = graph.tensors[update.inputs[2]].with_name("other_rate").with_value(np.array(2 * RATE, np.float32))
    result = graph.tensors[update.outputs[0]].with_name("other_update")
    again = replace(update, name="optimizer/again", inputs=(*update.inputs[:2], first, *update.inputs[3:]))
    graph = graph.edited([*graph.tensors, rate, result], [*graph.nodes, replace(again, outputs=(first + 1,))])
    model, reference = mt.TrainModel(write(graph)), Reference("SGD")
    model.fit(data(0), schedule=0)
    model.step(*data(0, 8))
    reference.rate = 3 * RATE
    reference.step(*data(0, 8))
    np.testing.assert_allclose(model.get_weights()["weight"], reference.weight, atol=1e-5)


@pytest.mark.parametrize(("schedule", "rate"), [(None, RATE / 2), (0.001, RATE)])
def test_a_callbacks_rate_stays_only_without_a_schedule(schedule, rate):
    model = linear()

    def halve(epoch, logs):
        model.learning_rate /= 2

    model.fit(data(0), schedule=schedule, accumulate=2, callbacks=[halve])
    assert model.learning_rate == rate


def test_the_epochs_loss_is_the_mean_over_the_labels_that_count():
    labels = np.where((np.arange(48) < 9) | (np.arange(48) % 5 == 0), -100, Y)
    w = DENSE_WEIGHTS
    logits = np.tanh(X @ w["body_weight"].T + w["body_bias"]) @ w["fc_weight"].T + w["fc_bias"]
    losses = np.log(np.exp(logits).sum(1)) - logits[np.arange(48), Y]
    history = mlp().fit(X, labels, schedule=0, shuffle=False)
    assert history["loss"] == pytest.approx([losses[labels >= 0].mean()], rel=1e-5)


def test_save_refuses_to_drop_the_gradients_of_a_virtual_batch(tmp_path):
    model = linear()
    model.set_virtual_batch(3)
    model.step(*data(0, 8))
    with pytest.raises(mt.InputError, match="1 of the 3 steps"):
        model.save(tmp_path / "net.ms")
    assert not os.listdir(tmp_path)


def held_out(labels, share=0.25, **options):
    everything = data_of(trainer_of(mlp(**options)), [np.zeros((len(labels), 4)), labels], "fit")
    training, validation = everything.split(share)
    assert sorted([*training.indices, *validation.indices]) == list(range(len(labels)))
    return list(validation.indices)


GROUPED = np.repeat([2, 0, 1], [8, 4, 12])


@pytest.mark.parametrize(
    ("labels", "loss"),
    [(GROUPED, "cross_entropy"), (GROUPED[:, None], "cross_entropy")]
    + [(np.eye(3)[GROUPED], loss) for loss in ("cross_entropy", "binary_cross_entropy", "mse")],
)
def test_a_split_of_grouped_samples_takes_the_last_of_each_class(labels, loss):
    assert held_out(labels, loss=loss) == [6, 7, 11, 21, 22, 23]


def test_a_few_stray_labels_leave_sorted_samples_grouped():
    labels = np.repeat([0, 1, 2], 60)
    labels[[5, 20, 70, 100, 130, 150]] = 1, 2, 0, 2, 0, 1
    assert np.bincount(labels[held_out(labels)]).tolist() == [15, 15, 15]


def test_a_split_keeps_the_last_rows_of_a_series_but_never_a_whole_class():
    series = np.arange(48) // 3 % 2
    assert held_out(series) == list(range(36, 48))
    assert held_out(np.sort(X[:, :3], axis=0), loss="mse") == list(range(36, 48))
    series[40:44] = 2
    assert held_out(series) == [36, 37, 38, 39, 43, 44, 45, 46, 47]
    assert held_out(np.array([0, 0, 0, 0, 1, 1, 1, 2])) == [3, 6]


def test_a_split_does_not_copy_mapped_arrays(tmp_path):
    model = mt.TrainModel(mt.make_trainable(source("float[N, 2000] x", "y = MatMul (x, w)", weights(w=(2000, 2)))))
    x, labels = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float32, (2000, 2000)), np.arange(2000) // 1000
    model.fit(x[:40], labels[:40], validation_split=0.5)
    tracemalloc.start()
    try:
        model.fit(x, labels, validation_split=0.5)
        assert tracemalloc.get_traced_memory()[1] < x.nbytes / 5
    finally:
        tracemalloc.stop()


NORM = {"scale": np.ones(3), "shift": np.zeros(3), "mean": np.full(3, 0.5), "variance": np.full(3, 2.0)}
NORMED = source(
    "float[N, 4] x",
    "a = MatMul (x, w) y = BatchNormalization (a, scale, shift, mean, variance)",
    weights(w=(4, 3)) | NORM,
)


@pytest.mark.parametrize("form", [lambda x, y: (x, y), lambda x, y: [(x[:1], y[:1]), (x[1:], y[1:])]])
@pytest.mark.parametrize(("count", "moves"), [(2, False), (5, False), (20, True), (33, True)])
def test_only_enough_samples_move_a_batch_norms_statistics(form, count, moves):
    model = mt.TrainModel(mt.make_trainable(NORMED, batch_size=32))
    model.fit(form(X[:count], Y[:count]), accumulate=2)
    assert (model.get_weights()["mean"] != 0.5).any() == moves
    model.step(X[:32], Y[:32])
    assert (model.get_weights()["mean"] != 0.5).all()


def with_last(array, value):
    return np.concatenate([array[:-1], np.full_like(array[:1], value)])


def by_class(labels, outputs):
    return -np.take_along_axis(outputs, labels[:, None], 1)[:, 0]


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        ((with_last(X, np.nan), Y), {}, "nan in sample 47"),
        ((X, with_last(Y, 3)), {}, "3 in sample 47"),
        ((X, with_last(Y, 3)), {"validation_split": 0.1}, "3 in sample 47"),
        (([(X, Y), (X, with_last(Y, 3))],), {}, "Batch 1.*sample 47"),
        ((X, Y), {"sample_weight": with_last(np.ones(48), -1)}, "negative"),
        ((X, Y), {"validation_data": (with_last(X, np.inf), Y)}, "inf in sample 47"),
        ((X, Y), {"validation_data": [(X, Y), (X[:, :3], Y)]}, "Batch 1"),
        ((X, Y), {"metrics": {"each": lambda labels, outputs: labels}}, "one number"),
        ((X, Y), {"validation_data": (X, Y), "loss": lambda labels, outputs: np.ones(3)}, "each of 4 rows"),
        ((X, Y), {"callbacks": [lambda logs: None]}, r"must take \(epoch, logs\)"),
        ((X, Y), {"callbacks": [AtStep(0, print), mt.EarlyStopping(monitor="val_loss")]}, "validation_data"),
        ((X, Y), {"schedule": lambda step: 0.1 - 0.01 * step}, "rate at step 11"),
    ],
)
def test_a_mistake_anywhere_is_refused_before_the_first_step(given, options, message):
    model = mlp()
    with pytest.raises(mt.InputError, match=message):
        model.fit(*given, shuffle=False, **options)
    assert_same_weights(model.get_weights(), DENSE_WEIGHTS)


def test_a_class_weight_for_no_class_is_refused_with_a_numpy_loss():
    model = mlp(loss=by_class, labels=Y[:1])
    model.fit(X, Y % 2, class_weight={2: 5})
    with pytest.raises(mt.InputError, match="key 3, and the labels are 0, 1, 2"):
        model.fit(X, Y, class_weight={3: 5})


def test_an_epoch_is_saved_when_no_callback_adds_the_monitor(tmp_path):
    callbacks = [lambda epoch, logs: None, mt.EarlyStopping(monitor="own_loss")]
    with pytest.raises(mt.InputError, match=r"own_loss.*after 12 step"):
        mlp().fit(X, Y, epochs=2, callbacks=callbacks, checkpoint=tmp_path / "run.ckpt")
    assert len(mlp().fit(X, Y, callbacks=[AtStep(0, pytest.fail)], checkpoint=tmp_path / "run.ckpt")["loss"]) == 1


@pytest.mark.parametrize("in_files", [False, True])
@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("rate", [1e30, 30], ids=["at once", "over epochs"])
def test_a_run_that_diverges_goes_back_to_its_last_good_state(rate, accumulate, in_files, tmp_path, monkeypatch):
    if in_files:
        monkeypatch.setattr(recovery, "_MAX_BYTES_IN_MEMORY", 0)
    model, reference, (x, y), path = linear(), Reference(**OPTIMIZERS["sgd_momentum"]), data(0, 16), tmp_path / "run"
    options = {"shuffle": False, "accumulate": accumulate, "checkpoint": path, "checkpoint_every": 1}
    with pytest.raises(mt.DivergenceError, match=r"last good state, that of step 6.*still holds step 6"):
        model.fit(x, y, epochs=99, schedule=lambda step: RATE if step < 6 else rate, **options)
    resumed = linear()
    assert len(resumed.fit(x, y, epochs=4, **options)["loss"]) == 4
    model.fit(x, y, shuffle=False, accumulate=accumulate)
    for rows in [*np.arange(16).reshape(-1, 8 * accumulate)] * 4:
        reference.step(x[rows], y[rows])
    for each in model, resumed:
        np.testing.assert_allclose(each.get_weights()["weight"], reference.weight, atol=1e-5)


def test_a_copy_in_a_file_brings_back_a_new_optimizers_zeros(monkeypatch):
    monkeypatch.setattr(recovery, "_MAX_BYTES_IN_MEMORY", 0)
    model, reference, (x, y) = linear("adam"), Reference(**OPTIMIZERS["adam"]), data(0, 8)
    with pytest.raises(mt.DivergenceError, match="that of step 0"):
        model.fit(x, y, epochs=9, schedule=1e30)
    model.step(x, y)
    reference.step(x, y)
    np.testing.assert_allclose(model.get_weights()["weight"], reference.weight, atol=1e-5)


def test_a_long_first_epoch_is_not_lost_to_a_late_divergence():
    model, reference, (x, y) = linear("sgd"), Reference("SGD"), data(0, 8 * 260)
    with pytest.raises(mt.DivergenceError, match="that of step 200"):
        model.fit(x, y, shuffle=False, schedule=lambda step: RATE if step < 250 else 1e30)
    for rows in np.arange(8 * 200).reshape(-1, 8):
        reference.step(x[rows], y[rows])
    np.testing.assert_allclose(model.get_weights()["weight"], reference.weight, atol=1e-5)


def test_a_run_that_diverges_with_early_stopping_has_its_best_weights():
    model, (x, y) = linear("sgd"), data(0, 8)
    opposite, reference = (x, 2 * x @ Reference("SGD").weight.T - y), Reference("SGD")
    options = {"validation_data": opposite, "callbacks": [mt.EarlyStopping(patience=9)]}
    with pytest.raises(mt.DivergenceError, match="best weights, of epoch 1"):
        model.fit(x, y, epochs=9, schedule=lambda step: RATE if step < 3 else 1e30, **options)
    reference.step(x, y)
    np.testing.assert_allclose(model.get_weights()["weight"], reference.weight, atol=1e-5)


@pytest.mark.parametrize("validates", [False, True])
def test_weights_that_blow_up_without_a_nan_have_diverged_too(validates):
    """Only validation can tell that the run's very last update has done it."""
    model, sound, (x, y) = mlp(), mlp(), (X[:4], Y[:4])
    options = {"epochs": 4, "validation_data": (x, y)} if validates else {"epochs": 9}
    with pytest.raises(mt.DivergenceError, match=r"loss had gone from.*that of step 3"):
        model.fit(x, y, schedule=lambda step: 0.1 if step < 3 else 1e9, shuffle=False, **options)
    for _ in range(3):
        sound.step(x, y)
    assert_same_weights(model.get_weights(), sound.get_weights())


@pytest.mark.parametrize("epochs", [1, 3])
def test_a_classifier_that_blows_up_in_its_first_epoch_keeps_its_weights(epochs):
    model = mlp(optimizer=mt.Adam(1e4))
    with pytest.raises(mt.DivergenceError, match=r"loss had gone from.*that of step 0"):
        model.fit(X, Y, epochs=epochs)
    assert_same_weights(model.get_weights(), DENSE_WEIGHTS)


@pytest.mark.parametrize("rows", [slice(5, 6), slice(None)], ids=["an outlier", "all targets"])
@pytest.mark.parametrize("where", ["x", "validation_data"])
def test_a_loss_that_leaps_with_the_data_is_no_divergence(rows, where):
    usual = X[:, :3]
    large = usual.copy()
    large[rows] = 1e4
    targets = iter([usual, large, large, usual])
    options = {"x": [(X, usual)], where: lambda: [(X, next(targets))]}
    history = mlp(loss="mse", optimizer=mt.Adam(0.01)).fit(epochs=4, **options)
    losses = history["loss" if where == "x" else "val_loss"]
    assert len(losses) == 4
    assert losses[1] > 1e5 * losses[0]


def test_a_model_that_a_step_has_spoilt_says_so_from_then_on():
    model, (x, y), start = linear(), data(0, 8), Reference("SGD").weight
    with pytest.raises(mt.DivergenceError, match="spoilt the weights"):
        model.step(x * 1e30, y)
    for call in lambda: model.predict(x), lambda: model.evaluate(x, y), lambda: model.fit(x, y):
        with pytest.raises(mt.DivergenceError, match="this model's weights"):
            call()
    model.set_weights({"weight": start})
    for call in model.step, model.fit:
        with pytest.raises(mt.DivergenceError, match="optimizer's state"):
            call(x, y)
    np.testing.assert_allclose(model.predict(x), x @ start.T, atol=1e-5)


def test_a_step_says_when_it_has_diverged():
    model, (x, y) = linear(), data(0, 8)
    model.set_virtual_batch(2)
    model.step(x, y)
    with pytest.raises(mt.DivergenceError, match="were dropped"):
        model.step(x * 1e30, y)
    np.testing.assert_array_equal(model.get_weights()["weight"], Reference("SGD").weight)
    model.set_virtual_batch(1)
    with pytest.raises(mt.DivergenceError, match="spoilt the weights"):
        model.step(x * 1e30, y)


def test_a_lost_terminal_saves_the_run_even_when_printing_fails(tmp_path):
    result = run_python(f"""
        import os, signal, sys, linear_net, mslite_train as mt
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        terminal, screen = os.openpty()
        sys.stdout = sys.stderr = open(screen, "w")
        class Printer:
            def on_batch_end(self, step, logs):
                if step == 2:
                    os.close(terminal)
                    os.kill(os.getpid(), signal.SIGHUP)
                print(step, flush=True)
        model, pair = mt.TrainModel(linear_net.linear_model(8)), linear_net.data(0, 64)
        model.fit(
            pair, shuffle=False, accumulate=4, callbacks=[Printer()], checkpoint={str(tmp_path / "run")!r}
        )
    """)
    assert result.returncode == -signal.SIGHUP
    reference, (x, y) = Reference("SGD"), data(0, 64)
    reference.step(x[:24], y[:24])
    np.testing.assert_allclose(load_file(tmp_path / "run")["state/weight"], reference.weight, atol=1e-6)
