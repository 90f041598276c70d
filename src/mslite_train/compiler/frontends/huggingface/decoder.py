"""Builds the graph of a decoder-only language model. Its layers and weights have the names that transformers gives."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

from mslite_train.compiler import ops
from mslite_train.compiler.frontends.attention_heads import merge_heads, repeat_heads, rotated_halves, split_heads
from mslite_train.compiler.frontends.huggingface.config import DecoderConfig
from mslite_train.compiler.frontends.huggingface.folder import EMBEDDING, HEAD
from mslite_train.compiler.ir import FLOAT, Value, literal, scope

ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "silu": ops.swish,
    "swish": ops.swish,
    "gelu": ops.gelu,
    "gelu_new": ops.tanh_gelu,
    "gelu_pytorch_tanh": ops.tanh_gelu,
    "relu": ops.relu,
}
_MASKED_SCORE = -1e30


class Decoder:
    """The decoder for one `length`, which may be dynamic.

    It needs no mask for padding on the right, since no token attends to those after it.
    """

    def __init__(self, config: DecoderConfig, weights: Mapping[str, Value], length: int) -> None:
        self._config = config
        self._weights = weights
        with scope("model"):
            positions = ops.arange(length)
            windows = dict.fromkeys(config.windows)
            self._masks = {window: _causal_mask(positions, window) for window in windows}
            self._rotations = {window: self._cos_and_sin(positions, window) for window in windows}

    def logits(self, tokens: Value, logits_at: Value | None) -> Value:
        """Return the scores of the token after each position, or after those in `logits_at`, (batch, count)."""
        config = self._config
        x = self._embed(tokens)
        for index, window in enumerate(config.windows):
            x = self._layer(f"model.layers.{index}", x, window)
        if logits_at:
            with scope("model"):
                indices = ops.expand(ops.unsqueeze(logits_at, 2), (*logits_at.shape, config.hidden_size))
                x = ops.gather_elements(x, indices, 1)
        x = self._norm("model.norm", x)
        with scope("lm_head/Linear"):  # Only a node's name tells the module of a tied weight. See `module_path_of`.
            return ops.numpy_matmul(x, self._weights[EMBEDDING if config.is_tied else HEAD], flip_b=True)

    def _embed(self, tokens: Value) -> Value:
        config = self._config
        # As in PyTorch, the padding token's row gets no gradient from the lookup.
        padding = None if config.pad_token_id is None else config.pad_token_id % config.vocab_size
        with scope("model.embed_tokens"):
            x = ops.gather(self._weights[EMBEDDING], tokens, 0, frozen=padding)
            return x * math.sqrt(config.hidden_size) if config.is_gemma else x

    def _layer(self, path: str, x: Value, window: int | None) -> Value:
        with scope(path):
            attended = self._attention(f"{path}.self_attn", self._norm(f"{path}.input_layernorm", x), window)
            if not self._config.is_gemma:
                x = x + attended
                return x + self._mlp(f"{path}.mlp", self._norm(f"{path}.post_attention_layernorm", x))
            x = x + self._norm(f"{path}.post_attention_layernorm", attended)
            transformed = self._mlp(f"{path}.mlp", self._norm(f"{path}.pre_feedforward_layernorm", x))
            return x + self._norm(f"{path}.post_feedforward_layernorm", transformed)

    def _attention(self, path: str, x: Value, window: int | None) -> Value:
        config = self._config
        with scope(path):
            queries = split_heads(self._linear(f"{path}.q_proj", x), config.head_count)
            keys = split_heads(self._linear(f"{path}.k_proj", x), config.kv_head_count)
            values = split_heads(self._linear(f"{path}.v_proj", x), config.kv_head_count)
            if config.has_head_norms:
                queries = self._norm(f"{path}.q_norm", queries)
                keys = self._norm(f"{path}.k_norm", keys)
            queries, keys = (ops.join(rotated_halves(y, *self._rotations[window]), 3) for y in (queries, keys))
            keys, values = (repeat_heads(y, config.head_count // config.kv_head_count) for y in (keys, values))
            inputs = ops.AttentionInputs(queries, keys, values, bias=self._masks[window])
            attended = ops.attend(inputs, config.attention_scale, keep=1 - config.attention_dropout)
            return self._linear(f"{path}.o_proj", merge_heads(attended))

    def _mlp(self, path: str, x: Value) -> Value:
        with scope(path):
            gate = ACTIVATIONS[self._config.activation](self._linear(f"{path}.gate_proj", x))
            return self._linear(f"{path}.down_proj", gate * self._linear(f"{path}.up_proj", x))

    def _linear(self, path: str, x: Value) -> Value:
        with scope(path):
            y = ops.numpy_matmul(x, self._weights[f"{path}.weight"], flip_b=True)
            bias = self._weights.get(f"{path}.bias")
            return y + bias if bias else y

    def _norm(self, path: str, x: Value) -> Value:
        weight = self._weights[f"{path}.weight"]
        with scope(path):
            scale = weight + 1 if self._config.is_gemma else weight
            return ops.normalize(x, [-1], self._config.norm_epsilon, scale, centre=False)

    def _cos_and_sin(self, positions: Value, window: int | None) -> tuple[Value, Value]:
        """Return the two tables of the layers with that window, with a row for each position."""
        rope = self._config.sliding_rope if window else self._config.rope
        angles = ops.unsqueeze(ops.cast(positions, dtype=FLOAT), 1) * rope.frequencies(self._config.head_size)
        return ops.cos(angles) * rope.amplitude, ops.sin(angles) * rope.amplitude


def _causal_mask(positions: Value, window: int | None) -> Value:
    """Return what is added to the scores, (queries, keys), so that a query sees no later key, and none too far back."""
    distances = ops.unsqueeze(positions, 1) - positions
    is_hidden = distances < 0
    if window:
        is_hidden = ops.maximum(is_hidden, distances >= window)
    return ops.where(is_hidden, _MASKED_SCORE, literal(0, FLOAT))
