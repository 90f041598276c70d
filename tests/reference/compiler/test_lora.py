"""Adapters against peft's, on tiny language models with padded and ignored tokens and batches of several lengths."""

import lora_text
import numpy as np
import onnx
import peft
import pytest
import torch
import transformers as hf
from export.runners import in_onnx_runtime
from torch.nn import functional

import mslite_train as mt

SIZES = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
CAUSAL = SIZES | {"num_key_value_heads": 2, "use_cache": False}
STILL = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
GPT = {"vocab_size": 50, "n_embd": 32, "n_layer": 2, "n_head": 4, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
MODELS = {
    "llama": (lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**CAUSAL)), ["q_proj", "v_proj", "down_proj"]),
    "qwen2": (lambda: hf.Qwen2ForCausalLM(hf.Qwen2Config(**CAUSAL)), ["q_proj", "v_proj"]),
    "gpt2": (lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**GPT, use_cache=False)), ["c_attn"]),
    "bert": (lambda: hf.BertForTokenClassification(hf.BertConfig(**SIZES, **STILL, num_labels=50)), ["query", "value"]),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", MODELS)
def test_it_follows_peft_and_goes_both_ways(name, tmp_path):
    def fresh():
        torch.manual_seed(0)
        return MODELS[name][0]()

    targets, random = MODELS[name][1], np.random.default_rng(0)
    tokens, mask = random.integers(1, 50, (4, 12)), np.int64(np.arange(12) < [[12], [9], [5], [7]])
    labels = np.where((mask > 0) & (np.arange(12) > 1), np.roll(tokens, -1, 1), -100)
    given = {"input_ids": torch.from_numpy(tokens), "attention_mask": torch.from_numpy(mask)}
    path, axes = tmp_path / "net.onnx", {key: {0: "batch", 1: "length"} for key in given}
    torch.onnx.export(fresh(), (), path, kwargs=given, dynamic_shapes=axes, optimize=False, verbose=False)
    heads = ["classifier"] * (name == "bert")
    theirs = peft.get_peft_model(
        fresh(), peft.LoraConfig(r=4, lora_alpha=12, target_modules=targets, modules_to_save=heads)
    )
    theirs.save_pretrained(tmp_path / "start")
    options = {"lora": mt.LoRA(4, 12, targets=targets), "trainable": [f"{head}.*" for head in heads]}
    options |= {"optimizer": mt.Adam(0.01), "input_shapes": {"input_ids": tokens.shape}}
    model = mt.TrainModel(mt.make_trainable(path, batch_size=4, **options))
    model.load_adapter(tmp_path / "start")
    optimizer, gaps = torch.optim.Adam([p for p in theirs.parameters() if p.requires_grad], 0.01), []
    for length in [12, 12, 7, 3, 10] * 2:
        batch = [array[:, :length] for array in (tokens, mask, labels)]
        logits = theirs(**{key: tensor[:, :length] for key, tensor in given.items()}).logits
        optimizer.zero_grad()
        (loss := functional.cross_entropy(logits.transpose(1, 2), torch.from_numpy(batch[2]))).backward()
        optimizer.step()
        gaps.append(abs(model.step(*batch) - loss.item()))
    print(name, max(gaps))
    assert max(gaps) < 1e-4

    model.save_adapter(tmp_path / "tuned")
    logits = peft.PeftModel.from_pretrained(fresh(), tmp_path / "tuned")(**given).logits.detach().numpy()[mask > 0]
    np.testing.assert_allclose(model.predict(tokens, mask)[mask > 0], logits, atol=1e-4)
    merged = model.export_bytes(format="onnx")
    assert not [x.name for x in onnx.load_from_string(merged).graph.initializer if "lora" in x.name]
    np.testing.assert_allclose(in_onnx_runtime(merged, tokens, mask)[0][mask > 0], logits, atol=1e-4)


@pytest.mark.filterwarnings("ignore")
def test_the_example_gains_as_much_as_peft_does(tmp_path):
    training, held_out = lora_text.load_batches()
    model = mt.TrainModel(lora_text.make_training_model())
    base = hf.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    base.head = torch.nn.Linear(base.config.hidden_size, len(lora_text.PACKAGES))
    model.save_adapter(tmp_path)
    theirs = peft.PeftModel.from_pretrained(base, tmp_path, is_trainable=True).eval()  # The ONNX file has no dropout.

    def scores(tokens, mask, kinds, labels):
        hidden = theirs(*map(torch.tensor, (tokens, mask, kinds))).last_hidden_state
        weights = torch.tensor(mask / mask.sum(1, keepdims=True)).float()
        return base.head((hidden * weights[..., None]).sum(1)), torch.tensor(labels)

    optimizer = torch.optim.Adam([p for p in theirs.parameters() if p.requires_grad], lora_text.LEARNING_RATE)
    for batch in training * lora_text.EPOCHS:
        optimizer.zero_grad()
        functional.cross_entropy(*scores(*batch)).backward()
        optimizer.step()
    with torch.no_grad():
        logits, labels = map(torch.cat, zip(*(scores(*batch) for batch in held_out), strict=True))
    loss, accuracy = functional.cross_entropy(logits, labels).item(), (logits.argmax(1) == labels).float().mean().item()
    before = model.evaluate(held_out)
    model.fit(training, epochs=lora_text.EPOCHS, verbose=0)
    print("Before", before, "after", after := model.evaluate(held_out), "peft", loss, accuracy)
    assert after == pytest.approx({"loss": loss, "accuracy": accuracy}, abs=0.02)
    assert after["accuracy"] > before["accuracy"] + 0.5
