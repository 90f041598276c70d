"""Writes a few operators, with their workarounds, as a patch for one node of an existing file."""

from __future__ import annotations

from collections.abc import Mapping

from mslite_train.compiler import ir
from mslite_train.compiler.backends.ms.kernels import KERNELS
from mslite_train.compiler.backends.ms.workarounds import guarded
from mslite_train.compiler.backends.ms.writer import Writer
from mslite_train.compiler.ir import BOOL, Bounds, Value
from mslite_train.compiler.passes.cleanup import without_common_subexpressions
from mslite_train.formats import msfile
from mslite_train.formats.msfile.patches import Patch


def needs_workarounds(inputs: Mapping[Value, Bounds], result: Value) -> bool:
    graph = ir.Graph(tuple(inputs), {"result": result})
    return len(guarded(graph, inputs).values()) != len(graph.values())


def splice(
    patch: Patch, inputs: Mapping[Value, int], result: Value, bounds: Mapping[Value, Bounds], *, sized: bool = True
) -> None:
    """The patch computes its node's output as `result`. `inputs` has the file's tensor for each value that it reads.

    Unless the values are `sized` as in the file, the operators must treat each element alone.
    """
    graph = without_common_subexpressions(guarded(ir.Graph(tuple(inputs), {"result": result}), bounds))
    writer = Writer(graph, {})
    for value in graph.values():
        writer.add(value, KERNELS)
    end = graph.outputs["result"]
    last = writer.truth(end) if end.dtype == BOOL else writer[end]
    output = patch.node.outputs[0]
    places = dict(zip(writer.inputs, inputs.values(), strict=True)) | {last: output}

    def place(index: int) -> int:
        if index not in places:
            tensor = writer.tensors[index]
            if tensor.constant:
                places[index] = patch.literal(tensor.array())
            else:
                shape = {"shape": tensor.shape} if sized else {}
                places[index] = patch.tensor(output, type=tensor.type, **shape)
        return places[index]

    for node in msfile.Graph(tuple(writer.tensors), tuple(writer.nodes), (), ()).ancestors([last]):
        patch.keep(node, inputs=tuple(map(place, node.inputs)), outputs=tuple(map(place, node.outputs)))
