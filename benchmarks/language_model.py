"""Train LoRA adapters of a Hugging Face model with mslite-train, peft and MLX-LM in turns, and print a Markdown table.

It needs benchmarks/requirements.txt and the extra `language`, and downloads SmolLM2-135M (270 MB). MLX-LM takes part if
it is installed: `pip install "mlx[cpu]" mlx-lm`. Each engine has a process of its own. The exit status is 1 if our
float32 losses differ from peft's, or if the first int8 loss is more than 2% from peft's.
"""

import argparse
import importlib.util
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from comparison.report import MIB, digits, section
from comparison.worker import peak_bytes

LORA_RANK = 8
LORA_ALPHA = 16
LEARNING_RATE = 1e-3
LENGTH = 256
# How many of a sample's last tokens count in the loss.
TEXT = LENGTH - 1
CHAT = 64
AMPLE_MEMORY_MB = 4096

# In an engine's process, the function that trains one step and returns the loss. Frameworks are imported inside
# functions, so that no process is charged for another engine's memory.
train_step = None


class Setup(NamedTuple):
    folder: Path
    adapter: Path  # If peft takes part, it writes here the adapter that it starts from.
    threads: int


class Measurement(NamedTuple):
    first_losses: list[float]
    seconds: dict[int, float]  # By the number of tokens that count.
    peak_bytes: int


def open_ours(setup, **options):
    import mslite_train as mt
    from mslite_train.language.tokenizer import Tokens

    lora, optimizer = mt.LoRA(LORA_RANK, LORA_ALPHA), mt.Adam(LEARNING_RATE)
    model = mt.LanguageModel(
        setup.folder, lora=lora, optimizer=optimizer, max_length=LENGTH, threads=setup.threads, **options
    )
    if setup.adapter.exists():
        model.load_adapter(setup.adapter)

    def step(ids, counted):
        tokens = Tokens(np.concatenate([~ids[:-counted], ids[-counted:]]), np.array([0, len(ids)]))
        return model.fit(tokens, verbose=0)["loss"][0]

    return step


def open_peft(setup):
    sys.modules["torchvision"] = None  # transformers would import it, and PyPI's fails beside a CPU build of PyTorch.
    import peft
    import torch
    import transformers

    torch.set_num_threads(setup.threads)
    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(setup.folder, dtype=torch.float32, use_cache=False)
    config = peft.LoraConfig(r=LORA_RANK, lora_alpha=LORA_ALPHA, target_modules="all-linear")
    model = peft.get_peft_model(base, config).train()
    model.save_pretrained(setup.adapter)
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], LEARNING_RATE, fused=True)

    def step(ids, counted):
        ids = torch.tensor(ids, dtype=torch.int64)
        optimizer.zero_grad()
        logits = model(ids[None, :-1], logits_to_keep=counted).logits[0]
        loss = torch.nn.functional.cross_entropy(logits, ids[-counted:])
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def open_mlx(setup):
    """The weights keep the folder's type, as in MLX-LM's own command."""
    sys.modules["torch"] = None  # transformers would import it, and MLX-LM has no use for it.
    import mlx.core as mx
    from mlx import nn, optimizers
    from mlx_lm.tuner.utils import linear_to_lora_layers
    from mlx_lm.utils import load_model

    model, _ = load_model(setup.folder)
    model.freeze()
    linear_to_lora_layers(model, len(model.layers), {"rank": LORA_RANK, "scale": LORA_ALPHA / LORA_RANK, "dropout": 0})
    model.train()
    optimizer = optimizers.Adam(LEARNING_RATE, bias_correction=True)

    def loss_of(ids, counted):
        logits = model(ids[None, :-1])[0, -counted:]
        return nn.losses.cross_entropy(logits.astype(mx.float32), ids[-counted:]).mean()

    def step(ids, counted):
        loss, gradients = nn.value_and_grad(model, loss_of)(mx.array(ids), counted)
        optimizer.update(model, gradients)
        mx.eval(loss, model.parameters(), optimizer.state)
        return loss.item()

    return step


