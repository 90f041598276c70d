"""The example, with a real SuperLink and SuperNodes on loopback."""

import contextlib
import importlib
import os
import re
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
from support import TESTS

import mslite_train as mt

ROOT = TESTS.parent
EXAMPLE = ROOT / "examples" / "federated"


def processes_in(folder):
    """The command lines of those that work in the folder."""
    found = []
    for path in Path("/proc").glob("[0-9]*/cwd"):
        with contextlib.suppress(OSError):
            if path.readlink().is_relative_to(folder):
                found.append(path.with_name("cmdline").read_text())
    return found


def test_the_federation_beats_every_client_alone(tmp_path):
    command = ["timeout", "900", sys.executable, EXAMPLE / "run.py"]
    done = subprocess.run(
        command, cwd=tmp_path, env=os.environ | {"TMPDIR": str(tmp_path)}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    print(done.stdout)
    alone, rounds, exported = (
        [float(score) for score in re.findall(rf"^{start}.*: accuracy ([\d.]+)", done.stdout, re.MULTILINE)]
        for start in ("Client", "Round", "Exported")
    )
    assert (len(alone), len(rounds)) == (3, 6)
    assert exported == rounds[-1:]
    assert rounds[-1] > max(alone)
    assert [path.name for path in tmp_path.iterdir()] == ["digits.ms"]
    assert not processes_in(tmp_path)


def make_certificates(folder):
    """With the manual's own commands."""
    manual = (ROOT / "docs" / "reference" / "federated.md").read_text()
    (commands,) = re.findall(r"```sh\n(openssl .*?)```", manual, re.DOTALL)
    subprocess.run(["sh", "-ec", commands], cwd=folder, check=True)


def test_a_run_over_tls_outlives_a_supernode_that_is_killed_in_mid_round(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)
    importlib.import_module("task").prepare(tmp_path)
    make_certificates(tmp_path)
    # A pipe in place of its samples holds that client inside the round, and lets us know that it is there.
    pipe = tmp_path / "client-2.npz"
    pipe.unlink()
    os.mkfifo(pipe)

    def cut_the_power():
        with pipe.open("wb"):
            fleet.kill("supernode-2")

    with importlib.import_module("fleet").Fleet(tmp_path, certificates=tmp_path) as fleet:
        fleet.start(3)
        threading.Thread(target=cut_the_power, daemon=True).start()
        log = "\n".join(fleet.run(EXAMPLE, {"folder": str(tmp_path), "rounds": 2}))
        assert "supernode-2" not in fleet.processes, log
    assert re.findall(r"configure_train: Sampled (\d) nodes", log) == ["3", "2"], log
    assert re.findall(r"aggregate_train: Received (\d) results", log) == ["2", "2"], log
    with np.load(tmp_path / "test.npz") as test:
        assert np.mean(mt.Model(tmp_path / "net.ms").predict(test["x"]).argmax(axis=1) == test["y"]) > 0.5
