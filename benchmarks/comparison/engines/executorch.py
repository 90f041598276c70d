"""ExecuTorch's training extension. It has only SGD, and portable kernels that are too slow for the large nets."""

import torch
from executorch.exir import to_edge
from executorch.extension.training import _load_for_executorch_for_training_from_buffer, get_sgd_optimizer
from torch.export.experimental import _export_forward_backward
from torch.nn import functional

from comparison import torch_models
from comparison.catalog import make_samples


class WithLoss(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x, y):
        return functional.cross_entropy(self.model(x), y)


def prepare(net, work, folder):
    if net.optimizer.kind != "SGD" or not net.stock:
        raise NotImplementedError("it has only SGD, and is run on the small nets only")
    model = torch_models.build(net)
    model.load_state_dict(torch.load(work / f"{net.name}.pt"))
    x, y = make_samples(net, net.batch)
    exported = torch.export.export(WithLoss(model), (torch.from_numpy(x), torch.from_numpy(y)))
    (folder / "net.pte").write_bytes(to_edge(_export_forward_backward(exported)).to_executorch().buffer)


class Trainer:
    def __init__(self, net, work, threads):
        self.program = (work / f"{net.name}.executorch" / "net.pte").read_bytes()
        self.settings = net.optimizer
        self.module = _load_for_executorch_for_training_from_buffer(self.program)
        self.optimizer = None

    def arrange(self, x, y):
        return torch.from_numpy(x), torch.from_numpy(y)

    def step(self, x, y):
        loss = self.module.forward_backward("forward", (x, y))[0].item()
        if not self.optimizer:  # The parameters are known only after a first run.
            self.optimizer = get_sgd_optimizer(
                self.module.named_parameters(), self.settings.learning_rate, self.settings.momentum
            )
        self.optimizer.step(self.module.named_gradients())
        return loss
