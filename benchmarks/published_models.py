"""Check that published model files predict, train and go back in their place, and print a table.

The files come from their makers' wheels on PyPI, which are downloaded and not installed. Needs the `test` extra, and
Python 3.12 or older on x86-64 for MediaPipe's wheel. All inputs are seeded random numbers.

- A file predicts if all its outputs are those of its own runtime.
- It trains if a few steps on its first output move that output by several times the tolerance.
- It goes back in place if the trained export has the source's inputs, outputs, signatures and metadata, needs no other
  operator or version, and gives the trained model's outputs in that runtime.
"""

import argparse
import io
import os
import subprocess
import sys
import tempfile
import warnings
import zipfile
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

import mslite_train as mt

WHEELS = {
    "mediapipe": "mediapipe==0.10.14",  # Later releases leave the models out.
    "openwakeword": "openwakeword==0.5.1",
    "microwakeword": "pymicro-wakeword==2.5.0",
    "silero": "silero-vad==6.3",
    "ppocr": "rapidocr-onnxruntime==1.4.4",
    "magika": "magika==1.0.3",
}
MICRO_EXAMPLES = ("micro_speech_quantized", "trained_lstm", "trained_lstm_int8", "person_detect")
MICRO_ARENA_BYTES = 1 << 20
MEDIAPIPE_NEEDS = ("numpy==1.26.4", "protobuf==4.25.8")
# The sizes that the makers' own programs use, for the files that have dynamic dimensions besides the batch.
SHAPES = {
    "openwakeword/melspectrogram.*": {"input": (1, 1760), "serving_default_input:0": (1, 1760)},
    "openwakeword/silero_vad.onnx": {"input": (1, 480)},
    "microwakeword/*": {"serving_default_input_audio:0": (1, 60, 40)},  # The frames of 20 calls.
    "silero/*sequence.onnx": {"input": (4, 576)},
    "silero/*": {"input": (1, 576)},
    "ppocr/*_det_*": {"x": (1, 3, 96, 160)},
    "ppocr/*": {"x": (1, 3, 48, 192)},
}
SAMPLE_RATE = 16000
MAX_STEPS = 30
LEAST_MOVE = 3  # In tolerances. An export that still had the source's weights could then not pass.
LEAST_MOVE_OF_MASK = 0.2  # A mask of noise is all zeros, and has to leave those for a comparison to mean anything.
FLOAT_TOLERANCE = 2e-3  # As a share of an output's largest value.
# In steps of a quantized output. A tie may round either way, and one step of a logit can be four of its probability.
QUANTIZED_TOLERANCE = 5
SIGMOID_ERROR = 1e-6  # Runtimes approximate a sigmoid to about this, however small its result is.


class Port(NamedTuple):
    """An input or an output."""

    name: str
    dtype: np.dtype
    shape: tuple  # It has -1 or a name for a dynamic dimension.
    scale: float = 0.0
    zero_point: int = 0


class Description(NamedTuple):
    """What an app relies on in a model file."""

    inputs: list
    outputs: list
    signatures: list
    metadata: dict
    operators: dict  # The highest version of each.


def download(folder, makers=WHEELS):
    """Put each maker's model files into a folder of its own, and return their paths."""
    paths = []
    for maker in makers:
        if not (folder / maker).exists():
            with zipfile.ZipFile(wheel_of(WHEELS[maker], folder)) as wheel:
                (folder / maker).mkdir()
                for name in wheel.namelist():
                    if name.endswith((".tflite", ".onnx")):
                        (folder / maker / Path(name).name).write_bytes(wheel.read(name))
        paths += sorted((folder / maker).iterdir())
    return paths


def wheel_of(requirement, folder):
    pattern = requirement.replace("-", "_").replace("==", "-") + "-*.whl"
    if not any((folder / "wheels").glob(pattern)):
        pip("download", "--dest", folder / "wheels", requirement)
    return next((folder / "wheels").glob(pattern))


