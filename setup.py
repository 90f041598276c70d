"""Adds two products to the ordinary build: the cffi module, and the bundled runtime where there is one."""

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

# A 32-bit Python on a 64-bit kernel reports the kernel's machine.
HAS_WHEEL = platform.libc_ver()[0] == "glibc" and struct.calcsize("P") == 8 and platform.machine() in upstream.WHEELS
BUNDLE = HAS_WHEEL and os.environ.get("MSLITE_BUNDLE") != "0"


class BuildPackage(build_py):
    """In an editable install, both products go into the source tree."""

    def run(self):
        super().run()
        capi = (build_ffi.PACKAGE if self.editable_mode else Path(self.build_lib) / "mslite_train") / "capi"
        build_ffi.ffi.emit_python_code(str(capi / "_ffi.py"))
        if BUNDLE:
            bridge.bundle(capi / "bundled", Path("build") / "bridge", platform.machine())
        else:
            shutil.rmtree(capi / "bundled", ignore_errors=True)


class NativeDistribution(Distribution):
    """Makes the wheel specific to a platform."""

    def has_ext_modules(self):
        return BUNDLE


class AnyPythonWheel(bdist_wheel):
    """Nothing links to Python, so one wheel serves every version."""

    def get_tag(self):
        return "py3", "none", super().get_tag()[2]


setup(distclass=NativeDistribution, cmdclass={"build_py": BuildPackage, "bdist_wheel": AnyPythonWheel})
