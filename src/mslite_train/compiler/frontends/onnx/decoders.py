"""Decoders as Optimum exports them for generating text, with a cache of keys and values that training leaves empty."""

from __future__ import annotations

import re
from collections.abc import Container
from typing import Any

import onnx
from onnx import helper

from mslite_train.compiler.ir import Shape, require

_PAST, _PRESENT = re.compile(r"past(_key_values)?[._]\w*\d.*"), re.compile(r"present([._]\w*\d.*)")
_SWITCH = "use_cache_branch"


def without_cache(graph: onnx.GraphProto, wanted: Container[str], fed: Container[str]) -> dict[str, Shape]:
    """Takes the cache out of the graph's inputs and outputs. Gives the sizes of each part, after the batch."""
    past = {x.name: _empty(x) for x in graph.input if _PAST.fullmatch(x.name)}
    present = {found[1] for y in graph.output if (found := _PRESENT.fullmatch(y.name))}
    if not (past and present) or any(name in fed or 0 not in sizes for name, sizes in past.items()):
        return {}
    for name in past:
        require(
            any(name.endswith(part) for part in present),
            f"it only goes on from a cache, since nothing in it makes {name!r}. "
            "Use the decoder without a past, or the merged one",
        )
    _keep(graph.output, {y.name for y in graph.output if y.name in wanted or not _PRESENT.fullmatch(y.name)})
    _keep(graph.input, {x.name for x in graph.input} - {*past, _SWITCH})
    for at, node in reversed(list(enumerate(graph.node))):
        if node.op_type == "If" and node.input == [_SWITCH]:
            _inline_branch_without_cache(graph, at)
    axes = {x.name: x.type.tensor_type.shape.dim for x in graph.input}
    if len(axes.get("input_ids", ())) == len(axes.get("attention_mask", ())) == 2:
        axes["attention_mask"][1].CopyFrom(axes["input_ids"][1])  # It was as long as the cache and the text together.
    return past


def _empty(x: onnx.ValueInfoProto) -> Shape:
    return tuple(max(dim.dim_value, 0) for dim in x.type.tensor_type.shape.dim[1:])


def _keep(items: Any, names: Container[str]) -> None:
    for at in reversed(range(len(items))):
        if items[at].name not in names:
            del items[at]


def _inline_branch_without_cache(graph: onnx.GraphProto, at: int) -> None:
    """A merged file has the whole model twice, in the branches of one node."""
    node = graph.node[at]
    for branch in [attribute.g for attribute in node.attribute if attribute.name == "else_branch"][:1]:
        ends = zip((y.name for y in branch.output), node.output, strict=False)
        renames = [helper.make_node("Identity", [inner], [outer]) for inner, outer in ends if inner != outer]
        graph.initializer.extend(branch.initializer)
        for offset, inner_node in enumerate([*branch.node, *renames], 1):
            graph.node.insert(at + offset, inner_node)
        del graph.node[at]