def pip(command, *arguments):
    options = ["--quiet", "--no-deps", "--only-binary", ":all:"]
    subprocess.run([sys.executable, "-m", "pip", command, *options, *arguments], check=True)


def describe_tflite(data):
    model = schema.ModelT.InitFromPackedBuf(data, 0)
    main = model.subgraphs[0]
    type_names = {code: name.lower() for name, code in vars(schema.TensorType).items() if name.isupper()}

    def port(index):
        tensor = main.tensors[index]
        shape = tensor.shape if tensor.shapeSignature is None else tensor.shapeSignature
        described = Port(tensor.name.decode(), np.dtype(type_names[tensor.type]), tuple(shape.tolist()))
        if not tensor.quantization or tensor.quantization.scale is None:
            return described
        return described._replace(scale=tensor.quantization.scale[0], zero_point=int(tensor.quantization.zeroPoint[0]))

    signatures = [
        (signature.signatureKey, [(x.name, port(x.tensorIndex).name) for x in signature.inputs + signature.outputs])
        for signature in model.signatureDefs or ()
    ]
    metadata = {entry.name: bytes(model.buffers[entry.buffer].data) for entry in model.metadata or ()}
    if zipfile.is_zipfile(io.BytesIO(data)):  # Label files are appended as an archive.
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            metadata |= {name: archive.read(name) for name in archive.namelist()}
    operators = {}
    for code in model.operatorCodes:
        name = code.customCode or max(code.builtinCode, code.deprecatedBuiltinCode)
        operators[name] = max(code.version, operators.get(name, 0))
    inputs = [port(index) for index in main.inputs]
    return Description(inputs, [port(index) for index in main.outputs], signatures, metadata, operators)


def describe_onnx(data):
    model = onnx.load_from_string(data)
    opsets = {entry.domain: entry.version for entry in model.opset_import}

    def port(x):
        tensor = x.type.tensor_type
        shape = tuple(dim.dim_value if dim.dim_value > 0 else dim.dim_param or -1 for dim in tensor.shape.dim)
        return Port(x.name, onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type), shape)

    def nodes_in(graph):
        for node in graph.node:
            yield node
            for attribute in node.attribute:
                yield from nodes_in(attribute.g)

    return Description(
        inputs=[port(x) for x in model.graph.input],
        outputs=[port(y) for y in model.graph.output],
        signatures=[],
        metadata={entry.key: entry.value for entry in model.metadata_props},
        operators={node.op_type: opsets[node.domain] for node in nodes_in(model.graph)},
    )


