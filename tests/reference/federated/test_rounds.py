"""Flower's strategies and our ClientApp in one process. The messages go through Flower's own serialization."""

import io
import os
from functools import partial
from types import SimpleNamespace

os.environ["FLWR_TELEMETRY_ENABLED"] = "0"  # Flower reads it on import.

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord, Context, RecordDict
from flwr.common import serde
from flwr.serverapp.strategy import FedAvg, FedAvgM, FedMedian, FedProx
from flwr.supercore.task_identity import TaskIdentity
from onnx import numpy_helper, parser
from support import assert_same_weights, batch, model_path, open_model, run_python
from test_public_api import signature

import mslite_train as mt
from mslite_train import federated

ROWS, RATE, MOMENTUM = 8, 0.1, 0.9
RNG = np.random.default_rng(0)
START = {"w": RNG.normal(size=(3, 5)).astype(np.float32), "b": RNG.normal(size=3).astype(np.float32)}
BATCHES = [(RNG.normal(size=(ROWS, 5)).astype(np.float32), RNG.integers(3, size=ROWS)) for _ in range(4)]
# Shuffling cannot change one batch, and a list of batches keeps its order.
SMALL, LARGE = BATCHES[0], BATCHES[1:]


def trainable(text, weights, **options):
    net = parser.parse_model(f'<ir_version: 8, opset_import: ["" : 13]> {text}')
    net.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in weights.items())
    return mt.make_trainable(net.SerializeToString(), batch_size=ROWS, **options)


def linear(optimizer):
    text = "net (float[1, 5] x) => (float[1, 3] y) { y = Gemm<transB = 1>(x, w, b) }"
    return trainable(text, START, optimizer=optimizer)


@pytest.fixture(scope="module")
def net():
    return linear(mt.SGD(RATE, momentum=MOMENTUM))


def probabilities(weights, x):
    scores = np.exp(x.astype(np.float64) @ weights["w"].T + weights["b"])
    return scores / scores.sum(axis=1, keepdims=True)


def descend(weights, batches, velocity=None, rate=RATE):
    """The same model and optimizer in NumPy. `velocity` is updated in place."""
    weights, velocity = dict(weights), {} if velocity is None else velocity
    for x, y in batches:
        error = (probabilities(weights, x) - np.eye(3)[y]) / len(x)
        for name, gradient in (("w", error.T @ x), ("b", error.sum(axis=0))):
            velocity[name] = MOMENTUM * velocity.get(name, 0) + gradient
            weights[name] = weights[name] - rate * velocity[name]
    return weights


def mean(small, large):
    return {name: (8 * small[name] + 24 * large[name]) / 32 for name in small}


def record(weights):
    return ArrayRecord({name: Array(value) for name, value in weights.items()})


def plain(arrays):
    return {name: array.numpy() for name, array in arrays.items()}


@pytest.fixture(autouse=True)
def identity(monkeypatch):
    """Flower's runtime sets these before a strategy makes its first message."""
    for name in ("_task_id", "_run_id", "_node_id"):
        monkeypatch.setattr(TaskIdentity, name, 1)


class Clients:
    """The part of a Grid that strategies use, with a client for each data set."""

    def __init__(self, model, *datasets, **options):
        self.app = federated.client_app(model, lambda context: datasets[context.node_id], **options)
        self.contexts = [Context(1, node, {}, RecordDict(), {}) for node in range(len(datasets))]
        self.replies = []

    def get_node_ids(self):
        return range(len(self.contexts))

    def send_and_receive(self, messages, timeout):
        replies = []
        for message in sorted(messages, key=lambda message: message.metadata.dst_node_id):
            node = message.metadata.dst_node_id
            self.contexts[node] = serde.context_from_proto(serde.context_to_proto(self.contexts[node]))
            reply = self.app(serde.message_from_proto(serde.message_to_proto(message)), self.contexts[node])
            replies.append(serde.message_from_proto(serde.message_to_proto(reply)))
        self.replies += replies
        return replies

    def run(self, arrays=None, *, rounds=1, strategy=FedAvg, config=None, **options):
        options = {"fraction_evaluate": 0.0, "min_train_nodes": 1, "min_available_nodes": 1} | options
        arrays = record(START) if arrays is None else arrays
        return strategy(**options).start(self, arrays, rounds, train_config=ConfigRecord(config or {}))


