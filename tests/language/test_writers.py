"""What `save_adapter` and `export` store and refuse. tests/reference has the programs that read their files."""

import json
import os
import shutil
from pathlib import Path

import gguf
import huggingface_hub.constants
import numpy as np
import pytest
from language.folders import CHAT_TEMPLATE, random_tensors, write_folder
from language.tokenizer_kinds import VOCAB_SIZE, write_tokenizer

import mslite_train as mt
from mslite_train.formats.tensor_files import stored_tensors
from mslite_train.language import writers
from mslite_train.language.base_model import find_model
from mslite_train.language.tokenizer import Tokenizer

STORED_EXPORT = Path(__file__).parents[1] / "compatibility" / "merged_1"
UP = "model.layers.1.mlp.up_proj"
LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}


@pytest.fixture(autouse=True)
def _no_child_for_the_stop_ids(monkeypatch):
    monkeypatch.setattr(Tokenizer, "stop_ids", lambda _: [0, 2, 7])  # Each child takes half a second.


@pytest.fixture
def base(tmp_path):
    return find_model(write_folder(tmp_path / "base", intermediate_size=72))


@pytest.fixture
def model(base):
    """Its base is int8, and one adapter changes its weight by far less than bfloat16 could hold."""
    lora = mt.LoRA(rank=2, alpha=6)
    shapes = {"input_ids": (1, 4)}
    model = mt.TrainModel(
        mt.make_trainable(base.folder, lora=lora, quantize_frozen=True, batch_size=1, input_shapes=shapes)
    )
    model.set_weights({f"{UP}.lora_A.weight": np.ones((2, 64)), f"{UP}.lora_B.weight": np.full((72, 2), 1e-5)})
    return model


def contents_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_folder_has_the_float_weights_and_the_smallest_change(tmp_path, base, model):
    writers.export(model, base, tmp_path / "qwen2.5-tuned")
    expected = random_tensors(base.folder)
    expected[f"{UP}.weight"] += 6e-5
    stored = stored_tensors(tmp_path / "qwen2.5-tuned" / "model.safetensors")
    assert stored.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_allclose(stored[name].lazy(), array, rtol=0, atol=1e-7)
    generation = json.loads((tmp_path / "qwen2.5-tuned" / "generation_config.json").read_text())
    assert generation["eos_token_id"] == [0, 2, 7]


def test_a_gguf_model_has_the_float_weights_the_template_and_each_end(tmp_path, base, model):
    writers.export(model, base, tmp_path / "tuned.gguf")
    reader = gguf.GGUFReader(tmp_path / "tuned.gguf")
    tensors = {tensor.name: tensor for tensor in reader.tensors}
    weights = random_tensors(base.folder)
    expected = gguf.quantize(weights["model.embed_tokens.weight"], gguf.GGMLQuantizationType.Q8_0)
    np.testing.assert_array_equal(tensors["token_embd.weight"].data, expected)
    odd_rows = weights["model.layers.0.mlp.down_proj.weight"].astype(np.float16)
    np.testing.assert_array_equal(tensors["blk.0.ffn_down.weight"].data, odd_rows)
    assert "output.weight" not in tensors
    assert reader.fields["tokenizer.chat_template"].contents() == CHAT_TEMPLATE
    ids = [reader.fields[f"tokenizer.ggml.{name}_token_id"].contents() for name in ("bos", "eos", "eot", "eom")]
    assert ids == [1, 2, 0, 7]


