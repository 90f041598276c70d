"""Writes ResNet-18 as an ONNX model from its weights, as torch.onnx.export would, so that PyTorch is not needed."""

from onnx import TensorProto, helper, numpy_helper


def resnet18(weights, size):
    """Return the bytes of an ONNX model that takes RGB images of `size` by `size` pixels.

    `weights` maps timm's and torchvision's parameter names to arrays.
    """
    nodes = []

    def add_node(op, *inputs, **attributes):
        output = f"{op}_{len(nodes)}"
        nodes.append(helper.make_node(op, inputs, [output], **attributes))
        return output

    def conv_and_norm(x, conv, norm, stride=1):
        pad = weights[f"{conv}.weight"].shape[-1] // 2
        x = add_node("Conv", x, f"{conv}.weight", strides=[stride] * 2, pads=[pad] * 4)
        norm_weights = [f"{norm}.{part}" for part in ("weight", "bias", "running_mean", "running_var")]
        return add_node("BatchNormalization", x, *norm_weights)

    def residual_block(x, name):
        downsamples = f"{name}.downsample.0.weight" in weights
        stride = 2 if downsamples else 1
        y = add_node("Relu", conv_and_norm(x, f"{name}.conv1", f"{name}.bn1", stride))
        shortcut = x
        if downsamples:
            shortcut = conv_and_norm(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        y = conv_and_norm(y, f"{name}.conv2", f"{name}.bn2")
        return add_node("Relu", add_node("Add", y, shortcut))

    x = add_node("Relu", conv_and_norm("image", "conv1", "bn1", stride=2))
    x = add_node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage in 1, 2, 3, 4:
        x = residual_block(x, f"layer{stage}.0")
        x = residual_block(x, f"layer{stage}.1")
    features = add_node("Flatten", add_node("GlobalAveragePool", x))
    nodes.append(helper.make_node("Gemm", [features, "fc.weight", "fc.bias"], ["scores"], transB=1))

    image = helper.make_tensor_value_info("image", TensorProto.FLOAT, ["N", 3, size, size])
    scores = helper.make_tensor_value_info("scores", TensorProto.FLOAT, ["N", len(weights["fc.bias"])])
    # The scalars among the weights are batch norm's step counters, which ONNX has no use for.
    constants = [numpy_helper.from_array(array, name) for name, array in weights.items() if array.ndim]
    graph = helper.make_graph(nodes, "resnet18", [image], [scores], constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString()
