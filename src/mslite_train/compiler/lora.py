"""The public settings of low-rank adapters (LoRA), and the names by which peft knows their matrices and modules."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field

from mslite_train.arguments import check_integer, check_names, check_non_negative
from mslite_train.errors import InputError

# An adapter's two matrices have the name of their layer with these suffixes.
LORA_A_SUFFIX = ".lora_A.weight"
LORA_B_SUFFIX = ".lora_B.weight"
ALL_LINEAR = "all-linear"
_MAX_RANK = 4096


@dataclass(frozen=True)
class LoRA:
    """Low-rank adapters, as in peft. Pass this as `make_trainable(lora=...)` to fine-tune with few parameters.

    A targeted dense layer keeps its weight W frozen, and computes with `W + alpha / rank * B @ A`. Only the small
    matrices A and B train. `dropout` is the dropout rate on the adapter's input.

    Each of `targets` is a pattern such as "*.q_proj", or the end of a layer's name such as "q_proj". "all-linear" means
    what it does in peft: the linear modules, without a language model's head and the layers that train in full. The
    default is every dense layer except a head that is tied to an embedding, and "*" includes that one too. For a
    Hugging Face folder the default is "all-linear".
    """

    rank: int = 8
    alpha: float = 8
    _: KW_ONLY
    targets: str | Iterable[str] | None = None
    dropout: float = 0.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "rank", check_integer("rank", self.rank, 1, _MAX_RANK))
        if self.targets is not None:
            object.__setattr__(self, "targets", tuple(check_names("targets", self.targets)))
            if not self.targets:
                raise InputError("targets is empty, so no layer would get an adapter.")
        if check_non_negative("alpha", self.alpha) == 0:
            raise InputError("alpha must be above 0, or the adapters would do nothing.")
        if check_non_negative("dropout", self.dropout) >= 1:
            raise InputError(f"dropout must be less than 1, got {self.dropout}.")


@dataclass(frozen=True)
class TorchModules:
    """What a source says of the PyTorch modules that it was exported from. peft works on those, and not on weights."""

    paths: Mapping[str, str] = field(default_factory=dict)  # By node name, the module whose call made the node.
    not_linear: frozenset[str] = frozenset()  # The modules that are known not to be linear layers.
    state_keys: tuple[str, ...] = ()  # The keys of the model's state_dict.
    folded: tuple[str, ...] = ()  # The weights into which a batch norm was folded.
    model_class: str = ""  # The qualified name of the model's class, if the file has it.
    default_targets: tuple[str, ...] | None = None  # What `LoRA.targets` is for this model, if it is left out.


def module_path_of(node_name: str) -> str:
    """Return the module path in a node name of PyTorch's older exporter: "block.0.fc" for "block/block.0/fc/MatMul"."""
    scopes = node_name.split("/")[:-1]
    # A scope is left out if the next one repeats it, as "block.0" repeats "block".
    return ".".join(outer for outer, inner in itertools.pairwise([*scopes, ""]) if not inner.startswith(f"{outer}."))
