"""Reading and writing a file loses nothing."""

import hashlib
from dataclasses import replace

import flatbuffers
import numpy as np
import pytest
from support import TESTS, batch

import mslite_train as mt
from mslite_train.formats.flatbuffer import layout
from mslite_train.formats.msfile import Graph, Node, Tensor, read, write
from mslite_train.formats.msfile.operators import ATTRIBUTES, OPERATORS
from mslite_train.formats.msfile.schema import SCHEMA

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


def test_the_operators_numbers_fields_and_defaults_are_upstreams():
    """The digest is of the same listing, made from compiler.ops.fbs of MindSpore Lite 2.6.0."""
    listing = [(op, [(f.name, f.type, f"{f.default or 0:.5g}") for f in layout(ATTRIBUTES[op])]) for op in OPERATORS]
    wanted = "414d05d2ae57b4549b04795d25acab092c1b1de74abca31cf91a8e93cf870c9f"
    assert hashlib.sha256(repr(listing).encode()).hexdigest() == wanted


@pytest.mark.parametrize("op", OPERATORS)
def test_another_reader_finds_each_attribute_in_its_slot(op):
    attrs, types = filled(ATTRIBUTES[op]), flatbuffers.number_types
    data = write(Graph((Tensor("x"),), (Node("node", op, (0,), (0,), attrs),), (0,), (0,)))
    flags = {"bool": types.BoolFlags, "i8": types.Int8Flags, "i32": types.Int32Flags, "i64": types.Int64Flags}
    flags["f32"] = types.Float32Flags

    def follow(position):
        return flatbuffers.Table(data, position + int.from_bytes(data[position : position + 4], "little"))

    def child(table, slot):
        return follow(table.Pos + table.Offset(4 + 2 * slot))

    primitive = child(follow(follow(0).Vector(follow(0).Offset(4 + 2 * 6))), 2)
    assert primitive.GetSlot(4, 0, types.Uint8Flags) == OPERATORS.index(op) + 1
    table = child(primitive, 1)
    for slot, field in enumerate(layout(ATTRIBUTES[op])):
        if field.type in flags:
            assert table.GetSlot(4 + 2 * slot, field.default, flags[field.type]) == attrs[field.name]
        elif field.type[:-2] in flags:
            assert (
                tuple(table.GetVectorAsNumpy(flags[field.type[:-2]], table.Offset(4 + 2 * slot))) == attrs[field.name]
            )
        elif field.type == "str":
            assert table.String(table.Pos + table.Offset(4 + 2 * slot)).decode() == attrs[field.name]


def test_every_field_of_every_operator_and_tensor_is_kept():
    nodes = tuple(Node(op, op, (0,), (0,), filled(ATTRIBUTES[op]), 2, 1) for op in OPERATORS)
    tensors = Tensor(**filled(SCHEMA.tables["Tensor"])), Tensor("scalar").with_value(np.array(2.5, np.float16))
    graph = Graph(tensors, nodes, (0,), (1,), name="net", pool_size=7, obfuscation=memoryview(b"x"))
    assert replace(read(write(graph)), subgraphs=()) == graph
