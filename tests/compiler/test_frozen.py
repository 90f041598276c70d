"""A frozen base: as int8, and mapped from its file."""

import numpy as np
import pytest
from export.runners import RUNNERS
from onnx_text import MLP, source, weights
from support import PLAIN, assert_same_weights
from tiny_decoder import LONGEST, WEIGHTS, batch, decoder, logits_of, loss_of

import mslite_train as mt
from mslite_train.cli import main


def rounded(weight, axis):
    step = np.abs(weight).max(tuple({*range(weight.ndim)} - {axis}), keepdims=True) / 127
    return np.rint(weight / step) * step


ROUNDED = WEIGHTS | {name: rounded(WEIGHTS[name], name != "embed") for name in WEIGHTS if name != "places"}


def adapted(constants=WEIGHTS, **options):
    options |= {"lora": mt.LoRA(4, targets=["q", "v"]), "input_shapes": {"input_ids": (4, LONGEST)}}
    return mt.make_trainable(decoder(constants).SerializeToString(), optimizer=mt.SGD(0.5), batch_size=4, **options)


@pytest.fixture(scope="module")
def data():
    return adapted(quantize_frozen=True)


def merged(model):
    w = model.get_weights(trainable=True)
    return ROUNDED | {n: ROUNDED[n] + 2 * (w[f"{n}.lora_B.weight"] @ w[f"{n}.lora_A.weight"]).T for n in "qv"}


@pytest.mark.parametrize("tune", [True, False])
def test_it_trains_as_the_rounded_weights_do(data, tune):
    model, twin = mt.TrainModel(data, tune=tune), mt.TrainModel(plain := adapted(ROUNDED))
    assert len(data) < len(plain) - 2.5 * (WEIGHTS["embed"].size + WEIGHTS["head"].size)
    error = 5e-4 if tune else 1e-4  # The tuned plan rounds to 16 bits.
    for length in LONGEST, 3, 7, LONGEST:
        wanted = loss_of(merged(model), *batch(length))
        assert [model.step(*batch(length)), twin.step(*batch(length))] == pytest.approx([wanted] * 2, abs=error)
    assert_same_weights(model.get_weights(), twin.get_weights(), error)
    tokens, mask, _ = batch(LONGEST)
    exports = (RUNNERS[kind](model.export_bytes(format=kind), tokens, mask)[0] for kind in ("ms", "onnx", "tflite"))
    for logits in model.predict(tokens, mask), *exports:
        np.testing.assert_allclose(logits, logits_of(merged(model), tokens, mask), atol=5 * error)


@pytest.mark.parametrize(("rows", "depth", "width"), [(1, 33, 65), (7, 400, 130), (50, 70, 17), (3, 1030, 3)])
@pytest.mark.parametrize("turned", [0, 1])
def test_products_and_convolutions_of_any_size(rows, depth, width, turned):
    body = f"""a = Mul (x, gain)
        b = Conv (a, filters)
        c = Flatten (b)
        y = Gemm <transB = {turned}> (c, dense, bias)"""
    w = weights(gain=(32, 1, 1), filters=(depth, 32, 2, 2), dense=(depth, width)[:: 1 - 2 * turned], bias=width)
    net, options = source("float[N, 32, 2, 2] x", body, w), {"loss": "mse", "batch_size": rows, "trainable": "gain"}
    model = mt.TrainModel(mt.make_trainable(net, quantize_frozen=True, **options))
    x = np.random.default_rng(0).normal(size=(rows, 32, 2, 2))
    dense = rounded(w["dense"].T if turned else w["dense"], 1).astype(np.float64)
    both = np.einsum("ochw,on->chwn", rounded(w["filters"], 0), dense)
    y = np.einsum("bchw,chwn->bn", x * w["gain"], both) + w["bias"]
    np.testing.assert_allclose(model.predict(x), y, atol=1e-4 * np.abs(y).max())
    slope = np.einsum("bn,bchw,chwn->c", 2 * y / y.size, x, both)
    np.testing.assert_allclose(model.gradients(x, 0 * y)["gain"].ravel(), slope, atol=1e-4 * np.abs(slope).max())


