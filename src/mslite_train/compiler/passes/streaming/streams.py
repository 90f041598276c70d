"""How a tensor of a whole sequence arrives piece by piece, and the state that keeps its earlier pieces.

An *entry* is one index along a tensor's time axis. Each call gives a tensor's next entries, and an entry's *position*
counts those that all calls have given before it. An entry comes as soon as the frames that it reads have come. So
behind a convolution without padding, the first positions hold nothing that the whole sequence has: its *warm-up*.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from mslite_train.compiler import ops
from mslite_train.compiler.ir import FLOAT, Value
from mslite_train.compiler.ir.sizes import example_of
from mslite_train.compiler.passes.batch import BatchLayout
from mslite_train.compiler.passes.state import NewState


class TooFewFramesError(Exception):
    """A stride along time needs each call to take more frames."""

    def __init__(self, needed: int) -> None:
        self.needed = needed


@dataclass(frozen=True)
class Stream:
    """A tensor with a time axis. Entry `i` of the whole sequence has the position `i + start - padding`."""

    entries: Value  # Those of one call.
    time: BatchLayout  # Where they lie in the tensor, which is described as for the samples of a batch.
    batch_axis: int | None  # It is None if the samples share an axis with something else.
    length: int  # The entries of the whole sequence at the training length, with its padding.
    period: int = 1  # The input's frames for each entry.
    start: int = 0  # The position of the first entry that is neither warm-up nor padding.
    # The whole sequence begins with this many entries of `fill`. They are left for the next window to put in its state.
    padding: int = 0
    fill: float = 0.0
    # The whole sequence ends with this many entries that read padding in place of later frames, which that layer added.
    lookahead: int = 0
    lookahead_layer: str = ""


class Streams:
    """Operations on the streams of one graph, whose calls take `frames` frames. `state` collects what they keep."""

    def __init__(self, state: NewState, frames: int, batch_size: int) -> None:
        self.state = state
        self._frames = frames
        self._batch_size = batch_size
        self._histories: dict[tuple[Value, int], Value] = {}
        self._ones: dict[int, Value] = {}

    def count(self, stream: Stream) -> int:
        """Return the number of entries in each call."""
        return self._frames // stream.period

    def windows(self, stream: Stream, span: int, stride: int) -> Stream:
        """Return the stream of a layer with such a window, but with the layer's input in place of its entries.

        That input has just what the call's windows cover, so the layer needs no padding along time.
        """
        period = stream.period * stride
        if example_of(self._frames) % period:
            raise TooFewFramesError(math.lcm(example_of(self._frames), period))
        axis = stream.time.axis
        first_window_end = stream.start - stream.padding + span - 1
        start = max(first_window_end // stride, 0)
        # How far the call's first window begins before its first entry. A stride may also skip entries.
        reach = start * stride + stream.padding - stream.start
        history = max(reach, 0)
        covered = self._with_history(stream.entries, axis, stream.batch_axis, history)
        if stream.padding and (stream.start or stream.fill):  # Otherwise the state's first zeros are the padding.
            covered = ops.where(self.has_started(stream, history), covered, stream.fill)
        covered = ops.narrow(covered, axis, history - reach, (self._frames // period - 1) * stride + span)
        length = (stream.length - span) // stride + 1
        causal_length = max((stream.length - stream.lookahead - span) // stride + 1, 0)
        return replace(
            stream,
            entries=covered,
            length=length,
            period=period,
            start=start,
            padding=0,
            fill=0.0,
            lookahead=length - causal_length,
        )

    def without_padding(self, stream: Stream) -> Stream:
        """Return the stream with its padding among its entries, which delays the others."""
        return self.windows(stream, 1, 1) if stream.padding else stream

    def delayed(self, stream: Stream, start: int) -> Stream:
        """Return a stream without padding at later positions, so that it has that `start`."""
        axis = stream.time.axis
        entries = self._with_history(stream.entries, axis, stream.batch_axis, start - stream.start)
        if start > stream.start:
            entries = ops.narrow(entries, axis, 0, self.count(stream))
        return replace(stream, entries=entries, start=start)

    def has_started(self, stream: Stream, history: int = 0) -> Value:
        """Return whether each of the call's entries, and `history` before them, is past the warm-up.

        The result broadcasts to the entries. It is a stream of ones that is delayed, since the state starts as zeros.
        """
        count = self.count(stream)
        ones = self._ones.setdefault(stream.period, ops.full((self._batch_size, count), 1, FLOAT))
        flags = ops.narrow(self._with_history(ones, 1, 0, stream.start + history), 1, 0, history + count)
        axes = self.state.checked_batch_axis(stream.batch_axis), stream.time.axis
        if axes[0] > axes[1]:
            flags = ops.move_axis(flags, 0, 1)
        return ops.unsqueeze(flags, *(axis for axis in range(stream.entries.rank) if axis not in axes)) > 0.5

    def _with_history(self, entries: Value, axis: int, batch_axis: int | None, history: int) -> Value:
        """Return the entries behind the last `history` ones of the earlier calls."""
        if not history:
            return entries
        if (entries, history) not in self._histories:
            earlier = self.state.add(ops.with_sizes(entries.shape, [axis], [history]), entries.dtype, batch_axis)
            joined = ops.join([earlier, entries], axis)
            self.state.set_next(earlier, ops.narrow(joined, axis, entries.shape[axis], history))
            self._histories[entries, history] = joined
        return self._histories[entries, history]
