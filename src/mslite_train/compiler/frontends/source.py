"""What every frontend gives."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mslite_train.compiler.ir import Array, Graph, Shape
from mslite_train.compiler.lora import Modules
from mslite_train.compiler.optimizers import KerasOptimizer
from mslite_train.errors import Error, ModelError
from mslite_train.formats import msfile
from mslite_train.formats.msfile.constraints import Constraint
from mslite_train.formats.msfile.manifest import Metadata
from mslite_train.system.memory import means_out_of_memory

RESTORED = "/restored_bias"  # The end of the name of a bias that a converter had dropped.
PREPROCESSING = re.compile(r"(^|[/;])(normalization|rescaling)(_\d+)*/")  # In the name of a node from Keras.


@dataclass(frozen=True)
class CompiledLoss:
    """A loss of Keras, under the name of its class or function. Keras's backends differ on some, hence `on_torch`."""

    name: str
    options: Mapping[str, Any]
    weight: float = 1.0
    on_torch: bool = False


@dataclass(frozen=True)
class Source:
    """A model that can be built for the shapes of its inputs. In `shapes`, an open size is -1."""

    shapes: dict[str, Shape]
    build: Callable[[Mapping[str, Shape]], Graph]
    cautions: list[str] = field(default_factory=list)  # What somebody who trains it should know.
    verbatim_graph: msfile.Graph | None = None  # A .ms graph that only predicts right if it is left alone.
    # By input, a name for each axis that may get another size, and None for the others. Equal names mean equal sizes.
    dynamic_axes: Mapping[str, tuple[str | None, ...]] = field(default_factory=dict)
    metadata: Metadata = field(default_factory=Metadata)
    frozen: frozenset[str] = frozenset()  # The parameters that train only if they are asked to.
    incomplete: str = ""  # A clause on the weights that cannot train. It is refused unless the user says what trains.
    # For the manifest, given the names of the file's weights, and whether the compiled losses are the ones that train.
    origin: Callable[[Collection[str], bool], str] | None = None
    notice: str = ""  # What somebody who only predicts with it should know too.
    has_folded_norms: bool = False
    has_plain_scales: bool = False  # Each quantized dense layer has one scale for all its units.
    release: Callable[[], None] = lambda: None  # Lets go of the pages of its files that have been read so far.
    # What the file was compiled with. Each raises ModelError with a clause if that cannot be followed.
    losses: Callable[[], Mapping[str, CompiledLoss]] = dict
    optimizer: Callable[[], KerasOptimizer | None] = lambda: None
    # A build fills these two. Each is by the name of a weight, and holds if training changes that weight.
    constraints: Mapping[str, Constraint] = field(default_factory=dict)
    obstacles: Mapping[str, str] = field(default_factory=dict)  # Clauses that refuse it. The one at "" always holds.
    folds_scaling: bool = False  # Its converter folds a scaling of the input into the first convolution.
    modules: Callable[[], Modules] = Modules  # Only adapters need them, so they are found on demand.

    def is_dynamic(self, name: str, axis: int) -> bool:
        return self.shapes[name][axis] == -1 or (
            name in self.dynamic_axes and self.dynamic_axes[name][axis] is not None
        )


@dataclass(frozen=True)
class Use:
    """A node of a source. If it adds a bias, `layer` has the inputs of the node before it."""

    inputs: Sequence[Hashable]
    layer: Sequence[Hashable]


@contextlib.contextmanager
def reporting_damage(what: str) -> Iterator[None]:
    """A damaged config, index or option can fail in any way. `what` is the clause that says so."""
    try:
        yield
    except (Error, MemoryError):
        raise
    except Exception as error:
        if means_out_of_memory(error):
            raise
        raise ModelError(f"{what} ({error!r})") from error


def copies_of_merged(uses: Sequence[Use], weights: Mapping[Any, Array]) -> Iterator[tuple[int, int, int]]:
    """Which node needs, at which position, which copy of a weight that is filled with one value. Copies count from 0.

    Converters store equal constants once, such as fresh biases. Layers that also share a weight of other values are
    one layer, used twice.
    """
    uniform = {key for key, array in weights.items() if array.min() == array.max()}
    copies: dict[Hashable, dict[object, int | None]] = {key: {} for key in uniform}
    count = 0
    for number, use in enumerate(uses):
        owner = frozenset(key for key in use.layer if key in weights and key not in uniform) or number
        for position, key in enumerate(use.inputs):
            if key not in uniform:
                continue
            if (owner, position) not in copies[key]:
                copies[key][owner, position] = count if copies[key] else None
                count += len(copies[key]) > 1
            if (copy := copies[key][owner, position]) is not None:
                yield number, position, copy
