"""Random small graphs. A move takes the builder and a value, and applies one entry of the operator table to it.

With `dimensions`, a graph has dynamic sizes, and each move is valid at all of them.
"""

import math

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.ir import FLOAT, INT, Graph, Role, Value, constant, evaluate, literal
from mslite_train.compiler.ir.sizes import Dimensions, example_of, is_dynamic, lower_bound, smaller

EPSILON = float(np.finfo(np.float32).eps)
PRIME = 10007


class Builder:
    def __init__(self, seed, dimensions=None):
        self.random, self.parameters = np.random.default_rng(seed), []
        self.dimensions = dimensions or Dimensions()

    def number(self, low, high):
        return int(self.random.integers(low, high + 1))

    def choice(self, *options):
        return options[self.number(0, len(options) - 1)]

    def shape(self, rank):
        sizes = [self.choice(1, 1, 2, 3, 5, 9) for _ in range(rank)]
        while math.prod(sizes) > 300:
            sizes[self.number(0, rank - 1)] = self.choice(1, 2)
        return tuple(sizes)

    def dynamic_shape(self):
        """It has the first dimension, and half of the time the second too."""
        first, second = self.dimensions.examples
        sizes = [self.dimensions[first], self.choice(self.dimensions[second], 2), self.choice(1, 3, 4), 1, 2]
        rank = self.choice(2, 3, 4, 4, 5)
        return tuple(sizes[axis] for axis in self.random.permutation(rank))

    def scattered(self, shape):
        """Integers below PRIME that look random. They are computed from the sizes, and seldom equal."""
        return ops.view(ops.remainder(ops.arange(math.prod(shape)) * 6007 + self.number(0, PRIME), PRIME), *shape)

    def parameter(self, *shape):
        if is_dynamic(shape):
            static = self.parameter(*(1 if is_dynamic(size) else size for size in shape))
            return static * (ops.as_float(self.scattered(shape)) / PRIME + 0.5)
        data = np.asarray(self.random.normal(0, 0.7, shape), FLOAT)
        self.parameters.append(constant(f"p{len(self.parameters)}", data, Role.PARAMETER))
        return self.parameters[-1]

    def partner(self, x):
        """A parameter that broadcasts against `x`."""
        return self.parameter(*(self.choice(1, size) for size in x.shape[self.number(0, x.rank) :]))

    def untied(self, x):
        """No two entries are equal, and none is round."""
        return x + self.parameter(*x.shape)

    def axis(self, x):
        return self.number(0, x.rank - 1)

    def axes(self, x):
        return tuple(axis for axis in range(x.rank) if self.choice(0, 1)) or (self.axis(x),)

    def image(self, x):
        if is_dynamic(x.shape):  # The channels have to be static.
            x = ops.with_rank(ops.unsqueeze(x, -1) if is_dynamic(x.shape[-1]) else x, 4)
            return ops.view(x, -1, *x.shape[-3:])
        return ops.with_rank(x, 4) if x.rank <= 4 else ops.view(x, *x.shape[:3], -1)

    def window(self, image, *, pool=False):
        """Often wider than the image."""
        size = self.number(1, 4), self.number(1, 4)
        gaps = (1, 1) if pool else (self.choice(1, 1, 2, 6), self.choice(1, 1, 2, 6))
        pads = []
        for length, taps, gap in zip(image, size, gaps, strict=True):
            span = (taps - 1) * gap + 1
            before, after = (self.number(0, span - 1 if pool else span) for _ in range(2))
            lack = max(span - int(max(lower_bound(length), 1)) - before - after, 0)
            pads.append((min(before + lack, span - 1), min(after + lack, span - 1)) if lack else (before, after))
        window = ops.Window(size, (self.number(1, 3), self.number(1, 3)), gaps, tuple(pads))
        return window.with_same_pads(image) if is_dynamic(image) and self.choice(0, 1) else window

    def indices(self, shape, size):
        """They are computed in the run."""
        noise = ops.cast(ops.absolute(self.input_like((1,) if is_dynamic(shape) else shape)) * 97, dtype=INT)
        if is_dynamic(shape):
            noise = noise + self.scattered(shape)
        return ops.remainder(noise, literal(2 * size, INT)) - literal(size, INT)

    def noise(self, shape):
        """Floats around zero that come from an input. Only the first input may have dynamic sizes."""
        if is_dynamic(shape):
            return ops.as_float(self.indices(shape, 100)) / 64 + 1 / 128
        return self.input_like(shape)

    def input_like(self, shape):
        self.inputs.append(Value(shape, FLOAT, Role.INPUT, f"x{len(self.inputs)}"))
        return self.inputs[-1]

    def graph(self, first, length):
        self.inputs = []
        x = self.input_like(self.shape(self.choice(0, 1, 2, 3, 4, 4, 5, 6, 8, 8)))
        x = x * self.partner(x)
        return self.chain(x, (first, *(self.choice(*MOVES) for _ in range(length - 1))))

    def dynamic_graph(self, moves):
        self.inputs = []
        x = self.input_like(self.dynamic_shape())
        return self.chain(x * self.partner(x), moves)

    def chain(self, x, moves):
        for move in moves:
            before, x = x, MOVES[move](self, x if x.rank or move in _ANY_RANK else ops.unsqueeze(x, 0))
            x = x + before if x.shape == before.shape and self.choice(0, 0, 1) else x
            x = ops.narrow(ops.view(x, -1), 0, 0, smaller(x.size, 300)) if example_of(x.size) > 3000 else x
        return Graph(tuple(self.inputs), {"y": x + self.partner(x)}, dimensions=self.dimensions)


