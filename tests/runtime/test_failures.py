"""A step that fails, and a lack of memory."""

import numpy as np
import pytest
from linear_net import START, Builder, Reference, add_update, data
from support import PLAIN, assert_same_weights, run_python

import mslite_train as mt
from mslite_train.formats.msfile import write

pytestmark = pytest.mark.skipif(PLAIN, reason="The official library does not say how far a step came.")
GOOD, BAD = np.zeros(1, np.float32), np.full(1, 1000, np.float32)


def fragile(*, late):
    """A regression with Adam, whose step fails on BAD: before any update, or `late` and after that of "weight"."""
    net = Builder()
    x, y, place = net.tensor("x", (8, 5)), net.tensor("y", (8, 3)), net.tensor("place", (1,))
    weight, other = net.constant("weight", START), net.constant("other", np.zeros(2))

    def one():
        """The cross-entropy fails for a label that is no class. Otherwise its gradient here is ±0.5."""
        size = net.node("Gradients/size", "Abs", place)
        label = net.node("Gradients/label", "Cast", size, net.constant("data-1", [34], np.int32))
        logits = net.constant("data-2", np.zeros((1, 2)))
        slope = net.node("Gradients/check", "SparseSoftmaxCrossEntropyWithLogits", logits, label, is_grad=True)
        return net.node("Gradients/one", "MatMulFusion", slope, net.constant("data-3", [[-1] * 3, [1] * 3]))

    error = net.node("_loss_fn/error", "SubFusion", net.node("dense", "MatMulFusion", x, weight, transpose_b=True), y)
    square = net.node("_loss_fn/square", "Square", error)
    loss = net.node("_loss_fn/mean", "ReduceFusion", square, net.constant("axes", [0, 1], np.int32))
    dy = net.node("Gradients/dy", "MulFusion", error, net.constant("data-0", [2 / 24]))
    dy = dy if late else net.node("Gradients/same", "MulFusion", dy, one())
    add_update(net, weight, net.node("Gradients/dense", "MatMulFusion", dy, x, transpose_a=True), "Adam")
    if late:
        slope = net.node("Gradients/slope", "MatMulFusion", one(), net.constant("data-4", np.ones((3, 2))))
        state, rate, momentum = net.constant("state", np.zeros(2)), net.constant("rate", 0.05), net.constant("none", 0)
        net.node("optimizer/other", "ApplyMomentum", other, state, rate, slope, momentum)
    return write(net.graph([x, y, place], [loss]))


@pytest.mark.parametrize(("late", "tune"), [(False, True), (False, False), (True, False)])
def test_a_step_that_fails_before_any_update_changes_nothing(late, tune):
    model, reference = mt.TrainModel(fragile(late=late), tune=tune), Reference("Adam")
    for seed in range(3):
        with pytest.raises(mt.NativeError, match="label 1000"):
            model.step(*data(seed, 8), BAD)
        model.step(*data(seed, 8), GOOD)
        reference.step(*data(seed, 8))
    np.testing.assert_allclose(model.get_weights()["weight"], reference.weight, atol=1e-5)


@pytest.mark.parametrize("steps", [1, 2])
def test_a_half_updated_model_says_so_until_its_weights_are_loaded(steps, tmp_path, monkeypatch):
    monkeypatch.delenv("MSLITE_TUNE", raising=False)
    model, (x, y) = mt.TrainModel(fragile(late=True)), data(0, 8)
    model.set_virtual_batch(steps)
    model.save_weights(tmp_path / "start.safetensors")
    start = model.get_weights()
    with pytest.raises(mt.NativeError, match="half updated"):
        model.step(x, y, BAD)
    model.set_weights({"weight": START})  # A part does not mend it.
    calls = [
        model.get_weights,
        model.export_bytes,
        lambda: model.step(x, y, GOOD),
        lambda: model.predict(x),
        lambda: model.save(tmp_path / "torn.ms"),
        lambda: model.save_weights(tmp_path / "start.safetensors"),
    ]
    for call in calls:
        with pytest.raises(mt.ModelError, match="load_weights"):
            call()
    model.load_weights(tmp_path / "start.safetensors")
    assert_same_weights(model.get_weights(), start)
    for _ in range(steps):
        model.step(x, y, GOOD)
    np.testing.assert_allclose(model.get_weights()["other"], -0.05 * 3, rtol=1e-6)


SWEEP = """
import os, resource, numpy as np, mslite_train as mt
from support import assert_same_weights, batch, open_model

def outcome(call, spare):
    model = open_model("mobile_bn_momentum", threads=2) if call else None
    before = call and model.get_weights()
    arrays, limit = call and batch(model.inputs, 0), resource.getrlimit(resource.RLIMIT_AS)
    used = int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGE_SIZE")
    resource.setrlimit(resource.RLIMIT_AS, (used + int(spare * 2**20), limit[1]))
    try:
        getattr(model, call)(*arrays) if call else open_model("mobile_bn_momentum", threads=3, tune=False)
    except MemoryError:
        resource.setrlimit(resource.RLIMIT_AS, limit)
        if call:
            assert_same_weights(model.get_weights(), before)
            assert model.step(*arrays) == open_model("mobile_bn_momentum").step(*arrays)
        return "short"
    return "enough"

for spare in {spares}:
    if not os.fork():
        print(outcome({call!r}, spare), flush=True)
        os._exit(0)
    assert not os.wait()[1], spare
"""


@pytest.mark.parametrize(
    ("call", "spares"),
    [("", [10, 60, *range(105, 126), 400]), ("step", [0.25, 0.5, 1, 2, 6, 40]), ("gradients", [1, 200])],
)
def test_a_lack_of_memory_is_a_memory_error_and_changes_nothing(call, spares):
    done = run_python(SWEEP.format(call=call, spares=spares))
    assert done.returncode == 0, done.stderr
    assert set(done.stdout.split()) == {"short", "enough"}
