# build_ffi.py generates the module. Pointers and structs have no static types.
from typing import Any

ffi: Any
