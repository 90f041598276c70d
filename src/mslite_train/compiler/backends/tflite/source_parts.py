"""Gives an export of a TFLite source what apps read beside the network: signatures, metadata and label files."""

from __future__ import annotations

import json
from dataclasses import asdict, replace

from mslite_train.compiler.backends.tflite.template import MEMORY_PLAN
from mslite_train.compiler.ir import require
from mslite_train.errors import Option
from mslite_train.formats import tflite_labels
from mslite_train.formats.flatbuffer import Table
from mslite_train.formats.msfile.manifest import METADATA_KEY, Metadata, placeholder_class_name
from mslite_train.formats.source_interface import SourceInterface
from mslite_train.formats.tflite_file import EditableFile

# These entries describe the source's own operators and tensors.
_STALE_METADATA = (MEMORY_PLAN, "min_runtime_version", "reduced_precision_support", METADATA_KEY)
_SUBGRAPH_OPTIONS = {"IF": ("yes", "no"), "WHILE": ("condition", "body"), "CALL_ONCE": ("body",)}


def write_labels(file: EditableFile, source: SourceInterface, metadata: Metadata) -> None:
    """Update the label files of the outputs that have a new head or new class names, and store the other metadata."""
    names_without_file = dict(metadata.class_names)
    shapes = {tensor["name"]: tensor["shape"] for tensor in (file.main["tensors"][y] for y in file.main["outputs"])}
    for position, port in enumerate(source.outputs):
        if not port.shape or not shapes.get(port.name):
            continue
        is_new = port.name in source.new_heads
        require(
            not (is_new and tflite_labels.has_score_calibration(file, position)),
            f"its metadata calibrates the scores of the old classes of {port.name!r}. Pass {Option.NOT_IN_PLACE}",
        )
        label_files = tflite_labels.label_files(file, position, port.shape[-1])
        classes = shapes[port.name][-1]
        class_names = metadata.class_names.get(port.name, ())
        if label_files and len(class_names) == classes:
            tflite_labels.rename_classes(file, label_files, names_without_file.pop(port.name))
        elif label_files and is_new:  # A single score has the names of a no and a yes, and is labelled as the yes.
            placeholders = [placeholder_class_name(number) for number in range(classes)]
            tflite_labels.rename_classes(file, label_files, class_names[-classes:] or placeholders)
    has_more = replace(metadata, class_names=names_without_file) != Metadata()
    file.set_metadata(METADATA_KEY, json.dumps(asdict(metadata)).encode() if has_more else None)


def copy_source_parts(file: EditableFile, source: EditableFile) -> None:
    """Give a compiled `file` the signatures, metadata and appended files of its `source`, and its other subgraphs."""
    has_same_ports = all(_port_names(file, side) == _port_names(source, side) for side in ("inputs", "outputs"))
    if has_same_ports:  # The metadata knows inputs and outputs by their positions.
        file.appended = dict(source.appended)
        for name, data in source.metadata().items():
            if name not in _STALE_METADATA:
                file.set_metadata(name, data)
    copier = _SubgraphCopier(file, source)
    signatures = []
    for signature in source.model["signatures"]:
        if signature["subgraph"]:
            signatures.append(signature | {"subgraph": copier.copy(signature["subgraph"])})
        else:
            entries = {side: _entries(file, source, signature, side) for side in ("inputs", "outputs")}
            signatures.append(signature | entries)
    if signatures or has_same_ports:
        file.model["signatures"] = signatures


def _port_names(file: EditableFile, side: str) -> list[str]:
    return [file.main["tensors"][index]["name"] for index in file.main[side]]


def _entries(file: EditableFile, source: EditableFile, signature: Table, side: str) -> list[Table]:
    """Return the signature's entries for the tensors of `file`. A tensor that the source lacks has its own name."""
    indices = dict(zip(_port_names(file, side), file.main[side], strict=True))
    aliases = [(entry["name"], source.main["tensors"][entry["tensor"]]["name"]) for entry in signature[side] or ()]
    aliases += [(name, name) for name in indices if name not in _port_names(source, side)]
    return [{"name": alias, "tensor": indices[name]} for alias, name in aliases if name in indices]


class _SubgraphCopier:
    """Appends subgraphs of `source` to `file`, each once, with those that they call."""

    def __init__(self, file: EditableFile, source: EditableFile) -> None:
        self._file = file
        self._source = source
        self._subgraphs: dict[int, int] = {}
        self._buffers = {0: 0}

    def copy(self, index: int) -> int:
        """Return the number that the source's subgraph has in `file`."""
        if index not in self._subgraphs:
            subgraph = dict(self._source.model["subgraphs"][index])
            self._subgraphs[index] = len(self._file.model["subgraphs"])
            self._file.model["subgraphs"].append(subgraph)
            subgraph["tensors"] = [tensor | {"buffer": self._buffer(tensor)} for tensor in subgraph["tensors"]]
            subgraph["operators"] = [self._operator(operator) for operator in subgraph["operators"]]
        return self._subgraphs[index]

    def _buffer(self, tensor: Table) -> int:
        data = self._source.data_of(tensor)
        if data and tensor["buffer"] not in self._buffers:
            self._buffers[tensor["buffer"]] = self._file.add_buffer(data)
        return self._buffers.get(tensor["buffer"], 0)

    def _operator(self, operator: Table) -> Table:
        code, codes = self._source.model["codes"][operator["code"]], self._file.model["codes"]
        if code not in codes:
            codes.append(code)
        copied = operator | {"code": codes.index(code)}
        if fields := _SUBGRAPH_OPTIONS.get(self._source.kind_of(operator)):
            copied["options"] = {field: self.copy(operator["options"][field]) for field in fields}
        return copied
