"""Sorts the constants that PyTorch's newer exporter computed from parameters. Its notes list the steps to each."""

from __future__ import annotations

import re
from collections import Counter
from typing import Any

import numpy as np
from onnx import helper

from mslite_train.compiler.frontends.onnx.constants import Constants, metadata_of

# A constant that was folded from one parameter under such a name still has that parameter's numbers.
_VIEW = re.compile(r"_?(val|view|reshape|unsqueeze|squeeze|permute|transpose|t|clone|to_copy|expand|repeat)(_\d+)?")
_PART = re.compile(r"(slice|select)(_\d+)?")
_LOOKUP = re.compile(r"embedding(_\d+)?")
# After one of these steps, a constant has other gradients than its parameter had.
_CHANGE = re.compile(r"_?(index|embedding|mul|div|exp|pow|sqrt|sigmoid|softmax|softplus|tanh|upsample_\w+?)(_\d+)?")


def sort_folded(constants: Constants, declared: set[str], computed: set[str]) -> tuple[set[str], set[str]]:
    """Those that train in place of parameters, and those that stay constant. It fills `constants.lost`."""
    read = {name for node in constants.graph.node for name in node.input}
    histories = _histories(constants, read)
    uses = Counter(name for history in (read, *histories.values()) for name in history & declared)
    layered = constants.of_layers() - computed
    kept, folded = set(), set()
    for name, history in histories.items():
        origins = history & declared
        if not origins:
            continue
        constants.origins[name] = "/".join(sorted(origins))
        origin, has_one_origin = min(origins), len(origins) == 1
        is_only_use = has_one_origin and uses[origin] == 1
        is_changed = any(_CHANGE.fullmatch(step) for step in history - declared)
        if has_one_origin and name.startswith(("expand", "repeat")):
            kept.add(_unexpand(constants, name, origin))
        elif is_only_use and _LOOKUP.fullmatch(name) and _has_distinct_rows(constants, name):
            kept.add(_restore_lookup(constants, name, origin))
        elif name in layered:
            kept.add(name)
        elif has_one_origin and _VIEW.fullmatch(name) and name not in computed:
            kept.add(name)
            if is_changed:
                constants.lost.add(origin)
        elif is_only_use and _PART.fullmatch(name) and not is_changed:
            kept.add(name)
            constants.inline.add(name)
        else:
            folded.add(name)
            constants.lost |= origins
    return kept, folded


def _histories(constants: Constants, read: set[str]) -> dict[str, set[str]]:
    """For each constant that a node reads, the names of all values that it was computed from."""
    values: list[Any] = [*constants.graph.initializer, *constants.graph.value_info]
    histories = {}
    for value in values:
        listed = re.findall(r"""(['"])(.*?)\1""", metadata_of(value).get("folded_from", ""))
        if listed and value.name in constants.arrays and value.name in read:
            histories[value.name] = {name for _, name in listed}
    return histories


def _has_distinct_rows(constants: Constants, name: str) -> bool:
    """Equal rows are one row of their table, unless that table starts filled with one value."""
    array = constants.arrays[name]
    return bool(array.ndim > 1 and array.size and np.ptp(array))


def _restore_lookup(constants: Constants, name: str, origin: str) -> str:
    """Of an embedding that was read at constant indices, only those rows are left. Returns the name of their table."""
    array, table = constants.arrays[name], f"{origin}:rows"
    rows = array.reshape(-1, array.shape[-1])
    _, first, inverse = np.unique(rows, axis=0, return_index=True, return_inverse=True)
    if len(first) == len(rows):  # It trains rightly as it is, under the name that stored files have.
        constants.inline.add(name)
        return name
    del constants.arrays[name]
    kept_rows = np.sort(first)
    indices = np.searchsorted(kept_rows, first[inverse]).reshape(array.shape[:-1])
    constants.arrays[table], constants.arrays[f"{name}:indices"] = rows[kept_rows], indices
    constants.origins[table] = origin
    constants.inline.add(table)
    constants.graph.node.insert(0, helper.make_node("Gather", [table, f"{name}:indices"], [name], name))
    return table


def _unexpand(constants: Constants, name: str, origin: str) -> str:
    """A class token may be stored once for each row of the batch. Returns the name of the one that they share."""
    arrays, array = constants.arrays, constants.arrays[name]
    if origin in arrays or not array.ndim or len(array) < 2 or (array != array[0]).any():
        return name
    arrays[origin], arrays[f"{name}:shape"] = arrays.pop(name)[:1], np.array(array.shape)
    constants.graph.node.insert(0, helper.make_node("Expand", [origin, f"{name}:shape"], [name], name))
    return origin
