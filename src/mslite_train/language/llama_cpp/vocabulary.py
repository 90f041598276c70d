"""Describes a tokenizer.json in llama.cpp's terms.

llama.cpp does not interpret that file's steps. It has two kinds of BPE, over bytes and in SentencePiece's style, and
knows the ways of splitting text by name. So each step is compared with what it does, and any other is refused.
"""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

from gguf import TokenType

from mslite_train.errors import UnsupportedError

Json: TypeAlias = Mapping[str, Any]

_SPACE_MARK = "\u2581"  # SentencePiece writes a space as this character.
_BYTE_TOKENS = {f"<0x{byte:02X}>": byte for byte in range(256)}
_ASCII_END = 128
_UTF8_BYTE_COUNT = 243  # The other values of a byte never occur in UTF-8.
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def _split_into_words(digits: str) -> list[Json]:
    pattern = {"Regex": _WORDS.replace("DIGITS", digits)}
    return [
        {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False},
        {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False},
    ]


_GPT2_SPLIT: Json = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
# llama.cpp's name for a pre-tokenizer of byte-level BPE, its steps, and whether it goes with `ignore_merges`.
_PRE_TOKENIZERS: Mapping[str, tuple[list[Json], bool]] = {
    "gpt-2": ([_GPT2_SPLIT], False),
    "smollm": ([{"type": "Digits", "individual_digits": True}, _GPT2_SPLIT], False),
    "qwen2": (_split_into_words(r"\p{N}"), False),
    "llama-bpe": (_split_into_words(r"\p{N}{1,3}"), True),
    "smaug-bpe": (_split_into_words(r"\p{N}{1,3}"), False),
}
_COMPOSE: Json = {"type": "NFC"}  # llama.cpp leaves this out, which matters only to text with loose accents.
_MARK_SPACES: Json = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE_MARK}
_PREPEND_SPACE: Json = {"type": "Prepend", "prepend": _SPACE_MARK}
_METASPACE: Json = {"type": "Metaspace", "replacement": _SPACE_MARK, "prepend_scheme": "never", "split": False}
_STEP_DEFAULTS: Json = {"use_regex": True}


@dataclass(frozen=True)
class Vocabulary:
    """A tokenizer as GGUF stores it. Byte-level BPE has `merges`, and SentencePiece's style has `scores`."""

    tokens: list[str]
    types: list[TokenType]
    first_id: int | None  # The token that is put before each text.
    pre_tokenizer: str = "default"
    merges: list[str] = field(default_factory=list)
    scores: list[float] | None = None
    adds_space: bool = False


class _Mismatch(Exception):
    """llama.cpp would give other tokens. The message is a clause about the tokenizer."""


def read_vocabulary(folder: Path, size: int) -> Vocabulary:
    """Return the folder's tokenizer with `size` tokens, one for each row of the model's embedding.

    The `tokenizers` package must have accepted the file.
    """
    path = folder / "tokenizer.json"
    try:
        return _vocabulary_of(json.loads(path.read_bytes()), size)
    except _Mismatch as mismatch:
        raise UnsupportedError(
            f"llama.cpp would tokenize text otherwise than {path} does, so no GGUF model can be written: {mismatch}. "
            "Export a Hugging Face folder instead, under a name with no suffix."
        ) from None


def _vocabulary_of(tokenizer: Json, size: int) -> Vocabulary:
    model = tokenizer["model"]
    if model.get("type", "BPE") != "BPE" or "merges" not in model:
        raise _Mismatch(f"its model is {model.get('type', 'of another kind')}, not BPE")
    for key in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(key):
            raise _Mismatch(f"its model sets {key}")
    tokens, types = _tokens_and_types(tokenizer, size)
    first_id = _first_id(tokenizer)
    if model.get("byte_fallback") and _SPACE_MARK in model["vocab"]:
        adds_space = _adds_space(tokenizer)
        return Vocabulary(tokens, types, first_id, scores=_scores(tokenizer, tokens, types), adds_space=adds_space)
    pre_tokenizer = _pre_tokenizer_name(tokenizer)
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]]
    if model.get("unk_token") and sum(len(text) == 1 for text in model["vocab"]) < _UTF8_BYTE_COUNT:
        raise _Mismatch("it gives its unk_token for some bytes, which llama.cpp would drop")
    if not merges:
        raise _Mismatch("it has no merges")
    return Vocabulary(tokens, types, first_id, pre_tokenizer, merges)


def _steps(stage: Json | None) -> list[Json]:
    """Return the steps of a normalizer, a pre-tokenizer or a post-processor, with its sequences flattened."""
    if stage is None:
        return []
    if stage.get("type") != "Sequence":
        return [stage]
    [members] = [value for value in stage.values() if isinstance(value, list)]
    return [step for member in members for step in _steps(member)]


def _are_steps(steps: list[Json], expected: list[Json]) -> bool:
    """Whether the steps have the expected entries. Their other entries do not change the tokens."""
    return len(steps) == len(expected) and all(
        step.get(key, _STEP_DEFAULTS.get(key)) == value
        for step, entries in zip(steps, expected, strict=True)
        for key, value in entries.items()
    )


