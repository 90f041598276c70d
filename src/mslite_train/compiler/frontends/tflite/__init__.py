"""The frontend for TensorFlow Lite files, whose runtime is now called LiteRT.

`source.py` runs its steps in order: `file` reads the operators and tensors, `parameters` finds the weights, and
`importer` builds the graph with the rules in `layers` and `movement`.
"""
