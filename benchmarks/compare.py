"""Train the same nets with mslite-train, PyTorch, ONNX Runtime, MNN and ExecuTorch in turns, and print Markdown.

Run it with a Python that has this package and benchmarks/requirements.txt. ONNX Runtime's training build needs an
older NumPy, so it and MNN go in a second environment, from benchmarks/requirements-peers.txt.

Progress goes to the standard error. The exit status is 1 if mslite-train fails or its losses differ from PyTorch's.
"""

import argparse
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from comparison import agreement, cache, machine, measure, report
from comparison.catalog import NETS
from comparison.engines import ENGINES, OURS
from comparison.processes import Setup
from comparison.results import Results

WORK = Path(__file__).parents[1] / "build" / "benchmark"


def interpreter(name):
    if not (path := shutil.which(name)):
        raise argparse.ArgumentTypeError(f"{name} is not a program")
    # Resolving the link would leave the virtual environment.
    return str(Path(path).absolute())


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected 1 or more, got {text}")
    return int(text)


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--peer-python", type=interpreter, default=sys.executable, help="the Python with ONNX Runtime and MNN")
    add("--work", type=Path, default=WORK, help="the folder for prepared files and logs (default: build/benchmark)")
    add("--nets", nargs="+", choices=NETS, default=list(NETS), help="default: all")
    add("--engines", nargs="+", choices=ENGINES, default=list(ENGINES), help="default: all")
    add("--rounds", type=positive, default=7, help="the turns that each engine takes on a net (default: %(default)s)")
    add("--busy", action="store_true", help="also time mslite-train while other processes keep every core busy")
    return parser.parse_args()


def run(setup, nets, engines, busy):
    results = Results(nets, engines, installs=machine.installs(setup, engines))
    for net in nets:
        results.steps += measure.steps(setup, net, engines)
        if net.head_only:
            results.fits += measure.fits(setup, net, results.steps)
        if busy and OURS in engines:
            results.busy += measure.busy_steps(setup, net)
    return results


def main():
    options = parse()
    # Suspended workers cannot notice that this process has gone, so it must live to stop them.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    setup = Setup(options.work.resolve(), options.peer_python, options.rounds)
    nets = [net for name, net in NETS.items() if name in options.nets]
    engines = [engine for name, engine in ENGINES.items() if name in options.engines]
    setup.work.mkdir(parents=True, exist_ok=True)
    try:
        cache.prepare_nets(nets, setup.work)
    except subprocess.CalledProcessError:
        return "The nets could not be prepared. That needs the packages of benchmarks/requirements.txt."
    results = run(setup, nets, engines, options.busy)
    print(report.markdown(results))
    return "\n".join(agreement.errors(results)) or 0


if __name__ == "__main__":
    sys.exit(main())
