"""Training."""

from __future__ import annotations

from mslite_train.engine.stepper import Stepper


class TrainModel(Stepper):
    """A training model, from the path or the bytes of a .ms file.

    A node with one of `loss_names` in its name is part of the loss. The default suits the files that MindSpore
    and this package write.
    """
