"""The workarounds for MindSpore Lite's kernels, for a .ms file that may lack them."""

from __future__ import annotations

from mslite_train.formats.msfile import Graph, edits
from mslite_train.formats.msfile.faults import rough_tanh_nodes
from mslite_train.formats.msfile.manifest import stored_manifest
from mslite_train.formats.msfile.roles import NETWORK_SCOPE


def with_workarounds(graph: Graph) -> Graph:
    """Returns `graph` itself if it needs none. Raises UnsupportedError for a fault that cannot be avoided."""
    graph = edits.with_zeroed_scatters(edits.with_safe_padding(graph))
    # A file from elsewhere gets a manifest too, when it is saved with class names.
    is_own = stored_manifest(graph) and any(node.name.startswith(NETWORK_SCOPE) for node in graph.nodes)
    # Those of our earlier files that have a manifest lack only the workaround for tanh.
    suspects = rough_tanh_nodes(graph) if is_own else range(len(graph.nodes))
    if not suspects:
        return graph
    from mslite_train.compiler.backends.ms.foreign import with_node_workarounds  # Our own files open sooner without it.

    return with_node_workarounds(graph, suspects)
