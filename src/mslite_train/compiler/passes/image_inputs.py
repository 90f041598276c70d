"""Changes how a graph takes its images: as raw pixels, and with their channels last.

The new nodes are plain transposes and arithmetic, most of which an export's cleaning removes again.
"""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import replace

from mslite_train.compiler import ops
from mslite_train.compiler.ir import Array, Graph, Value, literal, rebuild, rewrite, scope
from mslite_train.compiler.ir.sizes import analysis

COLOR_CHANNELS = (1, 3)
_SCALING_LAYER = "pixel_scaling"
_WINDOW_OPS = (ops.conv, ops.conv_transpose, ops.max_pool, ops.average_pool)  # They have their channels last.


def _axis_after(y: Value, position: int, axis: int) -> int | None:
    """Return the axis of `y` that stands for an axis of its input, even if `y` mixes the entries along it."""
    assert y.op
    if "axes" in y.attrs and y.inputs[position].rank == y.rank:
        return axis
    return y.op.axis(y, position, axis)


def _follow(graph: Graph, axes: dict[Value, int]) -> dict[Value, int]:
    """Follow one axis of each of those values through the graph, as far as the next convolutions and pools."""
    for y in graph.values():
        if y in axes or y.op in _WINDOW_OPS:
            continue
        found = (_axis_after(y, position, axes[x]) for position, x in enumerate(y.inputs) if x in axes)
        if (axis := next((axis for axis in found if axis is not None), None)) is not None:
            axes[y] = axis
    return axes


@analysis()
def channel_axis_of(graph: Graph, x: Value) -> int | None:
    """Return the axis of the input `x` that holds channels, which is 1 or the last, or None if it shows none."""
    if x.rank < 3 or graph.batch_axes.get(x.name, 0) != 0:
        return None
    images = [y.inputs[0] for y in graph.values() if y.op in _WINDOW_OPS]
    for axis in (x.rank - 1, 1):
        reached = _follow(graph, {x: axis})
        if any(reached.get(image) == image.rank - 1 for image in images):
            return axis
    # A transpose of a single channel is a reshape, which hides where that axis went.
    return next((axis for axis in (3, 1) if x.rank == 4 and x.shape[axis] in COLOR_CHANNELS), None)


@analysis()
def channels_first_outputs(graph: Graph, ranks: Container[int]) -> list[str]:
    """Return the names of the outputs of those ranks that have a convolution's channels along axis 1."""
    channels = _follow(graph, {y: y.rank - 1 for y in graph.values() if y.op in _WINDOW_OPS})

    def has_channels_first(y: Value) -> bool:
        if y.rank == 4 and y.shape[1] == 1 and y.shape[3] != 1 and y not in channels:
            return True  # As above.
        return channels.get(y) == 1

    return [name for name, y in graph.outputs.items() if y.rank in ranks and has_channels_first(y)]


def channels_last_order(rank: int) -> tuple[int, ...]:
    """Return the transposition that moves axis 1 to the end."""
    return (0, *range(2, rank), 1)


def with_channels_last(graph: Graph, names: Container[str]) -> Graph:
    """Move axis 1 to the end in the inputs and outputs with those names."""
    moved = {
        x: replace(x, shape=tuple(x.shape[axis] for axis in channels_last_order(x.rank)))
        for x in graph.inputs
        if x.name in names
    }
    given = {x: ops.permute(new, ops.inverse_permutation(channels_last_order(x.rank))) for x, new in moved.items()}
    outputs = dict(rewrite(graph, given=given).outputs)
    for name, y in outputs.items():
        if name in names:
            outputs[name] = ops.permute(y, channels_last_order(y.rank))
    return replace(graph, inputs=tuple(moved.get(x, x) for x in graph.inputs), outputs=outputs)


def with_inputs_scaled(graph: Graph, scalings: Mapping[str, tuple[Array, Array]]) -> Graph:
    """Make the named inputs take `raw` in place of `(raw - center) / spread`, given each one's center and spread."""
    raw_inputs = {x: replace(x, attrs={}) for x in graph.inputs if x.name in scalings}
    given = {}
    for x, raw in raw_inputs.items():
        center, spread = scalings[x.name]
        with scope(_SCALING_LAYER):
            scaled = raw - literal(center, x.dtype) if center.any() else raw
            given[x] = scaled * literal(1 / spread, x.dtype) if (spread != 1).any() else scaled
    return replace(rewrite(graph, given=given), inputs=tuple(raw_inputs.get(x, x) for x in graph.inputs))


def with_scaling_in_filters(graph: Graph) -> Graph:
    """Fold the factor of `with_inputs_scaled` into the convolutions that read its result.

    The center stays a subtraction: a convolution pads with what the model takes for zero, and that is not black.
    """

    def rule(y: Value, inputs: tuple[Value, ...]) -> Value | None:
        if y.op is not ops.conv or inputs[0].op is not ops.multiply or inputs[0].layer != _SCALING_LAYER:
            return None
        (centred, factor), filters = inputs[0].inputs, inputs[1]
        if factor.data is None or filters.data is None or filters.quant_params:
            return None
        if factor.size > 1 and not factor.size == factor.shape[-1] == filters.shape[-1]:
            return None
        scaled = replace(filters, name=f"{filters.name}/{_SCALING_LAYER}", data=filters.data * factor.data.ravel())
        return rebuild(y, [centred, scaled])

    return rewrite(graph, rule)
