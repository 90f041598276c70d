"""From a source to a graph, and from that to a file."""
