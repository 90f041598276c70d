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


def dataset(model, seed=0, count=70):
    return TensorDataset(*map(torch.from_numpy, batch(model.inputs, seed, count)))


@pytest.mark.parametrize(("size", "workers"), [(32, 0), (7, 0), (100, 1)])
def test_a_data_loader_trains_like_its_arrays(size, workers, tmp_path):
    first, second = open_model("mlp_sgd"), open_model("mlp_sgd")
    # The batches are full, since this file's short one would get other random filling from a loader.
    loader = DataLoader(dataset(first, count=64), batch_size=size, num_workers=workers)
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


@pytest.mark.parametrize("count", [21, 18, 17])
@pytest.mark.parametrize("dynamic", [False, True])
def test_epochs_with_a_short_last_batch_follow_pytorch(count, dynamic):
    torch.manual_seed(0)
    # PyTorch refuses one sample in a batch norm without spatial axes.
    head = [nn.Linear(48, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 3)] if count % 8 > 1 else [nn.Linear(48, 3)]
    net, file = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.Flatten(), *head), io.BytesIO()
    x, y = torch.randn(count, 2, 6, 6), torch.randint(3, (count,))
    options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "n"}} if dynamic else None}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(net.eval(), (x[:8],), file, dynamo=False, do_constant_folding=False, **options)
    model = mt.TrainModel(mt.make_trainable(file.getvalue(), batch_size=8, optimizer=mt.SGD(0.02, momentum=0.9)))
    loader = DataLoader(TensorDataset(x, y), batch_size=8)
    history = model.fit(loader, epochs=2)

    optimizer = torch.optim.SGD(net.train().parameters(), 0.02, momentum=0.9)
    for epoch_loss in history["loss"]:
        total = 0
        for inputs, labels in loader:
            optimizer.zero_grad()
            loss = functional.cross_entropy(net(inputs), labels)
            loss.backward()
            optimizer.step()
            total += loss.item() * len(labels)
        assert epoch_loss == pytest.approx(total / count, rel=1e-4)
    wanted = {name: value.numpy() for name, value in net.state_dict().items() if "num_batches" not in name}
    assert_same_weights(model.get_weights(), wanted, 1e-4)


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
