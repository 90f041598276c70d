"""The fine-tuning of examples/finetune_resnet.py, here and in PyTorch, with the same head and the same batches."""

import finetune_resnet as example
import numpy as np
import torch
from export.runners import RUNNERS
from reference_nets import ResNet18
from resnet_onnx import resnet18
from sklearn.datasets import load_sample_images
from torch_compare import follow

import mslite_train as mt


def test_pretrained_resnet_learns_as_in_pytorch():
    torch.manual_seed(0)
    weights, (x, x_test, y, y_test) = example.pretrained_weights(), map(torch.tensor, example.split_digits())
    with mt.TrainModel(example.make_training_model(weights)) as model:
        head = {name: value for name, value in model.get_weights().items() if name.startswith("fc.")}
        net = ResNet18()
        net.load_state_dict({name: torch.tensor(value) for name, value in (weights | head).items()})
        net.eval().requires_grad_(False)
        learning = torch.nn.ModuleList([net.get_submodule(example.LAST_BLOCK), net.fc])
        optimizer = torch.optim.Adam(learning.train().requires_grad_().parameters(), example.LEARNING_RATE)
        orders = (torch.randperm(len(x)).split(example.BATCH_SIZE)[:-1] for _ in range(example.EPOCHS))
        follow(model, net, optimizer, ((x[rows], y[rows]) for order in orders for rows in order))
        ours = (model.predict(x_test).argmax(1) == y_test.numpy()).mean()
    theirs = (net.eval()(x_test).argmax(1) == y_test).float().mean().item()
    print(f"\nHeld-out accuracy: {ours:.1%} here, {theirs:.1%} in PyTorch")
    assert theirs > 0.9
    assert abs(ours - theirs) <= 0.02


def test_int8_weights_are_pytorchs_with_each_channel_rounded():
    weights, net = example.pretrained_weights(), ResNet18(1000).eval().requires_grad_(False)
    net.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})
    photos = torch.tensor(np.stack(load_sample_images().images)).permute(0, 3, 1, 2) / 64 - 1.8
    x = photos.unfold(2, 128, 96).unfold(3, 128, 160).permute(0, 2, 3, 1, 4, 5).reshape(32, 3, 128, 128)
    exact = net(x).numpy()
    for weight in (weight for weight in net.parameters() if weight.ndim > 1):
        scales = weight.flatten(1).abs().amax(1) / 127
        weight.copy_(torch.fake_quantize_per_channel_affine(weight, scales, scales.int() * 0, 0, -127, 127))
    rounded = net(x).numpy()
    with mt.TrainModel(mt.make_trainable(resnet18(weights, 128), batch_size=2, trainable="fc.*")) as model:
        for kind in "ms", "onnx", "tflite":
            (got,) = RUNNERS[kind](model.export_bytes(format=kind, quantize=True, in_place=False), x.numpy())
            kept = [np.sum(scores.argmax(1) == exact.argmax(1)) for scores in (got, rounded)]
            print(f"{kind} keeps {kept[0]} of 32 answers, and PyTorch {kept[1]}")
            assert kept[0] >= kept[1]
            assert abs(got - rounded).max() < 0.05 * abs(rounded - exact).max()
