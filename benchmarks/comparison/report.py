"""Prints the results as Markdown: the table that docs/performance.md shows, and then the details."""

from comparison import agreement, machine
from comparison.catalog import FIT_EPOCHS, FIT_ROWS
from comparison.engines import OURS, PYTORCH
from comparison.measure import CHECKED_STEPS
from comparison.results import best, fastest_peer, matching, ratio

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


def figure_cell(results, engine, net, figure, scale, threads=1):
    run = best(results.steps, engine, net, threads, figure=figure)
    return digits(getattr(run, figure) * scale) + marks(run, results.steps) if run else "cannot run"


def summary(results):
    def ratio_to_fastest_peer(net, threads):
        share = ratio(best(results.steps, OURS, net, threads), fastest_peer(results.steps, net, threads))
        return f"{share:.2f}" if share else ""

    def ours_and_pytorch(net, figure, scale):
        engines = [engine for engine in (OURS, PYTORCH) if engine in results.engines]
        return " / ".join(figure_cell(results, engine, net, figure, scale) for engine in engines)

    rows = [
        [
            net.title,
            *(figure_cell(results, engine, net, "seconds", 1e3) for engine in results.engines),
            ratio_to_fastest_peer(net, threads=1),
            ratio_to_fastest_peer(net, threads=2),
            ours_and_pytorch(net, "peak_bytes", 1 / MIB),
            ours_and_pytorch(net, "start_seconds", 1),
        ]
        for net in results.nets
    ]
    titles = [engine.title for engine in results.engines]
    header = ["Net", *titles, "Ratio", "Ratio, two threads", "Peak MiB", "Start, s"]
    text = (
        "Median milliseconds of a step on one thread. A ratio is our time over the fastest float32 peer's. "
        "The last two columns give ours and PyTorch's."
    )
    return section("Training", text, header, rows)


def by_engine(results, title, text, figure, scale, threads=1):
    engines = [engine for engine in results.engines if threads in engine.threads]
    rows = [
        [net.title, *(figure_cell(results, engine, net, figure, scale, threads) for engine in engines)]
        for net in results.nets
    ]
    return section(title, text, ["Net", *(engine.title for engine in engines)], rows)


def details(results):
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
    others = [part(results) for part in (fine_tuning, busy, losses, failures, versions)]
    return "\n\n".join(filter(None, [summary(results), *details(results), *others]))
