"""Train a classifier of photos as Frigate does, with Keras and with this package, and compare the whole processes.

A frozen MobileNetV2 of width 0.35 gets a dense head, trains for 50 epochs on four fifths of 200 photos, and is written
as uint8 TFLite. The photos show Fashion-MNIST's garments before real backgrounds. Both files are judged in LiteRT.

Needs TensorFlow, scikit-learn, ai-edge-litert and Debian's dataset-fashion-mnist. The inputs are made once, and kept in
a folder with each side's last result.
"""

import argparse
import gzip
import json
import os
import subprocess
import sys
import time
from importlib.resources import files
from pathlib import Path

import numpy as np
from PIL import Image

SIDE, BATCH_SIZE, EPOCHS = 224, 16, 50
GARMENTS = {"bag": 8, "coat": 4, "sneaker": 7, "trousers": 1}
FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
OUR_COMMAND = (
    f"fit net.keras photos --epochs {EPOCHS} --batch-size {BATCH_SIZE} --validation-split 0.2 --mean 0 --std 1 "
    "--export ours.tflite --quantize full --io uint8 --seed 0 --quiet"
)


def write_photos(folder, part, count):
    """Write `count` JPEG files of each class, from Fashion-MNIST's "train" or "t10k" part."""
    pixels = gzip.decompress((FASHION_MNIST / f"{part}-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((FASHION_MNIST / f"{part}-labels-idx1-ubyte.gz").read_bytes())
    garments = np.frombuffer(pixels, np.uint8, offset=16).reshape(-1, 28, 28)
    scenes = [Image.open(files("sklearn") / "datasets" / "images" / name) for name in ("china.jpg", "flower.jpg")]
    random = np.random.default_rng(count)
    for name, label in GARMENTS.items():
        (folder / name).mkdir(parents=True)
        for index, garment in enumerate(garments[np.frombuffer(labels, np.uint8, offset=8) == label][:count]):
            left, top = random.integers(320), random.integers(107)
            photo = scenes[index % 2].crop((left, top, left + 320, top + 320))
            side = int(random.integers(220, 300))
            shades = Image.fromarray(garment).resize((side, side), Image.Resampling.BICUBIC)
            tinted = np.asarray(shades)[..., None] * random.uniform(0.5, 1, 3)
            corner = tuple(random.integers(320 - side, size=2).tolist())
            photo.paste(
                Image.fromarray(tinted.astype(np.uint8)), corner, shades.point(lambda shade: min(8 * shade, 255))
            )
            photo.save(folder / name / f"{index:03}.jpg", quality=90)


def read_photo(path):
    return np.asarray(Image.open(path).resize((SIDE, SIDE), Image.Resampling.BILINEAR))


def classifier_on(base):
    import keras

    base.trainable = False
    head = [keras.layers.Dense(128, "relu"), keras.layers.Dropout(0.3), keras.layers.Dense(len(GARMENTS), "softmax")]
    net = keras.Sequential([keras.Input((SIDE, SIDE, 3)), base, keras.layers.GlobalAveragePooling2D(), *head])
    net.compile(keras.optimizers.Adam(1e-3), "categorical_crossentropy", metrics=["accuracy"])
    return net


def make_inputs(weights):
    import keras

    keras.utils.set_random_seed(0)
    if not Path("photos").exists():
        write_photos(Path("photos"), "train", 50)
        write_photos(Path("test"), "t10k", 150)
    if weights == "imagenet":
        base = keras.applications.MobileNetV2((SIDE, SIDE, 3), alpha=0.35, include_top=False)
    else:
        from narrow_mobilenet import narrow_net

        base = narrow_net(np.float32([read_photo(path) for path in sorted(Path("photos").glob("*/*"))[::5]]) / 255)
    classifier_on(base).save("net.keras")


def train_with_keras():
    import tensorflow as tf

    tf.keras.utils.set_random_seed(0)
    net = tf.keras.models.load_model("net.keras")
    reader = tf.keras.preprocessing.image.ImageDataGenerator(rescale=1 / 255, validation_split=0.2)
    batches = reader.flow_from_directory("photos", (SIDE, SIDE), batch_size=BATCH_SIZE, subset="training")
    net.fit(batches, epochs=EPOCHS, verbose=0)
    converter = tf.lite.TFLiteConverter.from_keras_model(net)
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: (
        [read_photo(path)[None] / np.float32(255)] for path in Path("photos").glob("*/*")
    )
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
    converter.inference_input_type = converter.inference_output_type = tf.uint8
    Path("keras.tflite").write_bytes(converter.convert())


def accuracy_in_litert(path):
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(path), num_threads=1)
    interpreter.allocate_tensors()
    (source,), (result,) = interpreter.get_input_details(), interpreter.get_output_details()
    is_right = []
    for photo in Path("test").glob("*/*"):
        interpreter.set_tensor(source["index"], read_photo(photo)[None])
        interpreter.invoke()
        is_right.append(list(GARMENTS)[interpreter.get_tensor(result["index"]).argmax()] == photo.parent.name)
    return float(np.mean(is_right))


def measure(side, arguments):
    """Run a Python process to its end, and store what it took, and the accuracy of the file that it wrote."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"The run of {side} failed.")
    result = {
        "wall s": time.perf_counter() - start,
        "CPU s": usage.ru_utime + usage.ru_stime,
        "peak MiB": usage.ru_maxrss / 1024,
        "file KiB": Path(f"{side}.tflite").stat().st_size / 1024,
        "accuracy %": 100 * accuracy_in_litert(f"{side}.tflite"),
    }
    Path(f"{side}.json").write_text(json.dumps(result))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sides", nargs="*", choices=("ours", "keras"), default=["ours", "keras"])
    parser.add_argument("--weights", choices=("imagenet", "timm"), default="imagenet", help="timm's are cut to size")
    parser.add_argument("--child", choices=("inputs", "keras"), help=argparse.SUPPRESS)
    options = parser.parse_args()
    child = [str(Path(__file__).resolve()), ".", "--weights", options.weights, "--child"]
    options.folder.mkdir(parents=True, exist_ok=True)
    os.chdir(options.folder)
    if options.child == "inputs":
        make_inputs(options.weights)
    elif options.child == "keras":
        train_with_keras()
    else:
        if not Path("net.keras").exists():
            subprocess.run([sys.executable, *child, "inputs"], check=True)
        for side in options.sides:
            measure(side, [*child, "keras"] if side == "keras" else ["-m", "mslite_train", *OUR_COMMAND.split()])
        print_results()


def print_results():
    results = {
        path.stem: json.loads(path.read_text()) for path in map(Path, ("ours.json", "keras.json")) if path.exists()
    }
    for side, result in results.items():
        print(f"{side}: " + ", ".join(f"{value:.1f} {name}" for name, value in result.items()))
    if len(results) == 2:
        ours, keras = results.values()
        print("ours / keras: " + ", ".join(f"{ours[name] / keras[name]:.2f} {name}" for name in ours))


if __name__ == "__main__":
    main()
