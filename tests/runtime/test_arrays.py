import numpy as np
import pytest
from support import RECORDS, assert_same_weights, batch, open_model

import mslite_train as mt

FIRST_LOSS = RECORDS["lenet_adam"]["training"]["losses"][0]


@pytest.fixture
def lenet():
    with open_model("lenet_adam") as model:
        yield model, *batch(model.inputs, 0)


@pytest.mark.parametrize(
    "form",
    [
        lambda x, y: (x.astype(np.float64), y.astype(np.int64)),
        lambda x, y: (np.asfortranarray(x), y.astype(np.uint8)),
        lambda x, y: (np.repeat(x, 2, axis=0)[::2], y[:, None]),
        lambda x, y: (x.astype(">f4"), y.astype(np.float64)),
        lambda x, y: (x.tolist(), y.tolist()),
        lambda x, y: (list(x), list(y)),
        lambda x, y: ((x, y),),
        lambda x, y: ({"inputs1": y, "inputs0": x},),
    ],
)
def test_forms_of_one_batch(lenet, form):
    model, x, y = lenet
    assert model.step(*form(x, y)) == pytest.approx(FIRST_LOSS, rel=1e-4)


def with_item(array, value, dtype=np.float64):
    array = array.astype(dtype)
    array[7] = value
    return array


@pytest.mark.parametrize(
    ("form", "message"),
    [
        (lambda x, y: (x.transpose(0, 3, 1, 2), y), r"NCHW.*NHWC.*transpose\(0, 2, 3, 1\)"),
        (lambda x, y: (x[..., 0], y), "channel axis"),
        (lambda x, y: (x[:8], y[:8]), "exactly 32 samples"),
        (lambda x, y: (x, np.eye(10)[y]), r"\(32,\), got \(32, 10\)"),
        (lambda x, y: (x, with_item(y, 1.5)), "1.5 in sample 7"),
        (lambda x, y: (x, with_item(y, np.nan)), "nan in sample 7"),
        (lambda x, y: (x, with_item(y, 10, np.int32)), "10 in sample 7.*0 to 9"),
        (lambda x, y: (x, with_item(y, -1, np.int32)), "-1 in sample 7"),
        (lambda x, y: (x, with_item(y, 2**32 + 1, np.int64)), "4294967297 in sample 7"),
        (lambda x, y: (with_item(x, np.nan, np.float32), y), "nan in sample 7"),
        (lambda x, y: (with_item(x, 1e300), y), "too large for float32"),
        (lambda x, y: (x * 1j, y), "real numbers"),
        (lambda x, y: (x, y.astype(str)), "are text, and the model has no class names"),
        (lambda x, y: (x, None), "NoneType"),
        (lambda x, y: (x, [[1], [1, 2]]), "regular array"),
        (lambda x, y: (np.ma.masked_less(x, 0.5), y), "masked"),
        (lambda x, y: (x,), "takes 2 array"),
        (lambda x, y: ({"x": x, "y": y},), "no input 'x'"),
    ],
)
def test_a_bad_batch_is_refused_before_the_step(lenet, form, message):
    model, x, y = lenet
    before = model.get_weights()
    with pytest.raises(ValueError, match=message) as caught:
        model.step(*form(x, y))
    assert isinstance(caught.value, mt.Error)
    assert_same_weights(model.get_weights(), before)
