"""What a Hugging Face folder may have, and what is refused. tests/reference compares the numbers with transformers."""

import json
import math
import tracemalloc

import numpy as np
import pytest
from export.runners import in_onnx_runtime
from language.folders import random_tensors, write_folder, write_tensors
from safetensors.numpy import load_file

import mslite_train as mt
from mslite_train.compiler.frontends.huggingface.config import read_config
from mslite_train.compiler.frontends.huggingface.folder import tensor_shapes
from mslite_train.formats.tensor_files import stored_tensors
from mslite_train.system import lazy

TOKENS = np.random.default_rng(0).integers(0, 320, (2, 12))
SHAPES = {"input_ids": TOKENS.shape}
EMBEDDING = "model.embed_tokens.weight"


def logits_of(folder):
    return mt.Model(folder, input_shapes=SHAPES).predict(TOKENS)


def edit_config(folder, **keys):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


def assert_refused(folder, text):
    with pytest.raises(mt.ModelError, match=text):
        mt.make_trainable(folder, input_shapes=SHAPES)


@pytest.mark.parametrize(
    ("family", "keys", "text"),
    [
        ("llama", {"model_type": "mistral"}, "model_type 'mistral'"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ("llama", {"auto_map": {"AutoModel": "code.Model"}}, "'auto_map'.*never run"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "'quantization_config'.*quantized"),
        ("llama", {"residual_multiplier": 0.22}, "'residual_multiplier': 0.22"),
        ("llama", {"use_rope": False}, "'use_rope'"),
        ("llama", {"sliding_window": 4}, "'sliding_window'"),
        ("llama", {"rope_interleaved": True}, "'rope_interleaved'"),
        ("llama", {"partial_rotary_factor": 0.5}, "'partial_rotary_factor'"),
        ("llama", {"rope_scaling": {"type": "longrope"}}, "rope_type 'longrope'"),
        ("llama", {"rope_scaling": {"type": "linear"}}, "lacks 'factor'"),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 0}}, "factor"),
        ("llama", {"hidden_act": "xielu"}, "'xielu'"),
        ("llama", {"hidden_size": "64"}, "hidden_size"),
        ("llama", {"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ("llama", {"num_key_value_heads": 3}, "num_key_value_heads"),
        ("llama", {"num_hidden_layers": 1}, "has the tensors 'model.layers.1"),
        ("llama", {"attention_bias": True}, "lacks the tensors .*q_proj.bias"),
        ("llama", {"vocab_size": 321}, r"embed_tokens.weight' has the shape \(320, 64\)"),
        ("llama", {"tie_word_embeddings": True}, "'lm_head.weight' differs"),
        ("qwen2", {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}}, "'mrope_section'"),
        ("qwen3", {"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ("qwen3", {"layer_types": ["full_attention", "sliding_attention"]}, "no sliding_window"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "'attn_logit_softcapping'"),
        ("gemma3", {"use_bidirectional_attention": True}, "'use_bidirectional_attention'"),
    ],
)
def test_a_config_that_would_change_the_result_is_refused_by_name(family, keys, text, tmp_path):
    edit_config(write_folder(tmp_path, family), **keys)
    assert_refused(tmp_path, text)


def test_harmless_keys_and_tensors_change_nothing(tmp_path):
    expected = logits_of(write_folder(tmp_path))
    notes = {"_name_or_path": "a/b", "unsloth_fixed": True, "transformers.js_config": {"dtype": "q4"}, "top_k": 50}
    edit_config(tmp_path, **notes, pretraining_tp=2, use_mrope=False, sliding_window=None, eos_token_id=[1, 2])
    tensors = random_tensors(tmp_path)
    extras = {"lm_head.weight": tensors[EMBEDDING], "model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(8)}
    write_tensors(tmp_path / "model.safetensors", tensors | extras)
    np.testing.assert_array_equal(logits_of(tmp_path), expected)


def test_folders_of_other_kinds_are_refused(tmp_path):
    assert_refused(tmp_path, "without config.json")
    weights = write_folder(tmp_path) / "model.safetensors"
    assert_refused(weights, "pass its folder")
    write_tensors(weights, random_tensors(tmp_path), "I8")
    assert_refused(tmp_path, "embed_tokens.weight' is I8")
    weights.write_bytes(weights.read_bytes()[:-1])
    assert_refused(tmp_path, "model.safetensors .* damaged")
    weights.rename(tmp_path / "pytorch_model.bin")
    assert_refused(tmp_path, "pytorch_model.bin is pickled")
    for name, text in ("../model.safetensors", "outside the folder"), ("gone.safetensors", "lacks gone.safetensors"):
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {EMBEDDING: name}}))
        assert_refused(tmp_path, text)
    (tmp_path / "config.json").write_text("{")
    assert_refused(tmp_path, "config.json is damaged")
    (tmp_path / "adapter_config.json").write_text("{}")
    assert_refused(tmp_path, "adapter's folder")


