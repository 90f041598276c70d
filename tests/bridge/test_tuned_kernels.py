"""Each kind of tuned step on seeded random shapes, against float64 NumPy. Shapes are chosen to reach every path."""

import itertools
import random

import numpy as np
import pytest
from linear_net import Builder
from support import OFFICIAL

import mslite_train as mt
from mslite_train.api.train_model import trainer_of
from mslite_train.formats.msfile import write
from mslite_train.formats.msfile.enums import INT32


class Probe(Builder):
    """A training graph around some operators. SGD with a rate of 1 leaves each gradient in a parameter."""

    def __init__(self, seed):
        super().__init__()
        self.rng, self.parameters = np.random.default_rng(seed), {}

    def random(self, *shape):
        return self.rng.normal(size=shape).astype(np.float32)

    def parameter(self, name, value):
        self.parameters[name] = value
        return self.constant(name, value)

    def update(self, parameter, gradient):
        name, shape = self.tensors[parameter].name, self.tensors[parameter].shape
        settings = [self.constant(f"{name}.{i}", value) for i, value in enumerate((1, np.zeros(shape), 0, [0]))]
        self.node(f"optimizer/{name}", "SGD", parameter, gradient, *settings)

    def run(self, output, dy_input, dy, **options):
        """The output, and the gradient of each parameter. `dy_input` is the graph's only input."""
        product = self.node("_loss_fn/product", "MulFusion", output, dy_input)
        axes = self.constant("axes", range(dy.ndim), np.int32)
        loss = self.node("_loss_fn/sum", "ReduceFusion", product, axes, mode=4, coeff=1.0)
        with mt.TrainModel(write(self.graph([dy_input], [loss])), **options) as model:
            trainer = trainer_of(model)
            model.step(dy)
            state = trainer.constant_values()
            gradients = {name: start - state[name] for name, start in self.parameters.items()}
            return trainer.session.predictions[0].read(), gradients


def assert_close(got, wanted):
    np.testing.assert_allclose(got, wanted, rtol=0, atol=2e-5 * max(np.abs(wanted).max(), 1))


def windows_of(size, stride, dilation, output):
    for i, j in itertools.product(*map(range, size)):
        rows, columns = (
            slice(k * d, k * d + (n - 1) * s + 1, s)
            for k, d, n, s in zip((i, j), dilation, output, stride, strict=True)
        )
        yield i, j, (slice(None), rows, columns)


def convolve(x, w, dy, groups, stride, dilation, pads):
    padded = np.pad(x.astype(np.float64), [(0, 0), pads[:2], pads[2:], (0, 0)])
    y, dx, dw = np.zeros(dy.shape), np.zeros(padded.shape), np.zeros(w.shape)
    grouped = dy.reshape(*dy.shape[:3], groups, -1).astype(np.float64)
    for i, j, window in windows_of(w.shape[1:3], stride, dilation, dy.shape[1:3]):
        part, filters = padded[window].reshape(*dy.shape[:3], groups, -1), w[:, i, j].reshape(groups, -1, w.shape[3])
        y += np.einsum("nyxgi,goi->nyxgo", part, filters, optimize=True).reshape(y.shape)
        dx[window] += np.einsum("nyxgo,goi->nyxgi", grouped, filters, optimize=True).reshape(*dy.shape[:3], -1)
        dw[:, i, j] = np.einsum("nyxgo,nyxgi->goi", grouped, part, optimize=True).reshape(len(w), -1)
    return y, dx[:, pads[0] : pads[0] + x.shape[1], pads[2] : pads[2] + x.shape[2]], dw


def seeds(count):
    """The official library has no tuned plan, and some of its own kernels are wrong for such shapes."""
    return pytest.mark.parametrize("seed", [] if OFFICIAL else range(count))


