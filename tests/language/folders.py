"""Writes tiny Hugging Face folders of the five families, with random weights and a tokenizer, without PyTorch."""

import json
from pathlib import Path

import numpy as np

from mslite_train.compiler.frontends.huggingface.config import read_config
from mslite_train.compiler.frontends.huggingface.folder import tensor_shapes

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
_CORPUS = "user assistant system When do the vents open? The greenhouse vents open at 27 degrees, and close at night."
_NUMPY_TYPES = {"F32": "<f4", "F16": "<f2", "I8": "i1"}
_SIZES = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
# These have the keys of the published configs, in the spelling of transformers 4.
FAMILIES = {
    "llama": {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "rope_theta": 500000.0,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
        "tie_word_embeddings": False,
    },
    "smollm2": {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "is_llama_config": True,
        "rms_norm_eps": 1e-5,
        "rope_interleaved": False,
        "rope_scaling": None,
        "rope_theta": 100000,
        "tie_word_embeddings": True,
    },
    "qwen2": {
        "architectures": ["Qwen2ForCausalLM"],
        "model_type": "qwen2",
        "max_window_layers": 21,
        "rope_theta": 1000000.0,
        "sliding_window": 32768,
        "tie_word_embeddings": True,
        "use_sliding_window": False,
    },
    "qwen3": {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "head_dim": 32,
        "rope_theta": 1000000,
        "sliding_window": None,
        "tie_word_embeddings": True,
    },
    "gemma3": {
        "architectures": ["Gemma3ForCausalLM"],
        "model_type": "gemma3_text",
        "attn_logit_softcapping": None,
        "cache_implementation": "hybrid",
        "head_dim": 32,
        "num_key_value_heads": 1,
        "query_pre_attn_scalar": 32,
        "rope_local_base_freq": 10000,
        "rope_theta": 1000000,
        "sliding_window": 8,
        "sliding_window_pattern": 2,
    },
}


def write_folder(path, family="smollm2", *, dtype="F32", shards=1, seed=0, **config):
    """Write a model whose config has those keys changed, and return its path. `dtype` may be "BF16" or "F16"."""
    path = Path(path)
    path.mkdir(parents=True, exist_ok=True)
    (path / "config.json").write_text(json.dumps(_SIZES | FAMILIES[family] | config))
    tensors = random_tensors(path, seed)
    if shards == 1:
        write_tensors(path / "model.safetensors", tensors, dtype)
    else:
        files = {name: f"model-{i % shards + 1:05}-of-{shards:05}.safetensors" for i, name in enumerate(tensors)}
        for file in set(files.values()):
            write_tensors(path / file, {name: x for name, x in tensors.items() if files[name] == file}, dtype)
        (path / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    write_tokenizer(path)
    return path


def random_tensors(path, seed=0):
    """Return weights for the config in that folder. They are large enough for every part to show in the logits."""
    config = read_config(path)
    random = np.random.default_rng(seed)
    tensors = {}
    for name, shape in tensor_shapes(config).items():
        deviation = shape[1] ** -0.5 if len(shape) == 2 else 0.2
        mean = 1 if name.endswith("norm.weight") and not config.is_gemma else 0
        tensors[name] = random.normal(mean, deviation, shape).astype(np.float32)
    return tensors


def write_tensors(path, tensors, dtype="F32"):
    header, data = {"__metadata__": {"format": "pt"}}, b""
    for name, array in tensors.items():
        stored = (array.view("<u4") >> 16).astype("<u2") if dtype == "BF16" else array.astype(_NUMPY_TYPES[dtype])
        header[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": [len(data), len(data) + stored.nbytes]}
        data += stored.tobytes()
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    Path(path).write_bytes(len(text).to_bytes(8, "little") + text + data)


def write_tokenizer(path):
    """Write a byte-level BPE of 300 tokens, which is fewer than the model has rows for, and a ChatML template."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=300, special_tokens=SPECIAL_TOKENS, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([_CORPUS], trainer)
    tokenizer.save(str(path / "tokenizer.json"))
    names = dict(zip(["pad_token", "bos_token", "eos_token"], SPECIAL_TOKENS, strict=True))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": CHAT_TEMPLATE, **names}
    (path / "tokenizer_config.json").write_text(json.dumps(config))
