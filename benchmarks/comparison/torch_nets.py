"""The benchmark's dense, convolutional and transformer nets in PyTorch. Each builder takes one sample's shape.

`mlp`, `lenet` and `mobile` mirror ready-made .ms files, with the same layer names so that weights can be copied.
"""

import math
from collections import OrderedDict

import torch
from torch import nn
from torch.nn import functional

from comparison.catalog import CLASSES


def named_sequence(**layers):
    return nn.Sequential(OrderedDict(layers))


def relu():
    return nn.ReLU(inplace=True)


def relu6():
    return nn.ReLU6(inplace=True)


def conv_norm(in_channels, out_channels, kernel, stride=1, groups=1):
    return nn.Conv2d(in_channels, out_channels, kernel, stride, kernel // 2, groups=groups, bias=False), nn.BatchNorm2d(
        out_channels
    )


class Mean(nn.Module):
    def __init__(self, *axes):
        super().__init__()
        self.axes = axes

    def forward(self, x):
        return x.mean(self.axes)


def global_pool():
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())


class Residual(nn.Module):
    def __init__(self, *body, shortcut=()):
        super().__init__()
        self.body = nn.Sequential(*body)
        self.shortcut = nn.Sequential(*shortcut)

    def forward(self, x):
        return self.shortcut(x) + self.body(x)


class HalvingConv(nn.Conv2d):
    """A 3 by 3 convolution of stride 2 with SAME padding, which pads only the far edges. Conv2d cannot express that."""

    def __init__(self, in_channels, out_channels):
        super().__init__(in_channels, out_channels, 3, stride=2, bias=False)

    def forward(self, x):
        return super().forward(functional.pad(x, (0, 1, 0, 1)))


def attend(q, k, v, width):
    if torch.onnx.is_in_onnx_export():
        # The fused function exports with shape arithmetic that the other engines would have to fold.
        return (q @ k.transpose(2, 3) * (1 / math.sqrt(width))).softmax(-1) @ v
    return functional.scaled_dot_product_attention(q, k, v)


class Attention(nn.Module):
    def __init__(self, tokens, width, heads):
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.merged_shape = (-1, tokens, width)
        self.per_head_shape = (-1, tokens, heads, width // heads)

    def forward(self, x):
        q, k, v = (
            layer(x).reshape(self.per_head_shape).transpose(1, 2) for layer in (self.query, self.key, self.value)
        )
        return self.out(attend(q, k, v, self.per_head_shape[-1]).transpose(1, 2).reshape(self.merged_shape))


def mlp(shape):
    return nn.Sequential(nn.Linear(*shape, 64), relu(), nn.Linear(64, CLASSES))


def lenet(shape):
    return nn.Sequential(
        *(nn.Conv2d(shape[0], 6, 5, padding=2), relu(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), relu(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(400, 120), relu(), nn.Linear(120, 84), relu(), nn.Linear(84, CLASSES)),
    )


def mobile(shape):
    def stage(in_channels, width):
        separable = Residual(*conv_norm(width, width, 3, groups=width), relu6(), *conv_norm(width, width, 1))
        return HalvingConv(in_channels, width), nn.BatchNorm2d(width), relu(), separable

    features = nn.Sequential(*stage(shape[0], 16), *stage(16, 32))
    return named_sequence(features=features, pool=global_pool(), head=nn.Sequential(nn.Linear(32, CLASSES)))


def inverted_block(in_channels, out_channels, stride, expansion):
    hidden_channels = in_channels * expansion
    expand_layers = (*conv_norm(in_channels, hidden_channels, 1), relu6()) if expansion > 1 else ()
    body = (
        *expand_layers,
        *conv_norm(hidden_channels, hidden_channels, 3, stride, groups=hidden_channels),
        relu6(),
        *conv_norm(hidden_channels, out_channels, 1),
    )
    return Residual(*body) if stride == 1 and in_channels == out_channels else nn.Sequential(*body)


def mobilenet_v2(shape):
    # Each stage is (expansion, output channels, number of blocks, stride of its first block).
    stages = (1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1)
    layers = [*conv_norm(shape[0], 32, 3, 2), relu6()]
    in_channels = 32
    for expansion, out_channels, repeats, stride in stages:
        for index in range(repeats):
            layers.append(inverted_block(in_channels, out_channels, stride if index == 0 else 1, expansion))
            in_channels = out_channels
    features = nn.Sequential(*layers, *conv_norm(in_channels, 1280, 1), relu6(), global_pool())
    return named_sequence(features=features, fc=nn.Linear(1280, CLASSES))


def resnet18(shape):
    layers = [*conv_norm(shape[0], 64, 7, 2), relu(), nn.MaxPool2d(3, 2, 1)]
    in_channels = 64
    for out_channels in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = out_channels // in_channels
        body = *conv_norm(in_channels, out_channels, 3, stride), relu(), *conv_norm(out_channels, out_channels, 3)
        shortcut = conv_norm(in_channels, out_channels, 1, stride) if stride > 1 else ()
        layers += Residual(*body, shortcut=shortcut), relu()
        in_channels = out_channels
    return named_sequence(features=nn.Sequential(*layers, global_pool()), fc=nn.Linear(in_channels, CLASSES))


def transformer(shape, width=128, heads=4, depth=2):
    tokens, features = shape
    layers = [nn.Linear(features, width)]
    for _ in range(depth):
        layers += Residual(Attention(tokens, width, heads)), nn.LayerNorm(width)
        layers += Residual(nn.Linear(width, 4 * width), relu(), nn.Linear(4 * width, width)), nn.LayerNorm(width)
    return named_sequence(features=nn.Sequential(*layers, Mean(1)), fc=nn.Linear(width, CLASSES))
