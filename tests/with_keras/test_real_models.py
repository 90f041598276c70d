"""MLPerf Tiny's models, and a keyword spotter's architecture on Fashion-MNIST."""

import gzip
import re
from pathlib import Path

import keras
import numpy as np
import pytest
import tf_keras
from export.runners import Micro, in_litert
from keras import layers

import mslite_train as mt

MLPERF = Path(__file__).parents[3] / "shared" / "mlperf-tiny"
# Each file, and the deployed one whose arena it is held to.
DEPLOYED = {
    "ad01_int8.tflite": "ad01_int8",
    **dict.fromkeys(["kws_ref_model.tflite", "kws_ref_model_float32.tflite"], "kws_ref_model"),
    **dict.fromkeys(
        [f"pretrainedResnet{end}" for end in (".h5", ".tflite", "_quant.tflite")], "pretrainedResnet_quant"
    ),
    **dict.fromkeys(["str_ww_ref_model.h5", "str_ww_ref_model.tflite"], "str_ww_ref_model"),
    **dict.fromkeys(["vww_96_float.tflite", "vww_96_int8.tflite"], "vww_96_int8"),
}
pytestmark = pytest.mark.filterwarnings("ignore:The model is quantized", "ignore:.*moved")


def fashion(part, count):
    def load(name, offset):
        with gzip.open(f"/usr/share/datasets/fashion-mnist/{part}-{name}-ubyte.gz") as file:
            return np.frombuffer(file.read(), np.uint8, offset=offset)

    return load("images-idx3", 16).reshape(-1, 28, 28, 1)[:count] / np.float32(255), load("labels-idx1", 8)[:count]


def samples(deployed):
    """Trousers, sneakers and bags, at the size of its input and in the middle of its range."""
    details = Micro(deployed).interpreter.get_input_details(0)
    scale, zero = (details["quantization_parameters"][key][0] for key in ("scales", "zero_points"))
    (x, y), shape = fashion("train", 700), details["shape"][1:]
    x, y = x[np.isin(y, (1, 7, 8))][:192], np.searchsorted((1, 7, 8), y[np.isin(y, (1, 7, 8))][:192])
    sides = (shape[0], shape[1] * (shape[2] if shape[2] > 3 else 1)) if len(shape) > 1 else (20, 32)
    x = np.repeat(keras.ops.image.resize(x, sides), np.prod(shape) // np.prod(sides), -1).reshape(-1, *shape)
    steps = x * 255 - 128 if zero == -128 else zero + x * 40 - 20
    return np.float32((np.rint(steps) - zero) * scale), y


def arena(data, capfd):
    Micro(data).interpreter.print_allocations()
    return int(re.search(r"Arena allocation total (\d+)", capfd.readouterr().err)[1])


def test_every_model_is_listed():
    assert {path.name for path in MLPERF.iterdir() if path.suffix != ".txt"} == DEPLOYED.keys()


@pytest.mark.parametrize("name", DEPLOYED)
def test_mlperf_tiny(name, capfd):
    path, deployed = MLPERF / name, (MLPERF / f"{DEPLOYED[name]}.tflite").read_bytes()
    x, y = samples(deployed)
    if path.suffix == ".h5":
        theirs = np.asarray(tf_keras.models.load_model(path, compile=False)(x[:32]))
    else:
        theirs = np.concatenate([in_litert(path.read_bytes(), row[None])[0] for row in x[:32]])
    gap = np.abs(mt.Model(mt.convert(path)).predict(x[:32]) - theirs) / np.abs(theirs).max()
    is_float = path.suffix == ".h5" or name in ("pretrainedResnet.tflite", "vww_96_float.tflite")
    assert gap.max() < 1e-4 if is_float else gap.mean() < 0.02

    options = {"loss": "mse"} if (is_autoencoder := name.startswith("ad01")) else {"num_classes": 3}
    data = mt.make_trainable(path, batch_size=16, optimizer=mt.Adam(1e-3), freeze_statistics=True, **options)
    with mt.TrainModel(data, seed=0) as model:
        losses = model.fit(x, x if is_autoencoder else y, epochs=12, verbose=0)["loss"]
        tuned, ours = (
            model.export_bytes(format="tflite", quantize="full", calibration=x, batch_size=1, io="int8"),
            model.predict(x),
        )
    micro = Micro(tuned)
    found = np.concatenate([micro(row[None])[0] for row in x[:48]])
    sizes = arena(tuned, capfd), arena(deployed, capfd)
    with capfd.disabled():
        print(f"\n{name}: gap {gap.mean():.1e}, loss {losses[0]:.3f} to {losses[-1]:.3f}, arenas {sizes}")
    assert losses[-1] < 0.6 * losses[0]
    assert np.abs(found - ours[:48]).mean() < (0.08 if is_autoencoder else 0.05) * np.abs(ours).max()
    assert sizes[0] <= 1.1 * sizes[1]


def test_a_fresh_ds_cnn_learns_as_in_keras(tmp_path):
    keras.utils.set_random_seed(0)

    def block(layer):
        return [layer, layers.BatchNormalization(momentum=0.9), layers.ReLU()]

    body = block(layers.Conv2D(32, 3, 2, "same"))
    for stride in 1, 2, 1:
        body += block(layers.DepthwiseConv2D(3, stride, "same")) + block(layers.Conv2D(32, 1))
    head = layers.GlobalAveragePooling2D(), layers.Dropout(0.2), layers.Dense(10, "softmax")
    net = keras.Sequential([keras.Input((28, 28, 1)), *body, *head])
    net.save(path := tmp_path / "net.keras")
    (x, y), test = fashion("train", 12_800), fashion("t10k", 10_000)
    model = mt.TrainModel(mt.make_trainable(path))
    net.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    for rate, epochs in (3e-3, 2), (3e-4, 1):
        model.learning_rate = net.optimizer.learning_rate = rate
        model.fit(x, y, epochs=epochs, shuffle=False, verbose=0)
        net.fit(x, y, epochs=epochs, shuffle=False, verbose=0)
    ours, theirs = model.evaluate(*test)["accuracy"], net.evaluate(*test, verbose=0)[1]
    print(f"DS-CNN: {ours:.2%} here, {theirs:.2%} in Keras")
    assert ours > 0.75
    assert abs(ours - theirs) < 0.01
