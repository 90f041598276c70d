"""Reads a folder's `config.json` into one record for all families of decoders.

A key that is missing gets the default that transformers has for that family. Errors are ModelError clauses.
"""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import msgspec

from mslite_train.compiler.frontends.huggingface.config_keys import check_keys
from mslite_train.compiler.frontends.huggingface.rope import Positive, Rope, parse_rope
from mslite_train.compiler.ir import require
from mslite_train.errors import ModelError
from mslite_train.limits import MAX_CONFIG_BYTES, MAX_DECODER_LAYERS
from mslite_train.system.files import PathLike

T = TypeVar("T")

CONFIG_NAME = "config.json"
_FULL, _SLIDING = "full_attention", "sliding_attention"
_Count = Annotated[int, msgspec.Meta(gt=0, lt=2**31)]
_LayerCount = Annotated[int, msgspec.Meta(gt=0, le=MAX_DECODER_LAYERS)]
_LayerTypes = list[Literal["full_attention", "sliding_attention"]]


@dataclass(frozen=True)
class DecoderConfig:
    """A decoder-only transformer with RMS norms, rotary embeddings, grouped-query attention and gated MLPs."""

    model_type: str  # "llama", which SmolLM2 is too, "qwen2", "qwen3" or "gemma3_text".
    architecture: str  # The name of its class in transformers.
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    head_count: int
    kv_head_count: int
    head_size: int
    max_positions: int  # The length that it was trained for.
    norm_epsilon: float
    activation: str  # As transformers names it.
    attention_scale: float
    attention_dropout: float
    is_tied: bool  # Whether the head's weight is the embedding table.
    biased: frozenset[str]  # The projections that have a bias, such as "q_proj".
    has_head_norms: bool  # Whether queries and keys are normalized in each head.
    windows: tuple[int | None, ...]  # For each layer, how many tokens a query sees, with its own. None means all.
    rope: Rope
    sliding_rope: Rope  # That of the layers with a window.
    bos_token_id: int | None
    eos_token_ids: tuple[int, ...]
    pad_token_id: int | None

    @property
    def layer_count(self) -> int:
        return len(self.windows)

    @property
    def is_gemma(self) -> bool:
        """Gemma scales its embeddings, adds 1 to the weights of its norms, and also normalizes each block's result."""
        return self.model_type == "gemma3_text"


class _Keys(msgspec.Struct, kw_only=True):
    """The keys that all families follow, with Llama's defaults. A family's class has what differs."""

    architecture: ClassVar[str]
    has_head_norms: ClassVar[bool] = False

    model_type: str
    architectures: list[str] | None = None
    vocab_size: _Count = 32000
    hidden_size: _Count = 4096
    intermediate_size: _Count = 11008
    num_hidden_layers: _LayerCount = 32
    num_attention_heads: _Count = 32
    num_key_value_heads: _Count | None = None
    head_dim: _Count | None = None
    hidden_act: str = "silu"
    max_position_embeddings: _Count = 2048
    rms_norm_eps: Annotated[float, msgspec.Meta(ge=0)] = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    attention_dropout: Annotated[float, msgspec.Meta(ge=0, lt=1)] | None = None
    layer_types: _LayerTypes | None = None
    rope_parameters: dict[str, Any] | None = None  # Before version 5, transformers wrote the next two instead.
    rope_scaling: dict[str, Any] | None = None
    rope_theta: float = 10_000.0
    bos_token_id: int | None = 1
    eos_token_id: int | list[int] | None = 2
    pad_token_id: int | None = None

    def activation(self) -> str:
        return self.hidden_act

    def attention_scale(self, head_size: int) -> float:
        return float(head_size**-0.5)

    def biased(self) -> set[str]:
        return {"q_proj", "k_proj", "v_proj", "o_proj"} if self.attention_bias else set()

    def window(self) -> int | None:
        return None

    def slides_by_default(self, layer: int) -> bool:
        """Whether that layer has the window, in a config without `layer_types`."""
        return False

    def rope(self, layer_type: str) -> Rope:
        parameters = self.rope_scaling or self.rope_parameters or {}
        return parse_rope(parameters, self.rope_theta, self.max_position_embeddings)


