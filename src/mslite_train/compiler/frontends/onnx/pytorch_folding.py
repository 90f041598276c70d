"""Decides which of the constants that PyTorch's newer exporter folded from parameters can train in their place.

The exporter's optimizer computes whatever depends on parameters alone, such as a transposed weight. It names the result
after the last operation (`permute_3`), and lists all the values that went into it in the metadata `folded_from`.
"""

from __future__ import annotations

import re
from collections import Counter
from typing import Any

import numpy as np
from onnx import helper

from mslite_train.compiler.frontends.onnx.constants import Constants, metadata_of

# A constant that was folded from one parameter under such a name still has that parameter's numbers.
_VIEW = re.compile(r"_?(val|view|reshape|unsqueeze|squeeze|permute|transpose|t|clone|to_copy|expand|repeat)(_\d+)?")
_SLICE = re.compile(r"(slice|select)(_\d+)?")
_LOOKUP = re.compile(r"embedding(_\d+)?")
# After one of these steps, a constant has other gradients than its parameter had.
_CHANGES_GRADIENT = re.compile(
    r"_?(index|embedding|mul|div|exp|pow|sqrt|sigmoid|softmax|softplus|tanh|upsample_\w+?)(_\d+)?"
)
_QUOTED = re.compile(r"""(['"])(.*?)\1""")


def classify_folded(constants: Constants, declared: set[str], computed_weights: set[str]) -> tuple[set[str], set[str]]:
    """Return the folded constants that train in place of parameters, and those that stay fixed.

    `declared` has the parameters of the PyTorch module, and `computed_weights` the layers' weights that were a function
    of parameters there. The parameters that can no longer train as in PyTorch go into `constants.lost_parameters`.
    """
    read_names = {name for node in constants.graph.node for name in node.input}
    histories = _histories(constants, read_names)
    use_counts = Counter(read_names & declared)
    for history in histories.values():
        use_counts.update(history & declared)
    layer_weights = constants.find_layer_weights() - computed_weights

    trainable = set()
    fixed = set()
    for name, history in histories.items():
        parameters = history & declared
        if not parameters:
            continue
        constants.folded_from[name] = "/".join(sorted(parameters))
        parameter = min(parameters)
        has_one_parameter = len(parameters) == 1
        is_only_use = has_one_parameter and use_counts[parameter] == 1
        changes_gradient = any(_CHANGES_GRADIENT.fullmatch(step) for step in history - declared)
        if has_one_parameter and name.startswith(("expand", "repeat")):
            trainable.add(_undo_expand(constants, name, parameter))
        elif is_only_use and _LOOKUP.fullmatch(name) and _can_tell_rows_apart(constants, name):
            trainable.add(_undo_lookup(constants, name, parameter))
        elif name in layer_weights:
            trainable.add(name)
        elif has_one_parameter and _VIEW.fullmatch(name) and name not in computed_weights:
            trainable.add(name)
            if changes_gradient:
                constants.lost_parameters.add(parameter)
        elif is_only_use and _SLICE.fullmatch(name) and not changes_gradient:
            trainable.add(name)
            constants.inline.add(name)
        else:
            fixed.add(name)
            constants.lost_parameters |= parameters
    return trainable, fixed


def _histories(constants: Constants, read_names: set[str]) -> dict[str, set[str]]:
    """Return, for each folded constant that a node reads, the names of all the values that it was computed from."""
    values: list[Any] = [*constants.graph.initializer, *constants.graph.value_info]
    histories = {}
    for value in values:
        history = {name for _, name in _QUOTED.findall(metadata_of(value).get("folded_from", ""))}
        if history and value.name in constants.arrays and value.name in read_names:
            histories[value.name] = history
    return histories


def _can_tell_rows_apart(constants: Constants, name: str) -> bool:
    """Whether equal rows of a folded lookup are one row of its table. Not so if that is filled with one value."""
    array = constants.arrays[name]
    return bool(array.ndim > 1 and array.size and np.ptp(array))


def _undo_lookup(constants: Constants, name: str, parameter: str) -> str:
    """Turn the rows that were read from an embedding at constant indices back into a Gather from a table.

    The table has only those rows, each once, so that repeated rows stay tied. Return its name.
    """
    array = constants.arrays[name]
    rows = array.reshape(-1, array.shape[-1])
    _, first_occurrences, inverse = np.unique(rows, axis=0, return_index=True, return_inverse=True)
    if len(first_occurrences) == len(rows):  # It trains rightly as it is, under the name that stored files have.
        constants.inline.add(name)
        return name
    kept_rows = np.sort(first_occurrences)
    table_name = f"{parameter}:rows"
    indices_name = f"{name}:indices"
    del constants.arrays[name]
    constants.arrays[table_name] = rows[kept_rows]
    constants.arrays[indices_name] = np.searchsorted(kept_rows, first_occurrences[inverse]).reshape(array.shape[:-1])
    constants.folded_from[table_name] = parameter
    constants.inline.add(table_name)
    constants.graph.node.insert(0, helper.make_node("Gather", [table_name, indices_name], [name], name))
    return table_name


def _undo_expand(constants: Constants, name: str, parameter: str) -> str:
    """Turn a constant that repeats a parameter for each sample, such as a class token, back into an Expand of it.

    Return the name of the constant that trains, which is `name` if it is no such repetition.
    """
    arrays = constants.arrays
    array = arrays[name]
    if parameter in arrays or not array.ndim or len(array) < 2 or (array != array[0]).any():
        return name
    shape_name = f"{name}:shape"
    del arrays[name]
    arrays[parameter] = array[:1]
    arrays[shape_name] = np.array(array.shape)
    constants.graph.node.insert(0, helper.make_node("Expand", [parameter, shape_name], [name], name))
    return parameter
