"""Compiles the bridge and assembles the bundled runtime. Also a command: `python -m build_support.bridge FOLDER`."""

from __future__ import annotations

import argparse
import hashlib
import itertools
import os
import platform
import shlex
import shutil
import subprocess
from collections import deque
from contextlib import ExitStack
from pathlib import Path

from build_support import attributes, upstream

ROOT = Path(__file__).resolve().parent.parent
SOURCES = ROOT / "src" / "bridge"
DECLARATIONS = ROOT / "src" / "mslite_train" / "capi"
LOOPS = SOURCES / "tuned"
WIDE = LOOPS / "kernels" / "wide"
PROBE = sorted((SOURCES / "probe").glob("*.cc"))  # They run on any CPU, and without the wheel.
CONVERTER = ROOT / "src" / "converter" / "main.cc"
# The wheel was built with the old std::string.
FLAGS = ["-std=c++17", "-D_GLIBCXX_USE_CXX11_ABI=0", "-O2", "-fPIC", "-fvisibility=hidden", "-Wall", "-Wextra"]
# The loops of the tuned plan are written for the vectoriser. The x86-64 wheel needs AVX2 and FMA anyway.
LOOP_FLAGS = ["-O3", "-ffp-contract=fast", "-fno-math-errno", "-fno-trapping-math", "-Wno-psabi"]
MACHINE_FLAGS = {"x86_64": ["-mavx2", "-mfma"], "aarch64": []}
# The loops in WIDE are also built with these, for the CPUs that have them.
WIDER_FLAGS = {"x86_64": [["-mavx512f", "-mavx512dq", "-mavx512bw", "-mprefer-vector-width=512"]], "aarch64": []}


def _compiler() -> list[str]:
    command = shlex.split(os.environ.get("CXX") or "c++")
    if not shutil.which(command[0]):
        raise SystemExit(
            f"The C++ compiler '{command[0]}' was not found. Install g++, or name another in CXX, "
            "or set MSLITE_BUNDLE=0 to build the binding alone."
        )
    return [*command, *FLAGS, *shlex.split(os.environ.get("CXXFLAGS", ""))]


def _run(*commands: list[str]) -> None:
    """Run a few at a time, without threads: under qemu-user, a fork beside another thread can hang."""
    jobs = min(len(os.sched_getaffinity(0)), 4)
    waiting = deque(commands)
    running: deque[tuple[list[str], subprocess.Popen[bytes]]] = deque()
    with ExitStack() as started:
        while waiting or running:
            while waiting and len(running) < jobs:
                command = waiting.popleft()
                running.append((command, started.enter_context(subprocess.Popen(command))))
            command, process = running.popleft()
            if process.wait():
                raise SystemExit(f"This failed: {shlex.join(command)}")


def _is_current(target: Path) -> bool:
    rule = target.with_suffix(".d")
    if not (target.exists() and rule.exists()):
        return False
    inputs = map(Path, shlex.split(rule.read_text().replace("\\\n", " "))[1:])
    return all(path.exists() and path.stat().st_mtime < target.stat().st_mtime for path in inputs)


def _compile(compiler: list[str], sources: list[Path], scratch: Path, machine: str) -> dict[Path, Path]:
    """Return the object file of each source, compiling those that are out of date."""
    includes = ["-I", str(SOURCES), "-I", str(DECLARATIONS), "-I", str(scratch / "generated"), "-isystem", str(scratch)]
    objects, commands = {}, []
    for source in sources:
        flags = [] if source in (*PROBE, CONVERTER) else MACHINE_FLAGS[machine]
        command = [*compiler, *flags, *(LOOP_FLAGS if LOOPS in source.parents else ()), *includes, "-c", str(source)]
        objects[source] = scratch / f"{source.stem}-{hashlib.sha256(repr(command).encode()).hexdigest()[:8]}.o"
        if not _is_current(objects[source]):
            commands.append([*command, "-MMD", "-o", str(objects[source])])
    _run(*commands)
    return objects


def bundle(folder: Path, scratch: Path, machine: str) -> None:
    """Fill `folder` with the wheel's libraries, their licences and the bridge."""
    compiler = _compiler()
    scratch = scratch.resolve() / machine
    (scratch / "generated").mkdir(parents=True, exist_ok=True)
    upstream.unpack(upstream.fetch(upstream.WHEELS[machine], scratch), folder, scratch)
    shutil.copytree(ROOT / "build_support" / "licenses", folder / "licenses", dirs_exist_ok=True)
    attributes.write_header(scratch / "generated" / "attributes.h")
    objects = _compile(compiler, [*sorted(SOURCES.rglob("*.cc")), CONVERTER], scratch, machine)
    wide = sorted(WIDE.glob("*.cc"))
    wider = [_compile([*compiler, *flags], wide, scratch, machine).values() for flags in WIDER_FLAGS[machine]]

    def link(name: str, *inputs: str | Path) -> None:
        shared = ["-shared", "-Wl,-z,defs", f"-Wl,--version-script={SOURCES / 'exports.map'}"]
        options = ["-pthread", *(shared if name.endswith(".so") else ())]
        _run([*compiler, *options, *map(str, inputs), "-o", str(folder / f"{name}.new")])
        (folder / f"{name}.new").replace(folder / name)

    link("libmslite_probe.so", *map(objects.pop, PROBE))
    # The wheel's libraries have no search path of their own. The old kind of tag lends them ours.
    wheel = [f"-L{folder}", "-Wl,--disable-new-dtags,-rpath,$ORIGIN", f"-Wl,-rpath-link,{folder}"]
    wheel += [f"-l:{name}" for name in upstream.LIBRARIES[::-1]]
    link("mslite_convert", objects.pop(CONVERTER), *wheel)
    link("libmslite_bridge.so", *objects.values(), *itertools.chain(*wider), *wheel, "-ldl")


def main() -> None:
    """Build outside a package build, for instance with a cross compiler in CXX."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--machine", choices=sorted(upstream.WHEELS), default=platform.machine())
    options = parser.parse_args()
    bundle(options.folder, ROOT / "build" / "bridge", options.machine)


if __name__ == "__main__":
    main()