def test_a_round_of_two_clients_is_the_weighted_mean(net):
    result = Clients(net, SMALL, LARGE).run()
    wanted = mean(descend(START, [SMALL]), descend(START, LARGE))
    assert_same_weights(plain(result.arrays), wanted, 1e-6)
    model = mt.TrainModel(net)
    federated.set_arrays(model, result.arrays)
    scores = mt.Model(model.export_bytes()).predict(SMALL[0])
    np.testing.assert_allclose(scores, SMALL[0] @ wanted["w"].T + wanted["b"], atol=1e-5)


@pytest.mark.parametrize("keep", [False, True])
def test_momentum_restarts_or_stays_on_its_client(net, keep):
    wanted, (small, large) = START, ({}, {}) if keep else (None, None)
    for _ in range(3):
        wanted = mean(descend(wanted, [SMALL], small), descend(wanted, LARGE, large))
    assert_same_weights(plain(Clients(net, SMALL, LARGE, keep_optimizer=keep).run(rounds=3).arrays), wanted, 1e-5)


def test_clients_adapt_no_normalization_and_need_the_servers(tmp_path):
    layers = mt.layers
    source = mt.make_trainable(layers.Sequential([layers.Input((5,)), layers.Normalization(), layers.Dense(3)], seed=0))
    raw = SMALL[0] + 100, SMALL[1]
    server = mt.TrainModel(source)
    with pytest.raises(mt.InputError, match="never adapted"):
        Clients(source, raw).run(federated.get_arrays(server))
    server.fit(*raw, epochs=0)
    with pytest.raises(mt.InputError, match="another base"):
        Clients(source, raw).run(federated.get_arrays(server))
    server.save(tmp_path / "adapted.ms")
    result = Clients(tmp_path / "adapted.ms", raw).run(federated.get_arrays(server))
    server.fit(*raw)
    assert_same_weights(plain(result.arrays), plain(federated.get_arrays(server)), 1e-6)


def test_one_client_that_keeps_adams_state_trains_as_without_rounds():
    source = linear(mt.Adam(0.05))
    alone = mt.TrainModel(source)
    alone.fit(LARGE, epochs=3)
    assert_same_weights(plain(Clients(source, LARGE, keep_optimizer=True).run(rounds=3).arrays), alone.get_weights())


@pytest.mark.parametrize("config", [{}, {"lr": 0.02}])
def test_kept_optimizer_state_does_not_bring_back_the_files_rate(net, config):
    def opened(context):
        model = mt.TrainModel(net)
        model.learning_rate = 0.02
        return model

    result = Clients(opened, LARGE, keep_optimizer=True).run(rounds=3, config=config)
    assert_same_weights(plain(result.arrays), descend(START, LARGE * 3, rate=0.02), 1e-5)


def test_an_error_does_not_quote_the_model(net):
    with pytest.raises(mt.InputError, match=r"It returned bytes\.$"):
        Clients(lambda context: net, SMALL).run()


def test_another_model_does_not_take_over_the_kept_state(net):
    before, after = Clients(linear(mt.Adam()), LARGE, keep_optimizer=True), Clients(net, LARGE, keep_optimizer=True)
    before.run()
    after.contexts = before.contexts
    assert_same_weights(plain(after.run().arrays), descend(START, LARGE), 1e-6)


def test_the_server_sets_the_rate_and_the_epochs(net):
    result = Clients(net, LARGE, epochs=5).run(config={"lr": 0.02, "local-epochs": 2})
    assert_same_weights(plain(result.arrays), descend(START, LARGE * 2, rate=0.02), 1e-6)


