"""Makes composites of the norms and the attention that a source has written out in several operators.

It runs once, as a source is imported. A group of nodes is replaced only if it computes exactly the composite, and
nothing else reads the values inside it.
"""

from __future__ import annotations

from mslite_train.compiler import ops
from mslite_train.compiler.ir import Graph, Value, rebuild, rewrite
from mslite_train.compiler.passes.masked_softmax import with_safe_masked_softmax
from mslite_train.compiler.passes.recognition.attention import match_attention
from mslite_train.compiler.passes.recognition.matches import Match, Readers
from mslite_train.compiler.passes.recognition.norms import match_group_norm, match_norm

# Each takes the node of that operator from which it starts to look.
_MATCHERS = {ops.sqrt: match_norm, ops.norm: match_group_norm, ops.matmul: match_attention}


def with_composites_recognized(graph: Graph) -> Graph:
    """Return the graph with its composites, and with each softmax and attention safe for fully masked rows."""
    order = graph.values()
    readers = Readers(graph, order)
    matches: dict[Value, Match] = {}
    for y in order:
        if y.op in _MATCHERS and y.depends_on_inputs and (match := _MATCHERS[y.op](y, readers)):
            matches[match.result] = match
    replacements: dict[Value, Value] = {}

    def rule(y: Value, inputs: tuple[Value, ...]) -> Value:
        if y in matches:
            replacements[y] = matches[y].build(lambda x: replacements.get(x, x))
        else:
            replacements[y] = rebuild(y, inputs)
        return replacements[y]

    return with_safe_masked_softmax(rewrite(graph, rule) if matches else graph)
