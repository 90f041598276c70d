"""Each reference net, trained for a few steps, in each format's own runtime."""

import warnings

import numpy as np
import onnx
import pytest
import torch
import transformers
from export.runners import RUNNERS, Compiled, Micro, in_litert, in_onnx_runtime
from reference_nets import NETS, Bert, UNet
from torch import nn
from torch.nn import functional as F
from torch_compare import assert_close, export, statistics

import mslite_train as mt

ROWS, OPEN = 4, ("ms", "onnx", "tflite")
CASES = NETS | {"unet": (UNet, (3, 16, 16))}
LARGE = "resnet18", "mobilenet_v2"
LAYERED = ("mlp", "lenet", "sensor", "resnet18", "mobilenet_v2", "mobilenet_v3_small", "siamese", "unet")


def rows_of(name, count):
    shape = CASES[name][1]
    return torch.randint(50, (count, *shape)) if shape == (12,) else torch.randn(count, *shape)


def trained(net, path, inputs, **options):
    """Also gives the module the trained weights."""
    model = mt.TrainModel(mt.make_trainable(path, optimizer=mt.SGD(1e-3), batch_size=ROWS, **options))
    model.set_weights(statistics(net))
    for _ in range(3):
        model.step(*(x.numpy() for x in inputs), np.random.default_rng(0).integers(10, size=model.inputs[-1].shape))
    known = net.state_dict()
    net.load_state_dict({k: torch.tensor(w) for k, w in model.get_weights().items() if k in known}, strict=False)
    net.eval()
    return model


@pytest.fixture(scope="module", params=[(name, n % 2) for n, name in enumerate(CASES)], ids=lambda pair: pair[0])
def case(request, tmp_path_factory):
    torch.manual_seed(0)
    name, dynamo = request.param
    path = tmp_path_factory.mktemp("net") / "net.onnx"
    export(net := CASES[name][0](), [rows_of(name, 2)], path, dynamo=bool(dynamo), dynamic=True)
    with trained(net, path, [rows_of(name, ROWS)]) as model:
        yield name, net, model


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("kind", OPEN)
def test_any_batch_gives_pytorchs_result(case, kind):
    name, net, model = case
    data = model.export_bytes(format=kind)
    for x in (rows_of(name, count) for count in (1, ROWS, 6)):
        assert_close(RUNNERS[kind](data, x.numpy())[0], net(x), 1e-4, f"{len(x)} rows")


@pytest.mark.parametrize("kind", [*OPEN, "c"])
def test_an_export_for_one_row(case, kind):
    name, net, model = case
    if kind == "c" and name in LARGE:
        pytest.skip("Its millions of weights take the compiler a minute.")
    data, x = model.export_bytes(format=kind, batch_size=1), rows_of(name, 1)
    assert_close(RUNNERS[kind](data, x.numpy())[0], net(x), 1e-4)
    if kind == "tflite" and name in LAYERED:
        assert_close(Micro(data)(x.numpy())[0], net(x), 1e-4, "Micro")


def test_int8_weights_are_the_same_in_every_format(case):
    name, net, model = case
    x, small = rows_of(name, 1).numpy(), name not in LARGE
    found = {
        kind: RUNNERS[kind](model.export_bytes(format=kind, quantize=True), x)[0] for kind in (*OPEN, *"c" * small)
    }
    if name in LAYERED:
        found["micro"] = Micro(model.export_bytes(format="tflite", quantize=True, batch_size=1))(x)[0]
    assert_close(found["ms"], net(torch.tensor(x)), 0.05)
    for kind, got in found.items():
        assert_close(got, found["ms"], 1e-3, kind)


