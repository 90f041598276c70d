"""Nets of torchvision, timm and transformers, and the operators that such nets use, against PyTorch."""

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
import transformers
from torch import nn
from torch_compare import assert_close, export, follow
from torchvision.models.efficientnet import MBConvConfig

import mslite_train as mt


class Net(nn.Module):
    def __init__(self, run, **parts):
        super().__init__()
        self.run = run
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.run(self, x)


def dinov2():
    """Its position embedding is for 56 by 56, and is resized bicubically."""
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 56, "num_labels": 3}
    body = transformers.Dinov2ForImageClassification(transformers.Dinov2Config(**sizes))
    return Net(lambda net, x: net.body(x).logits, body=body), torch.randn(4, 3, 42, 70), (4,), 0.02


def deeplabv3():
    body = torchvision.models.segmentation.deeplabv3_mobilenet_v3_large(weights_backbone=None, num_classes=3)
    return Net(lambda net, x: net.body(x)["out"], body=body), torch.randn(4, 3, 64, 64), (4, 64, 64), 1e-4


def ghostnet():
    return timm.create_model("ghostnet_050", num_classes=3), torch.randn(8, 3, 64, 64), (8,), 1e-5


def qwen2():
    """Rows have padding on the left, so some attention is masked throughout, and on the right."""
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 50, "num_labels": 3}
    config = transformers.Qwen2Config(**sizes, num_attention_heads=4, num_key_value_heads=2, pad_token_id=0)
    body, tokens = transformers.Qwen2ForSequenceClassification(config), torch.randint(1, 50, (4, 9))
    tokens[0, :3] = tokens[1, 5:] = 0
    return Net(lambda net, x: net.body(x, attention_mask=x != 0, use_cache=False).logits, body=body), tokens, (4,), 0.05


def efficientnet():
    """It has stochastic depth, which keeps almost every row here."""
    net = torchvision.models.EfficientNet([MBConvConfig(1, 3, 1, 8, 8, 3)], 0, 1e-6, num_classes=3)
    return net, torch.randn(4, 3, 16, 16), (4,), 0.02


def around(function):
    def make():
        parts = {"first": nn.Conv2d(2, 4, 1), "head": nn.LazyLinear(3)}
        net, x = Net(lambda net, x: net.head(function(net.first(x)).flatten(1)), **parts), torch.randn(4, 2, 6, 6)
        net(x)
        return net, x, (4,), 0.02

    return make


def rotated(x):
    grid = F.affine_grid(x.mean(3)[:, :2, :3] + torch.eye(2, 3), [4, 4, 5, 5], align_corners=False)
    return F.grid_sample(x, grid, align_corners=False)


OPERATORS = {
    "grid_sample": rotated,
    "bicubic": lambda x: F.interpolate(x, (9, 4), mode="bicubic"),
    "antialias": lambda x: F.interpolate(x, (3, 4), mode="bilinear", antialias=True),
    "dilated_pool": lambda x: F.max_pool2d(x, 2, 1, 1, 2),
    "trigonometry": lambda x: x.atan() + (x.tanh() * 0.9).asin() + x.tanh().tan() + x.cos(),
    "steps": lambda x: x.sign() * x + x.round(),
    "cumsum": lambda x: x.cumsum(2).logsumexp(3),
    "top_k": lambda x: x.topk(2, 1, largest=False)[0],
    "gather": lambda x: x.gather(3, x.argmin(3, keepdim=True)),
    "scatter": lambda x: torch.zeros_like(x).scatter_add(1, x.topk(2, 2)[1] % 4, x[:, :, :2]),
    "assignment": lambda x: x.slice_scatter(x[:, :2] * 2, 1, 1, 3),
    "attention": lambda x: F.scaled_dot_product_attention(x, x[:, :2], x[:, 2:], is_causal=True, enable_gqa=True),
    "norms": lambda x: F.rms_norm(F.group_norm(x, 2), [6]),
}
CASES = {
    **{make.__name__: (make, {}) for make in (dinov2, deeplabv3, ghostnet, qwen2, efficientnet)},
    **{name: (around(function), {"opset_version": 23}) for name, function in OPERATORS.items()},
}


@pytest.mark.parametrize("name", CASES)
def test_training_follows_pytorch(name, tmp_path):
    torch.manual_seed(0)
    net, x, label_shape, rate = CASES[name][0]()
    for module in net.modules():  # Its masks would differ.
        if isinstance(module, nn.Dropout):
            module.p = 0
        if hasattr(module, "drop_rate"):
            module.drop_rate = 0
    path, labels = export(net, [x], tmp_path / "net.onnx", dynamo=True, **CASES[name][1]), torch.randint(3, label_shape)
    with mt.TrainModel(mt.make_trainable(path, optimizer=mt.SGD(rate), batch_size=len(x))) as model:
        start = F.cross_entropy(net.train()(x), labels).item()
        net.load_state_dict({key: torch.tensor(value) for key, value in model.get_weights().items()}, strict=False)
        gap = follow(model, net, torch.optim.SGD(net.parameters(), rate), [(x, labels)] * 5)
        assert_close(mt.Model(model.export_bytes()).predict(x.numpy()), net.eval()(x), 2e-3)
        fall = start - F.cross_entropy(net.train()(x), labels).item()
    print(f"\n{name}: the loss falls by {fall:.1e}, and the two differ by {gap:.1e}")
    assert gap < min(1e-3, fall / 20)
