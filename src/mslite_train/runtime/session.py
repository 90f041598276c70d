"""One native build of a training graph, with direct access to its memory. The caller holds the model's lock."""

from __future__ import annotations

from collections.abc import Iterable, KeysView, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mslite_train import capi
from mslite_train.capi.callbacks import Callback
from mslite_train.capi.handle import ModelLock
from mslite_train.capi.model import MemoryUse
from mslite_train.capi.runtime import runtime
from mslite_train.errors import ModelError, NativeError, OutOfMemoryError
from mslite_train.formats.msfile.composites import Composite
from mslite_train.formats.msfile.roles import Roles, changing_weights
from mslite_train.formats.msfile.sizes import DynamicSizes, SizeChoice
from mslite_train.runtime.accumulating_graph import VIRTUAL_BATCH_SCOPE
from mslite_train.runtime.arrays import Array
from mslite_train.runtime.composites import list_composites
from mslite_train.runtime.frozen_base import FrozenBase
from mslite_train.runtime.memory_budget import MemoryBudget
from mslite_train.system import mapped, memory
from mslite_train.system.cores import default_threads

_MAX_BACKUP_BYTES = 2**24
# A session keeps the tensors for `resize_training` of this many recent choices of sizes, if they are small.
_MAX_CACHED_SIZES = 4
_MAX_CACHED_BYTES_PER_SIZE = 2**20


@dataclass(frozen=True)
class BuildOptions:
    """The arguments of `TrainModel` that every session of it is built with."""

    threads: int | None
    tune: bool
    loss_names: Sequence[str]
    optimization_level: capi.OptimizationLevel
    memory_bytes: int | None

    def thread_count(self) -> int:
        if self.threads is not None:
            return self.threads
        return default_threads(is_tuned=self.is_tuned)

    @property
    def is_tuned(self) -> bool:
        return self.tune and runtime().extensions.can_tune


class SharedConstants(NamedTuple):
    """The constants that a new session takes from the memory of `session`, and not from its file."""

    session: Session
    names: Sequence[str]


