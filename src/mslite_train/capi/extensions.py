"""What the bridge adds to `model_c.h`, as one protocol with two implementations.

`capi/runtime.py` picks one when it loads the library. No other module asks which library is in use: it calls these
functions, or reads the flag that says whether it has to do the job in Python.
"""

from __future__ import annotations

import os
from typing import Any, Protocol

from mslite_train.capi._ffi import ffi
from mslite_train.capi.enums import Status
from mslite_train.errors import UnsupportedError


class Extensions(Protocol):
    """The functions of `decl/bridge.h`, which documents them. They take cffi handles, and an `int` is a status."""

    can_borrow_constants: bool
    can_plan_memory: bool
    can_profile: bool
    can_resize_training: bool
    can_seed_dropout: bool
    can_share_constants: bool
    # Whether the faults under "Differences" in docs/reference/runtimes.md have to be worked around.
    has_official_faults: bool
    # Whether an SGD node whose momentum is minus infinity does nothing, and so needs no gradient of zeros to idle.
    skips_idle_sgd: bool

    @property
    def can_tune(self) -> bool: ...
    def last_errors(self) -> list[str]: ...
    def set_tuning(self, context: Any, tune: bool, /) -> None: ...
    def tune_inference(self, context: Any, /) -> None: ...
    def lend_constant(self, context: Any, name: bytes, data: Any, size: int, /) -> None: ...
    def share_constant(self, context: Any, name: bytes, model: Any, /) -> int: ...
    def list_composite(self, context: Any, composite: Any, /) -> None: ...
    def plan_memory(self, model: Any, budget: int, with_callbacks: bool, memory: Any, /) -> int: ...
    def release_memory(self, model: Any, /) -> int: ...
    def step_was_partial(self, model: Any, /) -> bool: ...
    def set_feature_cache(self, model: Any, size: int, /) -> int: ...
    def keep_predictions(self, model: Any, keep: bool, /) -> int: ...
    def resize_training(self, model: Any, tensors: Any, /) -> int: ...
    def seed_dropout(self, model: Any, seed: int, steps: int, /) -> int: ...
    def set_profiling(self, model: Any, enable: bool, /) -> int: ...
    def get_profile(self, model: Any, /) -> Any: ...


class BridgeExtensions:
    """The implementation for the bundled bridge, in which each function is the C function itself."""

    can_borrow_constants = True
    can_plan_memory = True
    can_profile = True
    can_resize_training = True
    can_seed_dropout = True
    can_share_constants = True
    has_official_faults = False
    skips_idle_sgd = True

    def __init__(self, lib: Any) -> None:
        self._last_error = lib.MSBridgeLastError
        self.set_tuning = lib.MSBridgeSetTuning
        self.tune_inference = lib.MSBridgeTuneInference
        self.lend_constant = lib.MSBridgeLendConstant
        self.share_constant = lib.MSBridgeShareConstant
        self.list_composite = lib.MSBridgeListComposite
        self.plan_memory = lib.MSBridgePlanMemory
        self.release_memory = lib.MSBridgeReleaseMemory
        self.step_was_partial = lib.MSBridgeStepWasPartial
        self.set_feature_cache = lib.MSBridgeSetFeatureCache
        self.keep_predictions = lib.MSBridgeKeepPredictions
        self.resize_training = lib.MSBridgeResizeTraining
        self.seed_dropout = lib.MSBridgeSeedDropout
        self.set_profiling = lib.MSBridgeSetProfiling
        self.get_profile = lib.MSBridgeGetProfile

    @property
    def can_tune(self) -> bool:
        return os.environ.get("MSLITE_TUNE") != "0"

    def last_errors(self) -> list[str]:
        return [ffi.string(self._last_error()).decode(errors="replace")]


class PlainExtensions:
    """The implementation for a library that has only `model_c.h`. It calls no C function.

    A hint that changes no result is ignored, and anything else is refused.
    """

    can_borrow_constants = False
    can_plan_memory = False
    can_profile = False
    can_resize_training = False
    can_seed_dropout = False
    can_share_constants = False
    can_tune = False
    has_official_faults = True
    skips_idle_sgd = False

    def last_errors(self) -> list[str]:
        """Return nothing, since the official library gives its reasons in the log alone."""
        return []

    def set_tuning(self, context: Any, tune: bool, /) -> None:
        pass

    def tune_inference(self, context: Any, /) -> None:
        pass

    def lend_constant(self, context: Any, name: bytes, data: Any, size: int, /) -> None:
        raise UnsupportedError("The official library cannot borrow a constant's memory. Leave it in the file.")

    def share_constant(self, context: Any, name: bytes, model: Any, /) -> int:
        raise UnsupportedError("The official library cannot share a constant between models. Leave it in the file.")

    def list_composite(self, context: Any, composite: Any, /) -> None:
        pass

    def plan_memory(self, model: Any, budget: int, with_callbacks: bool, memory: Any, /) -> int:
        raise UnsupportedError("The official library does not tell what a run takes. mt.TrainModel estimates it.")

    def release_memory(self, model: Any, /) -> int:
        return Status.SUCCESS

    def step_was_partial(self, model: Any, /) -> bool:
        """Assume the worst, since the official library does not say how far a failed step came."""
        return True

    def set_feature_cache(self, model: Any, size: int, /) -> int:
        return Status.SUCCESS

    def keep_predictions(self, model: Any, keep: bool, /) -> int:
        return Status.SUCCESS

    def resize_training(self, model: Any, tensors: Any, /) -> int:
        raise UnsupportedError("The official library cannot resize a training graph. mt.TrainModel rebuilds it.")

    def seed_dropout(self, model: Any, seed: int, steps: int, /) -> int:
        raise UnsupportedError("The official library cannot seed its dropout. mt.TrainModel draws masks for it.")

    def set_profiling(self, model: Any, enable: bool, /) -> int:
        raise UnsupportedError("The official library has no profile. Time its nodes with callbacks.")

    def get_profile(self, model: Any, /) -> Any:
        return ffi.NULL
