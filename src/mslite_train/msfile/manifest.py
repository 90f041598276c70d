"""What a .ms file cannot say of its model. It is JSON in the graph's name, which MindSpore Lite never reads."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from mslite_train.errors import ModelError
from mslite_train.msfile.structure import Graph

PREFIX, VERSION = "mslite-train manifest ", 1


@dataclass(frozen=True)
class Constant:
    """`filter_rank` is the number of a filter's spatial axes."""

    role: Literal["parameter", "statistic", "buffer"]
    filter_rank: int = 0


@dataclass(frozen=True)
class Manifest:
    """Tensors are given by name. docs/architecture.md has the format."""

    constants: Mapping[str, Constant]
    batch_axes: Mapping[str, int]
    rows_apart: bool = True
    sized: bool = False
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    detached: tuple[str, ...] = ()
    frozen_rows: Mapping[str, int] = field(default_factory=dict)
    predictions: tuple[str, ...] = ()
    loss: str | None = None

    @property
    def weights(self) -> list[str]:
        """The parameters and the statistics."""
        return [name for name, constant in self.constants.items() if constant.role != "buffer"]

    def attached_to(self, graph: Graph) -> Graph:
        return replace(graph, name=PREFIX + json.dumps({"version": VERSION, **asdict(self)}, separators=(",", ":")))


def _typed(value: Any, *kinds: type) -> Any:
    if type(value) not in kinds:
        raise TypeError(value)
    return value


def stored_manifest(graph: Graph) -> Manifest | None:
    """It may name tensors that an export has dropped since. Raises ModelError with a clause."""
    if not graph.name.startswith(PREFIX):
        return None
    ranks = {tensor.name: len(tensor.shape) for tensor in graph.tensors}
    try:
        found = json.loads(graph.name.removeprefix(PREFIX))
        if (version := _typed(found["version"], int)) > VERSION:
            raise ModelError(
                f"its manifest has the newer version {version}, and this is {VERSION}. Upgrade mslite-train"
            )
        constants = {name: Constant(**entry) for name, entry in found["constants"].items() if name in ranks}
        for name, entry in constants.items():
            fits = _typed(entry.filter_rank, int) == 0 or ranks[name] == max(entry.filter_rank, 2) + 2
            if entry.role not in ("parameter", "statistic", "buffer") or not fits:
                raise TypeError(name)
        return Manifest(
            constants,
            {name: range(ranks[name])[axis] for name, axis in found["batch_axes"].items() if ranks.get(name)},
            _typed(found["rows_apart"], bool),
            _typed(found["sized"], bool),
            {name: (_typed(a, int, float), _typed(b, int, float)) for name, (a, b) in found["ranges"].items()},
            tuple(_typed(name, str) for name in found["detached"]),
            {name: _typed(row, int) for name, row in found["frozen_rows"].items()},
            tuple(_typed(name, str) for name in found["predictions"]),
            _typed(found["loss"], str, type(None)),
        )
    except ModelError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        raise ModelError("its manifest is damaged") from None
