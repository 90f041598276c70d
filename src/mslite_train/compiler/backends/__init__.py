"""From a graph to a file, with one package for each format. Not a public interface."""
