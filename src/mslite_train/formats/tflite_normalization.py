"""Reads how an app normalizes the images for a .tflite file, which its metadata entry TFLITE_METADATA may say."""

from __future__ import annotations

import contextlib
import math
from typing import NamedTuple

from mslite_train.errors import ModelError
from mslite_train.formats.flatbuffer import Reader, Schema

METADATA_NAME = "TFLITE_METADATA"
_SCHEMA = Schema(
    {
        "Model": "name:str description:str version:str subgraphs:Subgraph[]",
        "Subgraph": "name:str description:str inputs:Tensor[]",
        "Tensor": "name:str description:str axes:u32 content:Empty steps:Step[]",
        "Step": "kind:u8 options:Normalization",
        "Normalization": "mean:f32[] std:f32[]",
        "Empty": "",
    },
    [],
)
_NORMALIZATION = 1  # The value of a step's `kind`.


class Normalization(NamedTuple):
    """The model takes `(pixel - mean) / std`, for pixels from 0 to 255. Each has one number, or one a channel."""

    mean: tuple[float, ...]
    std: tuple[float, ...]


def read_normalization(entry: memoryview, channels: int) -> Normalization | None:
    """Return the normalization of the first input, or None if the entry has none that is sound for those channels."""
    with contextlib.suppress(ModelError, LookupError, TypeError):
        first_input = Reader(entry, _SCHEMA).root("Model")["subgraphs"][0]["inputs"][0]
        options = {step["kind"]: step["options"] for step in first_input["steps"]}[_NORMALIZATION]
        mean, std = tuple(options["mean"]), tuple(options["std"])
        if {len(mean), len(std)} <= {1, channels} and all(map(math.isfinite, mean + std)) and min(std) > 0:
            return Normalization(mean, std)
    return None
