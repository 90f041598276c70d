"""The table of ONNX Runtime's own operators, which its optimizer and its model builder write into published models.

Their rules are in `fused_attention.py` and `fused_layers.py`.
"""

from __future__ import annotations

import onnx

from mslite_train.compiler.frontends.onnx import fused_attention, fused_layers
from mslite_train.compiler.frontends.onnx.call import Rule

DOMAIN = "com.microsoft"
RULES: dict[str, Rule] = fused_attention.RULES | fused_layers.RULES


def has_rule(node: onnx.NodeProto) -> bool:
    # ONNX Runtime has put one of its operators into the standard's domain.
    domain = "" if node.op_type == "SimplifiedLayerNormalization" else DOMAIN
    return node.op_type in RULES and node.domain == domain
