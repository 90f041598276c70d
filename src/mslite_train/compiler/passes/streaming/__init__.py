"""Turns a causal network over whole sequences into one that takes the next frames and its state, for `streaming=True`.

The source's graph, at its training length, says what has to be computed. `rules.py` follows the time axis through it,
and builds each node again for the frames of one call. `streams.py` has the bookkeeping, and creates the state.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from mslite_train.compiler.ir import Graph, Value, require
from mslite_train.compiler.ir.sizes import examples_of, is_dynamic
from mslite_train.compiler.ir.static import with_static_sizes
from mslite_train.compiler.passes.streaming.dilations import with_dilated_convolutions
from mslite_train.compiler.passes.streaming.rules import Follower
from mslite_train.compiler.passes.streaming.streams import TooFewFramesError
from mslite_train.errors import ModelError


class StreamingGraph(NamedTuple):
    graph: Graph  # Its state is as `passes/state.py` describes it.
    time_axes: Mapping[str, int]  # Of the inputs that have one, by name.
    warm_up_frames: int  # How many frames go in before each output is one that the whole sequence has too.


def streaming_graph(graph: Graph, batch: str | None, *, any_frames: bool) -> StreamingGraph:
    """Return the graph of one call, or raise a ModelError clause that names the layer which prevents it.

    A call takes as many frames as the strides along time multiply to. If that is one, `any_frames` makes it a dynamic
    dimension. Of the graph's own dimensions only `batch` stays dynamic.

    Time is the first axis along which a window or a recurrent layer runs, and along which the graph is causal.
    """
    attempts = [_attempt(graph, batch, time_axes, any_frames=any_frames) for time_axes in _candidate_time_axes(graph)]
    require(attempts, "its input has no axis besides the batch, so it has no frames to stream")
    along_time = [attempt.result for attempt in attempts if attempt.runs_along_time]
    results = along_time or [attempt.result for attempt in attempts]
    best = next((result for result in results if isinstance(result, StreamingGraph)), results[0])
    if isinstance(best, ModelError):
        raise best
    return best


class _Attempt(NamedTuple):
    result: StreamingGraph | ModelError
    runs_along_time: bool  # Whether a node has read several entries along the axis, which suggests that it is time.


def _attempt(
    graph: Graph, batch: str | None, time_axes: Mapping[str, int], *, any_frames: bool, frames: int = 1
) -> _Attempt:
    whole = with_static_sizes(graph, {name: size for name, size in graph.dimensions.examples.items() if name != batch})
    whole = with_dilated_convolutions(whole)
    if any_frames:
        frames = whole.dimensions.add("frames" if batch != "frames" else "time", 1)
    follower = Follower(whole, time_axes, frames)
    try:
        step = follower.follow()
    except TooFewFramesError as error:
        return _attempt(graph, batch, time_axes, any_frames=False, frames=error.needed)
    except ModelError as error:
        return _Attempt(error, follower.runs_along_time)
    return _Attempt(StreamingGraph(step, time_axes, follower.warm_up_frames), follower.runs_along_time)


def _candidate_time_axes(graph: Graph) -> list[dict[str, int]]:
    """Return each way in which the inputs may hold time, the likeliest first. A dynamic axis rules out the others."""
    main = max(graph.inputs, key=lambda x: (is_dynamic([x.shape[axis] for axis in _free_axes(graph, x)]), x.rank))
    axes = _free_axes(graph, main)
    if dynamic := [axis for axis in axes if is_dynamic(main.shape[axis])]:
        axes = dynamic
    axes.sort(key=lambda axis: examples_of(main.shape)[axis] == 1)
    candidates = []
    for axis in axes:
        length = main.shape[axis]
        time_axes = {}
        for x in graph.inputs:
            matching = [other for other in _free_axes(graph, x) if x.shape[other] == length]
            if axis in matching:
                time_axes[x.name] = axis
            elif matching and is_dynamic(length):
                time_axes[x.name] = matching[0]
        candidates.append(time_axes)
    return candidates


def _free_axes(graph: Graph, x: Value) -> list[int]:
    return [axis for axis in range(x.rank) if axis != graph.batch_axes.get(x.name)]
