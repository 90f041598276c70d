"""Large things are streamed, or refused before they are read or built."""

import tracemalloc

import numpy as np
import pytest
from compiler.onnx_text import MLP, source, weights
from support import run_python

import mslite_train as mt


def peak_of(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_saving_and_resuming_make_no_copy_of_the_state(tmp_path):
    # A first fit imports modules, and compiling them would count towards the peak.
    mt.TrainModel(mt.make_trainable(MLP, batch_size=1)).fit(np.ones((1, 4)), [0], checkpoint=tmp_path / "first.ckpt")
    weight, x = np.ones((2048, 2048), np.float32), np.ones((2, 2048))
    model = mt.TrainModel(
        mt.make_trainable(source("float[N, 2048] x", "y = MatMul (x, w)", {"w": weight}), batch_size=2)
    )
    assert peak_of(lambda: model.save(tmp_path / "net.ms")) < weight.nbytes / 2
    for epochs in (1, 2):
        peak = peak_of(lambda epochs=epochs: model.fit(x, [0, 1], epochs=epochs, checkpoint=tmp_path / "run.ckpt"))
        assert peak < weight.nbytes / 2


def test_a_checkpoint_grows_by_eight_bytes_for_each_figure(tmp_path):
    data, path, sizes = mt.make_trainable(MLP, batch_size=1), tmp_path / "run.ckpt", []
    for epochs in (1, 41):
        mt.TrainModel(data).fit(np.ones((1, 4)), [0], epochs=epochs, checkpoint=path)
        sizes.append(path.stat().st_size)
    assert sizes[1] - sizes[0] < 40 * 8 * 2 + 64


def test_what_is_too_large_is_refused_before_it_exists(tmp_path):
    with open(path := tmp_path / "large.onnx", "wb") as file:
        file.truncate(2**31)
    body = "s, y = RNN <hidden_size = 2> (x, w, r)"
    sequence = source("float[200000, 1, 2] x", body, weights(w=(1, 2, 2), r=(1, 2, 2)))
    wide = source("float[N, 1024] x", "y = MatMul (x, w)", weights(w=(1024, 2)))
    tiled = source("float[1, 1] x", "y = Tile (x, n)", {"n": [2**20, 2**20]})
    for data, options in (path, {}), (sequence, {}), (wide, {"num_classes": 2**20}), (tiled, {}):

        def refused(data=data, options=options):
            with pytest.raises(mt.ModelError, match="the limit is"):
                mt.make_trainable(data, **options)

        assert peak_of(refused) < 20e6


def test_a_lack_of_memory_is_an_exception():
    done = run_python("""
        import resource, numpy as np, mslite_train as mt
        from compiler.onnx_text import source
        net = source("float[N, 1] x", "y = MatMul (x, w)", {"w": np.ones((1, 20_000))})
        data = mt.make_trainable(net, batch_size=20_000)
        mt.runtime_info()
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**28,) * 2)
        try:
            mt.TrainModel(data).step(np.ones((20_000, 1)), np.zeros(20_000, int))
        except MemoryError:
            print("refused")
    """)
    assert (done.returncode, done.stdout) == (0, "refused\n"), done.stderr
