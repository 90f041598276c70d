"""Photos, sounds and a log each become a file for the device in one command, with no other framework to import.

Each export is then given raw values in its own runtime, and has to agree with what the command has reported.
"""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
from compiler.onnx_text import source, weights
from export.runners import Compiled, in_litert
from PIL import Image

WITHOUT_FRAMEWORKS = """
import sys
sys.modules.update(dict.fromkeys(["torch", "keras", "tensorflow", "jax"]))  # Importing one then fails.
from mslite_train.cli import main
sys.exit(main())
"""
BACKBONE = """
    edges = Conv <strides = [2, 2]> (x, kernel, bias)
    active = Relu (edges)
    pooled = GlobalAveragePool (active)
    features = Flatten (pooled)
    y = Gemm <transB = 1> (features, fc_weight, fc_bias)
"""


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def fit(line):
    command = [sys.executable, "-c", WITHOUT_FRAMEWORKS, "fit", *line.split(), "--json", "--threads", "1"]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)["report"]


def compiled_export(report):
    net = Compiled(Path("net.c").read_bytes())
    assert f"#define NET_ARENA_BYTES {report['export']['ram_bytes']}\n" in net.text
    return lambda sample: net(sample[None])[0].ravel()


def test_photos():
    random = np.random.default_rng(0)
    constants = weights(kernel=(16, 3, 3, 3), bias=16, fc_weight=(10, 16), fc_bias=10)
    Path("backbone.onnx").write_bytes(source("float[N, 3, 16, 16] x", BACKBONE, constants))
    colors = {"blue": (60, 80, 170), "green": (60, 170, 80), "red": (170, 60, 80)}

    def photo(name):
        return random.normal(colors[name], 25, (16, 16, 3)).clip(0, 255).astype(np.uint8)

    for name in colors:
        Path("photos", name).mkdir(parents=True)
        for index in range(20):
            Image.fromarray(photo(name)).save(f"photos/{name}/{index}.png")
    flags = "--mean 0.45 --std 0.225 --export net.tflite --quantize full --io uint8 --channels-last"
    report = fit(f"backbone.onnx photos {flags}")
    assert (report["class_names"], report["export"]["accuracy"]) == (list(colors), 1)
    (scores,) = in_litert(Path("net.tflite").read_bytes(), np.stack([photo(name) for name in [*colors] * 5]))
    assert scores.argmax(1).tolist() == [0, 1, 2] * 5


def test_sounds():
    random = np.random.default_rng(0)
    pitches = {"high": 2000, "low": 300}

    def sound(name, rate):
        phases = 2 * np.pi * pitches[name] * random.uniform(0.9, 1.1) * np.arange(rate) / rate
        return random.uniform(0.1, 0.8) * np.sin(phases) + random.normal(0, 0.01, len(phases))

    for name in pitches:
        Path("sounds", name).mkdir(parents=True)
        for index in range(10):
            soundfile.write(f"sounds/{name}/{index}.wav", sound(name, 22050), 22050)
    report = fit("auto sounds --export net.c --quantize full --epochs 25")
    assert (report["class_names"], report["export"]["accuracy"]) == (list(pitches), 1)
    predict = compiled_export(report)
    assert [predict(sound(name, 16000)).argmax() for name in [*pitches] * 5] == [0, 1] * 5


def write_table(name, header, rows):
    Path(name).write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]))


def test_a_log():
    random = np.random.default_rng(0)
    periods = {"idle": 40, "worn": 5}

    def readings(state, count):
        vibration = 0.02 * np.sin(2 * np.pi * np.arange(count) / periods[state] + random.uniform(0, 6))
        return np.stack([vibration + random.normal(0, 0.003, count), random.normal(101_300, 40, count)], 1)

    rows = [(*row, state) for state in [*periods] * 3 for row in readings(state, 400)]
    write_table("pump.csv", "vibration,pressure,state", rows)
    report = fit("auto pump.csv --label state --window 64 --stride 16 --export net.c --epochs 15")
    assert (report["class_names"], report["export"]["accuracy"]) == (list(periods), 1)
    predict = compiled_export(report)
    assert [predict(readings(state, 64)).argmax() for state in [*periods] * 5] == [0, 1] * 5
    assert '#define NET_INPUT_COLUMN_NAMES {"vibration", "pressure"}' in Path("net.h").read_text()


def test_numbers_as_labels():
    x = np.random.default_rng(0).uniform([20, 0], [200, 1], (400, 2))
    prices = 90_000 + x @ [3000, 50_000]
    write_table("homes.csv", "area,view,price", np.column_stack([x, prices])[:300])
    report = fit("auto homes.csv --label price --export net.c --epochs 40")
    predict = compiled_export(report)
    error = np.abs([predict(row).item() for row in x[300:]] - prices[300:]).mean()
    assert error < 0.1 * prices.std()
    assert report["export"]["mae"] == pytest.approx(error, rel=0.5)  # Those are other samples.
