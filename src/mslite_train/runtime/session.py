"""One native build of a training graph, with direct access to its memory. The caller holds the lock."""

from __future__ import annotations

import os
from collections.abc import Iterable, KeysView, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from mslite_train import capi
from mslite_train.capi.callbacks import Callback
from mslite_train.capi.handle import ModelLock
from mslite_train.capi.settings import can_tune
from mslite_train.errors import ModelError, NativeError
from mslite_train.formats.msfile.roles import Roles, changing_weights
from mslite_train.formats.msfile.sizes import Sized, Sizes
from mslite_train.runtime.arrays import Array
from mslite_train.runtime.frozen_base import Base
from mslite_train.system import mapped

_MOST_BYTES_TO_COPY = 2**24


@dataclass(frozen=True)
class BuildOptions:
    threads: int | None
    tune: bool
    loss_names: Sequence[str]
    optimization_level: capi.OptimizationLevel
    lent: Mapping[str, memoryview] = field(default_factory=dict)
    base: Base | None = None


class Session:
    """`results` has the outputs of train mode, by name. `version` rises whenever a constant may change.

    `sized` has the present sizes, once they were others than the file's.
    """

    sized: Sized | None

    def __init__(self, source: str | bytes, loss_name: str, options: BuildOptions, lock: ModelLock) -> None:
        config = capi.TrainConfig(loss_names=options.loss_names, optimization_level=options.optimization_level)
        self.tuned, self.version = options.tune and can_tune(), 0
        # A tuned plan gains from a second thread and does not suffer from it. The library's own threads do suffer.
        usual = min(len(os.sched_getaffinity(0)), 2) if self.tuned else 1
        self.threads = usual if options.threads is None else options.threads
        context = capi.Context(threads=self.threads, tune=options.tune)
        self._base, self.sized = options.base, None
        self.steps_taken = 0  # A step counts even if a callback or Ctrl-C raises, since it runs to its end.
        self._unsound: set[str] = set()
        self._backup: list[tuple[Array, Array]] | None = None
        for name, data in options.lent.items():
            context.lend(name, data)
        self.native = capi.Model(source, context=context, train=config, lock=lock)
        self.predictions = self.native.outputs
        self.inputs = [tensor.view() for tensor in self.native.inputs]
        for array in self.inputs:
            array[...] = 0
        self._constants = {tensor.name: tensor for tensor in self.native.get_weights()}
        self._training = self._keeps_predictions = False
        self.native.keep_predictions(False)
        self.set_mode(train=True)
        self.results = {tensor.name: tensor for tensor in self.native.outputs}
        if loss_name not in self.results:
            raise ModelError(f"The runtime does not list the loss {loss_name!r} among the model's outputs.")
        self._loss = self.results[loss_name]
        self._read_loss = self._loss.scalar_reader()

    @property
    def constant_names(self) -> KeysView[str]:
        return self._constants.keys()

    def constant(self, name: str) -> Array:
        """The memory of a float32 constant. Kernels that keep copies do not notice a write to it."""
        return self._constants[name].view()

    def refresh(self, names: Iterable[str]) -> None:
        """Tells the kernels that those constants have been written to."""
        self.version += 1
        written = [*names]
        if self._base:
            self._base.note_writes(written)
        self.native.update_weights([self._constants[name] for name in written])
        self._unsound.difference_update(written)

    @property
    def is_sound(self) -> bool:
        """False from a step that failed half-way until each weight that changes has been refreshed."""
        return not self._unsound

    def check_is_sound(self) -> None:
        if self._unsound:
            raise ModelError(
                "A step of this model failed after it had begun to update the weights. Load all that train with "
                "load_weights or set_weights, or open the model again."
            )

    def step(self, roles: Roles, before: Callback | None = None, after: Callback | None = None) -> None:
        """Trains on `inputs`. After a NativeError, either nothing has changed or the session is not sound."""
        mapped.check()
        base = self._base if self._base and self._base.path else None
        if base:
            self._back_up(roles)
        taken = self.steps_taken
        self.steps_taken += 1
        try:
            if before is None and after is None:
                self.native.run_step_unlocked()
            else:
                self.native.run_step(before=before, after=after)
        except NativeError as error:
            self.steps_taken = taken
            if self.native.step_was_partial:
                self._unsound.update(changing_weights(roles))
                error.args = (f"{error} The weights may be half updated: load them, or open the model, again.",)
            raise
        finally:
            if base:
                self._undo_if_overwritten(base, roles, taken)

    def _back_up(self, roles: Roles) -> None:
        """The base's file may be overwritten during the step. Adapters are small enough to keep a copy for that."""
        if self._backup is None:
            arrays = [self.constant(name) for name in changing_weights(roles)]
            is_small = sum(array.nbytes for array in arrays) <= _MOST_BYTES_TO_COPY
            self._backup = [(array, np.empty_like(array)) for array in arrays] if is_small else []
        for array, copy in self._backup:
            copy[...] = array

    def _undo_if_overwritten(self, base: Base, roles: Roles, taken: int) -> None:
        try:
            base.check()
        except ModelError:
            self.steps_taken = taken
            if not self._backup:
                self._unsound.update(changing_weights(roles))
                raise ModelError(
                    f"{base.path} has been written over during a step, and this model reads its frozen weights from "
                    "there. Open the model again, and load its last saved weights."
                ) from None
            for array, copy in self._backup:
                array[...] = copy
            raise

    def set_mode(self, *, train: bool) -> None:
        self.version += train
        if train != self._training:
            self.native.train_mode = self._training = train

    def keep_predictions(self, keep: bool) -> None:
        """Whether they are read after a training step."""
        if keep != self._keeps_predictions:
            self.native.keep_predictions(keep)
            self._keeps_predictions = keep

    def resize(self, sizes: Sizes, sized: Sized) -> None:
        if (self.sized or sizes.full).key == sized.key:
            return
        self.sized, inputs = Sized((), {}), self.native.inputs  # No sizes, if this should fail.
        arrays = {x.name: np.zeros(sized.shapes[x.name], x.dtype) for x in inputs} | sizes.constants(sized)
        self.native.resize_training([capi.Tensor(name, array) for name, array in arrays.items()])
        self.sized, self.inputs = sized, [tensor.view() for tensor in inputs]

    def loss(self) -> float:
        """A graph that leaves its loss unreduced gets the mean."""
        return self._read_loss() if self._read_loss else float(self._loss.read().mean())
