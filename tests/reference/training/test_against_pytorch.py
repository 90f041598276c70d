import io
import warnings

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from support import assert_same_weights, batch, open_model
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import mslite_train as mt


def dataset(model, seed=0):
    return TensorDataset(*map(torch.from_numpy, batch(model.inputs, seed, 70)))


@pytest.mark.parametrize(("size", "workers"), [(32, 0), (7, 0), (100, 1)])
def test_a_data_loader_trains_like_its_arrays(size, workers, tmp_path):
    first, second = open_model("mlp_sgd"), open_model("mlp_sgd")
    loader = DataLoader(dataset(first), batch_size=size, num_workers=workers)
    x, y = loader.dataset.tensors
    history = first.fit(loader, epochs=2, validation_data=loader, checkpoint=tmp_path / "run.ckpt")
    assert history == second.fit(x, y, epochs=2, validation_data=(x, y), shuffle=False)
    assert_same_weights(first.get_weights(), second.get_weights())


def test_a_shuffling_loader_is_told_from_one_with_new_samples(tmp_path):
    def fit(seed):
        model = open_model("mlp_sgd")
        return model.fit(DataLoader(dataset(model, seed), batch_size=32, shuffle=True), checkpoint=tmp_path / "run")

    assert fit(0) == fit(0)
    with pytest.raises(mt.CheckpointError, match="other data"):
        fit(1)


# The last layers, the loss by our name and by PyTorch's, and the shape of a sample's labels.
CASES = {
    "logits": ([nn.Flatten(), nn.Linear(48, 3)], "cross_entropy", functional.cross_entropy, ()),
    "softmax": (
        [nn.Flatten(), nn.Linear(48, 3), nn.Softmax(1)],
        "cross_entropy",
        lambda output, labels: functional.nll_loss(output.log(), labels),
        (),
    ),
    "pixels": ([], "cross_entropy", functional.cross_entropy, (4, 4)),
    "binary": ([nn.Flatten(), nn.Linear(48, 2)], "binary_cross_entropy", nn.BCEWithLogitsLoss(), (2,)),
    "sigmoid": ([nn.Flatten(), nn.Linear(48, 1), nn.Sigmoid()], "binary_cross_entropy", nn.BCELoss(), (1,)),
    "mse": ([nn.Flatten(), nn.Linear(48, 2)], "mse", functional.mse_loss, (2,)),
    "l1": ([nn.Flatten(), nn.Linear(48, 2)], "l1", functional.l1_loss, (2,)),
}


@pytest.mark.parametrize("case", CASES)
def test_evaluate_gives_pytorchs_loss(case):
    layers, name, reference, shape = CASES[case]
    torch.manual_seed(0)
    net, file = nn.Sequential(nn.Conv2d(2, 3, 3), *layers).eval(), io.BytesIO()
    x = torch.randn(21, 2, 6, 6)
    y = torch.randint(3, (21, *shape)) if name == "cross_entropy" else torch.rand(21, *shape).round()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(net, (x[:8],), file, dynamo=False)
    scores = mt.TrainModel(mt.make_trainable(file.getvalue(), loss=name, batch_size=8)).evaluate(x, y)
    output = net(x).detach()
    assert scores["loss"] == pytest.approx(reference(output, y).item(), rel=1e-4)
    if name.endswith("cross_entropy"):
        guess = output.argmax(1) if name == "cross_entropy" else output > 0.5 * (case == "sigmoid")
        assert scores["accuracy"] == pytest.approx((guess == y).double().mean().item())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_weights_that_pytorch_wrote(dtype, tmp_path):
    model = open_model("lenet_adam")
    tensors = {name: torch.from_numpy(array).to(dtype) for name, array in model.get_weights().items()}
    save_file(tensors, tmp_path / "weights.safetensors")
    model.load_weights(tmp_path / "weights.safetensors")
    for name, array in model.get_weights().items():
        np.testing.assert_array_equal(array, tensors[name].float().numpy())
