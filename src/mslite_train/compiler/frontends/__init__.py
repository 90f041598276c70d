"""The first stage of the compiler, which turns a model file into a graph. Not a public interface.

Each format has a package. `formats.open_source` picks the right one, and all of them return a `source.Source`.
"""
