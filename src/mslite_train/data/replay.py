"""`Replay`, a small memory of earlier samples. `training/replay` uses it in `fit`."""

from __future__ import annotations

from mslite_train.arguments import check_integer
from mslite_train.system.files import PathLike, format_of, path_of

DEFAULT_PER_CLASS = 20


class Replay:
    """A memory of a few samples of each class, in an .npz file. Pass it as `fit(replay=...)`.

    `fit` trains on the memory together with its own samples, so that the model does not forget the classes that those
    lack, and then keeps some of its own. The first call makes the file. With `epochs=0`, `fit` only fills it.

    `per_class` is the most that it keeps of a class. By default that stays as the file has it, and is 20 in a new one.
    """

    def __init__(self, path: PathLike, *, per_class: int | None = None) -> None:
        self.path = path_of(path)
        self.per_class = None if per_class is None else check_integer("per_class", per_class, 1)
        format_of(self.path, ["npz"], "a replay memory")

    def __repr__(self) -> str:
        return f"Replay({self.path!r}, per_class={self.per_class})"
