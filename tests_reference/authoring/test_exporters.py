"""What PyTorch's exporters leave out of the graph, or store only once."""

import pytest
import torch
from torch import nn, optim
from torch_compare import assert_close, check_gradients, export, follow

import mslite_train as mt


class Gate(nn.Module):
    def forward(self, x):
        return x * x.tanh().detach()


class WithToken(nn.Module):
    def __init__(self):
        super().__init__()
        self.token = nn.Parameter(torch.randn(1, 1, 4))

    def forward(self, x):
        return torch.cat([self.token.expand(x.shape[0], -1, -1), x], 1)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_padding_row_and_detached_values_get_no_gradient(tmp_path):
    net = nn.Sequential(nn.Embedding(4, 5, padding_idx=2), nn.Linear(5, 3), Gate())
    check_gradients(net, [torch.arange(12).reshape(2, 6) % 4], tmp_path, dynamo=True)


def test_a_first_batch_norm_without_parameters_uses_the_batch(tmp_path):
    check_gradients(nn.Sequential(nn.BatchNorm1d(4, affine=False), nn.Linear(4, 3)), [torch.randn(6, 4)], tmp_path)


def test_norms_without_parameters_do_not_borrow_equal_ones(tmp_path):
    net = nn.Sequential(
        nn.Linear(4, 4), nn.Tanh(), nn.BatchNorm1d(4, affine=False), nn.LayerNorm(4), nn.Tanh(),
        nn.LayerNorm(4, elementwise_affine=False), nn.Linear(4, 3),
    )  # fmt: skip
    x = torch.randn(6, 4)
    path = export(net, [x], tmp_path / "net.onnx", dynamo=True, keep=False)
    with mt.TrainModel(mt.make_trainable(path, optimizer=mt.SGD(0.3), batch_size=6)) as model:
        assert follow(model, net, optim.SGD(net.parameters(), 0.3), [(x, torch.arange(6) % 3)] * 4) < 1e-4


def test_a_transposed_copy_of_a_tied_weight_is_tied_again(tmp_path):
    net = nn.Sequential(nn.Embedding(7, 4), nn.Tanh(), nn.Linear(4, 7))
    net[2].weight = net[0].weight
    x, y = torch.randint(7, (3, 5)), torch.randn(3, 5, 7)
    path = export(net, [x], tmp_path / "net.onnx", keep=False)
    with mt.TrainModel(mt.make_trainable(path, loss="mse", optimizer=mt.SGD(0.3), batch_size=3)) as model:
        assert follow(model, net, optim.SGD(net.parameters(), 0.3), [(x, y)] * 3, "mse") < 1e-5
        assert_close(model.get_weights()["0.weight"], net[0].weight, 1e-4)


@pytest.mark.parametrize("dynamo", [False, True], ids=["older", "newer"])
def test_folded_slopes_and_class_tokens_train(dynamo, tmp_path):
    net = nn.Sequential(WithToken(), nn.PReLU(), nn.Linear(4, 4), nn.PReLU())
    x, y = torch.randn(2, 3, 4), torch.randn(2, 4, 4)
    path = export(net, [x], tmp_path / "net.onnx", dynamo=dynamo, keep=False)
    with mt.TrainModel(mt.make_trainable(path, loss="mse", optimizer=mt.SGD(0.3), batch_size=2)) as model:
        assert follow(model, net, optim.SGD(net.parameters(), 0.3), [(x, y)] * 4, "mse") < 1e-5


class Odd(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how, self.layers = how, nn.ModuleDict({"it's": nn.Linear(4, 4), "Detach": nn.Linear(4, 3)})

    def forward(self, x):
        first, second = self.layers.values()
        if self.how == "masked":
            return second(nn.functional.linear(x, first.weight * torch.ones(4, 4).tril()))
        with torch.set_grad_enabled(self.how != "no_grad"):
            x = first(x)
        return second(x)


def test_odd_names_of_submodules(tmp_path):
    check_gradients(Odd("plain"), [torch.randn(2, 4)], tmp_path, dynamo=True)


@pytest.mark.parametrize(("how", "keep", "message"), [("masked", False, "has folded"), ("no_grad", True, "no_grad")])
def test_what_the_file_has_lost_is_warned_of(how, keep, message, tmp_path):
    with pytest.warns(UserWarning, match=f"(?=.*{message})(?=.*it's.weight)"):
        mt.make_trainable(export(Odd(how), [torch.randn(2, 4)], tmp_path / "net.onnx", dynamo=True, keep=keep))
