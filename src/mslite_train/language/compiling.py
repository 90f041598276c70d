"""Makes the training file of a folder, for a large model in a child process.

Python cannot give all of the compiler's memory back, and training would carry some 20 MiB of it.
"""

from __future__ import annotations

import json
import os
import sys
import warnings
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import SupportsFloat

import numpy as np

from mslite_train.api.authoring import write_adapter_model
from mslite_train.api.sources import explain_errors
from mslite_train.compiler.frontends.huggingface.folder import open_folder
from mslite_train.compiler.frontends.huggingface.source import LOGITS_AT, TOKENS
from mslite_train.compiler.lora import LoRA
from mslite_train.compiler.optimizers import SGD, Adam
from mslite_train.system.children import module_command, run_child

_LARGE_MODEL_BYTES = 2**27
_MAX_SECONDS = 24 * 3600


@dataclass(frozen=True)
class TrainingOptions:
    """The arguments of `LanguageModel` that are part of the training file."""

    lora: LoRA
    optimizer: Adam | SGD
    quantize_frozen: bool
    max_length: int
    batch_size: int
    clip_norm: float | None


def write_training_file(path: Path, folder: Path, options: TrainingOptions) -> None:
    with explain_errors(folder, "made trainable"):
        is_large = sum(map(os.path.getsize, open_folder(folder).files)) >= _LARGE_MODEL_BYTES
    # What a child fails at is repeated here, which gives its error or its warning in the caller's own terms.
    if not (is_large and _try_in_child(path, folder, options)):
        _write(path, folder, options)


def _try_in_child(path: Path, folder: Path, options: TrainingOptions) -> bool:
    request = [str(path), str(folder), isinstance(options.optimizer, Adam), asdict(options)]
    text = json.dumps(request, default=_plain_number)
    command = module_command(__name__)
    result = run_child("the compiler", command, seconds=_MAX_SECONDS, environment=os.environ, stdin=text.encode())
    return result.returncode == 0


def _plain_number(number: SupportsFloat) -> object:
    return number.item() if isinstance(number, np.generic) else float(number)


def main() -> None:
    """Run the child's side of `_try_in_child`."""
    warnings.simplefilter("error", UserWarning)
    path, folder, is_adam, fields = json.load(sys.stdin)
    optimizer_class = Adam if is_adam else SGD
    fields |= {"lora": LoRA(**fields["lora"]), "optimizer": optimizer_class(**fields["optimizer"])}
    _write(Path(path), Path(folder), TrainingOptions(**fields))


def _write(path: Path, folder: Path, options: TrainingOptions) -> None:
    shape = options.batch_size, options.max_length
    write_adapter_model(
        path,
        folder,
        lora=options.lora,
        optimizer=options.optimizer,
        batch_size=options.batch_size,
        input_shapes={TOKENS: shape, LOGITS_AT: shape},
        quantize_frozen=options.quantize_frozen,
        clip_norm=options.clip_norm,
    )
