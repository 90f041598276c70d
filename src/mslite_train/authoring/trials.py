"""What only a run of the inference graph can tell."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from mslite_train.authoring.sources import without_dropout
from mslite_train.errors import InputError, ModelError, NativeError
from mslite_train.model import Model
from mslite_train.msfile import Graph, write
from mslite_train.msfile.batch import with_batch_size
from mslite_train.msfile.builder import pruned, rebuilt
from mslite_train.msfile.enums import DTYPES, TYPE_CODES
from mslite_train.runtime.arrays import Array


def _sample(graph: Graph) -> list[Array]:
    """Integers are 0 or 1, which any table has rows for."""
    random, inputs = np.random.default_rng(0), [graph.tensors[index] for index in graph.inputs]
    real = (random.random(t.shape) if DTYPES[t.type].kind == "f" else random.integers(2, size=t.shape) for t in inputs)
    return [np.asarray(array, DTYPES[tensor.type]) for array, tensor in zip(real, inputs, strict=True)]


def _run(graph: Graph, inputs: list[Array]) -> tuple[Array, ...]:
    try:
        with Model(write(without_dropout(pruned(graph)))) as model:
            results = model.predict(*inputs)
    except (InputError, NativeError) as error:
        raise ModelError(f"a trial run failed ({str(error).rstrip('.')})") from None
    return results if isinstance(results, tuple) else (results,)


def measured(graph: Graph) -> Graph:
    """With the true shapes and types of what the operators without a shape rule compute."""
    if not (hinted := rebuilt(graph).hinted):
        return graph
    tensors = list(graph.tensors)
    for index, array in zip(hinted, _run(replace(graph, outputs=tuple(hinted)), _sample(graph)), strict=True):
        tensors[index] = replace(tensors[index], shape=array.shape, type=TYPE_CODES[array.dtype])
    return graph.edited(tensors)


def rebatched(graph: Graph, rows: int) -> Graph:
    """Where the batch lies in a reshape can be a guess, so a small batch has to give each row's own result."""
    old = graph.tensors[graph.inputs[0]].shape[:1]
    try:
        if old == (1,) != (rows,) and any(node.op == "Reshape" for node in graph.nodes):
            pair = with_batch_size(graph, 2)
            inputs = _sample(pair)
            for got, wanted in zip(_run(pair, inputs), _run(graph, inputs), strict=True):
                margin = 1e-3 * np.abs(np.nan_to_num(wanted)).max()
                if got.shape != wanted.shape or not np.allclose(got, wanted, 1e-3, margin, equal_nan=True):
                    raise ModelError("its rows get mixed")
        return with_batch_size(graph, rows)
    except ModelError as error:
        raise ModelError(
            f"its batch size of {old[0]} cannot be changed to {rows}: {error}. "
            f"Export it with a dynamic batch axis, or with a batch of {rows}"
        ) from None
