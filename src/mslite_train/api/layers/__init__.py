"""`mt.layers`: Keras's common layers, with which a net is defined without another framework.

Nothing here computes. A net is written as the config of a .keras file (`config.py`), and the Keras frontend builds it
(`tracing.py`), which finds its shapes, its mistakes and the weights that have to be drawn (`initializers.py`).
"""

from typing import TYPE_CHECKING

from mslite_train.api.layers.kinds import *  # noqa: F403
from mslite_train.api.layers.layer import Input as Input
from mslite_train.api.layers.nets import Model as Model
from mslite_train.api.layers.nets import Sequential as Sequential
from mslite_train.api.layers.options import L1 as L1
from mslite_train.api.layers.options import L1L2 as L1L2
from mslite_train.api.layers.options import L2 as L2

if not TYPE_CHECKING:  # A type checker cannot follow a computed list, and needs none.
    from mslite_train.api.layers.kinds import KINDS

    __all__ = ["Input", "Sequential", "Model", *KINDS, "L1", "L2", "L1L2"]
