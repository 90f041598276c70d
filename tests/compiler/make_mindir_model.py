"""Writes mindspore_net.mindir and what MindSpore 2.0.0 computes with it. It needs MindSpore, so no test runs it."""

from pathlib import Path

import mindspore as ms
import numpy as np
from mindspore import nn

ms.set_context(mode=ms.GRAPH_MODE)
ms.set_seed(0)
convolution, dense = nn.Conv2d(3, 4, 3, has_bias=True, weight_init="he_normal"), nn.Dense(48, 5, "he_normal")
net = nn.SequentialCell(convolution, nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2, 2), nn.Flatten(), dense)
net.set_train(False)
x, stem = np.random.RandomState(0).rand(2, 3, 6, 8).astype(np.float32), str(Path(__file__).with_name("mindspore_net"))
np.savez(stem, x=x, y=net(ms.Tensor(x)).asnumpy())
ms.export(net, ms.Tensor(x), file_name=stem, file_format="MINDIR")
