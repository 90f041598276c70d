"""Builds a network at several sizes of its dynamic dimensions, to find out how it depends on them.

A graph has static shapes only. To get a file that takes any sequence length, say, the source is built for a few
lengths. A backend then compares those *probe builds*, and fits a formula to each number that differs between them.
`training` chooses the sizes for a training file, and `exports` those for its exports.
"""

from mslite_train.compiler.size_probes.exports import PROBE_BATCH_SIZES, probe_network
from mslite_train.compiler.size_probes.training import with_dynamic_sizes

__all__ = ["PROBE_BATCH_SIZES", "probe_network", "with_dynamic_sizes"]
