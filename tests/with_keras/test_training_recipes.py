"""What a Keras file says of its training: the compiled loss and optimizer, constraints, penalties, masks and noise."""

import json
import zipfile

import keras
import numpy as np
import pytest
import tf_keras
from keras import layers, losses, optimizers

import mslite_train as mt

ROWS = 6
WAYS = {"keras": (keras, "keras"), "h5": (keras, "h5"), "h5 of Keras 2": (tf_keras, "h5")}
pytestmark = pytest.mark.filterwarnings("ignore:.*(legacy|compiled|mask|from_logits)")


pytestmark = pytest.mark.usefixtures("in_a_new_folder")


def normal(*shape, seed=0):
    return np.float32(np.random.default_rng([seed, *shape]).normal(size=shape))


def small(end=None, library=keras, **options):
    k = library.layers
    return library.Sequential([library.Input((4,)), k.Dense(5, "tanh", **options), k.Dense(3, end)])


def opened(net, suffix="keras", rows=ROWS, **options):
    net.save(f"net.{suffix}")
    return mt.TrainModel(mt.make_trainable(f"net.{suffix}", batch_size=rows, **options), threads=1)


def assert_alike(net, model, x):
    np.testing.assert_allclose(model.predict(x), net(x, training=False), atol=2e-5)


def follow(net, x, y, loss="mse", optimizer=None, suffix="keras", steps=3):
    """Keras trains the net, and we train its file with no argument but the batch size."""
    library = keras if isinstance(net, keras.Model) else tf_keras
    net.compile(optimizer or library.optimizers.SGD(0.1), loss, run_eagerly=True)
    model = opened(net, suffix)
    for _ in range(steps):
        net.reset_metrics()
        assert model.step(x, y) == pytest.approx(net.train_on_batch(x, y), rel=1e-4)
    assert_alike(net, model, x)
    return model


def saved_by(net, version):
    net.save("new.keras")
    with zipfile.ZipFile("new.keras") as new, zipfile.ZipFile("old.keras", "w") as old:
        for name in new.namelist():
            old.writestr(name, json.dumps({"keras_version": version}) if name == "metadata.json" else new.read(name))
    return "old.keras"


