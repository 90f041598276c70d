"""Federated training with Flower's Message API. The strategies and the transport are Flower's own."""

import importlib.util as _util

from mslite_train import errors as _errors

if _util.find_spec("flwr") is None:
    raise _errors.UnsupportedError("Federated training needs Flower: pip install 'mslite-train[flower]'.")

from mslite_train.federated.client import client_app
from mslite_train.federated.records import get_arrays, set_arrays

__all__ = ["client_app", "get_arrays", "set_arrays"]
