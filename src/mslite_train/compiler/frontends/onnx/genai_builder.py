"""Undoes what onnxruntime-genai's model builder does to the weights of a Hugging Face model."""

from __future__ import annotations

import onnx

from mslite_train.compiler.frontends.onnx.constants import Constants, readers_by_name

PRODUCER_NAME = "onnxruntime-genai"
_DENSE_SUFFIX = ".MatMul.weight"


def restore_weight_names(constants: Constants) -> None:
    """Give the dense layers the names and layouts of the Hugging Face model, which peft's adapters refer to."""
    readers = readers_by_name(constants.graph)
    weights = [name for name, array in constants.arrays.items() if name.endswith(_DENSE_SUFFIX) and array.ndim == 2]
    for old_name in weights:
        new_name = old_name.removesuffix(_DENSE_SUFFIX).replace(".attn.", ".self_attn.") + ".weight"
        matmuls = [node for node in readers[old_name] if node.op_type == "MatMul" and node.input[0] != old_name]
        # An embedding that shares the last layer's weight reads it through a transpose.
        transposes = [node for node in readers[old_name] if _is_matrix_transpose(node)]
        has_other_readers = len(matmuls) + len(transposes) < len(readers[old_name])
        if new_name in constants.arrays or not matmuls or has_other_readers:
            continue
        for node in matmuls:
            constants.untranspose_weight(node, new_name)
        for transpose in transposes:
            transposed = transpose.output[0]
            for node in readers[transposed]:
                node.input[:] = [new_name if name == transposed else name for name in node.input]


def _is_matrix_transpose(node: onnx.NodeProto) -> bool:
    return node.op_type == "Transpose" and all(attribute.ints == [1, 0] for attribute in node.attribute)
