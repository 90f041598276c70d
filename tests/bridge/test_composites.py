"""The table of composites on its way to the bridge: from today's files, from files without one, and if it is wrong."""

from dataclasses import replace

import numpy as np
import pytest
from compiler.onnx_text import source, weights
from linear_net import Builder
from support import PLAIN, assert_same_weights

import mslite_train as mt
from mslite_train import capi
from mslite_train.formats import msfile
from mslite_train.formats.msfile.composites import CompositeTable
from mslite_train.formats.msfile.enums import Activation
from mslite_train.formats.msfile.manifest import read_manifest
from mslite_train.formats.msfile.old_composites import composites_of
from mslite_train.runtime.open_model import native_of

pytestmark = pytest.mark.skipif(PLAIN, reason="Only the bundled runtime is told of composites.")
RECURRENT = source(
    "float[N, T, 3] x",
    """a = Transpose <perm = [1, 0, 2]> (x) all, last = LSTM <hidden_size = 4> (a, w, r, b)
    features = Squeeze (last, zero) t = Tanh (features) y = MatMul (t, head)""",
    weights(w=(1, 16, 3), r=(1, 16, 4), b=(1, 32), head=(4, 5)) | {"zero": [0]},
)
IMAGES = source(
    "float[N, 2, 8, 8] x",
    """a = Conv (x, w) b = Log (a) c = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (b) d = Flatten (c)
    e = MatMul (d, frozen) f = Tanh (e) y = MatMul (f, head)""",
    weights(w=(2, 2, 1, 1), frozen=(32, 40), head=(40, 5)),
)


@pytest.fixture(autouse=True)
def _tuned(monkeypatch):
    monkeypatch.delenv("MSLITE_TUNE", raising=False)


def recurrent_file():
    return mt.make_trainable(RECURRENT, batch_size=3, input_shapes={"x": (3, 5, 3)}, optimizer=mt.SGD(0.5))


def batch(samples, steps):
    random = np.random.default_rng(steps)
    return random.normal(size=(samples, steps, 3)), random.integers(5, size=samples)


def with_table(data, table):
    graph = msfile.read(data)
    return msfile.write(replace(read_manifest(graph), composites=table).attached_to(graph))


def steps_of(model, run):
    return [label for _, label, _ in native_of(model).profile(run)]


def test_the_table_of_a_file_without_one_is_found_again():
    graph = msfile.read(mt.make_trainable(IMAGES, batch_size=3, trainable=["w", "head"], quantize_frozen=True))
    manifest = read_manifest(graph)

    def summary(entries):
        return sorted((entry.kind, entry.operands, entry.results, entry.operand_gradients) for entry in entries)

    found = composites_of(graph, replace(manifest, composites=None))
    assert {entry.kind for entry in found} == {"cross_entropy", "int8_weight", "max_pool", "tanh"}
    assert summary(found) == summary(manifest.composites.entries)


def test_the_workarounds_of_a_file_from_elsewhere_cost_nothing():
    net = Builder()
    x = net.tensor("x", (1, 4, 4, 8))
    pool = net.node("pool", "MaxPoolFusion", x, kernel_size=(2, 2), strides=(2, 2), pad=(0, 0, 0, 0), format=1)
    y = net.node("tanh", "Activation", pool, activation_type=Activation.TANH)
    model = mt.Model(msfile.write(net.graph([x], [y])))
    steps = "+".join(steps_of(model, lambda: model.predict(np.ones((1, 4, 4, 8))))).split("+")
    assert {"MaxPoolFusion", "Tanh"} <= set(steps)
    assert {"MulFusion", "DivFusion"}.isdisjoint(steps)


