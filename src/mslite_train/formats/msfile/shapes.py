"""Works out the shape and type of every tensor, and so finds the nodes that do not fit their inputs."""

from __future__ import annotations

import math

from mslite_train.errors import ModelError
from mslite_train.formats.msfile.enums import DTYPES, FLOAT32, Quantization
from mslite_train.formats.msfile.shape_rules import RULES, Misfit, Value
from mslite_train.formats.msfile.structure import ELIDED, Graph, Node, Tensor
from mslite_train.limits import MAX_RANK, MAX_TENSOR_BYTES


def value_of(tensor: Tensor) -> Value:
    """What the file says of a tensor."""
    readable = tensor.constant and not tensor.packed and tensor.data is not ELIDED
    shape = None if -1 in tensor.shape else tensor.shape
    return Value(shape, tensor.type, tensor.array() if readable else None, tensor.format)


def infer_node(node: Node, inputs: list[Value]) -> list[Value] | None:
    """The node's first outputs, or None where there is no rule or an input's shape is open."""
    if (rule := RULES.get(node.op)) is None:
        return None
    if node.quantization == Quantization.WEIGHTS:
        inputs = [Value(x.shape, FLOAT32) if x.data is not None and x.data.itemsize < 4 else x for x in inputs]
    try:
        outputs = rule.apply(node, inputs)
    except Misfit as misfit:
        shapes = ", ".join(str(value.shape) for value in inputs)
        raise ModelError(f"{node}, with inputs of shapes {shapes or 'none'}, {misfit}") from None
    for shape in (value.shape or () for value in outputs or ()):
        if len(shape) > MAX_RANK or 4 * math.prod(shape) > MAX_TENSOR_BYTES:
            raise ModelError(f"{node} has an output of shape {shape}, past {MAX_RANK} axes or {MAX_TENSOR_BYTES} bytes")
    return outputs


def infer(graph: Graph) -> list[Value]:
    """A Value for each tensor of a graph whose indices and flow are sound."""
    stored = [value_of(tensor) for tensor in graph.tensors]
    values = list(stored)
    for node in graph.nodes:
        inputs = [values[index] for index in node.inputs]
        outputs = infer_node(node, inputs) or []
        # Without a rule, the file's hints hold if they were made for these inputs. It gives () for "unknown" too.
        hints_hold = all(values[index].shape == stored[index].shape is not None for index in node.inputs)
        for position, index in enumerate(node.outputs):
            if position < len(outputs):
                values[index] = outputs[position]
            elif not (hints_hold and stored[index].shape and stored[index].type in DTYPES):
                values[index] = Value(None, None)
            else:
                values[index] = Value(stored[index].shape, None)
    return values