@pytest.mark.parametrize(
    ("quantize_frozen", "layer_count", "text"), [(False, 2, "quantize_frozen they would fit"), (True, 12, "at most.$")]
)
def test_a_model_too_large_for_a_file_is_refused_unread(quantize_frozen, layer_count, text, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "num_hidden_layers": layer_count}))
    header, size = {}, 0
    for name, shape in tensor_shapes(read_config(tmp_path)).items():
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [size, size + 2 * math.prod(shape)]}
        size += 2 * math.prod(shape)
    encoded = json.dumps(header).encode()
    with open(tmp_path / "model.safetensors", "wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        file.truncate(file.tell() + size)  # The file is sparse, and takes no space.
    tracemalloc.start()
    with pytest.raises(mt.ModelError, match=text):
        mt.make_trainable(tmp_path, lora=mt.LoRA(), quantize_frozen=quantize_frozen, input_shapes=SHAPES)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2**26


def test_a_tensor_is_read_in_blocks_and_only_while_its_file_is_unchanged(tmp_path):
    path = tmp_path / "model.safetensors"
    write_tensors(path, {"table": np.random.default_rng(0).normal(size=(4000, 500))}, "F16")
    expected = load_file(path)["table"]
    table = stored_tensors(path)["table"].lazy()
    tracemalloc.start()
    rows = table[3990:4010]
    extremes = lazy.extremes(table)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < expected.nbytes / 4
    assert extremes == (expected.min(), expected.max())
    np.testing.assert_array_equal(rows, expected[3990:])
    np.testing.assert_array_equal(table.T, expected.T)
    write_tensors(path, {"table": expected[:10]})
    with pytest.raises(mt.InputError, match="written over"):
        table[:1]


def test_any_batch_and_length_in_every_kind_of_model(tmp_path):
    folder = write_folder(tmp_path, "gemma3", shards=2, dtype="BF16")
    model = mt.Model(folder, input_shapes=SHAPES)
    expected = model.predict(TOKENS)
    model.export(folder / "net.onnx")
    trainable = mt.TrainModel(mt.make_trainable(folder, lora=mt.LoRA(), batch_size=2, input_shapes=SHAPES))
    for predict in model.predict, trainable.predict, lambda x: in_onnx_runtime(folder / "net.onnx", np.int32(x)):
        np.testing.assert_allclose(np.reshape(predict(TOKENS[1:, :10]), (10, -1)), expected[1, :10], atol=1e-4)
    edit_config(folder, rope_theta=10)
    with pytest.raises(mt.InputError, match="has been changed"):
        model.predict(TOKENS[:, :5])


def test_a_position_past_a_shorter_text_is_refused(tmp_path):
    shapes = {"input_ids": (2, 32), "logits_at": (2, 4)}
    model = mt.TrainModel(mt.make_trainable(write_folder(tmp_path), lora=mt.LoRA(), batch_size=2, input_shapes=shapes))
    np.testing.assert_allclose(
        model.predict(TOKENS, [[11], [3]])[:, 0], logits_of(tmp_path)[[0, 1], [11, 3]], atol=1e-4
    )
    for call in model.predict, lambda *features: model.step(*features, [[5], [5]]):
        with pytest.raises(mt.InputError, match=r"'logits_at' has 12 .* from 0 to 11"):
            call(TOKENS, [[12], [3]])