def test_nothing_but_an_earlier_export_is_written_over(tmp_path, base, model, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    (tmp_path / "hub").mkdir()
    (tmp_path / "link").symlink_to(base.folder)
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "list").write_text("seeds")
    shutil.copytree(base.folder, tmp_path / "other")
    before = contents_of(tmp_path)
    for write, name, message in [
        (writers.export, "base", "base model's folder"),
        (writers.export, "link/tuned", "base model's folder"),
        (writers.export, "hub/tuned.gguf", "hub's cache"),
        (writers.export, "notes", "not those of an earlier export"),
        (writers.export, "other", "not those of an earlier export"),
        (writers.export, "notes/list", "is a file"),
        (writers.export, "tuned.onnx", "ends in .onnx"),
        (writers.save_adapter, "adapter.safetensors", "ends in .safetensors"),
        (writers.save_adapter, "base", "base model's folder"),
        (writers.save_adapter, "other", "holds a model"),
    ]:
        with pytest.raises(mt.InputError, match=message):
            write(model, base, tmp_path / name)
    assert contents_of(tmp_path) == before

    earlier = shutil.copytree(STORED_EXPORT, tmp_path / "earlier")
    (earlier / "chat_template.jinja").write_text("It is of another base, and would win over the config's.")
    (earlier / "README.md").write_text("Mine")
    writers.export(model, base, earlier)
    assert not (earlier / "chat_template.jinja").exists()
    assert (earlier / "README.md").read_text() == "Mine"


def test_a_failure_leaves_the_earlier_files(tmp_path, base, model):
    names = "tuned", "tuned.gguf"
    for name in names:
        writers.export(model, base, tmp_path / name)
    before = contents_of(tmp_path)
    model.set_weights({f"{UP}.lora_B.weight": np.full((72, 2), 1e9)})
    with pytest.raises(mt.UnsupportedError, match=r"ffn_up\.weight has NaN, or a number too large"):
        writers.export(model, base, tmp_path / "tuned.gguf")
    os.utime(base.folder / "model.safetensors", (0, 0))
    for name in names:
        with pytest.raises(mt.InputError, match="was written over"):
            writers.export(model, base, tmp_path / name)
    assert contents_of(tmp_path) == before


@pytest.mark.parametrize(
    ("family", "config", "setting"),
    [
        ("llama", {"hidden_act": "relu"}, "'relu'"),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}, "use_sliding_window"),
        ("qwen2", {"head_dim": 32}, "head_dim"),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("qwen3", {"rope_scaling": LLAMA3_ROPE}, "'llama3'"),
        ("gemma3", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
    ],
)
def test_what_llama_cpp_would_compute_otherwise_is_refused(tmp_path, family, config, setting):
    base = find_model(write_folder(tmp_path / "base", family, **config))
    for check in writers.check_adapter, writers.check_export:
        with pytest.raises(mt.UnsupportedError, match=setting):
            check(base, tmp_path / "tuned.gguf")
        check(base, tmp_path / "tuned")


@pytest.mark.parametrize(
    ("kind", "change", "cause"),
    [
        ("qwen", lambda x: x.update(normalizer={"type": "Lowercase"}), "normalizer is .*Lowercase"),
        ("qwen", lambda x: x["pre_tokenizer"]["pretokenizers"][0].update(pattern={"Regex": "x"}), "pre_tokenizer"),
        ("qwen", lambda x: x["model"].update(ignore_merges=True), "ignore_merges"),
        ("gpt2", lambda x: x["pre_tokenizer"]["pretokenizers"][0].update(add_prefix_space=True), "pre_tokenizer"),
        ("gpt2", lambda x: x["added_tokens"][2].update(rstrip=True), r"'<\|im_end\|>' sets rstrip"),
        ("gpt2", lambda x: x["model"].update(type="WordPiece"), "WordPiece, not BPE"),
        ("gpt2", lambda x: x["model"].update(unk_token="a", vocab={"a": 0}), "unk_token"),
        ("gemma", lambda x: x["model"]["merges"].pop(0), "no merge that makes it"),
        ("llama2", lambda x: x.update(normalizer=None, pre_tokenizer={"type": "Metaspace"}), "Metaspace"),
    ],
)
def test_what_llama_cpp_would_tokenize_otherwise_is_refused(tmp_path, kind, change, cause):
    base = find_model(write_folder(tmp_path / "base", vocab_size=VOCAB_SIZE))
    contents = json.loads(write_tokenizer(base.folder, kind).to_str())
    change(contents)
    (base.folder / "tokenizer.json").write_text(json.dumps(contents))
    with pytest.raises(mt.UnsupportedError, match=cause):
        writers.check_export(base, tmp_path / "tuned.gguf")
