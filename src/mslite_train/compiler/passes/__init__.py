"""From a graph to a graph. Not a public interface."""
