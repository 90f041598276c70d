"""Adds trained weights to the template of an ONNX source, so that the file keeps its opset and its operators.

It also has the metadata for any export of such a source. `frontends/onnx/interface.py` makes the template.
"""

from __future__ import annotations

import ast
import contextlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace

from mslite_train.compiler.backends.onnx import records
from mslite_train.compiler.backends.onnx.protobuf import Message
from mslite_train.compiler.ir import Array, require
from mslite_train.formats.msfile.manifest import (
    METADATA_KEY,
    Metadata,
    compress_field,
    decompress_field,
    placeholder_class_name,
)
from mslite_train.formats.pieces import joined
from mslite_train.formats.source_interface import Initializer, SourceInterface
from mslite_train.limits import MAX_FILE_BYTES
from mslite_train.system import lazy

_MAX_LISTING_CHARACTERS = 2**20


def fill(
    source: SourceInterface, weights: Mapping[str, Array], metadata: Metadata, graph: bytes | None = None
) -> Message:
    """Return the source's file with those weights. `graph` is an edited template, if that is to be used."""
    initializers = [_initializer(entry, weights[entry.weight]) for entry in source.initializers]
    parts = records.completed_model(
        decompress_field(source.header),
        graph or decompress_field(source.template),
        initializers,
        properties_of(source, metadata),
    )
    size = sum(map(len, parts))
    require(size <= MAX_FILE_BYTES, f"it takes {size} bytes, and an ONNX file holds {MAX_FILE_BYTES}")
    return parts


def with_weights(source: SourceInterface, weights: Mapping[str, Array]) -> SourceInterface:
    """Return the record with those weights as part of its template."""
    added = [_initializer(entry, weights[entry.weight]) for entry in source.initializers if entry.weight in weights]
    template = joined(records.completed_graph(decompress_field(source.template), added))
    others = tuple(entry for entry in source.initializers if entry.weight not in weights)
    return replace(source, template=compress_field(template), initializers=others)


def _initializer(entry: Initializer, data: Array) -> Message:
    data = data.transpose(entry.order) if entry.order else data
    data = lazy.reshape(data, (-1, *entry.shape[1:]) if entry.shape else ())
    return records.tensor(lazy.broadcast_to(data, tuple(entry.shape)), entry.name)


def properties_of(source: SourceInterface | None, metadata: Metadata) -> dict[str, str]:
    """Return the source's metadata, with the classes of each new head where it lists the old ones, and our own."""
    properties = {}
    if source:
        properties = dict(source.properties)
        for port in source.outputs:
            if port.name in source.new_heads and port.shape and port.shape[-1] > 1:
                placeholders = [placeholder_class_name(number) for number in range(source.new_heads[port.name])]
                names = metadata.class_names.get(port.name, placeholders)
                properties = {key: _with_new_classes(text, port.shape[-1], names) for key, text in properties.items()}
    if metadata != Metadata():
        properties[METADATA_KEY] = json.dumps(asdict(metadata))
    return properties


def _with_new_classes(text: str, old_count: int, names: Sequence[str]) -> str:
    """Return `names` in the form of `text`, if that lists the old classes as lines, as a list or by their numbers."""
    listing = None
    if text.startswith(("[", "{")) and len(text) <= _MAX_LISTING_CHARACTERS:
        with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            listing = ast.literal_eval(text)
    if not isinstance(listing, list | dict):
        return "\n".join(names) if len(text.splitlines()) == old_count else text
    if isinstance(listing, list):
        is_classes = len(listing) == old_count and all(isinstance(name, str) for name in listing)
        return json.dumps(list(names)) if is_classes else text
    if list(listing) == list(range(old_count)):  # This is Python's notation, as Ultralytics writes it.
        return repr(dict(enumerate(names)))
    return json.dumps(dict(enumerate(names))) if list(listing) == list(map(str, range(old_count))) else text
