"""The child process of `tokenizer.py`. It reads a request from stdin, and writes its reply to stdout, as JSON."""

from __future__ import annotations

import contextlib
import os
import resource
import sys
from collections.abc import Iterator
from pathlib import Path

import msgspec
import numpy as np

from mslite_train.errors import InputError, ModelError
from mslite_train.language.encoder import Encoder
from mslite_train.language.samples import LocatedSample
from mslite_train.language.tokenizer import SAMPLES_FILE, TOKENS_FILE, Reply, Request
from mslite_train.limits import MAX_TOKENIZING_MEMORY_BYTES


def main() -> None:
    request = msgspec.json.decode(sys.stdin.buffer.read(), type=Request)
    try:
        encoder = Encoder(request.settings)
        _limit_further_memory()
        reply = Reply(_run_task(encoder, request))
    except InputError as error:
        reply = Reply(input_error=str(error))
    except ModelError as error:
        reply = Reply(model_error=str(error))
    sys.stdout.buffer.write(msgspec.json.encode(reply))


def _limit_further_memory() -> None:
    mapped_pages = int(Path("/proc/self/statm").read_text().split()[0])
    limit = mapped_pages * resource.getpagesize() + MAX_TOKENIZING_MEMORY_BYTES
    present_limit, hard_limit = resource.getrlimit(resource.RLIMIT_AS)
    if present_limit == resource.RLIM_INFINITY or limit < present_limit:
        resource.setrlimit(resource.RLIMIT_AS, (limit, hard_limit))


def _run_task(encoder: Encoder, request: Request) -> object:
    if request.task == "encode_samples":
        return _encode_samples(encoder, Path(os.fsdecode(request.work_folder)))
    if request.task == "encode_prompt":
        assert request.prompt
        with _errors_naming("The prompt"):
            return encoder.encode_prompt(request.prompt), encoder.stop_ids
    if request.task == "decode":
        return encoder.decode(request.ids)
    if request.task == "prompts_have_bos":
        with _errors_naming("A plain question"):
            return encoder.prompts_have_bos()
    return encoder.stop_ids


def _encode_samples(encoder: Encoder, work_folder: Path) -> list[int]:
    """Write the values of `Tokens`, and return the length of each sequence."""
    lengths = []
    with open(work_folder / SAMPLES_FILE, "rb") as lines, open(work_folder / TOKENS_FILE, "wb") as output:
        for line in lines:
            located = msgspec.json.decode(line, type=LocatedSample)
            with _errors_naming(located.location):
                for sequence in encoder.encode(located.sample):
                    ids = np.array(sequence.ids, np.int32)
                    output.write(np.where(sequence.is_counted, ids, ~ids).tobytes())
                    lengths.append(len(ids))
    return lengths


@contextlib.contextmanager
def _errors_naming(location: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{location} {error}.") from None
