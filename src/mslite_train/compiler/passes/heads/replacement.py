"""Gives the last layers of an output another number of classes, and rebuilds every node between them and the output.

For `softmax(x @ W + b)`, that means a fresh `W` and `b`. In general the class axis is tracked through each later node,
so that reshapes get new sizes and each constant with an entry per class is made anew. The final softmax or sigmoid
becomes the one that suits the loss.

A model with a single score may have squeezed its class axis away. From there on, the new classes travel along an
*extra axis*, which is appended as the last.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.ir import (
    FLOAT,
    Array,
    Graph,
    Role,
    Value,
    ancestors,
    constant,
    literal,
    rebuild,
    require,
    rewrite,
)
from mslite_train.compiler.ir.sizes import examples_of
from mslite_train.compiler.passes.axes import corresponding_axis
from mslite_train.compiler.passes.heads.class_layers import (
    class_axes_of,
    class_count,
    has_parameter_per_class,
    initial_weights,
    operand_axis,
)
from mslite_train.compiler.passes.output_kinds import ScoreInfo
from mslite_train.compiler.passes.patterns import (
    SOFTMAX_OPS,
    are_complements,
    constant_data,
    is_range_clamp,
    match_log_sigmoid,
)
from mslite_train.errors import ModelError, Option

_MIN_MAX_OPS = (ops.reduce_max, ops.reduce_min, ops.max_pool)
_RANGE_OPS = (ops.clamp, ops.fake_quantize, ops.maximum, ops.minimum)
_HARD_SIGMOID_OPS = (ops.hard_sigmoid, ops.clamp)


@dataclass(frozen=True)
class HeadOptions:
    num_classes: int
    keeps_old_classes: bool  # The old classes come first, and keep their weights.
    is_exclusive: bool  # One class applies at a time, so the head needs a softmax and not sigmoids.
    is_classifier: bool  # A single old score is that of class 1 against class 0, and not a regression's.


class HeadReplacer:
    """Replaces the `layers` that end one output. `run` returns the new graph, and fills `new_parameter_names`.

    A fresh parameter has the name of the old one, unless other layers share that. In the methods, `y` is a node of the
    old graph, and `inputs` is what its inputs have become.
    """

    def __init__(
        self, graph: Graph, output_name: str, layers: Sequence[Value], info: ScoreInfo, options: HeadOptions
    ) -> None:
        self._graph = graph
        self._output_name = output_name
        self._output = graph.outputs[output_name]
        self._layers = layers
        self._options = options
        self._old_count = class_count(layers[0])
        self._tail = _between(layers, self._output)
        self._activations = info.activations & self._tail
        self._probabilities = _between(self._activations, self._output)
        tail_inputs = [x for y in self._tail for x in y.inputs if x.depends_on_inputs and x not in self._tail]
        other_outputs = [y for name, y in graph.outputs.items() if name != output_name]
        self._rest_of_graph = set(ancestors([*tail_inputs, *other_outputs]))
        # A binary classifier's one score is kept as the scores of classes 0 and 1.
        self._splits_score = (
            options.keeps_old_classes and options.is_classifier and self._old_count == 1 < options.num_classes
        )
        self._random = np.random.default_rng(0)
        self._fan_in = 1  # That of the layer which was replaced last. Its bias is drawn with it too.
        self._new_constants: dict[Value, Value] = {}
        self._class_axes: dict[Value, int] = {}  # For each old value, the class axis of what it has become.
        self.new_parameter_names: set[str] = set()

    def run(self) -> Graph:
        name, num_classes = self._output_name, self._options.num_classes
        require(
            not self._options.keeps_old_classes or num_classes >= self._old_count,
            f"{Option.KEEP_HEAD} keeps its {self._old_count} classes, so {Option.NUM_CLASSES} cannot be {num_classes}",
        )
        require(
            self._rest_of_graph.isdisjoint(self._tail), f"another output is computed from the last layer of {name!r}"
        )
        graph = rewrite(self._graph, self._rewrite_node)
        require(
            self._output in self._class_axes,
            f"{Option.NUM_CLASSES} finds that its output {name!r} has no axis of classes",
        )
        output = graph.outputs[name]
        if output.rank > self._output.rank:  # The extra axis takes the place of an axis of size 1, if there is one.
            batch_axis = graph.batch_axes.get(name, 0)
            shape = examples_of(self._output.shape)
            unit_axes = [axis for axis, size in enumerate(shape) if size == 1 and axis != batch_axis]
            if unit_axes or num_classes == 1:
                output = ops.squeeze(_swap_with_last(output, unit_axes[-1] if unit_axes else -1), -1)
        return replace(graph, outputs={**graph.outputs, name: output})

    def _rewrite_node(self, y: Value, inputs: tuple[Value, ...]) -> Value | None:
        if y in self._layers:
            return self._replace_layer(y, inputs)
        if not any(x in self._class_axes for x in y.inputs):
            return None
        result, class_axis = self._rebuild_tail_node(y, inputs)
        if class_axis is not None:
            self._class_axes[y] = class_axis
        return result

    def _replace_layer(self, y: Value, inputs: tuple[Value, ...]) -> Value:
        axes = class_axes_of(y)
        self._class_axes[y] = axes.in_result
        old_weight = y.inputs[axes.weight_position]
        self._fan_in = old_weight.size // self._old_count
        new_inputs = list(inputs)
        new_inputs[axes.weight_position] = self._constant_for_new_classes(old_weight, axes.in_weight)
        return rebuild(y, new_inputs)

    def _constant_for_new_classes(self, x: Value, axis: int, fill: float | None = None) -> Value:
        """Return a weight, or an expression of weights, with the new classes along `axis`.

        New entries are random, unless `fill` is given.
        """
        if x not in self._new_constants:
            self._new_constants[x] = self._build_constant(x, axis, fill)
        return self._new_constants[x]

    def _build_constant(self, x: Value, axis: int, fill: float | None) -> Value:
        if not has_parameter_per_class(x, axis):  # It can only stay if it is the same for all classes.
            data = constant_data(x)
            if data is None or (data != data.take([0], axis)).any():
                raise ModelError(
                    f"{Option.NUM_CLASSES} cannot make the {x} anew, which has a fixed number for each old class"
                )
            return literal(data.take([0], axis))
        if not x.op:
            return self._build_parameter(x, axis, fill)
        if x.op in _RANGE_OPS:  # The range of a quantized weight was the old one's.
            (unclipped,) = (operand for operand in x.inputs if operand.literal_data is None)
            return self._constant_for_new_classes(unclipped, axis, fill)
        require(
            not self._splits_score or x.op in (ops.reshape, ops.transpose),
            f"{Option.KEEP_HEAD} cannot make two classes of the {x}",
        )
        operands = list(x.inputs)
        for position, operand in enumerate(x.inputs):
            if (class_axis := operand_axis(x, position, axis)) is not None:
                operands[position] = self._constant_for_new_classes(operand, class_axis, fill)
        return self._rebuild_resized(x, operands, axis)

    def _build_parameter(self, old: Value, axis: int, fill: float | None) -> Value:
        num_classes = self._options.num_classes
        shape = ops.with_sizes(old.shape, [axis], [num_classes])
        data = initial_weights(self._random, shape, self._fan_in, fill)
        new_by_class = np.moveaxis(data, axis, -1)  # A view, through which `data` is written.
        old_by_class = np.moveaxis(np.asarray(old.data), axis, -1)
        if self._splits_score:
            new_by_class[..., :2] = old_by_class * self._split_signs()[:2]
        elif self._options.keeps_old_classes:
            new_by_class[..., : self._old_count] = old_by_class
        attrs = dict(old.attrs)
        if axis and "layout" in attrs:  # The source's layout of a weight infers only the size of the first axis.
            sizes, order = attrs["layout"]
            attrs["layout"] = (*sizes[:-1], num_classes), order
        name = old.name + "_head" if old in self._rest_of_graph else old.name
        self.new_parameter_names.add(name)
        return constant(name, data, Role.PARAMETER, **attrs)

    def _split_signs(self) -> Array:
        """Return, for each new class, the factor of the old single score `z` that keeps its predictions.

        `softmax([0, z])` and `sigmoid([-z, z])` are both `[1 - sigmoid(z), sigmoid(z)]`.
        """
        signs = np.zeros(self._options.num_classes, FLOAT)
        signs[0] = 0 if self._options.is_exclusive else -1
        signs[1] = 1
        return signs

    def _rebuild_resized(self, y: Value, inputs: Sequence[Value], class_axis: int) -> Value:
        if "shape" not in y.attrs:
            return rebuild(y, inputs)
        return rebuild(y, inputs, shape=ops.with_sizes(y.shape, [class_axis], [self._options.num_classes]))

    def _rebuild_tail_node(self, y: Value, inputs: tuple[Value, ...]) -> tuple[Value, int | None]:
        """Return what a node after the last layers becomes, and its class axis if it still has one."""
        if is_range_clamp(y):  # The range was that of the old scores.
            return inputs[0], self._class_axes[y.inputs[0]]
        if y in self._activations and (activation := self._activation_for_loss(y, inputs)):
            return activation, self._class_axes[y.inputs[0]]
        if self._splits_score and y.op in _MIN_MAX_OPS and (y in self._probabilities or not self._options.is_exclusive):
            raise ModelError(f"{Option.KEEP_HEAD} cannot make two classes of one score that goes through the {y}")
        if y.op in (ops.less, ops.less_equal) and self._activations:
            raise ModelError(f"{Option.NUM_CLASSES} cannot follow its probabilities through the {y}")

        input_axes = {i: self._class_axes[x] for i, x in enumerate(y.inputs) if x in self._class_axes}
        if y.op is ops.concat and len(input_axes) == y.shape[y.attrs["axes"][0]] == 2 and are_complements(*y.inputs):
            (axis,) = y.attrs["axes"]  # Of `[1 - p, p]`, only `p` remains, and it now has all the classes.
            return ops.squeeze(_swap_with_last(self._input_with_extra_axis(y, inputs, 1), axis), -1), axis

        with_extra_axis = {i for i in input_axes if inputs[i].rank > y.inputs[i].rank}
        if not with_extra_axis:
            output_axes = {corresponding_axis(y, i, axis) for i, axis in input_axes.items()}
            if len(output_axes) == 1 and (class_axis := output_axes.pop()) is not None:
                operands = self._operands_for_new_classes(y, inputs, class_axis - y.rank)
                return self._rebuild_resized(y, operands, class_axis), class_axis
        if all(i in with_extra_axis or y.inputs[i].shape[axis] == 1 for i, axis in input_axes.items()):
            return self._rebuild_with_extra_axis(y, inputs), y.rank
        return self._rebuild_across_classes(y, inputs)

    def _activation_for_loss(self, y: Value, inputs: tuple[Value, ...]) -> Value | None:
        """Return a softmax for classes that exclude each other and a sigmoid otherwise, or None to leave `y` as it is.

        The logarithm of one becomes the logarithm of the other.
        """
        if y.inputs[0] not in self._class_axes:
            return None
        axes = (self._class_axes[y.inputs[0]],)
        if y.attrs.get("axes", axes) != axes:
            return None
        is_exclusive = self._options.is_exclusive
        logits = inputs[0] if y.op is ops.log_softmax else match_log_sigmoid(rebuild(y, inputs))
        if logits:
            return ops.log_softmax(logits, axes=axes) if is_exclusive else -ops.softplus(-logits)
        if y.op in (ops.sigmoid, ops.softmax, *_HARD_SIGMOID_OPS) and is_exclusive:
            return ops.softmax(inputs[0], axes=axes)
        return ops.sigmoid(inputs[0]) if y.op is ops.softmax else None

    def _rebuild_across_classes(self, y: Value, inputs: tuple[Value, ...]) -> tuple[Value, int | None]:
        """Handle a node that works along the class axis: a softmax, a reduction, or the choice of one class."""
        axis = self._class_axes.get(y.inputs[0])
        if axis is not None and axis in y.attrs.get("axes", ()):
            if y.op in SOFTMAX_OPS:
                return rebuild(y, inputs), axis
            if y.op in (ops.reduce_max, ops.reduce_sum, ops.reduce_mean) and self._options.num_classes > 1:
                return rebuild(y, inputs), None
            if y.op is ops.crop and y.attrs["sizes"] == (1,) and y in self._probabilities:
                picks_positive_class = self._old_count == 2 and y.attrs["starts"] == (1,)
                if picks_positive_class or not self._options.keeps_old_classes:
                    return inputs[0], axis
        raise ModelError(f"{Option.NUM_CLASSES} cannot tell which axis holds the {self._old_count} classes at the {y}")

    def _operands_for_new_classes(self, y: Value, inputs: Sequence[Value], axis: int) -> list[Value]:
        """Return `inputs` with new biases and scales. `axis` is the class axis, as a negative index."""
        assert y.op
        if not (y.op.elementwise or y.op is ops.concat):
            return list(inputs)
        is_bias = y.op in (ops.add, ops.subtract)
        operands = []
        for old, x in zip(y.inputs, inputs, strict=True):
            size = x.shape[axis] if x.rank >= -axis else 0
            if old in self._class_axes:
                operands.append(x)
            elif y.op is ops.concat or (x.depends_on_inputs and size > 1):
                raise ModelError(
                    f"{Option.NUM_CLASSES} finds old classes at the {y} that do not come from the last layer"
                )
            elif size > 1 or (size == self._old_count and is_bias and has_parameter_per_class(x, x.rank + axis)):
                operands.append(self._constant_for_new_classes(x, x.rank + axis, fill=None if is_bias else 1))
            elif is_bias and self._is_part_of_split_score(y):
                trailing_ones = (1,) * (-axis - 1)
                operands.append(x * self._split_signs().reshape(-1, *trailing_ones))
            else:
                operands.append(x)
        return operands

    def _is_part_of_split_score(self, shift: Value) -> bool:
        """Whether a fixed shift belongs to the single score that is split. The one inside a hard sigmoid does not."""
        has_hard_sigmoid = any(activation.op is ops.clamp for activation in self._activations)
        return self._splits_score and shift not in self._probabilities and not has_hard_sigmoid

    def _input_with_extra_axis(self, y: Value, inputs: Sequence[Value], position: int) -> Value:
        """Return that input with its classes, if it has any, on the extra axis."""
        old, x = y.inputs[position], inputs[position]
        if x.rank > old.rank or not x.rank:
            return x
        return _swap_with_last(ops.unsqueeze(x, -1), self._class_axes.get(old, -1))

    def _rebuild_with_extra_axis(self, y: Value, inputs: tuple[Value, ...]) -> Value:
        """Return `y` as applied to each new class along the extra axis."""
        assert y.op
        if y.op.elementwise or y.op is ops.concat:
            operands = [self._input_with_extra_axis(y, inputs, position) for position in range(len(inputs))]
            return rebuild(y, self._operands_for_new_classes(y, operands, -1))
        x = self._input_with_extra_axis(y, inputs, 0)
        if "shape" in y.attrs:
            return rebuild(y, [x], shape=(*y.shape, self._options.num_classes))
        if y.op is ops.transpose:
            return ops.permute(x, (*y.attrs["order"], y.rank))
        if y.op in (ops.max_pool, ops.average_pool) and y.shape[3] == 1:  # The classes act as its channels.
            return ops.unsqueeze(rebuild(y, [ops.squeeze(x, 3)]), 3)
        require(
            "axes" in y.attrs and y.op is not ops.take_along,
            f"{Option.NUM_CLASSES} cannot take more classes through the {y}",
        )
        return rebuild(y, [x, *inputs[1:]])


def _between(starts: Iterable[Value], output: Value) -> set[Value]:
    """Return `starts`, and every value that is computed from one of them on the way to `output`."""
    values = set(starts)
    for y in ancestors([output]):
        if not values.isdisjoint(y.inputs):
            values.add(y)
    return values


def _swap_with_last(x: Value, axis: int) -> Value:
    order = list(range(x.rank))
    order[axis], order[-1] = order[-1], order[axis]
    return ops.permute(x, order)
