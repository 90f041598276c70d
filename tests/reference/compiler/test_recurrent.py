"""Recurrent layers with a dynamic length and batch size train as PyTorch's do, at every length up to the largest."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch_compare import assert_close, export

import mslite_train as mt

LARGEST = 3, 9, 4


class Net(nn.Module):
    def __init__(self, layer, read):
        super().__init__()
        self.layer, self.read = layer, read

    def forward(self, x):
        return self.read(*self.layer(x))


NETS = {
    "last step": lambda: Net(nn.LSTM(4, 5, batch_first=True), lambda sequence, _: sequence[:, -1]),
    "every result": lambda: Net(
        nn.LSTM(4, 17, 2, batch_first=True, bidirectional=True),
        lambda sequence, states: sequence[..., :17] + (states[0][1] * states[1][2])[:, None],
    ),
    "both ends": lambda: Net(
        nn.GRU(4, 8, batch_first=True, bidirectional=True), lambda sequence, _: sequence[:, 0] - sequence[:, -1]
    ),
    "relu": lambda: Net(nn.RNN(4, 6, nonlinearity="relu", bias=False, batch_first=True), lambda _, state: state[0]),
}


@pytest.mark.parametrize("name", NETS)
def test_each_length_follows_pytorch(name, tmp_path):
    torch.manual_seed(0)
    net = NETS[name]()
    axes = {"x0": {0: "batch", 1: "time"}}
    path = export(net, [torch.randn(LARGEST)], tmp_path / "net.onnx", dynamic_axes=axes)
    data = mt.make_trainable(path, loss="mse", optimizer=mt.SGD(0.5), batch_size=3, input_shapes={"x0": LARGEST})
    optimizer = torch.optim.SGD(net.parameters(), 0.5)
    with mt.TrainModel(data) as tuned, mt.TrainModel(data, tune=False) as untuned:
        for samples, length in (3, 9), (2, 4), (1, 1), (3, 8), (1, 9):
            x = torch.randn(samples, length, 4)
            output = net(x)
            target = torch.randn_like(output)
            loss = F.mse_loss(output, target)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            for model in tuned, untuned:
                assert_close(model.predict(x.numpy()), output, 1e-4)
                assert_close(np.array(model.step(x.numpy(), target.numpy())), loss, 1e-4)
                weights = model.get_weights()
                for key, parameter in net.named_parameters():
                    assert_close(weights[key], parameter, 1e-4, key)
