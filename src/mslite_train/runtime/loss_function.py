"""A training graph's own loss in NumPy. In eval mode the runtime runs no loss node."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from mslite_train.compiler import ir, ops
from mslite_train.compiler.frontends.ms.lifting import Lifter
from mslite_train.compiler.passes.batch import BatchLayout, MixesSamples, batch_layout_of
from mslite_train.errors import ModelError, UnsupportedError
from mslite_train.formats.msfile import Graph, Node
from mslite_train.formats.msfile.edits import without_values
from mslite_train.formats.msfile.manifest import Manifest
from mslite_train.formats.msfile.roles import Roles
from mslite_train.runtime.arrays import Array
from mslite_train.runtime.interface import Interface

_SPARSE, _DENSE = "SparseSoftmaxCrossEntropyWithLogits", "SoftmaxCrossEntropyWithLogits"
_BINARY = "SigmoidCrossEntropyWithLogits"
_LARGE = 2**22
_NAMES = {
    _SPARSE: "cross-entropy, class indices",
    _DENSE: "cross-entropy, one-hot labels",
    _BINARY: "binary cross-entropy",
    "SmoothL1Loss": "smooth L1",
    "SquaredDifference": "squared error",
    "Square": "squared error",
    "Abs": "absolute error",
}
# For each classification loss, whether each prediction is right.
_HITS: dict[str, Callable[[Array, Array], Any]] = {
    _SPARSE: lambda logits, labels: logits.argmax(-1) == labels.reshape(-1),
    _DENSE: lambda logits, labels: logits.argmax(-1) == labels.argmax(-1),
    _BINARY: lambda logits, labels: (logits > 0) == (labels > 0.5),
}
# What may follow a sum over the batch, if the loss is to remain a sum of one term for each sample.
_LINEAR = {ops.add, ops.subtract, ops.negative, ops.reshape, ops.transpose, ops.cast, ops.reduce_sum, ops.reduce_mean}
_SCALING = {ops.multiply: (0, 1), ops.divide: (0,)}


def _unknown(reason: str) -> UnsupportedError:
    return UnsupportedError(
        f"This model's loss is not one that can be evaluated here: {reason}. "
        "Pass loss=, a function of (labels, outputs) that returns the loss of each row."
    )


def _no_rule(node: Node, inputs: object) -> NoReturn:
    raise _unknown(f"it has the {node}")


def _in_one_pass(y: ir.Value, inputs: tuple[ir.Value, ...]) -> ir.Value | None:
    """Cross-entropy as a file spells it would copy a large vocabulary's logits several times."""
    if y.op is not ops.take or inputs[0].op is not ops.reshape or inputs[0].rank != 1:
        return None
    (chances,), places = inputs[0].inputs, inputs[1]
    if chances.op is not ops.log_softmax or chances.attrs["axes"] != (1,) or chances.shape[:-1] != places.shape:
        return None
    places = places.inputs[0] if places.op is ops.index else places
    starts = np.arange(0, chances.size, chances.shape[1])
    by_row = places.op is ops.add and np.array_equal(np.asarray(places.inputs[1].literal_data), starts)
    return -ops.cross_entropy(chances.inputs[0], places.inputs[0]) if by_row else None


