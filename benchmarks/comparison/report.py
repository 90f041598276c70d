"""The results as Markdown."""

from comparison import agreement, machine
from comparison.catalog import FIT_EPOCHS, FIT_ROWS
from comparison.engines import BFLOAT16, OURS
from comparison.measure import CHECKED_STEPS
from comparison.results import best, fastest_peer, matching
from comparison.targets import AGAINST_PEERS, USUALLY, ratio, targets

MIB = 2**20
FIT_TITLES = {"fit": "", "fit_cached": ", features cached by hand"}


def section(title, text, header, rows):
    if not rows:
        return ""
    lines = ["| " + " | ".join(row) + " |" for row in (header, ["---"] * len(header), *rows)]
    return "\n\n".join(filter(None, [f"### {title}", text, "\n".join(lines)]))


def digits(value):
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")


def marks(run, runs):
    return (" (no momentum)" if run.lacks_momentum else "") + (" (differs)" if agreement.differs(run, runs) else "")


def by_engine(results, title, text, figure, scale, threads=1):
    def cell(engine, net):
        run = best(results.steps, engine, net, threads, figure=figure)
        return digits(getattr(run, figure) * scale) + marks(run, results.steps) if run else "cannot run"

    engines = [engine for engine in results.engines if threads in engine.threads]
    rows = [[net.title, *(cell(engine, net) for engine in engines)] for net in results.nets]
    return section(title, text, ["Net", *(engine.title for engine in engines)], rows)


def figures(results):
    yield by_engine(results, "Step time, one thread", "Median milliseconds.", "seconds", 1e3)
    yield by_engine(results, "Step time, two threads", "Median milliseconds.", "seconds", 1e3, threads=2)
    yield by_engine(results, "Peak memory", "Resident MiB of the whole process, one thread.", "peak_bytes", 1 / MIB)
    yield by_engine(results, "Process start to the end of the first step", "Seconds, one thread.", "start_seconds", 1)


def fine_tuning(results):
    def row(run):
        cells = ["cannot run", ""] if run.failure else [digits(run.seconds), f"{run.losses[0]:.4f}"]
        return [run.engine.title + FIT_TITLES[run.method] + marks(run, results.fits), *cells]

    text = f"{FIT_EPOCHS} epochs of {FIT_ROWS} rows on one thread, with a frozen ResNet-18."
    header = ["Engine", "Seconds", "Loss of the last epoch"]
    return section("Fine-tuning a head", text, header, [row(run) for run in results.fits])


def busy(results):
    rows = []
    for net in results.nets:
        one, two = (best(results.busy, OURS, net, threads) for threads in (1, 2))
        if one and two:
            times = [digits(run.mean_seconds * 1e3) for run in (one, two)]
            rows.append([net.title, *times, f"{ratio(two, one, 'mean_seconds'):.2f}"])
    text = "With a spinning process for each core. Mean milliseconds, since a median would hide the stalls."
    return section("Step time on busy cores", text, ["Net", "One thread", "Two threads", "Two over one"], rows)


def against_peers(results):
    def row(net):
        cells, limit = [net.title], AGAINST_PEERS.get(net.name, USUALLY)
        for threads in 1, 2:
            ours, peer = best(results.steps, OURS, net, threads), fastest_peer(results.steps, net, threads)
            share, to_half = ratio(ours, peer), ratio(ours, best(results.steps, BFLOAT16, net, threads))
            missed = "**" if share and limit and share > limit else ""
            cells += [f"{missed}{share:.2f}{missed}" if share else "", f"{to_half:.2f}" if to_half else ""]
        return [*cells, str(limit or ""), f"{results.shares_of_peak.get(net.name, 0):.0%}"]

    text = (
        "Our step time over the fastest float32 peer's, in bold where that misses its target, and over bfloat16's. "
        f"The last column is our share of the core's peak of {results.peak_rate / 1e9:.0f} GFLOP/s, on one thread."
    )
    header = ["Net", "One thread", "bfloat16", "Two threads", "bfloat16", "Target", "Of the peak"]
    return section("Against the peers", text, header, [row(net) for net in results.nets])


def verdicts(results):
    def row(target):
        bound = f"at {'least' if target.at_least else 'most'} {target.limit}" if target.limit else "none"
        if target.ratio is None:
            return [target.figure, target.net, "", bound, "not measured"]
        verdict = "" if target.limit is None else "met" if target.met else "**missed**"
        return [target.figure, target.net, f"{target.ratio:.2f}", bound, verdict]

    header = ["Figure", "Net", "Ratio", "Target", "Result"]
    return section("Other targets", "", header, [row(target) for target in targets(results)])


def losses(results):
    def cell(engine, net):
        runs = [run for threads in engine.threads for run in matching(results.steps, engine, net, threads)]
        if not (runs := [run for run in runs if not run.failure]):
            return "cannot run"
        run = max(runs, key=lambda run: agreement.difference(run, results.steps) or 0)
        return f"{run.losses[0]:.4f} → {run.losses[-1]:.4f}{marks(run, results.steps)}"

    text = (
        f"At steps 1 and {CHECKED_STEPS}, from each engine's run that is furthest from PyTorch's first. One differs if "
        f"any step is further away than the tolerance. One with no momentum runs plain SGD, which is less "
        f"work, and is compared on the first {agreement.STEPS_BEFORE_MOMENTUM} steps."
    )
    rows = [
        [net.title, str(net.optimizer), f"{net.tolerance:.1%}", *(cell(engine, net) for engine in results.engines)]
        for net in results.nets
    ]
    header = ["Net", "Optimizer", "Tolerance", *(engine.title for engine in results.engines)]
    return section("Losses", text, header, rows)


def failures(results):
    runs = [run for run in (*results.steps, *results.fits, *results.busy) if run.failure]
    rows = dict.fromkeys((run.net.title, run.engine.title, f"`{run.failure.replace('|', '/')}`") for run in runs)
    return section("What could not run", "", ["Net", "Engine", "Reason"], list(rows))


def versions(results):
    text = (
        f"{machine.hardware()}. A size includes the declared dependencies, and no bytecode. ONNX Runtime's training "
        "package also imports PyTorch. The benchmark skips that import, and no figure counts it."
    )
    rows = [[name, found["version"], digits(found["bytes"] / MIB)] for name, found in results.installs.items()]
    return section("Hardware, versions and installed size", text, ["Distribution", "Version", "MiB"], rows)


def markdown(results):
    rest = (part(results) for part in (against_peers, fine_tuning, busy, verdicts, losses, failures, versions))
    return "\n\n".join(filter(None, [*figures(results), *rest]))
