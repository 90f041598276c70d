"""Downloads the pinned `mindspore-lite` wheel, verifies it, and extracts the libraries and headers for the bridge."""

from __future__ import annotations

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from dataclasses import dataclass
from pathlib import Path

REQUIREMENT = "mindspore-lite==2.0.0"
# The wheel's shared libraries that are bundled. Each comes after those that it depends on.
LIBRARIES = (
    "libmindspore_glog.so.0",
    "libmindspore_core.so",
    "libmslite_converter_plugin.so",
    "libopencv_core.so.4.5",
    "libopencv_imgproc.so.4.5",
    "libopencv_imgcodecs.so.4.5",
    "libmindspore_converter.so",
)


@dataclass(frozen=True)
class Wheel:
    """The wheel for one platform. The offsets in the bridge's wheel_abi.h are valid for exactly these files."""

    platform: str
    filename: str
    sha256: str


WHEELS = {
    "x86_64": Wheel(
        "manylinux1_x86_64",
        "mindspore_lite-2.0.0-cp37-cp37m-manylinux1_x86_64.whl",
        "199cd0605cc985b88eddb273db9dfe9000a585ba10ca2292b6b36ebfff07b3ec",
    ),
    "aarch64": Wheel(
        "manylinux2014_aarch64",
        "mindspore_lite-2.0.0-cp37-none-any.whl",
        "9006b56a0285833802b4880f34cbce5f94111ef5ca4071d5df5c61e8c2a3a6f7",
    ),
}


def _sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def _verify(path: Path, wheel: Wheel) -> Path:
    """Return `path`, or stop the build if the file is not the pinned wheel."""
    digest = _sha256(path)
    if digest != wheel.sha256:
        raise SystemExit(f"{path} has SHA-256 {digest}, but {wheel.filename} must have {wheel.sha256}.")
    return path


def _download(wheel: Wheel, folder: Path) -> Path:
    command = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:", "--python-version=3.7"]
    command += ["--platform", wheel.platform, "--dest", folder, REQUIREMENT]
    if subprocess.run(command, check=False).returncode != 0:
        raise SystemExit(
            f"pip could not download {REQUIREMENT}. Set MSLITE_WHEEL to a copy of {wheel.filename}, "
            "or MSLITE_BUNDLE=0 to build the binding alone."
        )
    return _verify(folder / wheel.filename, wheel)


def fetch(wheel: Wheel, scratch: Path) -> Path:
    """Return the path of the verified wheel: the file that MSLITE_WHEEL names, a cached copy, or a new download."""
    if user_path := os.environ.get("MSLITE_WHEEL"):
        return _verify(Path(user_path), wheel)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "mslite-train"
    cached = cache / wheel.filename
    if cached.is_file() and _sha256(cached) == wheel.sha256:
        return cached
    downloaded = _download(wheel, scratch)
    try:
        cache.mkdir(parents=True, exist_ok=True)
        # Copy and then rename, so that a concurrent build never sees a partial file.
        with tempfile.TemporaryDirectory(dir=cache) as folder:
            copy = Path(shutil.copy(downloaded, folder))
            return copy.replace(cached)
    except OSError:  # The cache only saves time.
        return downloaded


def unpack(archive: Path, libraries: Path, headers: Path) -> None:
    """Extract LIBRARIES into `libraries` and the `include` folder into `headers`, unless they are there already."""
    with zipfile.ZipFile(archive) as contents:
        for member in contents.infolist():
            name = member.filename.removeprefix("mindspore_lite/")
            if name.startswith("include/") and not member.is_dir():
                target = headers / name
            elif name.removeprefix("lib/") in LIBRARIES:
                target = libraries / name.removeprefix("lib/")
            else:
                continue
            if not target.exists() or target.stat().st_size != member.file_size:
                target.parent.mkdir(parents=True, exist_ok=True)
                with contents.open(member) as source, target.open("wb") as copy:
                    shutil.copyfileobj(source, copy)
