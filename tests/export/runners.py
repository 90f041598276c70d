"""Runs each format's export in the runtime that it is for. Each function gives a list of the outputs."""

import ctypes
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from mslite_train import capi

STRICT = ["-std=c99", "-Wall", "-Wextra", "-Werror", "-pedantic"]


def as_stored(array, takes_bytes=False):
    array = np.asarray(array)
    if takes_bytes and array.dtype == np.uint8:
        return np.ascontiguousarray(array)
    return np.asarray(array, {"f": np.float32, "b": bool}.get(array.dtype.kind, np.int32), order="C")


def in_mindspore(data, *arrays):
    """Through MSModelResize, as an app does."""
    with capi.Model(data, context=capi.Context(threads=1)) as model:
        if [x.shape for x in model.inputs] != [a.shape for a in arrays]:
            model.resize([a.shape for a in arrays])
        stored = [as_stored(a, x.dtype == np.uint8) for a, x in zip(arrays, model.inputs, strict=True)]
        return [y.read() for y in model.predict([capi.Tensor("", a) for a in stored])]


def in_onnx_runtime(data, *arrays):
    import onnx
    import onnxruntime

    onnx.checker.check_model(data, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(data, options)
    return session.run(None, {x.name: a for x, a in zip(session.get_inputs(), arrays, strict=True)})


def on_grid(array, details):
    """As the input with those details takes it."""
    if np.asarray(array).dtype == details["dtype"] != np.int8:
        return np.asarray(array, order="C")
    if details["dtype"] not in (np.int8, np.uint8, np.int16) or not details["quantization_parameters"]["scales"].size:
        return as_stored(array)
    scale, zero = (details["quantization_parameters"][key][0] for key in ("scales", "zero_points"))
    limits = np.iinfo(details["dtype"])
    return np.asarray((np.rint(array / scale) + zero).clip(limits.min, limits.max), details["dtype"])


def off_grid(array, details):
    if array.dtype not in (np.int8, np.uint8, np.int16) or not details["quantization_parameters"]["scales"].size:
        return array
    scale, zero = (details["quantization_parameters"][key][0] for key in ("scales", "zero_points"))
    return (array.astype(np.float32) - zero) * scale


def in_litert(data, *arrays, xnnpack=True, strict=True):
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    kernels = OpResolverType.AUTO if xnnpack else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = Interpreter(model_content=data, num_threads=1, experimental_op_resolver_type=kernels)
    for details, array in zip(inputs := interpreter.get_input_details(), arrays, strict=True):
        interpreter.resize_tensor_input(details["index"], array.shape, strict=strict)
    interpreter.allocate_tensors()
    for details, array in zip(inputs, arrays, strict=True):
        interpreter.set_tensor(details["index"], on_grid(array, details))
    interpreter.invoke()
    return [off_grid(interpreter.get_tensor(y["index"]), y) for y in interpreter.get_output_details()]


class Micro:
    """TensorFlow Lite Micro, for a model with one output."""

    def __init__(self, data):
        from tflite_micro.python.tflite_micro.runtime import Interpreter

        self.interpreter = Interpreter.from_bytes(data, arena_size=1 << 27)

    def whole(self, *arrays):
        for at, array in enumerate(arrays):
            self.interpreter.set_input(array, at)
        self.interpreter.invoke()
        return self.interpreter.get_output(0)

    def __call__(self, *arrays):
        given = (on_grid(a, self.interpreter.get_input_details(at)) for at, a in enumerate(arrays))
        return [off_grid(self.whole(*given), self.interpreter.get_output_details(0))]


class Compiled:
    """The C, as a shared library."""

    def __init__(self, source, level="-O1"):
        self.text = source.decode()
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "net.c").write_bytes(source)
            subprocess.run(["cc", *STRICT, level, "-shared", "-fPIC", "net.c", "-lm"], cwd=folder, check=True)
            self.library = ctypes.CDLL(f"{folder}/a.out")

    def __call__(self, *arrays, function="net_predict"):
        kinds = re.findall(r"(\w+) \*output", re.search(rf"int {function}\(.*", self.text)[0])
        shapes = re.findall(r"/\* output\w*: .*shape \[(.*)\]", self.text)
        outputs = [
            np.zeros([*map(int, filter(None, shape.split(",")))], "float32" if kind == "float" else kind[:-2])
            for kind, shape in zip(kinds, shapes, strict=True)
        ]
        takes_bytes = "pixels as they are" in self.text
        given = [np.ascontiguousarray(a) if a.dtype == np.int8 else as_stored(a, takes_bytes) for a in arrays]
        self.status = getattr(self.library, function)(*(ctypes.c_void_p(a.ctypes.data) for a in (*given, *outputs)))
        return outputs


def in_c(data, *arrays):
    compiled = Compiled(data)
    outputs = compiled(*arrays)
    assert compiled.status == 0
    return outputs


RUNNERS = {
    "ms": in_mindspore,
    "onnx": in_onnx_runtime,
    "tflite": in_litert,
    "tflite without XNNPACK": lambda data, *arrays: in_litert(data, *arrays, xnnpack=False),
    "c": in_c,
}
