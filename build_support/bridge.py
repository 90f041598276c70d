"""Compiles the C++ of src/bridge and src/converter, and bundles it with the libraries of MindSpore Lite's wheel.

setup.py calls `bundle`. It also runs as a command: `python -m build_support.bridge FOLDER`.
"""

from __future__ import annotations

import argparse
import hashlib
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
TUNED = SOURCES / "tuned"
WIDE = TUNED / "kernels" / "wide"
PROBE = sorted((SOURCES / "probe").glob("*.cc"))  # These must run on any CPU, and without the wheel.
CONVERTER = ROOT / "src" / "converter" / "main.cc"
# The wheel was built with the old std::string.
FLAGS = ["-std=c++17", "-D_GLIBCXX_USE_CXX11_ABI=0", "-O2", "-fPIC", "-fvisibility=hidden", "-Wall", "-Wextra"]
# The loops of the tuned plan are written for the vectoriser. The x86-64 wheel needs AVX2 and FMA anyway.
TUNED_FLAGS = ["-O3", "-ffp-contract=fast", "-fno-math-errno", "-fno-trapping-math", "-Wno-psabi"]
MACHINE_FLAGS = {"x86_64": ["-mavx2", "-mfma"], "aarch64": []}
# The sources in WIDE are built once more with each of these lists, for the CPUs that have those instructions.
EXTRA_ISA_FLAGS = {"x86_64": [["-mavx512f", "-mavx512dq", "-mavx512bw", "-mprefer-vector-width=512"]], "aarch64": []}
MAX_JOBS = 4


def _compiler() -> list[str]:
    """Return the compiler's command with the flags that all sources and the linker get."""
    command = shlex.split(os.environ.get("CXX") or "c++")
    if not shutil.which(command[0]):
        raise SystemExit(
            f"The C++ compiler '{command[0]}' was not found. Install g++, or name another in CXX, "
            "or set MSLITE_BUNDLE=0 to build the binding alone."
        )
    return [*command, *FLAGS, *shlex.split(os.environ.get("CXXFLAGS", ""))]


def _run(*commands: list[str]) -> None:
    """Run the commands a few at a time. It uses no threads, since under qemu-user a fork beside one can hang."""
    jobs = min(len(os.sched_getaffinity(0)), MAX_JOBS)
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
    """Whether the object file is newer than all inputs that the compiler listed in the Make rule beside it."""
    rule = target.with_suffix(".d")
    if not (target.exists() and rule.exists()):
        return False
    inputs = map(Path, shlex.split(rule.read_text().replace("\\\n", " "))[1:])
    return all(path.exists() and path.stat().st_mtime < target.stat().st_mtime for path in inputs)


def _flags_for(source: Path, machine: str) -> list[str]:
    if source in PROBE or source == CONVERTER:
        return []
    flags = list(MACHINE_FLAGS[machine])
    if TUNED in source.parents:
        flags += TUNED_FLAGS
    if WIDE in source.parents:
        flags.append("-DBRIDGE_WIDE")  # See tuned/simd/vector.h.
    return flags


def _compile(compiler: list[str], sources: list[Path], scratch: Path, machine: str) -> dict[Path, Path]:
    """Return the object file of each source, compiling those that are out of date."""
    includes = ["-I", str(SOURCES), "-I", str(DECLARATIONS), "-I", str(scratch / "generated"), "-isystem", str(scratch)]
    objects, commands = {}, []
    for source in sources:
        command = [*compiler, *_flags_for(source, machine), *includes, "-c", str(source)]
        # The digest keeps apart the builds of one source with different flags, and sources of the same name.
        digest = hashlib.sha256(repr(command).encode()).hexdigest()[:8]
        objects[source] = scratch / f"{source.stem}-{digest}.o"
        if not _is_current(objects[source]):
            commands.append([*command, "-MMD", "-o", str(objects[source])])
    _run(*commands)
    return objects


def _link(compiler: list[str], target: Path, *inputs: str | Path) -> None:
    """Link a shared library or a program. It replaces `target` by a rename, since a process may have that mapped."""
    options = ["-pthread"]
    if target.suffix == ".so":
        options += ["-shared", "-Wl,-z,defs", f"-Wl,--version-script={SOURCES / 'exports.map'}"]
    unfinished = target.with_name(f"{target.name}.new")
    _run([*compiler, *options, *map(str, inputs), "-o", str(unfinished)])
    unfinished.replace(target)


def bundle(folder: Path, scratch: Path, machine: str) -> None:
    """Fill `folder` with the wheel's libraries, their licences and the bridge."""
    compiler = _compiler()
    scratch = scratch.resolve() / machine
    (scratch / "generated").mkdir(parents=True, exist_ok=True)
    upstream.unpack(upstream.fetch(upstream.WHEELS[machine], scratch), folder, scratch)
    shutil.copytree(ROOT / "build_support" / "licenses", folder / "licenses", dirs_exist_ok=True)
    attributes.write_header(scratch / "generated" / "attributes.h")
    objects = _compile(compiler, [*sorted(SOURCES.rglob("*.cc")), CONVERTER], scratch, machine)
    probe_objects = [objects.pop(source) for source in PROBE]
    converter_object = objects.pop(CONVERTER)
    bridge_objects = list(objects.values())
    for flags in EXTRA_ISA_FLAGS[machine]:
        bridge_objects += _compile([*compiler, *flags], sorted(WIDE.glob("*.cc")), scratch, machine).values()

    # The wheel's libraries have no search path of their own. An RPATH, unlike the newer RUNPATH, serves them too.
    wheel = [f"-L{folder}", "-Wl,--disable-new-dtags,-rpath,$ORIGIN", f"-Wl,-rpath-link,{folder}"]
    wheel += [f"-l:{name}" for name in reversed(upstream.LIBRARIES)]
    _link(compiler, folder / "libmslite_probe.so", *probe_objects, "-ldl")
    _link(compiler, folder / "mslite_convert", converter_object, *wheel)
    _link(compiler, folder / "libmslite_bridge.so", *bridge_objects, *wheel, "-ldl")


def main() -> None:
    """Build outside a package build, for instance with a cross compiler in CXX."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--machine", choices=sorted(upstream.WHEELS), default=platform.machine())
    options = parser.parse_args()
    bundle(options.folder, ROOT / "build" / "bridge", options.machine)


if __name__ == "__main__":
    main()