def test_a_generator_is_counted_and_read_for_each_epoch(net):
    clients = Clients(net, None)
    clients.app = federated.client_app(net, lambda context: iter(LARGE), epochs=2)
    assert_same_weights(plain(clients.run().arrays), descend(START, LARGE * 2), 1e-6)
    assert clients.replies[0].content["metrics"]["num-examples"] == 24


def test_a_seed_repeats_a_run_and_each_round_has_its_own_order(net):
    data = tuple(map(np.concatenate, zip(*LARGE, strict=True)))
    clients = Clients(net, data, seed=1)
    clients.run(rounds=2)
    first, second = (plain(reply.content["arrays"]) for reply in clients.replies)
    assert_same_weights(plain(clients.run().arrays), first)
    assert not np.allclose(plain(clients.run(record(first)).arrays)["w"], second["w"], atol=1e-4)


def test_replies_keep_the_servers_key_and_order(net):
    for names in ("wb", "bw"):
        arrays = record({name: START[name] for name in names})
        options = {"strategy": FedAvgM, "server_learning_rate": 0.5, "arrayrecord_key": "model"}
        result, trained = Clients(net, LARGE).run(arrays, **options), descend(START, LARGE)
        assert_same_weights(plain(result.arrays), {name: (START[name] + trained[name]) / 2 for name in names}, 1e-6)


def test_evaluation_is_weighted_by_samples(net):
    held_out = [(SMALL[0][:3], SMALL[1][:3]), None, LARGE]
    clients = Clients(net, SMALL, SMALL, SMALL, validation_data=lambda context: held_out[context.node_id])
    result = clients.run(fraction_evaluate=1.0)
    x, y = map(np.concatenate, zip(held_out[0], *LARGE, strict=True))
    found = probabilities(plain(result.arrays), x)
    wanted = {"loss": -np.log(found[np.arange(27), y]).mean(), "accuracy": np.mean(found.argmax(axis=1) == y)}
    assert dict(result.evaluate_metrics_clientapp[1]) == pytest.approx(wanted, abs=1e-5)
    assert not Clients(net, SMALL, SMALL).run(fraction_evaluate=1.0).evaluate_metrics_clientapp


@pytest.mark.parametrize("strategy", [FedAvg, FedMedian])
@pytest.mark.parametrize("nothing", [None, [], ([], []), (SMALL[0][:0], SMALL[1][:0]), lambda: iter(())])
def test_a_client_without_data_sits_the_round_out(net, nothing, strategy):
    clients = Clients(net, nothing, LARGE)
    assert_same_weights(plain(clients.run(strategy=strategy).arrays), descend(START, LARGE), 1e-6)
    assert "no training data" in clients.replies[0].error.reason


def test_a_client_without_data_can_answer_with_the_servers_weights(net):
    clients = Clients(net, None, LARGE, sit_out=False)
    assert_same_weights(plain(clients.run().arrays), descend(START, LARGE), 1e-6)
    assert_same_weights(plain(clients.replies[0].content["arrays"]), START)


def test_a_run_in_which_nobody_trained_is_not_exported(net):
    with pytest.raises(mt.InputError, match="no client trained"):
        federated.set_arrays(mt.TrainModel(net), Clients(net, None, None).run().arrays)