OPTIMIZERS = {
    "default": lambda: "rmsprop",
    "nesterov": lambda: optimizers.SGD(0.05, 0.8, True, weight_decay=0.3),
    "adam": lambda: optimizers.Adam(0.02, 0.8, 0.9, 1e-2, global_clipnorm=0.1),
    "adamw": lambda: optimizers.AdamW(0.02, 0.3, clipnorm=0.1),
    "amsgrad": lambda: optimizers.Adam(0.1, beta_2=0.5, amsgrad=True),
    "centered": lambda: optimizers.RMSprop(0.01, 0.8, 0.5, 1e-3, True, clipvalue=0.05),
    "adagrad": lambda: optimizers.Adagrad(0.1),
    "adadelta": lambda: optimizers.Adadelta(2.0, epsilon=1e-4, weight_decay=0.01),
    "adamax": lambda: optimizers.Adamax(0.02),
    "nadam": lambda: optimizers.Nadam(0.02),
    "scaled": lambda: optimizers.LossScaleOptimizer(optimizers.SGD(0.1)),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_compiled_optimizer(name):
    follow(small(), normal(ROWS, 4), normal(ROWS, 3), optimizer=OPTIMIZERS[name]())


@pytest.mark.parametrize("module", [tf_keras.optimizers, tf_keras.optimizers.legacy], ids=["new", "legacy"])
@pytest.mark.parametrize("name", ["RMSprop", "Adam"])
def test_the_optimizers_of_keras_2(module, name):
    optimizer = getattr(module, name)(0.01, epsilon=1e-2)
    follow(small(library=tf_keras), normal(ROWS, 4), normal(ROWS, 3), optimizer=optimizer, suffix="h5")


@pytest.mark.parametrize("name", ["adamw", "nadam", "centered"])
@pytest.mark.parametrize("way", ["virtual batch", "gradients", "saved"])
def test_an_update_in_parts_is_the_same_with_its_constraints(name, way):
    net, x, y = small(kernel_constraint=keras.constraints.MaxNorm(0.6)), normal(ROWS, 4), normal(ROWS, 3)
    net.compile(OPTIMIZERS[name](), "mse", run_eagerly=True)
    model = opened(net, rows=ROWS // 2 if way == "virtual batch" else ROWS)
    for rate in (0.01, 0.01, 0.01 if name == "centered" else 0.003):
        net.optimizer.learning_rate = model.learning_rate = rate
        net.train_on_batch(x, y)
        if way == "virtual batch":
            model.set_virtual_batch(2)
            model.step(x[::2], y[::2])
            model.step(x[1::2], y[1::2])
        elif way == "gradients":
            model.apply_gradients(model.gradients(x, y))
        else:
            model.step(x, y)
            model.save("saved.ms")
            model = mt.TrainModel("saved.ms", threads=1)
    assert_alike(net, model, x)


CLASSES, SHARES = np.arange(ROWS) % 3, np.float32(np.random.default_rng(0).dirichlet([1, 1, 1], ROWS))
ONE_HOT = np.eye(3, dtype=np.float32)[CLASSES]
LOSSES = {
    "one-hot": ("softmax", "categorical_crossentropy", ONE_HOT),
    "smoothed": (None, losses.CategoricalCrossentropy(from_logits=True, label_smoothing=0.2), ONE_HOT),
    "ignored": (None, losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=1), CLASSES),
    "binary": ("sigmoid", losses.binary_crossentropy, ONE_HOT),
    "hard sigmoid": ("hard_sigmoid", "binary_crossentropy", ONE_HOT),
    "binary smoothed": (None, losses.BinaryCrossentropy(from_logits=True, label_smoothing=0.2), ONE_HOT),
    "focal": (None, losses.BinaryFocalCrossentropy(True, 0.3, 1.5, from_logits=True), ONE_HOT),
    "focal smoothed": ("sigmoid", losses.BinaryFocalCrossentropy(label_smoothing=0.1), ONE_HOT),
    "huber": (None, losses.Huber(0.3), SHARES),
    "sum": (None, losses.MeanAbsoluteError("sum"), SHARES),
    **{name: (None, name, SHARES) for name in ("mae", "log_cosh", "cosine_similarity")},
    **{name: ("softmax", name, SHARES) for name in ("msle", "kld", "poisson")},
    "mape": (None, "mape", SHARES + 20),
    **{name: (None, name, ONE_HOT) for name in ("hinge", "squared_hinge", "categorical_hinge")},
}


@pytest.mark.parametrize("name", LOSSES)
def test_the_compiled_loss(name):
    end, loss, y = LOSSES[name]
    follow(small(end), normal(ROWS, 4), y, loss, steps=2)


@pytest.mark.parametrize("way", WAYS)
def test_a_loss_and_a_weight_for_each_output(way):
    library, suffix = WAYS[way]
    start, k = library.Input((4,)), library.layers
    hidden = k.Dense(5, "tanh")(start)
    net = library.Model(start, [k.Dense(3, name="box")(hidden), k.Dense(3, "softmax", name="kind")(hidden)])
    loss = [library.losses.Huber(0.2), "sparse_categorical_crossentropy"]
    net.compile(library.optimizers.SGD(0.1), loss, loss_weights=[3.0, 0.5], run_eagerly=True)
    model, x = opened(net, suffix), normal(ROWS, 4)
    assert [info.name for info in opened(net, suffix, output="box").outputs] == ["box"]
    for _ in range(2):
        net.reset_metrics()
        assert model.step(x, SHARES, CLASSES) == pytest.approx(net.train_on_batch(x, [SHARES, CLASSES])[0], rel=1e-4)


@pytest.mark.parametrize(("end", "loss"), [("sigmoid", "binary_crossentropy"), (None, "mse")])
def test_new_classes_get_cross_entropy(end, loss):
    net = keras.Sequential([keras.Input((4,)), layers.Dense(5), layers.Dense(1, end)])
    net.compile("sgd", loss)
    model, x = opened(net, num_classes=3), normal(ROWS, 4)
    assert model.evaluate(x, CLASSES)["accuracy"] == np.mean(model.predict(x).argmax(1) == CLASSES)
    assert model.learning_rate == pytest.approx(0.01)
    model.export("tuned.keras")
    assert_alike(keras.models.load_model("tuned.keras"), model, x)


@pytest.mark.parametrize(
    ("optimizer", "loss", "message"),
    [
        (optimizers.Lion, "mse", "optimizer Lion.*Pass optimizer="),
        (lambda: optimizers.SGD(optimizers.schedules.CosineDecay(0.1, 9)), "mse", "CosineDecay.*Pass optimizer="),
        (lambda: optimizers.Adam(use_ema=True), "mse", "use_ema=True.*Pass optimizer="),
        (optimizers.SGD, losses.MeanSquaredError("none"), "reduction='none'.*Pass loss="),
        (optimizers.SGD, "sparse_categorical_crossentropy", "no softmax.*Pass loss="),
        (optimizers.SGD, normal, "custom normal.*Pass loss="),
    ],
)
def test_what_cannot_be_followed_is_refused_unless_it_is_replaced(optimizer, loss, message):
    net, x = small(), normal(ROWS, 4)
    net.compile(optimizer(), loss)
    with pytest.raises(mt.ModelError, match=message):
        opened(net)
    model = opened(net, loss="l1", optimizer=mt.SGD(0.25))
    assert model.learning_rate == 0.25
    assert model.step(x, SHARES) == pytest.approx(np.abs(net(x) - SHARES).mean(), rel=1e-5)


@pytest.mark.parametrize("way", WAYS)
def test_constraints(way):
    library, suffix = WAYS[way]
    k, c = library.layers, library.constraints
    body = [
        k.Conv1D(4, 2, kernel_constraint=c.MinMaxNorm(0.9, 0.95, 0.5, [0, 1]), bias_constraint=c.NonNeg()),
        k.DepthwiseConv1D(2, depth_multiplier=2, depthwise_constraint=c.MaxNorm(0.3, 0)),
        k.SimpleRNN(3, recurrent_constraint=c.UnitNorm(1)),
    ]
    follow(library.Sequential([library.Input((5, 3)), *body]), normal(ROWS, 5, 3), SHARES, suffix=suffix)


def test_another_regularizer_is_refused_only_where_it_matters():
    net = small(kernel_regularizer=keras.regularizers.OrthogonalRegularizer(), name="first")
    with pytest.raises(mt.ModelError, match=r"'first' has the kernel_regularizer OrthogonalRegularizer.*trainable="):
        opened(net)
    assert_alike(net, opened(net, trainable="*bias"), normal(ROWS, 4))


def penalized(library, factor):
    k, l2, start = library.layers, library.regularizers.L2(factor), library.Input((5, 4))
    y = k.MultiHeadAttention(2, 3, activity_regularizer=l2)(start, start)
    y = k.TimeDistributed(k.Dense(4, activity_regularizer=l2))(y)
    y = k.TimeDistributed(library.Sequential([library.Input((4,)), k.Dense(4, activity_regularizer=l2)]))(y)
    return library.Model(start, k.Dense(3)(k.Flatten()(k.ActivityRegularization(l1=factor)(y))))


@pytest.mark.parametrize("way", ["keras", "h5 of Keras 2"])
def test_activity_penalties(way):
    library, suffix = WAYS[way]
    net, x = penalized(library, 0.01), normal(ROWS, 5, 4)
    model = follow(net, x, SHARES, suffix=suffix, steps=2)
    net.reset_metrics()
    assert model.evaluate(x[:4], SHARES[:4])["loss"] == pytest.approx(net.test_on_batch(x[:4], SHARES[:4]), rel=1e-4)


def test_an_activity_penalty_over_time_follows_the_length():
    k = keras.layers
    net = keras.Sequential([keras.Input((None, 4), name="x"), k.TimeDistributed(k.Dense(3, activity_regularizer="l2"))])
    net.add(k.TimeDistributed(keras.Sequential([keras.Input((3,)), k.Dense(3, activity_regularizer="l2")])))
    net.compile("sgd", "mse", run_eagerly=True)
    net.save("net.keras")
    model = mt.TrainModel(mt.make_trainable("net.keras", batch_size=ROWS, input_shapes={"x": (ROWS, 9, 4)}))
    x, y = normal(3, 5, 4), normal(3, 5, 3)
    assert model.step(x, y) == pytest.approx(net.train_on_batch(x, y), rel=1e-4)


def test_activity_penalties_are_sums_before_keras_3_14():
    old, new, x = penalized(keras, 0.01), penalized(keras, 0.01 * ROWS), normal(ROWS, 5, 4)
    new.set_weights(old.get_weights())
    new.compile("sgd", "mse", run_eagerly=True)
    model = mt.TrainModel(mt.make_trainable(saved_by(old, "3.4.1"), loss="mse", batch_size=ROWS))
    assert model.step(x, SHARES) == pytest.approx(new.train_on_batch(x, SHARES), rel=1e-4)


@pytest.mark.parametrize("way", ["keras", "h5 of Keras 2"])
@pytest.mark.parametrize("loss", ["sparse_categorical_crossentropy", "mse", "poisson"])
def test_masked_steps_are_left_out_of_the_loss(way, loss):
    library, suffix = WAYS[way]
    k, x = library.layers, np.int32(np.triu(np.arange(ROWS * 7).reshape(ROWS, 7) % 8 + 1))
    net = library.Sequential([library.Input((7,)), k.Embedding(9, 4, mask_zero=True), k.Dense(3, "softmax")])
    y = x % 3 if "sparse" in loss else np.eye(3, dtype=np.float32)[x % 3]
    model = follow(net, x, y, loss, suffix=suffix, steps=2)
    net.reset_metrics()
    assert model.evaluate(x[:4], y[:4])["loss"] == pytest.approx(net.test_on_batch(x[:4], y[:4]), rel=1e-4)
    model.export("net.tflite")
    if "sparse" in loss:
        accuracy = (model.predict(x).argmax(-1) == y)[x > 0].mean()
        assert model.evaluate(x, y)["accuracy"] == pytest.approx(accuracy)
        assert model.fit(x, y, metrics=["accuracy"], verbose=0)["accuracy"] == pytest.approx([accuracy])


def test_a_batch_norm_for_each_step_has_its_own_statistics():
    net = keras.Sequential([keras.Input((3, 4)), layers.TimeDistributed(layers.BatchNormalization(momentum=0.6))])
    follow(net, normal(ROWS, 3, 4) + np.float32([[0], [2], [5]]), normal(ROWS, 3, 4, seed=1))


def test_short_batches_keep_the_biased_variance():
    net = keras.Sequential([keras.Input((4,)), layers.Dense(3), layers.BatchNormalization(momentum=0.5)])
    model = follow(net, normal(3, 4), normal(3, 3, seed=1))
    np.testing.assert_allclose(model.predict(normal(1, 4)), net(normal(1, 4)), atol=2e-5)


def test_masked_statistics_are_refused_unless_they_are_frozen():
    net = keras.Sequential([keras.Input((3, 4)), layers.Masking(), layers.BatchNormalization()])
    with pytest.raises(mt.ModelError, match=r"gets a mask.*freeze_statistics=True"):
        opened(net, loss="mse")
    assert_alike(net, opened(net, loss="mse", freeze_statistics=True), normal(ROWS, 3, 4))


@pytest.mark.parametrize("make", [lambda: layers.Dropout(0.5), layers.BatchNormalization])
def test_training_true_is_refused_where_keras_obeys_it(make):
    start, x = keras.Input((4,)), normal(ROWS, 4)
    net = keras.Model(start, layers.Dense(3)(make()(start, training=True)))
    old = saved_by(net, "3.12.0")
    with pytest.raises(mt.ModelError, match="training=True"):
        mt.convert("new.keras")
    kernel, bias = net.layers[-1].get_weights()
    wanted = np.asarray(net.layers[1](x, training=False)) @ kernel + bias
    np.testing.assert_allclose(mt.Model(mt.convert(old)).predict(x), wanted, atol=1e-5)


def test_a_dropout_that_is_called_with_training_false():
    start = keras.Input((4,))
    follow(keras.Model(start, layers.Dense(3)(layers.Dropout(0.5)(start, training=False))), normal(ROWS, 4), SHARES)


@pytest.mark.parametrize("way", ["keras", "h5 of Keras 2"])
def test_a_frozen_cell(way):
    library, suffix = WAYS[way]
    k = library.layers
    net = library.Sequential([library.Input((2, 4)), k.RNN(k.GRUCell(4, trainable=False)), k.Dense(3)])
    follow(net, normal(ROWS, 2, 4), SHARES, suffix=suffix, steps=2)


@pytest.mark.parametrize("suffix", ["keras", "h5"])
def test_layers_with_lora(suffix):
    body = [layers.Embedding(7, 4), layers.Conv1D(4, 2), layers.Flatten(), layers.Dense(3)]
    net, x = keras.Sequential([keras.Input((3,)), *body]), np.arange(ROWS * 3, dtype="i").reshape(-1, 3) % 7
    for layer in (layer for layer in body if layer.weights):
        layer.enable_lora(2, 3)
        layer.trainable_weights[-1].assign(normal(*layer.trainable_weights[-1].shape) / 4)
    net.save(f"net.{suffix}")
    assert_alike(net, mt.Model(mt.convert(f"net.{suffix}")), x)
    net = keras.models.load_model(f"net.{suffix}")
    follow(net, x, SHARES, suffix=suffix, steps=2).export(f"tuned.{suffix}")
    np.testing.assert_allclose(keras.models.load_model(f"tuned.{suffix}")(x), net(x), atol=2e-5)


def test_operations_mean_what_they_do_in_keras():
    start, o = keras.Input((6,)), keras.ops
    a, b, whole = start[:, :3], start[:, 3:], o.cast(start[:, :3], "int32")
    results = [
        o.logical_or(a, b), o.logical_not(a), o.logical_xor(a, whole), o.all(a, 1, True), o.any(b, 1, True),
        o.max(a, 1, True, initial=2.5), o.min(b, 1, True), o.where(a, b, 0.5), o.where(a > b, whole, b),
        o.multiply(a > 0, 3), o.equal(a > 0, 2), o.celu(a, 0.5), o.exp(whole), o.clip(a, -1, 2.5),
        o.reshape(o.log_softmax(o.stack([a, b], 1), 1), (-1, 6)), *o.split(start, [1, 4], 1),
    ]  # fmt: skip
    net = keras.Model(start, [o.cast(y, "float32") for y in results])
    net.save("net.keras")
    x = np.float32([[2, 0, -1.5, 3, 0, 4], [0, 0, 0, 0, 2, 0], [0.5, 3, -2, 0, 0, 0]])
    for ours, theirs in zip(mt.Model(mt.convert("net.keras")).predict(x), net(x), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize(
    "layer",
    [layers.GaussianNoise(0.7, seed=0), layers.GaussianDropout(0.3, seed=0), layers.RandomFlip(seed=0)],
    ids=lambda x: x.name,
)
def test_noise_has_keras_moments_and_is_gone_in_eval_mode(layer):
    net = keras.Sequential([keras.Input((4, 5, 2)), layers.Dense(2), layer])
    x = np.tile(normal(1, 4, 5, 2), (2048, 1, 1, 1))
    y = np.asarray(net(x, training=False))

    def moments(labels, y):
        return (np.abs(y - labels) + (y - labels) ** 2).mean((1, 2, 3))

    model = opened(net, rows=len(x), loss=moments, optimizer=mt.SGD(0))
    # Over 2,048 samples, the share of flipped ones has a relative deviation of 2% on each side.
    assert model.step(x, y) == pytest.approx(moments(y, np.asarray(net(x, training=True))).mean(), rel=0.08)
    assert_alike(net, model, x)
    model.export("net.tflite")
    assert_alike(net, mt.Model(mt.convert("net.tflite")), x[:2])


def test_other_augmentation_is_refused_unless_it_is_left_out():
    net = keras.Sequential([keras.Input((4, 4, 3)), layers.RandomFlip(), layers.RandomHue(0.2), layers.Dense(2)])
    with pytest.raises(mt.ModelError, match=r"RandomHue layer .*augment=False"):
        opened(net, loss="mse")
    x = normal(ROWS, 4, 4, 3)
    assert opened(net, loss="mse", augment=False).step(x, np.asarray(net(x, training=False))) < 1e-10


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("has_a_top", [True, False])
def test_class_names_travel_with_an_export(way, has_a_top):
    library, suffix = WAYS[way]
    net = library.Sequential([library.Input((4,)), library.layers.Dense(5), library.layers.LayerNormalization()])
    model = opened(small(library=library) if has_a_top else net, suffix, num_classes=2)
    model.set_class_names(["Käfer", "007"])
    model.export(f"tuned.{suffix}")
    assert_alike(library.models.load_model(f"tuned.{suffix}"), model, normal(ROWS, 4))
    assert list(mt.TrainModel(mt.make_trainable(f"tuned.{suffix}")).class_names) == ["Käfer", "007"]
