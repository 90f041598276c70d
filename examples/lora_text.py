"""Teach a downloaded sentence encoder a new task with LoRA adapters. PyTorch is not needed.

The task is to tell from a line of documentation which part of Python's standard library it describes. This needs the
`examples` extra, and downloads Xenova/all-MiniLM-L6-v2 (90 MB).
"""

import argparse
import ast
import sysconfig
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import mslite_train as mt

MODEL = "Xenova/all-MiniLM-L6-v2"
PACKAGES = ["asyncio", "email", "importlib", "logging", "tkinter", "unittest"]  # These are the classes.
LINES_PER_PACKAGE = 120
BATCH_SIZE = 16
MAX_TOKENS = 32
EPOCHS = 2
LEARNING_RATE = 3e-3


def docstring_lines(package):
    """Return the first line of each function's docstring in a package of the standard library, without repeats."""
    lines = set()
    for path in Path(sysconfig.get_path("stdlib"), package).rglob("*.py"):
        if path.parent.name == "test":
            continue
        for node in ast.walk(ast.parse(path.read_bytes())):
            docstring = ast.get_docstring(node) if isinstance(node, ast.FunctionDef) else None
            if docstring:
                lines.add(docstring.partition("\n")[0])
    return sorted(lines)


def labelled_lines():
    """Return (line, class index) pairs in random order."""
    rng = np.random.default_rng(0)
    samples = []
    for label, package in enumerate(PACKAGES):
        lines = rng.permutation(docstring_lines(package))[:LINES_PER_PACKAGE]
        samples += [(str(line), label) for line in lines]
    rng.shuffle(samples)
    return samples


def encode_batch(tokenizer, samples):
    """Return the model's three inputs and the labels. The inputs are padded to the batch's longest line."""
    encodings = tokenizer.encode_batch([line for line, _ in samples])
    input_ids = np.array([encoding.ids for encoding in encodings])
    attention_mask = np.array([encoding.attention_mask for encoding in encodings])
    token_type_ids = np.array([encoding.type_ids for encoding in encodings])
    labels = np.array([label for _, label in samples])
    return input_ids, attention_mask, token_type_ids, labels


def load_batches():
    """Return a list of training batches, and a list of held-out batches that has a quarter of the data."""
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.enable_padding()
    tokenizer.enable_truncation(MAX_TOKENS)
    samples = labelled_lines()
    starts = range(0, len(samples) - BATCH_SIZE + 1, BATCH_SIZE)
    batches = [encode_batch(tokenizer, samples[start : start + BATCH_SIZE]) for start in starts]
    held_out_count = len(batches) // 4
    return batches[held_out_count:], batches[:held_out_count]


def make_training_model():
    """Return a training model in which only the adapters and a new classification head train."""
    return mt.make_trainable(
        hf_hub_download(MODEL, "onnx/model.onnx"),
        lora=mt.LoRA(rank=8, alpha=16, targets=["query", "value"]),
        num_classes=len(PACKAGES),
        optimizer=mt.Adam(LEARNING_RATE),
        batch_size=BATCH_SIZE,
        input_shapes={"input_ids": (BATCH_SIZE, MAX_TOKENS)},  # This is the largest shape. Shorter batches work too.
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--adapter", metavar="FOLDER", help="where to write the adapter and the new head")
    options = parser.parse_args()
    training, held_out = load_batches()
    with mt.TrainModel(make_training_model()) as model:
        before = model.evaluate(held_out)
        model.fit(training, epochs=EPOCHS)
        after = model.evaluate(held_out)
        for name, metrics in ("before", before), ("after", after):
            print(f"Held out, {name}: loss {metrics['loss']:.4f}, accuracy {metrics['accuracy']:.1%}")
        if options.adapter:
            model.save_adapter(options.adapter)


if __name__ == "__main__":
    main()
