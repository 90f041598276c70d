"""Sources that carry state from call to call: in TFLite's variables and fused layers, or from an output to an input.

The network that is stored for exports is one call, with its state as `passes/state.py` describes it. What trains and
predicts has no state: a sample is a sequence of calls, and starts from the initial state.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from mslite_train.arguments import check_integer, format_items, suggest_names
from mslite_train.compiler import ops
from mslite_train.compiler.frontends.source import Source
from mslite_train.compiler.frontends.stored_network import Network
from mslite_train.compiler.ir import Graph, Role, Shape, literal, require, rewrite
from mslite_train.compiler.ir.sizes import are_equal
from mslite_train.compiler.passes import state
from mslite_train.errors import InputError, InputTypeError, Option

InputShapes = Mapping[str, Sequence[int]] | None


@dataclass(frozen=True)
class Calls:
    """The calls of the source that make up a sample. Without a `count`, a sample is one call as it is."""

    count: int | None = None
    # By input, the axis along which the calls' frames follow each other. Without any, calls get a new axis.
    time_axes: Mapping[str, int] = field(default_factory=dict)


def parse_state(argument: object) -> dict[str, str]:
    """Check the argument `state` of `make_trainable`."""
    if argument is None:
        return {}
    if not isinstance(argument, Mapping) or not all(
        isinstance(name, str) for pair in argument.items() for name in pair
    ):
        raise InputTypeError(f"state must be a dict that has an output's name for an input's name, got {argument!r}.")
    if len(set(argument.values())) < len(argument):
        raise InputError(f"state needs an output of its own for each input, got {argument!r}.")
    return dict(argument)


def with_state_ports(source: Source, pairs: Mapping[str, str]) -> Source:
    """Return a source in which each of those inputs is state, and gets its next value from the named output."""
    for name in pairs:
        if name not in source.shapes:
            raise InputError(f"{Option.STATE} names {name!r}, which is no input. {suggest_names(name, source.shapes)}")
    if pairs and source.shapes.keys() <= {*pairs, *source.state}:
        raise InputError(f"{Option.STATE} names all inputs, and leaves none for the samples.")

    def build(shapes: Mapping[str, Shape]) -> Graph:
        graph = source.build(shapes)
        for name in pairs.values():
            if name not in graph.outputs:
                advice = suggest_names(name, graph.outputs)
                raise InputError(f"{Option.STATE} names {name!r}, which is no output. {advice}")
        marked = {x: replace(x, attrs={**x.attrs, state.NEXT: pairs[x.name]}) for x in graph.inputs if x.name in pairs}
        return rewrite(graph, given=marked)

    return replace(source, build=build, state=(*source.state, *pairs)) if pairs else source


def split_into_calls(source: Source, input_shapes: InputShapes, count: int | None = None) -> tuple[InputShapes, Calls]:
    """Return the input shapes for one call, and the calls of a sample. `count` is the argument `calls`.

    A source with state keeps its static sizes. A multiple of one in `input_shapes` means as many calls.
    """
    if count is not None:
        count = check_integer("calls", count, 1)
        if not (source.state or source.has_stateful_layers):
            raise InputError(
                f"{Option.CALLS} is for a model with state, and this one has no variables. If an output goes back into "
                f"an input, name them in {Option.STATE}. The inputs are {format_items(source.shapes)}."
            )
    if not source.state or not isinstance(input_shapes, Mapping):
        return input_shapes, Calls(count)
    shapes = dict(input_shapes)
    time_axes: dict[str, int] = {}
    for name, shape in input_shapes.items():
        declared = source.shapes.get(name, ())
        if not isinstance(shape, Sequence) or len(shape) != len(declared):
            continue  # `NetworkBuilder` says what is wrong.
        sizes = [check_integer(f"A size of {name!r}", size, 1) for size in shape]
        for axis, size in enumerate(sizes):
            if source.is_dynamic(name, axis) or size == declared[axis]:
                continue
            sizes[axis] = declared[axis]
            if axis == 0 or name in source.state:  # The batch size has an argument of its own.
                continue
            if (
                size % declared[axis]
                or name in time_axes
                or (count and (not time_axes or count * declared[axis] != size))
            ):
                raise InputError(
                    f"The model has state, so each call takes {name!r} in the shape {declared}, not {tuple(shape)}. "
                    f"For a sequence, pass either a multiple of its frames in {Option.INPUT_SHAPES}, or {Option.CALLS}."
                )
            time_axes[name] = axis
            count = size // declared[axis]
        shapes[name] = sizes
    return shapes, Calls(count, time_axes)


def with_all_state(graph: Graph, source: Source, calls: Calls) -> Graph:
    """Return the graph of one call, with its state checked and behind its other inputs and outputs.

    A fused LSTM that reads several steps in a call mostly gets whole sequences, and its app resets it between them. So
    its state counts only if a sample has several calls.
    """
    if source.has_stateful_layers:
        takes_one_step = any(y.op is ops.recurrent and y.inputs[0].shape[0] == 1 for y in graph.values())
        if takes_one_step or calls.count:
            graph = state.with_recurrent_state(graph)
    for x in state.state_inputs(graph):
        y = graph.outputs[x.attrs[state.NEXT]]
        require(
            x.dtype == y.dtype and are_equal(x.shape, y.shape),
            f"its state {x.name!r} is {x.dtype}{list(x.shape)}, and its next value {y.dtype}{list(y.shape)}",
        )
    return state.with_state_last(graph)


def for_samples(graph: Graph, calls: Calls) -> Graph:
    """Return the graph without state that computes a sample."""
    return state.over_calls(graph, calls.count, calls.time_axes) if calls.count else state.first_call(graph)


def network_for_samples(network: Network, calls: Calls) -> Network:
    if not state.state_inputs(network.graph):
        return network
    graph = for_samples(network.graph, calls)
    ranks = {x.name: x.rank for x in network.graph.inputs}
    dynamic_axes = {}
    for x in graph.inputs:
        names = list(network.dynamic_axes[x.name])
        if x.rank > ranks[x.name]:
            names.insert(graph.batch_axes[x.name] + 1, None)
        dynamic_axes[x.name] = tuple(names)
    return replace(network, graph=graph, dynamic_axes=dynamic_axes)


def with_only_weights(graph: Graph, names: Collection[str]) -> Graph:
    """Make a literal of each weight but those. One that feeds only the next state is not in a file for one call."""
    weights = graph.constants(Role.PARAMETER, Role.STATISTIC, Role.BUFFER).values()
    literals = {x: literal(x.data) for x in weights if x.name not in names and x.data is not None}
    return rewrite(graph, given=literals) if literals and state.state_inputs(graph) else graph


def first_call_warnings(graph: Graph, calls: Calls) -> list[str]:
    if calls.count or not state.state_inputs(graph):
        return []
    return [
        "The model keeps state from call to call, and here each sample is a first call. For sequences, train with "
        f"{Option.CALLS}, or give the time axis a multiple of its frames in {Option.INPUT_SHAPES}."
    ]
