"""Says which composites an export keeps whole, because ONNX has an operator for them."""

from __future__ import annotations

from mslite_train.compiler.ir import Value


def keeps(y: Value, quantize: object) -> bool:
    """Whether the composite `y` stays one node, given the export's option `quantize`."""
    return False
