import io
import sys
import threading
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from linear_net import OPTIMIZERS, RATE, Reference, data, linear_graph, linear_model
from support import assert_same_weights, batch, open_model, run_python

import mslite_train as mt
from mslite_train.formats.msfile import write


def assert_follows(model, reference):
    np.testing.assert_allclose(model.get_weights()["weight"], reference.weight, atol=1e-5)


FORMS = {
    "arrays": lambda x, y: (x, y),
    "lists": lambda x, y: (x.tolist(), y.tolist()),
    "pair": lambda x, y: ((x, y),),
    "dict": lambda x, y: ({"y": y, "x": x},),
    "short batches": lambda x, y: ([(x[i : i + 3], y[i : i + 3]) for i in range(0, len(x), 3)],),
    "one oversized batch": lambda x, y: ([(x, y)],),
    "function": lambda x, y: (lambda: iter([{"x": x, "y": y}]),),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_data_trains_in_order(form):
    x, y = data(0, 64)
    model, reference = mt.TrainModel(linear_model(32)), Reference("SGD")
    history = model.fit(*FORMS[form](x, y), epochs=2, shuffle=False)
    for _ in range(2):
        losses = []
        for rows in slice(32), slice(32, 64):
            losses.append(np.mean((x[rows] @ reference.weight.T - y[rows]) ** 2))
            reference.step(x[rows], y[rows])
    assert_follows(model, reference)
    assert history["loss"][1] == pytest.approx(np.mean(losses), rel=1e-5)


@pytest.mark.parametrize("form", ["arrays", "short batches"])
@pytest.mark.parametrize("count", [3, 9])
def test_filling_that_has_a_weight_favours_no_sample(form, count):
    """The squared errors are the powers of 4, so the digits of a step's loss tell how often it had each sample."""
    x, y = np.zeros((count, 5)), np.sqrt(4.0 ** np.arange(count))[:, None].repeat(3, axis=1)
    model, losses, epochs = mt.TrainModel(linear_model(4)), [], 300
    watcher = type("Watcher", (), {"on_batch_end": lambda _, step, logs: losses.append(logs["loss"])})()
    model.fit(*FORMS[form](x, y), epochs=epochs, shuffle=False, callbacks=[watcher])
    digits = np.rint(4 * np.array(losses))[:, None] // 4 ** np.arange(count) % 4
    uses = digits.sum(axis=0) / epochs
    np.testing.assert_allclose(uses, 4 / 3, atol=0.1)


def test_shuffling_is_seeded_and_takes_each_sample_once():
    x, y = data(0, 64)

    def losses(**options):
        seen = []
        watcher = type("Watcher", (), {"on_batch_end": lambda _, step, logs: seen.append(logs["loss"])})()
        mt.TrainModel(linear_model(8)).fit(x, y, epochs=2, schedule=0, callbacks=[watcher], **options)
        return seen

    first = losses(seed=1)
    assert first == losses(seed=1) != losses(seed=2)
    assert first[:8] != first[8:]
    assert np.mean(first[:8]) == pytest.approx(np.mean((x @ Reference("SGD").weight.T - y) ** 2))


@pytest.mark.parametrize("optimizer", ["sgd_momentum", "adam"])
def test_accumulation_that_does_not_divide_the_epoch(optimizer):
    x, y = data(0, 40)
    model, reference = mt.TrainModel(linear_model(8, **OPTIMIZERS[optimizer])), Reference(**OPTIMIZERS[optimizer])
    model.fit(x, y, epochs=2, shuffle=False, accumulate=4, schedule=lambda step: 0.1 / (1 + step))
    for first in (0, 5):
        reference.rate = 0.1 / (1 + first)
        reference.step(x[:32], y[:32])
        reference.rate = 0.1 / (5 + first)
        reference.step(x[32:], y[32:])
    reference.rate = RATE
    model.step(x[:8], y[:8])
    reference.step(x[:8], y[:8])
    assert_follows(model, reference)


def test_schedules():
    assert [mt.schedules.step_decay(1, every=2, factor=0.5)(step) for step in range(5)] == [1, 1, 0.5, 0.5, 0.25]
    warm = mt.schedules.warmup(mt.schedules.cosine(1, steps=4, final=0.2), steps=2)
    assert [warm(step) for step in (0, 1, 2, 4, 6, 99)] == pytest.approx([0.5, 1, 1, 0.6, 0.2, 0.2])


@pytest.mark.parametrize("name", ["mlp_sgd", "lenet_momentum_onehot"])
def test_class_indices_and_one_hot_labels_train_alike(name):
    first, second = open_model(name), open_model(name)
    x, labels = batch(first.inputs, 0, 20)[0], np.arange(20) % 10
    assert first.fit(x, labels, seed=0) == second.fit(x, np.eye(10)[labels], seed=0)
    assert_same_weights(first.get_weights(), second.get_weights())
    with pytest.raises(mt.InputError, match="10 in sample 9"):
        first.fit(x, labels + 1, shuffle=False)


def test_soft_labels_are_not_rounded_in_silence():
    with pytest.raises(mt.InputError, match="sample 0 is not one-hot"):
        open_model("mlp_sgd").fit(np.zeros((3, 784)), np.full((3, 10), 0.1), shuffle=False)


X, Y = data(0, 20)


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        ((X[:0], Y[:0]), {}, "no samples"),
        (([],), {}, "no samples"),
        ((X, Y[:7]), {}, "different lengths.*20.*7"),
        ((X,), {}, "takes 2 array"),
        (("data.npz",), {}, "iterable of batches"),
        ((iter([(X, Y)]),), {"epochs": 2}, "only once"),
        ((X, Y), {"epochs": 1.5}, "epochs"),
        ((X, Y), {"batch_size": 64}, "fixed batch size 8"),
        ((X, Y), {"validation_data": (X, Y[:3])}, "validation_data got inputs of different"),
        ((X, Y), {"validation_split": 1}, "must be less than 1"),
        ((X[:1], Y[:1]), {"validation_split": 0.5}, "leaves none of the 1 samples"),
        ((X, Y), {"callbacks": [mt.EarlyStopping()]}, "Pass validation_data"),
        ((X, Y), {"callbacks": [3]}, "A callback is"),
        ((X, Y), {"checkpoint_every": 2}, "checkpoint="),
        ((X, Y), {"schedule": lambda step: -1}, "rate at step 0"),
    ],
)
def test_mistakes_are_refused_before_anything_is_trained(given, options, message):
    model = mt.TrainModel(linear_model(8))
    with pytest.raises(mt.InputError, match=message):
        model.fit(*given, **options)
    assert_follows(model, Reference("SGD"))


