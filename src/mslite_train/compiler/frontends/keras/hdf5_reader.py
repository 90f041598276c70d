"""A program that reads an HDF5 file from stdin. A damaged one can crash or hang libhdf5, so that runs apart.

It writes a line of JSON, and then the arrays' bytes. Its argument is the most bytes that those may have.
"""

from __future__ import annotations

import io
import json
import sys
from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np

_MODEL = ("layers", "vars", "model_weights")  # The other groups hold the optimizer and the metrics.
_MOST_PARTS, _DEEPEST = 200_000, 64


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return [_plain(item) for item in value.ravel().tolist()]
    return value.decode() if isinstance(value, bytes) else str(value)


def _walk(group: Any, path: str) -> Iterator[tuple[str, Any]]:
    yield path, group
    if path.count("/") > _DEEPEST:
        sys.exit(f"its groups are nested more than {_DEEPEST} deep")
    for name in (name for name in group if path or name in _MODEL) if isinstance(group, h5py.Group) else ():
        if not isinstance(group.get(name, getlink=True), h5py.HardLink):
            sys.exit(f"its weights {path}{name} are a link, which could point to other files")
        yield from _walk(item := group[name], path + name + "/" * isinstance(item, h5py.Group))


def main(limit: int) -> None:
    groups, datasets, size = {}, dict[str, Any](), 0
    for count, (path, item) in enumerate(_walk(h5py.File(io.BytesIO(sys.stdin.buffer.read())), "")):
        if count > _MOST_PARTS:
            sys.exit(f"it has more than {_MOST_PARTS} parts")
        if isinstance(item, h5py.Group):
            groups[path.rstrip("/")] = {name: _plain(value) for name, value in item.attrs.items()}
            continue
        if item.external or item.is_virtual:
            sys.exit(f"its weights {path} point to other files")
        if item.dtype.kind not in "biuf":
            sys.exit(f"its weights {path} are no plain numbers, but {item.attrs.get('dtype', item.dtype)}")
        datasets[path] = item
        if (size := size + max(item.size, int(np.prod(item.chunks or 1))) * max(item.dtype.itemsize, 4)) > limit:
            sys.exit(f"its weights unpack to more than the limit of {limit} bytes")
    arrays = {path: (item.dtype.str, item.shape) for path, item in datasets.items()}
    sys.stdout.buffer.write(json.dumps([groups, arrays]).encode() + b"\n")
    for item in datasets.values():
        sys.stdout.buffer.write(item[...].tobytes())


if __name__ == "__main__":
    main(int(sys.argv[1]))
