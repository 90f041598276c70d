"""Reads Keras's .keras and .h5 files, without Keras. No code in a file is run.

`archive` unpacks a file, `layer_tree` parses its config, `importer` builds each layer, and `source` joins them.
"""
