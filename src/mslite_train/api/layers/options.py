"""Checks the arguments of a layer, and brings them into the form that a Keras config has.

An argument mostly means the same in all layers that have it, so the checks go by its name.
"""

from __future__ import annotations

import math
import numbers
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from mslite_train.api.layers.initializers import INITIALIZERS
from mslite_train.arguments import as_array, check_flag, check_integer, check_non_negative, suggest_names
from mslite_train.compiler.frontends.keras.activations import ACTIVATIONS
from mslite_train.errors import InputError, InputTypeError
from mslite_train.limits import MAX_RANK

_Check = Callable[[str, Any], Any]  # Takes an argument's name and value, and returns the value for the config.
_MAY_BE_NONE = ("merge_mode", "activation", "top_db", "window", "scaling")
_MAX_SEED = 2**63 - 1


@dataclass(frozen=True)
class L1L2:
    """A regularizer, which adds `l1` times the sum of magnitudes and `l2` times the sum of squares to the loss."""

    l1: float = 0.0
    l2: float = 0.0


def L1(l1: float = 0.01) -> L1L2:
    """Return the regularizer that adds `l1` times the sum of magnitudes to the loss."""
    return L1L2(l1=l1)


def L2(l2: float = 0.01) -> L1L2:
    """Return the regularizer that adds `l2` times the sum of squares to the loss."""
    return L1L2(l2=l2)


_REGULARIZERS = {"l1": L1(), "l2": L2()}
CONSTRAINTS: dict[str, tuple[str, dict[str, int]]] = {
    "non_neg": ("NonNeg", {}),
    "max_norm": ("MaxNorm", {"max_value": 2, "axis": 0}),
    "unit_norm": ("UnitNorm", {"axis": 0}),
}


def keras_object(module: str, kind: str, config: dict[str, Any]) -> dict[str, Any]:
    """Return an object of one of Keras's own classes, as a config has it."""
    return {"module": module, "class_name": kind, "config": config, "registered_name": None}


def _choice(choices: Collection[str]) -> _Check:
    def check(name: str, value: object) -> str:
        if not isinstance(value, str) or value not in choices:
            raise InputError(f"{name} cannot be {value!r}. {suggest_names(value, choices)}")
        return value

    return check


def _integers(low: int) -> _Check:
    """Return the check for an integer, or for tuples of them."""

    def check(name: str, value: object) -> Any:
        if isinstance(value, list | tuple):
            return [check(name, item) for item in value]
        return check_integer(name, value, low)

    return check


def _integer_list(low: int) -> _Check:
    def check(name: str, value: object) -> list[int | None]:
        if not isinstance(value, list | tuple):
            raise InputTypeError(f"{name} must be a tuple of integers, got {value!r}.")
        return [None if item is None and name.endswith("shape") else check_integer(name, item, low) for item in value]

    return check


def _axes(name: str, value: object) -> Any:
    axes = _integers(-MAX_RANK)(name, value)
    if 0 in np.ravel(axes):
        raise InputError(f"{name} cannot be 0, which is the batch.")
    return axes


def _target_shape(name: str, value: object) -> list[int | None]:
    sizes: list[int | None] = _integer_list(-1)(name, value)
    if None in sizes or 0 in sizes or sizes.count(-1) > 1:
        raise InputError(f"{name} must have positive sizes, of which one may be -1. Got {value!r}.")
    return sizes


def _number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise InputTypeError(f"{name} must be a number, got {value!r}.")
    if not math.isfinite(value):
        raise InputError(f"{name} must be finite, got {value}.")
    return float(value)


def _numbers(name: str, value: object) -> Any:
    array = as_array(value, name).astype(float)
    if not array.size or not np.isfinite(array).all():
        raise InputError(f"{name} must be finite, got {value!r}.")
    return array.tolist()


def _pair(name: str, value: object) -> list[float]:
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise InputError(f"{name} must be a pair of numbers, got {value!r}.")
    return [_number(name, item) for item in value]


def _share(name: str, value: object) -> float:
    share = check_non_negative(name, value)
    if share >= 1:
        raise InputError(f"{name} must be at least 0 and below 1, got {value}.")
    return share


def _flag(name: str, value: object) -> object:
    check_flag(name, value)
    return value