def pickled():
    file = io.BytesIO()
    np.save(file, np.array([SimpleNamespace()] * 3), allow_pickle=True)
    return Array("float32", (3,), "numpy.ndarray", file.getvalue())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"b": None}, "lack 'b'"),
        ({"accum.w": Array(START["w"])}, "have 'accum.w'"),
        ({"b": Array(np.zeros(4, np.float32))}, r"'b' has the shape \(3,\), got \(4,\)"),
        ({"b": Array(np.array([0, np.nan, 0]))}, "'b'"),
        ({"b": Array(np.array(["x", "y", "z"]))}, "'b'"),
        ({"b": Array("float32", (3,), "numpy.ndarray", b"")}, "'b' cannot be read"),
        ({"b": Array("float32", (3,), "other", bytes(12))}, "'b' cannot be read"),
        ({"b": pickled()}, "'b' cannot be read"),
    ],
)
def test_a_mismatched_tensor_is_named_and_changes_nothing(net, change, message):
    changed = {name: Array(value + 1) for name, value in START.items()} | change
    bad, model = ArrayRecord({name: array for name, array in changed.items() if array is not None}), mt.TrainModel(net)
    with pytest.raises(mt.InputError, match=message):
        federated.set_arrays(model, bad)
    assert_same_weights(model.get_weights(), START)

    clients, velocity = Clients(net, LARGE, keep_optimizer=True), {}
    first = clients.run().arrays
    with pytest.raises(mt.InputError, match=message):
        clients.run(bad)
    wanted = descend(descend(START, LARGE, velocity), LARGE, velocity)
    assert_same_weights(plain(clients.run(first).arrays), wanted, 1e-5)


@pytest.fixture(scope="module")
def partly_frozen():
    text = """net (float[1, 5] x) => (float[1, 3] y) {
        a = BatchNormalization(x, frozen_scale, frozen_shift, frozen_mean, frozen_variance)
        c = Gemm<transB = 1>(a, w, frozen_bias)
        y = BatchNormalization(c, scale, shift, mean, variance)
    }"""
    parts, rng = ("scale", "shift", "mean", "variance"), np.random.default_rng(1)
    sizes = {f"frozen_{part}": 5 for part in parts} | dict.fromkeys([*parts, "frozen_bias"], 3)
    weights = {name: rng.uniform(0.5, 1.5, size).astype(np.float32) for name, size in sizes.items()}
    return trainable(text, weights | {"w": START["w"]}, optimizer=mt.Adam(), trainable=["w", "scale", "shift"])


@pytest.mark.parametrize("statistics", [True, False])
def test_what_travels(partly_frozen, statistics):
    wanted = {"w", "scale", "shift"} | ({"mean", "variance"} if statistics else set())
    arrays = federated.get_arrays(mt.TrainModel(partly_frozen), statistics=statistics)
    clients = Clients(partly_frozen, LARGE, statistics=statistics, keep_optimizer=True)
    clients.run(arrays, rounds=2)
    content = clients.replies[-1].content
    assert set(arrays) == set(content["arrays"]) == wanted | {base := list(arrays)[-1]}
    assert (base.startswith("mslite-train base "), arrays[base].numpy().size) == (True, 0)
    mt.TrainModel(partly_frozen).set_weights(plain(arrays))
    assert set(content) == {"arrays", "metrics"}
    assert set(content["metrics"]) == {"train_loss", "num-examples"}
    with pytest.raises(mt.InputError, match=r"'mean', 'variance'.*statistics="):
        Clients(partly_frozen, LARGE, statistics=not statistics).run(arrays)


def test_statistics_that_do_not_travel_stay_on_their_client(partly_frozen):
    alone = mt.TrainModel(partly_frozen)
    clients = Clients(partly_frozen, LARGE, validation_data=lambda _: SMALL, statistics=False, keep_optimizer=True)
    arrays = federated.get_arrays(alone, statistics=False)
    result = clients.run(arrays, rounds=3, fraction_evaluate=1.0, min_evaluate_nodes=1)
    alone.fit(LARGE, epochs=3)
    assert dict(result.evaluate_metrics_clientapp[3]) == pytest.approx(alone.evaluate(SMALL))


def test_a_negative_variance_is_refused(partly_frozen):
    model = mt.TrainModel(partly_frozen)
    arrays = federated.get_arrays(model)
    arrays["variance"] = Array(-np.ones(3, np.float32))
    with pytest.raises(mt.InputError, match="'variance' is negative"):
        federated.set_arrays(model, arrays)


