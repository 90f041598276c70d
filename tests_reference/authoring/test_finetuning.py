"""The recipe of examples/finetune_resnet.py, here and in PyTorch, with the same head and the same batches."""

import finetune_resnet as recipe
import torch
from reference_nets import ResNet18
from torch_compare import follow

import mslite_train as mt


def test_pretrained_resnet_learns_as_in_pytorch():
    torch.manual_seed(0)
    weights, (x, x_test, y, y_test) = recipe.pretrained_weights(), map(torch.tensor, recipe.digits())
    with mt.TrainModel(recipe.prepare(weights)) as model:
        head = {name: value for name, value in model.get_weights().items() if name.startswith("fc.")}
        net = ResNet18()
        net.load_state_dict({name: torch.tensor(value) for name, value in (weights | head).items()})
        net.eval().requires_grad_(False)
        learning = torch.nn.ModuleList([net.get_submodule(recipe.TRAINABLE.rstrip(".")), net.fc])
        optimizer = torch.optim.Adam(learning.train().requires_grad_().parameters(), recipe.RATE)
        orders = (torch.randperm(len(x)).split(recipe.BATCH)[:-1] for _ in range(recipe.EPOCHS))
        follow(model, net, optimizer, ((x[rows], y[rows]) for order in orders for rows in order))
        ours = (model.predict(x_test).argmax(1) == y_test.numpy()).mean()
    theirs = (net.eval()(x_test).argmax(1) == y_test).float().mean().item()
    print(f"\nHeld-out accuracy: {ours:.1%} here, {theirs:.1%} in PyTorch")
    assert theirs > 0.9
    assert abs(ours - theirs) <= 0.02
