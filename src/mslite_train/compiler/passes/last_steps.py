"""Takes a recurrent layer's last step from its last state, where a source has `sequence[:, -1]`.

The layer then need not keep its whole sequence, nor get a gradient for it.
"""

from __future__ import annotations

from mslite_train.compiler import ops
from mslite_train.compiler.ir import Graph, Value, rebuild, rewrite, scope
from mslite_train.compiler.passes.axes import corresponding_axis


def with_last_steps_as_states(graph: Graph) -> Graph:
    if not any(y.op is ops.recurrent for y in graph.values()):
        return graph

    def rule(y: Value, inputs: tuple[Value, ...]) -> Value | None:
        position = _single_position(y, inputs)
        return None if position is None else _state_at(inputs[0], y.attrs["axes"][0], position)

    return rewrite(graph, rule)


def _single_position(y: Value, inputs: tuple[Value, ...]) -> int | None:
    """Return the position of the one entry that `y` takes along an axis, if that is what it does."""
    if y.op is ops.crop and y.attrs["sizes"] == (1,):
        (start,) = y.attrs["starts"]
        return start  # type: ignore[no-any-return]
    if (
        y.op is ops.take
        and y.attrs.get("frozen") is None
        and inputs[1].literal_data is not None
        and inputs[1].size == 1
    ):
        return int(inputs[1].literal_data.item())
    return None


def _state_at(x: Value, axis: int, position: int) -> Value | None:
    """Return the entry of `x` at that position, with its axis kept, if it is a layer's last hidden state."""
    if x.op is ops.recurrent:
        last = 0 if x.attrs["reverse"] else x.shape[0] - 1
        is_last_step = x.attrs["of"] == 0 and axis == 0 and position == last
        if not is_last_step or ops.RecurrentInputs.of(x.inputs).lengths:
            return None
        with scope(x.layer):
            return ops.unsqueeze(rebuild(x, x.inputs, of=1), 0)
    if x.op not in (ops.transpose, ops.reshape):
        return None
    (source,) = x.inputs
    source_axes = [other for other in range(source.rank) if corresponding_axis(x, 0, other) == axis]
    state = _state_at(source, source_axes[0], position) if source_axes else None
    if state is None:
        return None
    return (
        rebuild(x, [state])
        if x.op is ops.transpose
        else rebuild(x, [state], shape=ops.with_sizes(x.shape, [axis], [1]))
    )
