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


def test_a_block_without_gradients_is_warned_of(tmp_path):
    with pytest.warns(UserWarning, match="(?=.*no_grad)(?=.*it's.weight)"):
        mt.make_trainable(export(Odd("no_grad"), [torch.randn(2, 4)], tmp_path / "net.onnx", dynamo=True))


def test_a_folded_parameter_is_refused_unless_others_are_chosen(tmp_path):
    path = export(Odd("masked"), [torch.randn(2, 4)], tmp_path / "net.onnx", dynamo=True, keep=False)
    with pytest.raises(mt.ModelError, match=r"has folded .*it's.weight.*optimize=False.*trainable="):
        mt.make_trainable(path)
    with mt.TrainModel(mt.make_trainable(path, trainable="*")) as model:
        assert set(model.get_weights()) == {"layers.Detach.weight", "layers.Detach.bias"}


class WithSegments(nn.Module):
    def __init__(self):
        super().__init__()
        self.segment, self.position, self.fc = nn.Embedding(3, 4), nn.Embedding(9, 4), nn.Linear(4, 4)
        self.offsets = nn.Parameter(torch.randn(1, 9, 4))
        self.register_buffer("segments", torch.tensor([[2, 2, 0, 2, 0]]))

    def forward(self, x):
        x = x + self.segment(self.segments.expand(x.shape[0], 5))
        return self.fc(x + self.position(torch.arange(5)) + self.offsets[:, :5])


def test_embeddings_that_were_read_at_constant_indices_train(tmp_path):
    net, x, y = WithSegments(), torch.randn(3, 5, 4), torch.randn(3, 5, 4)
    path = export(net, [x[:2]], tmp_path / "net.onnx", dynamo=True, keep=False)
    with mt.TrainModel(mt.make_trainable(path, loss="mse", optimizer=mt.SGD(0.5), batch_size=3)) as model:
        assert follow(model, net, optim.SGD(net.parameters(), 0.5), [(x, y)] * 4, "mse") < 1e-5
        # Stored files have the positions under the exporter's name.
        assert model.get_weights()["embedding_1"].shape == (5, 4)


class WithRelativeBias(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.fc = nn.Parameter(torch.randn(5)), nn.Linear(3, 3)
        self.register_buffer("distances", torch.arange(3)[:, None] - torch.arange(3) + 2)

    def forward(self, x):
        return self.fc(x) + self.table[self.distances].unsqueeze(0)


def test_a_table_that_folding_has_untied_is_refused(tmp_path):
    path = export(WithRelativeBias(), [torch.randn(2, 3, 3)], tmp_path / "net.onnx", dynamo=True, keep=False)
    with pytest.raises(mt.ModelError, match="has folded 'table'"):
        mt.make_trainable(path, loss="mse")


class TwoCrossAttentions(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = (nn.MultiheadAttention(4, 2, batch_first=True) for _ in range(2))

    def forward(self, x):
        memory = x.flip(2)
        return self.second(self.first(x, memory, memory)[0], memory, memory)[0]


def test_the_biases_of_cross_attentions_train_unless_they_were_merged(tmp_path):
    net, x, y = TwoCrossAttentions(), torch.randn(2, 3, 4), torch.randn(2, 3, 4)
    with pytest.raises(mt.ModelError, match=r"has folded 'second\.in_proj_bias'"):
        mt.make_trainable(export(net, [x], tmp_path / "net.onnx", dynamo=True, keep=False), loss="mse")
    nn.init.normal_(net.first.in_proj_bias)
    path = export(net, [x], tmp_path / "net.onnx", dynamo=True, keep=False)
    with mt.TrainModel(mt.make_trainable(path, loss="mse", optimizer=mt.SGD(0.5), batch_size=2)) as model:
        assert follow(model, net, optim.SGD(net.parameters(), 0.5), [(x, y)] * 4, "mse") < 1e-5


class HeldNorm(nn.BatchNorm1d):
    def train(self, mode=True):
        return super().train(False)


@pytest.mark.parametrize("dynamo", [False, True], ids=["older", "newer"])
@pytest.mark.parametrize("other", [nn.BatchNorm1d(4), nn.Dropout(1e-9)], ids=["norm", "dropout"])
def test_a_norm_that_is_held_in_eval_mode_stays_so(other, dynamo, tmp_path):
    net = nn.Sequential(nn.Linear(4, 4), HeldNorm(4), nn.Tanh(), nn.Linear(4, 4), other, nn.Linear(4, 2)).train()
    x, y = torch.randn(6, 4), torch.randn(6, 2)
    path = export(net, [x], tmp_path / "net.onnx", dynamo=dynamo)
    with mt.TrainModel(mt.make_trainable(path, loss="mse", optimizer=mt.SGD(0.1), batch_size=6)) as model:
        assert follow(model, net, optim.SGD(net.parameters(), 0.1), [(x, y)] * 3, "mse") < 1e-4


@pytest.mark.parametrize("dynamo", [False, True], ids=["older", "newer"])
def test_a_net_that_was_exported_in_eval_mode_trains_its_norms(dynamo, tmp_path):
    net = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.BatchNorm1d(4), nn.Dropout(1e-9), nn.Linear(4, 2))
    x, y = torch.randn(6, 4), torch.randn(6, 2)
    path = export(net, [x], tmp_path / "net.onnx", dynamo=dynamo, keep=False)
    with mt.TrainModel(mt.make_trainable(path, loss="mse", optimizer=mt.SGD(0.1), batch_size=6)) as model:
        assert follow(model, net, optim.SGD(net.parameters(), 0.1), [(x, y)] * 3, "mse") < 1e-4