class _Llama(_Keys, kw_only=True):
    architecture = "LlamaForCausalLM"

    mlp_bias: bool = False

    def biased(self) -> set[str]:
        return super().biased() | ({"gate_proj", "up_proj", "down_proj"} if self.mlp_bias else set())


class _Qwen(_Keys, kw_only=True):
    vocab_size: _Count = 151936
    intermediate_size: _Count = 22016
    num_key_value_heads: _Count | None = 32
    max_position_embeddings: _Count = 32768
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    use_sliding_window: bool = False
    sliding_window: _Count | None = 4096
    max_window_layers: int = 28  # Despite its name, it is the first layer with a window.

    def window(self) -> int | None:
        return self.sliding_window if self.use_sliding_window else None

    def slides_by_default(self, layer: int) -> bool:
        return self.window() is not None and layer >= self.max_window_layers


class _Qwen2(_Qwen, kw_only=True):
    architecture = "Qwen2ForCausalLM"

    def biased(self) -> set[str]:
        return {"q_proj", "k_proj", "v_proj"}  # Whatever `attention_bias` says.


class _Qwen3(_Qwen, kw_only=True):
    architecture = "Qwen3ForCausalLM"
    has_head_norms = True

    head_dim: _Count = 128


class _Gemma3(_Keys, kw_only=True):
    architecture = "Gemma3ForCausalLM"
    has_head_norms = True

    vocab_size: _Count = 262208
    hidden_size: _Count = 2304
    intermediate_size: _Count = 9216
    num_hidden_layers: _LayerCount = 26
    num_attention_heads: _Count = 8
    num_key_value_heads: _Count = 4
    head_dim: _Count = 256
    max_position_embeddings: _Count = 131072
    tie_word_embeddings: bool = True
    rope_theta: float = 1_000_000.0
    bos_token_id: int | None = 2
    eos_token_id: int | list[int] | None = 1
    pad_token_id: int | None = 0
    hidden_activation: str = "gelu_pytorch_tanh"
    query_pre_attn_scalar: Positive = 256
    sliding_window: _Count | None = 4096
    sliding_window_pattern: _Count = 6  # Every so many layers, one has no window.
    rope_local_base_freq: float = 10_000.0

    def activation(self) -> str:
        return self.hidden_activation

    def attention_scale(self, head_size: int) -> float:
        return float(self.query_pre_attn_scalar**-0.5)

    def window(self) -> int | None:
        return self.sliding_window

    def slides_by_default(self, layer: int) -> bool:
        return (layer + 1) % self.sliding_window_pattern != 0

    def rope(self, layer_type: str) -> Rope:
        by_type = self.rope_parameters or {}
        is_nested = by_type.keys() <= {_FULL, _SLIDING} and all(isinstance(x, dict | None) for x in by_type.values())
        require(is_nested, f"its config's rope_parameters must have a table for {_FULL!r} and one for {_SLIDING!r}")
        parameters = by_type.get(layer_type) or {}
        if layer_type == _SLIDING:
            return parse_rope(parameters, self.rope_local_base_freq, self.max_position_embeddings)
        scaling = self.rope_scaling or {}
        # transformers would take such a scaling for none, which its author cannot have meant.
        require("rope_type" in scaling or not scaling, "its config's rope_scaling lacks 'rope_type'")
        return parse_rope(parameters | scaling, self.rope_theta, self.max_position_embeddings)


_FAMILIES: dict[str, type[_Keys]] = {"llama": _Llama, "qwen2": _Qwen2, "qwen3": _Qwen3, "gemma3_text": _Gemma3}


