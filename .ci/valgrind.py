"""Runs every test model through the bridge under valgrind, and fails on an invalid access in native code of ours."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

MODELS = Path(__file__).resolve().parent.parent / "tests" / "models"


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


def main():
    with tempfile.TemporaryDirectory() as folder:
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
    # The dynamic loader has harmless reports of its own, and Python does not free everything at exit.
    ours = [
        error
        for error in errors
        if any("bundled/lib" in obj.text for obj in error.iter("obj"))
        and (error.findtext("kind") == "Leak_DefinitelyLost" or not error.findtext("kind").startswith("Leak"))
    ]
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
