"""Sets the names of a model's classes, which are kept in its metadata. The caller holds the model's lock."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from mslite_train.arguments import check_names, format_items, suggest_names
from mslite_train.errors import InputError
from mslite_train.formats.msfile.manifest import Manifest, Metadata
from mslite_train.runtime.arrays import TensorInfo
from mslite_train.runtime.trainer import Trainer


def class_count(manifest: Manifest, output: TensorInfo) -> int:
    """Return the number of classes that an output scores. A single score stands for two."""
    classifier = manifest.classifiers.get(output.name)
    axis = -1 if classifier is None or classifier.axis is None else classifier.axis
    return max(output.shape[axis], 2) if len(output.shape) > 1 else 2


def set_class_names(trainer: Trainer, class_names: object) -> None:
    """Check and store what the user passed to `TrainModel.set_class_names`: a list, or a dict of lists by output."""
    manifest = trainer.file.manifest
    outputs = {info.name: info for info in trainer.file.interface.outputs}
    if not isinstance(class_names, Mapping):
        candidates = [name for name in outputs if name in manifest.classifiers] or list(outputs)
        if len(candidates) > 1:
            raise InputError(
                f"The model has the outputs {format_items(candidates)}. Pass the class names in a dict by those."
            )
        class_names = {candidates[0]: class_names}
    by_output = {}
    for output, value in class_names.items():
        if output not in outputs:
            raise InputError(f"The model has no output {output!r}. {suggest_names(output, outputs)}")
        classes = tuple(check_names("The class names", value))
        count = class_count(manifest, outputs[output])
        if len(classes) != count:
            raise InputError(f"The output {output!r} has {count} classes, got the names {format_items(classes)}.")
        if repeated := [name for name, uses in Counter(classes).items() if uses > 1]:
            raise InputError(f"Two classes cannot both be called {repeated[0]!r}.")
        by_output[output] = classes
    store_class_names(trainer, by_output)
    trainer.state.outputs_named_by_user.update(by_output)


def user_class_names(trainer: Trainer) -> dict[str, tuple[str, ...]]:
    """Return the class names of the outputs that the user has named. They define the labels, so `fit` keeps them."""
    class_names = trainer.file.manifest.metadata.class_names
    return {output: classes for output, classes in class_names.items() if output in trainer.state.outputs_named_by_user}


def store_class_names(trainer: Trainer, by_output: Mapping[str, tuple[str, ...]]) -> None:
    """Store class names for those outputs, unchecked. The other outputs keep theirs."""
    metadata = trainer.file.manifest.metadata
    if by_output:
        trainer.file.set_metadata(replace(metadata, class_names={**metadata.class_names, **by_output}))


def adopt_metadata(trainer: Trainer, metadata: Metadata) -> None:
    """Take over the metadata that was stored with loaded weights, since it says what those mean."""
    if metadata != Metadata():
        trainer.file.set_metadata(adopted_metadata(trainer, metadata))
    else:
        trainer.file.forget_threshold()


def adopted_metadata(trainer: Trainer, metadata: Metadata) -> Metadata:
    """Return what the model has after `adopt_metadata`: class names that do not fit an output are left out."""
    file = trainer.file
    if metadata == Metadata():
        return file.manifest.metadata
    counts = {info.name: class_count(file.manifest, info) for info in file.interface.outputs}
    fitting = {name: classes for name, classes in metadata.class_names.items() if counts.get(name) == len(classes)}
    return replace(metadata, class_names=fitting)