# peft comes first, since it writes the adapter.
ENGINES = {
    "peft": ("peft, float32", open_peft),
    "int8": ("`LanguageModel`", open_ours),
    "ample": (f"With `memory_mb={AMPLE_MEMORY_MB}`", partial(open_ours, memory_mb=AMPLE_MEMORY_MB)),
    "float32": ("With `quantize_frozen=False`", partial(open_ours, quantize_frozen=False)),
    "mlx": ("MLX-LM", open_mlx),
}


def open_engine(engine, setup):
    global train_step
    _, open_function = ENGINES[engine]
    train_step = open_function(setup)


def timed_step(ids, counted, threads):
    """Return a step's loss and seconds. On one thread those are CPU time, which a busy machine changes less."""
    clock = time.process_time if threads == 1 else time.perf_counter
    start = clock()
    loss = train_step(ids, counted)
    return loss, clock() - start


def sample_of(folder):
    from pydoc_data.topics import topics

    import tokenizers

    text = " ".join(topics["objects"].split())
    return np.array(tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids[:LENGTH], np.int32)


def measure(engines, setup, rounds):
    """Return each engine's Measurement. The engines take turns, and the first step at each size is not timed."""
    ids = sample_of(setup.folder)
    processes = {engine: ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for engine in engines}
    for engine, process in processes.items():
        process.submit(open_engine, engine, setup).result()

    losses = {engine: [] for engine in engines}
    times = {engine: {TEXT: [], CHAT: []} for engine in engines}
    for counted in TEXT, CHAT:
        for turn in range(1 + rounds):
            for engine, process in processes.items():
                if engine == "mlx" and losses[engine]:  # Its CPU build is so slow that it gets a single step.
                    continue
                time.sleep(0.3)  # Let the previous engine's threads stop spinning.
                loss, seconds = process.submit(timed_step, ids, counted, setup.threads).result()
                losses[engine].append(loss)
                if turn or engine == "mlx":
                    times[engine][counted].append(seconds)

    measurements = {}
    for engine, process in processes.items():
        with process:
            medians = {counted: statistics.median(values) for counted, values in times[engine].items() if values}
            measurements[engine] = Measurement(losses[engine][:2], medians, process.submit(peak_bytes).result())
    return measurements


def report(measurements, threads):
    peer_seconds = [measurements[peer].seconds[TEXT] for peer in ("peft", "mlx") if peer in measurements]
    rows = []
    for engine, (losses, seconds, peak) in measurements.items():
        title, _ = ENGINES[engine]
        speeds = [digits(LENGTH / seconds[counted]) if counted in seconds else "" for counted in (TEXT, CHAT)]
        ratio = digits(seconds[TEXT] / min(peer_seconds)) if peer_seconds else ""
        rows.append([title, *speeds, ratio, digits(peak / MIB), f"{losses[0]:.4f}"])
    header = ["", "Tokens a second", f"If {CHAT} count", "Time over the faster peer's", "Peak MiB", "First loss"]
    print(section("Training", f"Median steps of one sample of {LENGTH} tokens. Threads: {threads}.", header, rows))


def losses_differ(measurements):
    losses = {engine: result.first_losses for engine, result in measurements.items()}
    if "peft" not in losses:
        return False
    if "float32" in losses and not np.allclose(losses["float32"], losses["peft"], rtol=1e-3):
        return True
    return "int8" in losses and abs(losses["int8"][0] / losses["peft"][0] - 1) > 0.02


def main():
    from mslite_train.language.base_model import find_model

    installed = [engine for engine in ENGINES if engine != "mlx" or importlib.util.find_spec("mlx_lm")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=installed)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = str(options.threads)
    engines = [engine for engine in ENGINES if engine in options.engines]
    with tempfile.TemporaryDirectory() as work:
        setup = Setup(find_model(options.model).folder, Path(work, "adapter"), options.threads)
        measurements = measure(engines, setup, options.rounds)
    report(measurements, options.threads)
    return 1 if losses_differ(measurements) else 0


if __name__ == "__main__":
    sys.exit(main())