def _tokens_and_types(tokenizer: Json, size: int) -> tuple[list[str], list[TokenType]]:
    model = tokenizer["model"]
    ids = dict(model["vocab"])
    types = dict.fromkeys(_BYTE_TOKENS, TokenType.BYTE) if model.get("byte_fallback") else {}
    for added in tokenizer.get("added_tokens") or []:
        text = added["content"]
        for key in ("lstrip", "rstrip", "single_word"):
            if added.get(key):
                raise _Mismatch(f"its added token {text!r} sets {key}")
        ids.setdefault(text, len(ids))  # `tokenizers` numbers them so, whatever id the file states.
        if added.get("special"):
            types[text] = TokenType.CONTROL
        elif text.strip(_SPACE_MARK):  # llama.cpp would print the marks of Gemma's runs of spaces, if user-defined.
            types[text] = TokenType.USER_DEFINED
    text_by_id = {index: text for text, index in ids.items()}
    if len(text_by_id) != len(ids):
        raise _Mismatch("two of its tokens have the same id")
    tokens = [text_by_id.get(index, f"[no token {index}]") for index in range(size)]
    return tokens, [types.get(text, TokenType.NORMAL) if text in ids else TokenType.UNUSED for text in tokens]


def _first_id(tokenizer: Json) -> int | None:
    """Return the token that the post-processor puts before a text. One behind it is left out, as a prompt goes on."""
    ids: list[int] = []
    for step in _steps(tokenizer.get("post_processor")):
        if "single" in step:  # It is a TemplateProcessing.
            leading = itertools.takewhile(lambda piece: "SpecialToken" in piece, step["single"])
            ids += [index for piece in leading for index in step["special_tokens"][piece["SpecialToken"]["id"]]["ids"]]
        elif step.get("type") != "ByteLevel":
            raise _unknown_stage(tokenizer, "post_processor")
    if len(ids) > 1:
        raise _Mismatch(f"its post_processor puts {len(ids)} tokens before a text")
    return ids[0] if ids else None


def _unknown_stage(tokenizer: Json, name: str) -> _Mismatch:
    return _Mismatch(f"its {name} is {json.dumps(tokenizer.get(name), ensure_ascii=False)}")


def _pre_tokenizer_name(tokenizer: Json) -> str:
    if _steps(tokenizer.get("normalizer")) not in ([], [_COMPOSE]):
        raise _unknown_stage(tokenizer, "normalizer")
    steps = _steps(tokenizer.get("pre_tokenizer"))
    names = {ignores: name for name, (expected, ignores) in _PRE_TOKENIZERS.items() if _are_steps(steps, expected)}
    if not names:
        raise _unknown_stage(tokenizer, "pre_tokenizer")
    ignores_merges = bool(tokenizer["model"].get("ignore_merges"))
    if ignores_merges not in names:
        raise _Mismatch("its model sets ignore_merges")
    return names[ignores_merges]


def _adds_space(tokenizer: Json) -> bool:
    """Whether a tokenizer in SentencePiece's style puts a space before a text, and after each added token."""
    normalizer = _steps(tokenizer.get("normalizer"))
    steps = _steps(tokenizer.get("pre_tokenizer"))
    if not normalizer and _are_steps(steps, [_METASPACE]):
        return False
    # Gemma splits at spaces, of which its normalizer has left none.
    if steps and not _are_steps(steps, [{"type": "Split", "pattern": {"String": " "}, "invert": False}]):
        raise _unknown_stage(tokenizer, "pre_tokenizer")
    if normalizer not in ([_MARK_SPACES], [_PREPEND_SPACE, _MARK_SPACES]):
        raise _unknown_stage(tokenizer, "normalizer")
    adds_space = _PREPEND_SPACE in normalizer
    for added in tokenizer.get("added_tokens") or []:
        if added.get("normalized") and (adds_space or {" ", _SPACE_MARK} & set(added["content"])):
            raise _Mismatch(f"its added token {added['content']!r} sets normalized")
    return adds_space


def _scores(tokenizer: Json, tokens: list[str], types: list[TokenType]) -> list[float]:
    """Return the scores with which llama.cpp follows the merges.

    It joins the two neighbours that make the token with the highest score. BPE always makes a token from the same two
    parts, so the rank of that merge orders the tokens. If there is no such merge, llama.cpp alone would join them.
    """
    model = tokenizer["model"]
    known = model["vocab"]
    if model.get("ignore_merges"):
        raise _Mismatch("its model sets ignore_merges")
    for text, byte in _BYTE_TOKENS.items():
        if text not in known and not (byte < _ASCII_END and chr(byte) in known):
            raise _Mismatch(f"it has no token {text} for its byte_fallback")
    merges = model["merges"]
    ranks = {tuple(merge.split(" ") if isinstance(merge, str) else merge): rank for rank, merge in enumerate(merges)}
    scores = []
    for text, kind in zip(tokens, types, strict=True):
        parts = _last_parts(text, ranks) if kind == TokenType.NORMAL else ()
        if len(parts) == 2 and parts not in ranks and all(part in known for part in parts):
            raise _Mismatch(f"it has the token {text!r}, and no merge that makes it from {parts[0]!r} and {parts[1]!r}")
        scores.append(-float(ranks.get(parts, len(merges))))
    return scores


def _last_parts(text: str, ranks: Mapping[tuple[str, ...], int]) -> tuple[str, ...]:
    """Run BPE on `text` until two parts are left, or no merge applies."""
    parts = list(text)
    while len(parts) > 2:
        rank, index = min((ranks.get(pair, math.inf), index) for index, pair in enumerate(itertools.pairwise(parts)))
        if rank == math.inf:
            break
        parts[index : index + 2] = [parts[index] + parts[index + 1]]
    return tuple(parts)
