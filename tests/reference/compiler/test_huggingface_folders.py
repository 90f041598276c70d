"""Hugging Face folders of tiny decoders, against transformers and peft. Every text is longer than every window."""

import json

import numpy as np
import peft
import pytest
import torch
import transformers as hf
from language.folders import FAMILIES, write_folder
from torch.nn import functional

import mslite_train as mt

TOKENS = np.random.default_rng(0).integers(0, 320, (3, 40))
WINDOW = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
# For each family, what its published models do not have.
UNUSUAL = {
    "llama": {"attention_bias": True, "mlp_bias": True, "head_dim": 24, "hidden_act": "gelu", "dtype": "F16"},
    "smollm2": {"rope_scaling": {"type": "linear", "factor": 2}, "num_key_value_heads": None, "hidden_act": "relu"},
    "qwen2": {**WINDOW, "rope_scaling": YARN, "tie_word_embeddings": False},
    "qwen3": {
        **WINDOW,
        "layer_types": ["sliding_attention", "full_attention"],
        "attention_bias": True,
        "rope_scaling": {**YARN, "beta_fast": 8, "mscale": 2.0, "mscale_all_dim": 0.5, "truncate": False},
    },
    "gemma3": {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "query_pre_attn_scalar": 50},
}


def in_transformers(folder):
    return hf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def assert_same_logits(folder, theirs):
    logits = mt.Model(folder, input_shapes={"input_ids": TOKENS.shape}).predict(TOKENS)
    with torch.no_grad():
        np.testing.assert_allclose(logits, theirs(torch.from_numpy(TOKENS)).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_in_the_older_and_the_present_spelling(family, tmp_path):
    older = write_folder(tmp_path / "older", family, **UNUSUAL[family])
    theirs = in_transformers(older)
    assert_same_logits(older, theirs)
    theirs.to(torch.bfloat16).save_pretrained(tmp_path / "present", max_shard_size="50KB")
    assert_same_logits(tmp_path / "present", in_transformers(tmp_path / "present"))


@pytest.mark.parametrize("model_type", ["llama", "qwen2", "qwen3", "gemma3_text"])
def test_missing_keys_have_the_familys_defaults(model_type, tmp_path):
    sizes = {"vocab_size": 320, "hidden_size": 64, "intermediate_size": 16, "num_hidden_layers": 2}
    if model_type == "gemma3_text":
        sizes |= {"num_hidden_layers": 6, "sliding_window": 5}
    torch.manual_seed(0)
    theirs = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(model_type, initializer_range=0.1, **sizes))
    theirs.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type, **sizes}))
    assert_same_logits(tmp_path, theirs)


def their_step(theirs, optimizer, tokens, labels):
    logits = theirs(torch.from_numpy(tokens)).logits
    loss = functional.cross_entropy(logits.flatten(0, 1), torch.from_numpy(labels).flatten())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


@pytest.mark.parametrize("family", FAMILIES)
def test_adapters_follow_peft_and_go_both_ways(family, tmp_path):
    folder = write_folder(tmp_path / "base", family, dtype="BF16", **(WINDOW if family.startswith("qwen") else {}))
    torch.manual_seed(0)
    theirs = peft.get_peft_model(in_transformers(folder), peft.LoraConfig(target_modules="all-linear"))
    theirs.save_pretrained(tmp_path / "start")
    optimizer = torch.optim.Adam([weight for weight in theirs.parameters() if weight.requires_grad], 3e-3)
    shapes = {"input_ids": TOKENS.shape, "logits_at": TOKENS.shape}
    data = mt.make_trainable(folder, lora=mt.LoRA(), optimizer=mt.Adam(3e-3), batch_size=3, input_shapes=shapes)
    model = mt.TrainModel(data)
    model.load_adapter(tmp_path / "start")
    for batch_size, length, prompt_length in [(3, 40, 0), (2, 17, 9), (1, 25, 24), (3, 3, 1)] * 2:
        tokens = TOKENS[:batch_size, :length]
        labels = np.where(np.arange(length) >= prompt_length, np.roll(tokens, -1, 1), -100)
        positions = np.tile(np.arange(prompt_length, length), (batch_size, 1))
        loss = model.step(tokens, positions, labels[:, prompt_length:])
        assert loss == pytest.approx(their_step(theirs, optimizer, tokens, labels), abs=1e-3)

    model.save_adapter(tmp_path / "trained")
    tuned = peft.PeftModel.from_pretrained(in_transformers(folder), tmp_path / "trained")
    with torch.no_grad():
        expected = tuned(torch.from_numpy(TOKENS)).logits[:, -1:]
    np.testing.assert_allclose(model.predict(TOKENS, np.full((3, 1), 39)), expected, atol=1e-4, rtol=0)


def test_all_weights_train_as_in_pytorch(tmp_path):
    folder = write_folder(tmp_path, "gemma3")
    theirs = in_transformers(folder)
    optimizer = torch.optim.SGD(theirs.parameters(), 0.1)
    shapes = {"input_ids": TOKENS.shape}
    model = mt.TrainModel(mt.make_trainable(folder, optimizer=mt.SGD(0.1), batch_size=3, input_shapes=shapes))
    tokens = np.where(np.arange(30) % 7, TOKENS[:, :30], theirs.config.pad_token_id)
    labels = TOKENS[:, 1:31].copy()
    for _ in range(2):
        assert model.step(tokens, labels) == pytest.approx(their_step(theirs, optimizer, tokens, labels), abs=1e-4)
    weights = model.get_weights()
    for name, expected in theirs.named_parameters():
        np.testing.assert_allclose(weights[name], expected.detach(), atol=1e-4, rtol=0, err_msg=name)
