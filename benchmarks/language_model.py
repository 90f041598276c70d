"""Train LoRA adapters of SmolLM2-135M with mslite-train and with peft in turns, and print the results as Markdown.

It needs benchmarks/requirements.txt, and downloads the model (270 MB). Each engine has a process of its own. The exit
status is 1 if the losses of float32 part from peft's, or the first one of int8 by more than 2%.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from comparison.report import MIB, digits, section
from comparison.worker import peak_bytes

MODEL, TARGETS = "HuggingFaceTB/SmolLM2-135M-Instruct", ["q_proj", "v_proj"]
ROWS, LONG, SHORT, RANK, ALPHA, RATE = 2, 128, 32, 8, 16, 1e-3
TITLES = {"float32": "mslite-train", "int8": "With `quantize_frozen`", "peft": "peft"}
steps = []  # In an engine's process, its one function.


def pretrained():
    import torch
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, use_cache=False)


def write_source(work):
    """Also writes the text, and the adapter that all engines start from."""
    from pydoc_data.topics import topics

    import peft
    import torch
    import transformers

    text = transformers.AutoTokenizer.from_pretrained(MODEL)(" ".join(topics["objects"].split()))["input_ids"]
    np.save(work / "text.npy", tokens := np.reshape(text[: ROWS * (LONG + 1)], (ROWS, -1)))
    given = {"input_ids": torch.tensor(tokens[:, :LONG]), "attention_mask": torch.ones(ROWS, LONG, dtype=torch.int64)}
    axes = {name: {0: "batch", 1: "length"} for name in given}
    torch.manual_seed(0)
    config = peft.LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules=TARGETS)
    peft.get_peft_model(pretrained(), config).save_pretrained(work / "adapter")
    torch.onnx.export(pretrained(), (), work / "model.onnx", kwargs=given, dynamic_shapes=axes, verbose=False)


def write_trainable(work, kind):
    import mslite_train as mt

    options = {"lora": mt.LoRA(RANK, ALPHA, targets=TARGETS), "input_shapes": {"input_ids": (ROWS, LONG)}}
    start = time.perf_counter()
    data = mt.make_trainable(
        work / "model.onnx", optimizer=mt.Adam(RATE), batch_size=ROWS, quantize_frozen=kind == "int8", **options
    )
    (work / f"{kind}.ms").write_bytes(data)
    return time.perf_counter() - start, peak_bytes()


def open_ours(work, kind, threads):
    import mslite_train as mt

    model = mt.TrainModel(work / f"{kind}.ms", threads=threads)
    model.load_adapter(work / "adapter")
    steps.append(lambda x, y: model.step(x, np.ones_like(x), y))


def open_peft(work, kind, threads):
    import peft
    import torch

    torch.set_num_threads(threads)
    model = peft.PeftModel.from_pretrained(pretrained(), work / "adapter", is_trainable=True).train()
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], RATE, fused=True)

    def step(x, y):
        optimizer.zero_grad()
        logits = model(torch.tensor(x), torch.ones(x.shape, dtype=torch.int64)).logits
        (loss := torch.nn.functional.cross_entropy(logits.flatten(0, 1), torch.tensor(y).flatten())).backward()
        optimizer.step()
        return loss.item()

    steps.append(step)


def turn(work, length):
    """Two steps, since the first at a new length plans it. Gives their losses, and the second one's time."""
    tokens = np.load(work / "text.npy")
    first = steps[0](x := tokens[:, :length], y := tokens[:, 1 : length + 1])
    start = time.perf_counter()
    return [first, steps[0](x, y)], time.perf_counter() - start


def process():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def alone(function, *arguments):
    with process() as own:
        return own.submit(function, *arguments).result()


def measure(work, threads, rounds):
    """By engine: its losses, its median seconds for each length, and its peak."""
    os.environ["OMP_NUM_THREADS"] = str(threads)
    engines = {kind: process() for kind in TITLES}
    turns = {kind: {LONG: [], SHORT: []} for kind in TITLES}
    for kind, engine in engines.items():
        engine.submit(open_peft if kind == "peft" else open_ours, work, kind, threads).result()
    for length in [LONG, SHORT] * rounds:
        for kind, engine in engines.items():
            time.sleep(0.3)  # For the other's threads to stop spinning.
            turns[kind][length].append(engine.submit(turn, work, length).result())
    found = {}
    for kind, engine in engines.items():
        with engine:
            seconds = [statistics.median(each for _, each in own) for own in turns[kind].values()]
            found[kind] = turns[kind][LONG][0][0], seconds, engine.submit(peak_bytes).result()
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path(__file__).parents[1] / "build" / "language_model")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    (work := options.work).mkdir(parents=True, exist_ok=True)
    if not (work / "model.onnx").exists():
        alone(write_source, work)
    size, rows = sum(path.stat().st_size for path in work.glob("model.onnx*")), []
    for kind in "float32", "int8":
        seconds, peak = alone(write_trainable, work, kind)
        rows.append([TITLES[kind], digits(seconds), digits(peak / MIB), f"{peak / size:.2f}"])
    header = ["", "Seconds", "Peak MiB", "Over the source's size"]
    print(section("make_trainable", f"The source has {size / MIB:.0f} MiB.", header, rows), end="\n\n")
    rows = []
    for threads in 1, 2:
        found = measure(work, threads, options.rounds)
        for kind, (losses, (long, short), peak) in found.items():
            figures = long, long / found["peft"][1][0], short / long, peak / MIB
            rows.append([TITLES[kind], str(threads), *map(digits, figures), f"{losses[0]:.4f}"])
    header = ["", "Threads", "Seconds", "Over peft's", f"{SHORT} tokens over {LONG}", "Peak MiB", "First loss"]
    print(section("Training", f"Median steps of {ROWS} rows of {LONG} tokens.", header, rows))
    plain, coded, theirs = (losses for losses, _, _ in found.values())
    return int(not np.allclose(plain, theirs, 1e-3) or abs(coded[0] / plain[0] - 1) > 0.02)


if __name__ == "__main__":
    sys.exit(main())
