"""A decoder in llama.cpp's terms: the keys that describe it, and the names and layouts of its tensors.

The layouts are those of llama.cpp's own converter, so an adapter fits any GGUF file of its base.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

import gguf
import numpy as np
from msgspec.structs import replace

from mslite_train.compiler.frontends.huggingface.config import DecoderConfig
from mslite_train.compiler.frontends.huggingface.rope import Rope
from mslite_train.errors import UnsupportedError
from mslite_train.system import lazy
from mslite_train.system.lazy import Array

_ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "gemma3_text": gguf.MODEL_ARCH.GEMMA3,
}
_SILU = "silu", "swish"
_TANH_GELU = "gelu_pytorch_tanh", "gelu_new"
_YARN_BETAS = 1, 32  # llama.cpp reads no others from a file.
_LARGEST_GEMMA_LAYERS = 62  # llama.cpp tells that model by this number, and scales its attention otherwise.


def architecture_name(config: DecoderConfig) -> str:
    return gguf.MODEL_ARCH_NAMES[_ARCHITECTURES[config.model_type]]


def check_architecture(config: DecoderConfig) -> None:
    """Refuse a decoder that llama.cpp would compute otherwise."""
    if setting := _unsupported_setting(config):
        raise UnsupportedError(
            f"llama.cpp cannot run a {config.architecture} with {setting}, so no GGUF file can be written. "
            "Write a folder for transformers instead, under a name with no suffix."
        )


def _unsupported_setting(config: DecoderConfig) -> str | None:
    if config.activation not in (_TANH_GELU if config.is_gemma else _SILU):
        return f"the activation {config.activation!r}"
    if config.model_type == "llama":
        return None
    if "o_proj" in config.biased:
        return "attention_bias"
    if config.model_type == "qwen2" and config.head_count * config.head_size != config.hidden_size:
        return "a head_dim other than hidden_size / num_attention_heads"
    if not _has_rope_keys(config.rope) or (config.is_gemma and config.rope.kind == "yarn"):
        return f"its RoPE scaling of the type {config.rope.kind!r}"
    if _window(config) is None:
        return None
    if not config.is_gemma:
        return "use_sliding_window"
    if config.sliding_rope.kind != "default":
        return "RoPE scaling in its sliding_attention layers"
    return "layer_types that do not repeat" if _window_period(config) is None else None


def _has_rope_keys(rope: Rope) -> bool:
    """Whether GGUF's keys can state this scaling. Only a Llama can have its frequencies listed in a tensor instead."""
    if rope.kind == "yarn":
        return (rope.beta_slow, rope.beta_fast) == _YARN_BETAS and rope.truncate and rope.factor >= 1
    return rope.kind != "llama3"


def _window(config: DecoderConfig) -> int | None:
    """Return the size of the sliding window, unless it has no effect."""
    window = next(filter(None, config.windows), None)
    return window if window and (config.is_gemma or window < config.max_positions) else None


def _window_period(config: DecoderConfig) -> int | None:
    """Return n if just each n-th layer has no window."""
    period = [*config.windows, None].index(None) + 1
    repeats = all((window is None) == (number % period == 0) for number, window in enumerate(config.windows, 1))
    return period if repeats else None


def add_architecture_keys(writer: gguf.GGUFWriter, config: DecoderConfig) -> None:
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_positions)
    writer.add_block_count(config.layer_count)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.head_count)
    writer.add_head_count_kv(config.kv_head_count)
    writer.add_key_length(config.head_size)
    writer.add_value_length(config.head_size)
    writer.add_layer_norm_rms_eps(config.norm_epsilon)
    writer.add_rope_dimension_count(config.head_size)
    _add_rope_keys(writer, config.rope)
    if (window := _window(config)) and (period := _window_period(config)):
        writer.add_sliding_window(window)
        writer.add_sliding_window_pattern(period)
        writer.add_rope_freq_base_swa(config.sliding_rope.theta)


def _add_rope_keys(writer: gguf.GGUFWriter, rope: Rope) -> None:
    writer.add_rope_freq_base(rope.theta)
    amplitude = rope.amplitude
    if rope.kind != "default" and _has_rope_keys(rope):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope.kind))
        writer.add_rope_scaling_factor(rope.factor)
        if rope.kind == "yarn":
            writer.add_rope_scaling_orig_ctx_len(rope.original_length)
            # llama.cpp applies YaRN's usual amplitude by itself.
            amplitude /= replace(rope, attention_factor=None, mscale=0.0).amplitude
    if amplitude != 1:
        writer.add_rope_scaling_attn_factors(amplitude)


def tensor_names(config: DecoderConfig, names: Iterable[str]) -> dict[str, str]:
    """Return llama.cpp's name for each of those tensors of transformers."""
    known = gguf.get_tensor_name_map(_ARCHITECTURES[config.model_type], config.layer_count)
    return {name: f"{known[name.rpartition('.')[0]]}.{name.rpartition('.')[2]}" for name in names}


def model_tensors(config: DecoderConfig, tensors: Mapping[str, Array]) -> dict[str, Array]:
    """Return a whole model's tensors under llama.cpp's names, and as it computes with them."""
    converted = {}
    if not _has_rope_keys(config.rope):
        plain = replace(config.rope, kind="default", factor=1.0).frequencies(config.head_size)
        converted["rope_freqs.weight"] = plain / config.rope.frequencies(config.head_size)
    for name, gguf_name in tensor_names(config, tensors).items():
        array = ordered_rows(config, name, tensors[name])
        if config.is_gemma and name.endswith("norm.weight"):
            array = array + 1
            if name.endswith(".q_norm.weight"):  # No key states the attention's scale, so the queries take it.
                array *= np.float32(config.attention_scale / _gemma_attention_scale(config))
        converted[gguf_name] = array
    return converted


def _gemma_attention_scale(config: DecoderConfig) -> float:
    is_largest = config.layer_count == _LARGEST_GEMMA_LAYERS
    return 1 / math.sqrt(config.hidden_size // config.head_count if is_largest else config.head_size)


def ordered_rows(config: DecoderConfig, name: str, array: Array) -> Array:
    """Return the tensor of that name, or its adapter's B, with the rows in llama.cpp's order.

    transformers rotates each feature in the first half of a head with one in the second half. For a Llama, llama.cpp
    rotates neighbours, so the two halves are interleaved in the projections of queries and keys.
    """
    if config.model_type != "llama" or name.split(".")[-2] not in ("q_proj", "k_proj"):
        return array
    order = np.arange(len(array)).reshape(-1, 2, config.head_size // 2).swapaxes(1, 2).ravel()

    def read_rows(rows: slice) -> Array:
        first = order[rows].min()
        block: Array = array[first : order[rows].max() + 1][order[rows] - first]
        return block

    return lazy.by_rows(read_rows, shape=array.shape, dtype=array.dtype)
