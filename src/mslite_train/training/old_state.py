"""Reads the checkpoints and the client state of versions 1 and 2.

Those have each tensor under its name and in its layout in the .ms file that the run used, and say little of that file.
The caller holds the lock.
"""

from __future__ import annotations

import hashlib
import json
import math
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from mslite_train.frontends.ms.names import LITERAL, OWN_NAME
from mslite_train.frontends.source import RESTORED
from mslite_train.msfile.roles import CONVOLUTIONS, VIEWS
from mslite_train.msfile.structure import Shape
from mslite_train.runtime import weights
from mslite_train.runtime.arrays import Array
from mslite_train.runtime.trainer import Trainer
from mslite_train.training import identity, state
from mslite_train.training.fingerprint import Tally
from mslite_train.training.history import Figures
from mslite_train.training.record import Origin, Record

FINGERPRINT_BYTES = 256 << 20  # Of a larger array, they read only this much.
_STATE_OF_A_WEIGHT = re.compile(r"(moment[12]|accum|stat)\.(.*)", re.DOTALL)
_NO_CHANCE = 0.6  # A cosine that two unrelated filters do not reach.


class OldState:
    """The stored tensors as the model's own. Raises ValueError with a clause if they are another model's.

    `sources` has the stored name for each of the model's. Of `needed`, only what the old file could not have may lack.
    """

    def __init__(
        self,
        trainer: Trainer,
        version: int,
        shapes: Mapping[str, Shape],
        read: Callable[[str], Array],
        needed: Collection[str],
    ) -> None:
        self._trainer, self._layouts = trainer, state.Layouts(trainer)
        self.sources = _sources(trainer, shapes, needed)
        self._orders = _FilterOrders(trainer, version, {name: shapes[old] for name, old in self.sources.items()})
        self._orders.decide(lambda name: read(self.sources[name]))
        for name, old in self.sources.items():
            if not self._fits(name, shapes[old]):
                raise ValueError(f"it belongs to another model: its {old!r} has another shape")

    def _fits(self, name: str, shape: Shape) -> bool:
        owner = self._layouts.owner_of(name)
        if owner in self._orders.channels_last:
            return shape == _filter_shape(self._layouts.user_shape(name), last=self._orders.channels_last[owner])
        return shape == self._trainer.session.constant(name).shape

    def user_array(self, name: str, stored: Array) -> Array:
        """`stored` is the tensor of `sources[name]`, or another in its layout."""
        owner = self._layouts.owner_of(name)
        if owner not in self._orders.channels_last:
            return self._layouts.user_view(name, stored)
        return _as_filter(stored, self._layouts.user_shape(name), last=self._orders.channels_last[owner])


def _sources(trainer: Trainer, stored: Mapping[str, Shape], needed: Collection[str]) -> dict[str, str]:
    """Version 1 has every float32 constant. It took a parameter of one value for a literal, and restored no bias."""
    own, constants = trainer.session.constant_names, trainer.manifest.constants
    parts = {name: found.groups() if (found := _STATE_OF_A_WEIGHT.fullmatch(name)) else (None, name) for name in stored}
    now = weights.present_names({name for _, name in parts.values()}, constants)
    sources = {f"{kind}.{now[name]}" if kind else now[name]: old for old, (kind, name) in parts.items()}
    for name, old in sources.items():
        found = _STATE_OF_A_WEIGHT.fullmatch(name)
        # That version trained some constants that are buffers now, or frozen by default.
        is_idle = found and found[2] in constants and not weights.is_trainable(trainer, found[2])
        is_unimportant = math.prod(stored[old]) == 1 or LITERAL.search(name) or name.startswith("scratch.")
        if not (name in own or is_idle or is_unimportant):
            raise ValueError(f"it belongs to another model or another kind of optimizer, which has {old!r}")
    for name in needed:
        is_required = name in trainer.roles.weights or name in trainer.roles.optimizer_state
        is_new = trainer.session.constant(name).size == 1 or name.endswith(RESTORED)
        if is_required and not is_new and name not in sources:
            raise ValueError(f"it belongs to another model or another kind of optimizer, without {name!r}")
    present = set(state.state_names(trainer))
    return {name: old for name, old in sources.items() if name in present}


def _filter_shape(shape: Shape, *, last: bool) -> Shape:
    """How a filter that users see as OIHW or OIK is stored. With its channels `last`, it has at least four axes."""
    return (shape[0], *[1] * (4 - len(shape)), *shape[2:], shape[1]) if last else shape


def _as_filter(stored: Array, shape: Shape, *, last: bool) -> Array:
    return np.moveaxis(stored, -1, 1).reshape(shape) if last else stored


