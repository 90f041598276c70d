import shutil
import signal

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from linear_net import OPTIMIZERS, Reference, data, linear_model
from safetensors.numpy import load_file
from support import TESTS, assert_same_weights, batch, open_model, run_python

import mslite_train as mt

X, Y = data(0, 36)
FIXTURE = TESTS / "training" / "version_1.ckpt"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.ckpt"


def linear(optimizer="adam"):
    return mt.TrainModel(linear_model(8, **OPTIMIZERS[optimizer]))


class StopAt:
    def __init__(self, step):
        self.step, self.seen = step, 0

    def on_batch_end(self, step, logs):
        self.seen += 1
        return step == self.step

    def state_dict(self):
        return {"seen": np.int64(self.seen)}

    def load_state_dict(self, state):
        self.seen = state["seen"]


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    """Four epochs of the mobile net with batch norm, dropout and Adam."""
    folder = tmp_path_factory.mktemp("whole")
    shutil.copy(TESTS / "models" / "mobile_dropout_adam.ms", folder / "net.ms")
    assert run_mobile(folder, folder / "whole.ckpt", 4).returncode == 0
    return folder


def run_mobile(folder, path, epochs, number=0, **options):
    return run_python(f"""
        import os, signal, support, mslite_train as mt
        signal.signal(signal.SIGINT, signal.default_int_handler)
        class Act:
            def on_batch_end(self, step, logs):
                if step == {4 if number == signal.SIGKILL else 3}:
                    os.kill(os.getpid(), {int(number)})
        model = mt.TrainModel({str(folder / "net.ms")!r})
        x, y = support.batch(model.inputs, 0, 70)
        history = model.fit(x, y, epochs={epochs}, seed=3, validation_data=(x[:5], y[:5]), callbacks=[Act()],
                            schedule=mt.schedules.cosine(0.01, steps=12), checkpoint={str(path)!r}, **{options})
        history.to_csv({str(path) + ".csv"!r})
    """)


@pytest.mark.parametrize(
    ("epochs", "number", "options"),
    [(2, 0, {}), (4, signal.SIGKILL, {"checkpoint_every": 1}), (4, signal.SIGTERM, {}), (4, signal.SIGINT, {})],
)
def test_a_new_process_goes_on_bit_for_bit(uninterrupted, path, epochs, number, options):
    first = run_mobile(uninterrupted, path, epochs, number, **options)
    assert first.returncode == -number, first.stderr
    assert f'\\"steps\\": {4 if number else 6},'.encode() in path.read_bytes()
    assert run_mobile(uninterrupted, path, 4).returncode == 0
    assert_same_weights(load_file(path), load_file(uninterrupted / "whole.ckpt"))
    assert path.with_suffix(".ckpt.csv").read_text() == (uninterrupted / "whole.ckpt.csv").read_text()


@given(st.sampled_from(list(OPTIMIZERS)), st.integers(0, 13), st.integers(1, 3), st.booleans())
def test_a_stop_at_any_step_changes_nothing(tmp_path_factory, optimizer, step, accumulate, loader):
    path = tmp_path_factory.mktemp("run") / "run.ckpt"
    source = [(X[:11], Y[:11]), (X[11:], Y[11:])] if loader else (X, Y)
    whole, first, second, counter = linear(optimizer), linear(optimizer), linear(optimizer), StopAt(None)
    whole.learning_rate = first.learning_rate = second.learning_rate = 0.02
    options = {"epochs": 3, "accumulate": accumulate}
    wanted = whole.fit(source, seed=5, **options)
    first.fit(source, seed=5, checkpoint=path, callbacks=[StopAt(step)], **options)
    assert second.fit(source, checkpoint=path, callbacks=[counter], **options) == wanted
    assert_same_weights(second.get_weights(), whole.get_weights())
    assert counter.seen == 15


def test_a_signal_does_not_wait_for_a_loader(path):
    result = run_python(f"""
        import os, time, linear_net, mslite_train as mt
        def sensor():
            yield linear_net.data(0, 8)
            os.kill(os.getpid(), 15)
            time.sleep(600)
        mt.TrainModel(linear_net.linear_model(8)).fit(sensor, checkpoint={str(path)!r})
    """)
    reference = Reference("SGD")
    reference.step(*data(0, 8))
    assert result.returncode == -signal.SIGTERM
    np.testing.assert_allclose(load_file(path)["state/weight"], reference.weight, atol=1e-6)


def test_early_stopping_across_a_resume_restores_the_best(path):
    def run(epochs):
        model = linear("sgd")
        stopping = mt.EarlyStopping(patience=3)
        opposite = (X, 2 * X @ Reference("SGD").weight.T - Y)  # Training can only make this worse.
        history = model.fit(X, Y, epochs=epochs, validation_data=opposite, callbacks=[stopping], checkpoint=path)
        assert model.evaluate(opposite)["loss"] == history["val_loss"][0] == min(history["val_loss"])
        return len(history["loss"])

    assert [run(2), run(10), run(20)] == [2, 4, 4]


