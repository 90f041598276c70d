"""What a frozen prefix has computed is kept for each sample, and never changes a result."""

import functools
import random

import numpy as np
import onnx.parser
import pytest
from compiler.onnx_text import source, weights
from onnx import numpy_helper
from random_net import RandomNet
from support import OFFICIAL, assert_same_weights, batch, open_model

import mslite_train as mt
from mslite_train.api.train_model import trainer_of

pytestmark = pytest.mark.skipif(OFFICIAL, reason="Only the bundled runtime has a tuned plan.")


@pytest.fixture(autouse=True)
def tuned(monkeypatch):
    monkeypatch.delenv("MSLITE_TUNE", raising=False)


@pytest.fixture
def head_only(tmp_path):
    net = RandomNet(2)
    net.write(tmp_path / "net.onnx")
    trainable = [weight.name for weight in net.weights[-2:]]
    return mt.make_trainable(
        tmp_path / "net.onnx", loss="cross_entropy", optimizer=mt.SGD(0.1), batch_size=8, trainable=trainable
    )


def ran_a_convolution(model, x, y):
    return any(
        "Conv2D" in operators for _, operators, _ in trainer_of(model).session.native.profile(lambda: model.step(x, y))
    )


def test_the_feature_cache_knows_samples_by_their_content(head_only):
    model = mt.TrainModel(head_only)
    x, y = batch(model.inputs, 0)
    trainer_of(model).session.native.set_feature_cache(1 << 20)
    assert [ran_a_convolution(model, rows, y) for rows in (x, x[::-1], x + 1, x)] == [True, False, True, False]
    model.set_weights({"w0": model.get_weights()["w0"] * 2})
    assert ran_a_convolution(model, x, y)
    trainer_of(model).session.native.set_feature_cache(300)
    assert [ran_a_convolution(model, x, y) for _ in range(2)] == [True, True]


def test_the_cache_ends_with_fit(head_only):
    model = mt.TrainModel(head_only)
    x, y = batch(model.inputs, 0)
    model.fit(x, y, epochs=2)
    assert [ran_a_convolution(model, x, y) for _ in range(2)] == [True, True]


def test_a_prefix_that_updates_batch_statistics_is_computed_from_there_on():
    cached, fresh = open_model("mobile_head_only"), open_model("mobile_head_only")
    x, y = batch(cached.inputs, 0, rows=70)
    cached.fit(x, y, epochs=2, seed=0)
    fresh.fit(x, y, epochs=2, seed=0, feature_cache_mb=0)
    assert_same_weights(cached.get_weights(), fresh.get_weights())


def test_fit_gives_the_same_bits_with_the_cache(head_only):
    cached, fresh = mt.TrainModel(head_only), mt.TrainModel(head_only)
    x, y = batch(cached.inputs, 0, rows=30)
    assert cached.fit(x, y, epochs=3, seed=0)["loss"] == fresh.fit(x, y, epochs=3, seed=0, feature_cache_mb=0)["loss"]
    assert_same_weights(cached.get_weights(), fresh.get_weights())


