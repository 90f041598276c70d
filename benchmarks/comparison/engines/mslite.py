"""This package, through its public API."""

import numpy as np

import mslite_train as mt


class Trainer:
    def __init__(self, net, work, threads):
        self.model = mt.TrainModel(work / f"{net.name}.ms", threads=threads)
        self.step = self.model.step

    def arrange(self, x, y):
        inputs, labels = self.model.inputs
        if x.shape[1:] != inputs.shape[1:]:  # The ready-made .ms files take images with channels last.
            x = np.moveaxis(x, 1, -1)
        return np.ascontiguousarray(x), y.astype(labels.dtype)

    def fit(self, x, y, epochs):
        # PyTorch cannot follow our shuffle, and the losses are comparable only on the same batches.
        return self.model.fit(x, y, epochs=epochs, shuffle=False, verbose=0)["loss"][-1]