def test_a_layer_follows_its_nodes_through_sizes_callbacks_and_exports():
    data = recurrent_file()
    fused, plain = mt.TrainModel(data), mt.TrainModel(data, tune=False)
    for turn, sizes in enumerate([(3, 5), (2, 1), (3, 5), (1, 4), (2, 1), (1, 4), (3, 5)]):
        callbacks = {"after": lambda node: None} if turn % 3 == 1 else {}
        assert fused.step(*batch(*sizes), **callbacks) == pytest.approx(plain.step(*batch(*sizes)), rel=1e-5)
    assert_same_weights(fused.get_weights(), plain.get_weights(), 1e-5)
    assert "LSTMGrad" in steps_of(fused, lambda: fused.step(*batch(2, 3)))
    x, _ = batch(3, 5)
    np.testing.assert_allclose(mt.Model(fused.export_bytes(optimize=False)).predict(x), fused.predict(x), atol=1e-5)


def swapped(names):
    return (names[1], names[0], *names[2:]) if len(names) > 1 else ("head",)


DAMAGE = {
    "swapped operands": lambda entry: replace(entry, operands=swapped(entry.operands)),
    "no operands": lambda entry: replace(entry, operands=()),
    "a result as an operand": lambda entry: replace(entry, operands=(entry.results[-1], *entry.operands[1:])),
    "a weight as a result": lambda entry: replace(entry, results=("head",)),
    "a weight as a gradient": lambda entry: replace(entry, result_gradients=("head",) * len(entry.result_gradients)),
    "another kind": lambda entry: replace(entry, kind="int8_weight"),
    "an unknown kind": lambda entry: replace(entry, kind="future"),
    "another cell": lambda entry: replace(
        entry, options={**entry.options, "kind": "gru", "activations": [["sigmoid"], ["tanh"]]}
    ),
    "a gate twice": lambda entry: replace(entry, options={**entry.options, "gate_order": "iiiiofc"}),
    "no options": lambda entry: replace(entry, options={}),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_an_entry_that_does_not_fit_runs_as_its_nodes(damage):
    data = recurrent_file()
    entries = read_manifest(msfile.read(data)).composites.entries
    damaged = mt.TrainModel(with_table(data, CompositeTable(entries=tuple(map(damage, entries)))))
    plain = mt.TrainModel(data, tune=False)
    for model in damaged, plain:
        model.step(*batch(3, 5))
    assert_same_weights(damaged.get_weights(), plain.get_weights(), 1e-5)
    assert "LSTM" not in steps_of(damaged, lambda: damaged.step(*batch(3, 5)))


@pytest.mark.parametrize("ending", ["y = Identity (a)", "y = Transpose <perm = [0, 2, 1]> (a)", "y = Tanh (a)"])
def test_a_gradient_that_overwrites_the_logits_is_right(ending):
    classes = 1100
    net = source("float[N, 20, 2] x", f"a = MatMul (x, w) {ending}", weights(w=(2, classes)))
    loss = mt.losses.CrossEntropy(weight=np.linspace(1, 2, classes), axis=1 if "perm" in ending else 2)
    data = mt.make_trainable(net, loss=loss, optimizer=mt.SGD(1.0), batch_size=2)
    fused, plain = mt.TrainModel(data), mt.TrainModel(data, tune=False)
    random = np.random.default_rng(0)
    x, y = random.normal(size=(2, 20, 2)), random.integers(classes, size=(2, 20))
    assert fused.evaluate(x, y)["loss"] == pytest.approx(plain.step(x, y), rel=1e-5)
    assert "CrossEntropyGrad" in steps_of(fused, lambda: fused.step(x, y))
    assert_same_weights(fused.get_weights(), plain.get_weights(), 1e-5)


def test_the_librarys_session_refuses_to_resize_a_grouped_convolution():
    net = Builder()
    x = net.tensor("x", (1, 3, 3, 4))
    window = {"kernel_size": (1, 1), "stride": (1, 1), "dilation": (1, 1), "pad_list": (0, 0, 0, 0), "format": 1}
    filters = net.constant("w", np.ones((4, 1, 1, 2)))
    y = net.node("conv", "Conv2DFusion", x, filters, group=2, in_channel=4, out_channel=4, **window)
    with capi.Model(msfile.write(net.graph([x], [y]))) as model, pytest.raises(mt.NativeError, match="grouped"):
        model.resize([(2, 3, 3, 4)])
