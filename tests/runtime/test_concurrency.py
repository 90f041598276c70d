import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import assert_same_weights, batch, open_model, run_python

import mslite_train as mt


def test_threads_take_turns():
    shared, alone = open_model("mobile_bn_momentum"), open_model("mobile_bn_momentum")
    x, y = batch(shared.inputs, 0)
    jobs = [lambda: shared.step(x, y), lambda: shared.predict(x), shared.export_bytes] * 6
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda job: job(), jobs))
    for _ in range(6):
        alone.step(x, y)
    assert_same_weights(shared.get_weights(), alone.get_weights())


def test_closing_waits_for_a_step_and_stops_the_next():
    model, started = open_model("lenet_adam"), threading.Event()
    x, y = batch(model.inputs, 0)

    def train():
        while True:
            model.step(x, y, before=lambda node: started.set())

    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(train)
        started.wait()
        model.close()
        with pytest.raises(mt.ClosedError):
            result.result()


@pytest.mark.parametrize("threads", [1, 2])
def test_after_fork_old_models_raise_and_new_ones_work(threads):
    done = run_python(f"""
        import os, sys, pytest, mslite_train as mt
        from support import batch, open_model

        def use():
            model = open_model("lenet_adam", threads={threads})
            x, y = batch(model.inputs, 0)
            model.step(x, y)
            exported = mt.Model(model.export_bytes(), threads={threads})
            exported.predict(x)
            return model, exported, x

        model, exported, x = use()
        use()  # Its threads are left over when the process forks.
        if child := os.fork():
            model.predict(x)
            sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        for old in model, exported:
            with pytest.raises(mt.UnsupportedError, match="forked"):
                old.predict(x)
        model.close()
        use()
    """)
    assert done.returncode == 0, done.stderr


def test_exit_with_open_models_and_a_thread_in_mid_step():
    done = run_python("""
        import threading
        from support import batch, open_model
        model, started = open_model("lenet_adam", threads=2), threading.Event()
        x, y = batch(model.inputs, 0)
        def train():
            while True:
                model.step(x, y)
                started.set()
        threading.Thread(target=train, daemon=True).start()
        started.wait()
    """)
    assert (done.returncode, done.stderr) == (0, "")
