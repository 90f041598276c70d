"""What a build is told: the context, its devices and the train config. A build takes them over."""

from __future__ import annotations

import os
from collections.abc import Iterable

from mslite_train.arguments import whole_number
from mslite_train.capi._ffi import ffi
from mslite_train.capi.enums import DeviceType, OptimizationLevel, member
from mslite_train.capi.handle import Handle, encode, string_array, take_string
from mslite_train.capi.runtime import libc, runtime
from mslite_train.errors import InputError

MAX_THREADS = 64


class DeviceInfo(Handle):
    """MSDeviceInfoHandle."""

    def __init__(self, type: DeviceType = DeviceType.CPU) -> None:
        self._lib = runtime().lib
        super().__init__(self._lib.MSDeviceInfoCreate(member(DeviceType, type)), self._lib.MSDeviceInfoDestroy)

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
        """For an NPU. Other devices give -1."""
        return int(self._call(self._lib.MSDeviceInfoGetFrequency))

    @frequency.setter
    def frequency(self, level: int) -> None:
        self._call(self._lib.MSDeviceInfoSetFrequency, whole_number("frequency", level, 0, 4))


class Context(Handle):
    """MSContextHandle. It has one CPU device, unless `devices` are given.

    Without `tune`, the bundled runtime trains node by node, as the official one always does.
    """

    def __init__(self, *, threads: int = 1, devices: Iterable[DeviceInfo] | None = None, tune: bool = True) -> None:
        self._lib = runtime().lib
        super().__init__(self._lib.MSContextCreate(), self._lib.MSContextDestroy)
        self.threads, self.tunes_inference = threads, False
        self._extensions = runtime().extensions
        self._call(self._extensions.set_tuning, bool(tune))
        for device in [DeviceInfo()] if devices is None else devices:
            self.add_device(device)

    def tune_inference(self) -> None:
        """Has the bundled runtime use the tuned plan for an inference graph of fixed shapes, which it cannot resize."""
        if self._extensions.can_tune:
            self._call(self._extensions.tune_inference)
            self.tunes_inference = True

    def lend(self, name: str, data: memoryview) -> None:
        """As MSBridgeLendConstant. The caller keeps the memory for as long as the model is open."""
        self._call(self._extensions.lend_constant, encode(name), ffi.from_buffer(data), len(data))

    def add_device(self, device: DeviceInfo) -> None:
        """The context takes the device over."""
        with self.lock:
            self._lib.MSContextAddDeviceInfo(self.pointer, device.give_away("a Context"))

    @property
    def threads(self) -> int:
        return int(self._call(self._lib.MSContextGetThreadNum))

    @threads.setter
    def threads(self, count: int) -> None:
        self._call(self._lib.MSContextSetThreadNum, whole_number("threads", count, 1, MAX_THREADS))

    @property
    def affinity_mode(self) -> int:
        """0 binds no thread, 1 prefers big cores and 2 little ones."""
        return int(self._call(self._lib.MSContextGetThreadAffinityMode))

    @affinity_mode.setter
    def affinity_mode(self, mode: int) -> None:
        self._call(self._lib.MSContextSetThreadAffinityMode, whole_number("affinity_mode", mode, 0, 2))

    @property
    def affinity_cores(self) -> tuple[int, ...]:
        count = ffi.new("size_t *")
        cores = self._call(self._lib.MSContextGetThreadAffinityCoreList, count)
        found = tuple(cores[index] for index in range(count[0]))
        libc.free(cores)
        return found

    @affinity_cores.setter
    def affinity_cores(self, cores: Iterable[int]) -> None:
        numbers = [whole_number("A core", core, 0, (os.cpu_count() or 1) - 1) for core in cores]
        self._call(self._lib.MSContextSetThreadAffinityCoreList, ffi.new("int32_t[]", [*numbers, 0]), len(numbers))

    @property
    def parallel(self) -> bool:
        """Whether branches of a graph may run side by side. The bundled runtime stores it and no more."""
        return bool(self._call(self._lib.MSContextGetEnableParallel))

    @parallel.setter
    def parallel(self, enable: bool) -> None:
        self._call(self._lib.MSContextSetEnableParallel, bool(enable))


class TrainConfig(Handle):
    """MSTrainCfgHandle."""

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
        """A node with one of these in its name is part of the loss."""
        count = ffi.new("size_t *")
        array = self._call(self._lib.MSTrainCfgGetLossName, count)
        found = tuple(take_string(array[index]) for index in range(count[0]))
        libc.free(array)
        return found

    @loss_names.setter
    def loss_names(self, names: Iterable[str]) -> None:
        if not (array := string_array(names)):
            raise InputError("loss_names needs at least one name.")
        self._call(self._lib.MSTrainCfgSetLossName, array, len(array))

    @property
    def optimization_level(self) -> OptimizationLevel:
        return OptimizationLevel(self._call(self._lib.MSTrainCfgGetOptimizationLevel))

    @optimization_level.setter
    def optimization_level(self, level: OptimizationLevel) -> None:
        self._call(self._lib.MSTrainCfgSetOptimizationLevel, member(OptimizationLevel, level))
