import sys
from pathlib import Path

import torch

sys.path += [str(Path(__file__).parent), str(Path(__file__).parents[2] / "examples")]
torch.set_num_threads(1)
