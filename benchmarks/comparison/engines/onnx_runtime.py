"""ONNX Runtime's on-device training API."""

import importlib
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec

import onnxruntime


def training_module(name):
    """Import a module of onnxruntime.training without running that package's __init__.

    That imports PyTorch, which the training API has no use for, and whose time and memory it would be charged for.
    """
    package = "onnxruntime.training"
    if package not in sys.modules:
        spec = PathFinder.find_spec(package, onnxruntime.__path__)
        if not spec:
            raise ModuleNotFoundError("This build of ONNX Runtime cannot train. See --peer-python.")
        sys.modules[package] = onnxruntime.training = module_from_spec(spec)
    return importlib.import_module(f"{package}.{name}")


def prepare(net, work, folder):
    import onnx

    blocks = training_module("onnxblock")
    artifacts = training_module("artifacts")
    model = onnx.load(work / f"{net.name}.onnx")
    for node in model.graph.node:
        if node.op_type == "LayerNormalization":
            # The gradient reads these optional outputs.
            node.output.extend([f"{node.name}/mean", f"{node.name}/inverse_deviation"])
    names = [tensor.name for tensor in model.graph.initializer]
    trained = [name for name in names if net.trains(name) and ".running_" not in name]
    # The rest stay initializers, not frozen parameters, so that the graph optimizer can pack and fuse them.
    artifacts.generate_artifacts(
        model,
        requires_grad=trained,
        loss=artifacts.LossType.CrossEntropyLoss,
        optimizer=blocks.optim.AdamW(eps=1e-8) if net.optimizer.kind == "Adam" else blocks.optim.SGD(),
        artifact_directory=folder,
    )


class Trainer:
    def __init__(self, net, work, threads):
        api = training_module("api")
        folder = work / f"{net.name}.onnxruntime"
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.inter_op_num_threads = 1
        options.add_session_config_entry("session.set_denormal_as_zero", "1")
        state = api.CheckpointState.load_checkpoint(folder / "checkpoint")
        self.module = api.Module(folder / "training_model.onnx", state, session_options=options)
        self.optimizer = api.Optimizer(folder / "optimizer_model.onnx", self.module)
        self.optimizer.set_learning_rate(net.optimizer.learning_rate)

    def arrange(self, x, y):
        return x, y

    def step(self, x, y):
        loss = self.module(x, y)
        self.optimizer.step()
        self.module.lazy_reset_grad()
        return float(loss)
