"""The context that a layer's *rule* gets: a rule is the function that builds one kind of Keras layer from operators.

A `Call` is one call of one layer. It gives the rule the layer's options and weights, and collects what matters for
training: regularizers, constraints, and reasons why the model cannot train.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from mslite_train.arguments import FLOAT32_MAX
from mslite_train.compiler import ops
from mslite_train.compiler.frontends.keras.archive import Archive
from mslite_train.compiler.frontends.keras.layer_tree import Layer, Weight, is_builtin, lora_factor_names
from mslite_train.compiler.ir import Array, Role, Shape, Value, constant, require
from mslite_train.compiler.ir.graph import ActivityPenalty
from mslite_train.formats.msfile.constraints import Constraint
from mslite_train.system import lazy

Rule: TypeAlias = Callable[..., Any]  # Takes the call and the layer's arguments, and returns MaskedValues.
# Returns a new weight, given its layer's config, its name, how its options begin, and its shape.
WeightMaker: TypeAlias = Callable[[Mapping[str, Any], str, str, Shape], Array]
# Any other weight is a parameter.
_ROLES = {
    "moving_mean": Role.STATISTIC,
    "moving_variance": Role.STATISTIC,
    "mean": Role.BUFFER,
    "variance": Role.BUFFER,
}


@dataclass(eq=False)
class MaskedValue:
    """A value with its Keras mask, which says which time steps count. The mask lacks the value's last axis."""

    value: Value
    mask: Value | None = None


@dataclass
class SourceState:
    """What all builds of one model file share. A build makes the graph for one set of input shapes.

    `constraints` and `refusals` become those of the `Source`, which describes them.
    """

    constants: dict[Weight, Value] = field(default_factory=dict)
    constraints: dict[str, Constraint] = field(default_factory=dict)
    refusals: dict[str, str] = field(default_factory=dict)
    make_weight: WeightMaker | None = None  # For a net of `mt.layers`, whose archive starts without weights.


@dataclass
class BuildState:
    """What all calls of one build share."""

    archive: Archive
    # Calls another layer, given its arguments, its keyword arguments and `training`.
    run: Callable[[Layer, Sequence[Any], Mapping[str, Any], bool | None], Any]
    source: SourceState
    augment: bool  # Whether the augmentation layers act in training.
    crops_in_prediction: bool  # Whether each RandomCrop gives the centre of its images in eval mode.
    activities: list[ActivityPenalty] = field(default_factory=list)


