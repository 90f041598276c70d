"""Turns the data that users pass to `fit` and `evaluate` into the batches that a training graph takes."""
