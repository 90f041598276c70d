"""The settings of low-rank adapters, with peft's definitions."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass

from mslite_train.arguments import names, non_negative, whole_number
from mslite_train.errors import InputError

DOWN, UP = ".lora_A.weight", ".lora_B.weight"  # The ends of the names of an adapter's two matrices.


@dataclass(frozen=True)
class LoRA:
    """Each dense layer that one of `targets` names gets alpha / rank times B A added to its weights.

    A target is a pattern, such as "*.q_proj", or the end of a layer's name, such as "q_proj".
    """

    rank: int = 8
    alpha: float = 8
    _: KW_ONLY
    targets: str | Iterable[str] = "*"
    dropout: float = 0.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "rank", whole_number("rank", self.rank, 1, 4096))
        object.__setattr__(self, "targets", tuple(names("targets", self.targets)))
        if not self.targets:
            raise InputError("targets is empty, so no layer would get an adapter.")
        if not non_negative("alpha", self.alpha):
            raise InputError("alpha must be above 0, or the adapters would do nothing.")
        if non_negative("dropout", self.dropout) >= 1:
            raise InputError(f"dropout must be less than 1, got {self.dropout}.")
