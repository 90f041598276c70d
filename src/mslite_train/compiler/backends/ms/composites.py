"""Collects the manifest's table of composites from the `boundary` values that the writer passes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable

from mslite_train.compiler import ops
from mslite_train.formats.msfile.composites import Composite, CompositeTable, Names


class CompositeList:
    """Knows the tensor at each position of each composite's sides. Tensors are indices until `table` names them."""

    def __init__(self) -> None:
        self._tensors: dict[ops.ListedComposite, dict[ops.Side, dict[int, int]]] = {}
        self._unfinished: ops.ListedComposite | None = None

    def add(self, listed: ops.ListedComposite, side: ops.Side, position: int, tensor: int) -> None:
        """Call this in the order of the nodes. A composite within another, such as an LSTM's tanh, is left out."""
        if listed not in self._tensors:
            if self._unfinished:
                return
            self._tensors[listed] = defaultdict(dict)
            self._unfinished = listed
        self._tensors[listed][side][position] = tensor
        if side == "results":
            self._unfinished = None

    def add_whole(self, listed: ops.ListedComposite, operands: list[int], result: int) -> None:
        """Add a composite that the writer has made by itself."""
        self._tensors[listed] = {"operands": dict(enumerate(operands)), "results": {0: result}}

    def table(self, name_of: Callable[[int], str]) -> CompositeTable:
        def names(tensors: dict[int, int]) -> Names:
            return tuple(name_of(tensors[n]) if n in tensors else None for n in range(max(tensors) + 1))

        entries = [
            Composite(listed.kind, **{side: names(tensors) for side, tensors in sides.items()}, options=listed.options)
            for listed, sides in self._tensors.items()
            if "operands" in sides and "results" in sides
        ]
        return CompositeTable(entries=tuple(entries))
