"""Rewrites an ONNX model as a .ms graph.

MindSpore Lite's converter refuses much of what PyTorch writes today, and it folds batch norms, drops dropout and
renames weights, which training needs. So the operators in `RULES` are rewritten here, and it gets the rest singly.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from mslite_train.authoring.onnx_import import arithmetic, layers, movement, recurrent
from mslite_train.authoring.onnx_import.delegate import alone, delegate
from mslite_train.authoring.onnx_import.loading import declared_inputs, parse
from mslite_train.authoring.onnx_import.pytorch import restore_parameters
from mslite_train.authoring.onnx_import.values import Call, Delegate, Placed, Rule, Term, place, stored_type
from mslite_train.authoring.parameters import IMPORTED, with_merged_apart
from mslite_train.errors import Error, ModelError
from mslite_train.msfile import Graph, Tensor
from mslite_train.msfile.batch import with_batch_size
from mslite_train.msfile.builder import Builder, pruned
from mslite_train.msfile.edits import with_unique_names
from mslite_train.msfile.enums import TYPE_CODES
from mslite_train.msfile.structure import Shape

RULES: dict[str, Rule] = arithmetic.RULES | layers.RULES | movement.RULES | recurrent.RULES
_BOOL = TYPE_CODES[np.dtype(bool)]
_Shapes = dict[str, Shape]


def import_onnx(data: bytes, folder: Path | None, settle: Callable[[_Shapes, int], _Shapes], rows: int | None) -> Graph:
    """`settle(declared shapes, rows)` closes the open sizes. `folder` is where external data files are."""
    model = parse(data, folder)
    constants, apart = restore_parameters(model)
    declared = {name: shape for name, (shape, _) in declared_inputs(model).items()}

    def rewrite(rows: int) -> Graph:
        graph = _rewrite(model, constants, settle(declared, rows))
        return graph if apart else with_merged_apart(graph)

    if rows is None and settle(declared, 1) != settle(declared, 2):
        # At two rows it is plain where the batch lies in each reshape, and the file remembers that for a resize.
        with contextlib.suppress(ModelError):
            return with_unique_names(pruned(with_batch_size(rewrite(2), 1)))
    return rewrite(rows or 1)


def _rewrite(model: onnx.ModelProto, constants: dict[str, Term], shapes: _Shapes) -> Graph:
    b, terms, inputs = Builder(Graph((), (), (), (), name=IMPORTED)), dict(constants), []
    for name, (_, dtype) in declared_inputs(model).items():
        inputs.append(b.tensor(Tensor(name, shapes[name], _BOOL if dtype.kind == "b" else stored_type(dtype))))
        terms[name] = Placed.plain(b, b.cast(inputs[-1], stored_type(dtype)), dtype)
    opset = max((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), default=1)
    for node in _needed(model.graph):
        if missing := [name for name in node.input if name and name not in terms]:
            raise ModelError(f"its {node.op_type} node {node.name!r} reads {missing[0]!r}, which nothing computes")
        b.scope, first = f"Default/network/{node.name.strip('/') or node.op_type}", len(b.tensors)
        results = _apply(Call(b, node, [terms.get(name) for name in node.input], opset))
        for name, term in zip(node.output, results, strict=False):
            if name:
                terms[name] = term
            if name and isinstance(term, Placed) and term.is_plain and term.index >= first:
                _rename(b, term.index, name)
    outputs: list[int] = []
    for value in model.graph.output:
        if value.name not in terms:
            raise ModelError(f"nothing computes its output {value.name!r}")
        index = place(b, terms[value.name])
        if terms[value.name].dtype.kind == "b":
            index = b.emit("Greater", index, 0.5)
        while index in (*inputs, *outputs) or b.tensors[index].constant:
            index = b.emit("Reshape", index, b.integers(b.shape(index) or (1,)))
        _rename(b, index, value.name)
        outputs.append(index)
    return with_unique_names(pruned(b.graph(inputs=tuple(inputs), outputs=tuple(outputs))))


def _rename(b: Builder, index: int, name: str) -> None:
    if not b.tensors[index].constant:
        b.tensors[index] = replace(b.tensors[index], name=name)


def _needed(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    wanted, nodes = {value.name for value in graph.output}, []
    for node in reversed(graph.node):
        if wanted.intersection(node.output):
            wanted.update(filter(None, node.input))
            nodes.append(node)
    return nodes[::-1]


def _apply(call: Call) -> list[Term]:
    node = call.node
    try:
        if any(attribute.HasField("g") for attribute in node.attribute):
            raise ModelError("it has control flow, which is not supported")
        if not node.op_type.startswith(("Random", "SplitToSequence")) and all(
            x is None or isinstance(x, np.ndarray) for x in call.inputs
        ):
            with np.errstate(all="ignore"):
                return [np.asarray(x) for x in ReferenceEvaluator(alone(call)).run(None, {})]
        with contextlib.suppress(Delegate):
            if node.op_type in RULES and node.domain in ("", "ai.onnx"):
                results = RULES[node.op_type](call)
                return results if isinstance(results, list) else [results]
        return delegate(call)
    except ModelError as error:
        raise ModelError(f"at its {node.op_type} node {node.name!r}, {error}") from None
    except Error:
        raise
    except Exception as error:  # A damaged node can fail in any way, here or inside onnx.
        raise ModelError(f"its {node.op_type} node {node.name!r} is not valid ({error!r})") from error
