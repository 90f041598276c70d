"""Seeded damage to model files, and a runner that trains the survivors in child processes.

For a long run: python tests/mutants.py FIRST_SEED COUNT
"""

import collections
import os
import random
import signal
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

import mslite_train as mt
from mslite_train.formats import msfile
from mslite_train.formats.msfile.operators import OPERATORS

MODELS = Path(__file__).parent / "models"
SOURCES = ("regressor_mse_adam", "mobile_dropout_adam", "mobile_head_only", "lenet_momentum_onehot", "mlp_sgd")
NUMBERS = (0, 1, 2, 3, 4, 5, 7, 8, 16, 32, 33, 64, 1000, 2**20, 2**31 - 1, -1, -2, -(2**31))


def originals(exports=False):
    found = [(MODELS / f"{name}.ms").read_bytes() for name in SOURCES]
    if exports:
        for data, quantize in (found[1], False), (found[3], True):
            with mt.TrainModel(data) as model:
                found.append(model.export_bytes(quantize=quantize))
    return [(data, msfile.read(data), structure_offsets(data)) for data in found]


def structure_offsets(data):
    """Damage to a large weight only changes numbers, so those bytes are left out."""
    keep = np.ones(len(data), bool)
    start = np.frombuffer(data, np.uint8).ctypes.data
    for tensor in msfile.read(data).tensors:
        if tensor.data and len(tensor.data) > 32:
            at = np.frombuffer(tensor.data, np.uint8).ctypes.data - start
            keep[at : at + len(tensor.data)] = False
    return np.flatnonzero(keep).tolist()


def changed(rng, value):
    if isinstance(value, bool):
        return not value
    if isinstance(value, float):
        return rng.choice([0.0, -1.0, 2.0, float("nan"), float("inf")])
    if isinstance(value, int):
        return rng.choice([*NUMBERS[:13], value + 1, value - 1, -1])
    items = list(value or ())
    move = rng.randrange(6)
    if not items or move == 0:
        return (*items, rng.choice(NUMBERS[:6]))
    if move == 1:
        return rng.choice([None, (), tuple(items[1:]), tuple(items[::-1])])
    items[rng.randrange(len(items))] = rng.choice(NUMBERS)
    return tuple(items)


def changed_node(rng, node, count):
    move = rng.randrange(8)
    if move < 4 and node.attrs:
        name = rng.choice(list(node.attrs))
        return replace(node, attrs=node.attrs | {name: changed(rng, node.attrs[name])})
    if move == 4:
        return replace(node, op=rng.choice(OPERATORS), attrs={})
    if move == 5:
        return replace(node, quantization=rng.randrange(7))
    side = rng.choice(["inputs", "inputs", "outputs"])
    indices = list(getattr(node, side))
    at = rng.randrange(len(indices))
    indices[at : at + rng.choice([0, 1, 1, 1])] = [rng.randrange(count)] * rng.choice([0, 1, 1, 1])
    return replace(node, **{side: tuple(indices)})


def changed_tensor(rng, tensor):
    move = rng.randrange(5)
    if move < 2 and tensor.is_constant and tensor.type == 34:
        return tensor.with_value(np.array(changed(rng, tuple(tensor.array().flat)) or [0], np.int32))
    if move == 2:
        return replace(tensor, type=rng.choice([30, 32, 34, 35, 37, 42, 43, 44]))
    if move == 3:
        name = rng.choice(["format", "kind", "compression", "huffman"])
        return replace(tensor, **{name: changed(rng, getattr(tensor, name))})
    return replace(tensor, shape=changed(rng, tensor.shape) or ())


def mutant(seed, sources):
    """Half are damaged bytes, and half are well-formed files with one wrong field."""
    rng = random.Random(seed)
    data, parsed, offsets = rng.choice(sources)
    if seed % 2:
        damaged = bytearray(data)
        for _ in range(rng.choice([1, 1, 2, 4])):
            at = rng.choice(offsets)
            damaged[at] = rng.choice([0, 1, 255, damaged[at] ^ (1 << rng.randrange(8)), rng.randrange(256)])
        return bytes(damaged)
    nodes, tensors = list(parsed.nodes), list(parsed.tensors)
    if rng.random() < 0.6:
        at = rng.randrange(len(nodes))
        nodes[at] = changed_node(rng, nodes[at], len(tensors))
    else:
        at = rng.choice(
            [i for i, tensor in enumerate(tensors) if tensor.is_constant or i in parsed.inputs or rng.random() < 0.2]
        )
        tensors[at] = changed_tensor(rng, tensors[at])
    try:
        return msfile.write(parsed.edited(tensors, nodes))
    except (TypeError, OverflowError):  # The number does not fit its field.
        return data[: rng.randrange(len(data))]


def exercise(data):
    def ones(inputs):
        return [np.ones([abs(size) for size in info.shape], info.dtype) for info in inputs]

    if any(node.op in ("SGD", "ApplyMomentum", "Adam") for node in msfile.read(data).nodes):
        with mt.TrainModel(data) as model:
            for _ in range(2):
                model.step(*ones(model.inputs))
            model.get_weights()
            data = model.export_bytes()
    with mt.Model(data) as model:
        model.predict(*ones(model.inputs))


def outcome(data):
    """One of "refused", "ran", "raised", or what went wrong."""
    try:
        msfile.load(data)
    except mt.Error:
        return "refused"
    if not (child := os.fork()):
        code = 2
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(20)
            exercise(data)
            code = 0
        except mt.Error:
            code = 1
        except BaseException:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(code)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return {0: "ran", 1: "raised", 2: "other exception"}.get(code) or signal.Signals(-code).name


def difference(data, sources):
    mutated = msfile.read(data)
    parsed = min(
        (p for _, p, _ in sources),
        key=lambda p: (abs(len(p.nodes) - len(mutated.nodes)), p.nodes[0] != mutated.nodes[0]),
    )
    for old, new in zip((*parsed.nodes, *parsed.tensors), (*mutated.nodes, *mutated.tensors), strict=False):
        if old != new and type(old) is type(new):
            fields = {name: getattr(new, name) for name in new.__slots__ if getattr(new, name) != getattr(old, name)}
            if "attrs" in fields:
                fields["attrs"] = {k: v for k, v in new.attrs.items() if old.attrs.get(k) != v}
            if fields.get("data"):
                fields["data"] = np.frombuffer(new.data[: min(len(new.data) // 4 * 4, 32)], np.int32)
            yield f"{getattr(old, 'op', old.name[-30:])}: {fields}"


def main(first, count):
    sources, tally = originals(exports=True), collections.Counter()
    for seed in range(first, first + count):
        tally[result := outcome(data := mutant(seed, sources))] += 1
        if result not in ("refused", "ran", "raised"):
            print(seed, result, *list(difference(data, sources))[:3], flush=True)
    print(dict(tally))
    return set(tally) - {"refused", "ran", "raised"}


if __name__ == "__main__":
    sys.exit(1 if main(*map(int, sys.argv[1:])) else 0)
