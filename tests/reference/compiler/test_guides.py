"""The guides that need PyTorch or Flower."""

from pathlib import Path

import numpy as np
import pytest
import torch
from export.runners import in_litert
from guides import follow

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def test_from_pytorch():
    names = follow("docs/from-pytorch.md")
    x, y = np.float32(names["x"][1500:]), names["y"][1500:]
    wanted = names["net"].eval()(torch.from_numpy(x)).detach().numpy()
    assert (wanted.argmax(1) == y).mean() > 0.85
    np.testing.assert_allclose(in_litert(Path("net.tflite").read_bytes(), x[:1])[0], wanted[:1], atol=1e-4)


def test_federated():
    from flwr.clientapp import ClientApp

    assert isinstance(follow("docs/federated.md")["client"], ClientApp)
    assert Path("train.ms").exists()
