"""A script that lays out an HDF5 file. It is a child process, since a lack of memory can crash libhdf5.

It reads JSON from stdin, with each group's attributes and each array's type and shape. It never gets the arrays. To
stdout it writes a line of JSON, and then the file without their bytes. The JSON lists the arrays in the file's order,
each as the number of bytes since the end of the one before, and its path.
"""

from __future__ import annotations

import json
import sys
import tempfile

import h5py
import numpy as np


def main() -> None:
    groups, arrays = json.load(sys.stdin.buffer)
    extents = []
    with tempfile.TemporaryFile() as sparse_file:
        with h5py.File(sparse_file, "w") as file:
            for path, attributes in groups.items():
                file.require_group(path or "/").attrs.update(attributes)
            for path, (dtype, shape) in arrays.items():
                dataset = file.create_dataset(None, shape, dtype)
                if dataset.size:
                    dataset[(0,) * len(shape)] = np.zeros((), dtype)  # The first write gives it its place.
                    extents.append((dataset.id.get_offset(), dataset.nbytes, path))
                file[path] = dataset
        index, parts = [], []
        sparse_file.seek(0)
        for offset, size, path in sorted(extents):
            parts.append(sparse_file.read(offset - sparse_file.tell()))
            index.append((len(parts[-1]), path))
            sparse_file.seek(offset + size)
        sys.stdout.buffer.writelines([json.dumps(index).encode(), b"\n", *parts, sparse_file.read()])


if __name__ == "__main__":
    main()
