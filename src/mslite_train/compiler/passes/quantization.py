"""Puts weights, and with their ranges also activations, on grids of int8.

Values stay real numbers in the graph, and `Value.grid` says how a file stores them. Only a `convert` joins values with
a grid to operators without one. `rewrite` loses the grids of computed values, so this is the last pass.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.ir import Graph, Grid, Role, Value, literal, need, rebuilt, rewrite
from mslite_train.compiler.passes.folding import Memo, channel_axis, is_weighted, remembered
from mslite_train.compiler.passes.layers import Layer, layers_of

Ranges = Mapping[Value, tuple[float, float]]

_KEEPING = (ops.reshape, ops.transpose, ops.crop, ops.take, ops.broadcast, ops.max_pool, ops.reduce_max)
_RESCALING = (
    *(ops.add, ops.subtract, ops.multiply, ops.concat, ops.reduce_mean),
    *(ops.relu, ops.relu6, ops.leaky_relu, ops.hard_swish),
)
_FIXED = {ops.sigmoid: Grid((1 / 256,), -128), ops.softmax: Grid((1 / 256,), -128), ops.tanh: Grid((1 / 128,))}
_MASKING = 1e4  # A constant this large is a mask, beside which no other number would be left.
_LARGEST_BIAS = 2**23


def _on(x: Value, grid: Grid) -> Value:
    assert x.data is not None
    need(np.isfinite(x.data).all(), f"its constant {x.name!r} is not finite, and so has no int8 form")
    role = Role.BUFFER if x.role is Role.LITERAL else x.role
    return replace(x, data=grid.real(grid.whole(x.data)), grid=grid, role=role, name=x.name or "constant")


def _by_channel(x: Value, axis: int, memo: Memo, least: tuple[float, ...] = ()) -> Value:
    """`least` has a lower bound for each scale."""

    def make() -> Value:
        rows = np.moveaxis(np.asarray(x.data), axis, 0).reshape(x.shape[axis], -1)
        scales = np.maximum(np.maximum(rows.max(1), -rows.min(1)) / 127, 1e-9)
        return _on(x, Grid(tuple(scales.astype(np.float32).tolist()), axis=axis))

    own = remembered(memo, ("int8", x, axis), make)
    assert own.grid
    if not least or (np.array(least) <= own.grid.scales).all():
        return own
    wider = Grid(tuple(np.maximum(least, own.grid.scales).astype(np.float32).tolist()), axis=axis)
    return remembered(memo, (x, wider), lambda: _on(x, wider))


def _with_sums_kept(x: Value, grid: Grid) -> Value:
    """On a coarse grid, rounding would undo a small change that all of a unit's weights share.

    So the weights that are nearest to the next step go there, until the unit's errors add up to nothing.
    """
    rows = np.moveaxis(np.asarray(x.data) / grid.scale, grid.axis or 0, 0)
    whole = np.rint(rows)
    missing = np.rint((rows - whole).sum(1, keepdims=True))
    ranks = np.argsort(np.argsort((whole - rows) * np.sign(missing), 1), 1)
    whole = (whole + np.sign(missing) * (ranks < np.abs(missing))).clip(-127, 127)
    return _on(replace(x, data=np.moveaxis(whole * grid.scale, 0, grid.axis or 0)), grid)


def _is_look_up(y: Value) -> bool:
    table = y.inputs[0]
    return y.op is ops.take and table.data is not None and table.rank == 2 and y.attrs["axes"] == (0,)


def _with_int8_weights(y: Value, inputs: tuple[Value, ...], memo: Memo) -> tuple[Value, ...]:
    if is_weighted(y):
        return inputs[0], _by_channel(inputs[1], channel_axis(y), memo)
    if _is_look_up(y) and y.dtype.kind == "f" and np.abs(np.asarray(inputs[0].data)).max() < _MASKING:
        return _by_channel(inputs[0], 0, memo), inputs[1]
    return inputs


def with_int8_weights(graph: Graph, memo: Memo) -> Graph:
    return rewrite(graph, lambda y, inputs: rebuilt(y, _with_int8_weights(y, inputs, memo)))


def measured(graph: Graph) -> list[Value]:
    """The values whose ranges `in_int8` needs."""
    return [x for x in (*graph.inputs, *layers_of(graph)) if x.dtype.kind == "f"]


class _Quantizer:
    def __init__(self, ranges: Ranges, memo: Memo, plain_scales: bool) -> None:
        self._ranges, self._memo, self._plain_scales = ranges, memo, plain_scales
        self.new: dict[Value, Value] = {}
        self._converted: dict[tuple[Value, Grid | None], Value] = {}

    def grid(self, x: Value) -> Grid:
        need(self._fits(x, math.inf), f"the {x} is not finite on the calibration data")
        return Grid.over(*self._range(x))

    def _range(self, x: Value) -> tuple[float, float]:
        return self._ranges[x] if x.data is None else (float(x.data.min()), float(x.data.max()))

    def _fits(self, x: Value, limit: float) -> bool:
        return all(abs(end) < limit for end in self._range(x))

    def _as(self, x: Value, grid: Grid | None) -> Value:
        if (new := self.new.get(x, x)).grid == grid:
            return new
        if (x, grid) not in self._converted:
            converted = _on(x, grid) if grid and x.data is not None else replace(ops.convert(new), grid=grid)
            self._converted[x, grid] = converted
        return self._converted[x, grid]

    def whole(self, x: Value) -> Value:
        return self._as(x, self.new.get(x, x).grid or self.grid(x))

    def _result_grid(self, y: Value, core: Value) -> Grid | None:
        """None where the operator has to work on real numbers."""
        data = core.inputs[:1] if core.op is ops.take else core.inputs
        grids = [self.new[x].grid for x in data if x.data is None]
        if not (grids and all(grids)) or max(x.rank for x in (y, *data)) > 4:
            return None
        pads_zeros = core.op is ops.pad and not core.attrs["fill"]
        pools = core.op is ops.average_pool and core.attrs["window"].pads_implied(core.inputs[0].shape[1:3])
        if core.op in _KEEPING or pads_zeros or pools:
            return grids[0]
        if core.op in _FIXED and core.attrs.get("axes", (y.rank - 1,)) == (y.rank - 1,):
            return _FIXED[core.op]
        modest = all(self._fits(x, _MASKING) for x in data if x.data is not None)
        return self.grid(y) if core.op in _RESCALING and modest else None

    def add(self, y: Value, layer: Layer) -> None:
        core, bias = layer.core, layer.bias
        if core.op is ops.clamp and (own := self.new[core.inputs[0]].grid) and _saturates(own, **core.attrs):
            self.new[y] = self.new[core.inputs[0]]
            return
        if is_weighted(core):
            grid: Grid | None = self.grid(y)
            inputs, bias = self._weighted(core, bias)
        elif grid := self._result_grid(y, core):
            shared = grid if core.op is ops.concat else None
            inputs = tuple(
                x if x.dtype.kind != "f" and x.data is not None else self._operand(x, shared) for x in core.inputs
            )
        else:
            inputs = _with_int8_weights(core, tuple(self._as(x, None) for x in core.inputs), self._memo)
        result = replace(core, inputs=inputs)
        result = result + bias if bias else result
        result = layer.activation(result) if layer.activation else result
        self.new[y] = replace(result, grid=grid, name=y.name, layer=y.layer)

    def _operand(self, x: Value, grid: Grid | None) -> Value:
        return self.new[x] if x.dtype.kind != "f" else self._as(x, grid) if grid else self.whole(x)

    def _weighted(self, core: Value, bias: Value | None) -> tuple[tuple[Value, ...], Value | None]:
        """The sums are int32, in which the bias has to fit."""
        x = self.whole(core.inputs[0])
        assert x.grid
        least = tuple(np.abs(np.asarray(bias.data)) / (x.grid.scale * _LARGEST_BIAS)) if bias else ()
        weights = _by_channel(core.inputs[1], channel_axis(core), self._memo, least)
        if self._plain_scales and core.op is ops.matmul and weights.rank == 2 and (grid := weights.grid):
            plain = replace(grid, scales=(max(grid.scales),) * len(grid.scales))
            weights = remembered(self._memo, (core.inputs[1], plain), lambda: _with_sums_kept(core.inputs[1], plain))
        return (x, weights), bias and _on(bias, sum_grid(x, weights))


def _saturates(grid: Grid, low: float, high: float, **_: object) -> bool:
    """Whether the grid ends within a step of those bounds, or between them."""
    return low <= (-127 - grid.zero) * grid.scale and (126 - grid.zero) * grid.scale <= high


def sum_grid(x: Value, weights: Value) -> Grid:
    """That of a layer's bias."""
    assert x.grid
    assert weights.grid
    return Grid(tuple((np.array(weights.grid.scales, np.float32) * np.float32(x.grid.scale)).tolist()), 0, 0, True)


