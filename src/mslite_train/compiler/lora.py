"""The settings of low-rank adapters, with peft's definitions."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field

from mslite_train.arguments import names, non_negative, whole_number
from mslite_train.errors import InputError

DOWN, UP = ".lora_A.weight", ".lora_B.weight"  # The ends of the names of an adapter's two matrices.
ALL_LINEAR = "all-linear"


@dataclass(frozen=True)
class LoRA:
    """Each dense layer that one of `targets` names gets alpha / rank times B A added to its weights.

    A target is a pattern, such as "*.q_proj", or the end of a layer's name, such as "q_proj". "all-linear" is what
    peft takes it for: the linear modules, without a language model's head and the layers that train whole. The default
    is every dense layer except a head that is tied to an embedding, and "*" includes that too.
    """

    rank: int = 8
    alpha: float = 8
    _: KW_ONLY
    targets: str | Iterable[str] | None = None
    dropout: float = 0.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "rank", whole_number("rank", self.rank, 1, 4096))
        if self.targets is not None:
            object.__setattr__(self, "targets", tuple(names("targets", self.targets)))
            if not self.targets:
                raise InputError("targets is empty, so no layer would get an adapter.")
        if not non_negative("alpha", self.alpha):
            raise InputError("alpha must be above 0, or the adapters would do nothing.")
        if non_negative("dropout", self.dropout) >= 1:
            raise InputError(f"dropout must be less than 1, got {self.dropout}.")


@dataclass(frozen=True)
class Modules:
    """What a source says of the PyTorch modules that it was exported from. peft works on those, and not on weights."""

    paths: Mapping[str, str] = field(default_factory=dict)  # The module whose call made a node, by the node's name.
    not_linear: frozenset[str] = frozenset()  # The modules that are known to be something else than a linear layer.
    state_keys: tuple[str, ...] = ()  # Those of the model's state_dict.
    folded: tuple[str, ...] = ()  # The weights into which a batch norm was folded.
    model_class: str = ""


def module_of_trace(node_name: str) -> str:
    """The module in a name that PyTorch's older exporter gave, such as "block/block.0/fc/MatMul"."""
    steps = itertools.pairwise([*node_name.split("/")[:-1], ""])
    return ".".join(step for step, following in steps if not following.startswith(f"{step}."))
