"""Datasets that read raw files, for `fit`, `evaluate`, `predict` and `calibration=`."""

from mslite_train.data.audio_dataset import audio
from mslite_train.data.dataset import Dataset
from mslite_train.data.image_dataset import images
from mslite_train.data.table_dataset import table

__all__ = ["Dataset", "audio", "images", "table"]
