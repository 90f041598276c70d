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
class OperatorInput:
    """Where a TFLite file reads a weight. The numbers are positions in the file's lists."""

    weight: str  # Its name in the training file.
    subgraph: int
    operator: int
    position: int  # Among the operator's inputs. The source lacks the input if its converter dropped a bias of zeros.
    order: tuple[int, ...] = ()  # Empty, or the transposition from the training file's layout to the source's.


@dataclass(frozen=True)
class Initializer:
    """An initializer that an ONNX template lacks. It is the weight transposed by `order`, and then reshaped.

    A weight such as a class token is repeated along the first axis.
    """

    weight: str
    name: str
    shape: tuple[int, ...]
    order: tuple[int, ...] = ()


@dataclass(frozen=True)
class SourceInterface:
    format: str  # "tflite" or "onnx".
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]  # All of them, whether they train or not.
    # The newest version of each operator that the file uses. In ONNX, each has the file's opset.
    operators: Mapping[str, int] = field(default_factory=dict)
    activation_types: tuple[str, ...] = ()  # The types of a TFLite file's quantized activations.
    properties: Mapping[str, str] = field(default_factory=dict)  # ONNX's metadata.
    # Compressed: the source without the weights that the training file has. That is a whole TFLite file, with its
    # signatures, metadata and label files, or the graph of an ONNX file.
    template: str = ""
    why_no_template: str = ""  # A clause that applies if there is none.
    header: str = ""  # Compressed: the rest of an ONNX file, but for its metadata.
    operator_inputs: tuple[OperatorInput, ...] = ()
    initializers: tuple[Initializer, ...] = ()
    new_heads: Mapping[str, int] = field(default_factory=dict)  # By output, the number of classes of its new head.
    head_weights: tuple[str, ...] = ()  # The weights of those heads. The template has the old ones of these names.
    # By output of a quantized file, the least and the greatest value in training. It lacks one that has not trained.
    # It is None if the weights have been set since the last step.
    output_ranges: Mapping[str, tuple[float, float]] | None = field(default_factory=dict)
    version: int = VERSION

    @property
    def quantized_ports(self) -> dict[str, Port]:
        """The inputs and outputs that have a scale, by name."""
        return {port.name: port for port in (*self.inputs, *self.outputs) if port.scale}
