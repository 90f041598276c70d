"""Keeps prepared files in the work folder until the code that wrote them changes.

Beside them lies a stamp file, which holds a digest of that code and of its inputs.
"""

import hashlib
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from comparison.catalog import STOCK
from comparison.processes import ROOT, Worker

HERE = Path(__file__).parent
NET_SOURCES = HERE / "catalog.py", HERE / "prepare.py", *sorted(HERE.glob("torch_*.py"))


def digest(paths):
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def is_current(stamp, expected_digest):
    return stamp.exists() and stamp.read_text() == expected_digest


def prepare_nets(nets, work):
    """Write the files of those nets whose stamps are out of date."""
    package = Path(find_spec("mslite_train").origin).parent
    package_sources = sorted(package.rglob("*.py"))
    expected_digest = digest([*NET_SOURCES, *package_sources, *sorted(STOCK.glob("*.ms"))])
    stamps = {net.name: work / f"{net.name}.stamp" for net in nets}
    stale = [name for name, stamp in stamps.items() if not is_current(stamp, expected_digest)]
    if stale:
        subprocess.run([sys.executable, "-m", "comparison.prepare", work, *stale], cwd=ROOT, check=True)
    for name in stale:
        stamps[name].write_text(expected_digest)


def prepare_engine(setup, engine, net):
    """Write the engine's own files for a net, unless they are current.

    This has a process of its own, since neither its time nor its memory is part of training.
    """
    folder = setup.work / f"{net.name}.{engine.name}"
    sources = sorted((HERE / "engines").glob(f"{engine.module}*.py"))
    expected_digest = digest([setup.work / f"{net.name}.onnx", HERE / "catalog.py", *sources])
    if is_current(folder / "stamp", expected_digest):
        return
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    with Worker(setup, engine, net) as worker:
        worker.ask("prepare", str(folder))
    (folder / "stamp").write_text(expected_digest)
