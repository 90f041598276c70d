"""Walks the nodes of an ONNX graph, with its functions and branches."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import onnx
from onnx import defs, helper

from mslite_train.compiler.frontends.onnx import arithmetic, control, fused, layers, movement, resampling, windows
from mslite_train.compiler.frontends.onnx.call import Call, Notes, Rule, Term, array_of
from mslite_train.compiler.ir import Value, literal, require, scope
from mslite_train.errors import Error, ModelError
from mslite_train.limits import MAX_NODES

RULES: dict[str, Rule] = (
    arithmetic.RULES | control.RULES | layers.RULES | movement.RULES | resampling.RULES | windows.RULES
)
NEWEST_OPSET = 29  # The rules were checked against the standard up to this one.
_DEEPEST = 32
_STANDARD = ("", "ai.onnx")
_FOR_ONE_CPU = ("com.microsoft.nchwc", "com.ms.internal.nhwc")


def opset_of(imports: Iterable[onnx.OperatorSetIdProto], default: int = 0) -> int:
    opset = max((entry.version for entry in imports if entry.domain in _STANDARD), default=default)
    require(opset, "it has none of ONNX's own operators")
    newest = min(NEWEST_OPSET, defs.onnx_opset_version())
    advice = "" if newest == NEWEST_OPSET else ", or a newer onnx package"
    require(1 <= opset <= newest, f"it has opset {opset}, and needs one from 1 to {newest}{advice}")
    return opset


@cache
def _schema(op: str, opset: int) -> Any:
    """An OpSchema, whose type stubs lack half of it."""
    try:
        return defs.get_schema(op, opset)
    except defs.SchemaError:
        raise ModelError(f"opset {opset} has no such operator") from None


@cache
def _defaults(op: str, opset: int) -> dict[str, onnx.AttributeProto]:
    return {name: a.default_value for name, a in _schema(op, opset).attributes.items() if a.default_value.type}


def _reads(node: onnx.NodeProto) -> Iterable[str]:
    yield from node.input
    for graph in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        yield from (value.name for value in graph.output)
        yield from (name for inner in graph.node for name in _reads(inner))


def _needed(nodes: Sequence[onnx.NodeProto], outputs: Iterable[str]) -> list[onnx.NodeProto]:
    wanted, found = set(outputs) - {""}, []
    for node in reversed(nodes):
        if wanted.intersection(node.output):
            wanted.update(filter(None, _reads(node)))
            found.append(node)
    return found[::-1]


@dataclass
class Importer:
    """The state of one graph or function body. `bound` has the attributes of the call that it is the body of."""

    model: onnx.ModelProto
    notes: Mapping[str, Notes]  # By a node's first output.
    terms: MutableMapping[str, Term]
    opset: int
    hoisted: Mapping[str, Term]  # Weights that a function's body may read, since they were taken out of it.
    bound: Mapping[str, onnx.AttributeProto] = field(default_factory=dict)
    layer: str = ""
    depth: int = 0
    start: int = field(default_factory=lambda: literal(0).serial)
    sizes: set[Value] = field(default_factory=set)  # What has been computed from sizes.
    sized: list[str] = field(default_factory=list)  # The layers whose numbers hold for these sizes only.

    def run(self, nodes: Sequence[onnx.NodeProto], outputs: Sequence[str]) -> list[Term]:
        require(self.depth < _DEEPEST, f"its functions or branches are nested more than {_DEEPEST} deep")
        require(literal(0).serial - self.start < 4 * MAX_NODES, f"it unfolds to more than {MAX_NODES} nodes")
        for node in _needed(nodes, outputs):
            try:
                with scope(layer := self.layer or node.name.strip("/") or node.op_type):
                    results = self._apply(node, layer)
            except ModelError as error:
                raise ModelError(f"at its {node.op_type} node {node.name!r}, {error}") from None
            except (Error, MemoryError):
                raise
            except Exception as error:  # A damaged node can fail in any way, here or inside onnx.
                raise ModelError(f"its {node.op_type} node {node.name!r} is not valid ({error!r})") from error
            for name, term in zip(node.output, results, strict=False):
                self.terms[name] = term
                if isinstance(term, Value) and term.op and not self.depth and not term.name:
                    term.name = name
        return [self._term(name, nodes) for name in outputs]

    def _term(self, name: str, nodes: Sequence[onnx.NodeProto] = ()) -> Term:
        if name not in self.terms:
            source = next((node for node in (*nodes, *self.model.graph.node) if name in node.output), None)
            why = (
                f"an output of the {source.op_type} node {source.name!r} that is not supported"
                if source
                else "which nothing computes"
            )
            raise ModelError(f"it reads {name!r}, {why}")
        return self.terms[name]

    def _apply(self, node: onnx.NodeProto, layer: str) -> Sequence[Term]:
        inputs = [self._term(name) if name else None for name in node.input]
        attributes = {a.name: self.bound.get(a.ref_attr_name) if a.ref_attr_name else a for a in node.attribute}
        given = {name: attribute for name, attribute in attributes.items() if attribute}
        notes = self.notes.get(node.output[0], Notes())
        call = Call(node, given, self.opset, notes, self.model.producer_name == "pytorch", self._branch)
        if fused.has_rule(node):
            return self._by_rule(fused.RULES[node.op_type], call, inputs, {}, layer)
        if node.domain not in _STANDARD:
            key = node.domain, node.op_type, getattr(node, "overload", "")
            body = next(
                (f for f in self.model.functions if (f.domain, f.name, getattr(f, "overload", "")) == key), None
            )
            advice = ". Optimize it at the level ORT_ENABLE_EXTENDED or below" if node.domain in _FOR_ONE_CPU else ""
            require(body, f"the operator is from the domain {node.domain!r}, and is not supported{advice}")
            assert body
            return self._inline(body, node, inputs, {a.name: a for a in body.attribute_proto} | given, notes, layer)
        # ONNX Runtime's optimizers write this operator into files of opsets that lack it.
        opset = max(self.opset, 17) if node.op_type == "LayerNormalization" else self.opset
        schema = _schema(node.op_type, opset)
        _check(schema, node, given)
        defaults = _defaults(node.op_type, opset)
        if node.op_type not in RULES:
            return self._inline(
                self._definition(schema, node, inputs, given), node, inputs, defaults | given, notes, layer
            )
        return self._by_rule(RULES[node.op_type], call, inputs, defaults, layer)

    def _by_rule(
        self, rule: Rule, call: Call, inputs: list[Term | None], defaults: Mapping[str, onnx.AttributeProto], layer: str
    ) -> Sequence[Term]:
        while inputs and inputs[-1] is None:
            inputs.pop()
        results = rule(call, *inputs)
        for name in call.attributes.keys() - call.read:
            value = helper.get_attribute_value(call.attributes[name])
            usual = name in defaults and helper.get_attribute_value(defaults[name]) == value
            require(usual, f"its {name}={value!r} is not supported")
        results = results if isinstance(results, tuple) else (results,)
        if self._follow_sizes(call.node, inputs, results) or call.sized:
            self.sized.append(layer)
        return results

    def _follow_sizes(self, node: onnx.NodeProto, inputs: Sequence[Term | None], results: Sequence[Term]) -> bool:
        """Whether a size meets the data here. A reshape shows that by itself."""
        if node.op_type not in ("Shape", "Size") and not any(isinstance(x, Value) and x in self.sizes for x in inputs):
            return False
        values = [y for y in results if isinstance(y, Value)]
        self.sizes.update(y for y in values if not y.depends_on_inputs)
        return node.op_type != "Reshape" and any(y.depends_on_inputs for y in values)

    def _branch(self, graph: onnx.GraphProto, inputs: Sequence[Term]) -> list[Term]:
        own: dict[str, Term] = {tensor.name: literal(array_of(tensor)) for tensor in graph.initializer}
        own.update(zip((value.name for value in graph.input), inputs, strict=True))
        inner = replace(self, terms=ChainMap(own, self.terms), depth=self.depth + 1)
        return inner.run(graph.node, [value.name for value in graph.output])

    def _inline(
        self,
        body: onnx.FunctionProto,
        node: onnx.NodeProto,
        inputs: Sequence[Term | None],
        attributes: Mapping[str, onnx.AttributeProto],
        notes: Notes,
        layer: str,
    ) -> list[Term]:
        terms = {name: term for name, term in zip(body.input, inputs, strict=False) if term is not None}
        nodes = [_without(inner, set(body.input) - terms.keys()) for inner in body.node]
        terms = {name: self.hoisted[name] for inner in nodes for name in _reads(inner) if name in self.hoisted} | terms
        # Attention has no attribute for its dropout, which acts on the result of its softmax.
        notes = replace(notes, attention=node.op_type == "Attention")
        inner_notes = {inner.output[0]: notes for inner in nodes if inner.op_type == "Softmax"}
        opset = opset_of(body.opset_import, self.opset)
        inner = replace(
            self, notes=inner_notes, terms=terms, opset=opset, bound=attributes, layer=layer, depth=self.depth + 1
        )
        wanted = [own for own, name in zip(body.output, node.output, strict=False) if name]
        results = iter(inner.run(nodes, wanted))
        return [next(results) if name else [] for name in node.output[: len(body.output)]]

    def _definition(
        self,
        schema: Any,
        node: onnx.NodeProto,
        inputs: Sequence[Term | None],
        attributes: Mapping[str, onnx.AttributeProto],
    ) -> onnx.FunctionProto:
        """The operator as the standard composes it of others."""

        def version(versions: Sequence[int]) -> int:
            return max((number for number in versions if number <= self.opset), default=min(versions))

        body = onnx.FunctionProto()
        if schema.has_function:
            body.ParseFromString(schema.get_function_with_opset_version(version(schema.function_opset_versions)))
            return body
        require(schema.has_context_dependent_function, "the operator is not supported")
        whole = helper.make_node(node.op_type, node.input, node.output)
        for name, attribute in attributes.items():
            whole.attribute.add().CopyFrom(attribute)
            whole.attribute[-1].name = name
        types = [
            helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            if isinstance(x, Value)
            else onnx.TypeProto()
            for x in inputs
        ]
        body.ParseFromString(
            schema.get_context_dependent_function_with_opset_version(
                version(schema.context_dependent_function_opset_versions),
                whole.SerializeToString(),
                [kind.SerializeToString() for kind in types],
            )
        )
        require(body.node, "the standard does not define it for these inputs")
        return body


def _without(node: onnx.NodeProto, absent: set[str]) -> onnx.NodeProto:
    """A node of a function whose call leaves those inputs out."""
    if absent.isdisjoint(node.input):
        return node
    copy = onnx.NodeProto()
    copy.CopyFrom(node)
    copy.input[:] = ["" if name in absent else name for name in node.input]
    return copy


def _check(schema: Any, node: onnx.NodeProto, attributes: Mapping[str, onnx.AttributeProto]) -> None:
    fits = schema.min_input <= len(node.input) <= schema.max_input and len(node.output) <= schema.max_output
    require(fits, f"it has {len(node.input)} inputs and {len(node.output)} outputs")
    known = schema.attributes
    for name, attribute in attributes.items():
        require(name in known, f"it has the unknown attribute {name!r}")
        require(attribute.type == known[name].type.value, f"its attribute {name!r} has the wrong type")
    for name, attribute_schema in known.items():
        require(name in attributes or not attribute_schema.required, f"it lacks the attribute {name!r}")
