from importlib.metadata import version

import torch

torch.set_num_threads(1)

# PyPI's torchvision cannot load its own operators beside a CPU build of PyTorch. None is used, but it names these two.
if version("torch").endswith("+cpu") and not version("torchvision").endswith("+cpu"):
    for name in ("nms", "qnms"):
        torch.library.define(f"torchvision::{name}", "(Tensor boxes, Tensor scores, float threshold) -> Tensor")
