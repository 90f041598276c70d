"""The format that the runtime tags a computed tensor with.

It guesses the tag from the orders of transposes, whatever the data is, and its kernels for images refuse all but NHWC.
"""

from __future__ import annotations

from mslite_train.msfile.enums import Format
from mslite_train.msfile.shape_rules import Value
from mslite_train.msfile.structure import Node

# How many of the first inputs must be tagged NHWC.
IMAGE_INPUTS = {
    **dict.fromkeys(("Conv2DFusion", "Conv2DBackpropFilterFusion", "BatchNormGrad"), 2),
    **dict.fromkeys(("Conv2DBackpropInputFusion", "MaxPoolFusion", "AvgPoolFusion", "MaxPoolGrad", "AvgPoolGrad"), 1),
    "Conv2dTransposeFusion": 1,
}
BROADCASTING = {"AddFusion", "SubFusion", "MulFusion", "DivFusion", "RealDiv", "Maximum", "Minimum"}
_BY_ORDER = {(0, 2, 3, 1): Format.NHWC, (0, 3, 1, 2): Format.NCHW, (0, 2, 1): Format.NCHW}


def output_format(node: Node, inputs: list[Value]) -> int:
    """NHWC only where that is certain."""
    if node.op in BROADCASTING:
        first, second = inputs
        return (
            second.format
            if first.format == Format.NHWC or len(first.shape or ()) < len(second.shape or ())
            else first.format
        )
    if node.op == "Transpose" and inputs[1].data is not None:
        return _BY_ORDER.get(tuple(inputs[1].data.ravel().tolist()), inputs[0].format)
    return Format.NHWC if node.op in IMAGE_INPUTS or not inputs else inputs[0].format
