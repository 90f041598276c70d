"""Finds and loads the library that has the functions of `model_c.h`, once for the process.

That is the bundled bridge, or the official release of MindSpore Lite that MSLITE_HOME names. This is the one place
that tells them apart: the rest of the package sees the `Extensions` that are chosen here.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import re
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from mslite_train.capi import log
from mslite_train.capi._ffi import ffi
from mslite_train.capi.extensions import BridgeExtensions, Extensions, PlainExtensions
from mslite_train.errors import LoadError, OutOfMemoryError
from mslite_train.system.memory import is_out_of_memory

libc = ffi.dlopen(None)

BUNDLED = Path(__file__).parent / "bundled"
_GLOG, _LITE, _TRAIN = "libmindspore_glog.so.0", "libmindspore-lite.so", "libmindspore-lite-train.so"
# On x86-64 the bundled libraries map 112 MiB, and allocate a few more as they load.
_BUNDLED_ADDRESS_SPACE = 120 * 2**20
_OFFICIAL_ADVICE = (
    "Point MSLITE_HOME at an unpacked MindSpore Lite release for Linux, 2.3 or later, with training, "
    "or unset it to use the bundled runtime."
)


@dataclass(frozen=True)
class RuntimeInfo:
    """Which MindSpore Lite this process uses.

    `kind` is "bundled" or "official", and `library` is the file that has the C functions.
    """

    kind: Literal["bundled", "official"]
    version: str
    library: Path


@dataclass(frozen=True)
class Runtime:
    """The loaded library. The attributes of `lib` are its C functions."""

    info: RuntimeInfo
    lib: Any
    extensions: Extensions
    dependencies: list[Any]  # cffi unloads a library that nothing refers to.


_loaded: Runtime | None = None
_loading = threading.Lock()
os.register_at_fork(before=_loading.acquire, after_in_parent=_loading.release, after_in_child=_loading.release)


def runtime() -> Runtime:
    """Return the library, loading it if need be. MSLITE_HOME decides which, until a call has succeeded."""
    global _loaded
    if _loaded is None:
        with _loading, _keep_floating_point_mode():
            if _loaded is None:
                # NumPy allocates its thread-local data as it first prints a number, and a failure ends the process.
                np.format_float_scientific(1.0)
                home = os.environ.get("MSLITE_HOME")
                _loaded = _load_official(Path(os.path.expanduser(home)).absolute()) if home else _load_bundled()
    return _loaded


def runtime_info() -> RuntimeInfo:
    """Load the runtime, if that has not happened yet, and say which it is."""
    return runtime().info


@contextlib.contextmanager
def _keep_floating_point_mode() -> Iterator[None]:
    """Loading the official library would make the thread flush tiny numbers to zero, in Python and NumPy too."""
    libm = ffi.dlopen("libm.so.6")
    environment = ffi.new("uint64_t[16]")  # This is larger than any platform's fenv_t.
    libm.fegetenv(environment)
    try:
        yield
    finally:
        libm.fesetenv(environment)


def _open_library(path: Path, advice: str) -> Any:
    try:
        # NODELETE: the libraries' threads may outlive every Python reference.
        return ffi.dlopen(str(path), os.RTLD_NOW | os.RTLD_LOCAL | os.RTLD_NODELETE)
    except OSError as error:
        # The loader has the same words for a file system that forbids running programs.
        if is_out_of_memory(error) and not os.statvfs(path).f_flag & os.ST_NOEXEC:
            raise OutOfMemoryError(f"There is not enough memory to load {path}.") from None
        raise LoadError(f"{path} could not be loaded: {str(error).partition(': ')[2]}. {advice}") from None


def _check_room_to_load(bridge: Path) -> None:
    """If the libraries just fit, their static initializers run out of heap, and that ends the process."""
    try:
        mmap.mmap(-1, _BUNDLED_ADDRESS_SPACE, flags=mmap.MAP_PRIVATE, prot=0).close()
    except OSError as error:
        if is_out_of_memory(error):
            raise OutOfMemoryError(f"There is not enough memory to load {bridge}.") from None


def _load_bundled() -> Runtime:
    bridge = BUNDLED / "libmslite_bridge.so"
    if not bridge.exists():
        raise LoadError(
            f"This installation has no bundled runtime: {bridge} is missing. It is built on x86-64 and aarch64 Linux "
            "with glibc, unless MSLITE_BUNDLE=0. Install the package again, or point MSLITE_HOME at an official "
            "MindSpore Lite release, 2.3 or later."
        )
    advice = "Install the package again."
    if "mindspore" in sys.modules or "mindspore_lite" in sys.modules:
        advice = "The mindspore packages load other libraries of the same names. Use them in a separate process."
    # The probe is a library of its own, because merely loading the others on too old a CPU ends the process.
    probe = _open_library(BUNDLED / "libmslite_probe.so", advice)
    if missing := ffi.string(probe.MSBridgeMissingInstructions()).decode():
        raise LoadError(
            f"This CPU lacks {missing}, which the bundled MindSpore Lite needs. "
            "Point MSLITE_HOME at an official release that was built without them."
        )
    _check_room_to_load(bridge)
    probe.MSBridgePreload(os.fsencode(bridge))
    lib = _open_library(bridge, advice)
    glog = _open_library(BUNDLED / _GLOG, advice)
    log.capture(glog)
    # MSLITE_EXTENSIONS=0 treats the bridge as the official library, so that its code path can be tested without it.
    extensions = PlainExtensions() if os.environ.get("MSLITE_EXTENSIONS") == "0" else BridgeExtensions(lib)
    return Runtime(RuntimeInfo("bundled", "2.0.0", bridge), lib, extensions, [glog])


def _find_official(home: Path) -> Path:
    """Return the folder of the libraries, given the release or its `runtime` or `lib` folder."""
    if not home.is_dir():
        raise LoadError(f"MSLITE_HOME is {home}, which is not a folder. {_OFFICIAL_ADVICE}")
    folders = [home / "runtime" / "lib", home / "lib", home]
    folder = next((folder for folder in folders if (folder / _LITE).exists()), None)
    if folder is None:
        raise LoadError(f"MSLITE_HOME has no {_LITE}: looked in {', '.join(map(str, folders))}. {_OFFICIAL_ADVICE}")
    if not (folder / _TRAIN).exists():
        raise LoadError(
            f"MSLITE_HOME has no train library: {folder / _TRAIN} is missing. Upstream's releases for Linux aarch64 "
            f"and for cloud inference come without it. {_OFFICIAL_ADVICE}"
        )
    return folder


def _load_official(home: Path) -> Runtime:
    folder = _find_official(home)
    third_party = folder.parent / "third_party"

    def open_existing(*paths: Path) -> list[Any]:
        return [_open_library(path, _OFFICIAL_ADVICE) for path in paths if path.exists()]

    # These libraries have no search path, so what they need must be loaded first.
    glog = open_existing(third_party / "glog" / _GLOG) or open_existing(folder / _GLOG)
    lib = _open_library(folder / _LITE, _OFFICIAL_ADVICE)
    required = [name for name in dir(lib) if name.startswith("MS") and not name.startswith("MSBridge")]
    if missing := [name for name in required if not _has_function(lib, name)]:
        raise LoadError(f"{folder / _LITE} lacks the functions {', '.join(missing)}. {_OFFICIAL_ADVICE}")
    jpeg = third_party / "libjpeg-turbo" / "lib"
    other_libraries = open_existing(
        jpeg / "libjpeg.so.62", jpeg / "libturbojpeg.so.0", folder / "libminddata-lite.so", folder / _TRAIN
    )
    for library in glog:
        log.capture(library)
    info = RuntimeInfo("official", _read_version(folder / _LITE), folder / _LITE)
    return Runtime(info, lib, PlainExtensions(), glog + other_libraries)


def _has_function(lib: Any, name: str) -> bool:
    try:
        return bool(getattr(lib, name))
    except (ffi.error, AttributeError):
        return False


def _read_version(library: Path) -> str:
    """The C API has no function for the version, but the library holds it as text, or else its path may."""
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        offset = content.find(b"\0MindSpore Lite \0")
        nearby = content[max(offset - 32, 0) : offset + 48] if offset >= 0 else b""
    match = re.search(rb"(?:\0|mindspore-lite-)(\d+\.\d+\.\d+)", nearby + os.fsencode(library))
    return match[1].decode() if match else "unknown"
