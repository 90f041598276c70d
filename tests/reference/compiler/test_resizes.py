"""A resize whose scale is too small to change a size, which PyTorch and ONNX Runtime each copy in their own way."""

import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch_compare import assert_close, export

import mslite_train as mt


@pytest.mark.parametrize("sides", [(3, 3), (3, 8)])
@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_a_size_that_stays(mode, sides, tmp_path):
    net, x = nn.Upsample(scale_factor=1.25, mode=mode), torch.arange(sides[0] * sides[1]).sin().reshape(1, 1, *sides)
    source = onnx.load(export(net, [x], tmp_path / "net.onnx"))
    assert_close(mt.Model(mt.convert(source.SerializeToString())).predict(x.numpy()), net(x), 1e-5)
    source.producer_name = "other"
    (wanted,) = onnxruntime.InferenceSession(source.SerializeToString()).run(None, {"x0": x.numpy()})
    assert_close(mt.Model(mt.convert(source.SerializeToString())).predict(x.numpy()), wanted, 1e-5)
