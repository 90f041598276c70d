"""Runs on sources whose defaults have changed since. As a script, it writes their files into the given folder."""

import sys
from pathlib import Path

import numpy as np
from onnx import numpy_helper, parser

import mslite_train as mt

HERE = Path(__file__).parent
X, LABELS = np.sin(np.arange(96, dtype=np.float32)).reshape(16, 6), np.arange(16) % 3
_FIRST_LAYERS = {
    "numbered": """shape = Constant <value = int64[2] {1, 2}> ()
        bias = Reshape ("7", shape)
        b = Add (a, bias)""",
    "inline": """matrix = Constant <value = float[2, 2] {0.5, -1, 2, 0.25}> ()
        b = MatMul (a, matrix)""",
}
RUNS = [("numbered", False), ("numbered", True), ("inline", True), ("compiled", True)]


def source(kind):
    if kind == "compiled":  # Two dense layers, for which Keras was given Adam.
        return HERE / "compiled.keras"
    net = parser.parse_model(f"""<ir_version: 8, opset_import: ["" : 17]>
        net (float[N, 6] x) => (float[N, 3] y) {{
            a = MatMul (x, "first.weight")
            {_FIRST_LAYERS[kind]}
            c = Sigmoid (b)
            y = Gemm <transB = 1> (c, "head.weight")
        }}""")
    shapes = {"first.weight": (6, 2), "head.weight": (3, 2)} | ({"7": (2,)} if kind == "numbered" else {})
    for name, shape in shapes.items():
        values = np.random.RandomState(0).normal(size=shape).astype(np.float32)
        net.graph.initializer.append(numpy_helper.from_array(values, name))
    return net.SerializeToString()


def model_of(kind, adapted):
    model = mt.TrainModel(mt.make_trainable(source(kind), lora=mt.LoRA(2) if adapted else None, batch_size=8))
    model.learning_rate = 0.05
    return model


def stem_of(kind, adapted):
    return f"{kind}_lora" if adapted else kind


def fit(model, checkpoint, epochs):
    return model.fit(X, LABELS, epochs=epochs, seed=0, checkpoint=checkpoint, verbose=0)


def main(folder):
    folder.mkdir()
    outputs = {}
    for run in RUNS:
        model, stem = model_of(*run), stem_of(*run)
        fit(model, folder / f"{stem}.ckpt", 2)
        model.save_weights(folder / f"{stem}.safetensors")
        outputs[stem] = model.predict(X)
    np.savez_compressed(folder / "outputs.npz", **outputs)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
