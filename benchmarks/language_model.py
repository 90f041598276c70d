"""Train LoRA adapters of SmolLM2-135M with mslite-train and with peft in turns, and print the results as Markdown.

It needs benchmarks/requirements.txt, and downloads the model (270 MB). Each engine has a process of its own. The exit
status is 1 if the float32 losses differ from peft's, or if the first int8 loss is more than 2% from float32's.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from comparison.report import MIB, digits, section
from comparison.worker import peak_bytes

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LORA_TARGETS = ["q_proj", "v_proj"]
LORA_RANK = 8
LORA_ALPHA = 16
LEARNING_RATE = 1e-3
BATCH_SIZE = 2
# The two sequence lengths that are timed.
LONG = 128
SHORT = 32
ENGINE_TITLES = {"float32": "mslite-train", "int8": "With `quantize_frozen`", "peft": "peft"}
EXPORTS = [("onnx", False), ("tflite", False), ("ms", False), ("onnx", True), ("tflite", True), ("ms", True)]

# In an engine's process, the function that trains one step and returns the loss. Frameworks are imported inside
# functions, so that no process is charged for another engine's memory.
train_step = None


class Measurement(NamedTuple):
    first_losses: list[float]
    long_seconds: float
    short_seconds: float
    peak_bytes: int


def load_pretrained():
    import torch
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, use_cache=False)


def write_source(work):
    """Write the model as ONNX, the tokens to train on, and the adapter that all engines start from."""
    from pydoc_data.topics import topics

    import peft
    import torch
    import transformers

    text = " ".join(topics["objects"].split())
    token_ids = transformers.AutoTokenizer.from_pretrained(MODEL)(text)["input_ids"]
    # Each sequence has one token more than the input, since the labels are the next tokens.
    tokens = np.reshape(token_ids[: BATCH_SIZE * (LONG + 1)], (BATCH_SIZE, -1))
    np.save(work / "text.npy", tokens)
    inputs = {
        "input_ids": torch.tensor(tokens[:, :LONG]),
        "attention_mask": torch.ones(BATCH_SIZE, LONG, dtype=torch.int64),
    }
    axes = {name: {0: "batch", 1: "length"} for name in inputs}
    torch.manual_seed(0)
    config = peft.LoraConfig(r=LORA_RANK, lora_alpha=LORA_ALPHA, target_modules=LORA_TARGETS)
    peft.get_peft_model(load_pretrained(), config).save_pretrained(work / "adapter")
    torch.onnx.export(load_pretrained(), (), work / "model.onnx", kwargs=inputs, dynamic_shapes=axes, verbose=False)


def write_trainable(work, engine):
    """Write the training model of one of our engines. Return the seconds and the peak memory that this took."""
    import mslite_train as mt

    lora = mt.LoRA(LORA_RANK, LORA_ALPHA, targets=LORA_TARGETS)
    start = time.perf_counter()
    training_model = mt.make_trainable(
        work / "model.onnx",
        optimizer=mt.Adam(LEARNING_RATE),
        batch_size=BATCH_SIZE,
        quantize_frozen=engine == "int8",
        lora=lora,
        input_shapes={"input_ids": (BATCH_SIZE, LONG)},
    )
    (work / f"{engine}.ms").write_bytes(training_model)
    return time.perf_counter() - start, peak_bytes()


def our_step_function(work, engine, threads):
    import mslite_train as mt

    model = mt.TrainModel(work / f"{engine}.ms", threads=threads)
    model.load_adapter(work / "adapter")
    return lambda x, y: model.step(x, np.ones_like(x), y)


def peft_step_function(work, threads):
    import peft
    import torch

    torch.set_num_threads(threads)
    model = peft.PeftModel.from_pretrained(load_pretrained(), work / "adapter", is_trainable=True).train()
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], LEARNING_RATE, fused=True)

    def step(x, y):
        optimizer.zero_grad()
        logits = model(torch.tensor(x), torch.ones(x.shape, dtype=torch.int64)).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), torch.tensor(y).flatten())
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def open_engine(work, engine, threads):
    global train_step
    train_step = peft_step_function(work, threads) if engine == "peft" else our_step_function(work, engine, threads)


def take_turn(work, length):
    """Train two steps, and return their losses and the second one's time. The first step at a new length plans it."""
    tokens = np.load(work / "text.npy")
    x = tokens[:, :length]
    y = tokens[:, 1 : length + 1]
    first_loss = train_step(x, y)
    start = time.perf_counter()
    second_loss = train_step(x, y)
    return [first_loss, second_loss], time.perf_counter() - start