def test_int8_weights_are_saved_and_cannot_change(data, tmp_path):
    model, other = mt.TrainModel(data), mt.TrainModel(data)
    model.fit(*batch(5), epochs=2, verbose=0, checkpoint=tmp_path / "run.ckpt")
    model.save(tmp_path / "saved.ms")
    model.save_weights(tmp_path / "all.safetensors")
    other.load_weights(tmp_path / "all.safetensors")
    for net in other, mt.TrainModel(tmp_path / "saved.ms"):
        assert_same_weights(net.get_weights(), model.get_weights())
    other.set_weights({"head": WEIGHTS["head"]})
    with pytest.raises(mt.InputError, match="'head' is frozen as int8"):
        other.set_weights({"head": 2 * WEIGHTS["head"]})
    with pytest.raises(mt.CheckpointError, match="another base"):
        mt.TrainModel(adapted(WEIGHTS | {"k": -WEIGHTS["k"]}, quantize_frozen=True)).load_weights(tmp_path / "run.ckpt")


def test_the_file_of_an_open_model_may_be_replaced_but_not_written_over(tmp_path):
    large = WEIGHTS | {"embed": np.resize(WEIGHTS["embed"], (2**17, 32))}
    (path := tmp_path / "net.ms").write_bytes(adapted(large, quantize_frozen=True))
    model = mt.TrainModel(path)
    model.step(*batch(5))
    model.save(path)
    wanted = loss_of(merged(model), *batch(5))
    other = mt.TrainModel(path)
    assert [model.step(*batch(5)), other.step(*batch(5))] == pytest.approx([wanted] * 2, abs=1e-4)
    path.write_bytes(path.read_bytes())
    assert other.step(*batch(5)) == pytest.approx(model.step(*batch(5)))
    path.write_bytes(b"")
    if PLAIN:  # It has a copy of its own.
        assert other.step(*batch(5)) == pytest.approx(model.step(*batch(5)))
        return
    for call in other.get_weights, lambda: other.step(*batch(5)):
        with pytest.raises(mt.ModelError, match="written over"):
            call()
    other.save_adapter(tmp_path / "adapter")
    assert_same_weights(other.get_weights(trainable=True), model.get_weights(trainable=True))


def test_a_frozen_weight_that_is_set_stays_out_of_the_file(tmp_path):
    (path := tmp_path / "net.ms").write_bytes(data := adapted())
    model, changed = mt.TrainModel(path), WEIGHTS | {"head": -WEIGHTS["head"]}
    model.evaluate(*batch(5))
    model.set_weights(changed)
    assert model.evaluate(*batch(5))["loss"] == pytest.approx(loss_of(changed, *batch(5)), abs=1e-4)
    assert model.step(*batch(5)) == pytest.approx(loss_of(changed, *batch(5)), abs=1e-4)
    assert path.read_bytes() == data


def test_a_model_with_nothing_frozen_is_refused():
    with pytest.raises(mt.InputError, match="no large weight that is frozen"):
        mt.make_trainable(MLP, quantize_frozen=True)


def test_the_command(tmp_path, capsys):
    (tmp_path / "net.onnx").write_bytes(decoder().SerializeToString())
    paths, shape = [str(tmp_path / name) for name in ("net.onnx", "net.ms")], "input_ids=4,8"
    assert main(["prepare", *paths, "--lora", "q", "--quantize-frozen", "--input-shape", shape]) == 0
    np.testing.assert_allclose(mt.TrainModel(paths[1]).get_weights()["head"], ROUNDED["head"], atol=1e-6)
    capsys.readouterr()
    assert main(["inspect", paths[1]]) == 0
    assert f"{sum(weight.size for weight in WEIGHTS.values()):,}" in capsys.readouterr().out