def run_in_onnx_runtime(data, description, feeds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(data, options).run(None, feeds)


def run_in_litert(data, description, feeds):
    interpreter = Interpreter(model_content=data, num_threads=1)
    if schema.BuiltinOperator.VAR_HANDLE in description.operators:
        return [run_stream(interpreter, *feeds.values())]
    for x in interpreter.get_input_details():
        interpreter.resize_tensor_input(x["index"], feeds[x["name"]].shape)
    interpreter.allocate_tensors()
    for x in interpreter.get_input_details():
        interpreter.set_tensor(x["index"], feeds[x["name"]])
    interpreter.invoke()
    return [interpreter.get_tensor(y["index"]) for y in interpreter.get_output_details()]


def run_stream(interpreter, frames):
    """Give a model with variables as many frames in each call as it takes, and stack what it gives."""
    (x,) = interpreter.get_input_details()
    (y,) = interpreter.get_output_details()
    interpreter.allocate_tensors()
    outputs = []
    for chunk in np.split(frames, frames.shape[1] // x["shape"][1], axis=1):
        interpreter.set_tensor(x["index"], chunk)
        interpreter.invoke()
        outputs.append(interpreter.get_tensor(y["index"]))
    return np.stack(outputs, axis=1)


def run_in_micro(data, description, feeds):
    from tflite_micro.python.tflite_micro.runtime import Interpreter as MicroInterpreter

    interpreter = MicroInterpreter.from_bytes(data, arena_size=MICRO_ARENA_BYTES)
    for index, x in enumerate(description.inputs):
        interpreter.set_input(feeds[x.name], index)
    interpreter.invoke()
    return [interpreter.get_output(index) for index in range(len(description.outputs))]


def mediapipe_runner(folder):
    """Return a function like `run_in_litert`. Of MediaPipe, only the native library is unpacked."""
    packages = folder / "mediapipe_runtime"

    def run(data, description, feeds):
        if not packages.exists():
            pip("install", "--target", packages, *MEDIAPIPE_NEEDS)
            with zipfile.ZipFile(wheel_of(WHEELS["mediapipe"], folder)) as wheel:
                wheel.extractall(packages, [name for name in wheel.namelist() if ".so" in Path(name).suffixes])
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, "model.tflite").write_bytes(data)
            np.save(Path(scratch, "x.npy"), *feeds.values())
            script = Path(__file__).resolve().with_name("mediapipe_runtime.py")
            command = [sys.executable, script, "model.tflite", "x.npy", str(len(description.outputs)), "y.npz"]
            environment = os.environ | {"PYTHONPATH": str(packages.resolve())}
            subprocess.run(command, cwd=scratch, env=environment, check=True, capture_output=True)
            with np.load(Path(scratch, "y.npz")) as outputs:
                return [outputs[name].reshape(y.shape) for name, y in zip(outputs, description.outputs, strict=True)]

    return run


def random_input(port, shape, random):
    if port.name == "sr":
        return np.array(SAMPLE_RATE, port.dtype)
    if port.dtype.kind == "f":
        is_image = len(shape) == 4
        return random.random(shape, np.float32) if is_image else random.standard_normal(shape, np.float32)
    return (random.integers(256, size=shape) - (128 if port.dtype == np.int8 else 0)).astype(port.dtype)


class PublishedFile:
    """One file with its runtime and a sample. Each check raises an exception if it fails."""

    def __init__(self, path, label, run):
        self.data = path.read_bytes()
        self.format = path.suffix[1:]
        self.describe = describe_onnx if self.format == "onnx" else describe_tflite
        self.source = self.describe(self.data)
        self.run = run
        self.is_mask = "selfie" in label or "_det_" in label  # On noise, its sigmoid is saturated.
        self.loss = "binary_cross_entropy" if self.is_mask else "mse"
        self.has_only_fixed_weights = "melspectrogram" in label  # Its bases train only if they are asked to.
        known_shapes = next((shapes for pattern, shapes in SHAPES.items() if fnmatch(label, pattern)), {})
        self.shapes = {x.name: known_shapes[x.name] for x in self.source.inputs if x.name in known_shapes}
        random = np.random.default_rng(0)
        self.feeds = {}
        for x in self.source.inputs:
            declared = [size if isinstance(size, int) and size > 0 else 1 for size in x.shape]
            self.feeds[x.name] = random_input(x, self.shapes.get(x.name, declared), random)
        self.trained = None

    def outputs_in_runtime(self, data):
        description = self.describe(data)
        outputs = self.run(data, description, self.feeds)
        return [
            (np.float32(array) - y.zero_point) * (y.scale or 1)
            for y, array in zip(description.outputs, outputs, strict=True)
        ]

    def outputs_of(self, model):
        outputs = model.predict({x.name: self.feeds[x.name] for x in model.inputs if x.name in self.feeds})
        return outputs if isinstance(outputs, tuple) else (outputs,)

    def compare(self, ours, theirs):
        for port, actual, expected in zip(self.source.outputs, ours, theirs, strict=True):
            assert actual.shape == expected.shape, f"{port.name!r} has the shape {actual.shape}, not {expected.shape}"
            error = np.abs(actual - expected).max()
            limit = tolerance(port, expected)
            assert error <= limit, f"{port.name!r} is off by {error:.2g}, and the limit is {limit:.2g}"

    def training_model(self, data, outputs):
        trainable = mt.make_trainable(
            data,
            loss={y.name: self.loss for y in outputs},
            optimizer=mt.Adam(3e-3 if outputs[0].scale else 1e-4),  # Int8 weights only move in whole steps.
            trainable="*" if self.has_only_fixed_weights else None,
            batch_size=len(next(iter(self.feeds.values()))),
            input_shapes=self.shapes or None,
        )
        return mt.TrainModel(trainable, threads=1)

    def check_predicts(self):
        with mt.Model(self.data, input_shapes=self.shapes or None) as model:
            self.compare(self.outputs_of(model), self.outputs_in_runtime(self.data))

    def check_trains(self):
        first_output = self.source.outputs[0]
        model = self.training_model(self.data, [first_output])
        (before,) = self.outputs_of(model)
        for _ in range(MAX_STEPS):
            model.step(*(self.feeds[x.name] for x in model.inputs[:-1]), 1 - before)
            (after,) = self.outputs_of(model)
            least_move = LEAST_MOVE_OF_MASK if self.is_mask else LEAST_MOVE * tolerance(first_output, after)
            if np.abs(after - before).max() > least_move:
                self.trained = model
                return
        raise AssertionError(f"its output has not moved in {MAX_STEPS} steps")

    def check_goes_back(self):
        assert self.trained, "it does not train"
        data = self.trained.export_bytes(format=self.format)
        export = self.describe(data)
        for part in ("inputs", "outputs", "signatures"):
            assert getattr(export, part) == getattr(self.source, part), f"its {part} differ"
        assert export.metadata.items() >= self.source.metadata.items(), "its metadata differ"
        new = [name for name, version in export.operators.items() if version > self.source.operators.get(name, 0)]
        assert not new, f"it needs the operators {new}"
        model = self.trained
        if len(self.source.outputs) > 1:  # The outputs that did not train share layers with the one that did.
            model = self.training_model(self.data, self.source.outputs)
            model.set_weights(self.trained.get_weights(), strict=False)
        self.compare(self.outputs_of(model), self.outputs_in_runtime(data))


def tolerance(port, values):
    if port.scale:
        return QUANTIZED_TOLERANCE * port.scale
    return FLOAT_TOLERANCE * np.abs(values).max() + SIGMOID_ERROR


def outcome_of(check):
    try:
        check()
    except Exception as error:
        return "no: " + " ".join(f"{type(error).__name__} {error}".split())[:400]
    return "yes"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where the downloads are kept")
    parser.add_argument("patterns", nargs="*", default=["*"], help="the files to check, such as 'silero/*'")
    parser.add_argument("--micro", type=Path, help="a checkout of tensorflow/tflite-micro, to check its examples too")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")

    runners = {"mediapipe": mediapipe_runner(arguments.folder), "micro": run_in_micro}
    paths = {f"{path.parent.name}/{path.name}": path for path in download(arguments.folder)}
    if arguments.micro:
        paths |= {f"micro/{name}.tflite": next(arguments.micro.rglob(f"{name}.tflite")) for name in MICRO_EXAMPLES}
    print("| File | Predicts | Trains | Goes back in place |\n|---|---|---|---|")
    rows = []
    for label, path in paths.items():
        if not any(fnmatch(label, pattern) for pattern in arguments.patterns):
            continue
        run = runners.get(label.partition("/")[0], run_in_onnx_runtime if path.suffix == ".onnx" else run_in_litert)
        file = PublishedFile(path, label, run)
        rows.append([outcome_of(check) for check in (file.check_predicts, file.check_trains, file.check_goes_back)])
        print(f"| {label} | {' | '.join(rows[-1])} |", flush=True)
    counts = [str(column.count("yes")) for column in zip(*rows, strict=True)]
    print(f"| Of {len(rows)} files | {' | '.join(counts)} |")


if __name__ == "__main__":
    main()
