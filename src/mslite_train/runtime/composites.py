"""Hands the entries of a file's table of composites to the bridge, as the records of `capi/decl/bridge.h`.

An entry for which the bridge has no kernel, or that is damaged, is left out. Its nodes then run as the file has them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from mslite_train import capi
from mslite_train.formats.msfile.composites import Composite

# The values of the header's enumerations.
_KINDS = {"recurrent": 0, "cross_entropy": 1, "tanh": 2, "max_pool": 3, "int8_weight": 4, "feature": 5}
_CELL_KINDS = {"rnn": 1, "gru": 3, "lstm": 4}
_SIGMOID, _TANH, _RAMP = range(3)
# How many names a record has on each side. A recurrent layer's peepholes come after those, and so are not covered.
_SIDE_LENGTHS = {"operands": 9, "results": 3, "result_gradients": 3, "operand_gradients": 9}
_ACTIVATION_COUNTS = {"rnn": 1, "gru": 2, "lstm": 3}


class _Activation(NamedTuple):
    kind: int
    slope: float = 1
    offset: float = 0
    low: float = -math.inf
    high: float = math.inf


_ACTIVATIONS: dict[str, Callable[..., _Activation]] = {
    "sigmoid": lambda: _Activation(_SIGMOID),
    "tanh": lambda: _Activation(_TANH),
    "relu": lambda: _Activation(_RAMP, low=0),
    "affine": lambda slope, offset: _Activation(_RAMP, float(slope), float(offset)),
    "hard_sigmoid": lambda slope, offset: _Activation(_RAMP, float(slope), float(offset), 0, 1),
}


def list_composites(context: capi.Context, entries: Iterable[Composite]) -> None:
    for entry in entries:
        tensors = {side: getattr(entry, side) for side in _SIDE_LENGTHS}
        if entry.kind not in _KINDS or any(any(tensors[side][length:]) for side, length in _SIDE_LENGTHS.items()):
            continue
        cell = _cell_record(entry.options) if entry.kind == "recurrent" else {}
        if cell is not None:
            tensors = {side: names[: _SIDE_LENGTHS[side]] for side, names in tensors.items()}
            is_dense = entry.options.get("is_dense") is True
            axis = entry.options["batch_axis"] if entry.kind == "feature" else 0
            context.list_composite(tensors, kind=_KINDS[entry.kind], is_dense=is_dense, cell=cell, batch_axis=axis)


def _cell_record(options: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return the fields of an `MSBridgeCell`, or None if it cannot describe that cell."""
    try:
        activations = [_ACTIVATIONS[name](*parameters) for name, *parameters in options["activations"]]
        limits_states = options["cell_clip"] or options.get("hidden_rounding")
        if limits_states or len(activations) != _ACTIVATION_COUNTS[options["kind"]]:
            return None
        return {
            "kind": _CELL_KINDS[options["kind"]],
            "reverse": bool(options["reverse"]),
            "reset_after": bool(options["reset_after"]),
            "gate_positions": [options["gate_order"].index(gate) for gate in "iofc"],
            "activations": activations,
        }
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError):
        return None
