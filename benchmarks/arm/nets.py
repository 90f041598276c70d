"""The small nets whose Arm instructions are counted, in PyTorch. `python -m arm.nets` writes their ONNX files.

The files hold no weights, which have no effect on a count. So they are small, and CI needs no PyTorch.
"""

from pathlib import Path

import onnx
import torch
from comparison.catalog import CLASSES
from comparison.torch_families import Recurrent
from comparison.torch_nets import Mean, Residual, conv_norm, global_pool, inverted_block, relu, relu6
from torch import nn


def resnet(widths):
    layers = [*conv_norm(3, widths[0], 3), relu()]
    for before, width in zip((widths[0], *widths), widths, strict=False):
        stride = width // before
        body = *conv_norm(before, width, 3, stride), relu(), *conv_norm(width, width, 3)
        layers += Residual(*body, shortcut=conv_norm(before, width, 1, stride) if stride > 1 else ()), relu()
    return nn.Sequential(*layers, global_pool(), nn.Linear(widths[-1], CLASSES))


def inverted_residuals():
    blocks = [inverted_block(*sizes, expansion=4) for sizes in ((16, 16, 1), (16, 24, 2), (24, 24, 1))]
    return nn.Sequential(*conv_norm(3, 16, 3, 2), relu6(), *blocks, global_pool(), nn.Linear(24, CLASSES))


def transformer(width, **options):
    layers = [nn.TransformerEncoderLayer(width, 4, 2 * width, batch_first=True, **options) for _ in range(2)]
    return nn.Sequential(*layers, Mean(1), nn.Linear(width, CLASSES))


# Each net's builder, and the shape of one sample.
NETS = {
    "resnet": (lambda: resnet((16, 32, 64)), (3, 16, 16)),
    "inverted": (inverted_residuals, (3, 32, 32)),
    "transformer": (lambda: transformer(64, dropout=0), (32, 64)),
    "lstm": (lambda: Recurrent(nn.LSTM, (32, 16), 64), (32, 16)),
}


def export(name, folder):
    build, shape = NETS[name]
    net = build()
    for weight in net.state_dict().values():  # The exporter would merge equal weights.
        weight.copy_(torch.rand(weight.shape))
    path = folder / f"{name}.onnx"
    options = {"do_constant_folding": not isinstance(net, nn.Sequential), "opset_version": 20, "dynamo": False}
    torch.onnx.export(net, (torch.zeros(1, *shape),), path, input_names=["x"], **options)
    model = onnx.load(path)
    for weight in model.graph.initializer:
        if weight.data_type == onnx.TensorProto.FLOAT:
            weight.ClearField("raw_data")
    onnx.save(model, path)


if __name__ == "__main__":
    for net_name in NETS:
        export(net_name, Path(__file__).parent)
