"""The model compiler. It reads a source model into a graph, transforms that graph, and writes it as a file.

Start at `pipeline.py`, which lists the passes that turn a source into a training model.
"""
