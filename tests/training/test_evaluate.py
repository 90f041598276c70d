import numpy as np
import pytest
from linear_net import START, Builder, add_update, data
from support import assert_same_weights, batch, open_model

import mslite_train as mt
from mslite_train.formats.msfile import write


@pytest.mark.parametrize("name", ["mlp_sgd", "lenet_momentum_onehot", "regressor_mse_adam"])
def test_each_sample_counts_once_with_the_runtimes_own_loss(name):
    model = open_model(name)
    model.learning_rate = 0
    x, y = batch(model.inputs, 0, 37)
    spare = [model.step(x[[row] * 32], y[[row] * 32]) for row in range(32, 37)]
    scores = model.evaluate(x, y)
    assert scores["loss"] == pytest.approx((32 * model.step(x[:32], y[:32]) + sum(spare)) / 37, rel=1e-5)
    assert model.evaluate([(x[:5], y[:5]), (x[5:], y[5:])]) == scores
    if name == "regressor_mse_adam":
        assert list(scores) == ["loss"]
    else:
        assert scores["accuracy"] == np.mean(model.predict(x).argmax(1) == (y if y.ndim == 1 else y.argmax(1)))


def with_loss(*steps):
    """A linear model of two inputs, x + extra, whose loss is those operators on its error."""
    net = Builder()
    x, extra, y = net.tensor("x", (8, 5)), net.tensor("extra", (8, 5)), net.tensor("y", (8, 3))
    weight, both = net.constant("weight", START), net.node("both", "AddFusion", x, extra)
    value = error = net.node(
        "_loss_fn/error", "SubFusion", net.node("dense", "MatMulFusion", both, weight, transpose_b=True), y
    )
    for number, step in enumerate(steps):
        name = f"_loss_fn/{number}"
        if step in ("mean", "sum"):
            axes = net.constant(f"axes{number}", [0, 1], np.int32)
            value = net.node(name, "ReduceFusion", value, axes, coeff=1.0, mode=4 * (step == "sum"))
        else:
            value = net.node(name, step, value)
    add_update(net, weight, net.node("Gradients/dense", "MatMulFusion", error, both, transpose_a=True), "SGD")
    return mt.TrainModel(write(net.graph([x, extra, y], [value])))


X, Y = data(0, 11)
ERROR = 3 * X @ START.T - Y


@pytest.mark.parametrize(
    ("steps", "wanted"), [(("Abs", "mean"), np.abs(ERROR).mean()), (("Square", "sum"), 24 * np.square(ERROR).mean())]
)
def test_other_losses_and_several_inputs(steps, wanted):
    model = with_loss(*steps)
    for given in ((X, 2 * X, Y), ([X, 2 * X], Y), (([X, 2 * X], Y),), ([((X, 2 * X), Y)],)):
        assert model.evaluate(*given)["loss"] == pytest.approx(wanted, rel=1e-5)


@pytest.mark.parametrize("steps", [("ZerosLike", "mean"), ("Abs", "mean", "Square")])
def test_an_unknown_loss_is_asked_for(steps):
    model = with_loss(*steps)
    with pytest.raises(mt.UnsupportedError, match="Pass loss="):
        model.fit([X, X], Y, validation_data=([X, X], Y))
    scores = model.evaluate([X, 2 * X], Y, loss=lambda labels, outputs: (outputs - labels).max(axis=1))
    assert scores == {"loss": pytest.approx(ERROR.max(axis=1).mean(), rel=1e-5)}


def test_batch_norm_moves_only_in_training_and_rows_are_independent():
    model = open_model("mobile_bn_momentum")
    x, y = batch(model.inputs, 0, 40)
    start = model.get_weights()
    model.fit(x, y)
    exported_in_train_mode, trained = model.export_bytes(), model.get_weights()
    statistics = trained.keys() - model.get_weights(trainable=True).keys()
    assert statistics
    assert all((trained[name] != start[name]).any() for name in statistics)
    model.evaluate(x, y)
    outputs = model.predict(x)
    assert_same_weights(model.get_weights(), trained)
    assert exported_in_train_mode == model.export_bytes()
    np.testing.assert_allclose(mt.Model(exported_in_train_mode).predict(x), outputs, atol=1e-4)
    np.testing.assert_allclose(model.predict(np.concatenate([x[:1], 100 * x[1:9]]))[0], outputs[0], atol=1e-6)
