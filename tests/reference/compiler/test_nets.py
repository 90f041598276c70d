"""Whole nets from both exporters: ten SGD steps, then the statistics and the export. `pytest -s` prints the gaps."""

import numpy as np
import pytest
import torch
from reference_nets import NETS
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval
from torch_compare import assert_close, export, follow

import mslite_train as mt

ROWS = 8
# With batch norms in training mode, these magnify rounding: at higher rates PyTorch's float32 leaves its own float64.
SENSITIVE = {"resnet18": 1e-4, "mobilenet_v2": 3e-6, "mobilenet_v3_small": 1e-3}


def rows_of(name, count):
    shape = NETS[name][1]
    return torch.randint(50, (count, *shape)) if shape == (12,) else torch.randn(count, *shape)


def fold_norms(net):
    """What the exporters do by default."""
    for module in list(net.modules()):
        children = list(module.named_children())
        for (first, convolution), (second, norm) in zip(children, children[1:], strict=False):  # noqa: RUF007
            if isinstance(norm, nn.BatchNorm1d | nn.BatchNorm2d):
                setattr(module, first, fuse_conv_bn_eval(convolution.eval(), norm.eval()))
                setattr(module, second, nn.Identity())
    return net.requires_grad_()


@pytest.mark.parametrize("keep", [False, True], ids=["defaults", "kept"])
@pytest.mark.parametrize("dynamo", [False, True], ids=["older", "newer"])
@pytest.mark.parametrize("name", NETS)
def test_training_follows_pytorch(name, dynamo, keep, tmp_path):
    torch.manual_seed(0)
    net = NETS[name][0]()
    # The defaults get the hardest case, a fixed batch of one.
    path = export(net, [rows_of(name, 2 if keep else 1)], tmp_path / "net.onnx", dynamo=dynamo, keep=keep, dynamic=keep)
    net = net if keep else fold_norms(net)
    if keep and not dynamo:  # Tracing in training mode has moved the statistics by one batch.
        with mt.TrainModel(mt.make_trainable(path, batch_size=1)) as model:
            moved = {key: torch.tensor(value) for key, value in model.get_weights().items() if "running_" in key}
        net.load_state_dict(moved, strict=False)
    x = rows_of(name, 3)
    with mt.Model(mt.convert(path)) as converted:
        assert [info.name for info in converted.inputs + converted.outputs] == ["x0", "y"]
        assert_close(converted.predict(x.numpy()), net.eval()(x), 1e-4, "converted")

    rate = SENSITIVE.get(name, 0.02) if keep else 0.02
    with mt.TrainModel(mt.make_trainable(path, optimizer=mt.SGD(rate, momentum=0.9), batch_size=ROWS)) as model:
        start = model.get_weights()
        batches = [(rows_of(name, ROWS), torch.randint(10, (ROWS,))) for _ in range(10)]
        gap = follow(model, net.train(), torch.optim.SGD(net.parameters(), rate, momentum=0.9), batches)
        print(f"\n{name} dynamo={dynamo} keep={keep}: the losses differ by {gap:.1e}")
        assert gap < 2e-3
        weights, trained = model.get_weights(), model.get_weights(trainable=True)
        assert sum(map(np.size, trained.values())) == sum(p.numel() for p in net.parameters())
        if keep:
            known = {key: value.numpy() for key, value in net.state_dict().items()}
            for key, value in weights.items():
                assert_close(value, known[key], 5e-3, key)
            # At a small rate the weights would be close even if they had not moved.
            ours, theirs = ([(end[key] - start[key]).ravel() for key in trained] for end in (weights, known))
            assert np.linalg.norm(np.concatenate(ours) - np.concatenate(theirs)) < 0.1 * np.linalg.norm(
                np.concatenate(theirs)
            )
        data = model.export_bytes()
    wanted = net.eval()(x)
    with mt.Model(data) as exported:
        for size in (ROWS, 1, 5):
            exported.resize(size)
            assert_close(exported.predict(x.numpy()), wanted, 2e-3, f"export at {size} rows")
