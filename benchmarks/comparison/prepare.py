"""Writes a net's starting point with the same weights as .pt, .onnx and .ms, and as .row.onnx for inference."""

import shutil
import sys
import warnings
from pathlib import Path

import onnx
import torch

import mslite_train as mt
from comparison import torch_models, torch_nets
from comparison.catalog import HEAD, NETS, STOCK, rows

TORCH_NAMES = {"gamma": "weight", "beta": "bias", "moving_mean": "running_mean", "moving_variance": "running_var"}


def copy_weights(path, model):
    with mt.TrainModel(path) as stock:
        weights = stock.get_weights()
    state = {}
    for name, array in weights.items():
        layer, _, role = name.rpartition(".")
        state[f"{layer}.{TORCH_NAMES.get(role, role)}"] = torch.from_numpy(array)
    counters = {name: value for name, value in model.state_dict().items() if name.endswith("num_batches_tracked")}
    model.load_state_dict(state | counters)


def settle_statistics(net, model):
    """Fresh batch-norm statistics would let the features of a frozen net fade, unlike those of a trained one."""
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = None
    with torch.no_grad():
        model.train()(torch.from_numpy(rows(net, net.batch, seed=1)[0]))
    model.eval()


def export(net, model, path):
    """Folding would merge batch norm into the convolutions, which is right only where both are frozen."""
    mode = torch.onnx.TrainingMode.EVAL if net.head_only else torch.onnx.TrainingMode.TRAINING
    options = {"training": mode, "do_constant_folding": net.head_only, "opset_version": 17, "dynamo": False}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        example = torch.zeros(net.batch, *net.shape)
        torch.onnx.export(model, (example,), path, input_names=["x"], output_names=["scores"], **options)
    exported = onnx.load(path)
    merge_pads(exported.graph, model)
    onnx.save(exported, path)


def export_for_one_row(net, model, path):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        settle_statistics(net, model)
        torch.onnx.export(model, (torch.zeros(1, *net.shape),), path, input_names=["x"], opset_version=20, dynamo=False)


def merge_pads(graph, model):
    """An ONNX convolution can pad unevenly by itself, as the stock file's does, so no engine need pay for a copy."""
    halving = {f"{name}.weight" for name, layer in model.named_modules() if isinstance(layer, torch_nets.HalvingConv)}
    producers = {node.output[0]: node for node in graph.node}
    for node in graph.node:
        if node.op_type == "Conv" and node.input[1] in halving:
            node.input[0] = producers[node.input[0]].input[0]
            next(attribute for attribute in node.attribute if attribute.name == "pads").ints[:] = 0, 0, 1, 1
    needed = {output.name for output in graph.output}
    for index in reversed(range(len(graph.node))):
        if needed.intersection(graph.node[index].output):
            needed.update(graph.node[index].input)
        else:
            del graph.node[index]


def trainable(net, source):
    wanted = net.optimizer
    optimizer = mt.Adam(wanted.rate) if wanted.kind == "Adam" else mt.SGD(wanted.rate, momentum=wanted.momentum)
    patterns = [f"{HEAD}*"] if net.head_only else None
    return mt.make_trainable(source, optimizer=optimizer, batch_size=net.batch, trainable=patterns)


def prepare(net, work):
    torch.manual_seed(0)
    model, stem = torch_models.build(net), work / net.name
    if net.stock:
        copy_weights(STOCK / f"{net.stock}.ms", model)
    if net.head_only:
        settle_statistics(net, model)
    torch.save(model.state_dict(), stem.with_suffix(".pt"))
    export(net, model, stem.with_suffix(".onnx"))
    export_for_one_row(net, model, stem.with_suffix(".row.onnx"))
    if net.stock:
        shutil.copyfile(STOCK / f"{net.stock}.ms", stem.with_suffix(".ms"))
    else:
        stem.with_suffix(".ms").write_bytes(trainable(net, stem.with_suffix(".onnx")))


if __name__ == "__main__":
    for name in sys.argv[2:]:
        print(f"Preparing {NETS[name].title}", file=sys.stderr)
        prepare(NETS[name], Path(sys.argv[1]))
