"""Sample and class weights, as Keras has them: each loss is multiplied by its weight before the mean is taken."""

from __future__ import annotations

import numbers
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from mslite_train.arguments import as_array, listing, non_negative, suggestion
from mslite_train.errors import InputError, InputTypeError, UnsupportedError
from mslite_train.formats.msfile.manifest import BINARY, Term
from mslite_train.runtime.arrays import Array, Slot, TensorInfo, cast, check_finite
from mslite_train.runtime.interface import Interface, batch_first
from mslite_train.runtime.trainer import Trainer
from mslite_train.training.feeds import Feed, Rows, in_model_layout

# From a batch's arrays, with or without sample weights, to those with the weights that the step is to have.
Weigher: TypeAlias = Callable[[list[Array], Interface], list[Array]]
_FLOAT32 = np.dtype(np.float32)


@dataclass(frozen=True)
class WeightFeed(Feed):
    """It takes a weight for each row, or one for each of the row's positions."""

    def accept(self, value: object) -> Array:
        array, shape = as_array(value, "sample_weight"), self.slot.info.shape
        array = batch_first(array, self.axis) if array.ndim == len(shape) else array
        sizes = array.shape[1:-1] if array.shape[1:][-1:] == (1,) else array.shape[1:]
        if not array.ndim or sizes != shape[1:][: len(sizes)]:
            each = f", or the shape {str((-1, *shape[1:])).replace('-1', 'N')}" * (len(shape) > 1)
            raise InputError(f"sample_weight takes one number for each sample{each}. Got the shape {array.shape}.")
        return array.reshape(len(array), *sizes, *[1] * (len(shape) - 1 - len(sizes)))

    def convert(self, array: Array, rows: Rows | None) -> Array:
        check_finite(array, "sample_weight", rows)
        weights = cast(array, _FLOAT32, "sample_weight", rows)
        if weights.min(initial=0) < 0:
            raise InputError(f"sample_weight has {weights.min():g}, and a weight cannot be negative.")
        return np.broadcast_to(weights, (len(weights), *self.slot.info.shape[1:])).copy()


def weight_feeds(trainer: Trainer, interface: Interface | None = None) -> list[Feed]:
    """One for each term of the loss. A model without any gets one, for a `loss=` of the user's."""
    shapes, size = (
        {tensor.name: tensor.shape for tensor in trainer.file.graph.tensors},
        trainer.file.interface.batch_size,
    )
    shapes |= interface.sized.shapes if interface and interface.sized else {}

    def feed(shape: tuple[int, ...], axis: int) -> Feed:
        first = batch_first(np.broadcast_to(0, shape), axis).shape
        if first[:1] != (size,):
            raise UnsupportedError(f"This model's losses have the shape {shape}, so they cannot be weighed by sample.")
        return WeightFeed(Slot(TensorInfo("sample_weight", first, _FLOAT32)), axis, is_label=False)

    found = [
        feed(shapes[t.weights], t.batch_axis) if t.weights else feed((size,), 0) for t in trainer.file.manifest.terms
    ]
    return found or [feed((size,), 0)]


def for_each_term(trainer: Trainer, given: object) -> list[object]:
    """`given` is the sample weights of all outputs, or a dict with those of some."""
    terms = trainer.file.manifest.terms
    if not isinstance(given, Mapping):
        return [given] * max(len(terms), 1)
    outputs = [term.outputs[0] for term in terms]
    if unknown := [name for name in given if name not in outputs] or [None] * (not given):
        raise InputError(f"sample_weight names {unknown[0]!r}, which has no loss. {suggestion(unknown[0], outputs)}")
    ones = np.ones(len(np.atleast_1d(as_array(next(iter(given.values())), "sample_weight"))), _FLOAT32)
    return [given.get(name, ones) for name in outputs]


def check_can_be_weighed(trainer: Trainer) -> None:
    if not trainer.file.manifest.terms:
        raise UnsupportedError(
            "This model's loss has no place for sample or class weights: MindSpore or an earlier release wrote it. "
            "Export it with optimize=False, and give that to mt.make_trainable."
        )
    if not all(term.weights for term in trainer.file.manifest.terms):
        raise UnsupportedError(
            "This model's loss is one number for the whole batch. To be weighed, it needs one a row."
        )


def weights_for_a_step(trainer: Trainer, given: object, interface: Interface) -> list[Array]:
    """As the session takes them. The caller holds the lock."""
    check_can_be_weighed(trainer)
    feeds = weight_feeds(trainer, interface)
    arrays = [feed.convert(feed.accept(w), None) for feed, w in zip(feeds, for_each_term(trainer, given), strict=True)]
    if wrong := [len(array) for array in arrays if len(array) != trainer.file.interface.batch_size]:
        raise InputError(
            f"sample_weight needs {trainer.file.interface.batch_size} rows, as the batch has. Got {wrong[0]}."
        )
    trainer.enable_sample_weights()
    return in_model_layout(feeds, arrays)


def _classes(term: Term, labels: Array, rank: int) -> Array:
    """The class of each loss, for labels of which the losses have the first `rank` axes."""
    if labels.ndim == rank or labels.shape[rank:] == (1,):
        return np.rint(labels).astype(np.int64).reshape(labels.shape[:rank])
    if not (np.count_nonzero(labels, axis=-1) == 1).all():
        raise InputError(
            f"class_weight needs one class for each sample, and a row of {term.labels[0]!r} has none or several. "
            "Use sample_weight, or BinaryCrossEntropy(pos_weight=)."
        )
    return np.asarray(labels.argmax(-1))


