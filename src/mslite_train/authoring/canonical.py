"""Spells out the fused operators on the trainable path, so that each gradient rule has one job."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate

from mslite_train.authoring.backward import influenced
from mslite_train.authoring.parameters import IMPORTED, find_parameters
from mslite_train.msfile import Graph, Node, Tensor
from mslite_train.msfile.builder import Builder, rebuilt
from mslite_train.msfile.enums import Activation, ReduceMode
from mslite_train.msfile.roles import LITERAL


def canonical(graph: Graph, trainable: set[int]) -> Builder:
    """Tensors keep their indices. Batch norms switch to training mode unless their parameters are frozen."""
    active, b = influenced(rebuilt(graph), trainable), Builder(graph)
    everything = trainable.issuperset(find_parameters(graph).values())
    for node in graph.nodes:
        training = False
        if node.op == "FusedBatchNorm":
            frozen = any(i not in trainable and not LITERAL.search(b.tensors[i].name) for i in node.inputs[1:2])
            # One without parameters is frozen only if something is, and nothing before it trains.
            reached = everything or node.inputs[0] in active
            training = not active.isdisjoint(node.inputs[1:3]) or (reached and not frozen)
            node = replace(node, outputs=node.outputs[:1], attrs=node.attrs | {"mode": int(training)})
        if node.op == "Reshape" and b.values[node.inputs[1]].data is None and b.shape(node.outputs[0]):
            node = replace(node, inputs=(node.inputs[0], b.integers(b.shape(node.outputs[0]))))
        unsafe = node.op == "LayerNormFusion" or _is_grouped(b, node) or _is_maximum(node)
        if (active.isdisjoint(node.inputs) and not unsafe and not training) or node.quantization:
            b.append(node)
            continue
        b.scope, first = node.name, len(b.nodes)
        fused = node.attrs.get("activation_type") if node.op != "Activation" else None
        if not fused and node.op not in FORMS:
            b.append(node)
            continue
        plain = replace(node, attrs=node.attrs | {"activation_type": Activation.NONE}) if fused else node
        results = FORMS.get(node.op, _unchanged)(b, plain)
        if fused:
            results = [b.activation(results[0], fused)]
        for result, output in zip(results, node.outputs, strict=False):
            _store(b, result, output, first)
    return b


def _store(b: Builder, result: int, output: int, first: int) -> None:
    """Makes `output` hold `result`: by redirecting the new node that computes it, or else with a copy."""
    for position in range(first, len(b.nodes)):
        if b.nodes[position].outputs[0] == result:
            b.redirect(position, output)
            return
    b.append(Node(f"{b.scope}/Reshape-op{output}", "Reshape", (result, b.integers(b.shape(result))), (output,)))


def _unchanged(b: Builder, node: Node) -> list[int]:
    result = b.tensor(Tensor(f"{node.name}:plain", b.tensors[node.outputs[0]].shape))
    b.append(replace(node, outputs=(result,)))
    return [result]


def _biased(b: Builder, x: int, bias: tuple[int, ...]) -> list[int]:
    if not bias:
        return [x]
    return [b.emit("BiasAdd", x, bias[0]) if b.shape(bias[0]) == b.shape(x)[-1:] else b.add(x, bias[0])]


def _with_bias(b: Builder, node: Node) -> list[int]:
    (product,) = _unchanged(b, replace(node, inputs=node.inputs[:2]))
    return _biased(b, product, node.inputs[2:])


def _is_grouped(b: Builder, node: Node) -> bool:
    """With several groups, and not one channel in and out of each."""
    if node.op != "Conv2DFusion" or node.attrs["group"] == 1:
        return False
    count, _, _, depth = b.shape(node.inputs[1])
    return (count, depth) != (node.attrs["group"], 1)


def _convolution(b: Builder, node: Node) -> list[int]:
    """The kernel for groups crashes in a training session, even in the frozen part."""
    if not _is_grouped(b, node):
        return _with_bias(b, node)
    (x, filters), groups = node.inputs[:2], node.attrs["group"]
    count, _, _, depth = b.shape(filters)
    share = count // groups
    if depth == 1:
        copies = b.gather(x, b.integers(channel // share for channel in range(count)), 3)
        y = b.emit(node.op, copies, filters, **node.attrs | {"group": count, "in_channel": count})
    else:
        attrs = node.attrs | {"group": 1, "in_channel": depth, "out_channel": share}
        pairs = ((b.narrow(x, 3, n * depth, depth), b.narrow(filters, 0, n * share, share)) for n in range(groups))
        y = b.concat([b.emit(node.op, *pair, **attrs) for pair in pairs], 3)
    return _biased(b, y, node.inputs[2:])


def _dense(b: Builder, node: Node) -> list[int]:
    x, weight = node.inputs[:2]
    rows = b.reshape(x, (*b.shape(node.outputs[0])[:-1], b.shape(weight)[1]))
    return _biased(b, b.emit("MatMulFusion", rows, weight, transpose_b=True), node.inputs[2:])


def _scale(b: Builder, node: Node) -> list[int]:
    x, *terms = node.inputs
    rank, own = len(b.shape(x)), len(b.shape(terms[0]))
    trailing = range(own, rank - node.attrs["axis"] % rank) if own else ()
    scale, *shift = (b.unsqueeze(term, trailing) for term in terms)
    return _biased(b, b.mul(x, scale), tuple(shift))


def _batch_norm(b: Builder, node: Node) -> list[int]:
    if not node.attrs["mode"]:
        return _unchanged(b, node)
    # Other converters copy ONNX's momentum, the weight of the old statistics. The kernel takes that of the new.
    momentum = node.attrs["momentum"]
    attrs = node.attrs | {"momentum": momentum if b.source.name == IMPORTED else min(momentum, 1 - momentum)}
    # Only for four axes does the kernel keep the unbiased variance, as PyTorch does.
    extra = range(1, 5 - len(b.shape(node.inputs[0])))
    y = b.emit_several(5, node.op, b.unsqueeze(node.inputs[0], extra), *node.inputs[1:], **attrs)[0]
    return [b.squeeze(y, extra)]


def _is_maximum(node: Node) -> bool:
    return node.op == "ReduceFusion" and node.attrs["mode"] == ReduceMode.MAX


def _reduce(b: Builder, node: Node) -> list[int]:
    """As in `Builder.reduce`, a maximum is found as a minimum."""
    if not _is_maximum(node):
        return _unchanged(b, node)
    inputs = b.emit("Neg", node.inputs[0]), *node.inputs[1:]
    return [b.emit("Neg", b.emit(node.op, *inputs, **node.attrs | {"mode": ReduceMode.MIN}))]


def _split(b: Builder, node: Node) -> list[int]:
    x = node.inputs[0]
    axis = node.attrs["axis"] % len(b.shape(x))
    sizes = [b.shape(index)[axis] if node.op == "Split" else 1 for index in node.outputs]
    parts = [b.narrow(x, axis, end - size, size) for end, size in zip(accumulate(sizes), sizes, strict=True)]
    return parts if node.op == "Split" else [b.squeeze(part, [axis]) for part in parts]


def _stack(b: Builder, node: Node) -> list[int]:
    axis = node.attrs["axis"] % len(b.shape(node.outputs[0]))
    return [b.stack(node.inputs, axis)]


def normalized(b: Builder, x: int, axes: Sequence[int], epsilon: float, *, centre: bool = True) -> int:
    """LayerNormFusion leaves rows of a small input out when it has threads, and its gradient ignores epsilon."""
    x = b.sub(x, b.reduce(x, axes, ReduceMode.MEAN)) if centre else x
    power = b.reduce(b.emit("Square", x), axes, ReduceMode.MEAN)
    return b.div(x, b.emit("Sqrt", b.add(power, epsilon)))  # Rsqrt is only good to 12 bits.


def _layer_norm(b: Builder, node: Node) -> list[int]:
    x, *affine = node.inputs
    y = normalized(b, x, range(len(b.shape(x)))[node.attrs["begin_norm_axis"] :], node.attrs["epsilon"])
    return [b.add(b.mul(y, affine[0]), affine[1]) if affine else y]


def prelu(b: Builder, x: int, slope: int) -> int:
    positive = b.activation(x, Activation.RELU)
    return b.add(positive, b.mul(b.sub(x, positive), slope))


FORMS: dict[str, Callable[[Builder, Node], list[int]]] = {
    "Conv2DFusion": _convolution,
    "Conv2dTransposeFusion": _with_bias,
    "MatMulFusion": _with_bias,
    "FullConnection": _dense,
    "ScaleFusion": _scale,
    "FusedBatchNorm": _batch_norm,
    "LayerNormFusion": _layer_norm,
    "ReduceFusion": _reduce,
    "Split": _split,
    "Unstack": _split,
    "Stack": _stack,
    "PReLUFusion": lambda b, node: [prelu(b, *node.inputs)],
    "SquaredDifference": lambda b, node: [b.emit("Square", b.sub(*node.inputs))],
    "LeakyRelu": lambda b, n: [b.activation(n.inputs[0], Activation.LEAKY_RELU, alpha=n.attrs["negative_slope"])],
}
