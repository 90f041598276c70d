"""Starts and stops the benchmark's child processes, and sends them requests. worker.py is the other side."""

import json
import os
import select
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[1]
TIMEOUT_SECONDS = 600  # The first step of torch.compile can take minutes.
# These pin NumPy's BLAS, and PyTorch's on some platforms, to older and slower kernels.
DROPPED_VARIABLES = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")


class WorkerError(Exception):
    """A worker has ended, or has not answered in time."""


@dataclass(frozen=True)
class Setup:
    work: Path  # The folder for prepared files and logs.
    peer_python: str  # The interpreter of the second environment, which has ONNX Runtime and MNN.
    rounds: int

    def python(self, engine):
        return self.peer_python if engine.peer_python else sys.executable


def environment(engine, threads):
    inherited = {name: value for name, value in os.environ.items() if name not in DROPPED_VARIABLES}
    return inherited | {"OMP_NUM_THREADS": str(threads)} | engine.environment


class Worker:
    """A process that trains one net with one engine.

    It is suspended between requests, so that threads which spin while idle cannot slow the next engine.
    """

    def __init__(self, setup, engine, net, threads=1, image_format=None):
        options = dict(engine.options)
        if image_format:
            options["image_format"] = image_format
        settings = {"module": engine.module, "net": net.name, "work": str(setup.work), "threads": threads}
        self.log = setup.work / "logs" / f"{net.name}-{engine.name}-{threads}-{image_format or 'default'}.log"
        self.log.parent.mkdir(exist_ok=True)
        command = [setup.python(engine), "-m", "comparison.worker", json.dumps(settings | {"options": options})]
        with self.log.open("w") as log:
            streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log, "bufsize": 0}
            self.started = time.perf_counter()
            self.process = subprocess.Popen(command, cwd=ROOT, env=environment(engine, threads), **streams)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self.process:
            self.process.kill()

    def ask(self, *request):
        """Call a method of worker.Commands, given as its name and its arguments, and return its result."""
        self.process.send_signal(signal.SIGCONT)
        try:
            self.process.stdin.write(json.dumps(request).encode() + b"\n")
        except BrokenPipeError:
            raise WorkerError(self._exit_reason()) from None
        readable, _, _ = select.select([self.process.stdout], [], [], TIMEOUT_SECONDS)
        if not readable:
            self.process.kill()
            raise WorkerError(f"no answer in {TIMEOUT_SECONDS} s")
        reply = self._read_line()
        self.process.send_signal(signal.SIGSTOP)
        return json.loads(reply)

    def _read_line(self):
        line = b""
        while not line.endswith(b"\n"):
            chunk = self.process.stdout.read(1 << 16)
            if not chunk:
                raise WorkerError(self._exit_reason())
            line += chunk
        return line

    def _exit_reason(self):
        status = self.process.wait()
        if status < 0:
            return f"killed by {signal.Signals(-status).name}"
        last_line = self.log.read_text(errors="replace").strip().rpartition("\n")[2]
        return last_line or f"exit status {status}"


@contextmanager
def busy_cores():
    """Keep every core busy with a spinning process, which also ends if this one does."""
    spin = f"import os\nwhile os.getppid() == {os.getpid()}:\n    sum(range(100_000))"
    with ExitStack() as stack:
        for _ in os.sched_getaffinity(0):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", spin]))
            stack.callback(process.kill)
        yield