def test_a_mapped_array_is_read_a_batch_at_a_time_and_nan_names_its_row(tmp_path):
    x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float64, (4000, 784))
    x[3777, 5] = np.nan
    model, labels = open_model("mlp_sgd"), np.zeros(4000, int)
    model.fit(x[:1], labels[:1])
    tracemalloc.start()
    try:
        with pytest.raises(mt.InputError, match="nan in sample 3777"):
            model.fit(x, labels, seed=0, checkpoint=tmp_path / "run.ckpt")
        assert tracemalloc.get_traced_memory()[1] < x.nbytes / 5
    finally:
        tracemalloc.stop()


def test_validation_split_takes_the_last_rows():
    model = mt.TrainModel(linear_model(8))
    history = model.fit(X, Y, validation_split=0.25, seed=0)
    assert history == mt.TrainModel(linear_model(8)).fit(X[:15], Y[:15], validation_data=(X[15:], Y[15:]), seed=0)
    assert history["val_loss"] == pytest.approx([np.mean((model.predict(X[15:]) - Y[15:]) ** 2)])


def test_a_callback_adds_figures_and_stops_from_any_thread(tmp_path):
    def callback(epoch, logs):
        logs["twice"] = 2 * epoch
        return epoch == 1

    found = []
    options = {"epochs": 5, "callbacks": [callback], "checkpoint": tmp_path / "run.ckpt"}
    thread = threading.Thread(target=lambda: found.append(mt.TrainModel(linear_model(8)).fit(X, Y, **options)))
    thread.start()
    thread.join()
    assert found[0].history["twice"] == [0, 2]


def test_history_as_csv_and_plot(tmp_path):
    history = mt.TrainModel(linear_model(8)).fit(X, Y, epochs=3, validation_data=(X, Y))
    history.to_csv(tmp_path / "run.csv")
    table = np.genfromtxt(tmp_path / "run.csv", delimiter=",", names=True)
    assert (list(table["epoch"]), list(table["val_loss"])) == ([1, 2, 3], history["val_loss"])
    figure = history.plot(tmp_path / "run.png")
    assert list(figure.axes[0].lines[0].get_ydata()) == history["loss"]
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("terminal", [False, True])
def test_the_bar_needs_a_terminal(terminal, monkeypatch):
    screen = type("Screen", (io.StringIO,), {"isatty": lambda _: terminal})()
    monkeypatch.setattr(sys, "stderr", screen)
    model = mt.TrainModel(linear_model(8))
    model.fit(X, Y)
    model.evaluate(X[:9], Y[:9])
    shown = screen.getvalue()
    assert ("3/3" in shown, "2/2" in shown, bool(shown)) == (terminal,) * 3


