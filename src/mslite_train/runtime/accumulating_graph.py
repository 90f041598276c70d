"""Rewrites a training graph so that several of its steps make one update, from the mean of their gradients.

The new graph has stock operators only, and two more scalar inputs steer it. Each step does this:

    mean = (1 - share) * mean + share * gradient, for each weight
    if ends: update the weights and the optimizer's state from the means

A share of 1 begins a virtual batch, and a share of 0 ignores the step's batch. A step whose loss is not finite adds
nothing and makes no update. A training graph cannot branch, so the optimizer nodes run at every step, and until the
last they get inputs with which they change nothing.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from mslite_train.arguments import FLOAT32_MAX
from mslite_train.formats.msfile import Graph, Node, Tensor
from mslite_train.formats.msfile.edits import with_input
from mslite_train.formats.msfile.enums import FLOAT32, TYPE_CODES, ReduceMode
from mslite_train.formats.msfile.manifest import Manifest
from mslite_train.formats.msfile.roles import BACKWARD_NAME, OPTIMIZERS
from mslite_train.formats.msfile.structure import Shape
from mslite_train.runtime.arrays import Array

# The names of all nodes and tensors that are added here start with this.
VIRTUAL_BATCH_SCOPE = f"{BACKWARD_NAME}/optimizer/virtual-batch/"
SHARE_INPUT = VIRTUAL_BATCH_SCOPE + "share"  # The step's weight, over that of all steps so far.
ENDS_INPUT = VIRTUAL_BATCH_SCOPE + "ends"  # This is 1 for the step that makes the update, and otherwise 0.

_BOOL = TYPE_CODES[np.dtype(bool)]
# By position, the inputs with which Adam changes nothing. Betas of 1 keep the moments, the step size is the learning
# rate times sqrt(1 - beta2_power) / (1 - beta1_power), and epsilon keeps the step's divisor above 0.
_IDLE_ADAM_INPUTS = {3: 0, 4: 1, 6: 1, 7: 1, 8: 1}  # They are beta1_power, beta2_power, beta1, beta2 and epsilon.


def with_accumulation(graph: Graph, manifest: Manifest, *, skips_idle_sgd: bool) -> Graph:
    """Return the graph that accumulates. The names of its new inputs are the same at all sizes of `graph`.

    The means are inputs too, which the graph overwrites and nobody feeds. As constants they would take room in the
    file that a session is built from. `skips_idle_sgd` is the runtime's flag of that name.
    """
    indices = {tensor.name: index for index, tensor in enumerate(graph.tensors)}
    loss = indices[manifest.loss or ""]
    optimizers = [node for node in graph.nodes if node.op in OPTIMIZERS]
    optimized = {node.inputs[OPTIMIZERS[node.op].gradient]: node.inputs[0] for node in optimizers}
    # Both map a gradient to its weight. The manifest's gradients are those before clipping, which has to see the mean.
    gradients = {indices[gradient]: indices[weight] for weight, gradient in manifest.gradients.items()} or optimized
    assigned = {node.inputs[0]: node.inputs[1] for node in graph.nodes if node.op == "Assign"}
    graph = _with_declared_shapes(graph, optimized | gradients | {new: old for old, new in assigned.items()})
    # The added nodes depend on the loss, and the optimizers on the new values of their counters.
    forward, backward, counters, updates = _split_into_stages(graph, [[loss], gradients, assigned.values()])

    rewriter = _Rewriter(
        graph, forward, loss, _largest_sound_loss(graph, manifest), assigned, skips_idle_sgd=skips_idle_sgd
    )
    from_backward = {index for node in backward for index in node.outputs}
    means = {index: rewriter.add_mean(index) for index in gradients if index not in from_backward}
    for node in backward:
        rewriter.add_copy(node)
        # Each gradient joins its mean at once, after which its memory is free.
        means |= {index: rewriter.add_mean(index) for index in node.outputs if index in gradients}
    for node in counters + updates:
        rewriter.add_copy(replace(node, inputs=tuple(means.get(index, index) for index in node.inputs)))
    return replace(graph.edited(rewriter.tensors, rewriter.nodes), inputs=(*graph.inputs, *rewriter.inputs))


def _with_declared_shapes(graph: Graph, templates: dict[int, int]) -> Graph:
    """A graph need not declare the shapes of what it computes. A key of `templates` without one gets its value's."""
    tensors = list(graph.tensors)
    for index, template in templates.items():
        if not tensors[index].shape and not tensors[index].is_constant:
            tensors[index] = tensors[index].with_shape(tensors[template].shape)
    return graph.edited(tensors)


