"""Every train and export function of model_c.h, against the official library's records."""

import sys
import threading

import numpy as np
import onnx.parser
import pytest
from support import OFFICIAL, PLAIN, RECORDS, assert_matches_record, batch, model_path

import mslite_train as mt
from mslite_train import capi
from mslite_train.capi._ffi import ffi
from mslite_train.capi.runtime import runtime
from mslite_train.formats import msfile

# The official library logs why a call failed. The bridge says it through a function of its own.
GIVES_REASONS = OFFICIAL or not PLAIN
each_model = pytest.mark.parametrize("name", RECORDS)
WEIGHTS = capi.QuantizationType.WEIGHT


def build(name="mlp_sgd", source=None, **config):
    return capi.Model(source or model_path(name), train=capi.TrainConfig(**config))


def feed(model, seed):
    for tensor, array in zip(model.inputs, batch(model.inputs, seed), strict=True):
        tensor.write(array)


def run(model, seed=99):
    feed(model, seed)
    model.run_step()
    return model.outputs[0].read()


def train(model, seeds=range(12)):
    model.train_mode = True
    losses = [run(model, seed).item() for seed in seeds]
    model.train_mode = False
    return losses


@pytest.mark.parametrize("threads", [1, 2])
def test_dropout_keeps_its_share_and_its_gradient_has_the_same_mask(threads):
    """Threads draw its numbers in no fixed order, so no record holds for them."""
    net = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["" : 17]>
        net (float[1, 4096] x) => (float[1, 4096] y) <float ratio = {0.75}, bool on = {1}> {
            a = Mul (x, w) y = Dropout (a, ratio, on)
        }""")
    net.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((1, 4096), np.float32), "w"))
    data = mt.make_trainable(net.SerializeToString(), loss="mse", optimizer=mt.SGD(1), batch_size=1)
    model = capi.Model(data, context=capi.Context(threads=threads), train=capi.TrainConfig())
    model.train_mode = True
    for tensor, value in zip(model.inputs, (1, 0), strict=True):
        tensor.write(np.full(tensor.shape, value, np.float32))
    model.run_step()
    (change,) = (1 - tensor.read() for tensor in model.get_weights() if tensor.name == "w")
    assert set(change.flat) == {0, 2 * 16 / 4096}
    assert (change > 0).mean() == pytest.approx(0.25, abs=0.03)
    assert model.outputs[0].read().item() == pytest.approx(16 * (change > 0).mean())


@pytest.mark.parametrize(("name", "threads"), [(n, t) for n in RECORDS for t in (1, 2) if t == 1 or "dropout" not in n])
def test_training(name, threads):
    model = capi.Model(model_path(name).read_bytes(), context=capi.Context(threads=threads), train=capi.TrainConfig())
    record = RECORDS[name]["training"]
    assert not model.train_mode
    assert_matches_record(run(model), record["before"])
    assert_matches_record(train(model), record["losses"])
    assert_matches_record(run(model), record["after"])


@each_model
def test_learning_rate(name):
    model = build(name)
    model.learning_rate /= 4
    assert model.learning_rate == pytest.approx(RECORDS[name]["learning_rate"]["rate"])
    assert_matches_record(train(model), RECORDS[name]["learning_rate"]["losses"])


@each_model
def test_virtual_batch(name):
    model = build(name)
    model.setup_virtual_batch(3)
    assert model.learning_rate == pytest.approx(RECORDS[name]["virtual_batch"]["rate"])
    assert_matches_record(train(model), RECORDS[name]["virtual_batch"]["losses"])


def test_leaving_virtual_batches():
    model = build()
    model.setup_virtual_batch(3)
    if PLAIN:
        with pytest.raises(mt.UnsupportedError, match="crashes"):
            model.setup_virtual_batch(1)
    else:
        model.setup_virtual_batch(1)
        assert_matches_record(train(model), RECORDS["mlp_sgd"]["training"]["losses"])


@each_model
def test_update_weights(name):
    model, record = build(name), RECORDS[name]["update_weights"]
    (weight,) = (tensor for tensor in model.get_weights() if tensor.name == record["halved"])
    model.update_weights([capi.Tensor(weight.name, weight.read() / 2)])
    assert_matches_record(run(model), record["outputs"])
    assert_matches_record(train(model, range(3)), record["losses"])


def test_update_weights_is_all_or_nothing_and_takes_scalars():
    model = build()
    weights = {tensor.name: tensor for tensor in model.get_weights()}
    good = capi.Tensor("0.bias", np.ones(64, np.float32))
    for bad in capi.Tensor("2.bias", np.ones(11, np.float32)), capi.Tensor("nobody", np.ones(1, np.float32)):
        with pytest.raises(mt.InputError, match=bad.name):
            model.update_weights([good, bad])
    assert not weights["0.bias"].read().any()
    model.update_weights([good, capi.Tensor("momentum", np.float32(0.5))])
    assert weights["0.bias"].read().all()
    assert weights["momentum"].read() == 0.5


@each_model
def test_inference_export(name, tmp_path):
    model, record = build(name), RECORDS[name]
    train(model)
    model.export(tmp_path / "net")
    assert (tmp_path / "net.ms").stat().st_size <= 1.05 * record["export_inference"]["at_most_bytes"] + 2048
    exported = capi.Model(tmp_path / "net.ms")
    feed(exported, 99)
    assert_matches_record(exported.predict()[0].read(), record["export_inference"]["outputs"])
    exported.resize([(5, *exported.inputs[0].shape[1:])])
    (output,) = exported.predict([capi.Tensor("x", *batch(exported.inputs, 99))])
    assert_matches_record(output.read(), record["export_resized"]["outputs"])


@each_model
def test_training_export(name):
    model = build(name)
    train(model, range(6))
    resumed = build(source=model.export_buffer(inference=False))
    assert_matches_record(train(resumed, range(6, 12)), RECORDS[name]["export_training"]["resumed_losses"])


@pytest.mark.parametrize("inference", [True, False])
def test_quantized_exports(inference):
    model, record = build("lenet_momentum_onehot"), RECORDS["lenet_momentum_onehot"]["training"]
    train(model)
    data = model.export_buffer(quantization=WEIGHTS, inference=inference)
    assert {tensor.name: tensor for tensor in msfile.read(data).tensors}["7.weight"].array().dtype == np.int8
    exported = capi.Model(data) if inference else build(source=data)
    exact = np.array(record["after"]["first_and_last_row"])
    assert np.abs(run(exported)[[0, -1]].ravel() - exact).max() < 0.1 * np.abs(exact).max()


@pytest.mark.parametrize("float16", [False, True])
def test_micro_weights(float16, tmp_path):
    model = build("lenet_adam")
    train(model, range(2))
    model.export_micro_weights(tmp_path / "weights", float16=float16, changeable=["7.weight"])
    expected = b""
    for tensor in (tensor for tensor in msfile.read(model.export_buffer()).tensors if tensor.is_constant):
        expected += np.array(tensor.shape, np.int32).tobytes() if tensor.name == "7.weight" else b""
        expected += (
            tensor.array().astype(np.float16 if float16 and tensor.type == 43 else tensor.array().dtype).tobytes()
        )
    assert (tmp_path / "weights").read_bytes() == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantization": capi.QuantizationType.FULL}, "weights only"),
        ({"inference": False, "outputs": ["x"]}, "Only an inference"),
    ],
)
def test_exports_that_upstream_gets_wrong_are_refused(options, message):
    with pytest.raises(mt.UnsupportedError, match=message):
        build().export_buffer(**options)


@each_model
def test_callbacks_see_the_nodes_of_eval_mode(name):
    model, before, after = build(name), [], []
    feed(model, 0)
    model.run_step(before=before.append, after=after.append)
    assert sorted(node.type for node in after) == RECORDS[name]["hooks"]["eval_node_types"]
    assert [node.name for node in before] == [node.name for node in after]


def test_loss_names_decide_where_the_network_ends():
    model = build("regressor_mse_adam", loss_names=["ReduceMean"])
    assert "Square" in model.outputs[0].name


@pytest.mark.parametrize("level", list(capi.OptimizationLevel)[:4])
def test_every_optimization_level_computes_in_float32(level):
    assert_matches_record(train(build(optimization_level=level)), RECORDS["mlp_sgd"]["training"]["losses"])


def test_tensors_by_name():
    model = build()
    assert model.input("inputs1").dtype == np.int32
    assert model.output(model.outputs[0].name).shape == (32, 10)
    with pytest.raises(mt.InputError, match="inputs0"):
        model.input("input0")


def test_the_two_kinds_of_model_refuse_each_others_calls():
    model = build()
    with pytest.raises(mt.UnsupportedError, match="fixed shapes"):
        model.resize([(8, 784), (8,)])
    data = model.export_buffer()
    with pytest.raises(mt.Error, match="inference" if GIVES_REASONS else "NOT_SUPPORT"):
        build(source=data)
    for call in (
        lambda m: m.export_buffer(),
        lambda m: setattr(m, "train_mode", True),
        lambda m: m.setup_virtual_batch(2),
    ):
        with pytest.raises(mt.UnsupportedError, match="built for inference"):
            call(capi.Model(data))


@pytest.mark.parametrize("train", [False, True])
def test_a_failure_carries_its_status_and_the_native_reason(train):
    with pytest.raises(mt.NativeError, match=r"cut short|[Mm]odel|buf") as caught:
        capi.Model(model_path("mlp_sgd").read_bytes()[:5000], train=capi.TrainConfig() if train else None)
    assert ("no reason" not in str(caught.value)) == GIVES_REASONS
    assert capi.Status(caught.value.status) != capi.Status.SUCCESS


def test_the_four_stubs():
    model, lib = build(), runtime().lib
    assert lib.MSModelRunStep(model.pointer, ffi.NULL, ffi.NULL) == capi.Status.NOT_SUPPORT
    assert lib.MSModelExportWeight(model.pointer, b"unused") == capi.Status.NOT_SUPPORT
    lib.MSModelSetWorkspace(model.pointer, ffi.NULL, 0)
    assert lib.MSModelCalcWorkspaceSize(model.pointer) == 0


def test_null_handles_get_a_status():
    lib = runtime().lib
    assert lib.MSRunStep(ffi.NULL, ffi.NULL, ffi.NULL)
    assert lib.MSModelSetLearningRate(ffi.NULL, 0.1)
    assert lib.MSModelBuild(ffi.NULL, ffi.NULL, 0, 0, ffi.NULL) == capi.Status.NULLPTR
    assert lib.MSModelGetInputs(ffi.NULL).handle_num == 0


def test_the_gil_is_released_during_a_step():
    model, ticks, go = build("lenet_adam"), [], threading.Event()
    feed(model, 0)
    model.train_mode = True

    def tick():
        go.wait()
        ticks.append(1)

    thread, interval = threading.Thread(target=tick), sys.getswitchinterval()
    thread.start()
    sys.setswitchinterval(1000)  # Now only a call that releases the GIL lets the other thread run.
    try:
        go.set()
        for _ in range(200):
            if not ticks:
                model.run_step()
        assert ticks
    finally:
        sys.setswitchinterval(interval)
        thread.join()
