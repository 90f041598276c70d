"""LoRA without peft: the formula, each frontend, and what is refused."""

import json
from pathlib import Path

import numpy as np
import pytest
from onnx_text import DENSE_WEIGHTS, MLP, source, weights
from safetensors.numpy import load_file

import mslite_train as mt
from mslite_train.cli import main

X, Y = np.random.default_rng(0).normal(size=(8, 4)).astype(np.float32), np.arange(8) % 3
KERAS = Path(__file__).with_name("keras_tagger.keras")


def adapted(source=MLP, targets="body*", rank=2, **options):
    lora = mt.LoRA(rank, 6, targets=targets)
    return mt.TrainModel(mt.make_trainable(source, lora=lora, batch_size=8, optimizer=mt.Adam(0.05), **options))


def test_only_adapters_train_and_they_add_their_product(tmp_path):
    model = adapted()
    down, up = model.get_weights(trainable=True).values()
    assert 0.25 < np.abs(down).max() <= 0.5
    assert not up.any()
    model.fit(X, Y, epochs=5, verbose=0)
    w = DENSE_WEIGHTS | model.get_weights(trainable=True)
    merged = w["body_weight"] + 3 * w["body_weight.lora_B.weight"] @ w["body_weight.lora_A.weight"]
    wanted = np.tanh(X @ merged.T + w["body_bias"]) @ w["fc_weight"].T + w["fc_bias"]
    model.save_weights(tmp_path / "part.safetensors", trainable=True)
    assert len(load_file(tmp_path / "part.safetensors")) == 2
    (other := adapted()).load_weights(tmp_path / "part.safetensors")
    for net in model, other, mt.Model(exported := model.export_bytes()):
        np.testing.assert_allclose(net.predict(X), wanted, atol=1e-4)
    assert b"lora" not in exported


def test_a_new_head_trains_whole_and_is_saved(tmp_path):
    model, other = (adapted(targets="*", num_classes=5) for _ in range(2))
    assert {name for name in model.get_weights(trainable=True) if "lora" not in name} == {"fc_weight", "fc_bias"}
    model.fit(X, Y, epochs=3, verbose=0)
    model.save(tmp_path / "saved.ms")
    mt.TrainModel(tmp_path / "saved.ms").save_adapter(tmp_path / "adapter")
    other.load_adapter(tmp_path / "adapter")
    np.testing.assert_array_equal(other.predict(X), model.predict(X))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", ["keras", "tflite"])
def test_other_frontends_and_the_way_back(kind):
    model, record = adapted(KERAS.with_suffix(f".{kind}"), "*"), np.load(KERAS.with_suffix(".npz"))
    np.testing.assert_allclose(model.predict(record["x"]), record["before"], atol=1e-5)
    losses = model.fit(record["x"], record["y"], epochs=10, verbose=0)["loss"]
    assert losses[-1] < 0.8 * losses[0]
    found = mt.Model(mt.convert(model.export_bytes(format=kind))).predict(record["x"])
    np.testing.assert_allclose(found, model.predict(record["x"]), atol=1e-4)


def test_running_statistics_count_as_what_training_changes(tmp_path):
    model = mt.TrainModel(mt.make_trainable(KERAS, trainable="norm/*"))
    model.save_weights(tmp_path / "part.safetensors", trainable=True)
    wanted = {f"norm/{name}" for name in ("gamma", "beta", "moving_mean", "moving_variance")}
    assert load_file(tmp_path / "part.safetensors").keys() == wanted


def test_a_checkpoint_has_no_base_and_refuses_another(tmp_path):
    whole, first, second, other = (adapted() for _ in range(4))
    whole.fit(X, Y, epochs=4, seed=0, verbose=0)
    first.fit(X, Y, epochs=2, seed=0, verbose=0, checkpoint=(path := tmp_path / "run.ckpt"))
    assert {"state/body_weight", "state/fc_weight"}.isdisjoint(load_file(path))
    second.fit(X, Y, epochs=4, seed=0, verbose=0, checkpoint=path)
    np.testing.assert_array_equal(second.predict(X), whole.predict(X))
    other.set_weights({"fc_bias": np.zeros(3)})
    with pytest.raises(mt.CheckpointError, match="another base"):
        other.fit(X, Y, epochs=5, seed=0, checkpoint=path)


def test_what_does_not_fit_is_refused(tmp_path):
    with pytest.raises(
        mt.InputError, match=r"'q_proj' in LoRA's targets matches no dense layer.*body_weight.*fc_weight"
    ):
        adapted(targets="q_proj")
    with pytest.raises(mt.UnsupportedError, match="no adapters"):
        mt.TrainModel(mt.make_trainable(MLP)).save_adapter(tmp_path)
    adapted().save_adapter(tmp_path)
    with pytest.raises(mt.InputError, match=r"needs LoRA\(rank=2, alpha=6"):
        adapted(rank=3).load_adapter(tmp_path)
    with pytest.raises(mt.InputError, match="lacks the layers 'fc_weight'"):
        adapted(targets="*").load_adapter(tmp_path)
    config = tmp_path / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"use_dora": True}))
    with pytest.raises(mt.InputError, match="use_dora"):
        adapted().load_adapter(tmp_path)


def test_the_command_adds_them(tmp_path):
    (tmp_path / "net.onnx").write_bytes(MLP)
    assert (
        main(["prepare", str(tmp_path / "net.onnx"), str(tmp_path / "net.ms"), "--lora", "fc*", "--lora-rank", "2"])
        == 0
    )
    assert [x.shape for x in mt.TrainModel(tmp_path / "net.ms").get_weights(trainable=True).values()] == [
        (2, 6),
        (3, 2),
    ]


def test_a_tied_head_has_its_own_name_and_what_peft_would_miss_is_refused(tmp_path):
    body = """a = Gather ("model.embed.weight", x)
        ["/model/inner/MatMul"] b = MatMul (a, "onnx::MatMul_7")
        ["/lm_head/MatMul"] y = MatMul (b, "model.embed.weight_transposed")"""
    table, inner = weights(table=(9, 4), inner=(4, 4)).values()
    stored = {"model.embed.weight": table, "model.embed.weight_transposed": table.T, "onnx::MatMul_7": inner}
    net = source("int64[N, 3] x", body, stored)
    assert mt.TrainModel(mt.make_trainable(net)).get_weights().keys() == {"model.embed.weight", "onnx::MatMul_7"}
    adapted(net, "*").save_adapter(tmp_path)
    assert json.loads((tmp_path / "adapter_config.json").read_text())["target_modules"] == ["model.inner", "lm_head"]
    for pattern, cause in ("*embed*", "serves two layers"), ("onnx::*", "an exporter has made up"):
        with pytest.raises(mt.UnsupportedError, match=cause):
            adapted(net, "lm_head" if "onnx" in pattern else "inner", trainable=pattern).save_adapter(tmp_path)
