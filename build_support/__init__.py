"""Helpers of setup.py, which fetch the pinned `mindspore-lite` wheel and compile the bridge against it."""
