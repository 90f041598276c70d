"""Trains small tokenizers with the steps of the published ones, for a folder of `folders.write_folder`."""

import json

from language.folders import SPECIAL_TOKENS
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

AWKWARD_TEXT = (
    "<|im_start|>user\nIt's 27 degrees; I'LL say they'VE 1234567 or 3.14159, ½ and ² of x1y22.<|im_end|>\n"
    "  two  spaces,   three,\ttab \t mixed \n\n\n lines\r\n\r\n    indented(){}[]...!!!\n"
    "café naïve Ünï Привет мир 你好世界 こんにちは नमस्ते مرحبا ١٢٣ 🙂👩‍👩‍👧 \u00a0\u2003 "
    "<think>the vents</think> <|im_end|> open<|im_end|><|im_start|> <|im_end <0x41> \\n end  "
)
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
KINDS = "gpt2", "smollm2", "qwen", "llama3", "llama2", "gemma"
VOCAB_SIZE = 640


def write_tokenizer(path, kind):
    """Its merges are learned across all boundaries of words, so that a wrong split shows in the tokens."""
    tokenizer = _sentencepiece_style(kind) if kind in ("llama2", "gemma") else _byte_level(kind)
    tokenizer.add_tokens([AddedToken("<think>", normalized=False), AddedToken("</think>", normalized=False)])
    if kind == "gemma":
        tokenizer.add_tokens([AddedToken("\n\n", normalized=False), AddedToken("▁▁", normalized=False)])
    if kind in ("llama3", "llama2", "gemma"):
        start = processors.TemplateProcessing(single="<|im_start|> $A", special_tokens=[("<|im_start|>", 1)])
        tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), start]) if kind == "llama3" else start
    tokenizer.save(str(path / "tokenizer.json"))
    return tokenizer


def _train(tokenizer, text, size, special_tokens, alphabet=()):
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=special_tokens, initial_alphabet=list(alphabet), show_progress=False
    )
    words = text.replace("<", "< ").split("e")
    tokenizer.train_from_iterator([*words, *(text[i : i + 3] for i in range(len(text)))], trainer)


def _byte_level(kind):
    tokenizer = Tokenizer(models.BPE())
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = to_bytes
    _train(tokenizer, AWKWARD_TEXT, 600, SPECIAL_TOKENS, to_bytes.alphabet())
    gpt2 = pre_tokenizers.ByteLevel(add_prefix_space=False)
    steps = {
        "gpt2": [gpt2],
        "smollm2": [pre_tokenizers.Digits(individual_digits=True), gpt2],
        "qwen": [pre_tokenizers.Split(Regex(_WORDS % r"\p{N}"), "isolated"), to_bytes],
        "llama3": [pre_tokenizers.Split(Regex(_WORDS % r"\p{N}{1,3}"), "isolated"), to_bytes],
    }
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps[kind])
    tokenizer.decoder = decoders.ByteLevel()
    if kind == "qwen":
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.model.ignore_merges = kind == "llama3"
    return tokenizer


def _sentencepiece_style(kind):
    tokenizer = Tokenizer(models.BPE(byte_fallback=True))
    steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = normalizers.Sequence(steps) if kind == "llama2" else steps[1]
    if kind == "gemma":
        tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    byte_tokens = [f"<0x{byte:02X}>" for byte in range(256)]
    _train(tokenizer, AWKWARD_TEXT.replace("你好", "").replace("🙂", ""), 600, SPECIAL_TOKENS + byte_tokens)
    contents = json.loads(tokenizer.to_str())
    del contents["added_tokens"][len(SPECIAL_TOKENS) :]
    if kind == "llama2":  # A file that was converted from SentencePiece has a merge for each way to split a token.
        vocab = contents["model"]["vocab"]
        splits = [(text[:i], text[i:]) for text in sorted(vocab, key=vocab.get) for i in range(1, len(text))]
        contents["model"]["merges"] = [pair for pair in splits if set(pair) <= vocab.keys()]
    return Tokenizer.from_str(json.dumps(contents))
