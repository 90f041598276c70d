"""Builds MNN layers from ONNX nodes. `LAYERS` has a function for each operator that the benchmark's nets use."""

from dataclasses import dataclass
from functools import partial

import numpy as np

# The wrappers in MNN.expr cast their arguments, and no gradient passes a cast. These are the functions that they call.
from _mnncengine import _expr as expr
from MNN import nn


@dataclass(frozen=True)
class Node:
    """An ONNX node, with the net's stored weights and constants, and the module that is to own its parameters."""

    owner: nn.Module
    inputs: list
    attributes: dict
    weights: object
    constants: dict

    def computed_inputs(self):
        return [name for name in self.inputs if name not in self.weights.files and name not in self.constants]

    def array(self, position):
        return self.weights[self.inputs[position]]

    def parameter(self, position):
        value = variable(self.array(position), trainable=True)
        self.owner._add_parameter(value)
        return value

    def adopt(self, module, parameters):
        """Load `parameters` into one of MNN's own modules, register it with the owner, and return it."""
        if not module.load_parameters(parameters):
            raise ValueError(f"MNN refused the weights of {self.inputs[1]}")
        self.owner._register_submodules([module])
        return module


def variable(array, trainable):
    value = expr.const(np.ascontiguousarray(array), list(array.shape), expr.data_format.NCHW)
    if trainable:
        value.fix_as_trainable()
    return value


def to_nchw(x):
    """Convert from the layout of MNN's convolutions, which packs channels in fours, to plain NCHW."""
    return expr.convert(x, expr.data_format.NCHW)


def convolution(node):
    weight = node.array(1)
    pads = node.attributes["pads"]
    groups = node.attributes["group"]
    arrays = [node.array(2), weight] if len(node.inputs) > 2 else [weight]
    is_symmetric = pads[:2] == pads[2:]
    module = nn.conv(
        weight.shape[1] * groups,
        weight.shape[0],
        list(weight.shape[2:]),
        node.attributes["strides"],
        pads[:2],
        depthwise=groups > 1,
        bias=len(arrays) > 1,
        padding_mode=expr.Padding_Mode.CAFFE if is_symmetric else expr.Padding_Mode.SAME,
    )
    return node.adopt(module, [variable(array, trainable=True) for array in arrays])


def batch_norm(node):
    scale, bias, mean, variance = (node.array(position).reshape(1, -1, 1, 1) for position in range(1, 5))
    module = nn.batch_norm(scale.size, 4, node.attributes["momentum"], node.attributes["epsilon"])
    statistics = [variable(variance, trainable=False), variable(mean, trainable=False)]
    return node.adopt(module, [variable(scale, trainable=True), variable(bias, trainable=True), *statistics])


def dense(node):
    weight, bias = node.parameter(1), node.parameter(2)
    return lambda x: expr.matmul(x, weight, False, True) + bias


def layer_norm(node):
    scale, bias = node.parameter(1), node.parameter(2)
    epsilon = variable(np.float32([node.attributes["epsilon"]]), trainable=False)

    def layer(x):
        centred = x - expr.reduce_mean(x, [-1], True)
        variance = expr.reduce_mean(expr.square(centred), [-1], True)
        return centred * expr.rsqrt(variance + epsilon) * scale + bias

    return layer


def zero_padded(x, pads):
    """Pad the height and the width by concatenation, because no gradient passes MNN's pad or slice."""
    x = to_nchw(x)
    for axis, pad in enumerate(pads, 2):
        zeros = variable(np.zeros([*x.shape[:axis], pad, *x.shape[axis + 1 :]], np.float32), trainable=False)
        x = expr.concat([zeros, x, zeros], axis)
    return expr.convert(x, expr.data_format.NC4HW4)


def max_pool(node):
    window, strides, pads = (node.attributes[name] for name in ("kernel_shape", "strides", "pads"))

    def layer(x):
        # MNN's own padded pooling rounds the size up. Zeros do no harm, as these pools all follow a ReLU.
        padded = zero_padded(x, pads[:2]) if any(pads) else x
        return expr.max_pool(padded, window, strides, expr.Padding_Mode.VALID, [0, 0])

    return layer


def with_weights(node, function):
    """Return `function` with the node's stored inputs, if it has any, bound as its first arguments."""
    stored = [node.parameter(position) for position, name in enumerate(node.inputs) if name in node.weights.files]
    return partial(function, *stored)


def matmul(a, b):
    if len(b.shape) == len(a.shape):
        return expr.matmul(a, b, False, False)
    return expr.reshape(expr.matmul(expr.reshape(a, [-1, a.shape[-1]]), b, False, False), [*a.shape[:-1], -1])


LAYERS = {
    "Add": lambda node: with_weights(node, expr.add),
    "BatchNormalization": batch_norm,
    "Clip": lambda node: lambda x: expr.relu6(x, *(node.constants[name] for name in node.inputs[1:])),
    "Conv": convolution,
    "Flatten": lambda node: lambda x: expr.reshape(to_nchw(x), [x.shape[0], -1]),
    "Gemm": dense,
    "GlobalAveragePool": lambda node: lambda x: expr.reduce_mean(to_nchw(x), [2, 3], True),
    "LayerNormalization": layer_norm,
    "MatMul": lambda node: matmul,
    "MaxPool": max_pool,
    "Mul": lambda node: lambda x: x * node.constants[node.inputs[1]],
    "ReduceMean": lambda node: (
        lambda x: expr.reduce_mean(x, node.attributes["axes"], bool(node.attributes["keepdims"]))
    ),
    "Relu": lambda node: expr.relu,
    "Reshape": lambda node: lambda x: expr.reshape(x, node.constants[node.inputs[1]]),
    "Softmax": lambda node: lambda x: expr.softmax(x, node.attributes["axis"]),
    "Transpose": lambda node: with_weights(node, lambda x: expr.transpose(x, node.attributes["perm"])),
}
