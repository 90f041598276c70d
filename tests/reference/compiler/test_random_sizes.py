"""Random PyTorch nets with a dynamic batch and length, or image size, against PyTorch at each size.

They have strides, pools, resizes, pads and recurrent layers. MSLITE_TEST_NETS sets how many there are.
"""

import contextlib
import functools
import io
import os
import random
import warnings

import numpy as np
import onnxruntime
import torch
import torch.nn.functional as F
from export.runners import in_litert
from torch import nn

import mslite_train as mt

NETS = int(os.environ.get("MSLITE_TEST_NETS", 8))
CHANNELS, LARGEST, BATCH = 3, 20, 4


class Apply(nn.Module):
    def __init__(self, name, function):
        super().__init__()
        self.name, self.function = name, function

    def extra_repr(self):
        return self.name

    def forward(self, x):
        return self.function(x)


class Skip(nn.Module):
    """Resizes what a branch gives to the size of its input, as a U-Net does."""

    def __init__(self, branch, mode):
        super().__init__()
        self.branch, self.mode = branch, mode

    def forward(self, x):
        return x + F.interpolate(self.branch(x), size=x.shape[2:], mode=self.mode)


class Recurrent(nn.Module):
    """Runs along the last axis. It gives every step, the last one, or the final states of its layers."""

    def __init__(self, draw):
        super().__init__()
        kind, self.result = draw.choice([nn.LSTM, nn.GRU, nn.RNN]), draw.choice(["steps", "steps", "last", "states"])
        flags = {name: draw.random() < 0.5 for name in ("batch_first", "bidirectional")}
        self.layers = kind(CHANNELS, 4, draw.choice([1, 1, 2]), **flags)
        self.back = nn.Linear(8 if flags["bidirectional"] and self.result != "states" else 4, CHANNELS)

    def extra_repr(self):
        return self.result

    def forward(self, x):
        batch_first = self.layers.batch_first
        steps, states = self.layers(x.transpose(1, 2) if batch_first else x.permute(2, 0, 1))
        y = steps if batch_first else steps.transpose(0, 1)
        if self.result == "states":
            y = (states[0] if isinstance(states, tuple) else states).transpose(0, 1)
        return self.back(y[:, -1:] if self.result == "last" else y).transpose(1, 2)


