"""The settings that a model is built with: a context, its devices and a train config. The build takes them over."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from mslite_train.arguments import check_integer
from mslite_train.capi._ffi import ffi
from mslite_train.capi.enums import DeviceType, OptimizationLevel, as_enum
from mslite_train.capi.handle import Handle, encode, string_array, take_string
from mslite_train.capi.runtime import libc, runtime
from mslite_train.capi.status import check_status
from mslite_train.errors import InputError

MAX_THREADS = 64


class DeviceInfo(Handle):
    """A device that a model may run on: the C API's MSDeviceInfoHandle."""

    def __init__(self, type: DeviceType = DeviceType.CPU) -> None:
        self._lib = runtime().lib
        super().__init__(self._lib.MSDeviceInfoCreate(as_enum(DeviceType, type)), self._lib.MSDeviceInfoDestroy)

    @property
    def type(self) -> DeviceType:
        return DeviceType(self._call(self._lib.MSDeviceInfoGetDeviceType))

    @property
    def provider(self) -> str:
        return take_string(self._call(self._lib.MSDeviceInfoGetProvider))

    @provider.setter
    def provider(self, name: str) -> None:
        self._call(self._lib.MSDeviceInfoSetProvider, encode(name))

    @property
    def provider_device(self) -> str:
        return take_string(self._call(self._lib.MSDeviceInfoGetProviderDevice))

    @provider_device.setter
    def provider_device(self, name: str) -> None:
        self._call(self._lib.MSDeviceInfoSetProviderDevice, encode(name))

    @property
    def float16(self) -> bool:
        return bool(self._call(self._lib.MSDeviceInfoGetEnableFP16))

    @float16.setter
    def float16(self, enable: bool) -> None:
        self._call(self._lib.MSDeviceInfoSetEnableFP16, bool(enable))

    @property
    def frequency(self) -> int:
        """An NPU's frequency level, from 0 to 4. Other devices give -1."""
        return int(self._call(self._lib.MSDeviceInfoGetFrequency))

    @frequency.setter
    def frequency(self, level: int) -> None:
        self._call(self._lib.MSDeviceInfoSetFrequency, check_integer("frequency", level, 0, 4))


class Context(Handle):
    """The threads and devices of a model: the C API's MSContextHandle.

    It has one CPU device, unless `devices` are given.
    Without `tune`, the bundled runtime trains node by node, as the official one always does.
    """

    def __init__(self, *, threads: int = 1, devices: Iterable[DeviceInfo] | None = None, tune: bool = True) -> None:
        self._lib = runtime().lib
        super().__init__(self._lib.MSContextCreate(), self._lib.MSContextDestroy)
        self.threads = threads
        self.tunes_inference = False
        self._extensions = runtime().extensions
        self._call(self._extensions.set_tuning, bool(tune))
        for device in [DeviceInfo()] if devices is None else devices:
            self.add_device(device)

    def tune_inference(self) -> None:
        """Ask for the tuned plan, if there is one, for an inference graph of static shapes. It cannot be resized."""
        if self._extensions.can_tune:
            self._call(self._extensions.tune_inference)
            self.tunes_inference = True

    def lend(self, name: str, data: memoryview) -> None:
        """Have a train build use `data` as that constant, without a copy. It has to outlast the model."""
        self._call(self._extensions.lend_constant, encode(name), ffi.from_buffer(data), len(data))

    def share(self, name: str, model: Handle) -> None:
        """Have a train build use the memory in which another training model has that constant, without a copy."""
        with model.lock:
            check_status(self._call(self._extensions.share_constant, encode(name), model.pointer), "share a constant")

    def list_composite(self, tensors: Mapping[str, Sequence[str | None]], **fields: Any) -> None:
        """Tell a tuned build of a composite. The arguments are the fields of `MSBridgeComposite` in `decl/bridge.h`.

        `tensors` has those that are lists of names.
        """
        strings = {
            side: [ffi.new("char[]", encode(name)) if name else ffi.NULL for name in names]
            for side, names in tensors.items()
        }
        self._call(self._extensions.list_composite, ffi.new("MSBridgeComposite *", fields | strings))

    def add_device(self, device: DeviceInfo) -> None:
        """Add a device, which the context takes over."""
        with self.lock:
            self._lib.MSContextAddDeviceInfo(self.pointer, device.transfer_ownership("a Context"))

    @property
    def threads(self) -> int:
        return int(self._call(self._lib.MSContextGetThreadNum))

    @threads.setter
    def threads(self, count: int) -> None:
        self._call(self._lib.MSContextSetThreadNum, check_integer("threads", count, 1, MAX_THREADS))

    @property
    def affinity_mode(self) -> int:
        """How threads are bound to cores: 0 binds none, 1 prefers big cores and 2 little ones."""
        return int(self._call(self._lib.MSContextGetThreadAffinityMode))

    @affinity_mode.setter
    def affinity_mode(self, mode: int) -> None:
        self._call(self._lib.MSContextSetThreadAffinityMode, check_integer("affinity_mode", mode, 0, 2))

    @property
    def affinity_cores(self) -> tuple[int, ...]:
        count = ffi.new("size_t *")
        cores = self._call(self._lib.MSContextGetThreadAffinityCoreList, count)
        numbers = tuple(cores[index] for index in range(count[0]))
        libc.free(cores)
        return numbers

    @affinity_cores.setter
    def affinity_cores(self, cores: Iterable[int]) -> None:
        numbers = [check_integer("A core", core, 0, (os.cpu_count() or 1) - 1) for core in cores]
        array = ffi.new("int32_t[]", [*numbers, 0])  # The extra item keeps the array from being empty.
        self._call(self._lib.MSContextSetThreadAffinityCoreList, array, len(numbers))

    @property
    def parallel(self) -> bool:
        """Whether branches of a graph may run side by side. The bundled runtime stores it and no more."""
        return bool(self._call(self._lib.MSContextGetEnableParallel))

    @parallel.setter
    def parallel(self, enable: bool) -> None:
        self._call(self._lib.MSContextSetEnableParallel, bool(enable))


class TrainConfig(Handle):
    """The settings of a build for training: the C API's MSTrainCfgHandle."""

    def __init__(
        self, *, loss_names: Iterable[str] | None = None, optimization_level: OptimizationLevel = OptimizationLevel.O0
    ) -> None:
        self._lib = runtime().lib
        super().__init__(self._lib.MSTrainCfgCreate(), self._lib.MSTrainCfgDestroy)
        self.optimization_level = optimization_level
        if loss_names is not None:
            self.loss_names = loss_names

    @property
    def loss_names(self) -> tuple[str, ...]:
        """The texts that mark loss nodes: a node with one of them in its name is part of the loss."""
        count = ffi.new("size_t *")
        array = self._call(self._lib.MSTrainCfgGetLossName, count)
        names = tuple(take_string(array[index]) for index in range(count[0]))
        libc.free(array)
        return names

    @loss_names.setter
    def loss_names(self, names: Iterable[str]) -> None:
        array = string_array(names)
        if not array:
            raise InputError("loss_names needs at least one name.")
        self._call(self._lib.MSTrainCfgSetLossName, array, len(array))

    @property
    def optimization_level(self) -> OptimizationLevel:
        return OptimizationLevel(self._call(self._lib.MSTrainCfgGetOptimizationLevel))

    @optimization_level.setter
    def optimization_level(self, level: OptimizationLevel) -> None:
        self._call(self._lib.MSTrainCfgSetOptimizationLevel, as_enum(OptimizationLevel, level))
