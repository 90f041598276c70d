"""Predict one sample with mslite-train, ONNX Runtime and LiteRT in turns, and print the results as Markdown.

It needs benchmarks/requirements.txt. The exit status is 1 if an output differs from the peer's.
"""

import argparse
import statistics
import sys
import time
from pathlib import Path

import numpy as np
import onnxruntime
from ai_edge_litert.interpreter import Interpreter
from compare import WORK
from comparison import cache
from comparison.catalog import NETS
from comparison.report import digits, section

import mslite_train as mt

FAMILIES = ("lstm", "gru", "convnext", "efficientnet", "vit", "resnet18")
# The titles of MLPerf Tiny's models, by file name.
TINY = {"pretrainedResnet": "ResNet-8", "vww_96_float": "Person detector", "kws_ref_model_float32": "Keyword spotter"}
ROUNDS = 7
TURN_SECONDS = 0.1


def open_onnx_runtime(path, threads):
    """Return a function that predicts with ONNX Runtime."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3  # Only errors are logged.
    session = onnxruntime.InferenceSession(path, options)
    return lambda x: session.run(None, {"x": x})[0]


def open_litert(path, threads):
    """Return a function that predicts with LiteRT."""
    interpreter = Interpreter(str(path), num_threads=threads)
    interpreter.allocate_tensors()
    input_index = interpreter.get_input_details()[0]["index"]
    output_index = interpreter.get_output_details()[0]["index"]

    def predict(x):
        interpreter.set_tensor(input_index, x)
        interpreter.invoke()
        return interpreter.get_tensor(output_index)

    return predict


def median_milliseconds(predictors, x):
    """Return the median time of each function on `x`. The functions take turns."""
    all_times = [[] for _ in predictors]
    for _ in range(ROUNDS):
        for predict, times in zip(predictors, all_times, strict=True):
            time.sleep(0.05)  # Let the other engine's threads stop spinning.
            end = time.perf_counter() + TURN_SECONDS
            while (start := time.perf_counter()) < end:
                predict(x)
                times.append(time.perf_counter() - start)
    return [1e3 * statistics.median(times) for times in all_times]


def compare_with_peer(title, path, peer, open_peer):
    """Check that both engines agree on the model at `path`, time them, and return a row of the table."""
    # LiteRT rounds the activations of the keyword spotter, whose weights are int8.
    tolerance = 0.05 if "kws" in path.name else 1e-3
    converted = mt.convert(path)
    cells = [title, peer]
    for threads in 1, 2:
        with mt.Model(converted, threads=threads) as model:
            x = np.random.default_rng(0).random(model.inputs[0].shape, np.float32)
            peer_predict = open_peer(path, threads)
            output = model.predict(x)
            peer_output = peer_predict(x)
            if np.abs(output - peer_output).max() > tolerance * np.abs(peer_output).max():
                sys.exit(f"{title}: the output differs from {peer}'s.")
            our_time, peer_time = median_milliseconds([model.predict, peer_predict], x)
        cells += [digits(our_time), digits(peer_time), f"{our_time / peer_time:.2f}"]
    return cells


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=WORK, help="the folder for prepared files")
    parser.add_argument("--tiny", type=Path, help="a folder with MLPerf Tiny's models")
    options = parser.parse_args()
    work = options.work.resolve()
    work.mkdir(parents=True, exist_ok=True)
    cache.prepare_nets([NETS[name] for name in FAMILIES], work)
    rows = []
    for name in FAMILIES:
        rows.append(compare_with_peer(NETS[name].title, work / f"{name}.row.onnx", "ONNX Runtime", open_onnx_runtime))
    if options.tiny:
        for name, title in TINY.items():
            rows.append(compare_with_peer(title, options.tiny / f"{name}.tflite", "LiteRT", open_litert))
    header = ["Net", "Peer", "Ours", "Peer's", "Ratio", "Ours, two threads", "Peer's", "Ratio"]
    print(section("Predicting one row", "Median milliseconds.", header, rows))


if __name__ == "__main__":
    main()
