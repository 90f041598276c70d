"""The cffi module, out of line and in ABI mode: it compiles nothing, and loads either runtime."""

from pathlib import Path

import cffi

PACKAGE = Path(__file__).parent / "src" / "mslite_train"
HEADERS = ("status", "types", "context", "tensor", "model", "bridge", "system")

ffi = cffi.FFI()
ffi.set_source("mslite_train.capi._ffi", None)
for header in HEADERS:
    ffi.cdef((PACKAGE / "capi" / "decl" / f"{header}.h").read_text())
