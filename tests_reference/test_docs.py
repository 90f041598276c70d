"""Runs the Python samples of each page in order, with the files and names that the pages take for granted."""

import re
import shutil

import numpy as np
import pytest
import torch
from support import TESTS, model_path

import mslite_train as mt

ROOT = TESTS.parent
SAMPLE = re.compile(r"^```python\n(.*?)^```$", re.DOTALL | re.MULTILINE)
DOCS = sorted({*(ROOT / "docs").glob("*.md")} - {ROOT / "docs" / "from-keras.md"})  # tests_keras runs that one.
PAGES = [page for page in (ROOT / "README.md", *DOCS) if SAMPLE.search(page.read_text())]


class Net(torch.nn.Module):
    """It takes LeNet's input, and has some of ResNet's names."""

    def __init__(self):
        super().__init__()
        self.layer4 = torch.nn.Sequential(torch.nn.Conv2d(1, 4, 3), torch.nn.Conv2d(4, 4, 3))
        self.fc = torch.nn.Linear(4, 10)

    def forward(self, x):
        return self.fc(self.layer4(x.permute(0, 3, 1, 2)).mean((2, 3)))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_samples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng, net = np.random.default_rng(0), Net()
    x, xv = (rng.random((rows, 28, 28, 1), np.float32) for rows in (70, 20))
    shutil.copy(model_path("lenet_adam"), "net_train.ms")
    for name in "net.onnx", "resnet18.onnx":
        torch.onnx.export(net, (torch.from_numpy(x[:32]),), name, dynamo=False)
    names = {"mt": mt, "torch": torch, "net": net, "x": x, "y": np.arange(70) % 10, "xv": xv, "yv": np.arange(20) % 10}
    samples = SAMPLE.findall(page.read_text())
    for sample in samples:
        if "torch.onnx.export" in sample:
            names["x"] = torch.from_numpy(x)
        exec(compile(sample, page.name, "exec"), names)
    assert samples


def test_links_lead_somewhere():
    for page in ROOT / "README.md", *(ROOT / "docs").glob("*.md"):
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), (page.name, target)
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else []
            assert not anchor or anchor in [
                re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings
            ], (page.name, anchor)
