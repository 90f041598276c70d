"""Windows over a log, against those that a plain loop cuts from the same rows."""

import csv
import datetime
import io
from pathlib import Path

import numpy as np
import pytest
from compiler.onnx_text import source, weights
from support import assert_same_weights

import mslite_train as mt
from mslite_train.cli import main
from mslite_train.data.tables import text_files
from mslite_train.data.tables.windows import split_windows

# Each recording's label, first tick and number of rows. The clock skips one tick, goes on, jumps, and goes back.
RECORDINGS = [("idle", 0, 41), ("idle", 42, 23), ("worn", 65, 50), ("idle", 9000, 5), ("idle", 100, 30)]
TICKS = np.concatenate([start + np.arange(count) for _, start, count in RECORDINGS])
LABELS = np.array([label for label, _, count in RECORDINGS for _ in range(count)])
X = np.random.default_rng(0).normal(size=(len(TICKS), 2)).round(3)
ENDS = np.cumsum([count for *_, count in RECORDINGS])
STARTS = np.array([start for first, end in zip([0, *ENDS], ENDS, strict=False) for start in range(first, end - 7, 3)])
WINDOWS = np.stack([X[start : start + 8] for start in STARTS])
Y = (LABELS[STARTS] == "worn").astype(int)


def moment(tick):
    return datetime.datetime(2026, 3, 1, 9, 59, 55) + datetime.timedelta(milliseconds=100 * tick)


def with_offset(tick):
    """Summer time begins within the first recording."""
    zone = datetime.timezone(datetime.timedelta(hours=1 + (tick > 20)))
    return moment(tick).replace(tzinfo=datetime.timezone.utc).astimezone(zone).isoformat()


CLOCKS = {
    "when": lambda tick: moment(tick).isoformat(),
    "zoned": with_offset,
    "utc": lambda tick: f"{moment(tick).isoformat()}Z",
    "Datum": lambda tick: f"{moment(tick):%d.%m.%Y %H:%M:%S.%f}",
    "clock": lambda tick: f"{moment(tick):%H:%M:%S.%f}".lstrip("0"),
    "t [s]": lambda tick: tick / 10,
    "millis": lambda tick: 100 * tick + tick % 3,
    "stamp": lambda tick: 1_800_000_000_000 + 100 * tick,
}


@pytest.fixture(autouse=True)
def _small_blocks_in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(text_files, "_BLOCK_CHARACTERS", 700)


def write_log(name="when", clock=CLOCKS["when"], labels=LABELS, path="log.csv"):
    columns = {name: map(clock, TICKS.tolist()), "ax": X[:, 0], "ay": X[:, 1], "state": labels}
    if labels is None:
        del columns["state"]
    rows = [columns, *zip(*columns.values(), strict=True)]
    Path(path).write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
    return path


def new_model(shape="8, 2", outputs=2, **options):
    net = source(f"float[N, {shape}] x", "f = Flatten (x) y = MatMul (f, w)", weights(w=(16, outputs)))
    return mt.TrainModel(mt.make_trainable(net, batch_size=4, **options), threads=1)


def assert_trains_as(dataset, x, y, **options):
    model, wanted = new_model(**options), new_model(**options)
    model.fit(dataset, seed=0, verbose=0)
    wanted.fit(x, y, seed=0, verbose=0)
    assert_same_weights(model.get_weights(), wanted.get_weights())
    return model


@pytest.mark.parametrize("name", CLOCKS)
def test_no_window_crosses_a_change_of_label_or_a_gap(name):
    dataset = mt.data.table(write_log(name, CLOCKS[name]), window=8, stride=3)
    assert (dataset.class_names, dataset.sample_shape) == (["idle", "worn"], (8, 2))
    np.testing.assert_array_equal(dataset.rows, np.c_[STARTS + 2, STARTS + 9])


def test_the_time_column_and_the_longest_step_can_be_named():
    write_log("n", lambda tick: tick)
    assert len(mt.data.table("log.csv", window=8, stride=3, time="n")) == len(STARTS)
    assert mt.data.table("log.csv", window=60, time="n", max_gap=2, ignore="state").rows.tolist() == [[2, 61]]


def test_a_clock_may_be_coarser_than_the_rows():
    Path("log.csv").write_text("time,a\n" + "".join(f"{second},1\n" * 4 for second in (0, 1, 2, 50, 51)))
    assert mt.data.table("log.csv", window=6).rows.tolist() == [[2, 7], [8, 13], [14, 19]]


@pytest.mark.parametrize(
    ("shape", "x"),
    [
        ("8, 2", WINDOWS),
        ("2, 8", WINDOWS.transpose(0, 2, 1)),
        ("16", WINDOWS.reshape(-1, 16)),
        ("8, 2, 1", WINDOWS[..., None]),
    ],
)
def test_windows_train_in_the_layout_of_the_input(shape, x):
    assert_trains_as(mt.data.table(write_log(), window=8, stride=3), x, Y, shape=shape)


def test_a_quantity_is_that_of_the_last_row():
    values = np.arange(len(X)) / 100 + 0.001
    dataset = mt.data.table(write_log(labels=values), label="state", window=8, stride=8)
    starts = np.array([start for first, end in [(0, 41), (41, 114), (119, 149)] for start in range(first, end - 7, 8)])
    x = np.stack([X[start : start + 8] for start in starts])
    model = assert_trains_as(dataset, x, values[starts + 7, None], outputs=1, loss="mse")
    np.testing.assert_allclose(model.predict(mt.data.table("log.csv")), model.predict(x), atol=1e-6)


