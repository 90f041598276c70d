"""No composite of the benchmark's nets runs on the library's kernels, node by node. The nets are small versions."""

import io
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import PLAIN
from torch import nn

import mslite_train as mt
from mslite_train.formats import msfile
from mslite_train.formats.msfile.manifest import read_manifest
from mslite_train.runtime.open_model import native_of

sys.path.append(str(Path(__file__).parents[3] / "benchmarks"))
from comparison import torch_families, torch_nets

pytestmark = pytest.mark.skipif(PLAIN, reason="Only the bundled runtime is told of composites.")


def convnext_block(shape, width=16):
    mixer = nn.Conv2d(width, width, 7, padding=3, groups=width)
    block = torch_nets.Residual(mixer, *torch_families.channels_last(*torch_families.mlp(width)))
    return nn.Sequential(nn.Conv2d(shape[0], width, 4, 4), block, torch_nets.global_pool(), nn.Linear(width, 10))


# Each has what builds the net, the shape of a sample, and the composites that it must list besides its loss.
NETS = {
    "lstm": (lambda shape: torch_families.Recurrent(nn.LSTM, shape, 16), (6, 9), {"recurrent"}),
    "gru": (lambda shape: torch_families.Recurrent(nn.GRU, shape, 16), (6, 9), {"recurrent"}),
    "transformer": (lambda shape: torch_nets.transformer(shape, 32, 2, 1), (16, 9), {"norm", "attention"}),
    "vit": (lambda shape: torch_families.vit_tiny(shape, 32, 2, 1), (3, 64, 64), {"norm", "attention"}),
    "convnext": (convnext_block, (3, 16, 16), {"norm"}),
    "lenet": (torch_nets.lenet, (1, 28, 28), set()),
}
OWN_STEPS = {"recurrent": {"LSTMGrad", "GRUGrad"}, "cross_entropy": {"CrossEntropyGrad"}}


def nodes_inside(graph, entry):
    """Return the names of the nodes that lie between a composite's inputs and its outputs."""
    indices = {tensor.name: index for index, tensor in enumerate(graph.tensors)}
    producers = graph.producers()
    inputs = {indices[name] for name in entry.operands + entry.result_gradients if name}
    pending = [indices[name] for name in entry.results + entry.operand_gradients if name]
    names = set()
    while pending:
        index = pending.pop()
        if index in producers and index not in inputs and producers[index].name not in names:
            names.add(producers[index].name)
            pending += producers[index].inputs
    return names


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("build", "shape", "kinds"), NETS.values(), ids=NETS)
def test_no_composite_runs_unfused(build, shape, kinds, monkeypatch):
    monkeypatch.delenv("MSLITE_TUNE", raising=False)
    x, y = np.ones((8, *shape), np.float32), np.arange(8)
    exported = io.BytesIO()
    options = {"training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False, "opset_version": 17}
    torch.onnx.export(build(shape), (torch.from_numpy(x),), exported, dynamo=False, **options)
    data = mt.make_trainable(exported.getvalue(), batch_size=len(x))
    graph, model = msfile.read(data), mt.TrainModel(data)
    entries = read_manifest(graph).composites.entries
    assert {entry.kind for entry in entries} >= kinds | {"cross_entropy"}

    steps = native_of(model).profile(lambda: model.step(x, y))
    labels = {label for _, label, _ in steps}
    unfused = {node for node, label, _ in steps if label.endswith("(library)")}
    for entry in entries:
        assert not unfused & nodes_inside(graph, entry), entry.kind
        assert entry.kind not in OWN_STEPS or OWN_STEPS[entry.kind] & labels
