"""Files that are overwritten while they are mapped. A SIGBUS would end the test run."""

import mmap
import os
import signal

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper
from support import PLAIN, assert_same_weights, run_python

import mslite_train as mt
from mslite_train.system import mapped
from mslite_train.system.files import write_atomically

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(64, 128)).astype(np.float32), RANDOM.integers(0, 3, 64).astype(np.int32)
bundled_only = pytest.mark.skipif(PLAIN, reason="The official library has a copy of the base.")


def source(width=64):
    arrays = {"body": RANDOM.normal(0, 0.1, (width, 128)), "head": RANDOM.normal(0, 0.1, (3, width))}
    nodes = [helper.make_node("Gemm", inputs, [y], transB=1) for *inputs, y in (("x", "body", "h"), ("h", "head", "y"))]
    x, y = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", size]) for name, size in (("x", 128), ("y", 3))
    )
    stored = [numpy_helper.from_array(np.float32(array), name) for name, array in arrays.items()]
    graph = helper.make_graph(nodes, "net", [x], [y], stored)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8).SerializeToString()


@pytest.fixture(scope="module")
def net():
    return mt.make_trainable(source(), batch_size=8)


@pytest.fixture(scope="module")
def adapted():
    return mt.make_trainable(source(9000), batch_size=8, lora=mt.LoRA(2, targets="body"))


def cut_short(path):
    os.truncate(path, 0)


def scramble(path):
    with open(path, "r+b") as file:
        file.seek(4096)
        file.write(b"\x3c" * (path.stat().st_size - 8192))


both_damages = pytest.mark.parametrize("damage", [cut_short, scramble])


def stored(path, write):
    """With an old date, so that a write in the same tick of the clock changes it."""
    write(path)
    os.utime(path, (0, 0))
    return path


@pytest.fixture
def samples(tmp_path):
    return stored(tmp_path / "samples.npy", lambda path: np.save(path, X))


@bundled_only
@both_damages
def test_a_base_that_is_overwritten_during_a_step_leaves_the_adapters_as_they_were(adapted, damage, tmp_path):
    path = stored(tmp_path / "base.ms", lambda path: path.write_bytes(adapted))
    model, damages = mt.TrainModel(path), [damage]
    model.step(X[:8], Y[:8])
    before = model.get_weights(trainable=True)
    with pytest.raises(mt.ModelError, match=r"base\.ms has been written over"):
        model.step(X[:8], Y[:8], before=lambda node: damages and damages.pop()(path))
    assert_same_weights(model.get_weights(trainable=True), before)
    path.write_bytes(adapted)
    with pytest.raises(mt.ModelError, match=r"base\.ms"):
        model.save(tmp_path / "saved.ms")


@bundled_only
@both_damages
def test_a_base_that_is_overwritten_during_a_save_replaces_nothing(adapted, damage, tmp_path, monkeypatch):
    path, target = stored(tmp_path / "base.ms", lambda path: path.write_bytes(adapted)), tmp_path / "saved.ms"
    model, create = mt.TrainModel(path), os.urandom
    target.write_bytes(b"old")
    monkeypatch.setattr(os, "urandom", lambda size: damage(path) or create(size))  # As the temporary file is named.
    with pytest.raises(mt.ModelError, match=r"base\.ms"):
        model.save(target)
    assert target.read_bytes() == b"old"


@both_damages
def test_a_source_that_is_overwritten_while_it_is_made_trainable(damage, tmp_path):
    path, damages = stored(tmp_path / "source.onnx", lambda path: path.write_bytes(source(2**15))), [damage]

    def loss(labels, outputs):
        if damages:
            damages.pop()(path)
        return ((labels - outputs) ** 2).mean(-1)

    with pytest.raises(mt.ModelError, match=r"source\.onnx was written over"):
        mt.make_trainable(path, loss=loss, optimizer=mt.SGD(0.1))


@both_damages
def test_fit_takes_no_step_on_samples_that_were_overwritten(net, damage, samples):
    model, seen = mt.TrainModel(net), []

    def after_an_epoch(epoch, logs):
        seen.append(model.get_weights())
        damage(samples)

    with pytest.raises(mt.InputError, match=r"samples\.npy was written over"):
        model.fit(np.load(samples, mmap_mode="r"), Y, epochs=2, callbacks=[after_an_epoch])
    assert_same_weights(model.get_weights(), seen[0])


def raw_mapping(path):
    with open(path, "rb") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.float32, offset=128).reshape(
            X.shape
        )


@pytest.mark.parametrize("open_array", [raw_mapping, *(lambda path, m=m: np.load(path, m) for m in ("r", "r+", "c"))])
def test_each_call_refuses_an_array_whose_file_was_cut_short(net, open_array, samples):
    model = mt.TrainModel(net)
    exported, x = mt.Model(model.export_bytes(batch_size=8)), open_array(samples)
    cut_short(samples)
    calls = [
        lambda: model.step(x[:8], Y[:8]),
        lambda: model.gradients(x[:8], Y[:8]),
        lambda: model.predict(x),
        lambda: model.evaluate(x, Y),
        lambda: model.fit(x, Y),
        lambda: model.fit([(x, Y)]),
        lambda: exported.predict(x[:8]),
    ]
    for call in calls[: 1 if getattr(x, "mode", "") == "c" else None]:  # A private mapping cannot be put back.
        with pytest.raises(mt.InputError, match=r"samples\.npy"):
            call()
    assert_same_weights(model.get_weights(), mt.TrainModel(net).get_weights())


def test_an_array_shows_its_file_again_after_the_error(net, samples):
    model, x = mt.TrainModel(net), np.load(samples, mmap_mode="r")
    cut_short(samples)
    with pytest.raises(mt.InputError):
        model.predict(x)
    np.save(samples, -X)
    np.testing.assert_array_equal(x, -X)


def test_harmless_changes_are_no_errors(net, samples, tmp_path):
    def append(epoch, logs):
        with open(samples, "ab") as file:
            file.write(b"more")

    def rename_over(epoch, logs):
        write_atomically(samples, [b""])

    def batches():
        for start in range(0, 64, 8):
            np.save(tmp_path / "batch.npy", X[start : start + 8])
            yield np.load(tmp_path / "batch.npy", mmap_mode="r"), Y[start : start + 8]

    def trained(*data, callback=lambda epoch, logs: None):
        model = mt.TrainModel(net)
        model.fit(*data, epochs=2, shuffle=False, callbacks=[callback])
        return model.get_weights()

    wanted, writable = trained(X, Y), np.load(samples, mmap_mode="r+")
    assert_same_weights(trained(writable, Y, callback=lambda epoch, logs: np.copyto(writable, X)), wanted)
    assert_same_weights(trained(batches), wanted)
    for change in append, rename_over:
        assert_same_weights(trained(np.load(samples, mmap_mode="r"), Y, callback=change), wanted)


def test_a_sliding_window_is_known_as_mapped(samples):
    windows = np.lib.stride_tricks.sliding_window_view(np.load(samples, mmap_mode="r"), 4, 0)
    assert mapped.mapping_of(windows)
    assert not mapped.mapping_of(X[1:])


def test_the_users_own_read_still_gets_its_signal(samples):
    done = run_python(f"""
        import os, resource, numpy as np
        from mslite_train.system import mapped
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        x = np.load({str(samples)!r}, mmap_mode="r")
        with mapped.Scope([x]):
            pass
        os.truncate({str(samples)!r}, 0)
        x.sum()
    """)
    assert done.returncode == -signal.SIGBUS
