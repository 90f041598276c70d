"""Datasets that read raw files, for `fit`, `evaluate`, `predict` and `calibration=`."""

from mslite_train.data.dataset import Dataset

__all__ = ["Dataset"]
