"""What a language model writes, in llama.cpp, which must be on the PATH, and in transformers and peft."""

import json
import subprocess

import gguf
import numpy as np
import peft
import pytest
import torch
import transformers
from language.chats import chat, write_chat_folder
from language.folders import CHAT_TEMPLATE, write_folder
from language.tokenizer_kinds import AWKWARD_TEXT, KINDS, VOCAB_SIZE, write_tokenizer

import mslite_train as mt
from mslite_train.language import writers
from mslite_train.language.base_model import find_model
from mslite_train.language.llama_cpp import files
from mslite_train.language.tokenizer import Tokenizer

TEXT = "It's 27 degrees; they say the vents open at 1234567 or two spaces, three mixed lines and more"
Q8_ERROR = 0.1  # Q8_0 rounds each matmul's weights and inputs by 0.5%, which random attention makes up to 6%.
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
# Each has a family, a kind of tokenizer, LoRA's targets, and the changes to the family's config.
CASES = {
    "llama": ("llama", "llama3", "*", {"attention_bias": True, "mlp_bias": True, "num_attention_heads": 2}),
    "llama in blocks": ("llama", "llama2", None, {"hidden_size": 288, "rope_scaling": YARN | {"beta_fast": 4}}),
    "smollm2 with odd rows": ("smollm2", "smollm2", None, {"intermediate_size": 72}),
    "qwen2": ("qwen2", "qwen", None, {"rope_scaling": YARN | {"attention_factor": 1.3}, "rope_theta": 1000}),
    "qwen3": ("qwen3", "qwen", None, {}),
    "gemma3": (
        "gemma3",
        "gemma",
        None,
        {"num_hidden_layers": 3, "query_pre_attn_scalar": 16, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
}


@pytest.fixture(autouse=True)
def _no_child_for_the_stop_ids(monkeypatch):
    monkeypatch.setattr(Tokenizer, "stop_ids", lambda _: [2])  # Each child takes half a second.


def run(*command):
    result = subprocess.run(list(map(str, command)), capture_output=True, stdin=subprocess.DEVNULL, timeout=120)
    assert result.returncode == 0, result.stderr.decode(errors="replace")[-2000:]
    return result.stdout


def llama_cpp_logits(model, *options):
    output = model.with_name("results.gguf")
    run("llama-results", "-m", model, "-p", TEXT, "-o", output, "-t", 1, "-c", 256, "-fit", "off", *options)
    tensors = {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(output).tensors}
    return tensors["tokens"], tensors["logits"].reshape(-1, VOCAB_SIZE)


def torch_logits(model, ids):
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].numpy()


def distance(logits, expected):
    """Return the largest error at any position, relative to the size of its logits."""
    return (np.linalg.norm(logits - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()


def open_model(folder, targets, length, **options):
    lora = mt.LoRA(rank=4, alpha=12, targets=targets)
    shapes = {"input_ids": (1, length)}
    return mt.TrainModel(mt.make_trainable(folder, lora=lora, batch_size=1, input_shapes=shapes, **options))


def set_random_adapters(model, deviation):
    random = np.random.default_rng(0)
    weights = model.get_weights(trainable=True)
    model.set_weights({name: random.normal(0, deviation, array.shape) for name, array in weights.items()})


@pytest.mark.parametrize("kind", KINDS)
def test_llama_cpp_gives_the_tokens_of_tokenizers(tmp_path, kind):
    folder = write_folder(tmp_path / "base", vocab_size=VOCAB_SIZE, num_hidden_layers=1)
    tokenizer = write_tokenizer(folder, kind)
    writers.export(open_model(folder, None, 4), find_model(folder), tmp_path / "model.gguf")
    text = AWKWARD_TEXT + "".join(np.random.default_rng(0).choice([AWKWARD_TEXT[i : i + 3] for i in range(260)], 900))
    (tmp_path / "text").write_bytes(text.encode())
    output = run("llama-tokenize", "-m", tmp_path / "model.gguf", "-f", tmp_path / "text", "--ids", "--no-escape")
    assert json.loads(output) == tokenizer.encode(text).ids


@pytest.mark.parametrize("start", ["", "{{ bos_token }}"])
def test_llama_cpp_prompts_with_the_tokens_of_training(tmp_path, start):
    """The tokenizer puts BOS before a text, and the template may not."""
    folder = write_chat_folder(tmp_path / "base", start + CHAT_TEMPLATE)
    writers.export(open_model(folder, None, 4), find_model(folder), tmp_path / "model.gguf")
    options = "--jinja", "--single-turn", "-n", 1, "-t", 1, "-c", 256, "--prompt-cache", tmp_path / "state"
    run("llama-completion", "-m", tmp_path / "model.gguf", "-p", "When?", *options)
    state = np.fromfile(tmp_path / "state", np.int32)  # A magic number, a version, the count of tokens, and those.
    ids, is_counted = Tokenizer(folder).encode_samples([chat("When?", "At dawn.")]).sequence(0)
    assert state[3 : 3 + state[2]].tolist() == ids[~is_counted].tolist()[:-1]  # It is saved before the last one.


@pytest.mark.parametrize("case", CASES)
def test_each_way_out_gives_our_logits(tmp_path, monkeypatch, case):
    family, kind, targets, config = CASES[case]
    folder = write_folder(tmp_path / "base", family, dtype="BF16", shards=2, vocab_size=VOCAB_SIZE, **config)
    ids = write_tokenizer(folder, kind).encode(TEXT).ids
    assert len(ids) > 32  # Four times Gemma's window.
    base = find_model(folder)
    model = open_model(folder, targets, len(ids))
    untrained = model.predict(np.array([ids]))[0]
    with monkeypatch.context() as patch:  # Without Q8_0's error, a small fault in the architecture shows too.
        patch.setattr(files, "_type_in_model", lambda _: gguf.GGMLQuantizationType.F32)
        writers.export(model, base, tmp_path / "base.gguf")
    set_random_adapters(model, 0.06)
    expected = model.predict(np.array([ids]))[0]
    assert distance(untrained, expected) > 0.5
    for name in "merged", "merged.gguf":
        writers.export(model, base, tmp_path / name)
    for name in "adapter", "adapter.gguf":
        writers.save_adapter(model, base, tmp_path / name)

    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert distance(torch_logits(merged, ids), expected) < 1e-4
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "merged").chat_template == CHAT_TEMPLATE
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter", dtype=torch.float32)
    assert distance(torch_logits(adapted, ids), expected) < 1e-4
    tokens, logits = llama_cpp_logits(tmp_path / "merged.gguf")
    assert tokens.tolist() == ids
    assert distance(logits, expected) < Q8_ERROR
    exact = "-ctk", "f32", "-ctv", "f32", "-fa", "off"
    _, logits = llama_cpp_logits(tmp_path / "base.gguf", "--lora", tmp_path / "adapter.gguf", *exact)
    # llama.cpp looks Gemma's GELU up in a table of float16.
    assert distance(logits, expected) < (3e-3 if family == "gemma3" else 1e-4)


def test_an_adapter_on_a_tied_head_is_merged_into_a_head_of_its_own(tmp_path):
    folder = write_folder(tmp_path / "base", "qwen3", vocab_size=VOCAB_SIZE)
    ids = write_tokenizer(folder, "qwen").encode(TEXT).ids
    model = open_model(folder, "lm_head", len(ids))
    set_random_adapters(model, 0.1)
    expected = model.predict(np.array([ids]))[0]
    for name in "merged", "merged.gguf":
        writers.export(model, find_model(folder), tmp_path / name)
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert distance(torch_logits(merged, ids), expected) < 1e-4
    assert distance(llama_cpp_logits(tmp_path / "merged.gguf")[1], expected) < Q8_ERROR
    with pytest.raises(mt.UnsupportedError, match="lm_head, which is tied"):
        writers.save_adapter(model, find_model(folder), tmp_path / "adapter.gguf")
