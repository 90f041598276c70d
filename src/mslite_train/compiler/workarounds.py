"""Adds the workarounds for faults of MindSpore Lite's kernels to a .ms file that may lack them.

Such a file comes from MindSpore, its converter or an earlier release. Files that the compiler writes today have them.
"""

from __future__ import annotations

from mslite_train.formats.msfile import Graph, edits
from mslite_train.formats.msfile.faults import uncorrected_tanh_nodes
from mslite_train.formats.msfile.manifest import MANIFEST_PREFIX
from mslite_train.formats.msfile.roles import NETWORK_SCOPE


def with_workarounds(graph: Graph) -> Graph:
    """Return `graph` itself if it needs none. Raise UnsupportedError for a fault that cannot be avoided."""
    # Convolutions go wrong on an input narrower than their padding, and ScatterNd does not clear its output.
    graph = edits.with_zeroed_scatters(edits.with_safe_padding(graph))
    # Those of our earlier files that have a manifest lack only the workaround for the imprecise tanh.
    positions = uncorrected_tanh_nodes(graph) if _is_from_this_compiler(graph) else range(len(graph.nodes))
    if not positions:
        return graph
    # The import is late, so that our own files open sooner.
    from mslite_train.compiler.backends.ms.foreign import with_node_workarounds

    return with_node_workarounds(graph, positions)


def _is_from_this_compiler(graph: Graph) -> bool:
    # A manifest alone does not tell: a file from elsewhere gets one when it is saved with class names.
    return graph.name.startswith(MANIFEST_PREFIX) and any(node.name.startswith(NETWORK_SCOPE) for node in graph.nodes)