def _name(name: str, value: object) -> str:
    if not isinstance(value, str) or not value or "/" in value or not value.isprintable():
        raise InputError(f"{name} must be text without a slash, got {value!r}.")
    return value


def _initializer(name: str, value: object) -> Any:
    if isinstance(value, numbers.Real):
        return keras_object("keras.initializers", "Constant", {"value": _number(name, value)})
    if isinstance(value, str):  # Keras also takes the name of the class, such as "HeNormal".
        value = re.sub("(?<=[a-z])(?=[A-Z])", "_", value).lower()
    return _choice(INITIALIZERS)(name, value)


def _regularizer(name: str, value: object) -> dict[str, Any]:
    regularizer = _REGULARIZERS.get(value.lower()) if isinstance(value, str) else value
    if not isinstance(regularizer, L1L2):
        raise InputError(f"{name} must be 'l1', 'l2', or one of mt.layers.L1, L2 and L1L2. Got {value!r}.")
    factors = {key: check_non_negative(f"{name}'s {key}", factor) for key, factor in vars(regularizer).items()}
    return keras_object("keras.regularizers", "L1L2", factors)


def _constraint(name: str, value: object) -> dict[str, Any]:
    return keras_object("keras.constraints", *CONSTRAINTS[_choice(CONSTRAINTS)(name, value)])


def _padding(name: str, value: object) -> Any:
    """A convolution or a pool names its padding, and a ZeroPadding layer has widths."""
    return (_choice(("valid", "same", "causal")) if isinstance(value, str) else _integers(0))(name, value)


# By a pattern of the argument's name, which may have the layer's class before it. The first that matches applies.
_CHECKS: dict[str, _Check] = {
    "name": _name,
    "seed": lambda name, value: check_integer(name, value, 0, _MAX_SEED),
    "(recurrent_)?activation": _choice(ACTIVATIONS),
    ".*_initializer": _initializer,
    ".*_regularizer": _regularizer,
    ".*_constraint": _constraint,
    "units|filters|depth_multiplier|n|height|width|num_.*|.*_dim|.*_length|sequence_stride|frame_step|sampling_rate": (
        lambda name, value: check_integer(name, value, 1)
    ),
    "groups": lambda name, value: -1 if value == -1 else check_integer(name, value, 1),
    "kernel_size|pool_size|size|strides|dilation_rate|output_shape|shared_axes": _integers(1),
    "cropping|output_padding": _integers(0),
    "axis|axes": _axes,
    "dims|noise_shape|input_shape|shape": _integer_list(1),
    "target_shape": _target_shape,
    "padding": _padding,
    "data_format": _choice(("channels_last", "channels_first")),
    "merge_mode": _choice(("concat", "sum", "ave", "mul")),
    "interpolation": _choice(("nearest", "bilinear")),
    "fill_mode": _choice(("reflect", "constant", "nearest", "wrap")),
    "RandomFlip mode": _choice(("horizontal", "vertical", "horizontal_and_vertical")),
    "STFTSpectrogram mode": _choice(("log", "magnitude", "psd", "real", "imag", "angle", "stft")),
    "Rescaling scale|offset|mean|variance": _numbers,
    "scaling": _choice(("density", "spectrum")),
    "dtype": _choice(("float32", "int32", "uint8", "bool")),
    "window": _choice(("hann", "hamming")),
    "rate|momentum|(recurrent_)?dropout": _share,
    "epsilon|stddev|l1|l2|max_value|negative_slope|threshold|.*_freq|top_db|mag_exp|.*_power": check_non_negative,
    "alpha|mask_value|fill_value": _number,
    "value_range": _pair,
    "RandomGrayscale factor": _number,
    ".*factor": lambda name, value: _pair(name, value) if isinstance(value, list | tuple) else _number(name, value),
}


def check_option(name: str, value: object, default: object = None, kind: str = "") -> Any:
    """Return an argument as a config has it. None is allowed where it is the `default`, and where Keras allows it."""
    if value is None and (default is None or name in _MAY_BE_NONE or (kind, name) == ("Normalization", "axis")):
        return None
    if isinstance(default, bool):
        return _flag(name, value)
    names = name, f"{kind} {name}"
    matching = (check for pattern, check in _CHECKS.items() if any(re.fullmatch(pattern, text) for text in names))
    return next(matching)(name, value)
