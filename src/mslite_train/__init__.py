"""Train MindSpore Lite models on small Linux devices, and export them to phones and microcontrollers."""

from mslite_train import capi
from mslite_train.capi import NodeCall
from mslite_train.capi.runtime import RuntimeInfo, runtime_info
from mslite_train.engine.arrays import TensorInfo
from mslite_train.errors import (
    ClosedError,
    Error,
    InputError,
    InputTypeError,
    LoadError,
    ModelError,
    NativeError,
    OutOfMemoryError,
    UnsupportedError,
)
from mslite_train.model import Model
from mslite_train.train_model import TrainModel

__version__ = "0.1.0"

__all__ = [
    "ClosedError",
    "Error",
    "InputError",
    "InputTypeError",
    "LoadError",
    "Model",
    "ModelError",
    "NativeError",
    "NodeCall",
    "OutOfMemoryError",
    "RuntimeInfo",
    "TensorInfo",
    "TrainModel",
    "UnsupportedError",
    "capi",
    "runtime_info",
]