@dataclass
class Call:
    """One call of `layer`. It records in `read` which options the rule has read, so that none is silently ignored.

    `training` is Keras's argument of that name, and None where the layer follows the model's mode.
    """

    layer: Layer
    state: BuildState
    training: bool | None
    read: set[str] = field(default_factory=set)

    def get(self, name: str, default: Any = None) -> Any:
        self.read.add(name)
        value = self.layer.config.get(name)
        return default if value is None else value

    def ignore(self, *names: str) -> None:
        """Mark options as read that cannot change the result, or that the weights' shapes imply."""
        self.read.update(names)

    def sizes(self, name: str, rank: int, default: object = 1) -> Shape:
        """Return an option that is one number, or one for each of `rank` axes, as a tuple."""
        sizes = np.array(self.get(name, default), int)
        require(sizes.shape in ((), (1,), (rank,)), f"its {name} must be one number, or {rank} of them")
        return tuple(np.broadcast_to(sizes, rank).tolist())

    def refuse_training(self, reason: str, weight_name: str | None = None) -> None:
        """Record why the model cannot train. With `weight_name`, only training that changes that weight is refused."""
        name = self.layer.weights[weight_name].name if weight_name else ""
        self.state.source.refusals.setdefault(name, f"its {self.layer} {reason}")

    @property
    def is_inference(self) -> bool:
        """Whether the layer is called with training=False, and so acts as in prediction in every mode."""
        return self.training is False

    def check_training_is_not_forced(self, what: str) -> None:
        require(
            not self.training,
            f"training=True in its call means that it {what} also when the model predicts, which is not supported. "
            "Call it without that argument, and save the model again",
        )

    @property
    def is_keras_2(self) -> bool:
        return self.state.archive.is_keras_2

    def is_since(self, *version: int) -> bool:
        """Whether Keras had at least this version. It has changed several times how masks pass between layers."""
        return self.state.archive.is_since(*version)

    @property
    def channels_first(self) -> bool:
        return bool(self.get("data_format") == "channels_first")

    def penalty(self, option: str, weight_name: str | None = None) -> tuple[float, float]:
        """Return the L1 and L2 factors of the regularizer in `option`, which may be that of a weight."""
        regularizer = self.get(option)
        if not regularizer:
            return 0, 0
        if not (is_builtin(regularizer) and regularizer["class_name"] in ("L1", "L2", "L1L2")):
            self._refuse_option(option, "Keras's L1, L2 and L1L2", weight_name)
            return 0, 0
        config = regularizer["config"]
        return float(config.get("l1") or 0), float(config.get("l2") or 0)

    def penalize(self, y: Value, l1: float, l2: float) -> None:
        """Add an activity penalty on `y`. The loss divides it by the batch size, which Keras 3 did not before 3.14."""
        divisor = y.shape[0] if self.is_keras_2 or self.is_since(3, 14) else 1
        if l1 or l2:
            self.state.activities.append(ActivityPenalty(ops.as_float(y), l1, l2, divisor))

    def _refuse_option(self, option: str, supported: str, weight_name: str | None) -> None:
        entry = self.get(option)
        if isinstance(entry, str):
            name = entry
        else:
            name = entry["config"] if entry["class_name"] == "function" else entry["class_name"]
        way_round = "Take it off in Keras"
        if weight_name:
            way_round += ", or freeze the weight with trainable="
        self.refuse_training(f"has the {option} {name}, and only {supported} are supported. {way_round}", weight_name)

    def _record_constraint(self, option: str, weight_name: str, rank: int) -> None:
        entry = self.get(option)
        if not entry:
            return
        kind = entry["class_name"] if isinstance(entry, dict) and is_builtin(entry) else None
        if kind not in ("NonNeg", "MaxNorm", "UnitNorm", "MinMaxNorm"):
            self._refuse_option(option, "Keras's NonNeg, MaxNorm, UnitNorm and MinMaxNorm", weight_name)
            return
        constraint = Constraint() if kind == "NonNeg" else _norm_constraint(kind, entry["config"], rank)
        require(math.isfinite(constraint.low + constraint.high + constraint.rate), f"its {option} is damaged")
        self.state.source.constraints[self.layer.weights[weight_name].name] = constraint

    def weight(
        self, weight_name: str, shape: Sequence[int | None], stored_shape: Shape = (), order: Shape = (), **attrs: Any
    ) -> Value:
        """Return the layer's weight of that name, which must have `shape` in the file. None there matches any size.

        The constant gets its axes in `order`, and is then reshaped to `stored_shape`. Either may be left empty.
        """
        weight = self.layer.weights[weight_name]
        arrays = self.state.archive.arrays
        stem = self._option_stem(weight_name)
        if self.state.source.make_weight and weight.path not in arrays:
            sizes = tuple(size or 0 for size in shape)
            arrays[weight.path] = self.state.source.make_weight(self.layer.config, weight_name, stem, sizes)
        require(
            weight.path in arrays,
            f"the file lacks its {weight_name}, or has other weights for it than Keras's own layer",
        )
        array = arrays[weight.path]
        fits = array.ndim == len(shape) and all(n in (None, size) for n, size in zip(shape, array.shape, strict=False))
        require(
            fits and array.size, f"its {weight_name} has the shape {array.shape}, and its input needs {tuple(shape)}"
        )
        require(array.dtype.kind == "f", f"its {weight_name} is quantized. Save the model before it is quantized")
        self._record_constraint(f"{stem}_constraint", weight_name, array.ndim)
        penalty = self.penalty(f"{stem}_regularizer", weight_name)
        if any(penalty):
            attrs["penalty"] = penalty
        constants = self.state.source.constants
        if weight not in constants:
            ordered = array.transpose(order) if order else array
            if order:  # Record the way back to the array as Keras has it: a reshape, and then a transpose.
                attrs["layout"] = (-1, *ordered.shape[1:]), ops.inverse_permutation(order)
            with np.errstate(all="ignore"):
                # An export reads the model again, with its lazy weights.
                data = ordered if isinstance(ordered, lazy.LazyArray) else np.ascontiguousarray(ordered, np.float32)
            data = lazy.reshape(data, stored_shape or ordered.shape)
            constants[weight] = constant(weight.name, data, _ROLES.get(weight_name, Role.PARAMETER), **attrs)
        self.ignore("lora_rank", "lora_alpha")
        if lora_factor_names(weight_name)[0] not in self.layer.weights:
            return constants[weight]
        update = self._lora_update(weight_name, array.shape)
        if order:
            update = ops.permute(update, order)
        return constants[weight] + ops.view(update, *constants[weight].shape)

    def _option_stem(self, weight_name: str) -> str:
        """Return how the options for a weight begin, such as "recurrent" in recurrent_regularizer."""
        # The LoRA factors lora_kernel_a and lora_kernel_b take the options of the kernel.
        stem = weight_name.rpartition("/")[2].removeprefix("lora_").removesuffix("_a").removesuffix("_b")
        if self.layer.kind.startswith("Depthwise") and stem == "kernel":
            return "depthwise"
        return stem.removesuffix("_kernel")

    def _lora_update(self, weight_name: str, shape: Shape) -> Value:
        """Return what Keras's `enable_lora` adds to a weight of that shape."""
        rank = self.get("lora_rank")
        down, up = lora_factor_names(weight_name)
        change = ops.numpy_matmul(self.weight(down, (*shape[:-1], rank)), self.weight(up, (rank, shape[-1])))
        return change * float(self.get("lora_alpha", rank) / rank)

    def add_bias(self, x: Value, weight_name: str = "bias") -> Value:
        self.ignore("use_bias")
        return x + self.weight(weight_name, x.shape[-1:]) if weight_name in self.layer.weights else x

    def dropout(self, x: Value, rate: float, shape: Shape | None = None) -> Value:
        """Apply dropout, with one random draw for each entry of `shape`, which broadcasts to that of `x`."""
        if self.is_inference or not rate:
            return x
        self.check_training_is_not_forced("draws random numbers")
        if shape in (None, x.shape):
            return ops.dropout(x, keep=1 - rate)
        return x * ops.dropout(ops.full(shape or (), 1, x.dtype), keep=1 - rate)


def _norm_constraint(kind: str, config: Mapping[str, Any], rank: int) -> Constraint:
    listed = config["axis"]  # None for all axes, one axis, or several.
    if isinstance(listed, dict):  # Keras saves a tuple as a dict.
        listed = listed["config"]["value"]
    axes = (
        range(rank)
        if listed is None
        else sorted({ops.normalize_axis(axis, rank) for axis in np.ravel(listed).tolist()})
    )
    low, high = (1, 1) if kind == "UnitNorm" else (config.get("min_value", 0), config["max_value"])
    return Constraint(tuple(axes), float(low), min(float(high), FLOAT32_MAX), float(config.get("rate", 1)))


def require_axes(x: Value, *axes: str) -> None:
    """Refuse an input that has other axes than the batch and these."""
    require(x.rank == len(axes) + 1, f"its input must have {len(axes) + 1} axes: ({', '.join(['batch', *axes])})")


def float_rule(function: Callable[..., Value], *, keeps_mask: bool = False) -> Rule:
    """Return the rule for `function(call, x)`, which takes one value of floats and knows nothing of masks."""
    return lambda call, x: MaskedValue(function(call, ops.as_float(x.value)), x.mask if keeps_mask else None)
