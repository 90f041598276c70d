"""The nets of `mslite-train fit auto`: a small one for each kind of data, made with `mt.layers`.

Each module has a function `design`, which takes a `Task` and returns a `Design`. A net has all that prepares a sample
inside it, so that its exports take raw values.
"""

from __future__ import annotations

from collections.abc import Callable

from mslite_train.cli.auto import images, sound, tables
from mslite_train.cli.auto.design import Design, Task
from mslite_train.data.audio_dataset import AudioDataset
from mslite_train.data.dataset import Dataset
from mslite_train.data.image_dataset import ImageDataset
from mslite_train.data.table_dataset import TableDataset
from mslite_train.errors import InputError

_DESIGNERS: dict[type[Dataset], Callable[[Task], Design]] = {
    ImageDataset: images.design,
    AudioDataset: sound.design,
    TableDataset: tables.design,
}


def designer_for(data: Dataset) -> Callable[[Task], Design]:
    for kind, design in _DESIGNERS.items():
        if isinstance(data, kind):
            return design
    raise InputError(
        "auto picks a net for a folder of images or sounds, or for a table. Arrays do not tell what they hold, "
        "so give fit a model for them."
    )
