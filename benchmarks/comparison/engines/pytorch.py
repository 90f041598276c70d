"""PyTorch in eager mode, compiled or under bfloat16 autocast, with a fused optimizer."""

import contextlib
import statistics

import torch
from torch.nn import functional

from comparison import torch_models
from comparison.catalog import BATCH


def fused_optimizer(settings, parameters):
    if settings.kind == "Adam":
        return torch.optim.Adam(parameters, settings.learning_rate, fused=True)
    return torch.optim.SGD(parameters, settings.learning_rate, momentum=settings.momentum, fused=True)


class Trainer:
    def __init__(self, net, work, threads, image_format="contiguous_format", mode="eager"):
        torch.set_num_threads(threads)
        # Gradients get tiny once the few batches are learnt, and denormal arithmetic is slow.
        torch.set_flush_denormal(True)
        self.format = getattr(torch, image_format)
        self.model = torch_models.build(net)
        self.model.load_state_dict(torch.load(work / f"{net.name}.pt"), assign=True)
        self.model.to(memory_format=self.format)
        self.optimizer = fused_optimizer(net.optimizer, [p for p in self.model.parameters() if p.requires_grad])
        if mode == "compile":
            self.model = torch.compile(self.model)
        self.precision = torch.autocast("cpu", torch.bfloat16) if mode == "bfloat16" else contextlib.nullcontext()

    def arrange(self, x, y):
        return torch.from_numpy(x).to(memory_format=self.format), torch.from_numpy(y)

    def step(self, x, y):
        return self._step(self.model, x, y)

    def fit(self, x, y, epochs):
        return self._fit(self.model, x, y, epochs)

    def fit_cached(self, x, y, epochs):
        """Compute the frozen layers' features once, and train only the head on them."""
        with torch.no_grad():
            features = torch.cat([self.model.features(batch) for batch in x.split(BATCH)])
        return self._fit(self.model.fc, features, y, epochs)

    def _step(self, model, x, y):
        self.optimizer.zero_grad(set_to_none=True)
        with self.precision:
            loss = functional.cross_entropy(model(x), y)
        loss.backward()
        self.optimizer.step()
        return loss.item()

    def _fit(self, model, x, y, epochs):
        for _ in range(epochs):
            losses = [self._step(model, *batch) for batch in zip(x.split(BATCH), y.split(BATCH), strict=True)]
        return statistics.fmean(losses)
