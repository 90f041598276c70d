"""Every exception that the package raises, apart from OSError for files, and the options that their messages name.

Each subclass of `Error` also derives from the matching built-in exception, so callers can catch either.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from enum import Enum


class Error(Exception):
    """The base class of the package's exceptions."""


class InputError(Error, ValueError):
    """An array or an argument that cannot be used. Nothing was changed, unless `fit` says how many steps it kept."""


class InputTypeError(InputError, TypeError):
    """An argument of the wrong type."""


class ModelError(Error, ValueError):
    """A model that is damaged, or not of the kind that the call needs."""


class RangeError(InputError, ModelError):
    """An input value that the source model may accept, but for which the converted model would give a wrong result."""


class CheckpointError(Error, ValueError):
    """A checkpoint that is damaged, too new, in use, or from another model or run. The file is untouched."""


class DivergenceError(Error, FloatingPointError):
    """The loss or a weight became NaN or infinite in training, or the loss grew so much that the run has diverged."""


class ClosedError(Error, ValueError):
    """A model or a handle was used after it was closed."""


class UnsupportedError(Error, NotImplementedError):
    """An operation that this runtime, or this model, cannot do safely."""


class LoadError(Error, RuntimeError):
    """The runtime's libraries could not be loaded."""


class NativeError(Error, RuntimeError):
    """A call into MindSpore Lite failed. `status` is its MSStatus."""

    status = 0


class OutOfMemoryError(NativeError, MemoryError):
    """There is not enough memory for the model, a thread, a library or a child process."""


class Option(Enum):
    """An option that an error or a warning advises, and that the command line spells otherwise than Python does.

    A message has it as `f"Pass {Option.BATCH_AXIS}"`. That gives the value below, or inside `spelling_options` the
    caller's own spelling. So such a message must be built when it is needed, and not when its module is imported.
    """

    BATCH_AXIS = "batch_axis="
    BATCH_SIZE = "batch_size="  # The message puts a number after it.
    CALIBRATION = "calibration="
    CLASS_AXIS = "loss=mt.losses.CrossEntropy(axis=...)"
    FORMAT = "format="
    KEEP_HEAD = "keep_head"
    MONITOR = "monitor="
    NO_AUGMENT = "augment=False"
    NO_OPTIMIZE = "optimize=False"
    NUM_CLASSES = "num_classes"
    QUANTIZE_FULL = "quantize='full'"
    QUANTIZE_WEIGHTS = "quantize=True"
    RESUME_NEVER = "resume=False"
    RESUME_WEIGHTS = 'resume="weights"'
    SAVE_WEIGHTS = "save_weights"
    SCHEDULE = "schedule="
    TRAINABLE = "trainable="

    def __str__(self) -> str:
        spellings = _spellings.get()
        return self.value if spellings is None else spellings[self]


_spellings: ContextVar[Mapping[Option, str] | None] = ContextVar("spellings", default=None)


@contextlib.contextmanager
def spelling_options(spellings: Mapping[Option, str]) -> Iterator[None]:
    """Make the messages that are built in this block use these spellings, of which there is one for every `Option`."""
    token = _spellings.set(spellings)
    try:
        yield
    finally:
        _spellings.reset(token)
