"""Measure what quantization-aware fine-tuning gains for MobileNetV3-small in int8 throughout, as LiteRT runs it.

The task is five classes of Fashion-MNIST, from Debian's dataset-fashion-mnist. It needs what int8_answers.py does, and
shares that script's folder.
"""

import argparse
import gzip
import time
import warnings
from pathlib import Path

import numpy as np
import onnx
from ai_edge_litert.interpreter import Interpreter
from int8_answers import MEAN, STD, export_missing_nets, predict_in_litert
from PIL import Image

import mslite_train as mt

NET = "mobilenetv3_small_100"
FIRST_CLASS = 5  # From here on: sandals, shirts, sneakers, bags and ankle boots.
BATCH_SIZE = 32


def load_fashion(part, count, side):
    """Return normalized images with channels first, and their labels."""

    def read(name, offset):
        with gzip.open(f"/usr/share/datasets/fashion-mnist/{part}-{name}-ubyte.gz") as file:
            return np.frombuffer(file.read(), np.uint8, offset=offset)

    images, labels = read("images-idx3", 16).reshape(-1, 28, 28), read("labels-idx1", 8)
    chosen = np.flatnonzero(labels >= FIRST_CLASS)[:count]
    grey = np.array(
        [Image.fromarray(image).resize((side, side), Image.Resampling.BILINEAR) for image in images[chosen]]
    )
    x = (grey[..., None] / np.float32(255) - MEAN) / STD
    return x.transpose(0, 3, 1, 2).copy(), labels[chosen] - FIRST_CLASS


def pretrained_net(folder, side):
    export_missing_nets(folder, [NET])
    net = onnx.load(folder / f"{NET}.onnx")
    for dimension in net.graph.input[0].type.tensor_type.shape.dim[2:]:
        dimension.dim_value = side
    return net.SerializeToString()


def fine_tune(source, train, arguments, **options):
    data = mt.make_trainable(source, optimizer=mt.Adam(arguments.rate), batch_size=BATCH_SIZE, **options)
    model = mt.TrainModel(data, threads=1)
    schedule = mt.schedules.cosine(arguments.rate, steps=arguments.epochs * arguments.samples // BATCH_SIZE)
    start = time.process_time()
    model.fit(*train, epochs=arguments.epochs, schedule=schedule, seed=arguments.seed, verbose=0)
    return model, time.process_time() - start


def accuracy(scores, labels):
    return np.mean(scores.argmax(1) == labels)


def accuracy_in_litert(model, x, y, **options):
    data = model.export_bytes(format="tflite", quantize="full", batch_size=1, **options)
    interpreter = Interpreter(model_content=data, num_threads=1)
    interpreter.allocate_tensors()
    assert all(tensor["dtype"] != np.float32 for tensor in interpreter.get_tensor_details())
    return accuracy(predict_in_litert(interpreter, x), y)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--side", type=int, default=64, help="the height and width of the images")
    parser.add_argument("--samples", type=int, default=2048, help="for training, and as many for testing")
    parser.add_argument("--epochs", type=int, default=3, help="of each run")
    parser.add_argument("--rate", type=float, default=1e-4)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    train = load_fashion("train", arguments.samples, arguments.side)
    x, y = load_fashion("t10k", arguments.samples, arguments.side)
    calibration = train[0][:128]

    model, seconds = fine_tune(pretrained_net(arguments.folder, arguments.side), train, arguments, num_classes=5)
    print(f"float32: {accuracy(model.predict(x), y):.1%}, trained in {seconds:.0f} s")
    print(f"its int8 export: {accuracy_in_litert(model, x, y, calibration=calibration, keep_float=[]):.1%}")
    tuned = model.export_bytes(format="onnx")
    model, _ = fine_tune(tuned, train, arguments)
    print(f"float32, after a second run: {accuracy(model.predict(x), y):.1%}")
    model, seconds = fine_tune(tuned, train, arguments, quantize_aware=True, calibration=calibration)
    print(f"quantization-aware, as that second run: {accuracy(model.predict(x), y):.1%}, trained in {seconds:.0f} s")
    print(f"its int8 export: {accuracy_in_litert(model, x, y):.1%}")


if __name__ == "__main__":
    main()