def _class_sizes(parts: Iterable[Array]) -> Counter[int]:
    sizes = Counter[int]()
    for part in parts:
        classes, counts = np.unique(part, return_counts=True)
        sizes.update(dict(zip(classes.tolist(), counts.tolist(), strict=True)))
    return sizes


def _table(trainer: Trainer, term: Term, given: object, count: int, seen: Counter[int] | None) -> dict[int, float]:
    """`seen` has the number of labels of each class, if they can be read beforehand."""
    if isinstance(given, str) and given == "balanced":
        if seen is None:
            raise InputError("class_weight='balanced' has to count the labels, and needs arrays. Pass a dict.")
        sizes = {number: size for number, size in seen.items() if number != term.ignored}
        mean = sum(sizes.values()) / max(len(sizes), 1)
        return {number: mean / size for number, size in sizes.items()}
    if not isinstance(given, Mapping):
        raise InputTypeError(f"class_weight must be a dict such as {{0: 1, 1: 9}}, or 'balanced'. Got {given!r}.")
    names, table = trainer.file.manifest.metadata.class_names.get(term.outputs[0], ()), {}
    for key, weight in given.items():
        number = names.index(key) if isinstance(key, str) and key in names else key
        if not isinstance(number, numbers.Real | np.bool_) or not (
            float(number).is_integer() and 0 <= float(number) < count
        ):
            also = f", or {listing(names)}" * bool(names)
            raise InputError(f"class_weight has the key {key!r}, and the classes are 0 to {count - 1}{also}.")
        table[int(float(number))] = non_negative(f"The weight of class {key!r}", weight)
    if term.kind == "function" and seen is not None:
        _check_keys_are_classes(trainer, term, table, seen)
    return table


def _check_keys_are_classes(trainer: Trainer, term: Term, keys: Iterable[int], seen: Iterable[int]) -> None:
    """A function does not say how many classes there are. One that the output has a score for may be absent today."""
    scores = max(max(y.shape[1:], default=1) for y in trainer.file.interface.outputs if y.name in term.outputs)
    classes = sorted(seen)
    if unknown := [key for key in keys if key not in classes and (key >= max(scores, 2) or classes[0] < 0)]:
        raise InputError(f"class_weight has the key {unknown[0]}, and the labels are {listing(classes)}.")


def _class_count(trainer: Trainer, term: Term) -> int | None:
    """None unless the term's labels are classes."""
    slots = [slot for slot in trainer.file.interface.slots if term.labels == (slot.info.name,)]
    if not slots or term.kind == "cross_entropy":
        return slots[0].limit if slots else None
    shape, axis = slots[0].info.shape, slots[0].axis
    if term.kind in BINARY:
        return 2 if axis == len(shape) - 1 else max(shape[-1], 2)
    is_class = term.kind == "function" and slots[0].info.dtype.kind != "f" and shape[1:] in ((), (1,))
    return 2**31 if is_class else None


def class_weigher(trainer: Trainer, given: object, batches: Callable[[], Iterable[list[Array]]] | None) -> Weigher:
    """`batches` gives the real rows of the labels, by input, if they can be read beforehand."""
    terms, names = trainer.file.manifest.terms, [info.name for info in trainer.file.interface.inputs]
    shapes = [feed.slot.info.shape for feed in weight_feeds(trainer)]
    counts = {term.outputs[0]: count for term in terms if (count := _class_count(trainer, term))}
    by_output = len(terms) > 1 and isinstance(given, Mapping) and given and given.keys() <= counts.keys()
    if not by_output and len(counts) != 1:
        advice = f"Pass a dict by output name, for some of {listing(counts)}" if counts else "Use sample_weight"
        raise InputError(
            f"class_weight needs one output whose labels are classes, and there are {len(counts)}. {advice}."
        )
    wanted = given if by_output and isinstance(given, Mapping) else dict.fromkeys(counts, given)

    def lookup(term: Term, rank: int) -> Callable[[list[Array]], Array]:
        position = names.index(term.labels[0])

        seen = _class_sizes(_classes(term, arrays[position], rank) for arrays in batches()) if batches else None
        table = _table(trainer, term, wanted[term.outputs[0]], counts[term.outputs[0]], seen)
        keys = np.array([*sorted(table), 2**40])
        values = np.array([*(table[key] for key in sorted(table)), 1], _FLOAT32)

        def weights_of(arrays: list[Array]) -> Array:
            places = np.searchsorted(keys, classes := _classes(term, arrays[position], rank))
            return np.where(keys[places] == classes, values[places], values[-1])

        return weights_of

    lookups = {at: lookup(term, len(shapes[at])) for at, term in enumerate(terms) if term.outputs[0] in wanted}

    def weighed(arrays: list[Array], interface: Interface) -> list[Array]:
        own = [feed.slot.info.shape for feed in weight_feeds(trainer, interface)] if interface.sized else shapes
        weights = arrays[len(names) :] or [np.ones(shape, _FLOAT32) for shape in own]
        return [
            *arrays[: len(names)],
            *(w * lookups[at](arrays) if at in lookups else w for at, w in enumerate(weights)),
        ]

    return weighed