def new_process():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def call_in_new_process(function, *arguments):
    with new_process() as process:
        return process.submit(function, *arguments).result()


def measure(work, threads, rounds):
    """Return each engine's Measurement. The engines take turns at each length."""
    os.environ["OMP_NUM_THREADS"] = str(threads)
    processes = {engine: new_process() for engine in ENGINE_TITLES}
    for engine, process in processes.items():
        process.submit(open_engine, work, engine, threads).result()

    first_losses = {}
    times = {engine: {LONG: [], SHORT: []} for engine in processes}
    for length in [LONG, SHORT] * rounds:
        for engine, process in processes.items():
            time.sleep(0.3)  # Let the previous engine's threads stop spinning.
            losses, seconds = process.submit(take_turn, work, length).result()
            first_losses.setdefault(engine, losses)
            times[engine][length].append(seconds)

    measurements = {}
    for engine, process in processes.items():
        with process:
            measurements[engine] = Measurement(
                first_losses=first_losses[engine],
                long_seconds=statistics.median(times[engine][LONG]),
                short_seconds=statistics.median(times[engine][SHORT]),
                peak_bytes=process.submit(peak_bytes).result(),
            )
    return measurements


def report_make_trainable(work):
    """Write our two training models, and print what that cost."""
    source_bytes = sum(path.stat().st_size for path in work.glob("model.onnx*"))
    rows = []
    for engine in "float32", "int8":
        seconds, peak = call_in_new_process(write_trainable, work, engine)
        rows.append([ENGINE_TITLES[engine], digits(seconds), digits(peak / MIB), f"{peak / source_bytes:.2f}"])
    header = ["", "Seconds", "Peak MiB", "Over the source's size"]
    print(section("make_trainable", f"The source has {source_bytes / MIB:.0f} MiB.", header, rows), end="\n\n")


def report_training(work, rounds):
    """Measure on one thread and on two, and print the table. Return the measurements on two."""
    rows = []
    for threads in 1, 2:
        measurements = measure(work, threads, rounds)
        for engine, result in measurements.items():
            rows.append(
                [
                    ENGINE_TITLES[engine],
                    str(threads),
                    digits(result.long_seconds),
                    digits(result.long_seconds / measurements["peft"].long_seconds),
                    digits(result.short_seconds / result.long_seconds),
                    digits(result.peak_bytes / MIB),
                    f"{result.first_losses[0]:.4f}",
                ]
            )
    header = ["", "Threads", "Seconds", "Over peft's", f"{SHORT} tokens over {LONG}", "Peak MiB", "First loss"]
    print(section("Training", f"Median steps of {BATCH_SIZE} rows of {LONG} tokens.", header, rows))
    return measurements


def measure_export(work, suffix, quantize):
    """Train a step with `quantize_frozen`. Return the CPU seconds of an export, and the peaks before and after it."""
    import mslite_train as mt

    model = mt.TrainModel(work / "int8.ms", threads=1)
    tokens = np.load(work / "text.npy")
    model.step(tokens[:, :-1], np.ones_like(tokens[:, 1:]), tokens[:, 1:])
    training_peak = peak_bytes()
    start = time.process_time()
    model.export(work / f"export.{suffix}", quantize=quantize)
    return time.process_time() - start, training_peak, peak_bytes()


def report_exports(work):
    rows = []
    for suffix, quantize in EXPORTS:
        seconds, *peaks = call_in_new_process(measure_export, work, suffix, quantize)
        rows.append([f".{suffix}", str(quantize), digits(seconds), *(digits(peak / MIB) for peak in peaks)])
        (work / f"export.{suffix}").unlink()
    header = ["Format", "`quantize`", "CPU seconds", "Peak MiB of training", "With the export"]
    print(section("Exports", "Each has a process of its own.", header, rows), end="\n\n")


def losses_differ(measurements):
    float_losses = measurements["float32"].first_losses
    differs_from_peft = not np.allclose(float_losses, measurements["peft"].first_losses, rtol=1e-3)
    int8_error = abs(measurements["int8"].first_losses[0] / float_losses[0] - 1)
    return differs_from_peft or int8_error > 0.02


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path(__file__).parents[1] / "build" / "language_model")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    if not (options.work / "model.onnx").exists():
        call_in_new_process(write_source, options.work)
    report_make_trainable(options.work)
    report_exports(options.work)
    measurements = report_training(options.work, options.rounds)
    return 1 if losses_differ(measurements) else 0


if __name__ == "__main__":
    sys.exit(main())
