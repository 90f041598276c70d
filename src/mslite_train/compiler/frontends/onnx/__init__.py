"""The frontend for ONNX files. It is imported on demand, since the onnx package is optional.

`source.py` runs its steps in order: `file` parses the model, `dequantization` turns a quantized one into a float32 one,
`parameters` finds its weights, and `importer` builds the graph with the modules that have a table of `RULES`.
"""
