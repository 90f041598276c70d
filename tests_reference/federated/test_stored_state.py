"""A client's state that an earlier version kept gives the round that it gave with that version."""

import numpy as np
import pytest
from compatibility.stored_runs import HERE, MODELS, build, client_round
from flwr.app import Array, ArrayRecord, Context, RecordDict
from support import assert_same_weights


@pytest.mark.parametrize("kind", MODELS, ids="_".join)
@pytest.mark.parametrize("folder", [HERE / "247a7e8", HERE / "version_2"], ids=lambda path: path.name)
def test_the_next_round(folder, kind):
    name = "_".join(kind)
    stored, results = np.load(folder / f"{name}.client.npz"), np.load(folder / "results.npz")
    (key,) = {entry.partition("|")[0] for entry in stored}
    record = ArrayRecord({entry.partition("|")[2]: Array(stored[entry]) for entry in stored})
    context = Context(1, 1, {}, RecordDict({key: record}), {})
    wanted = {entry.partition("/")[2]: results[entry] for entry in results if entry.startswith(f"{name}.client/")}
    assert_same_weights(client_round(build(*kind), context), wanted, 1e-4)
    assert len(context.state) == 1
