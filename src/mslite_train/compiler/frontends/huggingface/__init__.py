"""The frontend for a Hugging Face folder with a language model: `config.json`, and weights in safetensors files.

`config.py` and `rope.py` read the config, `folder.py` finds the tensors, and `decoder.py` builds the graph.
"""
