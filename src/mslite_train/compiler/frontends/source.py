"""`Source`, which is what every frontend returns for a model file, and what the frontends share to make one.

An error or a field that is called a clause is the end of a sentence about the model, such as "it has no inputs". The
public function that was called puts the beginning in front of it.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from mslite_train.compiler.ir import Graph, Shape
from mslite_train.compiler.lora import TorchModules
from mslite_train.compiler.optimizers import KerasOptimizer
from mslite_train.compiler.passes.rounding import WeightScales
from mslite_train.errors import Error, ModelError
from mslite_train.formats import msfile
from mslite_train.formats.msfile.constraints import Constraint
from mslite_train.formats.msfile.manifest import Metadata
from mslite_train.formats.source_interface import SourceInterface
from mslite_train.system.memory import is_out_of_memory

RESTORED_BIAS_SUFFIX = "/restored_bias"  # The end of the name of a bias that a converter had dropped.
# It matches the name of a node that was converted from one of Keras's preprocessing layers.
PREPROCESSING_NAME = re.compile(r"(^|[/;])(normalization|rescaling)(_\d+)*/")


@dataclass(frozen=True)
class CompiledLoss:
    """A loss that a Keras model was compiled with, under the name of its class or function."""

    name: str
    options: Mapping[str, Any]
    weight: float = 1.0
    on_torch: bool = False  # Whether Keras ran on PyTorch. Its backends differ on some losses.


@dataclass(frozen=True)
class Source:
    """An opened model file. A graph has static shapes, so `build` makes a new one for each set of input shapes."""

    shapes: dict[str, Shape]  # The inputs' shapes as the file declares them, with -1 for a dynamic dimension.
    build: Callable[[Mapping[str, Shape]], Graph]
    training_warnings: list[str] = field(default_factory=list)  # Warnings for somebody who trains the model.
    verbatim_graph: msfile.Graph | None = None  # A .ms graph that only predicts right if it is left alone.
    # For each input, a name for each axis that may get another size, and None for the others.
    # Equal names mean equal sizes.
    dynamic_axes: Mapping[str, tuple[str | None, ...]] = field(default_factory=dict)
    metadata: Metadata = field(default_factory=Metadata)
    state: tuple[str, ...] = ()  # The inputs that are state, as `passes/state.py` describes it.
    has_stateful_layers: bool = False  # Its recurrent layers go on in each call where the last one ended.
    class_names: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # From its label files, by output.
    frozen: frozenset[str] = frozenset()  # The parameters that train only if the user asks for them.
    # A clause that says why some weights cannot train. The model is then refused unless the user says what trains.
    why_some_cannot_train: str = ""
    # Returns what the manifest keeps of a Keras file, so that an export can write that file again. It takes the names
    # of the training file's weights, and whether the compiled losses are the ones that train.
    encode_keras_file: Callable[[Collection[str], bool], str] | None = None
    # Returns the record that an export to the source's own format follows. It takes the names of the weights that are
    # stored beside the record, which then leaves them out.
    interface: Callable[[Collection[str]], SourceInterface | None] = lambda stored_weights: None
    warning: str = ""  # A warning that is also for somebody who only predicts with the model.
    has_folded_norms: bool = False  # A converter has folded batch norms into the layers before them.
    has_int8_activations: bool = False
    has_per_tensor_scales: bool = False  # Each quantized dense layer has one scale for all its units.
    weight_scales: Callable[[], Mapping[str, WeightScales]] = dict  # Returns how the file stores its integer weights.
    release: Callable[[], None] = lambda: None  # Lets go of the pages of its mapped files that have been read so far.
    # These two return what a Keras file was compiled with. They raise a ModelError clause if that is not supported.
    losses: Callable[[], Mapping[str, CompiledLoss]] = dict
    optimizer: Callable[[], KerasOptimizer | None] = lambda: None
    # `build` fills these two. Their keys are names of weights, and an entry applies if training changes that weight.
    constraints: Mapping[str, Constraint] = field(default_factory=dict)
    # Clauses that say why the model is refused. The one under the key "" always applies.
    refusals: Mapping[str, str] = field(default_factory=dict)
    folds_scaling: bool = False  # Its converter folds a scaling of the input into the first convolution.
    # Returns the PyTorch modules behind the nodes. Only adapters need them, so they are found on demand.
    modules: Callable[[], TorchModules] = TorchModules

    def is_dynamic(self, name: str, axis: int) -> bool:
        """Whether that axis of the named input may get another size."""
        if self.shapes[name][axis] == -1:
            return True
        return name in self.dynamic_axes and self.dynamic_axes[name][axis] is not None


@contextlib.contextmanager
def reporting_damage(what: str) -> Iterator[None]:
    """Turn an unexpected exception into a ModelError with the clause `what`.

    Code that follows a damaged config, index or option can fail in any way.
    """
    try:
        yield
    except (Error, MemoryError):
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise ModelError(f"{what} ({error!r})") from error
