"""The rules for operators that only TFLite, MindIR and .ms sources have, against PyTorch's gradients."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch_compare import assert_close

import mslite_train as mt
from mslite_train.formats.msfile import Graph, Node, Tensor, write
from mslite_train.formats.msfile.enums import Activation, ReduceMode


def strided(r, shape):
    starts, steps = [0, r.randint(0, 1), r.randint(0, 1)], [1, r.randint(1, 2), 1]
    ends, single = [shape[0], r.choice([-1, shape[1]]), shape[2]], r.random() < 0.5
    places = [slice(*part) for part in zip(starts, ends, steps, strict=True)]
    places[2] = starts[2] if single else places[2]
    ends[2] = starts[2] + 1 if single else ends[2]
    return ["x", starts, ends, steps], {"shrink_axis_mask": 4 * single}, lambda x: x[tuple(places)]


# Each gives the inputs, the attributes and PyTorch's function. A tuple is a parameter's shape, and a list a constant.
CASES = {
    "FullConnection": lambda r, s: (
        ["x", (5, s[2]), (5,)],
        {"has_bias": True, "use_axis": True, "axis": 2, "activation_type": Activation.RELU},
        lambda x, w, b: F.linear(x, w, b).relu(),
    ),
    "ScaleFusion": lambda r, s: (["x", s[1:2], s[1:2]], {"axis": 1}, lambda x, w, b: x * w[:, None] + b[:, None]),
    "LayerNormFusion": lambda r, s: (
        ["x", s[2:], s[2:]],
        {"begin_norm_axis": -1, "begin_params_axis": -1, "epsilon": 0.1, "elementwise_affine": True},
        lambda x, w, b: F.layer_norm(x, s[2:], w, b, 0.1),
    ),
    "Activation": lambda r, s: (["x"], {"activation_type": Activation.SWISH}, F.silu),
    "LeakyRelu": lambda r, s: (["x"], {"negative_slope": 0.3}, lambda x: F.leaky_relu(x, 0.3)),
    "PReLUFusion": lambda r, s: (["x", s[-1:]], {}, lambda x, w: torch.where(x > 0, x, x * w)),
    "ReduceFusion": lambda r, s: (["x", [1]], {"mode": ReduceMode.MAX}, lambda x: x.amax(1)),
    "SquaredDifference": lambda r, s: (["x", s[1:]], {}, lambda x, w: (x - w) ** 2),
    "RealDiv": lambda r, s: (["x", s[2:]], {}, torch.div),
    "AddN": lambda r, s: (["x", s, "x"], {}, lambda x, w: x + w + x),
    "Stack": lambda r, s: (["x", s], {"axis": (axis := r.randint(1, 3))}, lambda x, w: torch.stack([x, w], axis)),
    "Unstack": lambda r, s: (["x"], {"axis": 1}, lambda x: x.unbind(1)),
    "Split": lambda r, s: (
        ["x"],
        {"axis": 2, "output_num": 2, "size_splits": (1, s[2] - 1)},
        lambda x: x.split([1, s[2] - 1], 2),
    ),
    "ExpandDims": lambda r, s: (["x", [2]], {}, lambda x: x.unsqueeze(2)),
    "BroadcastTo": lambda r, s: (["x"], {"shape": (s[0], *s)}, lambda x: x.expand(s[0], *s)),
    "Cast": lambda r, s: (["x", [43]], {}, lambda x: x),
    "StridedSlice": strided,
}


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("op", CASES)
def test_rule(op, seed):
    torch.manual_seed(seed)
    r = random.Random(seed)
    shape = tuple(r.randint(3, 9) for _ in range(4 if op == "PReLUFusion" else 3))
    given, attrs, function = CASES[op](r, shape)
    x, parameters = torch.randn(shape), {"shift": torch.randn(shape)}
    tensors, inputs = (
        [Tensor("x", shape), Tensor("shift").with_value(parameters["shift"].numpy()), Tensor("sum", shape)],
        [],
    )
    for item in given:
        name = f"w{len(tensors)}"
        inputs.append(2 if item == "x" else len(tensors))
        if isinstance(item, tuple):
            tensors.append(Tensor(name).with_value(parameters.setdefault(name, torch.randn(item)).numpy()))
        elif isinstance(item, list):
            tensors.append(Tensor(name).with_value(np.array(item, np.int32)))
    shift, *others = (value.requires_grad_() for value in parameters.values())
    results = function(x + shift, *others)
    results = results if isinstance(results, tuple) else (results,)
    outputs = tuple(range(len(tensors), len(tensors) + len(results)))
    tensors += [Tensor(f"y{index}", tuple(y.shape)) for index, y in zip(outputs, results, strict=True)]
    nodes = Node("add", "AddFusion", (0, 1), (2,)), Node("node", op, tuple(inputs), outputs, attrs)
    source = write(Graph(tuple(tensors), nodes, (0,), outputs[-1:]))

    target = torch.randn_like(results[-1])
    F.mse_loss(results[-1], target).backward()
    with mt.TrainModel(mt.make_trainable(source, loss="mse", optimizer=mt.SGD(64.0), batch_size=shape[0])) as model:
        model.step(x, target)
        after = model.get_weights()
    for name, value in parameters.items():
        assert_close((value.detach().numpy() - after[name]) / 64, value.grad, 1e-3, name)
