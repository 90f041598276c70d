"""Every gradient rule against PyTorch's gradients, over seeded random shapes and attributes."""

import os
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch_compare import check_gradients

SEEDS = int(os.environ.get("MSLITE_TEST_SEEDS", "4"))


class Probe(nn.Module):
    """Adds a parameter to the input, so that the gradient of the input is compared too."""

    def __init__(self, shape, function, *shapes):
        super().__init__()
        self.shape, self.function = shape, function
        self.shift = nn.Parameter(torch.randn(shape))
        self.others = nn.ParameterList(torch.randn(other) for other in shapes)

    def forward(self, x):
        return self.function(x + self.shift, *self.others)


def sizes(r, low=2, high=4):
    return [r.randint(1, 9) for _ in range(r.randint(low, high))]


def convolution(r, dimensions, kind):
    groups = {"plain": 1, "grouped": r.randint(2, 3), "depthwise": r.choice([2, 3, 8, 12, 17])}[kind]
    inputs, outputs = (1, r.choice([1, 1, 1, 2])) if kind == "depthwise" else (r.randint(1, 9), r.randint(1, 18))
    size, stride, dilation = (
        [r.choice(of) for _ in range(dimensions)] for of in ([1, 2, 3, 3, 5], [1, 1, 2, 3], [1, 1, 2])
    )
    if r.random() < 0.4:
        size, stride, dilation = [r.choice([1, 3])] * dimensions, [r.choice([1, 2])] * dimensions, [1] * dimensions
    padding = "same" if max(stride) == 1 and r.random() < 0.4 else [r.randint(0, 2) for _ in size]
    layer = (nn.Conv1d, nn.Conv2d)[dimensions - 1]
    image = [(k - 1) * d + r.randint(1, 12) for k, d in zip(size, dilation, strict=True)]
    conv = layer(inputs * groups, outputs * groups, size, stride, padding, dilation, groups, bias=r.random() < 0.7)
    return Probe([r.randint(1, 4), inputs * groups, *image], conv)


