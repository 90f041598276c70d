"""Turns samples into tokens, and finds those that count in the loss. Only the tokenizer's child process imports this.

An `InputError` from here is a clause, which follows the location of its sample.
"""

from __future__ import annotations

import contextlib
import datetime
import functools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec
import tokenizers

from mslite_train.errors import InputError, ModelError
from mslite_train.language.chat_template import ChatRefusedError, ChatTemplate
from mslite_train.language.samples import Message, Sample
from mslite_train.language.tokenizer import Settings
from mslite_train.language.tokenizer_config import read_tokenizer_config
from mslite_train.limits import MAX_TEXT_SAMPLE_BYTES

# This noncharacter is put inside a special token that a message merely quotes. The tokenizer then finds no special
# token there, and its normalizer removes the mark before the text is split into ordinary tokens.
_QUOTE_MARK = "\ufdd0"
_PROBE_QUESTION = "How many?"
_PROBE_ANSWER = "Seven"


class TokenSequence(NamedTuple):
    """What the model reads at once. `is_counted` says of each token whether predicting it counts in the loss."""

    ids: list[int]
    is_counted: list[bool]


class Encoder:
    def __init__(self, settings: Settings) -> None:
        folder = Path(os.fsdecode(settings.folder))
        self._settings = settings
        self._config = read_tokenizer_config(folder)
        self._tokenizer = _load_tokenizer(folder / "tokenizer.json")
        probe = self._tokenizer.encode(_PROBE_ANSWER)
        self._start_ids: list[int] = probe.ids[: probe.sequence_ids.index(0)] if 0 in probe.sequence_ids else []
        # The tokenizer's own post-processor would add a BOS to every chat.
        self._tokenizer.post_processor = tokenizers.processors.Sequence([])
        named_tokens = self._config.special_tokens.values()
        added_tokens = {token.content for token in self._tokenizer.get_added_tokens_decoder().values()}
        known_tokens = [text for text in named_tokens if self._tokenizer.token_to_id(text) is not None]
        self._tokenizer.add_special_tokens([text for text in known_tokens if text not in added_tokens])
        self._added_tokens = self._tokenizer.get_added_tokens_decoder()
        eos_id = self._tokenizer.token_to_id(self._config.special_tokens.get("eos_token", ""))
        self._eos_ids = [*([] if eos_id is None else [eos_id]), *self._config.stop_ids]

    def encode(self, sample: Sample) -> Iterator[TokenSequence]:
        if sample.messages is not None:
            return self._encode_chat(sample.messages)
        if sample.prompt is None or sample.completion is None:
            return self._encode_text(sample.text or "")
        if self._config.chat_template:
            return self._encode_chat([Message("user", sample.prompt), Message("assistant", sample.completion)])
        text = self._quote(sample.prompt + sample.completion)
        prompt_ids, answer_ids = self._tokenize_in_two(text, len(self._quote(sample.prompt)))
        return iter([self._with_answer_counted(self._with_start(prompt_ids), answer_ids + self._eos_ids[:1])])

    def encode_prompt(self, sample: Sample) -> list[int]:
        """Return the tokens after which the answer to an unfinished sample begins."""
        if sample.messages is None and not self._config.chat_template:
            ids = self._with_start(self._tokenize(self._quote(sample.prompt or "")))
        else:
            messages = self._quote_messages(sample.messages or [Message("user", sample.prompt or "")])
            ids = self._tokenize(self._render(messages, starts_answer=True))
        if not ids:
            raise InputError("has no tokens")
        if len(ids) >= self._settings.max_length:
            raise self._too_long_error(f"has {len(ids)} tokens, which leave no room for an answer")
        return ids

    def decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=True))

    @functools.cached_property
    def stop_ids(self) -> list[int]:
        """The tokens that end an answer. The first is the one that training teaches."""
        end_of_turn = [] if self._end_of_turn is None else [self._end_of_turn]
        return list(dict.fromkeys(end_of_turn + self._eos_ids))

    def prompts_have_bos(self) -> bool:
        """Whether every prompt begins with what the tokenizer puts before a text. A chat template may leave it out."""
        question = Message("user", _PROBE_QUESTION)
        prompts = [self.encode_prompt(Sample(prompt=_PROBE_QUESTION))]
        with contextlib.suppress(InputError):  # Some templates refuse a system message.
            prompts.append(self.encode_prompt(Sample(messages=[Message("system", _PROBE_QUESTION), question])))
        return all(_starts_with(ids, self._start_ids) for ids in prompts)

    def _encode_text(self, text: str) -> Iterator[TokenSequence]:
        """Yield the text in pieces that fit. Each begins with the last token before it, so that all are predicted."""
        _check_has_no_quote_mark(text)
        ids = self._with_start(self._tokenize(text))
        last_is_end = bool(ids) and ids[-1] in self._eos_ids
        if not last_is_end:
            ids += self._eos_ids[:1]
        if len(ids) < 2:
            raise InputError("has no token to predict")
        for start in range(0, len(ids) - 1, self._settings.max_length - 1):
            piece = ids[start : start + self._settings.max_length]
            yield TokenSequence(piece, [position > 0 for position in range(len(piece))])

    def _encode_chat(self, chat: list[Message]) -> Iterator[TokenSequence]:
        """Yield sequences in which each answer counts once, and follows the very text that would prompt it.

        Most templates only append to a chat, so one sequence has all its answers. One that rewrites earlier turns,
        as Qwen3's drops their reasoning, needs a new sequence wherever it has done so.
        """
        messages = self._quote_messages(chat)
        earlier = TokenSequence([], [])
        for position, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            sequence = self._encode_last_answer(messages[: position + 1])
            shared = len(earlier.ids)
            if _starts_with(sequence.ids, earlier.ids) and not any(sequence.is_counted[:shared]):
                sequence.is_counted[:shared] = earlier.is_counted
            else:
                yield earlier
            earlier = sequence
        yield earlier

    def _encode_last_answer(self, messages: list[dict[str, str]]) -> TokenSequence:
        prompt = self._render(messages[:-1], starts_answer=True)
        text = self._render(messages, starts_answer=False)
        if text == prompt or not text.startswith(prompt):
            raise InputError(
                "has an answer that the model's chat template does not write behind the prompt for it, which ends in "
                f"{prompt[-40:]!r}. So the model would not learn what to answer to that prompt"
            )
        prompt_ids, answer_ids = self._tokenize_in_two(text, len(prompt))
        if self._end_of_turn not in answer_ids:
            return self._with_answer_counted(prompt_ids, answer_ids + self.stop_ids[:1])
        while answer_ids[-1] != self._end_of_turn:  # The model never writes what follows, such as a newline.
            answer_ids.pop()
        return self._with_answer_counted(prompt_ids, answer_ids)

    def _with_answer_counted(self, prompt_ids: list[int], answer_ids: list[int]) -> TokenSequence:
        ids = prompt_ids + answer_ids
        if len(ids) > self._settings.max_length:
            raise self._too_long_error(f"has an answer that ends at token {len(ids)}, and would be cut off")
        start = max(len(prompt_ids), 1)
        if start >= len(ids):
            raise InputError("has no token to predict")
        return TokenSequence(ids, [position >= start for position in range(len(ids))])

    def _too_long_error(self, fault: str) -> InputError:
        option = self._settings.max_length_option
        return InputError(f"{fault}, since {option} is {self._settings.max_length}. Raise that, or shorten the text")

    def _tokenize(self, text: str) -> list[int]:
        if len(text) > 2 * MAX_TEXT_SAMPLE_BYTES:
            raise InputError(f"has become {len(text)} characters in the model's chat template, which is too many")
        return list(self._tokenizer.encode(text).ids)

    def _tokenize_in_two(self, text: str, prompt_length: int) -> tuple[list[int], list[int]]:
        """Return the tokens that the text's first characters have as a prompt, and tokens for the rest.

        In the whole text, the end of the prompt may get other tokens, as when its last space joins the answer's first
        word. A model that learned those would not recognize its prompt. So the answer is then tokenized apart.
        """
        prompt_ids = self._tokenize(text[:prompt_length])
        ids = self._tokenize(text)
        if _starts_with(ids, prompt_ids):
            return prompt_ids, ids[len(prompt_ids) :]
        decode = functools.partial(self._tokenizer.decode, skip_special_tokens=False)
        for lead_in in (
            "",
            "\n",
        ):  # Some tokenizers put a space before a text. That one goes with the newline.
            answer_ids = self._tokenize(lead_in + text[prompt_length:])[len(self._tokenize(lead_in)) :]
            if decode(prompt_ids + answer_ids) == decode(ids):
                return prompt_ids, answer_ids
        raise InputError("has an answer whose first characters this tokenizer cannot part from the prompt's last ones")

    def _with_start(self, ids: list[int]) -> list[int]:
        """Put the tokenizer's BOS before a text that lacks it. A chat template writes its own."""
        return ids if _starts_with(ids, self._start_ids) else self._start_ids + ids

    @functools.cached_property
    def _template(self) -> ChatTemplate:
        if not self._config.chat_template:
            raise InputError(
                "is a chat, and the model has no chat template. Take its Instruct version, or use prompts or texts"
            )
        now = datetime.datetime.fromtimestamp(self._settings.timestamp)
        variables = self._config.special_tokens
        return ChatTemplate(self._config.chat_template, variables, now, self._settings.template_seconds)

    def _render(self, messages: list[dict[str, str]], *, starts_answer: bool) -> str:
        try:
            return self._template.render(messages, starts_answer=starts_answer)
        except ChatRefusedError as error:
            raise InputError(f"is refused by the model's chat template: {error}") from None

    @functools.cached_property
    def _end_of_turn(self) -> int | None:
        """The first added token that the template writes behind an answer, if there is any."""
        if not self._config.chat_template:
            return None
        messages = [{"role": "user", "content": _PROBE_QUESTION}, {"role": "assistant", "content": _PROBE_ANSWER}]
        try:
            _, answer, ending = self._template.render(messages, starts_answer=False).rpartition(_PROBE_ANSWER)
        except ChatRefusedError as error:
            raise ModelError(f"The model's chat template fails on a question and its answer: {error}.") from None
        if not answer:
            raise ModelError("The model's chat template leaves the assistant's answers out.")
        added_ids = (token for token in self._tokenize(ending) if token in self._added_tokens)
        return next((token for token in added_ids if not self._added_tokens[token].content.isspace()), None)

    @functools.cached_property
    def _control_tokens(self) -> dict[int, str]:
        """The tokens that only a template may write, by id."""
        added = self._added_tokens.items()
        return {token_id: token.content for token_id, token in added if token.special or token_id in self.stop_ids}

    @functools.cached_property
    def _control_token_start(self) -> re.Pattern[str]:
        """Matches the first character of each of those tokens."""
        alternatives = "|".join(map(re.escape, self._control_tokens.values())) or "(?!)"
        return re.compile(f"(?={alternatives}).", re.DOTALL)

    def _quote(self, text: str) -> str:
        """Return the user's text such that the special tokens in it stay text."""
        _check_has_no_quote_mark(text)
        quoted, count = self._control_token_start.subn(rf"\g<0>{_QUOTE_MARK}", text)
        for token_id in self._tokenize(quoted) if count else ():
            if token_id in self._control_tokens and self._control_tokens[token_id] in text:
                raise InputError(f"has {self._control_tokens[token_id]!r}, which this tokenizer cannot keep as text")
        return quoted

    def _quote_messages(self, messages: list[Message]) -> list[dict[str, str]]:
        plain_messages = msgspec.to_builtins(messages)
        return [{key: self._quote(text) for key, text in message.items()} for message in plain_messages]


def _load_tokenizer(path: Path) -> tokenizers.Tokenizer:
    if not path.is_file():
        raise ModelError(f"{path.parent} has no tokenizer.json. transformers' save_pretrained writes one.")
    try:
        tokenizer = tokenizers.Tokenizer.from_buffer(path.read_bytes())
    except ValueError as error:
        raise ModelError(f"{path} is damaged: {error}.") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    own_normalizers = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
    remove_marks = tokenizers.normalizers.Replace(_QUOTE_MARK, "")
    tokenizer.normalizer = tokenizers.normalizers.Sequence([remove_marks, *own_normalizers])
    return tokenizer


def _starts_with(ids: list[int], start: list[int]) -> bool:
    return ids[: len(start)] == start


def _check_has_no_quote_mark(text: str) -> None:
    if _QUOTE_MARK in text:
        raise InputError(f"has U+{ord(_QUOTE_MARK):X}, which is not a character. Remove it")
