"""The runs behind the stored files. `python stored_runs.py FOLDER` writes them with the version that is installed."""

import json
import os
import sys
from pathlib import Path

import numpy as np
from onnx import numpy_helper, parser

import mslite_train as mt

HERE = Path(__file__).parent
OPTIMIZERS = {"sgd": mt.SGD(0.05, momentum=0.9, weight_decay=0.01), "adam": mt.Adam(0.01)}
EPOCHS = 4


def onnx_source():
    """Has filters of both ranks, which the file stores in another layout, a batch norm and a literal."""
    net = parser.parse_model("""<ir_version: 8, opset_import: ["" : 17]>
        net (float[N, 2, 5, 5] x) => (float[N, 3] y) <float half = {0.5}, int64[3] rows = {0, 4, 9}> {
            a = Conv (x, "conv.weight")
            b = BatchNormalization (a, "norm.weight", "norm.bias", "norm.running_mean", "norm.running_var")
            c = Relu (b)
            d = Reshape (c, rows)
            e = Conv <strides = [2]> (d, "line.weight", "line.bias")
            f = Flatten (e)
            g = Mul (f, half)
            y = Gemm <transB = 1> (g, "fc.weight", "fc.bias")
        }""")
    shapes = {"conv.weight": (4, 2, 3, 3), "line.weight": (2, 4, 3), "line.bias": 2, "fc.weight": (3, 8), "fc.bias": 3}
    shapes |= {f"norm.{part}": 4 for part in ("weight", "bias", "running_mean", "running_var")}
    random = np.random.RandomState(0)
    for name, shape in shapes.items():
        value = random.normal(name in ("norm.weight", "norm.running_var"), 0.2, shape).astype(np.float32)
        net.graph.initializer.append(numpy_helper.from_array(value, name))
    return net.SerializeToString()


SOURCES = {
    "onnx": onnx_source,
    "tflite": (HERE.parent / "compiler" / "keras_classifier.tflite").read_bytes,
    "mindir": (HERE.parent / "compiler" / "mindspore_net.mindir").read_bytes,
}
# The source, the optimizer, and how the first part of the run ends. MindSpore itself wrote the last one's model.
RUNS = [
    ("onnx", "sgd", "epoch"),
    ("onnx", "adam", "mid_epoch"),
    ("onnx", "sgd", "early_stopping"),
    ("tflite", "sgd", "mid_epoch"),
    ("tflite", "adam", "early_stopping"),
    ("mindir", "sgd", "epoch"),
    ("mindspore", "adam", "mid_epoch"),
    ("mindspore", "adam", "early_stopping"),
]
# Each has a saved model, its weights, and a federated client's state.
MODELS = [("onnx", "adam"), ("tflite", "sgd"), ("mindspore", "adam")]


def build(source, optimizer):
    if source == "mindspore":
        return (HERE.parent / "models" / "regressor_mse_adam.ms").read_bytes()
    options = {"loss": "mse"} if source == "mindir" else {}
    return mt.make_trainable(SOURCES[source](), optimizer=OPTIMIZERS[optimizer], batch_size=4, **options)


def data(model, seed=0):
    random, rows = np.random.RandomState(seed), 3 * model.batch_size
    x, y = model.inputs
    labels = random.randint(3, size=rows) if y.dtype.kind == "i" else random.rand(rows, *y.shape[1:])
    return random.rand(rows, *x.shape[1:]).astype(np.float32), labels.astype(y.dtype)


class StopAtStep4:
    def on_batch_end(self, step, logs):
        return step == 4


def fit(model, ending, checkpoint, *, first_part=False):
    options = {"epochs": 2 if first_part else EPOCHS, "seed": 7, "checkpoint": checkpoint, "verbose": 0}
    if ending == "early_stopping":
        # The loss falls, so the first epoch stays the best one.
        options["callbacks"] = [mt.EarlyStopping(monitor="loss", mode="max", patience=5)]
    elif ending == "mid_epoch" and first_part:
        options["callbacks"] = [StopAtStep4()]
    return model.fit(*data(model), **options)


def client_round(model_bytes, context):
    """The weights that a client sends back after a round from the model's own."""
    os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
    from flwr.app import Message, RecordDict
    from flwr.supercore.task_identity import TaskIdentity

    from mslite_train import federated

    TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1
    with mt.TrainModel(model_bytes) as model:
        arrays, samples = federated.get_arrays(model, statistics=False), data(model)
    app = federated.client_app(model_bytes, lambda _: samples, seed=1, statistics=False, keep_optimizer=True)
    reply = app(Message(RecordDict({"arrays": arrays}), 1, "train"), context)
    return {name: array.numpy() for name, array in reply.content["arrays"].items()}


def main(folder):
    from flwr.app import Context, RecordDict

    folder.mkdir(exist_ok=True)
    wanted, histories = {}, {}
    for run in RUNS:
        name = "_".join(run)
        path = folder / f"{name}.ckpt"
        path.unlink(missing_ok=True)
        fit(mt.TrainModel(build(*run[:2])), run[2], path, first_part=True)
        whole = mt.TrainModel(build(*run[:2]))
        histories[name] = fit(whole, run[2], None)["loss"]
        wanted |= {f"{name}/{key}": value for key, value in whole.get_weights().items()}
    for kind in MODELS:
        name, model = "_".join(kind), mt.TrainModel(build(*kind))
        model.fit(*data(model), shuffle=False, verbose=0)
        model.save(folder / f"{name}.ms")
        model.save_weights(folder / f"{name}.safetensors")
        histories[name] = model.fit(*data(model), epochs=2, shuffle=False, verbose=0)["loss"]
        context = Context(1, 1, {}, RecordDict(), {})
        client_round(build(*kind), context)
        ((key, record),) = context.state.array_records.items()
        np.savez(folder / f"{name}.client.npz", **{f"{key}|{part}": array.numpy() for part, array in record.items()})
        wanted |= {f"{name}.client/{key}": value for key, value in client_round(build(*kind), context).items()}
    (folder / "converted.ms").write_bytes(mt.convert(onnx_source()))
    np.savez_compressed(folder / "results.npz", **wanted)
    (folder / "losses.json").write_text(json.dumps(histories, indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
