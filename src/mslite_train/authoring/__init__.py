"""From a model that another framework wrote to one that MindSpore Lite runs or trains."""

from mslite_train.authoring.optimizers import SGD, Adam
from mslite_train.authoring.sources import convert
from mslite_train.authoring.trainable import make_trainable

__all__ = ["SGD", "Adam", "convert", "make_trainable"]
