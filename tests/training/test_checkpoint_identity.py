"""A checkpoint resumes its own run, and never stands in for another."""

import contextlib
import os
import signal

import numpy as np
import pytest
from onnx import numpy_helper, parser
from support import assert_same_weights, run_python

import mslite_train as mt

RANDOM = np.random.default_rng(0)
X, LABELS = RANDOM.normal(size=(24, 3)).astype(np.float32), np.arange(24) % 3
WEIGHTS = {name: RANDOM.normal(size=(3, 3)).astype(np.float32) for name in ("body.weight", "fc.weight")}


def model_of(activation="Relu", weights=WEIGHTS, **options):
    net = parser.parse_model(f"""<ir_version: 8, opset_import: ["" : 17]>
        net (float[N, 3] x) => (float[N, 3] y) {{
            a = Gemm <transB = 1> (x, "body.weight")
            b = {activation} (a)
            y = Gemm <transB = 1> (b, "fc.weight")
        }}""")
    net.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
    options = {"batch_size": 4, "optimizer": mt.SGD(0.05)} | options
    return mt.TrainModel(mt.make_trainable(net.SerializeToString(), **options))


def quantile(share):
    return lambda labels, outputs: np.maximum(share * (labels - outputs), (share - 1) * (labels - outputs)).mean(1)


class StopAt:
    def __init__(self, step):
        self.step = step

    def on_batch_end(self, step, logs):
        return step == self.step


class FailAt(StopAt):
    def on_batch_end(self, step, logs):
        if step == self.step:
            raise InterruptedError


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.ckpt"


def assert_refused(model, path, message, *data, **options):
    content, before = path.read_bytes(), model.get_weights()
    with pytest.raises(mt.CheckpointError, match=message):
        model.fit(*data, checkpoint=path, **options)
    assert path.read_bytes() == content
    assert_same_weights(model.get_weights(), before)


@pytest.mark.parametrize("epochs", [1, 2])
@pytest.mark.parametrize(
    ("first", "second", "y"),
    [
        ("mse", "l1", X),
        (mt.losses.Huber(delta=1), mt.losses.Huber(delta=2), X),
        (quantile(0.5), quantile(0.9), X),
        ("cross_entropy", mt.losses.CrossEntropy(label_smoothing=0.1), LABELS),
        (mt.losses.CrossEntropy(weight=[1, 1, 2]), mt.losses.CrossEntropy(weight=[1, 2, 1]), LABELS),
    ],
)
def test_another_loss_is_refused(path, first, second, y, epochs):
    history = model_of(loss=first).fit(X, y, checkpoint=path)
    assert_refused(model_of(loss=second, batch_size=3), path, "another loss", X, y, epochs=epochs)
    assert model_of(loss=first, batch_size=3).fit(X, y, checkpoint=path) == history
    assert model_of(loss=second).fit(X, y, checkpoint=path, resume="weights") != history


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"class_weight": {0: 2}}, "class_weight"),
        ({"validation_data": (X[:4], LABELS[:4])}, "validation data"),
        ({"validation_data": None}, "validation data"),
        ({"validation_data": None, "validation_split": 0.25}, "other data"),
        ({"sample_weight": np.arange(24)}, "other data"),
    ],
)
def test_other_options_of_the_objective_are_refused(path, options, message):
    held_out = {"validation_data": (X[4:8], LABELS[4:8])}
    model_of().fit(X, LABELS, checkpoint=path, **held_out)
    assert_refused(model_of(), path, message, X, LABELS, epochs=2, **held_out | options)


@pytest.mark.parametrize("resume", [True, "weights"])
@pytest.mark.parametrize("options", [{}, {"trainable": "fc.*"}, {"lora": mt.LoRA(2, targets="fc")}])
def test_another_model_of_the_same_shapes_is_never_overwritten(path, options, resume):
    model_of(**options).fit(X, LABELS, checkpoint=path)
    other_body = WEIGHTS | {"body.weight": -WEIGHTS["body.weight"]}
    assert_refused(model_of(weights=other_body, **options), path, "another (model|base)", X, LABELS, resume=resume)
    assert_refused(model_of("Tanh", **options), path, "other layers", X, LABELS, resume=resume)


def test_other_frozen_weights_start_a_new_run_only_if_asked(path):
    head = model_of(trainable="fc.*")
    head.fit(X, LABELS, checkpoint=path)
    assert_refused(model_of(), path, "other frozen weights", X, LABELS, epochs=2)
    whole, wanted = model_of(), model_of(weights=head.get_weights())
    assert whole.fit(X, LABELS, seed=0, checkpoint=path, resume="weights") == wanted.fit(X, LABELS, seed=0)


