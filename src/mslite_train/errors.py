"""Every exception that the package raises, apart from OSError for files.

Each subclass of `Error` also derives from the matching built-in exception, so callers can catch either.
"""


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
