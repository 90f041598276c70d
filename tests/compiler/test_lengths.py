"""One model for every size of an open axis, and decoders that have a cache."""

import numpy as np
import onnxruntime
import pytest
from onnx_text import source, weights
from support import assert_same_weights
from tiny_decoder import LONGEST, WEIGHTS, batch, decoder, logits_of, loss_of, merged_decoder

import mslite_train as mt

RATE = 0.5
# A logit is a sum of 32 products that reaches 10, where float32 has steps of 1e-6. Each sum may round by one of those.
ATOL = 32e-6


def trainable(net=None, length=LONGEST, **options):
    options = {"optimizer": mt.SGD(RATE), "input_shapes": {"input_ids": (4, length)}} | options
    return mt.make_trainable((net or decoder()).SerializeToString(), batch_size=4, **options)


@pytest.fixture(scope="module")
def data():
    return trainable()


@pytest.mark.parametrize("tune", [True, False])
def test_each_length_has_the_loss_and_the_slope_of_the_source(data, tune):
    model = mt.TrainModel(data, tune=tune)
    for length in 5, LONGEST, 1, 11, 2, 5:
        given, before = batch(length), model.get_weights()
        np.testing.assert_allclose(model.predict(*given[:2]), logits_of(before, *given[:2]), atol=ATOL)
        assert model.evaluate(*given)["loss"] == pytest.approx(loss_of(before, *given), abs=1e-4)
        gradients = model.gradients(*given)
        assert model.step(*given) == pytest.approx(loss_of(before, *given), abs=1e-4)
        assert_same_weights(model.get_weights(), {n: before[n] - RATE * gradients[n] for n in before}, 1e-5)
        for name, slope in gradients.items():
            if (norm := np.linalg.norm(slope)) > 1e-3:
                up, down = (loss_of(before | {name: before[name] + by * slope / norm}, *given) for by in (0.01, -0.01))
                assert (up - down) / 0.02 == pytest.approx(norm, rel=0.01), (length, name)


def padded(given):
    ends = (0, 0), (0, LONGEST - given[0].shape[1])
    return [np.pad(array, ends, constant_values=fill) for array, fill in zip(given, (0, 0, -100), strict=True)]


@pytest.mark.parametrize("accumulate", [1, 2])
def test_short_batches_train_as_padded_ones_do_also_after_a_resume(accumulate, tmp_path):
    data, batches = trainable(optimizer=mt.Adam(0.01, eps=1e-4)), [batch(length) for length in (3, LONGEST, 7, 4)]
    options = {"accumulate": accumulate, "verbose": 0, "metrics": ["accuracy"]}
    whole = mt.TrainModel(data)
    wanted = whole.fit([*map(padded, batches)], epochs=3, validation_data=padded(batches[0]), **options)
    for epochs in 1, 3:
        short = mt.TrainModel(data)
        found = short.fit(batches, epochs=epochs, validation_data=batches[0], checkpoint=tmp_path / "run", **options)
    for name in "loss", "val_loss", "accuracy":
        assert found[name] == pytest.approx(wanted[name], abs=1e-4)
    assert_same_weights(short.get_weights(), whole.get_weights(), 1e-4)


def test_what_is_saved_after_a_short_step_takes_every_length(data, tmp_path):
    model = mt.TrainModel(data)
    model.step(*batch(3))
    model.save(tmp_path / "saved.ms")
    for length in 6, LONGEST:
        tokens, mask, _ = batch(length)
        wanted = logits_of(model.get_weights(), tokens, mask)
        np.testing.assert_allclose(mt.TrainModel(tmp_path / "saved.ms").predict(tokens, mask), wanted, atol=ATOL)
    for optimize in True, False:
        model.predict(*batch(2)[:2])
        exported = mt.Model(model.export_bytes(optimize=optimize))
        np.testing.assert_allclose(exported.predict(tokens, mask), wanted, atol=ATOL)


def test_sizes_that_do_not_fit_are_refused_and_change_nothing(data):
    model, (tokens, mask, labels) = mt.TrainModel(data), batch(6)
    with pytest.raises(mt.InputError, match=r"from 1 to 12.*input_shapes"):
        model.step(*batch(LONGEST + 1))
    with pytest.raises(mt.InputError, match=r"attention_mask.* 5 along axis 1.*input_ids.* 6"):
        model.step(tokens, mask[:, :5], labels)
    with pytest.raises(mt.InputError, match="labels"):
        model.step(tokens, mask, labels[:, :5])
    assert_same_weights(model.get_weights(), WEIGHTS)


