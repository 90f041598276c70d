"""MNN's training API, on a net rebuilt from the ONNX file with MNN's own layers."""

import json

import numpy as np
from MNN import expr, nn, optim

from comparison.catalog import CLASSES
from comparison.engines.mnn_layers import LAYERS, Node

# The executor takes these as numbers, and refuses its own enums.
CPU_BACKEND = 0
NORMAL_PRECISION = 0


def prepare(net, work, folder):
    from comparison.engines import mnn_files

    mnn_files.write(net, work / f"{net.name}.onnx", folder)


class Network(nn.Module):
    """The net that mnn_files has described in `folder`, as a list of (layer, input names, output name)."""

    def __init__(self, folder, threads):
        super().__init__()
        plan = json.loads((folder / "plan.json").read_text())
        constants = {}
        self.layers = [(frozen_part(folder, name, threads), ["x"], name) for name in plan["features"]]
        with np.load(folder / "weights.npz") as weights:
            for op, inputs, output, attributes in plan["nodes"]:
                if op == "Constant":
                    constants[output] = attributes["value"]
                    continue
                node = Node(self, inputs, attributes, weights, constants)
                self.layers.append((LAYERS[op](node), node.computed_inputs(), output))

    def forward(self, x):
        values = {"x": x}
        for layer, inputs, output in self.layers:
            values[output] = layer(*(values[name] for name in inputs))
        return values["scores"]


def frozen_part(folder, output, threads):
    path = str(folder / "frozen.mnn")
    return nn.load_module_from_file(path, ["x"], [output], shape_mutable=False, thread_num=threads).forward


class Trainer:
    def __init__(self, net, work, threads):
        expr.set_global_executor_config(CPU_BACKEND, NORMAL_PRECISION, threads)
        expr.lazy_eval(True)
        self.model = Network(work / f"{net.name}.mnn", threads)
        settings = net.optimizer
        if settings.kind == "Adam":
            self.optimizer = optim.ADAM(self.model, settings.learning_rate)
        else:
            self.optimizer = optim.SGD(self.model, settings.learning_rate, settings.momentum)

    def arrange(self, x, y):
        return x, np.eye(CLASSES, dtype=np.float32)[y]

    def step(self, x, y):
        scores = self.model.forward(expr.const(x, x.shape, expr.NCHW))
        loss = nn.loss.cross_entropy(expr.softmax(scores, -1), expr.const(y, y.shape, expr.NCHW))
        # After the update, reading the loss would compute it again.
        value = loss.read_as_tuple()[0]
        self.optimizer.step(loss)
        return value