def test_full_int8_stays_close(case):
    name, net, model = case
    x = rows_of(name, 32)
    options, wanted = {"quantize": "full", "calibration": x.numpy()}, net(x).detach().numpy()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Quantizing moved")
        files = {kind: model.export_bytes(format=kind, **options) for kind in OPEN}
        files |= {kind: model.export_bytes(format=kind, **options) for kind in ["c"] * (name not in LARGE)}
        single = model.export_bytes(format="tflite", batch_size=1, **options)
    for kind, data in files.items():
        rows = 1 if kind == "c" else 32
        error = RUNNERS[kind](data, x[:rows].numpy())[0] - wanted[:rows]
        assert np.sqrt(np.mean(error**2)) < 0.08 * wanted.std(), kind
    if name in LAYERED and "c" in files:
        ours, theirs = Compiled(files["c"]), Micro(single)
        for whole in np.random.default_rng(0).integers(-60, 60, (8, 1, *x.shape[1:]), np.int8):
            assert np.abs(ours(whole, function="net_predict_int8")[0] - theirs.whole(whole).astype(int)).max() <= 1


def test_onnx_is_clean_and_goes_on_training(case):
    name, net, model = case
    graph = onnx.load_from_string(data := model.export_bytes(format="onnx", in_place=False)).graph
    kinds, stored = [node.op_type for node in graph.node], {tensor.name: tensor for tensor in graph.initializer}
    assert [value.name for value in (*graph.input, *graph.output)] == ["x0", "y"]
    assert not {"BatchNormalization", "Dropout", "Identity", *["Transpose"] * (name in LAYERED)} & set(kinds)
    has_norms = any("running_" in key for key in net.state_dict())
    for key, weight in model.get_weights().items():
        if key in stored or not (has_norms or name == "recurrent"):
            np.testing.assert_array_equal(onnx.numpy_helper.to_array(stored[key]), weight, key)
    with mt.TrainModel(mt.make_trainable(data, batch_size=3)) as again:
        assert again.get_weights(trainable=True).keys() == stored.keys()
        assert_close(again.predict((x := rows_of(name, 3)).numpy()), net(x), 1e-4)


class Text(nn.Module):
    def __init__(self, kind, **options):
        super().__init__()
        sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
        self.net = kind(kind.config_class(vocab_size=50, use_cache=False, **sizes, **options))

    def forward(self, tokens, mask):
        return self.net(tokens, mask)[0]


def text(rows, length):
    lengths = torch.randint(1, length + 1, (rows, 1))
    return torch.randint(50, (rows, length)), (torch.arange(length) < lengths).long()


def image(rows, size):
    return (torch.randn(rows, 3, size, size + 4),)


def convolutional():
    layers = nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(3, 2, 1), nn.Conv2d(8, 10, 3, 1, 1)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())


class Applied(nn.Module):
    def __init__(self, layer, function):
        super().__init__()
        self.layer, self.function = layer, function

    def forward(self, x):
        return self.function(self.layer, x)


def strided(rank, stride, function):
    return lambda: Applied((nn.Conv1d, nn.Conv2d)[rank - 1](3, 4, stride, stride), function)


# The net, the training sizes, other sizes, and whether the axes have to stay open.
FAR_SIZES = {
    "last frame": (strided(1, 32, lambda f, x: f(x)[:, :, -1]), (1600,), [(3200,), (99,)], True),
    "audio": (strided(1, 32, lambda f, x: f(x).relu().mean(2)), (1600,), [(16000,), (32,)], True),
    "by the length": (strided(1, 8, lambda f, x: (y := f(x)).sum(2) / y.shape[2]), (32,), [(64,), (9,)], True),
    "upsampled": (strided(2, 8, lambda f, x: F.interpolate(f(x), scale_factor=2)), (32, 32), [(64, 40)], True),
    "patches": (strided(2, 8, lambda f, x: f(x).flatten(2).mean(2)), (32, 32), [(64, 40), (8, 8)], True),
    "one pixel": (strided(2, 32, lambda f, x: f(x).mean((2, 3))), (32, 32), [(64, 100)], False),
    "crop": (strided(2, 3, lambda f, x: f(x[:, :, :24, :24]).mean((2, 3))), (12, 12), [(40, 40), (24, 24)], False),
    "far crop": (strided(1, 1, lambda f, x: f(x[:, :, :1000]).mean(2)), (20,), [(1500,)], False),
    "resized back": (strided(2, 2, lambda f, x: F.interpolate(f(x), x.shape[2:])), (12, 12), [(16, 20)], False),
    "bilinear": (strided(2, 1, lambda f, x: F.interpolate(f(x), None, 2, "bilinear")), (12, 12), [(24, 24)], False),
}


