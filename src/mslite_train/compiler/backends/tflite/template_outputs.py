"""Changes the last layer in the template of a TFLite source: its number of classes, and the range of its result."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.backends.tflite.template import MEMORY_PLAN
from mslite_train.compiler.frontends.quantized_ranges import params_for_range
from mslite_train.compiler.frontends.tflite.file import MEDIAPIPE_TRANSPOSED_CONV
from mslite_train.compiler.frontends.tflite.interface import SubgraphWiring
from mslite_train.compiler.frontends.tflite.tensors import has_scales, read_stored_data
from mslite_train.compiler.ir import INT, Op, require
from mslite_train.formats.flatbuffer import Table
from mslite_train.formats.tflite_file import EditableFile
from mslite_train.formats.tflite_schema import TYPES

_LAYERS = ("FULLY_CONNECTED", "CONV_2D", MEDIAPIPE_TRANSPOSED_CONV)
# Their kernels give a result any scale.
RESCALING_LAYERS = (*_LAYERS, "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "BATCH_MATMUL", "MEAN", "ADD", "SUB", "MUL")
_ACTIVATIONS = {"SOFTMAX": ops.softmax, "LOGISTIC": ops.sigmoid}
_FOLLOWERS = ("RESHAPE", "SQUEEZE", "QUANTIZE", "DEQUANTIZE", *_ACTIVATIONS)
_DTYPES = {code: dtype for dtype, code in TYPES.items()}


@dataclass(frozen=True)
class Head:
    """The last layer of an output, and the operators after it. Nothing else reads their results."""

    file: EditableFile
    operators: Sequence[Table]

    @staticmethod
    def of(file: EditableFile, output_name: str, layers: Sequence[str] = _LAYERS) -> Head:
        """Raises ModelError with a clause unless only views, conversions and activations follow one of `layers`."""
        wiring = SubgraphWiring(file, file.main)
        tensor = next(y for y in file.main["outputs"] if file.main["tensors"][y]["name"] == output_name)
        operators: list[Table] = []
        while not operators or file.kind_of(operators[0]) not in layers:
            operator = wiring.producers.get(tensor)
            is_plain = operator and file.kind_of(operator) in (*layers, *_FOLLOWERS)
            require(is_plain and wiring.reader_counts[tensor] == 1, f"{output_name!r} does not end in one plain layer")
            assert operator
            operators.insert(0, operator)
            tensor = operator["inputs"][0]
        return Head(file, operators)

    @property
    def results(self) -> list[Table]:
        return [self.file.main["tensors"][operator["outputs"][0]] for operator in self.operators]

    @property
    def activations(self) -> list[Op]:
        return [_ACTIVATIONS[kind] for kind in map(self.file.kind_of, self.operators) if kind in _ACTIVATIONS]

    @property
    def quantized_scores(self) -> list[Table]:
        """The quantized tensors that hold the layer's result, before any activation."""
        tensors = []
        for operator, result in zip(self.operators, self.results, strict=True):
            if self.file.kind_of(operator) in _ACTIVATIONS:
                break
            if has_scales(result) and result["type"] != TYPES[np.dtype(np.float32)]:
                tensors.append(result)
        return tensors

    def set_range(self, low: float, high: float) -> None:
        """Give the layer's quantized result the scale and the zero point that cover that range."""
        for tensor in self.quantized_scores:
            scale, zero_point = params_for_range(_DTYPES[tensor["type"]], low, high)
            tensor["quantization"] = {"scales": (scale,), "zeros": (zero_point,), "details_kind": 0}

    def set_classes(self, classes: int) -> None:
        """Give the last axis of each result that size. `template.write_weights` resizes the layer's weights."""
        old_sizes = {tuple(result["shape"] or ())[-1:] for result in self.results}
        require(len(old_sizes) == 1 and old_sizes != {()}, "its classes do not stay on the last axis")
        if old_sizes == {(classes,)}:
            return
        for operator, result in zip(self.operators, self.results, strict=True):
            for field in ("shape", "signature"):
                result[field] = result[field] and _with_last_size(result[field], classes)
            if self.file.kind_of(operator) == "RESHAPE":
                self._resize_reshape(operator, classes)
        self.file.set_metadata(MEMORY_PLAN, None)

    def _resize_reshape(self, operator: Table, classes: int) -> None:
        options = operator["options"]
        if options and options.get("shape"):
            options["shape"] = _with_last_size(options["shape"], classes)
        if len(operator["inputs"]) < 2 or operator["inputs"][1] < 0:
            return
        tensors = self.file.main["tensors"]
        target = tensors[operator["inputs"][1]]
        sizes = read_stored_data(target, self.file.data_of(target))
        require(sizes is not None and sizes.dtype == INT, "it computes the shape of its output")
        assert sizes is not None
        data = np.array(_with_last_size(sizes.ravel().tolist(), classes), INT).tobytes()
        tensors.append(target | {"buffer": self.file.add_buffer(data), "name": f"{target['name']}/{classes}"})
        operator["inputs"][1] = len(tensors) - 1


def _with_last_size(shape: Sequence[int], size: int) -> tuple[int, ...]:
    return (*shape[:-1], size if shape[-1] >= 0 else -1)
