"""Chat templates, masks, perplexity and greedy answers against transformers."""

import numpy as np
import pytest
import torch
import transformers as hf
from language.chats import END_OF_TURN, TEMPLATES, chat, write_chat_folder

import mslite_train as mt
from mslite_train.language.tokenizer import Tokenizer

pytestmark = pytest.mark.filterwarnings("ignore")
CHATS = [
    chat("When do the vents open?", "At dawn."),
    chat("Cafe\u0301 or 茶?", "<think>Hm.</think>Tea 🍵", "Why?", "It is\n\nwarm.", system="Be brief."),
    chat("Hi", "Hello", " padded ", "OK", "And?", "Done."),
]


def expected_sequences(tokenizer, style, messages):
    """Yield the ids and the labels. An answer begins a new sequence if its prompt does not continue the last one."""
    end_of_turn = tokenizer.convert_tokens_to_ids(END_OF_TURN[style])
    ids, labels = [], []
    for end, message in enumerate(messages, 1):
        if message["role"] == "assistant":
            prompt = tokenizer.apply_chat_template(messages[: end - 1], add_generation_prompt=True, tokenize=False)
            text = tokenizer.apply_chat_template(messages[:end], tokenize=False)
            prompt_ids, answer_ids = tokenizer([prompt, text.removeprefix(prompt)], add_special_tokens=False).input_ids
            answer_ids = answer_ids[: answer_ids.index(end_of_turn) + 1]
            if prompt_ids[: len(ids)] != ids:
                yield ids, labels
                labels = []
            ids = prompt_ids + answer_ids
            labels += [-100] * (len(prompt_ids) - len(labels)) + answer_ids
    yield ids, labels


@pytest.mark.parametrize("style", TEMPLATES)
def test_tokens_are_those_of_apply_chat_template(tmp_path, style):
    reference = hf.AutoTokenizer.from_pretrained(write_chat_folder(tmp_path, TEMPLATES[style]))
    tokens = Tokenizer(tmp_path).encode_samples(CHATS)
    sequences = map(tokens.sequence, range(len(tokens)))
    got = [(ids.tolist(), np.where(is_counted, ids, -100).tolist()) for ids, is_counted in sequences]
    assert got == [pair for sample in CHATS for pair in expected_sequences(reference, style, sample["messages"])]


def test_perplexity_and_greedy_answer(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    folder = write_chat_folder(tmp_path / "model", TEMPLATES["llama3"], "llama")
    tokenizer = hf.AutoTokenizer.from_pretrained(folder)
    reference = hf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    losses, counts = [], []
    for sample in CHATS:
        for ids, labels in expected_sequences(tokenizer, "llama3", sample["messages"]):
            losses.append(reference(torch.tensor([ids]), labels=torch.tensor([labels])).loss.item())
            counts.append(len(labels) - labels.count(-100))
    loss = np.average(losses, weights=counts)
    prompt = tokenizer.apply_chat_template(CHATS[0]["messages"][:1], add_generation_prompt=True, return_tensors="pt")
    stop_ids = tokenizer.convert_tokens_to_ids(["<|eot_id|>", "<eos>"])
    answer = reference.generate(**prompt, max_new_tokens=12, do_sample=False, eos_token_id=stop_ids)

    lm = mt.LanguageModel(folder, quantize_frozen=False, batch_size=2, optimizer=mt.Adam(1e-12))
    assert lm.evaluate(CHATS) == pytest.approx({"loss": loss, "perplexity": np.exp(loss)}, rel=1e-4)
    wanted = tokenizer.decode(answer[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)
    assert lm.generate("When do the vents open?", max_new_tokens=12) == wanted != ""
    assert lm.fit(CHATS)["loss"] == pytest.approx([loss], rel=1e-4)
