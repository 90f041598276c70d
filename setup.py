"""Extends setuptools' build with the generated cffi module and the bundled runtime.

The bundled runtime is the bridge (src/bridge) with the libraries of the pinned `mindspore-lite` wheel. It is left out
on a platform for which there is no such wheel, and with MSLITE_BUNDLE=0.
"""

import os
import platform
import shutil
import struct
import sys
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py

sys.path.insert(0, str(Path(__file__).parent))

import build_ffi
from build_support import bridge, upstream

# platform.machine() is not enough: a 32-bit Python on a 64-bit kernel reports the kernel's machine.
IS_64_BIT = struct.calcsize("P") == 8
HAS_WHEEL = platform.libc_ver()[0] == "glibc" and IS_64_BIT and platform.machine() in upstream.WHEELS
BUNDLE = HAS_WHEEL and os.environ.get("MSLITE_BUNDLE") != "0"


class BuildPackage(build_py):
    """Also builds the cffi module and the bundled runtime. In an editable install, both go into the source tree."""

    def run(self):
        super().run()
        package = build_ffi.PACKAGE if self.editable_mode else Path(self.build_lib) / "mslite_train"
        capi = package / "capi"
        build_ffi.ffi.emit_python_code(str(capi / "_ffi.py"))
        if BUNDLE:
            bridge.bundle(capi / "bundled", Path("build") / "bridge", platform.machine())
        else:
            shutil.rmtree(capi / "bundled", ignore_errors=True)


class NativeDistribution(Distribution):
    """Makes our wheel specific to a platform if it has the bundled runtime."""

    def has_ext_modules(self):
        return BUNDLE


class AnyPythonWheel(bdist_wheel):
    """Tags our wheel for every version of Python 3, since nothing in it links to Python."""

    def get_tag(self):
        _, _, platform_tag = super().get_tag()
        return "py3", "none", platform_tag


setup(distclass=NativeDistribution, cmdclass={"build_py": BuildPackage, "bdist_wheel": AnyPythonWheel})
