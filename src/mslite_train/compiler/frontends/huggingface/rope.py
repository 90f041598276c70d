"""The settings of a rotary position embedding (RoPE), and the frequencies that follow from them.

Such an embedding turns each pair of a head's features by the token's position times the pair's frequency. A model is
stretched to longer texts by dividing some or all of the frequencies by a factor.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
import numpy as np

from mslite_train.compiler.ir import FLOAT, Array, require
from mslite_train.errors import ModelError

Positive = Annotated[float, msgspec.Meta(gt=0, lt=1e30)]

# For each kind: the keys that it needs, and those that it may have too.
_KEYS: dict[str, tuple[set[str], set[str]]] = {
    "default": (set(), set()),
    "linear": ({"factor"}, set()),
    "llama3": ({"factor", "low_freq_factor", "high_freq_factor"}, set()),
    "yarn": (
        {"factor"},
        {"attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate", "finetuned"},
    ),
}
_COMMON_KEYS = {"rope_type", "type", "rope_theta", "original_max_position_embeddings", "partial_rotary_factor"}


class Rope(msgspec.Struct, frozen=True):
    """The fields are the keys of transformers' `rope_parameters`."""

    kind: str = msgspec.field(name="rope_type")  # "default", "linear", "llama3" or "yarn".
    theta: Annotated[float, msgspec.Meta(gt=1, lt=1e30)] = msgspec.field(name="rope_theta")
    original_length: Annotated[int, msgspec.Meta(gt=0)] = msgspec.field(name="original_max_position_embeddings")
    factor: Positive = 1.0
    # Llama 3 stretches a pair fully if it turns less often than the first number within the original length, and not
    # at all if it turns more often than the second. YaRN has the two betas for that.
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    beta_slow: Positive = 1.0
    beta_fast: Positive = 32.0
    truncate: bool = True  # Whether YaRN's transition begins and ends at a pair, and not between two.
    attention_factor: Positive | None = None
    mscale: Annotated[float, msgspec.Meta(ge=0)] = 0.0
    mscale_all_dim: Annotated[float, msgspec.Meta(ge=0)] = 0.0

    def frequencies(self, head_size: int) -> Array:
        """Return the angle per position of each pair of features. It is rounded as in transformers, in float32."""
        exponents = np.arange(0, head_size, 2, dtype=FLOAT) / FLOAT.type(head_size)
        plain = 1 / (self.theta ** exponents.astype(float)).astype(FLOAT)
        share = self._stretched_share(plain.astype(float))
        return np.asarray(plain * (1 - share + share / self.factor), FLOAT)

    def _stretched_share(self, plain: Array) -> Array:
        """Return for each pair how far it goes from its `plain` frequency, at 0, to the stretched one, at 1."""
        if self.kind == "llama3":
            turns = self.original_length * plain / math.tau
            return np.asarray(np.interp(turns, [self.low_freq_factor, self.high_freq_factor], [1, 0]))
        if self.kind != "yarn":
            return np.ones_like(plain)
        pair_count = len(plain)
        first, last = (
            pair_count * math.log(self.original_length / (turns * math.tau), self.theta)
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first = max(first, 0)
        width = min(last, 2 * pair_count - 1) - first
        return np.asarray(np.clip((np.arange(pair_count) - first) / (width or 1e-3), 0, 1))

    @property
    def amplitude(self) -> float:
        """The factor of the cosines and sines. YaRN sharpens the attention with it."""
        if self.kind != "yarn":
            return 1.0
        if self.attention_factor is not None:
            return self.attention_factor
        growth = 0.1 * math.log(max(self.factor, 1))
        if self.mscale and self.mscale_all_dim:
            return (1 + growth * self.mscale) / (1 + growth * self.mscale_all_dim)
        return 1 + growth


def parse_rope(parameters: Mapping[str, Any], default_theta: float, max_positions: int) -> Rope:
    """Return the record of a config's `rope_parameters`, or of its older `rope_scaling`. Errors are clauses."""
    given = {key: value for key, value in parameters.items() if value is not None}
    kind = given.get("rope_type", given.get("type", "default"))
    is_known = isinstance(kind, str) and kind in _KEYS
    require(is_known, f"its config's rope_scaling has the rope_type {kind!r}. Supported are {', '.join(_KEYS)}")
    required, optional = _KEYS[kind]
    if missing := required - given.keys():
        raise ModelError(f"its config's RoPE of the type {kind!r} lacks {min(missing)!r}")
    if unknown := given.keys() - required - optional - _COMMON_KEYS:
        raise ModelError(f"its config's RoPE of the type {kind!r} has {min(unknown)!r}, which is not supported")
    require(
        given.get("partial_rotary_factor", 1) == 1, "its config has a partial_rotary_factor, which is not supported"
    )
    defaults = {"rope_type": kind, "rope_theta": default_theta, "original_max_position_embeddings": max_positions}
    rope = msgspec.convert(defaults | given, Rope)
    require(rope.low_freq_factor < rope.high_freq_factor, "its config's low_freq_factor is not below high_freq_factor")
    return rope
