"""The nets in PyTorch. The twins of the stock files have the same layer names as those files."""

import math
from collections import OrderedDict

import torch
from torch import nn
from torch.nn import functional

from comparison.catalog import CLASSES


def named(**layers):
    return nn.Sequential(OrderedDict(layers))


def relu():
    return nn.ReLU(inplace=True)


def relu6():
    return nn.ReLU6(inplace=True)


def normed(cin, cout, kernel, stride=1, groups=1):
    return nn.Conv2d(cin, cout, kernel, stride, kernel // 2, groups=groups, bias=False), nn.BatchNorm2d(cout)


class Mean(nn.Module):
    def __init__(self, *axes):
        super().__init__()
        self.axes = axes

    def forward(self, x):
        return x.mean(self.axes)


def pooled():
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())


class Residual(nn.Module):
    def __init__(self, *body, shortcut=()):
        super().__init__()
        self.body, self.shortcut = nn.Sequential(*body), nn.Sequential(*shortcut)

    def forward(self, x):
        return self.shortcut(x) + self.body(x)


class HalvingConv(nn.Conv2d):
    """SAME padding at stride 2 pads only the far edges, which Conv2d cannot express."""

    def __init__(self, cin, cout):
        super().__init__(cin, cout, 3, stride=2, bias=False)

    def forward(self, x):
        return super().forward(functional.pad(x, (0, 1, 0, 1)))


def attended(q, k, v, width):
    if torch.onnx.is_in_onnx_export():
        # The fused function exports with shape arithmetic that the other engines would have to fold.
        return (q @ k.transpose(2, 3) * (1 / math.sqrt(width))).softmax(-1) @ v
    return functional.scaled_dot_product_attention(q, k, v)


class Attention(nn.Module):
    def __init__(self, tokens, width, heads):
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.joined, self.apart = (-1, tokens, width), (-1, tokens, heads, width // heads)

    def forward(self, x):
        q, k, v = (layer(x).reshape(self.apart).transpose(1, 2) for layer in (self.query, self.key, self.value))
        return self.out(attended(q, k, v, self.apart[-1]).transpose(1, 2).reshape(self.joined))


def mlp(shape):
    return nn.Sequential(nn.Linear(*shape, 64), relu(), nn.Linear(64, CLASSES))


def lenet(shape):
    return nn.Sequential(
        *(nn.Conv2d(shape[0], 6, 5, padding=2), relu(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), relu(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(400, 120), relu(), nn.Linear(120, 84), relu(), nn.Linear(84, CLASSES)),
    )


def mobile(shape):
    def stage(cin, width):
        separable = Residual(*normed(width, width, 3, groups=width), relu6(), *normed(width, width, 1))
        return HalvingConv(cin, width), nn.BatchNorm2d(width), relu(), separable

    features = nn.Sequential(*stage(shape[0], 16), *stage(16, 32))
    return named(features=features, pool=pooled(), head=nn.Sequential(nn.Linear(32, CLASSES)))


def inverted_block(cin, cout, stride, expansion):
    wide = cin * expansion
    widen = (*normed(cin, wide, 1), relu6()) if expansion > 1 else ()
    body = *widen, *normed(wide, wide, 3, stride, groups=wide), relu6(), *normed(wide, cout, 1)
    return Residual(*body) if stride == 1 and cin == cout else nn.Sequential(*body)


def mobilenet_v2(shape):
    stages = (1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1)
    layers, cin = [*normed(shape[0], 32, 3, 2), relu6()], 32
    for expansion, cout, repeats, stride in stages:
        for index in range(repeats):
            layers.append(inverted_block(cin, cout, 1 if index else stride, expansion))
            cin = cout
    features = nn.Sequential(*layers, *normed(cin, 1280, 1), relu6(), pooled())
    return named(features=features, fc=nn.Linear(1280, CLASSES))


def resnet18(shape):
    layers, cin = [*normed(shape[0], 64, 7, 2), relu(), nn.MaxPool2d(3, 2, 1)], 64
    for cout in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = cout // cin
        body = *normed(cin, cout, 3, stride), relu(), *normed(cout, cout, 3)
        layers += Residual(*body, shortcut=normed(cin, cout, 1, stride) if stride > 1 else ()), relu()
        cin = cout
    return named(features=nn.Sequential(*layers, pooled()), fc=nn.Linear(cin, CLASSES))


def transformer(shape, width=128, heads=4, depth=2):
    tokens, features = shape
    layers = [nn.Linear(features, width)]
    for _ in range(depth):
        layers += Residual(Attention(tokens, width, heads)), nn.LayerNorm(width)
        layers += Residual(nn.Linear(width, 4 * width), relu(), nn.Linear(4 * width, width)), nn.LayerNorm(width)
    return named(features=nn.Sequential(*layers, Mean(1)), fc=nn.Linear(width, CLASSES))
