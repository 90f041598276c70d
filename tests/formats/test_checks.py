from dataclasses import replace

import mutants
import numpy as np
import pytest
from support import OFFICIAL, TESTS, model_path, run_python

import mslite_train as mt
from mslite_train.formats import msfile
from mslite_train.formats.msfile.shapes import infer_shapes

MOBILE = msfile.load(model_path("mobile_dropout_adam"))[0]


def with_node(op, change):
    index = next(index for index, node in enumerate(MOBILE.nodes) if node.op == op)
    return MOBILE.edited(MOBILE.tensors, (change(node) if i == index else node for i, node in enumerate(MOBILE.nodes)))


def with_attrs(op, **attrs):
    return with_node(op, lambda node: replace(node, attrs=node.attrs | attrs))


def with_tensor(name, **fields):
    return MOBILE.edited(replace(tensor, **fields) if tensor.name == name else tensor for tensor in MOBILE.tensors)


@pytest.mark.parametrize("path", sorted((TESTS / "models").glob("*.ms")), ids=lambda path: path.stem)
def test_inferred_sizes_are_those_that_the_converter_wrote(path):
    parsed = msfile.load(path)[0]
    values = infer_shapes(parsed)
    firsts = [node.outputs[0] for node in parsed.nodes]
    assert [np.prod(values[index].shape) for index in firsts] == [parsed.tensors[index].size for index in firsts]


@pytest.mark.parametrize(
    ("damaged", "message"),
    [
        (with_attrs("Conv2DFusion", group=0), "group 0"),
        (with_attrs("Conv2DFusion", stride=(0, 1)), r"stride \(0, 1\)"),
        (with_attrs("Conv2DFusion", dilation=None), "dilation"),
        (with_attrs("Conv2DBackpropFilterFusion", pad_list=None), "no pads"),
        (with_attrs("Conv2DBackpropInputFusion", stride=(2, 2)), "not of its convolution's shape"),
        (with_attrs("MatMulFusion", transpose_b=False), "cannot multiply"),
        (with_attrs("Dropout", keep_prob=2.0), "probability"),
        (with_node("BiasAdd", lambda node: replace(node, inputs=(9999, 1))), "tensor 9999"),
        (with_node("BiasAdd", lambda node: replace(node, inputs=node.outputs * 2)), "before anything computes it"),
        (with_node("Adam", lambda node: replace(node, inputs=node.inputs[:5])), "5 inputs"),
        (with_node("Conv2DFusion", lambda node: replace(node, op="NonMaxSuppression", attrs={})), "needs boxes"),
        (with_tensor("head.1.bias", shape=(11,)), "has 40 bytes"),
        (with_tensor("head.1.bias", compression=5), "compressed"),
        (with_tensor("inputs0", shape=(1,) * 9), "9 axes"),
        (with_tensor("inputs0", shape=(2**20, 2**10, 28, 1)), "the limit is"),
        (with_tensor("inputs1", shape=(31,)), "a label for each"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_is_named(damaged, message):
    with pytest.raises(mt.ModelError, match=message):
        mt.TrainModel(msfile.write(damaged))


def test_a_field_that_lies_in_trained_data_is_refused():
    data = bytearray(model_path("mobile_dropout_adam").read_bytes())
    data[38] = 1  # The version now points at zeros of Adam's state: an empty string, until the first step.
    with pytest.raises(mt.ModelError, match="lies in a tensor's data"):
        mt.TrainModel(data)


def test_the_reader_ends_in_a_graph_or_an_error():
    sources, refused = mutants.originals(), 0
    for seed in range(400):
        try:
            msfile.load(mutants.mutant(seed, sources))
        except mt.Error:
            refused += 1
    assert 100 < refused < 350


def test_mutants_that_pass_do_not_crash():
    # The checks are tuned to the bundled runtime, which checks much again. The official one gets fewer mutants.
    done = run_python(f"import mutants, sys; sys.exit(bool(mutants.main(0, {40 if OFFICIAL else 200})))")
    assert done.returncode == 0, done.stdout + done.stderr


def test_nodes_that_differ_in_one_thing_get_their_own_shapes():
    sizes = [msfile.Tensor("sizes").with_value(np.array(shape, np.int32)) for shape in ((6, 1), (1, 6))]
    tensors = (msfile.Tensor("x", (2, 3)), *sizes, *[msfile.Tensor("result")] * 5)
    nodes = (
        msfile.Node("rows", "Concat", (0, 0), (3,), {"axis": 0}),
        msfile.Node("columns", "Concat", (0, 0), (4,), {"axis": 1}),
        msfile.Node("more columns", "Concat", (0, 4), (5,), {"axis": 1}),
        msfile.Node("tall", "Reshape", (0, 1), (6,)),
        msfile.Node("wide", "Reshape", (0, 2), (7,)),
    )
    values = infer_shapes(msfile.Graph(tensors, nodes, (0,), (7,)))
    assert [value.shape for value in values[3:]] == [(4, 3), (2, 6), (2, 9), (6, 1), (1, 6)]


def test_an_optimizer_with_shared_state_is_refused_after_a_sound_one_of_the_same_shapes():
    sound = msfile.Node("sound", "ApplyMomentum", (0, 1, 2, 3, 4), (5,))
    shared = msfile.Node("shared", "ApplyMomentum", (0, 0, 2, 3, 4), (6,))
    graph = msfile.Graph((msfile.Tensor("x", (1,)),) * 7, (sound, shared), (0, 1, 2, 3, 4), (6,))
    with pytest.raises(mt.ModelError, match=r"'shared'.*two parts of its state"):
        infer_shapes(graph)
