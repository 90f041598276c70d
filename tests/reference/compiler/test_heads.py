"""New heads, against the same head put on in PyTorch."""

import numpy as np
import pytest
import torch
import transformers
from reference_nets import Bert, Transformer
from torch import nn
from torch_compare import assert_close, export, follow

import mslite_train as mt

ROWS = 4


class Padded(Transformer):
    """The mask is worked out from the tokens."""

    def forward(self, tokens):
        return self.encoder(self.embedding(tokens) + self.position, src_key_padding_mask=tokens == 0)


class Headed(nn.Module):
    def __init__(self, body, pool, weights):
        super().__init__()
        self.body, self.pool, self.head = body, pool, nn.Linear(*weights["head.weight"].shape[::-1])
        self.head.load_state_dict({name: torch.tensor(weights[f"head.{name}"]) for name in ("weight", "bias")})

    def forward(self, *inputs):
        return self.head(self.pool(self.body(*inputs), *inputs))


def text():
    mask = (torch.arange(12) < torch.randint(2, 13, (ROWS, 1))).long()
    return torch.randint(1, 50, (ROWS, 12)) * mask, mask


def masked_mean(hidden, tokens, *_):
    return (hidden * (tokens > 0)[..., None]).sum(1) / (tokens > 0).sum(1, keepdim=True)


ENCODERS = {
    "bert": (lambda: Bert(transformers.BertModel, add_pooling_layer=False), text, masked_mean),
    "padded": (Padded, lambda: text()[:1], masked_mean),
    "pixels": (
        lambda: nn.Sequential(nn.Conv2d(3, 5, 3, bias=False), nn.BatchNorm2d(5), nn.ReLU(), nn.MaxPool2d(2)),
        lambda: [torch.randn(ROWS, 3, 12, 12)],
        lambda maps, _: maps.mean((2, 3)),
    ),
}


@pytest.mark.parametrize("dynamo", [False, True], ids=["older", "newer"])
@pytest.mark.parametrize("name", ENCODERS)
def test_an_encoder_gets_a_head_on_the_mean_of_its_real_tokens(name, dynamo, tmp_path):
    torch.manual_seed(0)
    make, inputs, pool = ENCODERS[name]
    path = export(body := make(), inputs(), tmp_path / "net.onnx", dynamo=dynamo)
    with mt.TrainModel(mt.make_trainable(path, num_classes=3, optimizer=mt.SGD(0.1), batch_size=ROWS)) as model:
        net = Headed(body, pool, model.get_weights())
        batches = [(*inputs(), torch.randint(3, (ROWS,))) for _ in range(5)]
        assert follow(model, net, torch.optim.SGD(net.parameters(), 0.1), batches) < 1e-5


def test_a_kept_head_goes_on_from_the_old_classes(tmp_path):
    torch.manual_seed(0)
    net, x = nn.Sequential(nn.Linear(5, 6), nn.ReLU(), nn.Linear(6, 3)), torch.randn(ROWS, 5)
    path = export(net, [x], tmp_path / "net.onnx")
    data = mt.make_trainable(path, num_classes=5, keep_head=True, optimizer=mt.SGD(0.1), batch_size=ROWS)
    with mt.TrainModel(data) as model:
        assert_close(model.predict(x.numpy())[:, :3], net(x), 1e-5)
        net[2] = nn.Linear(6, 5)
        net.load_state_dict({name: torch.tensor(value) for name, value in model.get_weights().items()})
        assert np.ptp(model.get_weights()["2.weight"][3:]) > 0
        batches = [(torch.randn(ROWS, 5), torch.randint(5, (ROWS,))) for _ in range(5)]
        assert follow(model, net, torch.optim.SGD(net.parameters(), 0.1), batches) < 1e-5
