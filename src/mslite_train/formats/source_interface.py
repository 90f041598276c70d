"""What an app or a firmware relies on in the file that a model came from: its inputs, outputs, operators and metadata.

A frontend reads this record, the training file's manifest stores it, and an export to the source's format follows it.
docs/reference/formats.md describes the stored form.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

VERSION = 1


@dataclass(frozen=True)
class Port:
    """An input or an output, as the source file declares it."""

    name: str
    dtype: str  # NumPy's name for the type in the file, such as "uint8" for quantized pixels.
    shape: tuple[int, ...]  # It has -1 for a dynamic dimension.
    scale: float = 0.0  # It is 0 unless the tensor is quantized.
    zero_point: int = 0  # In terms of `dtype`: 128 in uint8 is 0 in int8.


@dataclass(frozen=True)
class Signature:
    """A TFLite signature. It maps the names by which an app calls inputs and outputs to those of their tensors."""

    key: str
    inputs: Mapping[str, str]
    outputs: Mapping[str, str]
    subgraph: int = 0  # The model that trains is subgraph 0.


@dataclass(frozen=True)
class SourceInterface:
    format: str  # "tflite" or "onnx".
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]  # All of them, whether they train or not.
    # The newest version of each operator that the file uses. In ONNX, each has the file's opset.
    operators: Mapping[str, int] = field(default_factory=dict)
    signatures: tuple[Signature, ...] = ()
    properties: Mapping[str, str] = field(default_factory=dict)  # ONNX's metadata.
    # Compressed: a TFLite file without the weights that the training file has. It holds the metadata and the labels.
    template: str = ""
    version: int = VERSION

    @property
    def quantized_ports(self) -> dict[str, Port]:
        """The inputs and outputs that have a scale, by name."""
        return {port.name: port for port in (*self.inputs, *self.outputs) if port.scale}