def _split_into_stages(graph: Graph, targets: Iterable[Iterable[int]]) -> list[list[Node]]:
    """Return, for each group of tensors, the nodes that it needs beyond those of earlier groups, and then the rest."""
    stages = []
    taken: set[tuple[int, ...]] = set()
    for nodes in (*map(graph.ancestors, targets), graph.nodes):
        stages.append([node for node in nodes if node.outputs not in taken])
        taken.update(node.outputs for node in nodes)
    return stages


def _largest_sound_loss(graph: Graph, manifest: Manifest) -> float:
    """MindSpore's sparse cross-entropy is infinite when a probability underflows, and its gradient is still right."""
    may_underflow = not manifest.terms and any(node.op == "SparseSoftmaxCrossEntropyWithLogits" for node in graph.nodes)
    return math.inf if may_underflow else FLOAT32_MAX


class _Rewriter:
    """Collects the tensors, nodes and added inputs of the new graph. Tensors are given by their indices.

    Whatever has to be left out is selected away and not multiplied by 0, since it may be NaN or infinite.
    """

    def __init__(
        self,
        graph: Graph,
        forward: list[Node],
        loss: int,
        max_loss: float,
        assigned: dict[int, int],
        *,
        skips_idle_sgd: bool,
    ) -> None:
        """Begin with the nodes of the loss. `assigned` has the new value of each tensor that an Assign overwrites."""
        self.tensors = list(graph.tensors)
        self.nodes = list(forward)
        self.inputs: list[int] = []
        self._assigned = assigned
        self._skips_idle_sgd = skips_idle_sgd
        self._gated: dict[tuple[int, float], int] = {}
        self._zero = zero = self._add_number(0)

        self._share = self._add_input(Tensor(SHARE_INPUT, (1,)))
        ends = self._add_input(Tensor(ENDS_INPUT, (1,)))
        self._kept_share = self._add("SubFusion", self._add_number(1), self._share)
        self._keeps_mean = self._is_positive(self._kept_share)
        checked_loss = self._select(self._is_positive(self._share), self._add_magnitude(loss), zero)
        is_sound = self._add("GreaterEqual", self._add_number(max_loss), checked_loss, type_code=_BOOL)
        self._adds_gradient = self._is_positive(self._select(is_sound, self._share, zero))
        self._updates = self._is_positive(self._select(is_sound, ends, zero))

    def add_mean(self, gradient: int) -> int:
        """Add the nodes that keep the running mean of a gradient, and return the mean that includes this step."""
        tensor = self.tensors[gradient]
        stored = self._add_input(Tensor(f"{VIRTUAL_BATCH_SCOPE}mean/{tensor.name}", (tensor.size,)))
        gradient = self._reshape(gradient, (tensor.size,))  # An undeclared shape may have more axes than the weight's.
        earlier_part = self._add("MulFusion", self._select(self._keeps_mean, stored, self._zero), self._kept_share)
        new_part = self._add("MulFusion", self._select(self._adds_gradient, gradient, self._zero), self._share)
        mean = self._add("AddFusion", earlier_part, new_part)
        self._add("Assign", stored, mean, shape=(1,))
        return self._reshape(mean, tensor.shape) if len(tensor.shape) > 1 else mean

    def add_copy(self, node: Node) -> None:
        """Add a node of the old graph. One that overwrites a weight or a state does so only in an update."""
        if node.op == "Assign" and self.tensors[node.inputs[0]].type == FLOAT32:
            target, value = node.inputs
            node = with_input(node, 1, self._select(self._updates, value, target))
        elif node.op == "Adam":
            for position, idle_value in _IDLE_ADAM_INPUTS.items():
                node = with_input(node, position, self._gate(node.inputs[position], idle_value))
        elif node.op == "SGD":
            node = self._gated_sgd(node)
        elif node.op == "ApplyMomentum":  # No inputs make this kernel idle, and SGD's has the same formula.
            weight, velocity, learning_rate, gradient, momentum = node.inputs
            inputs = weight, gradient, learning_rate, velocity, momentum, self._add_number(0)
            node = self._gated_sgd(
                Node(node.name, "SGD", inputs, node.outputs, {"nesterov": node.attrs["use_nesterov"]})
            )
        self.nodes.append(node)

    def _gated_sgd(self, node: Node) -> Node:
        """SGD changes nothing with a gradient of 0 and no weight decay. At a momentum of 0 it skips the velocity."""
        weight, gradient, learning_rate, velocity, momentum, is_first_step = node.inputs
        if node.attrs["weight_decay"] > 0:
            decay = self._add("MulFusion", self._flatten(weight), self._add_number(node.attrs["weight_decay"]))
            gradient = self._add("AddFusion", self._flatten(gradient), decay)
        # The kernel's first step sets the velocity to the gradient, and clears this flag. An idle first step thus
        # leaves a velocity of 0, from which the update gives the same result, unless it dampens the gradient.
        if node.attrs["dampening"]:
            flag = is_first_step
            is_first_step = self._select(self._updates, flag, self._zero)
            self._add("Assign", flag, self._select(self._updates, self._zero, flag), shape=(1,))
        if self._skips_idle_sgd:
            momentum = self._gate(momentum, -math.inf)
        else:
            gradient = self._gate(gradient, 0)
            momentum = self._gate(momentum, 0)
        inputs = weight, gradient, learning_rate, velocity, momentum, is_first_step
        return replace(node, inputs=inputs, attrs=node.attrs | {"weight_decay": 0.0})

    def _gate(self, optimizer_input: int, idle_value: float) -> int:
        """Return a tensor that is `idle_value`, except in an update. An optimizer reads a counter's new value."""
        key = optimizer_input, idle_value
        if key not in self._gated:
            value = self._assigned.get(optimizer_input, optimizer_input)
            idle = self._add_number(idle_value) if idle_value else self._zero
            self._gated[key] = self._select(self._updates, value, idle)
        return self._gated[key]

    def _add_magnitude(self, loss: int) -> int:
        if self.tensors[loss].shape != (1,):  # A graph that leaves its loss unreduced gets the mean.
            losses = self._add("Reshape", loss, self._add_constant(np.array([-1], np.int32)), shape=())
            axes = self._add_constant(np.zeros(1, np.int32))
            loss = self._add("ReduceFusion", losses, axes, shape=(), mode=ReduceMode.MEAN)
        return self._add("Abs", loss)

    def _select(self, condition: int, if_true: int, if_false: int) -> int:
        """The result is a vector, because the library's versions agree on its shape only then."""
        return self._add("Where", condition, self._flatten(if_true), self._flatten(if_false))

    def _flatten(self, index: int) -> int:
        tensor = self.tensors[index]
        return self._reshape(index, (tensor.size,)) if len(tensor.shape) > 1 else index

    def _reshape(self, index: int, shape: Shape) -> int:
        return self._add("Reshape", index, self._add_constant(np.array(shape, np.int32)), shape=shape)

    def _is_positive(self, scalar: int) -> int:
        return self._add("Greater", scalar, self._zero, type_code=_BOOL)

    def _add(self, op: str, *inputs: int, shape: Shape | None = None, type_code: int = FLOAT32, **attrs: Any) -> int:
        """Add a node, and return its result, which by default has the shape of the largest input."""
        if shape is None:
            shape = max((self.tensors[index].shape for index in inputs), key=lambda dims: (math.prod(dims), len(dims)))
        name = f"{VIRTUAL_BATCH_SCOPE}{op}-{len(self.tensors)}"
        result = self._add_tensor(Tensor(name, shape, type_code))
        self.nodes.append(Node(name, op, inputs, (result,), attrs))
        return result

    def _add_number(self, number: float) -> int:
        return self._add_constant(np.array([number], np.float32))

    def _add_constant(self, array: Array) -> int:
        return self._add_tensor(Tensor(f"{VIRTUAL_BATCH_SCOPE}data-{len(self.tensors)}").with_value(array))

    def _add_input(self, tensor: Tensor) -> int:
        self.inputs.append(self._add_tensor(tensor))
        return self.inputs[-1]

    def _add_tensor(self, tensor: Tensor) -> int:
        self.tensors.append(tensor)
        return len(self.tensors) - 1
