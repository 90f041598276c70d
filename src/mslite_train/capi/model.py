"""The C API's model, MSModelHandle: building, running, updating and exporting it."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from mslite_train.arguments import check_integer, check_non_negative, suggest_names
from mslite_train.capi import log
from mslite_train.capi._ffi import ffi
from mslite_train.capi.callbacks import Callback, NativeCallbacks
from mslite_train.capi.enums import ModelType, QuantizationType, as_enum
from mslite_train.capi.handle import Handle, ModelLock, decode, encode, string_array
from mslite_train.capi.runtime import libc, runtime
from mslite_train.capi.settings import Context, TrainConfig
from mslite_train.capi.status import check_status
from mslite_train.capi.tensor import LibraryTensor, Tensor, borrow_tensors, checked_shape, handle_array
from mslite_train.errors import InputError, ModelError, UnsupportedError
from mslite_train.system.files import Bytes, PathLike, path_of

_MS = ModelType.MINDIR
# MSModelSetupVirtualBatch takes a negative learning rate or momentum for one that is not given.
_NOT_GIVEN = -1.0
_PROFILE_ENTRY = re.compile(r"(\d+)\x1f([^\x1f]*)\x1f([^\x1e]*)\x1e")


class MemoryUse(NamedTuple):
    """The bytes that running a model adds to the process: `MSBridgeMemory` of `decl/bridge.h`."""

    arena: int = 0
    workspace: int = 0
    lasting: int = 0

    @property
    def total(self) -> int:
        return sum(self)


class Model(Handle):
    """A model that is built from a path or bytes: for training if `train` is a TrainConfig, else for inference.

    It takes `context` and `train` over, even if the build fails. It does not check the file, as `mt.Model` and
    `mt.TrainModel` do. A training model starts in eval mode.
    """

    def __init__(
        self,
        source: PathLike | Bytes,
        *,
        context: Context | None = None,
        train: TrainConfig | None = None,
        lock: ModelLock | None = None,
    ) -> None:
        lib = runtime().lib
        self._lib = lib
        self._is_for_training = train is not None
        self._has_virtual_batch = False
        self.tunes_inference = bool(context and context.tunes_inference and not train)
        self._extensions = runtime().extensions
        self.can_profile = self.tunes_inference or (self._is_for_training and self._extensions.can_profile)
        if isinstance(source, Bytes):
            data = ffi.from_buffer(source)
            arguments: tuple[Any, ...] = data, len(data)
            build = lib.MSTrainModelBuild if train else lib.MSModelBuild
        else:
            path = path_of(source)
            open(path, "rb").close()  # A missing file raises OSError here, and not a status.
            arguments = (os.fsencode(path),)
            build = lib.MSTrainModelBuildFromFile if train else lib.MSModelBuildFromFile
        super().__init__(lib.MSModelCreate(), lib.MSModelDestroy, lock)
        # A train build that cannot load the bytes leaves these with us, but its status does not tell. A small leak
        # is better than freeing them twice.
        settings = [setting.transfer_ownership("a Model") for setting in (context or Context(), train) if setting]
        try:
            log.take_errors()  # Earlier errors are no reason for this build's failure.
            status = build(self.pointer, *arguments, _MS, *settings)
            log.silence()
            check_status(status, "build the model")
            if train:
                self._start_in_eval_mode()
        except BaseException:
            self.close()
            raise

    def _start_in_eval_mode(self) -> None:
        # The official library falls back to inference in silence, and until a mode is set it has the wrong outputs.
        if self._lib.MSModelSetTrainMode(self.pointer, True):
            raise ModelError("This is an inference model, so it cannot be built for training.")
        self.train_mode = False

    def _call_checked(self, action: str, function: Callable[..., int], *arguments: object) -> None:
        check_status(self._call(function, *arguments), action)

    def _require_training(self, action: str) -> None:
        if not self._is_for_training:
            raise UnsupportedError(f"Could not {action}: the model was built for inference.")

    @property
    def inputs(self) -> list[Tensor]:
        with self.lock:
            return borrow_tensors(self._lib.MSModelGetInputs(self.pointer), self)

    @property
    def outputs(self) -> list[Tensor]:
        """The output tensors: the loss in train mode, and the predictions otherwise."""
        with self.lock:
            return borrow_tensors(self._lib.MSModelGetOutputs(self.pointer), self)

    def _tensor_named(self, function: Callable[..., Any], name: str, known: list[Tensor]) -> Tensor:
        pointer = self._call(function, encode(name))
        if not pointer:
            raise InputError(f"There is no tensor {name!r}. {suggest_names(name, [tensor.name for tensor in known])}")
        return LibraryTensor(pointer, None, self)

    def input(self, name: str) -> Tensor:
        return self._tensor_named(self._lib.MSModelGetInputByTensorName, name, self.inputs)

    def output(self, name: str) -> Tensor:
        return self._tensor_named(self._lib.MSModelGetOutputByTensorName, name, self.outputs)

    def resize(self, shapes: Sequence[Sequence[int]]) -> None:
        """Give each input a new shape. The library may find out only at the next run that they do not fit."""
        if self._is_for_training:
            raise UnsupportedError("A training graph has fixed shapes. Export it, and resize the export.")
        sizes = [checked_shape(shape) for shape in shapes]
        with self.lock:
            inputs = self._lib.MSModelGetInputs(self.pointer)
            if len(sizes) != inputs.handle_num:
                raise InputError(f"The model has {inputs.handle_num} inputs, got {len(sizes)} shapes.")
            array = ffi.new("MSShapeInfo[]", [(len(shape), shape) for shape in sizes])
            self._call_checked("resize the model", self._lib.MSModelResize, inputs, array, len(sizes))

    def _run(
        self, function: Callable[..., int], *arguments: object, before: Callback | None, after: Callback | None
    ) -> None:
        callbacks = NativeCallbacks(self.lock, before, after)
        status = self._call(function, *arguments, callbacks.before, callbacks.after)
        callbacks.reraise()
        check_status(status, "run the model")

    def predict(
        self, inputs: Sequence[Tensor] | None = None, *, before: Callback | None = None, after: Callback | None = None
    ) -> list[Tensor]:
        """Run on `inputs`, or on what has been written to the model's own, and return the outputs."""
        with self.lock:
            own_inputs = self.inputs
            if inputs is not None:
                if len(inputs) != len(own_inputs):
                    raise InputError(f"The model has {len(own_inputs)} inputs, got {len(inputs)}.")
                # The official library would keep pointers into the caller's tensors.
                for target, source in zip(own_inputs, inputs, strict=True):
                    target.write(source.read())
            outputs = ffi.new("MSTensorHandleArray *")
            self._run(self._lib.MSModelPredict, handle_array(own_inputs), outputs, before=before, after=after)
            return borrow_tensors(outputs, self)

    def run_step(self, *, before: Callback | None = None, after: Callback | None = None) -> None:
        """Run on what has been written to `inputs`. In train mode this updates the weights."""
        self._run(self._lib.MSRunStep, before=before, after=after)

    def run_step_unlocked(self) -> None:
        """Do what `run_step` does, faster, for a caller who holds the lock of an open model."""
        if status := self._lib.MSRunStep(self._address, ffi.NULL, ffi.NULL):
            check_status(status, "run the model")

    @property
    def train_mode(self) -> bool:
        return bool(self._call(self._lib.MSModelGetTrainMode))

    @train_mode.setter
    def train_mode(self, train: bool) -> None:
        if train:
            self._require_training("set train mode")
        self._call_checked("set the mode", self._lib.MSModelSetTrainMode, bool(train))

    @property
    def learning_rate(self) -> float:
        """The first optimizer's learning rate, as its kernel has it."""
        return float(self._call(self._lib.MSModelGetLearningRate))

    @learning_rate.setter
    def learning_rate(self, learning_rate: float) -> None:
        self._require_training("set the learning rate")
        learning_rate = check_non_negative("The learning rate", learning_rate)
        self._call_checked("set the learning rate", self._lib.MSModelSetLearningRate, learning_rate)

    def setup_virtual_batch(
        self, multiplier: int, *, learning_rate: float | None = None, momentum: float | None = None
    ) -> None:
        """Sum the gradients of `multiplier` steps for each update.

        Unless a learning rate is given, the present one is divided by `multiplier`.
        """
        self._require_training("set up virtual batches")
        multiplier = check_integer("The multiplier", multiplier, 0)
        settings = [
            _NOT_GIVEN if value is None else check_non_negative("The learning rate or momentum", value)
            for value in (learning_rate, momentum)
        ]
        with self.lock:
            if self._has_virtual_batch and multiplier <= 1 and self._extensions.has_official_faults:
                raise UnsupportedError(
                    "The official library crashes after virtual batches are switched off. "
                    "Build a new model from a training export, as mt.TrainModel does."
                )
            self._call_checked("set up virtual batches", self._lib.MSModelSetupVirtualBatch, multiplier, *settings)
            self._has_virtual_batch = multiplier > 1

    @property
    def step_was_partial(self) -> bool:
        """Whether the training step that has just failed may have changed weights."""
        return bool(self._call(self._extensions.step_was_partial))

    def set_feature_cache(self, size: int) -> None:
        """Let a tuned train mode cache `size` bytes of its frozen prefix's outputs. No result depends on it."""
        size = check_integer("The cache's size", size, 0, 2**63)
        self._call_checked("set the feature cache", self._extensions.set_feature_cache, size)

    def plan_memory(self, budget: int, *, with_callbacks: bool = False) -> MemoryUse:
        """Plan runs within `budget` bytes if that is possible, and return what one in the present mode takes."""
        budget = check_integer("The budget", budget, 0, 2**63)
        memory = ffi.new("MSBridgeMemory *")
        self._call_checked("plan the model's memory", self._extensions.plan_memory, budget, with_callbacks, memory)
        return MemoryUse(memory.arena, memory.workspace, memory.lasting)

    def release_memory(self) -> None:
        """Free the arena and the workspace until the next run."""
        self._call_checked("release the model's memory", self._extensions.release_memory)

    def resize_training(self, tensors: Sequence[Tensor]) -> None:
        """Give inputs and constants the shapes of these tensors. The caller has checked that the graph fits them."""
        self._call_checked("resize the model", self._extensions.resize_training, handle_array(tensors))

    def keep_predictions(self, keep: bool) -> None:
        """Say whether the outputs of eval mode have to hold the predictions after a training step too."""
        self._call_checked("keep the predictions", self._extensions.keep_predictions, bool(keep))

    def seed_dropout(self, seed: int, steps: int = 0) -> None:
        """Give each dropout layer masks of its own, which depend on `seed` and on the steps taken alone."""
        seed = check_integer("seed", seed, 0, 2**64 - 1)
        steps = check_integer("steps", steps, 0, 2**64 - 1)
        self._call_checked("seed dropout", self._extensions.seed_dropout, seed, steps)

    def profile(self, run: Callable[[], object]) -> list[tuple[str, str, float]]:
        """Call `run`, and return the name, operators and seconds of each step in the last run of a tuned plan."""
        with self.lock:
            self._call_checked("profile the model", self._extensions.set_profiling, True)
            try:
                run()
            finally:
                self._call(self._extensions.set_profiling, False)
            text = decode(self._call(self._extensions.get_profile))
        entries = _PROFILE_ENTRY.findall(text)
        return [(name, operators, int(nanoseconds) / 1e9) for nanoseconds, operators, name in entries]

    def get_weights(self) -> list[Tensor]:
        """Return every float32 constant: parameters, statistics, optimizer state and literals."""
        with self.lock:
            array = self._lib.MSModelGetWeights(self.pointer)
            pointers = [array.handle_list[index] for index in range(array.handle_num)]
            libc.free(array.handle_list)
            return [LibraryTensor(pointer, self._lib.MSTensorDestroy, self) for pointer in pointers]

    def update_weights(self, weights: Sequence[Tensor]) -> None:
        """Copy values into the weights of the same names and shapes. If one does not fit, nothing changes."""
        if not self.tunes_inference:
            self._require_training("update weights")
        with self.lock:
            handle_array(weights)  # This refuses anything but open tensors.
            current = {tensor.name: tensor for tensor in self.get_weights()}
            pairs = {}
            for weight in weights:
                name = weight.name
                target = current.get(name)
                if target is None:
                    raise InputError(f"The model has no weight {name!r}. {suggest_names(name, current)}")
                if (weight.shape, weight.dtype) != (target.shape, target.dtype):
                    raise InputError(f"Weight {name!r} is {target!r}, got {weight!r}.")
                pairs[name] = target, weight
            # The official library refuses scalars.
            if arrays := [weight for _, weight in pairs.values() if weight.shape]:
                self._call_checked("update weights", self._lib.MSModelUpdateWeights, handle_array(arrays))
            for target, weight in pairs.values():
                if not weight.shape:
                    target.write(weight.read())

    def _export_options(
        self, quantization: QuantizationType, inference: bool, outputs: Iterable[str]
    ) -> tuple[Any, ...]:
        """Check the options, and return the last four arguments of both of C's export functions."""
        self._require_training("export")
        array = string_array(outputs)
        # For both of these requests the official library reports success, and writes something else.
        if as_enum(QuantizationType, quantization) not in (QuantizationType.NONE, QuantizationType.WEIGHT):
            raise UnsupportedError("An export can quantize weights only. Full quantization needs upstream's converter.")
        if array and not inference:
            raise UnsupportedError("Only an inference export can choose its outputs.")
        return quantization, bool(inference), array or ffi.NULL, len(array)

    def export(
        self,
        path: PathLike,
        *,
        quantization: QuantizationType = QuantizationType.NONE,
        inference: bool = True,
        outputs: Iterable[str] = (),
    ) -> None:
        """Write the inference model, or without `inference` the training model.

        As in C, a name that does not end in `.ms` gets that added. The official library makes the file read-only.
        """
        options = self._export_options(quantization, inference, outputs)
        self._call_checked("export the model", self._lib.MSExportModel, _MS, os.fsencode(path_of(path)), *options)

    def export_buffer(
        self,
        *,
        quantization: QuantizationType = QuantizationType.NONE,
        inference: bool = True,
        outputs: Iterable[str] = (),
    ) -> bytes:
        """Return the bytes that `export` would write."""
        options = self._export_options(quantization, inference, outputs)
        data = ffi.new("char **")
        size = ffi.new("size_t *")
        try:
            self._call_checked("export the model", self._lib.MSExportModelBuffer, _MS, data, size, *options)
            return bytes(ffi.buffer(data[0], size[0]))
        finally:
            libc.free(data[0])

    def export_micro_weights(self, path: PathLike, *, float16: bool = False, changeable: Iterable[str] = ()) -> None:
        """Write the inference model's constants for code that MindSpore Lite Micro has generated."""
        self._require_training("export")
        array = string_array(changeable)
        is_inference = True
        arguments = _MS, os.fsencode(path_of(path)), is_inference, bool(float16), array or ffi.NULL, len(array)
        self._call_checked("export Micro weights", self._lib.MSExportWeightsCollaborateWithMicro, *arguments)
