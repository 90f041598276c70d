"""The names of a model's classes. The caller holds the lock."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from mslite_train.arguments import listing, names, suggestion
from mslite_train.errors import InputError
from mslite_train.formats.msfile.manifest import Manifest, Metadata
from mslite_train.runtime.arrays import TensorInfo
from mslite_train.runtime.trainer import Trainer

# For each model: the outputs whose class names the script has set.
_named_outputs = weakref.WeakKeyDictionary[Trainer, set[str]]()


def class_count(manifest: Manifest, output: TensorInfo) -> int:
    """A single score stands for two classes."""
    classifier = manifest.classifiers.get(output.name)
    axis = -1 if classifier is None or classifier.axis is None else classifier.axis
    return max(output.shape[axis], 2) if len(output.shape) > 1 else 2


def set_class_names(trainer: Trainer, given: object) -> None:
    outputs = {info.name: info for info in trainer.file.interface.outputs}
    if not isinstance(given, Mapping):
        fitting = [name for name in outputs if name in trainer.file.manifest.classifiers] or list(outputs)
        if len(fitting) > 1:
            raise InputError(f"The model has the outputs {listing(fitting)}. Pass the class names in a dict by those.")
        given = {fitting[0]: given}
    found = {}
    for output, classes in given.items():
        if output not in outputs:
            raise InputError(f"The model has no output {output!r}. {suggestion(output, outputs)}")
        found[output] = tuple(names("The class names", classes))
        if len(found[output]) != (count := class_count(trainer.file.manifest, outputs[output])):
            raise InputError(f"The output {output!r} has {count} classes, got the names {listing(found[output])}.")
        if twice := [name for name, uses in Counter(found[output]).items() if uses > 1]:
            raise InputError(f"Two classes cannot both be called {twice[0]!r}.")
    set_names(trainer, found)
    _named_outputs.setdefault(trainer, set()).update(given)


def given_names(trainer: Trainer) -> dict[str, tuple[str, ...]]:
    """Of the outputs that the script has named. They say what its labels mean, so `fit` keeps them."""
    named = _named_outputs.get(trainer, ())
    return {name: own for name, own in trainer.file.manifest.metadata.class_names.items() if name in named}


def set_names(trainer: Trainer, by_output: Mapping[str, tuple[str, ...]]) -> None:
    """The other outputs keep theirs."""
    metadata = trainer.file.manifest.metadata
    if by_output:
        trainer.file.set_metadata(replace(metadata, class_names={**metadata.class_names, **by_output}))


def adopt(trainer: Trainer, metadata: Metadata) -> None:
    """Takes over the one that was stored with weights, since it says what those mean."""
    counts = {info.name: class_count(trainer.file.manifest, info) for info in trainer.file.interface.outputs}
    fitting = {name: classes for name, classes in metadata.class_names.items() if counts.get(name) == len(classes)}
    if metadata != Metadata():
        trainer.file.set_metadata(replace(metadata, class_names=fitting))