def in_int8(graph: Graph, ranges: Ranges, memo: Memo, *, plain_scales: bool = False) -> Graph:
    """Layers, and the inputs and outputs, are int8. So is what lies between, as far as LiteRT has kernels for it."""
    readers = Counter([*graph.outputs.values(), *(x for y in graph.values() for x in y.inputs)])
    clamped = {y.inputs[0]: ranges[y] for y in ranges if y.op is ops.clamp and readers[y.inputs[0]] == 1}
    quantizer = _Quantizer({**ranges, **clamped}, memo, plain_scales)
    for x in graph.inputs:
        quantizer.new[x] = replace(x, grid=quantizer.grid(x)) if x.dtype.kind == "f" else x
    for y, layer in layers_of(graph).items():
        quantizer.add(y, layer)
    outputs = {
        name: quantizer.whole(y) if y.dtype.kind == "f" else quantizer.new.get(y, y)
        for name, y in graph.outputs.items()
    }
    return replace(graph, inputs=tuple(quantizer.new[x] for x in graph.inputs), outputs=outputs)


def simulated(graph: Graph) -> Graph:
    """A graph of real numbers that rounds where this one does."""

    def rounded(x: Value, grid: Grid | None) -> Value:
        if not grid:
            return x
        steps = ops.clip(ops.floor(x / grid.scale + 0.5), -128 - grid.zero, 127 - grid.zero)
        return steps * literal(grid.scale, x.dtype)

    def rule(y: Value, inputs: tuple[Value, ...]) -> Value:
        inputs = tuple(rounded(x, x.grid) if x.role is Role.INPUT else x for x in inputs)
        return rounded(inputs[0] if y.op is ops.convert else rebuilt(y, inputs), y.grid)

    plain = {x: replace(x, grid=None) for x in graph.values() if x.grid and x.data is not None}
    return rewrite(graph, rule, plain)
