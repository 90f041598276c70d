"""Writes a net in the forms that the MNN worker reads, which spares that process the import of onnx."""

import json

# The mnnconvert command wraps this module in usage reporting.
import _tools
import numpy as np
import onnx


def to_json(value):
    """Convert an ONNX attribute that JSON has no type for: a byte string or a tensor."""
    return value.decode() if isinstance(value, bytes) else onnx.numpy_helper.to_array(value).tolist()


def describe_node(node):
    attributes = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
    return node.op_type, list(node.input), node.output[0], attributes


def convert_frozen(source, output, folder):
    """Convert the frozen layers, up to the tensor `output`, to an MNN inference model.

    MNN runs that many times faster than the same layers in its training API.
    """
    part = str(folder / "frozen.onnx")
    converted = str(folder / "frozen.mnn")
    onnx.utils.extract_model(str(source), part, ["x"], [output])
    _tools.mnnconvert(["mnnconvert", "-f", "ONNX", "--modelFile", part, "--MNNModel", converted])


def write(net, source, folder):
    """Write the trained layers as plan.json and weights.npz, and any frozen layers before them as frozen.mnn."""
    graph = onnx.load(source).graph
    weights = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    trained = {name: array for name, array in weights.items() if net.trains(name)}
    nodes = list(graph.node)
    features = []  # The name of the frozen layers' output, if there are any.
    if net.head_only:
        first_trained = next(index for index, node in enumerate(nodes) if trained.keys() & node.input)
        nodes = nodes[first_trained:]
        features = nodes[0].input[:1]
        convert_frozen(source, *features, folder)
    np.savez(folder / "weights", **trained)
    plan = {"features": features, "nodes": [describe_node(node) for node in nodes]}
    (folder / "plan.json").write_text(json.dumps(plan, default=to_json))
