"""Every exception that the package raises, apart from OSError for files."""


class Error(Exception):
    """The base of all of them."""


class InputError(Error, ValueError):
    """An array or an argument that cannot be used. Nothing was changed, unless `fit` says how many steps it kept."""


class InputTypeError(InputError, TypeError):
    """An argument of the wrong type."""


class ModelError(Error, ValueError):
    """A model that is damaged, or not of the kind that the call needs."""


class RangeError(InputError, ModelError):
    """An input that the source model may take, and for which this one would give a wrong result."""


class CheckpointError(Error, ValueError):
    """A checkpoint that is damaged, too new, in use, or of another model or run. The file is untouched."""


class DivergenceError(Error, FloatingPointError):
    """The loss or a weight became NaN or infinite in training, or the loss blew up."""


class ClosedError(Error, ValueError):
    """Use of a model or a handle that is closed."""


class UnsupportedError(Error, NotImplementedError):
    """Something that this runtime, or this model, cannot do safely."""


class LoadError(Error, RuntimeError):
    """The runtime's libraries could not be loaded."""


class NativeError(Error, RuntimeError):
    """A call into MindSpore Lite failed. `status` is its MSStatus."""

    status = 0


class OutOfMemoryError(NativeError, MemoryError):
    """There is not enough memory for the model, a thread, a library or a child process."""
