"""Values at which a kernel alone would be wrong, against NumPy."""

import numpy as np
import pytest
from onnx_text import source, weights

import mslite_train as mt
from mslite_train.formats import msfile

WIDE = np.array([-3e38, -1e7, -349, -100, -2.5, -1, -0.5, -1e-6, 0, 1e-20, 0.5, 1, 1.5, 2.5, 89, 349, 1e7, 3e38])
CONSTANTS = {"zero": 0.0, "one": 1.0, "three": 3.0, "third": 1 / 3, "axes": [1], "k": [3], "low": -np.inf}
FUNCTIONS = {
    "y = Atan (x)": np.arctan,
    "y = Asin (x)": np.arcsin,
    "y = Acos (x)": np.arccos,
    "y = Asinh (x)": np.arcsinh,
    "y = Acosh (x)": np.arccosh,
    "y = Atanh (x)": np.arctanh,
    "y = Tanh (x)": np.tanh,
    "y = Exp (x)": np.exp,
    "y = Log (x)": np.log,
    "y = Sqrt (x)": np.sqrt,
    "y = Round (x)": np.rint,
    "y = Sign (x)": np.sign,
    "y = Softplus (x)": lambda x: np.logaddexp(0, x),
    "y = Sigmoid (x)": lambda x: 1 / (1 + np.exp(-x)),
    'y = Gelu <approximate = "tanh"> (x)': lambda x: x / (1 + np.exp(-1.5957691 * (x + 0.044715 * x**3))),
    "y = Pow (x, three)": lambda x: x**3,
    "y = Pow (x, third)": lambda x: x ** (1 / 3),
    "a = Abs (x) b = Neg (a) c = Sub (b, one) y = ReduceMax (c, axes)": lambda x: (-abs(x) - 1).max(1, keepdims=True),
    "y, i = TopK <largest = 0> (x, k)": lambda x: np.sort(x)[:, :3],
    "a = Sqrt (x) b = Greater (x, zero) y = Where (b, a, one)": lambda x: np.where(x > 0, np.sqrt(x), 1),
    "a = Div (one, x) b = Equal (x, zero) y = Where (b, low, a)": lambda x: np.where(x == 0, -np.inf, 1 / x),
    "a = Log (x) y = Relu (a)": lambda x: np.maximum(np.log(x), 0),
    "a = Log (x) b = Less (a, one) y = Cast <to = 1> (b)": lambda x: np.log(x) < 1,
    "a = Log (x) b = IsNaN (a) y = Cast <to = 1> (b)": lambda x: x < 0,
    "a = Log (x) b = IsInf (a) y = Cast <to = 1> (b)": lambda x: x == 0,
}


def predicted(inputs, body, constants, *arrays, outputs="float[] y"):
    with mt.Model(mt.convert(source(inputs, body, constants, outputs))) as model:
        return model.predict(*arrays)


@pytest.mark.parametrize("body", FUNCTIONS)
def test_functions_over_all_of_float32(body):
    x = np.stack([WIDE, WIDE[::-1]]).astype(np.float32)
    with np.errstate(all="ignore"):
        wanted = FUNCTIONS[body](x.astype(float)).astype(np.float32)
    np.testing.assert_allclose(predicted("float[2, 18] x", body, CONSTANTS, x), wanted, rtol=2e-4, atol=1e-5)


@pytest.mark.parametrize("body", [f"y = {op} (x)" for op in ("Log", "Exp", "Reciprocal", "Abs")])
@pytest.mark.parametrize(("pool", "reduce"), [("MaxPool", np.max), ("AveragePool", np.mean)])
def test_nan_and_infinity_pass_through_pools(pool, reduce, body):
    x, function = np.float32([0, 1, -1, 2, 3, 100, 1, np.inf]), getattr(np, body.split()[2].lower())
    body = f"{body.replace('y', 'a')} y = {pool} <kernel_shape = [1, 2], strides = [1, 2]> (a)"
    with np.errstate(all="ignore"):
        wanted = reduce(function(x).reshape(4, 2), 1)
    np.testing.assert_allclose(predicted("float[1, 1, 1, 8] x", body, {}, x.reshape(1, 1, 1, 8)).ravel(), wanted, 1e-4)


def test_nan_in_an_input_comes_out_or_is_refused():
    x = np.array([[np.nan, -1]])
    np.testing.assert_array_equal(predicted("float[1, 2] x", "y = Abs (x)", {}, x), abs(x))
    with pytest.raises(mt.RangeError, match="'x' has NaN"):
        predicted("float[1, 2] x", "y = Relu (x)", {}, x)


