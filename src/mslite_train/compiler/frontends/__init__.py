"""From a file to a graph, with one package for each format. Not a public interface."""