class Session:
    """A native training model, and NumPy views of its inputs and constants.

    `predictions` are the outputs of eval mode, and `train_outputs` those of train mode, by name.
    The inputs that `with_accumulation` adds are not in `inputs`, but in `virtual_batch_inputs`, by name.
    `sized` has the present sizes of the dynamic dimensions, or is None while they are the file's.
    `held` is what its runs have added to the process, and `copied_bytes` what it takes to be a model's second session.
    """

    def __init__(
        self,
        source: str | bytes,
        loss_name: str,
        options: BuildOptions,
        base: FrozenBase | None,
        lock: ModelLock,
        composites: Iterable[Composite],
        budget: MemoryBudget,
        shared: SharedConstants | None = None,
    ) -> None:
        config = capi.TrainConfig(loss_names=options.loss_names, optimization_level=options.optimization_level)
        context = capi.Context(threads=options.thread_count(), tune=options.tune)
        if base:
            for name, data in base.weights.items():
                context.lend(name, data)
        if shared:
            for name in shared.names:
                context.share(name, shared.session.native)
        list_composites(context, composites)
        self.native: capi.Model = capi.Model(source, context=context, train=config, lock=lock)
        self.sized: SizeChoice | None = None
        self.is_tuned = options.is_tuned
        self.takes_batches = True
        self.held = MemoryUse()
        self.copied_bytes = 0
        self._budget = budget
        # Whether the runs that the budget has last admitted have callbacks. It is None after a change of the plan.
        self._admitted_with_callbacks: bool | None = None
        budget.sessions.add(self)
        self.steps_taken = 0  # A step counts even if a callback or Ctrl-C raises, since it runs to its end.
        # The weights that a failed step may have left half updated, and that have not been set since.
        self.damaged_weights: set[str] = set()
        self._base = base
        self._mapped_base = base if base and base.path else None
        self._backup: list[tuple[Array, Array]] | None = None
        self.predictions = self.native.outputs
        inputs = self.native.inputs
        self.virtual_batch_inputs = {x.name: x.view() for x in inputs if x.name.startswith(VIRTUAL_BATCH_SCOPE)}
        self._batch_inputs = [tensor for tensor in inputs if tensor.name not in self.virtual_batch_inputs]
        self.inputs = [tensor.view() for tensor in self._batch_inputs]
        if not runtime().extensions.can_plan_memory:  # The bridge's inputs are zeros, and take no memory until used.
            for array in self.inputs:
                array[...] = 0
        self._constants = {tensor.name: tensor for tensor in self.native.get_weights()}
        self._fixed_size_views: dict[str, Array] = {}
        self._resize_arguments: dict[tuple[int, ...], list[capi.Tensor]] = {}  # The most recently used come last.
        self.is_in_train_mode = False
        self._keeps_predictions = False
        self.native.keep_predictions(False)
        self.set_mode(train=True)
        self.train_outputs = {tensor.name: tensor for tensor in self.native.outputs}
        if loss_name not in self.train_outputs:
            raise ModelError(f"The runtime does not list the loss {loss_name!r} among the model's outputs.")
        loss = self.train_outputs[loss_name]
        # A graph that leaves its loss unreduced gets the mean.
        self.read_loss = loss.scalar_reader() or (lambda: float(loss.read().mean()))

    @property
    def constant_names(self) -> KeysView[str]:
        return self._constants.keys()

    def constant(self, name: str) -> Array:
        """Return the memory of a float32 constant. After writing to it, call `notify_written`."""
        return self._constants[name].view()

    def fixed_size_constant(self, name: str) -> Array:
        """Return the same as `constant`, faster, for a constant whose shape `resize` leaves alone."""
        if name not in self._fixed_size_views or self.native.closed:
            self._fixed_size_views[name] = self.constant(name)
        return self._fixed_size_views[name]

    def notify_written(self, names: Iterable[str]) -> None:
        """Tell the kernels that those constants have changed, since some work from copies."""
        written = list(names)
        if self._base:
            self._base.note_writes(written)
        self.native.update_weights([self._constants[name] for name in written])
        self.damaged_weights.difference_update(written)

    def check_weights_are_intact(self) -> None:
        if self.damaged_weights:
            raise ModelError(
                "A step of this model failed after it had begun to update the weights. Load all that train with "
                "load_weights or set_weights, or open the model again."
            )

    def compute_predictions(self, before: Callback | None = None, after: Callback | None = None) -> None:
        """Run on `inputs` in eval mode, which the caller has set. The results are in `predictions`."""
        self.run(before, after)

    def run(self, before: Callback | None = None, after: Callback | None = None) -> None:
        """Run on `inputs` in the present mode, if that fits in the memory budget."""
        with_callbacks = before is not None or after is not None
        if self._admitted_with_callbacks is not with_callbacks:
            self._budget.admit(self, with_callbacks=with_callbacks)
            self._admitted_with_callbacks = with_callbacks
        if self.is_in_train_mode:
            self.steps_taken += 1
        try:
            if with_callbacks:
                self.native.run_step(before=before, after=after)
            else:
                self.native.run_step_unlocked()
        except OutOfMemoryError as error:
            self._admitted_with_callbacks = None
            self._budget.explain(self, error)
            raise

    def release_memory(self) -> None:
        """Free what the next run can allocate again."""
        self.native.release_memory()
        self.held = MemoryUse(lasting=self.held.lasting)
        self._admitted_with_callbacks = None

    def step(self, roles: Roles, before: Callback | None = None, after: Callback | None = None) -> None:
        """Train on `inputs`. After a NativeError, either nothing has changed or there are `damaged_weights`."""
        mapped.check()
        if self._mapped_base:
            self._back_up_weights(roles)
        steps_before = self.steps_taken
        try:
            self.run(before, after)
        except NativeError as error:
            was_admitted = self.steps_taken > steps_before
            self.steps_taken = steps_before
            if was_admitted and self.native.step_was_partial:
                self.damaged_weights.update(changing_weights(roles))
                error.args = (f"{error} The weights may be half updated: load them, or open the model, again.",)
            raise
        finally:
            if self._mapped_base:
                self._undo_step_if_overwritten(self._mapped_base, roles, steps_before)

    def _back_up_weights(self, roles: Roles) -> None:
        """The base's file may be overwritten during the step. Adapters are small enough to keep a copy for that."""
        if self._backup is None:
            arrays = [self.constant(name) for name in changing_weights(roles)]
            is_small = sum(array.nbytes for array in arrays) <= _MAX_BACKUP_BYTES
            self._backup = [(array, np.empty_like(array)) for array in arrays] if is_small else []
        for array, copy in self._backup:
            copy[...] = array

    def _undo_step_if_overwritten(self, base: FrozenBase, roles: Roles, steps_before: int) -> None:
        try:
            base.check()
        except ModelError:
            self.steps_taken = steps_before
            if not self._backup:
                self.damaged_weights.update(changing_weights(roles))
                raise ModelError(
                    f"{base.path} has been written over during a step, and this model reads its frozen weights from "
                    "there. Open the model again, and load its last saved weights."
                ) from None
            for array, copy in self._backup:
                array[...] = copy
            raise

    def set_mode(self, *, train: bool) -> None:
        if train != self.is_in_train_mode:
            self.native.train_mode = train
            self.is_in_train_mode = train
            self._admitted_with_callbacks = None

    def keep_predictions(self, keep: bool) -> None:
        """Say whether `predictions` will be read after training steps."""
        if keep != self._keeps_predictions:
            self.native.keep_predictions(keep)
            self._keeps_predictions = keep
            self._admitted_with_callbacks = None

    def resize(self, sizes: DynamicSizes, sized: SizeChoice | None) -> None:
        """Give the dynamic dimensions those sizes in place, which needs the bridge. None stands for the file's own."""
        choice = sized or sizes.full
        if (self.sized or sizes.full).key == choice.key:
            self.sized = sized
            return
        must_reclaim = self.held.arena and self._budget.must_reclaim(self.predictions)
        if must_reclaim:
            # An output's buffer never shrinks, and a plan for smaller sizes counts only the part that it uses.
            for tensor in self.predictions:
                memory.discard_pages(tensor.view())
        inputs = self._batch_inputs
        arguments = self._arguments_for(sizes, choice, inputs)
        # This equals no real sizes, so that after a failure the next call resizes again.
        self.sized = SizeChoice((), {})
        self._admitted_with_callbacks = None
        self.native.resize_training(arguments)
        self.inputs = [tensor.view() for tensor in inputs]
        self.sized = sized
        if must_reclaim:
            self.release_memory()  # This includes the plan for the former sizes.

    def _arguments_for(
        self, sizes: DynamicSizes, choice: SizeChoice, inputs: Iterable[capi.Tensor]
    ) -> list[capi.Tensor]:
        """Return each input and each size-dependent constant at those sizes."""
        cache = self._resize_arguments
        if choice.key in cache:
            cache[choice.key] = cache.pop(choice.key)
            return cache[choice.key]
        # A choice need not list sample weights whose shape is the same at all sizes.
        arrays = {x.name: np.zeros(choice.shapes.get(x.name, x.shape), x.dtype) for x in inputs}
        arrays |= sizes.constants(choice)
        tensors = [capi.Tensor(name, array) for name, array in arrays.items()]
        if sum(array.nbytes for array in arrays.values()) <= _MAX_CACHED_BYTES_PER_SIZE:
            if len(cache) == _MAX_CACHED_SIZES:
                del cache[next(iter(cache))]
            cache[choice.key] = tensors
        return tensors
