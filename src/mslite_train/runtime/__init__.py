"""Runs models: native sessions, the state of a training run, and the checks of users' arrays.

It lies between the C API (`capi`) and the public classes. Only `Model` and `TensorInfo` are public, through `mt.`.
"""
