"""An export trains on as its source did, and masked steps count in no metric."""

import keras
import numpy as np
import pytest
import tf_keras
from keras import layers

import mslite_train as mt

RANDOM = np.random.default_rng(0)
X, Y = np.float32(RANDOM.normal(size=(6, 4))), np.float32(RANDOM.uniform(size=(6, 3)))
TOKENS = np.int32(np.triu(np.arange(42).reshape(6, 7) + 1))
ANSWERS = np.float32(RANDOM.integers(2, size=(6, 7, 2)))
pytestmark = pytest.mark.filterwarnings("ignore:.*(legacy|compiled|mask)")


pytestmark = pytest.mark.usefixtures("in_a_new_folder")


def opened(path, rows=6, **options):
    return mt.TrainModel(mt.make_trainable(path, batch_size=rows, **options), threads=1)


def regressor(library, path):
    net = library.Sequential([library.Input((4,)), library.layers.Dense(5, "tanh"), library.layers.Dense(3)])
    net.compile(library.optimizers.SGD(0.3), library.losses.Huber(0.2), run_eagerly=True)
    net.save(path)
    return net


@pytest.mark.parametrize(("library", "path"), [(keras, "net.keras"), (keras, "net.h5"), (tf_keras, "net.h5")])
def test_an_export_keeps_the_compiled_loss_and_optimizer(library, path):
    net = regressor(library, path)
    for _ in range(3):
        model = opened(path)
        net.reset_metrics()
        assert model.step(X, Y) == pytest.approx(net.train_on_batch(X, Y), rel=1e-4)
        model.export(path)
    np.testing.assert_allclose(library.models.load_model(path)(X), net(X), atol=1e-5)


@pytest.mark.parametrize("options", [{"loss": "cross_entropy"}, {"num_classes": 4}])
def test_an_export_drops_a_compiled_loss_that_was_replaced(options):
    regressor(keras, "net.keras")
    opened("net.keras", **options).export("tuned.keras")
    labels, logits = np.arange(6) % 3, keras.models.load_model("tuned.keras")(X)
    wanted = keras.losses.SparseCategoricalCrossentropy(from_logits=True)(labels, logits)
    assert opened("tuned.keras").step(X, labels) == pytest.approx(float(wanted), rel=1e-4)


def tagger(loss, activation=None):
    net = keras.Sequential([keras.Input((7,)), layers.Embedding(43, 4, mask_zero=True), layers.Dense(2, activation)])
    net.compile(keras.optimizers.SGD(1e-20), loss)
    net.save("net.keras")
    return opened("net.keras", rows=4), np.asarray(net(TOKENS))[TOKENS > 0], ANSWERS[TOKENS > 0]


@pytest.mark.parametrize("loss", ["mse", "log_cosh"])
def test_masked_steps_have_no_error(loss):
    model, outputs, labels = tagger(loss)
    metrics = {"mae": "mae", "own": lambda y, out: np.mean(np.abs(y - out))}
    wanted = np.abs(outputs - labels).mean()
    scores = model.evaluate(TOKENS, ANSWERS, metrics=metrics)
    history = model.fit(TOKENS, ANSWERS, metrics=metrics, checkpoint="run.ckpt", checkpoint_every=1, verbose=0)
    assert [scores["mae"], scores["own"], *history["mae"], *history["own"]] == pytest.approx([wanted] * 4, rel=1e-5)


def test_masked_steps_are_neither_right_nor_wrong():
    model, outputs, labels = tagger("binary_crossentropy", "sigmoid")
    scores = model.evaluate(TOKENS, ANSWERS, metrics=["auc"])
    assert scores["accuracy"] == pytest.approx(((outputs > 0.5) == labels).mean())
    margins = outputs[labels == 1][:, None] - outputs[labels == 0]
    assert scores["auc"] == pytest.approx((np.sign(margins).mean() + 1) / 2)


def test_a_run_that_stops_within_an_epoch_remembers_the_masked_steps():
    class Crash:
        def on_batch_begin(self, step, logs):
            if step == 1:
                raise KeyError

    model, outputs, labels = tagger("mse")
    options = {"metrics": ["mae"], "checkpoint": "run.ckpt", "checkpoint_every": 1, "verbose": 0}
    with pytest.raises(KeyError):
        model.fit(TOKENS, ANSWERS, callbacks=[Crash()], **options)
    history = opened("net.keras", rows=4).fit(TOKENS, ANSWERS, **options)
    assert history["mae"] == pytest.approx([np.abs(outputs - labels).mean()], rel=1e-5)


def test_a_head_that_is_added_pools_no_masked_step():
    start = [keras.Input((7,)), layers.Embedding(43, 4, embeddings_initializer="he_normal", mask_zero=True)]
    net = keras.Sequential([*start, layers.Activation("tanh")])
    net.save("net.keras")
    model = opened("net.keras", num_classes=3)
    weights = model.get_weights()
    pooled = np.mean(np.asarray(net(TOKENS)), axis=1, where=TOKENS[..., None] > 0)
    wanted = pooled @ weights["head.weight"].T + weights["head.bias"]
    np.testing.assert_allclose(model.predict(TOKENS), wanted, atol=1e-5)
    model.step(TOKENS, np.arange(6) % 3)
    model.export("tuned.keras")
    np.testing.assert_allclose(keras.models.load_model("tuned.keras")(TOKENS), model.predict(TOKENS), atol=1e-5)
