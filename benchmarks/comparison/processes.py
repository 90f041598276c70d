"""Starts, asks and stops the processes of a run."""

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
PATIENCE = 600  # For torch.compile.
# These pin NumPy's BLAS, and PyTorch's on some platforms, to older and slower kernels.
DROPPED_VARIABLES = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")


class WorkerError(Exception):
    pass


@dataclass(frozen=True)
class Setup:
    work: Path
    peer_python: str
    rounds: int

    def python(self, engine):
        return self.peer_python if engine.peer_python else sys.executable


def environment(engine, threads):
    inherited = {name: value for name, value in os.environ.items() if name not in DROPPED_VARIABLES}
    return inherited | {"OMP_NUM_THREADS": str(threads)} | engine.environment


class Worker:
    """It is suspended between requests, so that threads which spin while idle cannot slow the next engine."""

    def __init__(self, setup, engine, net, threads=1, image_format=None):
        options = engine.options | ({"image_format": image_format} if image_format else {})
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
        self.process.send_signal(signal.SIGCONT)
        try:
            self.process.stdin.write(json.dumps(request).encode() + b"\n")
        except BrokenPipeError:
            raise WorkerError(self._last_words()) from None
        if not select.select([self.process.stdout], [], [], PATIENCE)[0]:
            self.process.kill()
            raise WorkerError(f"no answer in {PATIENCE} s")
        reply = self._read_line()
        self.process.send_signal(signal.SIGSTOP)
        return json.loads(reply)

    def _read_line(self):
        line = b""
        while not line.endswith(b"\n"):
            if not (chunk := self.process.stdout.read(1 << 16)):
                raise WorkerError(self._last_words())
            line += chunk
        return line

    def _last_words(self):
        status = self.process.wait()
        if status < 0:
            return f"killed by {signal.Signals(-status).name}"
        return self.log.read_text(errors="replace").strip().rpartition("\n")[2] or f"exit status {status}"


@contextmanager
def busy_cores():
    spin = f"import os\nwhile os.getppid() == {os.getpid()}:\n    sum(range(100_000))"
    with ExitStack() as stack:
        for _ in os.sched_getaffinity(0):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", spin]))
            stack.callback(process.kill)
        yield
