"""Measure how many of their answers timm's pretrained nets keep in LiteRT, after an export with quantize="full".

Needs timm, scikit-image, scikit-learn and ai-edge-litert. The nets and the photos are made once, and kept in a folder.
"""

import argparse
import time
import warnings
from importlib.metadata import version
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter

import mslite_train as mt

NETS = {
    "mobilenetv3_small_100": "lamb_in1k",
    "efficientnet_b0": "ra_in1k",
    "mobilenetv2_100": "ra_in1k",
}
SIDE = 224
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
# Photos that come with scikit-image, and two that come with scikit-learn.
CALIBRATION_PHOTOS = ("astronaut.png", "coffee.png", "rocket.jpg", "coins.png", "ihc.png", "grass.png", "china.jpg")
OTHER_PHOTOS = ("chelsea.png", "motorcycle_left.png", "camera.png", "retina.jpg", "brick.png", "flower.jpg")


def random_crops(names, count, seed):
    """Return square crops of the photos in turn, each with 60% to all of its photo's shorter side."""
    from importlib.resources import files

    from PIL import Image

    folders = [files("skimage") / "data", files("sklearn") / "datasets" / "images"]
    photos = [Image.open(folder / name) for name in names for folder in folders if (folder / name).is_file()]
    random = np.random.default_rng(seed)
    crops = []
    for index in range(count):
        photo = photos[index % len(photos)].convert("RGB")
        side = int(min(photo.size) * random.uniform(0.6, 1))
        left, top = (int(random.integers(length - side + 1)) for length in photo.size)
        crops.append(photo.resize((SIDE, SIDE), Image.Resampling.BICUBIC, (left, top, left + side, top + side)))
    return np.array(crops)


def load_photos(folder):
    """Return normalized images with channels first, by their use."""
    path = folder / "photos.npz"
    if not path.exists():
        np.savez(
            path,
            calibration=random_crops(CALIBRATION_PHOTOS, 128, seed=0),
            other_crops=random_crops(CALIBRATION_PHOTOS, 420, seed=1),
            other_photos=random_crops(OTHER_PHOTOS, 204, seed=2),
        )
    return {use: ((x / np.float32(255) - MEAN) / STD).transpose(0, 3, 1, 2).copy() for use, x in np.load(path).items()}


def export_missing_nets(folder, names):
    missing = [name for name in names if not (folder / f"{name}.onnx").exists()]
    if not missing:
        return
    import torch

    # PyPI's torchvision cannot load its own operators beside a CPU build of PyTorch, but it names these two.
    if version("torch").endswith("+cpu") and not version("torchvision").endswith("+cpu"):
        for operator in ("nms", "qnms"):
            torch.library.define(f"torchvision::{operator}", "(Tensor boxes, Tensor scores, float threshold) -> Tensor")
    import timm

    for name in missing:
        net = timm.create_model(f"{name}.{NETS[name]}", pretrained=True).eval()
        torch.onnx.export(
            net, (torch.zeros(2, 3, SIDE, SIDE),), folder / f"{name}.onnx",
            input_names=["x"], output_names=["y"], dynamic_axes={"x": {0: "n"}, "y": {0: "n"}}, dynamo=False,
        )  # fmt: skip


def predict_in_litert(interpreter, images):
    (source,), (result,) = interpreter.get_input_details(), interpreter.get_output_details()
    scale, zero_point = source["quantization"]
    if scale:
        limits = np.iinfo(source["dtype"])
        images = np.rint(images / scale + zero_point).clip(limits.min, limits.max).astype(source["dtype"])
    scores = []
    for image in images:
        interpreter.set_tensor(source["index"], image[None])
        interpreter.invoke()
        scores.append(interpreter.get_tensor(result["index"])[0])
    return np.array(scores)


def share_of_integer_convolutions(interpreter):
    types = {tensor["index"]: tensor["dtype"] for tensor in interpreter.get_tensor_details()}
    nodes = interpreter._get_ops_details()  # noqa: SLF001
    convolutions = [node for node in nodes if "CONV_2D" in node["op_name"]]
    return np.mean([types[node["inputs"][0]] != np.float32 for node in convolutions])


def measure(path, photos, **options):
    with mt.TrainModel(mt.make_trainable(path, batch_size=4), threads=1) as model:
        start = time.process_time()
        data = model.export_bytes(format="tflite", batch_size=1, calibration=photos["calibration"], **options)
        seconds = time.process_time() - start
        interpreter = Interpreter(model_content=data, num_threads=1)
        interpreter.allocate_tensors()
        print(f"{path.stem}: exported in {seconds:.0f} s, ", end="")
        print(f"{share_of_integer_convolutions(interpreter):.0%} of the convolutions take integers")
        for use in ("other_crops", "other_photos"):
            is_kept = predict_in_litert(interpreter, photos[use]).argmax(1) == model.predict(photos[use]).argmax(1)
            print(f"  {is_kept.mean():.1%} of the answers kept on {len(is_kept)} {use.replace('_', ' ')}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--nets", nargs="*", choices=NETS, default=list(NETS))
    parser.add_argument("--quantize", choices=("full", "int16"), default="full")
    parser.add_argument("--int8-throughout", action="store_true")
    parser.add_argument("--calibration", type=int, default=128, help="how many of the 128 crops calibrate")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    arguments.folder.mkdir(parents=True, exist_ok=True)
    export_missing_nets(arguments.folder, arguments.nets)
    photos = load_photos(arguments.folder)
    photos["calibration"] = photos["calibration"][: arguments.calibration]
    options = {"keep_float": []} if arguments.int8_throughout else {}
    for name in arguments.nets:
        measure(arguments.folder / f"{name}.onnx", photos, quantize=arguments.quantize, **options)


if __name__ == "__main__":
    main()
