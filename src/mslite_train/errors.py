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
    """There is not enough memory for the model, a step, a thread, a library or a child process."""


class Option(Enum):
    """An option or a call that a message advises, and that the command line spells otherwise than Python does.

    A message has it as `f"Pass {Option.BATCH_AXIS}"`. That gives the value below, or inside `spelling_options` the
    caller's own spelling. So such a message must be built when it is needed, and not when its module is imported.
    """

    ACCUMULATE = "accumulate="
    BATCH_AXIS = "batch_axis="
    BATCH_SIZE = "batch_size="  # The message puts a number after it.
    CALIBRATION = "calibration="
    CALLS = "calls="
    CHANNELS_LAST = "channels_last=True"
    CLASS_AXIS = "loss=mt.losses.CrossEntropy(axis=...)"
    CLASS_NAMES = "set_class_names"
    CLASS_WEIGHT = "class_weight"
    DECIMAL = "decimal={0!r}"
    DELIMITER = "delimiter="
    ENCODING = "encoding="
    FORMAT = "format="
    FREEZE_STATISTICS = "freeze_statistics=True"
    HEADER = "header=True"
    IGNORE = "ignore="
    INCLUDE_START = "include_start=True"
    INPUT_SHAPES = "input_shapes="
    INPUT_SHAPE_OF = "input_shapes={{{0!r}: (...)}}"
    IO_UINT8 = "io='uint8'"
    KEEP_FLOAT = "keep_float="
    KEEP_HEAD = "keep_head"
    LABEL = "label="
    LOAD_WEIGHTS = "load_weights"
    LONG_CLIPS = "long_clips={0!r}"
    LORA = "lora="
    LORA_TARGETS = "LoRA's targets"
    LOSS = "loss="
    LOSS_CALLED = "loss={0!r}"
    LOSS_NAMES = "loss_names="
    LOSS_PER_OUTPUT = "loss={{{0!r}: ..., {1!r}: ...}}"
    LOSS_WEIGHTS = "loss_weights"
    MAKE_TRAINABLE = "mt.make_trainable"
    MAX_GAP = "max_gap="
    MAX_LENGTH = "max_length"
    MEAN = "mean="
    MEMORY_MB = "memory_mb"
    METRIC_CALLED = "metrics=[{0!r}]"
    MONITOR = "monitor="
    NESTEROV = "nesterov=True"
    NOT_IN_PLACE = "in_place=False"
    NO_AUGMENT = "augment=False"
    NO_HEADER = "header=False"
    NO_OPTIMIZE = "optimize=False"
    NUM_CLASSES = "num_classes"
    NUM_CLASSES_OF = "num_classes={{{0!r}: {1}}}"
    OPTIMIZER = "optimizer="
    PER_CLASS = "per_class="
    POS_WEIGHT = "BinaryCrossEntropy's pos_weight"
    PREDICT = "mt.Model"
    QUANTIZE_AWARE = "quantize_aware"
    QUANTIZE_FROZEN = "quantize_frozen"
    QUANTIZE_FULL = "quantize='full'"
    QUANTIZE_INT16 = "quantize='int16'"
    QUANTIZE_WEIGHTS = "quantize=True"
    REMAKE_WITH_CLASSES = "make it with mt.make_trainable(num_classes={0})"
    REMAKE_WITH_MORE_CLASSES = "pass the model to mt.make_trainable(num_classes={0}, keep_head=True)"
    REPLAY = "replay="
    RESUME_NEVER = "resume=False"
    RESUME_WEIGHTS = 'resume="weights"'
    SAMPLE_RATE = "sample_rate"
    SAMPLE_WEIGHT = "sample_weight"
    SAVE_WEIGHTS = "save_weights"
    SCHEDULE = "schedule="
    SECONDS = "seconds"
    SET_LEARNING_RATE = "model.learning_rate"
    SHEET = "sheet="
    SKIP_ROWS = "skip_rows="
    STATE = "state="
    STREAMING = "streaming=True"
    STD = "std="
    STRIDE = "stride="
    TIME = "time="
    TRAINABLE = "trainable="
    TRAINABLE_ALL = "trainable='*'"
    TRAINABLE_PATTERNS = "trainable={0!r}"  # Its values are the patterns as a list, and as words for a shell.
    TRAIN_OUTPUT = "output="
    VALIDATION_DATA = "validation_data"
    VALIDATION_SPLIT = "validation_split"
    WINDOW = "window="

    def __str__(self) -> str:
        spellings = _spellings.get()
        return self.value if spellings is None else spellings[self]

    def spell(self, *values: object) -> str:
        """Return the spelling of an option that has fields, such as `{0}`, with those values in them."""
        return str(self).format(*values)


_spellings: ContextVar[Mapping[Option, str] | None] = ContextVar("spellings", default=None)


def python_only(advice: str) -> str:
    """Return advice that only a Python program can follow, or "" inside `spelling_options`."""
    return advice if _spellings.get() is None else ""


@contextlib.contextmanager
def spelling_options(spellings: Mapping[Option, str]) -> Iterator[None]:
    """Make the messages that are built in this block use these spellings, of which there is one for every `Option`."""
    token = _spellings.set(spellings)
    try:
        yield
    finally:
        _spellings.reset(token)
