"""The model's own loss on eval-mode outputs, where the runtime runs no loss node."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from mslite_train.errors import InputError, UnsupportedError
from mslite_train.msfile import Node
from mslite_train.runtime.arrays import Array, as_array
from mslite_train.runtime.stepper import Stepper
from mslite_train.training.data import Batch
from mslite_train.training.loss_rules import ACTIVATIONS, HITS, REDUCTIONS, RULES, SPARSE, reduced_axes

LossFunction: TypeAlias = Callable[[Any, Any], Any]
Scores: TypeAlias = dict[str, float]

# What may follow a reduction over the batch, if the loss is to remain a sum of one term for each sample.
_LINEAR = {"AddFusion", "SubFusion", "Neg", "Reshape", "ReduceFusion", "ExpandDims", "Cast", "Transpose"}
_SCALING = {"MulFusion": (0, 1), "DivFusion": (0,), "RealDiv": (0,)}
_NAMES = {
    SPARSE: "cross-entropy, class indices",
    "SoftmaxCrossEntropyWithLogits": "cross-entropy, one-hot labels",
    "SigmoidCrossEntropyWithLogits": "binary cross-entropy",
    "SmoothL1Loss": "smooth L1",
    "SquaredDifference": "squared error",
    "Square": "squared error",
    "Abs": "absolute error",
}


def _unknown(reason: str) -> UnsupportedError:
    return UnsupportedError(
        f"This model's loss is not one that can be evaluated here: {reason}. "
        "Pass loss=, a function of (labels, outputs) that returns the loss of each row."
    )


def _has_rule(node: Node) -> bool:
    if node.op == "ReduceFusion":
        return node.attrs["mode"] in REDUCTIONS and not node.attrs["reduce_to_end"] and node.attrs["coeff"] in (0, 1)
    if node.op == "Activation":
        return node.attrs["activation_type"] in ACTIVATIONS
    return node.op in RULES and not node.attrs.get("activation_type") and not node.attrs.get("is_grad")


def _wide(array: Array) -> Array:
    return array.astype(np.float64) if array.dtype.kind == "f" else array


class GraphLoss:
    """Raises UnsupportedError unless the loss nodes are known and treat each sample alone. Hold the lock."""

    def __init__(self, model: Stepper) -> None:
        trainer = model._trainer
        graph, roles = trainer.snapshot(), trainer.roles
        names = {graph.tensors[index].name: index for index in roles.predictions}
        self._sources = [*graph.inputs, *(names.get(info.name, -1) for info in model.outputs)]
        self._size, self._result = model.batch_size, roles.loss
        forward = {node.outputs for node in roles.forward}
        self._nodes = [node for node in graph.ancestors([roles.loss]) if node.outputs not in forward]
        read = ((index, graph.tensors[index]) for node in self._nodes for index in node.inputs)
        self._constants = {
            index: _wide(tensor.array())
            for index, tensor in read
            if (tensor.constant and not tensor.packed) or 0 in tensor.shape
        }
        self._batched = [info.shape[:1] == (self._size,) for info in model.inputs] + [True] * len(model.outputs)
        if any(not info.shape or info.shape[0] % self._size for info in model.outputs):
            raise _unknown("its outputs are not one for each row")
        self._check(self._run([np.zeros(info.shape, info.dtype) for info in (*model.inputs, *model.outputs)]))
        judges = [node for node in self._nodes if node.op in HITS]
        self._judge = judges[0] if len(judges) == 1 else None

    @property
    def name(self) -> str:
        ops = {node.op for node in self._nodes}
        return next((name for op, name in _NAMES.items() if op in ops), "custom")

    @property
    def has_accuracy(self) -> bool:
        return self._judge is not None

    def _run(self, arrays: Sequence[Array]) -> dict[int, Array]:
        values = self._constants | dict(zip(self._sources, map(_wide, arrays), strict=True))
        for node in self._nodes:
            if not _has_rule(node) or not all(index in values for index in node.inputs):
                raise _unknown(f"it has the {node}")
            try:
                with np.errstate(all="ignore"):
                    values[node.outputs[0]] = np.asarray(RULES[node.op](node.attrs, *map(values.get, node.inputs)))
            except (ValueError, TypeError, IndexError, KeyError):
                raise _unknown(f"it uses the {node} in an unusual way") from None
        return values

    def _check(self, values: dict[int, Array]) -> None:
        varying, pooled = set(self._sources), set[int]()
        for node in self._nodes:
            if not (positions := [at for at, index in enumerate(node.inputs) if index in varying]):
                continue
            varying.add(node.outputs[0])
            if pooled.intersection(node.inputs):
                scales = len(positions) == 1 and positions[0] in _SCALING.get(node.op, ())
                if not scales and not (node.op in _LINEAR and all(node.inputs[at] in pooled for at in positions)):
                    raise _unknown(f"the {node} makes one sample's share depend on the others")
                pooled.add(node.outputs[0])
            elif self._mixes_rows(node, [values[index] for index in node.inputs], values[node.outputs[0]]):
                if node.op != SPARSE and node.op not in _LINEAR:
                    raise _unknown(f"the {node} works across the batch")
                pooled.add(node.outputs[0])

    def _mixes_rows(self, node: Node, inputs: list[Array], output: Array) -> bool:
        if node.op == "ReduceFusion":
            return 0 in reduced_axes(*inputs)
        if node.op == "Transpose":
            return bool(inputs[1].flat[0])
        if node.op in ("Softmax", "LogSoftmax"):
            return not np.ravel(node.attrs["axis"])[0] % output.ndim
        return not output.ndim or bool(len(output) % self._size)

    def _means(self, arrays: Sequence[Array]) -> Scores:
        values = self._run(arrays)
        scores = {"loss": float(values[self._result].mean())}
        if self._judge:
            scores["accuracy"] = float(HITS[self._judge.op](*map(values.get, self._judge.inputs)).mean())
        return scores

    def __call__(self, batch: Batch, outputs: list[Array]) -> Scores:
        """Each score, summed over the batch's real rows."""
        arrays, size = [*batch.arrays, *outputs], self._size
        if batch.count == size:
            return {name: mean * size for name, mean in self._means(arrays).items()}
        # The nodes take full batches only. Copies of row 0 fill this one, and a batch of those alone gives their share.
        filled, filling = (self._means(self._with_rows(arrays, count)) for count in (batch.count, 0))
        spare = size - batch.count
        return {
            name: mean * size - (filling[name] * spare if np.isfinite(mean) else 0) for name, mean in filled.items()
        }

    def _with_rows(self, arrays: list[Array], count: int) -> list[Array]:
        rows = np.arange(self._size) * (np.arange(self._size) < count)
        return [
            array.reshape(self._size, -1)[rows].reshape(array.shape) if batched else array
            for array, batched in zip(arrays, self._batched, strict=True)
        ]


def given_loss(model: Stepper, function: LossFunction, batch: Batch, outputs: list[Array]) -> float:
    """A user's loss, summed over the batch's real rows."""

    def real(arrays: list[Array]) -> Array | tuple[Array, ...]:
        parts = tuple(a[: len(a) * batch.count // model.batch_size] if a.ndim else a for a in arrays)
        return parts[0] if len(parts) == 1 else parts

    labels = [array for position, array in enumerate(batch.arrays) if position not in model._features]
    losses = as_array(function(real(labels), real(outputs)), "The result of loss=")
    if losses.ndim and (not losses.size or len(losses) % batch.count):
        raise InputError(f"loss= must return one value for each of {batch.count} rows, got the shape {losses.shape}.")
    return float(losses.mean(dtype=np.float64)) * batch.count
