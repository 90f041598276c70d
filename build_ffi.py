"""Declares the C API to cffi, from the headers in `capi/decl`. setup.py writes the result to `capi/_ffi.py`.

The module is out of line and in ABI mode: it compiles nothing, and can load the official library or the bridge.
"""

from pathlib import Path

import cffi

PACKAGE = Path(__file__).parent / "src" / "mslite_train"
HEADERS = ("status", "types", "context", "tensor", "model", "bridge", "system")

ffi = cffi.FFI()
ffi.set_source("mslite_train.capi._ffi", None)
for header in HEADERS:
    ffi.cdef((PACKAGE / "capi" / "decl" / f"{header}.h").read_text())
