"""Predict one row with mslite-train, ONNX Runtime and LiteRT in turns, and print the results as Markdown.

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
TINY = {"pretrainedResnet": "ResNet-8", "vww_96_float": "Person detector", "kws_ref_model_float32": "Keyword spotter"}
ROUNDS, TURN_SECONDS = 7, 0.1


def in_onnx_runtime(path, threads):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(path, options)
    return lambda x: session.run(None, {"x": x})[0]


def in_litert(path, threads):
    interpreter = Interpreter(str(path), num_threads=threads)
    interpreter.allocate_tensors()
    given, result = interpreter.get_input_details()[0]["index"], interpreter.get_output_details()[0]["index"]

    def run(x):
        interpreter.set_tensor(given, x)
        interpreter.invoke()
        return interpreter.get_tensor(result)

    return run


def milliseconds(engines, x):
    times = [[] for _ in engines]
    for _ in range(ROUNDS):
        for run, own in zip(engines, times, strict=True):
            time.sleep(0.05)  # For the other's threads to stop spinning.
            end = time.perf_counter() + TURN_SECONDS
            while (start := time.perf_counter()) < end:
                run(x)
                own.append(time.perf_counter() - start)
    return [1e3 * statistics.median(own) for own in times]


def row(title, path, peer, open_peer):
    cells, data = [title, peer], mt.convert(path)
    for threads in 1, 2:
        with mt.Model(data, threads=threads) as model:
            x = np.random.default_rng(0).random(model.inputs[0].shape, np.float32)
            engines = model.predict, open_peer(path, threads)
            ours, theirs = (run(x) for run in engines)
            # LiteRT rounds the activations of the keyword spotter, whose weights are int8.
            if np.abs(ours - theirs).max() > (0.05 if "kws" in path.name else 1e-3) * np.abs(theirs).max():
                sys.exit(f"{title}: the output differs from {peer}'s.")
            ours, theirs = milliseconds(engines, x)
        cells += [digits(ours), digits(theirs), f"{ours / theirs:.2f}"]
    return cells


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=WORK, help="the folder for prepared files")
    parser.add_argument("--tiny", type=Path, help="a folder with MLPerf Tiny's models")
    options = parser.parse_args()
    (work := options.work.resolve()).mkdir(parents=True, exist_ok=True)
    cache.prepare_nets([NETS[name] for name in FAMILIES], work)
    rows = [row(NETS[name].title, work / f"{name}.row.onnx", "ONNX Runtime", in_onnx_runtime) for name in FAMILIES]
    for name, title in TINY.items() if options.tiny else ():
        rows.append(row(title, options.tiny / f"{name}.tflite", "LiteRT", in_litert))
    header = ["Net", "Peer", "Ours", "Peer's", "Ratio", "Ours, two threads", "Peer's", "Ratio"]
    print(section("Predicting one row", "Median milliseconds.", header, rows))


if __name__ == "__main__":
    main()
