"""One call of a layer while it is imported."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from mslite_train import ops
from mslite_train.frontends.keras.archive import Archive
from mslite_train.frontends.keras.tree import Layer, Weight
from mslite_train.ir import Role, Shape, Value, constant, need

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
class State:
    """What all calls of one build share. `run` calls another layer."""

    archive: Archive
    run: Callable[[Layer, Sequence[Any], Mapping[str, Any], bool], Any]
    cautions: list[str]
    constants: dict[Weight, Value]
    activities: list[tuple[Value, float, float]] = field(default_factory=list)


@dataclass
class Call:
    """It notes which options a rule has read, so that none is ignored. `infers` stands for training=False."""

    layer: Layer
    state: State
    infers: bool
    read: set[str] = field(default_factory=set)

    def get(self, name: str, default: Any = None) -> Any:
        self.read.add(name)
        return default if (found := self.layer.config.get(name)) is None else found

    def ignore(self, *names: str) -> None:
        """For options that cannot change the result, or that the weights' shapes imply."""
        self.read.update(names)

    def sizes(self, name: str, rank: int, default: object = 1) -> Shape:
        return tuple(np.broadcast_to(np.array(self.get(name, default), int), rank).tolist())

    def caution(self, what: str) -> None:
        if (text := f"The {self.layer} {what}.") not in self.state.cautions:
            self.state.cautions.append(text)

    @property
    def is_keras_2(self) -> bool:
        return self.state.archive.is_keras_2

    def is_since(self, *version: int) -> bool:
        """Keras has changed several times how masks pass from layer to layer."""
        return self.state.archive.is_since(*version)

    @property
    def channels_first(self) -> bool:
        return bool(self.get("data_format") == "channels_first")

    def penalty(self, option: str) -> tuple[float, float]:
        """The factors of a regularizer's L1 and L2 terms."""
        found = self.get(option)
        if found and found["class_name"] not in ("L1", "L2", "L1L2"):
            self.caution(f"has the {option} {found['class_name']}, which is not applied")
            found = None
        return (float(found["config"].get("l1") or 0), float(found["config"].get("l2") or 0)) if found else (0, 0)

    def weight(
        self, own: str, shape: Sequence[int | None], stored: Shape = (), order: Shape = (), **attrs: Any
    ) -> Value:
        """With `order`, it is kept with its axes in that order, and then in the shape `stored`."""
        weight, arrays = self.layer.weights[own], self.state.archive.arrays
        need(weight.path in arrays, f"the file lacks its {own}, or has other weights for it than Keras's own layer")
        array = arrays[weight.path]
        fits = array.ndim == len(shape) and all(n in (None, size) for n, size in zip(shape, array.shape, strict=False))
        need(fits and array.size, f"its {own} has the shape {array.shape}, and its input needs {tuple(shape)}")
        need(array.dtype.kind == "f", f"its {own} is quantized. Save the model before it is quantized")
        stem = own.rpartition("/")[2]
        stem = "depthwise" if self.layer.kind.startswith("Depthwise") and stem == "kernel" else stem
        stem = stem.removesuffix("_kernel")
        if self.get(f"{stem}_constraint") and weight.trains:
            self.caution(f"has a {stem}_constraint, which is not applied")
        attrs |= {"penalty": penalty} if any(penalty := self.penalty(f"{stem}_regularizer")) else {}
        if weight not in self.state.constants:
            if order:
                array = array.transpose(order)
                attrs["layout"] = (-1, *array.shape[1:]), ops.inverse(order)
            with np.errstate(all="ignore"):
                data = np.ascontiguousarray(array, np.float32).reshape(stored or array.shape)
            self.state.constants[weight] = constant(weight.name, data, _ROLES.get(own, Role.PARAMETER), **attrs)
        return self.state.constants[weight]

    def biased(self, x: Value, own: str = "bias") -> Value:
        self.ignore("use_bias")
        return x + self.weight(own, x.shape[-1:]) if own in self.layer.weights else x

    def dropped(self, x: Value, rate: float, shape: Shape | None = None) -> Value:
        """With one draw for each entry of `shape`, which broadcasts."""
        if self.infers or not rate:
            return x
        if shape in (None, x.shape):
            return ops.dropout(x, keep=1 - rate)
        return x * ops.dropout(ops.full(shape or (), 1, x.dtype), keep=1 - rate)


def plain(function: Callable[..., Value], *, masks: bool = False) -> Rule:
    """A rule for a function of the call and real numbers. With `masks`, the result has the input's mask."""
    return lambda call, x: Tensor(function(call, ops.real(x.value)), x.mask if masks else None)
