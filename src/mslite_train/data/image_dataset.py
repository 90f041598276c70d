"""`mt.data.images`: the dataset of a folder of images, which are decoded as their batches are read."""

from __future__ import annotations

import functools
import importlib.util
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace

import numpy as np

from mslite_train.arguments import check_numbers
from mslite_train.data import image_files, splits
from mslite_train.data.binding import Binding
from mslite_train.data.dataset import Augmentation, Dataset, Samples
from mslite_train.data.folder_dataset import FolderDataset, paths_of, samples_of_files
from mslite_train.data.image_augmentation import ImageChanges, parse_changes
from mslite_train.data.image_cache import ImageCache
from mslite_train.data.image_files import ImageShape
from mslite_train.data.image_inputs import ImageInput
from mslite_train.errors import InputError, Option, UnsupportedError
from mslite_train.formats.msfile.manifest import InputQuantization
from mslite_train.runtime.arrays import Array, InputSpec
from mslite_train.system.files import PathLike
from mslite_train.system.lazy_samples import lazy_samples

_MEASURED_IMAGES = 32  # So many headers are read to find the usual size.


def images(
    path: PathLike | Iterable[PathLike],
    *,
    augment: bool | Mapping[str, float] = False,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
) -> Dataset:
    """Return the images of a folder that has a subfolder for each class. `predict` also takes a list of files.

    Each is stretched to the model's input, which gets `(pixel / 255 - mean) / std`. Those two have one number, or one
    for each channel, and default to what the model has stored.

    `augment=True` changes the images that train at random, anew in each epoch. A dict sets other amounts than these:
    `{"flip": True, "vertical_flip": False, "shift": 0.1, "zoom": 0.15, "rotation": 10, "brightness": 0.2,
    "contrast": 0.2}`. The dataset's `files` are the paths of the images, in the order of `predict`.
    """
    return ImageDataset(paths_of(path), parse_changes(augment), check_numbers("mean", mean), check_numbers("std", std))


class ImageDataset(FolderDataset):
    def __init__(
        self,
        paths: Sequence[str],
        changes: ImageChanges | None = None,
        mean: tuple[float, ...] = (),
        std: tuple[float, ...] = (),
    ) -> None:
        if not importlib.util.find_spec("PIL"):
            raise UnsupportedError("Reading images needs Pillow: pip install 'mslite-train[images]'.")
        for path in paths:
            os.stat(path)  # A mistyped path is reported where it was given.
        super().__init__(paths, image_files.IMAGE_FILES)
        self._changes = changes
        self._mean = mean
        self._std = std
        # For each purpose, the images that the last call has decoded, and what identifies them.
        self._caches: dict[splits.Purpose, tuple[object, ImageCache]] = {}

    @property
    def files(self) -> list[str]:
        return self._unlabelled_files(None, splits.FOR_TESTING)

    @functools.cached_property
    def sample_shape(self) -> tuple[int, ...]:
        """The commonest height and width, and 1 channel if all images are gray. Only some are looked at."""
        files = self._unlabelled_files(None, splits.FOR_TRAINING)
        shapes = [image_files.read_shape(file) for file in files[:: max(len(files) // _MEASURED_IMAGES, 1)]]
        ((size, _),) = Counter((shape.height, shape.width) for shape in shapes).most_common(1)
        return (*size, max(shape.channels for shape in shapes))

    def _read(self, binding: Binding, purpose: splits.Purpose) -> Samples:
        slot = binding.single_input("Images")
        files, labels = self._files_and_labels(binding, purpose)
        mean = self._mean or binding.metadata.mean
        std = self._std or binding.metadata.std
        if self._mean or self._std:
            _check_takes_scaling(slot, mean, std)
        if slot.info.dtype.kind == "f" and not (mean or std):
            std = (1.0,)  # An export for raw pixels has to know the scaling.
        binding.update_metadata(mean=mean, std=std)
        target = ImageInput(slot, mean, std)
        if labels and purpose != splits.FOR_TESTING:
            cache = self._cache_for_epochs(files, target.image_shape, purpose)
        else:  # Calibration reads its samples several times.
            cache = ImageCache(files, target.image_shape, keeps_pixels=purpose != splits.FOR_TESTING)

        def read(positions: Array) -> Array:
            return target.convert(lambda rows: cache.read(positions[rows]), len(positions))

        def read_as_earlier(positions: Array) -> Array:
            decoded = (image_files.read_pixels(files[index], target.image_shape, in_full=True) for index in positions)
            return np.stack([target.convert_as_earlier(pixels) for pixels in decoded])

        shape = (len(files), *target.sample_shape)
        samples = samples_of_files(binding, files, lazy_samples(read, shape, target.dtype, is_slow=True), labels)
        if self._changes and purpose == splits.FOR_TRAINING:
            return replace(samples, augmentation=_augmentation(self._changes, cache, target))
        earlier_features = lazy_samples(read_as_earlier, shape, target.dtype, is_slow=True)
        earlier = Samples(binding.input_arrays(earlier_features, labels), samples.sources)
        return replace(samples, as_read_earlier=earlier)

    def _cache_for_epochs(self, files: Sequence[str], shape: ImageShape, purpose: splits.Purpose) -> ImageCache:
        """Return the last call's cache if no file has changed since, or else a new one."""
        states = ((file, os.stat(file)) for file in files)
        key = shape, [(file, state.st_ino, state.st_size, state.st_ctime_ns) for file, state in states]
        if purpose not in self._caches or self._caches[purpose][0] != key:
            if purpose == splits.FOR_TRAINING:
                for file in files:  # A file that is no image is refused before the first step.
                    image_files.read_shape(file)
            self._caches[purpose] = key, ImageCache(files, shape, keeps_pixels=True)
        return self._caches[purpose][1]


def _check_takes_scaling(slot: InputSpec, mean: Sequence[float], std: Sequence[float]) -> None:
    """Refuse to scale the pixels a second time, for an export that has its training data's scaling inside it."""
    takes_pixels = slot.quantized == InputQuantization("uint8", scale=1, zero=0)
    gives_pixels = not any(mean) and np.allclose(std or 1, 1 / image_files.WHITE, rtol=1e-3)
    if takes_pixels and not gives_pixels:
        raise InputError(
            f"The input {slot.info.name!r} takes the pixels' bytes. Leave out {Option.MEAN} and {Option.STD}."
        )


def _augmentation(changes: ImageChanges, cache: ImageCache, target: ImageInput) -> Augmentation:
    def read(positions: Array, generators: Sequence[np.random.Generator]) -> Array:
        def read_block(rows: slice) -> Array:
            # Each image is read alone, since beside one of 16 bits it would be floats, and round otherwise.
            originals = (cache.read(position)[0] for position in positions[rows, None])
            return np.stack(list(map(changes.apply, originals, generators[rows])))

        return target.convert(read_block, len(positions))

    def change(batch: Array, generators: Sequence[np.random.Generator]) -> Array:
        def read_block(rows: slice) -> Array:
            return np.stack(list(map(changes.apply, target.to_pixels(batch[rows]), generators[rows])))

        return target.convert(read_block, len(batch))

    amounts = ", ".join(f"{name}={amount:g}" for name, amount in asdict(changes).items())
    return Augmentation(read, change, f"augmentation ({amounts})")