def with_prefix(lines):
    """Return a frozen layer, those lines from `t0` to `prefix`, and a trained head. Each axis has the batch's size."""
    rng = np.random.default_rng(0)
    shapes = {"first": (256, 4), "head": (16, 10), "square": (4, 4), "cube": (4, 4, 4), "token": (1, 1, 4)}
    integers = {f"at{i}": [i] for i in range(5)} | {"order": [2, 0, 3, 1], "tall": [16, 4], "wide": [4, 16]}
    integers |= {"even": [4, 4, 4], "split": [4, 8, 2], "heads": [8, 4, 2], "tokens": [4, 1, 4], "odd": [2, 4, 8]}
    net = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["" : 17]>
        net (float[4, 4, 256] x) => (float[4, 10] y) {{
            t0 = MatMul(x, first) {" ".join(lines)} flat = Reshape(prefix, wide) y = MatMul(flat, head)
        }}""")
    net.graph.initializer.extend(
        [numpy_helper.from_array((rng.normal(size=s) / s[0] ** 0.5).astype(np.float32), n) for n, s in shapes.items()]
        + [numpy_helper.from_array(np.array(value), name) for name, value in integers.items()]
    )
    return mt.make_trainable(
        net.SerializeToString(), optimizer=mt.SGD(0.1), batch_size=4, trainable="head", batch_axis=0
    )


def count_matmuls(data):
    """Return the matmuls of a step on cached, reordered samples, and those of a first step. Check the weights too."""
    cached, fresh = mt.TrainModel(data), mt.TrainModel(data, tune=False)
    x, y = batch(cached.inputs, 0, rows=8)
    trainer_of(cached).session.native.set_feature_cache(1 << 20)
    counts = []
    for rows in [0, 1, 2, 3], [4, 5, 6, 7], [6, 0, 5, 2]:
        steps = trainer_of(cached).session.native.profile(lambda rows=rows: cached.step(x[rows], y[rows]))
        fresh.step(x[rows], y[rows])
        assert_same_weights(cached.get_weights(), fresh.get_weights(), 1e-4)
        counts.append(sum("MatMul" in operators for _, operators, _ in steps))
    return counts[-1], counts[0]


def test_the_prefix_goes_on_through_a_class_token_and_attention():
    lines = [
        "copies = Expand(token, tokens) longer = Concat<axis=1>(copies, t0) a = Slice(longer, at0, at4, at1)",
        "b = Transpose<perm=[1, 0, 2]>(a) c = Reshape(b, tall) d = MatMul(c, square) e = Reshape(d, split)",
        "q = Transpose<perm=[1, 0, 2]>(e) k = Transpose<perm=[1, 2, 0]>(e) s = MatMul(q, k) p = Softmax(s)",
        "v = MatMul(p, q) f = Gather<axis=1>(v, order) prefix = Reshape(f, even)",
    ]
    assert count_matmuls(with_prefix(lines))[0] == 2  # The head, and its gradient.


def random_operator(pick):
    axis, order = pick([0, 1, 2]), pick([[1, 0, 2], [0, 2, 1], [2, 0, 1], [1, 2, 0]])
    return pick(
        [
            f"Y = Transpose<perm={order}>(X)",
            f"Y = Softmax<axis={axis}>(X)",
            f"Y = Gather<axis={axis}>(X, order)",
            f"Ya = ReduceMean<axes=[{axis}]>(X) Y = Sub(X, Ya)",
            f"Ya = ReduceMean<axes=[{axis}], keepdims=0>(X) Y = Sub(X, Ya)",
            f"Ya = Slice(X, at0, at1, at{axis}) Yb = Slice(X, at1, at4, at{axis}) Y = Concat<axis={axis}>(Yb, Ya)",
            f"Ya = Transpose<perm={order}>(X) Y = {pick(['Add', 'MatMul'])}(X, Ya)",
            f"Y = {pick(['Mul', 'MatMul'])}({pick(['X, square', 'square, X', 'X, cube', 'cube, X'])})",
            f"Ya = Reshape(X, {pick(['split', 'heads', 'odd'])}) Yb = Softmax<axis={axis}>(Ya) Y = Reshape(Yb, even)",
        ]
    )


@pytest.mark.parametrize("seed", range(80))
def test_a_prefix_ends_where_samples_are_mixed(seed):
    pick = random.Random(seed).choice
    lines = [random_operator(pick).replace("X", f"t{i}").replace("Y", f"t{i + 1}") for i in range(3)]
    data = with_prefix([*lines, "prefix = Tanh(t3)"])
    with_cache, without = count_matmuls(data)
    assert with_cache < without  # Equal weights would prove nothing of a cache that was not used.


def frozen_net(inputs, body, **options):
    constants = weights(w=(200, 8), head=(8, 3), scale=8, shift=8, mean=8) | {"variance": np.ones(8), "one": [1]}
    net = source(inputs, f"{body} y = MatMul (pooled, head)", constants)
    return mt.make_trainable(net, optimizer=mt.SGD(0.1), batch_size=4, trainable="head", **options)


def count_skipped(data, batches):
    """Return how many steps of the plan the cache saves in each batch. Check the weights too."""
    cached, fresh = mt.TrainModel(data), mt.TrainModel(data)
    trainer_of(cached).set_feature_cache(1 << 20)
    skipped = []
    for arrays in batches:
        with_cache, without = (
            trainer_of(model).session.native.profile(functools.partial(model.step, *arrays))
            for model in (cached, fresh)
        )
        skipped.append(len(without) - len(with_cache))
    assert_same_weights(cached.get_weights(), fresh.get_weights())
    return skipped


def test_a_prefix_with_reshapes_is_cached_before_a_batch_norm_in_training_mode():
    body = """flat = Flatten (x) a = MatMul (flat, w)
        pooled, m, v = BatchNormalization <training_mode = 1> (a, scale, shift, mean, variance)"""
    x, y = np.random.default_rng(0).normal(size=(4, 10, 20)), np.arange(4) % 3
    skipped = count_skipped(frozen_net("float[N, 10, 20] x", body), [(x, y), (x[::-1], y), (x[1:], y[1:])])
    assert [count > 0 for count in skipped] == [False, True, True]


def test_features_follow_a_length_that_changes():
    body = "a = MatMul (x, w) pooled = ReduceMean <keepdims = 0> (a, one)"
    data = frozen_net("float[N, T, 200] x", body, input_shapes={"x": (4, 6, 200)})
    x, y = np.random.default_rng(0).normal(size=(4, 6, 200)), np.arange(4) % 3
    skipped = count_skipped(data, [(x, y), (x, y), (x[:, :3], y), (x[::-1, :3], y)])
    assert [count > 0 for count in skipped] == [False, True, False, True]
