"""Files that hold a part of a model, or more than its weights: adapters, class names, open lengths and a Keras model.

`python stored_parts.py FOLDER` writes them with the version that is installed.
"""

import sys
from pathlib import Path

import numpy as np
from onnx import numpy_helper, parser
from stored_runs import HERE, StopAtStep4

import mslite_train as mt

CLASSES = ("007", "cat", "dog")
KERAS_SOURCE = HERE.parent / "compiler" / "keras_tagger.keras"
TOKENS = np.arange(72).reshape(12, 6) * 7 % 130
LABELS = np.arange(12) // 4  # Grouped by class, so the last rows are all of one.


def source(seed=0):
    net = parser.parse_model("""<ir_version: 8, opset_import: ["" : 17]>
        net (int64[N, T] x) => (float[N, 3] y) {
            a = Gather ("embed.weight", x)
            b = ReduceMean <axes = [1], keepdims = 0> (a)
            c = Gemm <transB = 1> (b, "body.weight")
            d = Relu (c)
            y = Gemm <transB = 1> (d, "fc.weight")
        }""")
    random = np.random.RandomState(seed)
    for name, shape in {"embed.weight": (130, 8), "body.weight": (8, 8), "fc.weight": (3, 8)}.items():
        net.graph.initializer.append(numpy_helper.from_array(random.normal(0, 1, shape).astype(np.float32), name))
    return net.SerializeToString()


def adapted(seed=0, *, quantize_frozen=True):
    options = {"lora": mt.LoRA(2, 4, targets="body"), "trainable": "fc.*", "input_shapes": {"x": (4, 6)}}
    return mt.TrainModel(
        mt.make_trainable(
            source(seed), optimizer=mt.Adam(0.05), batch_size=4, quantize_frozen=quantize_frozen, **options
        )
    )


def loader():
    return ((TOKENS[start : start + 4], LABELS[start : start + 4]) for start in range(0, 12, 4))


def fit(model, kind, checkpoint, *, first_part=False, epochs=3):
    options = {"epochs": epochs, "seed": 7, "metrics": ["accuracy"], "checkpoint": checkpoint, "verbose": 0}
    options["callbacks"] = [StopAtStep4()] if first_part else []
    if kind == "loader":
        return model.fit(loader, **options)
    return model.fit(TOKENS, LABELS, validation_split=0.25, **options)


def with_an_inline_weight():
    """Earlier releases took its first matrix for a literal."""
    net = parser.parse_model("""<ir_version: 8, opset_import: ["" : 17]>
        net (float[N, 2] x) => (float[N, 2] y) <float[2, 2] head = {1, 2, -3, 1}> {
            "first.weight" = Constant <value = float[2, 2] {0.5, -1, 2, 0.25}> ()
            a = MatMul (x, "first.weight")
            y = MatMul (a, head)
        }""")
    return mt.TrainModel(mt.make_trainable(net.SerializeToString(), batch_size=4))


def fit_inline(model, checkpoint, epochs):
    return model.fit(TOKENS[:, :2] / 130, LABELS % 2, epochs=epochs, seed=0, checkpoint=checkpoint, verbose=0)


def write_inline(folder):
    fit_inline(model := with_an_inline_weight(), folder / "inline.ckpt", 1)
    model.save_weights(folder / "inline.safetensors")


def main(folder):
    write_inline(folder)
    wanted = {}
    for kind in ("loader", "split"):
        first, model = adapted(), adapted()
        first.set_class_names(CLASSES)
        fit(first, kind, folder / f"adapted_{kind}.ckpt", first_part=True)
        model.set_class_names(CLASSES)
        wanted[f"{kind}_loss"] = fit(model, kind, None)["loss"]
    model.save(folder / "adapted.ms")
    model.save_weights(folder / "adapted.safetensors", trainable=True)
    model.save_adapter(folder / "adapter")
    for suffix in ("ms", "onnx", "tflite"):
        model.export(folder / f"exported.{suffix}")
    wanted |= {"outputs": model.predict(TOKENS), "short_outputs": model.predict(TOKENS[:, :3])}
    (folder / "keras.ms").write_bytes(mt.make_trainable(KERAS_SOURCE, optimizer=mt.SGD(0.05), batch_size=8))
    np.savez_compressed(folder / "adapted_results.npz", **wanted)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
