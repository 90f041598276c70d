"""Runs of nets whose weights have one size along every axis, so that no shape gives a wrong layout away.

`python square_runs.py FOLDER` writes them with the version that is installed. With the folder of an earlier release
after it, it also writes a run that this version made with that release's training file.
"""

import sys
from pathlib import Path

import numpy as np
from onnx import numpy_helper, parser
from stored_runs import HERE, OPTIMIZERS, client_round, fit

import mslite_train as mt

RUNS = [("onnx", "adam", "early_stopping"), ("onnx", "sgd", "mid_epoch"), ("tflite", "adam", "mid_epoch")]


def onnx_source():
    """PyTorch's newer exporter reads the shape of a filter that has no bias, as this net does for two."""
    net = parser.parse_model("""<ir_version: 8, opset_import: ["" : 17]>
        net (float[N, 3, 5, 5] x) => (float[N, 3] y) <int64[3] rows = {0, 3, 9}, float zero = {0}> {
            count = Shape <end = 1> (measured)
            zeros = Expand (zero, count)
            a = Conv <pads = [1, 1, 1, 1]> (x, measured, zeros)
            b = Conv (a, plain)
            c = ConvTranspose <pads = [1, 1, 1, 1]> (b, transposed)
            moved = Transpose <perm = [3, 2, 0, 1]> (from_keras)
            d = Conv <pads = [1, 1, 1, 1]> (c, moved)
            e = Reshape (d, rows)
            lines = Shape <end = 1> (measured_line)
            line_zeros = Expand (zero, lines)
            f = Conv (e, measured_line, line_zeros)
            g = Conv (f, line)
            h = ReduceMean <axes = [2], keepdims = 0> (g)
            i = MatMul (h, matrix)
            y = Gemm <transB = 1> (i, head)
        }""")
    ranks = {"measured": 4, "plain": 4, "transposed": 4, "from_keras": 4, "measured_line": 3, "line": 3}
    random = np.random.RandomState(0)
    for name, rank in (ranks | {"matrix": 2, "head": 2}).items():
        value = random.normal(0, 3 ** (0.5 - rank / 2), (3,) * rank).astype(np.float32)
        net.graph.initializer.append(numpy_helper.from_array(value, name))
    return net.SerializeToString()


def write_tflite_source():
    import keras
    import tensorflow as tf

    keras.utils.set_random_seed(0)
    layers, options = keras.layers, {"padding": "same", "activation": "relu", "bias_initializer": "random_normal"}
    net = [keras.Input((5, 5, 3), 1), layers.Conv2D(3, 3, **options), layers.DepthwiseConv2D(3, **options)]
    net += [layers.Conv2DTranspose(3, 3, use_bias=False), layers.GlobalAveragePooling2D()]
    net += [layers.Dense(3, bias_initializer="random_normal")]
    (HERE / "square.tflite").write_bytes(tf.lite.TFLiteConverter.from_keras_model(keras.Sequential(net)).convert())


def build(source, optimizer):
    data = onnx_source() if source == "onnx" else HERE / "square.tflite"
    return mt.make_trainable(data, optimizer=OPTIMIZERS[optimizer], batch_size=4)


def write_run(folder, name, model_bytes, ending):
    """The checkpoint of the first part, and the weights at the end of the whole run."""
    fit(mt.TrainModel(model_bytes), ending, folder / f"{name}.ckpt", first_part=True)
    whole = mt.TrainModel(model_bytes)
    fit(whole, ending, None)
    return {f"{name}/{key}": value for key, value in whole.get_weights().items()}


def main(folder, earlier=None):
    from flwr.app import Context, RecordDict

    wanted = {}
    for source, optimizer, ending in RUNS:
        wanted |= write_run(folder, f"square_{source}_{optimizer}", build(source, optimizer), ending)
    (folder / "square.ms").write_bytes(model_bytes := build("onnx", "adam"))
    if earlier:
        wanted |= write_run(folder, "square_earlier_file", (earlier / "square.ms").read_bytes(), "mid_epoch")
    context = Context(1, 1, {}, RecordDict(), {})
    client_round(model_bytes, context)
    ((key, record),) = context.state.array_records.items()
    np.savez(folder / "square.client.npz", **{f"{key}|{part}": array.numpy() for part, array in record.items()})
    wanted |= {f"square.client/{key}": value for key, value in client_round(model_bytes, context).items()}
    np.savez_compressed(folder / "square_results.npz", **wanted)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
