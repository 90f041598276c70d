"""The nets that docs/accuracy.md lists for the official library. Run it under MSLITE_HOME too, with -s for the gaps."""

import pytest
import torch
import transformers
from reference_nets import NETS, Bert, Inverted, ResNet18, UNet, unit
from torch import nn
from torch_compare import assert_close, export, follow, statistics

import mslite_train as mt

ROWS = 8


class Lstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.fc = nn.LSTM(4, 12, batch_first=True), nn.Linear(12, 10)

    def forward(self, x):
        return self.fc(self.lstm(x)[0][:, -1])


def images(*shape):
    return lambda: [torch.randn(ROWS, *shape)]


def text():
    return torch.randint(50, (ROWS, 12)), (torch.arange(12) < torch.randint(3, 13, (ROWS, 1))).long()


def pooled(width):
    return nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10)


CASES = {
    "mlp": (lambda: nn.Sequential(nn.Linear(9, 24), nn.LayerNorm(24), nn.GELU(), nn.Linear(24, 10)), images(9)),
    "transformer": (NETS["transformer"][0], lambda: text()[:1]),
    "bert": (lambda: Bert(transformers.BertForSequenceClassification), text),
    "class token": (NETS["vision_transformer"][0], images(3, 8, 12)),
    "lstm": (Lstm, images(7, 4)),
    "cnn": (
        lambda: nn.Sequential(unit(3, 8, 3, activation=nn.ReLU), nn.MaxPool2d(2), unit(8, 16, 3), *pooled(16)),
        images(3, 16, 16),
    ),
    "depthwise": (
        lambda: nn.Sequential(unit(3, 8, 3, 2), Inverted(8, 24, 8, 3, 1, nn.Hardswish, True), *pooled(8)),
        images(3, 16, 16),
    ),
    "unet": (UNet, images(3, 16, 16)),
    "resnet18": (ResNet18, images(3, 64, 64)),
    "resnet18 head": (ResNet18, images(3, 64, 64)),
}


@pytest.mark.parametrize("adam", [False, True], ids=["sgd", "adam"])
@pytest.mark.parametrize("name", CASES)
def test_it_follows_pytorch_and_exports(name, adam, tmp_path):
    torch.manual_seed(0)
    make, inputs = CASES[name]
    path = export(net := make(), inputs(), tmp_path / "net.onnx", dynamic=True)
    frozen = name.endswith("head")
    trained = (net.fc if frozen else net).parameters()
    rate = (1e-4 if name == "resnet18" else 0.02) / (10 if adam else 1)
    ours, theirs = mt.SGD(rate, momentum=0.9), lambda: torch.optim.SGD(trained, rate, momentum=0.9)
    if adam:
        ours, theirs = mt.Adam(rate, eps=1e-4), lambda: torch.optim.Adam(trained, rate, eps=1e-4)
    data = mt.make_trainable(path, optimizer=ours, batch_size=ROWS, trainable="fc.*" if frozen else None)
    with mt.TrainModel(data) as model:
        model.set_weights(statistics(net))
        batches = [(*inputs(), torch.randint(10, model.inputs[-1].shape)) for _ in range(6)]
        gap = follow(model, net.train(not frozen), theirs(), batches)
        print(f"\n{name}: the losses differ by {gap:.1e}")
        assert gap < (1e-3 if name == "resnet18" else 2e-5)
        x = inputs()
        arrays, wanted = [part.numpy() for part in x], net.eval()(*x)
        assert_close(model.predict(*arrays), wanted, 1e-3, "predict")
        with mt.Model(model.export_bytes()) as exported:
            assert_close(exported.predict(*arrays), wanted, 1e-3, "export")
