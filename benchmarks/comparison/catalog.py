"""The benchmark's nets, their optimizers and their data. Every worker imports this module, so it needs only NumPy."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

BATCH = 32
CLASSES = 10
# The number of samples and of epochs with which a whole `fit` is timed.
FIT_ROWS = 8 * BATCH
FIT_EPOCHS = 10
HEAD = "fc."  # The names of the last layer's parameters start with this.
# Ready-made training models, which some nets use in place of a file from make_trainable.
STOCK = Path(__file__).parents[2] / "tests" / "models"


@dataclass(frozen=True)
class Optimizer:
    kind: str
    learning_rate: float
    momentum: float = 0.0

    def __str__(self):
        text = f"{self.kind} {self.learning_rate}"
        return f"{text}, momentum {self.momentum}" if self.momentum else text


@dataclass(frozen=True)
class Net:
    name: str
    title: str
    shape: tuple[int, ...]  # That of one sample, with channels first.
    optimizer: Optimizer
    stock: str | None = None  # The name of a file in STOCK. `optimizer` must then be the one in that file.
    head_only: bool = False  # Whether all but the last layer is frozen.
    tolerance: float = 0.002  # The largest relative difference from PyTorch's losses that counts as agreement.
    batch: int = BATCH

    @property
    def takes_images(self):
        return len(self.shape) == 3

    def trains(self, parameter):
        return not self.head_only or parameter.startswith(HEAD)


# Where the choice is free, the optimizer has no momentum, because ONNX Runtime has none.
NETS = {
    net.name: net
    for net in (
        Net("mlp", "MLP", (784,), Optimizer("SGD", 0.05), stock="mlp_sgd"),
        Net("lenet", "LeNet", (1, 28, 28), Optimizer("Adam", 0.002), stock="lenet_adam"),
        Net("mobile", "Mobile net", (1, 28, 28), Optimizer("SGD", 0.02, 0.9), stock="mobile_bn_momentum"),
        # Rounding grows so fast through its 52 batch norms that any two engines soon differ by half a percent.
        Net("mobilenet_v2", "MobileNetV2", (3, 96, 96), Optimizer("SGD", 0.001), tolerance=0.02),
        Net("resnet18", "ResNet-18", (3, 64, 64), Optimizer("SGD", 0.001)),
        Net("transformer", "Transformer", (32, 64), Optimizer("Adam", 0.001)),
        Net("convnext", "ConvNeXt-atto", (3, 96, 96), Optimizer("Adam", 1e-4), batch=16),
        Net("efficientnet", "EfficientNet-B0", (3, 96, 96), Optimizer("Adam", 1e-5), tolerance=0.02, batch=16),
        Net("vit", "ViT-tiny", (3, 224, 224), Optimizer("Adam", 1e-4), batch=8),
        Net("lstm", "LSTM", (128, 9), Optimizer("Adam", 0.001)),
        Net("gru", "GRU", (128, 9), Optimizer("Adam", 0.001)),
        Net("long_lstm", "LSTM, 1,000 steps", (1000, 9), Optimizer("Adam", 0.001)),
        Net("head", "Head only", (3, 64, 64), Optimizer("Adam", 0.001), head_only=True),
    )
}


def make_samples(net, count, seed=0):
    """Return random inputs and labels.

    Each class has a pattern under the noise, so the loss falls and a wrong update shows.
    """
    rng = np.random.default_rng(seed)
    patterns = rng.standard_normal((CLASSES, *net.shape), np.float32)
    labels = rng.integers(CLASSES, size=count)
    inputs = rng.standard_normal((count, *net.shape), np.float32)
    for sample, label in zip(inputs, labels, strict=True):
        sample += patterns[label]
    return inputs, labels
