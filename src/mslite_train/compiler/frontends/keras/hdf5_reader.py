"""A script that reads an HDF5 file from stdin. It is a child process, since a damaged file can crash or hang HDF5.

It writes a line of JSON, with each group's attributes and each array's type and shape, and then the arrays' bytes. Its
argument is the most bytes that those may have. A file that it refuses ends it with the reason on stderr.
"""

from __future__ import annotations

import io
import json
import sys
from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np

_MODEL_GROUPS = ("layers", "vars", "model_weights")  # The other groups hold the optimizer and the metrics.
_MAX_PARTS = 200_000
_MAX_DEPTH = 64


def _to_json(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return [_to_json(item) for item in value.ravel().tolist()]
    return value.decode() if isinstance(value, bytes) else str(value)


def _walk(group: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Yield each group and dataset of the model with its path. A group's path ends with a slash."""
    yield path, group
    if path.count("/") > _MAX_DEPTH:
        sys.exit(f"its groups are nested more than {_MAX_DEPTH} deep")
    if not isinstance(group, h5py.Group):
        return
    for name in group:
        if not path and name not in _MODEL_GROUPS:
            continue
        if not isinstance(group.get(name, getlink=True), h5py.HardLink):
            sys.exit(f"its weights {path}{name} are a link, which could point to other files")
        item = group[name]
        yield from _walk(item, f"{path}{name}/" if isinstance(item, h5py.Group) else path + name)


def main(limit: int) -> None:
    file = h5py.File(io.BytesIO(sys.stdin.buffer.read()))
    groups = {}
    datasets: dict[str, Any] = {}
    size = 0
    for count, (path, item) in enumerate(_walk(file, "")):
        if count > _MAX_PARTS:
            sys.exit(f"it has more than {_MAX_PARTS} parts")
        if isinstance(item, h5py.Group):
            groups[path.rstrip("/")] = {name: _to_json(value) for name, value in item.attrs.items()}
            continue
        if item.external or item.is_virtual:
            sys.exit(f"its weights {path} point to other files")
        if item.dtype.kind not in "biuf":
            sys.exit(f"its weights {path} are no plain numbers, but {item.attrs.get('dtype', item.dtype)}")
        datasets[path] = item
        # Reading unpacks at least one whole chunk, and the numbers become float32 at least.
        size += max(item.size, int(np.prod(item.chunks or 1))) * max(item.dtype.itemsize, 4)
        if size > limit:
            sys.exit(f"its weights unpack to more than the limit of {limit} bytes")
    arrays = {path: (item.dtype.str, item.shape) for path, item in datasets.items()}
    sys.stdout.buffer.write(json.dumps([groups, arrays]).encode() + b"\n")
    for item in datasets.values():
        sys.stdout.buffer.write(item[...].tobytes())


if __name__ == "__main__":
    main(int(sys.argv[1]))
