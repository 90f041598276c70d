"""MSModelHandle."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from mslite_train.arguments import non_negative, suggestion, whole_number
from mslite_train.capi import log
from mslite_train.capi._ffi import ffi
from mslite_train.capi.callbacks import Callback, Callbacks
from mslite_train.capi.enums import ModelType, QuantizationType, member
from mslite_train.capi.handle import Handle, ModelLock, decode, encode, string_array
from mslite_train.capi.runtime import libc, runtime
from mslite_train.capi.settings import Context, TrainConfig
from mslite_train.capi.status import check
from mslite_train.capi.tensor import Borrowed, Tensor, borrowed, checked_shape, handle_array
from mslite_train.errors import InputError, ModelError, UnsupportedError
from mslite_train.system.files import Bytes, PathLike, path_of

_MS = ModelType.MINDIR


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
        self._lib = lib = runtime().lib
        self._trains, self._accumulates = train is not None, False
        self.tunes_inference = bool(context and context.tunes_inference and not train)
        self._extensions = runtime().extensions
        self.can_profile = self.tunes_inference or (self._trains and self._extensions.can_profile)
        if isinstance(source, Bytes):
            data = ffi.from_buffer(source)
            arguments: tuple[Any, ...] = data, len(data)
            build = lib.MSTrainModelBuild if train else lib.MSModelBuild
        else:
            open(path := path_of(source), "rb").close()  # For its OSError.
            arguments = (os.fsencode(path),)
            build = lib.MSTrainModelBuildFromFile if train else lib.MSModelBuildFromFile
        super().__init__(lib.MSModelCreate(), lib.MSModelDestroy, lock)
        # A train build that cannot load the bytes leaves these with us, but its status does not tell. A small leak
        # is better than freeing them twice.
        settings = [setting.give_away("a Model") for setting in (context or Context(), train) if setting]
        try:
            log.take_errors()
            status = build(self.pointer, *arguments, _MS, *settings)
            log.silence()
            check(status, "build the model")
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

    def _do(self, action: str, function: Callable[..., int], *arguments: object) -> None:
        check(self._call(function, *arguments), action)

    def _need_training(self, action: str) -> None:
        if not self._trains:
            raise UnsupportedError(f"Could not {action}: the model was built for inference.")

    @property
    def inputs(self) -> list[Tensor]:
        with self.lock:
            return borrowed(self._lib.MSModelGetInputs(self.pointer), self)

    @property
    def outputs(self) -> list[Tensor]:
        """The loss in train mode, and the predictions otherwise."""
        with self.lock:
            return borrowed(self._lib.MSModelGetOutputs(self.pointer), self)

    def _named(self, function: Callable[..., Any], name: str, known: list[Tensor]) -> Tensor:
        if not (pointer := self._call(function, encode(name))):
            raise InputError(f"There is no tensor {name!r}. {suggestion(name, [tensor.name for tensor in known])}")
        return Borrowed(pointer, None, self)

    def input(self, name: str) -> Tensor:
        return self._named(self._lib.MSModelGetInputByTensorName, name, self.inputs)

    def output(self, name: str) -> Tensor:
        return self._named(self._lib.MSModelGetOutputByTensorName, name, self.outputs)

    def resize(self, shapes: Sequence[Sequence[int]]) -> None:
        """One shape for each input. The library may find out only at the next run that they do not fit."""
        if self._trains:
            raise UnsupportedError("A training graph has fixed shapes. Export it, and resize the export.")
        sizes = [checked_shape(shape) for shape in shapes]
        with self.lock:
            inputs = self._lib.MSModelGetInputs(self.pointer)
            if len(sizes) != inputs.handle_num:
                raise InputError(f"The model has {inputs.handle_num} inputs, got {len(sizes)} shapes.")
            array = ffi.new("MSShapeInfo[]", [(len(shape), shape) for shape in sizes])
            self._do("resize the model", self._lib.MSModelResize, inputs, array, len(sizes))

    def _run(
        self, function: Callable[..., int], *arguments: object, before: Callback | None, after: Callback | None
    ) -> None:
        callbacks = Callbacks(self.lock, before, after)
        status = self._call(function, *arguments, *callbacks.pointers)
        callbacks.reraise()
        check(status, "run the model")

    def predict(
        self, inputs: Sequence[Tensor] | None = None, *, before: Callback | None = None, after: Callback | None = None
    ) -> list[Tensor]:
        """Run on `inputs`, or on what has been written to the model's own, and return the outputs."""
        with self.lock:
            own = self.inputs
            if inputs is not None:
                if len(inputs) != len(own):
                    raise InputError(f"The model has {len(own)} inputs, got {len(inputs)}.")
                # The official library would keep pointers into the caller's tensors.
                for target, source in zip(own, inputs, strict=True):
                    target.write(source.read())
            outputs = ffi.new("MSTensorHandleArray *")
            self._run(self._lib.MSModelPredict, handle_array(own), outputs, before=before, after=after)
            return borrowed(outputs, self)

    def run_step(self, *, before: Callback | None = None, after: Callback | None = None) -> None:
        """Run on what has been written to `inputs`. In train mode this updates the weights."""
        self._run(self._lib.MSRunStep, before=before, after=after)

    def run_step_unlocked(self) -> None:
        """The fastest `run_step`, for a caller who holds the lock of an open model."""
        if status := self._lib.MSRunStep(self._address, ffi.NULL, ffi.NULL):
            check(status, "run the model")

    @property
    def train_mode(self) -> bool:
        return bool(self._call(self._lib.MSModelGetTrainMode))

    @train_mode.setter
    def train_mode(self, train: bool) -> None:
        if train:
            self._need_training("set train mode")
        self._do("set the mode", self._lib.MSModelSetTrainMode, bool(train))

    @property
    def learning_rate(self) -> float:
        """The first optimizer's rate, as its kernel has it."""
        return float(self._call(self._lib.MSModelGetLearningRate))

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        self._need_training("set the learning rate")
        self._do("set the learning rate", self._lib.MSModelSetLearningRate, non_negative("The learning rate", rate))

    def setup_virtual_batch(
        self, multiplier: int, *, learning_rate: float | None = None, momentum: float | None = None
    ) -> None:
        """Sum the gradients of `multiplier` steps for each update. Unless a rate is given, it is divided by that."""
        self._need_training("set up virtual batches")
        multiplier = whole_number("The multiplier", multiplier, 0)
        settings = [
            -1.0 if value is None else non_negative("The rate or momentum", value)
            for value in (learning_rate, momentum)
        ]
        with self.lock:
            if self._accumulates and multiplier <= 1 and self._extensions.has_official_faults:
                raise UnsupportedError(
                    "The official library crashes after virtual batches are switched off. "
                    "Build a new model from a training export, as mt.TrainModel does."
                )
            self._do("set up virtual batches", self._lib.MSModelSetupVirtualBatch, multiplier, *settings)
            self._accumulates = multiplier > 1

    def scale_gradients(self, factor: float) -> None:
        """Multiply the gradients that a virtual batch has summed so far. 0 drops them, even if they are not finite."""
        self._do("scale the gradients", self._extensions.scale_gradients, non_negative("The factor", factor))

    @property
    def step_was_partial(self) -> bool:
        """After a training step has failed: whether it may have changed weights. The official library does not say."""
        return bool(self._call(self._extensions.step_was_partial))

    def set_feature_cache(self, size: int) -> None:
        """Let a tuned train mode keep `size` bytes of what its frozen front computes. No result depends on it."""
        size = whole_number("The cache's size", size, 0, 2**63)
        self._do("set the feature cache", self._extensions.set_feature_cache, size)

    def resize_training(self, tensors: Sequence[Tensor]) -> None:
        """As MSBridgeResizeTraining, for a caller who has checked the graph for those shapes and constants."""
        self._do("resize the model", self._extensions.resize_training, handle_array(tensors))

    def keep_predictions(self, keep: bool) -> None:
        """Whether the outputs of eval mode have to hold the predictions after a training step too."""
        self._do("keep the predictions", self._extensions.keep_predictions, bool(keep))

    def seed_dropout(self, seed: int, steps: int = 0) -> None:
        """Give each dropout layer masks of its own, which depend on `seed` and on the steps taken alone."""
        numbers = whole_number("seed", seed, 0, 2**64 - 1), whole_number("steps", steps, 0, 2**64 - 1)
        self._do("seed dropout", self._extensions.seed_dropout, *numbers)

    def profile(self, run: Callable[[], object]) -> list[tuple[str, str, float]]:
        """Call `run`, and return the name, operators and seconds of each step in the last run of a tuned plan."""
        with self.lock:
            self._do("profile the model", self._extensions.set_profiling, True)
            try:
                run()
            finally:
                self._call(self._extensions.set_profiling, False)
            text = decode(self._call(self._extensions.get_profile))
        found = re.findall(r"(\d+)\x1f([^\x1f]*)\x1f([^\x1e]*)\x1e", text)
        return [(name, operators, int(nanoseconds) / 1e9) for nanoseconds, operators, name in found]

    def get_weights(self) -> list[Tensor]:
        """Every float32 constant: parameters, statistics, optimizer state and literals."""
        with self.lock:
            array = self._lib.MSModelGetWeights(self.pointer)
            pointers = [array.handle_list[index] for index in range(array.handle_num)]
            libc.free(array.handle_list)
            return [Borrowed(pointer, self._lib.MSTensorDestroy, self) for pointer in pointers]

    def update_weights(self, weights: Sequence[Tensor]) -> None:
        """Copy values into the weights of the same names and shapes. All or nothing."""
        if not self.tunes_inference:
            self._need_training("update weights")
        with self.lock:
            handle_array(weights)
            current = {tensor.name: tensor for tensor in self.get_weights()}
            pairs = {}
            for weight in weights:
                if (target := current.get(name := weight.name)) is None:
                    raise InputError(f"The model has no weight {name!r}. {suggestion(name, current)}")
                if (weight.shape, weight.dtype) != (target.shape, target.dtype):
                    raise InputError(f"Weight {name!r} is {target!r}, got {weight!r}.")
                pairs[name] = target, weight
            # The official library refuses scalars.
            if arrays := [weight for _, weight in pairs.values() if weight.shape]:
                self._do("update weights", self._lib.MSModelUpdateWeights, handle_array(arrays))
            for target, weight in pairs.values():
                if not weight.shape:
                    target.write(weight.read())

    def _export_options(
        self, quantization: QuantizationType, inference: bool, outputs: Iterable[str]
    ) -> tuple[Any, ...]:
        self._need_training("export")
        array = string_array(outputs)
        # The official library reports success for both, and writes something else.
        if member(QuantizationType, quantization) not in (QuantizationType.NONE, QuantizationType.WEIGHT):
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
        """As in C, a name that does not end in `.ms` gets that added. The official library makes the file read-only."""
        options = self._export_options(quantization, inference, outputs)
        self._do("export the model", self._lib.MSExportModel, _MS, os.fsencode(path_of(path)), *options)

    def export_buffer(
        self,
        *,
        quantization: QuantizationType = QuantizationType.NONE,
        inference: bool = True,
        outputs: Iterable[str] = (),
    ) -> bytes:
        options = self._export_options(quantization, inference, outputs)
        data, size = ffi.new("char **"), ffi.new("size_t *")
        try:
            self._do("export the model", self._lib.MSExportModelBuffer, _MS, data, size, *options)
            return bytes(ffi.buffer(data[0], size[0]))
        finally:
            libc.free(data[0])

    def export_micro_weights(self, path: PathLike, *, float16: bool = False, changeable: Iterable[str] = ()) -> None:
        self._need_training("export")
        array = string_array(changeable)
        arguments = _MS, os.fsencode(path_of(path)), True, bool(float16), array or ffi.NULL, len(array)
        self._do("export Micro weights", self._lib.MSExportWeightsCollaborateWithMicro, *arguments)