def transposed_convolution(r):
    size, stride = ([r.randint(1, most) for _ in range(2)] for most in (4, 3))
    padding, extra = [r.randint(0, (k - 1) // 2) for k in size], [r.randrange(n) for n in stride]
    layer = nn.ConvTranspose2d(r.randint(1, 9), r.randint(1, 18), size, stride, padding, extra, bias=r.random() < 0.7)
    return Probe([r.randint(1, 3), layer.in_channels, *sizes(r, 2, 2)], layer)


def resize(r):
    mode, n = r.choice([("nearest", 2), ("linear", 1), ("bilinear", 2), ("bilinear", 2)])
    how = r.choice([{"size": sizes(r, n, n)}, {"scale_factor": r.choice([1.5, 2])}])
    corners = None if mode == "nearest" else r.random() < 0.5
    return Probe(sizes(r, n + 2, n + 2), nn.Upsample(mode=mode, align_corners=corners, **how))


def pool(r, dimensions, kind):
    size = [r.randint(1, 4) for _ in range(dimensions)]
    options = {"stride": [r.randint(1, 3) for _ in size], "padding": [r.randint(0, k // 2) for k in size]}
    options["ceil_mode"] = r.random() < 0.5
    if kind == "Avg":
        options["count_include_pad"] = r.random() < 0.5
    layer = getattr(nn, f"{kind}Pool{dimensions}d")(size, **options)
    return Probe([r.randint(1, 3), r.randint(1, 11), *(k + r.randint(0, 7) for k in size)], layer)


def batch_norm(r):
    shape = [r.randint(4, 6), *sizes(r, 1, 3)]
    layer = nn.BatchNorm2d if len(shape) == 4 else nn.BatchNorm1d
    return Probe(shape, layer(shape[1], r.choice([1e-5, 1e-2]), r.choice([0.1, 0.7]), affine=r.random() < 0.8))


def layer_norm(r):
    shape = [*sizes(r, 1, 3), r.randint(3, 20)]
    axes = shape[r.randint(1, len(shape) - 1) :]
    return Probe(shape, nn.LayerNorm(axes, r.choice([1e-5, 0.1]), r.random() < 0.8, r.random() < 0.8))


def broadcast(r, function):
    shape = sizes(r, 2, 5)
    other = [r.choice([1, n]) for n in shape][r.randint(0, len(shape)) :]
    shape[1:] = [r.choice([1, n, n]) for n in shape[1:]]
    return Probe(shape, function if r.random() < 0.5 else lambda a, b: function(b, a), other)


def matmul(r):
    batch, (rows, depth, columns) = sizes(r, 0, 2), (r.choice([1, 2, 5, 8, 17, 33]) for _ in range(3))
    other = [r.choice([1, n, n]) for n in batch][r.randint(0, len(batch)) :]
    left, right = bool(batch) and r.random() < 0.5, r.random() < 0.5
    return Probe(
        [*batch, *[rows, depth][:: -1 if left else 1]],
        lambda a, b: (a.transpose(-1, -2) if left else a) @ (b.transpose(-1, -2) if right else b),
        [*other, *[depth, columns][:: -1 if right else 1]],
    )


def dense(r):
    shape = sizes(r)
    return Probe(shape, nn.Linear(shape[-1], r.choice([1, 3, 10, 40]), r.random() < 0.7))


def along(r, function):
    """`function(x, axis, seeded random)`, on an input whose axes are stored in another order."""
    shape, seed = [n + 2 for n in sizes(r)], r.random()
    axis, order = r.randrange(1, len(shape)), [0, *r.sample(range(1, len(shape)), len(shape) - 1)]
    axis -= r.choice([0, len(shape)])
    return Probe(shape, lambda x: function(x.permute(order), axis, random.Random(seed)))


def reduction(function):
    return lambda x, axis, r: function(x, list({axis % x.dim(), r.randrange(1, x.dim())}), r.random() < 0.5)


def padded(r, mode):
    pads, value = [r.randint(-1 if mode == "constant" else 0, 2) for _ in range(4)], r.random()
    return Probe([n + 2 for n in sizes(r, 4, 4)], lambda x: F.pad(x, pads, mode, value if mode == "constant" else None))


def sliced(x, axis, r):
    return x[(slice(None),) * (axis % x.dim()) + (slice(r.randint(0, 1), r.choice([None, -1, 2]), r.randint(1, 3)),)]


UNARY = {
    "relu": F.relu, "relu6": F.relu6, "leaky_relu": lambda x: F.leaky_relu(x, 0.2), "sigmoid": torch.sigmoid,
    "hard_sigmoid": F.hardsigmoid, "hard_swish": F.hardswish, "silu": F.silu, "tanh": torch.tanh, "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"), "elu": lambda x: F.elu(x, 0.7), "softplus": F.softplus,
    "mish": F.mish, "clamp": lambda x: x.clamp(-1, 2), "abs": torch.abs, "neg": torch.neg, "erf": torch.erf,
    "exp": lambda x: (x / 4).exp(), "log": lambda x: (x * x + 1).log(), "sqrt": lambda x: (x.abs() + 1).sqrt(),
    "rsqrt": lambda x: (x**2 + 1).rsqrt(), "cube": lambda x: x**3, "root": lambda x: (x.abs() + 1) ** 0.3,
    "where": lambda x: torch.where(x > 0.5, x, x * x),
}  # fmt: skip
BINARY = {
    "add": torch.add, "sub": torch.sub, "mul": torch.mul, "div": lambda a, b: a / (b * b + 1),
    "maximum": torch.maximum, "minimum": torch.minimum, "choice": lambda a, b: torch.where(a > b, a * 2, b),
}  # fmt: skip
ALONG = {
    "softmax": lambda x, axis, r: x.softmax(axis),
    "log_softmax": lambda x, axis, r: x.log_softmax(axis),
    "mean": reduction(torch.mean),
    "sum": reduction(torch.sum),
    "amax": reduction(torch.amax),
    "amin": reduction(torch.amin),
    "normalize": lambda x, axis, r: F.normalize(x, dim=axis),
    "flatten": lambda x, axis, r: x.flatten(1),
    "reshape": lambda x, axis, r: x.reshape(x.shape[0], -1, x.shape[axis]),
    "unsqueeze": lambda x, axis, r: x.unsqueeze(axis).tanh().transpose(1, -1).squeeze(),
    "concat": lambda x, axis, r: torch.cat([x, x.tanh(), x.sum(axis, keepdim=True)], axis),
    "stack": lambda x, axis, r: torch.stack([x, x.tanh()], axis),
    "split": lambda x, axis, r: torch.cat(x.split(2, axis)[:0:-1], axis),
    "slice": sliced,
    "select": lambda x, axis, r: x.select(axis, r.randint(-2, 2)),
    "flip": lambda x, axis, r: x.flip(axis),
    "index": lambda x, axis, r: x.index_select(axis, torch.tensor([2, 0, 2, 1])),
    "repeat": lambda x, axis, r: x.repeat(1, *(r.randint(1, 3) for _ in x.shape[1:])),
    "expand": lambda x, axis, r: x.mean(axis, keepdim=True).expand_as(x),
}
CASES = {
    **{name: lambda r, f=f: Probe(sizes(r), lambda x: f(x * 3)) for name, f in UNARY.items()},
    **{name: lambda r, f=f: broadcast(r, f) for name, f in BINARY.items()},
    **{name: lambda r, f=f: along(r, f) for name, f in ALONG.items()},
    **{f"pad_{mode}": lambda r, mode=mode: padded(r, mode) for mode in ("constant", "reflect", "replicate")},
    "dense": dense,
    "transposed_conv1d": lambda r: Probe([2, 3, r.randint(1, 9)], nn.ConvTranspose1d(3, 4, 4, r.randint(1, 3), 1)),
    "transposed_conv_twice": lambda r: Probe([2, 3, 2, 3], nn.Sequential(*[nn.ConvTranspose2d(3, 3, 2, 2)] * 2)),
    "selu": lambda r: Probe(sizes(r), F.selu),
    "pixel_shuffle": lambda r: Probe([2, 36, *sizes(r, 2, 2)], nn.PixelShuffle(r.randint(2, 3))),
    "norm_of_zeros": lambda r: Probe(sizes(r), lambda x: x + (x * 0).norm(dim=1, keepdim=True)),
    "amax_of_first": lambda r: Probe(sizes(r, 3, 4), lambda x: (x - 2).amax(0)),
    "einsum": lambda r: Probe(
        (n := sizes(r, 5, 5))[:4], lambda a, b: torch.einsum("bqhd,bkhd->bhqk", a, b), [n[0], n[4], *n[2:4]]
    ),
    "layer_norm": layer_norm,
    "batch_norm": batch_norm,
    "group_norm": lambda r: Probe([2, 6, *(n + 1 for n in sizes(r, 1, 2))], nn.GroupNorm(r.choice([1, 2, 3]), 6)),
    "prelu": lambda r: Probe([2, 5, *sizes(r, 0, 2)], nn.PReLU(r.choice([1, 5]))),
    "global_average": lambda r: Probe(sizes(r, 4, 4), nn.AdaptiveAvgPool2d(1)),
    "global_max": lambda r: Probe(sizes(r, 3, 3), nn.AdaptiveMaxPool1d(1)),
    "upsample": lambda r: Probe(sizes(r, 4, 4), nn.Upsample(scale_factor=r.randint(2, 3))),
}
# These have the most attributes, and kernels that take different paths by size.
WIDE_CASES = {
    "matmul": matmul,
    "transposed_conv": transposed_convolution,
    "resize": resize,
    **{
        f"{kind}_conv{n}d": lambda r, n=n, kind=kind: convolution(r, n, kind)
        for kind in ("plain", "grouped", "depthwise")
        for n in (1, 2)
    },
    **{f"{kind}Pool{n}d": lambda r, n=n, kind=kind: pool(r, n, kind) for kind in ("Max", "Avg") for n in (1, 2)},
}


@pytest.mark.parametrize(
    ("name", "seed"),
    [(name, seed) for name in CASES | WIDE_CASES for seed in range(SEEDS * (6 if name in WIDE_CASES else 1))],
)
def test_rule(name, seed, tmp_path):
    torch.manual_seed(seed)
    net = (CASES | WIDE_CASES)[name](random.Random(f"{name}{seed}"))
    check_gradients(net, [torch.randn(net.shape)], tmp_path, threads=2 if seed % 4 == 3 else 1)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_embedding(seed, tmp_path):
    torch.manual_seed(seed)
    r = random.Random(seed)
    net = nn.Embedding(r.randint(2, 12), r.randint(1, 9))
    check_gradients(net, [torch.randint(net.num_embeddings, sizes(r, 1, 3))], tmp_path)
