"""The manifest's table of composites: which nodes of a file together are one operator, such as a recurrent layer.

A .ms file has only stock operators, so it holds each composite's decomposition. An entry names the tensors at which
that begins and ends, and so stands for all nodes in between. The bridge may run one kernel in their place. The table
never changes what a file computes, so a reader may ignore any entry.

The kinds, each with its operands and then its results:

- `recurrent`: the compiler's `RecurrentInputs`, with a mask of floats and no lengths. The sequence, the last hidden
  state and the last cell state. The options are the fields of `Cell`.
- `norm`: x, the scale and the shift. The result. The options are the attributes of the compiler's `norm`.
- `attention`: queries, keys and values. The result. The options are `scale`, `masked_score` and `keep`. Its nodes may
  also read a bias or a mask for the scores, which the entry does not name.
- `cross_entropy`: logits of the shape (samples, classes), and labels. Each sample's loss.
- `tanh`: x. Its tanh.
- `max_pool`: images. What the one `MaxPoolFusion` node in between would give for them.
- `int8_weight`: int8 values, and their scales. The float weight. The option `is_dense` is that of `QuantizedWeight`.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

VERSION = 1
Names = tuple[str | None, ...]  # A tensor for each position. One that is None, or past the end, is not in the file.


@dataclass(frozen=True)
class Composite:
    """One entry. In a training file, the nodes that compute its gradients are listed with it."""

    kind: str
    operands: Names
    results: Names
    result_gradients: Names = ()  # What the backward pass hands to it, by the position of the result.
    operand_gradients: Names = ()  # What it hands on, by the position of the operand.
    options: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class CompositeTable:
    version: int = VERSION
    entries: tuple[Composite, ...] = ()


def matched_to_tensors(table: CompositeTable, tensor_names: Container[str]) -> CompositeTable:
    """Return the table for a graph that may have lost nodes since, as the runtime's inference export has."""
    if table.version > VERSION:
        return CompositeTable()

    def are_present(names: Iterable[str | None]) -> bool:
        return all(name is None or name in tensor_names for name in names)

    def present(names: Names) -> Names:
        return tuple(name if name is not None and name in tensor_names else None for name in names)

    entries = []
    for entry in table.entries:
        results = present(entry.results)
        gradients = present(entry.operand_gradients)
        if not are_present(entry.operands) or not any(results):
            continue
        if are_present(entry.result_gradients) and any(gradients):
            entries.append(replace(entry, results=results, operand_gradients=gradients))
        else:
            entries.append(replace(entry, results=results, result_gradients=(), operand_gradients=()))
    return replace(table, entries=tuple(entries))
