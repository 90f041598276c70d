"""The part of TrainModel that needs no loop: steps, weights and exports."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from mslite_train import capi
from mslite_train.arguments import listing, names, non_negative, suggestion, whole_number
from mslite_train.capi.callbacks import Callback
from mslite_train.capi.handle import ModelLock
from mslite_train.errors import InputError, InputTypeError, ModelError, UnsupportedError
from mslite_train.files import Bytes, PathLike, path_of, write_atomically
from mslite_train.msfile import check, read, write
from mslite_train.msfile.roles import LOSS_NAMES, is_batch_counter
from mslite_train.runtime.arrays import (
    Array,
    Slot,
    as_array,
    cast,
    check_finite,
    check_range,
    converted,
    shaped,
    spread,
)
from mslite_train.runtime.base import OpenModel, describe
from mslite_train.runtime.batching import batch_size, predict_rows
from mslite_train.runtime.session import BuildOptions
from mslite_train.runtime.trainer import Trainer

_FLOAT32 = np.dtype(np.float32)


class Stepper(OpenModel):
    """Checks what users pass, and hands it to a Trainer."""

    def __init__(
        self,
        source: PathLike | Bytes,
        *,
        threads: int | None = None,
        tune: bool = True,
        loss_names: str | Iterable[str] = LOSS_NAMES,
        optimization_level: capi.OptimizationLevel = capi.OptimizationLevel.O0,
    ) -> None:
        self._lock = ModelLock()
        options = BuildOptions(threads, bool(tune), names("loss_names", loss_names), optimization_level)
        self._trainer = Trainer(source, options, self._lock)
        self._inputs, self._outputs = describe(self._native.inputs), describe(self._trainer.session.predictions)
        graph, limits = self._trainer.graph, self._trainer.index_limits
        self._slots = [Slot(info, limits.get(index)) for info, index in zip(self._inputs, graph.inputs, strict=True)]
        self._features = [graph.inputs.index(index) for index in self._trainer.roles.features]

    @property
    def _native(self) -> capi.Model:  # type: ignore[override]
        return self._trainer.session.native

    @property
    def batch_size(self) -> int:
        """The number of rows that `step` takes."""
        return batch_size(self._slots)

    def step(self, *inputs: object, before: Callback | None = None, after: Callback | None = None) -> float:
        """Train on one batch, with an array for each of `inputs`, and return the loss before the update.

        `before` and `after` are called with a NodeCall around each node. An exception in one is raised when the
        step has finished.
        """
        slots = self._slots
        if len(inputs) != len(slots) or isinstance(inputs[0], dict):
            inputs = tuple(spread(inputs, slots, "step"))
        batch = []
        for position, slot in enumerate(slots):  # Faster than a strict zip, here and in Trainer.step.
            value = inputs[position]
            if type(value) is np.ndarray and value.shape == slot.info.shape and value.dtype == slot.info.dtype:
                array = value
                check_range(array, slot)
            else:
                array = converted(shaped(as_array(value, slot), slot, any_rows=False), slot)
            check_finite(array, slot)
            batch.append(array)
        with self._lock:
            self._check_open()
            return self._trainer.step(batch, before, after)

    def predict(
        self, *inputs: object, before: Callback | None = None, after: Callback | None = None
    ) -> Array | tuple[Array, ...]:
        """The output in eval mode for any number of rows, or a tuple if there are several. It takes no labels."""
        slots = [self._slots[position] for position in self._features]
        given = spread(inputs, slots, "predict")

        def run(batch: list[Array]) -> list[Array]:
            for position, array in zip(self._features, batch, strict=True):
                session.inputs[position][...] = array
            session.native.run_step(before=before, after=after)
            return [tensor.read() for tensor in session.predictions]

        with self._lock:
            self._check_open()
            with self._trainer.bystander(exporting=False) as session:
                return predict_rows(given, slots, run)

    @property
    def learning_rate(self) -> float:
        """The nominal rate, with or without virtual batches. Setting it sets that of every parameter."""
        with self._lock:
            self._check_open()
            return self._trainer.rate

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        with self._lock:
            self._check_open()
            self._trainer.set_rate(non_negative("learning_rate", rate))

    def set_virtual_batch(self, steps: int) -> None:
        """Update once every `steps` steps, as one batch of all their rows would. 1, or 0, switches that off.

        The gradients of a virtual batch that is under way are applied first, with the weight of the steps taken.
        """
        with self._lock:
            self._check_open()
            self._trainer.set_virtual_batch(max(whole_number("steps", steps, 0), 1))

    def _in_user_layout(self, name: str) -> Array:
        """A view of a weight, OIHW or OIK if it is a convolution's."""
        roles, array = self._trainer.roles, self._trainer.session.constant(name)
        if roles.weights[name] not in roles.filters or array.ndim != 4:
            return array
        filters = array.transpose(0, 3, 1, 2)
        return filters[:, :, 0] if roles.weights[name] in roles.flat_filters and array.shape[1] == 1 else filters

    def _weight_names(self) -> list[str]:
        self._check_open()
        known = self._trainer.session.constant_names
        return [name for name in self._trainer.roles.weights if name in known]

    def get_weights(self, *, trainable: bool = False) -> dict[str, Array]:
        """Copies of the parameters and batch-norm statistics, or of the trainable parameters alone.

        Convolution weights are OIHW, or OIK in one dimension, as in PyTorch and MindSpore.
        """
        with self._lock:
            roles = self._trainer.roles
            chosen = (name for name in self._weight_names() if not trainable or roles.weights[name] in roles.trainable)
            return {name: self._in_user_layout(name).copy() for name in chosen}

    def set_weights(self, weights: Mapping[str, object], *, strict: bool = True) -> None:
        """Set any of the arrays that `get_weights` gives. If one does not fit, nothing changes.

        PyTorch's `num_batches_tracked` is passed over, and without `strict` so is every name that the model lacks.
        """
        if not isinstance(weights, Mapping):
            raise InputTypeError(f"set_weights takes a dict of arrays by name, got {type(weights).__name__}.")
        with self._lock:
            known, roles, values = self._weight_names(), self._trainer.roles, {}
            unknown = sorted((name for name in weights.keys() - set(known) if not is_batch_counter(name)), key=str)
            if unknown and (strict or weights.keys().isdisjoint(known)):
                raise InputError(f"The model has no weight {listing(unknown)}. {suggestion(unknown[0], known)}")
            for name in (name for name in known if name in weights):
                owner, shape = f"Weight {name!r}", self._in_user_layout(name).shape
                array = cast(as_array(weights[name], owner), _FLOAT32, owner)
                is_filter = roles.weights[name] in roles.filters and len(shape) in (3, 4)
                if array.shape != shape:
                    layout = " (OIHW)" if len(shape) == 4 else " (OIK)"
                    raise InputError(f"{owner} has the shape {shape}{layout * is_filter}, got {array.shape}.")
                # A frozen constant, such as a mask, may be infinite from the start.
                if np.isfinite(self._in_user_layout(name)).all() or roles.weights[name] in roles.trainable:
                    check_finite(array, owner)
                stored = self._trainer.session.constant(name).shape
                values[name] = np.moveaxis(array, 1, -1).reshape(stored) if is_filter else array
            self._trainer.update(values)

    def save(self, path: PathLike) -> None:
        """Write the training graph with its weights, optimizer state and learning rate.

        The virtual batch setting is not part of the file, nor are the gradients of an unfinished one.
        """
        path_of(path)
        with self._lock:
            self._check_open()
            data = write(self._trainer.snapshot())
        write_atomically(path, [data])

    def export_bytes(self, *, quantize: bool = False, outputs: str | Iterable[str] | None = None) -> bytes:
        """The inference model, with int8 weights if `quantize`. `outputs` names tensors of the forward pass."""
        chosen = [] if outputs is None else names("outputs", outputs)
        quantization = capi.QuantizationType.WEIGHT if quantize else capi.QuantizationType.NONE
        with self._lock:
            self._check_open()
            tensors = self._trainer.graph.tensors
            known = [tensors[index].name for node in self._trainer.roles.forward for index in node.outputs[:1]]
            known += [
                tensors[i].name for node in self._trainer.roles.forward if node.op == "Split" for i in node.outputs
            ]
            if outputs is not None and (not chosen or len(set(chosen)) < len(chosen)):
                raise InputError(f"outputs needs at least one name, and each once. Got {chosen}.")
            if unknown := [name for name in chosen if name not in known]:
                raise InputError(
                    f"The forward pass has no tensor {listing(unknown)}. {suggestion(unknown[0], known[::-1])}"
                )
            with self._trainer.bystander(exporting=True) as session:
                data = session.native.export_buffer(quantization=quantization, outputs=chosen)
        # The official exporter can fuse a chosen output away, or quantize a list of sizes, and report success.
        try:
            check(read(data))
        except ModelError as error:
            raise UnsupportedError(f"The runtime cannot make this export. In what it wrote, {error}.") from None
        return data

    def export(self, path: PathLike, *, quantize: bool = False, outputs: str | Iterable[str] | None = None) -> None:
        """Write what `export_bytes` returns."""
        write_atomically(path_of(path), [self.export_bytes(quantize=quantize, outputs=outputs)])

    def export_micro_weights(
        self, path: PathLike, *, float16: bool = False, changeable: str | Iterable[str] = ()
    ) -> None:
        """Write the constants of the inference model back to back, for code that upstream's Micro generated from it.

        Each weight in `changeable` is preceded by its shape, as int32.
        """
        chosen, target = names("changeable", changeable), path_of(path)
        with self._lock, tempfile.TemporaryDirectory() as folder:
            known = self._weight_names()
            if unknown := [name for name in chosen if name not in known]:
                raise InputError(f"The model has no weight {listing(unknown)}. {suggestion(unknown[0], known)}")
            scratch = os.path.join(folder, "weights")
            with self._trainer.bystander(exporting=True) as session:
                session.native.export_micro_weights(scratch, float16=float16, changeable=chosen)
            write_atomically(target, [Path(scratch).read_bytes()])
