"""Compare `mslite-train fit auto` on plain rows with scikit-learn, on the data sets that come with that.

Each figure is a mean over stratified folds: accuracy for classes, and R² for numbers. "int8" is the export with
--quantize full, run in LiteRT. Needs scikit-learn and ai-edge-litert.
"""

import contextlib
import io
import os
import tempfile
import time
import warnings

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from int8_answers import predict_in_litert
from sklearn import compose, datasets, ensemble, linear_model, metrics, model_selection, neural_network
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import mslite_train as mt
from mslite_train.cli import main as run_command

FOLDS = 4
CLASSIFIERS = (linear_model.LogisticRegression, neural_network.MLPClassifier, ensemble.RandomForestClassifier)
REGRESSORS = (linear_model.Ridge, neural_network.MLPRegressor, ensemble.RandomForestRegressor)


def our_answers(x, y, test_x, *, has_classes):
    """Return the float model's answers, and the int8 export's."""
    with open("rows.csv", "w") as file:
        print(*(f"x{column}" for column in range(x.shape[1])), "y", sep=",", file=file)
        for row, label in zip(x, y, strict=True):
            print(*row, f"class {label}" if has_classes else label, sep=",", file=file)
    line = "fit auto rows.csv --label y --seed 0 --threads 1 -q -o net.ms --export net.tflite --quantize full"
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        assert not run_command(line.split())
    interpreter = Interpreter("net.tflite")
    interpreter.allocate_tensors()
    scale, zero_point = interpreter.get_output_details()[0]["quantization"]
    quantized = predict_in_litert(interpreter, test_x).astype(float)
    outputs = mt.Model("net.ms").predict(test_x), (quantized - zero_point) * (scale or 1)
    return [output.argmax(1) if has_classes else output[:, 0] for output in outputs]


def compare(name):
    has_classes = name != "diabetes"
    x, y = getattr(datasets, f"load_{name}")(return_X_y=True, **({} if has_classes else {"scaled": False}))
    x = x.astype(np.float32)
    folds = model_selection.StratifiedKFold if has_classes else model_selection.KFold
    score = metrics.accuracy_score if has_classes else metrics.r2_score
    rows, seconds = [], 0
    for train, test in folds(FOLDS, shuffle=True, random_state=0).split(x, y):
        start = time.process_time()
        answers = our_answers(x[train], y[train], x[test], has_classes=has_classes)
        seconds += time.process_time() - start
        for kind in CLASSIFIERS if has_classes else REGRESSORS:
            peer = make_pipeline(StandardScaler(), kind(random_state=0))
            if not has_classes:
                peer = compose.TransformedTargetRegressor(peer, transformer=StandardScaler())
            answers.append(peer.fit(x[train], y[train]).predict(x[test]))
        rows.append([score(y[test], each) for each in answers])
    print(f"| {name} | " + " | ".join(f"{mean:.3f}" for mean in np.mean(rows, 0)) + f" | {seconds / FOLDS:.1f} s |")


def main():
    warnings.simplefilter("ignore")
    print("| Data | auto | int8 | Linear | MLP | Random forest | CPU time of auto |")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for name in ("iris", "wine", "breast_cancer", "digits", "diabetes"):
            compare(name)


if __name__ == "__main__":
    main()
