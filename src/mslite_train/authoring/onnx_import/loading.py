"""Opens an ONNX file."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import external_data_helper, helper, inliner

from mslite_train.errors import ModelError
from mslite_train.msfile.structure import Shape


def parse(data: bytes, folder: Path | None) -> onnx.ModelProto:
    try:
        model = onnx.load_model_from_string(data)
    except Exception as error:  # Which class it is depends on the protobuf build.
        raise ModelError(f"it is cut short, damaged or no ONNX file ({error})") from None
    if not model.graph.node or not model.graph.output:
        raise ModelError("it has no nodes or no outputs")
    if folder is None and any(map(external_data_helper.uses_external_data, model.graph.initializer)):
        raise ModelError("it keeps its weights in a file beside it, so pass its path and not its bytes")
    try:
        external_data_helper.load_external_data_for_model(model, str(folder))
        return inliner.inline_local_functions(model) if model.functions else model
    except (onnx.checker.ValidationError, ValueError, RuntimeError) as error:
        raise ModelError(f"its external data or its functions cannot be read ({error})") from None


def declared_inputs(model: onnx.ModelProto) -> dict[str, tuple[Shape, np.dtype[Any]]]:
    """An open size is -1."""
    constants, found = {tensor.name for tensor in model.graph.initializer}, {}
    for value in (value for value in model.graph.input if value.name not in constants):
        kind = value.type.tensor_type
        known = kind.HasField("shape") and kind.elem_type in helper.get_all_tensor_dtypes()
        if not known or (dtype := helper.tensor_dtype_to_np_dtype(kind.elem_type)).kind not in "biuf":
            raise ModelError(f"its input {value.name!r} is not an array of numbers with a known number of axes")
        found[value.name] = tuple(dim.dim_value if dim.dim_value > 0 else -1 for dim in kind.shape.dim), dtype
    if not found:
        raise ModelError("it has no inputs")
    return found
