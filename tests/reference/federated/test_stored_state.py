"""A client's state that an earlier version kept gives the round that it gave with that version."""

import sys

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, Context, RecordDict
from support import TESTS, assert_same_weights

sys.path.append(str(TESTS / "compatibility"))
import square_runs
from stored_runs import HERE, MODELS, build, client_round


def assert_next_round(model_bytes, folder, name, results):
    stored, results = np.load(folder / f"{name}.client.npz"), np.load(folder / results)
    (key,) = {entry.partition("|")[0] for entry in stored}
    record = ArrayRecord({entry.partition("|")[2]: Array(stored[entry]) for entry in stored})
    context = Context(1, 1, {}, RecordDict({key: record}), {})
    wanted = {entry.partition("/")[2]: results[entry] for entry in results if entry.startswith(f"{name}.client/")}
    found = client_round(model_bytes, context)
    assert_same_weights({weight: found[weight] for weight in wanted}, wanted, 1e-4)
    assert len(context.state) == 1


@pytest.mark.parametrize("kind", MODELS, ids="_".join)
@pytest.mark.parametrize("folder", ["247a7e8", "version_2", "f8f6cd1"])
def test_the_next_round(folder, kind):
    assert_next_round(build(*kind), HERE / folder, "_".join(kind), "results.npz")


@pytest.mark.parametrize("folder", ["247a7e8", "f8f6cd1", "version_3"])
def test_the_moments_of_square_filters_keep_their_order(folder):
    assert_next_round(square_runs.build("onnx", "adam"), HERE / folder, "square", "square_results.npz")
