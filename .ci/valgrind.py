"""Runs every test model through the bridge under valgrind, and fails on an invalid access in native code of ours."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

MODELS = Path(__file__).resolve().parent.parent / "tests" / "models"


def recurrent_models():
    """Yield a training file for each kind of cell, with odd sizes and every optional input. No test model has one."""
    import numpy as np

    import mslite_train as mt
    from mslite_train.compiler import ir, ops
    from mslite_train.compiler.backends.ms import lower
    from mslite_train.compiler.objective import LossSpec
    from mslite_train.compiler.pipeline import training_graph
    from mslite_train.formats import msfile

    batch, steps, features, units = 14, 3, 2, 5
    functions = ("sigmoid",), ("tanh",), ("tanh",)
    cells = {
        ops.Cell("rnn", functions[2:]): 1,
        ops.Cell("gru", functions[:2]): 3,
        ops.Cell("gru", functions[:2], reset_after=True): 3,
        ops.Cell("lstm", functions, reverse=True): 4,
    }
    for cell, gates in cells.items():
        width = gates * units
        shapes = (features,), (width, features), (width, units), (width,), (width,), (batch, units)
        parameters = [
            ir.constant(f"p{n}", np.full(shape, 0.1, ir.FLOAT), ir.Role.PARAMETER) for n, shape in enumerate(shapes)
        ]
        x = ir.Value((batch, steps, features), ir.FLOAT, ir.Role.INPUT, "x")
        sequence = ops.permute(x, (1, 0, 2))
        masks = {"mask": ops.select(sequence, 2, 0) > 0, "dropout_mask": ops.full((batch, units), 2, ir.FLOAT)}
        inputs = ops.RecurrentInputs(sequence * parameters[0], *parameters[1:], **masks)
        graph = ir.Graph((x,), {"y": ops.permute(ops.recurrent_layer(cell, inputs)[0], (1, 0, 2))})
        yield msfile.write(lower(training_graph(graph, [LossSpec("mse", None)], [(mt.SGD(0.1), set(parameters))])))


def exercise(folder):
    import numpy as np

    import mslite_train as mt

    for number, path in enumerate(sorted(MODELS.glob("*.ms"))):
        with mt.TrainModel(path, threads=1 + number % 2) as model:
            x, y = (np.ones(info.shape, info.dtype) for info in model.inputs)
            model.step(x, y)
            model.step(x, y, after=lambda node: (node.inputs, node.outputs))
            model.set_weights(model.get_weights())
            model.set_virtual_batch(2)
            model.step(x, y)
            model.predict(x[:3])
            model.set_virtual_batch(1)
            model.export_micro_weights(folder / "weights", float16=True)
            with mt.Model(model.export_bytes(quantize=True)) as exported:
                exported.resize(2)
                exported.predict(x[:3], after=lambda node: node.outputs)
        with mt.capi.Model(path, train=mt.capi.TrainConfig()) as native:
            native.export(folder / "net.ms", inference=False, quantization=mt.capi.QuantizationType.WEIGHT)
        mt.TrainModel(folder / "net.ms").step(x, y)
    for path in sorted(folder.glob("recurrent-*.ms")):
        with mt.TrainModel(path, threads=2) as model:
            x, y = (np.ones(info.shape, info.dtype) for info in model.inputs)
            model.step(x, y)
            model.step(x, y, after=lambda node: node.outputs)
            model.predict(x)


def is_ours(error):
    """Whether a report is an invalid access or a definite leak in a call of the bundled runtime."""
    kind, libraries = error.findtext("kind"), [obj.text for obj in error.iter("obj")]
    if kind.startswith("Leak"):
        # Python does not free everything at exit, and the dynamic loader loses a few bytes of its own in dlopen.
        malloc_callers = libraries[1:2]
        if kind != "Leak_DefinitelyLost" or any("/ld-linux" in library for library in malloc_callers):
            return False
    return any("bundled/lib" in library for library in libraries)


def main():
    with tempfile.TemporaryDirectory() as folder:
        for number, data in enumerate(recurrent_models()):  # Compiling them under valgrind would be slow.
            (Path(folder) / f"recurrent-{number}.ms").write_bytes(data)
        report = Path(folder) / "report.xml"
        options = [
            "--undef-value-errors=no",
            "--num-callers=40",
            "--fair-sched=yes",
            "--xml=yes",
            f"--xml-file={report}",
        ]
        subprocess.run(
            ["valgrind", *options, sys.executable, __file__, folder],
            env=os.environ | {"PYTHONMALLOC": "malloc"},
            check=True,
        )
        errors = ElementTree.parse(report).findall("error")
    ours = list(filter(is_ours, errors))
    for error in ours:
        print(
            error.findtext("what") or error.findtext("xwhat/text"),
            *(name.text for name in error.iter("fn")),
            sep="\n  ",
        )
    print(f"valgrind: {len(ours)} invalid accesses or leaks in the bundled runtime")
    return bool(ours)


if __name__ == "__main__":
    sys.exit(exercise(Path(sys.argv[1])) if sys.argv[1:] else main())
