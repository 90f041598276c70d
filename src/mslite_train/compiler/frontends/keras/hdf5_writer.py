"""A script that writes a Keras file to stdout. It is a child process, since a lack of memory can crash libhdf5.

It reads a line of JSON from stdin, and then the arrays' bytes. The JSON has each group's attributes, each array's type
and shape, and the texts of a .keras file's other members. Its argument is the name of the member with the weights.
Without texts, the result is an .h5 file.
"""

from __future__ import annotations

import io
import json
import math
import sys
import zipfile

import h5py
import numpy as np


def main(weights_name: str) -> None:
    groups, arrays, texts = json.loads(sys.stdin.buffer.readline())
    weights, zipped = io.BytesIO(), io.BytesIO()
    with h5py.File(weights, "w") as file:
        for path, attributes in groups.items():
            file.require_group(path or "/").attrs.update(attributes)
        for path, (dtype, shape) in arrays.items():
            data = sys.stdin.buffer.read(math.prod(shape) * np.dtype(dtype).itemsize)
            file[path] = np.frombuffer(data, dtype).reshape(shape)
    if texts:
        with zipfile.ZipFile(zipped, "w") as members:
            for name, content in (texts | {weights_name: weights.getbuffer()}).items():
                members.writestr(zipfile.ZipInfo(name), content)
    sys.stdout.buffer.write((zipped if texts else weights).getbuffer())


if __name__ == "__main__":
    main(sys.argv[1])
