"""Makes a dilated 1-D convolution of what TensorFlow's converter may write in its place.

That is SPACE_TO_BATCH_ND, which deals the frames out to `dilation` sequences, a plain convolution of those, and
BATCH_TO_SPACE_ND. Each of the two is a reshape, a transpose and a reshape here, through which time cannot be followed.
"""

from __future__ import annotations

from dataclasses import replace

from mslite_train.compiler import ops
from mslite_train.compiler.ir import Graph, Shape, Value, rebuild, rewrite, scope

# These lead from (batch, time / dilation, dilation, channels) to (dilation, batch, time / dilation, channels) and back.
_TO_BATCH, _TO_TIME = (2, 0, 1, 3), (1, 2, 0, 3)


def with_dilated_convolutions(graph: Graph) -> Graph:
    def rule(y: Value, inputs: tuple[Value, ...]) -> Value | None:
        if y.op is not ops.reshape or not _is_transpose(inputs[0], _TO_TIME):
            return None
        result = _as_dilated(inputs[0].inputs[0])
        return result if result and result.shape == y.shape else None

    return rewrite(graph, rule)


def _is_transpose(y: Value, order: Shape) -> bool:
    return y.op is ops.transpose and y.attrs["order"] == order


def _as_dilated(dealt_result: Value) -> Value | None:
    """Return, as (batch, time, channels), what that value has as (dilation, batch, time / dilation, channels)."""
    nodes = []
    y = dealt_result
    while not _is_transpose(y, _TO_BATCH):
        if not _suits_any_dilation(y):
            return None
        nodes.append(y)
        y = y.inputs[0]
    batch_size, steps, dilation, channels = y.inputs[0].shape
    if y.inputs[0].op is not ops.reshape or dealt_result.shape[:2] != (dilation, batch_size):
        return None
    (x,) = y.inputs[0].inputs
    if x.shape != (batch_size, steps * dilation, channels):
        return None
    x = ops.unsqueeze(x, 1)
    for node in reversed(nodes):
        with scope(node.layer):
            if node.op is ops.conv:
                x = rebuild(node, [x, node.inputs[1]], window=replace(node.attrs["window"], dilations=(1, dilation)))
            elif node.op is not ops.reshape:
                x = rebuild(node, [x, *node.inputs[1:]])
    return ops.squeeze(x, 1)


def _suits_any_dilation(y: Value) -> bool:
    """Whether `y` keeps time and channels as its last axes, and is a plain convolution or treats all frames alike."""
    if not y.op or any(x.depends_on_inputs for x in y.inputs[1:]):
        return False
    if y.op is ops.reshape:
        return y.shape[-2:] == y.inputs[0].shape[-2:]
    if y.op is ops.conv:
        window: ops.Window = y.attrs["window"]
        is_plain = window.pads == window.unpadded().pads and window.strides == window.dilations == (1, 1)
        return is_plain and y.inputs[0].shape[1] == 1
    return y.op.elementwise and all(size == 1 for x in y.inputs[1:] for size in x.shape[:-1])
