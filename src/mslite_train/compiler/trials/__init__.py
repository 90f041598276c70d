"""Builds a network for several sizes of its open axes, from which it can be told how it depends on them."""

from mslite_train.compiler.trials.exports import BATCHES, network_of
from mslite_train.compiler.trials.training import with_sizes

__all__ = ["BATCHES", "network_of", "with_sizes"]
