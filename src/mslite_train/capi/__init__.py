"""MindSpore Lite's C API, function for function, with the ownership rules enforced. See docs/reference/capi.md."""

from mslite_train.capi.callbacks import NodeCall
from mslite_train.capi.enums import DataType, DeviceType, Format, ModelType, OptimizationLevel, QuantizationType, Status
from mslite_train.capi.model import Model
from mslite_train.capi.settings import Context, DeviceInfo, TrainConfig
from mslite_train.capi.tensor import Tensor

__all__ = [
    "Context",
    "DataType",
    "DeviceInfo",
    "DeviceType",
    "Format",
    "Model",
    "ModelType",
    "NodeCall",
    "OptimizationLevel",
    "QuantizationType",
    "Status",
    "Tensor",
    "TrainConfig",
]
