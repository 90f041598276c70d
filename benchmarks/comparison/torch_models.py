"""The PyTorch model of each net of the catalog."""

from functools import partial

from torch import nn

from comparison import torch_families, torch_nets

BUILDERS = {
    "mlp": torch_nets.mlp,
    "lenet": torch_nets.lenet,
    "mobile": torch_nets.mobile,
    "mobilenet_v2": torch_nets.mobilenet_v2,
    "resnet18": torch_nets.resnet18,
    "transformer": torch_nets.transformer,
    "head": torch_nets.resnet18,
    "convnext": torch_families.convnext_atto,
    "efficientnet": torch_families.efficientnet_b0,
    "vit": torch_families.vit_tiny,
    "lstm": partial(torch_families.Recurrent, nn.LSTM),
    "gru": partial(torch_families.Recurrent, nn.GRU),
    "long_lstm": partial(torch_families.Recurrent, nn.LSTM),
}


def build(net):
    model = BUILDERS[net.name](net.shape).train(not net.head_only)
    for name, parameter in model.named_parameters():
        parameter.requires_grad = net.trains(name)
    return model
