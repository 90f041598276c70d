"""The state of a training run, and the moves that change it. The caller holds the lock and has checked the arrays."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from mslite_train.arguments import FLOAT32_MAX, listing
from mslite_train.capi.callbacks import Callback, check_callback
from mslite_train.capi.handle import ModelLock
from mslite_train.capi.runtime import runtime
from mslite_train.compiler.frontends.ms.names import manifest_of
from mslite_train.compiler.workarounds import with_workarounds
from mslite_train.errors import ClosedError, DivergenceError, InputError, ModelError, UnsupportedError
from mslite_train.formats.msfile import Graph, edits, load, write
from mslite_train.formats.msfile.enums import FLOAT32
from mslite_train.formats.msfile.manifest import PREFIX, Manifest, Metadata
from mslite_train.formats.msfile.repairs import REPAIR_SCOPES, repaired
from mslite_train.formats.msfile.roles import (
    CONVOLUTIONS,
    LOSS_NAMES,
    changing_weights,
    find_roles,
    is_training_graph,
)
from mslite_train.formats.msfile.sizes import Sized, Sizes
from mslite_train.runtime import batch_norms, masks
from mslite_train.runtime.arrays import Array, is_finite
from mslite_train.runtime.counts import Counts
from mslite_train.runtime.frozen_base import Base, with_data, without_lent
from mslite_train.runtime.hazards import check_official_library_can_train
from mslite_train.runtime.interface import Interface, describe
from mslite_train.runtime.rates import Rates
from mslite_train.runtime.session import BuildOptions, Session
from mslite_train.runtime.unshifted import check_labels_are_shifted
from mslite_train.runtime.virtual_batch import (
    SCOPE,
    Step,
    VirtualBatch,
    check_can_accumulate,
    has_activity_penalty,
    with_averaged_gradients,
)
from mslite_train.system import mapped
from mslite_train.system.calls import PublicCall
from mslite_train.system.files import Bytes, PathLike, path_of


class Trainer:
    """`graph` has the file's structure. The values of its float32 constants live in the session alone.

    The session's inputs are the graph's, then the sample weights once any were given, then masks if NumPy draws them.
    `helpers` are further sessions, which hold for as long as the frozen weights and the session stay the same.
    """

    def __init__(self, source: PathLike | Bytes, options: BuildOptions, seed: int | None) -> None:
        self._options, self.lock, self.seed = options, ModelLock(), seed
        self._base: Base | None = None
        self._is_new, self._has_diverged = True, False
        # A large file is read a second time, so that there are never two copies of it in memory.
        stamp = _stamp(source)
        self.session = self._opened(self._study(source, keep_bytes=stamp is None))
        if stamp and _stamp(source) != stamp:
            raise ModelError(f"{path_of(source)} changed while it was being opened. Open it again.")
        inputs, outputs = describe(self.session.native.inputs), describe(self.session.predictions)
        features = [self.graph.inputs.index(index) for index in self.roles.features]
        self.interface = Interface(self.graph, self.manifest, inputs, outputs, features, self.sizes)
        self.helpers: dict[str, Session] = {}
        self._virtual: VirtualBatch | None = None
        self.rates = Rates(self)
        self.weighted = self._keeps_steps = self._has_too_few_samples = False
        self._cache_bytes = 0
        self._has_norms = bool(batch_norms.training_norms(self.graph))
        self._has_norms_of_one_value = self.interface.batch_size == 1 and bool(
            batch_norms.norms_of_one_value(self.graph)
        )
        biased = {name: entry.biased for name, entry in self.manifest.constants.items() if entry.biased}
        self._biased = {name: (left, count) for name, (left, count) in biased.items() if count > 1}
        self.mask_key, self._seeded = masks.MaskKey(seed or 0, 0), False
        self._layers = masks.dropout_layers(self.graph)
        # With one layer and no seed, the library's own sequence will do, and gives the library's own results.
        if seed is not None or len(self._layers) > 1 or self.sizes:
            self.seed_masks(self.mask_key)
        if self._has_norms_of_one_value:
            self.restart(self.snapshot(), 1)

    def _study(self, source: PathLike | Bytes, *, keep_bytes: bool) -> str | bytes:
        """Check the file and note its structure. Returns what to build from."""
        graph, data = load(source)
        if not is_training_graph(graph):
            raise ModelError(
                "This is an inference model: it has no optimizer. Open it with mt.Model to predict, "
                "or give TrainModel what mt.make_trainable makes of it."
            )
        if len(graph.subgraphs) > 1:
            raise ModelError("This model has control flow, which MindSpore Lite cannot train.")
        safe = edits.with_unique_names(with_workarounds(graph))
        self.manifest = manifest_of(safe, self._options.loss_names)
        if self.manifest.terms:
            self._options = replace(self._options, loss_names=LOSS_NAMES)
        self.roles = find_roles(safe, self.manifest)
        if self.manifest.has_frozen_base and runtime().is_bridge:
            self._base = Base(safe, self.manifest, data, None if keep_bytes else path_of(source))
            self._options = replace(self._options, lent=self._base.weights, base=self._base)
        try:
            self.sizes = Sizes(safe, self.manifest) if self.manifest.sizes else None
        except ModelError as error:
            raise ModelError(f"The model cannot be used: {error}.") from None
        self.graph = self._structure_of(safe, {tensor.name for tensor in safe.tensors if tensor.type == FLOAT32})
        if (safe := self._fit_for_the_runtime(safe)) is not graph:
            return write(safe)
        return data if keep_bytes else path_of(source)

    def _structure_of(self, graph: Graph, held: Iterable[str]) -> Graph:
        """Without the values that the session has `held`. It keeps those that depend on the sizes."""
        lent, varying = self._options.lent, self.sizes.originals if self.sizes else ()
        return with_data(edits.without_values(graph, {*held, *lent}.difference(varying)), lent)

    def _fit_for_the_runtime(self, graph: Graph) -> Graph:
        if not runtime().is_bridge:
            check_official_library_can_train(graph := repaired(graph))
        return without_lent(graph, self._options.lent)

    def _opened(self, source: str | bytes) -> Session:
        session = Session(source, self.graph.tensors[self.roles.loss].name, self._options, self.lock)
        if self.graph.name.startswith(PREFIX):  # The runtime lists them by their depth in the graph.
            found = {tensor.name: tensor for tensor in session.predictions}
            if found.keys() != set(self.manifest.predictions):
                raise ModelError(
                    f"The runtime takes {listing(found)} for this model's outputs, and they are "
                    f"{listing(self.manifest.predictions)}. Pass the loss_names= that it was first opened with."
                )
            session.predictions = [found[name] for name in self.manifest.predictions]
        return session

    def build(self, graph: Graph, *, loss: str | None = None, runs: bool = True) -> Session:
        """For a variant of the model, or for a graph with another `loss`. One that never `runs` needs no repairs."""
        if runs and self._has_too_few_samples:
            graph = batch_norms.with_running_statistics(graph, batch_norms.training_norms(graph))
        elif runs and self._has_norms_of_one_value:
            graph = batch_norms.with_running_statistics(graph, batch_norms.norms_of_one_value(graph))
        data = write(self._fit_for_the_runtime(graph) if runs else graph)
        return self._opened(data) if loss is None else Session(data, loss, self._options, self.lock)

    def with_feeds(self, graph: Graph, *, masked: bool) -> Graph:
        """With the inputs that `feed` fills."""
        graph = edits.with_inputs(graph, self.weight_names) if self.weighted else graph
        return masks.with_mask_inputs(graph) if masked and self._layers and not runtime().is_bridge else graph

    def feed(self, session: Session, arrays: Sequence[Array], key: masks.MaskKey) -> None:
        """`arrays` are the graph's inputs, which the sample weights of each term may follow."""
        inputs = session.inputs
        for position, array in enumerate(arrays):
            inputs[position][...] = array
        if len(inputs) > len(arrays):
            first_mask = len(self.graph.inputs) + len(self.weight_names) * self.weighted
            for weights in inputs[len(arrays) : first_mask]:
                weights[...] = 1
            if inputs[first_mask:]:
                masks.draw(key, self._layers, inputs[first_mask:])

    @property
    def weight_names(self) -> list[str]:
        return [term.weights for term in self.manifest.terms if term.weights]

    def take_sample_weights(self) -> None:
        if not self.weighted:
            if self.pending:
                raise InputError("The model's first sample_weight must come with the first step of a virtual batch.")
            self.weighted = True
            self.restart(self.snapshot(), self.virtual_batch)

    def expect_samples(self, count: int | None) -> None:
        """Says how many samples the next batches are drawn from. With too few, batch norms keep their statistics."""
        too_few = self._has_norms and batch_norms.is_too_few(count, self.interface.batch_size)
        if too_few == self._has_too_few_samples:
            return
        self.flush()
        self._has_too_few_samples = too_few
        try:
            self.restart(self.snapshot(), self.virtual_batch)
        except BaseException:
            self._has_too_few_samples = not too_few
            raise

    def set_feature_cache(self, size: int) -> None:
        self._cache_bytes = size
        self.session.native.set_feature_cache(size)

    def set_manifest(self, manifest: Manifest) -> None:
        if manifest != self.manifest:
            self.manifest = manifest
            self.graph = manifest.attached_to(self.graph)

    def set_metadata(self, metadata: Metadata) -> None:
        self.set_manifest(replace(self.manifest, metadata=metadata))

    def drop_helpers(self) -> None:
        while self.helpers:
            self.helpers.popitem()[1].native.close()

    def check_open(self, reads_base: bool = True, reads_weights: bool = True) -> None:
        if self.session.native.closed:
            raise ClosedError("This TrainModel is closed.")
        if self._base and reads_base:
            self._base.check()
        if reads_weights:
            self.session.check_is_sound()

    def check_can_read(self, name: str) -> None:
        self.check_open(reads_base=name in self._options.lent, reads_weights=False)

    def release(self) -> None:
        """Call when the session has been closed."""
        self.drop_helpers()
        if self._base:
            self._base.release()

    def at_sizes(self, graph: Graph, sized: Sized | None) -> Graph:
        return self.sizes.applied(graph, sized) if self.sizes and sized and sized is not self.sizes.full else graph

    def resize(self, sized: Sized | None) -> None:
        """None stands for the file's sizes. The official library has to build the model anew."""
        if not self.sizes:
            return
        if runtime().is_bridge:
            self.session.resize(self.sizes, sized or self.sizes.full)
        elif self.session.sized != sized:
            if self.pending:
                raise UnsupportedError(
                    "The official library needs one size for all steps of a virtual batch. Pad them to one."
                )
            self.restart(self.snapshot(), self.virtual_batch, sized)

    @contextlib.contextmanager
    def held(self, *, reads_base: bool = True, reads_weights: bool = True) -> Iterator[None]:
        """The lock of an open model."""
        with self.lock, PublicCall():
            self.check_open(reads_base, reads_weights)
            yield

    def seed_masks(self, key: masks.MaskKey) -> None:
        first, self.mask_key, self._seeded = not self._seeded, replace(key), bool(self._layers)
        if self._seeded and runtime().is_bridge:
            self.session.native.seed_dropout(key.seed, key.steps)
        elif self._seeded and first:
            self.flush()
            self.restart(self.snapshot(), self.virtual_batch)

    def skip_masks(self, steps: int) -> None:
        self.mask_key.steps, self.mask_key.probes = self.mask_key.steps + steps, 0
        if self._seeded:
            self.seed_masks(self.mask_key)

    @property
    def rate(self) -> float:
        return self.rates.current

    def set_rate(self, rate: float) -> None:
        self.rates.choose(rate)

    @functools.cached_property
    def counts(self) -> Counts:
        return Counts(self)

    @property
    def virtual_batch(self) -> int:
        return self._virtual.size if self._virtual else 1

    @property
    def pending(self) -> int:
        """The steps of a virtual batch whose update is still to come."""
        return self._virtual.pending if self._virtual else 0

    @functools.cached_property
    def _has_activities(self) -> bool:
        return has_activity_penalty(self.graph, self.manifest, self.roles)

    def check_can_accumulate(self) -> None:
        check_can_accumulate(self.graph, self.roles)
        if not self.rates.are_one:
            raise UnsupportedError(
                "This model has several learning rates or computes its own, and a virtual batch has one for all "
                "parameters. Set learning_rate first."
            )
        if self.counts.unknown:
            raise UnsupportedError(
                f"The mask of {listing(self.counts.unknown)} depends on what trains, so steps cannot be weighed as one "
                "batch would. Mask the model's inputs, or use a larger batch_size in place of accumulation."
            )

    def check_nothing_is_pending(self, call: str) -> None:
        if self.pending:
            raise InputError(
                f"{call} would lose the gradients of {self.pending} of the {self.virtual_batch} steps of a virtual "
                f"batch. Call it after the last, or apply them first with set_virtual_batch({self.virtual_batch})."
            )

    def set_virtual_batch(self, size: int) -> None:
        if size > 1:
            self.check_can_accumulate()
        self.flush()
        if size == self.virtual_batch:
            return
        self._keeps_steps = size > 1 and self.counts.vary and (len(self.manifest.terms) > 1 or self._has_activities)
        self.weighted |= self._keeps_steps
        self.restart(self.snapshot(), size)

    def flush(self) -> None:
        """Make the update of the virtual batch under way, as one batch of the steps taken so far would."""
        if not (self._virtual and (self._virtual.pending or self._virtual.steps)):
            return
        if corrections := self._virtual.corrections():
            self._virtual.start_again()
            self._take_again(corrections)
        self.session.version += 1
        self._virtual.apply(self.rate)
        self.constrain()

    def _take_again(self, corrections: list[tuple[Step, list[float]]]) -> None:
        """With the same dropout masks, and each term's sample weights multiplied by its factor."""
        statistics = {name: self.session.constant(name).copy() for name in self.statistics()}
        inputs = len(self.graph.inputs)
        self.skip_masks(-len(corrections))
        for step, factors in corrections:
            self.resize(step.sized)
            scaled = [factor for term, factor in zip(self.manifest.terms, factors, strict=False) if term.weights]
            weights = step.batch[inputs:] or [np.ones((), np.float32)] * len(scaled)
            self._run([*step.batch[:inputs], *map(np.multiply, weights, scaled)], weight=1)
        self.update(statistics)

    def drop_pending(self) -> None:
        """Forget the virtual batch under way."""
        if self.pending:
            self.restart(self.snapshot(), self.virtual_batch)

    def restart(self, graph: Graph, virtual_batch: int, sized: Sized | None = None) -> None:
        """Go on in a new session, from a snapshot. Gradients that are pending are dropped."""
        self.drop_helpers()
        built = self.at_sizes(graph, sized)
        if self.rates.scheduled is not None and not self.rates.steerable:
            built = edits.with_rate(built, self.rates.scheduled)
        built = with_averaged_gradients(built, self.manifest) if virtual_batch > 1 else built
        session = self.build(self.with_feeds(built, masked=self._seeded))
        session.sized = sized
        session.native.set_feature_cache(self._cache_bytes)
        if self.rates.scheduled is not None and self.rates.steerable:
            session.native.learning_rate = self.rates.scheduled
        virtual = None
        if virtual_batch > 1:
            virtual = VirtualBatch(session, graph, self.manifest, self.roles, virtual_batch, self.rate)
        old, self.session, self._virtual = self.session, session, virtual
        self.graph = self._structure_of(graph, session.constant_names)
        self.roles = find_roles(self.graph, self.manifest)
        old.native.close()
        if self._seeded:
            self.seed_masks(self.mask_key)

    def state(self) -> dict[str, Array]:
        """Every float32 constant of the file as of the last update. Most are views of the session's memory."""
        self.session.check_is_sound()
        names = self.session.constant_names - (self.sizes.originals.keys() if self.sizes else set())
        values = {t.name: self.session.constant(t.name) for t in self.graph.tensors if t.constant and t.name in names}
        return values | self.rates.displaced | (self._virtual.plain_state() if self._virtual else {})

    def changing(self) -> set[str]:
        """The names of the constants that updates write."""
        return {*self.roles.optimizer_state, *(self.graph.tensors[index].name for index in self.roles.trainable)}

    def statistics(self) -> set[str]:
        """The names of the running statistics that steps write."""
        tensors = (self.graph.tensors[at] for node in batch_norms.training_norms(self.graph) for at in node.inputs[3:])
        return {tensor.name for tensor in tensors if tensor.constant}

    def snapshot(self) -> Graph:
        """A plain training graph that goes on from the last update. It views the session's memory."""
        return self._at_chosen_rate(edits.with_values(self.graph, self.state()))

    def _at_chosen_rate(self, graph: Graph) -> Graph:
        return graph if self.rates.chosen is None else edits.with_rate(graph, self.rates.chosen)

    def overwrite(self, names: Iterable[str], fill: Callable[[str, Array], object]) -> None:
        """Calls `fill` with the name and the memory of each of those float32 constants, in the file's layout."""
        if not (chosen := list(names)):
            return
        mapped.check(outer=False)
        was_sound = self.session.is_sound
        if was_sound and not self.roles.optimizer_state.keys().isdisjoint(chosen):
            self.flush()
        if self.helpers and not self.changing().issuperset(chosen):
            self.drop_helpers()
        for name in chosen:
            fill(name, self.session.constant(name))
        self.session.refresh(chosen)
        if self._virtual:
            self._virtual.adopt(chosen)
            if self.session.is_sound and not was_sound:  # The failed step may have added half its gradients.
                self.restart(self.snapshot(), self.virtual_batch)

    def update(self, values: Mapping[str, Array]) -> None:
        self.overwrite(values, lambda name, target: np.copyto(target, values[name].reshape(target.shape)))

    def constrain(self) -> None:
        """Call after each update of the weights."""
        if constraints := self.manifest.constraints:
            for name, constraint in constraints.items():
                constraint.apply_stored(self.session.constant(name), self.manifest.constants[name].layout)
            self.session.refresh(constraints)

    def step(
        self,
        batch: Sequence[Array],
        before: Callback | None = None,
        after: Callback | None = None,
        read: Callable[[], None] | None = None,
    ) -> float:
        """`read` is called while the session has this step's results."""
        if before is not None or after is not None:
            before, after = _file_nodes(before), _file_nodes(after)
        if self._has_diverged:
            self.check_has_not_diverged(trains=True)
        if self._is_new:
            check_labels_are_shifted(self, batch)
            self._is_new = False
        try:
            if self._virtual:
                self._accumulate(self._virtual, batch, before, after)
            else:
                self._run(batch, before, after)
            loss = self.session.loss()
            if not math.isfinite(loss):
                loss = self._checked_loss(loss)
            if read:
                read()
        finally:
            if self._virtual and self._virtual.pending == self._virtual.size:
                self.flush()
        return loss

    def _accumulate(
        self, virtual: VirtualBatch, batch: Sequence[Array], before: Callback | None, after: Callback | None
    ) -> None:
        counts = self.counts.of(batch, self.session.sized)
        try:
            self._run(batch, before, after, weight=counts[0])
        finally:
            if self._keeps_steps and len(virtual.steps) < virtual.pending:
                if self._has_activities:  # Their penalty is a mean over the samples.
                    counts.append(1)
                virtual.steps.append(Step([np.array(x) for x in batch], self.session.sized, counts))

    def _run(
        self, batch: Sequence[Array], before: Callback | None = None, after: Callback | None = None, weight: float = 1
    ) -> None:
        session, virtual, key = self.session, self._virtual, self.mask_key
        self.feed(session, batch, key)
        session.set_mode(train=True)
        if virtual:
            virtual.before_step(weight)
        variances = {}
        if self._biased and not self._has_too_few_samples:
            variances = {name: session.constant(name).copy() for name in self._biased}
        taken = session.steps_taken
        try:
            session.step(self.roles, before, after)
        finally:
            # After a callback's exception, or Ctrl-C, the step has been taken all the same.
            if session.steps_taken > taken:
                key.steps, key.probes = key.steps + 1, 0
                if virtual:
                    virtual.after_step(weight)
                elif self.manifest.constraints:
                    self.constrain()
                if variances:
                    self._undo_bessels_correction(variances)

    def _checked_loss(self, loss: float) -> float:
        """For a loss that is not finite. Raises DivergenceError unless the step has done no harm."""
        if loss == math.inf and not self.manifest.terms:
            loss = self._finite_loss()
        if math.isfinite(loss):
            return loss
        had_pending = bool(self.pending)
        self.drop_pending()
        if not self._are_finite(self.changing() | self.statistics()):
            self._has_diverged = True
            raise DivergenceError(
                f"The loss became {loss}, and this step has spoilt the weights. Open the model again, and lower the "
                "learning rate or scale the inputs and targets to about 1. fit goes back to good weights by itself."
            )
        if had_pending:
            raise DivergenceError(
                f"The loss became {loss}. The gradients of this virtual batch were dropped, and the weights are those "
                "of the last update. Lower the learning rate, or scale the inputs and targets to about 1."
            )
        return loss

    def _are_finite(self, names: Iterable[str]) -> bool:
        return all(is_finite(self.session.constant(name)) for name in names if name in self.session.constant_names)

    def check_has_not_diverged(self, *, trains: bool) -> None:
        """After a step has spoilt the model, good weights let it predict. To train, it needs a good optimizer too."""
        if not self._has_diverged:
            return
        if not self._are_finite(changing_weights(self.roles)):
            raise DivergenceError(
                "A step has left NaN or infinity in this model's weights. Open the model again, or load good weights."
            )
        self._has_diverged = not self._are_finite(self.changing())
        if self._has_diverged and trains:
            raise DivergenceError(
                "A step has left NaN or infinity in the optimizer's state, which loading weights does not replace. "
                "Open the model again, and load the weights into that."
            )

    def _undo_bessels_correction(self, before: Mapping[str, Array]) -> None:
        """The kernel has moved each running variance toward the batch's unbiased one."""
        for name, (left, count) in self._biased.items():
            variance = self.session.constant(name)
            variance -= (variance - left * before[name]) / count
        self.session.refresh(before)

    def _finite_loss(self) -> float:
        """Sparse cross-entropy takes the log of a probability that may have underflowed, with a sound gradient."""
        from mslite_train.runtime.loss_function import LossFunction

        try:
            function = LossFunction(self.snapshot(), self.manifest, self.roles, self.interface)
        except UnsupportedError:
            return math.inf
        outputs = [tensor.read() for tensor in self.session.predictions]
        loss = function.means([*self.session.inputs[: len(self.graph.inputs)], *outputs])["loss"]
        return loss if abs(loss) <= FLOAT32_MAX else math.inf

    @contextlib.contextmanager
    def in_eval_mode(self, sized: Sized | None = None) -> Iterator[Session]:
        """A session in eval mode with the current weights, whose use leaves training as it is."""
        self.check_has_not_diverged(trains=False)
        if runtime().is_bridge or not (self._virtual or _computes_filters(self.graph)):
            self.resize(sized)
            self.session.set_mode(train=False)
            for mask in self.session.inputs[len(self.graph.inputs) :]:
                mask[...] = 1
            yield self.session
            return
        session = self.build(self.at_sizes(self.snapshot(), sized))
        with session.native:
            session.set_mode(train=False)
            yield session


def _computes_filters(graph: Graph) -> bool:
    """The official library keeps the first address of a filter, and moves computed tensors when the mode changes."""
    return any(node.op in CONVOLUTIONS and not graph.tensors[node.inputs[1]].constant for node in graph.nodes)


def _stamp(source: object) -> tuple[int, ...] | None:
    """What tells one version of a large regular file from the next."""
    if not isinstance(source, str | os.PathLike):
        return None
    status = os.stat(path_of(source))
    large = stat.S_ISREG(status.st_mode) and status.st_size > 1 << 22
    return (status.st_ino, status.st_size, status.st_mtime_ns) if large else None


def _file_nodes(callback: Callback | None) -> Callback | None:
    if callback is None:
        return None
    check_callback(callback)
    return lambda node: node.name.startswith((SCOPE, *REPAIR_SCOPES)) or callback(node)