def test_a_model_that_was_saved_on_the_way_belongs_to_the_run(path, tmp_path):
    first, whole, options = model_of(), model_of(), {"seed": 0, "checkpoint": path}
    first.fit(X, LABELS, **options)
    first.save(tmp_path / "net.ms")
    for epochs in (2, 3):
        history = mt.TrainModel(tmp_path / "net.ms").fit(X, LABELS, epochs=epochs, **options)
    assert history == whole.fit(X, LABELS, epochs=3, seed=0) == first.fit(X, LABELS, epochs=3, **options)
    first.step(X[:4], LABELS[:4])
    assert_refused(first, path, "other weights.*load_weights", X, LABELS, epochs=4)
    first.load_weights(path)
    assert first.fit(X, LABELS, epochs=4, **options)["loss"][:3] == history["loss"]


def test_a_rate_that_the_script_changed_applies_and_a_callbacks_lasts(path):
    def rates(rate, epochs):
        def halve(epoch, logs):
            model.learning_rate /= 2

        model = model_of(optimizer=mt.SGD(rate))
        return model.fit(X, LABELS, epochs=epochs, callbacks=[halve], checkpoint=path)["learning_rate"]

    rates(0.08, 1)
    assert rates(0.08, 2) == pytest.approx([0.08, 0.04])
    assert_refused(model_of(), path, "finished.*0.08.*0.05", X, LABELS, epochs=2)
    rates(0.006, 3)
    assert rates(0.006, 4) == pytest.approx([0.08, 0.04, 0.006, 0.003])


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (mt.Adam(), mt.Adam(weight_decay=0.1), "weight_decay"),
        (mt.Adam(), mt.Adam(betas=(0.8, 0.999)), "betas"),
        (mt.SGD(momentum=0.9), mt.SGD(momentum=0.5), "momentum"),
        ({"fc.*": mt.SGD(), "*": mt.SGD(0.1)}, {"fc.*": mt.SGD(), "*": mt.SGD(0.2)}, "ratio of learning rates"),
    ],
)
def test_a_finished_run_does_not_pass_for_one_with_other_settings(path, first, second, message):
    history = model_of(optimizer=first).fit(X, LABELS, checkpoint=path)
    assert_refused(model_of(optimizer=second), path, f"finished, with another {message}", X, LABELS)
    assert_refused(model_of(optimizer=first, clip_norm=1), path, "another clip_norm", X, LABELS)
    longer = model_of(optimizer=second).fit(X, LABELS, epochs=2, checkpoint=path)
    assert longer["loss"][:1] == history["loss"]
    assert model_of(optimizer=first).fit(X, LABELS, checkpoint=path) == longer
    assert model_of(optimizer=second).fit(X, LABELS, epochs=2, checkpoint=path) == longer


@pytest.mark.parametrize("accumulate", [1, 4])
def test_a_finished_run_does_not_pass_for_one_with_another_schedule(path, accumulate):
    options = {"accumulate": accumulate, "schedule": mt.schedules.cosine(0.1, steps=6)}
    history = model_of().fit(X, LABELS, checkpoint=path, **options)
    for other in (mt.schedules.cosine(0.2, steps=6), 0.1):
        assert_refused(model_of(), path, "another schedule", X, LABELS, **options | {"schedule": other})
    assert model_of().fit(X, LABELS, checkpoint=path, **options) == history


@pytest.mark.parametrize("resume", [True, "weights"])
def test_class_names_that_the_script_sets_outrank_the_checkpoints(path, resume):
    first, unnamed, renamed, last = (model_of() for _ in range(4))
    first.set_class_names(["a", "b", "c"])
    renamed.set_class_names(["x", "y", "z"])
    for model in (first, unnamed):
        model.fit(X, LABELS, checkpoint=path, resume=resume)
    renamed.fit(X, LABELS, epochs=1 if resume == "weights" else 2, checkpoint=path, resume=resume)
    last.load_weights(path)
    assert unnamed.class_names == ["a", "b", "c"]
    assert renamed.class_names == last.class_names == ["x", "y", "z"]


@pytest.mark.parametrize("factor", [1, 0.5])
@pytest.mark.parametrize("killed_at", [8, 14, 20, 26, None])
def test_a_script_whose_stages_have_their_own_rates_runs_again(path, killed_at, factor):
    def script(*callbacks, **options):
        def decay(epoch, logs):
            model.learning_rate *= factor

        model = model_of()
        for epochs, rate in ((1, 0.08), (3, 0.02), (5, 0.08)):
            model.learning_rate = rate
            history = model.fit(X, LABELS, epochs=epochs, seed=0, callbacks=[decay, *callbacks], **options)
        return history

    with contextlib.suppress(InterruptedError):
        script(FailAt(killed_at), checkpoint=path)
    history = script(checkpoint=path)
    assert history["learning_rate"] == pytest.approx([0.08, 0.02, 0.02 * factor, 0.08, 0.08 * factor])
    assert history == script(checkpoint=path.with_name("unbroken.ckpt"))
    assert_refused(model_of(optimizer=mt.SGD(0.3)), path, "finished", X, LABELS, epochs=2)


