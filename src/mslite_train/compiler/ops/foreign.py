"""The opaque operator: a node of a .ms source that has no equivalent in the operator table.

It is carried through the compiler unchanged, and only the .ms backend can write it.
"""

from __future__ import annotations

from mslite_train.compiler.ir import Op, Value


def _batch_axis(y: Value, position: int, axis: int) -> int | None:
    """MindSpore Lite's operators keep the batch in axis 0, unless their `axis` attribute makes them work along it."""
    if axis != 0 or not y.inputs[position].depends_on_inputs:
        return None
    works_along_batch = y.attrs["node"].attrs.get("axis") in (0, (0,))
    return None if works_along_batch else 0


# Attributes:
#   node       the node, as read from the file
#   tensors    the file's tensors for the node's inputs and outputs
#   positions  which of the node's inputs are this value's inputs; the others are constants
#   output     which of the node's outputs this value is
native = Op("native", lambda *inputs, shape, dtype, **_: (shape, dtype), compute=None, axis=_batch_axis)
