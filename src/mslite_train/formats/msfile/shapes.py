"""Shape inference for a .ms graph: works out each tensor's shape and type, and so finds nodes that do not fit.

The rule for each operator is in `shape_rules`.
"""

from __future__ import annotations

import math
from functools import cache
from typing import Any

from mslite_train.errors import ModelError
from mslite_train.formats.msfile.enums import DTYPES, FLOAT32, Quantization
from mslite_train.formats.msfile.shape_rules import RULES, InvalidNode, Value
from mslite_train.formats.msfile.structure import ELIDED, Graph, Node, Shape, Tensor
from mslite_train.limits import MAX_RANK, MAX_TENSOR_BYTES

_FLOAT32_BYTES = 4
_OPERATORS_WITHOUT_REUSE = {op for op, rule in RULES.items() if rule.reads_indices}


def _known_shape(tensor: Tensor) -> Shape | None:
    return None if -1 in tensor.shape else tensor.shape


def stored_value_of(tensor: Tensor) -> Value:
    """Return what the file itself says of a tensor, before any inference."""
    is_readable = tensor.is_constant and not tensor.is_packed and (tensor.deferred or tensor.data is not ELIDED)
    return Value(_known_shape(tensor), tensor.type, tensor.array() if is_readable else None, tensor.format)


def _dequantized(value: Value) -> Value:
    """Return an input as a node with quantized weights sees it: a narrow constant has become float32."""
    is_quantized_weight = value.data is not None and value.data.itemsize < _FLOAT32_BYTES
    return Value(value.shape, FLOAT32) if is_quantized_weight else value


def infer_node(node: Node, inputs: list[Value]) -> list[Value] | None:
    """Infer a node's outputs, or raise ModelError if it cannot run on these inputs.

    The list may lack the last outputs. The result is None if the operator has no rule, or the inputs tell too little.
    """
    rule = RULES.get(node.op)
    if rule is None:
        return None
    if node.quantization == Quantization.WEIGHTS:
        inputs = [_dequantized(value) for value in inputs]
    try:
        outputs = rule.apply(node, inputs)
    except InvalidNode as fault:
        shapes = ", ".join(str(value.shape) for value in inputs)
        raise ModelError(f"{node}, with inputs of shapes {shapes or 'none'}, {fault}") from None
    for output in outputs or ():
        shape = output.shape or ()
        if len(shape) > MAX_RANK or _FLOAT32_BYTES * math.prod(shape) > MAX_TENSOR_BYTES:
            raise ModelError(f"{node} has an output of shape {shape}, past {MAX_RANK} axes or {MAX_TENSOR_BYTES} bytes")
    return outputs


def infer_shapes(graph: Graph) -> list[Value]:
    """Return what is known of each tensor, by index. The graph's indices and the order of its nodes must be sound."""
    # Large graphs repeat themselves. So computed tensors of which the same is known share one `Value`, and a rule runs
    # once for all nodes that have the same operator, attributes and input values.
    shared_value = cache(Value)
    known_outputs: dict[tuple[Any, ...], list[Value]] = {}
    distinct_attrs = {id(node.attrs): node.attrs for node in graph.nodes if node.op in RULES}
    attrs_texts = {identity: repr(attrs) for identity, attrs in distinct_attrs.items()}

    def share(value: Value) -> Value:
        return shared_value(value.shape, value.type, None, value.format) if value.data is None else value

    hints = [
        stored_value_of(tensor) if tensor.data else shared_value(_known_shape(tensor), tensor.type, None, tensor.format)
        for tensor in graph.tensors
    ]
    values = list(hints)
    for node in graph.nodes:
        inputs = [values[index] for index in node.inputs]
        key = node.op, attrs_texts.get(id(node.attrs)), node.quantization, len(node.outputs), *inputs
        outputs = known_outputs.get(key)
        if outputs is None or node.op in _OPERATORS_WITHOUT_REUSE:
            outputs = known_outputs[key] = [share(value) for value in infer_node(node, inputs) or ()]
        for position, index in enumerate(node.outputs):
            if position < len(outputs):
                values[index] = outputs[position]
            else:
                values[index] = share(_value_without_rule(node, inputs, hints[index], hints))
    return values


def _value_without_rule(node: Node, inputs: list[Value], hint: Value, hints: list[Value]) -> Value:
    """Where no rule gives an output, the shape in the file, `hint`, holds if it was made for these input shapes."""
    hints_hold = all(
        value.shape is not None and value.shape == hints[index].shape
        for index, value in zip(node.inputs, inputs, strict=True)
    )
    if hints_hold and hint.shape and hint.type in DTYPES:  # A file also has () for an unknown shape.
        return Value(hint.shape, None)
    return Value(None, None)