class _FilterOrders:
    """Whether each filter in doubt was stored with its channels last.

    The first release stored every filter so. The second kept OIHW where an ONNX node read the filter's shape before
    its convolution did, and so does this one. The second release also ran the files of the first, so a checkpoint of
    version 2 may have either order. Its shapes tell which, or else the order in which it resembles the model's filters.
    """

    def __init__(self, trainer: Trainer, version: int, shapes: Mapping[str, Shape]) -> None:
        self._trainer, self._version, self._shapes = trainer, version, shapes
        self._layouts = state.Layouts(trainer)
        self.channels_last: dict[str, bool] = {}

    def decide(self, read: Callable[[str], Array]) -> None:
        transposed = _filters_transposed_at_each_step(self._trainer)
        if transposed:
            is_last = self._version == 1 or self._evidence(transposed, read, usually_last=False)
            self.channels_last = dict.fromkeys(transposed, is_last)
        if self._version > 1 and self._trainer.graph.name == OWN_NAME:  # The model's file is of the first release.
            constants = self._trainer.manifest.constants
            for name in (name for name in constants if constants[name].filter_rank):
                self.channels_last[name] = self._evidence([name], read, usually_last=True)

    def _evidence(self, names: list[str], read: Callable[[str], Array], *, usually_last: bool) -> bool:
        for name in (name for name in self._shapes if self._layouts.owner_of(name) in names):
            shape = self._layouts.user_shape(name)
            if shape != _filter_shape(shape, last=True):
                return self._shapes[name] != shape
        own = {name: weights.view_of(self._trainer, name) for name in names}
        own = {name: array for name, array in own.items() if self._shapes.get(name) == array.shape}

        def resemblance(*, last: bool) -> float:
            cosines = [_cosine(array, _as_filter(read(name), array.shape, last=last)) for name, array in own.items()]
            return sum(cosines) / max(len(cosines), 1)

        unusual = resemblance(last=not usually_last)
        is_unusual = unusual > _NO_CHANCE and unusual > resemblance(last=usually_last)
        return usually_last != is_unusual


def _cosine(first: Array, second: Array) -> float:
    return float(np.vdot(first, second) / max(np.linalg.norm(first) * np.linalg.norm(second), 1e-30))


def _filters_transposed_at_each_step(trainer: Trainer) -> list[str]:
    """The weights that the file has as OIHW or OIK, and whose first reader is a convolution."""
    graph, constants = trainer.graph, trainer.manifest.constants
    views = {index: (name, _axes(graph.tensors[index].shape)) for name, index in trainer.roles.weights.items()}
    first_readers: dict[str, bool] = {}
    for node in trainer.roles.forward:
        for position, index in enumerate(node.inputs):
            if index not in views:
                continue
            name, axes = views[index]
            if node.op == "Transpose" and position == 0:
                order = graph.tensors[node.inputs[1]].array()
                views[node.outputs[0]] = name, _transposed(axes, graph.tensors[index].shape, order)
            elif node.op in (*VIEWS, "SliceFusion") and position == 0:
                views[node.outputs[0]] = name, axes
            else:
                shape = graph.tensors[trainer.roles.weights[name]].shape
                wanted = [axis for axis in (0, *range(2, len(shape)), 1) if axis in axes]
                first_readers.setdefault(name, node.op in CONVOLUTIONS and position == 1 and axes == wanted)
    plain = (name for name in first_readers if not (constants[name].filter_rank or constants[name].layout))
    return [name for name in plain if first_readers[name] and len(weights.shape_of(trainer, name)) in (3, 4)]


def _axes(shape: Shape) -> list[int]:
    """Those of more than one value, which are all that the order in memory depends on."""
    return [axis for axis, size in enumerate(shape) if size > 1]


def _transposed(axes: list[int], shape: Shape, order: Array) -> list[int]:
    """`axes` has the weight's axis for each of `_axes(shape)`."""
    if len(axes) != len(_axes(shape)):
        return []
    origins = dict(zip(_axes(shape), axes, strict=True))
    return [origins[axis] for axis in order.tolist() if axis in origins]


def model_id(trainer: Trainer) -> str:
    """What version 2 knew a model by. It is all that tells one frozen base from another there."""
    kinds, names = identity.optimizer_kinds(trainer), sorted(weights.names_of(trainer))
    entries = [
        [name, weights.shape_of(trainer, name), weights.is_trainable(trainer, name), sorted(kinds[name])]
        for name in names
    ]
    digest, kept = hashlib.sha256(json.dumps(entries).encode()), set(state.kept_names(trainer))
    for name in (name for name in names if name not in kept):
        for part in weights.stored_parts(trainer, name):
            digest.update(part.data)
    return digest.hexdigest()


def record_from(fields: dict[str, Any], history: Figures) -> Record:
    """The script's own learning rate was not recorded. That of the first epoch is the nearest to it."""
    fields = dict(fields)
    fields.pop("one_rate", None)
    sample_sum = fields.pop("sample_sum")
    tally = Tally() if sample_sum is None else Tally(0, sample_sum, None, complete=True)
    origin = Origin(fields.pop("data"), tally, holds_out_last_rows=True)
    given_rate = next(iter(history.columns.get("learning_rate", ())), fields["rate"])
    return Record(**fields | {"origin": origin, "given_rate": given_rate, "history": history})