class LossNodes:
    """Raises UnsupportedError unless the loss nodes have NumPy definitions."""

    def __init__(self, graph: Graph, manifest: Manifest, roles: Roles, interface: Interface) -> None:
        self._manifest, places = manifest, {tensor.name: index for index, tensor in enumerate(graph.tensors)}
        self._ends = [*graph.inputs, *(places.get(info.name, -1) for info in interface.outputs)]
        forward = {node.outputs for node in roles.forward}
        self._parts = {name: places[name] for t in manifest.terms for name in (t.value, t.losses, t.counts) if name}
        wanted = graph.ancestors([*self._parts.values()] or [roles.loss])
        self.nodes = [node for node in wanted if node.outputs not in forward]
        read = {index for node in self.nodes for index in node.inputs}
        # Its constants are views of the session's memory, which may go.
        self._graph = without_values(graph, {name for name, index in places.items() if index not in read})
        self._lift(interface)

    def _lift(self, interface: Interface) -> None:
        graph, infos = self._graph, (*interface.inputs, *interface.outputs)
        if interface.sizes and interface.sized:
            graph = interface.sizes.with_constants(graph, interface.sized)
        self._sources = [ir.Value(info.shape, info.dtype, ir.Role.INPUT, info.name) for info in infos]
        lifter = Lifter(graph, self._manifest, dict(zip(self._ends, self._sources, strict=True)), _no_rule)
        try:
            lifter.lift(self.nodes)
        except ModelError as error:
            raise _unknown(str(error)) from None
        self._interface, self._values = interface, lifter.values
        ends = {name: lifter.values[index] for name, index in self._parts.items()}
        self._wanted = [*ir.rewrite(ir.Graph((), ends), _in_one_pass).outputs.values()]

    def _computed(self, wanted: Sequence[ir.Value], arrays: Sequence[Array]) -> list[Array]:
        wide = (
            array.astype(np.float64) if array.dtype.kind == "f" and array.size < _LARGE else array for array in arrays
        )
        return ir.evaluate(wanted, dict(zip(self._sources, wide, strict=True)))

    def parts(self, arrays: Sequence[Array], interface: Interface) -> dict[str, Array]:
        """The tensors that the manifest's terms name, for one batch of the inputs and then the outputs."""
        if interface.sized != self._interface.sized:
            self._lift(interface)
        return dict(zip(self._parts, self._computed(self._wanted, arrays), strict=True))


class LossFunction(LossNodes):
    """For a file whose manifest has no terms, so that its loss is known only by its operators."""

    def __init__(self, graph: Graph, manifest: Manifest, roles: Roles, interface: Interface) -> None:
        super().__init__(graph, manifest, roles, interface)
        judges = [node for node in self.nodes if node.op in _HITS]
        self._judge = judges[0] if len(judges) == 1 else None
        self._wanted = [self._values[index] for index in (roles.loss, *(self._judge.inputs if self._judge else ()))]

    @property
    def name(self) -> str:
        found = {node.op for node in self.nodes}
        return next((name for op, name in _NAMES.items() if op in found), "custom")

    @property
    def has_accuracy(self) -> bool:
        return self._judge is not None

    @functools.cached_property
    def axes(self) -> list[int | None]:
        """The batch axis of each input, and then of each output."""
        return [*(slot.axis for slot in self._interface.slots), *self._interface.output_axes]

    def means(self, arrays: Sequence[Array]) -> dict[str, float]:
        """The loss, and a classifier's accuracy, for one batch of the inputs and then the outputs."""
        loss, *judged = self._computed(self._wanted, arrays)
        accuracy = {"accuracy": float(_HITS[self._judge.op](*judged).mean())} if self._judge else {}
        return {"loss": float(loss.mean()), **accuracy}

    def check_is_a_sum_over_rows(self) -> None:
        rows, pooled = self._interface.batch_size, set[ir.Value]()
        batched = [(x, axis) for x, axis in zip(self._sources, self.axes, strict=True) if axis is not None]
        if any(not x.shape or x.shape[axis] % rows for x, axis in batched):
            raise _unknown("its outputs are not one for each row")
        stripes = {x: BatchLayout(axis, x.shape[axis] // rows) for x, axis in batched}
        for y in ir.ancestors(self._wanted[:1]) if rows > 1 else ():
            varying = [at for at, x in enumerate(y.inputs) if x in stripes or x in pooled]
            if pooled.intersection(y.inputs):
                scales = len(varying) == 1 and y.op in _SCALING and varying[0] in _SCALING[y.op]
                if not scales and not (y.op in _LINEAR and all(y.inputs[at] in pooled for at in varying)):
                    raise _unknown(f"the {y} makes one sample's share depend on the others")
                pooled.add(y)
            elif varying:
                try:
                    stripes[y] = batch_layout_of(y, stripes, rows)
                except MixesSamples:
                    if y.op not in _LINEAR:
                        raise _unknown(f"the {y} works across the batch") from None
                    pooled.add(y)
