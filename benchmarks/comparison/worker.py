"""The process that trains one net with one engine, and imports no other engine. processes.Worker starts it.

Each line of its input is a JSON list: the name of a method of `Commands`, and arguments. It answers with a JSON line.
"""

import importlib
import itertools
import json
import os
import sys
import time
from functools import cached_property
from pathlib import Path

from comparison.catalog import FIT_EPOCHS, FIT_ROWS, NETS, make_samples

BATCHES = 2  # The steps cycle through this many different batches.


def peak_bytes():
    """Return this process's peak resident memory."""
    # getrusage would report the parent's peak if that is higher.
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) * 1024


class Commands:
    def __init__(self, module, net, work, threads, options):
        self.engine = importlib.import_module(f"comparison.engines.{module}")
        self.net = NETS[net]
        self.work = Path(work)
        self.threads = threads
        self.options = options

    @cached_property
    def trainer(self):
        return self.engine.Trainer(self.net, self.work, self.threads, **self.options)

    @cached_property
    def batches(self):
        size = self.net.batch
        x, y = make_samples(self.net, BATCHES * size)
        parts = [slice(start, start + size) for start in range(0, len(x), size)]
        return itertools.cycle([self.trainer.arrange(x[part], y[part]) for part in parts])

    def prepare(self, folder):
        self.engine.prepare(self.net, self.work, Path(folder))

    def losses(self, count):
        return [self.trainer.step(*next(self.batches)) for _ in range(count)]

    def steps(self, seconds):
        """Train for `seconds`, and for at least one step. Return each step's time."""
        step = self.trainer.step
        times = []
        end = time.perf_counter() + seconds
        while not times or time.perf_counter() < end:
            batch = next(self.batches)
            start = time.perf_counter()
            step(*batch)
            times.append(time.perf_counter() - start)
        return times

    def fit(self, method):
        """Return the time and the final loss of a whole fit with that method of the trainer."""
        trainer = self.trainer
        data = trainer.arrange(*make_samples(self.net, FIT_ROWS))
        start = time.perf_counter()
        loss = getattr(trainer, method)(*data, FIT_EPOCHS)
        return time.perf_counter() - start, loss

    peak_bytes = staticmethod(peak_bytes)


def serve(settings):
    # Some engines print to the standard output. So the replies get a copy of it, and all else goes to the log.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    commands = Commands(**settings)
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        result = getattr(commands, name)(*arguments)
        print(json.dumps(result), file=replies, flush=True)


if __name__ == "__main__":
    serve(json.loads(sys.argv[1]))
