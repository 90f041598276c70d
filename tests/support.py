"""What tests in several folders need."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np

import mslite_train as mt

TESTS = Path(__file__).parent
RECORDS = json.loads((TESTS / "models" / "official.json").read_text())
# The runtimes differ in a few promises. Tests of those check each runtime's own, and skip neither.
OFFICIAL = bool(os.environ.get("MSLITE_HOME"))
# Whether the package uses only model_c.h, as it has to on the official library and can be told to on the bridge.
PLAIN = OFFICIAL or os.environ.get("MSLITE_EXTENSIONS") == "0"


def model_path(name):
    return TESTS / "models" / f"{name}.ms"


def open_model(name, **options):
    return mt.TrainModel(model_path(name), **options)


def batch(inputs, seed, rows=None):
    """Random arrays for `model.inputs`. These are the batches that models/official.json was recorded on."""
    random, arrays = np.random.RandomState(seed), []
    for index, info in enumerate(inputs):
        shape = info.shape if rows is None else (rows, *info.shape[1:])
        if info.dtype.kind == "i":
            array = random.randint(10, size=shape)
        elif index == 1 and shape[1:] == (10,):
            array = 0.9 * np.eye(10)[random.randint(10, size=shape[0])] + 0.01
        else:
            array = random.rand(*shape)
        arrays.append(array.astype(info.dtype))
    return arrays


def assert_same_weights(got, wanted, tolerance=0.0):
    assert got.keys() == wanted.keys()
    for name in wanted:
        np.testing.assert_allclose(got[name], wanted[name], rtol=0, atol=tolerance, err_msg=name)


def run_python(code, *, timeout=120, **environment):
    """Run code in a new interpreter, which can import this module. None unsets a variable."""
    variables = {**os.environ, "PYTHONPATH": str(TESTS), **environment}
    variables = {name: str(value) for name, value in variables.items() if value is not None}
    command = [sys.executable, "-c", textwrap.dedent(code)]
    return subprocess.run(command, env=variables, capture_output=True, text=True, timeout=timeout, check=False)


def assert_matches_record(got, recorded, tolerance=3e-4):
    """`recorded` is a list of losses, or the first and last row of an output, from models/official.json."""
    if isinstance(recorded, dict):
        assert list(got.shape) == recorded["shape"]
        got, recorded, tolerance = got[[0, -1]].ravel(), recorded["first_and_last_row"], 3e-3
    np.testing.assert_allclose(got, recorded, rtol=0, atol=tolerance * np.abs(recorded).max())