def random_layer(draw, rank):
    def layer(name, *arguments, **options):
        return getattr(nn, f"{name}{rank}d")(*arguments, **options)

    size, stride = draw.randint(2, 4), draw.randint(1, 3)
    pad, smooth = draw.randint(0, size // 2), "linear" if rank == 1 else "bilinear"
    mode, scale = draw.choice(["nearest", smooth]), draw.choice([2, 3, 0.5, 1.5])
    pad_mode = draw.choice(["constant", "reflect", "replicate"])
    corners = {"align_corners": draw.random() < 0.5} if mode == smooth else {}
    return draw.choice(
        [
            lambda: layer("Conv", CHANNELS, CHANNELS, size, stride, pad),
            lambda: layer("Conv", CHANNELS, CHANNELS, 3, 1, "same", dilation=stride),
            lambda: layer("Conv", CHANNELS, CHANNELS, size, stride, pad, groups=CHANNELS),
            lambda: layer("ConvTranspose", CHANNELS, CHANNELS, size, stride, pad // 2),
            lambda: layer("MaxPool", size, stride, pad, ceil_mode=draw.random() < 0.3),
            lambda: layer("AvgPool", size, stride, pad, count_include_pad=draw.random() < 0.5),
            lambda: Apply(f"{mode} {scale} {corners}", lambda x: F.interpolate(x, None, scale, mode, **corners)),
            lambda: Apply(pad_mode, lambda x: F.pad(x, (1, 2) * rank, pad_mode)),
            lambda: Apply("strided slice", lambda x: x[..., pad :: stride + 1]),
            lambda: Apply("last entries", lambda x: x[..., -5:]),
            lambda: Apply("first entries", lambda x: x[..., :7]),
            lambda: Apply("flip", lambda x: x.flip(-1)),
            lambda: Apply("over the length", lambda x: x.cumsum(-1) / x.shape[-1]),
            lambda: Skip(layer("Conv", CHANNELS, CHANNELS, 3, 2, 1), mode),
        ]
    )()


def random_net(seed):
    """Return a net that takes its largest input, and that input's shape. Every other net has a recurrent layer."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    while True:
        rank = draw.choice([1, 2]) if seed % 2 else 1
        layers = [random_layer(draw, rank) for _ in range(draw.randint(1, 3))]
        if seed % 2 == 0:
            layers.insert(draw.randint(0, len(layers)), Recurrent(draw))
        net = nn.Sequential((nn.Conv1d if rank == 1 else nn.Conv2d)(CHANNELS, CHANNELS, 1), *layers)
        largest = (BATCH, CHANNELS, *[LARGEST] * rank)
        with contextlib.suppress(RuntimeError):
            if net(torch.rand(largest)).numel():
                return net, largest


def exported(net, shape):
    axes = {"x": {0: "batch", **{axis: f"side{axis}" for axis in range(2, len(shape))}}}
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(net, (torch.rand(shape),), file, dynamo=False, input_names=["x"], dynamic_axes=axes)
    return file.getvalue()


def refusals_of(seed):
    """Check each size that the model takes, and return the errors for those that only PyTorch takes."""
    net, largest = random_net(seed)
    model = mt.TrainModel(
        mt.make_trainable(exported(net, largest), loss="mse", batch_size=BATCH, input_shapes={"x": largest}), threads=1
    )
    session = onnxruntime.InferenceSession(model.export_bytes(format="onnx", in_place=False))
    exports = {
        "ONNX": lambda x: session.run(None, {"x": x}),
        "TFLite": functools.partial(in_litert, model.export_bytes(format="tflite")),
    }
    refusals = []
    for size in [*range(1, LARGEST + 1), 67]:
        x = torch.randn(size % BATCH + 1, CHANNELS, *[size, size * 7 % LARGEST + 1][: len(largest) - 2])
        net.zero_grad()
        try:
            y = net(x)
        except RuntimeError:
            continue
        if not y.numel() or not y.isfinite().all():
            continue
        labels = torch.randn_like(y)
        F.mse_loss(y, labels).backward()
        where = f"{tuple(x.shape)} through {net}"
        for kind, run in exports.items():
            try:
                (from_export,) = run(x.numpy())
            except Exception as error:
                refusals.append(f"the {kind} export of {where}: {error}")
            else:
                np.testing.assert_allclose(from_export, y.detach(), atol=1e-4, err_msg=f"{kind}, {where}")
        if size > LARGEST:
            continue
        try:
            gradients = model.gradients(x.numpy(), labels.numpy())
        except mt.InputError as error:
            refusals.append(f"{where}: {error}")
            continue
        np.testing.assert_allclose(model.predict(x.numpy()), y.detach(), atol=1e-4, err_msg=where)
        expected = {name: parameter.grad.numpy() for name, parameter in net.named_parameters()}
        for name in expected.keys() & gradients.keys():
            np.testing.assert_allclose(gradients[name], expected[name], 1e-3, 1e-4, err_msg=f"{name}, {where}")
        # The exporter renames and rearranges a recurrent layer's weights, so those are compared as sorted numbers.
        got, wanted = (np.sort(np.concatenate([*map(np.ravel, side.values())])) for side in (gradients, expected))
        np.testing.assert_allclose(got, wanted, 1e-3, 1e-4, err_msg=where)
    return refusals


def test_no_size_is_wrong_and_nearly_all_are_taken():
    refused = {seed: errors for seed in range(NETS) if (errors := refusals_of(seed))}
    print(
        f"{NETS - len(refused)} of {NETS} nets take every size", *(errors[-1] for errors in refused.values()), sep="\n"
    )
    assert len(refused) <= 0.05 * NETS
