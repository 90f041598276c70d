"""`Trainer`, which joins a model's file, the state of a run and a native session, and takes training steps.

`TrainModel`, `fit` and the exports are built on it. They hold its lock, and have checked the arrays that they pass.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from mslite_train import capi
from mslite_train.arguments import format_items
from mslite_train.capi.callbacks import Callback, check_callback
from mslite_train.capi.handle import ModelLock
from mslite_train.capi.runtime import runtime
from mslite_train.errors import ClosedError, ModelError, Option
from mslite_train.formats.msfile import Graph, edits, write
from mslite_train.formats.msfile.composites import Composite
from mslite_train.formats.msfile.enums import FLOAT32
from mslite_train.formats.msfile.manifest import MANIFEST_PREFIX
from mslite_train.formats.msfile.old_composites import composites_of
from mslite_train.formats.msfile.repairs import REPAIR_SCOPES
from mslite_train.formats.msfile.roles import LOSS_NAMES
from mslite_train.formats.msfile.sizes import SizeChoice
from mslite_train.runtime import batch_norms, masks
from mslite_train.runtime.accumulating_graph import ENDS_INPUT, SHARE_INPUT, VIRTUAL_BATCH_SCOPE, with_accumulation
from mslite_train.runtime.arrays import Array
from mslite_train.runtime.direct import DirectInputs
from mslite_train.runtime.divergence import check_has_not_diverged, handle_non_finite_loss
from mslite_train.runtime.feeding import feed, with_extra_inputs
from mslite_train.runtime.frozen_base import without_borrowed_data
from mslite_train.runtime.frozen_prefix import with_features
from mslite_train.runtime.loss_counts import LossCounts
from mslite_train.runtime.memory_budget import MemoryBudget
from mslite_train.runtime.model_file import large_file_version, read_model_file
from mslite_train.runtime.normalizations import check_unadapted_layers
from mslite_train.runtime.output_ranges import OutputRanges
from mslite_train.runtime.run_state import RunState
from mslite_train.runtime.session import BuildOptions, Session, SharedConstants
from mslite_train.runtime.shifted_labels import check_labels_are_shifted
from mslite_train.runtime.virtual_batch import KeptStep, VirtualBatch, share_of, term_factors
from mslite_train.system import mapped
from mslite_train.system.calls import PublicCall
from mslite_train.system.files import Bytes, PathLike, path_of

_logger = logging.getLogger("mslite_train.runtime")
_MIN_SHARED_BYTES = 2**14
_BYTES_PER_NODE = 2**12  # About what a native model takes for a node, with its tensors and its part of the file.


class Trainer:
    """An open training model. `file` has its structure, `session` its values, and `state` the rest of the run.

    Where the C API cannot change something in place, `rebuild` replaces the session with a new one from a snapshot.
    `gradient_sessions` are those of `gradients.py`. They last while the session and the frozen weights stay the same.
    """

    def __init__(self, source: PathLike | Bytes, options: BuildOptions, seed: int | None) -> None:
        self.lock = ModelLock()
        self.extensions = runtime().extensions
        self.state = RunState(seed, masks.MaskKey(seed or 0, 0))
        self.gradient_sessions: dict[str, Session] = {}
        self._direct_inputs = DirectInputs((), ())
        self._open(source, options)
        file = self.file
        self.output_ranges = OutputRanges(file)
        self._has_single_value_norms = file.has_single_value_norms(None)
        self._biased_variances = batch_norms.biased_variances(file.manifest)
        # With one layer and no seed, the library's own sequence will do, and gives the library's own results. But each
        # change of size starts it again. Masks from NumPy are slower, so they wait for a short batch to need them.
        may_resize = file.interface.has_lengths or (
            file.interface.has_dynamic_batch and self.extensions.can_seed_dropout
        )
        if seed is not None or len(file.dropout_layers) > 1 or may_resize:
            self.seed_dropout(self.state.mask_key)
        if self._has_single_value_norms:
            self.rebuild(self.snapshot())
        is_watched = self.output_ranges.watched or file.manifest.trains_anomaly_score
        # Whether a step is no more than a run of the graph, with nothing to watch or to correct.
        self._has_bare_steps = not (
            file.frozen_base or file.manifest.constraints or self._biased_variances or is_watched
        )

    def _open(self, source: PathLike | Bytes, options: BuildOptions) -> None:
        # The library reads a large file a second time, and has to find the same one.
        version = large_file_version(source)
        self.file, native_source = read_model_file(source, options.loss_names, is_large=version is not None)
        self._options = replace(options, loss_names=LOSS_NAMES) if self.file.manifest.terms else options
        self._budget = MemoryBudget(self.file, options.memory_bytes, options.thread_count())
        try:
            self.session = self._open_session(native_source)
        except (ModelError, MemoryError):
            self._budget.explain_failed_build()
            raise
        if version and large_file_version(source) != version:
            raise ModelError(f"{path_of(source)} changed while it was being opened. Open it again.")
        self.file.set_interface(self.session.native.inputs, self.session.predictions)

    # Access

    @contextlib.contextmanager
    def locked(self, *, reads_base: bool = True, reads_weights: bool = True) -> Iterator[None]:
        """Hold the model's lock as part of a public call, after `check_open`."""
        with self.lock, PublicCall():
            self.check_open(reads_base=reads_base, reads_weights=reads_weights)
            yield

    @property
    def closed(self) -> bool:
        return self.session.native.closed

    @property
    def native_model(self) -> capi.Model:
        """The present session's native model, for the methods that `TrainModel` shares with `Model`."""
        return self.session.native

    def check_open(self, *, reads_base: bool = True, reads_weights: bool = True) -> None:
        """Raise if the model is closed, or if the frozen base or the weights that the caller reads are damaged."""
        session = self.session
        if session.native.closed:
            raise ClosedError("This TrainModel is closed.")
        if reads_base and self.file.frozen_base:
            self.file.frozen_base.check()
        if reads_weights and session.damaged_weights:
            session.check_weights_are_intact()

    def release(self) -> None:
        """Free what is left once the session has been closed."""
        self._close_gradient_sessions()
        if self.file.frozen_base:
            self.file.frozen_base.release()

    @functools.cached_property
    def loss_counts(self) -> LossCounts:
        return LossCounts(self)

    # Sessions

    @functools.cached_property
    def _composites(self) -> Sequence[Composite]:
        """The table goes by the names of tensors, so it holds for every variant of the graph."""
        entries = composites_of(self.file.graph, self.file.manifest)
        return with_features(self.file, entries) if self._options.is_tuned else entries

    def _new_session(self, source: str | bytes, loss: str, shared: SharedConstants | None) -> Session:
        base = self.file.frozen_base
        return Session(source, loss, self._options, base, self.lock, self._composites, self._budget, shared)

    def _open_session(self, source: str | bytes, shared: SharedConstants | None = None) -> Session:
        file = self.file
        loss = file.graph.tensors[file.roles.loss].name
        session = self._new_session(source, loss, shared)
        if file.graph.name.startswith(MANIFEST_PREFIX):
            # The library lists outputs by their depth, and the manifest in order.
            by_name = {tensor.name: tensor for tensor in session.predictions}
            if by_name.keys() != set(file.manifest.predictions):
                raise ModelError(
                    f"The runtime takes {format_items(by_name)} for this model's outputs, and they are "
                    f"{format_items(file.manifest.predictions)}. "
                    f"Pass the {Option.LOSS_NAMES} that it was first opened with."
                )
            session.predictions = [by_name[name] for name in file.manifest.predictions]
        return session

    def build_session(
        self, graph: Graph, purpose: str, *, loss: str | None = None, runs: bool = True, replaces: bool = False
    ) -> Session:
        """Build a variant of the model, or a graph with another `loss`. One that never `runs` needs no repairs.

        Every native model but the first comes from here, and is logged with its purpose.
        One that `replaces` the present session takes over its weights, and any other only shares the frozen ones.
        """
        _logger.debug("Building a native model %s.", purpose)
        if runs:
            if self.state.has_too_few_samples:
                graph = batch_norms.with_running_statistics(graph, batch_norms.training_norms(graph))
            elif self._has_single_value_norms:
                graph = batch_norms.with_running_statistics(graph, batch_norms.single_value_norms(graph))
            graph = self.file.adapt_to_library(graph)
        shareable = self._shareable_constants(graph, include_changing=replaces)
        graph = without_borrowed_data(graph, shareable)
        size = sum(len(tensor.data or b"") for tensor in graph.tensors) + _BYTES_PER_NODE * len(graph.nodes)
        self._budget.make_room(2 * size)  # The library copies the file.
        data = write(graph)
        shared = SharedConstants(self.session, list(shareable))
        session = self._open_session(data, shared) if loss is None else self._new_session(data, loss, shared)
        session.copied_bytes = 0 if replaces else size
        return session

    def _shareable_constants(self, graph: Graph, *, include_changing: bool) -> dict[str, memoryview]:
        """Return the large constants of `graph` whose values are views of the present session's memory, by name."""
        if not self.extensions.can_share_constants:
            return {}
        file, session = self.file, self.session
        names = {tensor.name for tensor in file.graph.tensors if tensor.type == FLOAT32} & session.constant_names
        names.difference_update(file.borrowed_weights, file.sizes.varying_constants if file.sizes else ())
        if not include_changing:
            names -= file.updated_names() | file.running_statistic_names()
        shareable = {}
        for tensor in graph.tensors:
            if not tensor.data or len(tensor.data) < _MIN_SHARED_BYTES or tensor.name not in names:
                continue
            if mapped.address_of(tensor.data) == session.constant(tensor.name).ctypes.data:
                shareable[tensor.name] = tensor.data
        return shareable

    def rebuild(self, snapshot: Graph, sized: SizeChoice | None = None) -> None:
        """Replace the session with a new one that goes on from `snapshot`, and with any virtual batch under way."""
        file, state = self.file, self.state
        self._close_gradient_sessions()
        graph = file.at_sizes(snapshot, sized)
        if state.scheduled_learning_rate is not None and not file.has_settable_learning_rate:
            graph = edits.with_learning_rate(graph, state.scheduled_learning_rate)
        graph = with_extra_inputs(self, graph, seeds_dropout=state.is_dropout_seeded)
        if state.virtual_batch:
            graph = with_accumulation(graph, file.manifest, skips_idle_sgd=self.extensions.skips_idle_sgd)
        session = self.build_session(graph, "to replace the present one", replaces=True)
        session.sized = sized
        session.native.set_feature_cache(state.feature_cache_bytes)
        if state.scheduled_learning_rate is not None and file.has_settable_learning_rate:
            session.native.learning_rate = state.scheduled_learning_rate
        old_session = self.session
        if state.pending_steps:
            for name, array in old_session.virtual_batch_inputs.items():
                session.virtual_batch_inputs[name][...] = array
        self.session = session
        file.set_graph(snapshot, session.constant_names)
        old_session.native.close()
        if state.is_dropout_seeded:
            self.seed_dropout(state.mask_key)

    @contextlib.contextmanager
    def eval_session(self, sized: SizeChoice | None = None) -> Iterator[Session]:
        """Yield a session in eval mode with the current weights, whose use leaves training as it is."""
        check_has_not_diverged(self, for_training=False)
        # A change of mode makes the official library move computed tensors, while a convolution keeps the first address
        # of its filter.
        if self.extensions.has_official_faults and self.file.has_computed_filters:
            session = self.build_session(self.file.at_sizes(self.snapshot(), sized), "for eval mode")
            with session.native:
                session.set_mode(train=False)
                yield session
            return
        self.resize(sized)
        self.session.set_mode(train=False)
        for extra_input in self.session.inputs[len(self.file.graph.inputs) :]:
            extra_input[...] = 1
        yield self.session

    def _close_gradient_sessions(self) -> None:
        while self.gradient_sessions:
            _, session = self.gradient_sessions.popitem()
            session.native.close()

    # Settings of the run

    def resize(self, sized: SizeChoice | None) -> None:
        """Set the sizes of the dynamic dimensions. None stands for the file's own."""
        sizes = self.file.sizes
        if not sizes:
            return
        if self.extensions.can_resize_training:
            self.session.resize(sizes, sized)
        elif self.session.sized != sized:
            # Each new session would start the library's own sequence of dropout masks again.
            self.state.is_dropout_seeded = bool(self.file.dropout_layers)
            self.rebuild(self.snapshot(), sized)

    def expected_step_bytes(self) -> int:
        """Return what a step at the file's own sizes adds to the process, as it is planned for the memory budget."""
        if self.extensions.can_plan_memory:
            self.resize(None)
        self.session.set_mode(train=True)
        return self._budget.expect(self.session, None).total

    def release_activations(self) -> None:
        """Free the last run's activations, if the runtime can."""
        if self.extensions.can_plan_memory:
            self.session.release_memory()

    def prefer_memory(self, size_in_bytes: int) -> None:
        """Have steps recompute activations to stay within that size, even if more is free. `memory_mb` overrides it."""
        if self._options.is_tuned:
            self._budget.preferred_size = size_in_bytes

    def enable_sample_weights(self) -> None:
        state = self.state
        if state.uses_sample_weights:
            return
        state.uses_sample_weights = True
        self.rebuild(self.snapshot())

    def set_sample_count(self, count: int | None) -> None:
        """Say how many samples the next batches are drawn from. With too few, batch norms keep their statistics."""
        file, state = self.file, self.state
        is_too_few = file.has_training_norms and batch_norms.are_too_few_samples(count, file.interface.batch_size)
        if is_too_few == state.has_too_few_samples:
            return
        self.finish_virtual_batch()
        state.has_too_few_samples = is_too_few
        try:
            self.rebuild(self.snapshot())
        except BaseException:
            state.has_too_few_samples = not is_too_few
            raise

    def set_feature_cache(self, size_in_bytes: int) -> None:
        self.state.feature_cache_bytes = size_in_bytes
        self.session.native.set_feature_cache(size_in_bytes)

    def seed_dropout(self, key: masks.MaskKey) -> None:
        state = self.state
        was_seeded = state.is_dropout_seeded
        state.mask_key = replace(key)
        if not self.file.dropout_layers:
            return
        state.is_dropout_seeded = True
        if self.extensions.can_seed_dropout:
            self.session.native.seed_dropout(key.seed, key.steps)
        elif not was_seeded:  # The session needs inputs for the masks.
            self.rebuild(self.snapshot())

    def skip_dropout_masks(self, steps: int) -> None:
        """Move that many steps on in the sequence of masks, or back for a negative number."""
        key = self.state.mask_key
        key.steps += steps
        key.gradient_calls = 0
        if self.state.is_dropout_seeded:
            self.seed_dropout(key)

    # Weights and optimizer state

    def constant_values(self) -> dict[str, Array]:
        """Return every float32 constant of the file as of the last update. Most are views of the session's memory."""
        file, state, session = self.file, self.state, self.session
        session.check_weights_are_intact()
        names = set(session.constant_names).difference(file.sizes.varying_constants if file.sizes else ())
        tensors = [tensor for tensor in file.graph.tensors if tensor.is_constant and tensor.name in names]
        values = {tensor.name: session.constant(tensor.name) for tensor in tensors}
        return values | state.replaced_learning_rates

    def snapshot(self) -> Graph:
        """Return a plain training graph that goes on from the last update. It views the session's memory."""
        graph = edits.with_values(self.file.graph, self.constant_values())
        learning_rate = self.state.chosen_learning_rate
        return graph if learning_rate is None else edits.with_learning_rate(graph, learning_rate)

    def fill_constants(self, names: Iterable[str], fill: Callable[[str, Array], object]) -> None:
        """Have `fill` write those float32 constants. It gets each one's name, and its memory in the file's layout."""
        names = list(names)
        if not names:
            return
        mapped.check(outer=False)
        was_damaged = bool(self.session.damaged_weights)
        if not was_damaged and not self.file.roles.optimizer_state.keys().isdisjoint(names):
            self.finish_virtual_batch()
        if self.gradient_sessions and not self.file.updated_names().issuperset(names):
            self._close_gradient_sessions()
        for name in names:
            fill(name, self.session.constant(name))
        self.session.notify_written(names)
        if was_damaged and not self.session.damaged_weights:  # The failed step may have added half its gradients.
            self.discard_virtual_batch()

    def set_constants(self, values: Mapping[str, Array]) -> None:
        self.fill_constants(values, lambda name, target: np.copyto(target, values[name].reshape(target.shape)))

    def apply_constraints(self) -> None:
        """Apply Keras's weight constraints, which has to follow each update."""
        manifest = self.file.manifest
        if manifest.constraints:
            for name, constraint in manifest.constraints.items():
                constraint.apply_stored(self.session.constant(name), manifest.constants[name].layout)
            self.session.notify_written(manifest.constraints)

    # Steps

    def step(
        self,
        batch: Sequence[Array],
        before: Callback | None = None,
        after: Callback | None = None,
        read_outputs: Callable[[], None] | None = None,
        weighed_count: int | None = None,
        *,
        ends_virtual_batch: bool = False,
    ) -> float:
        """Train on a batch and return its loss. `read_outputs` is called while the session has this step's outputs.

        With `weighed_count`, the samples after that many are filling whose sample weights are 0.
        `ends_virtual_batch` spares the extra step that `finish_virtual_batch` would take after this one.
        """
        state = self.state
        if before is not None or after is not None:
            before, after = _skipping_added_nodes(before), _skipping_added_nodes(after)
        if state.has_diverged:
            check_has_not_diverged(self, for_training=True)
        if not state.has_checked_first_batch:
            check_labels_are_shifted(self, batch)
            check_unadapted_layers(self, batch)
            state.has_checked_first_batch = True
        if self.output_ranges.watched:
            self.session.keep_predictions(True)
        try:
            if state.virtual_batch:
                self._accumulate(state.virtual_batch, batch, before, after, weighed_count, ends=ends_virtual_batch)
            else:
                self._run(batch, before, after)
            loss = self.session.read_loss()
            if self.output_ranges.watched:
                self.output_ranges.add_step(self.session, batch)
            if not math.isfinite(loss):
                loss = handle_non_finite_loss(self, loss)
            if read_outputs:
                read_outputs()
        finally:
            if state.virtual_batch and state.virtual_batch.pending_steps >= state.virtual_batch.size:
                self.finish_virtual_batch()
        return loss

    def try_direct_step(self, values: Sequence[object]) -> float | None:
        """Do what `step` does for values that nobody has checked, or return None unless they and the step are plain.

        The calls that this spares take a tenth of a small net's step.
        """
        session, state = self.session, self.state
        if not self._has_bare_steps or state.virtual_batch or state.has_diverged or not state.has_checked_first_batch:
            return None
        if (
            session.native.closed
            or session.damaged_weights
            or session.sized is not None
            or not session.is_in_train_mode
        ):
            return None
        if self._direct_inputs.views is not session.inputs:
            self._direct_inputs = DirectInputs(session.inputs, self.file.interface.input_specs)
        if not self._direct_inputs.try_fill(values):
            return None
        steps_before = session.steps_taken
        try:
            session.step(self.file.roles)
        finally:
            if session.steps_taken > steps_before:
                state.mask_key.steps += 1
                state.mask_key.gradient_calls = 0
        loss = session.read_loss()
        return loss if math.isfinite(loss) else handle_non_finite_loss(self, loss)

    def _accumulate(
        self,
        virtual_batch: VirtualBatch,
        batch: Sequence[Array],
        before: Callback | None,
        after: Callback | None,
        weighed_count: int | None,
        *,
        ends: bool,
    ) -> None:
        """Take a step of the virtual batch. The last makes the update, unless the steps have to be run again."""
        session = self.session
        counts = self.loss_counts.for_batch(batch, session.sized, weighed_count)
        ends = ends or virtual_batch.pending_steps + 1 == virtual_batch.size
        kept_steps = virtual_batch.kept_steps
        if virtual_batch.keeps_all_steps or not kept_steps:
            kept_steps = [*kept_steps, self._copy_step(batch, counts, weighed_count)]
        if ends and virtual_batch.keeps_all_steps and term_factors(kept_steps):
            ends = False
        steps_before = session.steps_taken
        try:
            self._run(batch, before, after, share_of(counts[0], virtual_batch.total_weight), updates=ends)
        finally:
            if session.steps_taken > steps_before and not ends:
                virtual_batch.pending_steps += 1
                virtual_batch.total_weight += counts[0]
                virtual_batch.kept_steps = kept_steps

    def _copy_step(self, batch: Sequence[Array], counts: list[float], weighed_count: int | None) -> KeptStep:
        file, sized = self.file, self.session.sized
        fullness = (weighed_count or file.batch_size_at(sized)) / file.interface.batch_size
        if file.manifest.terms and file.has_activity_penalty:  # That penalty is a mean over the samples.
            counts = [*counts, fullness]
        return KeptStep([np.array(x) for x in batch], sized, counts, fullness)

    def _run(
        self,
        batch: Sequence[Array],
        before: Callback | None = None,
        after: Callback | None = None,
        share: float = 1,
        *,
        updates: bool = True,
    ) -> None:
        """Run the training graph once. `share` and `updates` steer it in a virtual batch."""
        session, state = self.session, self.state
        virtual_batch, key = state.virtual_batch, state.mask_key
        feed(self, session, batch, key)
        if not session.is_in_train_mode:
            session.set_mode(train=True)
        if virtual_batch:
            session.virtual_batch_inputs[SHARE_INPUT][0] = share
            session.virtual_batch_inputs[ENDS_INPUT][0] = updates
        old_variances = None
        if self._biased_variances and not state.has_too_few_samples:
            old_variances = {name: session.constant(name).copy() for name in self._biased_variances}
        steps_before = session.steps_taken
        try:
            session.step(self.file.roles, before, after)
        finally:
            # After a callback's exception, or Ctrl-C, the step has been taken all the same.
            if session.steps_taken > steps_before:
                key.steps += 1
                key.gradient_calls = 0
                if updates and virtual_batch:
                    virtual_batch.clear()
                if updates and self.file.manifest.constraints:
                    self.apply_constraints()
                if old_variances:
                    for name, bias in self._biased_variances.items():
                        if session.sized and name in session.sized.norm_counts:
                            bias = bias._replace(count_per_channel=session.sized.norm_counts[name])
                        batch_norms.undo_bessels_correction(session.constant(name), old_variances[name], bias)
                    session.notify_written(old_variances)

    def finish_virtual_batch(self) -> None:
        """Make the update of the virtual batch under way, as one batch of the steps taken so far would.

        That takes one or more extra steps, which count neither for the running statistics nor for dropout.
        """
        state = self.state
        if not state.virtual_batch or not state.pending_steps:
            return
        steps = state.virtual_batch.kept_steps
        statistics = {name: self.session.constant(name).copy() for name in self.file.running_statistic_names()}
        mask_key = replace(state.mask_key)
        try:
            if state.virtual_batch.keeps_all_steps and (factors := term_factors(steps)):
                self._repeat_steps(steps, factors)
            else:
                self.resize(steps[0].sized)
                self._run(steps[0].batch, share=0)
        finally:
            if not self.session.damaged_weights:
                self.set_constants(statistics)
            state.mask_key = mask_key
            if state.is_dropout_seeded:
                self.seed_dropout(mask_key)

    def _repeat_steps(self, steps: list[KeptStep], factors: list[list[float]]) -> None:
        """Run the steps again with the same dropout masks, and each term's sample weights multiplied by its factor."""
        terms, input_count = self.file.manifest.terms, len(self.file.graph.inputs)
        self.skip_dropout_masks(-len(steps))
        earlier_weight = 0.0
        for step, step_factors in zip(steps, factors, strict=True):
            self.resize(step.sized)
            scales = [factor for term, factor in zip(terms, step_factors, strict=False) if term.weights]
            sample_weights = step.batch[input_count:] or [np.ones((), np.float32)] * len(scales)
            batch = [*step.batch[:input_count], *map(np.multiply, sample_weights, scales)]
            self._run(batch, share=share_of(step.fullness, earlier_weight), updates=step is steps[-1])
            earlier_weight += step.fullness

    def discard_virtual_batch(self) -> None:
        """Drop the gradients of the virtual batch under way."""
        if self.state.virtual_batch:
            self.state.virtual_batch.clear()


def _skipping_added_nodes(callback: Callback | None) -> Callback | None:
    """Return a node callback that is not called for the nodes of virtual batches and of repairs."""
    if callback is None:
        return None
    check_callback(callback)
    return lambda node: node.name.startswith((VIRTUAL_BATCH_SCOPE, *REPAIR_SCOPES)) or callback(node)