def loader(x=X, y=LABELS, noise=0.0):
    def batches():
        for rows in np.split(RANDOM.permutation(len(x)) if noise else np.arange(len(x)), len(x) // 4):
            yield x[rows] + noise * RANDOM.normal(size=(4, 3)), y[rows]

    return batches


@pytest.mark.parametrize("step", [2, 5, 8])
def test_an_unfinished_run_refuses_a_loader_with_other_samples(path, step):
    options = {"epochs": 2, "validation_data": loader()}
    model_of().fit(loader(), checkpoint=path, callbacks=[StopAt(step)], **options)
    assert_refused(model_of(), path, "other data", loader(X + 1), **options)
    if step > 5:
        assert_refused(model_of(), path, "validation", loader(), epochs=2, validation_data=loader(X + 1))
    assert model_of().fit(loader(), checkpoint=path, **options) == model_of().fit(loader(), **options)


def test_a_loader_that_augments_is_known_by_its_labels_and_never_passes_for_finished(path):
    model_of().fit(loader(noise=0.1), checkpoint=path)
    assert_refused(model_of(), path, "cannot be confirmed", loader(noise=0.1))
    assert_refused(model_of(), path, "other data", loader(y=LABELS % 2, noise=0.1), epochs=2)
    assert_refused(model_of(), path, "other data", loader(X[:20], LABELS[:20], noise=0.1), epochs=2)
    assert len(model_of().fit(loader(noise=0.1), epochs=2, checkpoint=path)["loss"]) == 2


def test_a_generator_must_begin_as_it_did(path):
    model_of().fit(loader()(), checkpoint=path, callbacks=[StopAt(3)])
    content = path.read_bytes()
    for other in (loader(X + 1), loader(X[:8], LABELS[:8])):
        with pytest.raises(mt.CheckpointError, match="other data"):
            model_of().fit(other(), checkpoint=path)
    assert path.read_bytes() == content
    assert model_of().fit(loader()(), checkpoint=path) == model_of().fit(loader()())


def test_a_new_run_from_the_weights_takes_all_of_another_generator(path):
    stopped = model_of()
    stopped.fit(loader()(), checkpoint=path, callbacks=[StopAt(3)])
    history = model_of().fit(loader(X + 1)(), checkpoint=path, resume="weights")
    assert history == stopped.fit(loader(X + 1)())


def test_two_runs_cannot_hold_one_checkpoint(path, tmp_path):
    (link := tmp_path / "link.ckpt").symlink_to(path)

    def start_others(epoch, logs):
        for name in (path, link):
            with pytest.raises(mt.CheckpointError, match="Another run"):
                model_of().fit(X, LABELS, checkpoint=name, resume=False)
        model_of().fit(X, LABELS, checkpoint=tmp_path / "other.ckpt")

    assert len(model_of().fit(X, LABELS, epochs=2, checkpoint=path, callbacks=[start_others])["loss"]) == 2
    assert sorted(os.listdir(tmp_path)) == ["link.ckpt", "other.ckpt", "run.ckpt"]


def test_a_worker_of_a_killed_run_does_not_keep_the_checkpoint(path):
    result = run_python(f"""
        import os, time, linear_net, mslite_train as mt
        def fit(*callbacks):
            model = mt.TrainModel(linear_net.linear_model(8), threads=1)
            return model.fit(linear_net.data(0), checkpoint={str(path)!r}, callbacks=callbacks)
        def fork_and_die(epoch, logs):
            parent = os.getpid()
            if os.fork():
                os.kill(parent, 9)
            while os.getppid() == parent:
                time.sleep(0.01)
            print(len(fit()["loss"]), flush=True)
            os._exit(0)
        fit(fork_and_die)
    """)
    assert (result.returncode, result.stdout) == (-signal.SIGKILL, "1\n"), result.stderr


@pytest.mark.parametrize("options", [{"trainable": "fc.*"}, {"lora": mt.LoRA(2, targets="fc")}])
def test_trained_weights_refuse_another_base(options, tmp_path):
    model, same, file = model_of(**options), model_of(**options), tmp_path / "part.safetensors"
    model.fit(X, LABELS)
    model.save_weights(file, trainable=True)
    same.load_weights(file)
    assert_same_weights(same.get_weights(), model.get_weights())
    other = model_of(weights=WEIGHTS | {"body.weight": WEIGHTS["body.weight"].T}, **options)
    before = other.get_weights()
    with pytest.raises(mt.InputError, match=r"another base.*body\.weight"):
        other.load_weights(file)
    assert_same_weights(other.get_weights(), before)


def test_an_epoch_whose_steps_were_all_saved_reports_its_schedules_rate(path):
    options = {"epochs": 2, "seed": 0, "schedule": lambda step: 0.01 / (step + 1)}
    model_of().fit(X, LABELS, checkpoint=path, callbacks=[StopAt(5)], **options)
    assert model_of().fit(X, LABELS, checkpoint=path, **options)["learning_rate"] == [0.01 / 6, 0.01 / 12]
