"""Keeps prepared files in the work folder until the code that wrote them changes."""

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


def is_current(stamp, wanted):
    return stamp.exists() and stamp.read_text() == wanted


def prepare_nets(nets, work):
    package = Path(find_spec("mslite_train").origin).parent
    writers = sorted(package.rglob("*.py"))
    wanted = digest([*NET_SOURCES, *writers, *sorted(STOCK.glob("*.ms"))])
    stamps = {net.name: work / f"{net.name}.stamp" for net in nets}
    if stale := [name for name, stamp in stamps.items() if not is_current(stamp, wanted)]:
        subprocess.run([sys.executable, "-m", "comparison.prepare", work, *stale], cwd=ROOT, check=True)
    for name in stale:
        stamps[name].write_text(wanted)


def prepare_engine(setup, engine, net):
    """In a process of its own, since neither its time nor its memory is part of training."""
    folder = setup.work / f"{net.name}.{engine.name}"
    sources = sorted((HERE / "engines").glob(f"{engine.module}*.py"))
    wanted = digest([setup.work / f"{net.name}.onnx", HERE / "catalog.py", *sources])
    if is_current(folder / "stamp", wanted):
        return
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    with Worker(setup, engine, net) as worker:
        worker.ask("prepare", str(folder))
    (folder / "stamp").write_text(wanted)
