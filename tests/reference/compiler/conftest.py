import sys
from importlib.metadata import version
from pathlib import Path

import torch

sys.path += [str(Path(__file__).parent), str(Path(__file__).parents[3] / "examples")]
torch.set_num_threads(1)

# PyPI's torchvision cannot load its own operators beside a CPU build of PyTorch. None is used, but it names these two.
if version("torch").endswith("+cpu") and not version("torchvision").endswith("+cpu"):
    import torch

    for name in ("nms", "qnms"):
        torch.library.define(f"torchvision::{name}", "(Tensor boxes, Tensor scores, float threshold) -> Tensor")
