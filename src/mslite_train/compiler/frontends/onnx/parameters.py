"""Tells parameters from the other constants, and undoes what exporters do to them.

ONNX itself does not mark parameters. Exporters store equal ones once, transpose dense weights under a new name, drop
biases that are zero, and fold what is computed from constants.
"""

from __future__ import annotations

import re
from collections import Counter

import numpy as np
import onnx

from mslite_train.arguments import listing
from mslite_train.compiler.frontends.onnx import fused, hoisting, pytorch, tensorflow
from mslite_train.compiler.frontends.onnx.call import array_of
from mslite_train.compiler.frontends.onnx.constants import FOLDED, Constants, is_mask
from mslite_train.compiler.frontends.source import Use, copies_of_merged
from mslite_train.compiler.ir import Array, Role

_BUFFER = re.compile(r"(.*[._])?(mean|std|var|mask|pe|eps|inv_freq)")
_CALL = re.compile(
    r"_?(add|sub|mul|div|neg|exp|log|pow|sqrt|rsqrt|sin|cos|cat|stack|embedding|expand|repeat|view|reshape|permute|t"
    r"|transpose|unsqueeze|squeeze|slice|select|index|clone|to_copy|where|masked_fill|tri[lu]|full|ones|zeros|arange"
    r"|matmul|linear|sigmoid|softmax|upsample_\w+?)(_\d+)?"
)


def classify(model: onnx.ModelProto, arrays: dict[str, Array]) -> Constants:
    signature, hoisted, initializers = pytorch.signature_of(model.graph), set[str](), set(arrays)
    in_functions: dict[str, Role] = {}
    if model.producer_name != "mslite-train":  # Our own exports have their literals in Constant nodes.
        hoisting.hoist_inner_initializers(model.graph, arrays)
        declared = {name for _, kind, name in signature if kind == "PARAMETER"} if signature else None
        hoisted = hoisting.hoist_constant_nodes(model, arrays, declared)
        if not signature:
            in_functions = hoisting.hoist_from_functions(model, arrays)
    constants = Constants(model.graph, arrays, inline=arrays.keys() - initializers)
    traced = model.producer_name == "pytorch" and any(node.name.startswith("/") for node in model.graph.node)
    if model.producer_name == fused.BUILDER:
        fused.restore_names(constants)
    if signature:
        parameters, folded = pytorch.from_metadata(constants, signature)
    else:
        parameters, folded = _from_names(constants, traced=traced, exported=model.producer_name == "pytorch")
        parameters |= hoisted & constants.of_layers()
        # Stored files of earlier releases lack a numbered bias that its layer reads through a reshape.
        reshaped = {node.input[0] for node in constants.nodes() if node.op_type in ("Reshape", "Unsqueeze")}
        constants.inline |= {name for name in reshaped & parameters if FOLDED.fullmatch(name)}
    constants.roles = dict.fromkeys(folded, Role.BUFFER) | dict.fromkeys(
        parameters - fused.tables_of(constants), Role.PARAMETER
    )
    if model.producer_name == "tf2onnx":
        tensorflow.mend(constants)
    _mark_statistics(constants)
    constants.roles |= in_functions
    constants.roles = {
        name: role
        for name, role in constants.roles.items()
        if name in arrays and arrays[name].dtype.kind == "f" and arrays[name].size
    }
    # ONNX Runtime's optimizer lists its own domains, and drops the nodes that tell merged from shared.
    optimized = traced and any(entry.domain == fused.DOMAIN for entry in model.opset_import)
    if optimized or not (signature or traced):
        _separate_merged(constants)
    readers = Counter(name for node in model.graph.node for name in node.input)
    if optimized and (shared := [name for name in sorted(parameters) if readers[name] > 1]):
        constants.cautions.append(
            f"Several layers read {listing(shared, 3)}, which an optimizer may have merged because they were equal. "
            "They train as one. Start from the file as it was exported."
        )
    return constants


def _mark_statistics(constants: Constants) -> None:
    """A training run writes to them, so they must not be literals that other nodes share."""
    for node in (node for node in constants.nodes() if node.op_type == "BatchNormalization"):
        for name in node.input[3:]:
            source = constants.producers.get(name)
            if (
                name not in constants.arrays
                and source
                and source.op_type == "Constant"
                and source.attribute[0].HasField("t")
            ):
                constants.arrays[name] = array_of(source.attribute[0].t)
                source.output[0] = ""
            constants.roles[name] = Role.STATISTIC


def _from_names(constants: Constants, *, traced: bool, exported: bool) -> tuple[set[str], set[str]]:
    """The parameters, and what may have been folded from some."""
    graph, arrays = constants.graph, constants.arrays
    # PyTorch's older exporter stands an Identity, under the parameter's own name, for each one that it merged.
    for position, node in reversed(list(enumerate(graph.node))):
        array = arrays.get(node.input[0]) if node.op_type == "Identity" and node.input else None
        if array is not None and (traced or len(np.unique(array)) == 1):
            arrays[node.output[0]] = array
            del graph.node[position]
    for node in graph.node:
        copied = traced and node.op_type == "MatMul" and node.input[-1] in arrays
        if copied and FOLDED.fullmatch(node.input[-1]) and (twin := constants.transposed_twin(node.input[-1])):
            constants.untranspose(node, twin)
        for stem in re.findall(r"(.+)_transposed$", node.input[-1]) if node.op_type == "MatMul" else ():
            if stem in arrays:  # Optimum's tied head.
                constants.untranspose(node, stem)
    for node in graph.node:
        if (found := constants.product_before(node)) and found[0].op_type == "MatMul" and found[0].input[1] in arrays:
            product, bias = found[0], node.input[found[1]]
            if bias.endswith("bias") and FOLDED.fullmatch(product.input[1]):
                constants.untranspose(product, bias.removesuffix("bias") + "weight")
    real = {name for name, array in arrays.items() if array.dtype.kind == "f" and np.isfinite(array).all()}
    layered = real & constants.of_layers()
    # PyTorch's newer exporter names a value after the function that gave it.
    made = {name for name in real if FOLDED.fullmatch(name) or (exported and not traced and _CALL.fullmatch(name))}
    named = {name for name in real - made if (arrays[name].ndim or traced) and not _BUFFER.fullmatch(name)}
    constant_outputs = {name for name in layered if "Constant_" in name}
    return (layered - constant_outputs) | {name for name in named if not is_mask(arrays[name])}, {
        name for name in made if arrays[name].size > 1
    }


def _separate_merged(constants: Constants) -> None:
    graph, arrays = constants.graph, constants.arrays
    layers = (found[0] if (found := constants.product_before(node)) else node for node in graph.node)
    uses = [Use(list(node.input), list(layer.input)) for node, layer in zip(graph.node, layers, strict=True)]
    # One number that several nodes share is meant to be shared, unless it is a layer's.
    layered = constants.of_layers()
    weights = {
        name: arrays[name]
        for name, role in constants.roles.items()
        if role is not Role.BUFFER and (arrays[name].size > 1 or name in layered)
    }
    for number, position, copy in copies_of_merged(uses, weights):
        old = graph.node[number].input[position]
        name = f"{old}_{copy + 1}"
        while name in constants.producers or arrays.setdefault(name, arrays[old]) is not arrays[old]:
            name += "0"
        graph.node[number].input[position], constants.roles[name] = name, constants.roles[old]
