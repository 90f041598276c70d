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

MODEL, PACKAGES = "Xenova/all-MiniLM-L6-v2", ["asyncio", "email", "importlib", "logging", "tkinter", "unittest"]
LORA, BATCH, LONGEST, EPOCHS, RATE = mt.LoRA(rank=8, alpha=16, targets=["query", "value"]), 16, 32, 2, 3e-3


def lines_of(package):
    files = (path for path in Path(sysconfig.get_path("stdlib"), package).rglob("*.py") if path.parent.name != "test")
    functions = (n for path in files for n in ast.walk(ast.parse(path.read_bytes())) if isinstance(n, ast.FunctionDef))
    return sorted({text.partition("\n")[0] for function in functions if (text := ast.get_docstring(function))})


def batches():
    """For training, and held out. Each is only as long as its longest line."""
    random, tokenizer = np.random.default_rng(0), Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.enable_padding()
    tokenizer.enable_truncation(LONGEST)
    lines = [(str(line), at) for at, name in enumerate(PACKAGES) for line in random.permutation(lines_of(name))[:120]]
    random.shuffle(lines)
    found = []
    for start in range(0, len(lines) - BATCH + 1, BATCH):
        texts, labels = zip(*lines[start : start + BATCH], strict=True)
        rows = [(row.ids, row.attention_mask, row.type_ids) for row in tokenizer.encode_batch(list(texts))]
        found.append((*np.array(rows).swapaxes(0, 1), np.array(labels)))
    return found[len(found) // 4 :], found[: len(found) // 4]


def prepare():
    return mt.make_trainable(
        hf_hub_download(MODEL, "onnx/model.onnx"),
        lora=LORA,
        num_classes=len(PACKAGES),
        optimizer=mt.Adam(RATE),
        batch_size=BATCH,
        input_shapes={"input_ids": (BATCH, LONGEST)},
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--adapter", metavar="FOLDER", help="where to write the adapter and the new head")
    options = parser.parse_args()
    training, held_out = batches()
    with mt.TrainModel(prepare()) as model:
        before = model.evaluate(held_out)
        model.fit(training, epochs=EPOCHS)
        for name, figures in {"before": before, "after": model.evaluate(held_out)}.items():
            print(f"Held out, {name}: loss {figures['loss']:.4f}, accuracy {figures['accuracy']:.1%}")
        if options.adapter:
            model.save_adapter(options.adapter)


if __name__ == "__main__":
    main()