def test_labels_that_were_not_shifted_are_refused(data, recwarn):
    tokens, mask, _ = batch(7)
    mt.TrainModel(data).step(tokens[:, :-1], mask[:, :-1], tokens[:, 1:])
    assert not recwarn
    model = mt.TrainModel(data)
    for call in model.step, model.fit:
        with pytest.raises(mt.InputError, match=r"labels equal the input.*tokens\[:, 1:\]"):
            call(tokens, mask, np.where(mask, tokens, -100))
    assert_same_weights(model.get_weights(), WEIGHTS)


def test_a_net_that_sees_one_token_at_a_time_may_learn_to_give_it_back():
    net = source("int64[N, 6] x", "e = Gather (table, x) \n y = MatMul (e, w)", weights(table=(12, 4), w=(4, 12)))
    model, tokens = mt.TrainModel(mt.make_trainable(net, batch_size=2)), np.arange(12).reshape(2, 6)
    with pytest.warns(UserWarning, match="labels equal the input"):
        first = model.step(tokens, tokens)
    assert model.step(tokens, tokens) < first


def test_images_of_other_sides():
    body = """a = Conv <pads = [1, 1, 1, 1], strides = [2, 2]> (x, w)
        b = Tanh (a)
        c = GlobalAveragePool (b)
        y = Flatten (c)"""
    net = source("float[N, 3, H, W] x", body, weights(w=(5, 3, 3, 3)))
    model = mt.TrainModel(mt.make_trainable(net, batch_size=2, input_shapes={"x": (2, 3, 24, 20)}, loss="mse"))
    for sides in (24, 20), (9, 20), (16, 7):
        x = np.random.default_rng(0).random((2, 3, *sides), np.float32)
        wanted = onnxruntime.InferenceSession(source("float[N, 3, H, W] x", body, model.get_weights())).run(
            None, {"x": x}
        )
        assert model.step(x, np.zeros((2, 5))) == pytest.approx(np.mean(wanted[0] ** 2), abs=1e-5)


def test_a_recurrent_layer_takes_each_length():
    body = """t = Transpose <perm = [1, 0, 2]> (x)
        all, last = RNN <hidden_size = 3> (t, w, r)
        y = Squeeze (last, axis)"""
    net = source("float[N, T, 2] x", body, weights(w=(1, 3, 2), r=(1, 3, 3)) | {"axis": [0]})
    model = mt.TrainModel(
        mt.make_trainable(net, loss="mse", optimizer=mt.SGD(0), batch_size=2, input_shapes={"x": (2, 8, 2)})
    )
    for length in 5, 8, 1:
        x = np.random.default_rng(0).normal(size=(2, length, 2)).astype(np.float32)
        (wanted,) = onnxruntime.InferenceSession(net).run(None, {"x": x})
        assert model.step(x, np.zeros((2, 3))) == pytest.approx(np.mean(wanted**2), abs=1e-5)


@pytest.mark.parametrize("net", [decoder(cache=True), merged_decoder()], ids=["cache", "merged"])
def test_a_cache_is_left_empty(net):
    model = mt.TrainModel(trainable(net))
    assert [x.name for x in (*model.inputs[:-1], *model.outputs)] == ["input_ids", "attention_mask", "logits"]
    for length in LONGEST, 5:
        wanted = loss_of(model.get_weights(), *batch(length))
        assert model.step(*batch(length)) == pytest.approx(wanted, abs=1e-4)


def test_a_cache_is_known_by_its_outputs():
    net = decoder(cache=True)
    del net.graph.output[2]
    with pytest.raises(mt.ModelError, match=r"only goes on from a cache.*past_key_values_0_value"):
        trainable(net)
    body = "a = Concat <axis = 1> (past_24h, now) \n b = MatMul (a, w) \n y = Flatten (b)"
    net = source("float[N, T, 2] now, float[N, T, 2] past_24h", body, weights(w=(2, 1)))
    model = mt.TrainModel(mt.make_trainable(net, loss="mse", input_shapes={"now": (32, 4, 2)}))
    assert [x.name for x in model.inputs[:2]] == ["now", "past_24h"]
