"""Lowers a small graph of the compiler's operators, with its workarounds, to replace one node of a .ms file."""

from __future__ import annotations

from collections.abc import Mapping

from mslite_train.compiler import ir
from mslite_train.compiler.backends.ms.kernels import EMITTERS
from mslite_train.compiler.backends.ms.workarounds import apply_workarounds
from mslite_train.compiler.backends.ms.writer import Writer
from mslite_train.compiler.ir import BOOL, Bounds, Value
from mslite_train.compiler.passes.cleanup import without_common_subexpressions
from mslite_train.formats import msfile
from mslite_train.formats.msfile.patches import Patch


def needs_workarounds(inputs: Mapping[Value, Bounds], result: Value) -> bool:
    """Whether computing `result` from inputs with those bounds would meet a fault of a kernel."""
    graph = ir.Graph(tuple(inputs), {"result": result})
    return len(apply_workarounds(graph, inputs).values()) != len(graph.values())


def write_patch(
    patch: Patch,
    inputs: Mapping[Value, int],
    result: Value,
    bounds: Mapping[Value, Bounds],
    *,
    has_real_shapes: bool = True,
) -> None:
    """Fill `patch` with nodes that compute its node's output as `result`.

    `inputs` has the file's tensor for each value that `result` reads. Without `has_real_shapes`, the values
    have placeholder shapes, and so the operators must be element-wise.
    """
    graph = without_common_subexpressions(apply_workarounds(ir.Graph(tuple(inputs), {"result": result}), bounds))
    writer = Writer(graph, {})
    for value in graph.values():
        writer.add(value, EMITTERS)
    final = graph.outputs["result"]
    final_index = writer.bool_tensor(final) if final.dtype == BOOL else writer[final]
    output = patch.node.outputs[0]
    file_indices = dict(zip(writer.inputs, inputs.values(), strict=True)) | {final_index: output}

    def to_file_index(index: int) -> int:
        """Return the file's tensor for one of the writer's. It is added on first use."""
        if index not in file_indices:
            tensor = writer.tensors[index]
            if tensor.is_constant:
                file_indices[index] = patch.literal(tensor.array())
            else:
                shape = {"shape": tensor.shape} if has_real_shapes else {}
                file_indices[index] = patch.tensor(output, type=tensor.type, **shape)
        return file_indices[index]

    for node in msfile.Graph(tuple(writer.tensors), tuple(writer.nodes), (), ()).ancestors([final_index]):
        patch.add_copy(
            node, inputs=tuple(map(to_file_index, node.inputs)), outputs=tuple(map(to_file_index, node.outputs))
        )
