"""Reads and checks a language model's samples, from a file of JSON Lines or from a list of dicts."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

import msgspec

from mslite_train.errors import InputError, InputTypeError
from mslite_train.limits import MAX_TEXT_SAMPLE_BYTES
from mslite_train.system.files import path_of

_FORMS = '{"messages": [{"role": ..., "content": ...}, ...]}, {"prompt": ..., "completion": ...} or {"text": ...}'
_DECODING_ERRORS = ValueError, msgspec.MsgspecError, RecursionError


class Message(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """One turn of a chat. Other keys, such as tool calls or weights, would change what is learned, and are refused."""

    role: Literal["system", "user", "assistant", "tool"]
    content: str
    name: str | None = None
    reasoning_content: str | None = None
    # Chat APIs and tables write these keys as null in every message that lacks them.
    tool_calls: None = None
    tool_call_id: None = None
    function_call: None = None
    refusal: None = None


class Sample(msgspec.Struct, omit_defaults=True):
    """A chat, or else a prompt with its completion, or else a text. Other keys, such as an id, are ignored."""

    messages: list[Message] | None = None
    prompt: str | None = None
    completion: str | None = None
    text: str | None = None
    # These two are read only to refuse them, since they belong to what the model should see.
    system: Any = None
    tools: Any = None


class LocatedSample(msgspec.Struct, array_like=True):
    location: str  # What a message calls it, such as "Line 3 of chats.jsonl".
    sample: Sample


def is_path(source: object) -> bool:
    return isinstance(source, str | bytes | os.PathLike)


def read_samples(source: object) -> Iterator[LocatedSample]:
    """Yield the samples of a file or a list, and raise at the first that is malformed."""
    if is_path(source):
        return _read_file(path_of(source))
    if not isinstance(source, Iterable) or isinstance(source, Mapping):
        raise InputTypeError(
            f"Expected the path of a file of JSON Lines, or a list of {_FORMS}. Got a {type(source).__name__}."
        )
    return (_read_item(f"The sample at index {index}", item) for index, item in enumerate(source))


def read_prompt(prompt: object) -> Sample:
    """Return the argument of `generate` as a sample that lacks its answer."""
    if not isinstance(prompt, str | list | tuple):
        raise InputTypeError(f"The prompt must be a text or a list of messages, got a {type(prompt).__name__}.")
    if not prompt:
        raise InputError("The prompt is empty.")
    sample = _convert("The prompt", {"prompt" if isinstance(prompt, str) else "messages": prompt})
    if sample.messages and sample.messages[-1].role == "assistant":
        raise InputError("The prompt ends with a message of the assistant. Leave that out, to have it generated.")
    return sample


def _read_file(path: str) -> Iterator[LocatedSample]:
    with open(path, "rb") as file:
        lines = iter(functools.partial(file.readline, MAX_TEXT_SAMPLE_BYTES + 1), b"")
        for number, line in enumerate(lines, 1):
            location = f"Line {number} of {os.fsencode(path).decode(errors='replace')}"
            _check_size(location, line)
            try:
                text = line.decode("utf-8-sig").strip()
                if not text:
                    continue
                sample = msgspec.json.decode(text, type=Sample)
            except UnicodeDecodeError:
                raise InputError(f"{location} is not UTF-8. Save the file in that encoding.") from None
            except _DECODING_ERRORS as error:
                raise InputError(f"{location} is not a sample: {error}. Each line has one of {_FORMS}.") from None
            yield _checked(location, sample)


def _read_item(location: str, item: object) -> LocatedSample:
    return _checked(location, _convert(location, item))


def _convert(location: str, item: object) -> Sample:
    try:
        sample = msgspec.convert(item, Sample)
        encoded = msgspec.json.encode(sample)  # This refuses a string with half of a surrogate pair.
    except (*_DECODING_ERRORS, TypeError) as error:
        raise InputError(f"{location} cannot be read: {error}. A sample is {_FORMS}.") from None
    _check_size(location, encoded)
    return sample


def _check_size(location: str, encoded: bytes) -> None:
    if len(encoded) > MAX_TEXT_SAMPLE_BYTES:
        raise InputError(f"{location} has more than the {MAX_TEXT_SAMPLE_BYTES >> 10} KiB of one sample. Split it up.")


def _checked(location: str, sample: Sample) -> LocatedSample:
    if fault := _find_fault(sample):
        raise InputError(f"{location} {fault}.")
    return LocatedSample(location, sample)


def _find_fault(sample: Sample) -> str | None:
    if sample.tools:
        return 'has "tools", which are not supported'
    if sample.system:
        return 'has the key "system". Make that text the first of its "messages", with the role "system"'
    if sample.messages is not None:
        return _find_fault_of_chat(sample.messages, sample.completion)
    if sample.prompt is not None or sample.completion is not None:
        parts = {"prompt": sample.prompt, "completion": sample.completion}
        return next((f'has no "{key}", or an empty one' for key, text in parts.items() if _is_blank(text)), None)
    if sample.text is None:
        return f"has none of the keys of a sample, which is {_FORMS}"
    return 'has an empty "text"' if _is_blank(sample.text) else None


def _find_fault_of_chat(messages: list[Message], completion: str | None) -> str | None:
    answers = [message.content for message in messages if message.role == "assistant"]
    if not answers:
        return 'has no message with the role "assistant", so nothing in it would be learned'
    if messages[0].role == "assistant":
        return "begins with an answer. Put a message of the user or the system before it"
    if any(map(_is_blank, answers)):
        return "has an empty answer"
    if completion not in (None, answers[-1]):
        return 'has "messages" and another "completion". Make that the last of its messages'
    return None


def _is_blank(text: str | None) -> bool:
    return not text or text.isspace()
