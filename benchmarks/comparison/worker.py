"""One engine on one net, in a process that imports no other engine. It answers a JSON line for each that it reads."""

import importlib
import itertools
import json
import os
import sys
import time
from functools import cached_property
from pathlib import Path

from comparison.catalog import FIT_EPOCHS, FIT_ROWS, NETS, rows

BATCHES = 2


def peak_bytes():
    # getrusage would report the parent's peak if that is higher.
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) * 1024


class Commands:
    def __init__(self, module, net, work, threads, options):
        self.engine = importlib.import_module(f"comparison.engines.{module}")
        self.net, self.work, self.threads, self.options = NETS[net], Path(work), threads, options

    @cached_property
    def trainer(self):
        return self.engine.Trainer(self.net, self.work, self.threads, **self.options)

    @cached_property
    def batches(self):
        x, y = rows(self.net, BATCHES * (size := self.net.batch))
        parts = [slice(start, start + size) for start in range(0, len(x), size)]
        return itertools.cycle([self.trainer.arrange(x[part], y[part]) for part in parts])

    def prepare(self, folder):
        self.engine.prepare(self.net, self.work, Path(folder))

    def losses(self, count):
        return [self.trainer.step(*next(self.batches)) for _ in range(count)]

    def steps(self, seconds):
        step, times, end = self.trainer.step, [], time.perf_counter() + seconds
        while not times or time.perf_counter() < end:
            batch = next(self.batches)
            start = time.perf_counter()
            step(*batch)
            times.append(time.perf_counter() - start)
        return times

    def fit(self, method):
        trainer = self.trainer
        data = trainer.arrange(*rows(self.net, FIT_ROWS))
        start = time.perf_counter()
        loss = getattr(trainer, method)(*data, FIT_EPOCHS)
        return time.perf_counter() - start, loss

    peak_bytes = staticmethod(peak_bytes)


def serve(settings):
    # Some engines print to the standard output.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    commands = Commands(**settings)
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        print(json.dumps(getattr(commands, name)(*arguments)), file=replies, flush=True)


if __name__ == "__main__":
    serve(json.loads(sys.argv[1]))