@pytest.mark.parametrize(
    ("body", "function"),
    [
        ("y = Add (x, n)", lambda x: x + 7),
        ("y = Div (x, n)", lambda x: np.sign(x) * (abs(x) // 7)),
        ("y = Mod (x, n)", lambda x: x % 7),
        ("y = Mod <fmod = 1> (x, n)", lambda x: np.fmod(x, 7)),
        ("y = Max (x, n)", lambda x: np.maximum(x, 7)),
        ("a = Less (x, n) y = Where (a, x, n)", lambda x: np.minimum(x, 7)),
        ("a = Cast <to = 2> (x) y = Cast <to = 7> (a)", lambda x: x % 256),
    ],
)
def test_integers_keep_their_value(body, function):
    x = np.array([[-(2**29) - 1, -(2**24) - 1, -8, 0, 6, 2**24 + 1, 2**29 + 3]])
    np.testing.assert_array_equal(predicted("int64[1, 7] x", body, {"n": 7}, x, outputs="int64[] y"), function(x))


def test_integers_that_would_overflow_are_refused():
    assert predicted("int64[1] x", "y = Mul (x, x)", {}, [30_000], outputs="int64[] y") == 900_000_000
    with pytest.raises(mt.RangeError, match="32-bit"):
        predicted("int64[1] x", "y = Mul (x, x)", {}, [70_000], outputs="int64[] y")
    with pytest.raises(mt.ModelError, match="32-bit"):
        predicted("int64[1] x", "y = Add (x, n)", {"n": 2**40}, [1], outputs="int64[] y")


@pytest.mark.parametrize(
    ("ending", "dead"), [("y = Identity (p)", np.nan), ("n = IsNaN (p) y = Where (n, zero, p)", 0)]
)
def test_a_row_that_is_masked_throughout(ending, dead):
    body = f"m = Where (keep, zero, low) s = Add (x, m) p = Softmax (s) {ending}"
    y = predicted(
        "float[2, 3] x, bool[2, 3] keep", body, CONSTANTS, np.ones((2, 3)), np.array([[1, 0, 1], [0, 0, 0]]) > 0
    )
    np.testing.assert_allclose(y, [[0.5, 0, 0.5], [dead] * 3], atol=1e-6)


@pytest.mark.parametrize("reduction", ["add", "none"])
def test_a_scatter_names_places_twice_on_several_threads(reduction):
    random, wanted = np.random.default_rng(0), np.zeros(5)
    at, x = random.integers(4, size=50_000), random.integers(-9, 9, size=50_000)
    for place, value in zip(at, x, strict=True):
        wanted[place] = value + wanted[place] * (reduction == "add")
    body = f'y = ScatterElements <reduction = "{reduction}"> (blank, at, x)'
    with mt.Model(
        mt.convert(source("float[50000] x, int64[50000] at", body, {"blank": np.zeros(5)})), threads=4
    ) as model:
        np.testing.assert_array_equal(model.predict(x, at), wanted)


@pytest.mark.parametrize("after", [None, lambda node: None], ids=["tuned", "node by node"])
def test_a_max_pool_tells_infinity_from_the_largest_number(after):
    most = float(np.finfo(np.float32).max)
    x = [[[np.inf, 0, -np.inf, -np.inf, -2, -3, most, 0, -most, -most]]]
    once = mt.convert(source("float[1, 1, 10] x", "y = MaxPool <kernel_shape = [2], strides = [2]> (x)", {}))
    assert mt.Model(once).predict(x, after=after).tolist() == [[[np.inf, -np.inf, -2, most, -most]]]
    assert [node.op for node in msfile.read(mt.convert(once)).nodes].count("MulFusion") == 2


def test_an_output_that_is_constant_or_an_input():
    y, z = predicted("float[1, 2] x", "y = Shape (x) z = Identity (x)", {}, [[3, 4]], outputs="int64[] y, float[] z")
    assert (y.tolist(), z.tolist()) == ([1, 2], [[3, 4]])


def test_an_int8_pool_needs_no_detour():
    body = "a = AveragePool <kernel_shape = [2, 2]> (x) y = Conv (a, w)"
    model = mt.TrainModel(mt.make_trainable(source("float[N, 2, 4, 4] x", body, weights(w=(3, 2, 1, 1))), loss="mse"))
    exported = model.export_bytes(quantize="full", calibration=np.random.default_rng(0).random((9, 2, 4, 4)))
    assert "AvgPoolFusion Conv2DFusion" in " ".join(node.op for node in msfile.read(exported).nodes)
