"""Merges the programs of one model for several input sizes into one program with dynamic dimensions.

The compiler's graph has concrete shapes only, so the model is built for a few unrelated sizes. These sample builds must
have the same nodes. Each constant that differs between them is replaced by nodes that compute it from the sizes of
tensors, which `size_nodes.py` writes. A `Size` is a tuple with one dimension's value in each build.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from mslite_train.compiler.backends.program import Labels, Node, Program, Tensor
from mslite_train.compiler.backends.size_formulas import (
    Formula,
    Size,
    StaticSizeError,
    fit_formula,
    is_dynamic,
    sizes_of,
)
from mslite_train.compiler.backends.size_nodes import Dialect, SizeNodes, are_equal
from mslite_train.compiler.ir import Shape

__all__ = ["Dialect", "StaticSizeError", "merge_builds", "merged_nodes", "with_static_dims_checked"]


def merge_builds(
    builds: Sequence[Program], dialect: Dialect, labels: Sequence[Labels], defaults: Sequence[Shape], batch_size: Size
) -> Program:
    """Return one program for any size, or raise StaticSizeError.

    For each input, `labels` names its dynamic axes, and `defaults` has the shape that the file declares.
    """
    size_nodes = SizeNodes(dialect, batch_size)
    _merge(builds, dialect, size_nodes)
    _declare_shapes(size_nodes, builds[0].inputs, labels, defaults)
    return replace(builds[0], nodes=size_nodes.nodes).pruned()


def merged_nodes(builds: Sequence[Program], dialect: Dialect) -> list[Node]:
    """Return the first build's nodes, among the nodes that compute their constants, or raise StaticSizeError."""
    size_nodes = SizeNodes(dialect)
    _merge(builds, dialect, size_nodes)
    return size_nodes.nodes


def _merge(builds: Sequence[Program], dialect: Dialect, size_nodes: SizeNodes) -> None:
    """Append the merged program's nodes to `size_nodes`."""
    _check_node_counts(builds)
    for inputs in zip(*(build.inputs for build in builds), strict=True):
        size_nodes.register(inputs[0], [x.shape for x in inputs])
    numberings = [_number_computed_tensors(build) for build in builds]
    replacements: dict[tuple[Tensor, ...], Tensor] = {}
    for nodes in zip(*(build.nodes for build in builds), strict=True):
        first = nodes[0]
        structures = [_structure(node, numbering) for node, numbering in zip(nodes, numberings, strict=True)]
        if any(structure != structures[0] for structure in structures):
            raise StaticSizeError(f"its layer {first.name!r} is not the same at every size")
        size_nodes.layer_name = first.name
        inputs_for_any_size = _merge_inputs(nodes, dialect, size_nodes, replacements)
        size_nodes.nodes.append(replace(first, inputs=inputs_for_any_size))
        for position, output in enumerate(first.outputs):
            size_nodes.register(output, [node.outputs[position].shape for node in nodes])


def _check_node_counts(builds: Sequence[Program]) -> None:
    if len({len(build.nodes) for build in builds}) == 1:
        return
    for nodes in itertools.zip_longest(*(build.nodes for build in builds)):
        if len({node.op if node else None for node in nodes}) > 1:
            name = next(node.name for node in nodes if node)
            raise StaticSizeError(f"its nodes depend on the sizes at the layer {name!r}")


def _number_computed_tensors(build: Program) -> dict[Tensor, int]:
    computed = (x for x in build.tensors() if x.data is None)
    return {x: number for number, x in enumerate(computed)}


def _structure(node: Node, numbering: Mapping[Tensor, int]) -> Any:
    """Return what must be the same in every build: all of a node but its shapes and its constants' numbers."""
    tensors = [numbering.get(x, (x.dtype, x.quant_params)) for x in (*node.inputs, *node.outputs)]
    return node.op, node.attrs, tensors


