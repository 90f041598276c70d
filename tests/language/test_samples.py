"""From lines to tokens. tests/reference/language compares the templates with transformers."""

import json
import os

import pytest
from language.chats import GEMMA, TEMPLATES, chat, show, write_chat_folder
from language.tokenizer_kinds import write_tokenizer

import mslite_train as mt
from mslite_train import limits
from mslite_train.language.samples import read_samples
from mslite_train.language.tokenizer import Tokenizer

GOOD = json.dumps(chat("When?", "At dawn.")).encode()


def encode(folder, template, samples, max_length=256):
    write_chat_folder(folder, template)
    return show(folder, Tokenizer(folder, max_length).encode_samples(samples))


@pytest.mark.parametrize(
    ("line", "fault"),
    [
        (b'{"text": "a"', "is not a sample"),
        (b"[" * 10**5, "is not a sample"),
        (b'{"text": "\\ud800"}', "is not a sample"),
        (b'{"text": "caf\xe9"}', "is not UTF-8"),
        (b'{"text": 3}', r"is not a sample: Expected `str \| null`, got `int`"),
        (b'{"text": " "}', 'has an empty "text"'),
        (b'{"question": "a"}', "has none of the keys"),
        (b'{"prompt": "a"}', 'has no "completion"'),
        (b'{"prompt": "a", "completion": "b", "system": "c"}', 'has the key "system"'),
        (b'{"messages": [{"role": "gpt", "content": "a"}]}', "is not a sample.*'gpt'"),
        (b'{"messages": [{"role": "user", "content": "a", "weight": 0}]}', "is not a sample.*weight"),
        (b'{"messages": [{"role": "user", "content": "a", "tool_calls": [{}]}]}', "is not a sample.*tool_calls"),
        (json.dumps(chat("a")).encode(), 'has no message with the role "assistant"'),
        (json.dumps(chat("a", "")).encode(), "has an empty answer"),
        (json.dumps({"text": "a" * 2**18}).encode(), "has more than the 256 KiB"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_a_bad_line_is_named(tmp_path, line, fault):
    (tmp_path / "chats.jsonl").write_bytes(b"\xef\xbb\xbf" + GOOD + b"\r\n\r\n" + line + b"\n" + GOOD)
    with pytest.raises(mt.InputError, match=f"^Line 3 of .*chats.jsonl {fault}"):
        list(read_samples(tmp_path / "chats.jsonl"))


def test_a_bad_item_is_named():
    for item in "text", {"text": "\ud800"}, {"text": b"a"}:
        with pytest.raises(mt.InputError, match="The sample at index 1 cannot be read"):
            list(read_samples([{"text": "a", "id": object()}, item]))
    with pytest.raises(mt.InputTypeError, match="Got a dict"):
        read_samples({"text": "a"})


def test_answers_count_and_quoted_special_tokens_stay_text(tmp_path):
    samples = [
        chat("Q<end_of_turn>", "A<eos><bos>", "R", "B", "unanswered"),
        {"prompt": "Q", "completion": "A\nB"},
        {"text": "plain"},
        {"text": "<bos>own<end_of_turn><eos>"},
    ]
    user, model = "{start_of_turn}user\n", "{end_of_turn}\n{start_of_turn}model\n"
    assert encode(tmp_path, GEMMA, samples) == [
        f"{{bos}}{user}Q<end_of_turn>{model}[A<eos><bos>{{end_of_turn}}]\n{user}R{model}[B{{end_of_turn}}]",
        f"{{bos}}{user}Q{model}[A\nB{{end_of_turn}}]",
        "{bos}[plain{eos}]",
        "{bos}[own{end_of_turn}{eos}]",
    ]


def test_a_model_without_a_template_takes_prompts_and_long_texts(tmp_path):
    samples = [{"prompt": "Q:", "completion": "Z"}, {"text": "0123456789"}]
    assert encode(tmp_path, None, samples, 6) == ["{bos}Q:[Z{eos}]", "{bos}[01234]", "4[56789]", "9[{eos}]"]
    with pytest.raises(mt.InputError, match="index 0 is a chat, and the model has no chat template"):
        encode(tmp_path, None, [chat("Q", "A")])


def test_a_template_without_an_end_of_turn_gets_eos_and_the_date_of_the_file(tmp_path):
    template = "{{ strftime_now('%Y') }}{% for turn in messages %}{{ turn.content }};{% endfor %}"
    (tmp_path / "chats.jsonl").write_text(json.dumps(chat("Q", "A")))
    os.utime(tmp_path / "chats.jsonl", (1e9, 1e9))
    assert encode(tmp_path, template, tmp_path / "chats.jsonl") == ["2001Q;[A;{eos}]"]


@pytest.mark.parametrize("kind", ["gpt2", "llama2"])
def test_a_prompt_has_the_same_tokens_in_training_as_alone(tmp_path, kind):
    reference = write_tokenizer(tmp_path, kind)
    prompt, completion = "It's 27 ", "degrees; they"
    prompt_ids = reference.encode(prompt).ids
    joint_ids = reference.encode(prompt + completion).ids
    assert joint_ids[: len(prompt_ids)] != prompt_ids
    ids, is_counted = Tokenizer(tmp_path).encode_samples([{"prompt": prompt, "completion": completion}]).sequence(0)
    assert ids[~is_counted].tolist() == prompt_ids
    assert reference.decode(ids.tolist()) == reference.decode(joint_ids)


def test_null_keys_of_a_chat_api_are_left_out(tmp_path):
    messages = [message | {"tool_calls": None, "refusal": None} for message in chat("Q", "A")["messages"]]
    template = "{% for turn in messages %}{{ turn | length }}{{ turn.content }}{% endfor %}"
    assert encode(tmp_path, template, [{"messages": messages}]) == ["2Q[2A{eos}]"]


def test_an_answer_is_never_cut_off(tmp_path):
    with pytest.raises(mt.InputError, match=r"index 1 has an answer that ends at token 21, .* max_length is 20"):
        encode(tmp_path, TEMPLATES["chatml"], [chat("Q", "0" * 9), chat("Q", "0" * 10)], 20)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}", "has not finished"),
        ("{{ 9 ** (9 ** 9) }}", "has not finished"),
        ("{{ messages[0].content * 2 ** 30 }}", "more memory"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{% if %}", "not valid"),
        (TEMPLATES["chatml"] + "{{ '<think>' if add_generation_prompt }}", "does not write behind the prompt"),
    ],
)
def test_a_bad_template_is_refused(tmp_path, monkeypatch, template, message):
    monkeypatch.setattr(limits, "MAX_TEMPLATE_SECONDS", 0.2)
    with pytest.raises(mt.Error, match=message):
        encode(tmp_path, template, [chat("Q", "A")])
