"""Finds and rewrites the label files that are appended to a .tflite file, which have a line for each class.

The metadata entry TFLITE_METADATA, a flatbuffer of its own, says which file belongs to which output.
"""

from __future__ import annotations

import codecs
import contextlib
from collections import Counter
from collections.abc import Sequence

from mslite_train.errors import ModelError
from mslite_train.formats.flatbuffer import Reader, Schema, Table
from mslite_train.formats.tflite_file import EditableFile
from mslite_train.formats.tflite_normalization import METADATA_NAME

_SCHEMA = Schema(
    {
        "Model": "name:str description:str version:str subgraphs:Subgraph[]",
        "Subgraph": "name:str description:str inputs:Empty[] outputs:Tensor[]",
        "Tensor": "name:str description:str axes:u32 content:Empty steps:Empty[] statistics:Empty files:File[]",
        "File": "name:str description:str type:i8",
        "Empty": "",
    },
    [],
)
_AXIS_LABELS, _SCORE_CALIBRATION = 2, 4  # Values of a file's `type`.


def label_files(file: EditableFile, position: int, classes: int) -> list[str]:
    """Return the names of the files that label the output at `position`, which has that many classes.

    There may be one for each language. Where the metadata lists no files, their names and their lengths tell.
    """
    listed = _listed_files(file)
    if any(listed):
        entries = listed[position] if position < len(listed) else ()
        return [entry["name"] for entry in entries if entry["type"] == _AXIS_LABELS and entry["name"] in file.appended]
    has_one_output = len(file.main["outputs"]) == 1
    named = [name for name in file.appended if "label" in name.lower()]
    if named and has_one_output:
        return named
    candidates = named or [name for name in file.appended if has_one_output and name.endswith(".txt")]
    return [name for name in candidates if len(_lines(file.appended[name])) == classes]


def has_score_calibration(file: EditableFile, position: int) -> bool:
    """Whether an appended file has numbers for each class of that output, by which an app corrects its scores."""
    return any(entry["type"] == _SCORE_CALIBRATION for files in _listed_files(file)[position:][:1] for entry in files)


def _listed_files(file: EditableFile) -> list[Sequence[Table]]:
    """Return the files that the metadata lists for each output. Metadata that cannot be read lists none."""
    with contextlib.suppress(ModelError):
        metadata = Reader(memoryview(file.metadata().get(METADATA_NAME, b"")), _SCHEMA).root("Model")
        if metadata["subgraphs"]:
            return [output["files"] or () for output in metadata["subgraphs"][0]["outputs"] or ()]
    return []


def _lines(content: bytes) -> list[bytes]:
    return content.removeprefix(codecs.BOM_UTF8).rstrip(b"\r\n").splitlines()


def class_names_in(content: bytes) -> tuple[str, ...]:
    """Return a distinct name for each line. A label that repeats, as some of ImageNet's do, gets its class's number."""
    lines = [(line.strip() or line).decode(errors="replace") for line in _lines(content)]
    counts = Counter(lines)
    return tuple(line if line and counts[line] == 1 else f"{line} ({n})".lstrip() for n, line in enumerate(lines))


def rename_classes(file: EditableFile, names: Sequence[str], class_names: Sequence[str]) -> None:
    """Write `class_names` into those label files. A class that keeps its name keeps its line in each language."""
    old_names = class_names_in(file.appended[names[0]])
    if old_names == tuple(class_names):
        return
    if broken := [name for name in class_names if "\n" in name or "\r" in name]:
        raise ModelError(f"its class name {broken[0]!r} has a line break, and {names[0]} has one line for each class")
    for name in names:
        old_lines = dict(zip(old_names, _lines(file.appended[name]), strict=False))
        lines = [old_lines.get(class_name, class_name.encode(errors="replace")) for class_name in class_names]
        file.appended[name] = b"".join(line + b"\n" for line in lines)