def _merge_inputs(
    nodes: Sequence[Node], dialect: Dialect, size_nodes: SizeNodes, replacements: dict[tuple[Tensor, ...], Tensor]
) -> list[Tensor]:
    """Return the inputs of a node for any size. `nodes` has that node in each build.

    `replacements` remembers what computes each constant, since several nodes may read one.
    """
    first = nodes[0]
    gives_scalar = not first.outputs[0].shape
    inputs = list(first.inputs)
    for position in range(len(inputs)):
        versions = tuple(node.inputs[position] for node in nodes)
        arrays = [x.data for x in versions if x.data is not None]
        if position == 1 and first.op == dialect.reshape_op:
            if not gives_scalar:
                output_sizes = sizes_of([node.outputs[0].shape for node in nodes])
                input_sizes = sizes_of([node.inputs[0].shape for node in nodes])
                inputs[position] = size_nodes.reshape_target(output_sizes, input_sizes)
        elif arrays and not are_equal(arrays):
            if gives_scalar and not dialect.is_training:
                raise StaticSizeError(f"its layer {first.name!r} computes a single number from a size")
            if versions not in replacements:
                replacements[versions] = size_nodes.compute_constant(arrays, versions[0])
            inputs[position] = replacements[versions]
    return inputs


def _declare_shapes(
    size_nodes: SizeNodes, inputs: Sequence[Tensor], labels: Sequence[Labels], defaults: Sequence[Shape]
) -> None:
    """Give each computed tensor the shape that follows from the inputs' defaults, and a name for each dynamic axis."""
    label_of: dict[Size, str | None] = {}
    default_of: dict[Size, int] = {}
    for size, (x, axis) in size_nodes.readable.items():
        if x in inputs:
            label_of[size] = labels[inputs.index(x)][axis]
            default_of[size] = defaults[inputs.index(x)][axis]
    input_sizes = list(label_of)
    for x, sizes in size_nodes.sizes.items():
        for size in sizes:
            if is_dynamic(size) and size not in label_of:
                coefficient, factors, offset = fit_formula(size, input_sizes) or Formula(size[0], (), 0)
                label_of[size] = f"size_{len(label_of)}"
                default_of[size] = coefficient * math.prod(default_of[factor] for factor in factors) + offset
        x.labels = tuple(label_of.get(size) for size in sizes)
        x.shape = tuple(default_of.get(size, size[0]) for size in sizes)


def with_static_dims_checked(program: Program, dialect: Dialect, inputs: Sequence[Tensor]) -> Program:
    """Return a program that fails at run time if one of `inputs` has another size along a static axis.

    MindSpore Lite and LiteRT let an app resize any axis, whatever the file says.
    """
    nodes: list[Node] = []
    checked: dict[Tensor, Tensor] = {}
    for x in inputs:
        size_nodes = SizeNodes(dialect)
        checked[x] = _reshape_to_own_shape(x, dialect, size_nodes)
        nodes += size_nodes.nodes
    nodes += [replace(node, inputs=[checked.get(x, x) for x in node.inputs]) for node in program.nodes]
    return replace(program, nodes=nodes)


def _reshape_to_own_shape(x: Tensor, dialect: Dialect, size_nodes: SizeNodes) -> Tensor:
    """Return a copy of `x`, by a reshape that fails unless `x` has its declared sizes along its static axes."""
    # A made-up second build, which differs along the axes with a label, marks those as dynamic.
    other_shape = tuple(size + 1 if label else size for size, label in itertools.zip_longest(x.shape, x.labels))
    shapes = [x.shape, other_shape]
    size_nodes.register(x, shapes)
    copy = size_nodes.emit("reshape", shapes, x, size_nodes.size_list(size_nodes.sizes[x]))
    copy.labels = x.labels
    if not dialect.zero_copies_size:  # In such a format, the reshape would be merged with one that follows it.
        copy = size_nodes.emit("concat", shapes, copy)
        copy.labels = x.labels
    return copy
