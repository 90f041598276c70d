"""The two readers agree, and the writer gives the bytes that the `flatbuffers` package gave."""

import pytest
from support import TESTS

from mslite_train import ModelError
from mslite_train.formats.flatbuffer import ColumnReader, Reader
from mslite_train.formats.msfile import Graph, Node, Tensor, read, write
from mslite_train.formats.msfile.schema import SCHEMA


def read_by_table(data):
    return Reader(memoryview(data), SCHEMA).root("Graph")


def read_by_column(data):
    root = ColumnReader(memoryview(data), SCHEMA, {"Node[]", "Tensor[]"}).root("Graph")
    for name in "nodes", "tensors":
        if columns := root[name]:
            rows = zip(*columns.values(), strict=True)
            root[name] = tuple(dict(zip(columns, row, strict=True)) for row in rows)
    return root


def outcome(read_root, data):
    try:
        return read_root(data)
    except ModelError as error:
        return str(error)


def test_reading_by_column_finds_the_same_values_and_the_same_faults():
    tensors = Tensor("x", (2, 3)), Tensor("größe", data=memoryview(b"12345678"), huffman=True), Tensor("")
    nodes = Node("sum", "Concat", (0, 1), (2,), {"axis": 1}), Node("", "Abs", (), (1,), device=2)
    data = write(Graph(tensors, nodes, (0,), (2,)))
    refused = 0
    for position in range(len(data)):
        for byte in 0, 255, data[position] ^ 4:
            damaged = data[:position] + bytes([byte]) + data[position + 1 :]
            expected, found = outcome(read_by_table, damaged), outcome(read_by_column, damaged)
            if isinstance(expected, str):  # Of several faults, each reader may name another.
                assert isinstance(found, str), (position, expected)
                refused += 1
            else:
                assert found == expected, position
    assert 300 < refused < 3 * len(data) - 300


def test_a_graph_without_nodes_and_tensors_comes_back():
    graph = read(write(Graph((), (), (), ())))
    assert (graph.nodes, graph.tensors) == ((), ())


@pytest.mark.parametrize("name", ["adapted", "exported", "keras", "onnx_adam"])
def test_a_file_that_the_flatbuffers_package_built_is_rewritten_byte_for_byte(name):
    data = (TESTS / "compatibility" / "f8f6cd1" / f"{name}.ms").read_bytes()
    assert write(read(data)) == data