@pytest.mark.parametrize("name", FAR_SIZES)
def test_another_size_is_right_or_refused(name, tmp_path):
    make, own, others, stays_open = FAR_SIZES[name]
    net, example = make(), torch.randn(ROWS, 3, *own)
    axes = {"x0": {axis: f"size_{axis}" for axis in range(example.ndim) if axis != 1}}
    path = export(net, [example], tmp_path / "net.onnx", dynamic_axes=axes)
    with mt.TrainModel(mt.make_trainable(path, loss="mse", input_shapes={"x0": example.shape})) as model:
        for kind in OPEN:
            with warnings.catch_warnings(record=True) as closed:
                warnings.simplefilter("always")
                data = model.export_bytes(format=kind, in_place=False)
            assert not (closed and stays_open), closed[0]
            for x in (torch.randn(1, 3, *sizes) for sizes in (own, *others)):
                if not closed or x.shape[2:] == own:
                    assert_close(RUNNERS[kind](data, x.numpy())[0], net(x), 1e-4, f"{kind} at {x.shape}")
                    continue
                with pytest.raises(Exception, match=r"(?i)reshape|invalid dimensions|could not (run|resize)"):
                    RUNNERS[kind](data, x.numpy(), **{"strict": False} if kind == "tflite" else {})


OTHER_SIZES = {
    "bert": (lambda: Bert(transformers.BertForSequenceClassification), text, (1,), (1, 5, 31, 200)),
    "llama": (lambda: Text(transformers.LlamaForCausalLM, num_key_value_heads=1), text, (1,), (1, 5, 31, 200)),
    "convolutional": (convolutional, image, (2, 3), (5, 18, 33)),
    "unet": (UNet, image, (2, 3), (2, 10, 50)),
}


@pytest.mark.filterwarnings("error:The export")
@pytest.mark.parametrize("dynamo", [False, True], ids=["older", "newer"])
@pytest.mark.parametrize("name", OTHER_SIZES)
def test_open_axes_stay_open(name, dynamo, tmp_path):
    torch.manual_seed(0)
    make, inputs, axes, sizes = OTHER_SIZES[name]
    net, example = make(), inputs(ROWS, 12)
    names = {f"x{at}": x for at, x in enumerate(example)}
    how = {"dynamic_axes": {key: {axis: f"{key}_{axis}" for axis in (0, *axes)} for key in names}}
    if dynamo:
        how = {"dynamic_shapes": [dict.fromkeys((0, *axes), torch.export.Dim.DYNAMIC)] * len(names)}
    path = export(net, example, tmp_path / "net.onnx", dynamo=dynamo, **how)
    with trained(net, path, example, input_shapes={key: x.shape for key, x in names.items()}) as model:
        files = {kind: model.export_bytes(format=kind, in_place=False) for kind in OPEN}
        small = model.export_bytes(format="tflite", quantize=True), model.export_bytes(format="onnx", quantize=True)
    with mt.Model(files["ms"]) as opened:
        for rows, size in zip((1, 2, 5, 1), sizes, strict=False):
            given = inputs(rows, size)
            arrays, wanted = [x.numpy() for x in given], net(*given)
            assert_close(opened.predict(*arrays), wanted, 1e-4, f"Model at {size}")
            for kind, data in files.items():
                assert_close(RUNNERS[kind](data, *arrays)[0], wanted, 1e-4, f"{kind} at {size}")
            assert_close(in_litert(small[0], *arrays)[0], in_onnx_runtime(small[1], *arrays)[0], 1e-3)
