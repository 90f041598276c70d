"""Stores the forward network, as its source had it, in a training file's manifest, and reads it back.

Exports start from it, and so does `make_trainable` of a saved model. The training file's own nodes will not do: they
hold for the largest sizes, and have workarounds for MindSpore Lite's kernels. docs/reference/formats.md describes the
stored form.
"""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from mslite_train.compiler import ops
from mslite_train.compiler.frontends.stored_values import Decoder, Encoder
from mslite_train.compiler.ir import Graph, Role, ancestors
from mslite_train.compiler.ir.graph import ActivityPenalty
from mslite_train.compiler.ir.sizes import Dimensions, StaticSizeError, TiedSizesError
from mslite_train.compiler.passes.batch import batch_size_of, with_batch_size
from mslite_train.compiler.passes.cleanup import without_dropout
from mslite_train.errors import ModelError, Option
from mslite_train.formats import msfile
from mslite_train.formats.msfile.manifest import DAMAGE_ERRORS

VERSION = 3

AxisNames: TypeAlias = Mapping[str, tuple[str | None, ...]]  # By input, each axis's dimension, or None if it has none.


@dataclass(frozen=True)
class Network:
    """The forward pass, with what its source says of its dynamic dimensions."""

    graph: Graph
    dynamic_axes: AxisNames = field(default_factory=dict)  # It also names those that could not be made dynamic.
    batch: str | None = None  # The name of the batch's dimension.
    why_static: Mapping[str, str] = field(default_factory=dict)  # A clause for each of those that the graph lacks.
    setup: Any = None  # The JSON of its `TrainingSetup`, if it is stored with one.

    def for_inference(self) -> Network:
        """Return the network without what only training needs: dropout, masks and activity regularizers."""
        graph = replace(self.graph, masks={}, activity_regularizers=(), divides_by_all_steps=False)
        return replace(self, graph=without_dropout(graph))


def can_be_stored(graph: Graph, file: msfile.Graph) -> bool:
    """Whether `graph` needs nothing that only the runtime knows, and `file` has each of its named constants."""
    values = graph.values()
    if any(x.op is ops.native or "tensor" in x.attrs for x in values):
        return False
    stored_shapes = {tensor.name: tensor.shape for tensor in file.tensors if tensor.is_constant}
    constants = [x for x in values if x.data is not None and x.role is not Role.LITERAL]
    # Counting names also catches two constants that have one name.
    stored_names = {x.name for x in constants if stored_shapes.get(x.name) == x.shape}
    return len(stored_names) == len(constants)


def encode_network(network: Network, file: msfile.Graph, changing: Sequence[str]) -> str:
    """Return `network` as text for the manifest of `file`. Weights are stored by name alone.

    `changing` names the tensors of `file` whose values may change, so that no literal refers to their bytes.
    """
    encoder = Encoder(file, changing)
    graph = network.graph
    masks = {name: mask for name, mask in graph.masks.items() if name in graph.outputs}
    indices, values = encoder.encode_values(ancestors([*graph.values(), *masks.values()]))
    penalties = [[indices[y], *factors] for y, *factors in graph.activity_regularizers if y in indices]
    return encoder.finish(
        graph.dimensions,
        version=VERSION,
        own={
            "values": values,
            "inputs": [indices[x] for x in graph.inputs],
            "outputs": {name: indices[y] for name, y in graph.outputs.items()},
            "facts": [dict(graph.batch_axes), graph.batch_independent, graph.has_baked_sizes],
            "masks": {name: indices[mask] for name, mask in masks.items()},
            "divides_by_all_steps": graph.divides_by_all_steps,
            "activity": penalties,
        },
        labels=network.dynamic_axes,
        batch=network.batch,
        static=network.why_static,
        setup=network.setup,
    )


def decode_network(text: str, file: msfile.Graph) -> Network:
    """Return the network that `text` stores, with the weights of `file`, which are not copied.

    A ModelError's text is a clause.
    """
    try:
        decoder = Decoder(text, file, "network", VERSION)
        record = decoder.record
        graph = _decode_graph(record["own"], decoder)
        axis_names = {
            name: tuple(str(axis) if axis else None for axis in axes) for name, axes in record["labels"].items()
        }
        if record["version"] == 1:
            return with_dynamic_batch(graph, axis_names)
        batch = str(record["batch"]) if record["batch"] else None
        why_static = {name: str(why) for name, why in record["static"].items()}
        return Network(graph, axis_names, batch, why_static, record.get("setup"))
    except ModelError:
        raise
    except (*DAMAGE_ERRORS, ArithmeticError, StaticSizeError, TiedSizesError):
        raise ModelError(f"the network in its manifest is damaged. Pass {Option.NO_OPTIMIZE}") from None


def _decode_graph(record: Mapping[str, Any], decoder: Decoder) -> Graph:
    values = decoder.decode_values(record["values"])
    batch_axes, batch_independent, has_baked_sizes = record["facts"]
    return Graph(
        tuple(values[index] for index in record["inputs"]),
        {name: values[index] for name, index in record["outputs"].items()},
        batch_axes={name: operator.index(axis) for name, axis in batch_axes.items()},
        batch_independent=batch_independent,
        has_baked_sizes=has_baked_sizes,
        activity_regularizers=tuple(
            ActivityPenalty(values[index], float(l1), float(l2), *decoder.decode_shape([divisor]))
            for index, l1, l2, divisor in record.get("activity", ())
        ),
        masks={name: values[index] for name, index in record.get("masks", {}).items()},
        divides_by_all_steps=bool(record.get("divides_by_all_steps")),
        dimensions=decoder.dimensions,
    )


def with_dynamic_batch(graph: Graph, axis_names: AxisNames) -> Network:
    """Return the network of a graph with static sizes, such as version 1 stored. Only its batch can become dynamic."""
    batched = [x for x in graph.inputs if x.name in graph.batch_axes]
    declared = [axis_names[x.name][graph.batch_axes[x.name]] for x in batched if x.name in axis_names]
    batch = next(filter(None, declared), "batch")
    names = {x.name: axis_names.get(x.name, (None,) * x.rank) for x in graph.inputs}
    for x in batched:
        names[x.name] = tuple(batch if i == graph.batch_axes[x.name] else name for i, name in enumerate(names[x.name]))
    others = {name for axes in names.values() for name in axes if name and name != batch}
    why_static = dict.fromkeys(others, "an earlier release wrote its training file. Make that again from the source")
    if not batched:
        return Network(graph, names, None, why_static)
    graph = replace(graph, dimensions=Dimensions())
    try:
        graph = with_batch_size(graph, graph.dimensions.add(batch, batch_size_of(graph)))
    except (ModelError, StaticSizeError) as error:
        graph = replace(graph, dimensions=Dimensions())
        why_static[batch] = f"its source has a fixed batch size, and {error}"
    return Network(graph, names, batch, why_static)
