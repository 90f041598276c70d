"""What PyTorch keeps fixed stays so, from each exporter and after ONNX Runtime's optimizers."""

import onnx
import onnxruntime
import peft
import pytest
import torch
from torch import nn, optim
from torch_compare import export, follow

import mslite_train as mt

EXPORTS = pytest.mark.parametrize(("dynamo", "keep"), [(False, False), (False, True), (True, False), (True, True)])


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(7, 4, padding_idx=2), nn.LayerNorm(4)
        self.inner, self.head = nn.Linear(4, 4), nn.Linear(4, 3, bias=False)

    def forward(self, x):
        return self.head(self.norm(self.inner(self.table(x))).tanh()).mean(1)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def check(net, path, x):
    sgd = optim.SGD([p for p in net.parameters() if p.requires_grad], 0.3)
    with mt.TrainModel(mt.make_trainable(path, optimizer=mt.SGD(0.3), batch_size=3)) as model:
        assert follow(model, net, sgd, [(x, torch.arange(3))] * 4) < 1e-5


@EXPORTS
def test_peft_models_train_as_in_peft(dynamo, keep, tmp_path):
    config = peft.LoraConfig(r=2, target_modules=["table", "inner"], modules_to_save=["head"])
    net, x = peft.get_peft_model(Tagger(), config), torch.tensor([[1, 3, 2], [5, 6, 0], [3, 2, 2]])
    check(net, export(net, [x], tmp_path / "net.onnx", dynamo=dynamo, keep=keep), x)


@pytest.mark.parametrize("dynamo", [False, True])
def test_the_padding_row_after_onnx_runtimes_optimizer(dynamo, tmp_path):
    net, x = Tagger(), torch.tensor([[1, 2, 2], [5, 6, 0], [3, 4, 2]])
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    path = export(net, [x], tmp_path / "net.onnx", dynamo=dynamo, keep=False)
    onnxruntime.InferenceSession(onnx.load(path).SerializeToString(), options)
    check(net, tmp_path / "optimized.onnx", x)


def test_a_row_of_zeros_trains_where_the_exporter_notes_no_padding(tmp_path):
    net, x = Tagger(), torch.tensor([[1, 2, 2], [5, 6, 0], [3, 4, 2]])
    net.table.padding_idx = None
    check(net, export(net, [x], tmp_path / "net.onnx", dynamo=True), x)


class Affine(nn.Module):
    """As GPT-2's dense layers are."""

    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(4, 3)), nn.Parameter(torch.zeros(3))

    def forward(self, x):
        return torch.addmm(self.bias, x, self.weight)


def test_the_dropped_bias_of_an_addmm_is_restored(tmp_path):
    net, x = Affine(), torch.randn(3, 4)
    check(net, export(net, [x], tmp_path / "net.onnx", dynamo=True, keep=False), x)
