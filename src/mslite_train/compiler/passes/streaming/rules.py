"""Follows the time axis through a graph over whole sequences, and builds each node again for the frames of one call.

A value that depends on the frames becomes one of two things. With a time axis it is a `Stream`. Without one, such as a
recurrent layer's last state, it is a *summary*: what the whole sequence would give if it ended with the call.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import NoReturn

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.ir import FLOAT, Graph, Op, Value, ancestors, evaluate, rebuild, scope
from mslite_train.compiler.passes.batch import BatchLayout, SampleMixingError, batch_layout_of, batch_size_of
from mslite_train.compiler.passes.state import NewState
from mslite_train.compiler.passes.streaming.streams import Stream, Streams
from mslite_train.errors import ModelError

_WINDOW_OPS = (ops.conv, ops.max_pool, ops.average_pool)
_MIXES_FRAMES = "combines frames in another way than a causal convolution, pool or recurrent layer does"
_READS_SUMMARY = "is not causal: it reads a result of the whole sequence"
_READS_BACKWARDS = "is not causal: it reads the sequence backwards"


def _refuse(layer: str, what: str) -> NoReturn:
    raise ModelError(f"its layer {layer!r} {what}, so it cannot be streamed")


def _label(y: Value) -> str:
    """Return the name of the layer. Only its weights' names tell that it is one direction of Keras's Bidirectional."""
    assert y.op
    if y.op is ops.recurrent:
        for weights in ancestors([ops.RecurrentInputs.of(y.inputs).input_weights]):
            if not weights.op and f"/{y.layer}/" in weights.name:
                return weights.name.partition(f"/{y.layer}/")[0] + f"/{y.layer}"
    return y.layer or y.name or y.op.name


class Follower:
    """Builds the graph of one call, which takes `frames` frames along the `time_axes` of the inputs of `graph`."""

    def __init__(self, graph: Graph, time_axes: Mapping[str, int], frames: int) -> None:
        self.runs_along_time = False  # Whether it has met a node that reads several entries along the time axes.
        self.warm_up_frames = 0
        self._graph = graph
        self._batch_size = batch_size_of(graph)
        self._batch_layouts = {
            x: BatchLayout(graph.batch_axes[x.name]) for x in graph.inputs if x.name in graph.batch_axes
        }
        self._tools = Streams(NewState(graph), frames, self._batch_size)
        self._streams: dict[Value, Stream] = {}
        self._summaries: dict[Value, Value] = {}
        self._recurrent_results: dict[Hashable, tuple[Stream, list[Value]]] = {}
        for x in graph.inputs:
            if (axis := time_axes.get(x.name)) is not None:
                self._training_length = x.shape[axis]
                entries = replace(x, shape=ops.with_sizes(x.shape, [axis], [frames]))
                self._streams[x] = Stream(entries, BatchLayout(axis), self._batch_axis(x), x.shape[axis])

    def follow(self) -> Graph:
        graph = self._graph
        for y in graph.values():
            if any(x in self._batch_layouts for x in y.inputs):
                with contextlib.suppress(SampleMixingError):
                    self._batch_layouts[y] = batch_layout_of(y, self._batch_layouts, self._batch_size)
            if not any(x in self._streams or x in self._summaries for x in y.inputs):
                continue
            with scope(_label(y)):
                result = self._rebuild(y)
            if isinstance(result, Stream):
                self._streams[y] = replace(result, batch_axis=self._batch_axis(y))
                result = result.entries
            else:
                self._summaries[y] = result
            if result.op and not result.name:
                result.name = y.name
        inputs = tuple(self._streams[x].entries if x in self._streams else x for x in graph.inputs)
        outputs = {name: self._output(y) for name, y in graph.outputs.items()}
        return self._tools.state.added_to(replace(graph, inputs=inputs, outputs=outputs, masks={}))

    def _batch_axis(self, y: Value) -> int | None:
        layout = self._batch_layouts.get(y)
        return layout.axis if layout and y.shape[layout.axis] == self._batch_size else None

    def _output(self, y: Value) -> Value:
        if y not in self._streams:
            return self._summaries.get(y, y)
        with scope(y.layer):
            stream = self._without_padding(y, self._streams[y])
        if stream.length == 1:
            self._check_reaches_end(y, stream)
        self._check_is_causal(stream)
        self.warm_up_frames = max(self.warm_up_frames, stream.start * stream.period)
        return stream.entries

    def _check_is_causal(self, stream: Stream) -> None:
        if stream.lookahead:
            raise ModelError(
                f"its layer {stream.lookahead_layer!r} is not causal: it pads the end of the sequence, in place of "
                "later frames. To stream it, pad only the beginning"
            )

    def _check_reaches_end(self, y: Value, stream: Stream) -> None:
        """Only the last entry of a sequence means something in a stream, where it is the newest."""
        self._check_is_causal(stream)
        if stream.start + stream.length < self._training_length // stream.period:
            raise ModelError(
                f"its layer {_label(y)!r} picks a fixed frame, so it cannot be streamed. If that is a step of a loop, "
                "start from the Keras file, or from an ONNX file that has the operator GRU, LSTM or RNN"
            )

    def _rebuild(self, y: Value) -> Stream | Value:
        assert y.op
        streams = [self._streams[x] for x in y.inputs if x in self._streams]
        has_summaries = any(x in self._summaries for x in y.inputs)
        if y.op is ops.recurrent and has_summaries:
            _refuse(_label(y), _READS_SUMMARY)
        rule = _TIME_RULES.get(y.op)
        if streams and not has_summaries:
            result = rule(self, y) if rule else None
            if result := result or self._for_each_entry(y):
                return result
        if any(stream.length > 1 for stream in streams):
            reads_summary = has_summaries or any(stream.length == 1 for stream in streams)
            _refuse(_label(y), _READS_SUMMARY if reads_summary else _MIXES_FRAMES)
        return rebuild(y, [self._as_summary(y, x) for x in y.inputs])

    def _as_summary(self, y: Value, x: Value) -> Value:
        """Return the input `x` of `y`. If it is a stream of one entry, that is the call's last one."""
        if x not in self._streams:
            return self._summaries.get(x, x)
        stream = self._without_padding(y, self._streams[x])
        self._check_reaches_end(y, stream)
        self._check_has_own_axis(y, stream)
        return ops.narrow(stream.entries, stream.time.axis, self._tools.count(stream) - 1, 1)

    def _has_own_axis(self, stream: Stream) -> bool:
        return stream.entries.shape[stream.time.axis] == self._tools.count(stream) and stream.time.width == 1

    def _check_has_own_axis(self, y: Value, stream: Stream) -> None:
        if not self._has_own_axis(stream):
            _refuse(_label(y), "works along an axis into which time is flattened")

    def _without_padding(self, y: Value, stream: Stream) -> Stream:
        if stream.padding:
            self._check_has_own_axis(y, stream)
        return self._tools.without_padding(stream)

    def _aligned(self, y: Value, values: Sequence[Value]) -> dict[Value, Stream]:
        """Return the streams among those inputs of `y`, delayed so that each call gives the same entries of all."""
        streams = {x: self._without_padding(y, self._streams[x]) for x in values if x in self._streams}
        if len({(stream.length, stream.period) for stream in streams.values()}) > 1:
            _refuse(_label(y), "joins sequences of different lengths or frame rates")
        start = max(stream.start for stream in streams.values())
        furthest = max(streams.values(), key=lambda stream: stream.lookahead)
        for x, stream in streams.items():
            if stream.start < start:
                self._check_has_own_axis(y, stream)
                self.runs_along_time = True
            delayed = self._tools.delayed(stream, start)
            streams[x] = replace(delayed, lookahead=furthest.lookahead, lookahead_layer=furthest.lookahead_layer)
        return streams

    def _for_each_entry(self, y: Value) -> Stream | None:
        """Return the stream of a node that computes each entry from the same entry of its inputs, or else None."""
        assert y.op
        streams = {x: self._streams[x] for x in y.inputs if x in self._streams}
        first, stream = next(iter(streams.items()))
        if y.op is ops.reshape and stream.length == 1 and y.op.axis(y, 0, stream.time.axis) is None:
            return None  # Any axis of size one could be time.
        try:
            time = batch_layout_of(y, {x: other.time for x, other in streams.items()}, stream.length)
        except SampleMixingError:
            return None
        fill = _fill_after(y, stream.fill) if stream.padding and y.shape[time.axis] == stream.length else None
        if fill is None:
            streams = self._aligned(y, y.inputs)
            stream = streams[first]
        size = y.shape[time.axis] // stream.length * self._tools.count(stream)
        inputs = [
            streams[x].entries if x in streams else _for_call(y, position, time.axis, size)
            for position, x in enumerate(y.inputs)
        ]
        attrs = {"shape": ops.with_sizes(y.shape, [time.axis], [size])} if "shape" in y.attrs else {}
        return replace(stream, entries=rebuild(y, inputs, **attrs), time=time, fill=fill or 0.0)

    def _along_time(self, y: Value, axes: Sequence[int]) -> Stream | None:
        """Return the stream of the first input of `y`, if it is the only one and one of those axes is its time."""
        stream = self._streams.get(y.inputs[0])
        if not stream or stream.time.axis not in axes or any(x in self._streams for x in y.inputs[1:]):
            return None
        self._check_has_own_axis(y, stream)
        return stream

    def _padded(self, y: Value, stream: Stream, before: int, after: int, fill: float) -> Stream:
        if before:
            if stream.fill != fill:
                stream = self._tools.without_padding(stream)
            stream = replace(stream, padding=stream.padding + before, fill=fill)
        if after:
            layer = stream.lookahead_layer if stream.lookahead else _label(y)
            stream = replace(stream, lookahead=stream.lookahead + after, lookahead_layer=layer)
        return replace(stream, length=stream.length + before + after)

    def window(self, y: Value) -> Stream | None:
        if not (stream := self._along_time(y, (1, 2))):
            return None
        window: ops.Window = y.attrs["window"]
        index = stream.time.axis - 1
        span, stride = window.spans[index], window.strides[index]
        before, after = window.pads[index]
        self.runs_along_time |= span > 1 or stride > 1
        # A window that ends within its own stride reads no later frames. Its padding only completes the last stride.
        looks_ahead = span - before > stride or after >= stride or stream.lookahead
        padded = self._padded(y, stream, before, after if looks_ahead else 0, -np.inf if y.op is ops.max_pool else 0.0)
        if y.op is ops.average_pool and before:
            self._check_is_causal(padded)
            _refuse(_label(y), "leaves its padding out of its averages")
        result = self._tools.windows(padded, span, stride)
        pads = tuple((0, 0) if other == index else pair for other, pair in enumerate(window.pads))
        entries = rebuild(y, [result.entries, *y.inputs[1:]], window=replace(window, pads=pads, same=False))
        return replace(result, entries=entries, length=y.shape[stream.time.axis])

    def spectrogram(self, y: Value) -> Stream | None:
        """The frames take the place of the samples, so time stays along the same axis."""
        if not (stream := self._along_time(y, [y.inputs[0].rank - 1])):
            return None
        self.runs_along_time = True
        result = self._tools.windows(stream, y.inputs[1].size, y.attrs["stride"])
        return replace(result, entries=rebuild(y, [result.entries, *y.inputs[1:]]))

    def pad(self, y: Value) -> Stream | None:
        if not (stream := self._along_time(y, y.attrs["axes"])):
            return None
        widths = dict(zip(y.attrs["axes"], zip(y.attrs["before"], y.attrs["after"], strict=True), strict=True))
        before, after = widths.pop(stream.time.axis)
        stream = self._padded(y, stream, before, after, y.attrs["fill"])
        if any(map(any, widths.values())) and stream.fill != y.attrs["fill"]:
            stream = self._tools.without_padding(stream)
        return replace(stream, entries=ops.pad_or_crop(stream.entries, widths, y.attrs["fill"]))

    def concat(self, y: Value) -> Stream | None:
        """Constants that are joined to a sequence along time are its padding."""
        positions = [position for position, x in enumerate(y.inputs) if x in self._streams]
        stream = self._streams[y.inputs[positions[0]]]
        axis = stream.time.axis
        before, after = y.inputs[: positions[0]], y.inputs[positions[0] + 1 :]
        if y.attrs["axes"] != (axis,) or any(x.fill_value is None for x in (*before, *after)):
            return None
        self._check_has_own_axis(y, stream)
        for x in reversed(before):
            stream = self._padded(y, stream, x.shape[axis], 0, x.fill_value or 0.0)
        return self._padded(y, stream, 0, sum(x.shape[axis] for x in after), 0.0)

    def crop(self, y: Value) -> Stream | None:
        if not (stream := self._along_time(y, y.attrs["axes"])):
            return None
        for axis, start, size in zip(y.attrs["axes"], y.attrs["starts"], y.attrs["sizes"], strict=True):
            if axis == stream.time.axis:
                stream = _cropped(stream, start, size)
            else:
                stream = replace(stream, entries=ops.narrow(stream.entries, axis, start, size))
        return stream

    def take(self, y: Value) -> Stream | None:
        """Ascending indices at equal distances are a slice with a step."""
        indices = y.inputs[1].literal_data
        if indices is None or indices.ndim != 1 or not (stream := self._along_time(y, y.attrs["axes"])):
            return None
        steps = set(np.diff(indices).tolist()) or {1}
        if min(steps) < 0:
            _refuse(_label(y), _READS_BACKWARDS)
        if len(steps) > 1 or 0 in steps or indices[0] < 0:
            return None
        first, last = int(indices[0]), int(indices[-1])
        step = steps.pop()
        result = self._tools.windows(_cropped(stream, first, last + 1 - first), 1, step)
        if step == 1:
            return result
        return replace(result, entries=ops.slice_axis(result.entries, stream.time.axis, slice(None, None, step)))

    def reshape(self, y: Value) -> Stream | None:
        """A reshape that stacks neighbouring frames, from (time, ...) to (time / k, k, ...), is a window."""
        (x,) = y.inputs
        stream = self._streams[x]
        axis = stream.time.axis
        if y.rank <= axis or y.shape[:axis] != x.shape[:axis] or not self._has_own_axis(stream):
            return None
        length = y.shape[axis]
        if not isinstance(length, int) or not 1 < length < stream.length or stream.length % length:
            return None
        self.runs_along_time = True
        result = self._tools.windows(stream, stream.length // length, stream.length // length)
        shape = ops.with_sizes(y.shape, [axis], [self._tools.count(result)])
        return replace(result, entries=ops.view(result.entries, *shape))

    def cumsum(self, y: Value) -> Stream | None:
        if y.attrs["reverse"] or not (stream := self._along_time(y, y.attrs["axes"])):
            return None
        self.runs_along_time = True
        stream = self._tools.without_padding(stream)
        axis, entries = stream.time.axis, stream.entries
        if stream.start:
            entries = ops.where(self._tools.has_started(stream), entries, 0)
        total = self._tools.state.add(ops.with_sizes(entries.shape, [axis], [1]), entries.dtype, stream.batch_axis)
        sums = rebuild(y, [entries]) + total
        self._tools.state.set_next(total, ops.narrow(sums, axis, self._tools.count(stream) - 1, 1))
        return replace(stream, entries=sums)

    def recurrent(self, y: Value) -> Stream | Value | None:
        stream = self._streams.get(y.inputs[0])
        if not stream or stream.time.axis != 0:
            return None
        self.runs_along_time = True
        key = ops.node_key(y, y.inputs)
        if key not in self._recurrent_results:
            self._recurrent_results[key] = self._recurrent_layer(y)
        stream, results = self._recurrent_results[key]
        if y.attrs["of"] == 0:
            return replace(stream, entries=results[0])
        self._check_reaches_end(y, stream)
        return results[int(y.attrs["of"])]

    def _recurrent_layer(self, y: Value) -> tuple[Stream, list[Value]]:
        """Return the stream of the layer's input, and the layer's results."""
        cell, inputs = ops.cell_of(y), ops.RecurrentInputs.of(y.inputs)
        if cell.reverse:
            _refuse(_label(y), _READS_BACKWARDS)
        if inputs.lengths:
            _refuse(_label(y), "needs the lengths of the sequences")
        has_own_mask = not inputs.mask or inputs.mask in self._streams
        if not has_own_mask or any(x in self._streams for x in y.inputs[1:] if x is not inputs.mask):
            _refuse(_label(y), _MIXES_FRAMES)
        streams = self._aligned(y, y.inputs)
        stream = streams[inputs.x]
        self._check_has_own_axis(y, stream)
        mask = streams[inputs.mask].entries if inputs.mask else None
        if stream.start:  # The warm-up must leave the states as they are.
            has_started = ops.squeeze(self._tools.has_started(stream), 2)
            mask = ops.minimum(mask, has_started) if mask else has_started
        batch_axis = 0 if stream.batch_axis == 1 else None
        return stream, self._tools.state.recurrent_layer(cell, inputs._replace(x=stream.entries, mask=mask), batch_axis)


# The rules for nodes that may work along time. Each returns None for a node that does not, or not in a way it knows.
_TIME_RULES: dict[Op, Callable[[Follower, Value], Stream | Value | None]] = {
    **dict.fromkeys(_WINDOW_OPS, Follower.window),
    ops.spectrogram: Follower.spectrogram,
    ops.pad: Follower.pad,
    ops.concat: Follower.concat,
    ops.crop: Follower.crop,
    ops.take: Follower.take,
    ops.reshape: Follower.reshape,
    ops.cumsum: Follower.cumsum,
    ops.recurrent: Follower.recurrent,
}


def _cropped(stream: Stream, start: int, size: int) -> Stream:
    """A crop along time computes nothing. It only says which of the entries count."""
    dropped_at_end = stream.length - start - size
    lookahead = min(max(stream.lookahead - dropped_at_end, 0), size)
    return replace(
        stream,
        length=size,
        start=stream.start + max(start - stream.padding, 0),
        padding=max(stream.padding - start, 0),
        lookahead=lookahead,
    )


def _fill_after(y: Value, fill: float) -> float | None:
    """Return what `y` makes of padding with that number in its one computed input, if that is one number again."""
    assert y.op
    if y.op in (ops.reshape, ops.transpose, ops.crop):
        return fill
    computed = [x for x in y.inputs if x.depends_on_inputs]
    constants = [x for x in y.inputs if not x.depends_on_inputs]
    if (
        not y.op.elementwise
        or y.dtype != FLOAT
        or len(computed) > 1
        or any(x.data is None or x.size > 1 for x in constants)
    ):
        return None
    return float(evaluate([y], {computed[0]: np.full((1,), fill, computed[0].dtype)})[0].item())


def _for_call(y: Value, position: int, time_axis: int, size: int) -> Value:
    """Return an input of `y` that is no stream, with `size` entries if it has one for each entry of `y`."""
    assert y.op
    x = y.inputs[position]
    for axis, length in enumerate(x.shape):
        if y.op.axis(y, position, axis) != time_axis or length == 0:
            continue
        if length == 1 and (y.op.elementwise or y.op in (ops.matmul, ops.attention)):
            continue
        if not _is_constant_along(x, axis):
            _refuse(_label(y), "has another constant for each frame, such as a position's encoding")
        first = x.inputs[0] if x.op is ops.broadcast and x.inputs[0].shape[axis] == 1 else ops.narrow(x, axis, 0, 1)
        x = ops.expand(first, ops.with_sizes(x.shape, [axis], [size]))
    return x


def _is_constant_along(x: Value, axis: int) -> bool:
    if x.shape[axis] == 1 or x.fill_value is not None:
        return True
    if x.data is not None:
        return bool((x.data == x.data.take([0], axis)).all())
    if x.op is ops.transpose:
        return _is_constant_along(x.inputs[0], x.attrs["order"][axis])
    return x.op is ops.broadcast and _is_constant_along(x.inputs[0], axis)
