"""A change of the batch size leaves no trace, and what is kept across it changes no result."""

import functools

import numpy as np
import pytest
from compiler.onnx_text import source, weights
from linear_net import Builder, add_update
from support import PLAIN, assert_same_weights

import mslite_train as mt
from mslite_train import capi
from mslite_train.api.train_model import trainer_of
from mslite_train.formats import msfile

pytestmark = pytest.mark.skipif(PLAIN, reason="Only the bundled runtime resizes a training model in place.")

FULL = 13
HEAD = "y = Gemm <transB = 1> (features, head)"
POOLED = "mean = GlobalAveragePool (last) features = Flatten (mean)"


def small(**shapes):
    """Return weights that keep the activations near 1."""
    return {name: 2 * x / np.sqrt(np.prod(x.shape[1:])) for name, x in weights(**shapes).items()}


def norm(channels):
    return {name: np.linspace(0.5, 1.5, channels) for name in ("gamma", "beta", "average", "variance")}


# Each has the shape of a sample, the lines up to `features`, and the constants.
NETS = {
    "dense": (
        (1030,),
        """a = Gemm <transB = 1> (x, w, bias) b = Relu (a) c = Gemm <transB = 1> (b, v) d = Tanh (c)
        e = MatMul (d, u) f = Add (e, shift) features = Sigmoid (f)""",
        small(w=(640, 1030), bias=640, v=(36, 640), u=(36, 40), shift=40, head=(5, 40)),
    ),
    "convolutions": (
        (3, 12, 12),
        f"""a = Conv <pads = [1, 1, 1, 1]> (x, w, bias) b = BatchNormalization (a, gamma, beta, average, variance)
        c = Relu (b) d = Conv <pads = [1, 1, 1, 1]> (c, v) e = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (d)
        f = Conv <group = 48, pads = [1, 1, 1, 1]> (e, depthwise) g = Conv <pads = [1, 1, 1, 1]> (f, v2)
        h = AveragePool <kernel_shape = [2, 2], strides = [2, 2]> (g) i = ConvTranspose <strides = [2, 2]> (h, up)
        last = HardSwish (i) {POOLED}""",
        small(w=(48, 3, 3, 3), bias=48, v=(48, 48, 3, 3), v2=(48, 48, 3, 3), depthwise=(48, 1, 3, 3))
        | small(up=(48, 16, 2, 2), head=(5, 16))
        | norm(48),
    ),
    "attention": (
        (150, 64),
        """a = LayerNormalization (x, gamma, beta) q = MatMul (a, w) k = Transpose <perm = [0, 2, 1]> (a)
        s = MatMul (q, k) p = Softmax (s) b = MatMul (p, a) c = Gelu (b)
        features = ReduceMean <keepdims = 0> (c, one)""",
        small(w=(64, 64), head=(5, 64)) | {"gamma": np.ones(64) / 3, "beta": np.zeros(64), "one": [1]},
    ),
    "lstm": (
        (9, 8),
        """a = Transpose <perm = [1, 0, 2]> (x) all, last = LSTM <hidden_size = 16> (a, w, r)
        features = Squeeze (last, zero)""",
        small(w=(1, 64, 8), r=(1, 64, 16), head=(5, 16)) | {"zero": [0]},
    ),
    "dropout": (
        (300,),
        "a = MatMul (x, w) b = Dropout (a, half, yes) c = MatMul (b, v) features = Dropout (c, half, yes)",
        small(w=(300, 200), v=(200, 9), head=(5, 9)) | {"half": 0.5, "yes": True},
    ),
}
FROZEN = {"trainable": "head", "freeze_statistics": True}
OPTIONS = {"trained": {}, "frozen": FROZEN, "int8": FROZEN | {"quantize_frozen": True}}
CASES = [(net, kind) for net in NETS for kind in ("trained", "frozen")] + [("dense", "int8"), ("convolutions", "int8")]


@pytest.fixture(autouse=True)
def tuned(monkeypatch):
    monkeypatch.delenv("MSLITE_TUNE", raising=False)


def compile_net(shape, body, constants, batch_size=FULL, **options):
    net = source(f"float[N, {', '.join(map(str, shape))}] x", f"{body} {HEAD}", constants)
    optimizer = mt.SGD(0.001, momentum=0.9)
    return mt.make_trainable(net, loss="cross_entropy", optimizer=optimizer, batch_size=batch_size, **options)


@functools.cache
def training_file(net, kind, batch_size=FULL):
    return compile_net(*NETS[net], batch_size, **OPTIONS[kind])