def test_a_closed_stderr_does_not_end_the_run(monkeypatch):
    monkeypatch.setattr(sys, "stderr", io.StringIO())
    sys.stderr.close()
    for verbose in (1, 2):
        assert len(mt.TrainModel(linear_model(8)).fit(X, Y, epochs=2, verbose=verbose)["loss"]) == 2


def test_a_plain_step_imports_nothing_heavy():
    result = run_python("""
        import sys, support
        model = support.open_model("mlp_sgd")
        model.step(*support.batch(model.inputs, 0))
        print({"tqdm", "safetensors", "matplotlib", "onnx", "mslite_train.training"} & set(sys.modules))
    """)
    assert result.stdout == "set()\n", result.stderr


def binary_model():
    """Its gradient is that of the squared error, which these tests do not look at."""
    graph = linear_graph(8)
    dense, _, square, *_ = graph.nodes
    entropy = replace(square, op="SigmoidCrossEntropyWithLogits", inputs=(dense.outputs[0], graph.inputs[1]))
    return mt.TrainModel(write(replace(graph, nodes=tuple(entropy if n is square else n for n in graph.nodes))))


@pytest.mark.parametrize("wrong", [-1, 255])
@pytest.mark.parametrize("build", [binary_model, lambda: open_model("lenet_momentum_onehot")])
def test_a_cross_entropy_refuses_labels_that_are_no_probabilities(build, wrong):
    model = build()
    x, y = batch(model.inputs, 0, 5)
    y[3, 1] = wrong
    for call in (model.fit, model.evaluate):
        with pytest.raises(mt.InputError, match=r"in sample 3.*from 0 to 1"):
            call(x, y)


def test_one_logit_takes_two_one_hot_columns():
    inference = open_model("regressor_mse_adam").export_bytes()
    model = mt.TrainModel(mt.make_trainable(inference, loss="binary_cross_entropy", batch_size=32))
    x, y = batch(model.inputs, 0, 5)[0], np.array([0, 1, 1, 0, 1])
    assert model.evaluate(x, np.eye(2)[y]) == model.evaluate(x, y)


def test_early_stopping_does_not_guess_which_way_is_better():
    with pytest.raises(mt.InputError, match="mode="):
        mt.EarlyStopping(monitor="val_score")
    rising = [lambda epoch, logs: logs.update(val_acc=epoch), mt.EarlyStopping(monitor="val_acc")]
    assert mt.TrainModel(linear_model(8)).fit(data(0), epochs=3, callbacks=rising)["val_acc"] == [0, 1, 2]


def test_arrays_without_axes_count_as_numbers():
    def callback(epoch, logs):
        logs["score"] = np.array(0.5)
        return np.array(True)

    history = mt.TrainModel(linear_model(8)).fit(
        data(0), epochs=3, schedule=lambda step: np.where(step < 2, 0.1, 0.01), callbacks=[callback]
    )
    assert (history["score"], history["learning_rate"]) == ([0.5], [0.01])


def test_a_rate_of_zero_is_refused_unless_a_callback_may_raise_it():
    model = mt.TrainModel(linear_model(8))
    model.learning_rate = 0
    with pytest.raises(mt.InputError, match="rate is 0"):
        model.fit(data(0))
    with pytest.warns(UserWarning, match="rate is 0") as caught:
        model.fit(data(0), callbacks=[lambda epoch, logs: None])
    assert caught[0].filename == __file__


def test_the_hooks_of_keras_are_called_in_its_order():
    calls = []

    def hook(name):
        return lambda self, *arguments: calls.append((name, *arguments[:-1]))

    names = [
        "train_begin",
        "epoch_begin",
        "train_batch_begin",
        "train_batch_end",
        "test_begin",
        "test_end",
        "epoch_end",
        "train_end",
    ]
    callback = type("All", (), {f"on_{name}": hook(name) for name in names})()
    mt.TrainModel(linear_model(8)).fit(data(0, 8), validation_data=data(1), callbacks=[callback])
    assert calls == [(name, 0) if "epoch" in name or "batch" in name else (name,) for name in names]
    callback.on_test_batch_end = lambda step, logs: None
    with pytest.raises(mt.InputError, match="cannot call 'on_test_batch_end'"):
        mt.TrainModel(linear_model(8)).fit(data(0), callbacks=[callback])
