"""The dataset of a folder of images."""

from __future__ import annotations

from collections.abc import Sequence

from mslite_train.data import image_files, splits
from mslite_train.data.binding import Binding
from mslite_train.data.dataset import Samples
from mslite_train.data.folder_dataset import FolderDataset, samples_of_files


class ImageDataset(FolderDataset):
    def __init__(self, paths: Sequence[str]) -> None:
        super().__init__(paths, image_files.IMAGE_FILES)

    @property
    def sample_shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    def _read(self, binding: Binding, purpose: splits.Purpose) -> Samples:
        slot = binding.single_input("Images")
        files, labels = self._files_and_labels(binding, purpose)
        if slot.info.dtype.kind == "f" and not (binding.metadata.mean or binding.metadata.std):
            binding.update_metadata(std=(1.0,))  # An export for raw pixels has to know the scaling.
        pixels = image_files.read_images(files, slot, binding.metadata.mean, binding.metadata.std)
        return samples_of_files(binding, files, pixels, labels)