def evaluate_with_errors(graph, arrays, add_error, sizes=None):
    """Return the output "y" in float64, with `add_error(value, array)` applied to each float input and result."""
    results = dict(zip(graph.inputs, arrays, strict=True))
    for value in graph.values():
        if value not in results:
            (results[value],) = evaluate([value], {x: results[x] for x in value.inputs}, sizes)
        if value.dtype.kind == "f":
            results[value] = np.asarray(results[value], float)
            if value.data is None:
                results[value] = add_error(value, results[value])
    return results[graph.outputs["y"]]


def float32_tolerance(graph, arrays, sizes=None):
    """Return how far float32 kernels may be from the exact output "y".

    Each tensor gets a random error of one EPSILON of its largest entry, and the graph carries those to the output. So
    the tolerance shrinks with a small output, and grows where the graph cancels or amplifies. The factor is for long
    sums and for the polynomials that stand for exp, tanh and erf. The worst kernel, the wheel's power, uses an
    eighth of it.
    """
    random = np.random.default_rng(0)

    def add_noise(value, array):
        return array + EPSILON * np.abs(array).max() * random.choice((-1, 1), array.shape)

    exact = evaluate_with_errors(graph, arrays, lambda value, array: array, sizes)
    return 32 * max(np.abs(evaluate_with_errors(graph, arrays, add_noise, sizes) - exact).max() for _ in range(3))


def _positive(x):
    return ops.square(x) + 0.5


def _matmul(b, x):
    x = ops.with_rank(x, max(x.rank, 2))
    flips, left = (b.choice(False, True), b.choice(False, True)), b.choice(0, 1)
    sides = (x.shape[-1 if flips[0] != left else -2], b.number(1, 9))
    stack = (b.choice(1, size) for size in x.shape[b.number(0, x.rank - 2) : -2])
    other = b.parameter(*stack, *sides[:: -1 if flips[1] == left else 1]) * 0.5
    return ops.matmul(x, other, flips=flips) if left else ops.matmul(other, x, flips=flips[::-1])


