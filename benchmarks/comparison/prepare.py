"""Writes the files that the engines start from: `python -m comparison.prepare FOLDER NET...`.

Each net gets a .pt, an .onnx and a .ms file with the same weights, and a .row.onnx file that predicts one sample.
"""

import shutil
import sys
import warnings
from pathlib import Path

import onnx
import torch

import mslite_train as mt
from comparison import torch_models, torch_nets
from comparison.catalog import HEAD, NETS, STOCK, make_samples

# PyTorch's names for the batch-norm weights of a .ms file.
TORCH_NAMES = {"gamma": "weight", "beta": "bias", "moving_mean": "running_mean", "moving_variance": "running_var"}


def copy_weights(path, model):
    """Load the weights of the .ms file at `path` into the PyTorch model."""
    with mt.TrainModel(path) as stock:
        weights = stock.get_weights()
    state = {}
    for name, array in weights.items():
        layer, _, role = name.rpartition(".")
        state[f"{layer}.{TORCH_NAMES.get(role, role)}"] = torch.from_numpy(array)
    counters = {name: value for name, value in model.state_dict().items() if name.endswith("num_batches_tracked")}
    model.load_state_dict(state | counters)


def calibrate_batch_norms(net, model):
    """Set the batch-norm statistics to those of one batch, and leave the model in eval mode.

    With their initial values, the features of a frozen net would fade to zero, unlike those of a trained one.
    """
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = None
    inputs, _ = make_samples(net, net.batch, seed=1)
    model.train()
    with torch.no_grad():
        model(torch.from_numpy(inputs))
    model.eval()


def export_for_training(net, model, path):
    # Constant folding would merge batch norm into the convolutions, which is right only where both are frozen.
    mode = torch.onnx.TrainingMode.EVAL if net.head_only else torch.onnx.TrainingMode.TRAINING
    options = {"training": mode, "do_constant_folding": net.head_only, "opset_version": 17, "dynamo": False}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        example = torch.zeros(net.batch, *net.shape)
        torch.onnx.export(model, (example,), path, input_names=["x"], output_names=["scores"], **options)
    exported = onnx.load(path)
    merge_pads(exported.graph, model)
    onnx.save(exported, path)


def export_for_inference(net, model, path):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        calibrate_batch_norms(net, model)
        torch.onnx.export(model, (torch.zeros(1, *net.shape),), path, input_names=["x"], opset_version=20, dynamo=False)


def merge_pads(graph, model):
    """Fold the Pad node before each HalvingConv into the convolution, so that no engine pays for a padded copy.

    An ONNX convolution can pad unevenly by itself, as the one in the ready-made .ms file does.
    """
    halving = {f"{name}.weight" for name, layer in model.named_modules() if isinstance(layer, torch_nets.HalvingConv)}
    producers = {node.output[0]: node for node in graph.node}
    for node in graph.node:
        if node.op_type == "Conv" and node.input[1] in halving:
            node.input[0] = producers[node.input[0]].input[0]
            pads = next(attribute for attribute in node.attribute if attribute.name == "pads")
            pads.ints[:] = 0, 0, 1, 1
    remove_unused_nodes(graph)


def remove_unused_nodes(graph):
    needed = {output.name for output in graph.output}
    for index in reversed(range(len(graph.node))):
        if needed.intersection(graph.node[index].output):
            needed.update(graph.node[index].input)
        else:
            del graph.node[index]


def make_training_model(net, source):
    if net.optimizer.kind == "Adam":
        optimizer = mt.Adam(net.optimizer.learning_rate)
    else:
        optimizer = mt.SGD(net.optimizer.learning_rate, momentum=net.optimizer.momentum)
    patterns = [f"{HEAD}*"] if net.head_only else None
    return mt.make_trainable(source, optimizer=optimizer, batch_size=net.batch, trainable=patterns)


def prepare(net, work):
    torch.manual_seed(0)
    model = torch_models.build(net)
    stem = work / net.name
    if net.stock:
        copy_weights(STOCK / f"{net.stock}.ms", model)
    if net.head_only:
        calibrate_batch_norms(net, model)
    torch.save(model.state_dict(), stem.with_suffix(".pt"))
    export_for_training(net, model, stem.with_suffix(".onnx"))
    export_for_inference(net, model, stem.with_suffix(".row.onnx"))
    if net.stock:
        shutil.copyfile(STOCK / f"{net.stock}.ms", stem.with_suffix(".ms"))
    else:
        stem.with_suffix(".ms").write_bytes(make_training_model(net, stem.with_suffix(".onnx")))


if __name__ == "__main__":
    for name in sys.argv[2:]:
        print(f"Preparing {NETS[name].title}", file=sys.stderr)
        prepare(NETS[name], Path(sys.argv[1]))
