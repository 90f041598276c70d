"""What the tuned plan keeps from one prediction to the next must follow the weights."""

import numpy as np
import pytest
from compiler.onnx_text import source, weights

import mslite_train as mt

BODY = """
    a = Conv (x, filters)
    b = BatchNormalization (a, scale, shift, mean, variance)
    c = Flatten (b)
    d = Tanh (c)
    y = Gemm <transB = 1> (d, dense, bias)
"""
INPUTS = "float[N, 2, 5, 5] x"
WEIGHTS = weights(filters=(4, 2, 3, 3), scale=4, shift=4, mean=4, dense=(3, 36), bias=3) | {"variance": np.ones(4, "f")}
X, Y = np.random.default_rng(0).normal(size=(16, 2, 5, 5)).astype(np.float32), np.arange(16) % 3


def by_formula(w, x):
    windows = np.lib.stride_tricks.sliding_window_view(np.float64(x), (3, 3), (2, 3))
    a = np.einsum("niyxab,oiab->nyxo", windows, w["filters"])
    b = (a - w["mean"]) / np.sqrt(w["variance"] + 1e-5) * w["scale"] + w["shift"]
    return np.tanh(b.transpose(0, 3, 1, 2).reshape(len(x), -1)) @ w["dense"].T + w["bias"]


@pytest.mark.parametrize("rows", [1, 3, 16])
@pytest.mark.parametrize("trainable", [None, ["dense"], ["scale"]])
def test_predictions_follow_every_change_of_the_weights(rows, trainable, tmp_path):
    data = mt.make_trainable(source(INPUTS, BODY, WEIGHTS), batch_size=16, optimizer=mt.SGD(0.3), trainable=trainable)
    model = mt.TrainModel(data)
    model.save_weights(tmp_path / "first.safetensors")
    changes = (
        lambda: None,
        lambda: model.step(X, Y),
        lambda: model.set_weights({name: 2 * np.abs(w) for name, w in model.get_weights().items()}),
        lambda: model.gradients(X, Y),
        lambda: model.export_bytes(optimize=False),
        lambda: model.predict(X, before=lambda node: None),
        lambda: model.fit(np.tile(X, (3, 1, 1, 1)), np.tile(Y, 3), accumulate=2, verbose=0),
        lambda: model.load_weights(tmp_path / "first.safetensors"),
    )
    for change in changes:
        change()
        wanted = by_formula(model.get_weights(), X)
        # An output is a sum of 36 products, each of which may round by a step of float32 at the outputs' size.
        tolerance = 36 * np.finfo(np.float32).eps * np.abs(wanted).max()
        for _ in range(5):
            np.testing.assert_allclose(model.predict(X[:rows]), wanted[:rows], rtol=0, atol=tolerance)


@pytest.mark.parametrize("filters", ["filters", "computed"])
def test_callbacks_see_the_same_results(filters):
    body = "computed = Abs (filters)" + BODY.replace("(x, filters)", f"(x, {filters})")
    model = mt.Model(mt.convert(source(INPUTS, body, WEIGHTS)))
    wanted = by_formula(WEIGHTS | ({"filters": np.abs(WEIGHTS["filters"])} if filters == "computed" else {}), X[:2])
    for callback in None, lambda node: None, None, lambda node: None:
        np.testing.assert_allclose(model.predict(X[:2], after=callback), wanted, atol=1e-4)


@pytest.mark.parametrize("optimizer", [mt.Adam(0.1), mt.SGD(0.1, momentum=0.9)], ids=["adam", "momentum"])
def test_rows_of_an_embedding_go_on_moving_after_their_tokens_are_gone(optimizer):
    table = weights(table=(1100, 128))
    data = mt.make_trainable(source("int64[N] x", "y = Gather (table, x)", table), batch_size=2, optimizer=optimizer)
    tuned, plain = (mt.TrainModel(data, tune=tune) for tune in (True, False))
    for tokens in [0, 1099], [500, 7], [7, 7]:
        for model in tuned, plain:
            model.step(np.array(tokens), np.array([1, 2]))
    np.testing.assert_allclose(tuned.get_weights()["table"], plain.get_weights()["table"], atol=1e-4)


def test_results_are_the_callers_own_and_nan_is_still_refused():
    model = mt.Model(mt.convert(source(INPUTS, BODY, WEIGHTS)))
    first, second = model.predict(X[:1]), model.predict(X[1:2])
    np.testing.assert_allclose(np.concatenate([first, second]), by_formula(WEIGHTS, X[:2]), atol=1e-4)
    with pytest.raises(mt.RangeError, match="NaN"):
        model.predict(X[:1] * np.float32("nan"))
    model.close()
    with pytest.raises(mt.ClosedError):
        model.predict(X[:1])


@pytest.mark.parametrize("dtype", [np.int64, np.int32, np.uint8])
def test_the_tokens_of_one_batch_are_still_checked(dtype):
    table = weights(table=(9, 4))
    model = mt.Model(source("int64[1, 3] x", "y = Gather (table, x)", table))
    tokens = np.array([[8, 0, 3]], dtype)
    np.testing.assert_array_equal(model.predict(tokens), table["table"][tokens])
    for bad in np.array([[0, 9, 1]], dtype), np.array([[0, -10, 1]]), np.array([[0, 2**32 + 1, 1]]):
        with pytest.raises(mt.InputError, match="in sample 0"):
            model.predict(bad)