def test_without_labels_a_net_of_the_samples_size_learns_to_rebuild_them():
    dataset = mt.data.table(write_log(), window=8, stride=3)
    model = assert_trains_as(dataset, WINDOWS, WINDOWS.reshape(-1, 16), outputs=16, loss="mse")
    assert model.evaluate(mt.data.table("log.csv")) == pytest.approx(model.evaluate(WINDOWS, WINDOWS.reshape(-1, 16)))


def test_the_model_keeps_its_windows_and_predict_names_their_rows(capfd):
    model = new_model()
    model.save("net.ms")
    write_log("n", lambda tick: tick)
    fit = "fit net.ms log.csv --window 8 --stride 3 --time n --seed 0 --export out.onnx -o out.ms"
    assert not main(fit.split())
    trained = mt.TrainModel("out.ms")
    assert trained.evaluate(mt.data.table("log.csv")) == pytest.approx(trained.evaluate(WINDOWS, Y))
    capfd.readouterr()
    assert not main(["predict", "out.onnx", "log.csv"])
    answers = [list(row.values())[:5] for row in csv.DictReader(io.StringIO(capfd.readouterr().out))]
    classes = np.array(["idle", "worn"])[trained.predict(WINDOWS).argmax(1)]
    assert answers == np.c_[STARTS + 2, STARTS + 9, TICKS[STARTS + 7], LABELS[STARTS], classes].tolist()
    unlabelled = mt.data.table(write_log("n", lambda tick: tick, labels=None), stride=40)
    assert len(trained.predict(unlabelled)) == 4
    assert unlabelled.rows[:, 0].tolist() == [2, 43, 83, 121]


@pytest.mark.parametrize("seed", range(20))
def test_a_split_has_no_row_on_both_sides_and_each_class_on_both(seed):
    random = np.random.default_rng(seed)
    size, stride = random.integers(1, 12, 2)
    lengths = random.integers(2 * size + stride, 90, 7)
    run_classes = random.permutation(7) % 3
    runs = [
        np.arange(end - length, end - size + 1, stride) for length, end in zip(lengths, lengths.cumsum(), strict=True)
    ]
    starts, classes = np.concatenate(runs), np.repeat(run_classes, [len(run) for run in runs])
    sides = split_windows(starts, size, classes, str, random.choice([0.01, 0.2, 0.99]))
    training_rows, held_out_rows = (set((starts[side, None] + np.arange(size)).flat) for side in sides)
    assert not training_rows & held_out_rows
    assert [set(classes[side]) for side in sides] == [{0, 1, 2}] * 2


def test_fit_validates_on_the_last_windows_of_each_class():
    model, wanted = new_model(), new_model()
    history = model.fit(mt.data.table(write_log(), window=8, stride=3), validation_split=0.2, seed=0, verbose=0)
    held_out = np.sort(np.r_[np.flatnonzero(Y == 0)[-5:], np.flatnonzero(Y == 1)[-3:]])
    training = [n for n, start in enumerate(STARTS) if np.abs(STARTS[held_out] - start).min() >= 8]
    wanted.fit(WINDOWS[training], Y[training], seed=0, verbose=0)
    assert_same_weights(model.get_weights(), wanted.get_weights())
    assert history["val_loss"][0] == pytest.approx(wanted.evaluate(WINDOWS[held_out], Y[held_out])["loss"])


def test_validation_data_is_cut_as_the_training_data_is():
    model = new_model()
    later = mt.data.table(write_log(path="later.csv"), stride=3)
    history = model.fit(mt.data.table(write_log(), window=8), validation_data=later, verbose=0)
    assert history["val_loss"][0] == pytest.approx(model.evaluate(WINDOWS, Y)["loss"])


def test_a_class_that_is_too_short_is_named():
    labels = np.where(np.arange(len(X)) < 12, "worn", "idle")
    with pytest.warns(UserWarning, match="No window of 'worn' can be held out"):
        new_model().fit(mt.data.table(write_log(labels=labels), window=8, stride=1), validation_split=0.2, verbose=0)
    labels[5:] = "idle"
    with pytest.raises(mt.InputError, match=r"row 2, .* has the class 'worn', which is in no window"):
        new_model().fit(mt.data.table(write_log(labels=labels), window=8))


@pytest.mark.parametrize(
    ("clock", "options", "cause"),
    [
        (lambda tick: f"{moment(tick):%m/%d/%Y %H:%M}", {"window": 8}, "the day first in some countries"),
        (lambda tick: "" if tick == 110 else moment(tick), {"window": 8}, r"row 111, column 1 \('when'\), is empty"),
        (lambda tick: 1_800_000_000 - tick, {"window": 8}, "must go forwards in time"),
        (moment, {"window": 4}, "not that of a window of 4 rows"),
        (moment, {}, "If a sample is 8 rows of a log, pass that as window="),
        (moment, {"stride": 2}, "Pass window= too"),
        (lambda tick: moment(tick + tick // 5 * 9), {"window": 8}, "at most 5 between changes of label and gaps"),
    ],
)
def test_a_log_that_gives_no_right_windows_is_refused(clock, options, cause):
    with pytest.raises(mt.InputError, match=cause):
        new_model().fit(mt.data.table(write_log(clock=clock), **options))