@pytest.mark.parametrize("form", [lambda x: (x, Y), lambda x: [(x, Y)], lambda x: lambda: iter([(x, Y)])])
def test_new_data_never_finds_a_finished_run(path, form):
    first, changed = linear(), X.copy()
    changed[17, 2] += 1
    history = first.fit(form(X), epochs=2, checkpoint=path)
    assert linear().fit(form(X), epochs=2, checkpoint=path) == history
    with pytest.raises(mt.CheckpointError, match=r'other data.*resume="weights"'):
        linear().fit(form(changed), epochs=2, checkpoint=path)
    second, wanted = linear(), linear()
    wanted.set_weights(first.get_weights())
    assert second.fit(form(changed), seed=0, checkpoint=path, resume="weights") == wanted.fit(form(changed), seed=0)


@pytest.mark.parametrize("rows", [16, 36])
def test_a_loader_with_no_batch_left_does_not_train_nothing_in_silence(path, rows):
    def new():
        return [(X[:rows] + 1, Y[:rows])]

    def resumed(source, **options):
        linear().fit(lambda: [(X, Y)], epochs=2, checkpoint=path, resume=False, callbacks=[StopAt(9)])
        return linear().fit(source, epochs=2, checkpoint=path, **options)

    finished = resumed(lambda: [(X, Y)])
    assert len(finished["loss"]) == 2
    with pytest.raises(mt.CheckpointError, match="other data"):
        resumed(new)
    assert resumed(new, resume="weights")["loss"][0] != finished["loss"][0]


@pytest.mark.parametrize(
    ("spoil", "optimizer", "message"),
    [
        (lambda content: content, "sgd", "only one of the two has 'moment2'"),
        (lambda content: b"", "adam", "empty"),
        (lambda content: content[:-9], "adam", "damaged"),
        (lambda content: content[:-1] + bytes([content[-1] ^ 1]), "adam", "checksum"),
        (lambda content: content.replace(b'"version":"1"', b'"version":"4"'), "adam", "newer"),
        (lambda content: b"\x80\x04N.", "adam", "pickle"),
    ],
)
def test_a_wrong_checkpoint_is_refused_by_name_and_untouched(path, spoil, optimizer, message):
    path.write_bytes(content := spoil(FIXTURE.read_bytes()))
    model = linear(optimizer)
    with pytest.raises(mt.CheckpointError, match=f"run.ckpt.*{message}"):
        model.fit(X, Y, checkpoint=path)
    assert path.read_bytes() == content
    np.testing.assert_array_equal(model.get_weights()["weight"], Reference("SGD").weight)


def test_the_first_format_still_resumes(path):
    """The fixture is this same call, stopped after 7 steps. Never write it again."""
    shutil.copy(FIXTURE, path)
    x, y = (np.arange(200, dtype=np.float32) % 7 / 7).reshape(40, 5), np.ones((40, 3), np.float32)
    model, reference, counter = linear(), Reference("Adam"), StopAt(None)
    model.fit(x, y, epochs=3, shuffle=False, checkpoint=path, callbacks=[counter])
    for start in list(range(0, 40, 8)) * 3:
        reference.step(x[start : start + 8], y[start : start + 8])
    assert counter.seen == 15
    np.testing.assert_allclose(model.get_weights()["weight"], reference.weight, atol=1e-5)


def test_divergence_names_the_step_and_keeps_the_last_good_checkpoint(path):
    linear("sgd").fit(X, Y, checkpoint=path)
    good = path.read_bytes()
    with pytest.raises(mt.DivergenceError, match=r"at step 7.*learning rate.*still holds step 5"):
        linear("sgd").fit(X, Y, epochs=3, schedule=1e30, checkpoint=path)
    assert path.read_bytes() == good
    assert len(linear("sgd").fit(X, Y, epochs=3, checkpoint=path)["loss"]) == 3


@pytest.mark.parametrize("obstacle", ["resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))", "lock()"])
def test_a_failed_write_keeps_the_previous_file(path, obstacle):
    result = run_python(f"""
        import os, pathlib, resource, linear_net, mslite_train as mt
        def lock():
            os.chmod(".", 0o555)
            if not os.getuid():
                os.setuid(65534)
        os.chdir({str(path.parent)!r})
        model, pair = mt.TrainModel(linear_net.linear_model(8)), linear_net.data(0)
        model.fit(pair, checkpoint="run.ckpt")
        before = pathlib.Path("run.ckpt").read_bytes()
        {obstacle}
        try:
            model.fit(pair, epochs=2, checkpoint="run.ckpt")
        except OSError as error:
            print(error.filename, os.listdir(), pathlib.Path("run.ckpt").read_bytes() == before)
    """)
    path.parent.chmod(0o700)
    assert result.stdout == "run.ckpt ['run.ckpt'] True\n", result.stderr


def test_a_missing_folder_fails_before_training(tmp_path):
    model = open_model("mlp_sgd")
    before = model.get_weights()
    with pytest.raises(FileNotFoundError, match=r"absent/run\.ckpt"):
        model.fit(*batch(model.inputs, 0), checkpoint=tmp_path / "absent" / "run.ckpt")
    assert_same_weights(model.get_weights(), before)
