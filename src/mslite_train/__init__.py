"""Train MindSpore Lite models on small Linux devices, and export them to phones and microcontrollers."""

import importlib
from typing import TYPE_CHECKING

from mslite_train import capi
from mslite_train.api.model import Model
from mslite_train.api.train_model import TrainModel
from mslite_train.capi import NodeCall
from mslite_train.capi.runtime import RuntimeInfo, runtime_info
from mslite_train.errors import (
    CheckpointError,
    ClosedError,
    DivergenceError,
    Error,
    InputError,
    InputTypeError,
    LoadError,
    ModelError,
    NativeError,
    OutOfMemoryError,
    RangeError,
    UnsupportedError,
)
from mslite_train.runtime.arrays import TensorInfo

# Start-up time counts on a device, so these names are imported on first use, each from its module.
_LAZY_MODULES = {
    "Adam": "compiler.optimizers",
    "SGD": "compiler.optimizers",
    "LoRA": "compiler.lora",
    "LanguageModel": "language.model",
    "convert": "api.authoring",
    "make_autoencoder": "api.autoencoders",
    "make_trainable": "api.authoring",
    "Replay": "data.replay",
    "EarlyStopping": "training.callbacks",
    "History": "training.history",
    "layers": "api.layers",
    "data": "data",
    "losses": "compiler.losses",
    "schedules": "training.schedules",
}

if TYPE_CHECKING:
    from mslite_train import data
    from mslite_train.api import layers
    from mslite_train.api.authoring import convert, make_trainable
    from mslite_train.api.autoencoders import make_autoencoder
    from mslite_train.compiler import losses
    from mslite_train.compiler.lora import LoRA
    from mslite_train.compiler.optimizers import SGD, Adam
    from mslite_train.data.replay import Replay
    from mslite_train.language.model import LanguageModel
    from mslite_train.training import schedules
    from mslite_train.training.callbacks import EarlyStopping
    from mslite_train.training.history import History
else:

    def __getattr__(name: str) -> object:
        if name not in _LAZY_MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = importlib.import_module(f"{__name__}.{_LAZY_MODULES[name]}")
        is_module_itself = _LAZY_MODULES[name].rpartition(".")[2] == name
        return module if is_module_itself else getattr(module, name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_LAZY_MODULES})


__version__ = "0.1.0"

__all__ = [
    "SGD",
    "Adam",
    "CheckpointError",
    "ClosedError",
    "DivergenceError",
    "EarlyStopping",
    "Error",
    "History",
    "InputError",
    "InputTypeError",
    "LanguageModel",
    "LoRA",
    "LoadError",
    "Model",
    "ModelError",
    "NativeError",
    "NodeCall",
    "OutOfMemoryError",
    "RangeError",
    "Replay",
    "RuntimeInfo",
    "TensorInfo",
    "TrainModel",
    "UnsupportedError",
    "capi",
    "convert",
    "data",
    "layers",
    "losses",
    "make_autoencoder",
    "make_trainable",
    "runtime_info",
    "schedules",
]