class Driver:
    """Runs the native model on exactly the samples that it is given, out of a fixed set."""

    def __init__(self, data, **options):
        self.model = mt.TrainModel(data, seed=1, **options)
        self.trainer = trainer_of(self.model)
        self.session = self.trainer.session
        random = np.random.default_rng(0)
        self.x = random.normal(size=(2 * FULL, *self.session.inputs[0].shape[1:]))
        self.y = random.integers(5, size=2 * FULL)

    def _load(self, samples, train):
        sizes = self.trainer.file.sizes
        if sizes:  # A file for one sample has no other size.
            self.trainer.resize(sizes.choose({sizes.batch: len(samples)}))
        self.session.set_mode(train=train)
        x, y, *others = self.session.inputs
        x[...] = self.x[samples]
        y[...] = self.y[samples]
        for array in others:
            array[...] = 1

    def step(self, samples):
        self._load(samples, train=True)
        self.session.native.run_step()
        return self.session.read_loss()

    def predict(self, samples):
        self._load(samples, train=False)
        self.session.native.run_step()
        return self.session.predictions[0].read()

    def count_steps(self, samples):
        return len(self.session.native.profile(lambda: self.step(samples)))

    def constants(self):
        """Return the weights and the optimizer's state."""
        names = self.session.constant_names - self.trainer.file.sizes.varying_constants.keys()
        return {name: self.session.constant(name).copy() for name in names}

    def take_over(self, other, steps):
        constants = other.constants()
        for name, value in constants.items():
            self.session.constant(name)[...] = value
        self.session.notify_written(constants)
        self.session.native.seed_dropout(1, steps)


# The library's threads add a filter's gradient in the order in which they finish, so untuned runs get only one here.
@pytest.mark.parametrize(("tune", "threads"), [(True, 1), (True, 2), (False, 1)])
@pytest.mark.parametrize(("net", "kind"), CASES)
def test_earlier_sizes_leave_no_trace(net, kind, tune, threads):
    data = training_file(net, kind)
    used = Driver(data, tune=tune, threads=threads)
    used.session.native.set_feature_cache(1 << 20)
    used.session.native.seed_dropout(1, 0)
    # Some sizes recur while their plans are kept, and some after those were dropped.
    for step, size in enumerate([FULL, 5, FULL, 1, 5, 2, 7, 3, FULL, 1]):
        fresh = Driver(data, tune=tune, threads=threads)
        fresh.session.keep_predictions(step >= 8)
        used.session.keep_predictions(step >= 8)
        fresh.take_over(used, step)
        samples = np.arange(size)[::-1]
        assert used.step(samples) == fresh.step(samples)
        assert_same_weights(used.constants(), fresh.constants())
        np.testing.assert_array_equal(used.predict(samples), fresh.predict(samples))