def read_json(path: Path, expected: type[T]) -> T:
    """Return the contents of one of a folder's JSON files, which must be of the `expected` type."""
    size = path.stat().st_size
    require(size <= MAX_CONFIG_BYTES, f"its {path.name} has {size} bytes, and the limit is {MAX_CONFIG_BYTES}")
    try:
        return msgspec.json.decode(path.read_text("utf-8-sig"), type=expected)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise ModelError(f"its {path.name} is damaged ({error})") from None


def read_config(folder: PathLike) -> DecoderConfig:
    path = Path(os.fsdecode(folder), CONFIG_NAME)
    # transformers would load the adapter, even if there is a whole model beside it.
    require(
        not path.with_name("adapter_config.json").exists(),
        "it is an adapter's folder, with adapter_config.json. Open its base model, and then load the adapter",
    )
    require(path.is_file(), f"it is a folder without {CONFIG_NAME}, and so no Hugging Face model")
    config = read_json(path, dict[str, Any])
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in _FAMILIES:
        raise ModelError(
            f"its model_type {model_type!r}, with the architectures {config.get('architectures')}, is not supported. "
            f"A folder may have {', '.join(_FAMILIES)}. Export any other model as ONNX"
        )
    family = _FAMILIES[model_type]
    check_keys(config, family.__struct_fields__)
    try:
        return _decoder_config(msgspec.convert(config, family))
    except msgspec.ValidationError as error:
        raise ModelError(f"its {CONFIG_NAME} has a value that cannot be used ({error})") from None


def _decoder_config(keys: _Keys) -> DecoderConfig:
    for name in keys.architectures or ():
        is_known = name.lower() == keys.architecture.lower()  # The first Llamas were "LLaMA".
        require(
            is_known, f"its architecture {name!r} is not supported. A {keys.model_type} must be {keys.architecture}"
        )
    head_count = keys.num_attention_heads
    kv_head_count = keys.num_key_value_heads or head_count
    require(
        head_count % kv_head_count == 0,
        f"its num_attention_heads, {head_count}, is no multiple of its num_key_value_heads, {kv_head_count}",
    )
    head_size = keys.head_dim or keys.hidden_size // head_count
    require(head_size and head_size % 2 == 0, f"its head_dim is {head_size}, and a rotary embedding needs pairs")
    end_tokens = [keys.eos_token_id] if isinstance(keys.eos_token_id, int) else keys.eos_token_id
    return DecoderConfig(
        model_type=keys.model_type,
        architecture=keys.architecture,
        vocab_size=keys.vocab_size,
        hidden_size=keys.hidden_size,
        intermediate_size=keys.intermediate_size,
        head_count=head_count,
        kv_head_count=kv_head_count,
        head_size=head_size,
        max_positions=keys.max_position_embeddings,
        norm_epsilon=keys.rms_norm_eps,
        activation=keys.activation(),
        attention_scale=keys.attention_scale(head_size),
        attention_dropout=keys.attention_dropout or 0.0,
        is_tied=keys.tie_word_embeddings,
        biased=frozenset(keys.biased()),
        has_head_norms=keys.has_head_norms,
        windows=_windows(keys),
        rope=keys.rope(_FULL),
        sliding_rope=keys.rope(_SLIDING),
        bos_token_id=keys.bos_token_id,
        eos_token_ids=tuple(end_tokens or ()),
        pad_token_id=keys.pad_token_id,
    )


def _windows(keys: _Keys) -> tuple[int | None, ...]:
    layer_count = keys.num_hidden_layers
    if keys.layer_types is None:
        slides = [keys.slides_by_default(layer) for layer in range(layer_count)]
    else:
        slides = [layer_type == _SLIDING for layer_type in keys.layer_types]
    require(len(slides) == layer_count, f"its config has {len(slides)} layer_types for {layer_count} layers")
    require(keys.window() or not any(slides), f"its layer_types have {_SLIDING!r}, but it uses no sliding_window")
    return tuple(keys.window() if has_window else None for has_window in slides)
