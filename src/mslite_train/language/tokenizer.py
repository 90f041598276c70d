"""A model's tokenizer and chat template, each call of which runs `tokenizer_process.py` in a child process.

So a template can neither hang nor exhaust the caller, and a large vocabulary takes no memory while the model trains.
"""

from __future__ import annotations

import os
import signal
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np

from mslite_train import limits
from mslite_train.errors import InputError, ModelError, Option
from mslite_train.language.samples import Sample, is_path, read_prompt, read_samples
from mslite_train.runtime.arrays import Array
from mslite_train.system.children import module_command, run_child
from mslite_train.system.files import folder_on_disk, path_of

# The files through which the samples go to the child, and their tokens come back.
SAMPLES_FILE = "samples.jsonl"
TOKENS_FILE = "tokens"
_MAX_SECONDS = 24 * 3600  # The time grows with the data, and the child bounds that of the template itself.
_ONE_THREAD = {"TOKENIZERS_PARALLELISM": "false", "OPENBLAS_NUM_THREADS": "1"}
Task = Literal["encode_samples", "encode_prompt", "decode", "stop_ids", "prompts_have_bos"]


class Settings(msgspec.Struct):
    folder: bytes
    max_length: int
    max_length_option: str  # How the caller spells that option.
    timestamp: float  # The time that a template takes for the present.
    template_seconds: float


class Request(msgspec.Struct):
    settings: Settings
    task: Task
    work_folder: bytes = b""
    prompt: Sample | None = None
    ids: list[int] = []


class Reply(msgspec.Struct):
    result: Any = None
    input_error: str = ""
    model_error: str = ""


@dataclass(frozen=True)
class Tokens:
    """The sequences of some samples, back to back. A token that does not count in the loss is stored as `~id`."""

    values: Array
    offsets: Array  # Where each sequence begins, and at the end where the last one stops.

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def sequence(self, index: int) -> tuple[Array, Array]:
        """Return a sequence's ids, and whether each of them counts."""
        values = self.values[self.offsets[index] : self.offsets[index + 1]]
        is_counted = values >= 0
        return np.where(is_counted, values, ~values), is_counted


@dataclass(frozen=True)
class Tokenizer:
    folder: Path
    max_length: int = 2**31 - 1

    def encode_samples(self, source: object) -> Tokens:
        """Return the tokens of a file of JSON Lines or of a list of samples, or raise for the first that is bad."""
        if isinstance(source, Tokens):
            return source
        # Some templates write the date. With that of the file, a run that is resumed tomorrow has the same tokens.
        timestamp = os.stat(path_of(source)).st_mtime if is_path(source) else None
        with tempfile.TemporaryDirectory(dir=folder_on_disk()) as work_folder:
            with open(Path(work_folder, SAMPLES_FILE), "wb") as file:
                file.writelines(msgspec.json.encode(sample) + b"\n" for sample in read_samples(source))
                if not file.tell():
                    raise InputError(f"{path_of(source) if is_path(source) else 'The list'} has no samples.")
            lengths = self._call("encode_samples", timestamp=timestamp, work_folder=os.fsencode(work_folder))
            return Tokens(np.fromfile(Path(work_folder, TOKENS_FILE), np.int32), np.cumsum([0, *lengths]))

    def encode_prompt(self, prompt: object) -> tuple[list[int], list[int]]:
        """Return the tokens that ask for an answer to a text or a list of messages, and `stop_ids`."""
        ids, stop_ids = self._call("encode_prompt", prompt=read_prompt(prompt))
        return ids, stop_ids

    def decode(self, ids: list[int]) -> str:
        return str(self._call("decode", ids=ids))

    def stop_ids(self) -> list[int]:
        """Return the tokens that end an answer. The first is the end of turn that training teaches."""
        return list(self._call("stop_ids"))

    def prompts_have_bos(self) -> bool:
        """Whether every prompt begins with the BOS that the tokenizer puts before a text."""
        return bool(self._call("prompts_have_bos"))

    def _call(self, task: Task, *, timestamp: float | None = None, **arguments: Any) -> Any:
        settings = Settings(
            folder=os.fsencode(self.folder),
            max_length=self.max_length,
            max_length_option=str(Option.MAX_LENGTH),
            timestamp=time.time() if timestamp is None else timestamp,
            template_seconds=limits.MAX_TEMPLATE_SECONDS,
        )
        result = run_child(
            "the tokenizer",
            module_command("mslite_train.language.tokenizer_process"),
            seconds=_MAX_SECONDS,
            environment=os.environ | _ONE_THREAD,
            stdin=msgspec.json.encode(Request(settings, task, **arguments)),
        )
        if result.returncode == -signal.SIGPROF:
            raise ModelError(
                f"The chat template in {self.folder} has not finished one chat in {settings.template_seconds:g} s."
            )
        if result.returncode:
            *_, reason = result.stderr.decode(errors="replace").splitlines() or ["it crashed"]
            raise ModelError(f"The tokenizer in {self.folder} has failed: {reason}")
        reply = msgspec.json.decode(result.stdout, type=Reply)
        if reply.input_error:
            raise InputError(reply.input_error)
        if reply.model_error:
            raise ModelError(reply.model_error)
        return reply.result