def test_a_convolutional_model_from_mindspore():
    name = "mobile_bn_momentum"
    server, own = open_model(name), [open_model(name), open_model(name)]
    data = [[batch(server.inputs, seed) for seed in seeds] for seeds in ([0], [1, 2, 3])]
    result = Clients(model_path(name), *data).run(federated.get_arrays(server))
    federated.set_arrays(server, result.arrays)
    for model, batches in zip(own, data, strict=True):
        model.fit(batches)
    assert_same_weights(server.get_weights(), mean(*(model.get_weights() for model in own)), 1e-6)


def test_fedprox_is_refused_and_not_ignored(net):
    with pytest.raises(mt.UnsupportedError, match="FedProx"):
        Clients(net, LARGE).run(strategy=FedProx, proximal_mu=0.1)


def test_mods_see_every_message(net):
    seen = []

    def mod(message, context, call_next):
        seen.append(message.metadata.message_type)
        return call_next(message, context)

    Clients(net, SMALL, SMALL, mods=[mod]).run(fraction_evaluate=1.0)
    assert seen == ["train", "train", "evaluate", "evaluate"]


@pytest.mark.parametrize(
    "mistake",
    [
        lambda net: federated.client_app(mt.TrainModel(net), print),
        lambda net: federated.client_app(None, print),
        lambda net: federated.client_app(net, SMALL),
        lambda net: federated.client_app(net, print, validation_data=SMALL),
        lambda net: federated.client_app(net, print, epochs=0),
        lambda net: federated.client_app(net, print, seed=-1),
        lambda net: federated.client_app(net, print, keep_optimizer="reset"),
        lambda net: federated.client_app(net, print, mods=print),
        lambda net: federated.get_arrays(net),
        lambda net: federated.get_arrays(mt.TrainModel(net), statistics="no"),
        lambda net: federated.set_arrays(mt.TrainModel(net), START),
        lambda net: Clients(net, (SMALL[0][:0], SMALL[1])).run(),
        lambda net: Clients(net, SMALL).run(config={"lr": "fast"}),
        lambda net: Clients(net, SMALL).run(config={"local-epochs": 0}),
    ],
)
def test_bad_arguments(net, mistake):
    with pytest.raises(mt.InputError):
        mistake(net)


def test_without_flower_the_error_names_the_extra():
    done = run_python("""
        import sys
        sys.modules["flwr"] = None
        import mslite_train as mt
        try:
            from mslite_train import federated
        except mt.Error as error:
            print(error)
    """)
    assert "mslite-train[flower]" in done.stdout, done.stderr


def test_names_and_signatures_are_the_pinned_ones():
    assert [signature(f"mt.federated.{name}", getattr(federated, name)) for name in sorted(federated.__all__)] == [
        "mt.federated.client_app(model, data, *, validation_data=None, epochs=1, seed=None, statistics=True, "
        "keep_optimizer=False, sit_out=True, mods=())",
        "mt.federated.get_arrays(model, *, statistics=True)",
        "mt.federated.set_arrays(model, arrays)",
    ]


@pytest.mark.parametrize("strategy", [FedAvg, FedMedian, partial(FedAvgM, server_momentum=0.5)])
def test_the_base_travels_through_the_rounds_and_another_is_refused(strategy):
    text = "net (float[1, 5] x) => (float[1, 3] y) { y = Gemm<transB = 1>(x, w, b) }"
    own, other = (trainable(text, START | {"w": sign * START["w"]}, trainable="b") for sign in (1, -1))
    server = mt.TrainModel(own)
    arrays = Clients(own, SMALL, LARGE).run(federated.get_arrays(server), rounds=2, strategy=strategy).arrays
    federated.set_arrays(server, arrays)
    assert not np.allclose(server.get_weights()["b"], START["b"])
    with pytest.raises(mt.InputError, match="another base"):
        federated.set_arrays(mt.TrainModel(other), arrays)
    with pytest.raises(mt.InputError, match="another base"):
        Clients(other, SMALL).run(arrays)
