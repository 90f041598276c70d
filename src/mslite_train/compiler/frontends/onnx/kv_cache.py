"""Takes the key-value cache out of a decoder that Optimum exported for generating text.

Training sees a whole text at once, so the cache's inputs become empty constants, and its outputs are dropped.
"""

from __future__ import annotations

import re
from collections.abc import Container
from typing import Any

import onnx
from onnx import helper

from mslite_train.compiler.ir import Shape, require

_CACHE_INPUT = re.compile(r"past(_key_values)?[._]\w*\d.*")
_CACHE_OUTPUT = re.compile(r"present([._]\w*\d.*)")  # The group is how the name of the matching input ends.
_USE_CACHE_INPUT = "use_cache_branch"


def remove_kv_cache(
    graph: onnx.GraphProto, wanted_outputs: Container[str], fed_inputs: Container[str]
) -> dict[str, Shape]:
    """Remove the cache from the graph's inputs and outputs, but for the outputs that the user wants.

    Return the shape of each removed input when it is empty, without the batch axis. Nothing changes if there is no
    cache, if the user feeds it, or if it has a static length.
    """
    empty_shapes = {x.name: _empty_shape(x) for x in graph.input if _CACHE_INPUT.fullmatch(x.name)}
    output_suffixes = {match[1] for y in graph.output if (match := _CACHE_OUTPUT.fullmatch(y.name))}
    if not (empty_shapes and output_suffixes):
        return {}
    if any(name in fed_inputs or 0 not in shape for name, shape in empty_shapes.items()):
        return {}
    for name in empty_shapes:
        require(
            name.endswith(tuple(output_suffixes)),
            f"it only goes on from a cache, since nothing in it makes {name!r}. "
            "Use the decoder without a past, or the merged one",
        )
    unwanted = {y.name for y in graph.output if _CACHE_OUTPUT.fullmatch(y.name) and y.name not in wanted_outputs}
    _remove_named(graph.output, unwanted)
    _remove_named(graph.input, {*empty_shapes, _USE_CACHE_INPUT})
    for index, node in reversed(list(enumerate(graph.node))):
        if node.op_type == "If" and node.input == [_USE_CACHE_INPUT]:
            _inline_branch_without_cache(graph, index)
    dims = {x.name: x.type.tensor_type.shape.dim for x in graph.input}
    if len(dims.get("input_ids", ())) == len(dims.get("attention_mask", ())) == 2:
        dims["attention_mask"][1].CopyFrom(dims["input_ids"][1])  # It was as long as the cache and the text together.
    return empty_shapes


def _empty_shape(x: onnx.ValueInfoProto) -> Shape:
    """Return the shape after the batch axis, with 0 for each dynamic dimension."""
    return tuple(max(dim.dim_value, 0) for dim in x.type.tensor_type.shape.dim[1:])


def _remove_named(repeated_field: Any, names: Container[str]) -> None:
    for index in reversed(range(len(repeated_field))):
        if repeated_field[index].name in names:
            del repeated_field[index]


def _inline_branch_without_cache(graph: onnx.GraphProto, index: int) -> None:
    """Replace the If node at `index` with its else branch. A merged file has the whole model in each branch."""
    node = graph.node[index]
    branch = next((attribute.g for attribute in node.attribute if attribute.name == "else_branch"), None)
    if branch is None:
        return
    renames = [
        helper.make_node("Identity", [inner.name], [outer_name])
        for inner, outer_name in zip(branch.output, node.output, strict=False)
        if inner.name != outer_name
    ]
    graph.initializer.extend(branch.initializer)
    for offset, inner_node in enumerate([*branch.node, *renames], 1):
        graph.node.insert(index + offset, inner_node)
    del graph.node[index]
