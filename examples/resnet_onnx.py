"""Writes ResNet-18 as an ONNX model from its weights, as torch.onnx.export would, so that PyTorch is not needed."""

from onnx import TensorProto, helper, numpy_helper


def resnet18(weights, size):
    """`weights` are arrays under timm's and torchvision's names. The model takes RGB images of size by size."""
    nodes = []

    def node(op, *inputs, **attributes):
        nodes.append(helper.make_node(op, inputs, [f"{op}_{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def normed(x, conv, norm, stride=1):
        pad = weights[f"{conv}.weight"].shape[-1] // 2
        x = node("Conv", x, f"{conv}.weight", strides=[stride] * 2, pads=[pad] * 4)
        channels = (f"{norm}.{part}" for part in ("weight", "bias", "running_mean", "running_var"))
        return node("BatchNormalization", x, *channels)

    x = node("Relu", normed("image", "conv1", "bn1", 2))
    x = node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block in (f"layer{stage}.{number}" for stage in (1, 2, 3, 4) for number in (0, 1)):
        shrinks = f"{block}.downsample.0.weight" in weights
        y = node("Relu", normed(x, f"{block}.conv1", f"{block}.bn1", 2 if shrinks else 1))
        shortcut = normed(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if shrinks else x
        x = node("Relu", node("Add", normed(y, f"{block}.conv2", f"{block}.bn2"), shortcut))
    features = node("Flatten", node("GlobalAveragePool", x))
    nodes.append(helper.make_node("Gemm", [features, "fc.weight", "fc.bias"], ["scores"], transB=1))

    image = helper.make_tensor_value_info("image", TensorProto.FLOAT, ["N", 3, size, size])
    scores = helper.make_tensor_value_info("scores", TensorProto.FLOAT, ["N", len(weights["fc.bias"])])
    constants = [numpy_helper.from_array(array, name) for name, array in weights.items() if array.ndim]
    graph = helper.make_graph(nodes, "resnet18", [image], [scores], constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString()
