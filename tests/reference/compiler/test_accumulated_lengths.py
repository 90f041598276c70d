"""Accumulated steps of several lengths, against one batch of all their positions in PyTorch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch_compare import assert_close, export

import mslite_train as mt

ROWS, LENGTHS, BY_CLASS = 3, (2, 9, 5), [0.2, 1.0, 3.0, 0.5]


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.tags, self.numbers = nn.Linear(6, 7), nn.Linear(7, 4), nn.Linear(7, 2)

    def forward(self, x):
        hidden = self.body(x).tanh()
        return self.tags(hidden), self.numbers(hidden)


@pytest.mark.parametrize("by_class", [None, BY_CLASS])
@pytest.mark.parametrize("outputs", [["tags"], ["numbers"], ["tags", "numbers"]], ids="+".join)
def test_each_position_weighs_as_in_one_batch(outputs, by_class, tmp_path):
    torch.manual_seed(0)
    net, names = Tagger(), ["tags", "numbers"]
    features = [torch.randn(ROWS, length, 6) for length in LENGTHS]
    labels = {
        "tags": [torch.randint(4, x.shape[:2]).masked_fill(x[..., 0] > 0.5, -100) for x in features],
        "numbers": [torch.randn(*x.shape[:2], 2) for x in features],
    }
    axes = {"x0": {0: "batch", 1: "length"}}
    path = export(net, [features[1]], tmp_path / "net.onnx", outputs=names, dynamic_axes=axes)
    losses = {"tags": mt.losses.CrossEntropy(weight=by_class), "numbers": "mse"}
    data = mt.make_trainable(
        path,
        loss={name: losses[name] for name in outputs},
        optimizer=mt.SGD(0.5),
        batch_size=ROWS,
        input_shapes={"x0": (ROWS, max(LENGTHS), 6)},
    )
    batches = [[x.numpy() for x in batch] for batch in zip(features, *(labels[name] for name in outputs), strict=True)]
    with mt.TrainModel(data) as model:
        history = model.fit(batches, accumulate=len(LENGTHS))
        found = model.get_weights(trainable=True)

    def positions(tensors):
        return torch.cat([tensor.flatten(0, 1) for tensor in tensors])

    tags, numbers = net(positions(features))
    terms = {
        "tags": F.cross_entropy(tags, positions(labels["tags"]), torch.tensor(by_class) if by_class else None),
        "numbers": F.mse_loss(numbers, positions(labels["numbers"])),
    }
    loss = sum(terms[name] for name in outputs)
    loss.backward()
    torch.optim.SGD(net.parameters(), 0.5).step()
    assert_close(np.array(history["loss"][0]), loss, 1e-5)
    assert "body.weight" in found
    for name, value in found.items():
        assert_close(value, net.state_dict()[name], 1e-5, name)
