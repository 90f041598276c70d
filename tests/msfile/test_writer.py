"""Reading and writing a file loses nothing."""

from dataclasses import replace

import numpy as np
import pytest
from support import TESTS, batch

import mslite_train as mt
from mslite_train.msfile import Graph, Node, Tensor, read, write
from mslite_train.msfile.flatbuffer import layout
from mslite_train.msfile.operators import ATTRIBUTES, OPERATORS
from mslite_train.msfile.schema import SCHEMA

MODELS = sorted((TESTS / "models").glob("*.ms"))


@pytest.mark.parametrize("path", MODELS, ids=lambda path: path.stem)
def test_a_file_comes_back_equal(path):
    graph = read(path.read_bytes())
    written = write(graph)
    assert read(written) == graph
    assert write(read(written)) == written


def test_the_runtime_trains_a_rewritten_file_as_it_does_the_original():
    data = (TESTS / "models" / "regressor_mse_adam.ms").read_bytes()
    with mt.TrainModel(data) as original, mt.TrainModel(write(read(data))) as rewritten:
        for seed in range(3):
            arrays = batch(original.inputs, seed)
            assert rewritten.step(*arrays) == original.step(*arrays)


def filled(fields):
    """A value other than the default for each field."""

    def value(kind, default):
        if kind.endswith("[]"):
            return value(kind[:-2], 2), value(kind[:-2], 0)
        if kind in SCHEMA.tables:
            return filled(SCHEMA.tables[kind])
        special = {"str": "größe", "bytes": memoryview(b"\0\1"), "bool": not default}
        return special[kind] if kind in special else int(default) + 3

    return {field.name: value(field.type, field.default) for field in layout(fields)}


def test_every_field_of_every_operator_and_tensor_is_kept():
    nodes = tuple(Node(op, op, (0,), (0,), filled(ATTRIBUTES[op]), 2, 1) for op in OPERATORS)
    tensors = Tensor(**filled(SCHEMA.tables["Tensor"])), Tensor("scalar").holding(np.array(2.5, np.float16))
    graph = Graph(tensors, nodes, (0,), (1,), name="net", pool_size=7, obfuscation=memoryview(b"x"))
    assert replace(read(write(graph)), subgraphs=()) == graph
