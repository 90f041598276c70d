"""Finds the output shapes and dtypes of the .ms nodes that the compiler has no rule for.

The format's shape inference knows most of them. For the others the graph has to be run once, on zeros.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from mslite_train.compiler.frontends.ms.rules import RULES
from mslite_train.compiler.ir import DType, Shape, Value
from mslite_train.errors import ModelError, NativeError
from mslite_train.formats import msfile
from mslite_train.formats.msfile import edits
from mslite_train.formats.msfile.enums import DTYPES, TYPE_CODES
from mslite_train.formats.msfile.shapes import infer_node, infer_shapes, stored_value_of

# Runs the bytes of a .ms file on zeros, and returns each output's shape and dtype. The compiler never loads the
# runtime, so its callers pass this in.
ShapeProbe = Callable[[bytes], list[tuple[Shape, DType]]]


class OutputShapes:
    """Answers for the nodes of one graph, which share one probe run where they can."""

    def __init__(self, graph: msfile.Graph, probe: ShapeProbe) -> None:
        self._graph = graph
        self._probe = probe

    def of_node(self, node: msfile.Node, inputs: Sequence[Value | None]) -> list[tuple[Shape, DType]]:
        """Return the shape and dtype of each output. An input that is None is as the file has it."""
        operands = []
        for index, x in zip(node.inputs, inputs, strict=True):
            stored = stored_value_of(self._graph.tensors[index])
            operands.append(replace(stored, shape=x.shape, type=TYPE_CODES[x.dtype]) if x else stored)
        inferred = (infer_node(node, operands) or [])[: len(node.outputs)]
        if len(inferred) == len(node.outputs) and all(y.shape is not None and y.type in DTYPES for y in inferred):
            return [(y.shape or (), DTYPES[y.type or 0]) for y in inferred]
        measured = self._shared_run if node.outputs[0] in self._shared_run else self._run(node.outputs)
        return [measured[index] for index in node.outputs]

    @functools.cached_property
    def _shared_run(self) -> dict[int, tuple[Shape, DType]]:
        """The results of one run for all the nodes that neither a rule nor shape inference covers."""
        inferred = infer_shapes(self._graph)
        outputs: list[int] = []
        for node in self._graph.nodes:
            lacks_rule = node.op not in RULES or node.quantization
            if lacks_rule and any(inferred[index].type is None for index in node.outputs):
                outputs += node.outputs
        return self._run(outputs) if outputs else {}

    def _run(self, outputs: Sequence[int]) -> dict[int, tuple[Shape, DType]]:
        """Run the part of the graph that computes those tensors, and return their shapes and dtypes by index."""
        graph = edits.with_safe_padding(edits.prune(replace(self._graph, outputs=tuple(outputs))))
        try:
            return dict(zip(outputs, self._probe(msfile.write(graph)), strict=True))
        except MemoryError:
            raise
        except NativeError as error:
            raise ModelError(f"a trial run failed ({str(error).rstrip('.')})") from None