@seeds(120)
@pytest.mark.parametrize("tune", [True, False])
def test_convolution(seed, tune):
    pick, net = random.Random(seed).choice, Probe(seed)
    groups, inputs, outputs = pick(
        [(1, pick([1, 3, 8, 20, 32, 70]), pick([1, 6, 16, 40, 130]))] * 3
        + [(pick([3, 8, 45]), 1, 1), (2, pick([1, 5, 33]), pick([2, 17])), (6, pick([2, 4]), pick([2, 4]))]
    )
    size = pick([(1, 1), (3, 3), (3, 3), (1, 5), (2, 3)])
    stride, dilation = (pick([(1, 1), (1, 1), other]) for other in (pick([(2, 2), (1, 3)]), pick([(2, 2), (1, 2)])))
    spans = [(k - 1) * d + 1 for k, d in zip(size, dilation, strict=True)]
    pads = tuple(pick(range(span)) for span in spans for _ in range(2))
    image = [max(span - pads[2 * i] - pads[2 * i + 1], 1) + pick([0, 1, 4, 9]) for i, span in enumerate(spans)]
    is_long = seed % 6 == 0  # A long axis is cut into several strips.
    image[seed // 6 % 2] += 100 * is_long
    output = [(n + pads[2 * i] + pads[2 * i + 1] - spans[i]) // stride[i] + 1 for i, n in enumerate(image)]
    rows = pick([1, 4] if is_long else [1, 3, 5, 8, 13, 50])
    x, w, dy = (
        net.random(rows, *image, groups * inputs),
        net.random(groups * outputs, *size, inputs),
        net.random(rows, *output, groups * outputs),
    )
    attrs = {
        "kernel_size": size,
        "stride": stride,
        "dilation": dilation,
        "pad_list": pads,
        "group": groups,
        "format": 1,
    }
    attrs |= {"in_channel": x.shape[3], "out_channel": len(w)}
    ix, iw, idy = net.parameter("x", x), net.parameter("w", w), net.tensor("dy", dy.shape)
    bias = net.random(len(w))
    y = net.node("conv", "Conv2DFusion", ix, iw, **attrs)
    y = net.node("relu", "Activation", net.node("bias", "BiasAdd", y, net.constant("b", bias)), activation_type=3)
    for target, op, other in (iw, "Filter", ix), (ix, "Input", iw):
        shape = net.constant(f"{op}.shape", net.tensors[target].shape, np.int32)
        net.update(target, net.node(f"Gradients/{op}", f"Conv2DBackprop{op}Fusion", idy, other, shape, **attrs))
    got, gradients = net.run(y, idy, dy, threads=1 + seed % 3, tune=tune)
    y, dx, dw = convolve(x, w, dy, groups, stride, dilation, pads)
    assert_close(got, np.clip(y + bias, 0, 6))
    assert_close(gradients["x"], dx)
    assert_close(gradients["w"], dw)


@seeds(20)
def test_transposed_convolution_pad_and_pick(seed):
    pick, net = random.Random(seed).choice, Probe(seed)
    size, stride, pads = pick([(2, 2), (3, 4)]), pick([(1, 1), (2, 2), (2, 3)]), pick([(0, 0, 0, 0), (1, 1, 0, 0)])
    x, w = net.random(pick([1, 4, 13]), 3, 5, 7), net.random(7, *size, pick([4, 16, 21, 70]))
    image = [(n - 1) * s + k - cut for n, s, k, cut in zip(x.shape[1:3], stride, size, (2 * pads[0], 0), strict=True)]
    wanted = convolve(np.zeros((len(x), *image, w.shape[3])), w, x, 1, stride, (1, 1), pads)[1]
    attrs = {"kernel_size": size, "stride": stride, "dilation": (1, 1), "pad_list": pads, "output_paddings": (0, 0)}
    attrs |= {"group": 1, "format": 1, "in_channel": 7, "out_channel": w.shape[3]}
    y = net.node("spread", "Conv2dTransposeFusion", ix := net.parameter("x", x), net.constant("w", w), **attrs)
    widths, axis, places = [(pick([0, 0, 1]), pick([0, 0, 2])) for _ in range(4)], pick([1, 2, 3]), [1, 0, 1, 1]
    y = net.node("pad", "PadFusion", y, net.constant("widths", widths, np.int32), constant_value=1.5)
    y = net.node("pick", "Gather", y, net.constant("places", places, np.int32), net.constant("axis", [axis], np.int32))
    net.update(ix, net.node("Gradients/x", "Neg", ix))
    wanted = np.pad(wanted, widths, constant_values=1.5).take(places, axis)
    got, _ = net.run(y, net.tensor("dy", wanted.shape), np.float32(wanted), threads=1 + seed % 2)
    assert_close(got, wanted)


@seeds(40)
def test_frozen_3x3_convolution(seed):
    """Most of these are wide enough for Winograd's method, with either size of square."""
    pick, net = random.Random(seed).choice, Probe(seed)
    inputs, outputs = pick([(32, 64), (45, 83), (70, 41), (64, 64), (200, 170), (390, 35)])
    rows, image = pick([(1, (17, 14)), (3, (9, 7)), (5, (8, 8)), (13, (3, 6)), (7, (4, 4))])
    pads = pick([(1, 1, 1, 1), (1, 1, 1, 1), (0, 0, 0, 0), (0, 1, 2, 0), (2, 2, 1, 2)])
    x, w, bias = net.random(rows, *image, inputs), net.random(outputs, 3, 3, inputs) / 8, net.random(outputs)
    dy = net.random(rows, image[0] + sum(pads[:2]) - 2, image[1] + sum(pads[2:]) - 2, outputs)
    attrs = {"kernel_size": (3, 3), "stride": (1, 1), "dilation": (1, 1), "pad_list": pads, "group": 1, "format": 1}
    attrs |= {"in_channel": inputs, "out_channel": outputs}
    y = net.node("conv", "Conv2DFusion", net.constant("x", x), net.constant("w", w), **attrs)
    wanted = convolve(x, w, dy, 1, (1, 1), (1, 1), pads)[0]
    if seed % 2:
        y = net.node("relu", "Activation", net.node("bias", "BiasAdd", y, net.constant("b", bias)), activation_type=3)
        wanted = np.clip(wanted + bias, 0, 6)
    idy = net.tensor("dy", dy.shape)
    net.update(net.parameter("unused", bias), net.node("Gradients/bias", "BiasAddGrad", idy))
    got, _ = net.run(y, idy, dy, threads=1 + seed % 3)
    assert_close(got, wanted)


@seeds(24)
def test_frozen_convolution_of_other_shapes(seed):
    """Winograd's method for first layers, a stride of 2, images of 2x2, and filters too large to keep as points."""
    pick, net = random.Random(seed).choice, Probe(seed)
    size, stride, inputs, outputs, rows, image, pad = [
        (pick([(7, 7), (6, 6), (5, 8)]), 2, pick([2, 3, 4]), pick([64, 90]), pick([1, 3]), (21, 46), pick([0, 2, 3])),
        ((3, 3), 2, pick([50, 100]), pick([70, 150]), 5, (15, 24), pick([0, 1])),
        ((3, 3), 1, pick([40, 380]), pick([70, 390]), pick([13, 50]), (2, 2), 1),
        ((3, 3), 1, 180, pick([170, 200]), pick([4, 13]), (8, 7), 1),
    ][seed % 4]
    x, w, bias = net.random(rows, *image, inputs), net.random(outputs, *size, inputs), net.random(outputs)
    dy = net.random(rows, *((n + 2 * pad - k) // stride + 1 for n, k in zip(image, size, strict=True)), outputs)
    attrs = {"kernel_size": size, "stride": (stride,) * 2, "dilation": (1, 1), "pad_list": (pad,) * 4, "group": 1}
    attrs |= {"format": 1, "in_channel": inputs, "out_channel": outputs}
    ix, iw, idy = net.parameter("x", x), net.constant("w", w), net.tensor("dy", dy.shape)
    y = net.node("bias", "BiasAdd", net.node("conv", "Conv2DFusion", ix, iw, **attrs), net.constant("b", bias))
    shape = net.constant("shape", x.shape, np.int32)
    net.update(ix, net.node("Gradients/x", "Conv2DBackpropInputFusion", idy, iw, shape, **attrs))
    got, gradients = net.run(y, idy, dy, threads=1 + seed % 3)
    y, dx, _ = convolve(x, w, dy, 1, (stride,) * 2, (1, 1), (pad,) * 4)
    assert_close(got, y + bias)
    assert_close(gradients["x"], dx)


@seeds(60)
def test_product(seed):
    pick, net = random.Random(seed).choice, Probe(seed)
    rows, depth, columns = (pick([1, 5, 16, 47, 130, 700]) for _ in range(3))
    count = pick([(), (), (3,), (2, 2)]) if rows * depth * columns < 1e7 else ()
    a, b, bias = net.random(*count, rows, depth), net.random(*pick([count, ()]), depth, columns), net.random(columns)
    turn_a, turn_b = pick([False, True]), pick([False, True])
    ia, ib = (
        net.parameter(name, m.swapaxes(-1, -2) if turn else m) for name, m, turn in (("a", a, turn_a), ("b", b, turn_b))
    )
    y = net.node("product", "MatMulFusion", ia, ib, transpose_a=turn_a, transpose_b=turn_b)
    wanted, dy = a.astype(np.float64) @ b, net.random(*count, rows, columns)
    idy, ibias = net.tensor("dy", dy.shape), net.parameter("bias", bias)
    if seed % 2:
        y = net.node("relu", "Activation", net.node("add", "BiasAdd", y, ibias), activation_type=1)
        wanted = np.maximum(wanted + bias, 0)
    net.update(ibias, net.node("Gradients/bias", "BiasAddGrad", idy))
    got, gradients = net.run(y, idy, dy, threads=1 + seed % 3)
    assert_close(got, wanted)
    assert_close(gradients["bias"], dy.reshape(-1, columns).sum(0, dtype=np.float64))


@seeds(24)
def test_skipping_zeros_changes_no_bit(seed):
    """The reference has tiny numbers in place of the zeros. Those are not skipped, and are lost in every sum."""
    pick = random.Random(seed).choice
    rows, depth, columns = pick([70, 131]), pick([129, 200, 700]), pick([128, 150, 600])
    turn_a, turn_b, has_bias = (pick([False, True]) for _ in range(3))
    results = []
    for zero in (0, 1e-25):
        net = Probe(seed)
        a, b, bias = net.random(rows, depth), net.random(depth, columns), net.random(columns)
        sparse, dense = (b, a) if seed % 3 == 0 else (a, b)
        sparse[sparse < 0.5] = zero
        if seed % 4 == 0:
            dense[3, 5] = np.nan  # It spreads through the zeros too.
        ia, ib = net.parameter("a", a.T if turn_a else a), net.parameter("b", b.T if turn_b else b)
        y = net.node("product", "MatMulFusion", ia, ib, transpose_a=turn_a, transpose_b=turn_b)
        idy, ibias = net.tensor("dy", (rows, columns)), net.parameter("bias", bias)
        wanted = a.astype(np.float64) @ b
        if has_bias and seed % 4:
            y = net.node("relu", "Activation", net.node("add", "BiasAdd", y, ibias), activation_type=1)
            wanted = np.maximum(wanted + bias, 0)
        net.update(ibias, net.node("Gradients/bias", "BiasAddGrad", idy))
        results.append(net.run(y, idy, net.random(rows, columns), threads=1 + seed % 2)[0])
    np.testing.assert_allclose(results[0], wanted, atol=2e-4)
    np.testing.assert_allclose(*results, rtol=0, atol=1e-20)


@seeds(30)
def test_max_pooling_with_ties(seed):
    pick, net = random.Random(seed).choice, Probe(seed)
    size, stride = pick([(2, 2), (3, 3), (1, 3)]), pick([(2, 2), (1, 1), (1, 3)])
    x = np.round(net.random(pick([1, 5]), pick([3, 8]), pick([4, 9]), pick([1, 6, 8, 19])))
    if seed % 3 == 0:
        size, stride, x = (2, 2), (2, 2), np.round(net.random(2, 4, pick([2, 6, 22]), pick([1, 3, 6, 8, 19])))
    output = [(n - k) // s + 1 for n, k, s in zip(x.shape[1:3], size, stride, strict=True)]
    dy = net.random(len(x), *output, x.shape[3])
    ix, idy, attrs = (
        net.parameter("x", x),
        net.tensor("dy", dy.shape),
        {"kernel_size": size, "strides": stride, "pad_mode": 2},
    )
    y = net.node("pool", "MaxPoolFusion", ix, **attrs)
    net.update(ix, net.node("Gradients/pool", "MaxPoolGrad", ix, y, idy, **attrs))
    got, gradients = net.run(y, idy, dy, threads=2)
    windows = [window for *_, window in windows_of(size, stride, (1, 1), output)]
    stacked, dx = np.stack([x[window] for window in windows]), np.zeros(x.shape)
    for number, window in enumerate(windows):
        dx[window] += dy * (stacked.argmax(0) == number)
    assert_close(got, stacked.max(0))
    assert_close(gradients["x"], dx)


@seeds(40)
def test_transposes_and_sums(seed):
    rng, net = random.Random(seed), Probe(seed)
    x = net.random(*(rng.choice([1, 2, 9, 17]) for _ in range(rng.choice([2, 3, 4]))))
    order = rng.sample(range(x.ndim), x.ndim)
    axes, mean = sorted(rng.sample(range(x.ndim), rng.randrange(1, x.ndim))), rng.random() < 0.5
    dy = net.random(*x.transpose(order).shape)
    ix, idy = net.parameter("x", x), net.tensor("dy", dy.shape)
    y = net.node("turn", "Transpose", ix, net.constant("order", order, np.int32))
    wanted = (np.mean if mean else np.sum)(dy, tuple(axes), np.float64, keepdims=True)
    total = net.node(
        "Gradients/sum",
        "ReduceFusion",
        idy,
        net.constant("summed", axes, np.int32),
        mode=0 if mean else 4,
        coeff=1.0,
        keep_dims=True,
    )
    repeats = net.constant("repeats", [n // m for n, m in zip(dy.shape, wanted.shape, strict=True)], np.int32)
    net.update(net.parameter("tiled", 0 * dy), net.node("Gradients/tile", "TileFusion", total, repeats))
    got, gradients = net.run(y, idy, dy, threads=2)
    np.testing.assert_array_equal(got, x.transpose(order))
    assert_close(gradients["tiled"], np.broadcast_to(wanted, dy.shape))


@seeds(12)
def test_cross_entropy(seed):
    rng, net = random.Random(seed), Probe(seed)
    rows, classes = rng.choice([1, 5, 32]), rng.choice([2, 10, 37])
    # The larger scale makes probabilities underflow.
    x, labels = net.random(rows, classes) * rng.choice([1, 1, 100]), net.rng.integers(classes, size=rows)
    ix, given = net.parameter("x", x), net.tensor("labels", (rows,), type=INT32)
    scores = net.node("scores", "MulFusion", ix, net.constant("one", 1))
    op = "SparseSoftmaxCrossEntropyWithLogits"
    loss = net.node("_loss_fn/loss", op, scores, given)
    net.update(ix, net.node("Gradients/loss", op, scores, given, is_grad=True))
    logs = x - np.logaddexp.reduce(x.astype(np.float64), axis=1, keepdims=True)
    with mt.TrainModel(write(net.graph([given], [loss]))) as model:
        assert_close(model.step(labels), -logs[np.arange(rows), labels].mean())
        np.testing.assert_allclose(
            x - model.get_weights()["x"], (np.exp(logs) - np.eye(classes)[labels]) / rows, atol=5e-5
        )
