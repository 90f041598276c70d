"""Writes a net in the forms that the MNN worker reads, which spares that process the import of onnx."""

import json

# The mnnconvert command wraps this module in usage reporting.
import _tools
import numpy as np
import onnx


def plain(value):
    return value.decode() if isinstance(value, bytes) else onnx.numpy_helper.to_array(value).tolist()


def described(node):
    attributes = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
    return node.op_type, list(node.input), node.output[0], attributes


def convert_frozen(source, output, folder):
    """MNN runs a converted inference model many times faster than the same layers in its training API."""
    part, converted = str(folder / "frozen.onnx"), str(folder / "frozen.mnn")
    onnx.utils.extract_model(str(source), part, ["x"], [output])
    _tools.mnnconvert(["mnnconvert", "-f", "ONNX", "--modelFile", part, "--MNNModel", converted])


def write(net, source, folder):
    graph = onnx.load(source).graph
    weights = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    trained = {name: array for name, array in weights.items() if net.trains(name)}
    nodes, features = list(graph.node), []
    if net.head_only:
        nodes = nodes[next(index for index, node in enumerate(nodes) if trained.keys() & node.input) :]
        features = nodes[0].input[:1]
        convert_frozen(source, *features, folder)
    np.savez(folder / "weights", **trained)
    plan = {"features": features, "nodes": [described(node) for node in nodes]}
    (folder / "plan.json").write_text(json.dumps(plan, default=plain))