def _conv(b, x):
    x = b.image(x)
    window, groups = b.window(x.shape[1:3]), b.choice(1, 1, x.shape[3], math.gcd(x.shape[3], 6))
    filters = b.parameter(groups * b.number(1, 2), *window.size, x.shape[3] // groups)
    return ops.convolution(x, b.choice(filters, ops.tanh(filters)), window, groups) * 0.5


def _conv_transpose(b, x):
    x, size = b.image(x), (b.number(1, 4), b.number(1, 4))
    pads = tuple((b.number(0, (n - 1) // 2), b.number(-1, (n - 1) // 2)) for n in size)
    window = ops.Window(size, (b.number(1, 3), b.number(1, 3)), (b.choice(1, 1, 2), 1), pads)
    return ops.transposed_convolution(x, b.parameter(x.shape[3], *size, b.number(1, 3)), window) * 0.5


def _pool(op):
    return lambda b, x: ops.pool(op, x := b.image(b.untied(x)), b.window(x.shape[1:3], pool=True))


def _batch_norm(b, x):
    if is_dynamic(x.shape):  # A single value for each channel would have no variance.
        x = ops.stack([x, ops.tanh(x)], 0)
    x = b.image(b.untied(x))
    moments = (
        constant(f"{name}{len(b.parameters)}", np.full(x.shape[3], 0.8), Role.STATISTIC) for name in ("mean", "var")
    )
    return ops.batch_normalization(
        x, b.parameter(x.shape[3]), b.parameter(x.shape[3]), *moments, epsilon=0.1, momentum=0.1
    )


def _concat(b, x):
    axis = b.axis(x)
    return ops.join([x, b.parameter(*ops.with_sizes(x.shape, [axis], [b.number(1, 3)])), x], axis)


def _crop(b, x):
    if is_dynamic(length := x.shape[axis := b.axis(x)]):
        return ops.narrow(x, axis, b.choice(0, length // 2), b.choice(1, (length + 1) // 2))
    start = b.number(0, length - 1)
    return ops.narrow(x, axis, start, b.number(1, x.shape[axis] - start))


def _scatter(b, x):
    axis = b.axis(x)
    shape = ops.with_sizes(x.shape, [axis], [b.number(1, 4)])
    return ops.scatter_elements(x, b.indices(shape, x.shape[axis]), b.parameter(*shape), axis, b.choice("add", "none"))


def _take_along(b, x):
    axis = b.axis(x)
    return ops.gather_elements(x, b.indices(ops.with_sizes(x.shape, [axis], [b.number(1, 4)]), x.shape[axis]), axis)


def _recurrent(b, x):
    if is_dynamic(x.shape):  # The features have to be static.
        x = ops.with_rank(ops.unsqueeze(x, -1) if is_dynamic(x.shape[-1]) else x, 3)
        x = ops.view(x, x.shape[0], -1, x.shape[-1])
    x = ops.with_rank(x, 3) if x.rank <= 3 else ops.view(x, *x.shape[:2], -1)
    steps, batch, features = x.shape
    kind, units = b.choice(*ops.GATE_COUNTS), b.choice(1, 3, 9, 17)
    gate = b.choice(("sigmoid",), ("sigmoid",), ("hard_sigmoid", 0.2, 0.5))
    squash = b.choice(("tanh",), ("tanh",), ("tanh",), ("softsign",))
    activations = {"rnn": (squash,), "gru": (gate, squash), "lstm": (gate, squash, squash)}[kind]
    cell = ops.Cell(kind, activations, b.choice(False, True), b.choice("iofc", "ifco"), b.choice(False, True))
    width = ops.GATE_COUNTS[kind] * units
    optional = {
        "bias": lambda: b.parameter(width),
        "recurrent_bias": lambda: b.parameter(width),
        "hidden": lambda: b.parameter(batch, units),
        "mask": lambda: b.noise((steps, batch)) > -0.5,
        "dropout_mask": lambda: ops.as_float(b.noise((batch, units)) > -1),
    }
    if kind == "lstm":
        optional["cell_state"] = lambda: b.parameter(1, units)
    if b.number(0, 5) == 0:
        optional |= {"lengths": lambda: ops.absolute(b.indices((batch,), steps))}
        optional |= {"peepholes": lambda: b.parameter(3 * units)} if kind == "lstm" else {}
    weights = b.parameter(width, features) * features**-0.5, b.parameter(width, units) * units**-0.5
    inputs = ops.RecurrentInputs(x, *weights, **{name: make() for name, make in optional.items() if b.choice(0, 1)})
    results = ops.recurrent_layer(cell, inputs)
    return b.choice(*results, sum(results[1:], results[0]))


def _top(b, x):
    x = b.untied(x)
    length = x.shape[axis := b.axis(x)]
    count = b.choice(1, (length + 1) // 2) if is_dynamic(length) else b.number(1, length)
    return ops.top_k(x, count, axis, largest=b.choice(False, True))[0]


def _product(b, x):
    """The factors lie so near to 1 that no number of them overflows."""
    spread = 0.2 / literal(x.size, FLOAT) if is_dynamic(x.shape) else 0.2
    return ops.reduce_prod(ops.tanh(x) * spread + 1, axes=b.axes(x)[:2])


def _norm(b, x):
    x = b.untied(x)
    axes = tuple(b.random.permutation(b.axes(x)).tolist())
    channels = x.shape[axes[-1]]
    groups = b.choice(1, math.gcd(channels, 6)) if isinstance(channels, int) else 1
    weight_axes = b.choice(axes, axes[-1:], (b.axis(x),))
    shape = ops.with_sizes((1,) * x.rank, weight_axes, [x.shape[axis] for axis in weight_axes])
    scale, shift = (b.parameter(*shape) if b.choice(0, 1, 1) else None for _ in range(2))
    return ops.normalize(x, axes, 0.1, scale, shift, centre=b.choice(True, True, False), groups=groups)


def _attention(b, x):
    x = ops.with_rank(x, max(x.rank, 2))
    keys = x + b.parameter(*x.shape)
    values = b.choice(ops.tanh(x), b.parameter(x.shape[-2], b.number(1, 4)))
    scores_shape = (*x.shape[:-1], x.shape[-2])
    bias, noise = (b.parameter(*(b.choice(1, size) for size in scores_shape[-3:])) for _ in range(2))
    inputs = ops.AttentionInputs(x, keys, values, b.choice(None, bias), b.choice(None, noise > -0.3))
    return ops.attend(inputs, 0.3, masked_score=-20)


def _resize(b, x):
    x = b.image(x)
    method = {"mode": b.choice(*ops.RESIZE_MODES), "coordinates": b.choice(*ops.ONNX_COORDINATES)}
    method["rounding"] = b.choice(*ops.ROUNDINGS)
    by_axis = {}
    for axis in b.choice((1, 2), (1, 2), (2, 3), (2,)):
        length = x.shape[axis]
        by_axis[axis] = ops.AxisResize(length, b.choice(2 * length, length + 1, b.number(1, 4)), **method)
    return ops.resize_axes(x, by_axis)


def _unary(op, **attrs):
    return lambda b, x: op(b.untied(x), **attrs)


def _binary(op):
    return lambda b, x: op(*(b.untied(x), b.partner(x))[:: b.choice(1, -1)])


def _choosing(test):
    return lambda b, x: ops.where(test(b.choice(x, b.untied(x)), x), x * 2, b.choice(0.5, b.partner(x)))


def _along(op, count=None, **attrs):
    return lambda b, x: op(b.untied(x), axes=b.axes(x)[:count], **attrs)


_FUNCTIONS = (
    *(ops.negative, ops.absolute, ops.square, ops.sin, ops.cos, ops.arctan, ops.erf, ops.floor, ops.rint, ops.relu),
    *(ops.relu6, ops.sigmoid, ops.tanh, ops.hard_sigmoid, ops.hard_swish, ops.gelu, ops.softplus),
)
_ANY_RANK = {
    **{op: _unary(op) for op in _FUNCTIONS},
    **{op: lambda b, x, op=op: op(_positive(x)) for op in (ops.sqrt, ops.log, ops.log1p)},
    **{op: _binary(op) for op in (ops.add, ops.subtract, ops.multiply, ops.maximum, ops.minimum)},
    **{op: _choosing(op) for op in (ops.equal, ops.not_equal, ops.less, ops.less_equal)},
    ops.exp: lambda b, x: ops.exp(ops.tanh(x)),
    ops.divide: lambda b, x: x / _positive(b.partner(x)) + b.partner(x) / _positive(x),
    ops.remainder: lambda b, x: ops.remainder(b.untied(x), _positive(b.partner(x))),
    ops.power: lambda b, x: ops.power(_positive(ops.tanh(x)), b.partner(x)),
    ops.leaky_relu: _unary(ops.leaky_relu, alpha=0.3),
    ops.elu: _unary(ops.elu, alpha=0.7),
    ops.clamp: lambda b, x: ops.clip(b.untied(x), b.choice(-0.5, -math.inf), 0.7),
    ops.where: lambda b, x: ops.where(b.partner(x) > 0, x, b.partner(x)),
    ops.cast: lambda b, x: x * ops.as_float(ops.cast(b.untied(x) * 2, dtype=INT)),
    ops.straight_through: lambda b, x: ops.straight_through(x, x),
    ops.broadcast: lambda b, x: ops.expand(x, tuple(size if size != 1 else b.number(1, 2) for size in x.shape)),
    ops.reshape: lambda b, x: ops.view(x, *(x.shape[axis] for axis in b.random.permutation(x.rank))),
}
MOVES = _ANY_RANK | {
    **{op: _along(op) for op in (ops.reduce_sum, ops.reduce_mean, ops.reduce_max, ops.reduce_min)},
    **{op: _along(op, 1) for op in (ops.softmax, ops.log_softmax)},
    ops.reduce_prod: _product,
    ops.cumsum: lambda b, x: ops.cumsum(x, axes=(b.axis(x),), reverse=b.choice(False, True)),
    ops.top_indices: _top,
    ops.transpose: lambda b, x: ops.permute(x, b.random.permutation(x.rank).tolist()),
    ops.concat: _concat,
    ops.crop: _crop,
    ops.pad: lambda b, x: ops.pad_or_crop(x, {at: (b.number(0, 3), b.number(0, 1)) for at in b.axes(x)[:2]}, 0.25),
    ops.take: lambda b, x: ops.gather(x, b.indices((b.number(1, 5),), x.shape[axis := b.axis(x)]), axis),
    **dict.fromkeys((ops.take_along, ops.index), _take_along),
    **dict.fromkeys((ops.segment_sum, ops.last_positions), _scatter),
    ops.matmul: _matmul,
    ops.conv: _conv,
    ops.conv_transpose: _conv_transpose,
    ops.max_pool: _pool(ops.max_pool),
    ops.average_pool: _pool(ops.average_pool),
    ops.batch_norm: _batch_norm,
    ops.recurrent: _recurrent,
    ops.norm: _norm,
    ops.attention: _attention,
    ops.resize: _resize,
}
