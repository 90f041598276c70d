"""Published architectures beyond plain convolutions, in PyTorch: recurrent nets, ConvNeXt, EfficientNet and ViT."""

import torch
from torch import nn

from comparison.catalog import CLASSES
from comparison.torch_nets import Mean, Residual, attended, named, normed, pooled


class Recurrent(nn.Module):
    def __init__(self, kind, shape, width=96):
        super().__init__()
        self.cell, self.fc = kind(shape[1], width, batch_first=True), nn.Linear(width, CLASSES)

    def forward(self, x):
        return self.fc(self.cell(x)[0][:, -1])


class Permute(nn.Module):
    def __init__(self, *order):
        super().__init__()
        self.order = order

    def forward(self, x):
        return x.permute(self.order)


class Scale(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gamma = nn.Parameter(torch.rand(width) / 10)

    def forward(self, x):
        return x * self.gamma


def channels_last(*layers):
    return Permute(0, 2, 3, 1), *layers, Permute(0, 3, 1, 2)


def mlp(width):
    return nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)


def convnext_atto(shape):
    layers, cin = [nn.Conv2d(shape[0], 40, 4, 4), *channels_last(nn.LayerNorm(40))], 40
    for width, depth in (40, 2), (80, 2), (160, 6), (320, 2):
        layers += (*channels_last(nn.LayerNorm(cin)), nn.Conv2d(cin, width, 2, 2)) if width != cin else ()
        for _ in range(depth):
            mixer = nn.Conv2d(width, width, 7, padding=3, groups=width)
            layers.append(Residual(mixer, *channels_last(*mlp(width), Scale(width))))
        cin = width
    return named(features=nn.Sequential(*layers, pooled(), nn.LayerNorm(cin)), fc=nn.Linear(cin, CLASSES))


class Excite(nn.Module):
    def __init__(self, width, narrow):
        super().__init__()
        self.gate = nn.Sequential(nn.Conv2d(width, narrow, 1), nn.SiLU(), nn.Conv2d(narrow, width, 1), nn.Sigmoid())

    def forward(self, x):
        return x * self.gate(x.mean((2, 3), keepdim=True))


def excited_block(cin, cout, kernel, stride, expansion):
    wide = cin * expansion
    widen = (*normed(cin, wide, 1), nn.SiLU()) if expansion > 1 else ()
    body = *widen, *normed(wide, wide, kernel, stride, wide), nn.SiLU(), Excite(wide, cin // 4), *normed(wide, cout, 1)
    return Residual(*body) if stride == 1 and cin == cout else nn.Sequential(*body)


def efficientnet_b0(shape):
    stages = (16, 3, 1, 1), (24, 3, 2, 2), (40, 5, 2, 2), (80, 3, 2, 3), (112, 5, 1, 3), (192, 5, 2, 4), (320, 3, 1, 1)
    layers, cin = [*normed(shape[0], 32, 3, 2), nn.SiLU()], 32
    for cout, kernel, stride, repeats in stages:
        for index in range(repeats):
            layers.append(excited_block(cin, cout, kernel, 1 if index else stride, 1 if cout == 16 else 6))
            cin = cout
    features = nn.Sequential(*layers, *normed(cin, 1280, 1), nn.SiLU(), pooled())
    return named(features=features, fc=nn.Linear(1280, CLASSES))


class JointAttention(nn.Module):
    def __init__(self, tokens, width, heads):
        super().__init__()
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.joined, self.apart = (-1, tokens, width), (-1, tokens, 3, heads, width // heads)

    def forward(self, x):
        q, k, v = self.qkv(x).reshape(self.apart).permute(2, 0, 3, 1, 4).unbind(0)
        return self.out(attended(q, k, v, self.apart[-1]).transpose(1, 2).reshape(self.joined))


class Patches(nn.Module):
    """With a class token and positions."""

    def __init__(self, shape, width, side):
        super().__init__()
        self.tokens, self.project = shape[1] * shape[2] // side**2 + 1, nn.Conv2d(shape[0], width, side, side)
        self.first, self.positions = (nn.Parameter(torch.randn(1, n, width) / 50) for n in (1, self.tokens))

    def forward(self, x):
        patches = self.project(x).flatten(2).transpose(1, 2)
        return torch.cat([self.first.expand(x.shape[0], -1, -1), patches], 1) + self.positions


def vit_tiny(shape, width=192, heads=3, depth=4):
    layers = [Patches(shape, width, 16)]
    for _ in range(depth):
        layers += Residual(nn.LayerNorm(width), JointAttention(layers[0].tokens, width, heads)), Residual(*mlp(width))
    return named(features=nn.Sequential(*layers, nn.LayerNorm(width), Mean(1)), fc=nn.Linear(width, CLASSES))