@pytest.mark.parametrize("size", [1, 5])
@pytest.mark.parametrize(("net", "kind"), CASES)
def test_a_resized_model_is_the_file_for_that_size(net, kind, size):
    samples = np.arange(size)
    exact = Driver(training_file(net, kind, size), tune=False)
    losses = [exact.step(samples) for _ in range(3)]
    # The tuned plan rounds the inputs of int8 layers to 16 bits.
    tolerance = 1e-3 if kind == "int8" else 1e-4
    for tune, threads in (True, 2), (False, 1), (False, 2):
        resized = Driver(training_file(net, kind), tune=tune, threads=threads)
        resized.predict(np.arange(FULL))
        assert [resized.step(samples) for _ in range(3)] == pytest.approx(losses, rel=tolerance, abs=1e-6)
        np.testing.assert_allclose(resized.predict(samples), exact.predict(samples), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("tune", [True, False])
def test_a_virtual_batch_goes_on_across_sizes(tune):
    parts, whole = (Driver(training_file("dense", "trained"), tune=tune) for _ in range(2))
    whole.step([0, 1, 2, 3, 4, 4, 5, 5, 6, 6, 6, 6])  # Each step's gradient is a mean, so a short one weighs as much.
    parts.session.native.setup_virtual_batch(3)
    for samples in [0, 1, 2, 3], [4, 5], [6]:
        parts.step(samples)
        parts.predict([0, 1, 2])
    assert_same_weights(parts.model.get_weights(), whole.model.get_weights(), 1e-7)


@pytest.mark.parametrize("size", [1, 2, 5, 12])
@pytest.mark.parametrize(("net", "kind"), [case for case in CASES if case[1] != "trained"])
def test_cached_features_serve_every_batch_size_with_the_same_bits(net, kind, size):
    cached, fresh = (Driver(training_file(net, kind)) for _ in range(2))
    cached.session.native.set_feature_cache(1 << 20)
    full, short = np.arange(FULL), FULL + np.arange(size)
    batches = [full, short, full[:size], np.concatenate([short, full[size:]])]
    skipped = [fresh.count_steps(samples) - cached.count_steps(samples) for samples in batches]
    assert [count > 0 for count in skipped] == [False, False, True, True]
    assert_same_weights(cached.constants(), fresh.constants())


@pytest.mark.parametrize(
    "lines",
    [
        "count = Cast <to = 1> (n) b = Div (a, count)",
        "end = Add (n, width) b = Slice (a, n, end, one)",
    ],
)
def test_features_that_depend_on_the_batch_size_are_not_shared(lines):
    columns = 40 if "Div" in lines else 20
    body = f"n = Shape <end = 1> (x) a = MatMul (x, w) {lines} features = MatMul (b, v)"
    constants = small(w=(100, 40), v=(columns, 8), head=(5, 8)) | {"one": [1], "width": [20]}
    data = compile_net((100,), body, constants, **FROZEN)
    cached, fresh = Driver(data), Driver(data)
    cached.session.native.set_feature_cache(1 << 20)
    for size in FULL, 5, 1, FULL:
        assert cached.step(np.arange(size)) == fresh.step(np.arange(size))


def test_saved_plans_follow_weights_that_are_set():
    used, fresh = (Driver(training_file("convolutions", "frozen")) for _ in range(2))
    for size in 5, FULL:
        used.predict(np.arange(size))
    for driver in used, fresh:
        driver.model.set_weights({name: driver.model.get_weights()[name][::-1] for name in ("v", "gamma", "head")})
    for size in 5, FULL:
        np.testing.assert_array_equal(used.predict(np.arange(size)), fresh.predict(np.arange(size)))


def test_a_refused_resize_is_mended_by_the_next():
    used, fresh = (Driver(training_file("dense", "trained")) for _ in range(2))
    used.predict(np.arange(5))
    with pytest.raises(mt.NativeError, match="does not fit"):
        used.session.native.resize_training([capi.Tensor("x", np.zeros((3, 7), np.float32))])
    assert [used.step(np.arange(size)) for size in (FULL, 5)] == [fresh.step(np.arange(size)) for size in (FULL, 5)]


@pytest.mark.parametrize("tune", [True, False])
def test_a_long_row_is_summed_rightly_once_it_is_the_only_one(tune):
    net = Builder()
    random = np.random.default_rng(0)
    x, weight = net.tensor("x", (4, 1600)), net.constant("weight", random.normal(size=(3, 5)))
    matrix = random.normal(size=(1600, 20))
    product = net.node("dense", "MatMulFusion", x, net.node("computed", "Neg", net.constant("matrix", -matrix)))
    loss = net.node("_loss_fn/mean", "ReduceFusion", product, net.constant("axes", [0, 1], np.int32), coeff=1.0)
    add_update(net, weight, net.node("Gradients/weight", "MulFusion", weight, loss), "SGD")
    row = random.normal(size=(1, 1600)).astype(np.float32)
    data = msfile.write(net.graph([x], [loss]))
    with capi.Model(data, context=capi.Context(tune=tune), train=capi.TrainConfig()) as model:
        model.resize_training([capi.Tensor("x", row)])
        model.run_step()
        np.testing.assert_allclose(model.outputs[0].read(), row @ matrix, atol=1e-3)


def test_the_export_of_an_embedding_as_mindspore_writes_it_can_be_resized():
    net = Builder()
    table = np.random.default_rng(0).normal(size=(3, 5)).astype(np.float32)
    ids, labels = net.tensor("ids", (4, 2), type=34), net.tensor("labels", (4, 2, 5))
    weight = net.constant("weight", table)
    flat = net.node("flatten", "Reshape", ids, net.constant("data-0", [8], np.int32))
    rows = net.node("gather", "Gather", weight, flat, net.constant("data-1", [0], np.int32))
    output = net.node("embedding", "Reshape", rows, net.constant("data-2", [4, 2, 5], np.int32))
    error = net.node("_loss_fn/error", "SubFusion", output, labels)
    loss = net.node("_loss_fn/mean", "ReduceFusion", error, net.constant("axes", [0, 1, 2], np.int32), coeff=1.0)
    add_update(net, weight, net.node("Gradients/weight", "MulFusion", weight, loss), "SGD")
    with capi.Model(msfile.write(net.graph([ids, labels], [loss])), train=capi.TrainConfig()) as training:
        exported = training.export_buffer()
    with capi.Model(exported) as model:
        model.resize([(7, 2)])
        tokens = np.arange(14, dtype=np.int32).reshape(7, 2) % 3
        model.inputs[0].view()[...] = tokens
        model.run_step()
        np.testing.assert_array_equal(model.outputs[0].read(), table[tokens])
