"""One call of a layer while it is imported."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from mslite_train.arguments import FLOAT32_MAX
from mslite_train.compiler import ops
from mslite_train.compiler.frontends.keras.archive import Archive
from mslite_train.compiler.frontends.keras.tree import Layer, Weight, adapter_of, is_from_keras
from mslite_train.compiler.ir import Role, Shape, Value, constant, require
from mslite_train.formats.msfile.constraints import Constraint

Rule: TypeAlias = Callable[..., Any]  # Takes the call and the layer's arguments, and gives tensors.
_ROLES = {
    "moving_mean": Role.STATISTIC,
    "moving_variance": Role.STATISTIC,
    "mean": Role.BUFFER,
    "variance": Role.BUFFER,
}


@dataclass(eq=False)
class Tensor:
    """`mask` says which of its steps count, and lacks its last axis."""

    value: Value
    mask: Value | None = None


@dataclass
class Findings:
    """What all builds of one source share. `constraints` and `obstacles` are those of `Source`."""

    constants: dict[Weight, Value] = field(default_factory=dict)
    constraints: dict[str, Constraint] = field(default_factory=dict)
    obstacles: dict[str, str] = field(default_factory=dict)


@dataclass
class State:
    """What all calls of one build share. `run` calls another layer."""

    archive: Archive
    run: Callable[[Layer, Sequence[Any], Mapping[str, Any], bool | None], Any]
    found: Findings
    augments: bool
    activities: list[tuple[Value, float, float]] = field(default_factory=list)


@dataclass
class Call:
    """It notes which options a rule has read, so that none is ignored.

    `training` is the argument of that name, and None where the layer follows the model's mode.
    """

    layer: Layer
    state: State
    training: bool | None
    read: set[str] = field(default_factory=set)

    def get(self, name: str, default: Any = None) -> Any:
        self.read.add(name)
        return default if (found := self.layer.config.get(name)) is None else found

    def ignore(self, *names: str) -> None:
        """For options that cannot change the result, or that the weights' shapes imply."""
        self.read.update(names)

    def sizes(self, name: str, rank: int, default: object = 1) -> Shape:
        return tuple(np.broadcast_to(np.array(self.get(name, default), int), rank).tolist())

    def obstruct(self, why: str, own: str | None = None) -> None:
        """Has training refused, or only one that would change the layer's weight of that name."""
        name = self.layer.weights[own].name if own else ""
        self.state.found.obstacles.setdefault(name, f"its {self.layer} {why}")

    @property
    def infers(self) -> bool:
        return self.training is False

    def check_is_not_forced(self, what: str) -> None:
        require(
            not self.training,
            f"training=True in its call means that it {what} also when the model predicts, which is not supported. "
            "Call it without that argument, and save the model again",
        )

    @property
    def is_keras_2(self) -> bool:
        return self.state.archive.is_keras_2

    def is_since(self, *version: int) -> bool:
        """Keras has changed several times how masks pass from layer to layer."""
        return self.state.archive.is_since(*version)

    @property
    def channels_first(self) -> bool:
        return bool(self.get("data_format") == "channels_first")

    def penalty(self, option: str, own: str | None = None) -> tuple[float, float]:
        """The factors of a regularizer's L1 and L2 terms. `own` is the weight that it is for."""
        found = self.get(option)
        if found and not (is_from_keras(found) and found["class_name"] in ("L1", "L2", "L1L2")):
            self._obstruct_option(option, "Keras's L1, L2 and L1L2", own)
            found = None
        return (float(found["config"].get("l1") or 0), float(found["config"].get("l2") or 0)) if found else (0, 0)

    def penalize(self, y: Value, l1: float, l2: float) -> None:
        """The loss divides an activity's penalty by its rows. Keras 3 did not before 3.14."""
        factor = 1 if self.is_keras_2 or self.is_since(3, 14) else y.shape[0]
        if l1 or l2:
            self.state.activities.append((ops.as_float(y), l1 * factor, l2 * factor))

    def _obstruct_option(self, option: str, supported: str, own: str | None) -> None:
        found = self.get(option)
        name = (
            found if isinstance(found, str) else found["config" if found["class_name"] == "function" else "class_name"]
        )
        way_round = "Take it off in Keras" + (", or freeze the weight with trainable=" if own else "")
        self.obstruct(f"has the {option} {name}, and only {supported} are supported. {way_round}", own)

    def _constrain(self, option: str, own: str, rank: int) -> None:
        if not (found := self.get(option)):
            return
        kind = found["class_name"] if isinstance(found, dict) and is_from_keras(found) else None
        if kind not in ("NonNeg", "MaxNorm", "UnitNorm", "MinMaxNorm"):
            self._obstruct_option(option, "Keras's NonNeg, MaxNorm, UnitNorm and MinMaxNorm", own)
            return
        config, constraint = found["config"], Constraint()
        if kind != "NonNeg":
            given = config["axis"]["config"]["value"] if isinstance(config["axis"], dict) else config["axis"]
            axes = range(rank) if given is None else sorted({ops.axis_of(at, rank) for at in np.ravel(given).tolist()})
            low, high = (1, 1) if kind == "UnitNorm" else (config.get("min_value", 0), config["max_value"])
            constraint = Constraint(
                tuple(axes), float(low), min(float(high), FLOAT32_MAX), float(config.get("rate", 1))
            )
        require(math.isfinite(constraint.low + constraint.high + constraint.rate), f"its {option} is damaged")
        self.state.found.constraints[self.layer.weights[own].name] = constraint

    def weight(
        self, own: str, shape: Sequence[int | None], stored: Shape = (), order: Shape = (), **attrs: Any
    ) -> Value:
        """With `order`, it is kept with its axes in that order, and then in the shape `stored`."""
        weight, arrays = self.layer.weights[own], self.state.archive.arrays
        require(weight.path in arrays, f"the file lacks its {own}, or has other weights for it than Keras's own layer")
        array = arrays[weight.path]
        fits = array.ndim == len(shape) and all(n in (None, size) for n, size in zip(shape, array.shape, strict=False))
        require(fits and array.size, f"its {own} has the shape {array.shape}, and its input needs {tuple(shape)}")
        require(array.dtype.kind == "f", f"its {own} is quantized. Save the model before it is quantized")
        stem = own.rpartition("/")[2].removeprefix("lora_").removesuffix("_a").removesuffix("_b")
        stem = "depthwise" if self.layer.kind.startswith("Depthwise") and stem == "kernel" else stem
        stem = stem.removesuffix("_kernel")
        self._constrain(f"{stem}_constraint", own, array.ndim)
        attrs |= {"penalty": penalty} if any(penalty := self.penalty(f"{stem}_regularizer", own)) else {}
        constants = self.state.found.constants
        if weight not in constants:
            ordered = array.transpose(order) if order else array
            if order:
                attrs["layout"] = (-1, *ordered.shape[1:]), ops.inverse(order)
            with np.errstate(all="ignore"):
                data = np.ascontiguousarray(ordered, np.float32).reshape(stored or ordered.shape)
            constants[weight] = constant(weight.name, data, _ROLES.get(own, Role.PARAMETER), **attrs)
        self.ignore("lora_rank", "lora_alpha")
        if adapter_of(own)[0] not in self.layer.weights:
            return constants[weight]
        change = self._adapter(own, array.shape)
        return constants[weight] + ops.view(ops.permute(change, order) if order else change, *constants[weight].shape)

    def _adapter(self, own: str, shape: Shape) -> Value:
        """What `enable_lora` adds to a weight of that shape."""
        rank, (down, up) = self.get("lora_rank"), adapter_of(own)
        change = ops.numpy_matmul(self.weight(down, (*shape[:-1], rank)), self.weight(up, (rank, shape[-1])))
        return change * float(self.get("lora_alpha", rank) / rank)

    def biased(self, x: Value, own: str = "bias") -> Value:
        self.ignore("use_bias")
        return x + self.weight(own, x.shape[-1:]) if own in self.layer.weights else x

    def dropped(self, x: Value, rate: float, shape: Shape | None = None) -> Value:
        """With one draw for each entry of `shape`, which broadcasts."""
        if self.infers or not rate:
            return x
        self.check_is_not_forced("draws random numbers")
        if shape in (None, x.shape):
            return ops.dropout(x, keep=1 - rate)
        return x * ops.dropout(ops.full(shape or (), 1, x.dtype), keep=1 - rate)


def plain(function: Callable[..., Value], *, masks: bool = False) -> Rule:
    """A rule for a function of the call and real numbers. With `masks`, the result has the input's mask."""
    return lambda call, x: Tensor(function(call, ops.as_float(x.value)), x.mask if masks else None)
