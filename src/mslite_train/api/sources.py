"""What the public calls share in handling a source model: a path, bytes, or a net of `mt.layers`."""

from __future__ import annotations

import abc
import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from mslite_train.errors import InputTypeError, ModelError
from mslite_train.formats.msfile.schema import IDENTIFIER
from mslite_train.system.calls import PublicCall
from mslite_train.system.files import Bytes, PathLike, path_of

if TYPE_CHECKING:
    from mslite_train.compiler.frontends.keras.archive import Archive

_IDENTIFIER_OFFSET = 4


class DescribedNet(abc.ABC):
    """A net of `mt.layers`. This base lets a call recognize one without importing that package."""

    @abc.abstractmethod
    def to_archive(self) -> Archive:
        """Return what a .keras file of the net would hold, with its first weights."""


ModelSource: TypeAlias = "PathLike | Bytes | DescribedNet"


def for_compiler(source: ModelSource) -> PathLike | Bytes | Archive:
    _check_type(source)
    return source.to_archive() if isinstance(source, DescribedNet) else source


class SourceFile:
    """A source that is read again later. Of a file it keeps only the path, so that no second copy stays in memory."""

    def __init__(self, source: ModelSource) -> None:
        self._source: str | bytes | Archive
        if isinstance(source, DescribedNet):
            self._source = source.to_archive()
        else:
            self._source = bytes(source) if isinstance(source, Bytes) else os.path.abspath(path_of(source))
        self._version = self._current_version()

    def _current_version(self) -> list[tuple[int, int, int]]:
        """Of a folder only the model's own files count, so that an export may be written into it."""
        if not isinstance(self._source, str):
            return []
        path = Path(self._source)
        files = sorted([path / "config.json", *path.glob("model*.safetensors*")]) if path.is_dir() else [path]
        try:
            return [(status.st_ino, status.st_size, status.st_mtime_ns) for status in map(os.stat, files)]
        except FileNotFoundError:
            return []

    def unchanged(self) -> str | bytes | Archive:
        """Return what the compiler reads. Raises ModelError if the file is no longer the one that was opened."""
        if self._current_version() != self._version:
            raise ModelError(
                f"{self._source!s} has been changed or removed since the model was opened, and this call has to read "
                "it. Open the model again, or open it from the file's bytes."
            )
        return self._source


def is_ms_file(source: PathLike | Bytes) -> bool:
    """Whether `source` starts as a .ms file does. A pipe cannot be looked into, and is taken for one."""
    _check_type(source)
    length = _IDENTIFIER_OFFSET + len(IDENTIFIER)
    if isinstance(source, Bytes):
        return bytes(source[:length]).endswith(IDENTIFIER)
    path = path_of(source)
    if not os.path.isfile(path):
        return not os.path.isdir(path)
    with open(path, "rb") as file:
        return file.read(length).endswith(IDENTIFIER)


def _check_type(source: object) -> None:
    if not isinstance(source, str | os.PathLike | bytes | bytearray | memoryview | DescribedNet):
        raise InputTypeError(
            f"Expected the path or bytes of a Keras, ONNX, TFLite, MindIR or .ms file, or a net of mt.layers, "
            f"got {type(source).__name__}. Save a Keras model, or export a PyTorch module with "
            "torch.onnx.export, first."
        )


@contextlib.contextmanager
def explain_errors(source: object, verb: str) -> Iterator[None]:
    """Make a sentence of the clause that the compiler raises as a ModelError."""
    with PublicCall([source]):
        try:
            yield
        except ModelError as error:
            label = path_of(source) if isinstance(source, str | os.PathLike) else "The model"
            raise ModelError(f"{label} cannot be {verb}: {error}.") from None
