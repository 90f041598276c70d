"""`Job`, on which the passes of `pipeline.py` work."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from mslite_train.compiler import int8_training, stateful
from mslite_train.compiler.frontends.source import CompiledLoss, Source
from mslite_train.compiler.frontends.stored_network import Network
from mslite_train.compiler.ir import Value
from mslite_train.compiler.lora import LoRA
from mslite_train.compiler.objective import LossSpec
from mslite_train.compiler.optimizers import LearningRateOverride, Optimizer
from mslite_train.compiler.passes.frozen_int8 import QuantizedWeight
from mslite_train.compiler.passes.updates import OptimizerGroups
from mslite_train.formats import msfile
from mslite_train.formats.msfile.manifest import Adapters, Manifest, Metadata


@dataclass(kw_only=True)
class Job:
    """The state of one call of `make_trainable`, which each pass reads and adds to."""

    # The checked arguments. Those without a comment are as `make_trainable` describes them.
    loss_specs: list[LossSpec]  # The losses.
    has_explicit_loss: bool = False  # Whether the user passed `loss`. If not, a Keras file may bring one.
    loss_weights: Mapping[str, float] | None = None
    labels: object = None
    outputs: list[str] | None = None  # The names of the outputs that train, if the user gave any.
    optimizer: dict[str, Optimizer] | LearningRateOverride | None
    clip_norm: float | None
    batch_size: int
    input_shapes: Mapping[str, Sequence[int]] | None
    batch_axis: int | Mapping[str, int] | None = None
    trainable_patterns: list[str] = field(default_factory=list)  # The argument `trainable`.
    trains_everything: bool = False  # Whether the user passed neither `trainable` nor `lora`.
    num_classes: int | Mapping[str, int] | None = None
    keep_head: bool = False
    lora: LoRA | None
    freeze_statistics: bool = False
    quantize_frozen: bool
    quantize_aware: bool | None = None
    calibration: int8_training.Calibration | None = None
    augment: bool = True
    call_count: int | None = None  # The argument `calls`.
    state: Mapping[str, str] = field(default_factory=dict)
    left_out: Collection[str] = ()  # The arguments that were None. A saved model has its own values for them.

    # What the passes add, in their order.
    source: Source = field(init=False)
    rounds_by_default: bool = field(init=False)  # Whether it rounds where the source does, without being asked to.
    calls: stateful.Calls = field(init=False)
    optimizers: dict[str, Optimizer] = field(init=False)  # By the pattern of their parameters.
    keras_losses: dict[str, CompiledLoss] = field(init=False)  # By output. It is empty unless they apply.
    network: Network = field(init=False)  # The forward pass alone, with symbols for its dynamic dimensions.
    metadata: Metadata = field(init=False)
    head_classes: dict[str, int] = field(init=False)  # By output, the number of classes of its new head.
    keeps_keras_losses: bool = field(init=False)
    head_weights: set[str] = field(init=False)  # The names of the new heads' parameters.
    adapters: Adapters | None = field(init=False, default=None)
    trainable: set[Value] = field(init=False)
    groups: OptimizerGroups = field(init=False)
    int8_weights: dict[str, QuantizedWeight] = field(init=False)
    file: msfile.Graph = field(init=False)
    why_static: dict[str, str] = field(init=False)  # By dimension, why the file takes only its largest size.
    manifest: Manifest = field(init=False)
