"""Published architectures beyond plain convolutions, in PyTorch: recurrent nets, ConvNeXt, EfficientNet and ViT."""

import torch
from torch import nn

from comparison.catalog import CLASSES
from comparison.torch_nets import Mean, Residual, attend, conv_norm, global_pool, named_sequence


class Recurrent(nn.Module):
    def __init__(self, kind, shape, width=96):
        super().__init__()
        self.cell = kind(shape[1], width, batch_first=True)
        self.fc = nn.Linear(width, CLASSES)

    def forward(self, x):
        sequence, _ = self.cell(x)
        return self.fc(sequence[:, -1])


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
    layers = [nn.Conv2d(shape[0], 40, 4, 4), *channels_last(nn.LayerNorm(40))]
    in_channels = 40
    for width, depth in (40, 2), (80, 2), (160, 6), (320, 2):
        if width != in_channels:
            layers += *channels_last(nn.LayerNorm(in_channels)), nn.Conv2d(in_channels, width, 2, 2)
        for _ in range(depth):
            mixer = nn.Conv2d(width, width, 7, padding=3, groups=width)
            layers.append(Residual(mixer, *channels_last(*mlp(width), Scale(width))))
        in_channels = width
    return named_sequence(
        features=nn.Sequential(*layers, global_pool(), nn.LayerNorm(in_channels)), fc=nn.Linear(in_channels, CLASSES)
    )


class SqueezeExcite(nn.Module):
    def __init__(self, width, narrow):
        super().__init__()
        self.gate = nn.Sequential(nn.Conv2d(width, narrow, 1), nn.SiLU(), nn.Conv2d(narrow, width, 1), nn.Sigmoid())

    def forward(self, x):
        return x * self.gate(x.mean((2, 3), keepdim=True))


def mbconv_block(in_channels, out_channels, kernel, stride, expansion):
    hidden_channels = in_channels * expansion
    expand_layers = (*conv_norm(in_channels, hidden_channels, 1), nn.SiLU()) if expansion > 1 else ()
    body = (
        *expand_layers,
        *conv_norm(hidden_channels, hidden_channels, kernel, stride, hidden_channels),
        nn.SiLU(),
        SqueezeExcite(hidden_channels, in_channels // 4),
        *conv_norm(hidden_channels, out_channels, 1),
    )
    return Residual(*body) if stride == 1 and in_channels == out_channels else nn.Sequential(*body)


def efficientnet_b0(shape):
    # Each stage is (output channels, kernel size, stride of its first block, number of blocks).
    stages = (16, 3, 1, 1), (24, 3, 2, 2), (40, 5, 2, 2), (80, 3, 2, 3), (112, 5, 1, 3), (192, 5, 2, 4), (320, 3, 1, 1)
    layers = [*conv_norm(shape[0], 32, 3, 2), nn.SiLU()]
    in_channels = 32
    for out_channels, kernel, stride, repeats in stages:
        expansion = 1 if out_channels == 16 else 6
        for index in range(repeats):
            layers.append(mbconv_block(in_channels, out_channels, kernel, stride if index == 0 else 1, expansion))
            in_channels = out_channels
    features = nn.Sequential(*layers, *conv_norm(in_channels, 1280, 1), nn.SiLU(), global_pool())
    return named_sequence(features=features, fc=nn.Linear(1280, CLASSES))


class JointAttention(nn.Module):
    def __init__(self, tokens, width, heads):
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.merged_shape = (-1, tokens, width)
        self.per_head_shape = (-1, tokens, 3, heads, width // heads)

    def forward(self, x):
        q, k, v = self.qkv(x).reshape(self.per_head_shape).permute(2, 0, 3, 1, 4).unbind(0)
        return self.out(attend(q, k, v, self.per_head_shape[-1]).transpose(1, 2).reshape(self.merged_shape))


class Patches(nn.Module):
    """Embeds an image's patches as tokens, puts a class token before them, and adds position embeddings."""

    def __init__(self, shape, width, side):
        super().__init__()
        self.tokens = shape[1] * shape[2] // side**2 + 1
        self.project = nn.Conv2d(shape[0], width, side, side)
        self.first = nn.Parameter(torch.randn(1, 1, width) / 50)
        self.positions = nn.Parameter(torch.randn(1, self.tokens, width) / 50)

    def forward(self, x):
        patches = self.project(x).flatten(2).transpose(1, 2)
        return torch.cat([self.first.expand(x.shape[0], -1, -1), patches], 1) + self.positions


def vit_tiny(shape, width=192, heads=3, depth=4):
    layers = [Patches(shape, width, 16)]
    for _ in range(depth):
        layers += Residual(nn.LayerNorm(width), JointAttention(layers[0].tokens, width, heads)), Residual(*mlp(width))
    return named_sequence(features=nn.Sequential(*layers, nn.LayerNorm(width), Mean(1)), fc=nn.Linear(width, CLASSES))
