"""Chat templates in the styles of four families, folders that have them, and a view of the tokens that count."""

import json

from language.folders import CHAT_TEMPLATE, write_folder
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

LLAMA3 = """{{- bos_token }}
{%- set today = strftime_now("%Y") %}
{{- "<|start_header_id|>system<|end_header_id|>\\n\\nYear: " + today + "<|eot_id|>" }}
{%- for turn in messages %}
    {{- "<|start_header_id|>" + turn.role + "<|end_header_id|>\\n\\n" + turn.content | trim + "<|eot_id|>" }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- "<|start_header_id|>assistant<|end_header_id|>\\n\\n" }}
{%- endif %}
"""
GEMMA = """{{ bos_token }}
{%- set has_system = messages[0].role == "system" -%}
{%- for turn in messages[1 if has_system else 0:] -%}
    {%- if (turn.role == "user") != (loop.index is odd) -%}{{ raise_exception("Turns must alternate") }}{%- endif -%}
    {{ "<start_of_turn>" + ("model" if turn.role == "assistant" else "user") + "\\n" }}
    {%- if loop.first and has_system -%}{{ messages[0].content + "\\n\\n" }}{%- endif -%}
    {%- generation -%}{{ turn.content | trim }}{%- endgeneration -%}
    {{ "<end_of_turn>\\n" }}
{%- endfor -%}
{%- if add_generation_prompt -%}{{ "<start_of_turn>model\\n" }}{%- endif -%}
"""
# The last answer gets a block of reasoning, and the earlier ones lose theirs.
QWEN3 = """{%- for turn in messages %}
    {%- set parts = turn.content.split("</think>") %}
    {{- "<|im_start|>" + turn.role + "\\n" }}
    {%- if turn.role == "assistant" and loop.last %}
        {{- "<think>" + (parts[0].removeprefix("<think>") if parts | length > 1 else "") + "</think>" }}
    {%- endif %}
    {{- parts[-1] + "<|im_end|>\\n" }}
{%- endfor %}
{%- if add_generation_prompt %}{{ "<|im_start|>assistant\\n" }}{% endif %}
"""
TEMPLATES = {"chatml": CHAT_TEMPLATE, "llama3": LLAMA3, "gemma": GEMMA, "qwen3": QWEN3}
END_OF_TURN = {"chatml": "<|im_end|>", "llama3": "<|eot_id|>", "gemma": "<end_of_turn>", "qwen3": "<|im_end|>"}
_SPECIAL_TOKENS = [
    "<pad>", "<bos>", "<eos>", "<|im_start|>", "<|im_end|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>",
    "<start_of_turn>", "<end_of_turn>",
]  # fmt: skip


def chat(*texts, system=None):
    """Return a sample in which the user and the assistant take turns."""
    messages = [{"role": "system", "content": system}] if system else []
    messages += [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]
    return {"messages": messages}


def write_chat_folder(path, template, family="smollm2"):
    """Its tokenizer adds a BOS, and truncates and pads, as some published ones do. EOS is not the end of turn."""
    write_folder(path, family)
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=310, special_tokens=_SPECIAL_TOKENS, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(["user assistant system model\n\n When do the vents open? At dawn.\n\n"], trainer)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", 1)])
    tokenizer.enable_truncation(12)
    tokenizer.enable_padding(length=12)
    tokenizer.save(str(path / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<bos>", "eos_token": "<eos>"}
    (path / "tokenizer_config.json").write_text(json.dumps(config))
    if template:
        (path / "chat_template.jinja").write_text(template)
    return path


def show(folder, tokens):
    """Return each sequence as text, with [brackets] around what counts, and {braces} around each special token."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    texts = []
    for index in range(len(tokens)):
        text = ""
        for token, is_counted in zip(*tokens.sequence(index), strict=True):
            piece = tokenizer.decode([token], skip_special_tokens=False)
            piece = f"{{{piece.strip('<|>')}}}" if token < len(_SPECIAL_TOKENS) else piece
            text += f"[{piece}]" if is_counted else piece
        texts.append(text.replace("][", ""))
    return texts
